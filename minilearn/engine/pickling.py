"""Sending functions to other processes."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

# For objects that cloudpickle would copy wrongly. Each returns what `__reduce__` would, or None.
REDUCERS: list[Callable[[Any], Any]] = []


def dumps(value: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            reduced = filter(None, (reducer(item) for reducer in REDUCERS))
            return next(reduced, None) or super().reducer_override(item)

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
