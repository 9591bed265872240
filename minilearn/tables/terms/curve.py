"""Piecewise-linear functions of a number, on a basis of hat functions (linear B-splines)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term

CAPPING_ROUNDS = 10  # capping weights lowers their total, and so the cap; this many rounds suffice


class Spline(Term):
    """The basis has a hat function for each knot, and last an indicator of missing values.

    A spline is constant beyond its `bounds`, which are its outer knots unless it is a straight
    line. `Curve`, `Line` and the numeric margins of a pair differ only in their transforms.
    """

    saved_keys = "column", "knots", "bounds", "transform"

    def __init__(self, column: int, knots: Array, bounds: Array, transform: Any) -> None:
        self.column, self.knots, self.bounds, self.transform = column, knots, bounds, transform

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        x = cells.number(self.column)
        left = np.searchsorted(self.knots[1:-1], x, "right")
        indices, missing = np.array([left, left + 1], np.int32), np.flatnonzero(np.isnan(x))
        indices[:, missing] = len(self.knots)
        fraction = (x.clip(*self.bounds) - self.knots[left]) / np.diff(self.knots)[left]
        fraction[missing] = 0
        return indices.T, np.array([1 - fraction, fraction]).T

    def breakpoints(self, column: int) -> Array:
        """The knots and bounds, and NaN, since a missing value has a height of its own."""
        return np.append(np.union1d(self.knots.clip(*self.bounds), self.bounds), np.nan)

    def grid(self, points: int) -> dict[str, Array]:
        return {"": self.knots} if len(self.knots) > 2 else {}

    def sql(self, heights: Sequence[Any], joins: sql.Joins) -> str:
        x, (*at_knots, if_missing) = sql.number(self.column), heights
        if len(self.knots) > 2:
            if_present = sql.interpolated(x, self.knots, at_knots)
        else:
            (a, b), (at_a, at_b) = map(sql.real, self.knots), map(sql.real, at_knots)
            fraction = f"({sql.clipped(x, *self.bounds)} - {a}) / ({b} - {a})"
            if_present = f"{at_a} + ({at_b} - {at_a}) * {fraction}"
        return f"CASE WHEN {x} IS NULL THEN {sql.real(if_missing)} ELSE {if_present} END"


class Curve(Spline):
    """A number's effect beyond its line. Coefficient k is the rise from knot k to knot k + 1.

    So each column of the design matrix is a ramp from 0 to 1, and independent priors on the
    coefficients make the curve a random walk. A missing value counts as `fill`.
    """

    kind, saved_keys = "curve", ("column", "knots", "fill", "means")

    def __init__(self, column: int, knots: Array, fill: float, means: Array) -> None:
        ramps = ((np.append(knots, fill)[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
        super().__init__(column, knots, knots[[0, -1]], sparse.csr_array(ramps))
        self.fill, self.means = fill, means

    @classmethod
    def learn(cls, column: int, x: Array, weights: Array, fill: float, ramps: int) -> Self:
        """A curve with its knots at the weighted quantiles of the sample `x`."""
        knots = quantile_knots(x, weights, ramps)
        curve = cls(column, knots, fill, np.zeros(len(knots) - 1))
        indices, values = curve.basis(Cells(x[:, None], {column: 0}, {}))
        totals = np.bincount(indices.T.ravel(), (values.T * weights).ravel(), len(knots) + 1)
        curve.means = totals / weights.sum() @ curve.transform
        return curve

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), INDICATOR_SCALE), has_own_strength=True)

    def names(self, columns: Any) -> list[str]:
        return [f"{columns[self.column]}:ramp{k}" for k in range(len(self.means))]

    def describe(self, effect_range: float, deviation: float) -> str:
        return f"curve: spans {effect_range:.2f} in log-odds"


def quantile_knots(x: Array, weights: Array, ramps: int) -> Array:
    """At most `ramps + 1` values of `x`, at its weighted quantiles. Missing values are ignored.

    Each distinct value's weight is capped at one ramp's fraction of the total. Otherwise a value
    that fills most of the column, as 0 often does, would take most of the knots.
    """
    is_present = ~np.isnan(x)
    distinct, inverse = np.unique(x[is_present], return_inverse=True)
    if len(distinct) <= ramps + 1:
        return distinct
    mass = np.bincount(inverse, weights[is_present])
    for _ in range(CAPPING_ROUNDS):
        mass = np.minimum(mass, mass.sum() / ramps)
    middle = np.cumsum(mass) - mass / 2
    ranks = np.interp(np.linspace(middle[0], middle[-1], ramps + 1), middle, range(len(mass)))
    # A rank halfway between two values always rounds up, whatever the rounding error in it.
    return np.unique(distinct[np.floor(ranks.round(6) + 0.5).astype(int)])
