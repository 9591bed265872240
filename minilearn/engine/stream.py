"""Rows that arrive in batches, from anything that can be iterated again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from minilearn.engine.inputs import check_total
from minilearn.engine.rows import Batch, BatchFunction, Rows
from minilearn.engine.threads import add_up

REMEDY = "Pass a list of batches, or an object whose __iter__ yields them again each time."


class Stream(Rows):
    """Anything that yields `(x, y)` or `(x, y, weights)` each time that it is iterated.

    Each pass may bring other rows, so every pass checks them and measures `total` again. `shape`
    is that of the first pass.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        if isinstance(source, Iterator):
            raise TypeError(
                f"This {type(source).__name__} would be spent after one epoch. {REMEDY}"
            )
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"y is missing, and a {type(source).__name__} is no stream. {REMEDY}")
        self.source = source
        self.steps: tuple[Callable[[Batch], Batch], ...] = ()  # applied to each batch in turn
        self._first = next(self._parts())
        self.example = self._first.x

    def _parts(self) -> Iterator[Batch]:
        first_row = 0
        for item in self.source:
            if not (isinstance(item, tuple | list) and len(item) in (2, 3) and np.shape(item[1])):
                raise TypeError(
                    "y is missing. Pass X and y, or batches of (x, y) or (x, y, weights), each "
                    "with a label for each of its rows."
                )
            batch = Batch(*item)._replace(first_row=first_row)
            if rows := np.shape(batch.y)[0]:
                yield reduce(lambda batch, step: step(batch), self.steps, batch)
            first_row += rows
        if not first_row:
            raise ValueError(
                f"The batches hold no rows, or were spent by an earlier pass. {REMEDY}"
            )

    def reduce(self, function: BatchFunction) -> Any:
        results = ((function(batch), batch.total_weight) for batch in self._parts())
        result, self.total = add_up(results)
        check_total(1, self.total)
        return result

    def map(self, function: Callable[[Batch], Batch]) -> Self:
        other = copy.copy(self)
        other.steps, other._first = (*self.steps, function), function(self._first)
        return other

    def prepared(self) -> Self:
        """Only the first batch is measured here. `require` makes the first full pass."""
        self.head, self.shape = self._first.head(), self._first.x.shape
        return self

    def require(self, check: BatchFunction) -> None:
        """The check becomes a step of every pass."""
        self.steps = (*self.steps, partial(_checked, check))
        self.shape = self.reduce(lambda batch: batch.x.shape[0]), *self.shape[1:]
        self._mean_weight = self.total / self.shape[0]

    def batches(self, size: int | None, rng: np.random.Generator, dtype: Any) -> Iterable[Rows]:
        if size is not None:
            raise ValueError("A stream brings its own batches. Leave out batch_size.")
        return (self._minibatch(b, self._mean_weight * len(b.y), dtype) for b in self._parts())


def _checked(check: BatchFunction, batch: Batch) -> Batch:
    check(batch.block(slice(0, batch.x.shape[0])))
    return batch
