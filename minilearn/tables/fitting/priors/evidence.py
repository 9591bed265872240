# SHIM
from minilearn.tables.fitting.evidence import WEAKEST  # noqa: F401
