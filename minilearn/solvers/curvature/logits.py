"""`x H^-1 x^T` for each row: the covariance of its logits, from which its leverage follows."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.grams import dense_forms, pair_numbers
from minilearn.engine.matrix import Matrix, matrix
from minilearn.solvers.curvature.linear import LinearCurvature


class LogitCovariance:
    """Its methods take the linear layer's input. It holds no rows, so it can go where they are."""

    def __init__(self, curvature: LinearCurvature) -> None:
        self.factor, self.columns = curvature.factor, curvature.hessian.columns
        self.offsets, self.outputs = curvature.offsets, curvature.layer.weight.shape[1]
        # R, with a row for every entry of the dense columns and the bias, free or not.
        self.root = np.zeros((len(curvature.hessian.dense), len(self.factor.dense)))
        self.root[self.factor.kept] = self.factor.cholesky.inverse_root
        self.is_by_pairs = self.outputs > 1 and not len(self.factor.exclusive)

    def matrices(self, x: Array) -> Array:
        """Of shape (rows, outputs, outputs), for a curvature that is formed."""
        if self.is_by_pairs:
            return self._forms(self._centred(x)).take(pair_numbers(self.outputs), 1)
        return self._by_roots(self._centred(x))

    def _centred(self, x: Array) -> Matrix:
        return matrix(matrix(x).minus(self.offsets) if self.offsets.any() else x)

    def _by_roots(self, x: Matrix) -> Array:
        columns, factor, k = self.columns, self.factor, self.outputs
        root = self.root.reshape(len(self.root) // k, -1)
        shared = matrix(x.columns(columns.dense)).times(root[: len(columns.dense)])
        shared += root[len(columns.dense) :].sum(axis=0)
        shared, own = shared.reshape(len(shared), k, -1), np.zeros((len(shared), k, k))
        if len(factor.exclusive):
            levels = matrix(x.columns(columns.exclusive)).sparse()
            inverses = (factor.whitener.T @ factor.whitener).tocsr()
            blocks = inverses @ np.tile(np.eye(k), (levels.shape[1], 1))
            for a in range(k):
                border = matrix(levels @ factor.border[a::k])
                shared[:, a] -= border.times(factor.cholesky.inverse_root)
                own[:, a] = matrix(levels).squared() @ blocks[a::k]
        return np.einsum("nap,nbp->nab", shared, shared) + own

    @cached_property
    def _by_pair(self) -> Array:
        """The covariances of the dense columns' weights, for each pair of outputs."""
        (a, b), size = np.tril_indices(self.outputs), len(self.root) // self.outputs
        return (self.root @ self.root.T).reshape(size, self.outputs, size, -1)[:, a, :, b]

    def _forms(self, x: Matrix) -> Array:
        """With many outputs, these take a fraction of the products that the roots do."""
        dense, covariances = matrix(x.columns(self.columns.dense)).dense(), self._by_pair
        ones = np.ones((len(dense), covariances.shape[1] - dense.shape[1]))  # if there is a bias
        return dense_forms(np.hstack([dense, ones]), covariances)
