"""Columns that look like row numbers or give the label away, judged on a sample of the rows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from minilearn.arrays import Array, is_pandas, is_sparse
from minilearn.tables.labels import Labels
from minilearn.tables.levels import Levels
from minilearn.tables.table import Table

ROW_NUMBERS = "likely row numbers"
OUTLIERS = "a few values lie far out"
LEAK = "gives the label away"
_KEY = re.compile(
    r"(?i:unnamed: [\d.]+|index|level_0|row[ _]?(id|names?|num|number|no)?|(.*[ _.])?id|id[ _].*)"
    r"|.*[a-z]I[dD]"
)


@dataclass
class Sample:
    table: Table | None  # None for a sparse X
    numbers: Array
    weights: Array
    classes: Array | None

    @staticmethod
    def join(
        parts: list[Any], columns: list[int], kinds: dict[int, str], labels: Labels | None
    ) -> Sample:
        X, weights, y = zip(*parts)
        if is_sparse(X[0]):
            return Sample(None, np.zeros((0, len(columns))), np.zeros(0), None)
        table = Table(pd.concat(X) if is_pandas(X[0]) else np.concatenate(X))
        classes = None if labels is None else np.concatenate([labels.read(part) for part in y])
        numbers = table.numbers(columns, kinds).astype(float)
        return Sample(table, numbers, np.concatenate(weights), classes)


def is_named_like_a_key(name: Any) -> bool:
    return bool(_KEY.fullmatch(str(name)))


def find(sample: Sample, columns: list[int], categories: list[Levels]) -> dict[int, str]:
    """A flag for each suspect column."""
    table, classes = sample.table, sample.classes
    found: dict[int, str] = {}
    if table is None:
        return found
    # With few rows, or few outside the largest class, a perfect split may well be luck.
    others = 0 if classes is None else len(classes) - np.bincount(classes).max(initial=0)
    for i, x in zip(columns, np.ascontiguousarray(sample.numbers.T)):
        if _counts_rows(x, is_named_like_a_key(table.name(i))):
            found[i] = ROW_NUMBERS
        if classes is not None and others >= 10:
            # In the order of a number that gives it away, the class hardly ever changes.
            order = np.argsort(x)
            groups = np.cumsum(np.diff(x[order], prepend=x[order[0]]) > 0) + np.isnan(x[order])
            mistakes = _mistakes(groups, classes[order])
            changes = np.count_nonzero(np.diff(classes[order])) - classes.max()
            if mistakes <= others / 100 and (changes <= others / 50 or groups[-1] < len(x) / 10):
                found[i] = f"{found[i]}; {LEAK}" if i in found else LEAK
    for levels in categories if classes is not None and others >= 10 else ():
        codes = levels.read(table.column(levels.column)).astype(int) + 1
        if len(levels.names) < len(codes) / 5 and _mistakes(codes, classes) <= others / 100:
            found[levels.column] = LEAK
    return found


def _counts_rows(x: Array, named_like_a_key: bool) -> bool:
    if not len(x) or not (x == np.abs(np.floor(x))).all():
        return False
    if named_like_a_key:
        return len(np.unique(x)) > max(2, 0.9 * len(x))
    is_dense = len(np.unique(x)) == len(x) > 0.5 * np.ptp(x)
    return len(x) >= 20 and bool(is_dense or (np.diff(x) > 0).all())


def _mistakes(groups: Array, classes: Any) -> int:
    """How many rows are not of their group's commonest class."""
    k = int(classes.max()) + 1
    counts = np.bincount(groups * k + classes, minlength=(groups.max() + 1) * k).reshape(-1, k)
    return len(groups) - int(counts.max(axis=1).sum())
