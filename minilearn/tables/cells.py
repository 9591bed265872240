"""What single cells mean, and from that, what a column of text holds."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from minilearn.arrays import listing

GAPS = {"", "?"}  # in any column
NUMBER_GAPS = GAPS | {"-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "#n/a", "<na>"}
NUMBER_GAPS |= {"nan", "nat", "null", "none", "missing", "unknown"}  # among words, these are words
DAY = 86400.0

_SIGN = r"(?:[-+(]|[A-Z]{0,2}[$€£¥₹]|[A-Z]{3} | )*"
_DIGITS = r"(?:\d{1,3}(?:[.,'\u2019 ]\d{2,3})+|\d*)(?:[.,]\d+)?(?<=\d)(?:[eE][-+]?\d+)?"
_SPELLED_NUMBER = re.compile(_SIGN + _DIGITS + r"(?:[-)%$€£¥₹ ]| [A-Z]{3}$)*")
_WITH_UNIT = re.compile(_SIGN + r"[\d.,]*\d ?(\D{1,8}[23]?)")
_DURATION = re.compile(r"-?\d+ days \+?\d\d:\d\d:[\d.]+")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATES = (
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}",
    r"(?:19|20)\d\d[-/](?:0\d|1[012])|(?:0?\d|1[012])[-/](?:19|20)\d\d",
    rf"(?:\d{{1,2}}(?:st|nd|rd|th) (?:of )?)?{_MONTH}[-, ]+(?:\d\d? [\d:]+ (?:\w+ )?)?\d{{4}}",
    rf"\d{{1,2}}[-/. ]*{_MONTH}[-/, ]*\d+",
    rf"{_MONTH}[- ]\d{{1,2}}(?:st|nd|rd|th)?[-, ]+\d+",
)
_WEEKDAY, _TIME = r"(?:[a-z]{3,9},? )?", r"\d+:\d\d(?::[\d.]+)?(?: ?[ap]m)?"
_SPELLED_DATE = re.compile(rf"(?i){_WEEKDAY}(?:{'|'.join(_DATES)})(?:[ ,T]+\d+:.*)?|{_TIME}")


def is_gap(value: Any) -> bool:
    return value is None or value is pd.NA or value != value


def as_text(value: Any, exact: bool = False) -> str:
    """The spelling by which a cell is known as a level. A gap is ""."""
    if not isinstance(value, str):
        if is_gap(value):
            return ""
        whole = isinstance(value, float | np.floating) and float(value).is_integer()
        return str(int(value) if whole else value)  # one blank turns the code 1 into 1.0
    if exact:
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


def as_number(value: Any) -> float:
    """NaN for a gap; ValueError for what is no number."""
    if type(value) is float or isinstance(value, Real | np.bool_):
        return float(value)
    text = as_text(value).lower()
    if text in NUMBER_GAPS:
        return math.nan
    if text in ("true", "false"):
        return float(text == "true")
    if "_" in text:  # Python would read 1_2 as 12
        raise ValueError(text)
    return float(text.replace("\u2212", "-"))


def as_date(value: Any) -> float:
    """Days since 1970 in UTC, which a time without a zone is taken to be."""
    if isinstance(value, np.datetime64 | pd.Period):
        value = value.start_time if isinstance(value, pd.Period) else pd.Timestamp(value)
    if is_gap(value) or (isinstance(value, str) and as_text(value).lower() in NUMBER_GAPS):
        return math.nan
    if not isinstance(value, datetime):
        text = as_text(value).replace("/", "-")
        if not isinstance(value, str | date) or text[4:5] != "-":
            raise ValueError(text)
        value = datetime.fromisoformat(text)
    return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp() / DAY


def as_duration(value: Any) -> float:
    """Days."""
    if is_gap(value):
        return math.nan
    if isinstance(value, str) and (value := as_text(value)).lower() in NUMBER_GAPS:
        return math.nan
    if not (isinstance(value, timedelta | np.timedelta64) or _DURATION.fullmatch(str(value))):
        raise ValueError(value)
    return pd.Timedelta(value).total_seconds() / DAY


READERS = {"number": as_number, "date": as_date, "duration": as_duration}


def kind_of(name: Any, values: Iterable[Any]) -> str:
    """Whether these distinct cells are "category" or one of READERS. Doubt is an error."""
    found: dict[str, list[Any]] = {}
    for value in values:
        if (text := as_text(value)).lower() not in NUMBER_GAPS:
            found.setdefault(_kind_of_cell(value, text), []).append(value)
    # "36 months" and "60 months" do well as levels, and so do the seats 1A to 30F.
    units = [match[1] for v in found.get("unit", ()) if (match := _WITH_UNIT.fullmatch(as_text(v)))]
    if len(units) <= 12 or len(set(units)) > 2:
        found["word"] = found.get("word", []) + found.pop("unit", [])
    words, numbers = found.pop("word", []), found.get("number", [])
    others = sum(map(len, found.values()))
    if not others or _are_long_codes(numbers) or len(words) > max(min(3, others), others / 4):
        return "category"
    if not words and len(found) == 1 and (kind := next(iter(found))) in READERS:
        return kind
    if "spelled date" in found or "date" in found:
        shown = found.get("spelled date") or words or numbers or [*found.values()][-1]
        problem = f"holds dates or times, but {listing(shown, 3)} cannot be read without guessing"
        remedy = (
            f"read_csv(..., parse_dates=[{name!r}], date_format=...), or pd.to_datetime with "
            "format= or dayfirst="
        )
    elif spelled := found.get("spelled number") or found.get("unit"):
        problem = f"holds numbers written as {listing(spelled, 3)}"
        remedy = "read_csv's decimal= or thousands=, or its converters= to drop a symbol or unit"
    elif _are_few_codes(numbers) and not any(as_text(word) == as_text(name) for word in words):
        return "category"  # such as 0, 1, 2, 3+
    else:
        problem = f"holds numbers, but also {listing(words or found['duration'], 3)}"
        remedy = (
            "read_csv's na_values= if that means missing, or its skiprows= or header= if that is "
            "a title, a header or a total"
        )
    raise ValueError(
        f"Column {name!r} {problem}. Use {remedy}. If its values really are categories, pass "
        f"categorical=[{name!r}]."
    )


def _are_long_codes(numbers: list[Any]) -> bool:
    """Digits padded with zeros to one length, or more of them than a float keeps."""
    digits = [text for text in map(as_text, numbers) if text.isdigit()]
    padded = [text for text in digits if text[0] == "0" and len(text) > 1]
    is_fixed = bool(padded) and (len(set(map(len, digits))) == 1 or len(max(padded, key=len)) > 3)
    return len(digits) == len(numbers) and (is_fixed or any(len(text) > 16 for text in digits))


def _are_few_codes(numbers: list[Any]) -> bool:
    return len(numbers) <= 6 and all(as_number(number).is_integer() for number in numbers)


def _kind_of_cell(value: Any, text: str) -> str:
    for kind, read in READERS.items():
        try:
            read(value)
        except ValueError:
            continue
        return kind
    if len(text) <= 60:
        for kind, pattern in (
            ("spelled date", _SPELLED_DATE),
            ("spelled number", _SPELLED_NUMBER),
            ("unit", _WITH_UNIT),
        ):
            if pattern.fullmatch(text):
                return kind
    return "word"
