"""SQL that reads a column's cells as `Reading` and `Levels` read them in Python.

The query cannot know a column's type, so it starts from the cell cast to text, which every
database can do for every type. Where it cannot be sure what Python would read, a number is NULL
and a level is DOUBTFUL. Such a row gets no probability.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from minilearn.tables import sql
from minilearn.tables.reading import dates, readings
from minilearn.tables.reading.cells import MISSING_NUMBERS
from minilearn.tables.reading.levels import READ_AS_MISSING, UNSEEN, Levels
from minilearn.tables.reading.readings import Reading

DOUBTFUL = -2  # the code of a cell whose level SQL cannot settle
DIGITS, MINUS = "0123456789", "\u2212"
BOOLEANS = {"true": "1", "false": "0"}
THIN_SPACES = "\u00a0\u2009\u202f"  # Python reads these as ordinary spaces
UNIT_SIGNS = "\u00b2\u00b3\u00b5\u2103\u33a1"  # ², ³, µ, ℃ and ㎡, which Python normalises
# ASCII, lower-case accented letters and curly quotes, which Unicode normalisation leaves alone.
SAFE = "".join(map(chr, [*range(0x20, 0x7F), *range(0xDF, 0x100), *range(0x2018, 0x2020)]))
EXACT_FLOATS = 1e15  # larger whole numbers may share a float, or lose digits when cast to text
MARCH_OF_YEAR_0 = -719_469  # in days from 1970, less one because days of the month count from 1


class NotInSql(ValueError):
    """A column that SQL cannot read. The message follows its name, and gives cause and remedy."""


class Parts:
    """Intermediate results, each computed once. Step k may use the names from earlier steps."""

    def __init__(self) -> None:
        self.steps: list[dict[str, str]] = [{}, {}, {}]  # the name of each expression

    def name(self, step: int, expression: str) -> str:
        return self.steps[step].setdefault(expression, f"part{step}_{len(self.steps[step])}")

    def text(self, cell: str, exact: bool = False) -> str:
        """The cell as text, which is '' for a missing value. Unless `exact`, it is trimmed."""
        text, padding = f"CAST({cell} AS TEXT)", sql.string(" \t\r\n" + THIN_SPACES)
        text = text if exact else f"NULLIF(TRIM({text}, {padding}), '?')"
        return self.name(0, f"COALESCE({text}, '')")


# Numbers


def as_number(reading: Reading, cell: str, may_be_boolean: bool, parts: Parts) -> str:
    """A float, which is NULL for a missing value and for a cell that cannot be read."""
    if reading.kind == "duration":
        raise NotInSql(
            "holds durations, which databases have no common form for. Fit on a number, such as "
            "column.dt.total_seconds(), and compute the same in a view."
        )
    if reading.kind == "date" and reading.formats:
        raise NotInSql(
            f"holds {reading}, which SQL cannot read. Fit on the column as pd.to_datetime "
            "returns it, and store it as a date or as ISO 8601 text."
        )
    if reading.kind == "date":
        return _days(parts.text(cell), parts)
    text, cell = parts.text(cell), parts.name(0, cell)
    if not reading.formats:
        return _plain_number(text, "" if may_be_boolean else cell)
    amount = _amount(text, reading, parts)
    return f"CASE WHEN {_is_typed(cell)} THEN {_plain_number(text, cell)} ELSE {amount} END"


def is_missing_number(text: str) -> str:
    """This searches one string of all the words, which is quicker to plan than a long list."""
    words = f"|{'|'.join(sorted(MISSING_NUMBERS | {'-nan'}))}|"  # DuckDB gives NaN a sign
    rest = f"REPLACE({sql.string(words)}, '|' || LOWER({text}) || '|', '')"
    return f"(LENGTH({rest}) < {len(words)} AND {text} NOT LIKE '%|%')"


def _plain_number(text: str, cell: str = "") -> str:
    """A number such as -1.5e3, or a boolean. If `cell` is given and typed, all its digits are kept.

    Leave `cell` out where the column may be boolean, which PostgreSQL refuses to cast to a float.
    """
    tidy = _replaced(text, {MINUS: "-"})
    boolean = f"CASE LOWER({text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
    typed = f"WHEN CAST({cell} AS TEXT) = {tidy} THEN {_float(cell)} " if cell else ""
    return f"CASE WHEN NOT {_is_plain(text)} THEN {boolean} {typed}ELSE {_float(tidy)} END"


def _is_plain(text: str) -> str:
    """Whether the text is a number. SQLite would cast the start of any text, such as 1.2.3."""
    exponent = f"RTRIM(LOWER(LTRIM(LTRIM({text}, '+-{MINUS}'), '.{DIGITS}')), '{DIGITS}')"
    return (
        f"({_is_in(exponent, '', 'e', 'e+', 'e-')} AND {text} NOT LIKE '%.%.%' "
        f"AND SUBSTR({text}, 2, 1) NOT IN ('+', '-', '{MINUS}') AND RTRIM({text}, '+-eE') = {text} "
        f"AND SUBSTR(LTRIM({text}, '+-{MINUS}.'), 1, 1) NOT IN ('', 'e', 'E'))"
    )


def _is_typed(cell: str) -> str:
    """Whether the cell is a number and not text. The databases share no function for that.

    DuckDB and PostgreSQL give a literal the type of the column beside it, so '00' loses a digit.
    SQLite sorts a number before all text, so the cell and its text compare differently with ' 0'.
    """
    in_others = f"CAST(COALESCE(NULLIF({cell}, {cell}), '00') AS TEXT) <> '00'"
    in_sqlite = f"(COALESCE({cell}, {cell}) < ' 0') <> (CAST({cell} AS TEXT) < ' 0')"
    return f"({in_others} OR {in_sqlite})"


def _amount(text: str, reading: Reading, parts: Parts) -> str:
    """An amount such as ($1,200.50) or 50 m², in the forms that `Reading` reads."""
    units = {c: unicodedata.normalize("NFKC", c) for c in UNIT_SIGNS}
    changes = {c: normal for c, normal in units.items() if normal in reading.suffix}
    # < and > stand for the currency and the unit, since a unit may hold a digit, as m2 does.
    changes |= {"<": "?", ">": "?", reading.suffix: ">", reading.prefix: "<", MINUS: "-"}
    text = parts.name(1, _replaced(text, changes | dict.fromkeys(THIN_SPACES, " ")))
    digits, signs = f"TRIM({text}, '+-() <>')", dict[str, int]()
    for a, b in (("<" * bool(reading.prefix), ">" * bool(reading.suffix)), ("", "")):
        signs |= {f"{a}#{b}": 1, f"+{a}#{b}": 1, f"-{a}#{b}": -1, f"({a}#{b})": -1}
        signs |= {f"{a}-#{b}": -1, f"{a}(#){b}": -1}
    sign = sql.Joins().lookup(f"REPLACE(REPLACE({text}, {digits}, '#'), ' ', '')", signs, "NULL")
    # If training left the decimal mark open, Python reads 1.5 and 1,5, and refuses 1.500.
    decimal, is_open = reading.formats[0], len(reading.formats) > 1
    marks = dict.fromkeys(readings.THOUSANDS[decimal] + "\u2019", "_") | {decimal: "."}
    marks |= {",": ".", ".": "."} if is_open else {}
    number = _replaced(digits, {"_": "?", "g": "?"} | marks)
    # In the shape, each digit is 0 and each group of thousands or lakhs is g: 1,234.5 is 0g.0.
    groups = {"_000": "g"} | ({"_00_00g": "g", "_00g": "g"} if decimal == "." else {})
    shape = parts.name(2, _replaced(_shape(number), groups))
    fraction = f"LTRIM(LTRIM({shape}, '0'), 'g')"
    is_valid = (
        f"SUBSTR({fraction}, 1, 2) || RTRIM({fraction}, '0') IN ('', '.0.') "
        f"AND SUBSTR({shape}, 1, 1) IN ('0', '.') AND {shape} NOT LIKE '%0000g%' "
        f"AND ({digits} NOT LIKE '0_%' OR {shape} LIKE '0.%')"
    ) + f" AND {shape} NOT LIKE '%.000'" * is_open
    return f"CASE WHEN {is_valid} THEN {sign} * {_float(_replaced(number, {'_': ''}))} END"


def _days(text: str, parts: Parts) -> str:
    """Days since 1970 of `2009-05-24 13:05:07.25+02:00`, which may end after any of its parts.

    Date functions differ in every database, so this is the calendar's arithmetic. With years that
    begin in March, a leap day is the last of its year, and the months have 30.6 days on average.
    """

    def field(source: str, start: int, length: int = 2) -> str:
        return _float(f"'0' || SUBSTR({source}, {start}, {length})")

    def first_day(month: str) -> str:
        is_early = f"CASE WHEN {month} < 3 THEN 1 ELSE 0 END"
        year = f"({field(text, 1, 4)} - {is_early})"
        leap_days = f"FLOOR({year} / 4) - FLOOR({year} / 100) + FLOOR({year} / 400)"
        in_year = f"FLOOR((153 * ({month} - 3 + 12 * {is_early}) + 2) / 5)"
        return f"(365 * {year} + {leap_days} + {in_year})"

    zone = parts.name(1, f"LTRIM(SUBSTR({text}, 12), ':.{DIGITS}')")
    shape = parts.name(1, _replaced(_shape(text), {"/": "-", "T": " "}))
    time = f"SUBSTR({text}, 12, LENGTH(SUBSTR({text}, 12)) - LENGTH({zone}))"
    offset = _replaced(zone, {":": ""})
    local = f"SUBSTR({shape}, 1, LENGTH({text}) - LENGTH({zone}))"  # the shape without the zone
    is_iso = (
        f"({local} IN ('0000-00-00', '0000-00-00 00:00', '0000-00-00 00:00:00') OR "
        f"RTRIM({local}, '0') = '0000-00-00 00:00:00.') AND "
        + _is_in(f"REPLACE({_shape(offset)}, '-', '+')", "", "Z", "+00", "+0000", "+000000")
    )
    month, day = field(text, 6), field(text, 9)
    hour, minute, second = field(time, 1), field(time, 4), field(time, 7, 9)
    exists = (
        f"{field(text, 1, 4)} > 0 AND {month} BETWEEN 1 AND 12 AND {day} BETWEEN 1 AND "
        f"{first_day(f'({month} + 1)')} - {first_day(month)} "
        f"AND {hour} < 24 AND {minute} < 60 AND {second} < 60 AND {field(offset, 2)} < 24"
    )
    seconds = (
        f"86400 * ({first_day(month)} + {day} + ({MARCH_OF_YEAR_0})) + 3600 * {hour} + "
        f"60 * {minute} + {second} + CASE SUBSTR({zone}, 1, 1) WHEN '-' THEN 1 ELSE -1 END * "
        f"(3600 * {field(offset, 2)} + 60 * {field(offset, 4)} + {field(offset, 6)})"
    )
    return f"CASE WHEN {is_iso} THEN CASE WHEN {exists} THEN ({seconds}) / 86400 END END"


# Levels


def as_level(levels: Levels, cell: str, parts: Parts, joins: sql.Joins) -> str:
    """The cell's code: by its spelling, or else by its value, or else by its loose form.

    The expression is built from the last of these outwards, and each falls back on `code`.
    """
    if any("\0" in spelling for spelling in levels.codes):
        raise NotInSql("has a level with a NUL character, which SQL cannot hold. Remove it.")
    by_form = {k: DOUBTFUL if c == UNSEEN else c for k, c in levels.by_letters.items()}
    booleans = {word: by_form[digit] for word, digit in BOOLEANS.items() if digit in by_form}
    # pandas reads n/a as missing, and a database may hold Yes or Y as true. Such a word is in doubt
    # unless training has given it a code.
    in_doubt = [k for k in BOOLEANS if k not in booleans] + READ_AS_MISSING * ("" in levels.codes)
    codes = dict.fromkeys(in_doubt, DOUBTFUL) | levels.codes
    text = parts.text(cell, levels.exact)
    unknown = _unknown_code(levels, text, joins)
    if levels.exact:
        code = joins.lookup(text, booleans, unknown)
    else:
        code = _by_loose_form(by_form | booleans, text, unknown, joins)
    # A database may have made a date or a time of a level, and spell it in this way.
    is_time = f"{text} LIKE '____-__-__%' OR {text} LIKE '__:__:__%'"
    code = f"CASE WHEN {is_time} THEN {DOUBTFUL} ELSE {code} END"
    forms = {form: code for form, code in by_form.items() if code != levels.codes.get("")}
    value, by_value = _values(forms, cell, text, parts)
    if value:
        if any(number % 1 for number in by_value):  # SQLite's text of a fraction has lost digits
            codes = {k: c for k, c in codes.items() if readings.as_number(k) not in by_value}
        # A new whole number is surely no level. A new fraction may be a level that was rounded.
        if_new = f"CASE WHEN {value} = FLOOR({value}) THEN {unknown} ELSE {DOUBTFUL} END"
        found = joins.lookup(value, by_value, if_new)
        code = f"CASE WHEN {value} IS NULL THEN {code} ELSE {found} END"
    elif any(form.lstrip("-.")[:1].isdigit() for form in forms):
        # Among words, Python ignores only the leading zeros and the ".0" of a whole number.
        by_digits = {form.lstrip("0"): code for form, code in forms.items() if form.isdigit()}
        found = joins.lookup(f"LTRIM(REPLACE({text}, '.0', ''), '0')", by_digits, unknown)
        is_whole = f"LTRIM({text}, '{DIGITS}') IN ('', '.0') AND {text} NOT IN ('', '.0')"
        code = f"CASE WHEN {_is_plain(text)} THEN {DOUBTFUL} ELSE {code} END"
        code = f"CASE WHEN {is_whole} THEN {found} ELSE {code} END"
    return joins.lookup(text, codes, code)


def _unknown_code(levels: Levels, text: str, joins: sql.Joins) -> str:
    """The code of a cell that matches no level: the pool's, or UNSEEN."""
    if not all(isinstance(outline, str) for outline in levels.outlines):
        raise NotInSql("has rare levels that its file knows only by checksums. Fit it again.")
    pool = len(levels.names) - 1
    if not levels.outlines:
        return str(pool if levels.has_pool else UNSEEN)
    # Files of format 2 know a pooled value by its first character, length and last character.
    whole = f"REPLACE({text}, '.0', '')"
    text = f"CASE LTRIM({text}, '-{DIGITS}') WHEN '.0' THEN {whole} ELSE {text} END"
    outline = f"SUBSTR({text}, 1, 1) || LENGTH({text}) || SUBSTR({text}, LENGTH({text}))"
    code = joins.lookup(outline, dict.fromkeys(levels.outlines, pool), UNSEEN)
    return f"CASE WHEN {text} LIKE '%  %' THEN {DOUBTFUL} ELSE {code} END"


def _by_loose_form(by_form: dict[str, int], text: str, unknown: str, joins: sql.Joins) -> str:
    """The code of the text in lower case, with single spaces and without a final full stop.

    SQL cannot normalise Unicode, and SQLite lowers only ASCII letters. So text is in doubt if it
    has a character that is neither in SAFE nor a letter of some level's loose form.
    """
    safe = SAFE + "".join(sorted(filter(str.isalpha, set("".join(by_form)) - set(SAFE))))
    # A tab, which no safe text has, marks each space and the end of the text.
    single = _replaced(f"LOWER({text})", {"ß": "ss", " ": " \t", "\t ": "", "\t": ""})
    form = f"REPLACE({single} || '\t', '.\t', '\t')"
    code = joins.lookup(form, {f"{key}\t": code for key, code in by_form.items()}, unknown)
    is_safe = f"LTRIM({text}, {sql.string(safe)}) = ''"
    return f"CASE WHEN {is_safe} THEN {code} ELSE {DOUBTFUL} END"


def _values(
    forms: dict[str, int], cell: str, text: str, parts: Parts
) -> tuple[str, dict[Any, int]]:
    """The cell's value and each value's code, if all the levels are numbers, dates or times.

    A database that holds such a column typed will spell its values in a way of its own.
    """
    if not forms:
        return "", {}
    if not any(np.isnan(dates.as_duration(form)) for form in forms):
        raise NotInSql("has durations as levels, which SQL cannot match. Give them names.")
    for day in ("", "1970-01-01 "):  # a time of day is read as a time on the first day
        if not np.isnan(days := [dates.as_date(day + form.upper()) for form in forms]).any():
            value = _days(f"('{day}' || {text})", parts)
            return parts.name(2, value), _unambiguous(days, forms.values())
    if not np.isfinite(numbers := np.array([readings.as_number(form) for form in forms])).all():
        return "", {}
    codes = np.where(np.abs(numbers) >= EXACT_FLOATS, DOUBTFUL, list(forms.values()))
    # A fraction may have been a float32 in training, or may be one in the database.
    is_fraction = numbers % 1 > 0
    singles = numbers[is_fraction].astype(np.float32)
    by_single = _unambiguous([*singles, *singles.astype(str)], np.tile(codes[is_fraction], 2))
    value = _plain_number(text, parts.name(0, cell) if is_fraction.any() else "")
    return parts.name(2, value), by_single | _unambiguous(numbers, codes)


def _unambiguous(values: Iterable[Any], codes: Iterable[Any]) -> dict[float, int]:
    """The code of each value, or DOUBTFUL where two levels have the same value."""
    found: dict[float, int] = {}
    for value, code in zip(map(float, values), map(int, codes)):
        found[value] = code if found.get(value, code) == code else DOUBTFUL
    return found


def _is_in(text: str, *options: str) -> str:
    """DuckDB plans a join for each IN with over three options, which is slow on wide tables."""
    return f"{sql.Joins().lookup(text, dict.fromkeys(options, 1), 0)} = 1"


def _shape(text: str) -> str:
    """The text with every digit as 0."""
    return _replaced(text, dict.fromkeys(DIGITS[1:], "0"))


def _replaced(text: str, changes: dict[str, str]) -> str:
    for old, new in changes.items():
        text = f"REPLACE({text}, {sql.string(old)}, {sql.string(new)})" if old else text
    return text


def _float(cell: str) -> str:
    return f"CAST({cell} AS DOUBLE PRECISION)"
