"""A `Reading` says how the cells of one column become numbers, and converts them."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from minilearn.engine import Array
from minilearn.tables.reading import amounts, cells, dates

# A column is parsed one distinct value at a time, unless a probe finds nearly all cells distinct.
PROBED_CELLS, DISTINCT_FRACTION = 4000, 0.9
FEW_TEXTS = 300  # up to this many, a Python loop is faster than pandas' string methods

_PLAIN_PARSERS = {"number": amounts.as_number, "date": dates.as_date, "duration": dates.as_duration}
_DTYPE_KINDS = dict.fromkeys("biuf", "number") | {"M": "date", "m": "duration"}


class UnreadableCell(ValueError):
    """Its arguments are the position of the first such cell, and the cell."""


@dataclass(frozen=True)
class Reading:
    """`kind` is "number", "date" or "duration". Typed cells and ISO dates are always read.

    `formats` are decimal marks or date formats, and plain text needs none. There are several if
    they agreed on every training cell. A later cell on which they disagree is refused.
    """

    kind: str
    formats: tuple[str, ...] = ()
    prefix: str = ""  # a currency
    suffix: str = ""  # a currency or a unit
    first_year: int = dates.POSIX_FIRST_YEAR  # of the hundred in which two-digit years lie

    @staticmethod
    def of_dtype(dtype: Any) -> Reading | None:
        """The reading of a typed column. None for text, objects and categoricals."""
        return PLAIN.get(_DTYPE_KINDS.get(dtype.kind, ""))

    def read(self, values: Any) -> Array:
        """The column in float64, with NaN for missing values. Dates and durations are in days."""
        values = cells.as_array(values)
        if _DTYPE_KINDS.get(values.dtype.kind) == self.kind:
            if self.kind != "number":
                return dates.days(values)
            if isinstance(values, np.ndarray):
                return values.astype(float, copy=False)
            return values.to_numpy(float, na_value=np.nan)
        numbers = self.parse(values)
        if len(left := np.flatnonzero(np.isnan(numbers))):
            numbers[left] = cells.map_cells(self._parse_plain_cell, values[left], float)
            is_missing = cells.map_cells(cells.is_missing_number, values[left], bool)
            if len(unread := left[np.isnan(numbers[left]) & ~is_missing]):
                raise UnreadableCell(int(unread[0]), *cells.as_list(values[unread[:1]]))
        return numbers

    def parse(self, values: Any) -> Array:
        """The number in each cell that is written in just this way, and NaN for all others."""
        if len(self.formats) > 1:
            each = [replace(self, formats=(form,)).parse(values) for form in self.formats]
            low, high = np.fmin.reduce(each), np.fmax.reduce(each)
            return np.where(low == high, low, np.nan)
        indices, distinct = _without_repeats(values)
        if self.kind == "date" and self.formats:
            texts = cells.as_strings(distinct)
            numbers = dates.spelled_dates(texts, self.formats[0], self.first_year)
        elif len(distinct) <= FEW_TEXTS or self.kind == "duration":
            numbers = cells.map_cells(self.parse_cell, distinct, float)
        else:  # pandas' string methods take the usual forms, and leave the others NaN
            texts, is_date = cells.as_strings(distinct), self.kind == "date"
            numbers = dates.iso_dates(texts) if is_date else amounts.in_bulk(texts, self._style)
            left = np.flatnonzero(np.isnan(numbers))
            numbers[left] = cells.map_cells(self.parse_cell, distinct[left], float)
        return numbers if indices is None else np.append(numbers, np.nan)[indices]

    def parse_cell(self, cell: Any) -> float:
        """`parse` for one cell. It does not read dates that have a format."""
        if not self.formats:
            return _PLAIN_PARSERS[self.kind](cell)
        if isinstance(cell, str):
            return amounts.as_amount(cell, self._style)
        return math.nan if self.prefix or self.suffix else amounts.as_number(cell)

    def _parse_plain_cell(self, cell: Any) -> float:
        """A typed cell, an ISO date, or an amount without its currency and unit."""
        if self.kind == "number" and self.formats and isinstance(cell, str):
            return replace(self, prefix="", suffix="").parse(cells.as_array([cell]))[0]
        return _PLAIN_PARSERS[self.kind](cell)

    @property
    def _style(self) -> amounts.Style:
        return amounts.Style(self.formats[0] if self.formats else "", self.prefix, self.suffix)

    def show(self, number: float) -> str:
        """A value of the column, for a message."""
        if self.kind == "date" and math.isfinite(number):
            return str(np.datetime64(math.floor(number), "D"))
        return f"{number:g} days" if self.kind == "duration" else f"{number:g}"

    def __str__(self) -> str:
        """Such as "dates as %d/%m/%Y" or "numbers like $1,234.5"."""
        if not self.formats:
            return f"{self.kind}s"
        if self.kind == "date":
            years = f", in {self.first_year} to {self.first_year + 99}"
            return f"dates as {' or '.join(self.formats)}{years * ('%y' in ''.join(self.formats))}"
        unit = f" {self.suffix}" if self.suffix[:1].isalpha() else self.suffix
        shown = (f"{self.prefix}1{amounts.THOUSANDS[d][0]}234{d}5{unit}" for d in self.formats)
        return "numbers like " + " or ".join(shown)

    def to_saved(self) -> dict[str, Any]:
        return asdict(self) | {"formats": list(self.formats)}

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Reading:
        kind, formats = saved["kind"], tuple(saved["formats"])
        date_formats = [*dates.FORMATS, *(form.replace("%y", "%Y") for form in dates.FORMATS)]
        known: dict[str, Any] = {"number": amounts.THOUSANDS, "date": date_formats, "duration": ()}
        if kind not in known or any(form not in known[kind] for form in formats):
            raise ValueError(f"it reads a column as {kind!r} in the unknown way {formats}")
        return Reading(kind, formats, saved["prefix"], saved["suffix"], int(saved["first_year"]))


NUMBER, DATE, DURATION = Reading("number"), Reading("date"), Reading("duration")
PLAIN = {reading.kind: reading for reading in (NUMBER, DATE, DURATION)}


def _without_repeats(values: Any) -> tuple[Array | None, Any]:
    """`factorize`, if the cells repeat enough to repay hashing them. Else None and the cells."""
    if len(values) > cells.FEW_CELLS:
        probe = values[:: len(values) // PROBED_CELLS + 1]
        if len(cells.factorize(probe)[1]) < DISTINCT_FRACTION * len(probe):
            return cells.factorize(values)
    return None, values
