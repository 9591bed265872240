# SHIM
from minilearn.tables.fitting.logistic import base_rates, linear_model, objective_of  # noqa: F401
