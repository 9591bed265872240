"""Limited-memory BFGS."""

from __future__ import annotations

from minilearn.engine.budgets import DENSE_PARAMETERS
from minilearn.objective import Objective
from minilearn.solvers.curvature.base import MOST_PRODUCTS
from minilearn.solvers.inverse_hessian import Measurement
from minilearn.solvers.line_search import LOOSE, TIGHT, Point, line_search
from minilearn.solvers.second_order import SecondOrder
from minilearn.solvers.stopping import Step
from minilearn.solvers.structure import is_linear


class LBFGS(SecondOrder):
    """Limited-memory BFGS with a line search: curvature from the last `memory` gradients.

    Gradients alone can miss a flat valley, so it takes a Newton step before it says "converged".
    With few parameters it also takes one after `memory` steps. `tol` is as for `Newton`.

    >>> from minilearn import Linear, MSELoss, Trainer
    >>> Trainer(Linear(1, rng=0), MSELoss(), LBFGS()).fit([0, 1, 2], [1, 3, 4]).stop_reason
    'converged'
    """

    def __init__(self, tol: float | None = None, memory: int = 20) -> None:
        super().__init__(tol, memory)

    def iterate(self, objective: Objective, start: Point) -> Point:
        inverse = self.progress.inverse
        if not inverse.measurement:  # a diagonal preconditioner, which makes the units irrelevant
            inverse.measure(objective, start, Measurement(start.vector, most_formed=0))
        if is_newton := self.needs_hessian(objective, start) or self._is_overdue(objective):
            direction = self.newton_direction(objective, start)
        else:
            direction = inverse.direction(objective, start)
        end = line_search(objective, start, direction, TIGHT if is_newton else LOOSE)
        self.stop_reason = self.why_stop(objective, Step(start, direction, end, is_newton))
        return end

    def _is_overdue(self, objective: Objective) -> bool:
        """Whether its memory is spent, or of no use under L1 or bounds, and a Hessian is cheap."""
        most_formed = DENSE_PARAMETERS if is_linear(objective) else MOST_PRODUCTS
        is_cheap = objective.layout.size <= most_formed
        is_spent = len(self.progress.decrements) > self.memory
        return (is_spent and is_cheap) or not objective.penalty.is_smooth
