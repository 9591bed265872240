"""Finding the one reading that fits a column of text, from evidence that adds up over its rows."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, listing
from minilearn.tables.reading import amounts, dates
from minilearn.tables.reading.cells import (
    as_array,
    as_list,
    as_strings,
    as_text,
    factorize,
    is_number_gap,
    without_repeats,
)
from minilearn.tables.reading.levels import Counts
from minilearn.tables.reading.readings import NUMBER, PLAIN, Reading

PROBE = 100  # rows tried first, which is where nearly every wrong reading fails
GLANCE = 20  # if this many of the commonest cells are all words, those are no slips
JUDGED = 500  # distinct cells, enough to tell numbers with a few slips from words
POINT_CURRENCIES = {"$", "£", "¥", "₹"}  # $1,200 is never a dollar and twenty cents
FEW_SLIPS, SLIP_SHARE = 3, 0.25  # more words than both this count and this share are levels
FLOAT_DIGITS = 16  # a float64 keeps no more
MOST_CODES = 6  # whole numbers that, beside a word, are the answers to a question: 1, 2, 3, never
MOST_STEPS = 100  # whole numbers that, beside bounds such as >20, lose little as levels


@dataclass
class Evidence:
    """What some rows of a column say about its reading. The sum is what they say together."""

    readings: list[Reading] | None = None  # those that read every cell. None: all cells are gaps
    # For two readings, a cell to which the first gives the larger magnitude.
    conflicts: dict[tuple[Reading, Reading], Any] = field(default_factory=dict)
    unread: list[Any] = field(default_factory=list)  # cells that left no reading
    shapes: set[tuple[int, bool]] = field(default_factory=set)  # see _digit_shapes

    @staticmethod
    def of(values: Any, weights: Array | None = None) -> Evidence:
        values = as_array(values)
        values = values if weights is None or weights.all() else values[weights > 0]
        probe = values[:: len(values) // PROBE + 1]
        if not (unread := _first_present(probe) or _first_present(factorize(values)[1])):
            return Evidence()
        parsed, unread = _reading_all(_candidates(*unread), probe, unread)
        if parsed:
            values = without_repeats(values)[1]
            cells = values if len(parsed) > 1 else next(iter(parsed)).doubtful(values)
            parsed, unread = _reading_all(parsed, cells, [])
        if not parsed:
            return Evidence([], unread=unread)
        conflicts = {
            (a, b): values[np.argmax(larger)]
            for a, b in permutations(parsed, 2)
            if (larger := np.abs(parsed[a]) > np.abs(parsed[b])).any()
        }
        shapes = _digit_shapes(values) if NUMBER in parsed else set()
        return Evidence(list(parsed), conflicts, [], shapes)

    def __add__(self, other: Evidence) -> Evidence:
        if self.readings is None or other.readings is None:
            return other if self.readings is None else self
        readings = [reading for reading in self.readings if reading in other.readings]
        conflicts, unread = other.conflicts | self.conflicts, self.unread or other.unread
        return Evidence(readings, conflicts, unread, self.shapes | other.shapes)


def needs_counts(evidence: Evidence) -> bool:
    """Whether the column has no reading, and so may be one of levels."""
    return not evidence.readings or (NUMBER in evidence.readings and _are_codes(evidence.shapes))


def choose_readings(columns: Iterable[tuple[Any, Evidence, Counts | None]]) -> list[Reading | None]:
    """For each named column its reading, or None for categories. One error lists all in doubt."""
    readings, problems = [], []
    for name, evidence, counts in columns:
        try:
            readings.append(_choose(name, evidence, counts))
        except _Doubt as doubt:
            problems.append(
                f"Column {name!r} {doubt} If its values really are categories, pass "
                f"categorical=[{name!r}]."
            )
    if problems:
        heading = [f"{len(problems)} columns cannot be read without guessing."] * (
            len(problems) > 1
        )
        raise ValueError("\n".join(heading + problems))
    return readings


class _Doubt(Exception):
    """The cause and the remedy, to follow a column's name."""


def _choose(name: Any, evidence: Evidence, counts: Counts | None) -> Reading | None:
    readings = evidence.readings
    if not readings or needs_counts(evidence):
        if readings == [] and counts:
            _check_is_category(name, counts, evidence.unread)
        return None
    first = readings[0]
    if not first.formats:  # as read_csv itself would take it: 1.234 is never a thousand
        return first
    readings = [reading for reading in readings if reading.kind == first.kind]
    for a, b in permutations(readings, 2):
        if (cell := evidence.conflicts.get((a, b))) is None:
            continue
        if a == first and first.prefix in POINT_CURRENCIES and (b, a) not in evidence.conflicts:
            readings = [first]
            break
        raise _Doubt(_ambiguity(name, cell, *sorted((a, b), key=readings.index)))
    return replace(first, formats=tuple(reading.formats[0] for reading in readings))


def _candidates(cell: Any) -> list[Reading]:
    """Every reading that may fit this cell, the plain ones first."""
    found = [reading for reading in PLAIN.values() if not np.isnan(reading.parse_cell(cell))]
    if affixes := amounts.affixes(cell):
        found += [Reading("number", (decimal,), *affixes) for decimal in amounts.THOUSANDS]
    return found + [Reading("date", (form,)) for form in dates.likely_formats(cell)]


def _reading_all(
    readings: Iterable[Reading], cells: Any, unread: list[Any]
) -> tuple[dict[Reading, Array], list[Any]]:
    """The numbers of each reading that fits every cell, and a cell at which the last one failed."""
    parsed = {}
    for reading in readings:
        numbers = reading.parse(cells)
        if failed := _first_present(factorize(cells[np.isnan(numbers)])[1]):
            unread = failed
        else:
            parsed[reading] = numbers
    return parsed, unread


def _first_present(values: Any) -> list[Any]:
    return next(([cell] for cell in values if not is_number_gap(cell)), [])


def _digit_shapes(numbers: Any) -> set[tuple[int, bool]]:
    """The lengths that occur, and whether with a leading zero. Length 0: not digits alone."""
    if not all(as_text(cell).isdigit() or is_number_gap(cell) for cell in numbers[:PROBE]):
        return {(0, False)}
    texts = as_strings(numbers).str.strip()
    is_plain = texts.str.isdigit().fillna(False).to_numpy(bool)
    rest = {as_text(cell) for cell in factorize(numbers[~is_plain])[1] if not is_number_gap(cell)}
    lengths, padded = texts[is_plain].str.len(), texts[is_plain].str.startswith("0")
    shapes = {(n, pad) for pad in (False, True) for n in lengths[padded == pad].unique().tolist()}
    shapes |= {(len(text) * text.isdigit(), text[0] == "0") for text in rest}
    return {(n, pad and n > 1) for n, pad in shapes}


def _are_codes(shapes: set[tuple[int, bool]]) -> bool:
    """Digits padded with zeros to one length or beyond a stray 007, or too many for a float."""
    lengths, padded = {n for n, _ in shapes}, [n for n, pad in shapes if pad]
    is_fixed = bool(padded) and (len(lengths) == 1 or max(padded) > len("007"))
    return 0 not in lengths and (is_fixed or max(lengths, default=0) > FLOAT_DIGITS)


def _ambiguity(name: Any, cell: str, *readings: Reading) -> str:
    numbers = [reading.read([cell])[0] for reading in readings]
    if readings[0].kind == "number":
        return (
            f"holds numbers that read in two ways: {cell!r} is {numbers[0]:g} with a decimal point "
            f"and {numbers[1]:g} with a decimal comma. Say which with read_csv's thousands= or "
            "decimal=, or its converters= if they have a unit."
        )
    a, b = (
        f"{np.datetime64(int(day // 1), 'D')} as {reading.formats[0]}"
        for day, reading in zip(numbers, readings)
    )
    return (
        f"holds dates that read in two ways: {cell!r} is {a} and {b}, and no other cell settles "
        f"it. Say which with read_csv(..., parse_dates=[{name!r}], date_format=...) or "
        "pd.to_datetime(..., format=...)."
    )


def _check_is_category(name: Any, counts: Counts, unread: list[Any]) -> None:
    """No reading fits every cell. Refuse the column if one fits nearly all: the rest are slips."""
    cells: Any = counts.values
    if not any(map(_candidates, cells[:GLANCE])):
        return
    if len(cells) > JUDGED:  # chosen by hash, so that the order of the rows does not count
        hashes = [zlib.crc32(ascii(cell).encode()) for cell in cells]
        cells = cells[np.argpartition(hashes, JUDGED)[:JUDGED]]
    cells = sorted((cell for cell in as_list(cells) if not is_number_gap(cell)), key=str)
    candidates: dict[Reading, list[Any]] = {}
    for cell in cells:
        for reading in _candidates(cell):
            candidates.setdefault(reading, []).append(cell)
    parsed = {
        reading: {cell: x for cell, x in zip(own, reading.parse(as_array(own))) if not np.isnan(x)}
        for reading, own in candidates.items()
    }
    # Two ways of writing may be a mix of sources, as with kg and lb. More are codes: 1A to 30F.
    ways = Counter({reading: len(own) for reading, own in parsed.items() if own})
    if not ways:
        return
    best = ways.most_common(1)[0][0]
    others = [cell for cell in cells if cell not in parsed[best]]
    second = max(sum(cell in parsed[reading] for cell in others) for reading in ways)
    words, read = len(others) - second, len(parsed[best]) + second
    if words > max(min(FEW_SLIPS, read), read * SLIP_SHARE):
        return
    others = others or unread
    if best.kind == "number":
        is_whole = all(number.is_integer() for number in parsed[best].values())
        have_digits = all(re.search(r"\d", as_text(cell)) for cell in others) and bool(others)
        are_bounds = have_digits and second <= FEW_SLIPS
        is_header = as_text(name) in map(as_text, others)
        if is_whole and not is_header and ways[best] <= (MOST_STEPS if are_bounds else MOST_CODES):
            return
        if best == NUMBER and _are_codes(_digit_shapes(as_array(list(parsed[best])))):
            return
    found = f"also {listing(others, 3)}" if others else "not all written in one way"
    convert = "parse_dates= and date_format=" if best.kind == "date" else "converters="
    raise _Doubt(
        f"holds {best}, but {found}. If those cells are values, rewrite them like the rest, as "
        f"with read_csv's {convert}. Use its na_values= only if they mean missing, and its "
        "skiprows=, skipfooter= or header= if they are a title, a total or a header."
    )
