"""Tests and intervals from the profile of the penalised likelihood, after Heinze and Schemper.

The likelihood of a separating term is far from quadratic, so Wald's test has little power and its
interval is misplaced. The rows are gone by the time a user chooses `alpha`, so the profile is
stored at a few points and interpolated, as R's `confint` does for a GLM.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from minilearn.engine import Array
from minilearn.solvers import Minimum
from minilearn.tables.inference.joint_tests import Test, chi2_test
from minilearn.tables.inference.unshrunk import Unshrunk

TOL = 1e-6  # in log-likelihood, for each fit along the profile
# The profile is measured in steps of this size in its signed root, as far as a 99.9% interval.
ROOT_STEP, LAST_ROOT, MAX_POINTS = 0.7, 3.3, 12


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
    def of(model: Unshrunk, combination: Array) -> Profile:
        """For the coefficient `combination @ parameters`."""
        constraint, peak = combination[None], model.maximum
        error = np.sqrt(model.posterior.variances(constraint)[0])
        points = []
        for side in (-1, 1):
            found, root, slope = peak, 0.0, error
            for _ in range(MAX_POINTS):
                value = combination @ found.refined + side * ROOT_STEP * slope
                found = _maximum_at(model, constraint, np.array([value]), found)
                last, root = root, np.sqrt(_statistic(model, found))
                # At a constrained maximum, the gradient is `combination` times the profile's slope.
                normal = found.hessian.solve(combination)
                rise = side * model.rows.total * (normal @ found.gradient) / (normal @ combination)
                if not (root > last and rise > 0):
                    raise np.linalg.LinAlgError("The profile has more than one peak.")
                points.append((side * root, value, slope := root / rise))
                if root > LAST_ROOT:
                    break
        roots, values, slopes = np.array(sorted(points)).T
        return Profile(roots, values, slopes, likelihood_ratio_test(model, constraint).p_value)

    def value_at(self, root: float) -> float:
        """Past the last point the log-likelihood continues straight, which is conservative."""
        inside = np.clip(root, self.roots[0], self.roots[-1])
        spline = CubicHermiteSpline(self.roots, self.values, self.slopes)
        beyond = (root**2 - inside**2) / (2 * inside) if root != inside else 0
        return float(spline(inside) + beyond * spline(inside, 1))


def likelihood_ratio_test(model: Unshrunk, combinations: Array) -> Test:
    """The penalised likelihood-ratio test that `combinations @ parameters` is 0."""
    found = _maximum_at(model, combinations, np.zeros(len(combinations)), model.maximum)
    return chi2_test(_statistic(model, found), len(combinations))


def _maximum_at(model: Unshrunk, constraints: Array, values: Array, near: Minimum) -> Minimum:
    """The maximum under `constraints @ parameters == values`, starting from a nearby maximum."""
    hessian = model.likelihood.posterior(near.vector)
    normals = hessian.solve(constraints.T)
    shortfall = values - constraints @ near.vector
    start = near.vector + normals @ np.linalg.solve(constraints @ normals, shortfall)
    return model.likelihood.maximise(start, hessian, TOL, constraints)


def _statistic(model: Unshrunk, found: Minimum) -> float:
    """Twice the penalised log-likelihood that a constraint costs."""
    best, constrained = (fit.value - fit.decrement for fit in (model.maximum, found))
    return max(2 * model.rows.total * (constrained - best), 0)
