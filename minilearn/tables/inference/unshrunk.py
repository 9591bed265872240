"""The model that the summary reports: the classifier's, refitted without the shared penalty.

Terms with a prior of their own keep it. Reference levels, the first class and aliased terms are
held in place, so that the free parameters are the contrasts that the summary shows. After the
columns of the design matrix, the model may have the unreported ones of `with_pool_slopes`.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.acceleration import memoized
from minilearn.engine import Array, Batch, NotFiniteError, Penalty, Rows, budgets, matrix
from minilearn.objective import Objective
from minilearn.solvers import Minimum, Plan, Point, largest_move, minimize
from minilearn.tables.fitting import aliasing
from minilearn.tables.fitting.aliasing import INTERCEPT, Dependencies
from minilearn.tables.fitting.evidence import WEAKEST
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.logistic import (
    base_rates,
    linear_model,
    objective_of,
    probabilities,
    residuals,
)
from minilearn.tables.fitting.prior import FINAL_TOL, LAST_STEP_TOL, SEARCH_TOL, SHARED
from minilearn.tables.inference.complete_rows import RowCounts, complete_rows, row_counts
from minilearn.tables.inference.firth import Jeffreys
from minilearn.tables.inference.mundlak import (
    AddedTerms,
    LevelMeans,
    MundlakPosterior,
    RandomEffect,
    level_means,
    with_pool_slopes,
    without_aliased,
)
from minilearn.tables.inference.random_effects import (
    VARIATIONAL_TOL,
    VariationalTerm,
    negligible_df,
)
from minilearn.tables.reading.levels import MANY_LEVELS

# In log-likelihood. A small fit goes on to the last digits, which are compared with other tools'.
EXACT_TOL = 1e-11
# If Newton's step changes every class's score by under 1/2, the log-odds between any two classes
# change by under 1. The linearised residuals then keep their signs and solve the score equations,
# which proves that maximum likelihood is finite.
FINITE_STEP = 0.45
# A sample's Hessian stands in for that of all rows if no row's leverage in it is this much above
# the usual, and if each number's standard deviation is within this fraction of the whole column's.
MAX_LEVERAGE, MAX_MISMATCH = 0.005, 0.03
LONG_WORK = 2 * 10**8  # multiplications in one Hessian; a hundred of those take several seconds
MATCHED_Z = -3  # a correlation within levels that is this far below 0 shows matched sets
TOO_MANY = "more terms than the rows can bear"
SEPARATED = "the terms separate the classes completely, so fit fewer columns"
NOT_COMPUTED = "not computed for so many terms"


class NoEstimate(Exception):
    """The summary has no estimates. The message says why."""


def needs_sandwich(fit: Fit) -> bool:
    return fit.weight_kind == "sampling" or fit.objective.rows.head.groups is not None


def fit_unshrunk(
    fit: Fit, missing_flags: Array, counts: RowCounts
) -> tuple[Likelihood, Dependencies]:
    """Fit the complete rows, and return the aliased columns too.

    `missing_flags` are the columns of the design matrix that are 1 where a value is missing.
    """
    encoding, priors, outputs = fit.encoding, fit.priors, fit.priors.outputs
    is_plain = aliasing.unpenalised_terms(encoding, priors)  # the columns to estimate without prior
    is_plain[missing_flags] = False
    if priors.l1:
        raise NoEstimate("L1 chose the terms from these rows")
    if not counts.by_class.all():
        raise NoEstimate("a class has no complete rows")
    if not priors.is_likelihood:
        _check_size(fit, is_plain.sum(), counts)
    rows = complete_rows(fit.objective.rows, missing_flags)

    # Hold the aliased columns. `start` keeps the classifier's log-odds.
    aliased = _levels_without_rows(fit, is_plain, counts)
    is_plain[list(aliased)] = False
    aliased |= aliasing.find_dependencies(rows, encoding, is_plain)
    is_plain[list(aliased)] = False
    start = aliasing.move_to_parts(fit.last_evaluated, encoding, aliased)
    can_move = (priors.bounds[0] < priors.bounds[1]).any(axis=1)
    precisions = priors.precisions * (priors.groups != SHARED) * can_move

    objective, plan = fit.objective, fit.plan  # they remember the fit's last pass and its sample
    if rows is not objective.rows:
        objective, plan = objective.replace(rows=rows), replace(plan, rows=rows)
    means = _level_means(fit, objective, plan, np.flatnonzero(is_plain), counts)
    if pooled := [of_effect for of_effect in means if of_effect.effect.has_pool]:
        copied = np.concatenate([of_effect.varying for of_effect in pooled])
        precisions = np.append(precisions, WEAKEST * priors.scales[copied] ** 2)
        is_plain = np.pad(is_plain, (0, len(copied)))
        start = np.insert(start, [-1] * len(copied), 0, axis=0)
        rows = rows.map(partial(with_pool_slopes, pooled)).prepared()
        objective = memoized(objective_of(linear_model(start), rows))
        plan = Plan.of(objective)

    # The plain columns are free except in the first of several classes, and so are all biases.
    is_free = np.outer(is_plain, np.arange(outputs) >= (outputs > 1)) | (precisions > 0)[:, None]
    is_free, ridge = np.append(is_free, [True] * outputs), priors.per_entry(precisions) / rows.total

    def maximise_from(start: Array) -> Likelihood:
        bounds = np.where(is_free, -np.inf, start.ravel()), np.where(is_free, np.inf, start.ravel())
        held = objective.with_penalty(Penalty(ridge, bounds=bounds))
        return Likelihood(fit, held, plan, start, means)

    try:
        return maximise_from(start), aliased
    except NotFiniteError:  # the classifier's own coefficients saturate too many rows
        return maximise_from(base_rates(len(start) - 1, fit.labels)), aliased


def _check_size(fit: Fit, terms: int, counts: RowCounts) -> None:
    """Raise `NoEstimate` if Firth's method cannot give this many terms, or not in good time."""
    rows, parameters = fit.objective.rows, terms * (len(counts.weights) - 1)
    if aliasing.has_too_many_terms(terms, counts.weights):
        raise NoEstimate(TOO_MANY)
    # If the terms separate a class, the fit takes dozens of Hessians. A large model is spared that.
    work = rows.shape[0] * parameters**2
    if work > LONG_WORK and counts.weights.min() < terms:
        raise NoEstimate(f"{TOO_MANY}, since they separate a class")
    if work > budgets.CHEAP_WORK:
        loss = fit.objective.with_penalty(None).value_at(fit.last_evaluated.ravel())
        check_not_separated(rows.total * loss, parameters)
    if parameters > fit.plan.max_dense:
        raise NoEstimate(NOT_COMPUTED)


def check_not_separated(summed_loss: float, parameters: float) -> None:
    """Raise `NoEstimate` if the deviance is below twice the number of parameters.

    The terms then fit nearly every row, so only Firth's penalty sets their sizes and signs, and
    Wald's test calls noise significant. Nothing but a profile of the likelihood is valid there.
    """
    if summed_loss < parameters:
        raise NoEstimate(SEPARATED)


def _levels_without_rows(fit: Fit, is_plain: Array, counts: RowCounts) -> Dependencies:
    """The levels that have no complete rows, as aliased columns.

    If a reference level has none, its column's commonest level is held in its place.
    """
    aliased: Dependencies = {}
    sizes = counts.column_sums.sum(axis=1)
    for category in fit.encoding.categories.values():
        span = fit.encoding.spans[category]
        levels = span.start + np.flatnonzero(is_plain[span])
        aliased |= {level: {INTERCEPT: 0.0} for level in levels[sizes[levels] == 0].tolist()}
        if len(levels) and not sizes[fit.encoding.references[span.start]]:
            commonest = int(levels[sizes[levels].argmax()])
            others = levels[(sizes[levels] > 0) & (levels != commonest)].tolist()
            aliased[commonest] = dict.fromkeys(others, -1.0) | {INTERCEPT: 1.0}
    return aliased


def _level_means(
    fit: Fit, objective: Objective, plan: Plan, plain: Array, counts: RowCounts
) -> list[LevelMeans]:
    """Each random effect's means of the `plain` columns. Matched sets have no estimate."""
    encoding, rows, fixed_part = fit.encoding, objective.rows, fit.coefficients.copy()
    effects = {}
    for column, category in encoding.categories.items():
        span = encoding.spans[category]
        if fit.priors.groups[span.start] != SHARED:
            effects[encoding.names[column]] = RandomEffect(span, category.levels.has_pool)
            fixed_part[span] = 0
    for name, effect in effects.items():
        if _are_matched_sets(fit, rows, effect, counts.column_sums[effect.span], fixed_part):
            raise NoEstimate(
                f"the levels of {name!r} are matched sets, whose numbers of cases were fixed, so "
                "they need conditional logistic regression"
            )
    if not effects:
        return []
    # Means of m rows each leave about 1/m of the confounding, which is within the standard errors
    # once m is the square root of all rows. Only all rows can show that a column is constant.
    levels = max(effect.span.stop - effect.span.start for effect in effects.values())
    if plan.sample_size > levels * rows.shape[0] ** 0.5:
        means = level_means(plan.sampled(objective).rows, [*effects.values()], plain)
        if not any(len(of_effect.constant) for of_effect in means):
            return means
    return level_means(rows if len(plain) else rows.pilot, [*effects.values()], plain)


def _are_matched_sets(
    fit: Fit, rows: Rows, effect: RandomEffect, counts: Array, fixed_part: Array
) -> bool:
    """Whether the design fixed each level's number of cases, as in a matched case-control study.

    Either all levels have the same number, or the score test of homogeneity finds a negative
    correlation within levels, in the labels and in their residuals alike. No random effect can
    describe that. `counts` are by level and class, and `fixed_part` has no random effects.
    """
    counts = counts[counts.any(axis=1)]
    if len(counts) <= max(MANY_LEVELS, negligible_df(rows.total)):
        return False
    if (counts == counts[0]).all(axis=0).any():
        return True
    sizes, p = counts.sum(axis=1, keepdims=True), counts.sum(axis=0) / counts.sum()
    by_level = np.hstack([counts - sizes * p, sizes * p * (1 - p)])
    squares = counts.sum() * np.append(p * (1 - p), (p * (1 - p)) ** 2)
    of_rows = partial(_residual_sums, fit.weight_kind, effect, fixed_part)
    return _is_negative(by_level, squares) and _is_negative(*rows.sum(of_rows))


def _is_negative(by_level: Array, squares: Array) -> bool:
    """Whether residuals of one level are negatively correlated, given their `_residual_sums`."""
    score, variance = np.split(np.sum(by_level**2, axis=0) - squares, 2)
    return bool(np.any(score < MATCHED_Z * np.sqrt(2 * variance)))


def _residual_sums(
    weight_kind: str, effect: RandomEffect, coefficients: Array, block: Batch
) -> tuple[Array, Array]:
    """The residuals and their variances: each level's sums, and the overall sums of squares."""
    p, counts = probabilities(block.x, coefficients), row_counts(block, weight_kind)
    values = np.hstack([residuals(p, block.y), p * (1 - p)])
    return effect.indicators(block.x).T @ (values * counts[:, None]), counts @ values**2


class Likelihood:
    """A linear model's likelihood, with its `maximum` and its `posterior` there.

    `precisions` and the masks have an entry for each row of `coefficients`.
    """

    def __init__(
        self, fit: Fit, objective: Objective, plan: Plan, start: Array, means: list[LevelMeans]
    ) -> None:
        """The objective's penalty holds some coefficients, and gives some a prior."""
        self.objective, self.rows, self.fractions = objective, objective.rows, fit.labels.fractions
        self.jeffreys = _jeffreys(fit, objective, plan, start)
        self.plan = self.jeffreys.plan if self.jeffreys else replace(plan, sample_size=0)
        vector, ridge = start.ravel(), objective.penalty.diagonal
        posterior = self.posterior_at(vector)
        if not posterior.is_formed:
            raise NoEstimate(NOT_COMPUTED)

        # Add Mundlak's prior, the variational term and Firth's penalty to the objective.
        self.means = list(without_aliased(means, posterior))
        # A relief holds the directions of the levels' effects that their means can explain.
        reliefs = [of_effect.relief(posterior) for of_effect in self.means]
        self.relief = np.hstack([np.zeros((len(vector), 0)), *reliefs])
        # A few means on many rows add too little bias for Firth's penalty to need them.
        count = sum(of_effect.basis.shape[1] for of_effect in self.means)
        if self.jeffreys and count > negligible_df(self.rows.total):
            self.jeffreys = Jeffreys(fit, objective, self.plan, self.means)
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
        posterior, root = self.posterior, self.posterior.mundlak_root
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
        if self.jeffreys and self.jeffreys.covers_all_columns:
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

    def separating_within_levels(self) -> Array:
        """Newton's step without the weak prior on Mundlak's means, where it moves an entry far.

        Where a column separates the classes only within levels, that prior is all that holds it.
        """
        if not (self.jeffreys and self.relief.size):
            return np.zeros(self.coefficients.size)
        vector = self.posterior.vector
        pull = self.posterior.prior_times(vector[:, None])[:, 0] / self.rows.total
        step = self.posterior.solve(self.relief @ (pull @ self.relief))
        last = slice(-len(vector), None)  # without the entries for the means
        is_far = self.jeffreys.free[last] & (np.abs(step) * self.jeffreys.units[last] > FINITE_STEP)
        return step * is_far


def _jeffreys(fit: Fit, objective: Objective, plan: Plan, start: Array) -> Jeffreys | None:
    """Firth's penalty, on the plan's sample unless a few extreme rows would decide a variance."""
    if fit.priors.is_likelihood:
        return None
    numbers = fit.encoding.numbers
    if plan.sample_size and not needs_sandwich(fit):
        jeffreys, columns = Jeffreys(fit, objective, plan), np.arange(len(numbers.columns))
        sample = jeffreys.objective.rows
        moments = sample.sum(lambda b: matrix(matrix(b.x).columns(columns)).moments(b.weights))
        usual = min(2 * objective.penalty.movable.sum() / sample.shape[0], MAX_MISMATCH)
        is_typical = np.allclose(moments.std, numbers.std * numbers.factor, MAX_MISMATCH, 0)
        if is_typical and jeffreys.at(start.ravel()).leverage < usual + MAX_LEVERAGE:
            return jeffreys
    return Jeffreys(fit, objective, replace(plan, sample_size=0))


def _constrained_step(constraints: Array, point: Point, solve: Any) -> Array:
    """Newton's step among the vectors that leave `constraints @ vector` unchanged."""
    step, normals = -solve(point.gradient), solve(constraints.T)
    return step - normals @ np.linalg.solve(constraints @ normals, constraints @ step)
