"""The maximum of a likelihood, with Firth's penalty or without, by `Newton` from a fit nearby."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from minilearn.checks import Array, NotFiniteError
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.moves import largest_move
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import has_cheap_hessian
from minilearn.objective.separation import separating_direction
from minilearn.optim.newton import Newton
from minilearn.tables.model.inference.firth import Jeffreys
from minilearn.tables.model.priors.strengths import THERE

MOST_STEPS = 100
# In log-odds. A Newton step that moves no row's further is right to a few percent of its length.
SHORT = 0.1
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


@dataclass
class Likelihood:
    """A linear objective, whose penalty holds some entries in place and gives others a prior."""

    objective: Objective
    measured: Objective  # the same, perhaps on a sample, for the curvature
    jeffreys: Jeffreys | None

    def maximise(self, start: Array) -> Optimum:
        """Where Hessians are dear, it ends on the first short step, which then takes no pass."""
        objective, total = self.objective, self.objective.rows.total
        own_penalty = replace(objective.penalty, function=self.jeffreys)
        penalised, curvature = objective.replace(own_penalty=own_penalty), self._curvature(start)
        is_dear = not has_cheap_hessian(objective)
        for vector, reason in _path(penalised, curvature):
            gradient = penalised.slope_at(vector)[1]
            is_short = is_dear and not reason and self._is_short(curvature, gradient)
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

    def _curvature(self, vector: Array) -> LinearCurvature:
        curvature = LinearCurvature(self.measured, vector, self.objective.penalty.movable)
        if not curvature.is_formed:
            raise NoEstimate(NOT_COMPUTED)
        return curvature

    def separating(self, curvature: LinearCurvature) -> Array | None:
        """The direction in which maximum likelihood runs off from there, if it does."""
        if self._is_short(curvature, self.objective.slope_at(curvature.vector)[1], FINITE):
            return None
        *_, (vector, reason) = _path(self.objective, curvature)
        return separating_direction(self.objective, vector) if reason == "separable" else None


def _path(objective: Objective, curvature: LinearCurvature) -> Iterator[tuple[Array, str | None]]:
    """The solver's points from the curvature's place, and why it ends. The model stays as it is."""
    solver, fitted, vector = Newton(), objective.vector(), curvature.vector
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
