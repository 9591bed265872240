"""How far to go along a direction: a line search for Wolfe's conditions."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array, NotFiniteError
from minilearn.objective import Objective

# The first condition: the value falls by this fraction of what the starting slope predicts.
SUFFICIENT_DECREASE = 1e-4
# The second: the slope flattens to this fraction of the starting slope. The tight one gets the most
# out of a direction that cost a Hessian. All three are Nocedal and Wright's usual values.
LOOSE, TIGHT = 0.9, 0.1
MAX_TRIALS = 40  # enough to shrink a step by 30 orders of magnitude, and then to bisect
MAX_GROWTH, MAX_SHRINK = 4, 10  # the factors by which the length may change between two trials
OVERSHOOT = 1.3  # the log loss flattens out, so a longer step aims past the secant's zero
ROUNDING = float(np.finfo(float).resolution)  # the relative error of a computed value


class Point(NamedTuple):
    """A vector of parameters, with the objective's value and gradient there."""

    vector: Array
    value: float
    gradient: Array


def point_at(objective: Objective, vector: Array) -> Point:
    """The point at `vector`. Where the objective overflows, its value is infinite."""
    try:
        return Point(vector, *objective.slope_at(vector))
    except NotFiniteError:
        return Point(vector, math.inf, np.zeros_like(vector))


def line_search(
    objective: Objective, start: Point, direction: Array, flatness: float, is_capped: bool
) -> Point:
    """A point `start + t * direction` that meets Wolfe's conditions, or else the lowest one found.

    The result is `start` if no step helps. If `is_capped`, t is at most 1.
    """
    slope, penalty = float(start.gradient @ direction), objective.penalty
    if not -math.inf < slope <= 0:
        return start
    # Losses are rarely negative, so a step that predicts a value far below 0 is too long.
    t = min(1.0, MAX_GROWTH * abs(start.value) / -slope) if start.value and slope else 1.0
    best, too_short, too_long = start, 0.0, math.inf
    for _ in range(MAX_TRIALS):
        point = point_at(objective, penalty.clipped(start.vector + t * direction))
        if point.value <= min(best.value, start.value + SUFFICIENT_DECREASE * t * slope):
            best, too_short = point, t
            slope_left = point.gradient @ direction / slope if slope else 0
            is_first_try = t <= 1 and too_long == math.inf
            if (is_capped and t == 1) or slope_left <= (flatness if is_first_try else LOOSE):
                break
        else:
            too_long = t

        if too_long == math.inf:
            t /= max(1 - OVERSHOOT * slope_left, 1 / MAX_GROWTH)
            t = min(t, 1) if is_capped else t
        elif -t * slope <= ROUNDING * abs(start.value):
            break  # rounding would hide whatever a shorter step gains
        elif too_short:
            t = (too_short + too_long) / 2
        else:  # the minimum of the parabola with the starting value and slope, and this value
            fraction = -slope * t / (2 * (point.value - start.value - slope * t))
            t *= min(max(fraction, 1 / MAX_SHRINK), 0.5)
    return best
