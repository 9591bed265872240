"""Trying a model and a loss on a few rows, to refuse what would go wrong in silence later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn import refusals
from minilearn.engine import inputs, sources
from minilearn.engine.budgets import HEAD_ROWS
from minilearn.engine.calling import columns_for
from minilearn.engine.checks import Array, is_built_in
from minilearn.engine.forward import EVALUATION, Call, ForwardPass, Mode
from minilearn.engine.layout import Layout, layout_of
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch, InMemory, Rows
from minilearn.engine.watch import Reachable
from minilearn.losses import Loss, row_losses

JITTER = 0.01  # takes the place of parameters that are 0, which would hide what a model does
SAME = 1e-6  # results that differ by less than this fraction are equal, even in float32

READS_PARAMETERS = (
    "The loss reads a parameter, which would get no gradient from it. Keep parameters in the "
    "model, and add a term on them with penalty=, as in "
    "fit(X, y, penalty=lambda p: anp.sum(p['0.weight'] ** 4))."
)
MODEL_MIXES_ROWS = (
    "The model mixes rows, as batch normalisation does: a row's output depends on the rows "
    "beside it. Data arrives in blocks, so the loss would depend on how it is split. Treat "
    "each row by itself, as Standardize(X) and LayerNorm do."
)
LOSS_MIXES_ROWS = (
    "The loss mixes rows: a row's loss depends on the rows beside it, as through y.mean(). Data "
    "arrives in blocks, so the loss would depend on how it is split. Compute class weights from "
    "all of y beforehand, and pass them to the loss's constructor or as sample_weight."
)


class Data(NamedTuple):
    rows: Rows
    columns: list[Any] | None  # the order in which a frame's columns were read
    is_noisy: bool  # whether the model draws random numbers of its own


def checked_data(model: Any, loss: Loss, X: Any, y: Any, weights: Any) -> Data:
    """The user's data as `Rows` for this model and loss. Prepared `Rows` count as checked."""
    layout, columns = layout_of(model), None
    is_stream = y is None and weights is None and not (hasattr(X, "shape") or isinstance(X, Rows))
    rows = sources.Stream(X) if is_stream else sources.rows_of(X, y, weights)
    if not rows.total:
        columns = columns_for(model, rows.example)
        rows = rows.map(PartChecker(model, loss, columns)).prepared()
    head = rows.head
    with np.errstate(all="ignore"):
        output, rows.widest = _try_model(layout, loss, head)
        rows.work = layout.size
        is_noisy = not layout.is_built_in and _check_model(layout, head)
        if not is_built_in(loss):
            _check_loss(layout, loss, output, head.y)
    return Data(rows, columns, is_noisy)


def match_columns(objective: Any, remember: bool = False) -> None:
    """Hold the objective's columns to the model's. In training, the model remembers them."""
    if (columns := objective.columns) is None or (known := objective.model.columns) == columns:
        return
    if known is not None:
        raise ValueError(
            f"This Objective read its columns as {columns}, but the model has since been trained "
            f"on {known}. Make the Objective again, and it will match them by name."
        )
    if remember:
        objective.model.columns = columns


@dataclass
class PartChecker:
    """Turns a part of the data into numbers, and refuses bad cells and labels in it."""

    model: Any
    loss: Loss
    columns: list[Any] | None
    outputs: int = 0  # the model's, which are found from the first part

    @np.errstate(all="ignore")
    def __call__(self, part: Batch) -> Batch:
        part, width = sources.as_numeric(self.columns, part), self.model.input_width
        if part.x.ndim == 2 and width not in (None, part.x.shape[1]):
            raise ValueError(
                f"X has shape {part.x.shape}, but the model takes {width} columns. "
                f"Pass those columns, or begin the model with Linear({part.x.shape[1]}, ...)."
            )
        if not self.outputs:
            inputs.check_total(len(part.y), 1)
            head = part.block(slice(0, min(HEAD_ROWS, len(part.y))))
            inputs.check_finite(head.x, "X", head.first_row, self.columns)
            self.outputs = _try_model(layout_of(self.model), self.loss, head)[0].shape[1]
        InMemory(part).sum(self._check_block)
        return part

    def _check_block(self, block: Batch) -> None:
        inputs.check_finite(block.x, "X", block.first_row, self.columns)
        self.loss.check(block.y, self.outputs)


def _try_model(layout: Layout, loss: Loss, head: Batch) -> tuple[Array, int]:
    """The model's output for a few rows, and the most numbers that a layer makes of one row."""
    rows = len(head.y)
    with layout.forward_pass(layout.values()) as running:
        running.calls = calls = list[Call]()
        output = refusals.checked_output(loss, layout.model(head.x), rows)
        if not layout.is_built_in and output.shape[1] == rows > 2:
            fewer = layout.model(matrix(head.x).block(slice(0, rows - 1)))
            if np.shape(fewer) == (rows - 1, rows - 1):
                raise ValueError(f"The model gives n outputs for n rows. {refusals.KEEPDIMS}")
    sizes = [call.output.size for call in calls if isinstance(call.output, np.ndarray)]
    return output, max([rows, output.size, *sizes]) // rows


def _check_model(layout: Layout, head: Batch) -> bool:
    """Refuse a model that mixes rows in training or outside it. Return whether it draws noise."""
    noise = np.random.default_rng(0)
    values = [
        value if value.all() else value + JITTER * noise.normal(size=value.shape) * (value == 0)
        for value in layout.values()
    ]

    def outputs(mode: Mode, x: Any) -> Array:
        with layout.forward_pass(values, mode):
            return output_of(refusals.as_columns(layout.model(x), x.shape[0])).values

    modes = layout.fixed_training_mode(), EVALUATION
    return any([_check_rows(partial(outputs, mode), head.x) for mode in modes])


def _check_rows(outputs: Callable[[Any], Array], x: Any) -> bool:
    """Refuse outputs that depend on other rows. Return whether they differ from call to call."""
    whole, half = outputs(x), max(1, x.shape[0] // 2)
    if is_noisy := not np.array_equal(whole, outputs(x), equal_nan=True):
        mixes = half < x.shape[0] and np.isfinite(whole).all() and _spreads_nan(outputs, x, half)
    else:
        mixes = _differ(outputs(matrix(x).block(slice(0, half))), whole[:half])
    if mixes:
        raise ValueError(MODEL_MIXES_ROWS)
    return is_noisy


def _spreads_nan(outputs: Callable[[Any], Array], x: Any, half: int) -> bool:
    """Whether NaN in the later rows reaches the earlier ones. Noise hides any other change."""
    parts = matrix(x).block(slice(0, half)), matrix(x).block(slice(half, x.shape[0])) * np.nan
    try:
        return bool(np.isnan(outputs(matrix(x).stack(parts))[:half]).any())
    except (ValueError, IndexError):  # the model refuses NaN
        return False


def _differ(a: Array, b: Array) -> bool:
    tolerance = SAME * np.abs(b[np.isfinite(b)]).max(initial=0)
    return not np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)


def _check_loss(layout: Layout, loss: Loss, output: Array, y: Array) -> None:
    """Refuse a loss that reads the model's parameters, or in which rows depend on other rows."""
    stored = {id(parameter.stored) for parameter in layout.trainable.values()}
    for array in Reachable([loss]).arrays:  # a bare array cannot refuse to be read
        if stored & {id(array), id(getattr(array, "base", None))}:
            raise TypeError(READS_PARAMETERS)
    values, link = output_of(output)

    def losses(values: Array, y: Array) -> Array:
        with ForwardPass().but(refusal=READS_PARAMETERS):
            return row_losses(loss, Output(values, link).linked(), y)

    first = losses(values, y)
    if _differ(losses(values, y), first):
        return  # the loss draws noise, which would hide any dependence
    # Sorted data has a single class in its first rows, so rows with other labels are added.
    other_y = np.roll(y, 1, axis=1) if y.shape[1] > 1 else (y == 0).astype(float)
    other_values = values[::-1] / 2 + 0.25
    try:
        second = losses(other_values, other_y)
        together = losses(np.vstack([values, other_values]), np.vstack([y, other_y]))
    except (ValueError, LookupError):  # the loss refuses the made-up rows
        return
    if _differ(together, np.concatenate([first, second])):
        raise ValueError(LOSS_MIXES_ROWS)
