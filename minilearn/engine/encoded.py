"""The design matrix of a table, stored in a form that is far smaller than its shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from minilearn.engine.budgets import DENSE_PARAMETERS, MEMORY_CELLS, PILOT_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import Matrix, Sparse


class Encoded(Matrix):
    """The matrix `[numbers, basis @ transform]`, which is never multiplied out in full.

    `numbers` are dense columns. They are finite, and already centred if they lay far from 0.
    `basis` is sparse, with a few entries in a row for each term: the indicator of a level, or the
    hat functions of a curve. The sparse `transform` maps basis functions to the model's columns.

    `tensors` has an entry for each basis function: 0, or the number of the tensor product (a pair
    of columns) that it belongs to. A tensor product has many basis functions and few columns, so
    `gram` does multiply out that part.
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

    def block(self, rows: slice, dtype: Any = float) -> Encoded:
        return self._with_rows(Matrix(self.numbers).block(rows), Sparse(self.basis).block(rows))

    def take(self, rows: slice | Array) -> Encoded:
        return self._with_rows(Matrix(self.numbers).take(rows), self.basis[rows])

    def columns(self, columns: Array) -> Encoded:
        if len(columns) == self.shape[1]:
            return self
        count = self.numbers.shape[1]
        transform = self.transform[:, columns[columns >= count] - count]
        used = np.flatnonzero(np.diff(transform.indptr))
        numbers = self.numbers[:, columns[columns < count]]
        return Encoded(numbers, self.basis[:, used], transform[used], (), self.tensors[used])

    def with_columns(self, added: Callable[[Any], Any]) -> Encoded:
        """With the columns of the sparse matrix `added(rows)` appended."""
        columns = added(self)
        identity = scipy.sparse.eye_array(columns.shape[1])
        basis = scipy.sparse.hstack([self.basis, columns], "csr")
        transform = scipy.sparse.block_diag([self.transform, identity], "csr")
        tensors = np.pad(self.tensors, (0, columns.shape[1]))
        return Encoded(self.numbers, basis, transform, self.exclusive, tensors)

    def after(self, added: Callable[[Any], Array]) -> Encoded:
        """With the dense columns `added(rows)` put first."""
        numbers = np.hstack([added(self), self.numbers])
        exclusive = [c + numbers.shape[1] - self.numbers.shape[1] for c in self.exclusive]
        return Encoded(numbers, self.basis, self.transform, exclusive, self.tensors)

    def stack(self, parts: Sequence[Encoded]) -> Encoded:
        numbers = np.concatenate([part.numbers for part in parts])
        return self._with_rows(numbers, scipy.sparse.vstack([p.basis for p in parts], format="csr"))

    def dense(self) -> Array:
        return np.hstack([self.numbers, (self.basis @ self.transform).toarray()])

    def sparse(self) -> Any:
        built = self.basis @ self.transform
        if not self.numbers.shape[1]:
            return built
        return scipy.sparse.hstack([scipy.sparse.csr_array(self.numbers), built], format="csr")

    def times(self, b: Array) -> Array:
        count = self.numbers.shape[1]
        return self.basis @ (self.transform @ b[count:]) + Matrix(self.numbers).times(b[:count])

    def transposed_times(self, b: Array) -> Array:
        rest = self.transform.T @ (self.basis.T @ b)
        return np.vstack([Matrix(self.numbers).transposed_times(b), rest])

    def gram(self, h: Array) -> Array:
        if not self.tensors.any():
            return self._gram(h)
        built, order = self._with_tensors_built()
        return built._gram(h)[:, order[:, None], order]

    def _block_rows(self, limit: int) -> int:
        """A block's tensor products must fit in memory when `gram` multiplies them out."""
        built = min(self.shape[1], DENSE_PARAMETERS) if self.tensors.any() else 1
        return min(super()._block_rows(limit), MEMORY_CELLS // 2 // built)

    def _with_tensors_built(self) -> tuple[Encoded, Array]:
        """The matrix with its tensor products among the `numbers`, and each column's new index."""
        by_function, count = Sparse(self.basis.T.tocsr()), self.numbers.shape[1]
        dense_parts, moved = [self.numbers], []  # `moved` has the transform's columns for each part
        for tensor in np.unique(self.tensors[self.tensors > 0]):
            first, last = np.flatnonzero(self.tensors == tensor)[[0, -1]]
            transform = Sparse(self.transform).block(functions := slice(first, last + 1))
            moved.append(columns := np.unique(transform.indices))
            dense_parts.append(by_function.block(functions).T @ transform.toarray()[:, columns])
        others = np.flatnonzero(self.tensors == 0)
        left = np.setdiff1d(np.arange(self.transform.shape[1]), np.concatenate(moved))
        numbers = np.hstack(dense_parts)
        built = Encoded(numbers, self.basis[:, others], self.transform[others][:, left])
        return built, np.append(np.arange(count), count + np.concatenate([*moved, left]).argsort())

    def _gram(self, h: Array) -> Array:
        """Assembled from three blocks: numbers by numbers, basis by basis, and one by the other."""
        count, numbers = self.numbers.shape[1], np.ascontiguousarray(self.numbers)
        basis, transposed = Sparse(self.basis), self.transform.T.tocsr()
        if np.diff(transposed.indptr).max(initial=0) <= 2:  # levels: multiplying out is cheap
            of_basis = Sparse(self.basis @ self.transform).gram(h)
        else:
            of_basis = np.array([transposed @ (transposed @ gram).T for gram in basis.gram(h)])
        if not count:
            return of_basis
        grams = np.empty((h.shape[1], self.shape[1], self.shape[1]))
        grams[:, :count, :count], grams[:, count:, count:] = Matrix(numbers).gram(h), of_basis
        for gram, weights in zip(grams, h.T):
            gram[count:, :count] = transposed @ (basis.weighted(weights).T @ numbers)
            gram[:count, count:] = gram[count:, :count].T
        return grams

    def squared(self) -> Any:
        built = self.sparse()  # a new matrix without duplicate entries, so it can be squared
        built.data **= 2
        return built

    def offsets(self) -> Array:
        return np.zeros(self.shape[1])  # the numbers are centred already


class Deferred(Encoded):
    """An `Encoded` matrix that is too large to store, so `build(rows)` makes rows on demand.

    It supports passes over blocks and drawing samples. Those are ordinary `Encoded` matrices.
    """

    def __init__(self, build: Callable[[slice | Array], Encoded], count: int) -> None:
        head = build(slice(0, min(count, PILOT_ROWS)))
        self.build, self.shape = build, (count, head.shape[1])
        self.exclusive, self.tensors = head.exclusive, head.tensors
        self._cells = head.cells * count // head.shape[0]

    @property
    def cells(self) -> int:
        return self._cells

    def block(self, rows: slice, dtype: Any = float) -> Encoded:
        return self.build(rows)

    def take(self, rows: slice | Array) -> Encoded:
        return self.build(rows)

    def times(self, b: Array) -> Array:
        return np.concatenate([self.build(rows).times(b) for rows in self.blocks()])

    def dense(self) -> Array:
        return self.build(slice(None)).dense()

    def sparse(self) -> Any:
        return self.build(slice(None)).sparse()

    def with_columns(self, added: Callable[[Any], Any]) -> Encoded:
        return Deferred(lambda rows: self.build(rows).with_columns(added), self.shape[0])

    def after(self, added: Callable[[Any], Array]) -> Encoded:
        return Deferred(lambda rows: self.build(rows).after(added), self.shape[0])
