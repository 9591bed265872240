"""A value that is computed when it is first needed."""

from __future__ import annotations

from collections.abc import Callable
from threading import Lock
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """Holds a value, or a function that `get` calls once and then drops with all that it holds.

    Pickling or copying computes the value first, so the function's data never reaches a file.
    """

    def __init__(self, compute: Callable[[], T] | None, value: Any = None) -> None:
        self._compute, self._value, self._lock = compute, value, Lock()

    def get(self) -> T:
        with self._lock:
            if self._compute is not None:
                self._value, self._compute = self._compute(), None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (None, self.get())
