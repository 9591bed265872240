"""The one rule for far values, be they slips such as 9999999 or codes such as -999.

Tukey's fences are set around the middle third of a column's distinct values, so that repeating a
code does not move them. Values beyond are far if they make up most of the standard deviation.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import is_sparse

FENCE = 15  # widths of the middle third, which for a normal column is 13 standard deviations
INFLATION = 3  # of the standard deviation, at which far values would drown the others
FEWEST_CELLS = 10  # that are not 0, to judge a column by


class Fences(NamedTuple):
    """Each has the shape (2, columns), and is infinite where a column cannot be judged."""

    fences: Array
    usual: Array  # the least and the greatest value of the sample within them


def fences_of(sample: Any) -> Fences:
    """From a dense or sparse sample of the rows, with NaN for gaps."""
    values, columns, cells = _distinct_values(sample)
    fences, usual = np.full((2, 2, sample.shape[1]), np.inf) * [[-1], [1]]
    counts = np.bincount(columns, minlength=sample.shape[1])
    judged = np.flatnonzero((counts > 1) & (cells >= FEWEST_CELLS))
    first, last = (np.cumsum(counts) - counts)[judged], np.cumsum(counts)[judged] - 1
    # With few values, the middle is rounded away from the side that is being judged.
    near, far = (last - first) // 3, np.maximum(2 * (last - first) // 3, 1)
    for side, (inner, outer) in enumerate([(last - near, last - far), (first + near, first + far)]):
        fences[side, judged] = values[outer] + FENCE * (values[outer] - values[inner])
    is_mostly_zero = cells < sample.shape[0] / 2 - _gaps(sample) / 2  # then 0 is what is usual
    fences[0, is_mostly_zero] = np.minimum(fences[0, is_mostly_zero], 0)
    fences[1, is_mostly_zero] = np.maximum(fences[1, is_mostly_zero], 0)
    below, above = (
        np.bincount(columns, beyond, len(counts))[judged].astype(int)
        for beyond in (values < fences[0, columns], values > fences[1, columns])
    )
    usual[:, judged] = values[first + below], values[last - above]
    return Fences(fences, usual)


def _gaps(sample: Any) -> Any:
    return 0 if is_sparse(sample) else np.isnan(sample).sum(axis=0)


def _distinct_values(sample: Any) -> tuple[Array, Array, Array]:
    """Those of all columns in order, the column of each, and each column's cells that are not 0."""
    rows, width = sample.shape
    if is_sparse(sample):
        entries = sample.tocoo(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        cells = np.bincount(entries.col, minlength=width)
        has_zero = np.flatnonzero(cells < rows)
        values, columns = np.append(entries.data, 0.0 * has_zero), np.append(entries.col, has_zero)
        order = values.argsort()  # `lexsort` takes five times as long as these two sorts
        keys = np.sort(columns[order].astype(np.int64) * len(order) + np.arange(len(order)))
        values, columns = values[order[keys % len(order)]], keys // len(order)
    else:
        cells = np.count_nonzero(sample, axis=0) - _gaps(sample)
        values, columns = np.sort(sample.T, axis=1).ravel(), np.arange(width).repeat(rows)
    is_new = (np.diff(values, prepend=np.nan) != 0) | (np.diff(columns, prepend=-1) != 0)
    kept = is_new & ~np.isnan(values)
    return values[kept], columns[kept], cells
