"""Firth's estimate: the maximum of `log-likelihood + log(det(information)) / 2`.

That penalty, Jeffreys' prior, removes the leading term of maximum likelihood's bias, and keeps the
estimate finite where the classes are separated. The information is that of the unpenalised terms.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import MOST_BLOCK_CELLS
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch
from minilearn.nn.primitives import sigmoid, softmax
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import has_cheap_hessian

# Steps are measured by the most that they change any row's log-odds. The last one is still taken,
# so the error that is left is far smaller than these: TIGHT where steps are cheap, or else LOOSE.
TIGHT, LOOSE = 1e-6, 1e-2
LONGEST_STEP = 5.0  # beyond it, the curvature says nothing
NEGLIGIBLE = 1e-11  # a gain in log-likelihood, where separated rows would move for ever
MOST_STEPS, MEMORY = 100, 8
# Maximum likelihood is finite if a Newton step changes all log-odds by less than 1: the linearised
# residuals then keep their signs and solve the score equations. Half of that leaves a margin.
FINITE = 0.5
MOST_SEPARATING_STEPS = 12
DRIFT = 0.05  # in log-odds for a standard deviation: a coefficient that keeps moving by this much


class Optimum(NamedTuple):
    vector: Array
    curvature: LinearCurvature
    log_likelihood: float
    is_converged: bool
    leverage: float = 0.0  # the greatest, among the rows on which the curvature was measured


@dataclass
class Likelihood:
    """A linear objective in which only some entries are free, and some of those unpenalised."""

    objective: Objective
    measured: Objective  # the same, perhaps on a sample, for the curvature
    free: Array
    known: LinearCurvature  # one whose Hessian may save measuring another

    def curvature(self, vector: Array) -> LinearCurvature:
        known = self.known
        if known.objective.rows is self.measured.rows and np.array_equal(known.vector, vector):
            return under(self.measured, known, self.free)
        return LinearCurvature(self.measured, vector, self.free, known.most_formed)

    def maximise(self, vector: Array, is_firth: bool) -> Optimum:
        """Fisher scoring, with BFGS updates for the curvature of Firth's penalty."""
        total, pairs = self.objective.rows.total, list[tuple[Array, Array]]()
        tolerance = TIGHT if has_cheap_hessian(self.objective) else LOOSE
        step = last = np.zeros(len(vector))
        for _ in range(MOST_STEPS):
            curvature, leverage = self.curvature(vector), 0.0
            loss, slope = self.objective.mean_loss(self.objective, vector, True)
            gradient = self.objective.penalty.add_gradient(vector, slope)
            if is_firth:
                adjustment, leverage = _jeffreys(curvature)
                gradient = gradient - adjustment / total
            gradient = gradient * self.free
            if step @ gradient > -2 * (step @ last) > 0:  # far past the lowest point on the line
                vector, step = vector - step / 2, step / 2
                continue
            if is_firth and step @ (gradient - last) > 0:
                pairs = [*pairs[1 - MEMORY :], (step, gradient - last)]
            step, last = -_updated_solve(curvature, pairs, gradient), gradient
            if not np.isfinite(length := self.length(step)):
                break
            if length < tolerance or -total * step @ gradient < NEGLIGIBLE:
                loss += (slope - gradient / 2) @ step
                return Optimum(vector + step, curvature, -total * loss, True, leverage)
            step = step * min(1, LONGEST_STEP / length)
            vector = vector + step
        return Optimum(vector, curvature, np.nan, False)

    def separating(self, optimum: Optimum, scales: Array) -> Array:
        """The entries that maximum likelihood would send to infinity, by Newton's steps to it."""
        vector, curvature, last = optimum.curvature.vector, optimum.curvature, 0.0
        for _ in range(MOST_SEPARATING_STEPS):
            step = -curvature.solve(self.objective.slope_at(vector)[1] * self.free)
            if not FINITE <= self.length(step) < np.inf:
                return np.zeros(len(vector), bool)
            drift = step * scales
            if np.abs(drift - last).max() < DRIFT / 2:
                break
            vector, last = vector + step, drift
            curvature = self.curvature(vector)
        return np.abs(drift) > DRIFT

    def length(self, step: Array) -> float:
        rows = self.measured.rows
        return float(
            np.max(rows.sum(partial(_largest_change, step.reshape(rows.shape[1] + 1, -1))))
        )


def under(objective: Objective, curvature: LinearCurvature, free: Array) -> LinearCurvature:
    """The same Hessian of the loss, with this objective's penalty and over these entries."""
    is_same = np.array_equal(objective.penalty.diagonal, curvature.penalty.diagonal)
    other = copy.copy(curvature)
    other.objective, other.penalty = objective, objective.penalty
    return other if is_same and np.array_equal(free, other.free) else other.restricted(free)


def probabilities(x: Array, coefficients: Array) -> Array:
    z = matrix(x).times(coefficients[:-1]) + coefficients[-1]
    return sigmoid(z) if z.shape[1] == 1 else softmax(z)


def _largest_change(step: Array, block: Batch) -> list[float]:
    change = (matrix(block.x).times(step[:-1]) + step[-1])[block.weights > 0]
    sizes = np.abs(change) if step.shape[1] == 1 else np.ptp(change, axis=1)
    return [sizes.max(initial=0)]


def _updated_solve(
    curvature: LinearCurvature, pairs: list[tuple[Array, Array]], gradient: Array
) -> Array:
    """The inverse curvature times the gradient, after a BFGS update for each (step, change)."""
    if not pairs:
        return curvature.solve(gradient)
    step, change = pairs[-1]
    share = step @ gradient / (step @ change)
    solved = _updated_solve(curvature, pairs[:-1], gradient - share * change)
    return solved + (share - change @ solved / (step @ change)) * step


def _jeffreys(curvature: LinearCurvature) -> tuple[Array, float]:
    """The gradient of `log(det(information)) / 2`, and the greatest leverage of a row."""
    objective = curvature.objective
    unpenalised = under(objective, curvature, curvature.free & (curvature.penalty.diagonal == 0))
    unpenalised.objective = objective.replace(rows=None, mean_loss=None)  # it goes to the workers
    gradient, leverages = objective.rows.sum(partial(_jeffreys_of_block, unpenalised))
    return gradient.ravel() / objective.rows.total / 2, max(leverages) / objective.rows.total


def _jeffreys_of_block(curvature: LinearCurvature, block: Batch) -> tuple[Array, list[float]]:
    """With Q the covariance of a row's logits and h their curvature, the slopes of tr(Q h)."""
    coefficients = curvature.vector.reshape(block.x.shape[1] + 1, -1)
    p, weights = probabilities(block.x, coefficients), block.weights[:, None]
    size = max(1, MOST_BLOCK_CELLS // (len(curvature.root) * p.shape[1]))
    parts = (block.take(slice(start, start + size)) for start in range(0, len(p), size))
    q = np.concatenate([curvature.logit_covariances(part) for part in parts])
    if p.shape[1] == 1:
        leverages = weights * q[:, 0] * p * (1 - p)
        slopes = leverages * (1 - 2 * p)
    else:  # the variance of each logit about their mean under p
        qp = np.einsum("nab,nb->na", q, p)
        spreads = np.einsum("naa->na", q) - 2 * qp + np.sum(p * qp, axis=1, keepdims=True)
        leverages = np.sum(weights * p * spreads, axis=1, keepdims=True)
        slopes = p * (weights * spreads - leverages)
    gradient = np.vstack([matrix(block.x).transposed_times(slopes), slopes.sum(axis=0)])
    return gradient, [float(leverages.max())]
