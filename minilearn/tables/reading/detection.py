"""Deciding how a column of text is read: as numbers, as dates, as levels, or not without help.

The column is judged by its distinct values. It is refused if two readings fit them all and
disagree, or if one reading fits all but a few stray cells.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from minilearn.engine import Array, listing
from minilearn.tables.reading import amounts, dates
from minilearn.tables.reading.cells import as_array, as_list, as_strings, as_text, is_missing_number
from minilearn.tables.reading.levels import Counts
from minilearn.tables.reading.readings import NUMBER, PLAIN, Reading

SAMPLED_CELLS = 20_000
PROBED_CELLS = 100  # are tried first, because nearly every wrong reading fails on them
POINT_CURRENCIES = {"$", "£", "¥", "₹"}  # $1,200 is never a dollar and twenty cents
FLOAT_DIGITS = 16  # a float64 keeps no more, so longer runs of digits are codes

# Telling levels from numbers or dates that have a few stray words among them:
COMMONEST_CELLS = 20  # if these are all words, the column holds levels
JUDGED_CELLS = 500  # distinct values, which are enough to judge by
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
    if (step := len(values) // SAMPLED_CELLS) > 1:
        sample = Counts.of(values[::step], None if weights is None else weights[::step])
        with suppress(_Unclear):
            if len(sample.values) > SAMPLED_CELLS / 2 and _choose("", sample.values):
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
    if not (unread := _first_present(distinct)):
        return None
    parsed = dict.fromkeys(_readings_for(*unread), np.empty(0))
    for cells in (distinct[:: len(distinct) // PROBED_CELLS + 1], distinct):
        for reading in list(parsed):
            parsed[reading] = reading.parse(cells)
            if failed := _first_present(cells[np.isnan(parsed[reading])]):
                unread = failed
                del parsed[reading]
    if not parsed:
        _refuse_strays(name, distinct, unread)
        return None
    first = next(iter(parsed))
    if not first.formats:  # as read_csv itself would take it: 1.234 is never a thousand
        return None if first == NUMBER and _are_codes(distinct) else first
    readings = [reading for reading in parsed if reading.kind == first.kind]
    for a, b in permutations(readings, 2):
        if not (is_larger := np.abs(parsed[a]) > np.abs(parsed[b])).any():
            continue
        has_only_thousands = not (np.abs(parsed[a]) < np.abs(parsed[b])).any()
        if a == first and first.prefix in POINT_CURRENCIES and has_only_thousands:
            return first
        rivals = [_with_years(r, distinct, parsed[r]) for r in readings if r in (a, b)]
        raise _Unclear(_ambiguity(name, distinct[is_larger.argmax()], rivals))
    agreeing = replace(first, formats=tuple(reading.formats[0] for reading in readings))
    return _with_years(agreeing, distinct, parsed[first])


def _with_years(reading: Reading, cells: Array, days: Array) -> Reading:
    """The reading with the century of its two-digit years, or else held to four digits."""
    is_date = ~np.isnan(days)
    if "%y" in "".join(reading.formats) and dates.has_short_years(as_strings(cells[is_date])):
        return replace(reading, first_year=dates.first_year_for(days[is_date]))
    return replace(reading, formats=tuple(form.replace("%y", "%Y") for form in reading.formats))


def _readings_for(cell: Any) -> list[Reading]:
    """Every reading that may fit this cell, the plain ones first."""
    if isinstance(cell, str) and not any(map(str.isdigit, cell)):  # only "true", "inf" and the like
        return [] if np.isnan(amounts.as_number(cell)) else [NUMBER]
    found = [reading for reading in PLAIN.values() if not np.isnan(reading.parse_cell(cell))]
    if affixes := amounts.affixes(cell):
        found += [Reading("number", (decimal,), *affixes) for decimal in amounts.THOUSANDS]
    return found + [Reading("date", (form,)) for form in dates.likely_formats(cell)]


def _first_present(values: Any) -> list[Any]:
    """A list of the first cell that is not missing, or an empty one."""
    return next(([cell] for cell in values if not is_missing_number(cell)), [])


def _are_codes(numbers: Iterable[Any]) -> bool:
    """Whether all are digits, and padded with zeros (not just a stray 007) or very long."""
    lengths, padded = set(), set()
    for text in map(as_text, numbers):
        if text.isdigit():
            lengths.add(len(text))
            if text[0] == "0" and len(text) > 1:
                padded.add(len(text))
        elif not is_missing_number(text):
            return False
    is_padded = bool(padded) and (len(lengths) == 1 or max(padded) > len("007"))
    return is_padded or max(lengths) > FLOAT_DIGITS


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


def _refuse_strays(name: Any, distinct: Array, unread: list[Any]) -> None:
    """Raise if nearly all cells parse: the column holds numbers or dates, with a few bad cells."""
    if not any(map(_readings_for, distinct[:COMMONEST_CELLS])):
        return
    if len(distinct) > JUDGED_CELLS:  # chosen by a hash, so that the order of rows does not matter
        hashes = [zlib.crc32(ascii(cell).encode()) for cell in distinct]
        distinct = distinct[np.argpartition(hashes, JUDGED_CELLS)[:JUDGED_CELLS]]
    cells = sorted((cell for cell in as_list(distinct) if not is_missing_number(cell)), key=str)
    if not (parsed := _parse_where_possible(cells)):
        return
    best = max(parsed, key=lambda reading: len(parsed[reading]))
    strays = [cell for cell in cells if cell not in parsed[best]]
    # Two ways of writing may be a mix of sources, as with kg and lb. More are codes: 1A to 30F.
    second_best = max(sum(cell in numbers for cell in strays) for numbers in parsed.values())
    words, readable = len(strays) - second_best, len(parsed[best]) + second_best
    if words > max(min(FEW_STRAYS, readable), readable * STRAY_FRACTION):
        return
    strays = strays or unread
    if best.kind == "number":
        are_whole = all(number.is_integer() for number in parsed[best].values())
        have_digits = all(re.search(r"\d", as_text(cell)) for cell in strays)
        are_bounds = have_digits and second_best <= FEW_STRAYS
        most_levels = MAX_LEVELS_WITH_BOUNDS if are_bounds else MAX_LEVELS_WITH_WORDS
        repeats_header = as_text(name) in map(as_text, strays)
        if are_whole and not repeats_header and len(parsed[best]) <= most_levels:
            return
        if best == NUMBER and _are_codes(parsed[best]):
            return
    held = "dates" if best.kind == "date" else best
    convert = "parse_dates= and date_format=" if best.kind == "date" else "converters="
    raise _Unclear(
        f"holds {held}, but also {listing(strays, 3)}. If those cells are values, rewrite them "
        f"like the rest, as with read_csv's {convert}. Use its na_values= only if they mean "
        "missing, and its skiprows=, skipfooter= or header= if they are a title, a total or a "
        "header."
    )


def _parse_where_possible(cells: list[Any]) -> dict[Reading, dict[Any, float]]:
    """For each reading that fits any of these cells, the number in each cell that it fits."""
    likely: dict[Reading, list[Any]] = {}
    for cell in cells:
        for reading in _readings_for(cell):
            likely.setdefault(reading, []).append(cell)
    parsed = {
        reading: {c: x for c, x in zip(tried, reading.parse(as_array(tried))) if not np.isnan(x)}
        for reading, tried in likely.items()
    }
    return {reading: numbers for reading, numbers in parsed.items() if numbers}
