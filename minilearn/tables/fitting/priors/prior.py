# SHIM
from minilearn.tables.fitting.prior import SHARED  # noqa: F401
