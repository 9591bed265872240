"""How far to go along a direction."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError
from minilearn.objective import Objective

# Wolfe's conditions: the value falls by the first share of what the slope promised, and the slope
# flattens to the second. The third is for a direction that was dear, to make the most of it.
SUFFICIENT_DECREASE, LOOSE, TIGHT = 1e-4, 0.9, 0.1
MOST_TRIALS = 40
MOST_GROWTH, MOST_SHRINKING = 4, 10  # of the step, from one trial to the next
OVERSHOOT = 1.3  # a longer step goes a little past where the slope would reach 0
ROUNDING = float(np.finfo(float).resolution)


class Point(NamedTuple):
    vector: Array
    value: float
    gradient: Array


def point_at(objective: Objective, vector: Array) -> Point:
    """Where the objective overflows, the value is infinite."""
    try:
        return Point(vector, *objective.slope_at(vector))
    except NotFiniteError:
        return Point(vector, math.inf, np.zeros_like(vector))


def line_search(
    objective: Objective, start: Point, direction: Array, flatten: float, is_capped: bool = False
) -> Point:
    """A point along `direction` that meets Wolfe's conditions, or else the lowest one found.

    It is never higher than `start`, and is `start` if no step helps.
    """
    slope, penalty = float(start.gradient @ direction), objective.penalty
    is_capped = is_capped or not penalty.is_smooth
    if not -math.inf < slope <= 0:
        return start
    # Losses are rarely negative, so a step that promises to fall far below 0 is too long.
    t = min(1.0, MOST_GROWTH * abs(start.value) / -slope) if start.value and slope else 1.0
    best, short, long = start, 0.0, math.inf
    for _ in range(MOST_TRIALS):
        point = point_at(objective, penalty.clipped(start.vector + t * direction))
        if point.value <= min(best.value, start.value + SUFFICIENT_DECREASE * t * slope):
            best, short = point, t
            left = point.gradient @ direction / slope if slope else 0
            is_at_kink = t == 1 and is_capped
            if is_at_kink or left <= (flatten if t <= 1 and long == math.inf else LOOSE):
                break
        else:
            long = t
        if -t * slope <= ROUNDING * abs(start.value) and long < math.inf:
            break  # rounding would hide whatever a shorter step gains
        if long == math.inf:
            t /= max(1 - OVERSHOOT * left, 1 / MOST_GROWTH)
            t = min(t, 1) if is_capped else t
        elif short:
            t = (short + long) / 2
        else:  # the bottom of the parabola through what we know
            bottom = -slope * t / (2 * (point.value - start.value - slope * t))
            t *= min(max(bottom, 1 / MOST_SHRINKING), 0.5)
    return best
