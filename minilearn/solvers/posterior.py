"""`Posterior`: the Hessian `X^T diag(h) X` of a linear model, and the covariances from it.

h is the second derivative of each row's loss by its scores, and comes from autograd. A model with k
outputs has k weights for each column of X, and these are next to each other in the matrix.
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from minilearn.engine import Array, Batch, Matrix, Output, Penalty, budgets, matrix, primitives
from minilearn.engine.autodiff import hvp
from minilearn.engine.matrix import Sparse, pair_numbers
from minilearn.solvers.factors import DAMPING, Schur, block_whitener, unit_scales
from minilearn.solvers.hessian import ROUNDING, GeneralHessian, Hessian
from minilearn.solvers.plan import FEW_PARAMETERS, Plan
from minilearn.solvers.structure import BlockLoss, Centring, InputLayer


class Posterior(Hessian):
    """The Laplace approximation at `vector`: a normal distribution with covariance `(n H)^-1`.

    H is the Hessian of the mean objective, with the penalty as the prior, and n is the weight of
    all the plan's rows. The objective may be on a sample of them.

    Beyond `max_dense` parameters H is not formed, and some columns have only their diagonal. Then
    `solve` is still exact, but the covariances leave out those columns' correlations.
    """

    def _measure(self) -> None:
        objective, rows = self.objective, self.objective.rows
        self.layer, self.total = self.plan.input_layers[0], self.plan.rows.total
        weight, bias = self.layer.weight, self.layer.bias
        k = self.outputs = weight.shape[1]
        self.offsets = self.layer.offsets * self._can_centre()
        needed = self.free[weight].any(axis=1)
        self.columns = Columns.choose(rows.head.x, needed, self.max_dense // k - 1)
        # The indices in the parameter vector of each kind of column.
        dense, self.levels, self.diagonal_only = (weight[kind].ravel() for kind in self.columns)
        self.dense = dense if bias is None else np.append(dense, bias)

        layer = self.layer._replace(offsets=self.offsets)
        of_block = partial(_block_parts, BlockLoss.of(objective), layer, self.vector, self.columns)
        divisor = rows.divisor(objective.loss.class_weights)
        parts = [part / divisor for part in rows.sum(of_block)]
        self.dense_block, self.level_blocks, self.border, sums, self.squares = parts

        # Centring removes a column's correlation with the bias, which its diagonal cannot show.
        centre, self.centred_squares = np.repeat(self.offsets[:, None], k, axis=1), self.squares
        if len(self.diagonal_only) and self._can_centre():
            means = sums / unit_scales(self.dense_block.diagonal()[-k:]) ** 2
            centre[self.columns.diagonal_only] += means
            self.centred_squares = self.squares - means * sums
        self.centring = Centring(len(self.vector), [(self.layer, centre)])

    def _can_centre(self) -> bool:
        """Centred columns need a free, unpenalised bias to absorb their means."""
        weight, bias = self.layer.weight, self.layer.bias
        if bias is None or self.penalty.diagonal[bias].any():
            return False
        return bool(self.free[bias].all() or not self.free[weight[:, ~self.free[bias]]].any())

    @cached_property
    def factor(self) -> Schur:
        """The factorisation of H over the free entries that are dense or levels."""
        ridge, k, is_free = self.penalty.diagonal, self.outputs, self.free[self.dense]
        dense, block = self.dense[is_free], self.dense_block
        block = block.copy() if is_free.all() else block.compress(is_free, 0).compress(is_free, 1)
        block.flat[:: len(block) + 1] += ridge[dense]
        if self.plan.link is primitives.softmax and self._can_centre() and is_free[-k:].all():
            # Adding one number to all biases changes no probability, so give that move curvature.
            block[-k:, -k:] += block[-k:, -k:].trace() / k**2
        if not len(levels := self.levels):
            return Schur(dense, block, levels)
        whitener = block_whitener(self.level_blocks, ridge[levels], self.free[levels])
        border = self.border[:, np.flatnonzero(is_free)]
        return Schur(dense, block, levels, whitener, border)

    @cached_property
    def diagonal_inverse(self) -> Array:
        """1 over the diagonal of H for the free diagonal-only entries, and 0 for all others."""
        entries, inverse = self.diagonal_only, np.zeros(len(self.vector))
        diagonal = np.abs(self.centred_squares).ravel() + self.penalty.diagonal[entries]
        is_above_rounding = diagonal > DAMPING * np.abs(self.squares).ravel()
        inverse[entries] = (is_above_rounding & self.free[entries]) / unit_scales(diagonal) ** 2
        return inverse

    @property
    def is_formed(self) -> bool:
        return not self.free[self.diagonal_only].any()

    @property
    def is_exact(self) -> bool:
        return self.is_formed and not self.factor.cholesky.is_singular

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
        if combinations.ndim == 1:
            combinations = scipy.sparse.eye_array(len(self.vector), format="csr")[combinations]
        c = self.centring.to_centred(combinations.T).T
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
        state = vars(self) | {"factor": self.factor, "traces": None}
        return {name: item for name, item in state.items() if name not in ("objective", "plan")}


def hessian_class(plan: Plan) -> type[Hessian]:
    return Posterior if plan.is_linear else GeneralHessian


class Columns(NamedTuple):
    """The columns of X, by how much of the matrix is measured for them. The bias is dense."""

    dense: Array  # their whole block is measured
    levels: Array  # the indicators of one category: no row has two, so their block is diagonal
    diagonal_only: Array  # there was no room for more than their diagonal

    @staticmethod
    def choose(x: Any, needed: Array, max_dense: int) -> Columns:
        """With at most `max_dense` dense columns: all of x if they fit, or else the needed ones."""
        categories = [levels for levels in matrix(x).exclusive if needed[levels].any()]
        categories.sort(key=len)
        remaining, levels = np.ones_like(needed), np.zeros(0, int)
        if categories and len(categories[-1]) > FEW_PARAMETERS and max_dense >= 0:
            levels = categories.pop()
            remaining[levels] = False
        if remaining.sum() > max_dense:
            remaining &= needed

        # Other categories lose their dense blocks, largest first, until the rest fits.
        dense = remaining.copy()
        while dense.sum() > max_dense and categories:
            dense[categories.pop()] = False
        dense &= dense.sum() <= max_dense
        return Columns(np.flatnonzero(dense), levels, np.flatnonzero(remaining & ~dense))


def _block_parts(
    loss: BlockLoss, layer: InputLayer, vector: Array, columns: Columns, block: Batch
) -> tuple[Any, ...]:
    """The parts of the Hessian, summed over one block, with the layer's offsets taken off X.

    They are the dense block, each level's k x k block, the sparse border between those two, and
    `X^T h` and `(X²)^T h` for the diagonal-only columns.
    """
    (scores, link), calls = loss.forward(block, loss.layout.split(vector))
    times_h = hvp(lambda arrays: loss.total(block, Output(arrays[0], link)), [scores])
    x = matrix(calls[layer.call].input)
    x = matrix(x.minus(layer.offsets)) if layer.offsets.any() else x
    dense_x, (count, k) = matrix(x.columns(columns.dense)), scores.shape

    # h has a k x k block for each row. As many outputs as fit in memory share one pass over x.
    grams, h_diagonal, whole_h = [], np.empty((count, k), order="F"), []
    group_size = max(1, budgets.MEMORY_CELLS // (count * k)) if len(columns.dense) else 1
    for first in range(0, k, group_size):
        lower_triangle = []
        for output in range(first, min(first + group_size, k)):
            h = _curvatures(times_h, Output(scores, link), output, block.weights)
            lower_triangle.append(h.T[: output + 1])
            h_diagonal[:, output] = h[:, output]
            if len(columns.levels):
                whole_h.append(h)
        grams.append(_grams_with_bias(dense_x, np.concatenate(lower_triangle).T))
    by_outputs = grams[0][None] if k == 1 else np.concatenate(grams)[pair_numbers(k)]
    size = len(columns.dense) + (layer.bias is not None)
    dense = by_outputs.transpose(2, 0, 3, 1)[:size, :, :size].reshape(size * k, size * k)

    level_blocks, border = np.zeros((0, k, k)), 0.0
    if len(columns.levels):
        levels = Sparse(matrix(x.columns(columns.levels)).sparse())
        level_blocks, border = _level_parts(levels, dense_x, np.stack(whole_h, 1))
        border = border[:, : size * k]
    sums = squares = np.zeros((0, k))
    if len(columns.diagonal_only):
        others = matrix(x.columns(columns.diagonal_only))
        sums = others.transposed_times(h_diagonal)
        squares = matrix(others.squared()).transposed_times(h_diagonal)
    return dense, level_blocks, border, sums, squares


def _curvatures(times_h: Any, scores: Output, output: int, weights: Array) -> Array:
    """One output's column of every row's block of h. Rows are independent, so it is one product."""
    direction = np.zeros_like(scores.values)
    direction[:, output] = 1
    (h,) = times_h(direction)
    # Curvature this small ends within a step, yet a huge cell would let it hide a column.
    is_flat = np.abs(h[:, output]) < ROUNDING * weights
    h[is_flat] = 0
    if scores.link is primitives.softmax:
        # A softmax rounds a probability near 1, and with it that class's slope and curvature.
        # Curvature of the size of that error keeps Newton's step from following the error far away.
        h[:, output] += ROUNDING * weights * ~is_flat
    return h


def _grams_with_bias(x: Matrix, h: Array) -> Array:
    """The Gram matrix of x and a column of ones, weighted by each column of h in turn."""
    size = x.x.shape[1] + 1
    grams = np.empty((h.shape[1], size, size))
    if size > 1:
        grams[:, :-1, :-1] = x.gram(h)
        grams[:, -1, :-1] = grams[:, :-1, -1] = x.transposed_times(h).T
    grams[:, -1, -1] = h.sum(axis=0)
    return grams


def _level_parts(levels: Sparse, dense_x: Matrix, h: Array) -> tuple[Array, Any]:
    """Each level's block, and the border of the levels with the dense columns and the bias."""
    sparse, (count, k, _) = scipy.sparse, h.shape
    h = h.reshape(count, k * k)
    blocks = (levels.squared().T @ h).reshape(-1, k, k)
    ones = sparse.csr_array(np.ones((count, 1)))
    others = sparse.hstack([dense_x.sparse(), ones], format="csr")
    borders = [levels.weighted(weights).T.tocsr() @ others for weights in h.T]
    if k == 1:
        return blocks, borders[0]
    # Interleave the k x k borders, so that the weights of one column are next to each other.
    cells = (sparse.coo_array(([1.0], ([a], [b])), (k, k)) for a, b in np.ndindex(k, k))
    return blocks, sum(sparse.kron(border, cell, "csr") for border, cell in zip(borders, cells))
