"""The linear terms of the number columns. A table may have a million, so they are one object."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import is_sparse
from minilearn.tables import sql
from minilearn.tables.reading.readings import Reading
from minilearn.tables.terms.base import Prior

ROUNDING = 1e-6  # of a variance, for numbers that came as float32


@dataclass(eq=False)
class Numbers:
    """Each becomes `(clip(x, *bounds) - shift) * factor`, with `mean` for a gap."""

    columns: Array
    readings: dict[int, Reading]  # of those that are not typed numbers, by their place in `columns`
    mean: Array
    std: Array  # of the cells that are present, once clipped
    scale: Array  # what its coefficient is multiplied by for the penalty, in the column's units
    bounds: Array  # shape (2, columns); infinite unless it has far values or a curve
    ranges: Array  # the least and the greatest value in a sample, in the same shape
    shift: Array
    factor: Array

    @cached_property
    def places(self) -> dict[int, int]:
        return {column: j for j, column in enumerate(self.columns.tolist())}

    @cached_property
    def means(self) -> Array:
        return (self.mean - self.shift) * self.factor

    @cached_property
    def is_two_valued(self) -> Array:
        """Only a column that is always at one end of its range or the other has this variance."""
        low, high = self.ranges
        return np.isclose(self.std**2, (self.mean - low) * (high - self.mean), ROUNDING, atol=0)

    @cached_property
    def _clipped(self) -> Array:
        return np.flatnonzero(np.isfinite(self.bounds).any(axis=0))

    @cached_property
    def _is_plain(self) -> bool:
        return not (len(self._clipped) or self.shift.any() or (self.factor != 1).any())

    def design(self, values: Any, has_gaps: bool) -> Any:
        """Their columns of the design matrix. Values that need no change are not copied."""
        if self._is_plain and not has_gaps:
            return values
        if is_sparse(values):
            values = clipped(values, self.bounds) if len(self._clipped) else values
            return values.multiply(self.factor).tocsr()
        values = clipped(values, self.bounds) if len(self._clipped) else values.astype(float)
        if has_gaps:
            np.copyto(values, self.mean, where=np.isnan(values))
        if not self._is_plain:
            values -= self.shift
            values *= self.factor
        return values

    def prior(self) -> Prior:
        return Prior(self.scale * self.factor)

    def names(self, columns: Sequence[Any]) -> list[str]:
        return [str(columns[i]) for i in self.columns.tolist()]

    def sql(self, weight: Array) -> list[str]:
        """Each column's part of `design(values) @ weight`, for one output.

        It is NULL where a cell could not be read, and so then is the row's probability.
        """
        parts = []
        for j, column in enumerate(self.columns.tolist()):
            x = sql.clipped(sql.number(column), *self.bounds[:, j])
            x = f"CASE WHEN {sql.is_gap(column)} THEN {sql.real(self.mean[j])} ELSE {x} END"
            x = f"({x} - {sql.real(self.shift[j])})" if self.shift[j] else x
            parts.append(f"{sql.real(weight[j] * self.factor[j])} * {x}")
        return parts

    def to_saved(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "readings": {j: reading.to_saved() for j, reading in self.readings.items()},
            "mean": self.mean,
            "std": self.std,
            "scale": self.scale,
            "bounds": self.bounds,
            "ranges": self.ranges,
            "shift": self.shift,
            "factor": self.factor,
        }

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Numbers:
        readings = {j: Reading.from_saved(reading) for j, reading in saved["readings"].items()}
        keys = "mean", "std", "scale", "bounds", "ranges", "shift", "factor"
        return Numbers(saved["columns"], readings, *(saved[key] for key in keys))


def clipped(values: Any, bounds: Array) -> Any:
    """A float64 copy of a matrix, with each column within its bounds. Gaps stay."""
    if not is_sparse(values):
        return values.clip(*bounds, dtype=float)
    values = values.astype(float)
    values.sum_duplicates()
    values.data = values.data.clip(*bounds[:, values.indices])
    if (at_zero := np.clip(0, *bounds)).any():  # 0 is itself far, which it is only if it is rare
        moved = np.flatnonzero(at_zero)
        rows, places = np.nonzero(values[:, moved].toarray() == 0)
        values = values + type(values)(
            (at_zero[moved[places]], (rows, moved[places])), values.shape
        )
    return values
