"""The Matrix interface: the one place where dense, sparse and encoded data differ.

Models and rows hold the data as it is, an array or a CSR matrix. `matrix(x)` is its interface.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minilearn.checks import Array
from minilearn.data.budgets import BLOCK_CELLS, MOST_BLOCK_CELLS, SAMPLE_ROWS, THREADED_WORK
from minilearn.data.moments import Moments

# A product of two entries of a sparse matrix costs as much as this many in BLAS, and a call of
# NumPy as much as this many of those.
SPARSE_COST, CALL_COST = 80, 2000
FULL_SHARE = 0.1  # of the cells, above which BLAS multiplies by a wide matrix faster than SciPy
BLOCKS = 20  # that large data is split into, if each is within the budget
FEWEST_ROWS, WIDE_ROWS = 256, 1024  # of a block, for a wide layer or wide data, to keep BLAS fast
FEW_OUTPUTS = 16  # these are kept in column order, in which NumPy reduces over classes much faster
GIL_CELLS = 500  # NumPy's limit for a small result
GRAM_ROWS = 512  # weighted at a time, so that they stay in the cache for their product
FAR_OFF = 10  # a column is centred if it lies this many median deviations from 0


def is_sparse(x: Any) -> bool:
    return type(x) is not np.ndarray and hasattr(type(x), "tocsr")


def scipy_sparse() -> Any:
    """Imported on first use: it would double the time that importing minilearn takes."""
    return import_module("scipy.sparse")


def matrix(x: Any) -> Matrix:
    if isinstance(x, np.ndarray):
        return Dense(x)
    return x if isinstance(x, Matrix) else Sparse(x) if is_sparse(x) else Dense(np.asarray(x))


class Matrix:
    """Rows of numbers. Methods that return a matrix return its data, for a model to read."""

    # Runs of columns of which each row has at most one, so that their Gram matrix is diagonal.
    exclusive: Sequence[Array] = ()

    def __init__(self, x: Any) -> None:
        self.x = x

    @property
    def cells(self) -> int:
        """How many numbers it stores."""
        raise NotImplementedError

    def block(self, rows: slice) -> Any:
        """A run of rows in float64. Narrower data is widened a block at a time, never whole."""
        raise NotImplementedError

    def take(self, rows: slice | Array) -> Any:
        return self.x[rows]

    def columns(self, columns: Array) -> Any:
        return self.x if len(columns) == self.x.shape[1] else self.x[:, columns]

    def stack(self, parts: Sequence[Any]) -> Any:
        """The rows of several matrices of this kind."""
        raise NotImplementedError

    def dense(self) -> Array:
        raise NotImplementedError

    def sparse(self) -> Any:
        return scipy_sparse().csr_array(self.x)

    def times(self, b: Array) -> Array:
        """`x @ b`."""
        return self.x @ b

    def transposed_times(self, b: Array) -> Array:
        """`x.T @ b`."""
        return self.x.T @ b

    def gram(self, h: Array) -> Array:
        """`x.T @ diag(h) @ x` for each column of `h`, of shape (those, columns, columns)."""
        raise NotImplementedError

    def squared(self) -> Any:
        """The square of each cell."""
        raise NotImplementedError

    def moments(self, weights: Array) -> Moments:
        raise NotImplementedError

    def offsets(self) -> Array:
        """The median of each column that lies far from 0, such as a timestamp, and otherwise 0."""
        raise NotImplementedError

    def minus(self, offsets: Array) -> Any:
        raise NotImplementedError

    def first_not_finite(self) -> tuple[tuple[int, ...], float] | None:
        """The place and the value of the first cell that is NaN or infinite."""
        raise NotImplementedError

    def blocks(self, widest: int = 1) -> list[slice]:
        """Runs of rows to work on at a time, for a model whose widest layer has that many outputs.

        They depend on shapes alone, never on the machine.
        """
        rows = self.x.shape[0]
        size = self._block_rows(max(BLOCK_CELLS // widest, FEWEST_ROWS))
        count = max(1, -(-rows // max(1, size)))
        return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]

    def _block_rows(self, most: int) -> int:
        """Each block returns a dense gradient, so it must hold far more cells than columns."""
        rows, width = self.x.shape
        cells = max(MOST_BLOCK_CELLS // 2, 8 * width)
        return min(cells * rows // max(1, self.cells), SAMPLE_ROWS, max(most, width))


class Dense(Matrix):
    """An array or a memory map. Any axes after the first belong to the row."""

    @property
    def cells(self) -> int:
        return self.x.size

    def block(self, rows: slice) -> Array:
        part = self.x[rows].astype(np.float64, copy=False, subok=False)
        part.flags.writeable = False  # it may be a view of the user's data
        return part

    def _block_rows(self, most: int) -> int:
        """Enough blocks to share among threads, within the budget."""
        width = max(1, math.prod(self.x.shape[1:]))
        cells = min(max(self.cells // BLOCKS, BLOCK_CELLS, WIDE_ROWS * width), MOST_BLOCK_CELLS)
        return min(cells // width, SAMPLE_ROWS // 3, most)

    def take(self, rows: slice | Array) -> Array:
        """NumPy's `take` is twice as fast, but copies all of x unless it lies by rows."""
        is_plain = self.x.flags.c_contiguous and self.x.flags.aligned
        return self.x.take(rows, 0) if is_plain and not isinstance(rows, slice) else self.x[rows]

    def stack(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def dense(self) -> Array:
        return self.x

    def times(self, b: Array) -> Array:
        return _product(self.x, b) if self.x.ndim == 2 else self.x @ b

    def transposed_times(self, b: Array) -> Array:
        if self.x.ndim == 2:
            return _product(self.x.T, b)
        return self.x.reshape(-1, self.x.shape[-1]).T @ b.reshape(-1, b.shape[-1])

    def gram(self, h: Array) -> Array:
        width = self.x.shape[1]
        if 2 * h.shape[1] <= max(width, 2):
            return np.array([_gram(self.x, column) for column in h.T])
        # With many weightings, it is quicker to multiply each pair of columns once.
        (i, j), grams = np.triu_indices(width), np.empty((h.shape[1], width, width))
        sums = np.zeros((len(i), h.shape[1]))
        for start in range(0, len(h), GRAM_ROWS):
            x = np.ascontiguousarray(self.x[start : start + GRAM_ROWS].T)
            sums += (x[i] * x[j]) @ h[start : start + GRAM_ROWS]
        grams[:, i, j] = grams[:, j, i] = sums.T
        return grams

    def squared(self) -> Array:
        return self.x * self.x

    def moments(self, weights: Array) -> Moments:
        return Moments.of_dense(self.x, weights)

    def offsets(self) -> Array:
        middle = len(self.x) // 2
        median = np.sort(self.x, axis=0)[middle]
        deviation = np.sort(np.abs(self.x - median), axis=0)[middle]
        return np.where(np.abs(median) > FAR_OFF * deviation, median, 0)

    def minus(self, offsets: Array) -> Array:
        return self.x - offsets

    def first_not_finite(self) -> tuple[tuple[int, ...], float] | None:
        x = np.atleast_1d(self.x)
        if x.dtype.kind != "f":
            return None
        with np.errstate(all="ignore"):  # a product reads a matrix faster than isfinite does
            quick = _product(x, np.ones((x.shape[1], 1), x.dtype)) if x.ndim == 2 else x
        if np.isfinite(quick).all() or np.isfinite(x).all():
            return None
        index = tuple(np.argwhere(~np.isfinite(x))[0])
        return index, x[index]


def _product(a: Array, b: Array) -> Array:
    """`a @ b`, by whichever NumPy call lets other threads run and copies nothing."""
    # `@` holds the GIL when its result is small; `dot` copies what is not contiguous.
    dot: Any = np.dot if a.flags.forc else np.matmul
    if 1 < b.shape[1] <= FEW_OUTPUTS:
        return dot(b.T, a.T).T
    if dot is np.matmul and b.shape[1] == 1 and len(a) <= GIL_CELLS:
        return np.einsum("ij,j->i", a, b[:, 0])[:, None]
    return dot(a, b)


def _gram(x: Array, h: Array) -> Array:
    if x.size * x.shape[1] <= THREADED_WORK or (lowest := h.min()) < 0 < h.max():
        return (x.T * h) @ x
    # A matrix times its own transpose costs half as much.
    root, size = np.sqrt(np.abs(h))[:, None], max(GRAM_ROWS, x.shape[1])
    gram = np.zeros((x.shape[1],) * 2)
    for i in range(0, len(h), size):
        part = x[i : i + size] * root[i : i + size]
        gram += np.dot(part.T, part)
    return -gram if lowest < 0 else gram


class Sparse(Matrix):
    """A CSR matrix."""

    @property
    def cells(self) -> int:
        return self.x.nnz

    def block(self, rows: slice) -> Any:
        x = self.x  # SciPy would copy a slice, and even a view that it can trace to its base
        if rows.start > 0 or rows.stop < x.shape[0]:
            starts = x.indptr[rows.start : rows.stop + 1]
            cells = (as_strided(a[starts[0] : starts[-1]]) for a in (x.data, x.indices))
            x = type(x)((*cells, starts - starts[0]), shape=(len(starts) - 1, x.shape[1]))
        return x.astype(np.float64, copy=False)

    def stack(self, parts: Sequence[Any]) -> Any:
        return scipy_sparse().vstack(parts, format="csr")

    def dense(self) -> Array:
        return self.x.toarray()

    def times(self, b: Array) -> Array:
        is_full = self.cells > FULL_SHARE * math.prod(self.x.shape)
        return self.dense() @ b if is_full and b.shape[1] > SPARSE_COST else self.x @ b

    def gram(self, h: Array) -> Array:
        (rows, width), lengths = self.x.shape, np.diff(self.x.indptr).astype(float)
        pairs = lengths @ lengths + CALL_COST * lengths.max(initial=0) ** 2
        if SPARSE_COST * pairs < rows * width**2:
            return self._gram_by_entries(h)
        grams, size = np.zeros((h.shape[1], width, width)), MOST_BLOCK_CELLS // (width + 1) + 1
        for i in range(0, rows, size):
            grams += Dense(self.x[i : i + size].toarray()).gram(h[i : i + size])
        return grams

    def _gram_by_entries(self, h: Array) -> Array:
        """Add up every row's first entry times its second, and so on. SciPy takes 8 times as long.

        With the longest rows first, those that have an entry j are a run from the top.
        """
        x, width, lengths = self.x, self.x.shape[1], np.diff(self.x.indptr)
        order = np.argsort(-lengths, kind="stable")
        starts, counts = x.indptr[order], np.cumsum(np.bincount(lengths)[:0:-1])[::-1]
        places = (starts[:count] + j for j, count in enumerate(counts))
        # `add.at` is quick only for NumPy's own float64, which an unpickled array's type is not.
        data, h = x.data.astype(float, copy=False).view(float), h.view(float)
        entries = [(x.indices[at].astype(np.intp), data[at]) for at in places]
        grams = np.zeros((h.shape[1], width, width))
        for gram, weights in zip(grams.reshape(len(grams), -1), h[order].T):
            for j, (columns, values) in enumerate(entries):
                count, rows = len(columns), columns * width
                weighted = values * weights[:count]
                np.add.at(gram, rows + columns, weighted * values / 2)
                for earlier, factors in entries[:j]:
                    np.add.at(gram, rows + earlier[:count], weighted * factors[:count])
        return grams + grams.transpose(0, 2, 1)

    def weighted(self, weights: Array) -> Any:
        """Each row times its weight."""
        x = self.x
        return type(x)((x.data * weights.repeat(np.diff(x.indptr)), x.indices, x.indptr), x.shape)

    def squared(self) -> Any:
        return self.x.multiply(self.x)

    def moments(self, weights: Array) -> Moments:
        return Moments.of_sparse(self.x, weights)

    def offsets(self) -> Array:
        rows, width = self.x.shape
        full, offsets = np.bincount(self.x.indices, minlength=width) > rows / 2, np.zeros(width)
        offsets[full] = Dense(self.x[:, np.flatnonzero(full)].toarray()).offsets()
        return offsets

    def minus(self, offsets: Array) -> Any:
        sparse = scipy_sparse()
        ones = sparse.csr_array(np.ones((self.x.shape[0], 1)))
        return self.sparse() - ones @ sparse.csr_array(offsets[None])

    def first_not_finite(self) -> tuple[tuple[int, ...], float] | None:
        if not (found := Dense(self.x.data).first_not_finite()):
            return None
        (entry,), value = found
        return (
            int(np.searchsorted(self.x.indptr, entry, "right")) - 1,
            self.x.indices[entry],
        ), value
