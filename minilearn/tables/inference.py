"""The likelihood near its optimum, as a quadratic: what standard errors and penalties come from."""

from __future__ import annotations

import numpy as np
from scipy.linalg import helmert

from minilearn.arrays import Array
from minilearn.objective.curvature import linear_hessian
from minilearn.objective.objective import Objective
from minilearn.optim.inverse import inverse_root
from minilearn.optim.problem import Problem


class Quadratic:
    """The summed loss, without the penalty, around the model's parameters.

    Adding one number to every class's weight changes nothing. So with k classes, `point` has
    k - 1 entries for each term, along orthonormal directions that sum to zero. The last term is
    the intercept.
    """

    def __init__(self, objective: Objective, may_sample: bool = False) -> None:
        problem, vector = Problem(objective), objective.vector()
        (reader,), n = problem.features.readers, objective.rows.total
        sample = problem.sample if may_sample else None
        hessian = linear_hessian((sample or problem).objective, problem.features, vector)
        value, gradient = objective.slope_at(vector)
        penalty = objective.l2 * objective.layout.penalty
        hessian.flat[:: len(vector) + 1] -= penalty
        k = reader.outputs
        self.basis = helmert(k).T if k > 1 else np.ones((1, 1))
        self.terms, self.free = len(vector) // k, self.basis.shape[1]
        self.value = n * value
        self.point = self._reduce(vector)
        self.gradient = n * self._reduce(gradient - penalty * vector)
        self.hessian = n * self._reduce(self._reduce(hessian).T)

    def _reduce(self, array: Array) -> Array:
        reduced = array.reshape(*array.shape[:-1], self.terms, -1) @ self.basis
        return reduced.reshape(*array.shape[:-1], -1)

    def vector(self, point: Array) -> Array:
        """A point as the objective's vector."""
        return (point.reshape(self.terms, -1) @ self.basis.T).ravel()

    def minimum(self, precision: Array) -> tuple[Array, Array]:
        """The minimum under a penalty of this strength on each term, and its covariance's root."""
        precision = np.repeat(precision, self.free)
        root = inverse_root(self.hessian + np.diag(precision), damping=1e-15)
        return self.point - root @ ((self.gradient + precision * self.point) @ root), root

    def gain(self, precision: Array, point: Array) -> float:
        """By how much moving to that minimum lowers the penalised sum."""
        slope = self.gradient + np.repeat(precision, self.free) * self.point
        return float(slope @ (self.point - point) / 2)

    def contrasts(self, root: Array) -> Array:
        """A covariance root for log-odds against the first class: (classes - 1, terms, any)."""
        against_first = self.basis[1:] - self.basis[0] if len(self.basis) > 1 else self.basis
        return np.einsum("cf,tfp->ctp", against_first, root.reshape(self.terms, self.free, -1))

    def redundant(self, candidates: Array) -> Array:
        """Which candidate terms the intercept and the candidates before them already span."""
        order = [self.terms - 1, *np.flatnonzero(candidates)]
        gram = self.hessian[:: self.free, :: self.free][np.ix_(order, order)]
        found, factor = np.zeros(self.terms, bool), np.zeros_like(gram)
        for j, term in enumerate(order):  # a Cholesky factorisation that skips empty pivots
            left = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
            found[term] = not left[0] > 1e-13 * gram[j, j]
            factor[j:, j] = 0 if found[term] else left / np.sqrt(left[0])
        return found[:-1]
