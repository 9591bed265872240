"""The approximate leave-one-out loss: what each row would score had it been left out of the fit.

One Newton step takes a row out. With g and h its loss's derivatives by its logits, and Q the
posterior covariance of those, they move by `(I - Q h)^-1 Q g`. That factor of g is their covariance
given the other rows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from minilearn.engine.budgets import MOST_BLOCK_CELLS
from minilearn.engine.checks import Array
from minilearn.engine.forward import Link, Output
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch
from minilearn.engine.threads import map_and_add
from minilearn.losses import Loss, one_hot
from minilearn.objective import Objective
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.solvers.curvature.logits import LogitCovariance
from minilearn.solvers.sampling import sample_size
from minilearn.tables.fitting.priors import wide
from minilearn.tables.fitting.problem import probabilities

NEGLIGIBLE = 1e-3  # of the mean squared slope: a row with less hardly moves when it is left out
# Of the weight, that leaves at once. In a narrow table, a row that is commoner will come again.
LARGEST_SHARE = 0.01
ROUNDING = 1e-13  # of a projection, between equal rows
MOST_LOGITS = 500  # of a wide table, whose joint covariance costs less than a fit does


class LeftOut(NamedTuple):
    """The logits that the rows, or a sample of them, would get if each were left out."""

    logits: Array
    loss_of: Callable[[Array], float]  # summed, for those or other logits
    bias: float  # by how much the sample understates the loss of all rows

    def loss(self) -> float:
        return float(np.nan_to_num(self.loss_of(self.logits) + self.bias, nan=np.inf))

    def towards(self, other: LeftOut, share: float) -> LeftOut:
        """On the straight line through the two."""
        logits = self.logits + share * (other.logits - self.logits)
        return LeftOut(logits, self.loss_of, self.bias + share * (other.bias - self.bias))


def leave_one_out(objective: Objective, curvature: LinearCurvature, whole_rows: bool) -> LeftOut:
    """A row leaves with its copies, which would give its label away. `whole_rows` splits none."""
    vector, total = objective.vector(), objective.rows.total
    sample = objective.rows.sample(sample_size(objective))
    rows = sample.batch.block(slice(0, sample.shape[0]))
    output = objective.batch_loss.output(rows, objective.layout.split(vector))
    slopes = output.linked() - one_hot(rows.y, output.values.shape[1])
    # Leverages stay below 1 only if h is from where Q is, which may be a step away.
    p = probabilities(rows.x, curvature.vector.reshape(rows.x.shape[1] + 1, -1))
    weights = rows.weights * total / sample.total  # of all the rows that each one stands for
    distinct, places = _distinct_rows(rows)
    together = np.bincount(places, rows.weights)
    most = max(1, LARGEST_SHARE * total) if curvature.is_formed else total
    shares = np.maximum(np.minimum(together[places], most), whole_rows * rows.weights) / total
    if curvature.is_formed:
        moves = _moves_by_factor(curvature, rows, p, slopes, shares)
    elif p.size <= MOST_LOGITS and len(p) == objective.rows.shape[0]:
        h = _curvatures(p)
        q = wide.covariances(curvature, rows, h * weights[:, None, None] / total)
        moves = _moves(q * shares[:, None, None], h, slopes)
    else:
        merged = rows.take(distinct)._replace(weights=together)
        variances = wide.left_out_variances(curvature, merged, p[distinct], shares[distinct])
        moves = variances[places] * slopes

    loss_of = partial(_summed_loss, objective.loss, output.link, rows.y, weights)
    bias = total * objective.mean_loss(objective, vector, False)[0] - loss_of(output.values)
    return LeftOut(output.values + moves, loss_of, bias)


def _distinct_rows(rows: Batch) -> tuple[Array, Array]:
    """One of each, by its cells and label, and each row's place among them. A projection tells."""
    direction = np.random.default_rng(0).random((rows.x.shape[1], 1))
    keys = (matrix(rows.x).times(direction) + np.pi * rows.y)[:, 0]
    order, originals = keys.argsort(), np.zeros(len(keys), int)
    is_new = np.diff(keys[order], prepend=-np.inf) > ROUNDING * np.abs(keys[order])
    originals[order] = order[is_new][np.cumsum(is_new) - 1]
    return np.unique(originals, return_inverse=True)


def _summed_loss(loss: Loss, link: Link | None, y: Array, weights: Array, logits: Array) -> float:
    return weights @ loss.per_sample(Output(logits, link), y).ravel()


def _curvatures(p: Array) -> Array:
    return p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])


def _moves(q: Array, h: Array, slopes: Array) -> Array:
    return np.linalg.solve(np.eye(q.shape[1]) - q @ h, q @ slopes[:, :, None])[:, :, 0]


def _moves_by_factor(
    curvature: LinearCurvature, rows: Batch, p: Array, slopes: Array, shares: Array
) -> Array:
    covariance = LogitCovariance(curvature)
    moves, sizes = np.zeros_like(p), np.sum(slopes**2, axis=1)
    moving = np.flatnonzero(sizes > NEGLIGIBLE * np.average(sizes, weights=rows.weights))

    def of_part(part: Array) -> list[Array]:
        q = covariance.matrices(rows.take(part).x) * shares[part, None, None]
        return [_moves(q, _curvatures(p[part]), slopes[part])]

    if cells := len(moving) * p.shape[1] * len(curvature.factor.dense):
        parts = np.array_split(moving, cells // MOST_BLOCK_CELLS + 1)
        moves[moving] = np.vstack(map_and_add(of_part, parts))
    return moves
