"""The model that the summary reports: the classifier's, refitted without the shared penalty.

Terms with a prior of their own keep it. Reference levels, the first class and aliased terms are
held in place, so that the free parameters are the contrasts that the summary shows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from minilearn.acceleration import memoized
from minilearn.engine import Array, NotFiniteError, Penalty, Rows, budgets, matrix
from minilearn.objective import Objective
from minilearn.solvers import Minimum, Plan, Posterior
from minilearn.tables.fitting.aliasing import (
    INTERCEPT,
    Dependencies,
    find_dependencies,
    has_too_many_terms,
    move_to_parts,
    unpenalised_terms,
)
from minilearn.tables.fitting.fitted import Fit
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.fitting.priors.search import FINAL_TOL, LAST_STEP_TOL
from minilearn.tables.fitting.problem import base_rates, linear_model, objective_of
from minilearn.tables.inference.complete_rows import RowCounts, complete_rows
from minilearn.tables.inference.firth import Jeffreys
from minilearn.tables.inference.likelihood import Likelihood
from minilearn.tables.inference.random_effects import (
    VARIATIONAL_TOL,
    LevelMeans,
    VariationalTerm,
    are_matched_sets,
    level_sums,
    with_level_means,
)

# In log-likelihood. A small fit goes on to the last digits, which are compared with other tools'.
EXACT_TOL = 1e-11
# A sample's Hessian stands in for that of all rows if no row's leverage in it is this much above
# the usual, and if each number's standard deviation is within this fraction of the whole column's.
MAX_LEVERAGE, MAX_MISMATCH = 0.005, 0.03
LONG_WORK = 2 * 10**8  # multiplications in one Hessian; a hundred of those take several seconds
TOO_MANY = "more terms than the rows can bear"
NOT_COMPUTED = "not computed for so many terms"


class NoEstimate(Exception):
    """The summary has no estimates. The message says why."""


@dataclass
class Unshrunk:
    """Its columns are those of the design matrix, and then the level means of random effects."""

    likelihood: Likelihood
    maximum: Minimum
    posterior: Posterior
    aliased: Dependencies
    references: list[int]  # the levels that replace a reference level without complete rows
    random_effects: list[LevelMeans]
    separating: Array | None  # the direction in which maximum likelihood diverges

    @property
    def rows(self) -> Rows:
        return self.likelihood.objective.rows

    @property
    def coefficients(self) -> Array:
        return self.maximum.refined.reshape(self.rows.shape[1] + 1, -1)

    @property
    def is_level(self) -> Array:
        """For each row of `coefficients`, whether it is a level of a random effect."""
        mask = np.zeros(len(self.coefficients), bool)
        for effect in self.random_effects:
            mask[effect.span] = True
        return mask


def needs_sandwich(fit: Fit) -> bool:
    return fit.weight_kind == "sampling" or fit.objective.rows.head.groups is not None


def fit_unshrunk(fit: Fit, indicators: Array, counts: RowCounts) -> Unshrunk:
    """Fit the complete rows, which are those without any of the `indicators`."""
    encoding, priors, outputs = fit.encoding, fit.priors, fit.priors.outputs
    is_plain = unpenalised_terms(encoding, priors)  # the columns to estimate without a prior
    is_plain[indicators] = False
    if not counts.by_class.all():
        raise NoEstimate("a class has no complete rows")
    if not priors.is_likelihood:
        _check_size(fit, is_plain.sum(), counts)
    rows = complete_rows(fit.objective.rows, indicators)

    # Add Mundlak's means, and hold the aliased columns. `start` keeps the classifier's log-odds.
    aliased, references = _levels_without_rows(fit, is_plain, counts)
    is_plain[list(aliased)] = False
    random = _random_effects(fit, rows, np.flatnonzero(is_plain), counts)
    if added := sum(effect.means.shape[1] for effect in random):
        rows = rows.map(partial(with_level_means, random)).prepared()
    is_plain = np.pad(is_plain, (0, added), constant_values=True)
    start = move_to_parts(fit.last_point, encoding, aliased)
    aliased |= (dependencies := find_dependencies(rows, encoding, is_plain))
    start = move_to_parts(np.insert(start, [-1] * added, 0, axis=0), encoding, dependencies)
    is_plain[list(aliased)] = False

    # The plain columns are free except in the first of several classes, and so are all biases.
    can_move = (priors.bounds[0] < priors.bounds[1]).any(axis=1)
    precisions = np.pad(priors.precisions * (priors.groups != SHARED) * can_move, (0, added))
    is_free = np.outer(is_plain, np.arange(outputs) >= (outputs > 1)) | (precisions > 0)[:, None]
    is_free, ridge = np.append(is_free, [True] * outputs), priors.per_entry(precisions) / rows.total

    unbounded, plan = fit.objective, fit.plan  # they remember the fit's last pass and its sample
    if rows is not fit.objective.rows:
        unbounded = memoized(objective_of(linear_model(start), rows))
        plan = Plan.of(unbounded)

    def maximise_from(coefficients: Array) -> Unshrunk:
        vector = coefficients.ravel()
        bounds = np.where(is_free, -np.inf, vector), np.where(is_free, np.inf, vector)
        objective = unbounded.with_penalty(Penalty(ridge, bounds=bounds))
        likelihood = _likelihood(
            fit, objective, plan, coefficients, random, counts.weights / rows.total
        )
        if not (posterior := likelihood.posterior(vector)).is_formed:
            raise NoEstimate(NOT_COMPUTED)
        maximum = likelihood.maximise(vector, posterior, _tolerance(likelihood))
        if not np.array_equal(maximum.vector, vector):
            posterior = likelihood.posterior(maximum.vector)
        direction = maximum.separating
        if not priors.is_likelihood:
            direction = likelihood.separating_direction(posterior)
        return Unshrunk(likelihood, maximum, posterior, aliased, references, random, direction)

    try:
        return maximise_from(start)
    except NotFiniteError:  # the classifier's own coefficients saturate too many rows
        return maximise_from(base_rates(len(start) - 1, fit.labels))


def _check_size(fit: Fit, terms: int, counts: RowCounts) -> None:
    """Raise `NoEstimate` if Firth's method cannot give this many terms, or not in good time."""
    if has_too_many_terms(terms, counts.weights):
        raise NoEstimate(TOO_MANY)
    # A large model that nearly separates the classes takes dozens of Hessians, for intervals too
    # wide to say anything. Its deviance is below twice its number of parameters.
    rows, parameters = fit.objective.rows, terms * (len(counts.weights) - 1)
    work = rows.shape[0] * parameters**2
    loss = rows.total * fit.objective.with_penalty(None).value_at(fit.last_point.ravel())
    has_small_class = work > LONG_WORK and counts.weights.min() < terms
    if has_small_class or (work > budgets.CHEAP_WORK and loss < parameters):
        raise NoEstimate(f"{TOO_MANY}, since they separate a class")
    if parameters > fit.plan.max_dense:
        raise NoEstimate(NOT_COMPUTED)


def _levels_without_rows(
    fit: Fit, is_plain: Array, counts: RowCounts
) -> tuple[Dependencies, list[int]]:
    """The levels that have no complete rows, as aliased columns, and any new reference levels.

    If a reference level has no complete rows, its column's commonest level takes over that role.
    """
    aliased: Dependencies = {}
    references, sizes = [], counts.column_sums.sum(axis=1)
    for category in fit.encoding.categories.values():
        span = fit.encoding.spans[category]
        levels = span.start + np.flatnonzero(is_plain[span])
        aliased |= {level: {INTERCEPT: 0.0} for level in levels[sizes[levels] == 0].tolist()}
        if len(levels) and not sizes[fit.encoding.references[span.start]]:
            references.append(commonest := int(levels[sizes[levels].argmax()]))
            others = levels[(sizes[levels] > 0) & (levels != commonest)].tolist()
            aliased[commonest] = dict.fromkeys(others, -1.0) | {INTERCEPT: 1.0}
    return aliased, references


def _random_effects(fit: Fit, rows: Rows, plain: Array, counts: RowCounts) -> list[LevelMeans]:
    """Each random effect with its means of the `plain` columns. Matched sets have no estimate."""
    encoding, fixed_part = fit.encoding, fit.coefficients.copy()
    spans = {column: encoding.spans[term] for column, term in encoding.categories.items()}
    spans = {i: span for i, span in spans.items() if fit.priors.groups[span.start] != SHARED}
    for span in spans.values():
        fixed_part[span] = 0
    for column, span in spans.items():
        if are_matched_sets(rows, fit.weight_kind, span, counts.column_sums[span], fixed_part):
            raise NoEstimate(
                f"the levels of {encoding.names[column]!r} are matched sets, whose numbers of "
                "cases were fixed, so they need conditional logistic regression"
            )
    if not spans:
        return []
    sample = rows if len(plain) else rows.pilot  # without other columns, nothing is measured
    totals = sample.sum(partial(level_sums, [*spans.values()], plain, len(encoding.numbers.std)))
    return [
        LevelMeans.of(sums, span, encoding.categories[column].levels.has_pool, plain)
        for sums, (column, span) in zip(totals, spans.items())
    ]


def _tolerance(likelihood: Likelihood) -> float:
    """Where passes or Hessians are expensive, the fit stops as early as the classifier's does."""
    if likelihood.plan.sample_size:
        return LAST_STEP_TOL
    if likelihood.variational:
        return VARIATIONAL_TOL
    return FINAL_TOL if likelihood.jeffreys and not likelihood.plan.has_cheap_hessian else EXACT_TOL


def _likelihood(
    fit: Fit,
    objective: Objective,
    plan: Plan,
    start: Array,
    random: list[LevelMeans],
    fractions: Array,
) -> Likelihood:
    """The likelihood, with its Hessians from a sample of the rows where that is accurate enough."""
    scales, entropy = fit.priors.scales, -fractions @ np.log(fractions)
    units = np.pad(scales, (0, len(start) - len(scales)), constant_values=1).repeat(start.shape[1])
    on_all_rows = replace(plan, sample_size=0)
    if fit.priors.is_likelihood:
        return Likelihood(objective, on_all_rows, entropy)
    jeffreys = Jeffreys(objective, on_all_rows if needs_sandwich(fit) else plan, units)
    if jeffreys.plan.sample_size and not _is_fair_sample(fit, jeffreys, start.ravel()):
        jeffreys = Jeffreys(objective, on_all_rows, units)
    likelihood = Likelihood(objective, jeffreys.plan, entropy, jeffreys)
    if not random:
        return likelihood
    spans = [effect.span for effect in random]
    rows, total, ridge = jeffreys.objective.rows, objective.rows.total, objective.penalty.diagonal
    term = VariationalTerm(rows, total, spans, start, ridge, fractions)
    return replace(likelihood, variational=term if term.spans else None)


def _is_fair_sample(fit: Fit, jeffreys: Jeffreys, vector: Array) -> bool:
    """Whether the sample misses no extreme rows, and has none that would decide a variance."""
    numbers, sample = fit.encoding.numbers, jeffreys.objective.rows
    columns = np.arange(len(numbers.columns))
    moments = sample.sum(lambda b: matrix(matrix(b.x).columns(columns)).moments(b.weights))
    if not np.allclose(moments.std, numbers.std * numbers.factor, MAX_MISMATCH, 0):
        return False
    usual = min(2 * jeffreys.objective.penalty.movable.sum() / sample.shape[0], MAX_MISMATCH)
    return jeffreys.slopes(vector)[1] < usual + MAX_LEVERAGE
