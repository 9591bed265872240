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
from minilearn.tables.reading.labels import Contrasts
from minilearn.tables.terms import Curve, Indicator, Pair
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.indicator import FAR_ABOVE, FAR_BELOW

LEAST_RISE = 1e-5  # in log-odds: what a step aims for, so that missing it slightly is no fall
RIDGE = 1e-11  # relative to the diagonal: it lets redundant inequalities through
MOST_STEPS, MOST_CUTS, MOST_HALVINGS = 50, 2000, 30


def directions(monotone: Any, encoding: Encoding, contrasts: Contrasts) -> dict[int, float]:
    """For each column that the argument names, 1 if the model's logit is to rise, or else -1."""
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
    signs = {encoding.find(name, "monotone"): sign for name, sign in monotone.items()}
    signs = {column: sign for column, sign in signs.items() if sign}
    if signs and len(contrasts.matrix) > 1:
        raise ValueError(
            f"monotone needs two classes, but y has {len(contrasts.matrix)}. Leave it out, or fit "
            "one class against the rest."
        )
    if levels := [encoding.names[i] for i in signs if i in encoding.categories]:
        raise ValueError(
            f"monotone needs numbers or dates, but {levels[0]!r} has levels. If they have an "
            "order, replace them by numbers."
        )
    return {i: signs[i] * contrasts.matrix.item() for i in sorted(signs.keys() & encoding.used)}


def set_bounds(priors: Priors, encoding: Encoding, signs: dict[int, float]) -> None:
    """On the lines that stand alone, and on the steps to far values."""
    shaped = _shaped(encoding)
    rises = {encoding.numbers.places[i]: sign for i, sign in signs.items() if i not in shaped}
    for term, span in encoding.spans.items():
        if isinstance(term, Indicator) and term.case in (FAR_BELOW, FAR_ABOVE):
            rises[span.start] = signs.get(term.columns[0], 0) * (
                1 if term.case == FAR_ABOVE else -1
            )
    priors.bounds[0, [entry for entry, sign in rises.items() if sign > 0]] = 0
    priors.bounds[1, [entry for entry, sign in rises.items() if sign < 0]] = 0


def _shaped(encoding: Encoding) -> set[int]:
    return {i for term in encoding.terms if isinstance(term, Curve | Pair) for i in term.columns}


class Rises:
    """Those of one column, from each knot to the next, as rows that multiply the parameters."""

    def __init__(self, encoding: Encoding, column: int, sign: float) -> None:
        numbers, j = encoding.numbers, encoding.numbers.places[column]
        terms = {term: span for term, span in encoding.spans.items() if column in term.columns}
        curves = [term for term in terms if isinstance(term, Curve)]
        pairs = {term: term.columns.index(column) for term in terms if isinstance(term, Pair)}
        x = np.concatenate(
            [
                numbers.bounds[:, j],
                *(curve.knots for curve in curves),
                *(pair.margins[side].corners for pair, side in pairs.items()),
            ]
        )
        x = np.unique(x[np.isfinite(x)])
        self.own = np.zeros((len(x) - 1, encoding.size + 1))
        self.own[:, j] = sign * np.diff(x.clip(*numbers.bounds[:, j])) * numbers.factor[j]
        for curve in curves:
            design = curve.design(Cells(x[:, None], {column: 0}, {})).toarray()
            self.own[:, terms[curve]] = sign * np.diff(design, axis=0)
        # A pair adds a rise for each corner of its other column: (pieces, corners, coefficients).
        self.joint, self.is_involved = [], np.abs(self.own).sum(axis=0) > 0
        for pair, side in pairs.items():
            axes = [x if i == side else margin.corners for i, margin in enumerate(pair.margins)]
            design = np.moveaxis(pair.on_grid(*axes), side, 0)
            self.joint.append((terms[pair], sign * np.diff(design, axis=0)))
            self.is_involved[terms[pair]] = True

    def least(self, vector: Array) -> Array:
        """For each piece, the row where the other columns make its rise the least."""
        rows = self.own.copy()
        for span, rises in self.joint:
            rows[:, span] = rises[np.arange(len(rows)), (rises @ vector[span]).argmin(axis=1)]
        return rows


def enforce(objective: Objective, encoding: Encoding, signs: dict[int, float]) -> bool:
    """Whether the model fell where it should rise. It then moves to the best one that does not."""
    columns = [Rises(encoding, i, signs[i]) for i in sorted(signs.keys() & _shaped(encoding))]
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


def _falls(columns: list[Rises], vector: Array) -> Array:
    rows = np.vstack([rises.least(vector) for rises in columns])
    return rows[rows @ vector < 0]


def _nearest_monotone(
    columns: list[Rises], curvature: LinearCurvature, target: Array, rows: Array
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
