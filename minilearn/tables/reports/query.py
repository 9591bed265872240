"""A fitted classifier as one query: from cells to text, numbers, logits and probabilities.

The query cannot know a column's type, so it starts from the cell cast to text, which every
database can do for every type. It then reads the cell as `Reading` and `Levels` do in Python. If it
cannot be sure of that, a number is NULL and a level is DOUBTFUL, and the row gets no probability.
"""

from __future__ import annotations

import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.reading import dates
from minilearn.tables.reading.cells import BOOLEANS, MISSING_NUMBERS
from minilearn.tables.reading.levels import READ_AS_MISSING, UNSEEN, Levels, loose_form, unambiguous
from minilearn.tables.reading.readings import NUMBER, THOUSANDS, Reading, as_number
from minilearn.tables.terms.encoding import Encoding

LARGEST_EXPONENT = 700  # PostgreSQL raises an error where exp overflows or underflows, near 709
LONGEST_NAME = 63  # bytes; PostgreSQL silently cuts off the rest
# This leaves out no row, but stops a planner from copying a step's expressions into each use.
ALL_ROWS = f"LIMIT {2**62 - 1} OFFSET 0"

DOUBTFUL = -2  # the code of a cell whose level SQL cannot settle
MISSING_WORDS = sorted(MISSING_NUMBERS | {"-nan"})  # DuckDB gives NaN a sign
DIGITS, MINUS = "0123456789", "\u2212"
THIN_SPACES = "\u00a0\u2009\u202f"  # Python reads these as ordinary spaces
UNIT_SIGNS = "\u00b2\u00b3\u00b5\u2103\u33a1"  # ², ³, µ, ℃ and ㎡, which Python normalises
# ASCII, lower-case accented letters and curly quotes, which Unicode normalisation leaves alone.
SAFE = "".join(map(chr, [*range(0x20, 0x7F), *range(0xDF, 0x100), *range(0x2018, 0x2020)]))
EXACT_FLOATS = 1e15  # larger whole numbers may share a float, or lose digits when cast to text

Codes = dict[Any, int]  # the code of the level that each text or value stands for
Step = dict[str, str]  # the expressions of one SELECT, by the names that it gives them


class NotInSql(ValueError):
    """A column that SQL cannot read. The message follows its name, and gives cause and remedy."""


class Parts:
    """The query's intermediate results, each computed once and given a name.

    They are columns of three SELECTs in a row, so step k may use the names from earlier steps.
    """

    def __init__(self) -> None:
        self.steps: list[dict[str, str]] = [{}, {}, {}]  # the name of each expression
        self.joins = sql.Joins()  # of the SELECT that follows those three

    def name(self, step: int, expression: str) -> str:
        return self.steps[step].setdefault(expression, f"part{step}_{len(self.steps[step])}")

    def text(self, cell: str, exact: bool = False) -> str:
        """The cell as text, which is '' for a missing value. Unless `exact`, it is trimmed."""
        text, padding = f"CAST({cell} AS TEXT)", sql.string(" \t\r\n" + THIN_SPACES)
        text = text if exact else f"NULLIF(TRIM({text}, {padding}), '?')"
        return self.name(0, f"COALESCE({text}, '')")


def to_sql(encoding: Encoding, coefficients: Array, classes: Array, table: Any, keep: Any) -> str:
    """`coefficients` has a column for each of `classes`: the positive class, or all of many."""
    path = [table] if isinstance(table, str) else table
    is_path = isinstance(path, tuple | list) and all(p and isinstance(p, str) for p in path)
    if not (is_path and path):
        raise ValueError(f"table must be a name, or a tuple of a schema and a name, not {table!r}.")
    keep = list(dict.fromkeys(keep)) if pd.api.types.is_list_like(keep) else [keep]
    outputs = ["probability"] if len(classes) == 1 else [f"probability_{c}" for c in classes]
    _check_names(list(dict.fromkeys(encoding.given_names + keep)), keep + outputs)

    parts, logit_joins = Parts(), sql.Joins()
    read, checked = _reading(encoding, parts)
    logits = {f"logit{k}": _logit(encoding, c, logit_joins) for k, c in enumerate(coefficients.T)}
    kept = {f"kept{k}": _cell(name) for k, name in enumerate(keep)}
    order = ""
    if parts.joins.tables or logit_joins.tables:  # a join may return the rows in another order
        kept, order = kept | {"row_index": "ROW_NUMBER() OVER ()"}, "\nORDER BY row_index"
    # Each step is a SELECT from the one before, with any joins and ordering that follow its FROM.
    first, *middle = ({name: x for x, name in step.items()} for step in parts.steps)
    carried = {alias: alias for alias in kept}
    steps = [(kept | first, ""), *(({"*": "*"} | step, "") for step in middle if step)]
    steps += [(carried | read, str(parts.joins)), (carried | checked, "")]
    steps += [(carried | logits, f"{logit_joins}{order}")]

    source, selects = ".".join(map(sql.identifier, path)) + " AS source", []
    for k, (step, rest) in enumerate(steps, 1):
        selects.append(f"minilearn_step{k} AS (\n{_select(step, source)}{rest} {ALL_ROWS}\n)")
        source = f"minilearn_step{k}"
    values = list(kept)[: len(keep)] + _probabilities(list(logits))
    result = dict(zip(map(sql.identifier, keep + outputs), values))
    return "WITH " + ",\n".join(selects) + "\n" + _select(result, source)


def _check_names(inputs: list[Any], outputs: list[Any]) -> None:
    """Refuse names that a database would cut short, or confuse because it ignores their case."""
    if long := [name for name in outputs if len(str(name).encode()) > LONGEST_NAME]:
        raise ValueError(
            f"The query would return a column {long[0]!r}, but PostgreSQL cuts a name to "
            f"{LONGEST_NAME} bytes. Give that column or class a shorter name."
        )
    for names in (inputs, outputs):
        seen: dict[bytes, Any] = {}
        for name in names:
            if (key := str(name).lower().encode()[:LONGEST_NAME]) in seen:
                raise ValueError(
                    f"A database cannot tell the columns {seen[key]!r} and {name!r} apart. Rename "
                    "that column or class, and fit again."
                )
            seen[key] = name


def _reading(encoding: Encoding, parts: Parts) -> tuple[Step, Step]:
    """One step reads each column as a number or a level's code, and the next one checks it.

    The second step's `doubt` is 0 if every cell of the row could be read, and otherwise NULL.
    """
    numbers, read, checked, tests, problems = encoding.numbers, Step(), Step(), [], []
    # Only a column of 0s and 1s, which a database may hold as booleans, has this variance.
    is_binary = np.isclose(numbers.std**2, numbers.mean * (1 - numbers.mean), 1e-9, atol=0)
    for i in sorted([*numbers.index_of, *encoding.categories]):
        cell, number, code = _cell(encoding.given_names[i]), sql.number(i), sql.code(i)
        try:
            if category := encoding.categories.get(i):
                read[code] = _level(category.levels, cell, parts)
                checked[code] = code
                tests.append(f"CASE WHEN {code} <> {DOUBTFUL} THEN 0 END")
                continue
            j = numbers.index_of[i]
            read[number] = _number(numbers.readings.get(j, NUMBER), cell, is_binary[j], parts)
            text = parts.text(cell)
            read[text], is_missing = text, _is_in(f"LOWER({text})", MISSING_WORDS)
            checked[number] = sql.clipped(number, *encoding.limits[:, j])
            tests.append(f"CASE WHEN ABS({number}) < 1e308 THEN 0 WHEN {is_missing} THEN 0 END")
        except NotInSql as problem:
            problems.append(f"Column {encoding.names[i]!r} {problem}")
    if problems:
        raise ValueError("\n".join(problems))
    return read, checked | {"doubt": sql.total(tests)}


def _logit(encoding: Encoding, coefficients: Array, joins: sql.Joins) -> str:
    terms = [*map(encoding.main_term, encoding.numbers.index_of), *encoding.spans.items()]
    parts = [term.sql(term.transform @ coefficients[span], joins) for term, span in terms]
    return sql.total(["doubt", sql.real(coefficients[-1]), *parts], "\n    + ")


def _probabilities(logits: list[str]) -> list[str]:
    """The sigmoid or the softmax, as `1 / sum(exp(other - logit))`, which cannot overflow."""
    everyone = ["0", *logits] if len(logits) == 1 else logits
    limits = -LARGEST_EXPONENT, LARGEST_EXPONENT
    odds = ([f"EXP({sql.clipped(f'{z} - {k}', *limits)})" for z in everyone] for k in logits)
    return [f"1 / ({sql.total(row)})" for row in odds]


def _cell(name: Any) -> str:
    """A column of the user's table. SQLite would take an unknown bare name for a string."""
    return f"source.{sql.identifier(name)}"


def _select(step: Step, source: str) -> str:
    columns = (name if value == name else f"{value} AS {name}" for name, value in step.items())
    return "SELECT\n  " + ",\n  ".join(columns) + f"\nFROM {source}"


# Numbers


def _number(reading: Reading, cell: str, may_be_boolean: bool, parts: Parts) -> str:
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
        f"({_is_in(exponent, ['', 'e', 'e+', 'e-'])} AND {text} NOT LIKE '%.%.%' "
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
    # The sign is looked up by what stands around the digits, which # stands for.
    digits, signs = f"TRIM({text}, '+-() <>')", dict[str, int]()
    for a, b in (("<" * bool(reading.prefix), ">" * bool(reading.suffix)), ("", "")):
        signs |= {f"{a}#{b}": 1, f"+{a}#{b}": 1, f"-{a}#{b}": -1, f"({a}#{b})": -1}
        signs |= {f"{a}-#{b}": -1, f"{a}(#){b}": -1}
    sign = sql.Joins().lookup(f"REPLACE(REPLACE({text}, {digits}, '#'), ' ', '')", signs, "NULL")
    decimal = reading.formats[0]
    marks = dict.fromkeys(THOUSANDS[decimal] + "\u2019", "_") | {decimal: "."}
    if len(reading.formats) > 1:  # training left the decimal mark open, so neither is read
        marks |= {",": "?", ".": "?"}
    number = _replaced(digits, {"_": "?", "g": "?"} | marks)
    # In the shape, each digit is 0 and each group of thousands or lakhs is g: 1,234.5 is 0g.0.
    groups = {"_000": "g"} | ({"_00_00g": "g", "_00g": "g"} if decimal == "." else {})
    shape = parts.name(2, _replaced(_shape(number), groups))
    fraction = f"LTRIM(LTRIM({shape}, '0'), 'g')"
    is_valid = (
        f"SUBSTR({fraction}, 1, 2) || RTRIM({fraction}, '0') IN ('', '.0.') "
        f"AND SUBSTR({shape}, 1, 1) IN ('0', '.') AND {shape} NOT LIKE '%0000g%' "
        f"AND ({digits} NOT LIKE '0_%' OR {shape} LIKE '0.%')"
    )
    return f"CASE WHEN {is_valid} THEN {sign} * {_float(_replaced(number, {'_': ''}))} END"


def _days(text: str, parts: Parts) -> str:
    """Days since 1970 of `2009-05-24 13:05:07.25+02:00`, which may end after any of its parts.

    Date functions differ in every database, so this is the calendar's arithmetic. With years that
    begin in March, a leap day is the last of its year, and the months have 30.6 days on average.
    """

    def field(source: str, start: int, length: int = 2) -> str:
        return _float(f"'0' || SUBSTR({source}, {start}, {length})")

    def first_day(year: str, month: str) -> str:
        is_early = f"CASE WHEN {month} < 3 THEN 1 ELSE 0 END"
        year = f"({year} - {is_early})"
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
        + _is_in(f"REPLACE({_shape(offset)}, '-', '+')", ["", "Z", "+00", "+0000", "+000000"])
    )
    year, month, day = field(text, 1, 4), field(text, 6), field(text, 9)
    hour, minute, second = field(time, 1), field(time, 4), field(time, 7, 9)
    start, end = first_day(year, month), first_day(year, f"({month} + 1)")
    exists = (
        f"{year} > 0 AND {month} BETWEEN 1 AND 12 AND {day} BETWEEN 1 AND {end} - {start} "
        f"AND {hour} < 24 AND {minute} < 60 AND {second} < 60 AND {field(offset, 2)} < 24"
    )
    seconds = (
        f"86400 * ({start} - {first_day('1970', '1')} + {day} - 1) + 3600 * {hour} + "
        f"60 * {minute} + {second} + CASE SUBSTR({zone}, 1, 1) WHEN '-' THEN 1 ELSE -1 END * "
        f"(3600 * {field(offset, 2)} + 60 * {field(offset, 4)} + {field(offset, 6)})"
    )
    return f"CASE WHEN {is_iso} THEN CASE WHEN {exists} THEN ({seconds}) / 86400 END END"


# Levels


def _level(levels: Levels, cell: str, parts: Parts) -> str:
    """The cell's code: by its spelling, or else by its value, or else by its loose form.

    The expression is built from the last of these outwards, and each falls back on `code`.
    """
    if any("\0" in spelling for spelling in levels.codes):
        raise NotInSql("has a level with a NUL character, which SQL cannot hold. Remove it.")
    by_form = unambiguous(((loose_form(k), code) for k, code in levels.codes.items()), DOUBTFUL)
    # A database may hold Yes or Y as true, and pandas reads n/a as missing. Such a word is in doubt
    # unless training has given it a code.
    booleans = {word: by_form.get(digit, DOUBTFUL) for word, digit in BOOLEANS.items()}
    missing = dict.fromkeys(READ_AS_MISSING, DOUBTFUL) if "" in levels.codes else {}
    codes = booleans | missing | levels.codes
    text, joins = parts.text(cell, levels.exact), parts.joins
    unknown = _unknown_code(levels, text, joins)
    code = unknown if levels.exact else _by_loose_form(by_form | booleans, text, unknown, joins)
    # A database may have made a date or a time of a level, and spell it in this way.
    is_time = f"{text} LIKE '____-__-__%' OR {text} LIKE '__:__:__%'"
    code = f"CASE WHEN {is_time} THEN {DOUBTFUL} ELSE {code} END"
    forms = {form: code for form, code in by_form.items() if code != levels.codes.get("")}
    value, by_value = _values(forms, cell, text, parts)
    if value:
        if any(number % 1 for number in by_value):  # SQLite's text of a fraction has lost digits
            codes = {k: c for k, c in codes.items() if as_number(k) not in by_value}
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


def _by_loose_form(by_form: Codes, text: str, unknown: str, joins: sql.Joins) -> str:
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


def _values(forms: Codes, cell: str, text: str, parts: Parts) -> tuple[str, Codes]:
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
            return parts.name(2, value), unambiguous(zip(days, forms.values()), DOUBTFUL)
    if not np.isfinite(numbers := [as_number(form) for form in forms]).all():
        return "", {}
    exact = [(x, c if abs(x) < EXACT_FLOATS else DOUBTFUL) for x, c in zip(numbers, forms.values())]
    # A fraction may have been a float32 in training, or may be one in the database.
    singles = [(np.float32(x), code) for x, code in exact if x % 1]
    rounded = [(float(form), code) for x, code in singles for form in (x, str(x))]
    value = _plain_number(text, parts.name(0, cell) if singles else "")
    return parts.name(2, value), unambiguous(rounded, DOUBTFUL) | unambiguous(exact, DOUBTFUL)


def _is_in(text: str, words: list[str]) -> str:
    """This searches one string of all the words. DuckDB would plan a join for each long IN list."""
    joined = f"|{'|'.join(words)}|"
    rest = f"REPLACE({sql.string(joined)}, '|' || {text} || '|', '')"
    return f"(LENGTH({rest}) < {len(joined)} AND {text} NOT LIKE '%|%')"


def _shape(text: str) -> str:
    """The text with every digit as 0."""
    return _replaced(text, dict.fromkeys(DIGITS[1:], "0"))


def _replaced(text: str, changes: dict[str, str]) -> str:
    for old, new in changes.items():
        text = f"REPLACE({text}, {sql.string(old)}, {sql.string(new)})" if old else text
    return text


def _float(cell: str) -> str:
    return f"CAST({cell} AS DOUBLE PRECISION)"
