"""Writes and reads the file: safetensors with a JSON header, a format version and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy

from minilearn.engine.checks import Array
from minilearn.saving import format1, format2
from minilearn.saving.values import pack, unpack

FORMAT = 3
MIGRATIONS = [format1.migrate, format2.migrate]  # each leads from its format to the next
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
TENSOR_ENTRY_BYTES = 200  # an upper bound on a tensor's type, shape and offsets in the header
BLANK = "0" * 64  # the value of the header's checksum while the checksum is computed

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
    _check_header_size(text, tensors)
    data = safetensors.numpy.save(tensors, {"minilearn": text})
    checksum = hashlib.sha256(data).hexdigest()
    _replace(writable(path), data.replace(BLANK.encode(), checksum.encode(), 1))


def _check_header_size(text: str, tensors: dict[str, Array]) -> None:
    """Some versions of safetensors write a header that is too large for them to read back."""
    size = len(json.dumps([text, *tensors])) + TENSOR_ENTRY_BYTES * (len(tensors) + 1)
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"Nothing was saved: the model's text and lists take {size:,} bytes, and a safetensors "
            f"header holds at most {MAX_HEADER_BYTES:,}. Use fewer or shorter level names, and "
            "keep long lists of numbers in NumPy arrays, which have no limit."
        )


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
        length = int.from_bytes(start, "little")
        if length > min(MAX_HEADER_BYTES, os.fstat(file.fileno()).st_size - 8):
            raise ValueError("its header does not fit in it")
        start += file.read(length)
        header = json.loads(json.loads(start[8:])["__metadata__"]["minilearn"])
        if header["format"] > FORMAT:
            raise FileFormatError(
                f"{str(path)!r} has format {header['format']}, from a newer version of minilearn. "
                f"This one reads up to format {FORMAT}: upgrade it."
            )
        rest = file.read()
        digest = hashlib.sha256(start.replace(header["sha256"].encode(), BLANK.encode(), 1))
        digest.update(rest)
        if digest.hexdigest() != header["sha256"]:
            raise ValueError("its checksum does not match")
        tensors = safetensors.numpy.load(start + rest)
        kind, content = header["kind"], unpack(header["content"], tensors)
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
