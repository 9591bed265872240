"""The Hessian of a linear model's loss: `X^T diag(h) X`, with h the loss's second derivative."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import MEMORY_CELLS
from minilearn.data.matrix import Matrix, Sparse, matrix, scipy_sparse
from minilearn.data.rows import Batch
from minilearn.nn.autodiff import hvp
from minilearn.nn.forward import Output
from minilearn.nn.losses import Loss
from minilearn.nn.primitives import weighted_sum
from minilearn.objective.curvature.base import MOST_PRODUCTS
from minilearn.objective.layout import Layout
from minilearn.objective.objective import Objective
from minilearn.objective.structure import InputLayer, layer_inputs


class Columns(NamedTuple):
    """How much of the Hessian is measured for each column of X. The bias is always dense."""

    dense: Array  # all of it
    exclusive: Array  # all of it too; no row has two of these, so their own block is diagonal
    diagonal: Array  # only the diagonal

    @staticmethod
    def within(budget: int, x: Any, wanted: Array) -> Columns:
        """As much as fits `budget` dense columns: of all, or failing that, of the wanted ones."""
        nothing = np.zeros(0, int)
        groups = sorted(matrix(x).exclusive, key=len)
        left = np.ones(len(wanted), bool) if len(wanted) <= budget else wanted.copy()
        # Eliminating a group pays if it is large, and larger than all the rest or in their way.
        largest = len(groups[-1]) if groups and budget >= 0 else 0
        pays = left.sum() > budget or largest > left.sum() / 2
        exclusive = groups.pop() if largest > MOST_PRODUCTS and pays else nothing
        left[exclusive] = False
        dense = left.copy()
        while dense.sum() > budget and groups:
            dense[groups.pop()] = False
        dense &= dense.sum() <= budget
        return Columns(np.flatnonzero(dense), exclusive, np.flatnonzero(left & ~dense))


class Hessian(NamedTuple):
    """Of the mean loss, for k outputs, with each column's k weights side by side."""

    columns: Columns
    dense: Array  # of the dense columns, and then the bias
    blocks: Array  # (exclusive columns, k, k)
    border: Any  # between the exclusive and the dense ones; sparse
    sums: Array  # `X^T h` and `(X²)^T h` for each output: (diagonal columns, k)
    squares: Array

    @staticmethod
    def of(
        objective: Objective, layer: InputLayer, vector: Array, columns: Columns, offsets: Array
    ) -> Hessian:
        """In the variables where the layer sees `X - offsets`."""
        given = objective.layout, objective.loss, layer, vector, columns, offsets
        parts = objective.rows.sum(partial(_of_block, *given))
        return Hessian(columns, *(part / objective.rows.total for part in parts))


def _of_block(
    layout: Layout,
    loss: Loss,
    layer: InputLayer,
    vector: Array,
    columns: Columns,
    offsets: Array,
    block: Batch,
) -> tuple[Any, ...]:
    (x,), output = layer_inputs(layout, [layer], vector, block)
    x, (rows, k) = matrix(matrix(x).minus(offsets) if offsets.any() else x), output.values.shape
    chosen, size = matrix(x.columns(columns.dense)), len(columns.dense) + 1
    times = hvp(partial(_loss_of_logits, loss, output, block), [output.values])
    dense, diagonals, kept = np.empty((size, k, size, k)), np.empty((rows, k)), []
    step = max(1, MEMORY_CELLS // (rows * k))
    for start in range(0, k, step):
        outputs = np.arange(start, min(start + step, k))
        # Rows are independent, so one product gives d²loss / dz dz_a for all of them.
        h = np.empty((rows, len(outputs), k))
        for a in outputs:
            direction = np.zeros_like(output.values)
            direction[:, a] = 1
            (h[:, a - start],) = times(direction)
        at, b = np.nonzero(np.arange(k) <= outputs[:, None])
        dense[:, outputs[at], :, b] = dense[:, b, :, outputs[at]] = _gram(chosen, h[:, at, b])
        diagonals[:, outputs] = h.diagonal(start, 1, 2)
        kept += [h] * bool(len(columns.exclusive))
    size -= layer.bias is None
    blocks, border = np.zeros((0, k, k)), 0.0
    if kept:
        blocks, border = _exclusive_parts(x.columns(columns.exclusive), chosen, np.hstack(kept))
        border = border[:, : size * k]
    sums = squares = np.zeros((0, k))
    if len(columns.diagonal):
        rest = matrix(x.columns(columns.diagonal))
        sums = rest.transposed_times(diagonals)
        squares = matrix(rest.squared()).transposed_times(diagonals)
    return dense[:size, :, :size].reshape(size * k, size * k), blocks, border, sums, squares


def _loss_of_logits(loss: Loss, output: Output, block: Batch, boxes: list[Any]) -> Any:
    return weighted_sum(loss.per_sample(Output(boxes[0], output.link), block.y), block.weights)


def _gram(x: Matrix, h: Array) -> Array:
    """Of x and a column of ones, weighted by each column of h."""
    size = x.x.shape[1] + 1
    gram = np.empty((h.shape[1], size, size))
    gram[:, :-1, :-1] = x.gram(h) if size > 1 else 0
    gram[:, -1, :-1] = gram[:, :-1, -1] = x.transposed_times(h).T
    gram[:, -1, -1] = h.sum(axis=0)
    return gram


def _exclusive_parts(x: Any, dense: Matrix, h: Array) -> tuple[Array, Any]:
    """Their own blocks, and their border with the dense columns and the bias."""
    sparse, levels, (rows, k, _) = scipy_sparse(), Sparse(matrix(x).sparse()), h.shape
    blocks = (levels.squared().T @ h.reshape(rows, -1)).reshape(-1, k, k)
    others = sparse.hstack([dense.sparse(), sparse.csr_array(np.ones((rows, 1)))], format="csr")
    products = [levels.weighted(own).T.tocsr() @ others for own in h.reshape(rows, -1).T]
    if k == 1:
        return blocks, products[0]
    places = (sparse.coo_array(([1.0], ([a], [b])), (k, k)) for a, b in np.ndindex(k, k))
    return blocks, sum(sparse.kron(*pair, "csr") for pair in zip(products, places))
