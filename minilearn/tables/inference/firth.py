"""Firth's estimate: the maximum of `log-likelihood + log(det(information)) / 2`.

That penalty, Jeffreys' prior, removes the leading term of maximum likelihood's bias, and keeps the
estimate finite where the classes are separated. The information is that of the unpenalised terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from minilearn.engine import Array, Batch, in_pieces, matrix
from minilearn.objective import Objective
from minilearn.solvers import Plan, Posterior
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.logistic import linear_model, link, logits, objective_of
from minilearn.tables.fitting.prior import SHARED
from minilearn.tables.inference.mundlak import AddedTerm, LevelMeans, MundlakPosterior, with_means


class Jeffreys(AddedTerm):
    """`-log(det(information)) / 2`, divided by the total weight as the mean loss is."""

    def __init__(
        self, fit: Fit, objective: Objective, plan: Plan, means: Sequence[LevelMeans] = ()
    ) -> None:
        """The information covers Mundlak's `means` too, as columns whose coefficients stay 0."""
        self.objective, self.plan = plan.sampled(objective), plan
        priors, width = fit.priors, objective.rows.shape[1]
        added = np.zeros(width - fit.encoding.size)
        has_prior = priors.per_entry(np.append(priors.groups != SHARED, added)) > 0
        free = (objective.penalty.movable & ~has_prior).reshape(width + 1, -1)
        free[-1, 0] = priors.outputs == 1  # of several biases, only differences count
        self.means = sum(of_effect.basis.shape[1] for of_effect in means)
        if self.means:
            free = np.vstack([np.tile(free[-1], (self.means, 1)), free])
            rows = self.objective.rows.map(partial(with_means, means)).prepared()
            self.objective = objective_of(linear_model(np.zeros(free.shape)), rows)
            self.plan = replace(Plan.of(self.objective), rows=plan.rows)
        # These standardise the parameters, so that the value has no arbitrary offset.
        scales = np.concatenate([np.ones(self.means), priors.scales, added + 1])
        self.free, self.units = free.ravel(), priors.per_entry(scales, 1)

        # It is quicker to measure only the free columns, unless the posterior can reuse them all.
        self.covers_all_columns = not means and 2 * free.sum() >= objective.penalty.movable.sum()
        free_size = free.any(axis=1).sum() * priors.outputs
        self.max_dense = None if self.covers_all_columns else free_size

    def evaluate(self, vector: Array) -> None:
        """It keeps the `information` too, and the largest `leverage` of any row."""
        rows, total = self.objective.rows, self.plan.rows.total  # the rows may be a sample
        padded = np.pad(vector, (len(self.free) - len(vector), 0))
        information = MundlakPosterior(self.objective, padded, self.plan, self.free, self.max_dense)
        coefficients = padded.reshape(rows.shape[1] + 1, -1)
        cells = information.dense_size + coefficients.shape[1] ** 2
        of_rows = partial(_log_determinant_gradient, coefficients, information)
        gradient, leverages = rows.sum(partial(in_pieces, of_rows, cells))
        self.value = -information.log_determinant(self.units) / 2 / total
        self.gradient = -gradient[self.means :].ravel() / 2 / rows.total
        self.information, self.leverage = information, max(leverages) * total / rows.total


def _log_determinant_gradient(
    coefficients: Array, information: Posterior, block: Batch
) -> tuple[Array, list[float]]:
    """These rows' part of the gradient, and their largest leverage.

    A row's leverage is tr(Q h), where Q is the covariance of its logits and h the loss's curvature
    by them. The gradient is that of the summed leverages, with Q held constant.
    """
    q, z = information.row_covariances(block.x), logits(block.x, coefficients)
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
