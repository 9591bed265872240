"""A fitted classifier as one query: from cells to text, numbers, logits and probabilities."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.reading import sql as cells
from minilearn.tables.reading.readings import NUMBER
from minilearn.tables.terms.encoding import Encoding

LARGEST_EXPONENT = 700  # PostgreSQL raises an error where exp overflows or underflows, near 709
LONGEST_NAME = 63  # bytes; PostgreSQL silently cuts off the rest
# This leaves out no row, but stops a planner from copying a step's expressions into each use.
ALL_ROWS = f"LIMIT {2**62 - 1} OFFSET 0"

Step = dict[str, str]  # the expressions of one SELECT, by the names that it gives them


def to_sql(encoding: Encoding, coefficients: Array, classes: Array, table: Any, keep: Any) -> str:
    """`coefficients` has a column for each of `classes`: the positive class, or all of many."""
    path = [table] if isinstance(table, str) else table
    is_path = isinstance(path, tuple | list) and all(p and isinstance(p, str) for p in path)
    if not (is_path and path):
        raise ValueError(f"table must be a name, or a tuple of a schema and a name, not {table!r}.")
    keep = list(dict.fromkeys(keep)) if pd.api.types.is_list_like(keep) else [keep]
    outputs = ["probability"] if len(classes) == 1 else [f"probability_{c}" for c in classes]
    _check_names(encoding, keep, outputs)

    parts, reading_joins, logit_joins = cells.Parts(), sql.Joins(), sql.Joins()
    read, checked = _reading(encoding, parts, reading_joins)
    logits = {f"logit{k}": _logit(encoding, c, logit_joins) for k, c in enumerate(coefficients.T)}
    kept = {f"kept{k}": _cell(name) for k, name in enumerate(keep)}
    order = ""
    if reading_joins.tables or logit_joins.tables:  # a join may return the rows in another order
        kept, order = kept | {"row_index": "ROW_NUMBER() OVER ()"}, "\nORDER BY row_index"
    # Each step is a SELECT from the one before, with any joins and ordering that follow its FROM.
    first, *middle = ({name: x for x, name in step.items()} for step in parts.steps)
    carried = {alias: alias for alias in kept}
    steps = [(kept | first, ""), *(({"*": "*"} | step, "") for step in middle if step)]
    steps += [(carried | read, str(reading_joins)), (carried | checked, "")]
    steps += [(carried | logits, f"{logit_joins}{order}")]

    source, selects = ".".join(map(sql.identifier, path)) + " AS source", []
    for k, (step, rest) in enumerate(steps, 1):
        selects.append(f"minilearn_step{k} AS (\n{_select(step, source)}{rest} {ALL_ROWS}\n)")
        source = f"minilearn_step{k}"
    values = list(kept)[: len(keep)] + _probabilities(list(logits))
    result = dict(zip(map(sql.identifier, keep + outputs), values))
    return "WITH " + ",\n".join(selects) + "\n" + _select(result, source)


def _check_names(encoding: Encoding, keep: list[Any], outputs: list[str]) -> None:
    """Refuse names that a database would confuse or cut short."""
    if long := [name for name in [*map(str, keep), *outputs] if len(name.encode()) > LONGEST_NAME]:
        raise ValueError(
            f"The query would return a column {long[0]!r}, but PostgreSQL cuts a name to "
            f"{LONGEST_NAME} bytes. Give that column or class a shorter name."
        )
    names = encoding.given_names
    read = [names[i] for i in [*encoding.numbers.index_of, *encoding.categories]] + keep
    _check_distinct(dict.fromkeys(names + keep), {*read}, "Rename one of the columns and fit again")
    _check_distinct(keep + outputs, {*outputs, *keep}, "Rename the class, or the column in a view")


def _check_distinct(names: Iterable[Any], important: set[Any], remedy: str) -> None:
    """Raise if an `important` name differs from another only in case, or only after 63 bytes."""
    seen: dict[bytes, Any] = {}
    for name in names:
        key = str(name).lower().encode()[:LONGEST_NAME]
        if key in seen and {seen[key], name} & important:
            raise ValueError(
                f"A database cannot tell the columns {seen[key]!r} and {name!r} apart. {remedy}."
            )
        seen[key] = name


def _reading(encoding: Encoding, parts: cells.Parts, joins: sql.Joins) -> tuple[Step, Step]:
    """One step reads each column as a number or a level's code, and the next one checks it.

    The second step's `doubt` is 0 if every cell of the row could be read, and otherwise NULL.
    """
    numbers, read, checked, tests, problems = encoding.numbers, Step(), Step(), [], []
    is_binary = np.isclose(numbers.std**2, numbers.mean * (1 - numbers.mean), 1e-9, atol=0)
    for i in sorted([*numbers.index_of, *encoding.categories]):
        cell, number, code = _cell(encoding.given_names[i]), sql.number(i), sql.code(i)
        try:
            if category := encoding.categories.get(i):
                read[code] = cells.as_level(category.levels, cell, parts, joins)
                checked[code] = code
                tests.append(f"CASE WHEN {code} <> {cells.DOUBTFUL} THEN 0 END")
                continue
            j = numbers.index_of[i]
            read[number] = cells.as_number(
                numbers.readings.get(j, NUMBER), cell, is_binary[j], parts
            )
            text = parts.text(cell)
            read[text], is_missing = text, cells.is_missing_number(text)
            checked[number] = sql.clipped(number, *encoding.limits[:, j])
            tests.append(f"CASE WHEN ABS({number}) < 1e308 THEN 0 WHEN {is_missing} THEN 0 END")
        except cells.NotInSql as problem:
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
