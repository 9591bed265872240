"""How far to go along a direction."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minilearn.arrays import Array, NotFiniteError
from minilearn.objective.objective import Objective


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


def search(objective: Objective, start: Point, direction: Array, flatten: float = 0.9) -> Point:
    """A point along `direction` that meets Wolfe's conditions, or else the lowest one found.

    They ask that the value has fallen enough, and that the slope has flattened to that share of
    what it was. The result is never higher than `start`, and is `start` if no step helps.
    """
    slope = float(start.gradient @ direction)
    if not -math.inf < slope <= 0:
        return start
    # Losses are rarely negative, so a step that promises to fall far below 0 is too long.
    t = min(1.0, 4 * abs(start.value) / -slope) if start.value and slope else 1.0
    best, short, long = start, 0.0, math.inf
    for _ in range(40):
        point = point_at(objective, start.vector + t * direction)
        if point.value <= min(best.value, start.value + 1e-4 * t * slope):
            best, short = point, t
            left = point.gradient @ direction / slope if slope else 0
            if left <= (flatten if t <= 1 and long == math.inf else 0.9):
                break
        else:
            long = t
        if -t * slope <= 1e-15 * abs(start.value) and long < math.inf:
            break  # rounding would hide whatever a shorter step gains
        if long == math.inf:
            t /= max(1 - 1.3 * left, 0.25)  # a little past where the slope would reach 0
        elif short:
            t = (short + long) / 2
        else:  # the bottom of the parabola through what we know
            bottom = -slope * t / (2 * (point.value - start.value - slope * t))
            t *= min(max(bottom, 0.1), 0.5)
    return best
