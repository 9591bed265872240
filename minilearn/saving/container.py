"""The file: safetensors, with one JSON header that has a format version and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from minilearn.engine.checks import Array
from minilearn.saving import format1
from minilearn.saving.values import pack, unpack

FORMAT = 2
MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
BLANK = "0" * 64  # stands in the checksum's place while it is computed

PathLike = str | os.PathLike[str]


class FileFormatError(ValueError):
    """The file is damaged, is not one of minilearn's, or comes from a newer version.

    >>> issubclass(FileFormatError, ValueError)
    True
    """


def write(path: PathLike, kind: str, content: Any) -> None:
    """Replace the file in one step. Whatever happens, it is either the old one or the new."""
    tensors: dict[str, Array] = {}
    header = {"format": FORMAT, "sha256": BLANK, "kind": kind, "content": pack(content, tensors)}
    data = safetensors.numpy.save(tensors, {"minilearn": json.dumps(header, separators=(",", ":"))})
    data = data.replace(BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1)
    target = writable(path)
    temporary = target.with_name(f".minilearn-{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)  # a private file stays private
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the new name is safe only once the folder is synced too
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def writable(path: PathLike) -> Path:
    """The file that `path` leads to, if one can stand there."""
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
        if length > min(MOST_HEADER_BYTES, os.fstat(file.fileno()).st_size - 8):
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
        return kind, format1.migrate(kind, content) if header["format"] == 1 else content


@contextmanager
def damage_reported(path: PathLike) -> Iterator[None]:
    """Whatever goes wrong in making sense of the file becomes one kind of error."""
    try:
        yield
    except (FileFormatError, OSError, MemoryError):
        raise
    except Exception as error:
        detail = f" ({str(error)[:200]})" if type(error) is ValueError else ""
        raise FileFormatError(
            f"{str(path)!r} is damaged, or is not a file that minilearn saved{detail}. "
            "Copy it again from where it came from, or save the model again."
        ) from error
