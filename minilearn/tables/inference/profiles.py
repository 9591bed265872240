"""Tests and intervals from the profile of the penalised likelihood, after Heinze and Schemper.

The likelihood of a separating term is far from quadratic, so Wald's test has little power and its
interval is misplaced. The rows are gone by the time a user chooses `alpha`, so the profile is
stored at a few points and interpolated, as R's `confint` does for a GLM.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from minilearn.engine import Array, NotFiniteError, budgets
from minilearn.solvers import Minimum
from minilearn.tables.inference.joint_tests import Test, chi2_test
from minilearn.tables.inference.random_effects import VARIATIONAL_TOL
from minilearn.tables.inference.unshrunk import Likelihood

TOL = 1e-6  # in log-likelihood, for each fit along the profile
# The profile is measured in steps of this size in its signed root, as far as a 99.9% interval.
ROOT_STEP, LAST_ROOT, MAX_POINTS = 0.7, 3.3, 15
# A profile repeats the fit about a dozen times, and a fit that took many steps needs both more and
# slower repeats. So the cost of all profiles is judged by their number, times the multiplications
# of a step, times the square of the steps. Within this limit they take up to several seconds.
MAX_PROFILE_WORK = 10**11


@dataclass
class Profile:
    """One coefficient's value as a function of the signed root of the likelihood-ratio statistic.

    That root has a standard normal distribution, so an interval's ends are at normal quantiles.
    """

    roots: Array  # in rising order
    values: Array
    slopes: Array  # of the value by the root
    p_value: float

    @staticmethod
    def of(model: Likelihood, combination: Array) -> Profile:
        """For the coefficient `combination @ parameters`."""
        points = [point for side in (-1, 1) for point in _one_side(model, combination, side)]
        roots, values, slopes = np.array(sorted(points)).T
        # Fritsch and Carlson's limit on the slopes keeps the spline from overshooting.
        secants = np.pad(np.diff(values) / np.diff(roots), 1, "edge")
        slopes = np.minimum(slopes, 3 * np.minimum(secants[:-1], secants[1:]))
        p_value = likelihood_ratio_test(model, combination[None]).p_value
        return Profile(roots, values, slopes, p_value)

    def value_at(self, root: float) -> float:
        """Past the last point the log-likelihood continues straight, which is conservative."""
        inside = np.clip(root, self.roots[0], self.roots[-1])
        spline = CubicHermiteSpline(self.roots, self.values, self.slopes)
        beyond = (root**2 - inside**2) / (2 * inside) if root != inside else 0
        return float(spline(inside) + beyond * spline(inside, 1))


def profiles_of(model: Likelihood, terms: dict[int, Any]) -> dict[int, list[Profile]]:
    """For each term, a profile of each row of its sparse matrix, unless that takes too long."""
    unpenalised = np.sum(model.posterior.free & (model.posterior.penalty.diagonal == 0))
    work = model.rows.shape[0] * unpenalised**2 + model.posterior.dense_size**3
    # Python's overhead counts too, and a step beside a random effect takes several passes.
    work += budgets.CHEAP_WORK * (4 if model.means else 1)
    work *= len(model.maximum.values) ** 2 * sum(rows.shape[0] for rows in terms.values())
    profiles: dict[int, list[Profile]] = {}
    if work <= MAX_PROFILE_WORK:
        with suppress(NotFiniteError, np.linalg.LinAlgError):  # a failure is slow, so stop at one
            for term, rows in terms.items():
                profiles[term] = [Profile.of(model, row) for row in rows.toarray()]
    return profiles


def _one_side(model: Likelihood, combination: Array, side: int) -> list[tuple[float, float, float]]:
    """The (root, value, slope) of points below the estimate if `side` is -1, or above it if 1."""
    found, root, estimate = model.maximum, 0.0, combination @ model.maximum.refined
    distance = ROOT_STEP * np.sqrt(model.posterior.variances(combination[None])[0])
    points: list[tuple[float, float, float]] = []
    for _ in range(MAX_POINTS):
        value = estimate + side * distance
        found = _maximum_at(model, combination[None], np.array([value]), found)
        previous, root = root, np.sqrt(_statistic(model, found))
        if root > previous + LAST_ROOT:  # so large a jump shows that the constrained fit has failed
            break
        # At a constrained maximum, the gradient is `combination` times the profile's own slope.
        normal = found.hessian.solve(combination)
        rise = side * model.rows.total * (normal @ found.gradient) / (normal @ combination)
        slope = root / rise if rise > 0 and root > 0 else np.inf
        # If the profile has another peak, an interval ends at its outermost crossing.
        points = [point for point in points if 0 < abs(point[0]) < root]
        points.append((side * root, value, slope))
        if root > LAST_ROOT:
            return points
        distance += min(ROOT_STEP * slope, 2 * distance)
    raise NotFiniteError("The profile could not be followed.")


def likelihood_ratio_test(model: Likelihood, combinations: Array) -> Test:
    """The penalised likelihood-ratio test that `combinations @ parameters` is 0."""
    found = _maximum_at(model, combinations, np.zeros(len(combinations)), model.maximum)
    return chi2_test(_statistic(model, found), len(combinations))


def _maximum_at(model: Likelihood, constraints: Array, values: Array, near: Minimum) -> Minimum:
    """The maximum under `constraints @ parameters == values`, starting from a nearby maximum."""
    hessian = model.posterior_at(near.vector)
    normals = hessian.solve(constraints.T)
    shortfall = values - constraints @ near.vector
    start = near.vector + normals @ np.linalg.solve(constraints @ normals, shortfall)
    tol = VARIATIONAL_TOL if model.variational else TOL
    return model.maximise(start, hessian, tol, constraints)


def _statistic(model: Likelihood, found: Minimum) -> float:
    """Twice the penalised log-likelihood that a constraint costs."""
    best, constrained = (fit.value - fit.decrement for fit in (model.maximum, found))
    return max(2 * model.rows.total * (constrained - best), 0)
