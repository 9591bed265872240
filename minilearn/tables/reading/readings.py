"""A `Reading` says how the cells of one column become numbers, and converts them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array, listing
from minilearn.tables.reading import cells, dates

THOUSANDS = {".": ", '", ",": ". '"}  # for each decimal mark, the separators that go with it
_DTYPE_KINDS = dict.fromkeys("biuf", "number") | {"M": "date", "m": "duration"}
_PLAIN_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
# An amount's currency and unit. Only a currency may come first: "A12" and "store 12" are names.
_AFFIXES = re.compile(
    r"[-+(]?([A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|)[-( ]*[\d.,' ]*\d\)? ?"
    r"([%$€£¥₹]|(?:[^\W\d_]|[°/]){1,8}[23]?|)\)?"
)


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
        return Reading(_DTYPE_KINDS[dtype.kind]) if dtype.kind in _DTYPE_KINDS else None

    def read(self, values: Any, first_row: int = 0) -> Array:
        """The column in float64, with NaN for missing values. Dates and durations are in days.

        The message about a cell that cannot be read is meant to follow the column's name.
        """
        values = cells.as_array(values)
        if _DTYPE_KINDS.get(values.dtype.kind) == self.kind:
            return np.asarray(values, float) if self.kind == "number" else dates.days(values)
        numbers = self.parse(values)
        if len(left := np.flatnonzero(np.isnan(numbers))):
            # These may be typed cells, ISO dates, or amounts without their currency and unit.
            plain = Reading(self.kind, self.formats if self.kind == "number" else ())
            numbers[left] = plain.parse(values[left])
            is_missing = cells.map_cells(cells.is_missing_number, values[left], bool)
            if len(unread := left[np.isnan(numbers[left]) & ~is_missing]):
                cell = listing(cells.as_list(values[unread[:1]]))
                raise ValueError(f"holds {self}, but row {first_row + unread[0]} has {cell}.")
        return numbers

    def parse(self, values: Any) -> Array:
        """The number in each cell that is written in just this way, and NaN for all others."""
        if len(self.formats) > 1:
            each = [replace(self, formats=(form,)).parse(values) for form in self.formats]
            low, high = np.fmin.reduce(each), np.fmax.reduce(each)
            return np.where(low == high, low, np.nan)
        if len(values) > cells.FEW_CELLS and not cells.hardly_repeat(values):
            indices, distinct = cells.factorize(values)
            return np.append(self.parse(distinct), np.nan)[indices]
        if self.kind == "date" and self.formats:
            return dates.spelled_dates(cells.as_strings(values), self.formats[0], self.first_year)
        if len(values) <= cells.FEW_CELLS or self.kind == "duration":
            return cells.map_cells(self._parse_cell, values, float)
        texts = cells.as_strings(values)
        numbers = dates.iso_dates(texts) if self.kind == "date" else self._parse_numbers(texts)
        left = np.flatnonzero(np.isnan(numbers))
        numbers[left] = cells.map_cells(self._parse_cell, values[left], float)
        return numbers

    def _parse_cell(self, cell: Any) -> float:
        """One plain cell or amount. Parentheses mean a negative amount."""
        if not self.formats:
            return _PLAIN_PARSERS[self.kind](cell)
        if not isinstance(cell, str):
            return math.nan if self.prefix or self.suffix else as_number(cell)
        if not _amount_pattern(self).fullmatch(text := _normalised(cell)):
            return math.nan
        digits = re.sub(f"[^0-9{self.formats[0]}]", "", text.replace(self.suffix, ""))
        return float(digits.replace(",", ".")) * (-1 if "-" in text or "(" in text else 1)

    def _parse_numbers(self, texts: pd.Series) -> Array:
        """`_parse_cell` of a whole column at once, to the same bits. Rarer forms are left NaN."""
        pattern = _amount_pattern(self).pattern if self.formats else _PLAIN_NUMBER
        texts = texts.where(texts.str.fullmatch(pattern, na=False))
        if self.formats:
            decimal = self.formats[0]
            for mark in filter(None, (self.suffix, self.prefix, THOUSANDS[decimal][0])):
                texts = texts.str.replace(mark, "", regex=False)
            texts = texts.str.replace(",", ".", regex=False) if decimal == "," else texts
        # `pd.to_numeric` is not used, because it rounds differently from Python's `float`.
        dtype = "float64[pyarrow]" if texts.dtype.storage == "pyarrow" else "Float64"
        try:
            numbers = texts.astype(dtype)
        except ValueError:  # spaces, apostrophes and parentheses are rare, and slow to look for
            numbers = texts.str.replace("[ ')]", "", regex=True).str.replace("(", "-").astype(dtype)
        return numbers.to_numpy(float, na_value=np.nan, copy=True)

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
        shown = (f"{self.prefix}1{THOUSANDS[d][0]}234{d}5{unit}" for d in self.formats)
        return "numbers like " + " or ".join(shown)

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Reading:
        kind, formats = saved["kind"], tuple(saved["formats"])
        known: dict[str, Any] = {"number": THOUSANDS, "date": dates.PATTERNS, "duration": ()}
        if kind not in known or any(form not in known[kind] for form in formats):
            raise ValueError(f"it reads a column as {kind!r} in the unknown way {formats}")
        return Reading(kind, formats, saved["prefix"], saved["suffix"], int(saved["first_year"]))


def as_number(value: Any) -> float:
    """The value of a plain number or a boolean, typed or as text, and otherwise NaN."""
    if type(value) is float or isinstance(value, Real | np.bool_):
        return float(value)
    text = _normalised(value).lower()
    try:  # Python would read 1_2 as 12
        return math.nan if "_" in text else float(cells.BOOLEANS.get(text, text))
    except ValueError:
        return math.nan


NUMBER = Reading("number")
_PLAIN_PARSERS = {"number": as_number, "date": dates.as_date, "duration": dates.as_duration}


def likely_readings(cell: Any) -> list[Reading]:
    """Every reading that may fit this cell, the plain ones first."""
    if isinstance(cell, str) and not any(map(str.isdigit, cell)):  # only "true", "inf" and the like
        return [] if math.isnan(as_number(cell)) else [NUMBER]
    found = [Reading(kind) for kind, parse in _PLAIN_PARSERS.items() if not math.isnan(parse(cell))]
    if affixes := _AFFIXES.fullmatch(_normalised(cell)):
        found += [Reading("number", (decimal,), affixes[1], affixes[2]) for decimal in THOUSANDS]
    return found + [Reading("date", (form,)) for form in dates.likely_formats(cell)]


def _normalised(value: Any) -> str:
    """The cell's text, with a typographic minus sign or apostrophe in ASCII."""
    return cells.as_text(value).replace("\u2212", "-").replace("\u2019", "'")


@lru_cache(maxsize=256)
def _amount_pattern(reading: Reading) -> re.Pattern[str]:
    decimal, prefix, suffix = reading.formats[0], reading.prefix, reading.suffix
    whole = ["0", "[1-9][0-9]*"]
    whole += [f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+" for mark in THOUSANDS[decimal]]
    whole += ["[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"] * (decimal == ".")  # lakhs: 12,34,567
    fraction = f"[{decimal}][0-9]+"
    number = f"(?:(?:{'|'.join(whole)})(?:{fraction})?|{fraction})"
    before, after = prefix and f"{re.escape(prefix)} ?", suffix and f" ?{re.escape(suffix)}"
    signed = (
        f"[-+]?{before}{number}{after}",  # -$12
        rf"\({before}{number}{after}\)",  # ($12)
        rf"{before}(?:-{number}|\({number}\)){after}",  # $-12 or $(12)
    )
    return re.compile(f"(?:{'|'.join(signed)})")
