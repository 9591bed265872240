"""Where the solver should set out from, if the caller's vector saturates the model."""

from __future__ import annotations

import numpy as np

from minilearn.engine import Array
from minilearn.objective import Objective
from minilearn.solvers.plan import Plan
from minilearn.solvers.steps import Point, point_at
from minilearn.solvers.structure import BlockLoss, input_scales

SATURATED_LOGIT = 5  # the sigmoid's slope there is under 3% of its largest
SHRINK_FACTOR, MAX_SHRINKS = 10, 30  # together enough for columns in any real units


def unsaturated_start(objective: Objective, vector: Array, plan: Plan) -> Point:
    """The point at `vector`, or a replacement if that saturates the model.

    Random weights do so on columns in large units, and there is then no curvature to go by.
    """
    clipped = objective.penalty.clipped
    vector, zero = clipped(vector), clipped(np.zeros_like(vector))
    if not plan.is_linear:
        vector = clipped(_shrunk(objective, vector, plan))
    elif _has_no_slope(objective, vector):
        vector = zero
    else:
        point = point_at(objective, vector)
        # A log loss below 1 cannot be saturated, which saves a pass over the rows at zero.
        if 0 <= point.value < 1 or point.value < objective.value_at(zero):
            return point
        vector = zero
    return Point(vector, *objective.slope_at(vector))


def _shrunk(objective: Objective, vector: Array, plan: Plan) -> Array:
    """A network's weights, made small enough. They cannot start at zero, which is a saddle."""
    # First read the weights as if they had been drawn for standardised columns.
    centring, scales = input_scales(objective, vector, plan.structure)
    rescaled = centring.to_parameters(vector / np.where(scales > 0, scales, 1))
    if (np.abs(rescaled - vector) * scales > SATURATED_LOGIT * np.abs(vector).max()).any():
        vector = rescaled
    too_high = 2 * abs(objective.value_at(np.zeros_like(vector)))
    for _ in range(MAX_SHRINKS):
        if not (objective.value_at(vector) > too_high or _has_no_slope(objective, vector)):
            break
        vector = vector / SHRINK_FACTOR
    return vector


def _has_no_slope(objective: Objective, vector: Array) -> bool:
    """Whether the probabilities saturate under a bounded loss, such as the squared error."""
    if objective.loss.has_minimum is False:
        return False
    scores, link = BlockLoss.of(objective).output(objective.rows.head, vector)
    return bool(link and np.abs(scores).max() > SATURATED_LOGIT)
