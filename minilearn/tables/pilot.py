"""What a few thousand encoded rows say about the terms, beyond their means and spreads."""

from __future__ import annotations

import numpy as np

from minilearn.arrays import Array, is_sparse
from minilearn.moments import Moments
from minilearn.objective.rows import RowSource
from minilearn.optim.inverse import inverse_root
from minilearn.tables.encoding import INDICATOR_SPREAD, Encoding

PILOT_ROWS, MOST_CELLS = 8192, 2**22


class Pilot:
    """`scales` standardises each term's coefficient for the penalty. It follows the units.

    It is the standard deviation, but for two kinds of number that this would treat badly: those
    that are really indicators, and those whose deviation comes from a few far `outliers`.
    """

    def __init__(self, rows: RowSource, encoding: Encoding) -> None:
        most = PILOT_ROWS if rows.head.is_sparse else 64 + MOST_CELLS // max(1, rows.shape[1])
        few = rows.thin(min(PILOT_ROWS, most))
        weights = np.ones(few.shape[0]) if few.weights is None else few.weights
        self.terms = terms = encoding.terms
        self.scales, self.outliers = terms.spread.copy(), np.zeros(len(terms.spread), bool)
        self.x, self.weights = few.X.astype(float, copy=False), weights / (weights.sum() or 1)
        if not weights.all():
            self.x, self.weights = self.x[weights > 0], self.weights[weights > 0]
        self.numbers = at = encoding.number_terms[terms.spread[encoding.number_terms] > 0]
        if not len(self.weights) or not len(at):
            return
        x, mean, spread = self.x[:, at], terms.mean[at], terms.spread[at]
        if is_sparse(x) and not encoding.categories:  # the user's own: counts and the like
            usual = np.zeros(len(at))
            is_indicator = ((x < 0).T @ self.weights == 0) & (mean > 0) & (mean <= spread)
        else:
            x = x.toarray() if is_sparse(x) else x
            low, high = x.min(axis=0), x.max(axis=0)
            usual = np.where(mean - low < high - mean, low, high)
            is_indicator = ((x == low) | (x == high)).all(axis=0)
            for j in np.flatnonzero(spread > 2 * self.weights @ np.abs(x - self.weights @ x)):
                if 0 < 4 * (core := self._core_spread(x[:, j])) < spread[j]:
                    self.scales[at[j]], self.outliers[at[j]], is_indicator[j] = core, True, False
        # An indicator with a step s has a variance of m (s - m), where m is its mean above `usual`.
        above = np.maximum(np.abs(mean - usual), spread / np.sqrt(rows.total))
        steps = spread * (spread / above) + above
        self.scales[at[is_indicator]] = INDICATOR_SPREAD * steps[is_indicator]

    def _core_spread(self, x: Array) -> float:
        """The standard deviation once the outer 2.5% on each side are pulled in."""
        order = np.argsort(x)
        low, high = x[order[np.searchsorted(self.weights[order].cumsum(), [0.02501, 0.97499])]]
        return float(Moments.of(np.clip(x, low, high)[:, None], self.weights).spread[0])

    @property
    def is_even(self) -> bool:
        """Whether every direction rests on many rows, so that a sample can stand in for all."""
        if is_sparse(self.x) or not len(self.weights):
            return False
        x = (self.x - self.terms.mean) * np.sqrt(self.weights)[:, None]
        gram, at = x.T @ x, self.numbers
        if (self.terms.spread[at] ** 2 > 1.2 * gram[at, at]).any():
            return False  # rows outside the pilot make up much of that spread
        leverage = np.square(x @ inverse_root(gram)).sum(axis=1)  # it adds up to the rank
        return bool(leverage.sum() > len(gram) - 0.5 and leverage.max() < 0.1)
