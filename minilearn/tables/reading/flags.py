"""Columns that look like row numbers or codes, or give the label away, judged on a sample."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from minilearn.engine.checks import Array

ROW_NUMBERS = "likely row numbers"
OUTLIERS = "some values lie far out"
LEAK = "gives the label away"

_ID = r"(?i:(.*[ _.])?id|id[ _].*)|.*[a-z]I[dD]"
_KEY = re.compile(_ID + r"|(?i:unnamed: [\d.]+|index|level_0|row[ _]?(id|names?|num|number|no)?)")
_CODE = re.compile(_ID + r"|(?i:(.*[ _.])?(zip5?|(zip|post|postal)[ _]?code|fips|plz))|.*[a-z]Zip")

DISTINCT_SHARE = 0.9  # of its rows, in which a key has a value of its own
FEWEST_ROWS = 20  # to call a column row numbers without a name to go by
FEWEST_OTHERS = 10  # rows outside the largest class: with fewer, a perfect split may be luck
MISTAKES = 0.01  # the share of those that a column may get wrong and still give the label away
ROWS_PER_GROUP = 5  # with fewer, groups are pure by chance


def is_named_like_a_key(name: Any) -> bool:
    return bool(_KEY.fullmatch(str(name)))


def is_named_like_a_code(name: Any) -> bool:
    """Such as `zip` or `store_id`, whose whole numbers have no order."""
    return bool(_CODE.fullmatch(str(name)))


def count_rows(x: Array, names: list[Any]) -> Array:
    """Which of these columns, each a row of `x`, hold whole numbers that tell the rows apart."""
    found, rows = np.zeros(len(x), bool), x.shape[1]
    for j in np.flatnonzero((x == np.abs(np.floor(x))).all(axis=1) & (rows > 0)).tolist():
        distinct = len(np.unique(x[j]))
        if is_named_like_a_key(names[j]):
            found[j] = distinct > max(2, DISTINCT_SHARE * rows)
        elif distinct == rows >= FEWEST_ROWS:
            found[j] = rows > np.ptp(x[j]) / 2 or (np.diff(x[j]) > 0).all()
    return found


def give_label_away(x: Array, classes: Array) -> Array:
    """Which of these numbers or codes of levels, each a row of `x`, all but settle the class."""
    found, rows = np.zeros(len(x), bool), len(classes)
    others, k = rows - np.bincount(classes).max(initial=0), int(classes.max(initial=0)) + 1
    if others < FEWEST_OTHERS:
        return found
    order = np.argsort(x, axis=1)
    x, classes = np.take_along_axis(x, order, 1), classes[order]
    is_new = np.diff(x, prepend=x[:, :1]) > 0
    steps = np.count_nonzero(is_new, axis=1) + np.isnan(x[:, -1])
    # Among many distinct values, it is so only if the class hardly ever changes along them.
    changes = np.count_nonzero(np.diff(classes), axis=1) - (k - 1)
    is_suspect = (steps < rows / ROWS_PER_GROUP) | (changes <= 2 * MISTAKES * others)
    for j in np.flatnonzero(is_suspect):
        groups = np.cumsum(is_new[j]) + np.isnan(x[j])
        counts = np.bincount(groups * k + classes[j], minlength=(steps[j] + 1) * k)
        found[j] = rows - counts.reshape(-1, k).max(axis=1).sum() <= MISTAKES * others
    return found
