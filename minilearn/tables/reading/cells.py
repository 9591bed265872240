"""Single cells: which are missing, and the text by which one is known as a level."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine.checks import Array

GAPS = {"", "?"}  # in any column
NUMBER_GAPS = GAPS | {"-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "#n/a", "<na>"}
NUMBER_GAPS |= {"nan", "nat", "null", "none", "missing", "unknown"}  # among words, these are words
NUMBER_GAPS |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # failed formulas
FEW_CELLS = 16  # up to here, a loop in Python is over before pandas has started
PROBED_CELLS, DISTINCT_SHARE = 4000, 0.9  # with fewer distinct ones, hashing the cells saves time


def is_gap(value: Any) -> bool:
    return value is None or value is pd.NA or value != value


def is_number_gap(value: Any) -> bool:
    """Whether the cell is missing, in a column of numbers, dates or durations."""
    return as_text(value).lower() in NUMBER_GAPS if isinstance(value, str) else is_gap(value)


def as_text(value: Any, exact: bool = False) -> str:
    """The spelling by which a cell is known as a level. A gap is ""."""
    if not isinstance(value, str):
        if is_gap(value):
            return ""
        if isinstance(value, float | np.floating):  # one blank turns the code 1 into 1.0
            return str(int(value) if float(value).is_integer() else float(value))
        if isinstance(value, np.datetime64 | np.timedelta64):
            return str(pd.Index([value])[0])
        return str(value)
    if exact or (value.isascii() and value.isalnum()):
        return value
    text = " ".join(unicodedata.normalize("NFKC", value).split())
    if text.endswith(".0") and text[:-2].lstrip("-").isdigit():
        return text[:-2]
    return "" if text in GAPS else text


def loosely(text: str) -> str:
    """What spellings that may mean one level have in common."""
    text = text.casefold().removesuffix(".")
    return (
        text.lstrip("0") or "0" if text.isdigit() else {"true": "1", "false": "0"}.get(text, text)
    )


def as_array(values: Any) -> Any:
    """A column as a NumPy or pandas array, which is indexed by position."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, pd.Series | pd.Index):
        return values.values if isinstance(values.dtype, np.dtype) else values.array
    return np.fromiter(values, object) if isinstance(values, list) else values


def as_list(values: Any) -> list[Any]:
    """Each cell as a Python object, with nothing rounded."""
    is_time = isinstance(values, np.ndarray) and values.dtype.kind in "mM"
    return (pd.Index(values) if is_time else values).tolist()


def as_strings(values: Any) -> pd.Series:
    """The column for pandas' string methods. Cells that are not text are missing."""
    if pd.api.types.infer_dtype(values) != "string":
        values = [value if isinstance(value, str) else None for value in as_list(values)]
    try:
        return pd.Series(values, dtype="string")
    except UnicodeEncodeError:  # Arrow takes no surrogates, which stand for undecodable bytes
        return pd.Series(values, dtype="string[python]")


def factorize(values: Any) -> tuple[Array, Any]:
    """Each cell's place among the distinct ones, or -1 for a gap; and those as an array."""
    try:
        return pd.factorize(as_array(values))
    except TypeError as error:
        raise TypeError(
            f"Each cell of the argument must be a string, a date or a number ({error}). "
            "Spread lists and dicts over columns of their own."
        ) from None


def without_repeats(values: Any) -> tuple[Any, Any]:
    """`factorize`, if the cells repeat enough to repay it. Else they stand for themselves."""
    probe = values[:: len(values) // PROBED_CELLS + 1]
    if len(values) > FEW_CELLS and len(factorize(probe)[1]) < DISTINCT_SHARE * len(probe):
        return factorize(values)
    return slice(len(values)), values


def map_cells(function: Callable[[Any], Any], values: Any, dtype: Any) -> Array:
    """`function` of every cell. Where that saves time, it is called once for each distinct one."""
    values = as_array(values)
    if len(values) <= FEW_CELLS or _mixes_types(values):
        return np.array([function(value) for value in as_list(values)], dtype)
    codes, distinct = factorize(values)
    return np.array([function(value) for value in [*as_list(distinct), None]], dtype)[codes]


def _mixes_types(values: Any) -> bool:
    """Then cells may be equal and yet spelled differently, as True and 1 are."""
    return values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed")
