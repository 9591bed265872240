"""Rows that live on Dask's workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from operator import methodcaller
from typing import Any

import numpy as np

from minilearn.arrays import Array, spread_rows
from minilearn.nn.losses import Loss
from minilearn.nn.module import Module
from minilearn.objective.rows import HEAD_ROWS, BlockFunction, Rows, checked_rows
from minilearn.partitions import Partitions

MOST_COLLECTED = 2**18


class ClusterRows:
    """Each partition becomes `Rows` on its worker. Only sums and bounded samples come back."""

    def __init__(self, model: Module, loss: Loss, data: Partitions) -> None:
        self.partitions = data.map(partial(_checked, model, loss)).persist()
        self.total, heads = self.partitions.reduce(_outline)
        self.shape: tuple[int, int] = (data.rows, heads[0].shape[1])
        self.head = self._join(heads, min(1, HEAD_ROWS / data.rows))
        self.samples: dict[Any, Rows] = {}

    def sum(self, function: BlockFunction) -> Any:
        return self.partitions.reduce(methodcaller("sum", function))

    def collect(self, function: BlockFunction) -> Any:
        return self.partitions.reduce(partial(_sum_of_some, function, self.shape[0]))

    def thin(self, size: int) -> Rows:
        n = self.shape[0]
        return self._fetch(lambda rows: _take(spread_rows(n, size), rows), min(1, size / n))

    def draw(self, chance: BlockFunction) -> Rows:
        return self._fetch(methodcaller("draw", chance), 1)

    def _fetch(self, choose: Callable[[Rows], Rows], share: float) -> Rows:
        return self._join(self.partitions.reduce(lambda rows: [choose(rows)]), share)

    def _join(self, parts: list[Rows], share: float) -> Rows:
        stack = import_module("scipy.sparse").vstack if parts[0].is_sparse else np.concatenate
        weights = None if parts[0].weights is None else np.concatenate([p.weights for p in parts])
        X, y = stack([part.X for part in parts]), np.concatenate([part.y for part in parts])
        return Rows(X, y, weights, self.total * share, parts[0].widest)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        raise ValueError(
            "Minibatches do not work on Dask data, where each step costs a round of tasks. "
            "Leave out batch_size. Newton and LBFGS need the fewest rounds."
        )


def _checked(model: Module, loss: Loss, *piece: Any) -> tuple[Rows]:
    return (checked_rows(model, loss, *piece),)


def _outline(rows: Rows) -> tuple[float, list[Rows]]:
    return rows.total, [_take(np.arange(HEAD_ROWS), rows)] if rows.first_row < HEAD_ROWS else []


def _take(wanted: Array, rows: Rows) -> Rows:
    """Those of the wanted row numbers that are in this partition."""
    own = wanted - rows.first_row
    return rows.take(own[(own >= 0) & (own < rows.shape[0])])


def _sum_of_some(function: BlockFunction, count: int, rows: Rows) -> Any:
    if count > MOST_COLLECTED:
        rows = rows.thin(-(-rows.shape[0] * MOST_COLLECTED // count))
    return rows.sum(function)
