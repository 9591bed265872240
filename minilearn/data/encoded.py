"""A matrix that is far wider than what it stores, as levels and piecewise-linear bases are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.checks import Array
from minilearn.data.matrix import Dense, Matrix, Sparse, matrix
from minilearn.data.moments import Moments


class Encoded(Matrix):
    """`[numbers, basis @ transform]`: dense columns, and a sparse basis with a fixed transform.

    The numbers are finite, and already centred if they lie far from 0.
    """

    ndim = 2

    def __init__(
        self, numbers: Array, basis: Any, transform: Any, exclusive: Sequence[Array] = ()
    ) -> None:
        self.numbers, self.basis, self.transform = numbers, basis, transform
        self.exclusive = exclusive
        self.shape = basis.shape[0], numbers.shape[1] + transform.shape[1]

    @property
    def x(self) -> Encoded:
        return self

    @property
    def cells(self) -> int:
        return self.numbers.size + self.basis.nnz

    def _with_rows(self, numbers: Array, basis: Any) -> Encoded:
        return Encoded(numbers, basis, self.transform, self.exclusive)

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
        return Encoded(
            self.numbers[:, columns[columns < count]], self.basis[:, used], transform[used]
        )

    def stack(self, parts: Sequence[Encoded]) -> Encoded:
        numbers = np.concatenate([part.numbers for part in parts])
        return self._with_rows(numbers, sparse.vstack([p.basis for p in parts], format="csr"))

    def dense(self) -> Array:
        return np.hstack([self.numbers, (self.basis @ self.transform).toarray()])

    def sparse(self) -> Any:
        built = self.basis @ self.transform
        if not self.numbers.shape[1]:
            return built
        return sparse.hstack([sparse.csr_array(self.numbers), built], format="csr")

    def times(self, b: Array) -> Array:
        count = self.numbers.shape[1]
        return self.basis @ (self.transform @ b[count:]) + Dense(self.numbers).times(b[:count])

    def transposed_times(self, b: Array) -> Array:
        rest = self.transform.T @ (self.basis.T @ b)
        return np.vstack([Dense(self.numbers).transposed_times(b), rest])

    def gram(self, h: Array) -> Array:
        count, transposed = self.numbers.shape[1], self.transform.T.tocsr()
        grams = np.empty((h.shape[1], self.shape[1], self.shape[1]))
        grams[:, :count, :count] = Dense(self.numbers).gram(h)
        for gram, of_basis, weights in zip(grams, Sparse(self.basis).gram(h), h.T):
            gram[count:, count:] = transposed @ (transposed @ of_basis).T
            gram[count:, :count] = transposed @ (self.basis.T @ (self.numbers * weights[:, None]))
            gram[:count, count:] = gram[count:, :count].T
        return grams

    def squared(self) -> Any:
        return matrix(self.sparse()).squared()

    def moments(self, weights: Array) -> Moments:
        return matrix(self.sparse()).moments(weights)

    def offsets(self) -> Array:
        return np.zeros(self.shape[1])

    def first_not_finite(self) -> None:
        return None
