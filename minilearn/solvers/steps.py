"""The parts of one step: a direction, and a line search along it.

The direction is `-B g`, where B is near the inverse Hessian and g is the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array, NotFiniteError, Penalty
from minilearn.objective import Objective
from minilearn.solvers.hessian import ROUNDING, Hessian, conjugate_gradients

# Wolfe's curvature condition: a step flattens the slope to this fraction of the starting slope. The
# tight value gets the most out of a direction that cost a Hessian. Both are Nocedal and Wright's.
LOOSE, TIGHT = 0.9, 0.1
MAX_FACTOR = 4  # by which the length of a step changes between two trials
OVERSHOOT = 1.3  # the log loss flattens out, so a longer step aims past the secant's zero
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
        hessian, guess = self.hessian, self._with_updates()
        target = target * hessian.free
        if self.accuracy is None or hessian.is_exact:
            return guess(target)
        accuracies = self.accuracy, self.negligible
        return conjugate_gradients(hessian.product, guess, target, *accuracies)[0]

    def _with_updates(self) -> Callable[[Array], Array]:
        """The two-loop recursion of L-BFGS (Nocedal and Wright, algorithm 7.4)."""
        updates, scale = [(step, change, step @ change) for step, change in self.pairs], 1.0
        if updates and not self.hessian.is_formed:  # scale the diagonal to fit the latest update
            _, change, curvature = updates[-1]
            scale = curvature / (change @ self.hessian.precondition(change))

        def times(target: Array) -> Array:
            target, weights = target.copy(), []
            for step, change, curvature in reversed(updates):
                weights.append(step @ target / curvature)
                target -= weights[-1] * change
            result = scale * self.hessian.precondition(target)
            for step, change, curvature in updates:
                result += (weights.pop() - change @ result / curvature) * step
            return result

        return times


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
    steepest = np.argsort(-slopes)[: free.sum() + 1]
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
    """A point `start + t * direction` that is lower than `start`, or else `start` itself.

    The step shrinks until the value falls, or grows until it meets Wolfe's curvature condition. If
    `is_capped`, t is at most 1.
    """
    slope, error = float(start.gradient @ direction), ROUNDING * abs(start.value)
    if not -math.inf < slope <= 0:
        return start
    # Losses are rarely negative, so a step that predicts a value far below 0 is too long.
    t = min(1.0, MAX_FACTOR * abs(start.value) / -slope) if start.value and slope else 1.0
    best, may_grow = start, not is_capped
    while True:
        point = trial_point(objective, objective.penalty.clipped(start.vector + t * direction))
        if -slope <= 2 * error and point.value <= start.value + error:
            return point  # rounding hides the gain, but the step may still lead off a plateau
        if point.value < best.value:
            best, slope_left = point, point.gradient @ direction / slope if slope else 0
            if not may_grow or slope_left <= (flatness if t <= 1 else LOOSE):
                return best
            t /= max(1 - OVERSHOOT * slope_left, 1 / MAX_FACTOR)
        elif best is start and -t * slope > error:
            t, may_grow = t / MAX_FACTOR, False
        else:
            return best  # the previous trial was better, or rounding hides a shorter step's gain
