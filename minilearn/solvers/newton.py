"""Newton's method."""

from __future__ import annotations

from minilearn.engine.budgets import DENSE_PARAMETERS
from minilearn.engine.checks import Array
from minilearn.objective import Objective
from minilearn.solvers.inverse_hessian import Measurement
from minilearn.solvers.line_search import LOOSE, TIGHT, Point, line_search, point_at
from minilearn.solvers.sampling import SAVING, has_cheap_hessian, sampled
from minilearn.solvers.second_order import SecondOrder
from minilearn.solvers.stopping import Step
from minilearn.solvers.structure import is_linear

MEMORY = 20  # BFGS updates of a Hessian that is kept
FAST_FALL = 4  # it is kept while the decrement falls by this factor in each step
MOST_SAMPLE_STEPS = 20
CLEARLY = 4  # a difference of this many times its own uncertainty is real


class Newton(SecondOrder):
    """Newton's method with a line search: `parameters -= t * inverse(Hessian) @ gradient`.

    On many rows it solves a sample first, and keeps the sample's Hessian for as long as that
    works. With many parameters it uses conjugate gradients and forms no matrix. It stops when the
    estimated distance of the loss from its minimum is below `tol` times the loss: by default
    1e-11, but 2e-9 once rows times parameters pass 20 million.

    >>> from minilearn import Linear, MSELoss, Objective
    >>> model = Linear(1, rng=0)
    >>> loss = Newton().step(Objective(model, MSELoss(), [0, 1, 2], [1, 3, 5]))
    >>> model([3]).round(6)
    array([[7.]])
    """

    def __init__(self, tol: float | None = None) -> None:
        super().__init__(tol, MEMORY)

    def iterate(self, objective: Objective, start: Point) -> Point:
        if is_newton := self.needs_hessian(objective, start) or self._is_stale(objective):
            direction = self.newton_direction(objective, start)
        else:
            direction = self.progress.inverse.direction(objective, start)
        end = line_search(objective, start, direction, TIGHT if is_newton else LOOSE)
        self.stop_reason = self.why_stop(objective, Step(start, direction, end, is_newton))
        return end

    def _is_stale(self, objective: Objective) -> bool:
        """A linear model's Hessian changes slowly, so a dear one is kept while it works."""
        # The updates of one that is kept also learn the curvature of a penalty's function.
        is_worth_keeping = objective.penalty.function or not has_cheap_hessian(objective)
        if not (is_linear(objective) and is_worth_keeping and self.progress.inverse.measurement):
            return True
        recent = self.progress.decrements[-3:]
        fall = FAST_FALL**2 if len(recent) == 3 else FAST_FALL / 2  # less is asked of a first step
        return len(recent) > 1 and recent[-1] * fall > recent[0]

    def start(self, objective: Objective, vector: Array) -> Point:
        """From the optimum of a sample, with its Hessian, if there are rows to spare."""
        if len(vector) > DENSE_PARAMETERS or not (sample := sampled(objective)):
            return super().start(objective, vector)
        noise = len(vector) / sample.rows.shape[0]  # how far above the optimum that is, roughly
        solver = Newton(tol=noise / SAVING)
        estimate = solver.start(sample, vector)
        for _ in range(MOST_SAMPLE_STEPS):
            estimate = solver.iterate(sample, estimate)
            if solver.stop_reason:
                break
        point, inverse = point_at(objective, estimate.vector), self.progress.inverse
        latest = solver.progress.inverse.measurement  # if it was of the whole sample, it serves
        place = latest.vector if latest and not latest.is_sampled else point.vector
        inverse.measure(objective, point, Measurement(place, is_sampled=True))
        decrement = -point.gradient @ inverse.direction(objective, point) / 2
        # Only if `vector` is about as good on the sample is it worth a pass over all rows.
        margin = sample.value_at(vector) - max(point.value, estimate.value)
        if margin > CLEARLY * max(decrement, noise * abs(point.value)):
            return point
        if point.value <= (value := objective.value_at(vector)):
            return point
        if point.value - decrement > value + CLEARLY * decrement:  # the sample misled
            inverse.measurement = None
        return super().start(objective, vector)
