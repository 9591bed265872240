"""The information matrix: the Hessian `X^T diag(h) X` of a linear model's mean loss.

h is the second derivative of each row's loss by its scores, and comes from autograd. A model with k
outputs has k weights for each column of X, and these are next to each other in the matrix.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy

from minilearn.engine import Array, Batch, Matrix, budgets, matrix, primitives
from minilearn.engine.autodiff import hvp
from minilearn.engine.links import Output
from minilearn.engine.matrix import Sparse, pair_numbers
from minilearn.solvers.plan import FEW_PARAMETERS
from minilearn.solvers.steps import ROUNDING
from minilearn.solvers.structure import BlockLoss, InputLayer


class Columns(NamedTuple):
    """The columns of X, by how much of the matrix is measured for them. The bias is dense."""

    dense: Array  # their whole block is measured
    levels: Array  # the indicators of one category: no row has two, so their block is diagonal
    diagonal_only: Array  # there was no room for more than their diagonal

    @staticmethod
    def choose(x: Any, needed: Array, max_dense: int) -> Columns:
        """With at most `max_dense` dense columns: all of x if they fit, or else the needed ones."""
        nothing = np.zeros(0, int)
        if len(needed) <= min(max_dense, FEW_PARAMETERS):
            return Columns(np.arange(len(needed)), nothing, nothing)
        categories = sorted(matrix(x).exclusive, key=len)
        eliminable = [len(levels) for levels in categories if len(levels) > FEW_PARAMETERS]
        all_fit = len(needed) - max(eliminable, default=0) <= max_dense
        remaining = needed | all_fit
        categories = [levels for levels in categories if remaining[levels].any()]

        # The largest category is eliminated if that makes room, or if it is most of the columns.
        largest = len(categories[-1]) if categories and max_dense >= 0 else 0
        is_worthwhile = remaining.sum() > max_dense or largest > remaining.sum() / 2
        levels = categories.pop() if largest > FEW_PARAMETERS and is_worthwhile else nothing
        remaining[levels] = False

        # Other categories lose their dense blocks, largest first, until the rest fits.
        dense = remaining.copy()
        while dense.sum() > max_dense and categories:
            dense[categories.pop()] = False
        dense &= dense.sum() <= max_dense
        return Columns(np.flatnonzero(dense), levels, np.flatnonzero(remaining & ~dense))


class Information(NamedTuple):
    """The parts of the matrix that `Columns` asks for."""

    dense: Array  # among the dense columns and then the bias
    level_blocks: Array  # of each level with itself: (levels, k, k)
    border: Any  # between the levels and the dense entries; sparse
    sums: Array  # `X^T h` for the diagonal-only columns: (columns, k)
    squares: Array  # `(X²)^T h` for the same columns


def block_information(
    loss: BlockLoss, layer: InputLayer, vector: Array, columns: Columns, block: Batch
) -> tuple[Any, ...]:
    """The fields of `Information`, summed over one block, with the layer's offsets taken off X."""
    (scores, link), calls = loss.forward(block, loss.layout.split(vector))
    times_h = hvp(lambda arrays: loss.total(block, Output(arrays[0], link)), [scores])
    x = matrix(calls[layer.call].input)
    x = matrix(x.minus(layer.offsets)) if layer.offsets.any() else x
    dense_x, (count, k) = matrix(x.columns(columns.dense)), scores.shape

    # h has a k x k block for each row. As many outputs as fit in memory share one pass over x.
    grams, h_diagonal, whole_h = [], np.empty((count, k), order="F"), []
    group_size = max(1, budgets.MEMORY_CELLS // (count * k)) if len(columns.dense) else 1
    for first in range(0, k, group_size):
        lower_triangle = []
        for output in range(first, min(first + group_size, k)):
            # Rows are independent, so one product gives this column of every row's block.
            direction = np.zeros_like(scores)
            direction[:, output] = 1
            (h,) = times_h(direction)
            # Curvature this small ends within a step, yet a huge cell would let it hide a column.
            sizes = np.abs(h[:, output])
            is_flat = sizes <= ROUNDING * sizes.max()
            h[is_flat] = 0
            if link is primitives.softmax:
                # A softmax rounds a probability near 1, and with it that class's slope and
                # curvature. Curvature of the size of that error keeps the matrix positive
                # definite, and keeps Newton's step from following the error far away.
                h[:, output] += ROUNDING * block.weights * ~is_flat
            lower_triangle.append(h.T[: output + 1])
            h_diagonal[:, output] = h[:, output]
            if len(columns.levels):
                whole_h.append(h)
        grams.append(_grams_with_bias(dense_x, np.concatenate(lower_triangle).T))
    by_outputs = grams[0][None] if k == 1 else np.concatenate(grams)[pair_numbers(k)]
    size = len(columns.dense) + (layer.bias is not None)
    dense = by_outputs.transpose(2, 0, 3, 1)[:size, :, :size].reshape(size * k, size * k)

    level_blocks, border = np.zeros((0, k, k)), 0.0
    if len(columns.levels):
        levels = Sparse(matrix(x.columns(columns.levels)).sparse())
        level_blocks, border = _level_parts(levels, dense_x, np.stack(whole_h, 1))
        border = border[:, : size * k]
    sums = squares = np.zeros((0, k))
    if len(columns.diagonal_only):
        others = matrix(x.columns(columns.diagonal_only))
        sums = others.transposed_times(h_diagonal)
        squares = matrix(others.squared()).transposed_times(h_diagonal)
    return dense, level_blocks, border, sums, squares


def _grams_with_bias(x: Matrix, h: Array) -> Array:
    """The Gram matrix of x and a column of ones, weighted by each column of h in turn."""
    size = x.x.shape[1] + 1
    grams = np.empty((h.shape[1], size, size))
    if size > 1:
        grams[:, :-1, :-1] = x.gram(h)
        grams[:, -1, :-1] = grams[:, :-1, -1] = x.transposed_times(h).T
    grams[:, -1, -1] = h.sum(axis=0)
    return grams


def _level_parts(levels: Sparse, dense_x: Matrix, h: Array) -> tuple[Array, Any]:
    """Each level's block, and the border of the levels with the dense columns and the bias."""
    sparse, (count, k, _) = scipy.sparse, h.shape
    h = h.reshape(count, k * k)
    blocks = (levels.squared().T @ h).reshape(-1, k, k)
    ones = sparse.csr_array(np.ones((count, 1)))
    others = sparse.hstack([dense_x.sparse(), ones], format="csr")
    borders = [levels.weighted(weights).T.tocsr() @ others for weights in h.T]
    if k == 1:
        return blocks, borders[0]
    # Interleave the k x k borders, so that the weights of one column are next to each other.
    cells = (sparse.coo_array(([1.0], ([a], [b])), (k, k)) for a, b in np.ndindex(k, k))
    return blocks, sum(sparse.kron(border, cell, "csr") for border, cell in zip(borders, cells))
