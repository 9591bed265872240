"""The covariances that outlive the rows, for the intervals of effects and predictions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse

from minilearn.engine import Array, budgets
from minilearn.solvers import Posterior
from minilearn.tables.fitting.fit import Fit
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
    covariance: Array  # of the `dense` coefficients, and then of parameters that levels share
    dense: Array
    levels: Array
    slopes: Array  # of each of the `levels` on the parameters of `covariance`
    residual_variances: Array  # for each of the `levels`
    is_random: Array  # for each of the `levels`: whether it belongs to a random effect

    @staticmethod
    def of(known: Uncertainty, has_rows: Array) -> JointEstimate | None:
        """None if it would take too much memory."""
        model, posterior, count = known.model, known.model.posterior, known.contrasts.shape[1]
        size, added = len(has_rows), posterior.added / model.rows.total**0.5
        is_level, identity = known.is_large | model.is_level, sparse.eye_array(len(model.is_free))
        dense = np.append(np.flatnonzero((model.is_free & ~is_level)[:size]), len(is_level) - 1)
        levels = np.flatnonzero(is_level)
        if len(levels) * count * (len(dense) * count + added.shape[1]) > budgets.MEMORY_CELLS:
            return None
        of_dense, of_levels = (known.of_contrasts(identity.tocsr()[c]) for c in (dense, levels))
        covariance = (known.sandwich or posterior).covariance(of_dense)
        slopes, residual_variances = np.zeros((0, len(covariance))), np.zeros(0)
        if len(levels):
            with_dense = posterior.solve(of_dense.T.toarray()) / model.rows.total
            among, between = of_dense @ with_dense, of_levels @ with_dense
            slopes = np.linalg.solve(among, between.T).T
            # Mundlak's means correlate the levels, as do a few standard normal terms in common.
            of_added = of_dense @ added
            left = np.eye(added.shape[1]) - of_added.T @ np.linalg.solve(among, of_added)
            shared = (of_levels @ added - slopes @ of_added) @ np.linalg.inv(
                np.linalg.cholesky(left).T
            )
            explained = np.sum(slopes * between, axis=1) + np.sum(shared**2, axis=1)
            residual_variances = (posterior.variances(of_levels) - explained).clip(0)
            slopes = np.hstack([slopes, shared])
            covariance = linalg.block_diag(covariance, np.eye(added.shape[1]))
        return JointEstimate(
            model.coefficients[[*range(size), -1]] @ known.contrasts,
            has_rows,
            covariance,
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
