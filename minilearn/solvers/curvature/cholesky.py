"""Cholesky factors of a dense Hessian, in units in which its diagonal is about 1."""

from __future__ import annotations

from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np

from minilearn.engine.budgets import THREADED_WORK
from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.threads import map_and_add
from minilearn.solvers.curvature.base import DAMPING, check_overflow

SINGULAR = 100 * DAMPING  # a pivot below this owes over 1% to the damping
ALIASED = 1e-13  # and one below this is rounding
PANEL = 192  # columns of a root that stay in the cache while sparse rows pick from them
FEW = 10  # with this many variables for each variance, solving is quicker than inverting


@cache
def _lapack() -> Any:
    """Imported on first use, to keep importing minilearn quick."""
    return import_module("scipy.linalg.lapack")


class Cholesky:
    """`U^T U` of a symmetric matrix, which it overwrites. Downward curvature counts as upward."""

    def __init__(self, hessian: Array, scales: Array) -> None:
        check_overflow(hessian)
        hessian /= scales
        hessian /= scales[:, None]
        hessian.flat[:: len(scales) + 1] += DAMPING
        self.scales = scales
        self.upper, is_concave = _lapack().dpotrf(hessian.T)
        if is_concave:
            values, vectors = np.linalg.eigh(hessian)
            self.upper = np.linalg.qr((vectors * np.sqrt(np.abs(values) + DAMPING)).T, "r")
        self.is_singular = not is_concave and self.upper.diagonal().min(initial=1) ** 2 < SINGULAR

    def solve(self, vector: Array) -> Array:
        if not len(vector):
            return vector
        half = _lapack().dtrtrs(self.upper, vector / self.scales, trans=1)[0]
        return _lapack().dtrtrs(self.upper, half)[0] / self.scales

    @cached_property
    def inverse_root(self) -> Array:
        """R such that `R R^T` is the inverse."""
        inverse = _lapack().dtrtri(self.upper)[0] if len(self.upper) else self.upper
        return np.divide(inverse, self.scales[:, None], order="C")

    def variances(self, combinations: Any) -> Array:
        """The diagonal of `C R R^T C^T` for a sparse C. Half of R is 0, which panels pass over."""
        count, size = combinations.shape
        if 0 < count * FEW < size:
            halves = _lapack().dtrtrs(self.upper, (combinations.toarray() / self.scales).T, trans=1)
            return np.sum(halves[0] ** 2, axis=0)
        root = self.inverse_root

        def of_panel(start: int) -> Array:
            panel = np.ascontiguousarray(root[: start + PANEL, start : start + PANEL])
            part = matrix(combinations[:, : start + PANEL]).times(panel)
            return np.einsum("ij,ij->i", part, part)

        starts = range(0, max(1, size), PANEL)
        return map_and_add(of_panel, starts, threaded=combinations.nnz * size > THREADED_WORK)


def empty_pivots(gram: Array) -> Array:
    """Which columns the earlier ones span. LAPACK's pivoting would not keep the earlier one."""
    factor, found = np.zeros_like(gram), np.zeros(len(gram), bool)
    for j in range(len(gram)):
        left = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        found[j] = not left[0] > ALIASED
        factor[j:, j] = 0 if found[j] else left / np.sqrt(left[0])
    return found
