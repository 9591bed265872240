"""How the cells of one column become numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from minilearn.checks import Array
from minilearn.tables.columns import amounts, dates
from minilearn.tables.columns.cells import (
    FEW_CELLS,
    as_array,
    as_list,
    as_strings,
    factorize,
    is_number_gap,
    map_cells,
)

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
    from_text: bool = False  # some training cells were text
    castable: bool = True  # SQL's CAST would have read every training cell exactly

    @staticmethod
    def of_dtype(dtype: Any) -> Reading | None:
        """The reading of a typed column. None for text, objects and categoricals."""
        return PLAIN.get(_DTYPE_KINDS.get(dtype.kind, ""))

    def read(self, values: Any) -> Array:
        """float64, with NaN for gaps. Dates and durations are in days."""
        values = as_array(values)
        if _DTYPE_KINDS.get(values.dtype.kind) == self.kind:
            if self.kind != "number":
                return dates.days(values)
            if isinstance(values, np.ndarray):
                return values.astype(float, copy=False)
            return values.to_numpy(float, na_value=np.nan)
        numbers = self.parse(values)
        if (left := np.isnan(numbers)).any():
            try:
                numbers[left] = map_cells(self._read_undecorated, values[left], float)
            except ValueError:
                for row, cell in zip(np.flatnonzero(left).tolist(), as_list(values[left])):
                    try:
                        self._read_undecorated(cell)
                    except ValueError:
                        raise UnreadableCell(row, cell) from None
                raise
        return numbers

    def parse(self, values: Any) -> Array:
        """The cells of an array that are written in just this way, and NaN for all others."""
        if len(self.formats) > 1:
            each = [replace(self, formats=(form,)).parse(values) for form in self.formats]
            low, high = np.fmin.reduce(each), np.fmax.reduce(each)
            return np.where(low == high, low, np.nan)
        if self.kind == "date" and self.formats:
            codes, distinct = factorize(values)
            return np.append(dates.spelled_dates(as_strings(distinct), *self.formats), np.nan)[
                codes
            ]
        if len(values) <= FEW_CELLS or self.kind == "duration":
            return map_cells(self._parse_cell, values, float)
        # pandas takes the tidy cells in bulk, to the same bits, and leaves the rest.
        if self.formats:
            numbers = amounts.amounts(as_strings(values), self.formats[0], self.prefix, self.suffix)
        else:
            in_bulk = dates.iso_dates if self.kind == "date" else amounts.plain_numbers
            numbers = in_bulk(as_strings(values))
        left = np.isnan(numbers)
        numbers[left] = map_cells(self._parse_cell, values[left], float)
        return numbers

    def _parse_cell(self, cell: Any) -> float:
        if not self.formats:
            try:
                return _PLAIN_READERS[self.kind](cell)
            except ValueError:
                return math.nan
        if isinstance(cell, str):
            return amounts.as_amount(cell, self.formats[0], self.prefix, self.suffix)
        return math.nan if self.prefix or self.suffix else NUMBER._parse_cell(cell)

    def _read_undecorated(self, cell: Any) -> float:
        """A gap, a typed cell, an ISO date, or an amount without its currency and unit."""
        is_amount = self.kind == "number" and self.formats and isinstance(cell, str)
        if not is_amount or is_number_gap(cell):
            return _PLAIN_READERS[self.kind](cell)
        each = map(partial(amounts.as_amount, cell, prefix="", suffix=""), self.formats)
        (number,) = {number for number in each if not math.isnan(number)}
        return number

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
            "from_text": self.from_text,
            "castable": self.castable,
        }

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Reading:
        kind, formats = saved["kind"], tuple(saved["formats"])
        known: dict[str, Any] = {"number": amounts.THOUSANDS, "date": dates.FORMATS, "duration": ()}
        if kind not in known or any(form not in known[kind] for form in formats):
            raise ValueError(f"it reads a column as {kind!r} in the unknown way {formats}")
        return Reading(
            kind, formats, saved["prefix"], saved["suffix"], saved["from_text"], saved["castable"]
        )


NUMBER, DATE, DURATION = Reading("number"), Reading("date"), Reading("duration")
PLAIN = {reading.kind: reading for reading in (NUMBER, DATE, DURATION)}
