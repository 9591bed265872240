"""From whatever the user passes to `Rows`, and from a function of rows to its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

import numpy as np

from minilearn.engine import inputs
from minilearn.engine.inputs import to_pandas
from minilearn.engine.matrix import Moments, matrix
from minilearn.engine.rows import Batch, BatchFunction, InMemory, Rows
from minilearn.engine.threads import add_up

DASK = "minilearn.engine.dask"  # imported only for data that is on Dask
Y_IS_MISSING = "y is missing. Pass X and y, or batches of rows as (x, y) or (x, y, weights)."
REMEDY = "Pass a list of batches, or an object whose __iter__ yields them again each time."


def rows_of(X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Rows:
    """The user's data as it is, in memory or on Dask."""
    if isinstance(X, Rows):
        return X
    X, y, sample_weight, groups = map(to_pandas, (X, y, sample_weight, groups))
    if inputs.is_dask(X):
        return import_module(DASK).OnDask(X, y, sample_weight, groups)
    if any(map(inputs.is_dask, (y, sample_weight, groups))):
        raise ValueError("X is in memory, but y or sample_weight is on Dask. Call .compute().")
    return InMemory(Batch(X, y, sample_weight, 0, groups))


class Stream(Rows):
    """Anything that yields `(x, y)` or `(x, y, weights)` each time that it is iterated.

    Each pass may bring other rows, so every pass applies the `steps` and measures `total` again.
    `shape` is that of the first pass.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        kind = type(source).__name__
        if isinstance(source, Iterator):
            raise TypeError(f"This {kind} would be spent after one epoch. {REMEDY}")
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"y is missing, and a {kind} is no stream. {REMEDY}")
        self.source = source
        self.example = next(self._parts()).x

    def _parts(self) -> Iterator[Batch]:
        first_row = 0
        for item in self.source:
            if not (isinstance(item, tuple | list) and len(item) in (2, 3) and np.shape(item[1])):
                raise TypeError(Y_IS_MISSING)
            batch = Batch(*item)._replace(first_row=first_row)
            if rows := np.shape(batch.y)[0]:
                for step in self.steps:
                    batch = step(batch)
                yield batch
            first_row += rows
        if not first_row:
            raise ValueError(f"The batches hold no rows, or an earlier pass spent them. {REMEDY}")

    def reduce(self, function: BatchFunction) -> Any:
        results = ((function(part), len(part.y), part.total_weight) for part in self._parts())
        result, count, self.total = add_up(results)
        inputs.check_total(count, self.total)
        self._mean_weight = self.total / count
        return result

    def batches(self, size: int | None, rng: np.random.Generator, dtype: Any) -> Iterable[Rows]:
        if size is not None:
            raise ValueError("A stream brings its own batches. Leave out batch_size.")
        for part in self._parts():
            yield from self._minibatches(part, len(part.y), self._mean_weight, dtype)


def as_numeric(columns: list[Any] | None, batch: Batch) -> Batch:
    """The user's batch as arrays: `y` with two axes, and `x` with two or more."""
    X, y, weights = map(to_pandas, batch[:3])
    if y is None:
        raise TypeError(Y_IS_MISSING)
    x = inputs.as_matrix(X, columns)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim == 0:
        raise ValueError("X is a single number. It must have shape (rows, columns).")
    inputs.check_aligned(X, x.shape[0], y, "y")
    indexed = X if inputs.is_pandas(X) else y
    weights = inputs.as_weights(weights, indexed, x.shape[0], batch.first_row)
    y = inputs.as_numbers(y, "y")
    if y.ndim > 2:
        raise ValueError(f"y has shape {y.shape}. It must be (n,) or (n, outputs).")
    inputs.check_finite(y, "y", batch.first_row)
    return batch._replace(x=x, y=y[:, None] if y.ndim == 1 else y, weights=weights)


def map_parts(function: Callable[[Any], Any], X: Any) -> Any:
    """`function(X)`. For Dask data it is lazy, and works on one partition at a time."""
    if inputs.is_dask(X):
        return import_module(DASK).map_partitions(function, X)
    return function(to_pandas(X))


def as_input(X: Any, columns: list[Any] | None, width: int | None) -> Any:
    """X as rows of numbers for a model of that width, which tells one row from one column."""
    if inputs.is_pandas(X) and X.ndim == 1 and columns and columns[0] in X.index and width != 1:
        X = X.to_frame().T
    x = inputs.as_matrix(X, columns)
    if x.ndim == 1 and width:
        return x[:, None] if width == 1 else x[None, :]
    return x


def column_moments(X: Any) -> Moments:
    """The moments of each column of X, which may be in any form but must hold finite numbers."""
    moments = rows_of(X).reduce(_moments)
    inputs.check_total(int(moments.weight.max(initial=0)), 1)
    return moments


def _moments(batch: Batch) -> Moments:
    x = inputs.as_matrix(batch.x)
    if x.ndim > 2:
        raise ValueError(f"X has shape {x.shape}. Reshape it to (rows, columns) first.")

    def of_block(block: Batch) -> Moments:
        inputs.check_finite(block.x, "X", block.first_row, inputs.column_names(batch.x))
        return matrix(block.x).moments(block.weights)

    return InMemory(batch._replace(x=x[:, None] if x.ndim == 1 else x)).sum(of_block)
