"""Reading a column's cells in SQL, as `Reading` and `Levels` read them in Python.

Each function takes the cell as text, from `as_text`, since that is the one type to which every
database casts every other.
"""

from __future__ import annotations

from minilearn.tables import sql
from minilearn.tables.reading.amounts import THOUSANDS
from minilearn.tables.reading.cells import NUMBER_GAPS
from minilearn.tables.reading.counts import UNSEEN, Spellings
from minilearn.tables.reading.levels import Levels
from minilearn.tables.reading.readings import Reading

DIGITS = "0123456789"
PADDING = " \t\r\n"
MARCH_OF_YEAR_0 = -719_469  # in days from 1970, less one because days of the month count from 1


class NotInSql(ValueError):
    """The cause and the remedy, to follow a column's name."""


def as_text(cell: str, exact: bool = False) -> str:
    """A gap is ''."""
    text = f"CAST({cell} AS TEXT)"
    text = text if exact else f"NULLIF(TRIM({text}, {sql.string(PADDING)}), '?')"
    return f"COALESCE({text}, '')"


def is_number_gap(text: str) -> str:
    """A search in one string, since DuckDB would plan a join for each long IN list."""
    gaps = f"|{'|'.join(sorted(NUMBER_GAPS | {'-nan'}))}|"  # DuckDB signs its NaN
    return f"LENGTH(REPLACE({sql.string(gaps)}, '|' || LOWER({text}) || '|', '')) < {len(gaps)}"


def as_number(reading: Reading, cell: str, text: str, is_boolean: bool) -> str:
    """A float, which is NULL for a gap and for a cell that cannot be read."""
    if reading.kind == "duration":
        raise NotInSql(
            "holds durations, which databases have no common form for. Fit on a number, such as "
            "column.dt.total_seconds(), and compute the same in a view."
        )
    if reading.kind == "date":
        if reading.formats:
            raise NotInSql(
                f"holds {reading}, which SQL cannot read. Fit on the column as pd.to_datetime "
                "returns it, and store it as a date or as ISO 8601 text."
            )
        return _days(text)
    if reading.formats:
        cell = text = _undecorated(reading, text)
    elif is_boolean:  # PostgreSQL casts no boolean to a float
        cell = text = _replaced(f"LOWER({text})", {"true": "1", "false": "0"})
    is_plain = f"LTRIM({text}, '+-.eE{DIGITS}') = '' AND LTRIM({text}, '+-.eE') <> ''"
    return f"CASE WHEN {is_plain} THEN {_float(cell)} END"


def as_level(levels: Levels, text: str) -> str:
    """The code of a spelling that training had, or else of the level that it is in lower case."""
    pool, outlines = len(levels.names) - 1, levels.pooled
    if any(isinstance(known, int) for known in outlines or ()):
        raise NotInSql("has rare levels that its file knows only by checksums. Fit it again.")
    loose = dict(Spellings(levels.codes, levels.exact).by_letters)
    if levels.exact:  # its text is taken as it is, but the database may hold numbers or booleans
        loose = {key: code for key, code in loose.items() if key.lstrip("-").isdigit()}
    loose |= {word: loose[key] for word, key in (("true", "1"), ("false", "0")) if key in loose}
    loose = {key: code for key, code in loose.items() if code != UNSEEN}
    tidy = (
        f"CASE LTRIM({text}, '-{DIGITS}') WHEN '.0' THEN REPLACE({text}, '.0', '') ELSE {text} END"
    )
    others = str(pool if outlines is None else UNSEEN)
    if outlines:
        outline = f"SUBSTR({tidy}, 1, 1) || LENGTH({tidy}) || SUBSTR({tidy}, LENGTH({tidy}))"
        others = _matched(outline, dict.fromkeys(map(str, outlines), pool), others)
    return _matched(text, levels.codes, _matched(f"LOWER({tidy})", loose, others))


def _matched(text: str, codes: dict[str, int], otherwise: str) -> str:
    if any("\0" in spelling for spelling in codes):
        raise NotInSql("has a level with a NUL character, which SQL cannot hold. Remove it.")
    cases = " ".join(f"WHEN {sql.string(spelling)} THEN {code}" for spelling, code in codes.items())
    return f"CASE {text} {cases} ELSE {otherwise} END" if codes else otherwise


def _undecorated(reading: Reading, text: str) -> str:
    """An amount as a plain number. If training left the decimal mark open, it may have none."""
    marks = dict.fromkeys([reading.suffix, reading.prefix, *" \u00a0\u202f'\u2019)"], "")
    marks |= {"(": "-", "\u2212": "-"}
    if len(reading.formats) == 1:
        marks |= {THOUSANDS[reading.formats[0]][0]: ""}
        marks.setdefault(",", ".")
    return _replaced(text, marks)


def _replaced(text: str, changes: dict[str, str]) -> str:
    for old, new in changes.items():
        text = f"REPLACE({text}, {sql.string(old)}, {sql.string(new)})" if old else text
    return text


def _days(text: str) -> str:
    """Days since 1970 of `2009-05-24 13:05:07.25+02:00`, which may end after any of its parts.

    Date functions differ in every database, so this is the calendar's arithmetic. With years that
    begin in March, a leap day is the last of its year, and the months have 30.6 days on average.
    """

    def part(source: str, start: int, length: int | str = 2) -> str:
        return _float(f"'0' || SUBSTR({source}, {start}, {length})")

    month = part(text, 6)
    is_early = f"CASE WHEN {month} < 3 THEN 1 ELSE 0 END"
    year = f"({part(text, 1, 4)} - {is_early})"
    days = (
        f"365 * {year} + FLOOR({year} / 4) - FLOOR({year} / 100) + FLOOR({year} / 400) + "
        f"FLOOR((153 * ({month} - 3 + 12 * {is_early}) + 2) / 5) + {part(text, 9)} + "
        f"({MARCH_OF_YEAR_0})"
    )
    zone = f"LTRIM(SUBSTR({text}, 12), ':.{DIGITS}')"
    time = f"SUBSTR({text}, 12, LENGTH(SUBSTR({text}, 12)) - LENGTH({zone}))"
    offset = _replaced(zone, {":": ""})
    seconds = (
        f"3600 * {part(time, 1)} + 60 * {part(time, 4)} + {part(time, 7, 9)} + "
        f"CASE SUBSTR({zone}, 1, 1) WHEN '-' THEN 1 ELSE -1 END * "
        f"(3600 * {part(offset, 2)} + 60 * {part(offset, 4)} + {part(offset, 6)})"
    )
    shape = _replaced(text, dict.fromkeys(DIGITS[1:], "0") | {"T": " ", "/": "-"})
    is_iso = (
        f"SUBSTR({shape}, 1, 16) IN ('0000-00-00', '0000-00-00 00:00') AND "
        f"LTRIM({zone}, 'Z+-:{DIGITS}') = ''"
    )
    return f"CASE WHEN {is_iso} THEN (86400 * ({days}) + {seconds}) / 86400 END"


def _float(cell: str) -> str:
    return f"CAST({cell} AS DOUBLE PRECISION)"
