"""Python values as JSON, with their arrays set aside as tensors. Only the types listed here."""

from __future__ import annotations

import math
from datetime import date, datetime, time
from decimal import Decimal
from importlib import import_module
from typing import Any

import numpy as np

from minilearn.engine.checks import Array

BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


def pack(value: Any, tensors: dict[str, Array], path: str = "") -> Any:
    """JSON for `value`. Anything that JSON lacks becomes `{"$tag": ...}`."""

    def inner(item: Any, key: Any = "") -> Any:
        return pack(item, tensors, f"{path}/{key}" if path else str(key))

    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if kind is list:
        return [inner(item, i) for i, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"$tuple": [inner(item, i) for i, item in enumerate(value)]}
    if isinstance(value, dict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        return {"$pairs": [[inner(key), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        while path in tensors:
            path += "'"
        tensors[path] = np.asarray(value, order="C")  # safetensors ignores strides, silently
        return {"$tensor": path}
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return {"$objects": [inner(item, i) for i, item in enumerate(value)]}
    if kind is np.random.Generator:
        return {"$generator": inner(value.bit_generator.state)}
    if kind in (date, datetime, time, Decimal):
        return {f"${kind.__name__.lower()}": str(value)}
    if kind is bytes:
        return {"$bytes": value.hex()}
    match kind.__name__ if kind.__module__.startswith("pandas") else None:
        case "Timestamp" | "Timedelta" as name:
            return {f"${name.lower()}": [value.isoformat(), value.unit]}
        case "Period":
            return {"$period": [value.ordinal, value.freqstr]}
        case "Interval":
            return {"$interval": inner([value.left, value.right, value.closed])}
    raise TypeError(
        f"A {kind.__name__} cannot be saved, and there is one at {path!r}. Use numbers, text, "
        "arrays, random generators, lists, tuples and dicts; an optimizer or a callback chooses "
        "what is saved in its get_state()."
    )


def unpack(value: Any, tensors: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return [unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) != 1 or not (tag := next(iter(value))).startswith("$"):
        return {key: unpack(item, tensors) for key, item in value.items()}
    if tag == "$tensor":
        return tensors.pop(value[tag])  # once each, so a small file cannot stand for a huge model
    return _READERS[tag](unpack(value[tag], tensors))


def _generator(state: dict[str, Any]) -> np.random.Generator:
    bits = BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _pandas() -> Any:
    return import_module("pandas")


_READERS: dict[str, Any] = {
    "$float": float,
    "$tuple": tuple,
    "$pairs": dict,
    "$objects": lambda items: np.fromiter(items, object),
    "$generator": _generator,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$time": time.fromisoformat,
    "$decimal": Decimal,
    "$bytes": bytes.fromhex,
    "$timestamp": lambda parts: _pandas().Timestamp(parts[0]).as_unit(parts[1]),
    "$timedelta": lambda parts: _pandas().Timedelta(parts[0]).as_unit(parts[1]),
    "$period": lambda parts: _pandas().Period(ordinal=parts[0], freq=parts[1]),
    "$interval": lambda parts: _pandas().Interval(*parts),
}
