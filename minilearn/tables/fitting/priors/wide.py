"""The covariance of each row's logits, where there are too many columns to form the Hessian.

With few rows it is exact, by their kernel. With many it is estimated from one random probe.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from scipy.optimize import brentq

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch
from minilearn.solvers.curvature.linear import LinearCurvature

FLAT = 1e6  # times a usual variance: the prior of a coefficient that has no penalty
PROBE_ACCURACY = 0.05  # of conjugate gradients; the quadratic form that it gives has its square
PROBE_SEED = 0x9E3779B9  # no usual one: labels drawn from the same seed would equal the probe
LARGEST_FACTOR = 30  # in the logarithm, between a prior variance and one given the other rows
FACTOR_ACCURACY = 0.01  # of that logarithm, well within the probe's own noise


def covariances(curvature: LinearCurvature, rows: Batch, h: Array) -> Array:
    """Given all rows, whose weighted curvatures are h: the blocks of `(I + K h)^-1 K`.

    K is the covariance of all their logits under the prior.
    """
    (count, k, _), x = h.shape, matrix(rows.x)
    x = x.minus(curvature.offsets) if curvature.offsets.any() else rows.x
    by_column = x.T if isinstance(x, np.ndarray) else matrix(x).sparse().T.tocsr()
    kernels = matrix(by_column).gram(_prior_variances(curvature))
    kernels += FLAT * kernels.diagonal(0, 1, 2).mean()  # the biases' part
    prior = np.einsum("aij,ab->iajb", kernels, np.eye(k)).reshape(count * k, -1)
    product = np.einsum("aij,jab->iajb", kernels, h).reshape(prior.shape)
    posterior = np.linalg.solve(np.eye(len(prior)) + product, prior)
    return np.einsum("iaib->iab", posterior.reshape(count, k, count, k))


def left_out_variances(curvature: LinearCurvature, rows: Batch, p: Array, shares: Array) -> Array:
    """Given the other rows, and times each one's share: the prior ones, times one factor.

    That is the factor at which the rows' leverages add up to Hutchinson's estimate of their sum.
    Both sides are measured on the same random signs, so that most of their noise cancels.
    """
    x, outputs, variances = matrix(rows.x), p.shape[1], _prior_variances(curvature)
    means = x.transposed_times(rows.weights[:, None]) / rows.weights.sum()
    squares = matrix(x.squared()).times(variances) - 2 * x.times(means * variances)
    prior = np.maximum(squares + np.sum(means**2 * variances, axis=0), 0) * shares[:, None]
    each, p = (prior, p) if outputs > 1 else (prior / 2, np.hstack([p, 1 - p]))  # as two classes

    signs = np.sqrt(p) * np.random.default_rng(PROBE_SEED).choice([-1.0, 1.0], p.shape[::-1]).T
    noise = signs - p * signs.sum(axis=1, keepdims=True)  # its covariance is h
    weighted = noise[:, :outputs] * np.sqrt(shares)[:, None]
    probe = np.append(x.transposed_times(weighted), weighted.sum(axis=0)) * curvature.free
    measured = probe @ curvature.solve(probe, PROBE_ACCURACY)

    @cache
    def excess(log_factor: float) -> float:
        # noise^T (V^-1 + h)^-1 noise for a diagonal V, by the formula of Sherman and Morrison.
        kept = 1 / (1 + np.exp(log_factor) * each * p)
        solved = np.exp(log_factor) * each * kept * noise
        coupling = np.sum(solved * p, axis=1) ** 2 / np.sum(kept * p, axis=1)
        return float(np.log((np.sum(solved * noise) + coupling.sum()) / measured))

    low, high = -LARGEST_FACTOR, LARGEST_FACTOR
    if not excess(low) < 0 < excess(high):
        return prior
    return prior * np.exp(brentq(excess, low, high, xtol=FACTOR_ACCURACY))


def _prior_variances(curvature: LinearCurvature) -> Array:
    """Of the weights: a column for each output, or one if they all have the same."""
    ridge, variances = curvature.penalty.diagonal, FLAT * curvature.rest_variances
    variances = np.divide(curvature.free, ridge, variances, where=ridge > 0)[curvature.layer.weight]
    return variances[:, :1] if (variances == variances[:, :1]).all() else variances
