"""Dates and durations as numbers of days. Dates count from 1970, and without a zone are in UTC."""

from __future__ import annotations

import math
import re
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array
from minilearn.tables.reading.cells import as_text, map_cells

DAY = 86400.0  # seconds
# %y takes a year of two digits or of four, and %Y only one of four.
FORMATS = (
    *("%m/%d/%y", "%d/%m/%y", "%Y/%m/%d", "%m/%Y", "%Y/%m"),
    *("%m-%d-%y", "%d-%m-%y", "%y-%m-%d", "%m-%Y", "%Y-%m"),
    *("%m.%d.%y", "%d.%m.%y", "%Y.%m.%d"),
    *("%d %b %y", "%b %d %y", "%Y %b %d", "%b %y", "%Y %b"),
)
POSIX_FIRST_YEAR = 1969  # two-digit years are first read as strptime reads them: 1969 to 2068
# A column of two-digit years may reach a little into the future, as due dates do. It may reach
# further only if it would otherwise begin more than a lifetime ago.
YEARS_AHEAD, LIFETIME = 5, 120

_ISO = r"[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}(?:[ T][0-9]{2}:[0-9]{2}:[0-5][0-9])?"
_TIME = r"[ ,T]+([0-9]+:[0-9:.]+(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|GMT|[-+][0-9:]+))?)"
_TIME_FIELDS = re.compile(r"(\d\d?):(\d\d?)(?::(\d\d?\.?\d*))?(?![\d:.]) ?([AP]M)? ?([-+][\d:]+)?")
_DATE_FIELDS = {"%d": r"(?P<day>\d\d?)", "%m": r"(?P<month>\d\d?)", "%b": r"m(?P<month>\d+)"}
_DATE_FIELDS |= {"%y": r"(?P<year>\d\d|\d{4})", "%Y": r"(?P<year>\d{4})"}
PATTERNS = {
    form: re.compile(re.sub("%.", lambda field: _DATE_FIELDS[field[0]], re.escape(form)))
    for form in (*FORMATS, *(form.replace("%y", "%Y") for form in FORMATS))
}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_MONTH_NUMBERS = {word: k for k, m in enumerate(_MONTHS.split(), 1) for word in (m, m[:3])}
_MONTH_NUMBERS["sept"] = 9
_FILLERS = {"st", "nd", "rd", "th", "of", "at"} | {w for d in _WEEKDAYS.split() for w in (d, d[:3])}


def as_date(value: Any) -> float:
    """The days since 1970 of a date object or of ISO 8601 text, and otherwise NaN."""
    if isinstance(value, np.datetime64 | pd.Period | pd.Timestamp):
        value = value.start_time if isinstance(value, pd.Period) else pd.Timestamp(value)
        return float(days(np.array([value.to_datetime64()]))[0])
    text = as_text(value).replace("/", "-") if isinstance(value, str | date) else ""
    return _iso_seconds(text) / DAY if text[4:5] == "-" else math.nan  # 20090524 is a number


def as_duration(value: Any) -> float:
    """The days of a duration object or of the text that pandas writes for it, and otherwise NaN."""
    value = value if isinstance(value, timedelta | np.timedelta64) else as_text(value)
    if isinstance(value, str) and not re.fullmatch(r"-?\d+ days \+?\d\d:\d\d:[\d.]+", value):
        return math.nan
    return float(days(pd.to_timedelta([value], errors="coerce"))[0])


def days(times: Any) -> Array:
    """An array of datetimes or timedeltas, of any resolution or zone, to the microsecond."""
    dtype = f"{times.dtype.kind}8[us]"
    if isinstance(times.dtype, pd.ArrowDtype):
        times = np.asarray(times.__arrow_array__())
    times = np.asarray(times, dtype)  # in UTC, if they have a zone
    return np.where(np.isnat(times), np.nan, times.view(np.int64)) / 1e6 / DAY


def iso_dates(texts: pd.Series) -> Array:
    """`as_date` of a whole column at once. Cells in the rarer forms of ISO 8601 are left NaN."""
    usual = texts.where(texts.str.fullmatch(_ISO, na=False))
    return days(pd.to_datetime(usual, format="ISO8601", errors="coerce").to_numpy())


def likely_formats(value: Any) -> list[str]:
    """The FORMATS that have this cell's fields and punctuation."""
    text = _normalised(re.sub(_TIME, "", as_text(value)))
    return [form for form in FORMATS if text and PATTERNS[form].fullmatch(text)]


def spelled_dates(texts: pd.Series, form: str, first_year: int) -> Array:
    """The days of dates in one format, each with or without a time. Other cells are NaN.

    A two-digit year is taken to lie in the hundred years from `first_year`. Dates and times are
    parsed apart, because each of them repeats far more often than the whole cell does.
    """
    dates = texts.str.replace(_TIME, "", regex=True)
    seconds = map_cells(partial(_seconds_of_date, form, first_year), dates, float)
    has_time = texts.str.contains(":", regex=False, na=False).to_numpy(bool) & ~np.isnan(seconds)
    times = texts[has_time].str.replace("^[^:]*[ ,T]", "", regex=True)  # the year may still follow
    seconds[has_time] += map_cells(_seconds_of_time, times, float)
    return seconds / DAY


def first_year_for(days: Array) -> int:
    """The start of the hundred years in which a column's two-digit years lie.

    `days` are the column's, read with POSIX_FIRST_YEAR. On a dial of 100 years, the column is cut
    at its longest gap, so that it stays together, and it goes to the latest century that is not in
    the future. If no gap is twice as long as the others, the hundred years end today.
    """
    years = 1970 + np.unique(np.floor(days).astype(int).astype("M8[D]").astype("M8[Y]")).astype(int)
    today = date.today().year
    dial = np.unique(years % 100)
    gaps = np.diff(dial, append=dial[0] + 100)
    if len(gaps) > 1 and gaps.max() < 2 * np.sort(gaps)[-2]:
        return today - 99
    latest = today + YEARS_AHEAD - (today + YEARS_AHEAD - dial[gaps.argmax()]) % 100
    if latest + gaps.max() - 100 < today - LIFETIME:
        latest += 100
    first = latest + gaps.max() // 2 - 99  # later rows have as much room before as after
    if in_full := [year for year in years if not 0 <= year - POSIX_FIRST_YEAR < 100]:
        first += (max(in_full) - first) // 100 * 100  # years written in full show the century
    return int(first)


def _normalised(text: str) -> str:
    """A date in digits, in any locale: "Monday, March 3rd, 2021" becomes "m3 3 2021"."""
    text = as_text(text).lower()
    if re.fullmatch(r"[0-9]+(?:[-/.][0-9]+)+", text):
        is_version = "." in text and len(text) < len("01.01.24")  # such as 3.4.10
        return "" if is_version else text
    words = [word for word in re.findall(r"[0-9]+|[^\s\d,./-]+", text) if word not in _FILLERS]
    if not all(word.isdigit() or word in _MONTH_NUMBERS for word in words):
        return ""
    return " ".join(word if word.isdigit() else f"m{_MONTH_NUMBERS[word]}" for word in words)


def _seconds_of_date(form: str, first_year: int, text: Any) -> float:
    """Seconds from 1970 to the date's midnight. A month alone is read as its first day."""
    if not (match := PATTERNS[form].fullmatch(_normalised(text))):
        return math.nan
    year, month, day = match["year"], match["month"], match.groupdict().get("day", 1)
    if len(year) == 2:
        year = str(first_year + (int(year) - first_year) % 100)
    return _iso_seconds(f"{year}-{month:0>2}-{day:0>2}")


def _seconds_of_time(text: Any) -> float:
    """Seconds since midnight in UTC. strptime is not used, because its %p depends on the locale."""
    if not (match := _TIME_FIELDS.match(str(text).upper())):
        return math.nan
    hour, minute, second = int(match[1]), int(match[2]), float(match[3] or 0)
    am_or_pm, zone = match[4], match[5]
    if hour not in (range(1, 13) if am_or_pm else range(24)) or minute > 59 or second > 60:
        return math.nan
    if am_or_pm:
        hour = hour % 12 + 12 * (am_or_pm == "PM")
    midnight = _iso_seconds(f"1970-01-01 00:00{zone}") if zone else 0
    return midnight + 3600 * hour + 60 * minute + second


def _iso_seconds(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return math.nan
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
