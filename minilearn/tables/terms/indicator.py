"""The cells of a number column that are not numbers on its scale: gaps, and far-off codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from minilearn.engine.checks import Array
from minilearn.tables import sql
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term

MISSING, FAR_BELOW, FAR_ABOVE = "missing", "far below", "far above"


class Indicator(Term):
    """1 where the number is missing, or else where it is far below or far above `fence`."""

    kind = "indicator"

    def __init__(self, column: int, case: str, share: float, fence: float = np.nan) -> None:
        if case not in (MISSING, FAR_BELOW, FAR_ABOVE):
            raise ValueError(f"there is no indicator of {case!r}")
        self.columns, self.case, self.fence = (column,), case, fence
        self.means = np.array([share], float)

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        x = cells.number(self.columns[0])[:, None]
        found = (
            np.isnan(x)
            if self.case == MISSING
            else x < self.fence
            if self.case == FAR_BELOW
            else x > self.fence
        )
        return np.zeros(x.shape, np.int8), found

    def prior(self) -> Prior:
        return Prior(np.array([INDICATOR_SCALE]))

    def names(self, columns: Sequence[Any]) -> list[str]:
        return [f"{columns[self.columns[0]]}=({self.case})"]

    def sql(self, weight: Array) -> str:
        sign = "<" if self.case == FAR_BELOW else ">"
        test = "IS NULL" if self.case == MISSING else f"{sign} {sql.real(self.fence)}"
        return f"CASE WHEN {sql.number(self.columns[0])} {test} THEN {sql.real(*weight)} ELSE 0 END"

    def to_saved(self) -> dict[str, Any]:
        return {
            "column": self.columns[0],
            "case": self.case,
            "share": self.means[0],
            "fence": self.fence,
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["column"], saved["case"], saved["share"], saved["fence"])
