"""The approximate leave-one-out loss: what each row would score had it been left out of the fit.

One Newton step takes a row out. With g and h its loss's derivatives by its logits, and Q the
posterior covariance of those, they move by `(I - Q h)^-1 Q g`.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import MEMORY_CELLS, MOST_BLOCK_CELLS, SAMPLE_ROWS
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch
from minilearn.nn.forward import Output
from minilearn.nn.losses import one_hot
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import sampled

PROBE_ACCURACY = 0.02  # of conjugate gradients; the quadratic form that it gives has its square
LARGEST_CORRECTION = 30  # in the logarithm, of the factor by which a preconditioner may be off


def leave_one_out(objective: Objective, curvature: LinearCurvature, whole_rows: bool) -> float:
    """The summed loss. What is left out is a whole row, or else one of those that it counts for."""
    vector, total = objective.vector(), objective.rows.total
    local = sampled(objective) or objective
    cells = (
        matrix(local.rows.head.x).cells / len(local.rows.head.y)
        + objective.model[0].bias.shape[0] ** 2
    )
    rows = local.rows.sample(min(SAMPLE_ROWS, int(4 * MEMORY_CELLS / cells)))
    block = rows.batch.block(slice(0, rows.shape[0]))
    output = objective.batch_loss.output(block, objective.layout.split(vector))
    slopes, h = _derivatives(output, block.y)
    size = max(1, MOST_BLOCK_CELLS // (h.shape[1] * max(1, len(curvature.root))))
    parts = (block.block(slice(i, min(i + size, len(h)))) for i in range(0, len(h), size))
    q = np.concatenate([curvature.logit_covariances(part) for part in parts]) / total
    own = (
        block.weights * rows.shape[0] / objective.rows.shape[0] * total / rows.total
        if local is not objective
        else block.weights
    )
    counts = block.weights * total / rows.total
    if not curvature.is_formed:
        q = _calibrated(
            q,
            h * own[:, None, None],
            counts / np.where(own > 0, own, 1),
            _freedom(objective, curvature),
        )
    share = (own if whole_rows else np.minimum(own, 1))[:, None, None]
    moves = np.linalg.solve(np.eye(h.shape[1]) - share * q @ h, share * q @ slopes[:, :, None])[
        :, :, 0
    ]
    before, after = (
        objective.loss.per_sample(Output(z, output.link), block.y).ravel()
        for z in (output.values, output.values + moves)
    )
    return total * objective.mean_loss(objective, vector, False)[0] + float(
        counts @ (after - before)
    )


def _derivatives(output: Output, y: Array) -> tuple[Array, Array]:
    """`p - y` and `diag(p) - p p^T`, which hold for one output as for several."""
    p = output.linked()
    return p - one_hot(y, p.shape[1]), p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])


def _calibrated(q: Array, h: Array, repeats: Array, freedom: float) -> Array:
    """Without the matrix, a row's covariance is taken to be the preconditioner's times one factor.

    That is the factor at which the rows' leverages add up to the degrees of freedom.
    """
    from scipy.optimize import brentq

    root = np.linalg.cholesky(q + np.finfo(float).tiny * np.eye(q.shape[1]))
    values = np.linalg.eigvalsh(root.transpose(0, 2, 1) @ h @ root).clip(0)

    def excess(log_factor: float) -> float:
        return float(repeats @ (1 - 1 / (1 + np.exp(log_factor) * values)).sum(axis=1)) - freedom

    low, high = -LARGEST_CORRECTION, LARGEST_CORRECTION
    log_factor = brentq(excess, low, high, xtol=1e-3) if excess(low) < 0 < excess(high) else 0
    without_row = np.exp(log_factor) * q
    return np.linalg.solve(np.eye(q.shape[1]) + without_row @ h, without_row)


def _freedom(objective: Objective, curvature: LinearCurvature) -> float:
    """The effective degrees of freedom, by Hutchinson's estimator with one random sign a logit."""
    probe = objective.sum_outputs(partial(_probe, objective.layout.size)) * curvature.free
    return float(probe @ curvature.solve(probe, PROBE_ACCURACY)) / objective.rows.total


def _probe(size: int, output: Output, block: Batch) -> Array:
    """`X^T M s` for random signs s, where `M M^T` is each row's weighted h."""
    p = output.linked()
    signs = np.random.default_rng(block.first_row).choice([-1.0, 1.0], p.shape)
    if p.shape[1] == 1:
        noise = np.sqrt(p * (1 - p)) * signs
    else:
        noise = np.sqrt(p) * signs - p * (np.sqrt(p) * signs).sum(axis=1, keepdims=True)
    noise *= np.sqrt(block.weights)[:, None]
    return np.append(matrix(block.x).transposed_times(noise), noise.sum(axis=0))
