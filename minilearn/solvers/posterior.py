"""`Posterior`: the Hessian of a linear model, and the covariances that follow from it."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import scipy

from minilearn.engine import Array, Penalty, budgets, matrix, primitives
from minilearn.engine.matrix import pair_numbers
from minilearn.solvers.factors import DAMPING, Schur, block_whitener, unit_scales
from minilearn.solvers.hessian import GeneralHessian, Hessian
from minilearn.solvers.information import Columns, Information, block_information
from minilearn.solvers.plan import FEW_PARAMETERS, Plan
from minilearn.solvers.structure import Centring


class Posterior(Hessian):
    """The Laplace approximation at `vector`: a normal distribution with covariance `(n H)^-1`.

    H is the Hessian of the mean objective, with the penalty as the prior, and n is the weight of
    all the plan's rows. The objective may be on a sample of them.

    Beyond `max_dense` parameters H is not formed, and some columns have only their diagonal. Then
    `solve` is still exact, but the covariances leave out those columns' correlations.
    """

    def _measure(self) -> None:
        objective, vector = self.objective, self.vector
        (self.layer,), _, self.link = self.plan.structure
        self.total = self.plan.rows.total
        weight, bias = self.layer.weight, self.layer.bias
        self.outputs = weight.shape[1]

        self.offsets = self.layer.offsets * self._can_centre()
        needed, room = self.free[weight].any(axis=1), self.max_dense // self.outputs - 1
        self.columns = Columns.choose(objective.rows.head.x, needed, room)
        layer = self.layer._replace(offsets=self.offsets)
        of_block = partial(block_information, self.loss, layer, vector, self.columns)
        self.information = Information(*(s / self.divisor for s in objective.rows.sum(of_block)))

        # The indices in the parameter vector of each kind of column.
        dense, self.levels, self.diagonal_only = (weight[kind].ravel() for kind in self.columns)
        self.dense = dense if bias is None else np.append(dense, bias)
        self.centring, self._centred_squares = self._centre()

    def _can_centre(self) -> bool:
        """Centred columns need a free, unpenalised bias to absorb their means."""
        weight, bias = self.layer.weight, self.layer.bias
        if bias is None or self.penalty.diagonal[bias].any():
            return False
        return bool(self.free[bias].all() or not self.free[weight[:, ~self.free[bias]]].any())

    def _centre(self) -> tuple[Centring, Array]:
        """The centring of all columns, and the centred diagonal of the diagonal-only ones.

        Centring removes a column's correlation with the bias, which the diagonal cannot show.
        """
        dense, _, _, sums, squares = self.information
        centre = np.repeat(self.offsets[:, None], self.outputs, axis=1)
        if len(self.diagonal_only) and self._can_centre():
            means = sums / unit_scales(dense.diagonal()[-self.outputs :]) ** 2
            centre[self.columns.diagonal_only] += means
            squares = squares - means * sums
        return Centring(len(self.vector), [(self.layer, centre)]), np.abs(squares).ravel()

    @cached_property
    def factor(self) -> Schur:
        """The factorisation of H over the free entries that are dense or levels."""
        ridge, k, is_free = self.penalty.diagonal, self.outputs, self.free[self.dense]
        dense, block = self.dense[is_free], self.information.dense
        block = block.copy() if is_free.all() else block.compress(is_free, 0).compress(is_free, 1)
        block.flat[:: len(block) + 1] += ridge[dense]
        if self.link is primitives.softmax and self._can_centre() and is_free[-k:].all():
            # Adding one number to all biases changes no probability, so give that move curvature.
            block[-k:, -k:] += block[-k:, -k:].trace() / k**2
        if not len(levels := self.levels):
            return Schur(dense, block, levels)
        whitener = block_whitener(self.information.level_blocks, ridge[levels], self.free[levels])
        border = self.information.border[:, np.flatnonzero(is_free)]
        return Schur(dense, block, levels, whitener, border)

    @cached_property
    def diagonal_inverse(self) -> Array:
        """1 over the diagonal of H for the free diagonal-only entries, and 0 for all others."""
        entries, inverse = self.diagonal_only, np.zeros(len(self.vector))
        diagonal = self._centred_squares + self.penalty.diagonal[entries]
        is_above_rounding = diagonal > DAMPING * np.abs(self.information.squares).ravel()
        inverse[entries] = (is_above_rounding & self.free[entries]) / unit_scales(diagonal) ** 2
        return inverse

    @property
    def is_formed(self) -> bool:
        return not self.free[self.diagonal_only].any()

    @property
    def is_singular(self) -> bool:
        return self.factor.cholesky.is_singular

    @property
    def dense_size(self) -> int:
        """The number of free entries in the dense part of H."""
        return len(self.factor.dense)

    def under(self, penalty: Penalty, free: Array | None = None) -> Self:
        """It measures again if columns that were left out are freed, or centring loses its bias."""
        other = super().under(penalty, free)
        measured = np.concatenate([self.dense, self.levels, self.diagonal_only])
        is_measured = other.free[measured].sum() == other.free.sum()
        if other is self or (is_measured and (not self.centring.shifts or other._can_centre())):
            return other
        return type(self)(other.objective, self.vector, self.plan, other.free, self.max_dense)

    def precondition(self, gradient: Array) -> Array:
        gradient = self.centring.to_centred(gradient)
        step = self.factor.solve(gradient)
        if len(self.diagonal_only):
            step += (gradient.T * self.diagonal_inverse).T
        return self.centring.to_parameters(step)

    def log_determinant(self, units: Array) -> float:
        """The log-determinant of the dense part of H, for the parameters times their `units`."""
        cholesky = self.factor.cholesky
        pivots = np.abs(cholesky.upper.diagonal()) * cholesky.scales / units[self.factor.dense]
        return float(2 * np.log(pivots).sum())

    def covariance(self, combinations: Any) -> Array:
        """The covariance matrix of `C @ parameters`, for a dense or sparse matrix C.

        In place of C, an array of indices selects single parameters.
        """
        root, *sparse_roots = self._roots(combinations)
        products = (matrix(other @ other.T).dense() for other in sparse_roots)
        return sum(products, root @ root.T) / self.total

    def variances(self, combinations: Any) -> Array:
        """The diagonal of `covariance(combinations)`, in bounded memory."""
        variances = np.zeros(combinations.shape[0])
        size = budgets.MAX_BLOCK_CELLS // (self.dense_size + 1)
        for start in range(0, len(variances), size):
            for root in self._roots(combinations[start : start + size]):
                variances[start : start + size] += (root * root).sum(axis=1)
        return variances / self.total

    def _roots(self, combinations: Any) -> list[Any]:
        """Matrices R whose products `R R^T` add up to `C H^-1 C^T`."""
        size, c = len(self.vector), combinations
        if c.ndim == 1:  # with few parameters, SciPy's overhead would outweigh the arithmetic
            c = (np.eye(size) if size <= FEW_PARAMETERS else scipy.sparse.eye_array(size).tocsr())[
                c
            ]
        if self.centring.shifts:
            c = self.centring.to_centred(c.T).T
        roots = self.factor.roots(c)
        if not self.is_formed:
            roots.append(c @ scipy.sparse.diags_array(np.sqrt(self.diagonal_inverse)))
        return roots

    def row_covariances(self, x: Any) -> Array:
        """The covariance of the scores of each row of x: (rows, outputs, outputs).

        x is the linear layer's input, and H must be formed. A row's leverage follows from this.
        """
        x = matrix(matrix(x).minus(self.offsets) if self.offsets.any() else x)
        k, factor, width = self.outputs, self.factor, len(self.columns.dense)
        dense_x = matrix(x.columns(self.columns.dense))
        if width < k * k and not len(self.levels):
            # With many outputs, it takes far less arithmetic to multiply pairs of columns first.
            columns = np.vstack([dense_x.dense().T, np.ones(x.x.shape[0])])
            first, second, table = self._inverse_by_pairs
            forms = (columns[first] * columns[second]).T @ table
            return forms.take(pair_numbers(k), 1) / self.total

        # This is `Schur.roots` for the combinations that give each row's scores.
        root = self._dense_root().reshape(len(self.dense) // k, -1)
        roots = dense_x.times(root[:width]) + root[width:].sum(axis=0)  # the bias's row, if any
        roots, of_levels = roots.reshape(len(roots), k, -1), np.zeros((len(roots), k, k))
        if len(self.levels):
            levels = matrix(x.columns(self.columns.levels)).sparse()
            identities = np.tile(np.eye(k), (levels.shape[1], 1))
            inverse_blocks = factor.whitener.T @ (factor.whitener @ identities)
            for output in range(k):
                coupled = matrix(levels @ factor.coupling[output::k])
                roots[:, output] -= coupled.times(factor.cholesky.inverse_root)
                of_levels[:, output] = matrix(levels).squared() @ inverse_blocks[output::k]
        return (roots @ roots.transpose(0, 2, 1) + of_levels) / self.total

    def _dense_root(self) -> Array:
        """The root of the dense part's inverse, with a row of zeros for each held entry."""
        root = np.zeros((len(self.dense), self.dense_size))
        root[self.free[self.dense]] = self.factor.cholesky.inverse_root
        return root

    @cached_property
    def _inverse_by_pairs(self) -> tuple[Array, Array, Array]:
        """Each pair of dense columns, and its coefficient in each pair of outputs' covariance."""
        root, k = self._dense_root(), self.outputs
        inverse = (root @ root.T).reshape(len(root) // k, k, -1, k)
        (i, j), (a, b) = np.tril_indices(len(inverse)), np.tril_indices(k)
        blocks = inverse[i, :, j] + inverse[j, :, i] * (i != j)[:, None, None]
        return i, j, blocks[:, a, b]

    def __getstate__(self) -> dict[str, Any]:
        """A posterior that is sent to Dask's workers leaves the rows behind."""
        state = vars(self) | {"factor": self.factor}
        return {name: item for name, item in state.items() if name not in ("objective", "plan")}


def hessian_class(plan: Plan) -> type[Hessian]:
    return Posterior if plan.is_linear else GeneralHessian
