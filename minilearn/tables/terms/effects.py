"""A column's effect is the sum of all terms that read it: its values, grid and constraints."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array, Rows, budgets, matrix
from minilearn.tables.terms import Term
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.indicator import MISSING

GRID_POINTS, PAIR_POINTS = 50, 11  # for each numeric column, in a main effect and in a pair
MOST_GRID_CELLS = 2**24  # grid points times coefficients: 128 MB
SPREAD_ROWS = budgets.SAMPLE_ROWS // 4  # enough rows to measure a standard deviation to about 1%


def terms_reading(encoding: Encoding, column: int) -> dict[Term, slice]:
    """The terms that read a column, with their spans. The column's line or category is first."""
    terms = {term: span for term, span in encoding.spans.items() if column in term.columns}
    return dict([encoding.main_term(column)]) | terms


def row_effects(encoding: Encoding, weight: Array, cells: Cells, has_missing: bool) -> Array:
    """Each effect in each row, less its mean in training. The shape is (rows, outputs, effects)."""
    numbers = encoding.numbers
    values = matrix(numbers.design(cells.numbers, has_missing)).dense() - numbers.means
    parts = np.zeros((len(values), weight.shape[1], len(encoding.effects)))
    parts[:, :, numbers.columns] = values[:, None, :] * weight[: len(numbers.columns)].T
    for term, span in encoding.spans.items():
        parts[:, :, encoding.sources[span.start]] += term.effect(cells, weight[span])
    return parts


def spreads(encoding: Encoding, weight: Array, rows: Rows) -> Array:
    """The standard deviation of each effect over the training rows.

    A line's and a category's have formulas. The others are measured on a sample of the rows. With
    several classes, the logits are centred over the classes and their variances are summed.
    """
    numbers, count = encoding.numbers, len(encoding.numbers.columns)
    weight = weight - weight.mean(axis=1, keepdims=True) * (weight.shape[1] > 1)
    variances = np.zeros(len(encoding.effects))
    design_std = numbers.std * numbers.factor  # of the columns as the design matrix holds them
    variances[numbers.columns] = (weight[:count] ** 2).sum(axis=1) * design_std**2
    for i, category in encoding.categories.items():
        levels = weight[encoding.spans[category]]
        variances[i] = category.means @ ((levels - category.means @ levels) ** 2).sum(axis=1)
    if others := sorted(set(encoding.sources[count:].tolist()) - set(encoding.categories)):
        rows = rows.sample(SPREAD_ROWS)
        block = rows.batch.block(slice(0, rows.shape[0]))
        for effect in others:
            values = matrix(block.x).times(weight * (encoding.sources == effect)[:, None])
            variances[effect] = np.sum(matrix(values).moments(block.weights).std ** 2)
    return np.sqrt(variances)


def effect_grid(encoding: Encoding, columns: tuple[int, ...]) -> tuple[dict[str, Any], Any]:
    """The values at which to show the effect of a column or a pair, and the design matrix there.

    The values are the columns of `LogisticClassifier.effect`'s table. The design matrix is sparse,
    and has only the effect's own columns.
    """
    if len(columns) > 1:
        return _pair_grid(encoding, next(t for t in encoding.terms if t.columns == columns))
    terms, grid = _column_grid(encoding, columns[0], GRID_POINTS)
    x, notes = np.concatenate([*grid.values()]), np.repeat([*grid], [*map(len, grid.values())])
    shown = x if len(grid) == 1 else np.where(notes == "", x, np.nan)
    design = sparse.hstack([term.design_at(x) for term in terms], "csr")
    return {"value": terms[0].as_given(shown), "note": notes.tolist()}, design


def _column_grid(
    encoding: Encoding, column: int, points: int
) -> tuple[list[Term], dict[str, Array]]:
    """The terms that read only this column, and the union of their grids."""
    terms = [term for term in terms_reading(encoding, column) if len(term.columns) == 1]
    grid: dict[str, Array] = {}
    for term in terms:
        for label, x in term.grid(points).items():
            grid[label] = np.union1d(grid.get(label, x), x)
    return terms, grid


def _pair_grid(encoding: Encoding, pair: Any) -> tuple[dict[str, Any], Any]:
    axes, shown = [], []
    for column, margin in zip(pair.columns, pair.margins):
        terms, grid = _column_grid(encoding, column, PAIR_POINTS)
        grid |= margin.grid(PAIR_POINTS)
        axes.append(np.concatenate([grid[label] for label in ("", MISSING) if label in grid]))
        shown.append(terms[0].as_given(axes[-1]))
    first, second = map(len, axes)
    if first * second * len(pair.means) > MOST_GRID_CELLS:
        raise ValueError(
            f"This pair has {first:,} by {second:,} values, which are too many to list. "
            "Use explain(X) on the rows of interest."
        )
    i, j = np.indices((first, second)).reshape(2, -1)
    design = sparse.csr_array(pair.design_at(*axes).reshape(len(i), -1))
    return {"value": shown[0][i], "second_value": shown[1][j]}, design


def missing_indicators(encoding: Encoding) -> Array:
    """The columns of the design matrix that are 1 where a value is missing.

    A far-off code such as -999 counts as missing, unless most rows have it, as with 999 for
    "never". Blanks do not count in a column that has only one other value, such as a tick box.
    """
    indicators = []
    for term, span in encoding.spans.items():
        if term.missing is not None:
            indicators.append(span.start + term.missing)
        elif term.marks_far_values and term.means[0] < 0.5:
            indicators.append(span.start)
    constants = np.flatnonzero(encoding.numbers.std == 0)
    varying = np.setdiff1d(encoding.reported, constants)
    coefficients_per_effect = np.bincount(
        encoding.sources[varying], minlength=len(encoding.effects)
    )
    return np.array(
        [i for i in indicators if coefficients_per_effect[encoding.sources[i]] > 1], int
    )


def number_notes(encoding: Encoding, with_units: bool = True) -> dict[int, str]:
    """How each numeric column was transformed, by its index in the design matrix."""
    numbers, notes = encoding.numbers, dict[int, list[str]]()
    curved = [numbers.index_of[column] for column in encoding.curves]
    for j, reading in numbers.readings.items():
        if with_units and reading.kind in ("date", "duration") and j not in curved:
            notes[j] = [f"{reading.kind}: per day"]
    for term in encoding.terms:
        if term.note:
            notes.setdefault(numbers.index_of[term.columns[0]], []).append(term.note)
    for j in np.setdiff1d(np.flatnonzero(np.isfinite(numbers.bounds).any(axis=0)), curved).tolist():
        low, high = numbers.bounds[:, j]
        notes.setdefault(j, []).append(f"clipped to between {low:.4g} and {high:.4g}")
    notes |= {j: ["constant"] for j in np.flatnonzero(numbers.std == 0).tolist()}
    return {j: "; ".join(parts) for j, parts in notes.items()}


class MonotoneConstraints:
    """Conditions on the coefficients and bias, β, under which `sign * logit` rises with a column.

    The logit is piecewise linear in the column, so it is enough that it rises over each piece. If a
    coefficient is the only one in all of its pieces, it just needs the sign that `bounds` gives it.
    The other pieces are inequalities `A β ≥ 0` on the coefficients that `is_involved` marks.
    """

    def __init__(self, encoding: Encoding, column: int, sign: float) -> None:
        terms = terms_reading(encoding, column)
        x = np.unique(np.concatenate([term.breakpoints(column) for term in terms]))
        rises = [sign * term.constraints(column, x[np.isfinite(x)]) for term in terms]
        indices = np.concatenate([np.arange(span.start, span.stop) for span in terms.values()])
        is_used = np.hstack([rise.any(axis=1) for rise in rises])  # (pieces, coefficients)
        # A pair's rise depends on its other column, so a pair is never just bounded.
        is_pair = np.concatenate([np.full(r.shape[2], r.shape[1] > 1) for r in rises])
        is_shared = is_used[is_used.sum(axis=1) > 1].any(axis=0) | is_pair
        totals = np.concatenate([rise[:, 0].sum(axis=0) for rise in rises])
        is_bounded = is_used.any(axis=0) & ~is_shared
        self.bounds = dict(zip(indices[is_bounded].tolist(), np.sign(totals[is_bounded])))
        self.is_involved = np.zeros(encoding.size + 1, bool)
        self.is_involved[indices[is_shared]] = True
        pieces = is_used[:, is_shared].any(axis=1)
        self._rises = [(span, rise[pieces]) for span, rise in zip(terms.values(), rises)]

    def tightest(self, vector: Array) -> Array:
        """For each piece, the row of A with the least `A β` over the other columns' values."""
        rows = np.zeros((len(self._rises[0][1]), len(vector)))
        for span, rises in self._rises:
            rows[:, span] = rises[np.arange(len(rows)), (rises @ vector[span]).argmin(axis=1)]
        return rows
