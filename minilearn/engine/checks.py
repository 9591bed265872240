"""Checks of arguments, and helpers that write error messages and reprs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

Array = np.ndarray
Seed = int | np.random.Generator | None


class NotFiniteError(ValueError, FloatingPointError):
    """A parameter, a loss or a gradient is NaN or infinite."""


class UndefinedGradientError(NotFiniteError):
    """The loss is finite but its gradient is not, so a shorter step would not have helped."""


def is_finite(array: Array) -> bool:
    """The sum of squares is the quickest test. It can overflow, so a failure is checked again."""
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def as_call(item: Any) -> str:
    """`Kind(name=value, ...)`, with each argument of the constructor that is not at its default."""
    shown = []
    for name, argument in inspect.signature(item.__init__).parameters.items():
        value = getattr(item, name, argument.default)
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(value, np.random.Generator) and value != argument.default:
            shown.append(f"{name}={getattr(value, '__name__', None) or repr(value)}")
    return f"{type(item).__name__}({', '.join(shown)})"


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items, for a message."""
    items = list(items)
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v) for v in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_amount(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, (float, Real)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    if float(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {value!r}.")
    return float(value)


def check_fraction(name: str, value: Any, usual: float) -> float:
    if check_amount(name, value) >= 1:
        raise ValueError(f"{name} must be below 1, not {value!r}. A usual choice is {usual}.")
    return float(value)


def check_instance(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be an instance of minilearn.{kind.__name__}, such as {example}, "
            f"not {value!r}."
        )


def is_built_in(item: Any) -> bool:
    """Whether a layer, a loss or an optimizer is the library's own, and not a user's."""
    return type(item).__module__.startswith("minilearn.") and "forward" not in vars(item)


def has_static_graph(item: Any) -> bool:
    """Whether the item's own class declares that it may be compiled.

    A subclass may add a Python branch or a random draw, so it inherits no such declaration.
    """
    is_patched = vars(item).keys() & {"forward", "update", "step", "apply"}
    return bool(vars(type(item)).get("static_graph")) and not is_patched


def restore_attribute(owner: Any, name: str, value: Any) -> None:
    """`setattr`, but a random generator is set in place, because other objects may share it."""
    old: Any = getattr(getattr(owner, name, None), "bit_generator", None)
    new: Any = getattr(value, "bit_generator", None)
    if old is not None and isinstance(new, type(old)):
        old.state = new.state
    else:
        setattr(owner, name, value)
