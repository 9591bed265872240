"""The inverse Hessian of `Newton` and `LBFGS`: the last one measured, with BFGS updates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from autograd.tracer import getval

from minilearn.engine.checks import Array
from minilearn.engine.forward import Output
from minilearn.losses import Loss, as_columns
from minilearn.objective import Objective, mean_loss
from minilearn.solvers.active_set import constrained_step, free_entries
from minilearn.solvers.curvature import curvature_at
from minilearn.solvers.curvature.base import Curvature, conjugate_gradients
from minilearn.solvers.line_search import ROUNDING, Point
from minilearn.solvers.sampling import sampled
from minilearn.solvers.separation import row_slopes

SLOPE_AS_CURVATURE = 0.1


class Measurement(NamedTuple):
    """Where and how a Hessian was measured, which is all that a checkpoint needs of it."""

    vector: Array
    is_sampled: bool = False
    is_damped: bool = False
    most_formed: int | None = None


class _Damped(Loss):
    """A row that is saturated against its label has a slope but no curvature, and so asks for an
    endless step. This loss counts a share of each slope as curvature."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def per_sample(self, output: Output, y: Array) -> Any:
        z, losses = as_columns(output.values, len(y)), self.loss.per_sample(output, y)
        extra = SLOPE_AS_CURVATURE * np.abs(row_slopes(self.loss, output, y)) * (z - getval(z)) ** 2
        return losses.reshape(len(y), -1).mean(axis=1) + extra.sum(axis=1) / 2


class InverseHessian:
    def __init__(self, memory: int) -> None:
        self.memory = memory
        self.measurement: Measurement | None = None
        self.pairs: list[tuple[Array, Array]] = []  # steps, each with the gradient's change
        self.ridge: Any = 0.0  # the penalty's diagonal, which those changes include
        self._curvature: Curvature | None = None
        self._latest: tuple[Array, Array] | None = None  # a gradient, and its direction

    def measure(self, objective: Objective, point: Point, measurement: Measurement) -> Curvature:
        self.measurement, self._curvature, self._latest = measurement, None, None
        curvature = self.curvature(objective, point)
        if curvature.is_formed:
            self.pairs = []
        return curvature

    def adopt(self, objective: Objective, curvature: Curvature) -> None:
        """Go on under another penalty, and with what the pairs say of the loss."""
        added, self.ridge = objective.penalty.diagonal - self.ridge, objective.penalty.diagonal
        self.pairs = [(step, change + added * step) for step, change in self.pairs]
        self.pairs = [(step, change) for step, change in self.pairs if step @ change > 0]
        is_known = self.measurement and np.array_equal(self.measurement.vector, curvature.vector)
        if curvature.is_formed and not is_known:
            self.pairs = []
        is_sampled = curvature.objective.rows is not objective.rows
        self.measurement = Measurement(curvature.vector, is_sampled, False, curvature.most_formed)
        self._curvature, self._latest = curvature, None

    def curvature(self, objective: Objective, point: Point) -> Curvature:
        """That of the last measurement. It is made again after `release`."""
        if self._curvature is None:
            assert self.measurement
            vector, is_sampled, is_damped, most_formed = self.measurement
            objective = (is_sampled and sampled(objective)) or objective
            if is_damped:
                objective = objective.replace(loss=_Damped(objective.loss), mean_loss=mean_loss)
            free = None if objective.penalty.is_smooth else free_entries(objective.penalty, point)
            self._curvature = curvature_at(objective, vector, free, most_formed)
        return self._curvature

    def direction(self, objective: Objective, point: Point, accuracy: float | None = None) -> Array:
        """`-B g`. Given an `accuracy`, products with the Hessian itself refine it to that."""
        curvature = self.curvature(objective, point)

        def solve(gradient: Array, free: Array) -> Array:
            own = curvature if np.array_equal(free, curvature.free) else curvature.restricted(free)
            guess = self._updated(own)
            if accuracy is None or (own.is_formed and not own.is_singular):
                return guess(gradient)
            return conjugate_gradients(
                own.product, guess, gradient, accuracy, ROUNDING * abs(point.value)
            )

        if not objective.penalty.is_smooth:
            return constrained_step(objective.penalty, point, solve)
        if accuracy is not None:
            return -solve(point.gradient, curvature.free)
        # The direction that tells whether to stop is also that of the next step.
        if not (self._latest and np.array_equal(self._latest[0], point.gradient)):
            self._latest = point.gradient, -solve(point.gradient, curvature.free)
        return self._latest[1]

    def _updated(self, curvature: Curvature) -> Callable[[Array], Array]:
        """Multiplies by the curvature's own inverse with the updates: the two-loop recursion."""
        pairs, size = [(step, change, step @ change) for step, change in self.pairs], 1.0
        if pairs and not curvature.is_formed:  # the latest pair gives a guess its size
            _, change, along = pairs[-1]
            size = along / (change @ curvature.precondition(change))

        def times(gradient: Array) -> Array:
            shares, gradient = [], gradient.copy()
            for step, change, along in reversed(pairs):
                shares.append(step @ gradient / along)
                gradient -= shares[-1] * change
            result = size * curvature.precondition(gradient)
            for step, change, along in pairs:
                result += (shares.pop() - change @ result / along) * step
            return result

        return times

    def update(self, objective: Objective, start: Point, end: Point) -> None:
        """Learn from a step. Across a kink, the change of the gradient is no curvature."""
        step, change = end.vector - start.vector, end.gradient - start.gradient
        if objective.penalty.is_smooth and step @ change > 0:
            self.pairs = [*self.pairs, (step, change)][-self.memory :]
            self.ridge, self._latest = objective.penalty.diagonal, None

    def release(self) -> None:
        self._curvature = self._latest = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_curvature": None}  # a pickle must not carry the training rows
