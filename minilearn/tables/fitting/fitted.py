# SHIM
from minilearn.tables.fitting.fit import Fit  # noqa: F401
