"""Single cells: which ones are missing values, and the text by which a level is looked up."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array

MISSING_TEXTS = {"", "?"}  # missing in any column
# Missing among numbers and dates. In a column of words, "none" or "unknown" is a level.
MISSING_NUMBERS = MISSING_TEXTS | {"-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "#n/a"}
MISSING_NUMBERS |= {"<na>", "nan", "nat", "null", "none", "missing", "unknown"}
MISSING_NUMBERS |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # failed formulas
BOOLEANS = {"true": "1", "false": "0"}
EXACT = 2**53  # a float holds every whole number below this
FEW_CELLS = 16  # up to this many, a Python loop is faster than one call to pandas
SAMPLED_CELLS = 4000  # of a long column, which show what kind of column it is
DISTINCT_FRACTION = 0.9  # cells hardly repeat if they have this many values for each row


def is_missing_number(value: Any) -> bool:
    """Whether the cell is a missing value in a column of numbers, dates or durations."""
    return as_text(value).lower() in MISSING_NUMBERS


def is_blank(values: Any) -> Array:
    """For each cell of a column, whether it is missing, empty, only spaces or "?"."""
    if values.dtype.kind in "biufmM":
        return np.array(pd.isna(values))
    return map_cells(lambda value: not as_text(value), values, bool)


def as_text(value: Any, exact: bool = False) -> str:
    """The cell as text, which is "" for a missing value.

    Unless `exact`, white space and Unicode forms are normalised. A whole number loses its ".0",
    because one blank cell makes pandas read the code 1 as 1.0.
    """
    if not isinstance(value, str):
        if value is None or value is pd.NA or value != value:
            return ""
        if isinstance(value, float | np.floating):
            return str(int(value) if float(value).is_integer() else float(value))
        if isinstance(value, np.datetime64 | np.timedelta64):
            return str(pd.Index([value])[0])
        return str(value)
    if exact or (value.isascii() and value.isalnum()):
        return value
    text = " ".join(unicodedata.normalize("NFKC", value).split())
    if text.endswith(".0") and text[:-2].lstrip("-").isdigit():
        return text[:-2]
    return "" if text in MISSING_TEXTS else text


def is_arrow_dictionary(dtype: Any) -> bool:
    """Such a column is read as a pandas categorical."""
    return isinstance(dtype, pd.ArrowDtype) and str(dtype).startswith("dictionary")


def as_array(values: Any) -> Any:
    """A column as a NumPy or pandas array, which is indexed by position."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, pd.Series | pd.Index):
        if is_arrow_dictionary(values.dtype):
            return values.array.__arrow_array__().to_pandas().array
        return values.values if isinstance(values.dtype, np.dtype) else values.array
    return np.fromiter(values, object) if isinstance(values, list) else values


def as_list(values: Any) -> list[Any]:
    """Each cell as a Python object. NumPy's own `tolist` would turn some times into integers."""
    is_time = isinstance(values, np.ndarray) and values.dtype.kind in "mM"
    return (pd.Index(values) if is_time else values).tolist()


def as_strings(values: Any) -> pd.Series:
    """The column in a form that has pandas' string methods. Cells that are not text are missing."""
    if pd.api.types.infer_dtype(values) != "string":
        values = [value if isinstance(value, str) else None for value in as_list(values)]
    try:
        return pd.Series(values, dtype="string")
    except UnicodeEncodeError:  # Arrow refuses the surrogates that stand for undecodable bytes
        return pd.Series(values, dtype="string[python]")


def factorize(values: Any) -> tuple[Array, Any]:
    """Each cell's index among the distinct values, or -1 if it is missing; and those values."""
    try:
        return pd.factorize(as_array(values))
    except TypeError as error:
        raise TypeError(
            f"Each cell of the argument must be a string, a date or a number ({error}). "
            "Spread lists and dicts over columns of their own."
        ) from None


def sample_of(values: Any) -> Any:
    """At most SAMPLED_CELLS evenly spaced cells."""
    return values[:: len(values) // SAMPLED_CELLS + 1]


def hardly_repeat(values: Any) -> bool:
    """Whether nearly all cells of a sample differ, so that it does not pay to hash them all."""
    sample = sample_of(values)
    return len(factorize(sample)[1]) > DISTINCT_FRACTION * len(sample)


def map_cells(function: Callable[[Any], Any], values: Any, dtype: Any) -> Array:
    """`function` of every cell. In a long column it is called once for each distinct value."""
    values = as_array(values)
    # Cells of different types may be equal and yet be spelled differently, as True and 1 are.
    if len(values) <= FEW_CELLS or (
        values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed")
    ):
        return np.array([function(value) for value in as_list(values)], dtype)
    codes, distinct = factorize(values)
    return np.array([function(value) for value in [*as_list(distinct), None]], dtype)[codes]
