"""Where a second-order optimizer should set out from."""

from __future__ import annotations

import numpy as np

from minilearn.engine.checks import Array
from minilearn.objective import Objective
from minilearn.solvers.curvature.general import input_scales
from minilearn.solvers.line_search import point_at
from minilearn.solvers.structure import is_linear

SATURATED_LOGIT = 5  # the sigmoid's slope there is under 3% of its largest
SHRINKING, MOST_SHRINKINGS = 10, 30


def initial_vector(objective: Objective, vector: Array) -> Array:
    """`vector`, or a stand-in if it saturates the model: there is no curvature to go by there.

    Random weights do so on columns in large units.
    """
    vector = objective.penalty.clipped(vector)
    value_at, zero = objective.value_at, np.zeros_like(vector)
    if is_linear(objective):
        if _is_flat(objective, vector):
            return zero
        value = point_at(objective, vector).value  # a log loss below 1 is no cause to move
        return vector if 0 <= value < 1 or value <= value_at(zero) else zero
    # Read the weights as if they had been drawn for standardised columns.
    centring, scales = input_scales(objective, vector)
    scaled = centring.to_parameters(vector / np.where(scales > 0, scales, 1))
    if not (np.abs(scaled - vector) * scales > SATURATED_LOGIT * np.abs(vector).max()).any():
        scaled = vector
    too_high = 2 * abs(value_at(zero))
    for _ in range(MOST_SHRINKINGS):
        if not (value_at(scaled) > too_high or _is_flat(objective, scaled)):
            break
        scaled = scaled / SHRINKING
    return scaled


def _is_flat(objective: Objective, vector: Array) -> bool:
    """Whether probabilities saturate under a loss that is bounded, and so has no slope there."""
    if objective.loss.has_minimum is False:
        return False
    z, link = objective.batch_loss.output(objective.rows.head, objective.layout.split(vector))
    return bool(link and np.abs(z).max() > SATURATED_LOGIT)
