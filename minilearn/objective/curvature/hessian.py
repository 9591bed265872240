"""The Hessian of a linear model's loss: `X^T diag(h) X`, with h the loss's second derivative."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.checks import Array
from minilearn.data.matrix import matrix, scipy_sparse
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
        # Eliminating a group pays only if it is large, and larger than all the rest or in its way.
        largest = len(groups[-1]) if groups and budget >= 0 else 0
        is_eliminated = largest > MOST_PRODUCTS and left.sum() > min(
            budget, 2 * (left.sum() - largest)
        )
        exclusive = groups.pop() if is_eliminated else nothing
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


def _second_derivatives(loss: Loss, output: Output, block: Batch) -> Iterator[Array]:
    """For each output a, every row's weighted d²loss / dz dz_a. Rows are independent."""

    def of_logits(boxes: list[Array]) -> Any:
        return weighted_sum(loss.per_sample(Output(boxes[0], output.link), block.y), block.weights)

    times = hvp(of_logits, [output.values])
    for a in range(output.values.shape[1]):
        direction = np.zeros_like(output.values)
        direction[:, a] = 1
        yield times(direction)[0]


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
    x, k = matrix(matrix(x).minus(offsets) if offsets.any() else x), layer.weight.shape[1]
    chosen, size = matrix(x.columns(columns.dense)), len(columns.dense) + 1
    dense, diagonals, kept = np.empty((size, k, size, k)), np.empty(output.values.shape), []
    for a, h in enumerate(_second_derivatives(loss, output, block)):
        lower = h[:, : a + 1]
        gram = np.empty((a + 1, size, size))
        gram[:, :-1, :-1] = chosen.gram(lower) if size > 1 else 0
        gram[:, -1, :-1] = gram[:, :-1, -1] = chosen.transposed_times(lower).T
        gram[:, -1, -1] = lower.sum(axis=0)
        dense[:, a, :, : a + 1], dense[:, : a + 1, :, a] = (
            gram.transpose(1, 2, 0),
            gram.transpose(1, 0, 2),
        )
        diagonals[:, a] = h[:, a]
        kept += [h] * bool(len(columns.exclusive))
    size -= layer.bias is None
    blocks, border = np.zeros((0, k, k)), 0.0
    if kept:
        blocks, border = _exclusive_parts(x.columns(columns.exclusive), chosen.sparse(), kept, size)
    sums = squares = np.zeros((0, k))
    if len(columns.diagonal):
        rest = matrix(x.columns(columns.diagonal))
        sums, squares = (
            rest.transposed_times(diagonals),
            matrix(rest.squared()).transposed_times(diagonals),
        )
    return dense[:size, :, :size].reshape(size * k, size * k), blocks, border, sums, squares


def _exclusive_parts(x: Any, dense: Any, h: list[Array], size: int) -> tuple[Array, Any]:
    sparse, x, k = scipy_sparse(), matrix(x).sparse(), len(h)
    blocks = np.stack([matrix(x).squared().T @ column for column in h], axis=1)
    dense = sparse.hstack([dense, sparse.csr_array(np.ones((x.shape[0], 1)))], format="csr")[
        :, :size
    ]
    # For each pair of outputs, the product of the two kinds of column, set in that pair's places.
    border = sum(
        sparse.kron(
            x.multiply(h[a][:, [b]]).T.tocsr() @ dense,
            sparse.coo_array(([1.0], ([a], [b])), (k, k)),
            "csr",
        )
        for a in range(k)
        for b in range(k)
    )
    return blocks, border
