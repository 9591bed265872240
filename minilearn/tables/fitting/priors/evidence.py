"""Strengths that maximise the marginal likelihood, in its Laplace approximation.

Without a group's own prior, the data would give its coefficients the scores g and the curvatures h,
in a basis where they are independent. The evidence for the strength s is then
`sum(g² / (h + s) - log(1 + h / s)) / 2`, which is 0 for coefficients that are held at 0.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from minilearn.engine.checks import Array
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.tables.fitting.priors.prior import Priors

# Separable rows would drive a strength towards 0, so no prior is wider than 2.5 in log-odds. At
# the strongest, a prior outweighs all the rows this many times over.
WEAKEST, STRONGEST = 1 / 2.5**2, 100
SPACING = 0.25  # of the grid of log strengths, between whose points a parabola finds the best
MOST_ROTATED = 200  # in a larger group, correlations between the coefficients are left out


def evidence(scores: Array, curvatures: Array, strengths: Array) -> Array:
    """For each strength. The last axis of the other two is summed over."""
    g, h, s = scores[..., None], curvatures[..., None], strengths
    return (g * g / (h + s) - np.log1p(h / s)).sum(axis=-2) / 2


def log_strengths(total: float) -> Array:
    return np.arange(np.log(WEAKEST), np.log(STRONGEST * max(total, 1)), SPACING)


def best_strength(scores: Array, curvatures: Array, total: float) -> float:
    grid = log_strengths(total)
    values = evidence(scores, curvatures, np.exp(grid))
    return float(np.exp(peak(grid, values) if values.any() else grid[-1]))


def peak(places: Array, values: Array) -> float:
    """The top of the parabola through the greatest value and its two neighbours."""
    i = int(values.argmax())
    if not (0 < i < len(values) - 1 and np.isfinite(values[i - 1 : i + 2]).all()):
        return float(places[i])
    steps = np.diff(places[i - 1 : i + 2])
    rise, fall = np.diff(values[i - 1 : i + 2]) / steps
    return float(places[i] - steps[0] / 2 + steps.mean() * rise / (rise - fall))


def improved_strengths(
    priors: Priors, groups: list[int], curvature: LinearCurvature, optimum: Array
) -> tuple[Array, float]:
    """Each group's strength at its best, given the others, and the evidence that they all gain."""
    strengths, gain = priors.strengths.copy(), 0.0
    for group, means, variances in _posteriors(priors, groups, curvature, optimum):
        scores, curvatures = means / variances, np.maximum(1 / variances - strengths[group], 0)
        best = best_strength(scores, curvatures, priors.total)
        gain += float(np.diff(evidence(scores, curvatures, np.array([strengths[group], best])))[0])
        strengths[group] = best
    return strengths, gain


def _posteriors(
    priors: Priors, groups: list[int], curvature: LinearCurvature, optimum: Array
) -> Iterator[tuple[int, Array, Array]]:
    """For each group, the means and variances of its standardised coefficients."""
    scales = priors.per_entry(priors.scales)
    entries = {group: priors.entries(group) for group in groups}
    entries = {group: own[curvature.free[own]] for group, own in entries.items()}
    small = {group: own for group, own in entries.items() if 0 < len(own) <= MOST_ROTATED}
    for (group, own), inverse in zip(small.items(), curvature.inverse_blocks([*small.values()])):
        covariance = inverse * np.outer(scales[own], scales[own]) / priors.total
        variances, basis = np.linalg.eigh(covariance)
        is_known = variances > 0
        yield group, ((optimum * scales)[own] @ basis)[is_known], variances[is_known]
    for group, own in entries.items():
        if len(own) > MOST_ROTATED:
            variances = curvature.inverse_diagonal(own) * scales[own] ** 2 / priors.total
            yield group, (optimum * scales)[own][variances > 0], variances[variances > 0]
