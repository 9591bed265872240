"""The likelihood that the summary maximises: plain, or with Firth's penalty and random effects."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine import Array, NotFiniteError
from minilearn.objective import Objective
from minilearn.solvers import Minimum, Plan, Point, Posterior, largest_move, minimize
from minilearn.tables.inference.firth import Jeffreys
from minilearn.tables.inference.random_effects import VariationalTerm

# In log-likelihood. A fit that stalls nearer than this to its maximum is within a fifth of a
# standard error, and is accepted.
STALL_TOL = 0.02
# If Newton's step changes every class's score by under 1/2, the log-odds between any two classes
# change by under 1. The linearised residuals then keep their signs and solve the score equations,
# which proves that maximum likelihood is finite.
FINITE_STEP = 0.45


@dataclass
class Likelihood:
    """A linear model's objective, whose penalty fixes some coefficients and gives some a prior."""

    objective: Objective  # memoised, so that asking again about the last point costs no pass
    plan: Plan
    scale: float  # about the size of the objective's value, to which `minimize` relates `tol`
    jeffreys: Jeffreys | None = None
    variational: VariationalTerm | None = None

    def maximise(
        self, start: Array, hessian: Posterior, tol: float, constraints: Array | None = None
    ) -> Minimum:
        """To within `tol` in log-likelihood. `constraints @ vector` stays as it is at `start`."""
        total, parts = self.plan.rows.total, list(filter(None, [self.jeffreys, self.variational]))
        found = minimize(
            _changing_penalty(self.objective, function=Sum(parts) if parts else None),
            start,
            self.plan,
            tol / total / self.scale,
            hessian,
            method="lbfgs" if self.variational else "newton",
            direction=None if constraints is None else partial(_constrained_step, constraints),
        )
        if found.reason in ("stalled", "epochs") and not found.decrement * total < STALL_TOL:
            raise NotFiniteError("The summary's fit did not converge.")
        return found

    def posterior(self, vector: Array) -> Posterior:
        """The Laplace approximation, without the curvature of Firth's penalty, as in logistf."""
        objective = self.plan.sampled(self.objective)
        if self.variational:
            objective = _changing_penalty(objective, diagonal=self.variational.at(vector).ridge)
        if self.jeffreys and self.jeffreys.max_dense is None:
            # Firth's penalty has already computed the whole information matrix, so reuse that.
            return self.jeffreys.information(vector).under(objective.penalty)
        return Posterior(objective, vector, self.plan)

    def log_likelihood(self, maximum: Minimum) -> float:
        """At `maximum.refined`, by Taylor's expansion about the last point that was evaluated."""
        loss, gradient = self.objective.with_penalty(None).slope_at(maximum.vector)
        loss += (gradient - maximum.gradient / 2) @ (maximum.refined - maximum.vector)
        return float(-self.plan.rows.total * loss)

    def separating_direction(self, posterior: Posterior) -> Array | None:
        """The direction in which the estimate would diverge without Firth's penalty, if any."""
        vector = posterior.vector
        objective = self.objective.with_penalty(posterior.penalty)
        step = -posterior.solve(objective.slope_at(vector)[1])
        if largest_move(self.plan.sampled(objective), vector, step) < FINITE_STEP:
            return None
        return minimize(objective, vector, self.plan, hessian=posterior, method="newton").separating


@dataclass
class Sum:
    """Several terms as the function of one `Penalty`. BFGS updates learn their curvature."""

    parts: list[Any]

    def value(self, vector: Array) -> float:
        return sum(part.value(vector) for part in self.parts)

    def gradient(self, vector: Array) -> Array:
        return np.sum([part.gradient(vector) for part in self.parts], axis=0)

    def product(self, vector: Array, directions: Array) -> Array:
        return np.zeros_like(directions)


def _changing_penalty(objective: Objective, **changes: Any) -> Objective:
    return objective.with_penalty(replace(objective.penalty, **changes))


def _constrained_step(constraints: Array, point: Point, solve: Any) -> Array:
    """Newton's step among the vectors that leave `constraints @ vector` unchanged."""
    step, normals = -solve(point.gradient), solve(constraints.T)
    return step - normals @ np.linalg.solve(constraints @ normals, constraints @ step)
