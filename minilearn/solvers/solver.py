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
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine import Array, budgets, single_threaded_blas
from minilearn.objective import Objective
from minilearn.solvers import saturation, steps
from minilearn.solvers.hessian import GeneralHessian, Hessian
from minilearn.solvers.plan import LOOSE_TOL, SAMPLE_RATIO, TIGHT_TOL, Plan
from minilearn.solvers.posterior import hessian_at
from minilearn.solvers.start import unsaturated_start
from minilearn.solvers.steps import ROUNDING, Point
from minilearn.solvers.structure import BlockLoss

# When to measure the Hessian again.
MEMORY = 20  # the most BFGS updates that are kept
MIN_FALL = 4  # Newton keeps an expensive Hessian while each step divides the decrement by this
MAX_STEP_GROWTH = 100  # near a minimum steps shrink, so this growth shows a useless Hessian
MAX_DRIFT = 0.3  # a mean move of the logits, which changes their curvature by up to 35%
POOR_GAIN = 0.25  # if a Newton step gains under this fraction of its decrement, damp the next

# Relative accuracies of conjugate gradients: for a step without a matrix, to refine the solution
# from a singular matrix, and where the solution must be exact.
STEP_ACCURACY, REFINING_ACCURACY, FULL_ACCURACY = 0.3, 0.01, 1e-8

# The start.
MAX_START_STEPS = 20  # to solve a sample, or for a replacement to get below the caller's start
CLEAR_MARGIN = 4  # a difference of this many times its uncertainty is real

# The end.
NEAR_MINIMUM = 1e-8  # the relative decrement below which a network is examined for a saddle
SADDLE_STEPS = 0.25 ** np.arange(6)  # the lengths that are tried along negative curvature
LAST_MOVE = 0.03  # a step that moves no logit further changes no row's curvature by over 3%
PERFECT_LOSS = 1e-10  # a log loss below this has every row right

DirectionRule = Callable[[Point, Callable[[Array], Array]], Array]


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
    if fixed is not None:
        lower, upper = objective.penalty.bounds or (-np.inf, np.inf)
        bounds = np.where(fixed, start, lower), np.where(fixed, start, upper)
        objective = objective.with_penalty(replace(objective.penalty, bounds=bounds))
    penalty, method = objective.penalty, method or ("lbfgs" if plan.prefers_lbfgs else "newton")
    solver = Solver(objective, plan, tol, method, MEMORY, direction)
    with numerical_settings(len(start)):
        values = solver.run(start, hessian, max_steps)
        vector, value, gradient = solver.point
        return Minimum(
            vector=vector,
            value=value,
            gradient=gradient,
            refined=solver.refined,
            decrement=solver.decrement,
            reason=solver.reason or "epochs",
            values=values or [value],
            separating=solver.separating,
            hessian=solver.hessian.under(penalty, ~penalty.is_at_edge(vector)),
        )


@contextmanager
def numerical_settings(size: int) -> Iterator[None]:
    """Silence overflow, which the solver checks for, and keep BLAS's threads out of the result."""
    may_start_threads = size**3 > 2 * budgets.SERIAL_WORK
    with single_threaded_blas() if may_start_threads else nullcontext(), np.errstate(all="ignore"):
        yield


class Measurement(NamedTuple):
    """Where and how a Hessian was measured. A checkpoint stores this in place of the matrix."""

    vector: Array
    is_sampled: bool = False
    is_damped: bool = False
    max_dense: int | None = None
    free: Array | None = None


class Solver:
    """One minimisation. Call `start` or `restore`, and then `iterate` until there is a `reason`."""

    # With the measurement and the point, these are all that a checkpoint needs.
    SAVED = ("step", "is_newton_step", "pairs", "decrements", "floor")

    point: Point
    step: Array  # `-B g` at the point
    hessian: Hessian
    measurement: Measurement
    pairs: list[tuple[Array, Array]]  # the BFGS updates
    decrements: list[float]  # relative to the value, at each point since the measurement
    floor: float  # a smaller value is rounding error, beside the value at the start
    is_newton_step = False  # `step` rests on the Hessian of all rows at this very point
    max_drift = MAX_DRIFT
    reason: str | None = None
    separating: Array | None = None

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

    def run(self, start: Array, hessian: Hessian | None, max_steps: int) -> list[float]:
        """Iterate to the end, and return the value after each step."""
        self.start(start, hessian)
        values: list[float] = []
        while not self.reason and len(values) < max_steps:
            self.iterate()
            values.append(self.point.value)
        if self.measurement.is_damped:  # callers take standard errors from the Hessian
            self._measure_here()
        return values

    def iterate(self) -> None:
        """Take one step. Then stop, or find the next step, with a new Hessian if one is due."""
        self.reason = self.separating = None
        start, predicted_gain = self.point, self.decrement
        was_newton_step, was_damped = self.is_newton_step, self.measurement.is_damped
        flatness = steps.TIGHT if was_newton_step else steps.LOOSE
        is_capped = bool(self.direction_rule) or not self.penalty.is_smooth
        self.point = steps.line_search(self.objective, start, self.step, flatness, is_capped)

        gain = start.value - self.point.value
        is_stuck = not gain > 0
        is_poor = gain < POOR_GAIN * predicted_gain and predicted_gain > LOOSE_TOL * self.scale
        needs_damping = is_poor and was_newton_step and self.plan.is_linear and not was_damped
        # Rounding can defeat the line search before the decrement reaches a tight tolerance.
        tol = max(self.tol, LOOSE_TOL) if is_stuck else self.tol
        was_near = was_newton_step and not was_damped and self.decrements[-1] <= tol
        if was_near and (is_stuck or not self._can_estimate()):
            self._stop("converged")
        elif was_newton_step and is_stuck and not needs_damping:
            self._stop("stalled")
        elif 0 <= self.point.value < PERFECT_LOSS:
            self._stop(None)

        step, change = self.point.vector - start.vector, self.point.gradient - start.gradient
        if self.penalty.is_smooth and step @ change > 0:  # at a kink the gradient jumps
            self.pairs = [*self.pairs, (step, change)][-self.memory :]
        self._find_step()
        if not self.reason:
            self._review(is_stuck or needs_damping or was_damped, needs_damping)

    def _review(self, needs_hessian: bool = False, needs_damping: bool = False) -> None:
        """Stop if the Hessian at hand shows convergence. Otherwise measure one if that is due."""
        if not needs_hessian and self.decrements[-1] <= self.tol:
            if self._can_estimate() and not self._has_drifted():
                self._stop_if_still()
            else:
                needs_hessian = True
        if not self.reason and (needs_hessian or self._is_hessian_due()):
            self._measure_here(needs_damping)

    @property
    def decrement(self) -> float:
        return float(-self.point.gradient @ self.step / 2)

    @property
    def scale(self) -> float:
        """What `tol` is relative to."""
        return max(abs(self.point.value), self.floor)

    @property
    def refined(self) -> Array:
        """Where the next full step would end."""
        return self.penalty.project(self.point.vector, self.point.vector + self.step)

    def _find_step(self, accuracy: float | None = None, is_newton_step: bool = False) -> None:
        self.step, self.is_newton_step = self._direction(accuracy), is_newton_step
        self.decrements.append(self.decrement / self.scale)

    def _direction(self, accuracy: float | None = None) -> Array:
        if self.direction_rule:  # a rule solves for its constraints too, and needs all digits
            accuracy = None if self.hessian.is_formed else FULL_ACCURACY
        inverse = steps.InverseHessian(self.hessian, self.pairs, accuracy, ROUNDING * self.scale)
        if self.direction_rule:
            solve = partial(inverse.times, free=steps.free_entries(self.penalty, self.point))
            return self.direction_rule(self.point, partial(np.apply_along_axis, solve, 0))
        if self.penalty.is_smooth:
            return -inverse.times(self.point.gradient)
        return steps.active_set_step(self.penalty, self.point, inverse.times)

    # Measuring the Hessian

    def _is_hessian_due(self) -> bool:
        age = len(self.decrements) - 1  # the steps taken with this Hessian
        if not age:
            return False
        # A penalty's function has curvature that only the BFGS updates learn. Without one, the
        # Hessian is replaced if that is cheap, or if it lets a step along flat scores run away.
        if self.hessian.is_formed and not self.penalty.function:
            last_length = np.linalg.norm(self.pairs[-1][0]) if self.pairs else np.inf
            is_cheap = self.method == "newton" and self.plan.has_cheap_hessian
            if is_cheap or np.linalg.norm(self.step) > MAX_STEP_GROWTH * last_length:
                return True
        if self.method == "lbfgs":  # it has no updates to go by under L1 or bounds
            is_affordable = len(self.step) <= self.plan.max_dense
            return (age >= self.memory and is_affordable) or not self.penalty.is_smooth
        if not self.plan.is_linear:
            return True
        recent = self.decrements[-3:]
        min_fall = MIN_FALL**2 if age > 1 else MIN_FALL / 2  # the first step had no update yet
        return recent[-1] * min_fall > recent[0]

    def _measure_here(self, is_damped: bool = False, is_first: bool = False) -> None:
        """Measure the Hessian at the point, and find Newton's step."""
        vector = self.point.vector
        # Far from the minimum a sample serves. If a Hessian from nearby has failed, use all rows.
        is_sampled = bool(self.plan.sample_size) and (is_first or self._has_drifted())
        self._measure(Measurement(vector, is_sampled, is_damped))
        accuracy = REFINING_ACCURACY if self.hessian.is_formed else STEP_ACCURACY
        self._find_step(accuracy, is_newton_step=not is_sampled)
        if self.plan.is_linear or self.decrements[0] > NEAR_MINIMUM:
            return
        # A network's parameters have unknown units, so a rough solution cannot confirm a minimum.
        if not self.hessian.is_formed:
            self._measure(Measurement(vector, max_dense=budgets.DENSE_PARAMETERS // 2))
            self._find_step(FULL_ACCURACY, is_newton_step=True)
        if (escape := self._escape_from_saddle()) is not None:
            self.step, self.decrements = escape, [np.inf]

    def _escape_from_saddle(self) -> Array | None:
        """A step along negative curvature, if one gains more than Newton's step can."""
        assert isinstance(self.hessian, GeneralHessian)
        if (downward := self.hessian.negative_direction(FULL_ACCURACY)) is None:
            return None
        vector, value, gradient = self.point
        downward *= -np.copysign(1, gradient @ downward)
        to_beat = value - max(2 * self.decrement, self.tol * self.scale)
        trials = (length * downward for length in SADDLE_STEPS)
        return next((s for s in trials if self.objective.value_at(vector + s) < to_beat), None)

    def _measure(self, measurement: Measurement, hessian: Hessian | None = None) -> None:
        """Replace the Hessian by a new measurement, or by one that has already been made."""
        vars(self).pop("hessian", None)  # two Hessians need not fit in memory together
        free = steps.free_entries(self.penalty, self.point)
        self.measurement = measurement._replace(free=free)
        self.hessian = hessian.under(self.penalty, free) if hessian else self._measured_hessian()
        self.decrements = []
        if self.hessian.is_formed:  # otherwise the updates still improve the preconditioner
            self.pairs = []

    def _measured_hessian(self) -> Hessian:
        vector, is_sampled, is_damped, max_dense, free = self.measurement
        objective = self.plan.sampled(self.objective) if is_sampled else self.objective
        loss = saturation.damped(BlockLoss.of(objective)) if is_damped else None
        return hessian_at(objective, vector, self.plan, free, max_dense, loss)

    def _has_drifted(self) -> bool:
        """Whether the scores have moved far since the Hessian was measured."""
        origin, step = self.measurement.vector, self.point.vector - self.measurement.vector
        return not saturation.mean_move(self.objective, origin, step) <= self.max_drift

    # Stopping

    def _can_estimate(self) -> bool:
        """Whether B is accurate enough to end the fit by its decrement, without taking the step.

        Otherwise, the fit ends after a Newton step whose decrement was within `tol`.
        """
        return self.plan.is_linear and self.hessian.is_formed and not self.measurement.is_damped

    def _stop_if_still(self) -> None:
        """A rare column or a far outlier can hide a long way to go behind a small decrement."""
        is_enough = self.tol > LOOSE_TOL or self.objective.loss.has_minimum
        move = self.hessian.objective, self.point.vector, self.step
        if is_enough or saturation.largest_move(*move) <= saturation.VISIBLE_MOVE:
            self._stop("converged")
        elif not saturation.count_moved(*move)[1]:
            self._stop(None)  # only saturated scores are still moving

    def _stop(self, reason: str | None) -> None:
        """Stop as "separable" if there is no minimum. Otherwise stop for `reason`, if any."""
        objective, (vector, value, _) = self.objective, self.point
        self.reason = reason
        if not saturation.may_separate(objective, self.plan):
            return
        # The test costs a Hessian, so it is made only if the vector has saturated some score.
        if saturation.count_moved(self.hessian.objective, vector, vector)[0]:
            self.separating = saturation.separating_direction(objective, vector, self.plan)
        is_perfect = objective.loss.has_minimum is False and value < PERFECT_LOSS
        if is_perfect or self.separating is not None:
            self.reason = "separable"

    def try_last_step(self) -> tuple[Array, float]:
        """The vector and the value to report: those after `step`, if that step can end the fit.

        A last step needs no gradient at its end. Where passes are cheap, it follows convergence,
        to double the correct digits. Where they are expensive, it replaces the last iteration,
        which saves half a pass.
        """
        vector, value, _ = self.point
        is_polishing = self.reason == "converged" and not self.plan.has_expensive_passes
        if is_polishing or self._is_one_step_away():
            last_value = self.objective.value_at(self.refined)
            # If the gain misses the decrement by a fraction f, then f² of the decrement is left.
            miss = value - last_value - self.decrement
            is_converged = is_polishing or miss**2 <= self.tol * self.scale * self.decrement
            if is_converged and last_value <= value + TIGHT_TOL * self.scale:
                self.reason, vector, value = "converged", self.refined, last_value
        return vector, value

    def _is_one_step_away(self) -> bool:
        """Whether a short step would bring the decrement within `tol`, at its latest rate."""
        is_eligible = self.plan.has_expensive_passes and self.penalty.is_smooth and not self.reason
        if not (is_eligible and self._can_estimate() and len(self.decrements) > 1):
            return False
        *_, before, now = self.decrements
        if not 0 < now**2 <= self.tol * before or self._has_drifted():
            return False
        move = saturation.largest_move(self.hessian.objective, self.point.vector, self.step)
        return bool(self.objective.loss.has_minimum) or move <= LAST_MOVE

    # Starting

    def start(self, vector: Array, hessian: Hessian | None = None) -> None:
        """Set out from `vector`, or from a better point if there is no Hessian and no rule."""
        if hessian or self.direction_rule:
            vector = self.penalty.clipped(vector)
            self._set_out(Point(vector, *self.objective.slope_at(vector)), hessian)
            self._review()
        elif not self._start_from_sample(vector):
            self._start_unsaturated(vector)

    def _set_out(self, point: Point, hessian: Hessian | None = None) -> None:
        self.point, self.pairs, self.reason = point, [], None
        self.floor = max(ROUNDING * abs(point.value), np.finfo(float).tiny)
        if hessian:
            is_sampled = hessian.objective.rows is not self.objective.rows
            self._measure(Measurement(hessian.vector, is_sampled), hessian)
            self._find_step()
        elif self.method == "lbfgs":  # a diagonal preconditioner makes the units irrelevant
            self._measure(Measurement(point.vector, max_dense=0))
            self._find_step()
        else:
            self._measure_here(is_first=True)

    def _start_from_sample(self, vector: Array) -> bool:
        """Set out from the minimum of the plan's sample. Return whether that beats `vector`."""
        objective, plan = self.objective, self.plan
        if self.method != "newton" or not plan.sample_size or len(vector) > plan.max_dense:
            return False
        sample = plan.sampled(objective)
        # By Wilks' theorem, the sample's minimum is about this fraction above the true one.
        noise = len(vector) / sample.rows.shape[0]
        sample_plan = Plan.by_size(sample, plan.structure)
        rough = Solver(sample, sample_plan, noise / SAMPLE_RATIO, self.method, self.memory)
        rough.max_drift = np.inf  # a start is not worth another Hessian
        rough.run(vector, None, MAX_START_STEPS)
        point = steps.point_at(objective, rough.point.vector)
        if not np.isfinite(point.value):
            return False
        # A large sample has a sample in turn, whose Hessian would be too noisy for all rows.
        self._set_out(point, None if rough.measurement.is_sampled else rough.hessian)
        # A pass over all rows at `vector` is needed only if the sample leaves any doubt.
        advantage = sample.value_at(vector) - max(point.value, rough.point.value)
        if advantage > CLEAR_MARGIN * max(self.decrement, noise * self.scale):
            return True
        return point.value <= objective.value_at(vector)

    def _start_unsaturated(self, vector: Array) -> None:
        """Replace a start that saturates the model, unless a few steps leave that still higher."""
        self._set_out(unsaturated_start(self.objective, vector, self.plan))
        if self.point.vector is vector or not self.penalty.allows(vector):
            return
        value = self.objective.value_at(vector)
        for _ in range(MAX_START_STEPS):
            if not self.point.value > value:
                return
            self.iterate()
        self._set_out(Point(vector, *self.objective.slope_at(vector)))

    # Checkpoints

    def to_saved(self) -> dict[str, Any]:
        saved = {name: copy(getattr(self, name)) for name in self.SAVED}
        return saved | {"measurement": tuple(self.measurement)}

    def restore(self, vector: Array, saved: dict[str, Any]) -> None:
        """Go on from `to_saved`. The Hessian is measured again where it was, to the same bits."""
        vars(self).update({name: copy(saved[name]) for name in self.SAVED if name in saved})
        self.point = Point(vector, *self.objective.slope_at(vector))
        self.measurement = Measurement(*saved["measurement"])
        self.hessian = self._measured_hessian()
        if "step" not in saved:  # a file of format 2
            self.step = self._direction()
