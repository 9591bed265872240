"""`Matrix`: the one place where dense, sparse and encoded data are treated differently.

Models and rows hold their data as a plain array or a CSR matrix. `matrix(x)` wraps it for a call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from numpy.lib.stride_tricks import as_strided

from minilearn.engine.budgets import BLOCK_CELLS, MAX_BLOCK_CELLS, MIN_ROWS, SAMPLE_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.grams import dense_grams, sparse_grams
from minilearn.engine.moments import Moments
from minilearn.engine.threads import add_up, equal_slices

# The size of a block of rows.
BLOCKS = 20  # data is split into about this many, to keep several threads busy
MIN_WIDE_ROWS = 256  # for a layer so wide that its scratch memory matters more than BLAS's speed
MAX_ROWS = SAMPLE_ROWS // 3  # so that even a sample has blocks for several threads
CELLS_PER_COLUMN = 8  # in a sparser block, adding its dense gradient costs more than computing it

# The choice of a routine for a product.
SPARSE_COST = 80  # one product of sparse entries takes as long as this many in BLAS
FEW_OUTPUTS = 50  # results up to this width are column-major, which speeds up sums over classes

MIN_REMAINDER = 1e-3  # a difference of two sums that is this fraction of them has 13 correct digits
MAX_OFFSET = 10  # a column is centred if its median is more median deviations than this from 0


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
        size = self._block_rows(max(BLOCK_CELLS // widest, MIN_WIDE_ROWS))
        return equal_slices(self.x.shape[0], max(1, size))

    def _block_rows(self, limit: int) -> int:
        """The rows in a block, given the `limit` that the model sets."""
        rows, width = self.x.shape[0], math.prod(self.x.shape[1:])
        cells = max(self.cells // BLOCKS, BLOCK_CELLS, MIN_ROWS * width)
        cells = min(cells, max(MAX_BLOCK_CELLS, CELLS_PER_COLUMN * width))
        return min(cells * rows // max(1, self.cells), max(min(limit, MAX_ROWS), width))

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

    def beside(self, added: Any, transform: Any) -> Any:
        """With the columns `added(x) @ transform` appended. `added` gives a sparse matrix."""
        return np.hstack([self.x, added(self.x) @ transform])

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
        """`x.T @ diag(h) @ x` for each column of `h`, stacked along a first axis."""
        return dense_grams(self.x, h)

    def squared(self) -> Any:
        """The square of each cell."""
        return self.x * self.x

    def moments(self, weights: Array) -> Moments:
        """The moments of the columns of a block, from their sums and their sums of squares.

        That fails for a column that has missing values or lies far from 0, which is measured again.
        """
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
        middle = len(self.x) // 2
        median = np.sort(self.x, axis=0)[middle]
        deviation = np.sort(np.abs(self.x - median), axis=0)[middle]
        return np.where(np.abs(median) > MAX_OFFSET * deviation, median, 0)

    def minus(self, offsets: Array) -> Any:
        return self.x - offsets


Dense = Matrix  # SHIM


def _product(a: Array, b: Array) -> Array:
    """`a @ b`, by whichever NumPy call lets other threads run and copies nothing."""
    # `@` holds the GIL when its result is small; `dot` copies what is not contiguous.
    dot: Any = np.dot if a.flags.forc else np.matmul
    if 1 < b.shape[1] <= FEW_OUTPUTS:
        return dot(b.T, a.T).T
    if dot is np.matmul and b.shape[1] == 1 and len(a) < len(b):
        return np.einsum("ij,j->i", a, b[:, 0])[:, None]
    return dot(a, b)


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
        pieces = equal_slices(rows, MAX_BLOCK_CELLS // (width + 1) + 1)
        return add_up(dense_grams(self.x[piece].toarray(), h[piece]) for piece in pieces)

    def weighted(self, weights: Array) -> Any:
        """Each row times its weight."""
        x = self.x
        return type(x)((x.data * weights.repeat(np.diff(x.indptr)), x.indices, x.indptr), x.shape)

    def squared(self) -> Any:
        return self.x.multiply(self.x)

    def offsets(self) -> Array:
        """Only a column that is mostly nonzero can have a median other than 0."""
        rows, width = self.x.shape
        full, offsets = np.bincount(self.x.indices, minlength=width) > rows / 2, np.zeros(width)
        offsets[full] = Matrix(self.x[:, np.flatnonzero(full)].toarray()).offsets()
        return offsets

    def minus(self, offsets: Array) -> Any:
        ones = scipy.sparse.csr_array(np.ones((self.x.shape[0], 1)))
        return self.sparse() - ones @ scipy.sparse.csr_array(offsets[None])
