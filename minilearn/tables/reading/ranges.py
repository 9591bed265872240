"""The range of each number column, and the fences beyond which its values are far.

Far values are typing errors such as 9999999, or codes such as -999. Tukey's fences are set around
the middle third of a column's distinct values, so that repeating a code does not move them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from minilearn.engine import Array, is_sparse, matrix

FENCE = 15  # widths of the middle third, which for a normal column is 13 standard deviations
FEWEST_CELLS = 10  # to judge a column by, here and in flags.py. Fewer may look odd by chance
JOINED_ROWS = 32  # see `_reduce_rows`


def unbounded(columns: int) -> Array:
    """Bounds that clip nothing. Like all ranges here, they have the shape (2, columns)."""
    return np.full((2, columns), np.inf) * [[-1], [1]]


@dataclass
class Extremes:
    """The least and the greatest value of each column, or NaN. Those of two blocks add up."""

    values: Array

    @staticmethod
    def of(x: Any) -> Extremes:
        if is_sparse(x) and x.shape[0]:
            return Extremes(np.array([x.min(0).toarray().ravel(), x.max(0).toarray().ravel()]))
        x = matrix(x).dense()
        return Extremes(np.array([_reduce_rows(np.fmin, x), _reduce_rows(np.fmax, x)]))

    def __add__(self, other: Extremes) -> Extremes:
        (low, high), (other_low, other_high) = self.values, other.values
        return Extremes(np.array([np.fmin(low, other_low), np.fmax(high, other_high)]))


def _reduce_rows(function: np.ufunc, x: Array) -> Array:
    """`function.reduce(x)`. NumPy is much faster on long rows, so short ones are joined first."""
    if x.flags.c_contiguous and (joined := len(x) // JOINED_ROWS * JOINED_ROWS) and x.size:
        partial = function.reduce(x[:joined].reshape(-1, JOINED_ROWS, x.shape[1]))
        x = np.concatenate([partial, x[joined:]])
    return function.reduce(x, initial=np.nan)


def fences_of(sample: Any) -> tuple[Array, Array]:
    """The fences of a dense or sparse sample, and its least and greatest value within them.

    Both are infinite for a column that has too few cells that are neither 0 nor missing.
    """
    values, columns, nonzero, present = _distinct_values(sample)
    fences, usual = unbounded(sample.shape[1]), unbounded(sample.shape[1])
    distinct = np.bincount(columns, minlength=sample.shape[1])
    judged = np.flatnonzero((distinct > 1) & (nonzero >= FEWEST_CELLS))
    # The indices in `values` at which each judged column begins and ends.
    first, last = (np.cumsum(distinct) - distinct)[judged], np.cumsum(distinct)[judged] - 1
    # The middle third is rounded away from the fence, so that it never holds a lone far value.
    third, two_thirds = (last - first) // 3, np.maximum(2 * (last - first) // 3, 1)
    low, high = values[last - two_thirds], values[last - third]
    fences[0, judged] = low - FENCE * (high - low)
    low, high = values[first + third], values[first + two_thirds]
    fences[1, judged] = high + FENCE * (high - low)
    is_mostly_zero = nonzero < present / 2  # then 0 is a usual value, however far from the others
    fences[0, is_mostly_zero] = np.minimum(fences[0, is_mostly_zero], 0)
    fences[1, is_mostly_zero] = np.maximum(fences[1, is_mostly_zero], 0)
    below = np.bincount(columns[values < fences[0, columns]], minlength=len(distinct))
    above = np.bincount(columns[values > fences[1, columns]], minlength=len(distinct))
    usual[:, judged] = values[first + below[judged]], values[last - above[judged]]
    return fences, usual


def _distinct_values(sample: Any) -> tuple[Array, Array, Array, Any]:
    """The sorted distinct values of one column after another, and the column of each value.

    The last two results count each column's cells that are not 0, and those that are not missing.
    """
    rows, width = sample.shape
    if is_sparse(sample):
        entries = sample.tocoo(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        nonzero, present = np.bincount(entries.col, minlength=width), rows
        has_zero = np.flatnonzero(nonzero < rows)
        values, columns = np.append(entries.data, 0.0 * has_zero), np.append(entries.col, has_zero)
        order = values.argsort()  # `lexsort` takes five times as long as these two sorts
        keys = np.sort(columns[order].astype(np.int64) * len(order) + np.arange(len(order)))
        values, columns = values[order[keys % len(order)]], keys // len(order)
    else:
        present = rows - np.isnan(sample).sum(axis=0)
        nonzero = present - (sample == 0).sum(axis=0)
        values, columns = np.sort(sample.T, axis=1).ravel(), np.arange(width).repeat(rows)
    is_first = ~np.isnan(values)
    is_first[1:] &= (values[1:] != values[:-1]) | (columns[1:] != columns[:-1])
    return values[is_first], columns[is_first], nonzero, present
