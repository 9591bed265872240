"""The Hessian of a linear model's loss: `X^T diag(h) X`, with h the loss's second derivative."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.autodiff import hvp
from minilearn.engine.budgets import BLOCK_CELLS, MEMORY_CELLS
from minilearn.engine.checks import Array
from minilearn.engine.forward import Output
from minilearn.engine.grams import pair_numbers
from minilearn.engine.matrix import Matrix, Sparse, matrix, scipy_sparse
from minilearn.engine.primitives import weighted_sum
from minilearn.engine.rows import Batch
from minilearn.losses import Loss
from minilearn.nn.layout import Layout
from minilearn.objective import Objective
from minilearn.solvers.curvature.base import MOST_PRODUCTS
from minilearn.solvers.structure import InputLayer, layer_inputs


class Columns(NamedTuple):
    """How much of the Hessian is measured for each column of X. The bias is always dense."""

    dense: Array  # all of it
    exclusive: Array  # all of it too; no row has two of these, so their own block is diagonal
    diagonal: Array  # only the diagonal

    @staticmethod
    def within(budget: int, x: Any, wanted: Array) -> Columns:
        """As much as fits `budget` dense columns: of all, or failing that, of the wanted ones."""
        nothing = np.zeros(0, int)
        if len(wanted) <= min(budget, MOST_PRODUCTS):
            return Columns(np.arange(len(wanted)), nothing, nothing)
        groups = sorted(matrix(x).exclusive, key=len)
        eliminable = [len(group) for group in groups if len(group) > MOST_PRODUCTS]
        left = wanted | (len(wanted) - max(eliminable, default=0) <= budget)
        groups = [group for group in groups if left[group].any()]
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
    factors: dict[Any, Any]  # a place for the latest ones that were made of it
    products: Products  # with all of it, whatever has been left out of the above

    @staticmethod
    def of(
        objective: Objective, layer: InputLayer, vector: Array, columns: Columns, offsets: Array
    ) -> Hessian:
        """In the variables where the layer sees `X - offsets`."""
        products = Products(objective.layout, objective.loss, layer, vector)
        parts = objective.rows.sum(partial(_of_block, products, columns, offsets))
        dense, blocks, border, sums, squares = (part / objective.rows.total for part in parts)
        return Hessian(columns, dense, blocks, border, sums, squares, {}, products)


@dataclass
class Products:
    """`X^T (h (X v))` of a block, for each column v of `directions`."""

    layout: Layout
    loss: Loss
    layer: InputLayer
    vector: Array
    # Products come in runs. So a block's h is kept for the next, in a table of a few megabytes.
    known: dict[int, Any] = field(default_factory=dict)

    def __call__(self, directions: Array, block: Batch) -> Array:
        x, _, times = self.known.get(block.first_row) or self.measure(block, BLOCK_CELLS)
        weight, bias, products = self.layer.weight_in, self.layer.bias, np.empty(directions.T.shape)
        for product, v in zip(products, directions.T):
            (change,) = times(x.times(weight(v)) + (0 if bias is None else v[bias]))
            weight(product)[...] = x.transposed_times(change)
            if bias is not None:
                product[bias] = change.sum(axis=0)
        return products.T

    def measure(self, block: Batch, room: int) -> tuple[Matrix, Array, Callable[[Array], Any]]:
        """The layer's input, the logits and the product with their h, kept if there is room."""
        (x,), output = layer_inputs(self.layout, [self.layer], self.vector, block)
        times = hvp(partial(_loss_of_logits, self.loss, output, block), [output.values])
        if (block.first_row + len(block.y)) * output.values.shape[1] <= room:
            self.known[block.first_row] = matrix(x), output.values, times
        return matrix(x), output.values, times

    def __reduce__(self) -> tuple[Any, ...]:
        return Products, (self.layout, self.loss, self.layer, self.vector)


def _of_block(products: Products, columns: Columns, offsets: Array, block: Batch) -> Any:
    # Products may follow. A block may be a copy of the data, so only the first is kept for them.
    x, logits, times = products.measure(block, BLOCK_CELLS * (block.first_row == 0))
    x, (rows, k) = matrix(x.minus(offsets)) if offsets.any() else x, logits.shape
    chosen, size = matrix(x.columns(columns.dense)), len(columns.dense) + 1
    grams, diagonals, kept = [], np.empty((rows, k), order="F"), []
    step = max(1, MEMORY_CELLS // (rows * k)) if size > 1 else 1  # outputs that share a pass over x
    for start in range(0, k, step):
        h = []
        for a in range(start, min(start + step, k)):
            # Rows are independent, so one product gives d²loss / dz dz_a for all of them.
            direction = np.zeros_like(logits)
            direction[:, a] = 1
            (own,) = times(direction)
            h.append(own.T[: a + 1])
            diagonals[:, a] = own[:, a]
            kept += [own] * bool(len(columns.exclusive))
        grams.append(_gram(chosen, np.concatenate(h).T))
    by_outputs = grams[0][None] if k == 1 else np.concatenate(grams)[pair_numbers(k)]
    dense = by_outputs.transpose(2, 0, 3, 1)
    size -= products.layer.bias is None
    blocks, border = np.zeros((0, k, k)), 0.0
    if kept:
        blocks, border = _exclusive_parts(x.columns(columns.exclusive), chosen, np.stack(kept, 1))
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
    if size > 1:
        gram[:, :-1, :-1] = x.gram(h)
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
