"""Deciding how a column of text is read: as numbers, as dates, as levels, or not without help.

The column is judged by its distinct values. It is refused if two readings fit them all and
disagree, or if one reading fits all but a few stray cells.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse, islice
from typing import Any

import numpy as np

from minilearn.engine import Array, listing
from minilearn.tables.reading import cells, dates
from minilearn.tables.reading.cells import FEW_CELLS, as_text, is_missing_number, sample_of
from minilearn.tables.reading.levels import Counts
from minilearn.tables.reading.readings import NUMBER, Reading, likely_readings

POINT_CURRENCIES = {"$", "£", "¥", "₹"}  # $1,200 is never a dollar and twenty cents
# A column holds levels if its words exceed both this count and this fraction of its other values.
FEW_STRAYS, STRAY_FRACTION = 3, 0.25
# Up to this many distinct integers are levels, if they are mixed with a word such as "never", or
# with bounds such as ">20".
MAX_LEVELS_WITH_WORDS, MAX_LEVELS_WITH_BOUNDS = 6, 100


class _Unclear(Exception):
    """The cause and the remedy, to follow a column's name."""


def count_texts(values: Any, weights: Array | None) -> Counts:
    """The values by which to judge a column of text.

    If a long column plainly holds many different numbers or dates, those of a sample will do.
    Counting them all would take longer than parsing them, and parsing reports any stray cell.
    """
    if len(values) > cells.SAMPLED_CELLS and cells.hardly_repeat(values):
        sample = Counts.of(sample_of(values), None if weights is None else sample_of(weights))
        with suppress(_Unclear):
            if _choose("", sample.values):
                return sample
    return Counts.of(values, weights)


def choose_readings(columns: Iterable[tuple[Any, Array]]) -> list[Reading | None]:
    """For each name and its distinct values, commonest first, a reading or None for levels.

    One error lists all the columns that are unclear.
    """
    readings, problems = [], []
    for name, distinct in columns:
        try:
            readings.append(_choose(name, distinct))
        except _Unclear as problem:
            problems.append(
                f"Column {name!r} {problem} If its values really are categories, pass "
                f"categorical=[{name!r}]."
            )
    if len(problems) > 1:
        problems.insert(0, f"{len(problems)} columns cannot be read without guessing.")
    if problems:
        raise ValueError("\n".join(problems))
    return readings


def _choose(name: Any, distinct: Array) -> Reading | None:
    """Readings are tried on the commonest values first, because nearly every wrong one fails."""
    commonest = islice(filterfalse(is_missing_number, distinct), FEW_CELLS)
    if not (tried := _try_readings(np.fromiter(commonest, object))):
        return None
    parsed, judged = {}, sample_of(distinct)
    for reading in (reading for reading in tried if not np.isnan(tried[reading]).any()):
        numbers = reading.parse(distinct)
        if len(unread := _present(distinct[np.isnan(numbers)])):
            judged = np.append(judged, unread[:1])
        else:
            parsed[_with_years(reading, distinct, numbers)] = numbers
    if not parsed:
        _refuse_strays(name, _present(cells.factorize(judged)[1]))
        return None
    first = next(iter(parsed))
    if not first.formats:  # as read_csv itself would take it: 1.234 is never a thousand
        return None if first == NUMBER and _are_codes(distinct) else first
    readings = [reading for reading in parsed if reading.kind == first.kind]
    for other in readings[1:]:
        excess = np.abs(parsed[first]) - np.abs(parsed[other])
        if (differs := np.abs(excess) > 0).any():
            if first.prefix in POINT_CURRENCIES and not (excess < 0).any():
                return first
            raise _Unclear(_ambiguity(name, distinct[differs.argmax()], [first, other]))
    return replace(first, formats=tuple(reading.formats[0] for reading in readings))


def _present(values: Array) -> Array:
    return values[[not is_missing_number(value) for value in values]]


def _try_readings(values: Array) -> dict[Reading, Array]:
    """The numbers in these values, by each reading that may fit one of the first few."""
    likely = (reading for value in values[:FEW_CELLS] for reading in likely_readings(value))
    return {reading: reading.parse(values) for reading in dict.fromkeys(likely)}


def _with_years(reading: Reading, values: Array, days: Array) -> Reading:
    """The reading with the century of its two-digit years, or else held to four digits."""
    if "%y" not in "".join(reading.formats):
        return reading
    is_date = ~np.isnan(days)
    if cells.as_strings(values[is_date]).str.contains("^[^:]*[0-9]{4}").all():
        return replace(reading, formats=(reading.formats[0].replace("%y", "%Y"),))
    return replace(reading, first_year=dates.first_year_for(days[is_date]))


def _are_codes(numbers: Array) -> bool:
    """Whether all are digits, and padded with zeros (not just a stray 007) or too long a number."""
    if not all(as_text(number).isdigit() or is_missing_number(number) for number in numbers):
        return False
    texts = [text for text in map(as_text, numbers) if text.isdigit()]
    padded = max((len(text) for text in texts if text.startswith("0")), default=0)
    is_padded = padded > len("007") or (padded > 1 and all(len(text) == padded for text in texts))
    return is_padded or max(map(float, texts)) > cells.EXACT


def _ambiguity(name: Any, cell: str, readings: list[Reading]) -> str:
    first, second = (reading.show(reading.read([cell])[0]) for reading in readings)
    if readings[0].kind == "number":
        return (
            f"holds numbers that read in two ways: {cell!r} is {first} with a decimal point and "
            f"{second} with a decimal comma. Say which with read_csv's thousands= or decimal=, or "
            "its converters= if they have a unit."
        )
    return (
        f"holds dates that read in two ways: {cell!r} is {first} as {readings[0].formats[0]} and "
        f"{second} as {readings[1].formats[0]}, and no other cell settles it. Say which with "
        f"read_csv(..., parse_dates=[{name!r}], date_format=...) or with "
        "pd.to_datetime(..., format=...)."
    )


def _refuse_strays(name: Any, values: Array) -> None:
    """Raise if nearly all values parse: the column holds numbers or dates, with a few bad cells."""
    best, numbers = _best_reading(values)
    is_read = ~np.isnan(numbers)
    strays = values[~is_read]
    # Two ways of writing may be a mix of sources, as with kg and lb. More are codes: 1A to 30F.
    words = np.isnan(_best_reading(strays)[1]).sum()
    readable = len(values) - words
    if words > max(min(FEW_STRAYS, readable), readable * STRAY_FRACTION):
        return
    if best == NUMBER and _are_codes(values[is_read]):
        return
    texts = [as_text(cell) for cell in strays]
    are_bounds = all(re.search(r"\d", text) for text in texts) and len(strays) - words <= FEW_STRAYS
    are_whole = best.kind == "number" and all(number.is_integer() for number in numbers[is_read])
    most_levels = MAX_LEVELS_WITH_BOUNDS if are_bounds else MAX_LEVELS_WITH_WORDS
    if are_whole and is_read.sum() <= most_levels and as_text(name) not in texts:  # not a header
        return
    held = "dates" if best.kind == "date" else best
    convert = "parse_dates= and date_format=" if best.kind == "date" else "converters="
    raise _Unclear(
        f"holds {held}, but also {listing(strays, 3)}. If those cells are values, rewrite them "
        f"like the rest, as with read_csv's {convert}. Use its na_values= only if they mean "
        "missing, and its skiprows=, skipfooter= or header= if they are a title, a total or a "
        "header."
    )


def _best_reading(values: Array) -> tuple[Reading, Array]:
    """The reading that fits the most values, and the numbers that it finds."""
    tried = _try_readings(values) or {NUMBER: np.full(len(values), np.nan)}
    return min(tried.items(), key=lambda item: np.isnan(item[1]).sum())
