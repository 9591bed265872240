"""Strengths that maximise the evidence: the marginal likelihood, in its Laplace approximation.

Without a group's prior, the data would give the group's coefficients the scores g and the
curvatures h, in a basis where they are independent. The log of the evidence for the strength s is
then `sum(g² / (h + s) - log(1 + h / s)) / 2`, relative to coefficients that are held at 0.
"""

from __future__ import annotations

import numpy as np

from minilearn.engine import Array
from minilearn.solvers import Minimum
from minilearn.tables.fitting.prior import SHARED, Priors, Search

# Separable rows would drive a strength towards 0, so no prior is wider than 2.5 in log-odds.
WEAKEST = 1 / 2.5**2
STRONGEST = 100  # times the number of rows, which holds a group at 0 for all purposes
GRID_SPACING = 0.25  # of the log strengths that are tried; a parabola interpolates between them
FEW_ROWS = 50  # with fewer, the shared strength has a hyperprior
MAX_CORRELATED = 200  # in a larger group, the coefficients are treated as independent
MAX_ROUNDS = 30  # of any search for a strength
# In log-likelihood: a gain of one standard error, which is not worth more work, and a gain that a
# column of noise seldom gives.
NEGLIGIBLE_GAIN, CLEAR_GAIN = 0.5, 5
# Leave-one-out takes over if the degrees of freedom exceed this fraction of the summed loss. Below
# that, a better strength gains little.
MIN_DF_FRACTION = 0.1


def evidence(scores: Array, curvatures: Array, strengths: Array) -> Array:
    """The log evidence for each of the strengths, summed over all the coefficients."""
    g, h, s = scores.reshape(-1, 1), curvatures.reshape(-1, 1), strengths
    return (g * g / (h + s) - np.log1p(h / s)).sum(axis=0) / 2


def strength_grid(total: float) -> Array:
    """The strengths to try for rows with this total weight. The strongest is first, to win ties."""
    return np.exp(np.arange(np.log(WEAKEST), np.log(STRONGEST * max(total, 1)), GRID_SPACING))[::-1]


def peak(strengths: Array, values: Array) -> float:
    """The strength at the top of the parabola through the greatest value and its two neighbours.

    The strengths are evenly spaced in their logarithm.
    """
    i = int(values.argmax())
    if not (0 < i < len(values) - 1 and np.isfinite(values[i - 1 : i + 2]).all()):
        return float(strengths[i])
    rise, fall = np.diff(values[i - 1 : i + 2])
    return float(strengths[i] * (strengths[i + 1] / strengths[i]) ** (rise / (rise - fall) - 1 / 2))


def maximise_evidence(search: Search) -> bool:
    """Fit the model and improve the learned strengths by turns, until that gains little.

    The evidence over-penalises wide and nearly separable tables. Returns whether the shared
    strength was therefore left unfinished, for leave-one-out to settle.
    """
    priors, is_moving = search.priors, search.priors.is_learned.copy()
    damping, last_step = np.ones(len(is_moving)), np.zeros(len(is_moving))
    for rounds in range(MAX_ROUNDS):
        minimum = search.converge()
        # The evidence needs the shared terms' covariance, which a wide table does not give.
        is_wide = SHARED in priors.groups[minimum.hessian.diagonal_only // priors.outputs]
        if is_wide or (rounds and _overfits(search)):
            is_moving[SHARED] = False
        step, gain = np.zeros(len(is_moving)), np.zeros(len(is_moving))
        for group in np.flatnonzero(is_moving).tolist():
            best, gain[group] = _improved_strength(priors, group, minimum)
            step[group] = np.log(best / priors.strengths[group])
        damping[step * last_step < -(last_step**2) / 2] /= 2  # groups that swing back and forth
        last_step = damping * step
        priors.strengths *= np.exp(last_step)
        if gain @ damping < NEGLIGIBLE_GAIN:
            break
    return priors.is_learned[SHARED] and (not is_moving[SHARED] or _overfits(search))


def _overfits(search: Search) -> bool:
    """Whether the shared terms have signal, and many degrees of freedom for the summed loss."""
    priors, is_shared = search.priors, search.priors.groups == SHARED
    # Where the evidence is greatest, this sum equals the degrees of freedom (MacKay, 1992).
    df = priors.precisions[is_shared] @ np.sum(search.coefficients[:-1][is_shared] ** 2, axis=1)
    has_signal = (
        search.null_loss - search.summed_loss > CLEAR_GAIN
    )  # few rows often separate by chance
    return bool(has_signal and df > MIN_DF_FRACTION * search.summed_loss)


def _improved_strength(priors: Priors, group: int, minimum: Minimum) -> tuple[float, float]:
    """A group's best strength given the other groups', and the log evidence that it gains.

    On few rows the evidence is mostly noise, so there the shared prior's standard deviation has a
    half-Cauchy hyperprior, as in Gelman (2006). Its scale is √2 over the number of columns, since
    each column is another chance to fit noise.
    """
    posterior, entries = minimum.hessian, priors.entries(group)
    entries = entries[posterior.free[entries]]
    scales = priors.scales[entries // priors.outputs]
    # The posterior of the standardised coefficients, in a basis where they are independent.
    means = minimum.refined[entries] * scales
    if 0 < len(entries) <= MAX_CORRELATED:
        variances, basis = np.linalg.eigh(posterior.covariance(entries) * np.outer(scales, scales))
        means = means @ basis
    else:
        variances = posterior.variances(entries) * scales**2
    means, precisions = means[variances > 0], 1 / variances[variances > 0]

    strength = priors.strengths[group]
    tried = np.append(strength_grid(priors.total), strength)
    values = evidence(means * precisions, np.maximum(precisions - strength, 0), tried)
    if group == SHARED and priors.total < FEW_ROWS:
        values -= np.log1p(priors.unit_variance_strength**2 / 2 / tried)
    return peak(tried[:-1], values[:-1]), values.max() - values[-1]
