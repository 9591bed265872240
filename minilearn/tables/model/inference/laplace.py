"""Random effects, integrated out by Laplace's approximation as in lme4.

A fit that only penalises them takes each level's effect as known. With few rows for each level,
that makes their variance and all other effects too small. Integrating adds
`log(det(I + H / precision)) / 2` for each level, where H is its rows' curvature. The precision is
chosen with it. Correlations between levels are left out.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from minilearn.checks import Array
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch, in_pieces
from minilearn.objective.objective import Objective
from minilearn.tables.model.inference.firth import curvature_slopes
from minilearn.tables.model.priors.evidence import WEAKEST
from minilearn.tables.model.problem import probabilities
from minilearn.tables.terms.category import LEVEL_SCALE

# A column with d degrees of freedom shrinks the other effects by about d / rows. That is a tenth of
# a strong effect's standard error once d is this many times the root of the rows.
MATTERS = 0.2


class Levels(NamedTuple):
    """One column's, at one vector."""

    precision: float
    curvatures: Array  # the eigenvalues of each level's H
    bases: Array

    def freedom(self, precision: float) -> float:
        return float(np.sum(self.curvatures / (self.curvatures + precision)))


class Laplace:
    """What that adds to an objective, for each unit of weight, as the function of a `Penalty`."""

    def __init__(self, objective: Objective, total: float, spans: list[slice]) -> None:
        """`objective` may be on a sample of the `total` weight. `spans` are columns of levels."""
        self.objective, self.total, self.spans = objective, total, spans
        self.precisions = self._by_column(objective.penalty.diagonal) * total
        self._latest: tuple[Array, list[Levels]] | None = None

    def that_matter(self, vector: Array) -> Laplace | None:
        levels = self._at(vector) if self.spans else []
        least = MATTERS * self.total**0.5
        spans = [s for s, own in zip(self.spans, levels) if own.freedom(own.precision) > least]
        return Laplace(self.objective, self.total, spans) if spans else None

    def _by_column(self, vector: Array) -> Array:
        return vector.reshape(self.objective.rows.shape[1] + 1, -1)

    def _at(self, vector: Array) -> list[Levels]:
        if not (self._latest and np.array_equal(self._latest[0], vector)):
            rows, effects = self.objective.rows, self._by_column(vector)
            k, found = effects.shape[1], []
            sums = rows.sum(partial(in_pieces, partial(_curvatures, effects), k * k))
            for span in self.spans:
                values, bases = np.linalg.eigh(sums[span].reshape(-1, k, k))
                own = Levels(
                    self.precisions[span][0, 0], values.clip(0) * self.total / rows.total, bases
                )
                found.append(own._replace(precision=_best(own, np.sum(effects[span] ** 2))))
            self._latest = vector, found
        return self._latest[1]

    def diagonal(self, vector: Array) -> Array:
        """The penalty's, with the precisions that are best there."""
        precisions = self.precisions.copy()
        for span, own in zip(self.spans, self._at(vector)):
            precisions[span] = own.precision
        return precisions.ravel() / self.total

    def value(self, vector: Array) -> float:
        added = self.diagonal(vector) - self.objective.penalty.diagonal
        spread = sum(np.log1p(own.curvatures / own.precision).sum() for own in self._at(vector))
        return float(np.sum(added * vector**2) + spread / self.total) / 2

    def gradient(self, vector: Array) -> Array:
        rows, effects = self.objective.rows, self._by_column(vector)
        covariances = np.zeros((len(effects) - 1, effects.shape[1], effects.shape[1]))
        for span, (precision, values, bases) in zip(self.spans, self._at(vector)):
            covariances[span] = bases / (values + precision)[:, None] @ bases.transpose(0, 2, 1)
        of_piece = partial(_slopes, effects, covariances)
        slopes = rows.sum(partial(in_pieces, of_piece, covariances[0].size)) / rows.total
        added = self.diagonal(vector) - self.objective.penalty.diagonal
        return added * vector + slopes.ravel() / 2

    def product(self, vector: Array, directions: Array) -> Array:
        return np.zeros_like(directions)


def _best(levels: Levels, squares: float) -> float:
    """MacKay's condition. The fit's own precision, which knows the correlations, is the most."""

    def excess(precision: float) -> float:
        return precision * squares - levels.freedom(precision)

    least, most = WEAKEST * LEVEL_SCALE**2, levels.precision
    if not excess(most) > 0:
        return most
    return brentq(excess, least, most) if excess(least) < 0 else min(least, most)


def _curvatures(effects: Array, block: Batch) -> Array:
    """For each column, the sum of H over its rows. It means that only for columns of 0 and 1."""
    p = probabilities(block.x, effects)
    h = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :]) * block.weights[:, None, None]
    return matrix(block.x).transposed_times(h.reshape(len(p), -1))


def _slopes(effects: Array, covariances: Array, block: Batch) -> Array:
    q = matrix(block.x).times(covariances.reshape(len(covariances), -1))
    return curvature_slopes(effects, q.reshape(-1, *covariances.shape[1:]), block)[0]
