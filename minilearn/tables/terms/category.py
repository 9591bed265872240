# SHIM
from minilearn.tables.terms.kinds import LEVEL_SCALE, Groups

__all__ = ["LEVEL_SCALE", "Groups"]
