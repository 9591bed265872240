"""A matrix that is far wider than what it stores, as levels and piecewise-linear bases are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.budgets import DENSE_PARAMETERS, MEMORY_CELLS, PILOT_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import Dense, Matrix, Sparse, scipy_sparse
from minilearn.engine.moments import Moments


class Encoded(Matrix):
    """`[numbers, basis @ transform]`: dense columns, and a sparse basis with a fixed transform.

    The numbers are finite, and already centred if they lie far from 0. `tensors` numbers the
    runs of basis functions that belong to a tensor product, and is 0 elsewhere. Such a run has many
    functions for few columns, so a Gram matrix is quicker from the columns themselves.
    """

    ndim = 2

    def __init__(
        self,
        numbers: Array,
        basis: Any,
        transform: Any,
        exclusive: Sequence[Array] = (),
        tensors: Array | None = None,
    ) -> None:
        self.numbers, self.basis, self.transform = numbers, basis, transform
        self.exclusive = exclusive
        self.tensors = np.zeros(basis.shape[1], int) if tensors is None else tensors
        self.shape = basis.shape[0], numbers.shape[1] + transform.shape[1]

    @property
    def x(self) -> Encoded:
        return self

    @property
    def cells(self) -> int:
        return self.numbers.size + self.basis.nnz

    def _with_rows(self, numbers: Array, basis: Any) -> Encoded:
        return Encoded(numbers, basis, self.transform, self.exclusive, self.tensors)

    def block(self, rows: slice) -> Encoded:
        return self._with_rows(Dense(self.numbers).block(rows), Sparse(self.basis).block(rows))

    def take(self, rows: slice | Array) -> Encoded:
        return self._with_rows(Dense(self.numbers).take(rows), self.basis[rows])

    def columns(self, columns: Array) -> Encoded:
        """`columns` must be in order."""
        if len(columns) == self.shape[1]:
            return self
        count = self.numbers.shape[1]
        transform = self.transform[:, columns[columns >= count] - count]
        used = np.flatnonzero(np.diff(transform.indptr))
        numbers = self.numbers[:, columns[columns < count]]
        return Encoded(numbers, self.basis[:, used], transform[used], (), self.tensors[used])

    def beside(self, added: Any) -> Encoded:
        """A large one is joined a block at a time, to save a copy."""
        if self.cells > MEMORY_CELLS:
            return Deferred(partial(_built_beside, self._rows, added), self.shape[0])
        return self._joined(added)

    def _rows(self, rows: slice | Array) -> Encoded:
        if isinstance(rows, slice):
            return self.block(slice(*rows.indices(self.shape[0])[:2]))
        return self.take(rows)

    def _joined(self, added: Any) -> Encoded:
        basis, count = scipy_sparse().hstack([self.basis, added], "csr"), added.shape[1]
        transform = scipy_sparse().block_diag(
            [self.transform, scipy_sparse().eye_array(count)], "csr"
        )
        return Encoded(
            self.numbers, basis, transform, self.exclusive, np.pad(self.tensors, (0, count))
        )

    def stack(self, parts: Sequence[Encoded]) -> Encoded:
        numbers = np.concatenate([part.numbers for part in parts])
        return self._with_rows(
            numbers, scipy_sparse().vstack([p.basis for p in parts], format="csr")
        )

    def dense(self) -> Array:
        return np.hstack([self.numbers, (self.basis @ self.transform).toarray()])

    def sparse(self) -> Any:
        built = self.basis @ self.transform
        if not self.numbers.shape[1]:
            return built
        return scipy_sparse().hstack([scipy_sparse().csr_array(self.numbers), built], format="csr")

    def times(self, b: Array) -> Array:
        count = self.numbers.shape[1]
        return self.basis @ (self.transform @ b[count:]) + Dense(self.numbers).times(b[:count])

    def transposed_times(self, b: Array) -> Array:
        rest = self.transform.T @ (self.basis.T @ b)
        return np.vstack([Dense(self.numbers).transposed_times(b), rest])

    def gram(self, h: Array) -> Array:
        if not self.tensors.any():
            return self._gram(h)
        built, order = self._with_tensors_built()
        return built._gram(h)[:, order[:, None], order]

    def _block_rows(self, most: int) -> int:
        """A block's tensors must fit in memory once they are built."""
        built = min(self.shape[1], DENSE_PARAMETERS) if self.tensors.any() else 1
        return min(super()._block_rows(most), MEMORY_CELLS // 2 // built)

    def _with_tensors_built(self) -> tuple[Encoded, Array]:
        """The same matrix with the tensors' columns among the numbers, and where each column is."""
        by_function, count = Sparse(self.basis.T.tocsr()), self.numbers.shape[1]
        parts, moved = [self.numbers], []
        for tensor in np.unique(self.tensors[self.tensors > 0]):
            first, last = np.flatnonzero(self.tensors == tensor)[[0, -1]]
            transform = Sparse(self.transform).block(run := slice(first, last + 1))
            moved.append(own := np.unique(transform.indices))
            parts.append(by_function.block(run).T @ transform.toarray()[:, own])
        others = np.flatnonzero(self.tensors == 0)
        left = np.setdiff1d(np.arange(self.transform.shape[1]), np.concatenate(moved))
        built = Encoded(np.hstack(parts), self.basis[:, others], self.transform[others][:, left])
        return built, np.append(np.arange(count), count + np.concatenate([*moved, left]).argsort())

    def _gram(self, h: Array) -> Array:
        count, numbers = self.numbers.shape[1], np.ascontiguousarray(self.numbers)
        basis, transposed = Sparse(self.basis), self.transform.T.tocsr()
        if np.diff(transposed.indptr).max(initial=0) <= 2:  # levels, which it merely picks
            own = Sparse(self.basis @ self.transform).gram(h)
        else:
            own = np.array([transposed @ (transposed @ gram).T for gram in basis.gram(h)])
        if not count:
            return own
        grams = np.empty((h.shape[1], self.shape[1], self.shape[1]))
        grams[:, :count, :count], grams[:, count:, count:] = Dense(numbers).gram(h), own
        for gram, weights in zip(grams, h.T):
            gram[count:, :count] = transposed @ (basis.weighted(weights).T @ numbers)
            gram[:count, count:] = gram[count:, :count].T
        return grams

    def squared(self) -> Any:
        built = self.sparse()  # a new matrix, with one entry in each cell
        built.data **= 2
        return built

    def moments(self, weights: Array) -> Moments:
        own = Dense(self.numbers).moments(weights)
        built = Sparse(self.basis @ self.transform).moments(weights)
        return Moments(*map(np.append, astuple(own), astuple(built)))

    def offsets(self) -> Array:
        return np.zeros(self.shape[1])

    def first_not_finite(self) -> None:
        return None


class Deferred(Encoded):
    """One that is too large to store. `build(rows)` makes those of its rows that are in use.

    It serves for passes over blocks and for samples, which are stored.
    """

    def __init__(self, build: Callable[[slice | Array], Encoded], count: int) -> None:
        head = build(slice(0, min(count, PILOT_ROWS)))
        self.build, self.shape = build, (count, head.shape[1])
        self.exclusive, self.tensors = head.exclusive, head.tensors
        self._cells = head.cells * count // head.shape[0]

    @property
    def cells(self) -> int:
        return self._cells

    def block(self, rows: slice) -> Encoded:
        return self.build(rows)

    def take(self, rows: slice | Array) -> Encoded:
        return self.build(rows)

    def beside(self, added: Any) -> Encoded:
        return Deferred(partial(_built_beside, self.build, added), self.shape[0])

    def times(self, b: Array) -> Array:
        return np.concatenate([self.build(rows).times(b) for rows in self.blocks()])

    def dense(self) -> Array:
        return self.build(slice(None)).dense()

    def sparse(self) -> Any:
        return self.build(slice(None)).sparse()


def _built_beside(build: Callable[[Any], Encoded], added: Any, rows: slice | Array) -> Encoded:
    return build(rows)._joined(added[rows])
