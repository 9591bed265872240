"""`Matrix`: the one place where dense, sparse and encoded data are treated differently.

Models and rows hold their data as a plain array or a CSR matrix. `matrix(x)` wraps it for a call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy
from numpy.lib.stride_tricks import as_strided

from minilearn.engine import budgets
from minilearn.engine.checks import Array
from minilearn.engine.threads import add_up, equal_slices, map_and_add

# The size of a block of rows.
BLOCKS = 20  # dense data is split into about this many, to keep several threads busy
MIN_WIDE_ROWS = 256  # for a layer so wide that its scratch memory matters more than BLAS's speed
CELLS_PER_COLUMN = 8  # in a sparser block, adding its dense gradient costs more than computing it

# The choice of a routine for a product.
SPARSE_COST = 80  # one product of sparse entries takes as long as this many in BLAS
COLUMNS_PER_RESULT = 2  # with fewer columns for each Gram matrix, products of pairs are faster
SPARSE_PRODUCTS = 2**15  # the products of sparse entries that fit the CPU's cache at one time
FEW_OUTPUTS = 50  # results up to this width are column-major, which speeds up sums over classes

MIN_REMAINDER = 1e-3  # a difference of two sums that is this fraction of them has 13 correct digits
MAX_OFFSET = 30  # a column is centred, to keep its digits, if it lies this many deviations from 0


def is_sparse(x: Any) -> bool:
    return type(x) is not np.ndarray and hasattr(x.__class__, "tocsr")


def matrix(x: Any) -> Matrix:
    """The `Matrix` interface to an array, a CSR matrix or a `Matrix`."""
    if isinstance(x, np.ndarray):
        return Matrix(x)
    return x if isinstance(x, Matrix) else Sparse(x) if is_sparse(x) else Matrix(np.asarray(x))


class Matrix:
    """Rows of numbers in an array or a memory map. Any axes after the first belong to the row.

    `Sparse` and `Encoded` override the methods that depend on how the numbers are stored. Methods
    such as `take` return unwrapped data, which a model can read.
    """

    # Groups of columns in which a row has at most one nonzero, such as the indicators of a
    # category's levels. The Gram matrix of such a group is diagonal.
    exclusive: Sequence[Array] = ()

    def __init__(self, x: Any) -> None:
        self.x = x

    @property
    def cells(self) -> int:
        """The count of stored numbers."""
        return self.x.size

    def blocks(self, widest: int = 1) -> list[slice]:
        """The blocks of rows to work on, for a model whose widest layer has `widest` outputs.

        They depend only on shapes, so sums are added in the same order on every machine.
        """
        size = self._block_rows(max(budgets.BLOCK_CELLS // widest, MIN_WIDE_ROWS))
        return equal_slices(self.x.shape[0], max(1, size))

    def _block_rows(self, limit: int) -> int:
        """The rows in a block, given the `limit` that the model sets."""
        rows, width = self.x.shape[0], max(1, math.prod(self.x.shape[1:]))
        if isinstance(self.x, np.ndarray):  # even a sample gets blocks for several threads
            cells = max(self.cells // BLOCKS, budgets.BLOCK_CELLS, budgets.MIN_ROWS * width)
            cells = min(cells, budgets.MAX_BLOCK_CELLS)
            return min(cells // width, budgets.SAMPLE_ROWS // 3, limit)
        cells = max(budgets.MAX_BLOCK_CELLS // 2, CELLS_PER_COLUMN * width)
        return min(cells * rows // max(1, self.cells), budgets.SAMPLE_ROWS, max(limit, width))

    def block(self, rows: slice, dtype: Any = float) -> Any:
        """Consecutive rows as `dtype`. Other types are converted a block at a time, never whole."""
        # An array that came over the network may be unaligned, and BLAS cannot read it as it is.
        part = self.x[rows].astype(dtype, copy=not self.x.flags.aligned, subok=False)
        part.flags.writeable = False  # it may be a view of the user's data
        return part

    def take(self, rows: slice | Array) -> Any:
        """The rows at these positions, in their stored type."""
        # `ndarray.take` is twice as fast as indexing, but copies an x that is not row-major.
        is_plain = self.x.flags.c_contiguous and self.x.flags.aligned
        return self.x.take(rows, 0) if is_plain and not isinstance(rows, slice) else self.x[rows]

    def columns(self, columns: Array) -> Any:
        """The columns at these positions, which must be in increasing order."""
        return self.x if len(columns) == self.x.shape[1] else self.x[:, columns]

    def stack(self, parts: Sequence[Any]) -> Any:
        """The rows of several matrices of this kind."""
        return np.concatenate(parts)

    def dense(self) -> Array:
        return self.x

    def sparse(self) -> Any:
        return scipy.sparse.csr_array(self.x)

    def times(self, b: Array) -> Array:
        """`x @ b`."""
        return _product(self.x, b) if self.x.ndim == 2 else self.x @ b

    def transposed_times(self, b: Array) -> Array:
        """`x.T @ b`."""
        if self.x.ndim == 2:
            return _product(self.x.T, b)
        return self.x.reshape(-1, self.x.shape[-1]).T @ b.reshape(-1, b.shape[-1])

    def gram(self, h: Array) -> Array:
        """`x.T @ diag(h) @ x` for each column of `h`, stacked along a first axis.

        A model with k classes needs about k²/2 of them. When there are that many, it is faster to
        multiply each pair of columns once, and get all results from one matrix product.
        """
        x, (rows, width) = self.x, self.x.shape
        if not 1 < width < COLUMNS_PER_RESULT * h.shape[1]:
            return np.array([_gram(x, weights) for weights in h.T])
        pieces, is_large = (
            equal_slices(rows, budgets.MIN_ROWS),
            x.size * width > budgets.THREADED_WORK,
        )
        sums = map_and_add(partial(_pair_sums, x, h), pieces, threaded=is_large)
        return sums[pair_numbers(width)].transpose(2, 0, 1)

    def squared(self) -> Any:
        """The square of each cell."""
        return self.x * self.x

    def moments(self, weights: Array) -> Moments:
        """The moments of the columns of a block, from their sums and their sums of squares.

        That fails for a column that has missing values or lies far from 0, which is measured again.
        """
        if isinstance(self.x, np.ndarray) and (weights == 1).all():  # this needs no scratch array
            sums, raw = np.einsum("ij->j", self.x), np.einsum("ij,ij->j", self.x, self.x)
        else:
            sums = self.transposed_times(weights[:, None])[:, 0]
            raw = matrix(self.squared()).transposed_times(weights[:, None])[:, 0]
        weight, mean = np.full(len(sums), weights.sum()), sums / (weights.sum() or 1)
        squares = raw - weight * mean**2
        if len(failed := np.flatnonzero(~(squares >= MIN_REMAINDER * raw))):
            exact = Moments.of_dense(matrix(self.columns(failed)).dense(), weights)
            weight[failed], mean[failed], squares[failed] = exact.weight, exact.mean, exact.squares
        return Moments(weight, mean, squares)

    def offsets(self) -> Array:
        """The median of each column that lies far from 0, such as a timestamp, and otherwise 0."""
        x = self.x[:: len(self.x) // 100 + 1]  # any typical value will do
        median = np.sort(x, axis=0)[len(x) // 2]
        deviation = np.sort(np.abs(x - median), axis=0)[len(x) // 2]
        return np.where(np.abs(median) > MAX_OFFSET * deviation, median, 0)

    def minus(self, offsets: Array) -> Any:
        return self.x - offsets


def _product(a: Array, b: Array) -> Array:
    """`a @ b`, by whichever NumPy call lets other threads run and copies nothing."""
    # `@` holds the GIL when its result is small; `dot` copies what is not contiguous.
    dot: Any = np.dot if a.flags.forc else np.matmul
    if 1 < b.shape[1] <= FEW_OUTPUTS:
        return dot(b.T, a.T).T
    if dot is np.matmul and b.shape[1] == 1 and len(a) < len(b):
        return np.einsum("ij,j->i", a, b[:, 0])[:, None]
    return dot(a, b)


def pair_numbers(size: int) -> Array:
    """For each cell of a symmetric matrix, the index of its pair in `np.tril_indices(size)`."""
    indices = np.arange(size)
    larger = np.maximum.outer(indices, indices)
    return larger * (larger + 1) // 2 + np.minimum.outer(indices, indices)


def _gram(x: Array, weights: Array) -> Array:
    lowest = weights.min(initial=0)
    if lowest < 0 < weights.max():
        return (x.T * weights) @ x
    scaled = x * np.sqrt(np.abs(weights))[:, None]
    gram = np.dot(scaled.T, scaled)  # for a matrix and its own transpose, BLAS does half the work
    return -gram if lowest < 0 else gram


def _pair_sums(x: Array, h: Array, rows: slice) -> Array:
    """Over these rows: the product of each pair `np.tril_indices` of columns, times `h`."""
    columns = np.ascontiguousarray(x[rows].T)
    first, second = np.tril_indices(len(columns))
    return (columns[first] * columns[second]) @ h[rows]


class Sparse(Matrix):
    """A CSR matrix."""

    def block(self, rows: slice, dtype: Any = float) -> Any:
        x = self.x  # SciPy copies a slice, and a plain view too. It does not copy `as_strided`.
        if rows.start > 0 or rows.stop < x.shape[0]:
            starts = x.indptr[rows.start : rows.stop + 1]
            cells = (as_strided(a[starts[0] : starts[-1]]) for a in (x.data, x.indices))
            x = type(x)((*cells, starts - starts[0]), shape=(len(starts) - 1, x.shape[1]))
        return x.astype(dtype, copy=False)

    def take(self, rows: slice | Array) -> Any:
        return self.x[rows]

    def stack(self, parts: Sequence[Any]) -> Any:
        return scipy.sparse.vstack(parts, format="csr")

    def dense(self) -> Array:
        return self.x.toarray()

    def times(self, b: Array) -> Array:
        product = self.x @ b
        return np.asfortranarray(product) if b.shape[1] <= FEW_OUTPUTS else product

    def transposed_times(self, b: Array) -> Array:
        return self.x.T @ b

    def gram(self, h: Array) -> Array:
        (rows, width), lengths = self.x.shape, np.diff(self.x.indptr).astype(float)
        pairs = lengths @ lengths + rows * lengths.max(initial=0)  # short rows count as padded
        if SPARSE_COST * pairs < rows * width**2:
            return sparse_grams(self.x, h)
        pieces = equal_slices(rows, budgets.MAX_BLOCK_CELLS // (width + 1) + 1)
        return add_up(Matrix(self.x[piece].toarray()).gram(h[piece]) for piece in pieces)

    def weighted(self, weights: Array) -> Any:
        """Each row times its weight."""
        x = self.x
        return type(x)((x.data * weights.repeat(np.diff(x.indptr)), x.indices, x.indptr), x.shape)

    def squared(self) -> Any:
        x = self.x
        if not x.has_canonical_format:  # entries in one cell must add up before they are squared
            return x.multiply(x)
        return type(x)((x.data**2, x.indices, x.indptr), x.shape)

    def offsets(self) -> Array:
        """Only a column that is mostly nonzero can have a median other than 0."""
        rows, width = self.x.shape
        full, offsets = np.bincount(self.x.indices, minlength=width) > rows / 2, np.zeros(width)
        offsets[full] = Matrix(self.x[:, np.flatnonzero(full)].toarray()).offsets()
        return offsets

    def minus(self, offsets: Array) -> Any:
        ones = scipy.sparse.csr_array(np.ones((self.x.shape[0], 1)))
        return self.sparse() - ones @ scipy.sparse.csr_array(offsets[None])


def sparse_grams(x: Any, h: Array) -> Array:
    """`Matrix.gram` for a CSR matrix. With many entries in a row, it is much faster than SciPy.

    For each j, it multiplies every row's j-th entry by the entries before it, and adds the
    products to their cells. That gives half of the result, and its transpose is the other half.
    """
    width, lengths = x.shape[1], np.diff(x.indptr)
    # With the longest rows first, the rows that have a j-th entry are the first `counts[j]`.
    order = np.argsort(-lengths, kind="stable")
    starts, counts = x.indptr[order], np.cumsum(np.bincount(lengths)[:0:-1])[::-1]
    columns, values = np.empty((len(counts), len(h)), np.intp), np.empty((len(counts), len(h)))
    for j, count in enumerate(counts):
        entries = starts[:count] + j
        columns[j, :count], values[j, :count] = x.indices[entries], x.data[entries]
    halves = np.zeros((h.shape[1], width, width))
    # `add.at` is fast only for NumPy's own float64 dtype, and an unpickled array has a copy of it.
    for half, weights in zip(halves.reshape(len(halves), -1), h[order].view(float).T):
        for j, count in enumerate(counts):
            offsets, weighted = columns[j, :count] * width, values[j, :count] * weights[:count]
            np.add.at(half, offsets + columns[j, :count], weighted * values[j, :count] / 2)
            for first in range(0, j, step := SPARSE_PRODUCTS // count + 1):
                earlier = slice(first, min(first + step, j)), slice(count)
                cells, products = offsets + columns[earlier], weighted * values[earlier]
                np.add.at(half, cells.ravel(), products.ravel())
    return halves + halves.transpose(0, 2, 1)


@dataclass
class Moments:
    """Weighted means and standard deviations of columns, in a form that adds up over blocks.

    Each attribute has an entry for each column. Missing values are left out.
    """

    weight: Array
    mean: Array
    squares: Array  # the weighted sum of squared deviations from the mean

    @staticmethod
    def of_dense(x: Array, w: Array) -> Moments:
        """The shifted-data algorithm, for a float64 block in which NaN is a missing value.

        It measures each column from one of its own values. That keeps the precision of a column
        far from 0, and gives a constant column exactly 0.
        """
        present = ~np.isnan(x) & (w > 0)[:, None]
        weight = w @ present
        origin = np.where(weight > 0, x[present.argmax(0), np.arange(x.shape[1])], 0)
        deviation = np.where(present, x - origin, 0)
        total = w @ deviation
        shift = total / np.where(weight > 0, weight, 1)
        squares = w @ np.square(deviation, out=deviation) - total * shift
        return Moments(weight, origin + shift, np.maximum(squares, 0))

    def __add__(self, other: Moments) -> Moments:
        """The moments of both blocks together, by the formula of Chan, Golub and LeVeque."""
        weight = self.weight + other.weight
        fraction = other.weight / np.where(weight > 0, weight, 1)
        change = other.mean - self.mean
        squares = self.squares + other.squares + change * (change * self.weight * fraction)
        return Moments(weight, self.mean + change * fraction, squares)

    @property
    def std(self) -> Array:
        """The standard deviation, or 0 where it is within the rounding error of the mean."""
        std = np.sqrt(self.squares / np.where(self.weight > 0, self.weight, 1))
        return np.where(std > np.finfo(float).resolution * np.abs(self.mean), std, 0)
