"""A small weighted sample that stands in for a large objective."""

from __future__ import annotations

from functools import partial

import numpy as np

from minilearn.arrays import Array, Matrix
from minilearn.nn.losses import class_numbers
from minilearn.objective.objective import Objective
from minilearn.objective.rows import PILOT_ROWS, Rows, RowSource

MOST_CELLS = 2**23  # 64 MB


def sample_size(objective: Objective) -> int:
    """How many rows a useful sample has, or 0 if the objective is too small to gain from one."""
    rows, width = objective.rows.shape
    size = min(rows // 8, MOST_CELLS // max(1, width), 2**16)
    return size if size >= max(2000, 8 * objective.layout.size) else 0


def sample(objective: Objective, size: int) -> Objective:
    """The objective on a sample, which is drawn once and kept with the rows."""
    rows, key = objective.rows, (size, bool(objective.loss.links))
    if key not in rows.samples:
        rows.samples[key] = _draw(rows, *key)
    return objective.over(rows.samples[key])


def _draw(rows: RowSource, size: int, has_classes: bool) -> Rows:
    """About `size` rows, with rare classes and the rows of rare columns over-represented.

    A plain sample would miss those, and with them whole directions of the Hessian.
    """
    pilot = rows.thin(PILOT_ROWS)
    x, y = pilot.X, pilot.y
    weights = np.ones(len(y)) if pilot.weights is None else pilot.weights
    unit = rows.total / len(y)  # the weight that one pilot row stands for
    weights = weights * rows.shape[0] / len(y)
    rate = size / rows.total
    by_class, rare = np.full(1, rate), np.zeros(0, int)
    usual = by_column = np.zeros(0)
    if has_classes:
        counts = np.bincount(class_numbers(y.astype(float)), weights, minlength=2) + unit
        by_class = np.maximum(0.7 * rate, 0.3 * size / len(counts) / counts)
    if not pilot.is_sparse:
        usual = np.median(x[:: len(y) // 5 + 1].astype(float), axis=0)  # mostly 0
        counts = weights @ (x != usual) + unit
        rare = np.flatnonzero(counts * rate < 100)
        by_column = min(200, size / 4 / max(1, len(rare))) / counts[rare]
    if pilot.weights is None and not len(rare) and np.ptp(by_class) == 0:
        return rows.thin(size)
    return rows.draw(partial(_chance, by_class, rare, usual[rare], by_column))


def _chance(
    by_class: Array,
    rare: Array,
    usual: Array,
    by_column: Array,
    x: Matrix,
    y: Array,
    weights: Array,
) -> Array:
    chance = by_class.take(class_numbers(y), mode="clip")
    if len(rare):
        chance = chance + (x[:, rare] != usual) @ by_column
    return chance * weights
