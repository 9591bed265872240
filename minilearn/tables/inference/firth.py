"""Firth's estimate: the maximum of `log-likelihood + log(det(information)) / 2`.

That penalty, Jeffreys' prior, removes the leading term of maximum likelihood's bias, and keeps the
estimate finite where the classes are separated. The information is that of the unpenalised terms.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.primitives import sigmoid, softmax
from minilearn.engine.rows import Batch, in_pieces
from minilearn.objective import Objective, mean_loss
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.solvers.curvature.logits import LogitCovariance

MOST_POINTS = 2  # a line search's best point and its latest


class Jeffreys:
    """`-log(det(information)) / 2` for each unit of weight, as the function of a `Penalty`.

    `units` standardise the parameters, which keeps it above 0.
    """

    def __init__(self, objective: Objective, units: Array) -> None:
        """`objective` may be on a sample. Entries that its penalty holds have no part in it."""
        self.objective, self.units, self.free = objective, units, ~objective.penalty.is_held
        by_column = self.free.reshape(objective.rows.shape[1] + 1, -1)
        by_column[-1, 0] = by_column.shape[1] == 1  # of several biases, only differences count
        self.most_formed = None  # Newton's own Hessian serves, unless most of it is not needed
        if 2 * self.free.sum() < objective.penalty.movable.sum():
            self.most_formed = by_column.any(axis=1).sum() * by_column.shape[1]
            self.objective = objective.replace(mean_loss=mean_loss)  # and so does not displace it
        self._known: dict[bytes, Information] = {}

    def at(self, vector: Array) -> Information:
        if (key := vector.tobytes()) not in self._known:
            if len(self._known) == MOST_POINTS:
                del self._known[next(iter(self._known))]
            curvature = LinearCurvature(self.objective, vector, self.free, self.most_formed)
            self._known[key] = Information(curvature)
        return self._known[key]

    def value(self, vector: Array) -> float:
        curvature = self.at(vector).curvature
        return -curvature.log_determinant(self.units) / 2 / self.objective.rows.total

    def gradient(self, vector: Array) -> Array:
        return -self.at(vector).slopes[0] / 2 / self.objective.rows.total

    def product(self, vector: Array, directions: Array) -> Array:
        """As in Fisher scoring, its curvature is left out. Newton's BFGS updates make up for it."""
        return np.zeros_like(directions)


@dataclass
class Information:
    curvature: LinearCurvature

    @cached_property
    def slopes(self) -> tuple[Array, float]:
        """The gradient of its log-determinant, and the greatest leverage of a row."""
        curvature, rows = self.curvature, self.curvature.objective.rows
        coefficients = curvature.vector.reshape(rows.shape[1] + 1, -1)
        of_piece = partial(_of_rows, coefficients, LogitCovariance(curvature))
        cells = len(curvature.factor.dense) + coefficients.shape[1] ** 2
        gradient, leverages = rows.sum(partial(in_pieces, of_piece, cells))
        return gradient.ravel() / rows.total, max(leverages) / rows.total


def _of_rows(
    coefficients: Array, covariance: LogitCovariance, block: Batch
) -> tuple[Array, list[float]]:
    """With Q the covariance of a row's logits and h their curvature, the slopes of tr(Q h)."""
    q = covariance.matrices(block.x)
    z = matrix(block.x).times(coefficients[:-1]) + coefficients[-1]
    weights = block.weights[:, None]
    if z.shape[1] == 1:
        p, other = sigmoid(z), sigmoid(-z)  # 1 - p would lose a far row, which may count most
        leverages = weights * q[:, 0] * p * other
        slopes = leverages * (other - p)
    else:  # the variance of each logit about their mean under p
        qp = np.einsum("nab,nb->na", q, p := softmax(z))
        variances = q.diagonal(0, 1, 2) - 2 * qp + np.sum(p * qp, axis=1, keepdims=True)
        leverages = np.sum(weights * p * variances, axis=1, keepdims=True)
        slopes = p * (weights * variances - leverages)
    gradient = np.vstack([matrix(block.x).transposed_times(slopes), slopes.sum(axis=0)])
    return gradient, [float(leverages.max())]
