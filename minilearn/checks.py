"""Checks of arguments, and the words that errors are made of."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

Array = np.ndarray
Seed = int | np.random.Generator | None


class NotFiniteError(ValueError, FloatingPointError):
    """A parameter, a loss or a gradient is NaN or infinite."""


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items, for a message."""
    items = list(items)
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v) for v in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    if not isinstance(value, (float, Real)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def check_instance(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be an instance of minilearn.{kind.__name__}, such as {example}, "
            f"not {value!r}."
        )
