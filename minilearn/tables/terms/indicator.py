"""Indicators for the cells of a numeric column that are missing, or are far-off codes like -999."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term

MISSING, FAR_BELOW, FAR_ABOVE = "missing", "far below", "far above"
_DIRECTIONS = {MISSING: np.nan, FAR_BELOW: -np.inf, FAR_ABOVE: np.inf}


class Indicator(Term):
    """1 where the number is missing, below `fence` or above `fence`, as `case` says."""

    kind, transform = "indicator", sparse.eye_array(1, format="csr")
    saved_keys = "column", "case", "share", "fence"

    def __init__(self, column: int, case: str, fraction: float, fence: float = np.nan) -> None:
        if case not in _DIRECTIONS:
            raise ValueError(f"there is no indicator of {case!r}")
        self.column, self.case, self.fence = column, case, fence
        self.means, self.marks_far_values = np.array([fraction], float), case != MISSING
        self.share = fraction  # its name in files
        self.missing = 0 if case == MISSING else None
        self.note = f"{100 * fraction:.3g}% {case}, with an indicator"

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        x = cells.number(self.column)[:, None]
        compare = np.less if self.case == FAR_BELOW else np.greater
        is_marked = np.isnan(x) if self.case == MISSING else compare(x, self.fence)
        return np.zeros(x.shape, np.int8), is_marked

    def prior(self) -> Prior:
        return Prior(np.array([INDICATOR_SCALE]))

    def breakpoints(self, column: int) -> Array:
        """The fence and the first float beyond it. Both are NaN for missing values."""
        return np.array([self.fence, np.nextafter(self.fence, _DIRECTIONS[self.case])])

    def names(self, columns: Any) -> list[str]:
        return [f"{columns[self.column]}=({self.case})"]

    def grid(self, points: int) -> dict[str, Array]:
        return {self.case: self.breakpoints(self.column)[1:]}

    def sql(self, heights: Sequence[Any], joins: sql.Joins) -> str:
        sign = "<" if self.case == FAR_BELOW else ">"
        test = "IS NULL" if self.case == MISSING else f"{sign} {sql.real(self.fence)}"
        return f"CASE WHEN {sql.number(self.column)} {test} THEN {sql.real(*heights)} ELSE 0 END"
