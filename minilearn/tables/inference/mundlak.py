"""Mundlak's within-between model: a level's effect may depend on its means of the other columns.

A column that is correlated with the levels' effects is then estimated from its variation within
levels alone. The textbook adds the means M to the design matrix. It is the same model, and much
quicker, to make them the prior mean of the levels' effects: `b ~ N(M g, s²)`, with g unknown.
Integrating g out leaves the usual ridge on b, except that it all but vanishes along M's columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from minilearn.engine import Array, Batch, Encoded, Rows, matrix
from minilearn.solvers import Posterior
from minilearn.tables.fitting.aliasing import GRAM_TOL
from minilearn.tables.fitting.evidence import WEAKEST
from minilearn.tables.fitting.logistic import contrast_matrix
from minilearn.tables.terms.kinds import LEVEL_SCALE

WEAKEST_PRECISION = WEAKEST * LEVEL_SCALE**2  # of the prior on a level's effect


class RandomEffect(NamedTuple):
    """A column whose levels keep a prior. Its last level may be a pool of rare values."""

    span: slice  # the levels' columns of the design matrix
    has_pool: bool

    def indicators(self, x: Any) -> Any:
        """Its columns of the design matrix x, as a sparse matrix."""
        return matrix(matrix(x).columns(np.arange(self.span.start, self.span.stop))).sparse()

    def is_pooled(self, x: Any) -> Array:
        if not self.has_pool:
            return np.zeros(x.shape[0], bool)
        return matrix(matrix(x).columns(np.array([self.span.stop - 1]))).dense()[:, 0] > 0


class LevelMeans(NamedTuple):
    """How the unpenalised columns of the design matrix go with one random effect's levels."""

    effect: RandomEffect
    levels: int  # those that have rows
    constant: Array  # the columns that are constant within every level but the pool
    varying: Array  # the other columns
    basis: Array  # of the levels' effects that the means of the `varying` columns can explain

    @staticmethod
    def of(effect: RandomEffect, columns: Array, totals: tuple[Array, ...]) -> LevelMeans:
        """From the effect's `_level_sums` of these columns."""
        weights, sums, squares = totals
        is_real = weights > 0
        is_real[-1] &= not effect.has_pool
        sizes, sums = weights[is_real], sums[is_real]
        means = sums / sizes[:, None]
        varies = squares - sizes @ means**2 > GRAM_TOL * squares
        means = means[:, varies] - sums[:, varies].sum(axis=0) / sizes.sum()
        # Standardise the means, and keep their principal components that exceed rounding.
        means /= np.sqrt(squares[varies] / weights.sum() * len(means))
        values, vectors = np.linalg.eigh(means.T @ means)
        kept = values > GRAM_TOL
        basis = np.zeros((len(weights), kept.sum() + effect.has_pool))
        basis[is_real, : kept.sum()] = means @ vectors[:, kept]
        if effect.has_pool:  # its effect is not drawn from the distribution of single levels
            basis[-1, -1] = 1
        levels = int(np.sum(weights > 0))
        return LevelMeans(effect, levels, columns[~varies], columns[varies], basis)

    def relief(self, posterior: Posterior) -> Array:
        """The directions K of the levels' effects along which Mundlak's prior lifts the ridge.

        That prior's Hessian is `ridge * (I - K K^T)`. Each standardised mean keeps the weakest
        prior, in case the means separate the classes.
        """
        ridge = posterior.penalty.diagonal[self.effect.span.start * posterior.outputs]
        remaining = min(WEAKEST_PRECISION / (ridge * posterior.total), 1) / len(self.basis)
        return self.entries(posterior) * np.sqrt(1 - remaining)

    def entries(self, posterior: Posterior) -> Array:
        """Each column of `basis` as a vector of parameters, for each orthonormal contrast."""
        span, outputs = self.effect.span, posterior.outputs
        vectors = np.kron(self.basis, np.linalg.qr(contrast_matrix(outputs))[0])
        before, after = span.start * outputs, len(posterior.vector) - span.stop * outputs
        return np.pad(vectors, [(before, after), (0, 0)])


def without_aliased(means: list[LevelMeans], posterior: Posterior) -> Iterator[LevelMeans]:
    """Each with an orthonormal basis of only the effects that no earlier term can take over.

    The means of age are aliased, for example, if a column for the visit explains its changes.
    """
    added = np.zeros((len(posterior.vector), 0))  # what earlier means add, as in `MundlakPosterior`
    contrasts = max(1, posterior.outputs - 1)
    for of_effect in means:
        if (basis := of_effect.basis).size:
            entries = of_effect.entries(posterior)[:, ::contrasts]  # of the first contrast
            solved = posterior.solve(entries) + added @ (added.T @ entries)
            variances, vectors = linalg.eigh(entries.T @ solved, basis.T @ basis)
            ridge = posterior.penalty.diagonal[of_effect.effect.span.start * posterior.outputs]
            aliased = vectors[:, 1 / variances - ridge < GRAM_TOL * (1 + ridge)]
            # Keep the combinations of means that give no weight to the aliased ones.
            kept = np.linalg.qr(vectors.T @ aliased, "complete")[0][:, aliased.shape[1] :]
            factor = np.linalg.cholesky(kept.T * (1 / ridge - variances) @ kept)
            added = np.hstack([added, solved @ (vectors @ kept @ np.linalg.inv(factor).T)])
            basis = basis @ (vectors @ kept)
        yield of_effect._replace(basis=basis)


def level_means(rows: Rows, effects: list[RandomEffect], columns: Array) -> list[LevelMeans]:
    """For these `columns` of the design matrix."""
    totals = rows.sum(partial(_level_sums, effects, columns))
    return [LevelMeans.of(effect, columns, sums) for effect, sums in zip(effects, totals)]


def _level_sums(effects: list[RandomEffect], columns: Array, block: Batch) -> tuple[Any, ...]:
    """For each effect: each level's weight and sums, and the sums of squares outside the pool."""
    x, totals = matrix(block.x), []
    is_dense = columns < (x.numbers if isinstance(x, Encoded) else block.x).shape[1]
    dense = matrix(x.columns(columns[is_dense])).dense()
    others = matrix(x.columns(columns[~is_dense])).sparse()
    for effect in effects:
        levels = (effect.indicators(block.x).T * block.weights).tocsr()
        sums = np.hstack([levels @ dense, (levels @ others).toarray()])
        weights = block.weights * ~effect.is_pooled(block.x)
        squares = np.append(weights @ dense**2, weights @ others**2)
        totals.append((levels.sum(axis=1), sums, squares))
    return tuple(totals)


def with_means(means: Sequence[LevelMeans], batch: Batch) -> Batch:
    """The batch with the means of each row's levels as its first columns, as in the textbook."""

    def columns(x: Any) -> Array:
        return np.hstack([each.effect.indicators(x) @ each.basis for each in means])

    if isinstance(batch.x, Encoded):
        return batch._replace(x=batch.x.after(columns))
    return batch._replace(x=np.hstack([columns(batch.x), batch.x]))


def with_pool_slopes(means: list[LevelMeans], batch: Batch) -> Batch:
    """The batch with a copy of the varying columns for each pool, which is 0 in all other rows.

    A pooled row is in effect a level by itself, so it says nothing about slopes within levels.
    """
    if isinstance(batch.x, Encoded):
        return batch._replace(x=batch.x.with_columns(partial(_pooled_cells, means)))
    return batch._replace(x=np.hstack([batch.x, _pooled_cells(means, batch.x).toarray()]))


def _pooled_cells(means: list[LevelMeans], x: Any) -> Any:
    parts = []
    for of_effect in means:
        pooled = np.flatnonzero(of_effect.effect.is_pooled(x))
        cells = matrix(matrix(matrix(x).take(pooled)).columns(of_effect.varying)).sparse()
        parts.append(sparse.eye_array(x.shape[0], format="csr")[pooled].T @ cells)
    return sparse.hstack(parts, "csr")


class AddedTerm:
    """A term of the objective. Its `evaluate(vector)` sets its `value` and `gradient`."""

    evaluate: Any
    vector: Any = None

    def at(self, vector: Array) -> Self:
        """The solver asks for the value and then the gradient, so the latest point is kept."""
        if not np.array_equal(self.vector, vector):
            self.evaluate(vector)
            self.vector = vector
        return self


@dataclass
class AddedTerms:
    """The function of a `Penalty`: the sum of `terms`, less `|mundlak_root^T v|² / 2`."""

    terms: list[Any]  # `product` leaves out their curvature, which BFGS updates learn
    mundlak_root: Array

    def value(self, vector: Array) -> float:
        relieved = np.sum((vector @ self.mundlak_root) ** 2) / 2
        return sum(term.at(vector).value for term in self.terms) - relieved

    def gradient(self, vector: Array) -> Array:
        return sum(term.at(vector).gradient for term in self.terms) + self.product(vector, vector)

    def product(self, vector: Array, directions: Array) -> Array:
        return -self.mundlak_root @ (self.mundlak_root.T @ directions)


class MundlakPosterior(Posterior):
    """The posterior under `AddedTerms`. Woodbury's identity adds `W W^T` to the inverse Hessian."""

    @property
    def mundlak_root(self) -> Array:
        """The R for which the prior's precision is the ridge less `R R^T`."""
        if isinstance(self.penalty.function, AddedTerms):
            return self.penalty.function.mundlak_root
        return np.zeros((len(self.vector), 0))

    @cached_property
    def added(self) -> Array:
        """The matrix W."""
        if not self.mundlak_root.size:
            return self.mundlak_root
        solved = super().precondition(self.mundlak_root)
        capacitance = np.eye(solved.shape[1]) - self.mundlak_root.T @ solved
        return solved @ np.linalg.inv(np.linalg.cholesky(capacitance)).T

    def precondition(self, gradient: Array) -> Array:
        return super().precondition(gradient) + self.added @ (self.added.T @ gradient)

    def covariance(self, combinations: Any) -> Array:
        added = combinations @ self.added
        return super().covariance(combinations) + added @ added.T / self.total

    def variances(self, combinations: Any) -> Array:
        added = combinations @ self.added
        return super().variances(combinations) + np.sum(added**2, axis=1) / self.total

    def prior_times(self, directions: Array) -> Array:
        """The prior's precision matrix times each column of `directions`."""
        return self.total * self.penalty.product(self.vector, directions)

    def without_means(self, combinations: Any, estimate: Array) -> tuple[Array, Array]:
        """The combinations' estimates and variances under the plain ridge, by one Newton step."""
        root = self.mundlak_root
        estimate = estimate - super().precondition(root @ (estimate @ root))
        return combinations @ estimate, super().variances(combinations)
