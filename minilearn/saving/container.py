"""Writes and reads the file: safetensors with a JSON header, a format version and a checksum."""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from minilearn.engine.checks import Array
from minilearn.saving.migrations import MIGRATIONS

FORMAT = 3
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
TENSOR_ENTRY_BYTES = 200  # an upper bound on a tensor's type, shape and offsets in the header
BLANK = "0" * 64  # the value of the header's checksum while the checksum is computed
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")

PathLike = str | os.PathLike[str]


class FileFormatError(ValueError):
    """The file is damaged, is not one of minilearn's, or comes from a newer version.

    >>> from minilearn import load
    >>> try:
    ...     load(__file__)
    ... except FileFormatError:
    ...     print("not a saved model")
    not a saved model
    """


def write(path: PathLike, kind: str, content: Any) -> None:
    """Save `content` atomically: after a crash, `path` is either the old file or the new one."""
    tensors: dict[str, Array] = {}
    header = {"format": FORMAT, "sha256": BLANK, "kind": kind, "content": pack(content, tensors)}
    text = json.dumps(header, separators=(",", ":"))
    # Some versions of safetensors write a header that is too large for them to read back.
    size = len(json.dumps([text, *tensors])) + TENSOR_ENTRY_BYTES * (len(tensors) + 1)
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"Nothing was saved: the model's text and lists take {size:,} bytes, and a safetensors "
            f"header holds at most {MAX_HEADER_BYTES:,}. Use fewer or shorter level names, and "
            "keep long lists of numbers in NumPy arrays, which have no limit."
        )
    data = safetensors.numpy.save(tensors, {"minilearn": text})
    checksum = hashlib.sha256(data).hexdigest()
    _replace(writable(path), data.replace(BLANK.encode(), checksum.encode(), 1))


def _replace(target: Path, data: bytes) -> None:
    """Write a temporary file beside `target`, flush it to disk, and rename it."""
    temporary = target.with_name(f".minilearn-{uuid.uuid4().hex}.tmp")
    # Created with the old file's permissions, a private file stays private even if chmod fails.
    mode = target.stat().st_mode & 0o777 if target.exists() else 0o666
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # there may be no old file, and CIFS and FUSE may lack chmod
            shutil.copymode(target, temporary)  # restores the permissions that the umask removed
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    # Syncing the folder makes the rename survive a power cut. Windows, CIFS and FUSE may refuse.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def writable(path: PathLike) -> Path:
    """`path` with its links resolved. Raises if a regular file cannot be written there."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(target.parent)!r} does not exist. Make it first.")
    if target.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise ValueError(
            f"{str(path)!r} is a pipe or a device, which saving would replace. Give the name of a "
            "regular file."
        )
    return target


def read(path: PathLike) -> tuple[str, Any]:
    """The kind of file and its content. Nothing in the file is run or imported."""
    with open(path, "rb") as file, damage_reported(path):
        start = file.read(8)
        start += file.read(min(int.from_bytes(start, "little"), MAX_HEADER_BYTES))
        header = json.loads(json.loads(start[8:])["__metadata__"]["minilearn"])
        if header["format"] > FORMAT:
            raise FileFormatError(
                f"{str(path)!r} has format {header['format']}, from a newer version of minilearn. "
                f"This one reads up to format {FORMAT}: upgrade it."
            )
        data, checksum = start + file.read(), header["sha256"]
        digest = hashlib.sha256(data.replace(checksum.encode(), BLANK.encode(), 1))
        if digest.hexdigest() != checksum:
            raise ValueError("its checksum does not match")
        kind, content = header["kind"], unpack(header["content"], safetensors.numpy.load(data))
        for migrate in MIGRATIONS[header["format"] - 1 :]:
            content = migrate(kind, content)
        return kind, content


@contextmanager
def damage_reported(path: PathLike) -> Iterator[None]:
    """Turn any error in interpreting the file into a `FileFormatError`."""
    try:
        yield
    except (FileFormatError, OSError, MemoryError, Warning):
        raise
    except Exception as error:
        detail = f" ({str(error)[:200]})" if type(error) is ValueError else ""
        raise FileFormatError(
            f"{str(path)!r} is damaged, or is not a file that minilearn saved{detail}. "
            "Copy it again from where it came from, or save the model again."
        ) from error


def pack(value: Any, tensors: dict[str, Array], path: str = "") -> Any:
    """JSON for `value`, with its arrays put in `tensors`. What JSON lacks is `{"$tag": ...}`."""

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
    kinds = {name: getattr(np.random, name) for name in BIT_GENERATORS}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


_pandas = partial(import_module, "pandas")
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
