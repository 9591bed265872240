"""The approximate leave-one-out loss: what each row would score had it been left out of the fit.

One Newton step takes a row out. With g and h its loss's derivatives by its logits, and Q the
posterior covariance of those, they move by `(I - Q h)^-1 Q g`. That factor of g is their covariance
given the other rows.
"""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import MOST_BLOCK_CELLS
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch
from minilearn.data.threads import map_and_add
from minilearn.nn.forward import Output
from minilearn.nn.losses import one_hot
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.curvature.logits import LogitCovariance
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import sample_size
from minilearn.tables.model.problem import probabilities

NEGLIGIBLE = 1e-3  # of the mean squared slope: a row with less hardly moves when it is left out
PROBE_ACCURACY = 0.05  # of conjugate gradients; the quadratic form that it gives has its square
PROBE_SEED = 0x9E3779B9  # no usual one: labels drawn from the same seed would equal the probe
LARGEST_CORRECTION = 30  # in the logarithm, of the factor by which a preconditioner may be off
CORRECTION_ACCURACY = 1e-3  # of that logarithm, well within the probe's own noise


def leave_one_out(objective: Objective, curvature: LinearCurvature, whole_rows: bool) -> float:
    """The summed loss. What is left out is a whole row, or else one of those that it counts for."""
    vector, total = objective.vector(), objective.rows.total
    sample = objective.rows.sample(sample_size(objective))
    rows = sample.batch.block(slice(0, sample.shape[0]))
    output = objective.batch_loss.output(rows, objective.layout.split(vector))
    slopes = output.linked() - one_hot(rows.y, output.values.shape[1])
    # Leverages stay below 1 only if h is from where Q is, which may be a step away.
    p = probabilities(rows.x, curvature.vector.reshape(rows.x.shape[1] + 1, -1))
    weights = rows.weights * total / sample.total  # of all the rows that each one stands for
    left_out = rows.weights if whole_rows else np.minimum(rows.weights, 1)

    covariance = LogitCovariance(curvature)
    if curvature.is_formed:
        moves, sizes = np.zeros_like(p), np.sum(slopes**2, axis=1)
        moving = np.flatnonzero(sizes > NEGLIGIBLE * np.average(sizes, weights=weights))

        def of_part(part: Array) -> list[Array]:
            q = covariance.matrices(rows.take(part).x) * (left_out[part, None, None] / total)
            h = p[part, :, None] * (np.eye(p.shape[1]) - p[part, None, :])
            return [np.linalg.solve(np.eye(p.shape[1]) - q @ h, q @ slopes[part, :, None])[:, :, 0]]

        if len(moving):
            moves[moving] = np.vstack(map_and_add(of_part, _parts(moving, curvature)))
    else:
        parts = map(rows.take, _parts(np.arange(len(p)), curvature))
        q = np.vstack([covariance.diagonals(part.x) for part in parts])
        q *= left_out[:, None] / total
        repeats = np.divide(weights, left_out, out=np.zeros(len(p)), where=left_out > 0)
        moves = _correction(q, p, repeats, _degrees_of_freedom(objective, curvature)) * q * slopes

    before, after = (
        objective.loss.per_sample(Output(z, output.link), rows.y).ravel()
        for z in (output.values, output.values + moves)
    )
    return total * objective.mean_loss(objective, vector, False)[0] + weights @ (after - before)


def _parts(rows: Array, curvature: LinearCurvature) -> list[Array]:
    cells = len(rows) * curvature.layer.weight.shape[1] * len(curvature.factor.dense)
    return np.array_split(rows, cells // MOST_BLOCK_CELLS + 1)


def _correction(q: Array, p: Array, repeats: Array, degrees_of_freedom: float) -> float:
    """Without the matrix, a row's variances are taken to be the preconditioner's times one factor.

    That is the factor at which the rows' leverages add up to the degrees of freedom.
    """
    from scipy.optimize import brentq

    if p.shape[1] == 1:
        q, p = q / 2, np.hstack([p, 1 - p])
    qp = q * p

    @cache
    def excess(log_factor: float) -> float:
        # The trace of I - (I + Q h)^-1 for a diagonal Q, by the formula of Sherman and Morrison.
        kept = 1 / (1 + np.exp(log_factor) * qp)
        lost, shares = 1 - kept, p * kept
        coupling = np.einsum("nk,nk->n", shares, lost) / shares.sum(axis=1)
        return float(repeats @ (lost.sum(axis=1) - coupling)) - degrees_of_freedom

    low, high = -LARGEST_CORRECTION, LARGEST_CORRECTION
    if not excess(low) < 0 < excess(high):
        return 1
    return np.exp(brentq(excess, low, high, xtol=CORRECTION_ACCURACY))


def _degrees_of_freedom(objective: Objective, curvature: LinearCurvature) -> float:
    """The effective ones, by Hutchinson's estimator with one random sign for each logit."""
    coefficients = curvature.vector.reshape(objective.rows.shape[1] + 1, -1)
    probe = objective.rows.sum(partial(_probe, coefficients)) * curvature.free
    return float(probe @ curvature.solve(probe, PROBE_ACCURACY)) / objective.rows.total


def _probe(coefficients: Array, block: Batch) -> Array:
    """`X^T M s` for random signs s, where `M M^T` is each row's weighted h."""
    p = probabilities(block.x, coefficients)
    signs = np.random.default_rng([PROBE_SEED, block.first_row]).choice([-1.0, 1.0], p.shape)
    if p.shape[1] == 1:
        noise = np.sqrt(p * (1 - p)) * signs
    else:
        noise = np.sqrt(p) * signs - p * (np.sqrt(p) * signs).sum(axis=1, keepdims=True)
    noise *= np.sqrt(block.weights)[:, None]
    return np.append(matrix(block.x).transposed_times(noise), noise.sum(axis=0))
