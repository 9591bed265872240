"""The maximum of a likelihood, with Firth's penalty and random effects or without, by `Newton`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError
from minilearn.nn.penalty import Differentiable
from minilearn.objective import Objective
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.solvers.lbfgs import LBFGS
from minilearn.solvers.moves import largest_move
from minilearn.solvers.newton import Newton
from minilearn.solvers.sampling import has_cheap_hessian
from minilearn.solvers.separation import separating_direction
from minilearn.tables.fitting.priors.search import THERE
from minilearn.tables.inference.firth import Jeffreys
from minilearn.tables.inference.variational import RandomEffects

MOST_STEPS = 100
# In log-odds. A Newton step that moves no row's further is right to a few percent of its length.
SHORT = 0.1
# A last step in standard errors. Steps understate the way to a random effect's variance about
# threefold, which counts as far as that variance moves the estimates.
AT_REST, SLOW = 0.1, 3
# Maximum likelihood is finite if that move is below 1/2, and so below 1 between any two classes:
# the linearised residuals then keep their signs and solve the score equations.
FINITE = 0.45
NOT_COMPUTED = "not computed for so many terms"
NOT_CONVERGED = "the unpenalised fit did not converge"


class NoEstimate(Exception):
    """Its message says why."""


class Optimum(NamedTuple):
    vector: Array
    curvature: LinearCurvature  # there, or a short step before
    log_likelihood: float


class Sum:
    """Several functions as that of one `Penalty`. A gradient is dear, so the last is kept."""

    def __init__(self, parts: list[Differentiable]) -> None:
        self.parts, self._latest = parts, (np.zeros(0), np.zeros(0))

    def value(self, vector: Array) -> float:
        return sum(part.value(vector) for part in self.parts)

    def gradient(self, vector: Array) -> Array:
        if not np.array_equal(self._latest[0], vector):
            self._latest = vector, np.sum([part.gradient(vector) for part in self.parts], axis=0)
        return self._latest[1]

    def product(self, vector: Array, directions: Array) -> Any:
        return sum(part.product(vector, directions) for part in self.parts)


@dataclass
class Likelihood:
    """A linear objective, whose penalty holds some entries in place and gives others a prior."""

    objective: Objective
    measured: Objective  # the same, perhaps on a sample, for the curvature
    jeffreys: Jeffreys | None = None
    random: RandomEffects | None = None

    def maximise(self, start: Array) -> Optimum:
        """Where Hessians are dear, it ends on the first short step, which then takes no pass."""
        objective, total = self.objective, self.objective.rows.total
        parts: list[Differentiable] = [part for part in (self.jeffreys, self.random) if part]
        penalised = _with(objective, function=Sum(parts) if parts else None)
        curvature = _formed(self.measured, start)
        is_dear = self.random is not None or not has_cheap_hessian(objective)
        solver = LBFGS() if self.random else Newton()  # a new Hessian would not show the variances
        for vector, reason in _path(solver, penalised, curvature):
            gradient = penalised.slope_at(vector)[1]
            is_short = is_dear and not reason and self._is_short(curvature, gradient)
            is_short = is_short and self._is_at_rest(curvature, gradient)
            if (is_short or reason) and curvature.vector is not vector:
                curvature = self._curvature(vector)
                is_short = is_short and self._is_short(curvature, gradient)
            step = -curvature.precondition(gradient)
            has_failed = reason == "stalled" and not -total * gradient @ step / 2 < THERE
            if is_short or (reason and not has_failed):
                step, (loss, slope) = step * is_short, objective.mean_loss(objective, vector, True)
                loss += (slope - gradient / 2) @ step
                return Optimum(vector + step, curvature, -total * loss)
        raise NotFiniteError(NOT_CONVERGED)

    def _is_short(self, curvature: LinearCurvature, gradient: Array, most: float = SHORT) -> bool:
        step = -curvature.precondition(gradient)
        return largest_move(self.measured, curvature.vector, step) < most

    def _is_at_rest(self, curvature: LinearCurvature, gradient: Array) -> bool:
        if not self.random:
            return True
        step = curvature.precondition(gradient)
        reported = np.flatnonzero(~self.objective.penalty.is_held)
        errors = np.sqrt(curvature.inverse_diagonal(reported) / self.objective.rows.total)
        at_stake = self.random.shrinkage * np.abs(curvature.vector[reported] / errors).max()
        return bool(np.all(np.abs(step[reported]) < AT_REST / (1 + SLOW * at_stake) * errors))

    def _curvature(self, vector: Array) -> LinearCurvature:
        if self.random:
            return _formed(_with(self.measured, diagonal=self.random.at(vector).diagonal), vector)
        return _formed(self.measured, vector)

    def separating(self, curvature: LinearCurvature) -> Array | None:
        """The direction in which maximum likelihood runs off from there, if it does."""
        objective = self.objective.replace(own_penalty=curvature.penalty)
        if self._is_short(curvature, objective.slope_at(curvature.vector)[1], FINITE):
            return None
        *_, (vector, reason) = _path(Newton(), objective, curvature)
        return separating_direction(objective, vector) if reason == "separable" else None


def _with(objective: Objective, **of_penalty: Any) -> Objective:
    return objective.replace(own_penalty=replace(objective.penalty, **of_penalty))


def _formed(objective: Objective, vector: Array) -> LinearCurvature:
    if not (curvature := LinearCurvature(objective, vector, objective.penalty.movable)).is_formed:
        raise NoEstimate(NOT_COMPUTED)
    return curvature


def _path(
    solver: Newton | LBFGS, objective: Objective, curvature: LinearCurvature
) -> Iterator[tuple[Array, str | None]]:
    """The solver's points from the curvature's place, and why it ends. The model stays as it is."""
    fitted, vector = objective.vector(), curvature.vector
    yield vector, None
    for count in range(MOST_STEPS):
        objective.move_to(vector)
        try:
            if not count:
                solver.warm_start(objective, curvature)
            solver.step(objective)
            vector = objective.vector()
        finally:
            objective.move_to(fitted)
        yield vector, solver.stop_reason
        if solver.stop_reason:
            break
