"""Random effects, integrated out by the Gaussian variational approximation.

A fit that only penalises them takes each level's effect as known. With few rows for each level,
that makes their variance and all other effects too small. Here each effect is normal about its
coefficient, with the deviation s that minimises

    E[loss] - loss + (precision * s² - log(precision * s²) - 1) / 2

The precision is chosen with it. The mean is by Gauss and Hermite's rule of three points, for one
column and one direction of the logits at a time.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.primitives import binary_cross_entropy, cross_entropy
from minilearn.engine.rows import Batch, in_pieces
from minilearn.objective import Objective
from minilearn.tables.fitting.priors.evidence import WEAKEST
from minilearn.tables.fitting.problem import probabilities
from minilearn.tables.terms.category import LEVEL_SCALE

# A column with d degrees of freedom shrinks the other effects by about d / rows. That is a tenth of
# a strong effect's standard error once d is this many times the root of the rows.
MATTERS = 0.2
NODE, NODE_WEIGHT = 3**0.5, 1 / 6  # of the rule's outer points
SETTLED, MOST_ROUNDS = 2e-3, 20  # the relative change at which the deviations count as found


class Solution(NamedTuple):
    vector: Array
    diagonal: Array  # the penalty's, with the precisions that are best there
    value: float
    gradient: Array


class RandomEffects:
    """What that adds to an objective, for each unit of weight, as the function of a `Penalty`."""

    def __init__(
        self, objective: Objective, total: float, spans: list[slice], start: Array, shares: Array
    ) -> None:
        """`objective` may be on a sample of the `total` weight. `spans` are columns of levels."""
        self.objective, self.total = objective, total
        self.directions = np.ones((1, 1))
        if len(shares) > 2:  # the first, which moves all logits alike, changes nothing
            self.directions = np.linalg.eigh(np.diag(shares) - np.outer(shares, shares))[1].T[1:]
        self.precisions = self._by_column(objective.penalty.diagonal) * total
        rows, effects = objective.rows, self._by_column(start)
        curvatures = rows.sum(partial(_curvatures, effects, self.directions)) * total / rows.total
        posterior = curvatures + self.precisions[:-1, :1]
        self.first_deviations = np.where(posterior > 0, posterior, 1) ** -0.5
        freedom = curvatures * self.first_deviations**2
        self.spans = [span for span in spans if freedom[span].sum() > MATTERS * total**0.5]
        self.shrinkage = sum(freedom[span].sum() for span in self.spans) / total
        self._latest: Solution | None = None

    def _by_column(self, vector: Array) -> Array:
        return vector.reshape(self.objective.rows.shape[1] + 1, -1)

    def at(self, vector: Array) -> Solution:
        if not (self._latest and np.array_equal(self._latest.vector, vector)):
            self._latest = self._solve(vector)
        return self._latest

    def _solve(self, vector: Array) -> Solution:
        """The deviations and the precisions, by turns."""
        rows, effects = self.objective.rows, self._by_column(vector)
        better = np.zeros((len(effects) - 1, len(self.spans), len(self.directions)))
        for i, span in enumerate(self.spans):
            better[span, i] = self.first_deviations[span]
        precisions, cells = self.precisions.copy(), better[0].size + effects.shape[1]
        for _ in range(MOST_ROUNDS):
            deviations, better = better, np.zeros_like(better)
            of_piece = partial(_added_loss, effects, deviations, self.directions)
            loss, gradient, slopes = rows.sum(partial(in_pieces, of_piece, cells))
            for i, span in enumerate(self.spans):
                curvatures = self.total / rows.total * slopes[span, i].clip(0) / deviations[span, i]
                squares, most = np.sum(effects[span] ** 2), self.precisions[span][0, 0]
                precisions[span] = best = _best_precision(curvatures, squares, most)
                # A wide deviation raises its own curvature, so a whole step would overshoot.
                own, target = deviations[span, i], (curvatures + best) ** -0.5
                damping = 1 + NODE * own * curvatures * target**2 / 2
                better[span, i] = own * (target / own) ** (1 / damping)
            if np.allclose(better, deviations, SETTLED, 0):
                break
        shares = (precisions[:-1, :1, None] * deviations**2)[deviations > 0]
        added = (precisions - self.precisions).ravel() / self.total
        priors = np.sum(added * vector**2) + np.sum(shares - np.log(shares) - 1) / self.total
        value, gradient = loss / rows.total + priors / 2, gradient.ravel() / rows.total
        return Solution(vector, precisions.ravel() / self.total, value, gradient + added * vector)

    def value(self, vector: Array) -> float:
        return self.at(vector).value

    def gradient(self, vector: Array) -> Array:
        return self.at(vector).gradient

    def product(self, vector: Array, directions: Array) -> Array:
        return np.zeros_like(directions)


def _best_precision(curvatures: Array, squares: float, most: float) -> float:
    """MacKay's condition. The fit's own precision, which knows the correlations, is the most."""

    def excess(precision: float) -> float:
        return precision * squares - np.sum(curvatures / (curvatures + precision))

    least = WEAKEST * LEVEL_SCALE**2
    if not excess(most) > 0:
        return most
    return brentq(excess, least, most) if excess(least) < 0 else min(least, most)


def _curvatures(effects: Array, directions: Array, block: Batch) -> Array:
    """For each column of 0 and 1, the sum of its rows' curvature along each direction."""
    p = probabilities(block.x, effects)
    h = (p @ (directions**2).T - (p @ directions.T) ** 2) * block.weights[:, None]
    return matrix(block.x).transposed_times(h).clip(0)


def _added_loss(
    effects: Array, deviations: Array, directions: Array, block: Batch
) -> tuple[float, Array, Array]:
    """The sum of `E[loss] - loss`, and its slopes by the coefficients and by the deviations."""
    x, weights = matrix(block.x), NODE_WEIGHT * block.weights[:, None]
    z = x.times(effects[:-1]) + effects[-1]
    reaches = NODE * x.times(deviations.reshape(len(deviations), -1))
    (here, p), by_reach = _loss_and_slope(z), np.empty_like(reaches)
    added, by_logit = np.zeros_like(here), np.zeros_like(z)
    for i, reach in enumerate(reaches.T):
        direction = directions[i % len(directions)]
        move = reach[:, None] * direction
        (above, p_above), (below, p_below) = _loss_and_slope(z + move), _loss_and_slope(z - move)
        added += above + below - 2 * here
        by_logit += p_above + p_below - 2 * p
        by_reach[:, i] = (p_above - p_below) @ direction
    by_logit *= weights
    gradient = np.vstack([x.transposed_times(by_logit), by_logit.sum(axis=0)])
    slopes = x.transposed_times(NODE * weights * by_reach).reshape(deviations.shape)
    return float(np.sum(weights * added)), gradient, slopes


def _loss_and_slope(z: Array) -> tuple[Array, Array]:
    """Without the label's part, which is linear in z and so has the same mean."""
    if z.shape[1] == 1:
        loss = binary_cross_entropy(z, np.zeros(1))
    else:
        loss = (cross_entropy(z, np.zeros(1)) + z.max(axis=1))[:, None]
    return loss, np.exp(z - loss)
