"""Scores at which the loss has gone flat: the test for separation, and damping for far-off rows.

Scores are a model's outputs before its sigmoid or softmax. Unlike a step's length in the
parameters, the distance that it moves the scores does not depend on the units of the columns.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from autograd.tracer import getval

from minilearn.engine import Array, Batch, Penalty, primitives
from minilearn.engine.autodiff import value_and_grad
from minilearn.engine.links import Output
from minilearn.objective import Objective
from minilearn.solvers.plan import Plan
from minilearn.solvers.posterior import hessian_at
from minilearn.solvers.structure import BlockLoss, RowLosses

VISIBLE_MOVE = 1e-3  # a smaller change of a logit changes the odds by under 0.1%
SATURATED_SLOPE = 1e-6  # as a fraction of the slope at a score of 0; a logit of about 14 has it
# Damping counts this fraction of a row's slope as curvature, so no row asks to move by over 10.
SLOPE_AS_CURVATURE = 0.1


def largest_move(objective: Objective, vector: Array, step: Array) -> float:
    """The most that `step` changes a score of any row with weight. It is NaN if any score is."""
    of_block = partial(_largest_move, BlockLoss.of(objective), vector, step)
    return float(np.max(objective.rows.sum(of_block)))


def mean_move(objective: Objective, vector: Array, step: Array) -> float:
    """The weighted mean change of the scores, estimated on the pilot sample."""
    pilot = objective.rows.pilot
    block = pilot.batch.block(slice(0, pilot.shape[0]))
    _, moves = _moves(BlockLoss.of(objective), vector, step, block)
    return float(block.weights @ moves.mean(axis=1) / (block.weights.sum() or 1))


def _largest_move(loss: BlockLoss, vector: Array, step: Array, block: Batch) -> list[float]:
    return [_moves(loss, vector, step, block)[1].max()]


def _moves(loss: BlockLoss, vector: Array, step: Array, block: Batch) -> tuple[Output, Array]:
    """The output at `vector`, and how far `step` moves each score of the rows with weight."""
    output = loss.output(block, vector)
    changes = _relative(loss.output(block, vector + step).values - output.values, output)
    return output, np.where(block.weights[:, None] > 0, np.abs(changes), 0)


def _relative(changes: Any, output: Output) -> Any:
    """Under a softmax only differences count, so changes are measured from the likeliest class."""
    if output.link is not primitives.softmax:
        return changes
    return changes - changes[np.arange(len(changes)), output.values.argmax(axis=1)][:, None]


def _row_slopes(row_losses: RowLosses, output: Output, y: Array) -> Array:
    """The derivative of each row's loss by each of its scores."""
    scores, link = getval(output.values), output.link
    _, (slopes,) = value_and_grad(lambda z: row_losses(Output(z[0], link), y).sum(), [scores])
    return slopes


def damped(loss: BlockLoss) -> BlockLoss:
    """A loss with the same values and slopes, but with more curvature where the slope is steep.

    A row far on the wrong side of its label has a slope but no curvature. Without damping, it
    would ask for an endless Newton step.
    """
    return loss._replace(row_losses=partial(_damped_losses, loss.row_losses))


def _damped_losses(row_losses: RowLosses, output: Output, y: Array) -> Any:
    curvatures = SLOPE_AS_CURVATURE * np.abs(_row_slopes(row_losses, output, y))
    extra = curvatures / 2 * (output.values - getval(output.values)) ** 2
    return row_losses(output, y).reshape(len(y)) + extra.sum(axis=1)


def may_separate(objective: Objective, plan: Plan) -> bool:
    """Whether some weight is free to grow without end, under a loss that may reward it."""
    if objective.loss.has_minimum or objective.penalty.function:
        return False
    is_held = objective.penalty.is_held
    if plan.is_linear:
        return not is_held[plan.structure.input_layers[0].weight].all()
    return not is_held.any()


def separating_direction(objective: Objective, vector: Array, plan: Plan) -> Array | None:
    """A direction in which the parameters could go on for ever, or None.

    That is a direction which moves saturated scores and no others. The candidate is `vector`,
    projected by least squares on the null space of the unsaturated scores. Each of those has the
    same weight in the projection, so a score near the limit of saturation cannot slip through it.
    """
    free, loss = ~objective.penalty.is_held, BlockLoss.of(objective)
    squares = loss._replace(row_losses=partial(_squared_unsaturated_moves, loss.row_losses))
    unpenalised = objective.with_penalty(Penalty(np.zeros(len(vector))))
    gram = hessian_at(unpenalised, vector, plan, free, None, squares)
    direction = vector * free
    for _ in range(2):  # the second round removes what rounding left of the first
        direction = direction - gram.solve(gram.product(direction))
    saturated, unsaturated = count_moved(objective, vector, direction)
    return direction if saturated and not unsaturated else None


def count_moved(objective: Objective, vector: Array, step: Array) -> tuple[int, int]:
    """How many saturated scores `step` moves visibly, and how many unsaturated ones."""
    return objective.rows.sum(partial(_count_moved, BlockLoss.of(objective), vector, step))


def _is_saturated(row_losses: RowLosses, output: Output, y: Array) -> Array:
    """Whether the slope is gone at each score, and also at twice the score.

    The second condition excludes a slope that only passes through 0, at a minimum.
    """
    at_zero, here, beyond = (
        np.abs(_row_slopes(row_losses, Output(factor * output.values, output.link), y))
        for factor in (0, 1, 2)
    )
    return np.maximum(here, beyond) < SATURATED_SLOPE * at_zero


def _squared_unsaturated_moves(row_losses: RowLosses, output: Output, y: Array) -> Any:
    """A loss whose Hessian is the Gram matrix of the unsaturated scores' gradients."""
    here = Output(getval(output.values), output.link)
    moves = _relative(output.values - here.values, here)
    return (moves**2 * ~_is_saturated(row_losses, here, y)).sum(axis=1)


def _count_moved(loss: BlockLoss, vector: Array, step: Array, block: Batch) -> tuple[int, int]:
    output, moves = _moves(loss, vector, step, block)
    is_moved = ~(moves <= VISIBLE_MOVE)  # NaN counts as a move
    is_saturated = _is_saturated(loss.row_losses, output, block.y)
    return int(np.sum(is_moved & is_saturated)), int(np.sum(is_moved & ~is_saturated))
