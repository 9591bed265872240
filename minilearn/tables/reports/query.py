"""A fitted classifier as one SELECT: from cells to text, numbers, logits and probabilities."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine.checks import Array
from minilearn.tables import sql
from minilearn.tables.reading import sql as cells
from minilearn.tables.reading.readings import NUMBER
from minilearn.tables.terms.encoding import Encoding

LARGEST_EXPONENT = 700  # PostgreSQL raises an error where exp overflows or underflows, near 709
# It leaves out no row, but keeps a planner from copying a subquery's expressions into each use.
ALL_ROWS = f"LIMIT {2**62 - 1} OFFSET 0"

Step = dict[str, str]  # the expressions of one subquery, by the names that it gives them
ROUNDING = 1e-9  # of a variance


def to_sql(encoding: Encoding, coefficients: Array, classes: Array, table: Any, keep: Any) -> str:
    """`coefficients` give the positive class's log-odds, or a logit for each of many."""
    path = [table] if isinstance(table, str) else table
    if not (
        isinstance(path, tuple | list) and path and all(p and isinstance(p, str) for p in path)
    ):
        raise ValueError(f"table must be a name, or a tuple of a schema and a name, not {table!r}.")
    keep = list(keep) if pd.api.types.is_list_like(keep) else [keep]
    link = _sigmoid() if len(classes) == 2 else _softmax(classes.tolist())
    logits = {f"logit{k}": _logit(encoding, own) for k, own in enumerate(coefficients.T)}
    first, *middle, last = list[Step]([*_reading(encoding), logits, *link])
    kept = {f"kept{k}": name for k, name in enumerate(keep)}
    source = ".".join(map(sql.identifier, path)) + " AS source"
    query = _select({alias: _cell(name) for alias, name in kept.items()} | first, source)
    for step in middle:
        query = _select({alias: alias for alias in kept} | step, _subquery(query))
    named = {sql.identifier(name): alias for alias, name in kept.items()}
    if named.keys() & last.keys():
        raise ValueError("keep names a column that the query makes itself. Rename it in a view.")
    return _select(named | last, _subquery(query))


def _reading(encoding: Encoding) -> tuple[Step, Step]:
    """Each column as text, and then as a number or a level's code."""
    numbers, texts, read, problems = encoding.numbers, Step(), Step(), []
    is_boolean = np.isclose(numbers.std**2, numbers.mean * (1 - numbers.mean), ROUNDING, atol=0)
    for i in sorted([*numbers.places, *encoding.categories]):
        cell, text = _cell(encoding.given_names[i]), f"text{i}"
        try:
            if category := encoding.categories.get(i):
                texts[text] = cells.as_text(cell, category.levels.exact)
                read[sql.code(i)] = cells.as_level(category.levels, text)
                continue
            j = numbers.places[i]
            texts |= {f"cell{i}": cell, text: cells.as_text(cell)}
            reading = numbers.readings.get(j, NUMBER)
            read[sql.number(i)] = cells.as_number(reading, f"cell{i}", text, is_boolean[j])
            read[sql.is_gap(i)] = cells.is_number_gap(text)
        except cells.NotInSql as problem:
            problems.append(f"Column {encoding.names[i]!r} {problem}")
    if problems:
        raise ValueError("\n".join(problems))
    return texts, read


def _logit(encoding: Encoding, coefficients: Array) -> str:
    joins, parts = sql.Joins(), [sql.real(coefficients[-1])]
    joins.tables = {(str(k),): [] for k in range(sql.MOST_JOINS)}
    lines = {encoding.numbers.line(i): slice(j, j + 1) for i, j in encoding.numbers.places.items()}
    for term, span in [*lines.items(), *encoding.spans.items()]:
        parts.append(term.sql(term.transform @ coefficients[span], joins))
    for i in encoding.numbers.places:
        parts.append(f"CASE WHEN {sql.number(i)} IS NOT NULL OR {sql.is_gap(i)} THEN 0 END")
    return sql.total(parts, "\n    + ")


def _sigmoid() -> list[Step]:
    return [{'"probability"': f"1 / (1 + {_exp('-logit0')})"}]


def _softmax(classes: list[Any]) -> list[Step]:
    """The largest logit is taken from each, so that none overflows. SQLite has no GREATEST."""
    logits = {f"logit{k}": f"logit{k}" for k in range(len(classes))}
    largest = " ".join(
        f"WHEN {' AND '.join(f'{own} >= {other}' for other in list(logits)[k:])} THEN {own}"
        for k, own in enumerate(logits)
    )
    odds = {f"odds{k}": _exp(f"{logit} - largest") for k, logit in enumerate(logits)}
    return [
        logits | {"largest": f"CASE {largest} END"},
        odds,
        {own: own for own in odds} | {"total": sql.total(list(odds))},
        {sql.identifier(f"probability_{c}"): f"{own} / total" for c, own in zip(classes, odds)},
    ]


def _exp(x: str) -> str:
    return f"EXP({sql.clipped(x, -LARGEST_EXPONENT, LARGEST_EXPONENT)})"


def _cell(name: Any) -> str:
    """Qualified, because SQLite takes a quoted name that it cannot find for a string."""
    return f"source.{sql.identifier(name)}"


def _select(step: Step, source: str) -> str:
    columns = (name if value == name else f"{value} AS {name}" for name, value in step.items())
    return "SELECT\n  " + ",\n  ".join(columns) + f"\nFROM {source}"


def _subquery(query: str) -> str:
    return f"(\n{query} {ALL_ROWS}\n) AS step"
