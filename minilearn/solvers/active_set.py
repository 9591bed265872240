"""Newton's direction under an L1 penalty or bounds: it ends with exact zeros, within the bounds."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilearn.engine.checks import Array
from minilearn.nn.penalty import Penalty
from minilearn.solvers.line_search import Point

FEWEST_ENTERING = 10
MOST_SOLVES = 30


def free_entries(penalty: Penalty, point: Point) -> Array:
    """Those that are off their kinks and bounds, and the steepest of those that would leave one.

    Their number at most doubles, so a sparse solution never needs a large Hessian.
    """
    free = ~penalty.is_at_edge(point.vector)
    pull = np.abs(point.gradient) * ~free
    if penalty.l1 is not None:  # beside the penalty, which has the entry's units
        pull /= np.where(penalty.l1 > 0, penalty.l1, 1)
    steepest = np.argsort(-pull)[: max(FEWEST_ENTERING, int(free.sum()))]
    free[steepest[pull[steepest] > 0]] = True
    return free


def constrained_step(
    penalty: Penalty, point: Point, solve: Callable[[Array, Array], Array]
) -> Array:
    """Follow Newton's direction until an entry meets an edge, hold it there, and go on without it.

    `solve(gradient, free)` is the inverse Hessian of the free entries times the gradient.
    """
    start, gradient, free = point.vector, point.gradient, free_entries(penalty, point)
    side = np.where(start == 0, -gradient, start)  # of its kink, that each entry is to stay on
    here = start.copy()
    for _ in range(MOST_SOLVES):
        step = -solve(gradient * free, free) * free
        end = penalty.project(side, here + step)
        if not (blocked := end != here + step).any():
            return end - start
        shares = np.where(blocked, (end - here) / np.where(blocked, step, 1), np.inf)
        first = shares == shares.min()
        here = np.where(first, end, here + shares.min() * step)
        gradient, free = gradient * (1 - shares.min()), free & ~first
    # Many entries are on their way to an edge, so stop them all there at once.
    return (end if point.gradient @ (end - start) < 0 else here) - start
