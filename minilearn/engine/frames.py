# SHIM
from minilearn.engine.inputs import to_pandas  # noqa: F401
