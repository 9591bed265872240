"""From the probability of the positive class to a decision."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from minilearn.engine import Array, check_amount
from minilearn.tables.reading.labels import check_two_classes

DEFAULT_THRESHOLD = 0.5  # the threshold at which the likelier class is predicted


def check_threshold(threshold: Any, classes: int) -> float:
    """The threshold as a float, if it suits a model of this many classes."""
    if isinstance(threshold, bool) or not (
        isinstance(threshold, Real) and 0 <= float(threshold) <= 1
    ):
        raise ValueError(f"threshold must be a probability from 0 to 1, not {threshold!r}.")
    if threshold != DEFAULT_THRESHOLD:
        check_two_classes("threshold", classes)
    return float(threshold)


def cheapest_threshold(
    is_positive: Array, p: Array, weights: Array, false_positive: float, false_negative: float
) -> float:
    """The threshold at which these rows' mistakes cost least.

    Many thresholds do equally well. For calibrated probabilities, the best one for new rows is
    `false_positive / (false_positive + false_negative)`, so that settles ties.

    >>> cheapest_threshold(np.array([0, 1, 1]) == 1, np.array([0.6, 0.8, 0.9]), np.ones(3), 1, 1)
    0.7
    """
    costs = (
        check_amount("false_positive", false_positive),
        check_amount("false_negative", false_negative),
    )
    if not all(costs):
        raise ValueError("Both costs must be above 0, or else one answer is best for every row.")
    is_positive, p, weights = (values[weights > 0] for values in (is_positive, p, weights))
    if is_positive.all() or not is_positive.any():
        raise ValueError("These rows hold one class, and a threshold needs both. Pass more rows.")
    # Each probability that the threshold passes turns its rows from positive to negative.
    ends, index = np.unique(np.append(p, [0, 1]), return_inverse=True)
    changes = weights * np.where(is_positive, costs[1], -costs[0])
    totals = np.cumsum(np.bincount(index[: len(p)], changes, len(ends)))
    rounding = np.finfo(float).resolution * np.abs(changes).sum()
    best = np.flatnonzero(totals <= totals.min() + rounding)
    # Of the best intervals, take the ideal threshold if one holds it, or else the nearest middle.
    low, high, ideal = ends[best], np.append(ends, 1)[best + 1], costs[0] / sum(costs)
    middle = np.where((low + high) / 2 < high, (low + high) / 2, low)
    candidates = np.where((low <= ideal) & (ideal < high), ideal, middle)
    return float(candidates[np.argmin(np.abs(candidates - ideal))])
