"""When a second-order optimizer is done.

With B the inverse Hessian, the Newton decrement `g B g / 2` estimates how far the loss is above its
minimum. As a share of the loss it has no units, and `tol` bounds that share.
"""

from __future__ import annotations

from typing import NamedTuple

from minilearn.engine.checks import Array
from minilearn.objective import Objective
from minilearn.solvers import separation
from minilearn.solvers.line_search import Point
from minilearn.solvers.moves import VISIBLE, largest_move
from minilearn.solvers.sampling import has_dear_passes

# The default is the first where passes over the rows are cheap. Below the second, rounding may stop
# any step, so a search that fails there has still converged.
TIGHT_TOL, LOOSE_TOL = 1e-11, 2e-9
NO_LOSS = 1e-10  # a log loss below this has every row right
LAST_STEP = 30  # a last step may move a score by this many times what counts as a move


class Step(NamedTuple):
    start: Point
    direction: Array
    end: Point
    is_newton: bool  # the direction rests on the Hessian at `start`

    @property
    def gain(self) -> float:
        return self.start.value - self.end.value

    @property
    def promise(self) -> float:
        """The gain if the objective were quadratic: the Newton decrement."""
        return float(-self.start.gradient @ self.direction / 2)


def tolerance(objective: Objective, tol: float | None) -> float:
    return tol if tol is not None else LOOSE_TOL if has_dear_passes(objective) else TIGHT_TOL


def is_still(objective: Objective, vector: Array, step: Array) -> bool:
    """A rare column, or one far outlier, can hide a long way to go behind a small decrement."""
    return bool(objective.loss.has_minimum) or largest_move(objective, vector, step) <= VISIBLE


def is_separable(objective: Objective, sample: Objective, point: Point) -> bool:
    """The test is dear, so it is made only if `sample` shows a cause."""
    if not separation.may_separate(objective):
        return False
    if objective.loss.has_minimum is False and point.value < NO_LOSS:
        return True
    if not separation.has_saturated_rows(sample, point.vector):
        return False
    return separation.separating_direction(objective, point.vector) is not None


def last_step(
    objective: Objective, sample: Objective, end: Point, step: Array, tol: float
) -> tuple[Array, float] | None:
    """Where a step ends, if its value alone shows that it is within `tol`. That costs half a pass.

    A step that misses its promise by a share s leaves s² of the decrement.
    """
    if not is_still(sample, end.vector, step / LAST_STEP):
        return None
    value, promise = objective.value_at(end.vector + step), -end.gradient @ step / 2
    is_within = (end.value - value - promise) ** 2 <= tol * abs(value) * promise
    return (end.vector + step, value) if value <= end.value and is_within else None
