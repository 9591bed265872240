# SHIM
from minilearn.tables.fitting.logistic import (  # noqa: F401
    base_rates,
    held_out_objective,
    linear_model,
    objective_of,
    training_objective,
)
