"""`minimize`: the one loop behind `Newton`, `LBFGS` and the classifier's fits.

Each iteration searches along `-B g`. g is the gradient, and B is the inverse of the last Hessian
that was measured, with BFGS updates from the steps since. Newton's method and L-BFGS differ only in
how often they measure.

The Newton decrement `g B g / 2` estimates how far the value is above the minimum. A fit has
converged when the decrement is below `tol` times the value, and B can be trusted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.budgets import DENSE_PARAMETERS, SERIAL_WORK
from minilearn.engine.checks import Array
from minilearn.engine.threads import single_threaded_blas
from minilearn.objective import Objective
from minilearn.solvers import saturation
from minilearn.solvers.active_set import constrained_step, free_entries
from minilearn.solvers.hessian import GeneralHessian, Hessian, conjugate_gradients
from minilearn.solvers.line_search import LOOSE, ROUNDING, TIGHT, Point, line_search, point_at
from minilearn.solvers.plan import LOOSE_TOL, SAMPLE_RATIO, Plan
from minilearn.solvers.posterior import hessian_at
from minilearn.solvers.start import unsaturated_start
from minilearn.solvers.structure import BlockLoss, with_penalty

# When to measure the Hessian again.
MEMORY = 20  # the most BFGS updates that are kept
MIN_FALL = 4  # Newton keeps an expensive Hessian while each step divides the decrement by this
MAX_DRIFT = 0.3  # a mean move of the logits, which changes their curvature by up to 35%
POOR_GAIN = 0.25  # if a Newton step gains under this fraction of its decrement, damp the next

# Relative accuracies of conjugate gradients: for a step without a matrix, to refine the solution
# from a singular matrix, and to confirm the minimum of a model that is not linear.
STEP_ACCURACY, REFINING_ACCURACY, FINAL_ACCURACY = 0.3, 0.01, 1e-8
SADDLE_STEPS = 0.25 ** np.arange(6)  # the lengths that are tried along negative curvature
PERFECT_LOSS = 1e-10  # a log loss below this has every row right

# The start.
MAX_START_STEPS = 20  # to solve a sample, or for a replacement to get below the caller's start
CLEAR_MARGIN = 4  # a difference of this many times its uncertainty is real

Solve = Callable[[Array], Array]
DirectionRule = Callable[[Point, Solve], Array]


class Minimum(NamedTuple):
    """The result of `minimize`."""

    vector: Array
    value: float
    gradient: Array
    refined: Array  # `vector` after one more Newton step, which has not been evaluated
    decrement: float  # the estimated distance of `value` from the minimum
    reason: str  # "converged", "separable", "stalled" or "epochs"
    values: list[float]  # the value after each step, or at the start if none was needed
    separating: Array | None  # if "separable", the direction in which the value falls for ever
    hessian: Any  # the last one used, perhaps on the sample; for a linear model, a `Posterior`


def minimize(
    objective: Objective,
    start: Array,
    plan: Plan,
    tol: float | None = None,
    hessian: Hessian | None = None,
    *,
    method: str | None = None,
    fixed: Array | None = None,
    direction: DirectionRule | None = None,
    max_steps: int = 200,
) -> Minimum:
    """Minimise an objective from the vector `start`. The model is not changed.

    - `hessian` is an earlier Hessian of the same loss, under any penalty, to set out with.
    - `method` is "newton" or "lbfgs". By default the plan chooses it, and `tol` too.
    - `fixed` marks the entries that keep their values from `start`.
    - `direction(point, solve)` gives each step under constraints that `start` satisfies. `solve`
      multiplies by the inverse Hessian. The line search never goes beyond the full step.
    """
    penalty = objective.penalty
    if fixed is not None:
        lower, upper = penalty.bounds or (-np.inf, np.inf)
        bounds = np.where(fixed, start, lower), np.where(fixed, start, upper)
        penalty = replace(penalty, bounds=bounds)
    method = method or ("lbfgs" if plan.prefers_lbfgs else "newton")
    solver = Solver(with_penalty(objective, penalty), plan, tol, method, MEMORY, direction)
    with numerical_settings(len(start)):
        solver.start(start, hessian)
        values: list[float] = []
        while not solver.reason and len(values) < max_steps:
            solver.iterate()
            values.append(solver.point.value)
        return solver.result(values)


@contextmanager
def numerical_settings(size: int) -> Iterator[None]:
    """Silence overflow, which the solver checks for, and keep BLAS's threads out of the result."""
    may_start_threads = size**3 > 2 * SERIAL_WORK
    with single_threaded_blas() if may_start_threads else nullcontext(), np.errstate(all="ignore"):
        yield


class Measurement(NamedTuple):
    """Where and how a Hessian was measured. A checkpoint stores this in place of the matrix."""

    vector: Array
    is_sampled: bool = False
    is_damped: bool = False
    max_dense: int | None = None
    free: Array | None = None


@dataclass
class Progress:
    """What the solver carries from one iteration to the next, besides the point."""

    measurement: Measurement | None = None
    # The BFGS updates: each is a step, and the change of the gradient over that step.
    pairs: list[tuple[Array, Array]] = field(default_factory=list)
    # The relative decrement at each point since the Hessian was measured.
    decrements: list[float] = field(default_factory=list)
    needs_hessian: bool = False
    needs_damping: bool = False
    floor: float = 0.0  # a value below this is rounding error, beside the first value


class Solver:
    """One minimisation. Call `start` or `resume`, and then `iterate` until there is a `reason`."""

    point: Point
    hessian: Hessian
    step: Array  # `-B g` at the point

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        tol: float | None,
        method: str,
        memory: int,
        direction_rule: DirectionRule | None = None,
    ) -> None:
        self.objective, self.plan, self.penalty = objective, plan, objective.penalty
        self.tol = plan.tol if tol is None else tol
        self.method, self.memory, self.direction_rule = method, memory, direction_rule
        self.progress = Progress()
        self.reason: str | None = None
        self.separating: Array | None = None
        self.is_newton_step = False  # `step` rests on the Hessian of all rows at this very point

    def iterate(self) -> None:
        """Measure the Hessian if that is due, take a step, and decide whether to stop."""
        if self._is_hessian_due():
            self._measure_here()
        progress, start, predicted_gain = self.progress, self.point, self._decrement()
        measurement = progress.measurement
        assert measurement
        is_newton_step, self.is_newton_step = self.is_newton_step, False

        flatness = TIGHT if is_newton_step else LOOSE
        is_capped = self.direction_rule is not None
        self.point = line_search(self.objective, start, self.step, flatness, is_capped)
        self._add_bfgs_update(start)
        self._find_step()

        gain = start.value - self.point.value
        is_stuck = not gain > 0
        is_poor = gain < POOR_GAIN * predicted_gain and predicted_gain > LOOSE_TOL * self._scale()
        may_damp = is_newton_step and self.plan.is_linear and not measurement.is_damped
        progress.needs_damping = is_poor and may_damp
        progress.needs_hessian = is_stuck or progress.needs_damping or measurement.is_damped

        if not is_stuck and self._judge_by_estimate():
            return
        # Rounding can defeat the line search before the decrement reaches a tight tolerance.
        tol = max(self.tol, LOOSE_TOL) if is_stuck else self.tol
        if is_newton_step and not measurement.is_damped and progress.decrements[0] <= tol:
            self._stop("converged")
        elif is_newton_step and is_stuck and not progress.needs_damping:
            self._stop("stalled")
        elif 0 <= self.point.value < PERFECT_LOSS:
            self._stop(None)

    def result(self, values: list[float]) -> Minimum:
        vector, value, gradient = self.point
        assert self.progress.measurement
        if self.progress.measurement.is_damped:
            self.progress.needs_damping = False
            self._measure_here()
        return Minimum(
            vector=vector,
            value=value,
            gradient=gradient,
            refined=self.refined(),
            decrement=self._decrement(),
            reason=self.reason or "epochs",
            values=values or [value],
            separating=self.separating,
            hessian=self.hessian.under(self.penalty, ~self.penalty.is_at_edge(vector)),
        )

    def refined(self) -> Array:
        """Where the next full step would end."""
        return self.penalty.project(self.point.vector, self.point.vector + self.step)

    # Starting

    def start(self, vector: Array, hessian: Hessian | None = None) -> None:
        """Set out from `vector`. Without a Hessian, a better point may take its place."""
        if hessian is not None:
            self._move_to(self.penalty.clipped(vector))
            self._adopt(hessian)
            self._judge_by_estimate()
        elif self.direction_rule:  # another point might break the constraints
            self._set_out(Point(vector, *self.objective.slope_at(vector)))
        elif not self._start_from_sample(vector):
            self._start_unsaturated(vector)

    def resume(self, point: Point, progress: Progress, hessian: Hessian | None) -> None:
        """Go on where an earlier solver ended. If its Hessian is gone, measure that again."""
        assert progress.measurement
        self.point, self.progress = point, progress
        self.hessian = hessian or self._hessian(progress.measurement)
        self.step = self._direction()

    def _move_to(self, vector: Array) -> None:
        self.point = Point(vector, *self.objective.slope_at(vector))
        self.progress, self.reason = Progress(floor=ROUNDING * abs(self.point.value)), None

    def _set_out(self, point: Point) -> None:
        self.point = point
        self.progress, self.reason = Progress(floor=ROUNDING * abs(point.value)), None
        if self.method == "lbfgs":  # a diagonal preconditioner makes the units irrelevant
            self._measure(Measurement(point.vector, max_dense=0))
            self._find_step()
        else:
            self._measure_here()

    def _start_unsaturated(self, vector: Array) -> None:
        """Replace a start that saturates the model, unless that ends above the start."""
        self._set_out(unsaturated_start(self.objective, vector, self.plan))
        if self.point.vector is vector or not self.penalty.allows(vector):
            return
        value = self.objective.value_at(vector)
        for _ in range(MAX_START_STEPS):
            if not self.point.value > value:
                self.reason = None
                return
            self.iterate()
        self._set_out(Point(vector, *self.objective.slope_at(vector)))

    def _start_from_sample(self, vector: Array) -> bool:
        """Start at the minimum of the plan's sample, if there is one and it beats `vector`."""
        objective, plan = self.objective, self.plan
        if self.method != "newton" or not plan.sample_size or len(vector) > plan.max_dense:
            return False
        sample = plan.sampled(objective)
        # By Wilks' theorem, the sample's minimum is about this fraction above the true one.
        noise = len(vector) / sample.rows.shape[0]
        sample_plan = Plan.by_size(sample, plan.structure)
        tol = noise / SAMPLE_RATIO
        rough = minimize(
            sample, vector, sample_plan, tol, method="newton", max_steps=MAX_START_STEPS
        )
        self.point = point = point_at(objective, rough.vector)
        if not np.isfinite(point.value):
            return False
        self.progress = Progress(floor=ROUNDING * abs(point.value))
        if rough.hessian.objective.rows is sample.rows:
            self._adopt(rough.hessian)
        else:
            self._measure(Measurement(point.vector, is_sampled=True))
            self._find_step()
        # A pass over all rows at `vector` is needed only if the sample leaves any doubt.
        advantage = sample.value_at(vector) - max(point.value, rough.value)
        if advantage > CLEAR_MARGIN * max(self._decrement(), noise * abs(point.value)):
            return True
        return point.value <= objective.value_at(vector) or not self.penalty.allows(vector)

    # The Hessian

    def _is_hessian_due(self) -> bool:
        progress, plan = self.progress, self.plan
        steps = len(progress.decrements) - 1
        if progress.needs_hessian or not steps:
            return progress.needs_hessian
        if self.method == "lbfgs":
            is_affordable = len(self.step) <= plan.max_dense
            # There are no BFGS updates under L1 or bounds.
            return (steps >= self.memory and is_affordable) or not self.penalty.is_smooth
        # A penalty's function has curvature that only the BFGS updates learn.
        if not plan.is_linear or (plan.has_cheap_hessian and not self.penalty.function):
            return True
        recent = progress.decrements[-3:]
        min_fall = MIN_FALL**2 if steps > 1 else MIN_FALL / 2  # the first step has no update yet
        return recent[-1] * min_fall > recent[0]

    def _measure_here(self) -> None:
        """Measure the Hessian at the point, and find Newton's step."""
        progress, vector = self.progress, self.point.vector
        # Far from the minimum a sample serves. If a Hessian from nearby has failed, use all rows.
        is_sampled = bool(self.plan.sample_size) and self._has_drifted()
        self._measure(Measurement(vector, is_sampled, progress.needs_damping))
        self.is_newton_step = not is_sampled
        self._find_step(REFINING_ACCURACY if self.hessian.is_formed else STEP_ACCURACY)
        if self.plan.is_linear or progress.decrements[0] > FINAL_ACCURACY:
            return
        # Near the end. The units of this model's parameters are unknown, so a rough solution
        # proves little, and the point may be a saddle.
        if not self.hessian.is_formed:
            self._measure(Measurement(vector, max_dense=DENSE_PARAMETERS // 2))
            self._find_step(FINAL_ACCURACY)
        if (escape := self._escape_from_saddle()) is not None:
            self.step, progress.decrements = escape, [np.inf]

    def _escape_from_saddle(self) -> Array | None:
        """A step along negative curvature, if one gains more than Newton's step can."""
        assert isinstance(self.hessian, GeneralHessian)
        if (downward := self.hessian.negative_direction(FINAL_ACCURACY)) is None:
            return None
        vector, value, gradient = self.point
        downward *= -np.copysign(1, gradient @ downward)
        to_beat = value - max(2 * self._decrement(), self.tol * self._scale())
        steps = (length * downward for length in SADDLE_STEPS)
        return next((s for s in steps if self.objective.value_at(vector + s) < to_beat), None)

    def _measure(self, measurement: Measurement) -> None:
        vars(self).pop("hessian", None)  # two Hessians need not fit in memory together
        measurement = measurement._replace(free=self._free_entries())
        self._use(self._hessian(measurement), measurement)

    def _adopt(self, hessian: Hessian) -> None:
        is_sampled = hessian.objective.rows is not self.objective.rows
        hessian = hessian.under(self.penalty, self._free_entries())
        self._use(hessian, Measurement(hessian.vector, is_sampled, free=hessian.free))
        self._find_step()

    def _use(self, hessian: Hessian, measurement: Measurement) -> None:
        progress = self.progress
        self.hessian, progress.measurement = hessian, measurement
        progress.decrements, progress.needs_hessian = [], False
        if hessian.is_formed:  # otherwise the updates still improve the preconditioner
            progress.pairs = []

    def _hessian(self, measurement: Measurement) -> Hessian:
        vector, is_sampled, is_damped, max_dense, free = measurement
        objective = self.plan.sampled(self.objective) if is_sampled else self.objective
        loss = saturation.damped(BlockLoss.of(objective)) if is_damped else None
        return hessian_at(objective, vector, self.plan, free, max_dense, loss)

    def _has_drifted(self) -> bool:
        """Whether the scores have moved far since the Hessian was measured."""
        if (measurement := self.progress.measurement) is None:
            return True
        step = self.point.vector - measurement.vector
        if not step.any():
            return False
        return not saturation.mean_move(self.objective, measurement.vector, step) <= MAX_DRIFT

    # The step

    def _free_entries(self) -> Array:
        penalty = self.penalty
        return penalty.movable if penalty.is_smooth else free_entries(penalty, self.point)

    def _find_step(self, accuracy: float | None = None) -> None:
        self.step = self._direction(accuracy)
        self.progress.decrements.append(self._decrement() / self._scale())

    def _direction(self, accuracy: float | None = None) -> Array:
        if self.direction_rule:
            solve = partial(self._solve, REFINING_ACCURACY**3, free=self._free_entries())
            return self.direction_rule(self.point, partial(np.apply_along_axis, solve, 0))
        if self.penalty.is_smooth:
            return -self._solve(accuracy, self.point.gradient)
        return constrained_step(self.penalty, self.point, partial(self._solve, accuracy))

    def _solve(self, accuracy: float | None, target: Array, free: Array | None = None) -> Array:
        """`B target`. Given an `accuracy`, conjugate gradients refine a B that is not exact."""
        hessian = self.hessian if free is None else self.hessian.under(self.penalty, free)
        target = target * hessian.free
        inverse = partial(_two_loop_recursion, hessian, self.progress.pairs)
        if accuracy is None or (hessian.is_formed and not hessian.is_singular):
            return inverse(target)
        negligible = ROUNDING * abs(self.point.value)
        return conjugate_gradients(hessian.product, inverse, target, accuracy, negligible)[0]

    def _add_bfgs_update(self, start: Point) -> None:
        """Under L1 or bounds there is none: across a kink, the gradient jumps."""
        step, change = self.point.vector - start.vector, self.point.gradient - start.gradient
        if self.penalty.is_smooth and step @ change > 0:
            self.progress.pairs = [*self.progress.pairs, (step, change)][-self.memory :]

    def _decrement(self) -> float:
        return float(-self.point.gradient @ self.step / 2)

    def _scale(self) -> float:
        """What `tol` is relative to."""
        return max(abs(self.point.value), self.progress.floor, np.finfo(float).tiny)

    # Stopping

    def _judge_by_estimate(self) -> bool:
        """Stop if B shows convergence. Return whether its decrement was small and trustworthy."""
        progress, vector, measured = self.progress, self.point.vector, self.hessian.objective
        assert progress.measurement
        if not progress.decrements[-1] <= self.tol:
            return False
        is_trusted = self.plan.is_linear and self.hessian.is_formed
        if not is_trusted or progress.measurement.is_damped or self._has_drifted():
            progress.needs_hessian = True
            return False
        # A rare column or a far outlier can hide a long way to go behind a small decrement.
        if (
            self.tol > LOOSE_TOL
            or self.objective.loss.has_minimum
            or saturation.largest_move(measured, vector, self.step) <= saturation.VISIBLE_MOVE
        ):
            self._stop("converged")
        elif not saturation.count_moved(measured, vector, self.step)[1]:
            self._stop(None)  # only saturated scores are still moving
        return True

    def _stop(self, reason: str | None) -> None:
        """Stop as "separable" if there is no minimum, and otherwise for `reason`, if it is one."""
        objective, (vector, value, _) = self.objective, self.point
        self.reason = reason
        if not saturation.may_separate(objective, self.plan):
            return
        # The test costs a Hessian, so it is made only if some score is saturated.
        if saturation.count_saturated(self.hessian.objective, vector):
            self.separating = saturation.separating_direction(objective, vector, self.plan)
        is_perfect = objective.loss.has_minimum is False and value < PERFECT_LOSS
        if is_perfect or self.separating is not None:
            self.reason = "separable"


def _two_loop_recursion(hessian: Hessian, pairs: list[tuple[Array, Array]], target: Array) -> Array:
    """The Hessian's inverse with its BFGS updates, times `target`, as in L-BFGS."""
    curvatures = [step @ change for step, change in pairs]
    target, weights = target.copy(), []
    for (step, change), curvature in zip(pairs[::-1], curvatures[::-1]):
        weights.append(step @ target / curvature)
        target -= weights[-1] * change
    result = hessian.precondition(target)
    if pairs and not hessian.is_formed:  # scale the preconditioner to fit the latest update
        change = pairs[-1][1]
        result *= curvatures[-1] / (change @ hessian.precondition(change))
    for (step, change), curvature in zip(pairs, curvatures):
        result += (weights.pop() - change @ result / curvature) * step
    return result
