"""Dates and durations as days. Dates count from 1970 in UTC, which a time without a zone is in."""

from __future__ import annotations

import math
import re
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine.checks import Array
from minilearn.tables.reading.cells import as_text

DAY = 86400.0
FORMATS = (
    *("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%Y/%m/%d", "%m/%Y", "%Y/%m"),
    *("%m-%d-%Y", "%d-%m-%Y", "%m-%d-%y", "%d-%m-%y", "%Y-%m-%d", "%m-%Y", "%Y-%m", "%y-%m-%d"),
    *("%m.%d.%Y", "%d.%m.%Y", "%m.%d.%y", "%d.%m.%y", "%Y.%m.%d"),
    *("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y %b %d", "%b %Y", "%b %y", "%Y %b"),
)
TIMES = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S%p", "%I:%M%p")  # each may have a zone
_ISO = r"[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}(?:[ T][0-9]{2}:[0-9]{2}:[0-5][0-9])?"

_PUNCTUATION = {form: re.sub("%.", "_", form) for form in FORMATS}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_WORDS = {word: str(k) for k, m in enumerate(_MONTHS.split(), 1) for word in (m, m[:3])}
_WORDS["sept"] = _WORDS["sep"]
_FILLERS = {"st", "nd", "rd", "th", "of", "at"} | {w for d in _WEEKDAYS.split() for w in (d, d[:3])}
_TIME = r"[ ,T]+([0-9]+:[0-9:.]+(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|GMT|[-+][0-9:]+))?)"
_DURATION = re.compile(r"-?\d+ days \+?\d\d:\d\d:[\d.]+")
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


def as_date(value: Any) -> float:
    """NaN unless the cell is a date object or ISO 8601 text."""
    if isinstance(value, np.datetime64 | pd.Period | pd.Timestamp):
        value = value.start_time if isinstance(value, pd.Period) else pd.Timestamp(value)
        return float(days(np.array([value.to_datetime64()]))[0])
    text = as_text(value).replace("/", "-") if isinstance(value, str | date) else ""
    try:
        time = datetime.fromisoformat(text if text[4:5] == "-" else "")  # 20090524 is a number
    except ValueError:
        return math.nan
    return (
        ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND / 1e6 / DAY
    )


def as_duration(value: Any) -> float:
    """NaN unless the cell is a duration object, or the text that pandas writes for one."""
    if isinstance(value, timedelta | np.timedelta64) or _DURATION.fullmatch(
        value := as_text(value)
    ):
        return float(days(pd.to_timedelta([value], errors="coerce"))[0])
    return math.nan


def days(times: Any) -> Array:
    """An array of datetimes or timedeltas, of any resolution or zone, to the microsecond."""
    return _microseconds(times) / 1e6 / DAY


def iso_dates(texts: pd.Series) -> Array:
    """`as_date` of a whole column at once. Cells in the rarer forms of ISO 8601 are left NaN."""
    usual = texts.where(texts.str.fullmatch(_ISO, na=False))
    return days(pd.to_datetime(usual, format="ISO8601", errors="coerce").to_numpy())


def likely_formats(value: Any) -> list[str]:
    """Those of FORMATS that have this cell's punctuation."""
    punctuation = re.sub(r"\w+", "_", _tidy(re.sub(_TIME, "", as_text(value))))
    return [form for form, own in _PUNCTUATION.items() if own == punctuation]


def spelled_dates(texts: pd.Series, form: str) -> Array:
    """Dates in one of FORMATS, each with or without a time. Other cells are NaN."""
    codes, distinct = pd.factorize(texts.str.replace(_TIME, "", regex=True))
    tidied = [_tidy(text) for text in distinct.tolist()]
    total = _parse([*tidied, ""], form.replace("%b", "m%m"))[codes]
    timed = texts.str.contains(":", regex=False, na=False).to_numpy(bool) & ~np.isnan(total)
    if timed.any():
        codes, distinct = pd.factorize(
            texts[timed].str.replace(f"^.*?{_TIME}.*", r"\1", regex=True)
        )
        total[timed] += _times_of_day(distinct)[codes]
    return total / 1e6 / DAY


def _tidy(text: str) -> str:
    """A date without its time. "Monday, March 3rd, 2021" becomes "m3 3 2021", in any locale."""
    text = as_text(text).lower()
    if re.fullmatch(r"[0-9]+(?:[-/.][0-9]+)+", text):
        is_version = "." in text and len(text) < len("01.01.24")  # such as 3.4.10
        return "" if is_version else text
    words = [word for word in re.findall(r"[0-9]+|[^\s\d,./-]+", text) if word not in _FILLERS]
    if not all(word.isdigit() or word in _WORDS for word in words):
        return ""
    return " ".join(f"m{_WORDS[word]}" if word in _WORDS else word for word in words)


def _times_of_day(texts: pd.Index) -> Array:
    texts = texts.str.replace(" ", "").str.replace("UTC|GMT", "Z", regex=True)
    found = np.full(len(texts), np.nan)
    for form in (time + zone for zone in ("", "%z") for time in TIMES):
        if (left := np.isnan(found)).any():
            found[left] = _parse("1970-01-01 " + texts[left], "%Y-%m-%d " + form)
    return found


def _parse(texts: Any, form: str) -> Array:
    return _microseconds(pd.to_datetime(texts, format=form, errors="coerce", utc=True))


def _microseconds(times: Any) -> Array:
    dtype = f"{times.dtype.kind}8[us]"
    if isinstance(times.dtype, pd.ArrowDtype):
        times = np.asarray(times.__arrow_array__())
    times = np.asarray(times, dtype)  # in UTC, if they have a zone
    return np.where(np.isnat(times), np.nan, times.view(np.int64))
