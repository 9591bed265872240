"""`Rows` that stay on Dask's workers. Only sums and samples of bounded size come back.

A round is one task for each partition, with the results added up. A handle keeps a computed
partition alive: it is a `Future` under a `Client`, and a persisted `Delayed` without one.
"""

from __future__ import annotations

import copy
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import cloudpickle
import dask
import dask.array
import dask.dataframe
import numpy as np
from dask._task_spec import Alias
from dask.base import collections_to_expr
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from minilearn.engine import inputs
from minilearn.engine.autodiff import reduce_primitive
from minilearn.engine.rows import Batch, InMemory, Rows, pilot_size, summarise
from minilearn.engine.threads import add_up

FAN_IN = 32  # the most results that one task, or the client, has to hold and add up

# Each of these arrays is below the 128 KB at which malloc leaves the heap, and together they are
# enough to fill the heap's holes and reach its top. `_run` explains their use.
PIN_CELLS, PINS = 15_000, 40


class OnDask(Rows):
    """Every partition is the result of tasks, so Dask computes it again if its worker dies."""

    _pilot_batch: Batch  # fetched along with the total weight, which saves a round

    def __init__(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        """Start computing the user's collections, and match their partitions with one another.

        Arguments that are in memory are cut to the partitions of X. Empty partitions are dropped.
        """
        given = {"X": X, "y": y, "sample_weight": sample_weight, "clusters": groups}
        lazy = {name: data for name, data in given.items() if inputs.is_dask(data)}
        local = {n: data for n, data in given.items() if n not in lazy and data is not None}
        partitions = _to_delayed(lazy)
        _check_same_shuffles(partitions, local)
        parts = _persist_by_partition(partitions)
        self.handle = parts[0]["X"]  # any handle in `parts`, from which to find the client
        lengths = _partition_lengths(lazy, parts)
        self.count, self.example, self.steps = sum(lengths), _example(X), (_as_batch,)
        inputs.check_total(self.count, 1)
        for name, data in local.items():
            inputs.check_aligned(None, self.count, data, name)
        self.parts: list[Any] = []
        for part, (start, stop) in zip(parts, pairwise(accumulate(lengths, initial=0))):
            if start < stop:
                cut = {n: getattr(data, "iloc", data)[start:stop] for n, data in local.items()}
                self.parts.append((part | cut, start))

    def reduce(self, function: Callable[[Batch], Any]) -> Any:
        client, results = _client(self.handle), self._submit(function)
        while len(results) > FAN_IN:
            groups = [results[i : i + FAN_IN] for i in range(0, len(results), FAN_IN)]
            results = client.map(add_up, groups, key="minilearn-add", pure=False)
        # A client sends its messages at most every 10 ms. If these results were released now,
        # that message would delay the next round.
        self._last_round = results
        try:
            return add_up(client.gather(results))
        except ValueError:  # name the earliest bad row, whichever task failed first
            for result in results:
                client.gather([result])
            raise

    def _submit(self, *functions: Callable[..., Any]) -> list[Any]:
        run = partial(_run, dumps((*self.steps, *functions)))
        return _client(self.handle).map(run, self.parts, key="minilearn", pure=False)

    def prepared(self) -> Self:
        """The steps are applied once, and their results are kept on the workers."""
        rows, count = copy.copy(self), self.count
        rows.parts, rows.steps = self._submit(), ()
        rows.handle = rows.parts[0]
        (_, rows.total, heads), samples = rows.reduce(
            lambda part: (summarise(part), part.sample_to_send(pilot_size(part.x.shape) / count))
        )
        inputs.check_total(count, rows.total)
        rows.head, rows._pilot_batch = Batch.concatenate(heads), Batch.concatenate(samples)
        rows.shape = count, *rows.head.x.shape[1:]
        return rows

    @property
    def pilot(self) -> InMemory:
        return self._subset(self._pilot_batch)

    def batches(self, size: int | None, rng: np.random.Generator, dtype: Any) -> Iterable[Rows]:
        if size is not None and size < self.count:
            raise ValueError(
                "Minibatches do not work on Dask data, where each step costs a round of tasks. "
                "Leave out batch_size. Newton and LBFGS need the fewest rounds."
            )
        return [self]


def map_partitions(function: Callable[[Any], Any], X: Any) -> Any:
    """`function` of each partition, as a lazy Dask array, or a frame if it returns frames."""
    example, call = function(_example(X)), dask.delayed(_run, name="minilearn")
    pickled = dumps((partial(_naming_partition, function),))
    parts = [call(pickled, (part, i)) for i, part in enumerate(_to_delayed({"X": X})["X"])]
    if inputs.is_pandas(example):
        return dask.dataframe.from_delayed(parts, example, getattr(X, "divisions", None))
    lengths = X.chunks[0] if isinstance(X, dask.array.Array) else [np.nan] * len(parts)
    shapes = [(length, *example.shape[1:]) for length in lengths]
    blocks = [dask.array.from_delayed(p, shape, example.dtype) for p, shape in zip(parts, shapes)]
    return dask.array.concatenate(blocks)


def dumps(value: Any) -> bytes:
    """Pickle functions for the workers. Plain cloudpickle would drop a primitive's gradient."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        return reduce_primitive(item) or super().reducer_override(item)


def _example(X: Any) -> Any:
    return X._meta if inputs.is_pandas(X._meta) else np.empty((0, *X.shape[1:]), X.dtype)


# Matching the partitions of X, y, the weights and the clusters.


def _to_delayed(lazy: dict[str, Any]) -> dict[str, list[Delayed]]:
    """The partitions of each collection. Arrays are rechunked so that each chunk has whole rows."""
    frames = {name: data for name, data in lazy.items() if not isinstance(data, dask.array.Array)}
    partitions = dict(zip(frames, _frames_to_delayed(list(frames.values())))) if frames else {}
    for name in lazy.keys() - frames:
        array = lazy[name].rechunk(dict.fromkeys(range(1, lazy[name].ndim), -1))
        partitions[name] = list(np.ravel(array.to_delayed(optimize_graph=False)))
    return {name: partitions[name] for name in lazy}


def _frames_to_delayed(frames: list[Any]) -> list[list[Delayed]]:
    """The frames are simplified together, so that they share one read and one shuffle.

    Simplifying drops the columns that no frame uses. Optimising in full would merge partitions.
    """
    expression = collections_to_expr(frames).simplify().lower_completely()
    # The aliases that `.loc` makes have the wrong key, so Dask loses them when it fuses tasks.
    tasks = {
        key: Alias(key, task.target) if isinstance(task, Alias) else task
        for key, task in expression.__dask_graph__().items()
    }
    graph = HighLevelGraph.from_collections(layer := expression._name, tasks)
    return [[Delayed(k, graph, layer=layer) for k in keys] for keys in expression.__dask_keys__()]


def _check_same_shuffles(partitions: dict[str, list[Delayed]], local: Iterable[str]) -> None:
    """Dask's shuffle on disk, its default without a `Client`, orders the rows anew in every run.

    So the arguments' rows match only if all of them come out of the same run.
    """
    # Each run of such a shuffle has a task with a unique key, which opens its `partd` store.
    shuffles = {}
    for name, parts in partitions.items():
        graph = parts[0].dask.cull({part.key for part in parts})
        shuffles[name] = {key for key in graph if str(key).startswith("('zpartd-")}
    for name in [*partitions, *local]:
        if shuffles.get(name, set()) != shuffles["X"]:
            raise ValueError(
                f"X and {name} do not come from the same run of a Dask shuffle (as in merge, "
                "set_index or groupby), so their rows would be in different orders. Pass the "
                "columns of one Dask frame as they are, without .values, .to_dask_array() or "
                ".compute(), or call .persist() on the whole frame first."
            )


def _persist_by_partition(partitions: dict[str, list[Delayed]]) -> list[dict[str, Any]]:
    """Start computing. For each partition, return a handle on each argument's part of it."""
    count = len(partitions["X"])
    for name, parts in partitions.items():
        if len(parts) != count:
            raise _misaligned(name, f"X has {count} partitions, but {name} {len(parts)}")
    everything = [part for parts in partitions.values() for part in parts]
    handles = dask.persist(*everything, optimize_graph=False)
    if distributed := sys.modules.get("distributed"):
        futures = {future.key: future for future in distributed.futures_of(handles)}
        handles = [futures.get(handle.key, handle) for handle in handles]
    return [dict(zip(partitions, handles[i::count])) for i in range(count)]


def _partition_lengths(lazy: dict[str, Any], parts: list[dict[str, Any]]) -> list[int]:
    """The rows of each partition, which must be the same for every argument."""
    chunks = [data.chunks[0] for data in lazy.values() if isinstance(data, dask.array.Array)]
    if len(chunks) == len(lazy) and not np.isnan(chunks).any():  # known without a round
        lengths = [dict(zip(lazy, sizes)) for sizes in zip(*chunks)]
    else:
        client = _client(parts[0]["X"])
        tasks = client.map(lambda part: {n: x.shape[0] for n, x in part.items()}, parts, pure=False)
        lengths = client.gather(tasks)
    for i, length in enumerate(lengths):
        for name, rows in length.items():
            if rows != length["X"]:
                found = f"In partition {i}, X has {length['X']} rows, but {name} has {rows}"
                raise _misaligned(name, found)
    return [length["X"] for length in lengths]


def _misaligned(name: str, found: str) -> ValueError:
    return ValueError(
        f"{found}. Give one {name} for each row, in partitions that line up: take both from one "
        "frame, or rechunk them alike. From Parquet, pass the columns as they are, without "
        ".values, .to_dask_array() or .persist(), which let Dask merge partitions."
    )


def _client(handle: Any) -> Any:
    if not hasattr(type(handle), "client"):
        return _LocalClient()
    return handle.client or sys.modules["distributed"].get_client()  # a copied future has none


class _LocalClient:
    """The two methods that we need of a `Client`, on Dask's local scheduler."""

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], **_: Any) -> list[Any]:
        return list(dask.persist(*map(dask.delayed(function), items), optimize_graph=False))

    def gather(self, handles: list[Any]) -> list[Any]:
        return list(dask.compute(*handles, optimize_graph=False))


# What runs on the workers.


def _run(pickled: bytes, part: Any) -> Any:
    """Apply the pickled functions in turn, each to the result of the one before."""
    # Dask sets its workers' malloc to return free memory at the top of the heap to the system.
    # Every block of rows would then get new pages for its scratch arrays, which slows a fit by a
    # third. Keeping one array at the top of the heap keeps the memory below it in the process.
    _pin = [np.empty(PIN_CELLS) for _ in range(PINS)][-1]
    for function in pickle.loads(pickled):
        part = function(part)
    return part


def _as_batch(part_and_first_row: tuple[dict[str, Any], int]) -> Batch:
    part, first_row = part_and_first_row
    X = part["X"]
    for name, other in part.items():
        if inputs.is_pandas(X) and inputs.is_pandas(other) and not X.index.equals(other.index):
            raise ValueError(
                f"{name} has another index than X, or has it in another order, so rows would be "
                f"mismatched. Take both from one Dask frame, or pass {name}.values to match them "
                "by position."
            )
    return Batch(X, part.get("y"), part.get("sample_weight"), first_row, part.get("clusters"))


def _naming_partition(function: Callable[[Any], Any], part_and_index: tuple[Any, int]) -> Any:
    part, index = part_and_index
    try:
        return function(part)
    except ValueError as error:
        raise ValueError(f"In partition {index}, counting from its first row: {error}") from error
