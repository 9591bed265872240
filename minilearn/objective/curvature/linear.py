"""The curvature of a linear model: a Cholesky factor, after a diagonal block has been eliminated.

With the Hessian's dense part A, its diagonal block D = (W^T W)^-1 and the border B between them,
the Schur complement is S = A - (W B)^T (W B). The inverse is then `L L^T + W^T W`, where L is
R = S^(-1/2) for the dense entries, and `-W^T W B R` for the others.
"""

from __future__ import annotations

import copy
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import DENSE_PARAMETERS, MOST_BLOCK_CELLS
from minilearn.data.matrix import matrix, scipy_sparse
from minilearn.data.rows import Batch
from minilearn.nn.primitives import softmax
from minilearn.objective.cache import cached_hessian
from minilearn.objective.curvature.base import (
    DAMPING,
    MOST_PRODUCTS,
    Curvature,
    unit_scales,
)
from minilearn.objective.curvature.cholesky import Cholesky, empty_pivots
from minilearn.objective.curvature.hessian import Columns, Hessian
from minilearn.objective.objective import Objective
from minilearn.objective.structure import Centring, layer_inputs, structure_of


class LinearCurvature(Curvature):
    """If not `is_formed`, variances are those of the preconditioner, which leaves parts out."""

    def __init__(
        self, objective: Objective, vector: Array, free: Array, most_formed: int | None = None
    ) -> None:
        super().__init__(objective, vector, free, most_formed)
        (self.layer,), _, link = structure_of(objective)
        layer, bias = self.layer, self.layer.bias
        self.has_intercept = bias is not None and not self.penalty.diagonal[bias].any()
        self.has_free_shift = self.has_intercept and link is softmax
        self.offsets = layer.offsets * self.has_intercept
        if most_formed is None:  # with fewer rows than columns, products are the quicker way
            by_rank = (objective.rows.shape[0] + 1) * layer.weight.shape[1]
            most_formed = min(DENSE_PARAMETERS, max(by_rank, MOST_PRODUCTS))
        budget = most_formed // layer.weight.shape[1]
        columns = Columns.within(budget - 1, objective.rows.head.x, free[layer.weight].any(axis=1))
        self.hessian: Hessian = cached_hessian(
            objective,
            vector,
            tuple(array.tobytes() for array in (*columns, self.offsets)),
            lambda: Hessian.of(objective, layer, vector, columns, self.offsets),
        )
        self._factorise()

    def restricted(self, free: Array) -> Self:
        if not np.isin(np.flatnonzero(free), np.concatenate(self._places)).all():
            return type(self)(self.objective, self.vector, free, self.most_formed)
        other = copy.copy(self)
        other.free = free
        other._factorise()
        return other

    @property
    def root(self) -> Array:
        return self.factor.inverse_root

    @property
    def _places(self) -> tuple[Array, Array, Array]:
        """Those in the vector of the dense, the exclusive and the diagonal columns."""
        dense, exclusive, diagonal = (self.layer.weight[c].ravel() for c in self.hessian.columns)
        bias = () if self.layer.bias is None else (self.layer.bias,)
        return np.concatenate([dense, *bias]), exclusive, diagonal

    def _factorise(self) -> None:
        hessian, penalty, k = self.hessian, self.penalty.diagonal, self.layer.weight.shape[1]
        dense, self.exclusive, self.rest = self._places
        self.dense = dense[self.free[dense]]
        if len(self.exclusive):
            self.whitener = self._whitener()
            whitened = (self.whitener @ hessian.border[:, np.flatnonzero(self.free[dense])]).tocsr()
            self.eliminated = matrix(whitened).gram(np.ones((len(self.exclusive), 1)))[0]
            self.border = (self.whitener.T @ whitened).tocsr()
        self.factor = Cholesky(*self._schur_complement())
        self.is_singular, self.is_formed = self.factor.is_singular, not self.free[self.rest].any()

        # Columns that have only their diagonal are centred, which makes that a far better guess.
        centre = np.repeat(self.offsets[:, None], k, axis=1)
        totals = unit_scales(hessian.dense.diagonal()[-k:]) ** 2 if self.has_intercept else np.inf
        means = hessian.sums / totals
        centre[hessian.columns.diagonal] += means
        diagonal = np.abs(hessian.squares - means * hessian.sums).ravel() + penalty[self.rest]
        is_useful = self.free[self.rest] & (diagonal > DAMPING * np.abs(hessian.squares).ravel())
        self.rest_variances = is_useful / unit_scales(diagonal) ** 2
        self.centre, self.centring = centre, Centring([(self.layer, centre)] * bool(centre.any()))

    def _schur_complement(self) -> tuple[Array, Array]:
        """S, and the units of its entries."""
        kept, k = np.flatnonzero(self.free[self._places[0]]), self.layer.weight.shape[1]
        schur = self.hessian.dense
        schur = schur.copy() if len(kept) == len(schur) else schur[kept][:, kept]
        schur.flat[:: len(schur) + 1] += self.penalty.diagonal[self.dense]
        if self.has_free_shift:  # adding one number to every bias changes nothing: hold that at 0
            schur[-k:, -k:] += schur[-k:, -k:].trace() / k**2
        scales = unit_scales(schur.diagonal())
        if len(self.exclusive):
            schur -= self.eliminated
        return schur, scales

    def aliased(self, order: Array) -> Array:
        """Which entries those before them in `order`, and any that were eliminated, span."""
        found, places = np.zeros(len(self.vector), bool), np.full(len(self.vector), -1)
        places[self.dense] = np.arange(len(self.dense))
        order = order[places[order] >= 0]
        schur, scales = self._schur_complement()
        gram = (schur / scales / scales[:, None])[np.ix_(places[order], places[order])]
        found[order] = empty_pivots(gram)
        return found

    def _whitener(self) -> Any:
        """W, whose rows are 0 for entries that are not free."""
        count, k, _ = self.hessian.blocks.shape
        free = self.free[self.exclusive].reshape(count, k)
        blocks = self.hessian.blocks * free[:, :, None] * free[:, None, :]
        penalty = self.penalty.diagonal[self.exclusive].reshape(count, k)
        diagonal = np.einsum("jaa->ja", blocks) + penalty
        blocks[:, range(k), range(k)] = unit_scales(diagonal) ** 2 * (1 + DAMPING)
        inverses = blocks**-0.5 if k == 1 else np.linalg.inv(np.linalg.cholesky(blocks))
        places = np.arange(count), np.arange(count + 1)
        return scipy_sparse().bsr_array((inverses * free[:, None, :], *places)).tocsr()

    def precondition(self, gradient: Array) -> Array:
        gradient = self.centring.to_centred(gradient)
        step, dense = np.zeros_like(gradient), gradient[self.dense]
        if len(self.exclusive):
            own = gradient[self.exclusive]
            step[self.dense] = self.factor.solve(dense - self.border.T @ own)
            alone = self.whitener.T @ (self.whitener @ own)
            step[self.exclusive] = alone - self.border @ step[self.dense]
        else:
            step[self.dense] = self.factor.solve(dense)
        step[self.rest] = gradient[self.rest] * self.rest_variances
        return self.centring.to_parameters(step)

    def covariance(self, combinations: Any) -> Array:
        """`C H^-1 C^T`, for a dense or sparse matrix C whose rows combine the parameters."""
        shared, own = self._roots(combinations)
        return shared @ shared.T + (own @ own.T).toarray()

    def variances(self, combinations: Any) -> Array:
        """The diagonal of that."""
        parts, size = [np.zeros(0)], max(1, MOST_BLOCK_CELLS // max(1, len(self.root)))
        for start in range(0, combinations.shape[0], size):
            shared, own = self._roots(combinations[start : start + size])
            parts.append(np.einsum("ij,ij->i", shared, shared) + own.multiply(own).sum(axis=1))
        return np.concatenate(parts)

    def inverse_diagonal(self, entries: Array) -> Array:
        return self.variances(self._selecting(entries))

    def inverse_blocks(self, groups: list[Array]) -> list[Array]:
        """The square block of the inverse for each group of entries."""
        if not groups:
            return []
        shared, own = self._roots(self._selecting(np.concatenate(groups)))
        spans = [slice(*span) for span in pairwise(accumulate(map(len, groups), initial=0))]
        blocks = [shared[span] @ shared[span].T for span in spans]
        for block, span in zip(blocks, spans if own.nnz else ()):
            block += (own[span] @ own[span].T).toarray()
        return blocks

    def _selecting(self, entries: Array) -> Any:
        ones, starts = np.ones(len(entries)), np.arange(len(entries) + 1)
        return scipy_sparse().csr_array((ones, entries, starts), (len(entries), len(self.vector)))

    def _roots(self, combinations: Any) -> tuple[Array, Any]:
        """`C L`, and the sparse remainder of a root of the covariance."""
        sparse = scipy_sparse()
        c = sparse.csr_array(combinations)
        for layer, centre in self.centring.centres:
            assert layer.bias is not None
            places = np.broadcast_to(layer.bias, centre.shape).ravel(), layer.weight.ravel()
            c = c - c @ sparse.csr_array((centre.ravel(), places), (c.shape[1],) * 2)
        dense = c[:, self.dense]
        own = c[:, self.rest] @ sparse.diags_array(np.sqrt(self.rest_variances))
        if len(self.exclusive):
            dense = dense - c[:, self.exclusive] @ self.border
            own = sparse.hstack([own, c[:, self.exclusive] @ self.whitener.T], format="csr")
        return matrix(dense).times(self.root), own

    def logit_covariances(self, block: Batch) -> Array:
        """`x H^-1 x^T` for each of these rows, of shape (rows, outputs, outputs)."""
        (x,), _ = layer_inputs(self.objective.layout, [self.layer], self.vector, block)
        x = matrix(matrix(x).minus(self.offsets) if self.offsets.any() else x)
        columns, (rows, k) = self.hessian.columns, (len(block.y), self.layer.weight.shape[1])
        root = np.zeros((len(self.hessian.dense), len(self.root)))
        root[self.free[self._places[0]]] = self.root
        root = root.reshape(len(root) // k, -1)
        shared = matrix(x.columns(columns.dense)).times(root[: len(columns.dense)])
        shared = (shared + root[len(columns.dense) :].sum(axis=0)).reshape(rows, k, -1)
        own = np.zeros((rows, k, k))
        if len(self.exclusive):
            levels = matrix(x.columns(columns.exclusive)).sparse()
            inverses = (self.whitener.T @ self.whitener).tocsr()
            blocks = inverses @ np.tile(np.eye(k), (levels.shape[1], 1))
            for a in range(k):
                shared[:, a] -= matrix(levels @ self.border[a::k]).times(self.root)
                own[:, a] = matrix(levels).squared() @ blocks[a::k]
        if len(self.rest):
            rest = matrix(x.columns(columns.diagonal))
            variances = self.rest_variances.reshape(-1, k)
            means = self.centre[columns.diagonal] - self.offsets[columns.diagonal, None]
            squares = matrix(rest.squared()).times(variances) - 2 * rest.times(means * variances)
            own[:, range(k), range(k)] += squares + (means**2 * variances).sum(axis=0)
        return shared @ shared.transpose(0, 2, 1) + own
