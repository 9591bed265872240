"""Strengths with the least loss in approximate leave-one-out, after Rad and Maleki (2020).

One Newton step takes a row out of the fit. With g and h the derivatives of the row's loss by its
logits, and Q the posterior covariance of those logits, they move by `(I - Q h)^-1 Q g`.

Q comes from the Hessian if that is formed. In a wider table it comes from the kernel of the rows if
they are few, and otherwise from one random probe, which is too rough on few rows.
"""

from __future__ import annotations

from bisect import bisect
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from minilearn.engine import Array, Batch, budgets, map_and_add, matrix
from minilearn.solvers import Posterior
from minilearn.tables.fitting import logistic
from minilearn.tables.fitting.evidence import MAX_ROUNDS, peak
from minilearn.tables.fitting.prior import SHARED, Search

# The searches. Steps are in the log of the strength.
LOO_MARGIN = 0.2  # the log-likelihood that each unit of a move from the first choice must gain
MIN_LOO_GAIN = 0.02  # the fraction of the loss that a strength must promise to save, to be fitted
L2_STEP, L1_STEP = np.log([4, 1.4])
MAX_EXTRAPOLATION = 3  # beyond the strengths that were fitted, in multiples of their range
PROHIBITIVE_L1 = 1e75  # keeps every coefficient at 0, and has a finite square

# Wide tables.
MAX_KERNEL_LOGITS = 500  # the joint covariance of this many logits costs less than a fit does
FLAT_PRIOR = 1e6  # times a typical variance, stands in for the prior of an unpenalised coefficient
# Of conjugate gradients, for a Newton step and for the probe, whose result has the squared error.
STEP_ACCURACY, PROBE_ACCURACY = 0.2, 0.05
PROBE_SEED = 0x9E3779B9  # an unusual one, since labels drawn from the same seed would equal it
MAX_LOG_FACTOR = 30  # between a row's prior variance and its variance given the other rows


class LeftOut(NamedTuple):
    """A fit, and the logits that each row of a sample would get from a fit without that row."""

    vector: Array
    logits: Array
    correction: float  # by how much the sample understates the training loss of all rows


class LeaveOneOut:
    """Chooses the shared strengths of a search.

    If the weights are counts, a row that is left out loses one count. Any other row leaves whole.
    So does every row of a wide table, where its remaining counts would give its label away.
    """

    def __init__(self, search: Search, weight_kind: str) -> None:
        self.search, self.has_counts = search, weight_kind == "counts"
        sample = search.objective.rows.sample(search.plan.max_sample_size)
        self.rows = sample.batch.block()
        self.weights = self.rows.weights * search.priors.total / sample.total

    def fit(self) -> LeftOut:
        """Fit under the search's current priors, and leave out each row in turn."""
        minimum, rows, priors = self.search.converge(), self.rows, self.search.priors
        z = logistic.logits(rows.x, self.search.coefficients)
        correction = self.search.summed_loss - self.weights @ logistic.log_losses(z, rows.y)
        # A wide fit is rough, and its moves magnify any error in g. So take one more Newton step,
        # unless that could cross the lasso's kinks.
        vector, posterior = minimum.vector, minimum.hessian
        if not (posterior.is_formed or priors.l1):
            vector = vector - posterior.solve(minimum.gradient * posterior.free, STEP_ACCURACY)
            z = logistic.logits(rows.x, vector.reshape(-1, priors.outputs))
        g = logistic.residuals(logistic.link(z), rows.y)
        # Leverages stay below 1 only if h is taken where Q was measured, which may be a step away.
        p = logistic.probabilities(rows.x, posterior.vector.reshape(-1, priors.outputs))
        if posterior.is_formed:
            leaving = np.minimum(rows.weights, 1) if self.has_counts else rows.weights
            moves = _moves_by_hessian(posterior, rows, p, g, leaving)
        elif p.size <= MAX_KERNEL_LOGITS and len(p) == self.search.objective.rows.shape[0]:
            moves = _moves_by_kernel(posterior, rows, p, g, rows.weights / priors.total)
        else:
            moves = _variances_by_probe(posterior, rows, p, rows.weights / priors.total) * g
        return LeftOut(vector, z + moves, correction)

    def loss(self, fit: LeftOut) -> float:
        """The leave-one-out loss, summed over all rows."""
        loss = self.weights @ logistic.log_losses(fit.logits, self.rows.y) + fit.correction
        return np.inf if np.isnan(loss) else float(loss)

    def choose_l2(self) -> None:
        """Fit at the strength with the least predicted loss, until that promises little."""
        search, priors = self.search, self.search.priors
        preferred = np.log(priors.strengths[SHARED])
        fits: dict[float, LeftOut] = {}  # by the log of the strength

        def move(at: float) -> None:
            priors.strengths[SHARED] = np.exp(at)
            if len(fits) > 1:
                search.apply_priors()
                guesses = _predicted(fits, at).vector, search.objective.vector()
                search.objective.move_to(min(guesses, key=search.objective.value_at))

        def loss(at: float) -> float:
            return self.loss(_predicted(fits, at)) + LOO_MARGIN * abs(at - preferred)

        start = min(preferred, np.log(priors.unit_variance_strength))
        move(start)
        fits[start], best = self.fit(), start - L2_STEP
        for _ in range(MAX_ROUNDS):
            move(best)
            fits[best] = self.fit()
            reach = MAX_EXTRAPOLATION * (max(fits) - min(fits))
            bounds = min(fits) - reach, max(fits) + reach
            found = minimize_scalar(loss, bounds=bounds, options={"xatol": L2_STEP / 4})
            best, nearest = found.x, min(fits, key=lambda at: abs(at - found.x))
            gain = loss(nearest) - found.fun
            if abs(best - nearest) < L2_STEP / 2 or not gain > MIN_LOO_GAIN * found.fun:
                break
        move(best if gain > LOO_MARGIN else nearest)

    def choose_l1(self) -> None:
        """Start at the least strength that keeps all shared coefficients at 0.

        Lower the strength until the loss stops improving.
        """
        search, priors = self.search, self.search.priors
        priors.l1 = PROHIBITIVE_L1
        vector, priors.l1 = search.converge().vector, 0
        search.apply_priors()
        slopes = search.objective.slope_at(vector)[1] / priors.per_entry(priors.l1_scales, bias=1)
        strongest = np.abs(slopes[priors.entries(SHARED)]).max(initial=0) or 1
        strengths, losses = strongest / np.exp(L1_STEP * np.arange(MAX_ROUNDS)), []
        for steps, strength in enumerate(strengths):
            priors.l1 = strength
            losses.append(self.loss(self.fit()) + LOO_MARGIN * L1_STEP * steps)
            if losses[-1] > min(losses):
                break
        priors.l1 = peak(strengths, -np.array(losses))


def _predicted(fits: dict[float, LeftOut], at: float) -> LeftOut:
    """The fit at this log strength, on the line through the fits around it or else the nearest two.

    The optimum and the left-out logits both run nearly straight in the log of the strength.
    """
    fitted = sorted(fits)
    i = min(max(bisect(fitted, at), 1), len(fitted) - 1)
    low, high = fitted[i - 1], fitted[i]
    fraction = (at - low) / (high - low)
    ends: Any = zip(fits[low], fits[high])
    return LeftOut(*(a + fraction * (b - a) for a, b in ends))


def _moves(q: Array, p: Array, g: Array) -> Array:
    """`(I - Q h)^-1 Q g` for each row."""
    remaining = np.eye(p.shape[1]) - q @ logistic.curvatures(p)
    return np.linalg.solve(remaining, q @ g[:, :, None])[:, :, 0]


def _moves_by_hessian(
    posterior: Posterior, rows: Batch, p: Array, g: Array, leaving: Array
) -> Array:
    def moves_of(part: Array) -> list[Array]:
        q = posterior.row_covariances(rows.take(part).x) * leaving[part, None, None]
        return [_moves(q, p[part], g[part])]

    count = p.size * posterior.dense_size // budgets.MAX_BLOCK_CELLS + 1
    return np.vstack(map_and_add(moves_of, np.array_split(np.arange(len(p)), count)))


def _moves_by_kernel(
    posterior: Posterior, rows: Batch, p: Array, g: Array, fractions: Array
) -> Array:
    """Each row's Q is a diagonal block of `(I + K h)^-1 K`, where h includes the rows' weights.

    K is the covariance of all the rows' logits under the prior.
    """
    (count, outputs), fractions = p.shape, fractions[:, None, None]
    x = matrix(rows.x).minus(matrix(rows.x).offsets())
    transposed = x.T if isinstance(x, np.ndarray) else matrix(x).sparse().T.tocsr()
    kernels = matrix(transposed).gram(_prior_variances(posterior, outputs))
    kernels += FLAT_PRIOR * kernels.diagonal(0, 1, 2).mean()  # the biases' part
    prior = np.einsum("aij,ab->iajb", kernels, np.eye(outputs)).reshape(p.size, -1)
    product = np.einsum("aij,jab->iajb", kernels, logistic.curvatures(p) * fractions)
    covariance = np.linalg.solve(np.eye(p.size) + product.reshape(prior.shape), prior)
    q = np.einsum("iaib->iab", covariance.reshape(count, outputs, count, outputs))
    return _moves(q * fractions, p, g)


def _variances_by_probe(posterior: Posterior, rows: Batch, p: Array, fractions: Array) -> Array:
    """The variances of each row's logits given the other rows, times its fraction of the weight.

    They are taken to be the prior variances times one factor: the one at which the rows' leverages
    add up to Hutchinson's estimate of their sum. Both sides of that equation are measured on the
    same random signs, so that most of their noise cancels.
    """
    x, outputs = matrix(rows.x), p.shape[1]
    variances = _prior_variances(posterior, outputs)
    means = x.transposed_times(rows.weights[:, None]) / rows.weights.sum()
    squares = matrix(x.squared()).times(variances) - 2 * x.times(means * variances)
    prior = np.maximum(squares + np.sum(means**2 * variances, axis=0), 0) * fractions[:, None]
    # One output is treated as two classes, each with half of its variance.
    by_class, p = (prior, p) if outputs > 1 else (prior / 2, np.hstack([p, 1 - p]))

    signs = np.sqrt(p) * np.random.default_rng(PROBE_SEED).choice([-1.0, 1.0], p.shape[::-1]).T
    noise = signs - p * signs.sum(axis=1, keepdims=True)  # its covariance is h
    weighted = noise[:, :outputs] * np.sqrt(fractions)[:, None]
    probe = np.append(x.transposed_times(weighted), weighted.sum(axis=0)) * posterior.free
    measured = probe @ posterior.solve(probe, PROBE_ACCURACY)

    @cache
    def log_ratio(log_factor: float) -> float:
        # This is `noiseᵀ (V^-1 + h)^-1 noise` for a diagonal V, by the Sherman-Morrison formula.
        shrinkage = 1 / (1 + np.exp(log_factor) * by_class * p)
        solved = np.exp(log_factor) * by_class * shrinkage * noise
        coupling = np.sum(solved * p, axis=1) ** 2 / np.sum(shrinkage * p, axis=1)
        return float(np.log((np.sum(solved * noise) + coupling.sum()) / measured))

    low, high = -MAX_LOG_FACTOR, MAX_LOG_FACTOR
    if not log_ratio(low) < 0 < log_ratio(high):
        return prior
    return prior * np.exp(brentq(log_ratio, low, high, xtol=PROBE_ACCURACY**2))


def _prior_variances(posterior: Posterior, outputs: int) -> Array:
    """The weights' prior variances: a column for each output, or one if all outputs agree."""
    ridge, flat = posterior.penalty.diagonal, FLAT_PRIOR * posterior.diagonal_inverse
    variances = np.divide(posterior.free, ridge, flat, where=ridge > 0).reshape(-1, outputs)[:-1]
    return variances[:, :1] if (variances == variances[:, :1]).all() else variances
