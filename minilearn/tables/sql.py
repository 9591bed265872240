"""Pieces of SQL that mean the same in SQLite, DuckDB and PostgreSQL.

A query first reads each input column into a column that `number` or `code` names. Terms write
their expressions from those columns, just as they build their bases from `Cells`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

LONGEST_CASE = 100  # a lookup with more keys is a join
MOST_JOINS = 60  # in one SELECT; SQLite allows 64 tables


def number(column: int) -> str:
    """An input column as a float, which is NULL for a missing value."""
    return f"number{column}"


def code(column: int) -> str:
    """An input column's level, as in `Cells.codes`. It is never NULL."""
    return f"level{column}"


def identifier(name: Any) -> str:
    return '"' + str(name).replace('"', '""') + '"'


def string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def real(value: float | str) -> str:
    """A number with all its digits. Without an exponent, DuckDB would take a float for a decimal.

    A string is an SQL expression already. So the functions below take either, and can be nested.
    """
    if isinstance(value, str):
        return f"({value})"
    if isinstance(value, int):
        return f"({value})" if value < 0 else str(value)
    digits = repr(float(value))
    digits += "e0" * ("e" not in digits)
    return f"({digits})" if digits.startswith("-") else digits


def total(parts: Sequence[str], plus: str = " + ") -> str:
    """The sum, split in halves. Each + nests deeper, and SQLite and DuckDB stop at 1,000 levels."""
    if len(parts) <= 2:
        return plus.join(parts) or real(0)
    half = len(parts) // 2
    return f"({total(parts[:half], plus)}){plus}({total(parts[half:], plus)})"


def clipped(x: str, low: float, high: float) -> str:
    """`np.clip(x, low, high)`. Either bound may be infinite."""
    ends = [(sign, real(end)) for sign, end in zip("<>", (low, high)) if np.isfinite(end)]
    cases = " ".join(f"WHEN {x} {sign} {end} THEN {end}" for sign, end in ends)
    return f"CASE {cases} ELSE {x} END" if ends else x


class Joins:
    """Writes the lookups of one SELECT, and collects the joins that the long ones need.

    A CASE with thousands of branches takes PostgreSQL minutes to compile, and every database tries
    its branches one by one. So a long lookup becomes a join on a table of values.
    """

    def __init__(self) -> None:
        self.tables: dict[tuple[str, ...], list[list[str]]] = {}  # columns, by (x, *keys)

    def lookup(self, x: str, mapping: Mapping[Any, Any], otherwise: Any) -> str:
        """`mapping.get(x, otherwise)`. Keys are text or numbers, and values are as for `real`."""
        keys = [string(key) if isinstance(key, str) else real(key) for key in mapping]
        values = [real(value) for value in mapping.values()]
        are_constants = not any(isinstance(value, str) for value in mapping.values())
        if len(keys) > LONGEST_CASE and are_constants and len(self.tables) < MOST_JOINS:
            (columns := self.tables.setdefault((x, *keys), [keys])).append(values)
            table = list(self.tables).index((x, *keys))
            return f"COALESCE(lookup{table}.c{len(columns) - 1}, {real(otherwise)})"
        cases = " ".join(f"WHEN {key} THEN {value}" for key, value in zip(keys, values))
        return f"CASE {x} {cases} ELSE {real(otherwise)} END" if keys else real(otherwise)

    def __str__(self) -> str:
        joins = ""
        for k, ((x, *_), columns) in enumerate(self.tables.items()):
            names = ", ".join(f"c{j}" for j in range(len(columns)))
            rows = ", ".join(f"({', '.join(row)})" for row in zip(*columns))
            table = f"(WITH known({names}) AS (VALUES {rows}) SELECT * FROM known)"
            joins += f"\nLEFT JOIN {table} AS lookup{k} ON lookup{k}.c0 = {x}"
        return joins


def interpolated(x: str, knots: Any, values: Any) -> str:
    """`np.interp(x, knots, values)`, for an `x` that is not NULL."""
    if isinstance(values[0], str):  # each expression is written once, times its hat function
        near = (slice(max(k - 1, 0), k + 2) for k in range(len(knots)))
        hats = (interpolated(x, knots[s], 1.0 * (knots[s] == knot)) for s, knot in zip(near, knots))
        return total([f"{hat} * {real(value)}" for hat, value in zip(hats, values)])
    cases = "".join(
        f" WHEN {x} <= {real(b)} THEN {real(value)} + {real(slope)} * ({x} - {real(a)})"
        for (a, b), value, slope in zip(pairwise(knots), values, np.diff(values) / np.diff(knots))
    )
    first = f"WHEN {x} <= {real(knots[0])} THEN {real(values[0])}"
    return f"CASE {first}{cases} ELSE {real(values[-1])} END"
