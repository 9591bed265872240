"""The one test for a loss that has no minimum, as when classes are separable.

A score is saturated when the loss has stopped caring about it. If the parameters can move such
scores and leave all others where they are, then nothing holds them: they would grow for ever.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from autograd.tracer import getval

from minilearn.engine.autodiff import value_and_grad
from minilearn.engine.checks import Array
from minilearn.engine.forward import Output
from minilearn.engine.rows import Batch
from minilearn.losses import Loss, as_columns
from minilearn.objective import BatchLoss, Objective, mean_loss
from minilearn.solvers.curvature import curvature_at
from minilearn.solvers.moves import VISIBLE, moves
from minilearn.solvers.structure import is_linear, structure_of

SATURATED = 1e-6  # of the slope that the loss has at a score of 0


def row_slopes(loss: Loss, output: Output, y: Array) -> Array:
    """The derivative of each row's loss by each of its scores, as plain numbers."""

    def total(boxes: list[Any]) -> Any:
        losses = loss.per_sample(Output(boxes[0], output.link), y)
        return losses.sum() * len(y) / losses.size

    return value_and_grad(total, [as_columns(getval(output.values), len(y))])[1][0]


def _is_saturated(loss: Loss, output: Output, y: Array) -> Array:
    """The slope is gone, and stays so further out: it is not just passing through 0."""
    z = getval(output.values)
    at_0, here, beyond = (np.abs(row_slopes(loss, Output(z * t, output.link), y)) for t in range(3))
    return np.maximum(here, beyond) < SATURATED * at_0


class _Unsaturated(Loss):
    """A loss to which the saturated scores are constants."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def per_sample(self, output: Output, y: Array) -> Any:
        z, fixed = as_columns(output.values, len(y)), _is_saturated(self.loss, output, y)
        return self.loss.per_sample(Output(z * ~fixed + getval(z) * fixed, output.link), y)


def may_separate(objective: Objective) -> bool:
    """Whether some weight is free to grow for ever, under a loss that may reward it."""
    if objective.loss.has_minimum or objective.penalty.function:
        return False
    is_held = objective.penalty.is_held
    if is_linear(objective):
        return not is_held[structure_of(objective).input_layers[0].weight].all()
    return not is_held.any()


def has_saturated_rows(objective: Objective, vector: Array) -> bool:
    return bool(objective.rows.sum(partial(_saturated, objective.batch_loss, vector)))


def _saturated(batch_loss: BatchLoss, vector: Array, block: Batch) -> int:
    output = batch_loss.output(block, batch_loss.layout.split(vector))
    return int(_is_saturated(batch_loss.loss, output, block.y)[block.weights > 0].sum())


def separating_direction(objective: Objective, vector: Array) -> Array | None:
    """The part of `vector` that only saturated scores depend on, if any do."""
    free = ~objective.penalty.is_held
    unsaturated = objective.replace(loss=_Unsaturated(objective.loss), mean_loss=mean_loss)
    curvature, direction = curvature_at(unsaturated, vector, free), vector * free
    for _ in range(2):  # the second time removes what rounding left
        direction = direction - curvature.solve(curvature.product(direction))
    saturated, others = objective.rows.sum(partial(_moved, objective.batch_loss, vector, direction))
    return direction if saturated and not others else None


def moves_unsaturated(objective: Objective, vector: Array, step: Array) -> bool:
    return objective.rows.sum(partial(_moved, objective.batch_loss, vector, step))[1] > 0


def _moved(batch_loss: BatchLoss, vector: Array, step: Array, block: Batch) -> tuple[int, int]:
    """How many saturated scores a step moves, and how many others."""
    before, sizes = moves(batch_loss, vector, step, block)
    moved, saturated = ~(sizes <= VISIBLE), _is_saturated(batch_loss.loss, before, block.y)
    return int(np.sum(moved & saturated)), int(np.sum(moved & ~saturated))
