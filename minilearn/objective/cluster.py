"""Rows that live on Dask's workers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from operator import methodcaller
from typing import Any

import numpy as np

from minilearn.arrays import Array, Matrix, is_sparse, rows_within, spread_rows
from minilearn.nn.losses import Loss
from minilearn.nn.module import Module
from minilearn.objective.rows import HEAD_ROWS, PILOT_ROWS, BlockFunction, Rows, checked_rows
from minilearn.partitions import Partitions

MOST_COLLECTED = 2**18
Sent = list[tuple[Matrix, Array, Any]]  # X, y and weights of some rows from each partition


class ClusterRows:
    """Each partition becomes `Rows` on its worker. Only sums and bounded samples come back."""

    def __init__(self, model: Module, loss: Loss, data: Partitions) -> None:
        self.partitions = data.map(partial(_checked, model, loss, data.rows)).persist()
        self.total, widest, heads, pilots = self.partitions.reduce(partial(_outline, data.rows))
        self.widest = max(widest)
        self.shape: tuple[int, int] = (data.rows, heads[0][0].shape[1])
        self.head = self._join(heads, HEAD_ROWS / data.rows)
        self._pilot = self._join(pilots, PILOT_ROWS / data.rows) if pilots else None
        self.samples: dict[Any, Rows] = {}

    def sum(self, function: BlockFunction) -> Any:
        return self.partitions.reduce(methodcaller("sum", function))

    def collect(self, function: BlockFunction) -> Any:
        return self.partitions.reduce(partial(_sum_of_some, function, self.shape[0]))

    def thin(self, size: int) -> Rows:
        if size == PILOT_ROWS and self._pilot:
            return self._pilot
        n = self.shape[0]
        return self._join(self.partitions.reduce(partial(_thinned, n, size)), size / n)

    def draw(self, chance: BlockFunction) -> Rows:
        return self._join(self.partitions.reduce(lambda rows: _sent(rows.draw(chance))), 1)

    def _join(self, parts: Sent, share: float) -> Rows:
        xs, ys, weights = zip(*parts)
        stack = import_module("scipy.sparse").vstack if is_sparse(xs[0]) else np.concatenate
        joined = None if weights[0] is None else np.concatenate(weights)
        return Rows(stack(xs), np.concatenate(ys), joined, self.total * min(1, share), self.widest)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        raise ValueError(
            "Minibatches do not work on Dask data, where each step costs a round of tasks. "
            "Leave out batch_size. Newton and LBFGS need the fewest rounds."
        )


def _checked(model: Module, loss: Loss, count: int, *piece: Any) -> tuple[Rows]:
    X, y, weights, first_row = piece
    return (checked_rows(model, loss, X, y, weights, first_row, count),)


def _outline(count: int, rows: Rows) -> tuple[float, list[int], Sent, Sent]:
    """The pilot sample comes along, unless it is large: that saves `Newton` a round."""
    head = _take(np.arange(HEAD_ROWS), rows) if rows.first_row < HEAD_ROWS else []
    pilot = _thinned(count, PILOT_ROWS, rows) if rows.shape[1] <= 500 else []
    return rows.total, [rows.widest], head, pilot


def _thinned(count: int, size: int, rows: Rows) -> Sent:
    return _take(spread_rows(count, size), rows)


def _take(wanted: Array, rows: Rows) -> Sent:
    return _sent(rows.take(rows_within(wanted, rows.first_row, rows.shape[0])))


def _sent(rows: Rows) -> Sent:
    """Dask sends bare arrays as they lie, but copies those inside other objects several times."""
    return [(rows.X, rows.y, rows.weights)]


def _sum_of_some(function: BlockFunction, count: int, rows: Rows) -> Any:
    if count > MOST_COLLECTED:
        rows = rows.thin(-(-rows.shape[0] * MOST_COLLECTED // count))
    return rows.sum(function)
