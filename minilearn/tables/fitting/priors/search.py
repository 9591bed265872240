# SHIM
from minilearn.tables.fitting.prior import FINAL_TOL, LAST_STEP_TOL, SEARCH_TOL  # noqa: F401
