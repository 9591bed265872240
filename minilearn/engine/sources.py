"""From whatever the user passes to `Rows`, and from a function of rows to its results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from minilearn.engine import inputs
from minilearn.engine.frames import to_pandas
from minilearn.engine.matrix import matrix
from minilearn.engine.moments import Moments
from minilearn.engine.rows import Batch, InMemory, Rows


def _dask() -> Any:
    return import_module("minilearn.engine.dask")


def rows_of(X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Rows:
    """The user's data as it is, in memory or on Dask."""
    if isinstance(X, Rows):
        return X
    X, y, sample_weight, groups = map(to_pandas, (X, y, sample_weight, groups))
    if inputs.is_dask(X):
        return _dask().OnDask.of(X, y, sample_weight, groups)
    if any(map(inputs.is_dask, (y, sample_weight, groups))):
        raise ValueError("X is in memory, but y or sample_weight is on Dask. Call .compute().")
    return InMemory(Batch(X, y, sample_weight, 0, groups))


def as_numeric(columns: list[Any] | None, batch: Batch) -> Batch:
    """The user's batch as arrays: `y` with two axes, and `x` with two or more."""
    X, y, weights = map(to_pandas, batch[:3])
    if y is None:
        raise TypeError("y is missing. Pass X and y, or batches of (x, y) or (x, y, weights).")
    x = inputs.as_matrix(X, columns)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim == 0:
        raise ValueError("X is a single number. It must have shape (rows, columns).")
    inputs.check_aligned(X, x.shape[0], y, "y")
    weights = inputs.as_weights(
        weights, X if inputs.is_pandas(X) else y, x.shape[0], batch.first_row
    )
    return Batch(x, as_targets(y, batch.first_row), weights, batch.first_row, batch.groups)


def as_targets(y: Any, first_row: int = 0) -> Any:
    y = inputs.as_numbers(y, "y")
    if y.ndim not in (1, 2):
        raise ValueError(f"y has shape {y.shape}. It must be (n,) or (n, outputs).")
    inputs.check_finite(y, "y", first_row)
    return y[:, None] if y.ndim == 1 else y


def map_parts(function: Callable[[Any], Any], X: Any) -> Any:
    """`function(X)`. For Dask data it is lazy, and works on one partition at a time."""
    return _dask().map_partitions(function, X) if inputs.is_dask(X) else function(to_pandas(X))


def as_input(X: Any, columns: list[Any] | None, width: int | None) -> Any:
    """X as rows of numbers for a model of that width, which tells one row from one column."""
    if inputs.is_pandas(X) and X.ndim == 1 and columns and columns[0] in X.index and width != 1:
        X = X.to_frame().T
    x = inputs.as_matrix(X, columns)
    if x.ndim == 1 and width:
        return x[:, None] if width == 1 else x[None, :]
    return x


def column_moments(X: Any) -> Moments:
    """Of data in any form that holds finite numbers."""
    moments = rows_of(X).reduce(_moments)
    inputs.check_total(int(moments.weight.max(initial=0)), 1)
    return moments


def _moments(batch: Batch) -> Moments:
    x = inputs.as_matrix(batch.x)
    if x.ndim > 2:
        raise ValueError(f"X has shape {x.shape}. Reshape it to (rows, columns) first.")
    of_block = partial(_block_moments, inputs.column_names(batch.x))
    return InMemory(batch._replace(x=x[:, None] if x.ndim == 1 else x)).sum(of_block)


def _block_moments(columns: list[Any] | None, block: Batch) -> Moments:
    inputs.check_finite(block.x, "X", block.first_row, columns)
    return matrix(block.x).moments(block.weights)
