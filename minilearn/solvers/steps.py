"""The parts of one step: a direction, and a line search along it.

The direction is `-B g`, where B is near the inverse Hessian and g is the gradient.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array, NotFiniteError, Penalty
from minilearn.objective import Objective
from minilearn.solvers.hessian import Hessian, conjugate_gradients

# Wolfe's first condition: the value falls by this fraction of what the starting slope predicts.
SUFFICIENT_DECREASE = 1e-4
# His second: the slope flattens to this fraction of the starting slope. The tight value gets the
# most out of a direction that cost a Hessian. All three are Nocedal and Wright's usual values.
LOOSE, TIGHT = 0.9, 0.1
MAX_TRIALS = 40  # enough to shrink a step by 30 orders of magnitude, and then to bisect
MAX_GROWTH, MAX_SHRINK = 4, 10  # the factors by which the length may change between two trials
OVERSHOOT = 1.3  # the log loss flattens out, so a longer step aims past the secant's zero
ROUNDING = float(np.finfo(float).resolution)  # the relative error of a computed value

MIN_ENTERING = 10  # the entries that may always join the active set, so that it can start empty
MAX_SOLVES = 30  # in one step under L1 or bounds, each of which factorises the Hessian again


class Point(NamedTuple):
    """A vector of parameters, with the objective's value and gradient there."""

    vector: Array
    value: float
    gradient: Array

    @staticmethod
    def at(objective: Objective, vector: Array) -> Point:
        return Point(vector, *objective.slope_at(vector))


def trial_point(objective: Objective, vector: Array) -> Point:
    """The point at `vector`. Where the objective overflows, its value is infinite."""
    try:
        return Point.at(objective, vector)
    except NotFiniteError:
        return Point(vector, math.inf, np.zeros_like(vector))


class InverseHessian(NamedTuple):
    """B: the inverse of a measured Hessian, corrected by BFGS updates."""

    hessian: Hessian
    pairs: list[tuple[Array, Array]]  # each is a step, and the change of the gradient over it
    accuracy: float | None  # if given, conjugate gradients refine a B that is not exact
    negligible: float  # a gain in the value that is too small to refine further

    def __call__(self, targets: Array) -> Array:
        """B times a vector, or times each column of a matrix."""
        return np.apply_along_axis(self.times, 0, targets)

    def times(self, target: Array) -> Array:
        hessian, target = self.hessian, target * self.hessian.free
        if self.accuracy is None or (hessian.is_formed and not hessian.is_singular):
            return self._two_loops(target)
        accuracies = self.accuracy, self.negligible
        return conjugate_gradients(hessian.product, self._two_loops, target, *accuracies)[0]

    def _two_loops(self, target: Array) -> Array:
        """The two-loop recursion of L-BFGS (Nocedal and Wright, algorithm 7.4)."""
        weights = []
        for step, change in reversed(self.pairs):
            weights.append(step @ target / (step @ change))
            target = target - weights[-1] * change
        result = self.hessian.precondition(target)
        if self.pairs and not self.hessian.is_formed:  # scale the diagonal to fit the latest update
            step, change = self.pairs[-1]
            result *= step @ change / (change @ self.hessian.precondition(change))
        for step, change in self.pairs:
            result += (weights.pop() - change @ result / (step @ change)) * step
        return result


def free_entries(penalty: Penalty, point: Point) -> Array:
    """The entries that a step may move.

    Under L1 or bounds this is the active set: the entries that are off their kinks and bounds, and
    the steepest of those that would leave one. It at most doubles in a step, so a sparse solution
    never needs a large Hessian.
    """
    if penalty.is_smooth:
        return penalty.movable
    free = ~penalty.is_at_edge(point.vector)
    slopes = np.abs(point.gradient) * ~free
    if penalty.l1 is not None:  # an entry's slope and its penalty have the same units
        slopes /= np.where(penalty.l1 > 0, penalty.l1, 1)
    steepest = np.argsort(-slopes)[: max(MIN_ENTERING, int(free.sum()))]
    free[steepest[slopes[steepest] > 0]] = True
    return free


def active_set_step(point: Point, inverse: InverseHessian) -> Array:
    """Newton's step under L1 or bounds. It ends within the bounds, and with exact zeros.

    It follows Newton's direction until an entry reaches zero or a bound, holds that entry there,
    and goes on with the others.
    """
    penalty = inverse.hessian.penalty
    start, gradient, free = point.vector, point.gradient, free_entries(penalty, point)
    signs = np.where(start == 0, -gradient, start)  # the side of zero on which each entry stays
    here = start.copy()
    for _ in range(MAX_SOLVES):
        restricted = inverse._replace(hessian=inverse.hessian.under(penalty, free))
        step = -restricted.times(gradient) * free
        end = penalty.project(signs, here + step)
        is_blocked = end != here + step
        if not is_blocked.any():
            return end - start
        fractions = np.where(is_blocked, (end - here) / np.where(is_blocked, step, 1), np.inf)
        fraction = fractions.min()
        here = np.where(fractions == fraction, end, here + fraction * step)
        gradient, free = gradient * (1 - fraction), free & (fractions != fraction)
    # Many more entries are blocked. Stop them all at once, if the step still leads downhill.
    return (end if point.gradient @ (end - start) < 0 else here) - start


def line_search(
    objective: Objective, start: Point, direction: Array, flatness: float, is_capped: bool
) -> Point:
    """A point `start + t * direction` that meets Wolfe's conditions, or else the lowest one found.

    The result is `start` if no step helps. If `is_capped`, t is at most 1.
    """
    slope, penalty = float(start.gradient @ direction), objective.penalty
    if not -math.inf < slope <= 0:
        return start
    error = ROUNDING * abs(start.value)
    # Losses are rarely negative, so a step that predicts a value far below 0 is too long.
    t = min(1.0, MAX_GROWTH * abs(start.value) / -slope) if start.value and slope else 1.0
    best, too_short, too_long = start, 0.0, math.inf
    for _ in range(MAX_TRIALS):
        point = trial_point(objective, penalty.clipped(start.vector + t * direction))
        if -slope <= 2 * error and point.value <= start.value + error:
            return point  # rounding hides the gain, but the step may still lead off a plateau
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
        elif -t * slope <= error:
            break  # rounding would hide whatever a shorter step gains
        elif too_short:
            t = (too_short + too_long) / 2
        else:  # the minimum of the parabola with the starting value and slope, and this value
            fraction = -slope * t / (2 * (point.value - start.value - slope * t))
            t *= min(max(fraction, 1 / MAX_SHRINK), 0.5)
    return best if best.value < start.value else start
