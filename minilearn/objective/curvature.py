"""Second derivatives of an objective, all from autograd."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from minilearn.arrays import Array, Matrix, is_sparse
from minilearn.nn.autodiff import row_seed, second_order, trace
from minilearn.nn.losses import Loss
from minilearn.nn.primitives import product
from minilearn.objective.features import Features, Reader
from minilearn.objective.layout import Layout
from minilearn.objective.objective import Objective, row_losses


def hessian_times(objective: Objective, vector: Array, directions: Array) -> Array:
    """The Hessian of any model times each column of `directions`, in one pass over the rows."""
    layout = objective.layout
    block = partial(_block_products, layout, objective.loss, vector, directions)
    penalty = objective.l2 * layout.penalty[:, None] * directions
    return objective.rows.sum(block) / objective.rows.total + penalty


def _block_products(
    layout: Layout, loss: Loss, vector: Array, directions: Array, x: Matrix, y: Array, w: Array
) -> Array:
    times = second_order(partial(row_losses, layout, loss, x, y), layout.split(vector), w)
    return np.column_stack([layout.join(times(direction)) for direction in directions.T])


def linear_hessian(
    objective: Objective,
    features: Features,
    vector: Array,
    centre: Array | None = None,
    caution: float = 0,
) -> Array:
    """The Hessian of a linear model: `X^T diag(h) X`, with h the loss's second derivative.

    Given `centre`, it is the Hessian in the variables where the layer sees `X - centre`.
    `caution` adds that share of the size of each row's slope to its h. A row that is saturated
    against its label has no curvature, and would otherwise ask for an endless step.
    """
    (reader,) = features.readers
    layout = objective.layout
    block = partial(_block_hessian, layout, objective.loss, reader, vector, centre, caution)
    hessian = objective.rows.sum(block) / objective.rows.total
    if reader.bias and reader.bias.start == 0:  # the bias comes first in the vector
        hessian = np.roll(hessian, reader.outputs, axis=(0, 1))
    hessian.flat[:: len(hessian) + 1] += objective.l2 * layout.penalty
    return hessian


def _block_hessian(
    layout: Layout,
    loss: Loss,
    reader: Reader,
    vector: Array,
    centre: Array | None,
    caution: float,
    x: Matrix,
    y: Array,
    weights: Array,
) -> Array:
    (z, link), calls = layout.run(layout.split(vector), x)
    inputs, k = calls[reader.call].input, reader.outputs
    if centre is not None:
        inputs = inputs - centre

    def of_logits(boxes: list[Array]) -> Array:
        return loss.rows(boxes[0], link, y)

    times = second_order(of_logits, [z], weights)
    if caution:
        losses, pull_back = trace(of_logits, [z])
        extra = caution * np.abs(pull_back(row_seed(losses, weights))[0])
    size = inputs.shape[1] + 1
    hessian = np.empty((size, k, size, k))
    if is_narrow := 2 * size < k:  # then a loop over the columns is shorter than one over classes
        inputs = inputs.toarray() if is_sparse(inputs) else inputs
        inputs = np.column_stack([inputs, np.ones(len(y))])
    for a in range(k):  # rows are independent, so one product gives every row's d²loss / dz dz_a
        direction = np.zeros_like(z)
        direction[:, a] = 1
        (h,) = times(direction)
        if caution:
            h = h + direction * extra
        if is_narrow:
            hessian[:, a] = [(inputs.T * column) @ h for column in inputs.T]
        else:
            for b in range(a + 1):
                hessian[:, a, :, b] = hessian[:, b, :, a] = _gram(inputs, h[:, b])
    size -= not reader.bias
    return hessian[:size, :, :size].reshape(size * k, size * k)


def _gram(x: Matrix, h: Array) -> Array:
    """`[x 1]^T diag(h) [x 1]`."""
    gram = np.empty((x.shape[1] + 1,) * 2)
    if is_sparse(x):
        gram[:-1, :-1] = (x.T @ x.multiply(h[:, None]).tocsr()).toarray()
    elif x.size <= 2**14 or (lowest := h.min()) < 0 < h.max():
        gram[:-1, :-1] = (x.T * h) @ x
    else:  # a matrix times its own transpose costs half as much, and less still if it is cached
        root, size = np.sqrt(np.abs(h))[:, None], max(512, 2**15 // len(gram))
        parts = (x[i : i + size] * root[i : i + size] for i in range(0, len(h), size))
        gram[:-1, :-1] = (-1 if lowest < 0 else 1) * sum(np.dot(part.T, part) for part in parts)
    gram[-1, :-1] = gram[:-1, -1] = product(x.T, h[:, None])[:, 0]
    gram[-1, -1] = h.sum()
    return gram


class Moves(NamedTuple):
    """What a step does to the rows."""

    any: int  # how many rows' logits it moves by 0.001
    away: int  # how many of those that it moves by 0.01 go away from their labels
    gain: float  # the fall in the summed loss of the rows moved by 0.01


def logit_moves(objective: Objective, vector: Array, step: Array) -> Moves:
    block = partial(_moves, objective.layout, objective.loss, vector, step)
    return Moves(*objective.rows.sum(block))


def _moves(
    layout: Layout, loss: Loss, vector: Array, step: Array, x: Matrix, y: Array, weights: Array
) -> tuple[int, int, float]:
    (z, link), _ = layout.run(layout.split(vector), x)
    change = layout.run(layout.split(vector + step), x)[0][0] - z
    size = np.ptp(change, axis=1) if link == "softmax" else np.abs(change).max(axis=1)
    size[weights == 0] = 0
    if not (size > 0.001).any():
        return 0, 0, 0.0

    def losses(logits: Array) -> Array:
        return loss.rows(logits, link, y).reshape(len(y), -1).mean(axis=1)

    far, before = size > 0.01, losses(z)
    away = far & (losses(z + change * (50 / np.maximum(size, 0.01))[:, None]) > before + 1e-3)
    gains = weights * (before - losses(z + change))
    return np.sum(size > 0.001), away.sum(), gains[far].sum()
