"""The covariances that outlive the rows, for the intervals of effects and predictions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array, budgets
from minilearn.solvers import Posterior
from minilearn.tables.fitting.fitted import Fit
from minilearn.tables.inference.complete_rows import RowCounts
from minilearn.tables.inference.uncertainty import MAX_JOINT, Uncertainty


@dataclass
class JointEstimate:
    """The summary's coefficients for the design matrix, with their joint normal distribution.

    Indices count along `coefficients.ravel()`. A matrix for thousands of levels would be too large,
    so levels are stored as a regression on the other parameters, with independent residuals. That
    is exact for two classes and one column of such levels.
    """

    coefficients: Array  # a row for each column and the bias, and a column for each contrast
    has_rows: Array  # for each column: False for indicators, and for levels without complete rows
    covariance: Array  # of the `dense` coefficients, and then of those of the level means
    dense: Array
    levels: Array
    slopes: Array  # of each of the `levels` on the parameters of `covariance`
    residual_variances: Array  # for each of the `levels`
    is_random: Array  # for each of the `levels`: whether it belongs to a random effect

    @staticmethod
    def of(known: Uncertainty, counts: RowCounts) -> JointEstimate | None:
        """None if it would take too much memory."""
        model, size, count = known.model, known.fit.encoding.size, known.contrasts.shape[1]
        is_level, means = known.is_large | model.is_level, np.arange(size, known.size - 1)
        dense = np.append(np.flatnonzero((known.is_free & ~is_level)[:size]), known.size - 1)
        kept, levels = np.append(dense, means[known.is_free[means]]), np.flatnonzero(is_level)
        if len(levels) * len(kept) * count**2 > budgets.MEMORY_CELLS:
            return None
        # A level's whole effect includes what the level means add.
        identity = sparse.eye_array(known.size, format="csr")
        totals = identity
        for effect, columns in zip(model.random_effects, known.mean_columns()):
            added = sparse.csr_array(effect.means) @ identity[columns]
            totals = totals + identity[effect.span].T @ added
        coefficients = np.delete(totals @ model.coefficients @ known.contrasts, means, axis=0)

        of_kept, of_levels = known.of_contrasts(identity[kept]), known.of_contrasts(totals[levels])
        slopes, residual_variances = np.zeros((0, of_kept.shape[0])), np.zeros(0)
        if len(levels):
            with_kept = model.posterior.solve(of_kept.T.toarray()) / model.rows.total
            between = of_levels @ with_kept
            slopes = np.linalg.solve(of_kept @ with_kept, between.T).T
            explained = np.sum(slopes * between, axis=1)
            residual_variances = (model.posterior.variances(of_levels) - explained).clip(0)

        has_rows = known.is_free[:size] | counts.column_sums.any(axis=1)
        has_rows[[c for c, parts in model.aliased.items() if c < size and len(parts) > 1]] = True
        return JointEstimate(
            coefficients,
            has_rows,
            known.covariance(of_kept),
            _indices(np.minimum(dense, size), count),
            _indices(levels, count),
            slopes,
            residual_variances,
            model.is_level[levels].repeat(count),
        )

    def variances(self, combinations: Any, centre: Array | None = None) -> Array:
        """The variance of each entry of `(combinations - centre) @ coefficients.ravel()`.

        The matrix may be sparse. `centre` is given apart, because subtracting it would fill that.
        """
        combinations = sparse.csr_array(combinations)
        centre = np.zeros(self.coefficients.size) if centre is None else centre
        loadings = (combinations @ self._loadings).toarray() - centre @ self._loadings
        levels, middle = combinations[:, self.levels], centre[self.levels]
        residual = self.residual_variances
        of_levels = levels.power(2) @ residual - 2 * levels @ (middle * residual)
        shared = np.sum(loadings @ self.covariance * loadings, axis=1)
        return (shared + of_levels + middle**2 @ residual).clip(0)

    @cached_property
    def _loadings(self) -> Any:
        """Every coefficient as a linear function of the parameters of `covariance`."""
        identity = sparse.eye_array(self.coefficients.size, format="csc")
        direct = identity[:, self.dense] @ sparse.eye_array(len(self.dense), len(self.covariance))
        return (direct + identity[:, self.levels] @ sparse.csr_array(self.slopes)).tocsr()


def _indices(columns: Array, contrasts: int) -> Array:
    return (columns[:, None] * contrasts + np.arange(contrasts)).ravel()


@dataclass
class ModelPosterior:
    """The penalised model's covariance within each effect, for when the summary has no estimates.

    The first axis of each array is over the contrasts.
    """

    variances: Array  # by column, or NaN if unknown; for many levels, those about their average
    covariances: dict[int, Array]  # for each effect that has several coefficients, but not many

    @staticmethod
    def of(fit: Fit) -> ModelPosterior:
        encoding, contrasts, plan = fit.encoding, fit.contrasts.matrix.T, fit.plan
        variances = np.full((len(contrasts), encoding.size), np.nan)
        covariances: dict[int, Array] = {}
        posterior = Posterior(plan.sampled(fit.objective), fit.coefficients.ravel(), plan)
        if not posterior.is_formed or fit.history.stop_reason == "separable":
            return ModelPosterior(variances, covariances)
        identity, sizes = sparse.eye_array(encoding.size + 1).tocsr(), np.bincount(encoding.sources)
        by_contrast = [sparse.kron(identity, contrast[None], "csr") for contrast in contrasts]
        variances[:] = [posterior.variances(rows[:-1]) for rows in by_contrast]
        for effect in np.flatnonzero(sizes > 1).tolist():
            columns = np.flatnonzero(encoding.sources == effect)
            selections, means = [rows[columns] for rows in by_contrast], encoding.means[columns]
            if len(columns) <= MAX_JOINT:
                covariances[effect] = np.stack([posterior.covariance(rows) for rows in selections])
                continue
            for contrast, rows in enumerate(selections):
                with_mean = rows @ posterior.solve(means @ rows) / plan.rows.total
                variances[contrast, columns] += means @ with_mean - 2 * with_mean
        return ModelPosterior(variances, covariances)

    def effect_variances(
        self, effect: int, contrast: int, columns: Array, design: Any, means: Array
    ) -> Any:
        """The variance of an effect at each row of `design`, less its value at `means`."""
        if effect in self.covariances:
            centred = design.toarray() - means
            return np.abs(np.sum(centred @ self.covariances[effect][contrast] * centred, axis=1))
        variances = np.abs(self.variances[contrast, columns])
        if len(columns) == 1:
            return (design.toarray()[:, 0] - means) ** 2 * variances
        return design @ variances if design.shape[0] == len(columns) else np.nan
