"""The rows, held in memory, from which pairs are built and chosen."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array, Batch, budgets
from minilearn.tables.reading.labels import Labels
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.survey import Survey


class Sample(NamedTuple):
    """All the rows, or if there are many, a case-control sample with equally many of each class.

    A rare class thus keeps all of its rows. Sampling by class changes only the biases of a logistic
    model, so fits use the rows' original `weights`. Means over the whole table use `fractions`.
    """

    cells: Cells
    classes: Array
    weights: Array
    fractions: Array  # the fraction of the table's total weight that each row stands for

    @staticmethod
    def of(survey: Survey, labels: Labels, count: int) -> Sample:
        """`count` is the number of rows in the table."""
        most = max(budgets.PILOT_ROWS, budgets.MEMORY_CELLS // len(survey.encoding.names))
        size, chances = min(budgets.SAMPLE_ROWS, most), np.ones(len(labels.fractions))
        if count > size:
            chances = np.minimum(size / count / len(labels.fractions) / labels.fractions, 1)
        cells, classes, weights, *_ = zip(*survey.cells.reduce(partial(_drawn, labels, chances)))
        y, weight = np.concatenate(classes), np.concatenate(weights)
        fractions = weight / chances[y]
        return Sample(Cells.stack(cells), y, weight, fractions / fractions.sum())


def _drawn(labels: Labels, chances: Array, batch: Batch) -> list[Batch]:
    classes = labels.read(batch.y)
    weights = np.ones(len(classes)) if batch.weights is None else batch.weights
    return [batch._replace(y=classes, weights=weights).sample(chances[classes] * (weights > 0))]
