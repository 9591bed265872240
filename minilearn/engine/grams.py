# SHIM
from minilearn.engine.matrix import pair_numbers  # noqa: F401
