"""Factorisations of a Hessian: Cholesky's, and block elimination by a Schur complement."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import scipy

from minilearn.engine import Array, NotFiniteError, matrix

# This fraction of the diagonal is added to it. That makes a Hessian with redundant columns
# invertible, and changes little else.
DAMPING = 1e-12
SINGULAR_PIVOT = 100 * DAMPING  # a smaller pivot owes over 1% of its size to the damping


def unit_scales(diagonal: Array) -> Array:
    """The divisors of a matrix's rows and columns that make its diagonal 1, whatever the units."""
    diagonal = np.abs(diagonal)
    return np.sqrt(np.where(diagonal > np.finfo(float).tiny / DAMPING, diagonal, 1))


class Cholesky:
    """The factor U of `U^T U = hessian / outer(scales, scales)`. It overwrites `hessian`.

    If the Hessian is indefinite, its eigenvalues are first replaced by their absolute values plus
    that of the most negative one, so that a Newton step still leads downhill.
    """

    def __init__(self, hessian: Array, scales: Array) -> None:
        if not np.isfinite(hessian).all():
            raise NotFiniteError("The curvature overflows.")
        hessian /= scales
        hessian /= scales[:, None]
        hessian.flat[:: len(scales) + 1] += DAMPING
        self.scales = scales
        self.upper, is_indefinite = scipy.linalg.lapack.dpotrf(hessian.T)
        if is_indefinite:
            values, vectors = np.linalg.eigh(hessian)
            values = np.abs(values) + max(-values[0], DAMPING)
            self.upper = np.linalg.qr((vectors * np.sqrt(values)).T, "r")
        smallest_pivot = self.upper.diagonal().min(initial=1) ** 2
        self.is_singular = not is_indefinite and smallest_pivot < SINGULAR_PIVOT

    def solve(self, target: Array) -> Array:
        """The Hessian's inverse times a vector, or times each column of a matrix."""
        if not target.size:
            return target
        scales = self.scales if target.ndim == 1 else self.scales[:, None]
        half = scipy.linalg.lapack.dtrtrs(self.upper, target / scales, trans=1)[0]
        return scipy.linalg.lapack.dtrtrs(self.upper, half)[0] / scales

    @cached_property
    def inverse_root(self) -> Array:
        """The matrix R for which `R R^T` is the Hessian's inverse."""
        inverse = scipy.linalg.lapack.dtrtri(self.upper)[0] if len(self.upper) else self.upper
        return np.divide(inverse, self.scales[:, None], order="C")


class Schur:
    """The factor of a Hessian `[[A, B^T], [B, D]]` whose block D is block diagonal.

    D belongs to the levels of one category, and may be far too large for a dense matrix. Write its
    inverse as `W^T W`. Eliminating the levels leaves the Schur complement `A - (W B)^T (W B)`,
    which is as small as A, and is factorised by Cholesky's method.

    `dense` and `levels` are the indices of A's and D's entries in the parameter vector.
    """

    def __init__(
        self, dense: Array, a: Array, levels: Array, whitener: Any = None, b: Any = None
    ) -> None:
        self.dense, self.levels, self.whitener = dense, levels, whitener
        scales = unit_scales(a.diagonal())
        if len(levels):
            whitened = (whitener @ b).tocsr()
            a -= matrix(whitened).gram(np.ones((len(levels), 1)))[0]
            self.coupling = (whitener.T @ whitened).tocsr()  # D^-1 B
        self.cholesky = Cholesky(a, scales)

    def solve(self, gradient: Array) -> Array:
        """`H^-1 gradient`. Entries that are neither dense nor levels get 0."""
        step = np.zeros_like(gradient)
        if not len(self.levels):
            step[self.dense] = self.cholesky.solve(gradient[self.dense])
            return step
        of_levels = gradient[self.levels]
        dense_step = self.cholesky.solve(gradient[self.dense] - self.coupling.T @ of_levels)
        step[self.dense] = dense_step
        step[self.levels] = self.whitener.T @ (self.whitener @ of_levels)
        step[self.levels] -= self.coupling @ dense_step
        return step

    def roots(self, combinations: Any) -> list[Any]:
        """Matrices R, the first one dense, whose products `R R^T` add up to `C H^-1 C^T`."""
        of_dense, level_roots = combinations[:, self.dense], []
        if len(self.levels):
            of_levels = combinations[:, self.levels]
            of_dense = of_dense - of_levels @ self.coupling
            level_roots = [of_levels @ self.whitener.T]
        return [matrix(of_dense).times(self.cholesky.inverse_root), *level_roots]


def block_whitener(blocks: Array, ridge: Array, free: Array) -> Any:
    """The sparse W of `Schur`, from D's diagonal blocks. Its rows for held entries are 0."""
    count, k, _ = blocks.shape
    free = free.reshape(count, k)
    blocks = blocks * free[:, :, None] * free[:, None, :]
    diagonal = np.einsum("jaa->ja", blocks) + ridge.reshape(count, k)
    blocks[:, range(k), range(k)] = unit_scales(diagonal) ** 2 * (1 + DAMPING)
    inverses = blocks**-0.5 if k == 1 else np.linalg.inv(np.linalg.cholesky(blocks))
    diagonal_pattern = np.arange(count), np.arange(count + 1)
    return scipy.sparse.bsr_array((inverses * free[:, None, :], *diagonal_pattern)).tocsr()
