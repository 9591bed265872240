"""Data as pieces `(X, y, sample_weight, first_row)`: one in memory, or many on Dask.

Code that works piece by piece, and adds up its results, runs on either.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from minilearn import arrays, tasks
from minilearn.threads import add

FAN_IN = 32  # the most results that one task, or the client, adds up


class Whole:
    """Data in this process."""

    def __init__(self, *piece: Any) -> None:
        self.piece = piece
        self.example = piece[0]

    def reduce(self, function: Callable[..., Any]) -> Any:
        return function(*self.piece)

    def map(self, function: Callable[..., tuple[Any, ...]], example: Any = None) -> Whole:
        return Whole(*function(*self.piece))


class Partitions:
    """Data that stays on Dask's workers. Tasks made each piece, so a lost one is made again."""

    def __init__(
        self, pieces: list[Any], handle: Any, rows: int, example: Any, steps: tuple[Any, ...] = ()
    ) -> None:
        self.pieces, self.rows = pieces, rows
        self.handle = handle  # one of those in the pieces: it knows their client
        self.example = example  # X without rows
        self.steps = steps  # functions that each piece goes through whenever it is used
        self._last_round: list[Any] = []

    def _start(self, *functions: Callable[..., Any]) -> list[Any]:
        run = partial(tasks.run, tasks.pack((*self.steps, *functions)))
        return tasks.client_of(self.handle).map(run, self.pieces, key="minilearn", pure=False)

    def reduce(self, function: Callable[..., Any]) -> Any:
        """The results added in partition order, in one round of tasks."""
        client, results = tasks.client_of(self.handle), self._start(function)
        while len(results) > FAN_IN:
            groups = [results[i : i + FAN_IN] for i in range(0, len(results), FAN_IN)]
            results = client.map(partial(reduce, add), groups, key="minilearn-add", pure=False)
        # A client sends one batch of messages in 10 ms: releasing these would delay the next round.
        self._last_round = results
        try:
            return reduce(add, client.gather(results))
        except ValueError as error:
            raise tasks.first_error(results) or error from None

    def map(self, function: Callable[..., tuple[Any, ...]], example: Any = None) -> Partitions:
        """New pieces, lazily. `example` is their X without rows, if that is of use to anyone."""
        return Partitions(self.pieces, self.handle, self.rows, example, (*self.steps, function))

    def persist(self) -> Partitions:
        """Do the steps once, and keep the results on the workers."""
        pieces = self._start()
        return Partitions(pieces, pieces[0], self.rows, self.example)


def pieces_of(X: Any, y: Any = None, sample_weight: Any = None) -> Whole | Partitions:
    """The user's data as pieces. Empty partitions are left out."""
    if isinstance(X, Whole | Partitions):
        return X
    if not arrays.is_dask(X):
        if arrays.is_dask(y) or arrays.is_dask(sample_weight):
            raise ValueError("X is in memory, but y or sample_weight is on Dask. Call .compute().")
        return Whole(X, y, sample_weight, 0)
    given = {"X": X, "y": y, "sample_weight": sample_weight}
    parts = {name: _delayed(data) for name, data in given.items() if arrays.is_dask(data)}
    for name, own in parts.items():
        if len(own) != len(parts["X"]):
            raise _out_of_line(name, f"X has {len(parts['X'])} partitions, but {name} {len(own)}")
    # One graph for all, so that a file that holds both X and y is read once.
    held = tasks.hold([part for own in parts.values() for part in own])
    client, count = tasks.client_of(held[0]), len(parts["X"])
    zipped = [dict(zip(parts, held[i::count])) for i in range(count)]
    chunks = [given[name].chunks[0] for name in parts if hasattr(type(given[name]), "rechunk")]
    if len(chunks) == len(parts) and not np.isnan(chunks).any():  # known without a round of tasks
        lengths = [dict(zip(parts, own)) for own in zip(*chunks)]
    else:
        lengths = client.gather(client.map(_lengths, zipped, pure=False))
    rows = sum(length["X"] for length in lengths)
    arrays.check_total(rows, 1)
    local = {name: data for name, data in given.items() if name not in parts and data is not None}
    for name, data in local.items():
        arrays.check_aligned(None, rows, data, name)
    pieces, start = [], 0
    for i, (piece, length) in enumerate(zip(zipped, lengths)):
        for name, count in length.items():
            if count != length["X"]:
                found = f"In partition {i}, X has {length['X']} rows, but {name} has {count}"
                raise _out_of_line(name, found)
        stop = start + length["X"]
        if stop > start:
            own_rows = {n: getattr(data, "iloc", data)[start:stop] for n, data in local.items()}
            pieces.append((piece | own_rows, start))
        start = stop
    return Partitions(pieces, held[0], rows, _example(X), (_piece,))


def _out_of_line(name: str, found: str) -> ValueError:
    return ValueError(
        f"{found}. Give one {name} for each row, in partitions that line up: take both from one "
        "frame, or rechunk them alike. From Parquet, pass the columns as they are, without "
        ".values, .to_dask_array() or .persist(), which let Dask merge partitions."
    )


def _lengths(piece: dict[str, Any]) -> dict[str, int]:
    return {name: data.shape[0] for name, data in piece.items()}


def _piece(piece: dict[str, Any], first_row: int) -> tuple[Any, ...]:
    X, y, weights = (cast(Any, piece.get(key)) for key in ("X", "y", "sample_weight"))
    for name, other in (("y", y), ("sample_weight", weights)):
        if arrays.is_pandas(X) and arrays.is_pandas(other) and not X.index.equals(other.index):
            raise ValueError(
                f"{name} has another index than X, or has it in another order, so rows would be "
                f"mismatched. Take both from one Dask frame, or pass {name}.values."
            )
    return X, y, weights, first_row


def _delayed(data: Any) -> list[Any]:
    if hasattr(type(data), "rechunk"):
        data = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
    # Optimising merges the partitions of a frame that has few columns, such as y.
    return list(np.ravel(data.to_delayed(optimize_graph=False)))


def _example(X: Any) -> Any:
    return X._meta if arrays.is_pandas(X._meta) else np.empty((0, *X.shape[1:]), X.dtype)


def map_rows(function: Callable[[Any], Any], X: Any) -> Any:
    """`function` of each partition, as a lazy Dask array, or a frame if it returns frames."""
    import dask
    import dask.array
    import dask.dataframe

    example, call = function(_example(X)), dask.delayed(tasks.run, name="minilearn")
    packed = tasks.pack((partial(_numbered, function),))
    parts = [call(packed, (part, i)) for i, part in enumerate(_delayed(X))]
    if arrays.is_pandas(example):
        return dask.dataframe.from_delayed(parts, example, getattr(X, "divisions", None))
    lengths = X.chunks[0] if hasattr(type(X), "rechunk") else [np.nan] * len(parts)
    shapes = [(length, *example.shape[1:]) for length in lengths]
    blocks = [dask.array.from_delayed(p, shape, example.dtype) for p, shape in zip(parts, shapes)]
    return dask.array.concatenate(blocks)


def _numbered(function: Callable[[Any], Any], part: Any, number: int) -> Any:
    try:
        return function(part)
    except ValueError as error:
        raise ValueError(f"In partition {number}, counting from its first row: {error}") from error
