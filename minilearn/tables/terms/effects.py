"""A column's effect is the sum of all terms that read it: its values, grid and constraints."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array, Rows, matrix
from minilearn.tables.terms.base import LARGE_SAMPLE_ROWS, Term
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.kinds import MISSING

GRID_POINTS, PAIR_POINTS = 50, 11  # for each numeric column, in a main effect and in a pair
MOST_GRID_CELLS = 2**24  # grid points times coefficients: 128 MB


def terms_reading(encoding: Encoding, column: int) -> dict[Term, slice]:
    """The terms that read a column, with their spans. The column's line or category is first."""
    terms = {term: span for term, span in encoding.spans.items() if column in term.columns}
    return dict([encoding.main_term(column)]) | terms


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
        block = rows.sample(LARGE_SAMPLE_ROWS).batch.block()
        for effect in others:
            values = matrix(block.x).times(weight * (encoding.sources == effect)[:, None])
            variances[effect] = np.sum(matrix(values).moments(block.weights).std ** 2)
    return np.sqrt(variances)


def effect_grid(encoding: Encoding, columns: tuple[int, ...]) -> tuple[dict[str, Any], Any]:
    """The values at which to show the effect of a column or a pair, and the design matrix there.

    The values are the columns of `LogisticClassifier.effect`'s table. The design matrix is sparse,
    and has only the effect's own columns.
    """
    terms = [term for term in terms_reading(encoding, columns[0]) if term.columns == columns]
    if len(columns) > 1:
        return _pair_grid(encoding, terms[0])
    grid = _column_grid(encoding, columns[0], GRID_POINTS)
    x, notes = np.concatenate([*grid.values()]), np.repeat([*grid], [*map(len, grid.values())])
    shown = x if len(grid) == 1 else np.where(notes == "", x, np.nan)
    design = sparse.hstack([term.design_at(x) for term in terms], "csr")
    return {"value": terms[0].as_given(shown), "note": notes.tolist()}, design


def _column_grid(encoding: Encoding, column: int, points: int) -> dict[str, Array]:
    """The union of the grids of the terms that read a column."""
    grid: dict[str, Array] = {}
    for term in terms_reading(encoding, column):
        for label, x in term.grid(points).items():
            grid[label] = np.union1d(grid.get(label, x), x)
    return grid


def _pair_grid(encoding: Encoding, pair: Term) -> tuple[dict[str, Any], Any]:
    axes, shown = [], []
    for column, margin in zip(pair.columns, pair.margins):
        grid = _column_grid(encoding, column, PAIR_POINTS) | margin.grid(PAIR_POINTS)
        axes.append(np.concatenate([grid[label] for label in ("", MISSING) if label in grid]))
        shown.append(encoding.main_term(column)[0].as_given(axes[-1]))
    first, second = map(len, axes)
    if first * second * len(pair.means) > MOST_GRID_CELLS:
        raise ValueError(
            f"This pair has {first:,} by {second:,} values, which are too many to list. "
            "Use explain(X) on the rows of interest."
        )
    i, j = np.indices((first, second)).reshape(2, -1)
    return {"value": shown[0][i], "second_value": shown[1][j]}, pair.design_at(*axes)


def missing_indicators(encoding: Encoding) -> Array:
    """The columns of the design matrix that are 1 where a value is missing.

    Blanks do not count in a column that has only one other value, such as a tick box.
    """
    varying = np.setdiff1d(encoding.reported, np.flatnonzero(encoding.numbers.std == 0))
    sizes = np.bincount(encoding.sources[varying], minlength=len(encoding.effects))
    indicators = [
        span.start + term.missing_index
        for term, span in encoding.spans.items()
        if term.missing_index is not None and sizes[term.column] > 1
    ]
    return np.array(indicators, int)


class MonotoneConstraints:
    """Conditions on the coefficients and bias, β, under which `sign * logit` rises with a column.

    The logit is piecewise linear in the column, so it is enough that it rises over each piece. An
    indicator, or a line with no curve or pair, just needs the sign that `bounds` gives it.
    Otherwise the pieces are inequalities `A β ≥ 0` on the coefficients that `is_involved` marks.
    """

    def __init__(self, encoding: Encoding, column: int, sign: float) -> None:
        terms = terms_reading(encoding, column)
        x = np.unique(np.concatenate([term.breakpoints(column) for term in terms]))
        x, sloped = x[np.isfinite(x)], [term for term in terms if not term.case]
        self.bounds, self.is_involved, self._rises = {}, np.zeros(encoding.size + 1, bool), []
        self._pieces = len(x) - 1
        for term, span in terms.items():
            # A pair's rise is smallest at one of its other column's breakpoints.
            axes = [x if i == column else term.breakpoints(i) for i in term.columns]
            design = term.design_at(*axes).toarray().reshape(*map(len, axes), -1)
            design = np.moveaxis(design, term.columns.index(column), 0)
            rises = sign * np.diff(design.reshape(len(x), -1, len(term.means)), axis=0)
            if term in sloped and len(sloped) > 1:
                self.is_involved[span] = True
                self._rises.append((span, rises))
            elif rises.any():
                self.bounds[span.start] = np.sign(rises.sum())

    def tightest(self, vector: Array) -> Array:
        """For each piece, the row of A with the least `A β` over the other columns' values."""
        rows = np.zeros((self._pieces, len(vector)))
        for span, rises in self._rises:
            rows[:, span] = rises[np.arange(len(rows)), (rises @ vector[span]).argmin(axis=1)]
        return rows
