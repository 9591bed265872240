"""Columns that look like row numbers or codes, or give the label away, judged on a sample."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from minilearn.checks import Array

ROW_NUMBERS = "likely row numbers"
OUTLIERS = "a few values lie far out"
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


def counts_rows(x: Array, name: Any) -> bool:
    if not len(x) or not (x == np.abs(np.floor(x))).all():
        return False
    if is_named_like_a_key(name):
        return len(np.unique(x)) > max(2, DISTINCT_SHARE * len(x))
    is_dense = len(np.unique(x)) == len(x) > np.ptp(x) / 2
    return len(x) >= FEWEST_ROWS and bool(is_dense or (np.diff(x) > 0).all())


def gives_label_away(x: Array, classes: Array) -> bool:
    """Whether a number, or a level's code, all but settles each row's class."""
    others = len(classes) - np.bincount(classes).max(initial=0)
    if others < FEWEST_OTHERS:
        return False
    order = np.argsort(x)
    x, classes, k = x[order], classes[order], int(classes.max()) + 1
    groups = np.cumsum(np.diff(x, prepend=x[0]) > 0) + np.isnan(x)
    # Among many distinct values, it is so if the class hardly ever changes along them.
    changes = np.count_nonzero(np.diff(classes)) - (k - 1)
    if groups[-1] >= len(x) / ROWS_PER_GROUP and changes > 2 * MISTAKES * others:
        return False
    counts = np.bincount(groups * k + classes, minlength=(groups[-1] + 1) * k).reshape(-1, k)
    return len(x) - counts.max(axis=1).sum() <= MISTAKES * others
