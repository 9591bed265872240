"""One column's side of a pair: a few functions of it, each with a mean of 0 in training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.tables import sql
from minilearn.tables.reading.counts import UNSEEN
from minilearn.tables.terms.base import Cells


class Margin:
    """As in a term, the functions are a local basis times `transform`, which here is dense."""

    column: int
    transform: Array
    unknown: ClassVar[int]  # the basis function of gaps, or of unseen levels

    def read(self, cells: Cells) -> Array:
        """Its column: numbers, or the codes of levels."""
        raise NotImplementedError

    def basis(self, x: Array) -> tuple[Array, Array]:
        """The places and the values of each row's entries, both of shape (entries, rows)."""
        raise NotImplementedError

    def functions(self, x: Array) -> Array:
        """Of shape (rows, functions)."""
        places, values = self.basis(x)
        starts = np.arange(len(x) + 1) * len(places)
        shape = len(x), len(self.transform)
        return (
            sparse.csr_array((values.T.ravel(), places.T.ravel(), starts), shape) @ self.transform
        )

    @property
    def corners(self) -> Array:
        """Values of the column, among which any sum of the functions has its extremes."""
        raise NotImplementedError

    def sql(self, values: Sequence[Any]) -> str:
        """The sum of the basis functions times `values`, which are numbers or expressions."""
        raise NotImplementedError

    def to_saved(self) -> dict[str, Any]:
        raise NotImplementedError

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Margin:
        if "groups" in saved:
            return LevelMargin(saved["column"], saved["groups"], saved["transform"])
        return NumberMargin(saved["column"], saved["knots"], saved["bounds"], saved["transform"])


@dataclass(eq=False)
class NumberMargin(Margin):
    """A hat function for each knot, and last an indicator of gaps.

    The outer pieces go on straight as far as `bounds`, and beyond those they are flat.
    """

    column: int
    knots: Array
    bounds: Array
    transform: Array
    unknown = -1

    def read(self, cells: Cells) -> Array:
        return cells.number(self.column)

    def basis(self, x: Array) -> tuple[Array, Array]:
        left = np.searchsorted(self.knots[1:-1], x, "right")
        share = (x.clip(*self.bounds) - self.knots[left]) / np.diff(self.knots)[left]
        places, gaps = np.array([left, left + 1], np.int32), np.flatnonzero(np.isnan(x))
        places[:, gaps], share[gaps] = len(self.knots), 0
        return places, np.array([1 - share, share])

    @property
    def corners(self) -> Array:
        return np.append(np.union1d(self.knots.clip(*self.bounds), self.bounds), np.nan)

    def sql(self, values: Sequence[Any]) -> str:
        x, (*at_knots, at_gap) = sql.number(self.column), values
        if np.array_equal(self.bounds, self.knots[[0, -1]]):
            present = sql.interpolated(x, self.knots, at_knots)
        else:
            (a, b), (at_a, at_b) = map(sql.real, self.knots), map(sql.real, at_knots)
            share = f"({sql.clipped(x, *self.bounds)} - {a}) / ({b} - {a})"
            present = f"{at_a} + ({at_b} - {at_a}) * {share}"
        return f"CASE WHEN {x} IS NULL THEN {sql.real(at_gap)} ELSE {present} END"

    def to_saved(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "knots": self.knots,
            "bounds": self.bounds,
            "transform": self.transform,
        }


@dataclass(eq=False)
class LevelMargin(Margin):
    """An indicator for each group of levels. Group 0 is for unseen levels, and has no effect."""

    column: int
    groups: Array  # of each level
    transform: Array
    unknown = 0

    def read(self, cells: Cells) -> Array:
        return cells.codes[self.column]

    def basis(self, x: Array) -> tuple[Array, Array]:
        places = np.where(x == UNSEEN, 0, self.groups[x])[None]
        return places, np.ones(places.shape)

    @property
    def corners(self) -> Array:
        return np.sort(np.unique(self.groups, return_index=True)[1])

    def sql(self, values: Sequence[Any]) -> str:
        code, pool = sql.code(self.column), int(np.bincount(self.groups).argmax())
        own = {k: group for k, group in enumerate(self.groups.tolist()) if group != pool}
        cases = (f"WHEN {k} THEN {sql.real(values[g])}" for k, g in (own | {UNSEEN: 0}).items())
        return f"CASE {code} {' '.join(cases)} ELSE {sql.real(values[pool])} END"

    def to_saved(self) -> dict[str, Any]:
        return {"column": self.column, "groups": self.groups, "transform": self.transform}
