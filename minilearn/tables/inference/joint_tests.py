"""Tests that several coefficients are all 0."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from minilearn.engine.checks import Array

RANK = 1e-10  # of the largest eigenvalue, below which one is rounding


class Test(NamedTuple):
    chi2: float = np.nan
    df: float = np.nan
    p_value: float = np.nan


def wald_test(estimates: Array, covariance: Array, clusters: float) -> Test:
    errors = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / errors / errors[:, None])
    if not values[0] > RANK * values[-1]:
        return Test()
    return _test(np.sum((estimates / errors @ vectors) ** 2 / values), len(values), clusters)


def penalised_test(
    estimates: Array,
    posterior: Array,
    precisions: Array,
    sandwich: Array | None,
    clusters: float,
) -> Test:
    """A variance-component score test. `precisions` are the prior's, and 0 where there is none.

    The learned strength has seen the labels, so it is taken out again, which leaves the scores and
    their information. They are weighed under a strength that depends on the information alone.
    """
    is_penalised = precisions > 0
    units = np.sqrt(np.where(is_penalised, precisions, 1 / posterior.diagonal()))
    inverse = np.linalg.inv(posterior * units * units[:, None])
    scores, information = inverse @ (estimates * units), inverse - np.diag(is_penalised * 1.0)
    own = (posterior * units * units[:, None])[np.ix_(is_penalised, is_penalised)]
    strength = _typical(1 / np.linalg.eigvalsh(own) - 1)
    weights = np.linalg.inv(information + np.diag(is_penalised * strength))
    if sandwich is not None:  # without the prior's part in it
        spread = inverse @ (sandwich * units * units[:, None]) @ inverse
        information = spread - np.diag(is_penalised * 1.0)
    product = weights @ information
    return _scaled(
        scores @ weights @ scores, product.trace(), np.sum(product * product.T), clusters
    )


def many_levels_test(estimates: Array, variances: Array, precisions: Array) -> Test:
    """The same test for so many levels that their correlations are left out."""
    scores = estimates / variances / np.sqrt(precisions)
    information = np.maximum(1 / (variances * precisions) - 1, 0)
    weights = 1 / (information + _typical(information))
    shares = weights * information
    return _scaled(weights @ scores**2, shares.sum(), shares @ shares, np.inf)


def _typical(information: Array) -> float:
    return float(information @ information / max(information.sum(), RANK) + RANK)


def _scaled(statistic: float, mean: float, squares: float, clusters: float) -> Test:
    """Satterthwaite's chi-squared for a sum of them, from the sums of its weights and squares."""
    if not (mean > 0 and squares > 0):
        return Test()
    return _test(statistic * mean / squares, mean**2 / squares, clusters)


def _test(chi2: float, df: float, clusters: float) -> Test:
    """With finitely many clusters, by Hotelling's distribution: for one coefficient, Student's."""
    if clusters == np.inf:
        return Test(float(chi2), float(df), float(chdtrc(df, chi2)))
    if (left := clusters - df) < 1:
        return Test()
    return Test(float(chi2), float(df), float(fdtrc(df, left, chi2 / df * left / (clusters - 1))))
