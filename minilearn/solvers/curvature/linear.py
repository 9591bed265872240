"""The curvature of a linear model: a factor of the Hessian as far as there is room for one.

Columns beyond that have only their diagonal. They are centred, which makes it a far better guess.
"""

from __future__ import annotations

import copy
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from minilearn.engine.budgets import DENSE_PARAMETERS, MOST_BLOCK_CELLS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix, scipy_sparse
from minilearn.engine.primitives import softmax
from minilearn.nn.cache import cached_hessian
from minilearn.objective import Objective
from minilearn.solvers.curvature.base import DAMPING, MOST_PRODUCTS, Curvature, unit_scales
from minilearn.solvers.curvature.cholesky import PANEL
from minilearn.solvers.curvature.hessian import Columns, Hessian
from minilearn.solvers.curvature.schur import Schur
from minilearn.solvers.structure import Centring, structure_of

MOST_FACTORS = 2  # that are kept of one Hessian: a fit's, and one of a part of it


class LinearCurvature(Curvature):
    """If not `is_formed`, variances are those of the preconditioner, which leaves parts out."""

    factor: Schur
    centring: Centring
    rest_variances: Array

    def __init__(
        self, objective: Objective, vector: Array, free: Array, most_formed: int | None = None
    ) -> None:
        super().__init__(objective, vector, free, most_formed)
        (self.layer,), _, self.link = structure_of(objective)
        layer, bias = self.layer, self.layer.bias
        self.has_intercept = bias is not None and not self.penalty.diagonal[bias].any()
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
        dense, exclusive, self.rest = (layer.weight[own].ravel() for own in columns)
        self._places = dense if bias is None else np.append(dense, bias), exclusive
        self._factorise()

    def _factorise(self) -> None:
        ridge, free, bias = self.penalty.diagonal, self.free, self.layer.bias
        if (key := (ridge.tobytes(), free.tobytes())) not in (factors := self.hessian.factors):
            is_shiftable = self.has_intercept and self.link is softmax and free[bias].all()
            if len(factors) == MOST_FACTORS:
                del factors[next(iter(factors))]
            shift = self.layer.weight.shape[1] if is_shiftable else 0
            factor = Schur(self.hessian, *self._places, ridge, free, shift)
            factors[key] = factor, *self._centred_diagonal()
        self.factor, self.centring, self.rest_variances = factors[key]
        self.is_singular = self.factor.cholesky.is_singular
        self.is_formed = not free[self.rest].any()

    def _centred_diagonal(self) -> tuple[Centring, Array]:
        """The centring of all columns, and the variances of those that have only their diagonal."""
        hessian, ridge, k = self.hessian, self.penalty.diagonal, self.layer.weight.shape[1]
        centre, variances = np.repeat(self.offsets[:, None], k, axis=1), 0 * ridge
        if len(self.rest):
            totals = hessian.dense.diagonal()[-k:]
            means = hessian.sums / (unit_scales(totals) ** 2 if self.has_intercept else np.inf)
            centre[hessian.columns.diagonal] += means
            diagonal = np.abs(hessian.squares - means * hessian.sums).ravel() + ridge[self.rest]
            is_useful = diagonal > DAMPING * np.abs(hessian.squares).ravel()
            variances[self.rest] = (is_useful & self.free[self.rest]) / unit_scales(diagonal) ** 2
        return Centring([(self.layer, centre)] * bool(centre.any())), variances

    def restricted(self, free: Array) -> Self:
        return self.under(self.objective, free)

    def under(self, objective: Objective, free: Array) -> Self:
        """The same Hessian of the loss, with that objective's penalty and over these entries."""
        if np.count_nonzero(free[np.concatenate([*self._places, self.rest])]) < free.sum():
            return type(self)(objective, self.vector, free, self.most_formed)
        other = copy.copy(self)
        other.objective, other.penalty, other.free = objective, objective.penalty, free
        other._factorise()
        return other

    def _loss_product(self, directions: Array) -> Array:
        return self.objective.rows.sum(partial(self.hessian.products, directions))

    def precondition(self, gradient: Array) -> Array:
        gradient = self.centring.to_centred(gradient)
        self.factor.solve(gradient, step := gradient * self.rest_variances)
        return self.centring.to_parameters(step)

    def aliased(self, order: Array) -> Array:
        """Which entries those before them in `order`, and any that were eliminated, span."""
        return np.isin(np.arange(len(self.vector)), self.factor.spanned(order))

    def log_determinant(self, units: Array) -> float:
        """Of the dense part, with each parameter times its unit."""
        factor = self.factor.cholesky
        pivots = np.abs(factor.upper.diagonal()) * factor.scales / units[self.factor.dense]
        return float(2 * np.log(pivots).sum())

    def covariance(self, combinations: Any) -> Array:
        """`C H^-1 C^T`, for a dense or sparse matrix C whose rows combine the parameters."""
        shared, own = self._roots(combinations)
        return _square(shared, own)

    def variances(self, combinations: Any) -> Array:
        """The diagonal of that."""
        parts, size = [np.zeros(0)], MOST_BLOCK_CELLS // PANEL
        for start in range(0, combinations.shape[0], size):
            shared, own = self._reduced(combinations[start : start + size])
            squares = (root.multiply(root).sum(axis=1) for root in own)
            parts.append(sum(squares, self.factor.cholesky.variances(shared)))
        return np.concatenate(parts)

    def inverse_diagonal(self, entries: Array) -> Array:
        return self.variances(self._selecting(entries))

    def inverse_blocks(self, groups: list[Array]) -> list[Array]:
        """The square block of the inverse for each group of entries."""
        if not groups:
            return []
        shared, own = self._roots(self._selecting(np.concatenate(groups)))
        spans = [slice(*span) for span in pairwise(accumulate(map(len, groups), initial=0))]
        return [_square(shared[span], [root[span] for root in own]) for span in spans]

    def _selecting(self, entries: Array) -> Any:
        ones, starts = np.ones(len(entries)), np.arange(len(entries) + 1)
        return scipy_sparse().csr_array((ones, entries, starts), (len(entries), len(self.vector)))

    def _roots(self, combinations: Any) -> tuple[Array, list[Any]]:
        """A root of the covariance, as a dense part and any sparse ones."""
        shared, own = self._reduced(combinations)
        return matrix(shared).times(self.factor.cholesky.inverse_root), own

    def _reduced(self, combinations: Any) -> tuple[Any, list[Any]]:
        """The same, before the first is multiplied by the root of the dense part."""
        sparse = scipy_sparse()
        c = sparse.csr_array(combinations)
        for layer, centre in self.centring.centres:
            assert layer.bias is not None
            places = np.broadcast_to(layer.bias, centre.shape).ravel(), layer.weight.ravel()
            c = c - c @ sparse.csr_array((centre.ravel(), places), (c.shape[1],) * 2)
        shared, own = self.factor.reduced(c)
        if len(self.rest):
            own.append(c @ sparse.diags_array(np.sqrt(self.rest_variances)))
        return shared, own


def _square(shared: Array, own: list[Any]) -> Array:
    return sum(((root @ root.T).toarray() for root in own), shared @ shared.T)
