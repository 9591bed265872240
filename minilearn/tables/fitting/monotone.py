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
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine import Array, listing
from minilearn.solvers import Point, minimize, unit_scales
from minilearn.tables.fitting.priors.search import Search
from minilearn.tables.reading.labels import Labels, check_two_classes
from minilearn.tables.terms.effects import MonotoneConstraints, spreads
from minilearn.tables.terms.encoding import Encoding

# The quadratic programme.
MIN_RISE = 1e-5  # in log-odds: each piece aims for this, so that rounding leaves no fall
RIDGE = 1e-11  # relative to the diagonal of the dual, which redundant inequalities make singular
MAX_CUTS = 2000  # rounds of adding the inequalities that are broken
MAX_STEPS = 50  # of Newton's method, and of least squares for each inequality
MAX_HALVINGS = 30  # of a step that still falls somewhere

# A constraint is reported if it leaves under this fraction of an effect, and costs more than this
# log-likelihood, which a column of noise seldom does.
MIN_KEPT_FRACTION, MAX_LOST_LIKELIHOOD = 0.5, 4


def signs(monotone: Any, encoding: Encoding, labels: Labels, positive: Any) -> dict[int, float]:
    """For each column that `monotone` names, 1 if the logit of class 1 must rise, or else -1."""
    if monotone is None:
        return {}
    is_mapping = isinstance(monotone, Mapping)
    if not is_mapping or not all(
        isinstance(s, Real) and s in (-1, 0, 1) for s in monotone.values()
    ):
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

    def __init__(self, search: Search, encoding: Encoding, signs: dict[int, float]) -> None:
        self.search, self.encoding, self.signs = search, encoding, signs
        self.free_value, self.free_spreads = search.converge().value, self._spreads()
        constraints = [MonotoneConstraints(encoding, *item) for item in signs.items()]
        for index, sign in (item for column in constraints for item in column.bounds.items()):
            search.priors.bounds[0 if sign > 0 else 1, index] = 0
        search.restart()
        self.constraints = [column for column in constraints if column.is_involved.any()]
        self.active = np.zeros((0, encoding.size + 1))  # the inequalities that held the last step
        self.is_exact = True

    def enforce(self) -> bool:
        """Move the model to the best monotone one. Returns whether it had to move."""
        objective, vector = self.search.objective, self.search.objective.vector()
        if must_move := bool(self.constraints and len(self._broken(vector))):
            # Start where these columns have no effect, or none has. Every step stays monotone.
            vector[-1] += self.encoding.means @ (vector * self._is_involved)[:-1]
            start = min(vector * ~self._is_involved, 0 * vector, key=objective.value_at)
            # The other terms that the lasso dropped stay out, or the Hessian might be singular.
            dropped = (vector == 0) & ~self._is_involved & bool(self.search.priors.l1)
            options: dict[str, Any] = {"method": "newton", "fixed": dropped, "max_steps": MAX_STEPS}
            found = minimize(objective, start, self.search.plan, direction=self._step, **options)
            objective.move_to(found.vector)
        self._warn()
        return must_move

    @property
    def _is_involved(self) -> Array:
        return np.any([column.is_involved for column in self.constraints], axis=0)

    def _broken(self, vector: Array) -> Array:
        """The rows a of the inequalities `a @ vector >= 0` that fail, the worst of each piece."""
        rows = np.vstack([column.tightest(vector) for column in self.constraints])
        return rows[rows @ vector < 0]

    def _step(self, point: Point, solve: Callable[[Array], Array]) -> Array:
        """Newton's step under the inequalities. `solve` multiplies by the inverse Hessian."""
        end = self._nearest_monotone(point.vector - solve(point.gradient), solve)
        stopped = self.search.objective.penalty.project(point.vector, end)  # at bounds and kinks
        step = np.where(self._is_involved, end, stopped) - point.vector
        shorter = (step / 2**halvings for halvings in range(MAX_HALVINGS))
        return next((s for s in shorter if not len(self._broken(point.vector + s))), 0 * step)

    def _nearest_monotone(self, target: Array, solve: Callable[[Array], Array]) -> Array:
        """The monotone vector that is nearest to `target`, in the Hessian's metric.

        There is an inequality for every combination of a pair's knots, so each is added only when
        it is broken, as in a cutting-plane method. The dual is non-negative least squares.
        """
        vector, rows = target, self.active
        moves = solve(rows.T).T if len(rows) else rows
        for _ in range(MAX_CUTS):
            if len(rows):
                dual = rows @ moves.T
                scales = unit_scales(dual.diagonal())
                root = np.linalg.cholesky(
                    dual / np.outer(scales, scales) + RIDGE * np.eye(len(rows))
                )
                shortfall = solve_triangular(root, (MIN_RISE - rows @ target) / scales, lower=True)
                multipliers = nnls(root.T, shortfall, maxiter=MAX_STEPS * len(rows))[0] / scales
                vector = target + multipliers @ moves
                rows, moves = rows[multipliers > 0], moves[multipliers > 0]
            broken = self._broken(vector)
            if not len(broken) or (rows @ vector < 0).any():  # solved, or defeated by rounding
                break
            rows, moves = np.vstack([rows, broken]), np.vstack([moves, solve(broken.T).T])
        self.active, self.is_exact = rows, not len(broken)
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
        if is_reduced.any() and lost > MAX_LOST_LIKELIHOOD:
            names = [self.encoding.names[i] for i in np.compress(is_reduced, list(self.signs))]
            warnings.warn(
                f"monotone took away most of the effect of {listing(names)}, which does not go in "
                "that direction in these rows. Check the sign, and that `positive` is the class "
                "whose probability you mean.",
                stacklevel=6,
            )
