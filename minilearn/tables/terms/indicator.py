"""Indicators for the cells of a numeric column that are missing, or are far-off codes like -999."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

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

    def __init__(self, column: int, case: str, fraction: float, fence: float = np.nan) -> None:
        if case not in _DIRECTIONS:
            raise ValueError(f"there is no indicator of {case!r}")
        self.columns, self.case, self.fence = (column,), case, fence
        self.means, self.marks_far_values = np.array([fraction], float), case != MISSING
        self.missing = 0 if case == MISSING else None
        self.note = f"{100 * fraction:.3g}% {case}, with an indicator"

    def basis(self, cells: Cells, by: int | None = None) -> tuple[Array, Array]:
        x = cells.number(self.columns[0])[:, None]
        compare = np.less if self.case == FAR_BELOW else np.greater
        is_marked = np.isnan(x) if self.case == MISSING else compare(x, self.fence)
        return np.zeros(x.shape, np.int8), is_marked & (by is None)

    def prior(self) -> Prior:
        return Prior(np.array([INDICATOR_SCALE]))

    def breakpoints(self, column: int) -> Array:
        """The fence and the first float beyond it. Both are NaN for missing values."""
        return np.array([self.fence, np.nextafter(self.fence, _DIRECTIONS[self.case])])

    def names(self, columns: Any) -> list[str]:
        return [f"{columns[self.columns[0]]}=({self.case})"]

    def grid(self, points: int) -> dict[str, Array]:
        return {self.case: self.breakpoints(self.columns[0])[1:]}

    def sql(self, heights: Sequence[Any], joins: sql.Joins) -> str:
        sign = "<" if self.case == FAR_BELOW else ">"
        test = "IS NULL" if self.case == MISSING else f"{sign} {sql.real(self.fence)}"
        return f"CASE WHEN {sql.number(*self.columns)} {test} THEN {sql.real(*heights)} ELSE 0 END"

    def to_saved(self) -> dict[str, Any]:
        column, fraction = self.columns[0], self.means[0]
        return {"column": column, "case": self.case, "share": fraction, "fence": self.fence}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["column"], saved["case"], saved["share"], saved["fence"])
