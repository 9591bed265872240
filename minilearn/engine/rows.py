"""`Rows`: one interface to data in memory, in a stream or on Dask.

Data comes in parts, such as Dask's partitions, and each part is a `Batch`. A computation is a
function of one batch whose results can be added up, so it runs unchanged on all three kinds.
Within a part, `Rows.sum` works on blocks of rows that fit the CPU's cache, in several threads.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from minilearn.engine import budgets
from minilearn.engine.checks import Array, is_finite
from minilearn.engine.inputs import check_total
from minilearn.engine.matrix import matrix
from minilearn.engine.primitives import ones, weighted_sum
from minilearn.engine.threads import equal_slices, map_and_add
from minilearn.engine.tracing import as_float, recording

# 2³² divided by the golden ratio. Modulo 2³², its multiples spread evenly and never repeat.
FIBONACCI_HASH = np.uint32(2_654_435_769)

# glibc's malloc returns free memory to the system once there is twice as much as the largest array
# freed so far. Every block would then get new pages for its scratch arrays, which makes a network
# over twice as slow. Freeing one large array, which is never written to, raises that threshold.
np.empty(budgets.MAX_BLOCK_CELLS)


class Batch(NamedTuple):
    """Some rows, with their labels and weights. `weights` is None if all rows weigh the same."""

    x: Any
    y: Any = None
    weights: Any = None
    first_row: int = 0  # the index of the first row in the whole data
    groups: Any = None  # any other label of each row, such as its cluster

    @property
    def total_weight(self) -> float:
        return float(self.x.shape[0] if self.weights is None else self.weights.sum())

    def take(self, rows: slice | Array) -> Batch:
        """The rows at these positions. `x` must be an array, a CSR matrix or a `Matrix`."""
        y, weights, groups = (
            None if column is None else getattr(column, "iloc", column)[rows]
            for column in (self.y, self.weights, self.groups)
        )
        return Batch(matrix(self.x).take(rows), y, weights, 0, groups)

    def block(self, rows: slice | None = None, dtype: Any = float) -> Batch:
        """Consecutive rows, or all, as a computation gets them: as `dtype`, and with weights."""
        x, y, weights, first_row, groups = self
        rows = rows or slice(0, x.shape[0])
        x = matrix(x).block(rows, dtype)
        return Batch(
            x,
            None if y is None else y[rows].astype(dtype, copy=False),
            ones(x.shape[0], dtype) if weights is None else weights[rows].astype(dtype, copy=False),
            first_row + rows.start,
            None if groups is None else groups[rows],
        )

    def sample(self, probability: float | Array) -> Batch:
        """Poisson sampling: keep each row with its probability. The weights stay as they are.

        A row's random number is the Fibonacci hash of its index in the whole data. So the sample
        is spread evenly, is the same each time, and does not depend on how the data is split.
        """
        hashes = np.arange(self.x.shape[0], dtype=np.uint32)
        hashes += np.uint32(self.first_row % 2**32)
        hashes *= FIBONACCI_HASH
        return self.take(np.flatnonzero(hashes < probability * 2.0**32))

    def sample_to_send(self, probability: float | Array) -> list[tuple[Any, ...]]:
        """A sample as a plain tuple, because Dask copies the arrays in a `Batch` repeatedly."""
        return [tuple(self.sample(probability))]

    @staticmethod
    def concatenate(batches: Sequence[tuple[Any, ...]]) -> Batch:
        """The rows of several batches as one."""
        if len(batches) == 1:
            return Batch(*batches[0])
        xs, ys, weights, _, groups = zip(*batches)
        y, weight, group = (
            None if columns[0] is None else np.concatenate(columns)
            for columns in (ys, weights, groups)
        )
        return Batch(matrix(xs[0]).stack(xs), y, weight, 0, group)

    def __sizeof__(self) -> int:
        """Dask decides by this size when to move partitions to disk."""
        return 8 * (matrix(self.x).cells + 2 * self.x.shape[0])


BatchFunction = Callable[[Batch], Any]


class Rows:
    """The base of `InMemory`, `Stream` and `OnDask`.

    `map` and `reduce` work on the parts in any form, such as the user's frames. Once the parts
    hold numbers, call `prepared`, and then `sum`, `gather`, `sample` and `batches` work too.
    """

    example: Any  # X, perhaps without rows, to show its columns and their types
    shape: tuple[int, ...]
    head: Batch  # the first few rows, to try a model on
    steps: tuple[Any, ...] = ()  # outside memory, what `map` was given; each pass applies them
    total = 0.0  # the weight by which sums are divided; 0 until the rows are prepared
    is_weighted = True  # False if it is known that all rows weigh the same
    widest = 1  # the outputs of the model's widest layer, which limit the rows in a block
    work = 1  # the model's multiplications for one row, which decide whether threads are used

    def map(self, function: Callable[[Batch], Batch]) -> Self:
        """New rows, in which each part is replaced by `function(part)`."""
        other = copy.copy(self)
        other.steps = (*self.steps, function)
        return other

    def reduce(self, function: BatchFunction) -> Any:
        """The sum of `function(part)` over the parts, added in order as by `add_up`."""
        raise NotImplementedError

    def batches(self, size: int | None, rng: np.random.Generator, dtype: Any) -> Iterable[Rows]:
        """The minibatches of one epoch, or `[self]` if one step takes all the rows."""
        raise NotImplementedError

    def prepared(self) -> Self:
        """These rows with their `shape`, `total` and `head` measured."""
        count, self.total, heads = self.reduce(summarise)
        check_total(count, self.total)
        self.head = heads[0]
        self.shape = count, *self.head.x.shape[1:]
        return self

    def sum(self, function: BatchFunction, dtype: Any = float) -> Any:
        """The sum of `function(block)` over all blocks of all parts, added in order."""
        return self.reduce(partial(_sum_blocks, function, dtype, self.widest, self.work))

    def mean(self, function: BatchFunction, values: list[Array], class_weights: Any) -> Any:
        """The weighted mean of a loss, or of a loss and its gradient, in the type of `values`.

        `function(block)` returns a weighted sum of losses, or that and a dict of its gradients.
        """
        dtype = values[0].dtype if values else float
        summed = self.sum(function, dtype)
        if type(summed) is not tuple:
            return summed / self.divisor(class_weights)
        if self.is_weighted and not recording.get() and not all(map(is_finite, summed[1].values())):
            # A row of weight 0 may be the cause, since 0 times NaN is NaN. Try without such rows.
            summed = self.sum(lambda b: function(b.take(np.flatnonzero(b.weights))), dtype)
        divisor = self.divisor(class_weights)
        return summed[0] / divisor, {name: array / divisor for name, array in summed[1].items()}

    def divisor(self, class_weights: Callable[[Array], Array | None]) -> float:
        """`total`, times the mean of `class_weights(y)` if that is not None."""
        if class_weights(self.head.y) is None:
            return self.total

        def weights(b: Batch) -> tuple[float, float]:
            return weighted_sum(class_weights(b.y), b.weights), as_float(b.weights.sum())

        weighted, plain = self.sum(weights)
        # A sum of 0 counts as 1. There is no `if`, because `jit` records only one branch.
        return self.total * (weighted + (weighted == 0)) / (plain + (plain == 0))

    def gather(self, function: BatchFunction) -> Any:
        """As `sum`, for lists that grow with the rows. Data outside memory is sampled first."""
        probability = budgets.GATHERED_ROWS / self.shape[0]

        def on_sample(block: Batch) -> Any:
            sample = block.sample(probability)
            return function(sample) if len(sample.y) else None

        return self.sum(on_sample)

    def sample(self, size: int, probability: BatchFunction | None = None) -> InMemory:
        """About `size` rows, whose weighted means estimate those of all the rows.

        If `probability(block)` is given, it sets each row's inclusion probability in place of
        `size`, and the weights are divided by it (the Horvitz-Thompson estimator).
        """
        if probability is None:
            parts = self.reduce(partial(Batch.sample_to_send, probability=size / self.shape[0]))
            return self._subset(Batch.concatenate(parts))

        def weighted_sample(block: Batch) -> list[tuple[Any, ...]]:
            inclusion = np.minimum(probability(block), 1)
            return block._replace(weights=block.weights / inclusion).sample_to_send(inclusion)

        return self._subset(Batch.concatenate(self.sum(weighted_sample)), self.total)

    @cached_property
    def pilot(self) -> InMemory:
        """A small sample, which shows the usual values of the data."""
        return self.sample(pilot_size(self.shape))

    def _minibatches(self, batch: Batch, size: int, weight: float, dtype: Any) -> Iterator[Rows]:
        """`batch` in slices of `size` rows. In their totals, each row counts as `weight`.

        With its own weight as the total, a minibatch of heavy rows would count as an average one.
        """
        count = batch.x.shape[0]
        if (
            count <= size
            and max(matrix(batch.x).cells, count * self.widest) > budgets.MAX_BLOCK_CELLS
        ):
            yield self._subset(batch, weight * count)  # as one `Block`, it takes too much memory
            return
        x, y, weights, *_ = batch.block(dtype=dtype)
        take = matrix(x).take
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            total = weight * (rows.stop - start)
            yield Block(Batch(take(rows), y[rows], weights[rows]), total, batch.weights is not None)

    def _subset(self, batch: Batch, total: float | None = None) -> InMemory:
        """Some of these rows, prepared. By default, `total` counts each at the mean weight."""
        rows = InMemory(batch)
        rows.shape = batch.x.shape
        rows.total = self.total * rows.shape[0] / self.shape[0] if total is None else total
        rows.head, rows.widest, rows.work = self.head, self.widest, self.work
        return rows


class InMemory(Rows):
    """One part: an array, a sparse matrix, a memory map or a frame. It is not copied."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.example = batch, batch.x
        self.is_weighted = batch.weights is not None

    def map(self, function: Callable[[Batch], Batch]) -> Self:
        return type(self)(function(self.batch))

    def reduce(self, function: BatchFunction) -> Any:
        return function(self.batch)

    def gather(self, function: BatchFunction) -> Any:
        return self.sum(function)

    def sample(self, size: int, probability: BatchFunction | None = None) -> InMemory:
        return super().sample(size, probability) if probability or size < self.shape[0] else self

    def batches(self, size: int | None, rng: np.random.Generator, dtype: Any) -> Iterable[Rows]:
        count = self.shape[0]
        if size is None or size >= count:
            yield self
            return
        # The rows of many small minibatches are copied at once, so that each is only a slice.
        row_cells = max(matrix(self.batch.x).cells // count, self.widest)
        at_once = size * max(1, budgets.SERIAL_WORK // (size * row_cells))
        for chosen in np.split(rng.permutation(count), range(at_once, count, at_once)):
            yield from self._minibatches(self.batch.take(chosen), size, self.total / count, dtype)


class Block(InMemory):
    """A minibatch that is already checked and converted. It is not split, so BLAS uses threads."""

    def __init__(self, batch: Batch, total: float, is_weighted: bool) -> None:
        self.batch = self.head = batch
        self.shape, self.total, self.is_weighted = batch.x.shape, total, is_weighted

    @np.errstate(all="ignore")
    def sum(self, function: BatchFunction, dtype: Any = float) -> Any:
        return function(self.batch)


def _sum_blocks(function: BatchFunction, dtype: Any, widest: int, work: int, batch: Batch) -> Any:
    """`Rows.sum` for one part. `widest` and `work` are the attributes of `Rows`."""
    x, count = matrix(batch.x), batch.x.shape[0]
    on_block, work = partial(_on_block, function, dtype, batch), max(x.cells, count * work)
    if work <= budgets.SERIAL_WORK:
        return on_block(slice(0, count))
    return map_and_add(on_block, x.blocks(widest), threaded=work > budgets.THREADED_WORK)


def in_pieces(function: BatchFunction, cells: int, block: Batch) -> Any:
    """`function(block)` as a sum over smaller pieces, for one that needs `cells` cells per row."""
    pieces = equal_slices(len(block.y), max(budgets.MIN_ROWS, budgets.BLOCK_CELLS // cells))
    return map_and_add(partial(_on_block, function, float, block), pieces)


@np.errstate(all="ignore")  # callers check their results, and give a better message than NumPy
def _on_block(function: BatchFunction, dtype: Any, batch: Batch, rows: slice) -> Any:
    return function(batch.block(rows, dtype))


def summarise(part: Batch) -> tuple[int, float, list[Batch]]:
    """A part's rows and weight, and those of its rows that are among the first in the data."""
    count = part.x.shape[0]
    first_rows = slice(0, min(count, budgets.HEAD_ROWS - part.first_row))
    return count, part.total_weight, [part.block(first_rows)] if first_rows.stop > 0 else []


def pilot_size(shape: tuple[int, ...]) -> int:
    """The rows of the pilot sample for data of this shape."""
    rows_in_memory = budgets.MEMORY_CELLS // max(1, math.prod(shape[1:]))
    return max(budgets.HEAD_ROWS, min(budgets.PILOT_ROWS, rows_in_memory))
