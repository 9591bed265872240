# SHIM
from minilearn.engine.matrix import Moments  # noqa: F401
