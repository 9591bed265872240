"""Regressors that keep missing values from biasing the other terms.

Where a confounder is missing, its mean adjusts for nothing, and the columns that go with it take
over its effect. So those rows get its expected value, given the cells that they do have, as one
more regressor. That has a slope of its own, since a guess says less than a measurement.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.checks import Array
from minilearn.data.budgets import MEMORY_CELLS, PILOT_ROWS
from minilearn.data.encoded import Encoded
from minilearn.data.matrix import is_sparse, matrix
from minilearn.data.rows import Batch, Rows
from minilearn.objective.sampling import SAVING
from minilearn.tables.columns.levels import MISSING
from minilearn.tables.encoding import Encoding
from minilearn.tables.terms import Indicator

# Of the EM algorithm. What it has not reached by then is mostly a factor, which the slope takes up.
ROUNDS = 6
RIDGE = 1e-3  # added to the diagonal of the correlations, which lets collinear columns through


def gap_markers(encoding: Encoding) -> Array:
    """The columns of the design matrix that are 1 where a cell is missing, or is a far-off code."""
    markers = [span.start for term, span in encoding.spans.items() if isinstance(term, Indicator)]
    for category in encoding.categories.values():
        if MISSING in (names := category.levels.names):
            markers.append(encoding.spans[category].start + names.index(MISSING))
    return np.sort(markers).astype(int)


@dataclass
class Imputation:
    """A multivariate normal model of some columns of the design matrix."""

    columns: Array  # in order
    markers: Array
    hides: Array  # whether each marker stands for a gap in each column
    mean: Array
    scale: Array
    precision: Array  # of the standardised columns

    @staticmethod
    def learn(rows: Rows, encoding: Encoding, candidates: Array) -> Imputation | None:
        """By the EM algorithm. None if no candidate has gaps, or if there is only one."""
        markers = gap_markers(encoding)
        columns = np.setdiff1d(np.flatnonzero(candidates), markers)
        hides = encoding.sources[markers, None] == encoding.sources[columns]
        if not hides.any() or len(set(encoding.sources[columns])) < 2:
            return None
        size = min(max(4 * PILOT_ROWS, rows.shape[0] // SAVING), MEMORY_CELLS // len(columns))
        sample = rows.sample(size)
        block, ones = sample.batch.block(slice(0, sample.shape[0])), np.ones(len(columns))
        model = Imputation(columns, markers, hides, 0 * ones, ones, np.diag(ones))
        (x, missing), weights = model._read(block.x), block.weights / block.weights.sum()
        moments = matrix(np.where(missing, np.nan, x)).moments(weights)
        model.mean, model.scale = moments.mean, np.where(moments.std > 0, moments.std, 1)
        z, centre = (x - model.mean) / model.scale, 0 * ones
        for _ in range(ROUNDS):
            filled, spread = _expected(model.precision, z - centre, missing, weights)
            shift = weights @ filled
            covariance = matrix(filled - shift).gram(weights[:, None])[0] + spread
            centre, model.precision = (
                centre + shift,
                np.linalg.inv(covariance + np.diag(RIDGE * ones)),
            )
        model.mean = model.mean + centre * model.scale
        return model

    @property
    def has_gaps(self) -> Array:
        return self.hides.any(axis=0)

    def extended(self, batch: Batch) -> Batch:
        """With a last column for each that has gaps: its standardised guess there, or else 0."""
        x = matrix(batch.x)
        added = [self._guesses(x.block(rows)) for rows in x.blocks(len(self.columns))]
        return batch._replace(x=_beside(batch.x, sparse.vstack(added, format="csr")))

    def _guesses(self, x: Any) -> Any:
        values, missing = self._read(x)
        filled, _ = _expected(self.precision, (values - self.mean) / self.scale, missing)
        return sparse.csr_array((filled * missing)[:, self.has_gaps])

    def _read(self, x: Any) -> tuple[Array, Array]:
        values, marks = (matrix(matrix(x).columns(c)).dense() for c in (self.columns, self.markers))
        return values, marks @ self.hides > 0


def _expected(
    precision: Array, z: Array, missing: Array, weights: Array | None = None
) -> tuple[Array, Array]:
    """Centred rows with their gaps' conditional means, and the weighted sum of their covariances."""
    z, counts, size = np.where(missing, 0, z), missing.sum(axis=1), len(precision)
    pulls, spread = z @ precision, np.zeros(size * size)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // MEMORY_CELLS):
            gaps = np.nonzero(missing[rows])[1].reshape(-1, count)
            cells, at = gaps[:, :, None] * size + gaps[:, None, :], (rows[:, None], gaps)
            covariances = np.linalg.inv(precision.take(cells))
            z[at] = -np.einsum("nij,nj->ni", covariances, pulls[at])
            if weights is not None:
                weighted = covariances * weights[rows, None, None]
                spread += np.bincount(cells.ravel(), weighted.ravel(), size * size)
    return z, spread.reshape(size, size)


def _beside(x: Any, added: Any) -> Any:
    if isinstance(x, Encoded):
        transform = sparse.block_diag([x.transform, sparse.eye_array(added.shape[1])], "csr")
        return Encoded(x.numbers, sparse.hstack([x.basis, added], "csr"), transform, x.exclusive)
    return sparse.hstack([x, added], "csr") if is_sparse(x) else np.hstack([x, added.toarray()])
