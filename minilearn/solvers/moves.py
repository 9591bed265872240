"""How far a step moves a model's scores. Unlike its length in the parameters, that has no units."""

from __future__ import annotations

from functools import partial

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.forward import Output
from minilearn.engine.primitives import softmax
from minilearn.engine.rows import Batch
from minilearn.losses import as_columns
from minilearn.objective import BatchLoss, Objective

VISIBLE = 1e-3  # the least change in a score that counts as a move


def moves(batch_loss: BatchLoss, vector: Array, step: Array, block: Batch) -> tuple[Output, Array]:
    """The output at `vector`, and how far the step moves each score. It is 0 without weight."""
    before, after = (
        batch_loss.output(block, batch_loss.layout.split(v)) for v in (vector, vector + step)
    )
    z = as_columns(before.values, len(block.y))
    change = as_columns(after.values, len(block.y)) - z
    if before.link is softmax:  # only differences count, so measure from the likeliest class
        change -= np.take_along_axis(change, z.argmax(axis=1)[:, None], 1)
    return before, np.where(block.weights[:, None] > 0, np.abs(change), 0)


def largest_move(objective: Objective, vector: Array, step: Array) -> float:
    """It is NaN if any score is."""
    return float(np.max(objective.rows.sum(partial(_largest, objective.batch_loss, vector, step))))


def _largest(batch_loss: BatchLoss, vector: Array, step: Array, block: Batch) -> list[float]:
    return [moves(batch_loss, vector, step, block)[1].max()]
