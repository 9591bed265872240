"""The strength of the penalty, chosen by maximising the marginal likelihood.

At that maximum, each group of coefficients has strength = effective degrees of freedom / squared
norm (MacKay's rule). All linear terms form one group, and each curve's ramps one more.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilearn.arrays import Array
from minilearn.objective.objective import Objective
from minilearn.optim import inverse
from minilearn.optim.problem import Problem
from minilearn.tables.encoding import Terms
from minilearn.tables.inference import Quadratic

# Separable rows would drive a strength towards 0, so the prior is never wider than 2.5 in log-odds.
WEAKEST = 1 / 2.5**2


class Penalty:
    """Strengths on the scale of the summed loss: each is the precision of a normal prior."""

    def __init__(self, terms: Terms, scales: Array, total: float, l2: float | None) -> None:
        self.total = total
        self.units = np.where(scales > 0, scales, 1) ** 2  # standardises a coefficient
        curves = np.where(terms.is_ramp, terms.source, -1)
        self.group = np.unique(np.append(curves, -1), return_inverse=True)[1][:-1]
        self.strengths = np.full(self.group.max(initial=0) + 1, 10.0)
        self.strengths[0] = 1.0 if l2 is None else l2 * total
        self.is_free = np.arange(len(self.strengths)) >= (l2 is not None)
        self.pinned = np.zeros(len(self.group), bool)  # redundant terms, which any penalty zeroes

    @property
    def precision(self) -> Array:
        """For each term, and 0 for the intercept."""
        strengths = np.where(self.pinned, self.total, self.strengths[self.group])
        return np.append(strengths * self.units, 0)

    def apply(self, objective: Objective) -> None:
        weight = objective.layout.parameters[0]
        weight.penalty, objective.l2 = self.precision[:-1, None] / self.total, 1.0

    def _by_group(self, values: Array) -> Array:
        per_term = values.reshape(len(self.group) + 1, -1).sum(axis=1)[:-1]
        return np.bincount(self.group, per_term, len(self.strengths))

    def _rule(self, freedom: Array, point: Array) -> Array:
        size = point.size // len(self.precision)
        norms = self._by_group(np.repeat(np.append(self.units, 0), size) * point**2)
        with np.errstate(all="ignore"):
            best = np.where((freedom > 0) & (norms > 0), freedom / norms, np.inf)
        return np.where(self.is_free, np.clip(best, WEAKEST, 100 * self.total), self.strengths)

    def improve(self, quadratic: Quadratic) -> None:
        """Repeat the rule on the quadratic, which needs no pass over the rows."""

        def rule() -> Array:
            point, root = quadratic.minimum(self.precision)
            variances = np.einsum("ij,ij->i", root, root)
            freedom = self._by_group(1 - np.repeat(self.precision, quadratic.free) * variances)
            return self._rule(freedom, point)

        lowest = np.maximum(self.strengths / 100, WEAKEST)  # the quadratic holds only so far
        if len(lowest) == 1:
            self._settle(rule, lowest[0], 1e-4, lambda: None)
            return
        for _ in range(10):
            before = self.strengths
            self.strengths = np.where(self.is_free, np.maximum(rule(), lowest), before)
            if np.allclose(self.strengths, before, rtol=1e-4, atol=0):
                break

    def search_without_hessian(self, objective: Objective, fit: Callable[[], None]) -> None:
        """The same rule for many terms. One random probe estimates the degrees of freedom."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], objective.layout.size)
        units = Problem(objective).units

        def rule() -> Array:
            vector, probe = objective.vector(), signs * np.sqrt(objective.layout.penalty)
            guess = inverse.diagonal_inverse(objective, units)
            solved = inverse.conjugate_gradients(objective, vector, probe, guess, 1e-3)
            return self._rule(np.array([np.count_nonzero(probe) - probe @ solved]), vector)

        def refit() -> None:
            self.apply(objective)
            fit()

        self._settle(rule, WEAKEST, 0.01, refit)

    def _settle(
        self, rule: Callable[[], Array], lowest: float, tol: float, moved: Callable[[], None]
    ) -> None:
        """Move a lone strength to where `rule` leaves it, within the share `tol`."""
        last = None
        for _ in range(15):
            here = np.log(self.strengths[0])
            step = np.log(rule()[0]) - here
            if abs(step) < tol:
                return
            # The rule alone creeps, so go to where the secant says that its step would be 0.
            slope = (step - last[1]) / (here - last[0]) if last else -1
            last = here, step
            jump = np.clip(step / max(-slope, 0.05), -2.5, 2.5)
            self.strengths[0] = np.clip(np.exp(here + jump), lowest, 100 * self.total)
            if np.isclose(np.log(self.strengths[0]), here):
                return
            moved()
