"""Strengths that maximise the evidence: the marginal likelihood, in its Laplace approximation.

Without a group's prior, the data would give the group's coefficients the scores g and the
curvatures h, in a basis where they are independent. The log of the evidence for the strength s is
then `sum(g² / (h + s) - log(1 + h / s)) / 2`, relative to coefficients that are held at 0.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from minilearn.engine import Array
from minilearn.solvers import Minimum
from minilearn.tables.fitting.priors.prior import SHARED, Priors

# Separable rows would drive a strength towards 0, so no prior is wider than 2.5 in log-odds.
WEAKEST = 1 / 2.5**2
STRONGEST = 100  # times the number of rows, which holds a group at 0 for all purposes
GRID_SPACING = 0.25  # of the log strengths that are tried; a parabola interpolates between them
FEW_ROWS = 50  # with fewer, the shared strength has a hyperprior
MAX_CORRELATED = 200  # in a larger group, the coefficients are treated as independent


def evidence(scores: Array, curvatures: Array, strengths: Array) -> Array:
    """The log evidence for each strength, summed over the last axis of scores and curvatures."""
    g, h, s = scores[..., None], curvatures[..., None], strengths
    return (g * g / (h + s) - np.log1p(h / s)).sum(axis=-2) / 2


def log_strengths(total: float) -> Array:
    """The grid of log strengths for rows with this total weight."""
    return np.arange(np.log(WEAKEST), np.log(STRONGEST * max(total, 1)), GRID_SPACING)


def best_strength(scores: Array, curvatures: Array, total: float) -> float:
    """The strength with the most evidence, or the strongest if the data says nothing."""
    grid = log_strengths(total)
    values = evidence(scores, curvatures, np.exp(grid))
    return float(np.exp(peak(grid, values) if values.any() else grid[-1]))


def peak(x: Array, values: Array) -> float:
    """The x at the top of the parabola through the greatest value and its two neighbours."""
    i = int(values.argmax())
    if not (0 < i < len(values) - 1 and np.isfinite(values[i - 1 : i + 2]).all()):
        return float(x[i])
    (x0, x1, x2), (y0, y1, y2) = x[i - 1 : i + 2].tolist(), values[i - 1 : i + 2].tolist()
    rise, fall = (y1 - y0) / (x1 - x0), (y2 - y1) / (x2 - x1)
    return (x0 + x1) / 2 + (x2 - x0) / 2 * rise / (rise - fall)


def improved_strengths(priors: Priors, groups: list[int], minimum: Minimum) -> tuple[Array, float]:
    """Each group's best strength given the others', and the log evidence that they gain in all.

    On few rows the evidence is mostly noise, so there the shared prior's standard deviation has a
    half-Cauchy hyperprior, as in Gelman (2006). Its scale is √2 over the number of columns, since
    each column is another chance to fit noise.
    """
    strengths, gain, grid = priors.strengths.copy(), 0.0, log_strengths(priors.total)
    for group, means, variances in _posteriors(priors, groups, minimum):
        curvatures = np.maximum(1 / variances - strengths[group], 0)
        tried = np.append(np.exp(grid), strengths[group])
        values = evidence(means / variances, curvatures, tried)
        if group == SHARED and priors.total < FEW_ROWS:
            values -= np.log1p(priors.unit_variance_strength**2 / 2 / tried)
        strengths[group] = np.exp(peak(grid, values[:-1]) if values.any() else grid[-1])
        gain += values.max() - values[-1]
    return strengths, gain


def _posteriors(
    priors: Priors, groups: list[int], minimum: Minimum
) -> Iterator[tuple[int, Array, Array]]:
    """For each group, the posterior means and variances of its standardised coefficients.

    They are in the basis of the covariance's eigenvectors, in which they are independent.
    """
    posterior, all_scales = minimum.hessian, priors.per_entry(priors.scales)
    for group in groups:
        entries = priors.entries(group)
        entries = entries[posterior.free[entries]]
        scales = all_scales[entries]
        means = minimum.refined[entries] * scales
        if len(entries) > MAX_CORRELATED:
            variances = posterior.variances(entries) * scales**2
        elif len(entries):
            covariance = posterior.covariance(entries) * np.outer(scales, scales)
            variances, basis = np.linalg.eigh(covariance)
            means = means @ basis
        else:
            continue
        yield group, means[variances > 0], variances[variances > 0]
