"""Log-odds that only rise, or only fall, with a column, whatever the other columns hold.

The log-odds are piecewise linear in the column, and each piece's rise is linear in the
coefficients. Where a rise is a single coefficient, that coefficient gets a bound. Where a curve or
a pair has a part in it, each Newton step is a quadratic programme under those inequalities.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy.linalg import block_diag, solve_triangular
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine import Array, Penalty, listing
from minilearn.solvers import Point, minimize, unit_scales
from minilearn.tables.fitting.evidence import CLEAR_GAIN
from minilearn.tables.fitting.prior import Search
from minilearn.tables.reading.labels import Labels, check_two_classes
from minilearn.tables.terms.effects import MonotoneConstraints, spreads
from minilearn.tables.terms.encoding import Encoding

# The quadratic programme.
MIN_RISE = 1e-5  # in log-odds: each piece aims for this, so that rounding leaves no fall
RIDGE = 1e-11  # relative to the diagonal of the dual, which redundant inequalities make singular
MAX_CUTS = 2000  # rounds of adding the inequalities that are broken

MIN_KEPT_FRACTION = 0.5  # a constraint that leaves less of a clear effect is reported


def signs(monotone: Any, encoding: Encoding, labels: Labels, positive: Any) -> dict[int, float]:
    """For each column that `monotone` names, 1 if the logit of class 1 must rise, or else -1."""
    if monotone is None:
        return {}
    values = monotone.values() if isinstance(monotone, Mapping) else [None]
    if not all(isinstance(sign, Real) and sign in (-1, 0, 1) for sign in values):
        raise ValueError(
            "monotone must map columns to +1 (rising), -1 (falling) or 0 (free), as in "
            f"monotone={{'income': +1}}, not {monotone!r}."
        )
    asked = {encoding.find(name, "monotone"): sign for name, sign in monotone.items()}
    if not (asked := {column: sign for column, sign in asked.items() if sign}):
        return {}
    check_two_classes("monotone", len(labels.classes))
    if levels := [encoding.names[i] for i in asked if i in encoding.categories]:
        raise ValueError(
            f"monotone needs numbers or dates, but {levels[0]!r} has levels. If they have an "
            "order, replace them by numbers."
        )
    if positive is None and not labels.says_which_is_positive:
        first, second = labels.classes.tolist()
        raise ValueError(
            "monotone says how the positive class's probability changes, but the labels do not "
            f"show which class that is. Pass positive={first!r} or positive={second!r}."
        )
    direction = 1 if labels.number_of(positive) else -1
    return {i: asked[i] * direction for i in sorted(asked.keys() & encoding.used)}


class Monotone:
    """The constraints of one fit. Make it once the priors are chosen, and `enforce` it last.

    It first fits without the constraints, to learn what they take away. It then gives the priors
    their bounds, and restarts the search.
    """

    def __init__(self, search: Search, signs: dict[int, float]) -> None:
        self.search, self.encoding, self.signs = search, search.encoding, signs
        self.free_value, self.free_spreads = search.converge().value, self._spreads()
        self.constraints = [MonotoneConstraints(self.encoding, *item) for item in signs.items()]
        for column in self.constraints:
            for index, sign in column.bounds.items():
                search.priors.bounds[0 if sign > 0 else 1, index] = 0
        search.restart()
        self.is_involved = np.any([column.is_involved for column in self.constraints], axis=0)
        self.cuts = np.zeros((0, len(self.is_involved)))  # the inequalities that held the last step
        self.is_exact = True

    def enforce(self) -> bool:
        """Move the model to the best monotone one. Returns whether it had to move."""
        objective, vector = self.search.objective, self.search.objective.vector()
        if must_move := bool(len(self._broken(vector))):
            # Start where these columns have no effect, or none has. Every step stays monotone.
            vector[-1] += self.encoding.means @ (vector * self.is_involved)[:-1]
            start = min(vector * ~self.is_involved, 0 * vector, key=objective.value_at)
            plan = self.search.plan
            found = minimize(objective, start, plan, method="newton", direction=self._step)
            objective.move_to(found.vector)
            self.search.last_evaluated = self.search.coefficients
        self._warn()
        return must_move

    def _broken(self, vector: Array) -> Array:
        """The rows a of the inequalities `a @ vector >= 0` that fail, the worst of each piece."""
        rows = np.vstack([column.tightest(vector) for column in self.constraints])
        return rows[rows @ vector < 0]

    def _step(self, point: Point, inverse: Any) -> Array:
        """A proximal Newton step: to the minimum of the quadratic model under all constraints.

        A bound at 0 is one more inequality. So is the lasso's kink: the coefficient is charged as
        a positive one, and may break `coefficient >= 0` at a price of twice its penalty.
        """
        objective, penalty = self.search.objective, self.search.objective.penalty
        l1 = np.zeros(len(point.vector)) if penalty.l1 is None else penalty.l1
        lower, upper = penalty.bounds or (-np.inf, np.inf)
        signs = np.where(upper == 0, -1, 1)
        prices = np.where((lower == 0) | (upper == 0), np.inf, 2 * l1)
        # A coefficient at 0 is released if its own slope or an inequality may move it.
        is_released = (point.gradient != 0) | self.is_involved
        free = (~penalty.is_at_edge(point.vector) | is_released) & penalty.movable

        # The lasso allows redundant columns, so their curvature is raised. The optimum is the same.
        solve = inverse.hessian.under(Penalty(penalty.diagonal + l1**2), free).solve
        gradient = objective.with_penalty(Penalty(penalty.diagonal)).slope_at(point.vector)[1]
        target = point.vector - solve((gradient + signs * l1) * free)
        limited = np.flatnonzero(free & (prices > 0))
        edges = signs * (limited[:, None] == np.arange(len(free)))
        end = self._nearest_monotone(target, solve, edges, prices[limited])
        return (end - point.vector) * self.is_exact

    def _nearest_monotone(
        self, target: Array, solve: Callable[[Array], Array], edges: Array, prices: Array
    ) -> Array:
        """The monotone vector that is nearest to `target`, in the Hessian's metric.

        `edges` are the inequalities of bounds and kinks. There is another for every combination of
        a pair's knots, so each of those is added only when it is broken, as a cutting plane.
        """
        rows = np.vstack([edges, self.cuts])
        moves = solve(rows.T).T if len(rows) else rows
        for _ in range(MAX_CUTS):
            is_cut = np.arange(len(rows)) >= len(edges)
            shortfalls = MIN_RISE * is_cut - rows @ target
            multipliers, is_binding = _multipliers(rows @ moves.T, shortfalls, prices)
            vector = target + multipliers @ moves
            vector[rows[is_binding & ~is_cut].any(axis=0)] = 0
            self.cuts, broken = rows[is_binding & is_cut], self._broken(vector)
            if not len(broken) or (self.cuts @ vector < 0).any():  # solved, or defeated by rounding
                break
            rows = np.vstack([edges, self.cuts, broken])
            moves = np.vstack([moves[is_binding | ~is_cut], solve(broken.T).T])
        self.is_exact = not len(broken)
        return vector

    def _spreads(self) -> Array:
        weight, rows = self.search.coefficients[:-1], self.search.objective.rows
        return spreads(self.encoding, weight, rows)[list(self.signs)]

    def _warn(self) -> None:
        if not self.is_exact:
            warnings.warn(
                "The model is monotone, but may not be the best monotone one. Name fewer pairs, or "
                "raise l2.",
                ConvergenceWarning,
                stacklevel=6,
            )
        is_reduced = self._spreads() < MIN_KEPT_FRACTION * self.free_spreads
        lost = self.search.priors.total * (self.search.objective.value() - self.free_value)
        if is_reduced.any() and lost > CLEAR_GAIN:
            names = [self.encoding.names[i] for i in np.compress(is_reduced, list(self.signs))]
            warnings.warn(
                f"monotone took away most of the effect of {listing(names)}, which does not go in "
                "that direction in these rows. Check the sign, and that `positive` is the class "
                "whose probability you mean.",
                stacklevel=6,
            )


def _multipliers(curvature: Array, shortfalls: Array, prices: Array) -> tuple[Array, Array]:
    """The dual's solution, and which inequalities hold as equations.

    The multipliers m >= 0 minimise `m @ curvature @ m / 2 - shortfalls @ m`, which is non-negative
    least squares. The first few are at most their `prices`, by the heavily weighted equations
    `m + slack = price` (Lawson and Hanson's method of weighting).
    """
    if not (count := len(shortfalls)):
        return shortfalls, shortfalls > 0
    scales, capped = unit_scales(curvature.diagonal()), np.flatnonzero(np.isfinite(prices))
    root = np.linalg.cholesky(curvature / np.outer(scales, scales) + RIDGE * np.eye(count))
    system = block_diag(root.T, np.eye(len(capped)) / RIDGE**0.5)
    system[count:, capped] = system[count:, count:]
    goals = solve_triangular(root, shortfalls / scales, lower=True)
    goals = np.append(goals, prices[capped] * scales[capped] / RIDGE**0.5)
    multipliers, slacks = np.split(nnls(system, goals, maxiter=MAX_CUTS * count)[0], [count])
    is_binding = multipliers > 0
    is_binding[capped] &= slacks > 0
    return multipliers / scales, is_binding
