"""The model that the summary reports: the classifier's, refitted without the shared penalty.

Terms with a prior of their own keep it. Reference levels, the first class and aliased terms are
held in place, so that the free parameters are the contrasts that the summary shows. After the
columns of the design matrix, the model may have the unreported ones of `with_pool_slopes`.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from minilearn.acceleration import memoized
from minilearn.engine import Array, Batch, NotFiniteError, Penalty, Rows, budgets
from minilearn.objective import Objective
from minilearn.solvers import Plan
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
from minilearn.tables.fitting.prior import SHARED
from minilearn.tables.inference.complete_rows import RowCounts, complete_rows, row_counts
from minilearn.tables.inference.likelihood import NOT_COMPUTED, Likelihood, NoEstimate
from minilearn.tables.inference.mundlak import (
    LevelMeans,
    RandomEffect,
    level_means,
    with_pool_slopes,
)
from minilearn.tables.inference.random_effects import BIASING_DF
from minilearn.tables.reading.levels import MANY_LEVELS

LONG_WORK = 2 * 10**8  # multiplications in one Hessian; a hundred of those take several seconds
MATCHED_Z = -3  # a correlation within levels that is this far below 0 shows matched sets
TOO_MANY = "more terms than the rows can bear"


def fit_unshrunk(fit: Fit, indicators: Array, counts: RowCounts) -> tuple[Likelihood, Dependencies]:
    """Fit the rows without any of the `indicators`. The aliased columns are returned too."""
    encoding, priors, outputs = fit.encoding, fit.priors, fit.priors.outputs
    is_plain = aliasing.unpenalised_terms(encoding, priors)  # the columns to estimate without prior
    is_plain[indicators] = False
    if priors.l1:
        raise NoEstimate("L1 chose the terms from these rows")
    if not counts.by_class.all():
        raise NoEstimate("a class has no complete rows")
    if not priors.is_likelihood:
        _check_size(fit, is_plain.sum(), counts)
    rows = complete_rows(fit.objective.rows, indicators)

    # Hold the aliased columns. `start` keeps the classifier's log-odds.
    aliased = _levels_without_rows(fit, is_plain, counts)
    is_plain[list(aliased)] = False
    aliased |= aliasing.find_dependencies(rows, encoding, is_plain)
    is_plain[list(aliased)] = False
    start = aliasing.move_to_parts(fit.last_point, encoding, aliased)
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
    if aliasing.has_too_many_terms(terms, counts.weights):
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
    if len(counts) <= max(MANY_LEVELS, BIASING_DF * rows.total**0.5):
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
