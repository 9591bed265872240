"""Random effects: columns with so many levels that the levels' effects keep a normal prior.

Merely penalising the levels would take each level's effect as known. With few rows in a level, that
makes all other estimates too small. So the effects are integrated out by the Gaussian variational
approximation: each is normal about its coefficient, with the deviation s that minimises

    E[loss] - loss + (precision * s² - log(precision * s²) - 1) / 2

The prior's precision is chosen along with s. The expectation is by Gauss-Hermite quadrature, for
one column and one direction of the logits at a time.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.optimize import brentq

from minilearn.engine import Array, Batch, in_pieces, matrix
from minilearn.objective import Objective
from minilearn.tables.fitting.logistic import class_probabilities, logits
from minilearn.tables.inference.mundlak import WEAKEST_PRECISION, AddedTerm

NODE, NODE_WEIGHT = 3**0.5, 1 / 6  # of the two outer points in the Gauss-Hermite rule of three
# In log-likelihood. The rounds that find the deviations stop at a tenth of this, which leaves noise
# in the term's value, so the fit cannot go further.
VARIATIONAL_TOL, MAX_ROUNDS = 0.01, 20


def negligible_df(rows: float) -> float:
    """The most degrees of freedom whose bias on the other effects can be ignored.

    That bias is a fraction of about df / rows: here, a tenth of a strong effect's standard error.
    """
    return 0.2 * rows**0.5


class VariationalTerm(AddedTerm):
    """What integrating the random effects out adds to the mean objective."""

    def __init__(
        self, objective: Objective, total: float, spans: list[slice], start: Array, fractions: Array
    ) -> None:
        """The objective's rows may be a sample of the `total`. `fractions` are the classes'.

        Of `spans`, it keeps the random effects that would visibly bias the other estimates.
        """
        rows, prior = objective.rows, objective.penalty
        self.rows, self.total, self.prior = rows, total, prior
        self.directions = np.array([[0.0, 1.0]])  # in which a level moves the classes' logits
        if len(fractions) > 2:  # the first eigenvector moves all logits alike, to no effect
            covariance = np.diag(fractions) - np.outer(fractions, fractions)
            self.directions = np.linalg.eigh(covariance)[1].T[1:]
        self.precisions: Array = prior.diagonal.reshape(start.shape) * total
        curvatures = rows.sum(partial(_curvatures, start, self.directions)) * total / rows.total
        posterior = curvatures + self.precisions[:-1, :1]
        deviations = np.where(posterior > 0, posterior, 1) ** -0.5
        df = curvatures * deviations**2
        self.spans = [span for span in spans if df[span].sum() > negligible_df(total)]
        # By column, random effect and direction. Each solution starts from the previous one.
        self.deviations: Array = np.zeros((len(deviations), len(self.spans), len(self.directions)))
        for i, span in enumerate(self.spans):
            self.deviations[span, i] = deviations[span]

    def evaluate(self, vector: Array) -> None:
        """Update the deviations and the priors' precisions in turn. The best give the `ridge`."""
        rows, precisions, updated = self.rows, self.precisions.copy(), self.deviations
        coefficients, cells = vector.reshape(precisions.shape), updated[0].size + len(precisions[0])
        # The part of each level's effect that its means do not explain.
        pull = self.prior.product(vector, vector[:, None]).reshape(precisions.shape)
        unexplained = self.total * pull / np.where(precisions > 0, precisions, 1)
        for _ in range(MAX_ROUNDS):
            deviations, updated = updated, np.zeros_like(updated)
            of_rows = partial(_added_loss, coefficients, deviations, self.directions)
            loss, gradient, slopes = rows.sum(partial(in_pieces, of_rows, cells))
            for i, span in enumerate(self.spans):
                current, squares = deviations[span, i], np.sum((coefficients * unexplained)[span])
                curvatures = self.total / rows.total * slopes[span, i].clip(0) / current
                precision = _best_precision(curvatures, squares, self.precisions[span.start, 0])
                precisions[span] = precision
                # A wide deviation raises its own curvature, so a whole step would overshoot.
                target = (curvatures + precision) ** -0.5
                damping = 1 + NODE * current * curvatures * target**2 / 2
                updated[span, i] = current * (target / current) ** (1 / damping)
            changes = np.log(updated[deviations > 0] / deviations[deviations > 0])
            if changes @ changes < VARIATIONAL_TOL / 10:
                self.deviations = updated
                break
        ratios = (precisions[:-1, :1, None] * deviations**2)[deviations > 0]
        added = ((precisions - self.precisions) * unexplained).ravel() / self.total
        priors = added @ vector + np.sum(ratios - np.log(ratios) - 1) / self.total
        self.value, self.ridge = loss / rows.total + priors / 2, precisions.ravel() / self.total
        self.gradient = gradient.ravel() / rows.total + added


def _best_precision(curvatures: Array, squares: float, largest: float) -> float:
    """Solve MacKay's condition: precision * sum of squared effects = effective degrees of freedom.

    The condition ignores the uncertainty of the other coefficients, which overstates the precision.
    The classifier's own precision allows for that uncertainty, so it is the upper limit.
    """

    def excess(precision: float) -> float:
        return precision * squares - np.sum(curvatures / (curvatures + precision))

    if not excess(largest) > 0:
        return largest
    smallest = min(WEAKEST_PRECISION, largest)
    return brentq(excess, smallest, largest) if excess(smallest) < 0 else smallest


def _curvatures(coefficients: Array, directions: Array, block: Batch) -> Array:
    """For each indicator column, the loss's curvature along each direction, summed over rows."""
    p = class_probabilities(logits(block.x, coefficients))
    curvatures = (p @ (directions**2).T - (p @ directions.T) ** 2) * block.weights[:, None]
    return matrix(block.x).transposed_times(curvatures).clip(0)


def _added_loss(
    coefficients: Array, deviations: Array, directions: Array, block: Batch
) -> tuple[float, Array, Array]:
    """The sum of `E[loss] - loss`, and its gradients by the coefficients and by the deviations.

    Moving the logits by m adds `log(sum(p * exp(m)))` to the loss, and a part that is linear in m,
    which cancels between the two outer points. Arrays by class are (classes, rows), for speed.
    """
    x, weights = matrix(block.x), NODE_WEIGHT * block.weights
    p = class_probabilities(logits(block.x, coefficients)).T.copy()
    distances = NODE * x.times(deviations.reshape(len(deviations), -1))
    added, by_logit, by_distance = 0.0, np.zeros_like(p), np.empty_like(distances)
    for i, distance in enumerate(distances.T):
        direction = directions[i % len(directions)]
        factors = np.exp(np.outer(direction, distance))
        above, below = p * factors, p / factors
        sum_above, sum_below = above.sum(axis=0), below.sum(axis=0)
        above, below = above / sum_above, below / sum_below
        added += weights @ np.log(sum_above * sum_below)
        by_logit += above + below - 2 * p
        by_distance[:, i] = NODE * weights * (direction @ (above - below))
    by_logit = (by_logit[-coefficients.shape[1] :] * weights).T
    gradient = np.vstack([x.transposed_times(by_logit), by_logit.sum(axis=0)])
    return added, gradient, x.transposed_times(by_distance).reshape(deviations.shape)
