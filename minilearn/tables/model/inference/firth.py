"""Firth's estimate: the maximum of `log-likelihood + log(det(information)) / 2`.

That penalty, Jeffreys' prior, removes the leading term of maximum likelihood's bias, and keeps the
estimate finite where the classes are separated. The information is that of the unpenalised terms.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import BLOCK_CELLS
from minilearn.data.matrix import GRAM_ROWS, matrix
from minilearn.data.rows import Batch, BatchFunction
from minilearn.data.threads import add
from minilearn.nn.primitives import sigmoid, softmax
from minilearn.objective.curvature.base import two_loop
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.penalty import Penalty
from minilearn.objective.sampling import has_cheap_hessian

# A step's length is the most that it changes any row's log-odds. The tolerance for the last one
# grows from TIGHT to LOOSE with the multiplications in a Hessian, which reach it at DEAR_WORK. That
# step is still taken, so the error that is left is far smaller.
TIGHT, LOOSE, DEAR_WORK = 1e-6, 0.1, 2 * 10**9
# The curvature says nothing beyond this length. It grows while steps fall short, as they do if an
# outlying row, whose log-odds no longer matter, sets their length.
REACH, GROWTH = 5.0, 1.5
# Separated rows and rounding never come to rest. So a gain in log-likelihood that has stopped
# falling quickly ends the search too, once it is this small: a thousandth of a standard error.
NEGLIGIBLE, SLOW = 1e-6, 3
DAMPING = 1.0  # a precision: Firth's penalty then moves an empty cell's log-odds by 2 in a step
MOST_STEPS, MOST_DEAR_STEPS, MEMORY = 100, 40, 8
# Maximum likelihood is finite if a Newton step's length is below 1: the linearised residuals then
# keep their signs and solve the score equations. This leaves a margin for an older Hessian.
FINITE = 0.25
MOST_SEPARATING_STEPS = 12
DRIFT = 0.05  # in log-odds for a standard deviation: a coefficient that keeps moving by this much
NOT_COMPUTED = "not computed for so many terms"


class NoEstimate(Exception):
    """Its message says why."""


class Optimum(NamedTuple):
    vector: Array
    curvature: LinearCurvature
    log_likelihood: float
    is_converged: bool
    leverage: float = 0.0  # the greatest, among the rows on which the curvature was measured


class QuasiNewton:
    """Steps from a curvature, with a BFGS update for each recent step and change of gradient."""

    def __init__(self, size: int) -> None:
        self.step = self.gradient = np.zeros(size)
        self.pairs: list[tuple[Array, Array]] = []

    def has_overshot(self, gradient: Array) -> bool:
        """Whether the last step ended far past the lowest point on its line."""
        return bool(self.step @ gradient > -2 * (self.step @ self.gradient) > 0)

    def next_step(self, curvature: LinearCurvature, gradient: Array, learns: bool) -> Array:
        if learns and self.step @ (change := gradient - self.gradient) > 0:
            self.pairs = [*self.pairs[1 - MEMORY :], (self.step, change)]
        self.step, self.gradient = -two_loop(curvature.solve, self.pairs, gradient), gradient
        return self.step


@dataclass
class Likelihood:
    """A linear objective in which only some entries are free, and some of those unpenalised."""

    objective: Objective
    measured: Objective  # the same, perhaps on a sample, for the curvature
    free: Array
    known: LinearCurvature  # one whose Hessian may save measuring another
    scales: Array  # of the unpenalised entries, as for a prior

    def curvature(self, vector: Array) -> LinearCurvature:
        if self._is_at(self.known, vector):
            return under(self.measured, self.known, self.free)
        if not (curvature := LinearCurvature(self.measured, vector, self.free)).is_formed:
            raise NoEstimate(NOT_COMPUTED)
        return curvature

    def _is_at(self, curvature: LinearCurvature, vector: Array) -> bool:
        is_here = np.array_equal(curvature.vector, vector)
        return is_here and curvature.objective.rows is self.measured.rows

    @property
    def _unpenalised(self) -> Array:
        return self.free & (self.objective.penalty.diagonal == 0)

    def _information(self, vector: Array, curvature: LinearCurvature) -> LinearCurvature:
        """The curvature of the unpenalised entries alone."""
        free = self._unpenalised
        if self._is_at(curvature, vector):
            return under(self.measured, curvature, free)
        by_column = free.reshape(self.objective.rows.shape[1] + 1, -1)
        size = by_column.any(axis=1).sum() * by_column.shape[1]
        return LinearCurvature(self.measured, vector, free, size)

    def maximise(self, vector: Array, is_firth: bool) -> Optimum:
        """Fisher scoring, with BFGS updates for the curvature of Firth's penalty.

        A dear Hessian that is mostly of penalised terms is kept, and measured again at the end.
        """
        objective, total = self.objective, self.objective.rows.total
        work = objective.rows.shape[0] * int(self.free.sum()) ** 2
        tolerance = np.clip(LOOSE * work / DEAR_WORK, TIGHT, LOOSE)
        is_dear = not has_cheap_hessian(objective)
        is_kept = is_dear and 2 * self._unpenalised.sum() < self.free.sum()
        is_known = is_kept and len(self.known.vector) == len(vector)
        curvature = self._known() if is_known else self.curvature(vector)
        solver, reach = QuasiNewton(len(vector)), REACH
        leverage, length, gain = 0.0, 0.0, np.inf
        for _ in range(MOST_DEAR_STEPS if is_dear else MOST_STEPS):
            if not ((is_kept and length < REACH) or self._is_at(curvature, vector)):
                curvature = self.curvature(vector)
            loss, slope = objective.mean_loss(objective, vector, True)
            gradient = objective.penalty.add_gradient(vector, slope)
            if is_firth:
                adjustment, leverage = _jeffreys(self._information(vector, curvature))
                gradient = gradient - adjustment / total
            gradient = gradient * self.free
            if solver.has_overshot(gradient):
                solver.step, reach = solver.step / 2, REACH
                vector = vector - solver.step
                continue
            step = solver.next_step(curvature, gradient, learns=is_firth or is_kept)
            if not (length := self.length(step)) < reach and is_dear:
                step, solver.pairs = -self._damped(curvature).solve(gradient), []
                length = self.length(step)
            if not np.isfinite(length):
                break
            last_gain, gain = gain, -total * step @ gradient
            step = solver.step = step * reach / max(length, reach)
            reach = reach * GROWTH if length > reach else REACH
            vector = vector + step
            if length < tolerance or last_gain / SLOW <= gain < max(NEGLIGIBLE, tolerance**2):
                loss += (slope - gradient / 2) @ step
                if is_kept and not self._is_near(curvature, vector, tolerance):
                    curvature = self.curvature(vector)
                return Optimum(vector, curvature, -total * loss, True, leverage)
        return Optimum(vector, curvature, np.nan, False)

    def _damped(self, curvature: LinearCurvature) -> LinearCurvature:
        """Levenberg and Marquardt's: a class that a rare level lacks asks for an endless step."""
        diagonal = (
            self.objective.penalty.diagonal + DAMPING * self.scales**2 / self.objective.rows.total
        )
        return under(
            curvature.objective.replace(own_penalty=Penalty(diagonal)), curvature, self.free
        )

    def _known(self) -> LinearCurvature:
        rows = self.known.objective.rows
        return under(self.objective.replace(rows=rows), self.known, self.free)

    def _is_near(self, curvature: LinearCurvature, vector: Array, tolerance: float) -> bool:
        has_rows = curvature.objective.rows is self.measured.rows
        return has_rows and self.length(vector - curvature.vector) < tolerance

    def separating(self, optimum: Optimum) -> Array:
        """The entries that maximum likelihood would send to infinity, by taking steps to it."""
        vector, curvature, last = optimum.curvature.vector, optimum.curvature, 0.0
        solver, is_kept = QuasiNewton(len(vector)), not has_cheap_hessian(self.objective)
        for _ in range(MOST_SEPARATING_STEPS):
            gradient = self.objective.slope_at(vector)[1] * self.free
            step = solver.next_step(curvature, gradient, learns=is_kept)
            if not FINITE <= self.length(step) < np.inf:
                return np.zeros(len(vector), bool)
            drift = step * self.scales
            if np.abs(drift - last).max() < DRIFT / 2:
                break
            vector, last = vector + step, drift
            curvature = curvature if is_kept else self.curvature(vector)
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


def _jeffreys(curvature: LinearCurvature) -> tuple[Array, float]:
    """The gradient of `log(det(information)) / 2`, and the greatest leverage of a row."""
    rows = curvature.objective.rows
    entries = np.arange(len(curvature.vector)).reshape(rows.shape[1] + 1, -1)
    columns = np.flatnonzero(curvature.free[entries].any(axis=1))
    root = np.zeros((entries[columns].size, len(curvature.root)))
    root[curvature.free[entries[columns].ravel()]] = curvature.root
    covariance, offsets = root @ root.T / rows.total, curvature.offsets[columns[:-1]]
    given = curvature.vector[entries], columns[:-1], offsets, covariance
    of_piece = partial(_jeffreys_of_rows, *given)
    gradient, leverages = rows.sum(partial(in_pieces, of_piece, len(covariance)))
    return gradient.ravel() / 2, max(leverages)


def in_pieces(function: BatchFunction, width: int, block: Batch) -> Any:
    """The sum of a function that needs this many cells for each row."""
    size = max(GRAM_ROWS, BLOCK_CELLS // width)
    starts = range(0, len(block.y), size)
    return reduce(
        add, (function(block.block(slice(i, min(i + size, len(block.y))))) for i in starts)
    )


def _jeffreys_of_rows(
    coefficients: Array, columns: Array, offsets: Array, covariance: Array, block: Batch
) -> tuple[Array, list[float]]:
    """With Q the covariance of a row's logits and h their curvature, the slopes of tr(Q h)."""
    p, weights = probabilities(block.x, coefficients), block.weights[:, None]
    chosen = matrix(matrix(block.x).columns(columns))
    chosen = matrix(chosen.minus(offsets)) if offsets.any() else chosen
    x = np.column_stack([chosen.dense(), np.ones(len(p))])
    (rows, size), k = x.shape, p.shape[1]
    own = (covariance[a::k, a::k] for a in range(k))
    q = np.column_stack([np.einsum("ni,ni->n", chosen.times(v[:-1]) + v[-1], x) for v in own])
    if k == 1:
        leverages = weights * q * p * (1 - p)
        slopes = leverages * (1 - 2 * p)
    else:  # the variance of each logit about their mean under p
        spread = (x[:, :, None] * p[:, None, :]).reshape(rows, -1) @ covariance
        qp = np.einsum("ni,nia->na", x, spread.reshape(rows, size, k))
        variances = q - 2 * qp + np.sum(p * qp, axis=1, keepdims=True)
        leverages = np.sum(weights * p * variances, axis=1, keepdims=True)
        slopes = p * (weights * variances - leverages)
    gradient = np.vstack([matrix(block.x).transposed_times(slopes), slopes.sum(axis=0)])
    return gradient, [float(leverages.max())]
