"""A small weighted sample that stands in for a large objective."""

from __future__ import annotations

from functools import partial

import numpy as np

from minilearn.engine.budgets import CHEAP_WORK, MEMORY_CELLS, PILOT_ROWS, SAMPLE_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import HEAD_ROWS, Batch, InMemory, Rows
from minilearn.losses import class_numbers
from minilearn.objective import Objective
from minilearn.solvers.structure import is_linear

SAVING = 8  # a sample has at most this share of the rows, and at least as many for each parameter
BALANCED_SHARE = 0.3  # of the sample is spread evenly over the classes
ROWS_OF_A_COLUMN = 200  # that it should hold of those in which a column is not at its usual value


def has_cheap_hessian(objective: Objective) -> bool:
    """Whether forming the Hessian costs about what a gradient does."""
    return objective.rows.shape[0] * objective.layout.size**2 <= CHEAP_WORK


def has_dear_passes(objective: Objective) -> bool:
    return objective.rows.shape[0] * objective.layout.size > CHEAP_WORK


def sample_size(objective: Objective) -> int:
    """The most rows that a sample may have."""
    head = objective.rows.head
    return min(int(MEMORY_CELLS * len(head.y) / max(1, matrix(head.x).cells)), SAMPLE_ROWS)


def sampled(objective: Objective) -> Objective | None:
    """A linear objective on far fewer rows, if it has rows to spare. They are drawn only once."""
    rows = objective.rows
    size = min(rows.shape[0] // SAVING, sample_size(objective))
    if size < max(PILOT_ROWS, SAVING * objective.layout.size):
        return None
    if has_cheap_hessian(objective) or not is_linear(objective):
        return None
    if (key := (size, objective.loss.has_minimum is False)) not in rows.samples:
        rows.samples[key] = _draw(rows, *key)
    return objective.replace(rows=rows.samples[key])


def _draw(rows: Rows, size: int, has_classes: bool) -> InMemory:
    """About `size` rows, with rare classes and the rows of rare columns over-represented.

    A plain sample would miss those, and with them whole directions of the Hessian.
    """
    pilot = rows.pilot.batch.block(slice(0, rows.pilot.shape[0]))
    weights, rate = pilot.weights * rows.shape[0] / len(pilot.y), size / rows.total
    unit = rows.total / len(pilot.y)  # the weight that one pilot row stands for
    by_class, rare, usual, by_column = np.full(1, rate), np.zeros(0, int), np.zeros(0), np.zeros(0)
    if has_classes:
        counts = np.bincount(class_numbers(pilot.y), weights, minlength=2) + unit
        by_class = np.maximum(
            (1 - BALANCED_SHARE) * rate, BALANCED_SHARE * size / len(counts) / counts
        )
    if isinstance(pilot.x, np.ndarray) and pilot.x.ndim == 2:
        usual = np.median(pilot.x[:: len(pilot.y) // HEAD_ROWS + 1], axis=0)
        counts = weights @ (pilot.x != usual) + unit
        rare = np.flatnonzero(counts * rate < ROWS_OF_A_COLUMN / 2)
        by_column = min(ROWS_OF_A_COLUMN, BALANCED_SHARE * size / max(1, len(rare))) / counts[rare]
    if rows.pilot.batch.weights is None and not len(rare) and np.ptp(by_class) == 0:
        return rows.sample(size)
    return rows.sample(size, partial(_probability, by_class, rare, usual[rare], by_column))


def _probability(
    by_class: Array, rare: Array, usual: Array, by_column: Array, block: Batch
) -> Array:
    probability = by_class.take(class_numbers(block.y), mode="clip")
    if len(rare):
        probability = probability + (block.x[:, rare] != usual) @ by_column
    return probability * block.weights
