"""Columns that look like row numbers or codes, or that give the label away."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from minilearn.engine import Array
from minilearn.tables.reading.cells import DISTINCT_FRACTION
from minilearn.tables.reading.ranges import FEWEST_CELLS

ROW_NUMBERS = "likely row numbers"
OUTLIERS = "some values lie far out"
LEAK = "gives the label away"

_ID = r"(?i:(.*[ _.])?id|id[ _].*)|.*[a-z]I[dD]"
_KEY = re.compile(_ID + r"|(?i:unnamed: [\d.]+|index|level_0|row[ _]?(id|names?|num|number|no)?)")
_CODE = re.compile(_ID + r"|(?i:(.*[ _.])?(zip5?|(zip|post|postal)[ _]?code|fips|plz))|.*[a-z]Zip")

MISTAKES = 0.01  # for each minority row, that a column may make and still give the label away
ROWS_PER_VALUE = 5  # with fewer, the rows of a value often have one class by chance


def is_named_like_a_key(name: Any) -> bool:
    """Such as `id` or `Unnamed: 0`."""
    return bool(_KEY.fullmatch(str(name)))


def is_named_like_a_code(name: Any) -> bool:
    """Such as `zip` or `store_id`, whose whole numbers have no order."""
    return bool(_CODE.fullmatch(str(name)))


def are_row_numbers(x: Array, names: list[Any], count: int) -> Array:
    """Which columns hold whole numbers that tell the `count` rows of a table apart.

    `x` is a sample of those rows, transposed.
    """
    found, rows = np.zeros(len(x), bool), x.shape[1]
    for j in np.flatnonzero((x == np.abs(np.floor(x))).all(axis=1) & (rows > 0)).tolist():
        distinct = 1 + np.count_nonzero(np.diff(np.sort(x[j])))
        if is_named_like_a_key(names[j]):
            found[j] = distinct > max(2, DISTINCT_FRACTION * rows)
        else:  # row numbers fill at least half of their range
            found[j] = distinct == rows >= FEWEST_CELLS and count > np.ptp(x[j]) / 2
    return found


def give_label_away(x: Array, classes: Array) -> Array:
    """Which columns of a sample, numbers or codes, all but determine the class. `x` is transposed.

    They do if a majority vote among the rows of each value makes next to no mistakes.
    """
    found, rows = np.zeros(len(x), bool), len(classes)
    minority, k = rows - np.bincount(classes).max(initial=0), int(classes.max(initial=0)) + 1
    if minority < FEWEST_CELLS:
        return found
    order = np.argsort(x, axis=1)
    x, sorted_classes = np.take_along_axis(x, order, 1), classes[order]
    is_new = x[:, 1:] > x[:, :-1]
    has_few_values = np.count_nonzero(is_new, axis=1) < rows / ROWS_PER_VALUE
    # Many distinct values determine the class only if it hardly ever changes along them.
    changes = np.count_nonzero(sorted_classes[:, 1:] != sorted_classes[:, :-1], axis=1) - (k - 1)
    for j in np.flatnonzero(has_few_values | (changes <= 2 * MISTAKES * minority)):
        groups = np.append(0, np.cumsum(is_new[j])) + np.isnan(x[j])
        votes = np.bincount(groups * k + sorted_classes[j], minlength=(groups[-1] + 1) * k)
        found[j] = rows - votes.reshape(-1, k).max(axis=1).sum() <= MISTAKES * minority
    return found
