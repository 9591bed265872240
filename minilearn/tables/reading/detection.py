"""Deciding how a column of text is read: as numbers, as dates, as levels, or not without help.

Each part of the data lists the readings that fit all its cells, and the lists are intersected. A
column is refused if two readings fit and disagree, or if one fits all but a few stray cells.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import numpy as np

from minilearn.engine import Array, listing
from minilearn.tables.reading import amounts, dates
from minilearn.tables.reading.cells import (
    as_array,
    as_list,
    as_strings,
    as_text,
    factorize,
    is_missing_number,
)
from minilearn.tables.reading.levels import Counts
from minilearn.tables.reading.readings import NUMBER, PLAIN, Reading, without_repeats

PROBED_ROWS = 100  # are tried first, because nearly every wrong reading fails on them
POINT_CURRENCIES = {"$", "£", "¥", "₹"}  # $1,200 is never a dollar and twenty cents
FLOAT_DIGITS = 16  # a float64 keeps no more, so longer runs of digits are codes

# Telling levels from numbers or dates that have a few stray words among them:
COMMONEST_CELLS = 20  # if these are all words, the column holds levels
JUDGED_CELLS = 500  # distinct values, which are enough to judge by
FEW_STRAYS, STRAY_FRACTION = 3, 0.25  # more words than both of these are levels
MOST_ANSWERS = 6  # whole numbers that, beside a word, are answers to a question: 1, 2, 3, never
MOST_STEPS = 100  # whole numbers that, beside bounds such as >20, lose little as levels

DigitShape = tuple[int, bool]  # the length of a run of digits, and whether it has a leading zero


@dataclass
class Candidates:
    """The readings that fit some rows of a column. `a + b` are those that fit both a and b."""

    readings: list[Reading] | None = None  # None if every cell is missing, so that any would fit
    # For the readings (a, b), a cell to which a gives a larger magnitude than b does.
    conflicts: dict[tuple[Reading, Reading], Any] = field(default_factory=dict)
    unread: list[Any] = field(default_factory=list)  # the cell at which the last reading failed
    shapes: set[DigitShape] = field(default_factory=set)  # if the cells are plain numbers
    years: set[tuple[str, int]] = field(default_factory=set)  # that each date format finds
    has_short_years: bool = False

    @staticmethod
    def of(values: Any, weights: Array | None = None) -> Candidates:
        values = values if weights is None or weights.all() else values[weights > 0]
        probe = values[:: len(values) // PROBED_ROWS + 1]
        if not (first := _first_present(probe) or _first_present(factorize(values)[1])):
            return Candidates()
        parsed, unread = _parse_by_each(_readings_for(*first), probe)
        if parsed:
            values = without_repeats(values)[1]
            # A lone reading has no rival to compare numbers with, so most cells need no parsing.
            cells = values if len(parsed) > 1 else next(iter(parsed)).doubtful(values)
            parsed, unread = _parse_by_each(parsed, cells)
        if not parsed:
            return Candidates([], unread=unread or first)
        conflicts = {
            (a, b): values[np.argmax(larger)]
            for a, b in permutations(parsed, 2)
            if (larger := np.abs(parsed[a]) > np.abs(parsed[b])).any()
        }
        found = Candidates(list(parsed), conflicts)
        found.shapes = _digit_shapes(values) if NUMBER in parsed else set()
        for reading, days in parsed.items():
            if "%y" in (form := "".join(reading.formats)):
                found.years |= {(form, year) for year in dates.years_of(days)}
                found.has_short_years = dates.has_short_years(as_strings(values[~np.isnan(days)]))
        return found

    def __add__(self, other: Candidates) -> Candidates:
        if self.readings is None or other.readings is None:
            return other if self.readings is None else self
        return Candidates(
            [reading for reading in self.readings if reading in other.readings],
            other.conflicts | self.conflicts,
            self.unread or other.unread,
            self.shapes | other.shapes,
            self.years | other.years,
            self.has_short_years or other.has_short_years,
        )

    @property
    def is_categorical(self) -> bool:
        """Whether no reading fits the column, or its digits are codes such as 02134."""
        return not self.readings or (NUMBER in self.readings and _are_codes(self.shapes))

    def with_years(self, reading: Reading) -> Reading:
        """The reading with the century of its two-digit years, or else held to four digits."""
        years = {year for form, year in self.years if form in reading.formats}
        if years and self.has_short_years:
            return replace(reading, first_year=dates.first_year_for(years))
        return replace(reading, formats=tuple(f.replace("%y", "%Y") for f in reading.formats))


class _Unclear(Exception):
    """The cause and the remedy, to follow a column's name."""


def choose_readings(
    columns: Iterable[tuple[Any, Candidates, Counts | None]],
) -> list[Reading | None]:
    """For each named column its reading, or None for levels. One error lists all unclear ones."""
    readings, problems = [], []
    for name, candidates, counts in columns:
        try:
            readings.append(_choose(name, candidates, counts))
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


def _choose(name: Any, candidates: Candidates, counts: Counts | None) -> Reading | None:
    if candidates.readings == [] and counts:
        _refuse_strays(name, counts, candidates.unread)
    if not candidates.readings or candidates.is_categorical:
        return None
    first = candidates.readings[0]
    if not first.formats:  # as read_csv itself would take it: 1.234 is never a thousand
        return first
    readings = [reading for reading in candidates.readings if reading.kind == first.kind]
    for a, b in permutations(readings, 2):
        if (cell := candidates.conflicts.get((a, b))) is None:
            continue
        if a == first and first.prefix in POINT_CURRENCIES and (b, a) not in candidates.conflicts:
            return first
        rivals = [candidates.with_years(reading) for reading in readings if reading in (a, b)]
        raise _Unclear(_ambiguity(name, cell, rivals))
    return candidates.with_years(replace(first, formats=tuple(r.formats[0] for r in readings)))


def _readings_for(cell: Any) -> list[Reading]:
    """Every reading that may fit this cell, the plain ones first."""
    if isinstance(cell, str) and not any(map(str.isdigit, cell)):  # only "true", "inf" and the like
        return [] if np.isnan(amounts.as_number(cell)) else [NUMBER]
    found = [reading for reading in PLAIN.values() if not np.isnan(reading.parse_cell(cell))]
    if affixes := amounts.affixes(cell):
        found += [Reading("number", (decimal,), *affixes) for decimal in amounts.THOUSANDS]
    return found + [Reading("date", (form,)) for form in dates.likely_formats(cell)]


def _parse_by_each(readings: Iterable[Reading], cells: Any) -> tuple[dict[Reading, Array], list]:
    """The numbers by each reading that fits every cell, and a cell at which the last one failed."""
    parsed, unread = {}, []
    for reading in readings:
        numbers = reading.parse(cells)
        if failed := _first_present(factorize(cells[np.isnan(numbers)])[1]):
            unread = failed
        else:
            parsed[reading] = numbers
    return parsed, unread


def _first_present(values: Any) -> list[Any]:
    """A list of the first cell that is not missing, or an empty one."""
    return next(([cell] for cell in values if not is_missing_number(cell)), [])


def _digit_shapes(numbers: Any) -> set[DigitShape]:
    """The shapes that occur. A cell that is not digits alone has the length 0."""
    if not all(as_text(x).isdigit() or is_missing_number(x) for x in numbers[:PROBED_ROWS]):
        return {(0, False)}
    texts = as_strings(numbers).str.strip()
    is_digits = texts.str.isdigit().fillna(False).to_numpy(bool)
    lengths, padded = texts[is_digits].str.len(), texts[is_digits].str.startswith("0")
    shapes = {(n, pad) for pad in (False, True) for n in lengths[padded == pad].unique().tolist()}
    others = {as_text(x) for x in factorize(numbers[~is_digits])[1] if not is_missing_number(x)}
    shapes |= {(len(text) if text.isdigit() else 0, text[0] == "0") for text in others}
    return {(n, pad and n > 1) for n, pad in shapes}


def _are_codes(shapes: set[DigitShape]) -> bool:
    """Whether digits are padded with zeros (not just a stray 007), or are too many for a float."""
    lengths, padded = {n for n, _ in shapes}, [n for n, pad in shapes if pad]
    is_padded = bool(padded) and (len(lengths) == 1 or max(padded) > len("007"))
    return 0 not in lengths and (is_padded or max(lengths, default=0) > FLOAT_DIGITS)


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


def _refuse_strays(name: Any, counts: Counts, unread: list[Any]) -> None:
    """No reading fits every cell. Raise if one fits nearly all, since those are then no levels."""
    if not any(map(_readings_for, counts.values[:COMMONEST_CELLS])):
        return
    cells = _cells_to_judge(counts.values)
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
        have_digits = bool(strays) and all(re.search(r"\d", as_text(cell)) for cell in strays)
        most_levels = MOST_STEPS if have_digits and second_best <= FEW_STRAYS else MOST_ANSWERS
        repeats_header = as_text(name) in map(as_text, strays)
        if are_whole and not repeats_header and len(parsed[best]) <= most_levels:
            return
        if best == NUMBER and _are_codes(_digit_shapes(as_array(list(parsed[best])))):
            return
    found = f"also {listing(strays, 3)}" if strays else "not all written in one way"
    held = "dates" if best.kind == "date" else best
    convert = "parse_dates= and date_format=" if best.kind == "date" else "converters="
    raise _Unclear(
        f"holds {held}, but {found}. If those cells are values, rewrite them like the rest, as "
        f"with read_csv's {convert}. Use its na_values= only if they mean missing, and its "
        "skiprows=, skipfooter= or header= if they are a title, a total or a header."
    )


def _cells_to_judge(distinct: Array) -> list[Any]:
    """They are chosen by a hash, so that the order of the rows does not matter."""
    if len(distinct) > JUDGED_CELLS:
        hashes = [zlib.crc32(ascii(cell).encode()) for cell in distinct]
        distinct = distinct[np.argpartition(hashes, JUDGED_CELLS)[:JUDGED_CELLS]]
    return sorted((cell for cell in as_list(distinct) if not is_missing_number(cell)), key=str)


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
