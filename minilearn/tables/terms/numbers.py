"""The linear terms of the numeric columns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.engine import Array, is_sparse, matrix
from minilearn.tables.reading.dates import DAY
from minilearn.tables.reading.readings import NUMBER, Reading
from minilearn.tables.terms.kinds import Spline


@dataclass(eq=False)
class Numbers:
    """The lines of all numeric columns, as arrays, since a table may have a million such columns.

    A number x enters the design matrix as `(clip(x, *bounds) - shift) * factor`, and a missing
    value counts as `mean`. `line` gives one column's line as an ordinary term.
    """

    columns: Array  # the input columns. Entry j of every other field belongs to `columns[j]`
    readings: dict[int, Reading]  # by j, for the columns that do not hold plain numbers
    mean: Array
    std: Array  # of the clipped values that are not missing
    scale: Array  # the prior's scale, in the units of the input column
    bounds: Array  # shape (2, columns); infinite unless the column has far values or a curve
    ranges: Array  # shape (2, columns); the least and greatest values in a sample
    shift: Array
    factor: Array

    def __post_init__(self) -> None:
        # For each input column, its index j in the arrays and in the design matrix.
        self.index_of = {column: j for j, column in enumerate(self.columns.tolist())}
        self.means = self.scaled(self.mean.copy())
        # A column has two values if it has the largest variance that its mean and range allow.
        largest = (self.mean - self.ranges[0]) * (self.ranges[1] - self.mean)
        self.is_two_valued = np.isclose(self.std**2, largest, atol=0)
        is_scaled = self.shift.any() or (self.factor != 1).any()
        self._changes_values = is_scaled or np.isfinite(self.bounds).any()

    def design(self, values: Any, has_missing: bool) -> Any:
        """The lines' columns of the design matrix. Values that need no change are not copied."""
        if not (self._changes_values or has_missing):
            return values
        if is_sparse(values) and not self.shift.any():  # a sparse matrix has no missing values
            return clipped(values, self.bounds).multiply(self.factor).tocsr()
        values = clipped(matrix(values).dense(), self.bounds)
        np.copyto(values, self.mean, where=np.isnan(values))
        return self.scaled(values)

    def scaled(self, values: Array, j: int | slice = slice(None)) -> Array:
        """Shift and scale, in place, the values of all columns or of column j."""
        values -= self.shift[j]
        values *= self.factor[j]
        return values

    def line(self, column: int) -> Line:
        return Line(self, self.index_of[column])

    def names(self, columns: Any) -> list[str]:
        return [str(columns[i]) for i in self.columns.tolist()]

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Numbers:
        readings = {j: Reading.from_saved(reading) for j, reading in saved["readings"].items()}
        return replace(Numbers(**saved), readings=readings)


class Line(Spline):
    """Column j of `Numbers` as a term: a spline with a knot at each end of its range."""

    kind, has_units = "line", True

    def __init__(self, numbers: Numbers, j: int) -> None:
        self.numbers, self.j, self.means = numbers, j, numbers.means[[j]]
        self.scale, (low, high) = numbers.scale[j] * numbers.factor[j], numbers.ranges[:, j]
        knots = np.array([low, high if high > low else low + max(1, abs(low))])
        heights = numbers.scaled(np.append(knots, numbers.mean[j]), j)
        transform = sparse.csr_array(heights[:, None])
        super().__init__(int(numbers.columns[j]), knots, numbers.bounds[:, j], transform)

    def grid(self, points: int) -> dict[str, Array]:
        points = 2 if self.numbers.is_two_valued[self.j] else points
        low, high = self.numbers.ranges[:, self.j]
        return {"": np.linspace(low, high, points)}

    def as_given(self, values: Array) -> Any:
        is_date = self.numbers.readings.get(self.j, NUMBER).kind == "date"
        return pd.to_datetime(np.round(values * DAY), unit="s") if is_date else values


def clipped(values: Any, bounds: Array) -> Any:
    """A float64 copy of a matrix, with each column clipped to its bounds. NaN stays NaN."""
    if not is_sparse(values):
        return values.clip(*bounds, dtype=float)
    values = values.astype(float)
    values.sum_duplicates()
    values.data = values.data.clip(*bounds[:, values.indices])
    # A column's bounds exclude 0 only if few of its cells are 0, so storing those cells is cheap.
    if (clipped_zeros := np.clip(0, *bounds)).any():
        moved = np.flatnonzero(clipped_zeros)
        rows, k = np.nonzero(values[:, moved].toarray() == 0)
        values = values + type(values)((clipped_zeros[moved[k]], (rows, moved[k])), values.shape)
    return values
