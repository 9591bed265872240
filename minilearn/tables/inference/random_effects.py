"""Random effects: columns with so many levels that the levels' effects keep a normal prior.

Mundlak's within-between model adds each level's means of the other columns, so that a column which
is correlated with the levels' effects is estimated from its variation within levels alone.

Merely penalising the levels would take each level's effect as known. With few rows in a level, that
makes all other estimates too small. So the effects are integrated out by the Gaussian variational
approximation: each is normal about its coefficient, with the deviation s that minimises

    E[loss] - loss + (precision * s² - log(precision * s²) - 1) / 2

The prior's precision is chosen along with s. The expectation is by Gauss-Hermite quadrature, for
one column and one direction of the logits at a time.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import brentq

from minilearn.engine import Array, Batch, Rows, in_pieces, matrix
from minilearn.tables.fitting.aliasing import GRAM_TOL
from minilearn.tables.fitting.logistic import log_probabilities, logits, probabilities, residuals
from minilearn.tables.fitting.priors.evidence import WEAKEST
from minilearn.tables.inference.complete_rows import row_counts
from minilearn.tables.reading.levels import MANY_LEVELS
from minilearn.tables.terms.category import LEVEL_SCALE

# Levels with d degrees of freedom bias the other effects by a fraction of about d / rows. That is a
# tenth of a strong effect's standard error once d is this multiple of the square root of the rows.
BIASING_DF = 0.2
MATCHED_Z = -3  # a correlation within levels that is this far below 0 shows matched sets
MAX_FACTORED = 200  # with more levels, the means are multiplied out, to keep Gram matrices small
NODE, NODE_WEIGHT = 3**0.5, 1 / 6  # of the two outer points in the Gauss-Hermite rule of three
# The deviations have converged when their relative change is below DEVIATION_TOL. That leaves noise
# in the term's value, so the fit stops at VARIATIONAL_TOL in log-likelihood, far above the noise.
DEVIATION_TOL, MAX_ROUNDS, VARIATIONAL_TOL = 2e-4, 20, 0.01


class LevelMeans(NamedTuple):
    """Mundlak's terms for one random effect.

    A pool of rare values is no real level. Each of its rows stands alone, as its own mean.
    """

    span: slice  # the levels' columns of the design matrix
    is_real: Array  # for each level: whether it has rows, and is not the pool
    constant: Array  # the other columns that are constant within every real level
    varying: Array  # the other columns that get means
    centre: Array  # their overall means
    means: Array  # each level's means of them, less the `centre`

    @staticmethod
    def of(totals: tuple[Array, ...], span: slice, has_pool: bool, columns: Array) -> LevelMeans:
        """From one random effect's `level_sums` of these `columns` of the design matrix."""
        weights, sums, squares = totals
        is_real, centre = weights > 0, sums.sum(axis=0) / weights.sum()
        means = (sums / np.where(is_real, weights, 1)[:, None] - centre) * is_real[:, None]
        is_real[-1] &= not has_pool
        real_weights, squares = weights * is_real, is_real @ squares
        is_constant = squares - real_weights @ (means + centre) ** 2 <= GRAM_TOL * squares
        between = real_weights @ (means - means[real_weights.argmax()]) ** 2
        kept = np.flatnonzero(~is_constant & (between > GRAM_TOL * squares))
        if len(kept) >= len(means) and not has_pool:  # keep a basis; the other means are aliased
            kept = np.sort(
                kept[linalg.qr(means[:, kept], mode="r", pivoting=True)[1][: len(means) - 1]]
            )
        means = np.ascontiguousarray(means[:, kept])
        parts = columns[is_constant], columns[kept], centre[kept], means
        return LevelMeans(span, is_real, *parts)

    @property
    def transform(self) -> Array:
        """`basis(x) @ transform` has the means for each row of x."""
        identity = np.eye(len(self.varying))
        if len(self.means) > MAX_FACTORED:
            return identity
        return np.vstack([self.means * self.is_real[:, None], identity])

    def basis(self, x: Any) -> list[Any]:
        """Sparse matrices, side by side: the levels and the pooled rows' cells, or the means."""
        levels = _levels(self.span, x)
        alone = np.flatnonzero(levels @ ~self.is_real)
        cells = matrix(matrix(matrix(x).take(alone)).columns(self.varying)).dense() - self.centre
        if len(self.means) <= MAX_FACTORED:
            rows = sparse.eye_array(x.shape[0], format="csr")[alone].T
            return [levels, (rows @ sparse.csr_array(cells)).tocsr()]
        means = levels @ self.means
        means[alone] = cells
        count, width = means.shape  # every cell is stored, which is quicker than finding zeros
        columns = np.tile(np.arange(width, dtype=np.int32), count)
        starts = np.arange(count + 1, dtype=np.int32) * width
        return [sparse.csr_array((means.ravel(), columns, starts), means.shape)]


def _levels(span: slice, x: Any) -> Any:
    """A random effect's indicator columns, as a sparse matrix."""
    return matrix(matrix(x).columns(np.arange(span.start, span.stop))).sparse()


def level_sums(spans: list[slice], columns: Array, numbers: int, block: Batch) -> tuple[Any, ...]:
    """For each random effect: each level's weight, and its sums of the columns and their squares.

    The first `numbers` columns of the design matrix are dense.
    """
    x, totals = matrix(block.x), []
    dense = matrix(x.columns(columns[columns < numbers])).dense()
    others = matrix(x.columns(columns[columns >= numbers])).sparse()
    powers = (dense, others), (dense**2, others**2)
    for span in spans:
        levels = (_levels(span, block.x).T * block.weights).tocsr()
        sums = (np.hstack([levels @ a, (levels @ b).toarray()]) for a, b in powers)
        totals.append((levels.sum(axis=1), *sums))
    return tuple(totals)


def with_level_means(effects: list[LevelMeans], batch: Batch) -> Batch:
    """The batch with the means of each row's levels as its last columns."""
    transform = linalg.block_diag(*(effect.transform for effect in effects))
    return batch._replace(x=matrix(batch.x).beside(partial(_bases, effects), transform))


def _bases(effects: list[LevelMeans], x: Any) -> Any:
    return sparse.hstack([part for effect in effects for part in effect.basis(x)], "csr")


def are_matched_sets(
    rows: Rows, weight_kind: str, span: slice, counts: Array, coefficients: Array
) -> bool:
    """Whether the design fixed each level's number of cases, as in a matched case-control study.

    Either all levels have the same number, or the score test of homogeneity finds a negative
    correlation within levels, in the labels and in their residuals alike. No random effect can
    describe that. `counts` are by level and class, and `coefficients` have no random effects.
    """
    counts = counts[counts.any(axis=1)]
    if len(counts) <= max(MANY_LEVELS, BIASING_DF * rows.total**0.5):
        return False
    if (counts == counts[0]).all(axis=0).any():
        return True
    sizes, p = counts.sum(axis=1, keepdims=True), counts.sum(axis=0) / counts.sum()
    by_level = np.hstack([counts - sizes * p, sizes * p * (1 - p)])
    squares = counts.sum() * np.append(p * (1 - p), (p * (1 - p)) ** 2)
    of_rows = partial(_residual_sums, weight_kind, span, coefficients)
    return _is_negative(by_level, squares) and _is_negative(*rows.sum(of_rows))


def _is_negative(by_level: Array, squares: Array) -> bool:
    """Whether residuals of one level are negatively correlated, given their `_residual_sums`."""
    score, variance = np.split(np.sum(by_level**2, axis=0) - squares, 2)
    return bool(np.any(score < MATCHED_Z * np.sqrt(2 * variance)))


def _residual_sums(
    weight_kind: str, span: slice, coefficients: Array, block: Batch
) -> tuple[Array, Array]:
    """The residuals and their variances: each level's sums, and the overall sums of squares."""
    p, counts = probabilities(block.x, coefficients), row_counts(block, weight_kind)
    values = np.hstack([residuals(p, block.y), p * (1 - p)])
    return _levels(span, block.x).T @ (values * counts[:, None]), counts @ values**2


class Solution(NamedTuple):
    """The variational term at one vector of coefficients."""

    vector: Array
    ridge: Array  # the penalty's diagonal, with the precisions that are best at that vector
    value: float
    gradient: Array


class VariationalTerm:
    """What integrating the random effects out adds to the mean objective."""

    def __init__(
        self,
        rows: Rows,
        total: float,
        spans: list[slice],
        start: Array,
        ridge: Array,
        fractions: Array,
    ) -> None:
        """`rows` may be a sample of the `total` weight. `fractions` are those of the classes.

        Of `spans`, it keeps the random effects that would visibly bias the other estimates.
        """
        self.rows, self.total, self.outputs = rows, total, start.shape[1]
        self.directions = np.ones((1, 1))
        if len(fractions) > 2:  # the first eigenvector moves all logits alike, to no effect
            covariance = np.diag(fractions) - np.outer(fractions, fractions)
            self.directions = np.linalg.eigh(covariance)[1].T[1:]
        self.precisions: Array = ridge.reshape(-1, self.outputs) * total
        curvatures = rows.sum(partial(_curvatures, start, self.directions)) * total / rows.total
        posterior = curvatures + self.precisions[:-1, :1]
        deviations = np.where(posterior > 0, posterior, 1) ** -0.5
        df = curvatures * deviations**2
        self.spans = [span for span in spans if df[span].sum() > BIASING_DF * total**0.5]
        # By column, random effect and direction. Each solution starts from the previous one.
        self.deviations: Array = np.zeros((len(deviations), len(self.spans), len(self.directions)))
        for i, span in enumerate(self.spans):
            self.deviations[span, i] = deviations[span]
        self._latest: Solution | None = None

    def at(self, vector: Array) -> Solution:
        if not (self._latest and np.array_equal(self._latest.vector, vector)):
            self._latest = self._solve(vector)
        return self._latest

    def _solve(self, vector: Array) -> Solution:
        """Update the levels' deviations and their priors' precisions in turn."""
        rows, coefficients, updated = self.rows, vector.reshape(-1, self.outputs), self.deviations
        precisions, cells = self.precisions.copy(), updated[0].size + self.outputs
        for _ in range(MAX_ROUNDS):
            deviations, updated = updated, np.zeros_like(updated)
            of_rows = partial(_added_loss, coefficients, deviations, self.directions)
            loss, gradient, slopes = rows.sum(partial(in_pieces, of_rows, cells))
            for i, span in enumerate(self.spans):
                current = deviations[span, i]
                curvatures = self.total / rows.total * slopes[span, i].clip(0) / current
                squares, largest = np.sum(coefficients[span] ** 2), self.precisions[span][0, 0]
                precisions[span] = precision = _best_precision(curvatures, squares, largest)
                # A wide deviation raises its own curvature, so a whole step would overshoot.
                target = (curvatures + precision) ** -0.5
                damping = 1 + NODE * current * curvatures * target**2 / 2
                updated[span, i] = current * (target / current) ** (1 / damping)
            if np.allclose(updated, deviations, DEVIATION_TOL, 0):
                self.deviations = updated
                break
        ratios = (precisions[:-1, :1, None] * deviations**2)[deviations > 0]
        added = (precisions - self.precisions).ravel() / self.total
        priors = np.sum(added * vector**2) + np.sum(ratios - np.log(ratios) - 1) / self.total
        value, gradient = loss / rows.total + priors / 2, gradient.ravel() / rows.total
        return Solution(vector, precisions.ravel() / self.total, value, gradient + added * vector)

    def value(self, vector: Array) -> float:
        return self.at(vector).value

    def gradient(self, vector: Array) -> Array:
        return self.at(vector).gradient


def _best_precision(curvatures: Array, squares: float, largest: float) -> float:
    """Solve MacKay's condition: precision * sum of squared effects = effective degrees of freedom.

    The condition ignores the uncertainty of the other coefficients, which overstates the precision.
    The classifier's own precision allows for that uncertainty, so it is the upper limit.
    """

    def excess(precision: float) -> float:
        return precision * squares - np.sum(curvatures / (curvatures + precision))

    smallest = WEAKEST * LEVEL_SCALE**2
    if not excess(largest) > 0:
        return largest
    return brentq(excess, smallest, largest) if excess(smallest) < 0 else min(smallest, largest)


def _curvatures(coefficients: Array, directions: Array, block: Batch) -> Array:
    """For each indicator column, the loss's curvature along each direction, summed over rows."""
    p = probabilities(block.x, coefficients)
    curvatures = (p @ (directions**2).T - (p @ directions.T) ** 2) * block.weights[:, None]
    return matrix(block.x).transposed_times(curvatures).clip(0)


def _added_loss(
    coefficients: Array, deviations: Array, directions: Array, block: Batch
) -> tuple[float, Array, Array]:
    """The sum of `E[loss] - loss`, and its gradients by the coefficients and by the deviations."""
    x, weights = matrix(block.x), NODE_WEIGHT * block.weights[:, None]
    z = logits(block.x, coefficients)
    distances = NODE * x.times(deviations.reshape(len(deviations), -1))
    middle, p = _log_normaliser(z)
    added, by_logit, by_distance = np.zeros_like(middle), np.zeros_like(z), np.empty_like(distances)
    for i, distance in enumerate(distances.T):
        direction = directions[i % len(directions)]
        move = np.outer(direction, distance).T
        (above, p_above), (below, p_below) = _log_normaliser(z + move), _log_normaliser(z - move)
        added += above + below - 2 * middle
        by_logit += p_above + p_below - 2 * p
        by_distance[:, i] = (p_above - p_below) @ direction
    by_logit *= weights
    gradient = np.vstack([x.transposed_times(by_logit), by_logit.sum(axis=0)])
    slopes = x.transposed_times(NODE * weights * by_distance).reshape(deviations.shape)
    return float(weights[:, 0] @ added), gradient, slopes


def _log_normaliser(z: Array) -> tuple[Array, Array]:
    """The loss without the label's part, which is linear in z, and the gradient of that."""
    log_p = log_probabilities(z)
    return (z[:, -1] - log_p[:, -1]), np.exp(log_p[:, -z.shape[1] :])
