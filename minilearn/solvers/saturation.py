"""Scores at which the loss has gone flat: a start that avoids them, and the test for separation.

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
from minilearn.engine.links import Output, output_of
from minilearn.losses import Loss, row_losses
from minilearn.objective import Objective
from minilearn.solvers.plan import Plan
from minilearn.solvers.posterior import hessian_class
from minilearn.solvers.steps import Point, trial_point
from minilearn.solvers.structure import BlockLoss, input_scales

VISIBLE_MOVE = 1e-3  # a smaller change of a logit changes the odds by under 0.1%
SATURATED_SLOPE = 1e-6  # as a fraction of the slope at a score of 0; a logit of about 14 has it
MAX_START_LOGIT = 5  # the sigmoid's slope there is under 3% of its largest
SHRINK_FACTOR = 10  # for the weights of a network's start, as often as it is needed


def unsaturated_start(objective: Objective, vector: Array, plan: Plan) -> Point:
    """The point at `vector`, or a replacement if that saturates the model.

    Random weights do so on columns in large units, and there is then no curvature to go by.
    """
    if not plan.is_linear:
        return Point.at(objective, objective.penalty.clipped(_shrunk(objective, vector, plan)))
    zero = objective.penalty.clipped(np.zeros_like(vector))
    if not _has_no_slope(objective, vector):
        point = trial_point(objective, vector)
        # A log loss below 1 cannot be saturated, which saves a pass over the rows at zero.
        if 0 <= point.value < 1 or point.value < objective.value_at(zero):
            return point
    return Point.at(objective, zero)


def _shrunk(objective: Objective, vector: Array, plan: Plan) -> Array:
    """A network's weights, made small enough. They cannot start at zero, which is a saddle."""
    # First read the weights as if they had been drawn for standardised columns.
    centring, scales = input_scales(objective, vector, plan.input_layers)
    rescaled = centring.to_parameters(vector / np.where(scales > 0, scales, 1))
    if (np.abs(rescaled - vector) * scales > MAX_START_LOGIT * np.abs(vector).max()).any():
        vector = rescaled
    limit = 2 * abs(objective.value_at(np.zeros_like(vector)))
    while vector.any() and (objective.value_at(vector) > limit or _has_no_slope(objective, vector)):
        vector = vector / SHRINK_FACTOR
    return vector


def _has_no_slope(objective: Objective, vector: Array) -> bool:
    """Whether the probabilities saturate under a bounded loss, such as the squared error."""
    if objective.loss.has_minimum is False:
        return False
    scores, link = BlockLoss.of(objective).output(objective.rows.head, vector)
    return bool(link and np.abs(scores).max() > MAX_START_LOGIT)


def largest_move(objective: Objective, vector: Array, step: Array) -> float:
    """The most that `step` changes a score of any row with weight. It is NaN if any score is."""
    of_block = partial(_largest_move, BlockLoss.of(objective), vector, step)
    return float(np.max(objective.rows.sum(of_block)))


def mean_move(objective: Objective, vector: Array, step: Array) -> float:
    """The weighted mean change of the scores, estimated on the pilot sample."""
    block = objective.rows.pilot.batch.block()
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


def find_separation(
    objective: Objective, vector: Array, plan: Plan, sample: Objective
) -> Array | None:
    """`separating_direction`, which costs a Hessian, unless a quicker test rules separation out."""
    is_held = objective.penalty.is_held
    cannot_grow = is_held[plan.input_layers[0].weight].all() if plan.is_linear else is_held.any()
    if cannot_grow or objective.loss.has_minimum or objective.penalty.function:
        return None
    # A column far from 0 makes the scores differences of huge numbers. Rounding then stops them
    # short of saturation, so the test looks further along the same direction.
    shifts = [layer.offsets @ vector[layer.weight] for layer in plan.input_layers]
    if any(np.abs(shift).max() > 1 / SATURATED_SLOPE for shift in shifts):
        vector = 2 * vector
    has_saturated_scores = count_moved(sample, vector, vector)[0]
    return separating_direction(objective, vector, plan) if has_saturated_scores else None


def separating_direction(objective: Objective, vector: Array, plan: Plan) -> Array | None:
    """A direction in which the parameters could go on for ever, or None.

    That is a direction which moves saturated scores and no others. The candidate is `vector`,
    projected by least squares on the null space of the unsaturated scores. Each of those has the
    same weight in the projection, so a score near the limit of saturation cannot slip through it.
    """
    free = ~objective.penalty.is_held
    squares = objective.replace(loss=_UnsaturatedSquares(objective.loss))
    unpenalised = squares.with_penalty(Penalty(np.zeros(len(vector))))
    gram = hessian_class(plan)(unpenalised, vector, plan, free)
    direction = vector * free
    for _ in range(3):  # each round removes what rounding left of the one before
        direction = direction - gram.solve(gram.product(direction))
        # Rounding can add a huge multiple of a null vector, which would blur the other scores.
        direction /= max(1, np.abs(direction).max() / np.abs(vector).max())
    saturated, unsaturated = count_moved(objective, vector, direction)
    return direction if saturated and not unsaturated else None


def count_moved(objective: Objective, vector: Array, step: Array) -> tuple[int, int]:
    """How many saturated scores `step` moves visibly, and how many unsaturated ones."""
    return objective.rows.sum(partial(_count_moved, BlockLoss.of(objective), vector, step))


def _count_moved(loss: BlockLoss, vector: Array, step: Array, block: Batch) -> tuple[int, int]:
    output, moves = _moves(loss, vector, step, block)
    sizes = np.maximum(np.abs(_relative(output.values, output)), 1)  # a huge score rounds coarsely
    is_moved = ~(moves <= VISIBLE_MOVE * sizes)  # NaN counts as a move
    if not is_moved.any():
        return 0, 0
    is_saturated = _is_saturated(loss.loss, output, block.y)
    return int(np.sum(is_moved & is_saturated)), int(np.sum(is_moved & ~is_saturated))


def _is_saturated(loss: Loss, output: Output, y: Array) -> Array:
    """Whether the loss's slope is gone at each score, and also at twice the score.

    The second condition excludes a slope that only passes through 0, at a minimum.
    """

    def total(arrays: list[Any]) -> Any:
        return row_losses(loss, Output(arrays[0], output.link).linked(), y).sum()

    at_zero, here, beyond = (
        np.abs(value_and_grad(total, [factor * output.values])[1][0]) for factor in (0, 1, 2)
    )
    return np.maximum(here, beyond) < SATURATED_SLOPE * at_zero


class _UnsaturatedSquares(Loss):
    """A loss whose Hessian is the Gram matrix of the scores that are unsaturated under `loss`."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def forward(self, output: Any, y: Array) -> Any:
        scores, link = output_of(output)
        here = Output(getval(scores), link)
        moves = _relative(scores - here.values, here)
        return (moves**2 * ~_is_saturated(self.loss, here, y)).sum(axis=1)
