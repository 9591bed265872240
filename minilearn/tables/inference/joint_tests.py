"""Tests that several coefficients are all 0.

`error_df` is the degrees of freedom with which their covariance was estimated, or infinity.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from minilearn.engine import Array
from minilearn.tables.fitting.aliasing import GRAM_TOL

# Information below this multiple of the prior's precision is rounding, as when the other terms
# already account for every level of a random effect.
INFORMATION_TOL = 1e-4


class Test(NamedTuple):
    chi2: float = np.nan
    df: float = np.nan
    p_value: float = np.nan


def chi2_test(chi2: float, df: float, error_df: float = np.inf) -> Test:
    """With finite `error_df` it is Hotelling's test, which for one coefficient is Student's."""
    if error_df == np.inf:
        return Test(float(chi2), float(df), float(chdtrc(df, chi2)))
    if (remaining := error_df - df + 1) < 1:
        return Test()
    p_value = fdtrc(df, remaining, chi2 / df * remaining / error_df)
    return Test(float(chi2), float(df), float(p_value))


def wald_test(estimates: Array, covariance: Array, error_df: float) -> Test:
    errors = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / errors / errors[:, None])
    if not values[0] > GRAM_TOL * values[-1]:
        return Test()
    return chi2_test(np.sum((estimates / errors @ vectors) ** 2 / values), len(values), error_df)


def penalised_test(
    estimates: Array, posterior: Array, precisions: Array, sandwich: Array | None, error_df: float
) -> Test:
    """A variance-component score test. `precisions` are the prior's, and 0 where there is none.

    The prior's strength was learned from the labels, so it is removed again, which leaves the
    scores and their information. They are weighted under a strength that ignores the labels.
    """
    is_penalised = precisions > 0
    units = np.sqrt(np.where(is_penalised, precisions, 1 / posterior.diagonal()))
    posterior, prior = posterior * units * units[:, None], np.diag(is_penalised * 1.0)
    inverse = np.linalg.inv(posterior)
    scores, information = inverse @ (estimates * units), inverse - prior
    eigenvalues = np.linalg.eigvalsh(posterior[np.ix_(is_penalised, is_penalised)])
    weights = np.linalg.inv(information + prior * _typical(1 / eigenvalues - 1))
    if sandwich is not None:
        information = inverse @ (sandwich * units * units[:, None]) @ inverse - prior
    product = weights @ information
    statistic = scores @ weights @ scores
    return _satterthwaite(statistic, product.trace(), np.sum(product * product.T), error_df)


def many_levels_test(estimates: Array, variances: Array, precisions: Array) -> Test:
    """`penalised_test` for so many levels that their correlations are ignored."""
    scores = estimates / variances / np.sqrt(precisions)
    information = np.maximum(1 / (variances * precisions) - 1, 0)
    weights = 1 / (information + _typical(information))
    fractions = weights * information
    return _satterthwaite(weights @ scores**2, fractions.sum(), fractions @ fractions, np.inf)


def _typical(information: Array) -> float:
    """The mean information of the directions, each weighted by its information."""
    mean = information @ information / max(information.sum(), INFORMATION_TOL)
    return float(max(mean, INFORMATION_TOL))


def _satterthwaite(statistic: float, mean: float, squares: float, error_df: float) -> Test:
    """A weighted sum of chi-squares as one, from the sums of the weights and of their squares."""
    if not (mean > INFORMATION_TOL**0.5 and squares > 0):
        return Test()
    return chi2_test(statistic * mean / squares, mean**2 / squares, error_df)
