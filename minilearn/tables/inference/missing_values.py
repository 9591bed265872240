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

from minilearn.engine.budgets import DENSE_PARAMETERS, MOST_BLOCK_CELLS, PILOT_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch, Rows
from minilearn.engine.threads import map_and_add
from minilearn.solvers.sampling import SAVING
from minilearn.tables.inference.likelihood import NOT_COMPUTED, NoEstimate
from minilearn.tables.reading.levels import MANY_LEVELS, MISSING
from minilearn.tables.terms import Indicator
from minilearn.tables.terms.encoding import Encoding

# Of the EM algorithm. What it has not reached by then is mostly a factor, which the slope takes up.
ROUNDS = 6
RIDGE = 1e-3  # added to the diagonal of the correlations, which lets collinear columns through
FEWEST_ROWS = 4 * PILOT_ROWS  # to learn correlations from, if there are as many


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
    own: Array  # the places among them of those that have gaps
    markers: Array
    hides: Array  # whether each marker stands for a gap in each of those
    mean: Array
    scale: Array
    precision: Array
    discriminants: Array  # rough slopes of the log-odds of each class but the first

    @staticmethod
    def learn(
        rows: Rows, encoding: Encoding, candidates: Array, shares: Array
    ) -> Imputation | None:
        """None if no candidate has gaps, or all are of one column."""
        markers = gap_markers(encoding)
        is_small = np.bincount(encoding.sources)[encoding.sources] <= MANY_LEVELS
        columns = np.setdiff1d(np.flatnonzero(candidates & is_small), markers)
        hides = encoding.sources[markers, None] == encoding.sources[columns]
        if not hides.any() or len(set(encoding.sources[columns])) < 2:
            return None
        own = np.flatnonzero(hides.any(axis=0))
        if len(columns) + len(markers) + len(own) > DENSE_PARAMETERS:
            raise NoEstimate(NOT_COMPUTED)
        size = min(max(FEWEST_ROWS, rows.shape[0] // SAVING), MOST_BLOCK_CELLS // len(columns))
        sample = rows.sample(size)
        block = sample.batch.block(slice(0, sample.shape[0]))
        x, missing = _dense(block.x, columns), _dense(block.x, markers) @ hides[:, own] > 0
        weights = block.weights / block.weights.sum()
        moments, present = (
            matrix(values).moments(weights) for values in (x, np.where(missing, np.nan, x[:, own]))
        )
        mean, std = moments.mean, moments.std
        mean[own], std[own] = present.mean, present.std
        z = x - mean
        z /= (scale := np.where(std > 0, std, 1))
        shift, covariance, precision = _expect_and_maximise(z, own, missing, weights)
        targets = (block.y == np.arange(1, len(shares))) / shares[1:] - (block.y == 0) / shares[0]
        targets *= weights[:, None]
        slopes = np.linalg.solve(covariance, z.T @ targets - np.outer(shift, targets.sum(axis=0)))
        model = mean + shift * scale, scale, precision, slopes
        return Imputation(columns, own, markers, hides[:, own], *model)

    @property
    def imputed(self) -> Array:
        return self.columns[self.own]

    @property
    def size(self) -> int:
        """The number of regressors."""
        return len(self.own) + self.discriminants.shape[1]

    def extended(self, batch: Batch) -> Batch:
        """With the regressors as its last columns. They are 0 in complete rows."""
        x = matrix(batch.x)
        parts = map_and_add(lambda rows: [self._of_block(x.block(rows))], x.blocks())
        return batch._replace(x=x.beside(sparse.vstack(parts, "csr")))

    def _of_block(self, x: Any) -> Any:
        markers = np.isin(np.arange(x.shape[1]), self.markers)[:, None] * 1.0
        has_gaps = matrix(x).times(markers)[:, 0] > 0
        spread = sparse.eye_array(len(has_gaps), format="csr")[:, has_gaps]
        return spread @ self._regressors(matrix(x).take(np.flatnonzero(has_gaps)))

    def _regressors(self, x: Any) -> Any:
        own, missing = self.own, _dense(x, self.markers) @ self.hides > 0
        # All that the other columns say is linear in them, so they need not be made dense.
        slopes = np.hstack([self.precision[:, own], self.discriminants])
        in_units = np.zeros((x.shape[1], slopes.shape[1]))
        in_units[self.columns] = slopes / self.scale[:, None]
        stand_ins = (_dense(x, self.imputed) - self.mean[own]) / self.scale[own] * missing
        sums = (
            matrix(x).times(in_units) - self.mean @ in_units[self.columns] - stand_ins @ slopes[own]
        )
        pulls, scores = np.hsplit(sums, [len(own)])
        guesses, unknown, slopes = 0 * pulls, np.zeros((len(pulls), 1)), self.discriminants[own]
        products, precision = slopes @ slopes.T / slopes.shape[1], self.precision[np.ix_(own, own)]
        for cells, rows, covariances in _fill(guesses, missing, pulls, precision):
            unknown[rows, 0] = np.sum(covariances * products.take(cells), axis=(1, 2))
        return sparse.csr_array(np.hstack([guesses, unknown * (scores + guesses @ slopes)]))


def _dense(x: Any, columns: Array) -> Array:
    return matrix(matrix(x).columns(columns)).dense()


def _expect_and_maximise(
    z: Array, own: Array, missing: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Fill the gaps in the columns `own` of z. Return its mean and covariance, and the precision
    that it would have without gaps."""
    partial = missing.any(axis=1)  # only these rows change from round to round
    complete = matrix(z).gram((weights * ~partial)[:, None])[0] + RIDGE * np.eye(z.shape[1])
    rest = (weights * ~partial) @ z
    filled, missing, weights, among = (
        z[partial],
        missing[partial],
        weights[partial],
        np.ix_(own, own),
    )
    mean, precision = np.zeros(z.shape[1]), np.eye(z.shape[1])
    for _ in range(ROUNDS):
        filled[:, own] = known = np.where(missing, mean[own], filled[:, own])
        pulls = filled @ precision[:, own] - mean @ precision[:, own]
        guesses, spread = 0 * pulls, np.zeros(len(own) ** 2)
        for cells, rows, covariances in _fill(guesses, missing, pulls, precision[among]):
            weighted = covariances * weights[rows, None, None]
            spread += np.bincount(cells.ravel(), weighted.ravel(), len(spread))
        filled[:, own] = known + guesses
        mean = rest + weights @ filled
        covariance = complete + matrix(filled).gram(weights[:, None])[0] - np.outer(mean, mean)
        whole = covariance.copy()
        whole[among] += spread.reshape(len(own), -1)
        precision = np.linalg.inv(whole)
    z[partial] = filled
    return mean, covariance, precision


def _fill(
    guesses: Array, missing: Array, pulls: Array, precision: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Set the gaps to their conditional means. `pulls` are the centred rows times the precision.

    For rows with equally many gaps, it yields the gaps' flat places in a matrix like `precision`,
    the rows' numbers, and the gaps' conditional covariances.
    """
    counts = missing.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // MOST_BLOCK_CELLS):
            gaps = np.flatnonzero(missing[rows]).reshape(-1, count) % len(precision)
            cells = gaps[:, :, None] * len(precision) + gaps[:, None, :]
            patterns = gaps[:, 0] if count == 1 else gaps.view(f"V{gaps.itemsize * count}")[:, 0]
            _, first, repeats = np.unique(patterns, return_index=True, return_inverse=True)
            covariances = np.linalg.inv(precision.take(cells[first]))[repeats]
            own = pulls[rows[:, None], gaps]
            guesses[rows[:, None], gaps] = -np.einsum("nij,nj->ni", covariances, own)
            yield cells, rows, covariances
