"""The likelihood that the summary maximises: plain, or with Firth's penalty and random effects."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array, NotFiniteError, Penalty, matrix
from minilearn.objective import Objective
from minilearn.solvers import Minimum, Plan, Point, largest_move, minimize
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.prior import FINAL_TOL, LAST_STEP_TOL, SEARCH_TOL
from minilearn.tables.inference.firth import Jeffreys
from minilearn.tables.inference.mundlak import AddedTerms, LevelMeans, MundlakPosterior
from minilearn.tables.inference.random_effects import VARIATIONAL_TOL, VariationalTerm

# In log-likelihood. A small fit goes on to the last digits, which are compared with other tools'.
EXACT_TOL = 1e-11
# If Newton's step changes every class's score by under 1/2, the log-odds between any two classes
# change by under 1. The linearised residuals then keep their signs and solve the score equations,
# which proves that maximum likelihood is finite.
FINITE_STEP = 0.45
# A sample's Hessian stands in for that of all rows if no row's leverage in it is this much above
# the usual, and if each number's standard deviation is within this fraction of the whole column's.
MAX_LEVERAGE, MAX_MISMATCH = 0.005, 0.03
NOT_COMPUTED = "not computed for so many terms"


class NoEstimate(Exception):
    """The summary has no estimates. The message says why."""


def needs_sandwich(fit: Fit) -> bool:
    return fit.weight_kind == "sampling" or fit.objective.rows.head.groups is not None


class Likelihood:
    """A linear model's likelihood, with its `maximum` and its `posterior` there.

    `precisions` and the masks have an entry for each row of `coefficients`.
    """

    def __init__(
        self, fit: Fit, objective: Objective, plan: Plan, start: Array, means: list[LevelMeans]
    ) -> None:
        """The objective's penalty holds some coefficients, and gives some a prior."""
        self.objective, self.rows, self.fractions = objective, objective.rows, fit.labels.fractions
        self.jeffreys = _jeffreys(fit, objective, plan, start, means)
        self.plan = self.jeffreys.plan if self.jeffreys else replace(plan, sample_size=0)
        vector, ridge = start.ravel(), objective.penalty.diagonal
        posterior = self.posterior_at(vector)
        if not posterior.is_formed:
            raise NoEstimate(NOT_COMPUTED)

        # Add Mundlak's prior, the variational term and Firth's penalty to the objective.
        self.means = [of_effect.without_aliased(posterior) for of_effect in means]
        reliefs = [of_effect.relief(posterior) for of_effect in self.means]
        self.relief = np.hstack([np.zeros((len(vector), 0)), *reliefs])
        spans = [of_effect.effect.span for of_effect in means]
        self.variational = self._variational(spans, start) if means else None
        penalty = self._penalty(ridge, self.jeffreys, self.variational)
        self.objective, posterior = objective.with_penalty(penalty), posterior.under(penalty)

        self.maximum = self.maximise(vector, posterior, self._tolerance())
        self.coefficients: Array = self.maximum.refined.reshape(start.shape)
        if not np.array_equal(self.maximum.vector, vector):
            posterior = self.posterior_at(self.maximum.vector)
        if self.variational:
            posterior = posterior.under(self._penalty(self.variational.at(posterior.vector).ridge))
        self.posterior = posterior
        self.precisions: Array = posterior.penalty.diagonal[:: start.shape[1]] * self.rows.total
        self.is_free: Array = posterior.free.reshape(start.shape).sum(axis=1) > 0
        self.is_penalised, self.is_level = self.precisions > 0, np.zeros(len(start), bool)
        for span in spans:
            self.is_level[span] = True

    def _variational(self, spans: list[slice], start: Array) -> VariationalTerm | None:
        prior = self._penalty(self.objective.penalty.diagonal)
        objective = self.plan.sampled(self.objective).with_penalty(prior)
        term = VariationalTerm(objective, self.rows.total, spans, start, self.fractions)
        return term if term.spans else None

    @cached_property
    def effective_df(self) -> Array:
        """For each coefficient, the fraction that the rows decide, and not its prior."""
        posterior, root = self.posterior, self.posterior.root
        precisions = posterior.penalty.diagonal * self.rows.total
        df = posterior.free + np.sum(root * posterior.solve(root), axis=1)
        penalised = np.flatnonzero(precisions)
        rows = sparse.eye_array(len(df), format="csr")[penalised]
        df[penalised] -= precisions[penalised] * posterior.variances(rows)
        return df.reshape(self.coefficients.shape)

    @property
    def parameters(self) -> float:
        """The biases of several classes count one less, since only their differences matter."""
        return float(self.effective_df.sum() - (self.coefficients.shape[1] > 1))

    def _penalty(self, ridge: Array, *terms: Any) -> Penalty:
        """Mundlak's prior with this ridge, and those of the `terms` that are not None."""
        function = AddedTerms(list(filter(None, terms)), self.relief * np.sqrt(ridge)[:, None])
        is_needed = function.terms or self.relief.size
        return Penalty(ridge, None, self.objective.penalty.bounds, function if is_needed else None)

    def _tolerance(self) -> float:
        """Where passes or Hessians are expensive, it stops as early as the classifier's fit."""
        if self.plan.sample_size:
            return LAST_STEP_TOL
        if self.variational:
            return VARIATIONAL_TOL
        return FINAL_TOL if self.jeffreys and not self.plan.has_cheap_hessian else EXACT_TOL

    def maximise(
        self, start: Array, hessian: MundlakPosterior, tol: float, constraints: Array | None = None
    ) -> Minimum:
        """To within `tol` in log-likelihood. `constraints @ vector` stays as it is at `start`."""
        null_loss = -self.rows.total * self.fractions @ np.log(self.fractions)
        found = minimize(
            self.objective,
            start,
            self.plan,
            tol / null_loss,
            hessian,
            method="lbfgs" if self.variational else "newton",
            direction=None if constraints is None else partial(_constrained_step, constraints),
        )
        is_near = found.decrement * self.rows.total < SEARCH_TOL
        if found.reason in ("stalled", "epochs") and not is_near:
            raise NotFiniteError("The summary's fit did not converge.")
        return found

    def posterior_at(self, vector: Array) -> MundlakPosterior:
        """The Laplace approximation, without the curvature of Firth's penalty, as in logistf."""
        if self.jeffreys and self.jeffreys.max_dense is None:
            # Firth's penalty has already computed the whole information matrix, so reuse that.
            return self.jeffreys.at(vector).information.under(self.objective.penalty)
        return MundlakPosterior(self.plan.sampled(self.objective), vector, self.plan)

    def log_likelihood(self) -> float:
        """At `coefficients`, by Taylor's expansion about the last point that was evaluated."""
        maximum = self.maximum
        loss, gradient = self.objective.with_penalty(None).slope_at(maximum.vector)
        loss += (gradient - maximum.gradient / 2) @ (maximum.refined - maximum.vector)
        return float(-self.rows.total * loss)

    def separating_direction(self) -> Array | None:
        """The direction in which the estimate would diverge without Firth's penalty, if any."""
        if not self.jeffreys:
            return self.maximum.separating
        vector, posterior = self.posterior.vector, self.posterior
        objective = self.objective.with_penalty(self._penalty(posterior.penalty.diagonal))
        step = -posterior.solve(objective.slope_at(vector)[1])
        if largest_move(self.plan.sampled(objective), vector, step) < FINITE_STEP:
            return None
        objective = objective.with_penalty(replace(objective.penalty, function=None))
        return minimize(objective, vector, self.plan, hessian=posterior, method="newton").separating


def _jeffreys(
    fit: Fit, objective: Objective, plan: Plan, start: Array, means: list[LevelMeans]
) -> Jeffreys | None:
    """Firth's penalty, on the plan's sample unless a few extreme rows would decide a variance."""
    if fit.priors.is_likelihood:
        return None
    numbers, count = fit.encoding.numbers, sum(of_effect.basis.shape[1] for of_effect in means)
    if plan.sample_size and not needs_sandwich(fit):
        jeffreys, columns = Jeffreys(fit, objective, plan, count), np.arange(len(numbers.columns))
        sample = jeffreys.objective.rows
        moments = sample.sum(lambda b: matrix(matrix(b.x).columns(columns)).moments(b.weights))
        usual = min(2 * objective.penalty.movable.sum() / sample.shape[0], MAX_MISMATCH)
        usual += 2 * count / sample.shape[0]  # the means' part, which marks no row as extreme
        is_typical = np.allclose(moments.std, numbers.std * numbers.factor, MAX_MISMATCH, 0)
        if is_typical and jeffreys.at(start.ravel()).leverage < usual + MAX_LEVERAGE:
            return jeffreys
    return Jeffreys(fit, objective, replace(plan, sample_size=0), count)


def _constrained_step(constraints: Array, point: Point, solve: Any) -> Array:
    """Newton's step among the vectors that leave `constraints @ vector` unchanged."""
    step, normals = -solve(point.gradient), solve(constraints.T)
    return step - normals @ np.linalg.solve(constraints @ normals, constraints @ step)
