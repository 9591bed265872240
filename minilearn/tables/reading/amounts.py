"""Numbers written as text: plain ones, and amounts with separators, a currency or a unit."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from minilearn.engine import Array
from minilearn.tables.reading.cells import as_text

THOUSANDS = {".": ", '", ",": ". '"}  # for each decimal mark, the separators that go with it
CURRENCY = "[$€£¥₹]"
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
# Only a currency may stand before the digits: "A12" and "store 12" are names.
_AFFIXES = re.compile(
    rf"[-+(]?([A-Z]{{0,2}}{CURRENCY}|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|)[-( ]*[\d.,' ]*\d\)? ?"
    rf"(%|{CURRENCY}|(?:[^\W\d_]|[°/]){{1,8}}[23]?|)\)?"
)


class Style(NamedTuple):
    """One way of writing amounts."""

    decimal: str  # the decimal mark, or "" for plain numbers such as 1.5e3
    prefix: str
    suffix: str


def as_number(value: Any) -> float:
    """The value of a plain number or a boolean, typed or as text, and otherwise NaN."""
    if type(value) is float or isinstance(value, Real | np.bool_):
        return float(value)
    text = _normalised(value).lower()
    try:  # Python would read 1_2 as 12
        return math.nan if "_" in text else float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return math.nan


def affixes(value: Any) -> tuple[str, str] | None:
    """The currency before a number and the unit after it, or None if the cell is no amount."""
    match = _AFFIXES.fullmatch(_normalised(value))
    return (match[1], match[2]) if match else None


def as_amount(value: Any, style: Style) -> float:
    """The value of a cell in this style, and otherwise NaN. Parentheses mean a negative amount."""
    text = _normalised(value)
    if not _pattern(style).fullmatch(text):
        return math.nan
    digits = re.sub(f"[^0-9{style.decimal}]", "", text.replace(style.suffix, "")).replace(",", ".")
    return -float(digits) if "-" in text or "(" in text else float(digits)


def in_bulk(texts: pd.Series, style: Style) -> Array:
    """`as_amount` or `as_number` of a whole column, to the same bits. Rarer forms are left NaN."""
    pattern = _pattern(style).pattern if style.decimal else _PLAIN
    texts = texts.where(texts.str.fullmatch(pattern, na=False))
    for mark in filter(None, (style.suffix, style.prefix, THOUSANDS.get(style.decimal, "")[:1])):
        texts = texts.str.replace(mark, "", regex=False)
    texts = texts.str.replace(",", ".", regex=False) if style.decimal == "," else texts
    try:
        return _floats(texts)
    except ValueError:  # spaces, apostrophes and parentheses are rare, and slow to look for
        return _floats(texts.str.replace("[ ')]", "", regex=True).str.replace("(", "-"))


def _normalised(value: Any) -> str:
    """The cell's text, with a typographic minus sign or apostrophe in ASCII."""
    return as_text(value).replace("\u2212", "-").replace("\u2019", "'")


def _floats(texts: pd.Series) -> Array:
    """`pd.to_numeric` is not used, because it rounds differently from Python's `float`."""
    fastest = "float64[pyarrow]" if texts.dtype.storage == "pyarrow" else "Float64"
    return texts.astype(fastest).to_numpy(float, na_value=np.nan, copy=True)


@lru_cache(maxsize=256)
def _pattern(style: Style) -> re.Pattern[str]:
    decimal, prefix, suffix = style
    whole = ["0", "[1-9][0-9]*"]
    whole += [f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+" for mark in THOUSANDS[decimal]]
    whole += ["[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"] * (decimal == ".")  # lakhs: 12,34,567
    fraction = f"[{decimal}][0-9]+"
    number = f"(?:(?:{'|'.join(whole)})(?:{fraction})?|{fraction})"
    before, after = prefix and f"{re.escape(prefix)} ?", suffix and f" ?{re.escape(suffix)}"
    signed = (
        f"[-+]?{before}{number}{after}",  # -$12
        rf"\({before}{number}{after}\)",  # ($12)
        rf"{before}(?:-{number}|\({number}\)){after}",  # $-12 or $(12)
    )
    return re.compile(f"(?:{'|'.join(signed)})")
