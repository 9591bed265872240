"""The Rows interface: memory, a stream and Dask differ only in how they visit their parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from minilearn.engine import sample, threads
from minilearn.engine.budgets import (
    BLOCK_CELLS,
    MEMORY_CELLS,
    MOST_BLOCK_CELLS,
    PILOT_ROWS,
    SERIAL_WORK,
    THREADED_WORK,
)
from minilearn.engine.checks import Array
from minilearn.engine.grams import GRAM_ROWS
from minilearn.engine.inputs import check_total
from minilearn.engine.matrix import matrix

HEAD_ROWS = 32
MOST_GATHERED = 2**18  # rows that are not in memory, and whose results are brought there

# glibc's malloc returns freed memory to the system once that is twice the largest array freed so
# far. A block's scratch arrays would then be new pages each time, which cost more than the
# arithmetic on them. Freeing one untouched array of the largest block's size prevents that.
np.empty(MOST_BLOCK_CELLS)


class Batch(NamedTuple):
    """Consecutive rows. `weights` is None for equal ones, but never in a block that is summed."""

    x: Any
    y: Any = None
    weights: Any = None
    first_row: int = 0  # its number among all the rows
    groups: Any = None  # any other label of each row, such as its cluster

    def take(self, rows: slice | Array) -> Batch:
        """Some rows of a batch of numbers."""
        x, y, weights, _, groups = self
        return Batch(
            matrix(x).take(rows),
            None if y is None else y[rows],
            None if weights is None else weights[rows],
            0,
            None if groups is None else groups[rows],
        )

    def block(self, rows: slice) -> Batch:
        """A run of rows in float64, with a weight for each."""
        x, y, weights, first_row, groups = self
        x = matrix(x).block(rows)
        return Batch(
            x,
            None if y is None else y[rows].astype(float, copy=False),
            _ones(x.shape[0]) if weights is None else weights[rows],
            first_row + rows.start,
            None if groups is None else groups[rows],
        )

    def __sizeof__(self) -> int:  # Dask spills by this
        return 8 * (matrix(self.x).cells + 2 * self.x.shape[0])


BatchFunction = Callable[[Batch], Any]


class Rows:
    """Data in parts, each a `Batch`. Code that adds up its results over them runs on any kind.

    `reduce` and `map` work on the parts as the user gave them. Once those are numbers, `prepared`
    measures them, and `sum`, `sample` and `batches` work too.
    """

    example: Any  # X, perhaps without rows: its columns and their types
    shape: tuple[int, ...]
    head: Batch  # a few rows, to try a model on
    total = 0.0  # the weight by which sums are divided; 0 until the rows are prepared
    widest = work = 1  # for each row, the outputs of a model's widest layer and its multiplications
    # What each block must pass. For large data it joins the first pass over the rows.
    check: BatchFunction | None = None

    def reduce(self, function: BatchFunction) -> Any:
        """The function's results for the parts, added in their order."""
        raise NotImplementedError

    def map(self, function: Callable[[Batch], Batch]) -> Self:
        raise NotImplementedError

    def batches(self, size: int | None, rng: np.random.Generator) -> Iterable[Rows]:
        """The rows of an epoch's steps. It is `[self]` if one step takes them all."""
        raise NotImplementedError

    def gather(self, function: BatchFunction) -> Any:
        """As `sum`, for results that grow with the rows. Those that must travel are sampled."""
        return self.sum(function)

    def prepared(self) -> Self:
        raise NotImplementedError

    def sum(self, function: BatchFunction) -> Any:
        """The function's results for every block of rows, added in their order."""
        result = self.reduce(partial(sum_blocks, function, self.check, self.widest, self.work))
        self.check = None
        return result

    def require(self, check: BatchFunction) -> None:
        """Hold every block to `check`: now, or in the first pass if another would be felt."""
        self.check = check
        if math.prod(self.shape) <= MEMORY_CELLS:
            self.verify()

    def verify(self) -> None:
        if self.check:
            self.sum(_nothing)

    def sample(self, size: int, probability: BatchFunction | None = None) -> InMemory:
        """About `size` rows from all over, weighted so that their sums estimate those of all.

        They are the same each time. `probability` gives each row its own inclusion probability.
        """
        if probability:
            parts = self.sum(partial(_poisson_sample, probability))
            return self._subset(join(parts), self.total)
        chosen = join(self.reduce(partial(stratified_sample, self.shape[0], size)))
        return self._subset(chosen, self.total * chosen.x.shape[0] / self.shape[0])

    @cached_property
    def pilot(self) -> InMemory:
        """A sample that shows what is usual in the data."""
        return self.sample(pilot_size(math.prod(self.shape[1:])))

    @cached_property
    def samples(self) -> dict[Any, InMemory]:
        """A place to keep those that were dear to draw."""
        return {}

    def _subset(self, batch: Batch, total: float) -> InMemory:
        rows = InMemory(batch)
        rows.shape, rows.total, rows.head = batch.x.shape, total, self.head
        rows.widest, rows.work = self.widest, self.work
        if self.check:
            self.checked(batch.block(slice(0, rows.shape[0])))
        return rows

    def checked(self, block: Batch) -> Batch:
        """Some of these rows, once they have passed the check that is still due."""
        if self.check:
            try:
                self.check(block)
            except ValueError:
                self.verify()  # it names the first bad row, by its number among all
        return block


class InMemory(Rows):
    """Arrays, sparse matrices and memory maps. The data is referred to, not copied."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.example = batch, batch.x

    def reduce(self, function: BatchFunction) -> Any:
        return function(self.batch)

    def map(self, function: Callable[[Batch], Batch]) -> Self:
        return type(self)(function(self.batch))

    def prepared(self) -> Self:
        self.shape, self.total = self.batch.x.shape, weight_of(self.batch)
        check_total(self.shape[0], self.total)
        self.head = head_of(self.batch)
        return self

    def sample(self, size: int, probability: BatchFunction | None = None) -> InMemory:
        return super().sample(size, probability) if probability or size < self.shape[0] else self

    def batches(self, size: int | None, rng: np.random.Generator) -> Iterable[Rows]:
        """Each is scaled by the mean weight of all rows: a heavy row stays heavy when alone."""
        count = self.shape[0]
        if size is None or size >= count:
            return [self]
        self.verify()
        return self._minibatches(rng.permutation(count), size)

    def _minibatches(self, order: Array, size: int) -> Iterator[Rows]:
        """Small ones are copied out many at a time, and are then slices of that block."""
        count = len(order)
        row_cells = max(1, matrix(self.batch.x).cells // count)
        if size * max(row_cells, self.work) > SERIAL_WORK:
            for chosen in _pieces(order, size):
                yield self._subset(self.batch.take(chosen), self.total * len(chosen) / count)
            return
        for chosen in _pieces(order, size * (SERIAL_WORK // (size * row_cells))):
            x, y, weights, _, groups = self.batch.take(chosen).block(slice(0, len(chosen)))
            for start in range(0, len(chosen), size):
                rows = slice(start, start + size)
                own = None if groups is None else groups[rows]
                yield _SmallBatch(Batch(x[rows], y[rows], weights[rows], 0, own), self)


class _SmallBatch(InMemory):
    """Rows that are a checked block already, and too few for threads."""

    def __init__(self, block: Batch, among: Rows) -> None:
        self.batch, self.example, self.shape = block, block.x, block.x.shape
        self.total = among.total * self.shape[0] / among.shape[0]
        self.head, self.widest, self.work = among.head, among.widest, among.work

    @np.errstate(all="ignore")
    def sum(self, function: BatchFunction) -> Any:
        return function(self.batch)


def sum_blocks(
    function: BatchFunction, check: BatchFunction | None, widest: int, work: int, batch: Batch
) -> Any:
    """`Rows.sum` for one part."""
    x, count = matrix(batch.x), batch.x.shape[0]
    work = max(x.cells, count * work)
    if work <= SERIAL_WORK:
        return _of_block(function, check, batch, slice(0, count))
    of_block = partial(_of_block, function, check, batch)
    return threads.map_and_add(of_block, x.blocks(widest), threaded=work > THREADED_WORK)


@np.errstate(all="ignore")  # callers check the results, and can say what went wrong
def _of_block(
    function: BatchFunction, check: BatchFunction | None, batch: Batch, rows: slice
) -> Any:
    block = batch.block(rows)
    if check:
        check(block)
    return function(block)


def in_pieces(function: BatchFunction, cells: int, block: Batch) -> Any:
    """The sum over a block of a function that needs this many cells for each row."""
    size, count = max(GRAM_ROWS, BLOCK_CELLS // cells), len(block.y)
    pieces = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    of_piece = partial(_of_block, function, None, block)
    return threads.map_and_add(of_piece, pieces) if pieces[1:] else function(block)


@functools.lru_cache(maxsize=2)
def _ones(count: int) -> Array:
    ones = np.ones(count)
    ones.flags.writeable = False
    return ones


def _pieces(order: Array, size: int) -> Iterator[Array]:
    return (order[start : start + size] for start in range(0, len(order), size))


def head_of(batch: Batch) -> Batch:
    return batch.block(slice(0, min(HEAD_ROWS, batch.x.shape[0])))


def weight_of(batch: Batch) -> float:
    return float(batch.x.shape[0] if batch.weights is None else batch.weights.sum())


def pilot_size(width: int) -> int:
    return max(HEAD_ROWS, min(PILOT_ROWS, MEMORY_CELLS // max(1, width)))


# A sample travels as bare arrays in a list: Dask copies those inside other objects several times.
def stratified_sample(count: int, size: int, batch: Batch) -> list[tuple[Any, ...]]:
    return [tuple(batch.take(sample.stratified(count, size, batch.first_row, batch.x.shape[0])))]


def _poisson_sample(probability: BatchFunction, block: Batch) -> list[tuple[Any, ...]]:
    inclusion = np.minimum(probability(block), 1)
    chosen = sample.poisson(inclusion, block.first_row)
    return [tuple(block.take(chosen)._replace(weights=block.weights[chosen] / inclusion[chosen]))]


def join(parts: list[tuple[Any, ...]]) -> Batch:
    """The rows of several batches as one."""
    if len(parts) == 1:
        return Batch(*parts[0])
    xs, ys, weights, _, groups = zip(*parts)
    y, weight, group = (None if p[0] is None else np.concatenate(p) for p in (ys, weights, groups))
    return Batch(matrix(xs[0]).stack(xs), y, weight, 0, group)


def _nothing(block: Batch) -> None:
    return None
