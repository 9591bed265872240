"""Log-odds that only rise, or only fall, with a column, whatever the other columns hold.

They are piecewise linear in the column, so it is enough that they rise from each knot to the next.
A rise is linear in the coefficients. Where it is a single one, that gets a bound. Where a curve or
a pair has a part in it, each Newton step is a quadratic programme under those inequalities.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine.checks import Array
from minilearn.objective import Objective
from minilearn.solvers.active_set import free_entries
from minilearn.solvers.curvature.base import unit_scales
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.solvers.line_search import point_at
from minilearn.solvers.sampling import sampled
from minilearn.solvers.stopping import tolerance
from minilearn.tables.fitting.priors.prior import Priors
from minilearn.tables.reading.labels import Labels, check_two_classes
from minilearn.tables.terms.effects import MonotoneConstraints
from minilearn.tables.terms.encoding import Encoding

LEAST_RISE = 1e-5  # in log-odds: what a step aims for, so that missing it slightly is no fall
RIDGE = 1e-11  # relative to the diagonal: it lets redundant inequalities through
MOST_STEPS, MOST_CUTS, MOST_HALVINGS = 50, 2000, 30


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


def set_bounds(priors: Priors, columns: list[MonotoneConstraints]) -> None:
    """Give a sign to each coefficient that decides alone whether a piece rises."""
    for constraints in columns:
        for index, sign in constraints.bounds.items():
            priors.bounds[0 if sign > 0 else 1, index] = 0


def enforce(objective: Objective, encoding: Encoding, columns: list[MonotoneConstraints]) -> bool:
    """Whether the model fell where it should rise. It then moves to the best one that does not."""
    columns = [constraints for constraints in columns if constraints.is_involved.any()]
    vector, penalty = objective.vector(), objective.penalty
    if not columns or not len(_falls(columns, vector)):
        return False
    # Start where these columns have no effect, or none has. Every step keeps the model monotone.
    is_involved = np.any([rises.is_involved for rises in columns], axis=0)
    vector[-1] += encoding.means @ (vector * is_involved)[:-1]
    point = point_at(objective, min(vector * ~is_involved, 0 * vector, key=objective.value_at))
    rows = np.zeros((0, len(vector)))
    for _ in range(MOST_STEPS):
        free = free_entries(penalty, point)
        curvature = LinearCurvature(sampled(objective) or objective, point.vector, free)
        target = point.vector - curvature.solve(point.gradient * free)
        target, rows = _nearest_monotone(columns, curvature, target, rows)
        step = target - point.vector
        for share in 0.5 ** np.arange(MOST_HALVINGS):
            end = point.vector + share * step
            end = np.where(is_involved, end, penalty.project(point.vector, end))
            if objective.value_at(end) < point.value and not len(_falls(columns, end)):
                break
        else:
            break
        promise, point = -point.gradient @ step / 2, point_at(objective, end)
        if promise < tolerance(objective, None) * point.value:
            break
    objective.move_to(point.vector)
    return True


def _falls(columns: list[MonotoneConstraints], vector: Array) -> Array:
    rows = np.vstack([rises.least(vector) for rises in columns])
    return rows[rows @ vector < 0]


def _nearest_monotone(
    columns: list[MonotoneConstraints], curvature: LinearCurvature, target: Array, rows: Array
) -> tuple[Array, Array]:
    """The nearest vector in the Hessian's metric, and the rows of the rises that hold it there.

    There is an inequality for every combination of corners, so they are added only when broken.
    Their multipliers solve the dual, which is a non-negative least squares problem.
    """
    from scipy.optimize import nnls

    def solved(rows: Array) -> Array:
        return np.array([curvature.solve(row * curvature.free) for row in rows]).reshape(rows.shape)

    vector, moves = target, solved(rows)
    for _ in range(MOST_CUTS):
        if len(rows):
            dual = rows @ moves.T
            scales = unit_scales(dual.diagonal())
            root = np.linalg.cholesky(dual / scales / scales[:, None] + RIDGE * np.eye(len(rows)))
            short = solve_triangular(root, (LEAST_RISE - rows @ target) / scales, lower=True)
            multipliers = nnls(root.T, short, maxiter=MOST_STEPS * len(rows))[0] / scales
            vector = target + multipliers @ moves
            rows, moves = rows[multipliers > 0], moves[multipliers > 0]
        if not len(falls := _falls(columns, vector)):
            return vector, rows
        if (rows @ vector < 0).any():  # rounding has won, as where the classes are separable
            break
        rows, moves = np.vstack([rows, falls]), np.vstack([moves, solved(falls)])
    warnings.warn(
        "The model is monotone, but may not be the best that is. Name fewer pairs, or raise l2.",
        ConvergenceWarning,
        stacklevel=5,
    )
    return vector, rows
