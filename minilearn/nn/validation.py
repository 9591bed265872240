"""Trying a model and a loss on a few rows, to refuse what would go wrong in silence later."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from minilearn.engine import inputs, sources
from minilearn.engine.checks import Array, is_built_in
from minilearn.engine.forward import Mode
from minilearn.engine.matrix import matrix
from minilearn.engine.primitives import softmax
from minilearn.engine.rows import Batch, Rows
from minilearn.engine.stream import Stream
from minilearn.losses import READS_PARAMETERS, Loss, as_columns
from minilearn.module import columns_for
from minilearn.nn.gradient import fixed_training_mode
from minilearn.nn.layout import Layout

JITTER = 0.01  # takes the place of parameters that are 0, which would hide what a model does
ROUNDING = 1e-6  # outputs that differ by less are the same, even if computed in float32
SEARCH_DEPTH = 4  # from a loss to its attribute, to a list, to a tuple, to an array


def checked_rows(layout: Layout, loss: Loss, X: Any, y: Any, weights: Any) -> tuple[Rows, bool]:
    """The user's data as `Rows` for this model and loss, and whether the model draws noise.

    `Rows` that are already prepared count as checked.
    """
    model, columns = layout.model, None
    is_stream = (
        y is None and weights is None and not hasattr(X, "shape") and not isinstance(X, Rows)
    )
    rows = Stream(X) if is_stream else sources.rows_of(X, y, weights)
    if is_new := not rows.total:
        columns = columns_for(model, rows.example)
        rows = rows.map(partial(sources.as_numeric, columns)).prepared()
        if len(rows.shape) == 2 and model.input_width not in (None, rows.shape[1]):
            raise ValueError(
                f"X has shape {rows.shape}, but the model takes {model.input_width} columns. "
                f"Pass those columns, or begin the model with Linear({rows.shape[1]}, ...)."
            )
    rows.check = partial(_check_cells, columns) if is_new else None
    head = rows.checked(rows.head)
    with np.errstate(all="ignore"):
        outputs, rows.widest = _measure(layout, head)
        rows.work = layout.size
        if is_new:
            rows.require(partial(_check_block, columns, loss, outputs))
        is_noisy = not layout.is_built_in and _check_rows(layout, head)
        if not is_built_in(loss):
            _check_loss(layout, loss, head)
    if model.columns is None and columns:
        model.columns = columns
    return rows, is_noisy


def _check_cells(columns: list[Any] | None, block: Batch) -> None:
    inputs.check_finite(block.x, "X", block.first_row, columns)


def _check_block(columns: list[Any] | None, loss: Loss, outputs: int, block: Batch) -> None:
    _check_cells(columns, block)
    loss.check(block.y, outputs)


def _measure(layout: Layout, head: Batch) -> tuple[int, int]:
    """The number of the model's outputs, and the most numbers that a layer makes of one row."""
    with layout.forward_pass(layout.split(layout.read())) as running:
        values, link = layout.model.logits(head.x)
    outputs = as_columns(values, len(head.y)).shape[1]
    if link is softmax and outputs == 1:
        raise ValueError("A Softmax over one output is always 1. End the model with Sigmoid().")
    made = [call.output for call in running.calls if isinstance(call.output, np.ndarray)]
    return outputs, max([1, outputs, *(array.size // len(head.y) for array in made)])


def _check_rows(layout: Layout, head: Batch) -> bool:
    """Refuse a model that mixes rows in training or outside it. Return whether it draws noise."""
    vector = layout.read()
    vector += JITTER * np.random.default_rng(0).normal(size=len(vector)) * (vector == 0)

    def outputs(mode: Mode, x: Any) -> Array:
        with layout.forward_pass(layout.split(vector), mode):
            return as_columns(layout.model.logits(x).values, x.shape[0])

    modes = fixed_training_mode(layout.modules), Mode()
    return any([_check_in_mode(partial(outputs, mode), head.x) for mode in modes])


def _check_in_mode(outputs: Callable[[Any], Array], x: Any) -> bool:
    whole, half = outputs(x), max(1, x.shape[0] // 2)
    if is_noisy := not np.array_equal(whole, outputs(x), equal_nan=True):
        mixes = half < x.shape[0] and np.isfinite(whole).all() and _spreads_nan(outputs, x, half)
    else:
        tolerance = ROUNDING * np.abs(whole[np.isfinite(whole)]).max(initial=0)
        mixes = (np.abs(outputs(matrix(x).block(slice(0, half))) - whole[:half]) > tolerance).any()
    if mixes:
        raise ValueError(
            "The model mixes rows, as batch normalisation does: a row's output depends on the rows "
            "beside it. Data arrives in blocks, so the loss would depend on how it is split. Treat "
            "each row by itself, as Standardize(X) and LayerNorm do."
        )
    return is_noisy


def _spreads_nan(outputs: Callable[[Any], Array], x: Any, half: int) -> bool:
    """Noise hides any other change that the later rows make to the earlier ones."""
    parts = matrix(x).block(slice(0, half)), matrix(x).block(slice(half, x.shape[0])) * np.nan
    try:
        return bool(np.isnan(outputs(matrix(x).stack(parts))[:half]).any())
    except (ValueError, IndexError):  # the model refuses NaN
        return False


def _check_loss(layout: Layout, loss: Loss, head: Batch) -> None:
    """A `Parameter` refuses to be read by a loss. Its bare array cannot, so it is looked for."""
    arrays = {id(parameter.array) for parameter in layout.parameters}
    for item in _within_reach([loss, type(loss).forward], SEARCH_DEPTH):
        if isinstance(item, np.ndarray) and arrays & {id(item), id(item.base)}:
            raise TypeError(READS_PARAMETERS)
    with layout.forward_pass(layout.split(layout.read())):
        output = layout.model.logits(head.x)
    loss.per_sample(output, head.y)


def _within_reach(items: list[Any], depth: int) -> Iterator[Any]:
    """These, and what they hold in attributes, containers, closures and global names."""
    for item in items if depth >= 0 else ():
        yield item
        held: Any = ()
        if isinstance(item, FunctionType):
            held = [cell.cell_contents for cell in item.__closure__ or ()]
            held += [item.__globals__.get(name) for name in item.__code__.co_names]
        elif isinstance(item, list | tuple | dict):
            held = item.values() if isinstance(item, dict) else item
        elif isinstance(item, Loss):
            held = vars(item).values()
        yield from _within_reach(list(held), depth - 1)
