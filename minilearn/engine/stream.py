# SHIM
from minilearn.engine.sources import Stream  # noqa: F401
