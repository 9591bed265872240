"""How the cells of one column become numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.tables.reading import amounts, cells, dates

_PLAIN_READERS = {"number": amounts.as_number, "date": dates.as_date, "duration": dates.as_duration}
_DTYPE_KINDS = dict.fromkeys("biuf", "number") | {"M": "date", "m": "duration"}


class UnreadableCell(ValueError):
    """Its arguments are the position of the first such cell, and the cell."""


@dataclass(frozen=True)
class Reading:
    """`kind` is "number", "date" or "duration". Typed cells and ISO dates are always read.

    `formats` are decimal marks or date formats, and there are none for plain text. There are
    several if they agreed on every training cell; a later cell on which they differ is refused.
    """

    kind: str
    formats: tuple[str, ...] = ()
    prefix: str = ""
    suffix: str = ""

    @staticmethod
    def of_dtype(dtype: Any) -> Reading | None:
        """The reading of a typed column. None for text, objects and categoricals."""
        return PLAIN.get(_DTYPE_KINDS.get(dtype.kind, ""))

    def read(self, values: Any) -> Array:
        """float64, with NaN for gaps. Dates and durations are in days."""
        values = cells.as_array(values)
        if _DTYPE_KINDS.get(values.dtype.kind) == self.kind:
            if self.kind != "number":
                return dates.days(values)
            if isinstance(values, np.ndarray):
                return values.astype(float, copy=False)
            return values.to_numpy(float, na_value=np.nan)
        numbers = self.parse(values)
        if len(left := np.flatnonzero(np.isnan(numbers))):
            numbers[left] = cells.map_cells(self._parse_undecorated, values[left], float)
            is_gap = cells.map_cells(cells.is_number_gap, values[left], bool)
            if len(unread := left[np.isnan(numbers[left]) & ~is_gap]):
                raise UnreadableCell(int(unread[0]), *cells.as_list(values[unread[:1]]))
        return numbers

    def parse(self, values: Any) -> Array:
        """The cells of an array that are written in just this way, and NaN for all others."""
        if len(self.formats) > 1:
            each = [replace(self, formats=(form,)).parse(values) for form in self.formats]
            low, high = np.fmin.reduce(each), np.fmax.reduce(each)
            return np.where(low == high, low, np.nan)
        if len(values) <= cells.FEW_CELLS and not self._is_spelled_date:
            return cells.map_cells(self.parse_cell, values, float)
        places, values = cells.without_repeats(values)
        texts, numbers = cells.as_strings(values), np.full(len(values) + 1, np.nan)
        if self._is_spelled_date:
            numbers[:-1] = dates.spelled_dates(texts, *self.formats)
            return numbers[places]
        # pandas takes the tidy cells in bulk, and leaves the rest.
        if self.kind == "number":
            numbers[:-1] = amounts.in_bulk(texts, *self._spelling)
        elif self.kind == "date":
            numbers[:-1] = dates.iso_dates(texts)
        left = np.flatnonzero(np.isnan(numbers[:-1]))
        numbers[left] = cells.map_cells(self.parse_cell, values[left], float)
        return numbers[places]

    def doubtful(self, values: Any) -> Any:
        """Those of the cells that only parsing can show to be readable. That is slower."""
        if self.kind != "number":
            return values
        return values[~amounts.are_tidy(cells.as_strings(values), *self._spelling)]

    def parse_cell(self, cell: Any) -> float:
        """`parse`, for any but spelled dates."""
        if not self.formats:
            return _PLAIN_READERS[self.kind](cell)
        if isinstance(cell, str):
            return amounts.as_amount(cell, *self._spelling)
        return math.nan if self.prefix or self.suffix else amounts.as_number(cell)

    def _parse_undecorated(self, cell: Any) -> float:
        """A typed cell, an ISO date, or an amount without its currency and unit."""
        if self.kind == "number" and self.formats and isinstance(cell, str):
            return replace(self, prefix="", suffix="").parse(cells.as_array([cell]))[0]
        return _PLAIN_READERS[self.kind](cell)

    @property
    def _is_spelled_date(self) -> bool:
        return self.kind == "date" and bool(self.formats)

    @property
    def _spelling(self) -> tuple[str, str, str]:
        return self.formats[0] if self.formats else "", self.prefix, self.suffix

    def __str__(self) -> str:
        """Such as "dates as %d/%m/%Y" or "numbers like $1,234.5"."""
        if not self.formats:
            return f"{self.kind}s"
        if self.kind == "date":
            return "dates as " + " or ".join(self.formats)
        unit = f" {self.suffix}" if self.suffix[:1].isalpha() else self.suffix
        shown = (f"{self.prefix}1{amounts.THOUSANDS[d][0]}234{d}5{unit}" for d in self.formats)
        return "numbers like " + " or ".join(shown)

    def to_saved(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "formats": list(self.formats),
            "prefix": self.prefix,
            "suffix": self.suffix,
        }

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Reading:
        kind, formats = saved["kind"], tuple(saved["formats"])
        known: dict[str, Any] = {"number": amounts.THOUSANDS, "date": dates.FORMATS, "duration": ()}
        if kind not in known or any(form not in known[kind] for form in formats):
            raise ValueError(f"it reads a column as {kind!r} in the unknown way {formats}")
        return Reading(kind, formats, saved["prefix"], saved["suffix"])


NUMBER, DATE, DURATION = Reading("number"), Reading("date"), Reading("duration")
PLAIN = {reading.kind: reading for reading in (NUMBER, DATE, DURATION)}
