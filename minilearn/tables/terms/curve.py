# SHIM
from minilearn.tables.terms.kinds import Spline, quantile_knots

__all__ = ["Spline", "quantile_knots"]
