"""What `Newton` and `LBFGS` share: the start, the stopping rule, and what is kept between steps."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minilearn.engine.budgets import DENSE_PARAMETERS, SERIAL_WORK
from minilearn.engine.checks import Array, check_amount, check_count
from minilearn.engine.threads import single_threaded_blas
from minilearn.nn.cache import cached
from minilearn.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.state import State
from minilearn.solvers import stopping
from minilearn.solvers.curvature.base import Curvature
from minilearn.solvers.inverse_hessian import InverseHessian, Measurement
from minilearn.solvers.line_search import LOOSE, ROUNDING, TIGHT, Point, line_search
from minilearn.solvers.sampling import has_dear_passes, sampled
from minilearn.solvers.separation import moves_unsaturated
from minilearn.solvers.stopping import LOOSE_TOL, NO_LOSS, TIGHT_TOL, Step
from minilearn.solvers.structure import is_linear
from minilearn.solvers.warm_start import initial_vector

ROUGH, FINE = 0.3, 1e-8  # accuracies of conjugate gradients: to make a step, and to end on one
POOR_GAIN = 0.25  # of its promise: after such a Newton step, the next Hessian is damped
MOST_CATCHING_UP = 10  # steps in which a stand-in for the user's start must get below it


@dataclass
class Progress(State):
    """What the steps on one objective have found."""

    inverse: InverseHessian
    decrements: list[float] = field(default_factory=list)  # relative, since the last measurement
    needs_hessian: bool = False  # the last step failed
    needs_damping: bool = False
    floor: float = 0.0  # a loss below this is rounding
    last: tuple[Array, float, float] | None = None  # the vector, its mean loss and its value

    def to_saved(self) -> dict[str, Any]:
        measurement = self.inverse.measurement
        return {
            "measurement": measurement and tuple(measurement),
            "pairs": self.inverse.pairs,
            "decrements": self.decrements,
            "needs_hessian": self.needs_hessian,
            "needs_damping": self.needs_damping,
            "floor": self.floor,
            "last": self.last,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.inverse = InverseHessian(self.inverse.memory)
        self.inverse.measurement = saved["measurement"] and Measurement(*saved["measurement"])
        self.inverse.pairs, self.decrements = saved["pairs"], saved["decrements"]
        self.needs_hessian, self.needs_damping = saved["needs_hessian"], saved["needs_damping"]
        self.floor, self.last = saved["floor"], saved["last"]


class SecondOrder(Optimizer):
    """Subclasses define `iterate`: a direction, a search along it, and whether to stop."""

    checkpoint_keys = ("tol", "memory", "progress")
    is_proximal = True

    def __init__(self, tol: float | None, memory: int) -> None:
        self.tol = None if tol is None else check_amount("tol", tol)
        self.memory = check_count("memory", memory)
        self.progress = Progress(InverseHessian(self.memory))

    def iterate(self, objective: Objective, start: Point) -> Point:
        raise NotImplementedError

    def step(self, objective: Objective) -> float:
        self._check(objective)
        objective = cached(objective).replace(own_penalty=objective.penalty)  # look it up once
        is_serial = objective.layout.size**3 <= 2 * SERIAL_WORK
        with nullcontext() if is_serial else single_threaded_blas(), np.errstate(all="ignore"):
            end = self.iterate(objective, self._resume(objective))
            vector, value = self._finish(objective, end)
        objective.move_to(vector)
        self.progress.last = vector, objective.mean_loss(objective, vector, False)[0], value
        return value

    def _check(self, objective: Objective) -> None:
        objective.check_trainable()
        cause = f"{type(self).__name__} compares the loss from step to step, so it needs"
        if objective.is_batch:
            raise ValueError(
                f"{cause} all rows each time. Pass X and y with no batch_size, or use SGD or Adam "
                "for minibatches and streams."
            )
        if objective.is_noisy or objective.mode.seeds:
            raise ValueError(
                f"{cause} the same loss each time, but this model is random in training, as with "
                "Dropout. Use SGD or Adam, or take the random layer out and pass l2."
            )

    def _resume(self, objective: Objective) -> Point:
        """Go on from the last step if this is the same model on the same problem; else afresh."""
        vector, last = objective.vector(), self.progress.last
        is_same = last and np.array_equal(last[0], vector) and objective.penalty.allows(vector)
        if last and is_same and last[1] == objective.mean_loss(objective, vector, True)[0]:
            point = Point(vector, *objective.slope_at(vector))
            if point.value == last[2]:  # or else the penalty is another
                return point
        self.progress = Progress(InverseHessian(self.memory))
        return self.start(objective, vector)

    def warm_start(self, objective: Objective, curvature: Curvature) -> None:
        """Let the next step set out from the model as it is, with a Hessian that is at hand.

        What earlier steps have found out about the loss is kept, so only the penalty may differ.
        """
        vector, self.progress = objective.vector(), Progress(self.progress.inverse)
        self.progress.inverse.adopt(objective, curvature)
        loss = objective.mean_loss(objective, vector, True)[0]
        self.progress.last = vector, loss, objective.value_at(vector)

    def start(self, objective: Objective, vector: Array) -> Point:
        """Where to set out from. It is never higher than `vector`."""
        fresh = initial_vector(objective, vector)
        point = Point(fresh, *objective.slope_at(fresh))
        if fresh is vector or not objective.penalty.allows(vector):
            return point
        value = objective.value_at(vector)
        for _ in range(MOST_CATCHING_UP):
            if not point.value > value:
                return point
            point = self.iterate(objective, point)
        self.progress = Progress(InverseHessian(self.memory))
        return Point(vector, *objective.slope_at(vector))

    def needs_hessian(self, objective: Objective, start: Point) -> bool:
        """Whether the last step failed, or seems to have converged, which only a Hessian shows."""
        progress, tol = self.progress, stopping.tolerance(objective, self.tol)
        if progress.needs_hessian or not progress.decrements or progress.decrements[-1] > tol:
            return progress.needs_hessian
        return not self._trusts_estimate(objective, start)

    def newton_direction(self, objective: Objective, start: Point) -> Array:
        """Measure the Hessian, and solve by it."""
        progress, inverse = self.progress, self.progress.inverse
        progress.decrements = []
        measurement = Measurement(start.vector, is_damped=progress.needs_damping)
        curvature = inverse.measure(objective, start, measurement)
        direction = inverse.direction(objective, start, TIGHT**2 if curvature.is_formed else ROUGH)
        if is_linear(objective) or -start.gradient @ direction > FINE * self._size(start):
            return direction
        if not curvature.is_formed:  # the units are unknown, so a rough solve proves little
            measurement = measurement._replace(most_formed=DENSE_PARAMETERS // 2)
            curvature = inverse.measure(objective, start, measurement)
            direction = inverse.direction(objective, start, FINE)
        if (downward := curvature.negative_direction()) is not None:  # a saddle
            downward = -np.copysign(1, start.gradient @ downward) * downward
            reached = line_search(objective, start, downward, LOOSE).value
            if reached < start.value + start.gradient @ direction:
                progress.decrements = [np.inf]
                return downward
        return direction

    def why_stop(self, objective: Objective, step: Step) -> str | None:
        """Take note of a step, and say why it should be the last, if it should."""
        progress, end, tol = self.progress, step.end, stopping.tolerance(objective, self.tol)
        progress.floor = progress.floor or ROUNDING * abs(step.start.value) or np.finfo(float).tiny
        progress.inverse.update(objective, step.start, end)
        ahead, size = progress.inverse.direction(objective, end), self._size(end)
        before = progress.decrements or [step.promise / size]
        progress.decrements = [*before, float(-end.gradient @ ahead / 2 / size)]

        is_stuck, was_damped = not step.gain > 0, progress.needs_damping
        is_poor = step.gain < POOR_GAIN * step.promise and step.promise > LOOSE_TOL * size
        may_damp = step.is_newton and not was_damped and is_linear(objective)
        progress.needs_damping = is_poor and may_damp
        progress.needs_hessian = is_stuck or progress.needs_damping or was_damped

        sample = self._measured_on(objective)
        if self._trusts_estimate(objective, end) and not is_stuck:
            is_near = progress.decrements[-1] <= tol
            is_done = is_near and (tol > LOOSE_TOL or stopping.is_still(sample, end.vector, ahead))
            # Scores that separate do so at their own pace, and all should be known at the end.
            is_near = is_done or (is_near and not moves_unsaturated(sample, end.vector, ahead))
        else:
            is_near = before[-1] <= max(tol, LOOSE_TOL * is_stuck)
            is_near = is_done = is_near and step.is_newton and not was_damped
        is_stalled = is_stuck and step.is_newton and not progress.needs_damping
        is_at_rest = is_near or is_stalled or 0 <= end.value < NO_LOSS
        if is_at_rest and stopping.is_separable(objective, sample, end):
            return "separable"
        return "converged" if is_done else "stalled" if is_stalled else None

    def _finish(self, objective: Objective, end: Point) -> tuple[Array, float]:
        """A last step needs no gradient at its end. It adds digits, or saves half a dear pass."""
        inverse, stay, tol = self.progress.inverse, (end.vector, end.value), LOOSE_TOL
        if not has_dear_passes(objective):
            if self.stop_reason != "converged":
                return stay
            step = inverse.direction(objective, end)
            vector = objective.penalty.project(end.vector, end.vector + step)
            value = objective.value_at(vector)  # its gain may be too small for the loss to show
            return (vector, value) if value <= end.value + TIGHT_TOL * abs(end.value) else stay
        # Would the decrement be small enough, if it fell once more as it just did?
        *_, before, now = self.progress.decrements
        is_open = self.tol is None and not self.stop_reason and objective.penalty.is_smooth
        if is_open and 0 < now**2 <= tol * before and self._trusts_estimate(objective, end):
            step = inverse.direction(objective, end)
            if last := stopping.last_step(objective, self._measured_on(objective), end, step, tol):
                self.stop_reason = "converged"
                return last
        return stay

    def _trusts_estimate(self, objective: Objective, point: Point) -> bool:
        """Whether the decrement at a new point rests on a Hessian that was formed."""
        inverse = self.progress.inverse
        if not (inverse.measurement and is_linear(objective)) or inverse.measurement.is_damped:
            return False
        return inverse.curvature(objective, point).is_formed

    def _measured_on(self, objective: Objective) -> Objective:
        measurement = self.progress.inverse.measurement
        return (sampled(objective) if measurement and measurement.is_sampled else None) or objective

    def _size(self, point: Point) -> float:
        return max(abs(point.value), self.progress.floor)

    def release(self) -> None:
        self.progress.inverse.release()
