"""The direction of a step: `-B g`, where B is near the inverse Hessian and g is the gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array
from minilearn.engine.penalty import Penalty
from minilearn.solvers.hessian import Hessian, conjugate_gradients
from minilearn.solvers.line_search import Point

MIN_ENTERING = 10  # the entries that may always join the active set, so that it can start empty
MAX_SOLVES = 30  # in one step under L1 or bounds, each of which factorises the Hessian again


class InverseHessian(NamedTuple):
    """B: the inverse of a measured Hessian, corrected by BFGS updates."""

    hessian: Hessian
    pairs: list[tuple[Array, Array]]  # each is a step, and the change of the gradient over it
    accuracy: float | None  # if given, conjugate gradients refine a B that is not exact
    negligible: float  # a gain in the value that is too small to refine further

    def times(self, target: Array, free: Array | None = None) -> Array:
        """`B target`, over the `free` entries if those differ from the Hessian's."""
        hessian = self.hessian if free is None else self.hessian.under(self.hessian.penalty, free)
        guess, target = self._updated_inverse(hessian), target * hessian.free
        if self.accuracy is None or (hessian.is_formed and not hessian.is_singular):
            return guess(target)
        return conjugate_gradients(hessian.product, guess, target, self.accuracy, self.negligible)[
            0
        ]

    def _updated_inverse(self, hessian: Hessian) -> Callable[[Array], Array]:
        """The two-loop recursion of L-BFGS (Nocedal and Wright, algorithm 7.4)."""
        updates, scale = [(step, change, step @ change) for step, change in self.pairs], 1.0
        if updates and not hessian.is_formed:  # scale the preconditioner to fit the latest update
            _, change, curvature = updates[-1]
            scale = curvature / (change @ hessian.precondition(change))

        def times(target: Array) -> Array:
            target, weights = target.copy(), []
            for step, change, curvature in reversed(updates):
                weights.append(step @ target / curvature)
                target -= weights[-1] * change
            result = scale * hessian.precondition(target)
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
    steepest = np.argsort(-slopes)[: max(MIN_ENTERING, int(free.sum()))]
    free[steepest[slopes[steepest] > 0]] = True
    return free


def active_set_step(
    penalty: Penalty, point: Point, solve: Callable[[Array, Array], Array]
) -> Array:
    """Newton's step under L1 or bounds. It ends within the bounds, and with exact zeros.

    It follows Newton's direction until an entry reaches zero or a bound, holds that entry there,
    and goes on with the others. `solve(gradient, free)` is B times the gradient for those entries.
    """
    start, gradient, free = point.vector, point.gradient, free_entries(penalty, point)
    signs = np.where(start == 0, -gradient, start)  # the side of zero on which each entry stays
    here = start.copy()
    for _ in range(MAX_SOLVES):
        step = -solve(gradient, free) * free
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
