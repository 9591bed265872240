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
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine import Array, budgets, single_threaded_blas
from minilearn.objective import Objective
from minilearn.solvers import saturation, steps
from minilearn.solvers.hessian import FULL_ACCURACY, ROUNDING, GeneralHessian, Hessian
from minilearn.solvers.plan import LOOSE_TOL, SAMPLE_RATIO, TIGHT_TOL, Plan
from minilearn.solvers.posterior import hessian_class
from minilearn.solvers.steps import InverseHessian, Point

MEMORY = 20  # the most BFGS updates that are kept
MIN_FALL = 4  # Newton keeps an expensive Hessian while each step divides the decrement by this
MAX_DRIFT = 0.3  # a mean move of the logits, which changes their curvature by up to 35%
STEP_ACCURACY = 0.3  # the relative accuracy of a step that conjugate gradients find
MAX_START_STEPS = 20  # to solve a sample, or for a replacement to get below the caller's start
CLEAR_MARGIN = 4  # a difference of this many times its uncertainty is real

DirectionRule = Callable[[Point, InverseHessian], Array]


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
    direction: DirectionRule | None = None,
    max_steps: int = 200,
) -> Minimum:
    """Minimise an objective from the vector `start`. The model is not changed.

    - `hessian` is an earlier Hessian of the same loss, under any penalty, to set out with. Later
      ones are measured by its class.
    - `method` is "newton" or "lbfgs". By default the plan chooses it, and `tol` too.
    - `direction(point, inverse)` gives each step under constraints that `start` satisfies. The
      line search never goes beyond the full step.
    """
    method = method or ("lbfgs" if plan.prefers_lbfgs else "newton")
    solver = Solver(objective, plan, tol, method)
    solver.rule = direction
    with numerical_settings(len(start)):
        solver.start(start, hessian)
        values: list[float] = []
        while not solver.reason and len(values) < max_steps:
            solver.iterate()
            values.append(solver.point.value)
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
            hessian=solver.hessian.under(solver.penalty, ~solver.penalty.is_at_edge(vector)),
        )


@contextmanager
def numerical_settings(size: int) -> Iterator[None]:
    """Silence overflow, which the solver checks for, and keep BLAS's threads out of the result."""
    may_start_threads = size**3 > 2 * budgets.SERIAL_WORK
    with single_threaded_blas() if may_start_threads else nullcontext(), np.errstate(all="ignore"):
        yield


class Solver:
    """One minimisation. Call `start` or `restore`, and then `iterate` until there is a `reason`."""

    # With the point and the Hessian, these attributes are the whole state.
    SAVED = ("step", "is_newton_step", "pairs", "decrements", "floor")

    step: Array  # `-B g` at the point
    is_newton_step: bool  # `step` rests on the Hessian of all rows at this very point
    pairs: list[tuple[Array, Array]]  # the BFGS updates
    decrements: list[float]  # relative to the value, at each point since the Hessian was measured
    floor: float  # a smaller value is rounding error, beside the value at the start
    point: Point
    hessian: Hessian
    reason: str | None
    separating: Array | None = None
    rule: DirectionRule | None = None

    def __init__(
        self, objective: Objective, plan: Plan, tol: float | None, method: str, memory: int = MEMORY
    ) -> None:
        self.objective, self.plan, self.penalty = objective, plan, objective.penalty
        self.tol, self.method, self.memory = tol, method, memory
        self.hessian_class = hessian_class(plan)

    def iterate(self) -> None:
        """Take one step. Then find the next step, with a new Hessian if one is due, or stop."""
        self.reason = None
        start, was_newton_step = self.point, self.is_newton_step
        flatness = steps.TIGHT if was_newton_step else steps.LOOSE
        is_capped = bool(self.rule) or not self.penalty.is_smooth
        self.point = steps.line_search(self.objective, start, self.step, flatness, is_capped)
        if self.point is not start:
            step, change = self.point.vector - start.vector, self.point.gradient - start.gradient
            if self.penalty.is_smooth and step @ change > 0:  # at a kink the gradient jumps
                self.pairs = [*self.pairs, (step, change)][-self.memory :]
            self._find_step()
            self._review(was_newton_step)
        elif not was_newton_step:
            self._measure()
        else:
            # Rounding can defeat the line search before the decrement reaches a tight tolerance.
            self._stop("converged" if self._has_converged(LOOSE_TOL) else "stalled")

    def _review(self, was_newton_step: bool = False) -> None:
        """Stop if the fit has converged. Measure the Hessian if that is due, or to be sure."""
        is_small = self.decrements[-1] <= self.tolerance
        if is_small and self._is_hessian_valid(was_newton_step) and self._has_converged():
            self._stop("converged")
            return
        if is_small or self._is_hessian_due():
            self._measure()
        negligible = max(TIGHT_TOL, ROUNDING * np.abs(self.point.vector).max())
        if self.is_newton_step and self._has_converged():
            self._stop("converged")
        elif is_small or self.decrements[-1] <= negligible or 0 <= self.point.value <= TIGHT_TOL:
            self._stop(None)  # so little is left to gain that there may be no minimum

    @property
    def tolerance(self) -> float:
        return self.plan.tol if self.tol is None else max(self.tol, ROUNDING)

    @property
    def decrement(self) -> float:
        return float(-self.point.gradient @ self.step / 2)

    @property
    def scale(self) -> float:
        """What the tolerance is relative to."""
        return max(abs(self.point.value), self.floor)

    @property
    def refined(self) -> Array:
        """Where the next full step would end."""
        return self.penalty.project(self.point.vector, self.point.vector + self.step)

    def _find_step(self, accuracy: float | None = None) -> None:
        """Find `-B g`. With an accuracy, conjugate gradients refine it to Newton's step."""
        inverse = InverseHessian(self.hessian, self.pairs, accuracy, ROUNDING * self.scale)
        if self.rule:
            self.step = self.rule(self.point, inverse)
        elif self.penalty.is_smooth:
            self.step = -inverse.times(self.point.gradient)
        else:
            self.step = steps.active_set_step(self.point, inverse)
        self.decrements = [*self.decrements, self.decrement / self.scale]
        self.is_newton_step = False

    # Measuring the Hessian

    def _is_hessian_due(self) -> bool:
        age = len(self.decrements) - 1  # the steps taken with this Hessian
        if not age:
            return False
        if not self.penalty.is_smooth and (self.method == "lbfgs" or not self.hessian.is_exact):
            return True  # under L1 or bounds, there are no updates to improve a rough Hessian
        if self.method == "lbfgs":
            return age >= self.memory and len(self.step) <= self.plan.max_dense
        # A penalty's function has curvature that only the BFGS updates learn.
        is_cheap = self.plan.has_cheap_hessian and self.hessian.is_formed
        if not self.plan.is_linear or (is_cheap and not self.penalty.function):
            return True
        recent = self.decrements[-3:]
        min_fall = MIN_FALL**2 if age > 1 else MIN_FALL / 2  # the first step had no update yet
        return recent[-1] * min_fall > recent[0]

    def _measure(self, is_first: bool = False) -> None:
        """Measure the Hessian at the point, and find Newton's step."""
        # Far from the minimum a sample serves. If a Hessian from nearby has failed, use all rows.
        is_sampled = bool(self.plan.sample_size) and (is_first or self._has_drifted())
        self._replace_hessian(is_sampled)
        self._find_step(STEP_ACCURACY)
        if not self.plan.is_linear and self.decrements[-1] <= max(self.tolerance, LOOSE_TOL):
            self._examine_stationary_point()
        self.is_newton_step = not is_sampled

    def _examine_stationary_point(self) -> None:
        """A network may be at a saddle, or in a valley that a rough step has missed."""
        if not self.hessian.is_formed:
            self._replace_hessian(max_dense=budgets.DENSE_PARAMETERS // 2)
            self._find_step(FULL_ACCURACY)
        assert isinstance(self.hessian, GeneralHessian)
        to_beat = self.point.value - max(2 * self.decrement, self.tolerance * self.scale)
        escape = self.hessian.step_from_saddle(self.point.gradient, to_beat)
        if escape is not None:
            self.step, self.decrements = escape, [np.inf]

    def _replace_hessian(self, is_sampled: bool = False, max_dense: int | None = None) -> None:
        vars(self).pop("hessian", None)  # two Hessians need not fit in memory together
        objective = self.plan.sampled(self.objective) if is_sampled else self.objective
        free = steps.free_entries(self.penalty, self.point)
        self.hessian = self.hessian_class(objective, self.point.vector, self.plan, free, max_dense)
        self.decrements = []
        if self.hessian.is_formed:  # otherwise the updates still improve the preconditioner
            self.pairs = []

    def _has_drifted(self) -> bool:
        """Whether the scores have moved far since the Hessian was measured."""
        step = self.point.vector - self.hessian.vector
        return not saturation.mean_move(self.objective, self.hessian.vector, step) <= MAX_DRIFT

    # Stopping

    def _is_hessian_valid(self, was_newton_step: bool = False) -> bool:
        """Whether a Hessian from an earlier point, or from a sample, can confirm convergence."""
        if not self.plan.is_linear:
            return False
        # An exact Newton step squares the decrement, and a rough one divides it by about ten.
        first = self.decrements[0]
        expected = first * (first if self.hessian.is_exact else STEP_ACCURACY**2)
        if was_newton_step and expected <= self.tolerance:
            return True
        return self.hessian.is_formed and not self._has_drifted()

    def _has_converged(self, tol: float = 0) -> bool:
        """Whether the decrement is within tolerance, or `tol`, and does not hide a long way to go.

        The weight of a rare column, or of one with a far outlier, can be far from its optimum and
        yet have little to gain. So at a tight tolerance the step must also leave the scores alone.
        """
        tol = max(tol, self.tolerance)
        if not self.decrements[-1] <= tol:
            return False
        if tol > LOOSE_TOL or self.objective.loss.has_minimum:
            return True
        step = self.step
        if not (self.hessian.is_formed or self.rule):  # a rough step can miss such a column
            step = step - self.hessian.precondition(self.point.gradient)
        return not any(saturation.count_moved(self.hessian.objective, self.point.vector, step))

    def _stop(self, reason: str | None) -> None:
        """Stop as "separable" if there is no minimum. Otherwise stop for `reason`, if any."""
        objective, vector, sample = self.objective, self.point.vector, self.hessian.objective
        self.separating = saturation.find_separation(objective, vector, self.plan, sample)
        self.reason = reason if self.separating is None else "separable"

    def try_last_step(self) -> tuple[Array, float]:
        """The vector and the value to report: those after `step`, if that step can end the fit.

        A last step needs no gradient at its end. After convergence, it doubles the correct digits.
        Where passes are expensive, it replaces the last iteration, which saves half a pass.
        """
        vector, value, _ = self.point
        is_affordable = self.is_newton_step or not self.plan.has_expensive_passes
        is_polishing = self.reason == "converged" and is_affordable
        if is_polishing or (not is_affordable and self._is_one_step_away()):
            last_value = self.objective.value_at(self.refined)
            # If the gain misses the decrement by a fraction f, then f² of the decrement is left.
            miss = value - last_value - self.decrement
            is_converged = is_polishing or miss**2 <= self.tolerance * self.scale * self.decrement
            if is_converged and last_value <= value + TIGHT_TOL * self.scale:
                vector, value = self.refined, last_value
                self.reason, self.step = "converged", np.zeros_like(vector)
        return vector, value

    def _is_one_step_away(self) -> bool:
        """Whether a short step would bring the decrement within tolerance, at its latest rate."""
        if self.reason or not self.penalty.is_smooth or len(self.decrements) < 2:
            return False
        *_, before, now = self.decrements
        if now**2 > self.tolerance * before or not self._is_hessian_valid():
            return False
        move = saturation.largest_move(self.hessian.objective, self.point.vector, self.step)
        return bool(self.objective.loss.has_minimum) or move <= MAX_DRIFT

    # Starting

    def start(self, vector: Array, hessian: Hessian | None = None) -> None:
        """Set out from `vector`, or from a better point if there is no Hessian and no rule."""
        vector = self.penalty.clipped(vector)
        if hessian or self.rule:
            self._set_out(Point.at(self.objective, vector), hessian)
            self._review()
        elif not self._start_from_sample(vector):
            self._start_unsaturated(vector)

    def _set_out(self, point: Point, hessian: Hessian | None = None) -> None:
        self.point, self.pairs, self.decrements, self.reason = point, [], [], None
        self.floor = max(ROUNDING * abs(point.value), np.finfo(float).tiny)
        if hessian:
            self.hessian_class = type(hessian)
            self.hessian = hessian.under(self.penalty, steps.free_entries(self.penalty, point))
            self._find_step()
        elif self.method == "lbfgs":  # a diagonal preconditioner makes the units irrelevant
            self._replace_hessian(max_dense=0)
            self._find_step()
        else:
            self._measure(is_first=True)

    def _start_from_sample(self, vector: Array) -> bool:
        """Set out from the minimum of the plan's sample. Return whether that beats `vector`."""
        objective, plan = self.objective, self.plan
        has_sample = 0 < plan.sample_size < objective.rows.shape[0] / 2
        if self.method != "newton" or not has_sample or len(vector) > plan.max_dense:
            return False
        sample = plan.sampled(objective)
        # By Wilks' theorem, the sample's minimum is about this fraction above the true one.
        noise = len(vector) / sample.rows.shape[0]
        rough = Solver(sample, Plan.of(sample), None, "newton")
        rough.start(vector)
        for _ in range(MAX_START_STEPS):
            if rough.reason or rough.decrements[-1] <= noise / SAMPLE_RATIO:
                break
            rough.iterate()
        point = steps.trial_point(objective, rough.point.vector)
        if not np.isfinite(point.value):
            return False
        # A large sample has a sample in turn, whose Hessian would be too noisy for all rows.
        self._set_out(point, rough.hessian if rough.hessian.objective.rows is sample.rows else None)
        # A pass over all rows at `vector` is needed only if the sample leaves any doubt.
        advantage = sample.value_at(vector) - max(point.value, rough.point.value)
        if advantage > CLEAR_MARGIN * max(self.decrement, noise * self.scale):
            return True
        return point.value <= objective.value_at(vector)

    def _start_unsaturated(self, vector: Array) -> None:
        """Replace a start that saturates the model, unless a few steps leave that still higher."""
        self._set_out(saturation.unsaturated_start(self.objective, vector, self.plan))
        if self.point.vector is vector:
            return
        value = self.objective.value_at(vector)
        for _ in range(MAX_START_STEPS):
            if not self.point.value > value:
                return
            self.iterate()
        self._set_out(Point.at(self.objective, vector))

    # Checkpoints

    def to_saved(self) -> dict[str, Any]:
        """The state as plain data. In place of the Hessian, it says how that was measured."""
        hessian = self.hessian
        is_sampled = hessian.objective.rows is not self.objective.rows
        saved = {name: getattr(self, name) for name in self.SAVED}
        return saved | {"hessian": (is_sampled, hessian.vector, hessian.free, hessian.max_dense)}

    def restore(self, vector: Array, saved: dict[str, Any]) -> None:
        """Go on from `to_saved`. The Hessian is measured again where it was, to the same bits."""
        vars(self).update({name: saved[name] for name in self.SAVED})
        self.point = Point.at(self.objective, vector)
        is_sampled, origin, free, max_dense = saved["hessian"]
        objective = self.plan.sampled(self.objective) if is_sampled else self.objective
        self.hessian = self.hessian_class(objective, origin, self.plan, free, max_dense)
