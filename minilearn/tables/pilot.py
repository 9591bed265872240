"""What a few thousand encoded rows say about the terms, beyond their means and spreads."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from scipy.sparse import csc_array

from minilearn.arrays import Array, Matrix, is_sparse
from minilearn.moments import Moments
from minilearn.objective.rows import RowSource
from minilearn.optim.inverse import inverse_root
from minilearn.tables.encoding import INDICATOR_SPREAD, Encoding

MOST_ROWS, MOST_CELLS = 8192, 2**22


class Pilot:
    """`scales` standardises each term's coefficient for the penalty. It follows the units.

    It is the standard deviation, but for two kinds of number that this would treat badly: those
    that are really indicators, and those whose deviation comes from a few far outliers.
    """

    def __init__(self, rows: RowSource, encoding: Encoding) -> None:
        most = MOST_ROWS if rows.head.is_sparse else 64 + MOST_CELLS // max(1, rows.shape[1])
        few = rows.thin(min(MOST_ROWS, most))
        weights = np.ones(few.shape[0]) if few.weights is None else few.weights
        self.terms = terms = encoding.terms
        self.scales = terms.spread.copy()
        self.cores: dict[int, float] = {}  # for each term with outliers, the spread of the rest
        self.x, self.weights = few.X.astype(float, copy=False), weights / (weights.sum() or 1)
        if not weights.all():
            self.x, self.weights = self.x[weights > 0], self.weights[weights > 0]
        self.numbers = at = encoding.number_terms[terms.spread[encoding.number_terms] > 0]
        if not len(self.weights) or not len(at):
            return
        x, mean, spread = self.x[:, at], terms.mean[at], terms.spread[at]
        if is_sparse(x) and not encoding.categories:  # the user's own: counts and the like
            usual = np.zeros(len(at))
            far, _, centres, cores = self._cores(x, spread)
            mean[far], spread[far] = centres, cores
            is_indicator = ((x < 0).T @ self.weights == 0) & (mean > 0) & (mean <= spread)
        else:
            x = x.toarray() if is_sparse(x) else x
            far = np.flatnonzero(spread > 2 * self.weights @ np.abs(x - self.weights @ x))
            if len(far):
                medians = np.array([_quantile(x[:, j], self.weights, 0.5) for j in far])
                found, pulled, centres, cores = self._cores(x[:, far] - medians, spread[far])
                far, medians = far[found], medians[found]
                x[:, far] = pulled.toarray() + medians
                mean[far], spread[far] = centres + medians, cores
            low, high = x.min(axis=0), x.max(axis=0)
            usual = np.where(mean - low < high - mean, low, high)
            is_indicator = ((x == low) | (x == high)).all(axis=0)
        self.scales[at] = spread
        self.cores = dict(zip(at[far].tolist(), spread[far].tolist()))
        # An indicator with a step s has a variance of m (s - m), where m is its mean above `usual`.
        above = np.maximum(np.abs(mean - usual), spread / np.sqrt(rows.total))
        steps = spread * (spread / above) + above
        self.scales[at[is_indicator]] = INDICATOR_SPREAD * steps[is_indicator]

    def _cores(self, deviations: Matrix, spread: Array) -> tuple[Array, Matrix, Array, Array]:
        """Pull in the largest tenth of each column's entries that are not 0.

        Returns the columns whose `spread` falls fourfold by it, and their new entries, means and
        spreads.
        """
        x = csc_array(deviations, copy=True)
        x.eliminate_zeros()
        judged = np.flatnonzero(np.diff(x.indptr) >= 10)
        x = x[:, judged]
        for start, stop in pairwise(x.indptr):
            entries = x.data[start:stop]
            limit = _quantile(np.abs(entries), self.weights[x.indices[start:stop]], 0.9 - 2e-5)
            entries.clip(-limit, limit, out=entries)
        core = Moments.of(x, self.weights)
        is_far = (core.spread > 0) & (4 * core.spread < spread[judged])
        return judged[is_far], x[:, is_far], core.mean[is_far], core.spread[is_far]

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


def _quantile(x: Array, weights: Array, share: float) -> float:
    """Where the share falls between two cells, the middle of the two.

    It runs once a column, and `np.quantile` costs several times as much for each call.
    """
    order = np.argsort(x)
    passed = weights[order].cumsum()
    low, high = x[order[passed.searchsorted([passed[-1] * (share + e) for e in (-1e-5, 1e-5)])]]
    return (low + high) / 2
