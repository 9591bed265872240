"""Regressors that keep missing values from biasing the other terms.

Where a confounder is missing, its mean adjusts for nothing, and the columns that go with it take
over its effect. So those rows get its expected value, given the cells that they do have, as one
more regressor. That has a slope of its own, since a guess says less than a measurement.

What the guess leaves unknown also flattens all the other effects in those rows, in proportion to
its variance. A last regressor takes that up: the variance times a rough estimate of the log-odds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.checks import Array
from minilearn.data.budgets import DENSE_PARAMETERS, MOST_BLOCK_CELLS, PILOT_ROWS
from minilearn.data.encoded import Encoded
from minilearn.data.matrix import is_sparse, matrix
from minilearn.data.rows import Batch, Rows
from minilearn.objective.sampling import SAVING
from minilearn.tables.columns.levels import MANY_LEVELS, MISSING
from minilearn.tables.encoding import Encoding
from minilearn.tables.model.inference.likelihood import NOT_COMPUTED, NoEstimate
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
    """A multivariate normal model of some columns of the design matrix, once standardised."""

    columns: Array  # in order
    markers: Array
    hides: Array  # whether each marker stands for a gap in each column
    mean: Array
    scale: Array
    precision: Array
    discriminants: Array  # rough slopes of the log-odds of each class but the first

    @staticmethod
    def learn(
        rows: Rows, encoding: Encoding, candidates: Array, shares: Array
    ) -> Imputation | None:
        """By the EM algorithm. None if no candidate has gaps, or all are of one column."""
        markers = gap_markers(encoding)
        is_small = np.bincount(encoding.sources)[encoding.sources] <= MANY_LEVELS
        columns = np.setdiff1d(np.flatnonzero(candidates & is_small), markers)
        hides = encoding.sources[markers, None] == encoding.sources[columns]
        if not hides.any() or len(set(encoding.sources[columns])) < 2:
            return None
        if len(columns) + len(markers) + hides.any(axis=0).sum() > DENSE_PARAMETERS:
            raise NoEstimate(NOT_COMPUTED)
        size = min(max(4 * PILOT_ROWS, rows.shape[0] // SAVING), MOST_BLOCK_CELLS // len(columns))
        sample = rows.sample(size)
        block, ridge = sample.batch.block(slice(0, sample.shape[0])), RIDGE * np.eye(len(columns))
        x, missing = _read(block.x, columns, markers, hides)
        weights = block.weights / block.weights.sum()
        moments = matrix(np.where(missing, np.nan, x)).moments(weights)
        scale = np.where(moments.std > 0, moments.std, 1)
        z, mean, precision = (x - moments.mean) / scale, moments.mean, np.eye(len(columns))
        for _ in range(ROUNDS):
            spread = np.zeros(precision.size)
            for cells, own, covariances in _fill(z, missing, precision):
                weighted = covariances * weights[own, None, None]
                spread += np.bincount(cells.ravel(), weighted.ravel(), len(spread))
            z -= (shift := weights @ z)
            mean, gram = mean + shift * scale, matrix(z).gram(weights[:, None])[0] + ridge
            precision = np.linalg.inv(gram + spread.reshape(gram.shape))
        targets = (block.y == np.arange(1, len(shares))) / shares[1:] - (block.y == 0) / shares[0]
        discriminants = np.linalg.solve(gram, z.T @ (weights[:, None] * targets))
        return Imputation(columns, markers, hides, mean, scale, precision, discriminants)

    @property
    def imputed(self) -> Array:
        return self.columns[self.hides.any(axis=0)]

    @property
    def size(self) -> int:
        """The number of regressors."""
        return len(self.imputed) + self.discriminants.shape[1]

    def extended(self, batch: Batch) -> Batch:
        """With the regressors as its last columns. They are 0 in complete rows."""
        x = matrix(batch.x)
        added = sparse.vstack([self._of_block(x.block(rows)) for rows in x.blocks()], "csr")
        return batch._replace(x=_beside(batch.x, added))

    def _of_block(self, x: Any) -> Any:
        markers = np.isin(np.arange(x.shape[1]), self.markers)[:, None] * 1.0
        has_gaps = matrix(x).times(markers)[:, 0] > 0
        spread = sparse.eye_array(len(has_gaps), format="csr")[:, has_gaps]
        return spread @ self._regressors(matrix(x).take(np.flatnonzero(has_gaps)))

    def _regressors(self, x: Any) -> Any:
        values, missing = _read(x, self.columns, self.markers, self.hides)
        z, unknown = (values - self.mean) / self.scale, np.zeros((len(values), 1))
        products = self.discriminants @ self.discriminants.T / self.discriminants.shape[1]
        for cells, own, covariances in _fill(z, missing, self.precision):
            unknown[own, 0] = np.sum(covariances * products.take(cells), axis=(1, 2))
        guesses = (z * missing)[:, self.hides.any(axis=0)]
        return sparse.csr_array(np.hstack([guesses, unknown * (z @ self.discriminants)]))


def _read(x: Any, columns: Array, markers: Array, hides: Array) -> tuple[Array, Array]:
    values, marks = (matrix(matrix(x).columns(chosen)).dense() for chosen in (columns, markers))
    return values, marks @ hides > 0


def _fill(z: Array, missing: Array, precision: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Set the gaps of centred rows to their conditional means.

    For rows with equally many gaps, it yields the gaps' flat places in a matrix like `precision`,
    the rows' numbers, and the gaps' conditional covariances.
    """
    z[missing], counts = 0, missing.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // MOST_BLOCK_CELLS):
            gaps = np.flatnonzero(missing[rows]).reshape(-1, count) % len(precision)
            cells = gaps[:, :, None] * len(precision) + gaps[:, None, :]
            patterns = gaps.view(f"V{gaps.itemsize * count}")[:, 0]
            _, first, repeats = np.unique(patterns, return_index=True, return_inverse=True)
            covariances = np.linalg.inv(precision.take(cells[first]))[repeats]
            pulls = np.take_along_axis(z[rows] @ precision, gaps, axis=1)
            z[rows[:, None], gaps] = -np.einsum("nij,nj->ni", covariances, pulls)
            yield cells, rows, covariances


def _beside(x: Any, added: Any) -> Any:
    if isinstance(x, Encoded):
        return x.beside(added)
    return sparse.hstack([x, added], "csr") if is_sparse(x) else np.hstack([x, added.toarray()])
