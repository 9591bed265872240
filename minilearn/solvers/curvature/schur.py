"""The factor of a Hessian whose diagonal block is eliminated first.

With the Hessian's dense part A, its diagonal block D = (W^T W)^-1 and the border B between them,
the Schur complement is S = A - (W B)^T (W B). The inverse is then `L L^T + W^T W`, where L is
R = S^(-1/2) for the dense entries, and `-W^T W B R` for the others.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix, scipy_sparse
from minilearn.solvers.curvature.base import DAMPING, unit_scales
from minilearn.solvers.curvature.cholesky import Cholesky, empty_pivots
from minilearn.solvers.curvature.hessian import Hessian


class Schur:
    """`dense` and `exclusive` are places in the vector, for which `ridge` and `free` are given.

    With `shift`, that many last entries can all move together, to no effect.
    """

    def __init__(
        self,
        hessian: Hessian,
        dense: Array,
        exclusive: Array,
        ridge: Array,
        free: Array,
        shift: int,
    ) -> None:
        self.kept, self.exclusive = np.flatnonzero(free[dense]), exclusive
        self.dense, self.shift = dense[self.kept], shift
        self._hessian, self._ridge = hessian.dense, ridge[self.dense]
        if len(exclusive):
            self.whitener = _whitener(hessian.blocks, ridge[exclusive], free[exclusive])
            whitened = (self.whitener @ hessian.border[:, self.kept]).tocsr()
            self._eliminated = matrix(whitened).gram(np.ones((len(exclusive), 1)))[0]
            self.border = (self.whitener.T @ whitened).tocsr()
        self.cholesky = Cholesky(*self._complement())

    def _complement(self) -> tuple[Array, Array]:
        """S, and the units of its entries."""
        schur, kept = self._hessian, self.kept
        schur = schur.copy() if len(kept) == len(schur) else schur.take(kept, 0).take(kept, 1)
        schur.flat[:: len(schur) + 1] += self._ridge
        if k := self.shift:  # hold that move at 0
            schur[-k:, -k:] += schur[-k:, -k:].trace() / k**2
        scales = unit_scales(schur.diagonal())
        if len(self.exclusive):
            schur -= self._eliminated
        return schur, scales

    def solve(self, gradient: Array, step: Array) -> None:
        """Fill in its own entries of `step`."""
        if not len(self.exclusive):
            step[self.dense] = self.cholesky.solve(gradient[self.dense])
            return
        own = gradient[self.exclusive]
        step[self.dense] = dense = self.cholesky.solve(gradient[self.dense] - self.border.T @ own)
        step[self.exclusive] = self.whitener.T @ (self.whitener @ own) - self.border @ dense

    def reduced(self, combinations: Any) -> tuple[Any, list[Any]]:
        """For a sparse matrix C, the one that R multiplies in `C L`, and any `C W^T`."""
        dense, own = combinations[:, self.dense], []
        if len(self.exclusive):
            exclusive = combinations[:, self.exclusive]
            dense, own = dense - exclusive @ self.border, [exclusive @ self.whitener.T]
        return dense, own

    def spanned(self, order: Array) -> Array:
        """Those of these entries that the ones before them, and the eliminated ones, span."""
        order = order[np.isin(order, self.dense)]
        places = (by_place := np.argsort(self.dense))[np.searchsorted(self.dense[by_place], order)]
        schur, scales = self._complement()
        return order[empty_pivots((schur / scales / scales[:, None])[np.ix_(places, places)])]


def _whitener(blocks: Array, ridge: Array, free: Array) -> Any:
    """W, whose rows are 0 for entries that are not free."""
    count, k, _ = blocks.shape
    free = free.reshape(count, k)
    blocks = blocks * free[:, :, None] * free[:, None, :]
    diagonal = np.einsum("jaa->ja", blocks) + ridge.reshape(count, k)
    blocks[:, range(k), range(k)] = unit_scales(diagonal) ** 2 * (1 + DAMPING)
    inverses = blocks**-0.5 if k == 1 else np.linalg.inv(np.linalg.cholesky(blocks))
    places = np.arange(count), np.arange(count + 1)
    return scipy_sparse().bsr_array((inverses * free[:, None, :], *places)).tocsr()
