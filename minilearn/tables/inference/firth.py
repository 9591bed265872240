"""Firth's estimate: the maximum of `log-likelihood + log(det(information)) / 2`.

That penalty, Jeffreys' prior, removes the leading term of maximum likelihood's bias, and keeps the
estimate finite where the classes are separated. The information is that of the unpenalised terms.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from minilearn.engine import Array, Batch, in_pieces, matrix
from minilearn.objective import Objective
from minilearn.solvers import Plan, Posterior
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.logistic import link, logits
from minilearn.tables.fitting.prior import SHARED
from minilearn.tables.inference.mundlak import AddedTerm, MundlakPosterior


class Jeffreys(AddedTerm):
    """`-log(det(information)) / 2`, divided by the total weight as the mean loss is."""

    def __init__(self, fit: Fit, objective: Objective, plan: Plan, means: int) -> None:
        """Each of Mundlak's `means` counts with the intercept's information.

        That is exact for standardised means that are unrelated to the rows' curvatures.
        """
        self.objective, self.plan, self.means = plan.sampled(objective), plan, means
        priors, added = fit.priors, objective.rows.shape[1] - fit.encoding.size
        # These standardise the parameters, so that the value has no arbitrary offset.
        self.units = priors.per_entry(np.append(priors.scales, np.ones(added)), 1)
        has_prior = priors.per_entry(np.append(priors.groups != SHARED, np.zeros(added))) > 0
        self.free = objective.penalty.movable & ~has_prior
        by_column = self.free.reshape(objective.rows.shape[1] + 1, -1)
        by_column[-1, 0] = by_column.shape[1] == 1  # of several biases, only differences count
        # If most columns are penalised, it is much quicker to measure only the others.
        self.max_dense = None
        if 2 * self.free.sum() < objective.penalty.movable.sum():
            self.max_dense = by_column.any(axis=1).sum() * by_column.shape[1]

    def evaluate(self, vector: Array) -> None:
        """It keeps the `information` too, and the largest `leverage` of any row."""
        rows, total = self.objective.rows, self.plan.rows.total  # the rows may be a sample
        information = MundlakPosterior(self.objective, vector, self.plan, self.free, self.max_dense)
        coefficients = vector.reshape(rows.shape[1] + 1, -1)
        cells = information.dense_size + coefficients.shape[1] ** 2
        log_determinant, of_means = information.log_determinant(self.units), np.zeros(1)
        if self.means:
            is_bias = np.arange(len(vector)) >= len(vector) - coefficients.shape[1]
            intercept = information.under(information.penalty, self.free & is_bias)
            log_determinant += self.means * intercept.log_determinant(self.units)
            of_means = self.means * intercept.row_covariances(rows.head.x)[0]
        of_rows = partial(_log_determinant_gradient, coefficients, information, of_means)
        gradient, leverages = rows.sum(partial(in_pieces, of_rows, cells))
        self.value = -log_determinant / 2 / total
        self.gradient = -gradient.ravel() / 2 / rows.total
        self.information, self.leverage = information, max(leverages) * total / rows.total


def _log_determinant_gradient(
    coefficients: Array, information: Posterior, of_means: Array, block: Batch
) -> tuple[Array, list[float]]:
    """These rows' part of the gradient, and their largest leverage.

    A row's leverage is tr(Q h), where Q is the covariance of its logits and h the loss's curvature
    by them. The gradient is that of the summed leverages, with Q held constant. Mundlak's means
    add `of_means` to each row's Q.
    """
    q, z = information.row_covariances(block.x) + of_means, logits(block.x, coefficients)
    p, weights = link(z), block.weights[:, None]
    if z.shape[1] == 1:
        other = link(-z)  # 1 - p would round to 0 in an extreme row, which may count most
        leverages = weights * q[:, 0] * p * other
        slopes = leverages * (other - p)
    else:
        qp = np.einsum("nab,nb->na", q, p)
        # The variance of each logit about the mean of the logits under p.
        variances = q.diagonal(0, 1, 2) - 2 * qp + np.sum(p * qp, axis=1, keepdims=True)
        leverages = np.sum(weights * p * variances, axis=1, keepdims=True)
        slopes = p * (weights * variances - leverages)
    gradient = np.vstack([matrix(block.x).transposed_times(slopes), slopes.sum(axis=0)])
    return gradient, [float(leverages.max())]
