"""Rows that stay on Dask's workers. Only sums and bounded samples come back."""

from __future__ import annotations

import copy
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Self

import dask
import numpy as np
from dask._task_spec import Alias
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from minilearn.engine import inputs, pickling
from minilearn.engine.rows import Batch, BatchFunction, InMemory, Rows, pilot_size, sample_to_send
from minilearn.engine.threads import add_up

FAN_IN = 32  # the most results that one task, or the client, adds up
PIN_CELLS, PINS = 15_000, 40  # under malloc's 128 KB for a mapping, and enough to reach the top


class OnDask(Rows):
    """Tasks made each partition, so a lost one is made again."""

    _pilot_batch: Batch  # fetched along with the total weight, which saves a round of tasks

    def __init__(self, parts: list[Any], handle: Any, count: int, example: Any) -> None:
        self.parts, self.count, self.example = parts, count, example
        self.handle = handle  # one of those in the parts: it knows their client
        self.steps: tuple[Any, ...] = (_as_batch,)  # what each part goes through when it is used
        self._last_round: list[Any] = []

    @staticmethod
    def of(X: Any, y: Any, sample_weight: Any, groups: Any) -> OnDask:
        """The user's collections, lined up. Empty partitions are left out."""
        given = {"X": X, "y": y, "sample_weight": sample_weight, "clusters": groups}
        lazy = {name: data for name, data in given.items() if inputs.is_dask(data)}
        local = {n: data for n, data in given.items() if n not in lazy and data is not None}
        parts, lengths = _lined_up(lazy)
        inputs.check_total(count := sum(lengths), 1)
        for name, data in local.items():
            inputs.check_aligned(None, count, data, name)
        kept, start = [], 0
        for part, length in zip(parts, lengths):
            own = {
                n: getattr(data, "iloc", data)[start : start + length] for n, data in local.items()
            }
            kept += [(part | own, start)] * (length > 0)
            start += length
        return OnDask(kept, parts[0]["X"], count, _example(X))

    def _start(self, *functions: Callable[..., Any]) -> list[Any]:
        run = partial(_run, pickling.dumps((*self.steps, *functions)))
        return _client(self.handle).map(run, self.parts, key="minilearn", pure=False)

    def reduce(self, function: BatchFunction) -> Any:
        """One round of tasks."""
        client, results = _client(self.handle), self._start(function)
        while len(results) > FAN_IN:
            groups = [results[i : i + FAN_IN] for i in range(0, len(results), FAN_IN)]
            results = client.map(add_up, groups, key="minilearn-add", pure=False)
        # A client sends one batch of messages in 10 ms: releasing these would delay the next round.
        self._last_round = results
        try:
            return add_up(client.gather(results))
        except ValueError as error:  # that of the earliest partition, whichever failed first
            errors = (
                future.exception() for future in results if hasattr(type(future), "exception")
            )
            raise next(filter(None, errors), error) from None

    def map(self, function: Callable[[Batch], Batch]) -> Self:
        other = type(self)(self.parts, self.handle, self.count, self.example)
        other.steps = (*self.steps, function)
        return other

    def prepared(self) -> Self:
        """Do the steps once, and keep the results on the workers."""
        rows = copy.copy(self)
        rows.parts, rows.steps = self._start(), ()
        rows.handle = rows.parts[0]
        rows.total, samples = rows.reduce(partial(_weight_and_pilot, self.count))
        inputs.check_total(self.count, rows.total)
        rows._pilot_batch = pilot = Batch.concatenate(samples)
        rows.shape, rows.head = (self.count, *pilot.x.shape[1:]), pilot.head()
        return rows

    @cached_property
    def pilot(self) -> InMemory:
        return self._subset(self._pilot_batch)

    def batches(self, size: int | None, rng: np.random.Generator) -> Iterable[Rows]:
        if size is not None and size < self.count:
            raise ValueError(
                "Minibatches do not work on Dask data, where each step costs a round of tasks. "
                "Leave out batch_size. Newton and LBFGS need the fewest rounds."
            )
        return [self]


def _weight_and_pilot(count: int, batch: Batch) -> tuple[float, list[Any]]:
    return batch.total_weight, sample_to_send(pilot_size(batch.x.shape) / count, batch)


def _lined_up(lazy: dict[str, Any]) -> tuple[list[dict[str, Any]], list[int]]:
    """For each partition, a handle on each collection's part of it, and its number of rows."""
    delayed = {name: _delayed(data) for name, data in lazy.items()}
    count = len(delayed["X"])
    for name, own in delayed.items():
        if len(own) != count:
            raise _out_of_line(name, f"X has {count} partitions, but {name} {len(own)}")
    held = _hold([part for own in delayed.values() for part in own])
    parts = [dict(zip(lazy, held[i::count])) for i in range(count)]
    chunks = [data.chunks[0] for data in lazy.values() if hasattr(type(data), "rechunk")]
    if len(chunks) == len(lazy) and not np.isnan(chunks).any():  # known without a round of tasks
        lengths = [dict(zip(lazy, own)) for own in zip(*chunks)]
    else:
        client = _client(held[0])
        lengths = client.gather(client.map(_lengths, parts, pure=False))
    for i, length in enumerate(lengths):
        for name, rows in length.items():
            if rows != length["X"]:
                found = f"In partition {i}, X has {length['X']} rows, but {name} has {rows}"
                raise _out_of_line(name, found)
    return parts, [length["X"] for length in lengths]


def _out_of_line(name: str, found: str) -> ValueError:
    return ValueError(
        f"{found}. Give one {name} for each row, in partitions that line up: take both from one "
        "frame, or rechunk them alike. From Parquet, pass the columns as they are, without "
        ".values, .to_dask_array() or .persist(), which let Dask merge partitions."
    )


def _lengths(part: dict[str, Any]) -> dict[str, int]:
    return {name: data.shape[0] for name, data in part.items()}


def _as_batch(numbered: tuple[dict[str, Any], int]) -> Batch:
    part, first_row = numbered
    X = part["X"]
    for name, other in part.items():
        if inputs.is_pandas(X) and inputs.is_pandas(other) and not X.index.equals(other.index):
            raise ValueError(
                f"{name} has another index than X, or has it in another order, so rows would be "
                f"mismatched. Take both from one Dask frame, or pass {name}.values."
            )
    return Batch(X, part.get("y"), part.get("sample_weight"), first_row, part.get("clusters"))


def _delayed(data: Any) -> list[Any]:
    if hasattr(type(data), "rechunk"):
        data = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
        return list(np.ravel(data.to_delayed(optimize_graph=False)))
    # Only the chosen columns are read. Optimising in full would also merge partitions.
    parts = data.simplify().to_delayed(optimize_graph=False)
    # The aliases that `.loc` makes bear the wrong key, so Dask loses them when it fuses tasks.
    tasks = {
        key: Alias(key, task.target) if isinstance(task, Alias) else task
        for key, task in parts[0].dask.items()
    }
    (layer,) = parts[0].__dask_layers__()
    graph = HighLevelGraph.from_collections(layer, tasks)  # one for all, so it is merged once
    return [Delayed(part.key, graph, layer=layer) for part in parts]


def _example(X: Any) -> Any:
    return X._meta if inputs.is_pandas(X._meta) else np.empty((0, *X.shape[1:]), X.dtype)


def map_partitions(function: Callable[[Any], Any], X: Any) -> Any:
    """`function` of each partition, as a lazy Dask array, or a frame if it returns frames."""
    import dask.array
    import dask.dataframe

    example, call = function(_example(X)), dask.delayed(_run, name="minilearn")
    packed = pickling.dumps((partial(_numbered, function),))
    parts = [call(packed, (part, i)) for i, part in enumerate(_delayed(X))]
    if inputs.is_pandas(example):
        return dask.dataframe.from_delayed(parts, example, getattr(X, "divisions", None))
    lengths = X.chunks[0] if hasattr(type(X), "rechunk") else [np.nan] * len(parts)
    shapes = [(length, *example.shape[1:]) for length in lengths]
    blocks = [dask.array.from_delayed(p, shape, example.dtype) for p, shape in zip(parts, shapes)]
    return dask.array.concatenate(blocks)


def _numbered(function: Callable[[Any], Any], numbered: tuple[Any, int]) -> Any:
    part, number = numbered
    try:
        return function(part)
    except ValueError as error:
        raise ValueError(f"In partition {number}, counting from its first row: {error}") from error


def _run(packed: bytes, part: Any) -> Any:
    """Put a part through pickled functions, each of which takes what the one before returned."""
    # Dask tells its workers' malloc to give back all that it can. Each block of rows would then get
    # its scratch arrays as new pages, which costs more than the arithmetic on them. While this
    # array lives, the memory freed below it stays. Each is too small for a mapping of its own.
    _pin = [np.empty(PIN_CELLS) for _ in range(PINS)][-1]
    for function in pickle.loads(packed):
        part = function(part)
    return part


def _hold(lazy: list[Any]) -> list[Any]:
    """Start on these delayed values, and return a handle for each that keeps it."""
    held = dask.persist(*lazy, optimize_graph=False)
    if (distributed := sys.modules.get("distributed")) and (found := distributed.futures_of(held)):
        futures = {future.key: future for future in found}
        return [futures[value.key] for value in held]
    return list(held)


def _client(handle: Any) -> Any:
    if not hasattr(type(handle), "client"):
        return _LocalClient()
    return handle.client or sys.modules["distributed"].get_client()  # a copied future has none


class _LocalClient:
    """What we use of a `Client`, on a scheduler that has none."""

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], **_: Any) -> list[Any]:
        return list(dask.persist(*map(dask.delayed(function), items), optimize_graph=False))

    def gather(self, held: list[Any]) -> list[Any]:
        return list(dask.compute(*held, optimize_graph=False))
