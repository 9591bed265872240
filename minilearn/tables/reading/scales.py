"""The range of each number column, and the unit in which its coefficient is penalised."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import is_sparse
from minilearn.engine.moments import Moments


def extremes(sample: Any) -> Array:
    """The least and the greatest value of each column, or NaN. Its shape is (2, columns)."""
    if is_sparse(sample) and sample.shape[0]:
        return np.array([end.toarray().ravel() for end in (sample.min(0), sample.max(0))])
    sample = sample.toarray() if is_sparse(sample) else sample
    return np.array([end.reduce(sample, initial=np.nan) for end in (np.fmin, np.fmax)])


def ranges_of(sample: Any, moments: Moments) -> Array:
    """The extremes, but a deviation about the mean for a column that the sample shows constant."""
    seen = extremes(sample)
    return np.where(seen[0] < seen[1], seen, moments.mean + moments.std * [[-1], [1]])


def indicator_steps(sample: Any, weights: Array, moments: Moments) -> Array:
    """The step of each column that mostly sits at one end, as an indicator does, and else NaN.

    An indicator with the step s, whose mean lies m from that end, has the variance m (s - m).
    """
    (low, high), mean, std = extremes(sample), moments.mean, moments.std
    end = np.where(mean - low < high - mean, low, high)
    if is_sparse(sample):
        present, cells = weights.sum(), sample.tocoo()
        stored, own = weights[cells.row], cells.data == end[cells.col]
        at_end = np.bincount(cells.col, stored * own, len(end))
        at_end = at_end + (end == 0) * (present - np.bincount(cells.col, stored, len(end)))
    else:
        present, at_end = weights @ ~np.isnan(sample), weights @ (sample == end)
    with np.errstate(all="ignore"):
        distance = np.maximum(np.abs(mean - end), std / np.sqrt(moments.weight))
        steps = std * (std / distance) + distance
    return np.where((at_end >= present / 2) & (std > 0), steps, np.nan)
