"""Rows that this process can reach, worked through in blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from autograd.tracer import getval

from minilearn import arrays, threads
from minilearn.arrays import Array, Matrix
from minilearn.nn.layers import Linear
from minilearn.nn.losses import Loss, as_columns
from minilearn.nn.module import Call, Module, light_copy, recorded
from minilearn.objective.layout import witness

BlockFunction = Callable[[Matrix, Array, Array], Any]  # of x, y and weights, all in float64
HEAD_ROWS, PILOT_ROWS = 32, 2000
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly over 0 to 1, and never repeat


class RowSource(Protocol):
    """All that the rest of the package knows about where rows live."""

    shape: tuple[int, int]
    total: float  # sums over the rows are divided by this
    samples: dict[Any, Rows]  # those drawn so far

    @property
    def head(self) -> Rows:
        """A few of the first rows."""

    def sum(self, function: BlockFunction) -> Any:
        """The function's results for every block, added up."""

    def thin(self, size: int) -> Rows:
        """About `size` rows from all over, weighted so that their sums estimate those of all."""

    def draw(self, chance: BlockFunction) -> Rows:
        """The same, where `chance` gives each row its own probability. Both are seeded."""

    def collect(self, function: BlockFunction) -> Any:
        """As `sum`, for results that grow with the rows: of a bounded sample if they travel."""

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """Every row once, in random order."""


class Rows:
    """Arrays, sparse matrices and memory maps. The data is referred to, not copied."""

    def __init__(
        self,
        X: Matrix,
        y: Array,
        weights: Array | None,
        total: float,
        widest: int = 1,
        first_row: int = 0,
    ) -> None:
        self.widest = widest  # the most outputs of any layer, which bounds the size of a block
        self.X, self.y, self.weights, self.total, self.first_row = X, y, weights, total, first_row
        self.shape: tuple[int, int] = X.shape
        self.samples: dict[Any, Rows] = {}
        # Until X is known to be finite, the check to make on each block. It joins the first pass
        # over the rows, and is spared where that pass's own results show as much.
        self.check: Callable[[Matrix, int], None] | None = None

    @np.errstate(all="ignore")  # callers check the results, and can say what went wrong
    def _apply(self, function: Callable[..., Any], rows: slice) -> Any:
        x, y = arrays.block(self.X, rows), self.y[rows].astype(float, copy=False)
        weights = np.ones(len(y)) if self.weights is None else self.weights[rows]
        if not (check := self.check):
            return function(rows, x, y, weights)
        calls: list[Call] = []
        token = witness.set(calls)
        try:
            return function(rows, x, y, weights)
        finally:  # also after an error, of which a bad cell may be the cause
            witness.reset(token)
            if not any(_shows_finite(call, x) for call in calls):
                check(x, self.first_row + rows.start)

    def _each(self, function: Callable[..., Any]) -> Any:
        (n, width), apply = self.shape, partial(self._apply, function)
        if n * width <= 2**14 and n * self.widest <= 2**18:
            result = apply(slice(0, n))
        else:
            blocks = arrays.block_slices(self.X, self.widest)
            result = threads.map_and_add(apply, blocks, is_quick=n * width * self.widest <= 2**20)
        self.check = None
        return result

    @property
    def is_sparse(self) -> bool:
        return arrays.is_sparse(self.X)

    def sum(self, function: BlockFunction) -> Any:
        return self._each(lambda rows, x, y, weights: function(x, y, weights))

    collect = sum

    def finish_checks(self) -> None:
        if self.check:
            self._each(lambda *block: None)

    def take(self, rows: slice | Array) -> Rows:
        """Some rows, scaled by the mean weight of all: a heavy row stays heavy when alone."""
        y, weights = self.y[rows], None if self.weights is None else self.weights[rows]
        x = arrays.take(self.X, rows)
        if self.check:
            try:
                self.check(x, 0)
            except ValueError:
                self.finish_checks()  # for the row's number in X
        return Rows(x, y, weights, self.total * len(y) / max(1, self.shape[0]), self.widest)

    @cached_property
    def head(self) -> Rows:
        return self.take(slice(0, HEAD_ROWS))

    def thin(self, size: int) -> Rows:
        return self.take(arrays.spread_rows(self.shape[0], size))

    def draw(self, chance: BlockFunction) -> Rows:
        def choose(rows: slice, x: Matrix, y: Array, weights: Array) -> tuple[list[Array], ...]:
            chances = np.minimum(chance(x, y, weights), 1)
            # Each row's lot follows from its number, so the split into blocks does not matter.
            lots = (self.first_row + np.arange(rows.start, rows.stop)) * GOLDEN_RATIO
            chosen = np.flatnonzero(lots - np.floor(lots) < chances)
            return [rows.start + chosen], [weights[chosen] / chances[chosen]]

        chosen, weights = map(np.concatenate, self._each(choose))
        return Rows(arrays.take(self.X, chosen), self.y[chosen], weights, self.total, self.widest)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        self.finish_checks()
        order = rng.permutation(self.shape[0])
        return (self.take(order[start : start + size]) for start in range(0, len(order), size))

    def __sizeof__(self) -> int:  # Dask spills by this
        return (self.X.data if self.is_sparse else self.X).nbytes + 2 * self.y.nbytes


def checked_rows(
    model: Module, loss: Loss, X: Any, y: Any, sample_weight: Any, first_row: int, count: int = 0
) -> Rows:
    """The user's data, or a partition of `count` rows in all, checked against model and loss."""
    x = arrays.as_matrix(X, names := model.columns_for(X))
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2:
        raise ValueError(f"X has shape {x.shape}. It must be (rows, columns).")
    n = x.shape[0]
    arrays.check_aligned(X, n, y, "y")
    weights = arrays.as_weights(sample_weight, X if arrays.is_pandas(X) else y, n, first_row)
    total = float(n if weights is None else weights.sum())
    rows = Rows(x, np.zeros((0, 1)), weights, total, first_row=first_row)
    if n:
        if not isinstance(x, arrays.LazyMatrix):
            rows.check = partial(_check_block, names)
            rows.check(x[:2], first_row)
        if model.input_width not in (None, x.shape[1]):
            raise ValueError(
                f"X has shape {x.shape}, but the model takes {model.input_width} columns. "
                f"Pass those columns, or begin the model with Linear({x.shape[1]}, ...)."
            )
        with np.errstate(all="ignore"):
            (z, link), calls = recorded(light_copy(model, {}).logits, arrays.block(x, slice(0, 2)))
        outputs = as_columns(z, min(n, 2)).shape[1]
        rows.y = loss.targets(y, outputs, first_row)
        if link == "softmax" and outputs == 1:
            raise ValueError("A Softmax over one output is always 1. End the model with Sigmoid().")
        rows.widest = max([1, outputs, *(np.size(call.output) // min(n, 2) for call in calls)])
        if max(n, count) * x.shape[1] <= 2**23:
            rows.y = rows.y.astype(float, copy=False)
            rows.finish_checks()
    return rows


def _shows_finite(call: Call, x: Matrix) -> bool:
    """NaN and infinity survive any product with a weight but 0, which BLAS is free to skip."""
    if call.input is not x or type(call.layer) is not Linear:
        return False
    is_read = getval(call.layer.weight.value).any(axis=1).all()
    return bool(is_read and np.isfinite(getval(call.output)).all())


def _check_block(names: list[Any] | None, x: Matrix, first_row: int) -> None:
    arrays.check_finite(x, "X", first_row, names)
