"""The rows, held in memory, from which pairs are made and chosen."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine import sample
from minilearn.engine.budgets import MEMORY_CELLS, PILOT_ROWS, SAMPLE_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import is_sparse
from minilearn.engine.rows import Batch, InMemory
from minilearn.tables.reading.labels import Labels
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.survey import Survey


class CaseControl(NamedTuple):
    """All the rows, or of many, about equally many of each class.

    A rare class thus keeps all its evidence. As in a case-control study, sampling by class changes
    only the biases of a logistic model, so a fit takes the rows with the weights that they had.
    """

    cells: Cells
    classes: Array
    weights: Array
    shares: Array  # of the weight of all rows, that each stands for

    @staticmethod
    def of(survey: Survey, count: int) -> CaseControl:
        encoding, labels = survey.encoding, survey.labels
        assert labels is not None
        width = 1 if is_sparse(survey.cells.example) else len(encoding.names)
        size = min(SAMPLE_ROWS, max(PILOT_ROWS, MEMORY_CELLS // width))
        chances = size / count / len(labels.shares) / labels.shares
        chances = np.minimum(chances, 1) if count > size else np.ones(len(chances))
        cells, *others = zip(*survey.cells.reduce(partial(_drawn, labels, chances)))
        classes, weights = map(np.concatenate, others)
        shares = weights / chances[classes]
        return CaseControl(Cells.stack(cells), classes, weights, shares / shares.sum())

    def rows(self, labels: Labels) -> InMemory:
        """In the form of `Survey.cells`."""
        return InMemory(Batch(self.cells, labels.classes[self.classes], self.weights))


def _drawn(labels: Labels, chances: Array, batch: Batch) -> list[tuple[Any, ...]]:
    cells, classes = batch.x, labels.read(batch.y)
    weights = np.ones(len(classes)) if batch.weights is None else batch.weights
    own = sample.poisson(chances[classes] * (weights > 0), batch.first_row)
    return [(cells.take(own), classes[own], weights[own])]
