"""The kinds of term: levels, splines and indicators for one column, and pairs of those for two."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.reading.levels import MANY_LEVELS, UNSEEN, Levels
from minilearn.tables.reading.levels import MISSING as BLANK
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Term, local_basis

LEVEL_SCALE = INDICATOR_SCALE * 2**0.5  # the difference of two levels has an indicator's prior
MISSING, FAR_BELOW, FAR_ABOVE = "missing", "far below", "far above"  # the cases of an `Indicator`
_DIRECTIONS = {MISSING: np.nan, FAR_BELOW: -np.inf, FAR_ABOVE: np.inf}


class Groups(Term):
    """The basis has an indicator for each group of levels. Level k is in group `groups[k]`.

    Group 0 holds only the levels that training never saw.
    """

    saved_keys = "column", "groups", "transform"

    def __init__(self, column: int, groups: Array, transform: Any) -> None:
        self.column, self.groups, self.transform = column, groups, transform
        self._group_of_code = np.pad(groups, (0, 1))  # UNSEEN is -1, which finds the added 0

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        indices = self._group_of_code[cells.codes[self.column]][:, None]
        return indices, np.ones(indices.shape, bool)

    def breakpoints(self, column: int) -> Array:
        """The first level of each group."""
        return np.sort(np.unique(self.groups, return_index=True)[1])

    def sql(self, heights: Any, joins: sql.Joins) -> str:
        largest = np.bincount(self.groups).argmax()  # its levels need not be listed
        groups = dict(enumerate(self.groups.tolist())) | {UNSEEN: 0}
        listed = {code: heights[group] for code, group in groups.items() if group != largest}
        return joins.lookup(sql.code(self.column), listed, heights[largest])


class Category(Groups):
    """A coefficient for every level, including the reference, so that the prior treats all alike.

    A column with many levels is a random effect, whose prior's strength is learned. A level that
    training never saw gets the mean effect of the training rows.
    """

    kind, scale, is_exclusive = "category", LEVEL_SCALE, True
    reference: int

    def __init__(self, column: int, levels: Levels, reference: int = 0) -> None:
        self.levels, self.reference, self.means = levels, reference, levels.fractions
        self.missing_index = levels.names.index(BLANK) if BLANK in levels.names else None
        self.suffixes, count = [f"={name}" for name in levels.names], len(levels.names)
        self.has_own_strength = count > MANY_LEVELS
        # The means as the first row, above an identity matrix.
        values, indices = np.append(self.means, np.ones(count)), np.tile(np.arange(count), 2)
        starts = np.append(0, np.arange(count, 2 * count + 1))
        groups = np.arange(1, count + 1, dtype=np.int32)
        super().__init__(column, groups, sparse.csr_array((values, indices, starts)))

    def grid(self, points: int) -> dict[str, Array]:
        return {"": np.arange(len(self.means))}

    def as_given(self, values: Array) -> Any:
        return np.array(self.levels.names, object)[values]

    def describe(self, effect_range: float, deviation: float) -> str:
        return f"random effect of {len(self.means):,} levels, standard deviation {deviation:.2f}"

    def to_saved(self) -> dict[str, Any]:
        return {"column": self.column, "reference": self.reference} | asdict(self.levels)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        levels = Levels(*(saved[field.name] for field in fields(Levels)))
        return cls(saved["column"], levels, saved["reference"])


class Spline(Term):
    """A piecewise-linear function of a number. The basis has a hat function (a linear B-spline)
    for each knot, and last an indicator of missing values.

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

    kind, has_own_strength = "curve", True
    saved_keys = "column", "knots", "fill", "means"

    def __init__(self, column: int, knots: Array, fill: float, means: Array) -> None:
        ramps = ((np.append(knots, fill)[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
        super().__init__(column, knots, knots[[0, -1]], sparse.csr_array(ramps))
        self.fill, self.means = fill, means
        self.suffixes = [f":ramp{k}" for k in range(len(means))]

    @classmethod
    def learn(cls, column: int, x: Array, weights: Array, fill: float, ramps: int) -> Self:
        """A curve with its knots at the weighted quantiles of the sample `x`."""
        knots = quantile_knots(x, weights, ramps)
        curve = cls(column, knots, fill, np.zeros(len(knots) - 1))
        basis = local_basis([curve], Cells(x[:, None], {column: 0}, {}))
        curve.means = weights / weights.sum() @ basis @ curve.transform
        return curve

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
    # If the k heaviest values are capped, the others have the remaining ramps to divide.
    remainders = np.cumsum(np.sort(mass))[::-1][:ramps]
    mass = np.minimum(mass, np.min(remainders / np.arange(ramps, 0, -1)))
    middle = np.cumsum(mass) - mass / 2
    ranks = np.interp(np.linspace(middle[0], middle[-1], ramps + 1), middle, range(len(mass)))
    # A rank halfway between two values always rounds up, whatever the rounding error in it.
    return np.unique(distinct[np.floor(ranks.round(6) + 0.5).astype(int)])


class Indicator(Term):
    """1 where the number is missing, below `fence` or above `fence`, as `case` says."""

    kind, transform = "indicator", sparse.eye_array(1, format="csr")
    saved_keys = "column", "case", "share", "fence"

    def __init__(self, column: int, case: str, share: float, fence: float = np.nan) -> None:
        """`share` is the fraction of the training rows that the indicator marks."""
        self.column, self.case, self.share, self.fence = column, case, share, fence
        self.means, self.suffixes = np.array([share], float), [f"=({case})"]
        # A far-off code stands for a missing value, unless most rows have it, as 999 for "never".
        self.missing_index = 0 if case == MISSING or share < 0.5 else None
        self.note = f"{100 * share:.3g}% {case}"
        self._beyond = np.nextafter(fence, _DIRECTIONS[case])

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        x = cells.number(self.column)[:, None]
        compare = np.less if self.case == FAR_BELOW else np.greater
        is_marked = np.isnan(x) if self.case == MISSING else compare(x, self.fence)
        return np.zeros(x.shape, np.int8), is_marked

    def breakpoints(self, column: int) -> Array:
        """The fence and the first float beyond it. Both are NaN for missing values."""
        return np.array([self.fence, self._beyond])

    def grid(self, points: int) -> dict[str, Array]:
        return {self.case: np.array([self._beyond])}

    def sql(self, heights: Sequence[Any], joins: sql.Joins) -> str:
        sign = "<" if self.case == FAR_BELOW else ">"
        test = "IS NULL" if self.case == MISSING else f"{sign} {sql.real(self.fence)}"
        return f"CASE WHEN {sql.number(self.column)} {test} THEN {sql.real(*heights)} ELSE 0 END"


class Pair(Term):
    """The tensor product of two terms of one column each, which are called its margins.

    Coefficient c multiplies column `products[0, c]` of the first margin's design by column
    `products[1, c]` of the second's. The margins have dense transforms, which centre those columns.
    So at any value of one input column, the pair averages to 0 over the other.
    """

    kind, scale, has_own_strength = "pair", 1.0, True
    saved_keys: ClassVar[tuple[str, ...]] = "margins", "products", "means"

    def __init__(self, margins: Sequence[Term], products: Array, means: Array) -> None:
        self.margins, self.products, self.means = margins, products, means
        u, v = (margin.transform[:, chosen] for margin, chosen in zip(margins, products))
        self.transform = sparse.csr_array((u[:, None] * v).reshape(-1, len(means)))
        self.labels = [[f"[{k}]" for k in range(m.transform.shape[1])] for m in margins]

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(margin.column for margin in self.margins)

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        """The Kronecker product of the margins' bases, row by row."""
        (i, u), (j, v) = (margin.basis(cells) for margin in self.margins)
        shape = i.shape[1] * j.shape[1], len(i)  # with the rows last, NumPy's inner loops are long
        indices = i.T[:, None] * len(self.margins[1].transform) + j.T
        return indices.reshape(shape).T, (u.T[:, None] * v.T).reshape(shape).T

    def breakpoints(self, column: int) -> Array:
        return self.margins[self.columns.index(column)].breakpoints(column)

    def names(self, columns: Any) -> list[str]:
        (first, second), (a, b) = (columns[i] for i in self.columns), self.labels
        return [f"{first}{a[j]}:{second}{b[k]}" for j, k in self.products.T.tolist()]

    def sql(self, heights: Sequence[Any], joins: sql.Joins) -> str:
        first, second = self.margins
        rows = np.reshape(heights, (len(first.transform), -1))
        return first.sql([second.sql(row, joins) for row in rows], joins)

    def to_saved(self) -> dict[str, Any]:
        margins = [margin.to_saved() for margin in self.margins]
        return super().to_saved() | {"margins": margins, "searched": self.is_searched}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        margins = [(Groups if "groups" in m else Spline).from_saved(m) for m in saved["margins"]]
        pair = super().from_saved(saved | {"margins": margins})
        pair.is_searched = saved.get("searched", False)
        return pair


class Product(Pair):
    """The textbook interaction: a number, or each level but the reference, times the other's.

    It shares the strength that `l2` sets. It is fitted centred, and reported multiplied out.
    """

    kind, has_own_strength, has_units = "product", False, True
    saved_keys = "margins", "labels", "scale", "means"

    def __init__(self, margins: Sequence[Term], labels: Any, scale: float, means: Array) -> None:
        """For each margin, `labels` has what follows the column's name: "" or each "=level"."""
        super().__init__(margins, np.indices([*map(len, labels)]).reshape(2, -1), means)
        self.labels, self.scale = list(labels), scale


KINDS: dict[str, Any] = {k.kind: k for k in (Category, Curve, Indicator, Pair, Product)}
