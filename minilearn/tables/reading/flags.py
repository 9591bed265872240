"""Columns that look like row numbers or codes, or that give the label away."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from minilearn.engine import Array
from minilearn.tables.reading.ranges import FEWEST_CELLS

ROW_NUMBERS = "likely row numbers"
OUTLIERS = "some values lie far out"
LEAK = "gives the label away"

_CODE = re.compile(
    r"(?i:(.*[ _.])?(id|zip5?|(zip|post|postal)[ _]?code|fips|plz)|id[ _].*)|.*[a-z](I[dD]|Zip)"
    r"|(?i:unnamed: [\d.]+|index|level_0|row[ _]?(id|names?|num|number|no)?)"
)
MISTAKES = 0.01  # for each minority row, that a column may make and still give the label away


def is_named_like_a_code(name: Any) -> bool:
    """Such as `zip`, `store_id` or `Unnamed: 0`, whose whole numbers measure nothing."""
    return bool(_CODE.fullmatch(str(name)))


def are_row_numbers(x: Array, count: int) -> Array:
    """Which columns hold distinct whole numbers that fill at least half of their range.

    `x` is a sample of the table's `count` rows, transposed.
    """
    found = (x == np.abs(np.floor(x))).all(axis=1) & (x.shape[1] >= FEWEST_CELLS)
    steps = np.diff(np.sort(x[found]))
    found[found] = steps.all(axis=1) & (steps.sum(axis=1) < 2 * count)
    return found


def give_label_away(x: Array, classes: Array) -> Array:
    """Which columns all but determine the class: sorted by the column, it hardly ever changes.

    `x` is a sample of numbers or codes, transposed. A change of class does not count where a common
    value begins, since that value's own rows show what its class is.
    """
    counts, run = np.bincount(classes, minlength=1), FEWEST_CELLS - 1
    minority = counts.sum() - counts.max()
    # Equal cells must come in no order, even if the rows are sorted by their class.
    shuffled = np.random.default_rng(0).permutation(len(classes))
    x = np.nan_to_num(x[:, shuffled], nan=np.finfo(float).max)
    order = np.argsort(x, axis=1)
    x, changes = np.take_along_axis(x, order, 1), np.diff(classes[shuffled][order]) != 0
    begins_common = (x[:, 1:-run] == x[:, 1 + run :]) & (x[:, 1:-run] != x[:, : -1 - run])
    changes[:, :-run] &= ~begins_common
    mistakes = (changes.sum(axis=1) - (len(counts) - 1)) / 2  # a stray row makes two changes
    return (mistakes <= MISTAKES * minority) & (minority >= FEWEST_CELLS)
