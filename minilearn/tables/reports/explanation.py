# SHIM
from minilearn.tables.reports.effects import effect_names, explain, reasons

__all__ = ["effect_names", "explain", "reasons"]
