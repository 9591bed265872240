"""Approximate leave-one-out cross-validation, after Rad and Maleki (2020).

One Newton step takes a row out of the fit. With g and h the derivatives of the row's loss by its
logits, and Q the posterior covariance of those logits, they move by `(I - Q h)^-1 Q g`.

Q comes from the Hessian if that is formed. In a wider table it comes from the kernel of the rows if
they are few, and otherwise from one random probe.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from minilearn.engine import Array, Batch, budgets, map_and_add, matrix
from minilearn.solvers import Minimum, Posterior
from minilearn.tables.fitting import logistic
from minilearn.tables.fitting.priors.search import Search

NEGLIGIBLE = 1e-3  # a row with under this fraction of the mean squared residual hardly moves
MAX_KERNEL_LOGITS = 500  # the joint covariance of this many logits costs less than a fit does
FLAT_PRIOR = 1e6  # times a typical variance, stands in for the prior of an unpenalised coefficient

# The probe.
PROBE_ACCURACY = 0.05  # of conjugate gradients; the quadratic form's error is its square
PROBE_SEED = 0x9E3779B9  # an unusual one, since labels drawn from the same seed would equal it
MAX_LOG_FACTOR = 30  # between a row's prior variance and its variance given the other rows
LOG_FACTOR_ACCURACY = 0.01  # well within the probe's noise


class LeftOut(NamedTuple):
    """The logits that each row of a sample would get from a fit without that row."""

    logits: Array
    y: Array
    weights: Array  # they add up to the weight of all rows
    correction: float  # by how much the sample understates the training loss of all rows

    def loss(self) -> float:
        """The summed leave-one-out loss."""
        loss = self.weights @ logistic.log_losses(self.logits, self.y) + self.correction
        return np.inf if np.isnan(loss) else float(loss)

    def towards(self, other: LeftOut, fraction: float) -> LeftOut:
        """The point that far along the straight line to `other`."""
        logits = self.logits + fraction * (other.logits - self.logits)
        correction = self.correction + fraction * (other.correction - self.correction)
        return LeftOut(logits, self.y, self.weights, correction)


def leave_one_out(search: Search, minimum: Minimum) -> LeftOut:
    """A row with a count weight loses one count, and any other row leaves whole.

    So does every row of a wide table, where its remaining counts would give its label away.
    """
    posterior, all_rows, outputs = minimum.hessian, search.objective.rows, search.priors.outputs
    sample = all_rows.sample(search.plan.max_sample_size)
    rows = sample.batch.block(slice(0, sample.shape[0]))
    weights = rows.weights * all_rows.total / sample.total
    z = logistic.logits(rows.x, minimum.vector.reshape(-1, outputs))
    g = logistic.residuals(logistic.link(z), rows.y)
    # Leverages stay below 1 only if h is taken where Q was measured, which may be a step away.
    p = logistic.probabilities(rows.x, posterior.vector.reshape(-1, outputs))
    is_counted = posterior.is_formed and search.weight_kind == "counts"
    leaving = np.minimum(rows.weights, 1) if is_counted else rows.weights
    if posterior.is_formed:
        moves = _moves_by_hessian(posterior, rows, p, g, leaving)
    elif p.size <= MAX_KERNEL_LOGITS and sample is all_rows:
        h = logistic.curvatures(p)
        q = _covariances_by_kernel(posterior, rows, h * weights[:, None, None] / all_rows.total)
        moves = _moves(q * leaving[:, None, None] / all_rows.total, h, g)
    else:
        moves = _variances_by_probe(posterior, rows, p, leaving / all_rows.total) * g
    correction = search.summed_loss - weights @ logistic.log_losses(z, rows.y)
    return LeftOut(z + moves, rows.y, weights, correction)


def _moves(q: Array, h: Array, g: Array) -> Array:
    """`(I - Q h)^-1 Q g` for each row."""
    if g.shape[1] == 1:
        return q[:, 0] * g / (1 - q[:, 0] * h[:, 0])
    return np.linalg.solve(np.eye(g.shape[1]) - q @ h, q @ g[:, :, None])[:, :, 0]


def _moves_by_hessian(
    posterior: Posterior, rows: Batch, p: Array, g: Array, leaving: Array
) -> Array:
    moves, sizes = np.zeros_like(p), np.sum(g**2, axis=1)
    moving = np.flatnonzero(sizes > NEGLIGIBLE * np.average(sizes, weights=rows.weights))

    def moves_of(part: Array) -> list[Array]:
        q = posterior.row_covariances(rows.take(part).x) * leaving[part, None, None]
        return [_moves(q, logistic.curvatures(p[part]), g[part])]

    if cells := len(moving) * p.shape[1] * posterior.dense_size:
        parts = np.array_split(moving, cells // budgets.MAX_BLOCK_CELLS + 1)
        moves[moving] = np.vstack(map_and_add(moves_of, parts))
    return moves


def _covariances_by_kernel(posterior: Posterior, rows: Batch, h: Array) -> Array:
    """Each row's Q: the diagonal blocks of `(I + K h)^-1 K`, where h includes the rows' weights.

    K is the covariance of all the rows' logits under the prior.
    """
    count, outputs, _ = h.shape
    x = matrix(rows.x).minus(posterior.offsets) if posterior.offsets.any() else rows.x
    transposed = x.T if isinstance(x, np.ndarray) else matrix(x).sparse().T.tocsr()
    kernels = matrix(transposed).gram(_prior_variances(posterior))
    kernels += FLAT_PRIOR * kernels.diagonal(0, 1, 2).mean()  # the biases' part
    prior = np.einsum("aij,ab->iajb", kernels, np.eye(outputs)).reshape(count * outputs, -1)
    product = np.einsum("aij,jab->iajb", kernels, h).reshape(prior.shape)
    covariance = np.linalg.solve(np.eye(len(prior)) + product, prior)
    return np.einsum("iaib->iab", covariance.reshape(count, outputs, count, outputs))


def _variances_by_probe(posterior: Posterior, rows: Batch, p: Array, fractions: Array) -> Array:
    """The variances of each row's logits given the other rows, times its fraction of the weight.

    They are taken to be the prior variances times one factor: the one at which the rows' leverages
    add up to Hutchinson's estimate of their sum. Both sides of that equation are measured on the
    same random signs, so that most of their noise cancels.
    """
    x, outputs, variances = matrix(rows.x), p.shape[1], _prior_variances(posterior)
    means = x.transposed_times(rows.weights[:, None]) / rows.weights.sum()
    squares = matrix(x.squared()).times(variances) - 2 * x.times(means * variances)
    prior = np.maximum(squares + np.sum(means**2 * variances, axis=0), 0) * fractions[:, None]
    # One output is treated as two classes, each with half of its variance.
    by_class, p = (prior, p) if outputs > 1 else (prior / 2, np.hstack([p, 1 - p]))

    signs = np.sqrt(p) * np.random.default_rng(PROBE_SEED).choice([-1.0, 1.0], p.shape[::-1]).T
    noise = signs - p * signs.sum(axis=1, keepdims=True)  # its covariance is h
    weighted = noise[:, :outputs] * np.sqrt(fractions)[:, None]
    probe = np.append(x.transposed_times(weighted), weighted.sum(axis=0)) * posterior.free
    measured = probe @ posterior.solve(probe, PROBE_ACCURACY)

    @cache
    def log_ratio(log_factor: float) -> float:
        # This is `noiseᵀ (V^-1 + h)^-1 noise` for a diagonal V, by the Sherman-Morrison formula.
        shrinkage = 1 / (1 + np.exp(log_factor) * by_class * p)
        solved = np.exp(log_factor) * by_class * shrinkage * noise
        coupling = np.sum(solved * p, axis=1) ** 2 / np.sum(shrinkage * p, axis=1)
        return float(np.log((np.sum(solved * noise) + coupling.sum()) / measured))

    low, high = -MAX_LOG_FACTOR, MAX_LOG_FACTOR
    if not log_ratio(low) < 0 < log_ratio(high):
        return prior
    return prior * np.exp(brentq(log_ratio, low, high, xtol=LOG_FACTOR_ACCURACY))


def _prior_variances(posterior: Posterior) -> Array:
    """The weights' prior variances: a column for each output, or one if all outputs agree."""
    ridge, flat = posterior.penalty.diagonal, FLAT_PRIOR * posterior.diagonal_inverse
    variances = np.divide(posterior.free, ridge, flat, where=ridge > 0)[posterior.layer.weight]
    return variances[:, :1] if (variances == variances[:, :1]).all() else variances
