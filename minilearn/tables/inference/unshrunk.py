"""The model that the summary reports: the fitted one without the shared penalty.

Terms with a prior of their own keep it. Reference levels, the first class and redundant terms are
held where they are, which leaves the contrasts to the others.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError
from minilearn.engine.matrix import matrix
from minilearn.nn.cache import cached
from minilearn.nn.penalty import Penalty
from minilearn.objective import Objective
from minilearn.solvers.sampling import has_cheap_hessian, sampled
from minilearn.tables.fitted import Fit
from minilearn.tables.fitting.priors.evidence import WEAKEST
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.fitting.problem import base_rates, linear_model, objective_of
from minilearn.tables.inference.aliasing import dependencies, moved, too_many, unpenalised
from minilearn.tables.inference.firth import Jeffreys
from minilearn.tables.inference.likelihood import (
    NOT_COMPUTED,
    Likelihood,
    NoEstimate,
    Optimum,
)
from minilearn.tables.inference.missing_values import Imputation
from minilearn.tables.inference.variational import RandomEffects

# A sample's Hessian stands in for that of all rows if no row's leverage in it is this much above
# the usual, and if each number's standard deviation is within this share of the whole column's.
MOST_LEVERAGE, MOST_MISMATCH = 0.005, 0.03
LONG_WORK = 2 * 10**8  # multiplications in a Hessian, of which a hundred take several seconds


class Unshrunk(NamedTuple):
    optimum: Optimum  # with the regressors for missing values after the encoding's own
    redundant: dict[int, dict[int, float]]
    separating: Array
    imputed: Array  # the columns of the design matrix whose gaps have a regressor


def unshrunk(fit: Fit) -> Unshrunk:
    encoding, priors, k = fit.encoding, fit.priors, fit.priors.outputs
    if priors.l1:
        raise NoEstimate("L1 chose the terms from these rows")
    plain = unpenalised(fit)
    if not priors.is_likelihood and too_many(fit):
        raise NoEstimate("more terms than the rows can bear")
    if not priors.is_likelihood and _is_hopeless(fit, plain.sum()):
        raise NoEstimate("more terms than the rows can bear, since they separate a class")
    if not fit.curvature.is_formed:
        raise NoEstimate(NOT_COMPUTED)
    redundant = dependencies(fit)
    plain[list(redundant)] = False
    is_penalised = (priors.groups != SHARED) & (priors.bounds[0] < priors.bounds[1]).any(axis=1)
    free = np.outer(plain, np.arange(k) >= (k > 1)) | is_penalised[:, None]
    precisions = priors.precisions * is_penalised
    start = moved(fit.curvature.vector.reshape(-1, k), encoding, redundant)

    objective, imputed, added = fit.objective, np.zeros(0, int), 0
    if imputation := Imputation.learn(objective.rows, encoding, plain, fit.labels.shares):
        imputed, added = imputation.imputed, imputation.size
        free = np.vstack([free, np.ones((added, k), bool)])
        precisions = np.append(precisions, [WEAKEST] * added)
        start = np.insert(start, [-1] * added, 0, axis=0)
        rows = objective.rows.map(imputation.extended).prepared()
        objective = cached(objective_of(linear_model(start), rows))
    is_free = np.append(free, [True] * k)
    penalty = Penalty(priors.per_entry(precisions) / priors.total)
    units = priors.per_entry(np.append(priors.scales, np.ones(added)), bias=1)

    def maximum_from(vector: Array) -> tuple[Likelihood, Optimum]:
        bounds = np.where(is_free, -np.inf, vector), np.where(is_free, np.inf, vector)
        held = objective.replace(own_penalty=replace(penalty, bounds=bounds))
        likelihood = _likelihood(fit, held, vector, units)
        return likelihood, likelihood.maximise(vector)

    try:
        likelihood, optimum = maximum_from(start.ravel())
    except NotFiniteError:  # the fit is too far out
        likelihood, optimum = maximum_from(base_rates(len(start) - 1, fit.labels).ravel())
    if priors.is_likelihood:
        return Unshrunk(optimum, redundant, fit.separating, imputed)
    separating = priors.moved_by(likelihood.separating(optimum.curvature))
    return Unshrunk(optimum, redundant, separating, imputed)


def needs_sandwich(fit: Fit) -> bool:
    return fit.weight_kind == "sampling" or fit.objective.rows.head.groups is not None


def _is_hopeless(fit: Fit, terms: int) -> bool:
    """Whether a large model has more parameters than its loss has nats left for them to fit, or a
    very large one more terms than a class has rows.

    Firth's estimate then takes dozens of Hessians, for intervals too wide to say anything.
    """
    objective, total, shares = fit.objective, fit.priors.total, fit.labels.shares
    if has_cheap_hessian(objective):
        return False
    parameters = terms * (len(shares) - 1)
    if objective.rows.shape[0] * parameters**2 > LONG_WORK and total * shares.min() < terms:
        return True
    return total * objective.mean_loss(objective, fit.curvature.vector, False)[0] < parameters


def _likelihood(fit: Fit, objective: Objective, start: Array, units: Array) -> Likelihood:
    """With the curvature of a sample, if that will do."""
    if fit.priors.is_likelihood:
        return Likelihood(objective, objective)
    measured = _fair_sample(fit, objective) or objective
    jeffreys = Jeffreys(measured, units)
    if measured is not objective:
        usual = min(2 * objective.penalty.movable.sum() / measured.rows.shape[0], MOST_MISMATCH)
        if not jeffreys.at(start).slopes[1] < usual + MOST_LEVERAGE:
            measured, jeffreys = objective, Jeffreys(objective, units)
    spans = (fit.encoding.spans[category] for category in fit.encoding.categories.values())
    random = [span for span in spans if fit.priors.groups[span.start] != SHARED]
    if not random:
        return Likelihood(objective, measured, jeffreys)
    effects = RandomEffects(measured, fit.priors.total, random, start, fit.labels.shares)
    return Likelihood(objective, measured, jeffreys, effects if effects.spans else None)


def _fair_sample(fit: Fit, objective: Objective) -> Objective | None:
    numbers, sample = fit.encoding.numbers, None if needs_sandwich(fit) else sampled(objective)
    if sample is None:
        return None
    columns = np.arange(len(numbers.columns))
    moments = sample.rows.sum(lambda b: matrix(matrix(b.x).columns(columns)).moments(b.weights))
    is_fair = np.allclose(moments.std, numbers.std * numbers.factor, MOST_MISMATCH, 0)
    return sample if is_fair else None
