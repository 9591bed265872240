"""The kinds of term: levels, splines and indicators for one column, and pairs of those for two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.reading.levels import MANY_LEVELS, UNSEEN, Levels
from minilearn.tables.reading.levels import MISSING as BLANK
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term, local_basis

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

    kind, is_exclusive = "category", True
    reference: int

    def __init__(self, column: int, levels: Levels, reference: int = 0) -> None:
        self.levels, self.reference, self.means = levels, reference, levels.fractions
        self.missing = levels.names.index(BLANK) if BLANK in levels.names else None
        count = len(self.means)
        # The means as the first row, above an identity matrix.
        values, indices = np.append(self.means, np.ones(count)), np.tile(np.arange(count), 2)
        starts = np.append(0, np.arange(count, 2 * count + 1))
        groups = np.arange(1, count + 1, dtype=np.int32)
        super().__init__(column, groups, sparse.csr_array((values, indices, starts)))

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), LEVEL_SCALE), len(self.means) > MANY_LEVELS)

    def names(self, columns: Any) -> list[str]:
        return [f"{columns[self.column]}={level}" for level in self.levels.names]

    def grid(self, points: int) -> dict[str, Array]:
        return {"": np.arange(len(self.means))}

    def as_given(self, values: Array) -> Any:
        return np.array(self.levels.names, object)[values]

    def describe(self, effect_range: float, deviation: float) -> str:
        return f"random effect of {len(self.means):,} levels, standard deviation {deviation:.2f}"

    def to_saved(self) -> dict[str, Any]:
        return {"column": self.column, "reference": self.reference} | self.levels.to_saved()

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["column"], Levels.from_saved(saved), saved["reference"])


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
        basis = local_basis([curve], Cells(x[:, None], {column: 0}, {}))
        curve.means = weights / weights.sum() @ basis @ curve.transform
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
        self.means, self.marks_far_values = np.array([share], float), case != MISSING
        # A far-off code stands for a missing value, unless most rows have it, as 999 for "never".
        self.missing = 0 if case == MISSING or share < 0.5 else None
        self._beyond = np.nextafter(fence, _DIRECTIONS[case])

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        x = cells.number(self.column)[:, None]
        compare = np.less if self.case == FAR_BELOW else np.greater
        is_marked = np.isnan(x) if self.case == MISSING else compare(x, self.fence)
        return np.zeros(x.shape, np.int8), is_marked

    def prior(self) -> Prior:
        return Prior(np.array([INDICATOR_SCALE]))

    def breakpoints(self, column: int) -> Array:
        """The fence and the first float beyond it. Both are NaN for missing values."""
        return np.array([self.fence, self._beyond])

    def names(self, columns: Any) -> list[str]:
        return [f"{columns[self.column]}=({self.case})"]

    def grid(self, points: int) -> dict[str, Array]:
        return {self.case: self.breakpoints(self.column)[1:]}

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

    kind = "pair"

    def __init__(self, margins: Sequence[Term], products: Array, means: Array) -> None:
        self.margins, self.products, self.means = margins, products, means
        u, v = (margin.transform[:, chosen] for margin, chosen in zip(margins, products))
        self.transform = sparse.csr_array((u[:, None] * v).reshape(-1, len(means)))

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(margin.column for margin in self.margins)

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        """The Kronecker product of the margins' bases, row by row."""
        (i, u), (j, v) = (margin.basis(cells) for margin in self.margins)
        shape = i.shape[1] * j.shape[1], len(i)  # with the rows last, NumPy's inner loops are long
        indices = i.T[:, None] * len(self.margins[1].transform) + j.T
        return indices.reshape(shape).T, (u.T[:, None] * v.T).reshape(shape).T

    def design_at(self, *values: Array) -> Array:
        """The design at each value of the first column with each of the second, on three axes."""
        u, v = (m.design_at(x)[:, k] for m, x, k in zip(self.margins, values, self.products))
        return u[:, None] * v

    def prior(self) -> Prior:
        return Prior(np.ones(len(self.means)), has_own_strength=True)

    def breakpoints(self, column: int) -> Array:
        return self.margins[self.columns.index(column)].breakpoints(column)

    def rises(self, column: int, x: Array) -> Array:
        design = self.design_at(*(x if i == column else self.breakpoints(i) for i in self.columns))
        return np.diff(np.moveaxis(design, self.columns.index(column), 0), axis=0)

    def names(self, columns: Any) -> list[str]:
        first, second = (columns[i] for i in self.columns)
        return [f"{first}[{j}]:{second}[{k}]" for j, k in self.products.T.tolist()]

    def sql(self, heights: Sequence[Any], joins: sql.Joins) -> str:
        first, second = self.margins
        rows = np.reshape(heights, (len(first.transform), -1))
        return first.sql([second.sql(row, joins) for row in rows], joins)

    def to_saved(self) -> dict[str, Any]:
        shared = {"margins": [margin.to_saved() for margin in self.margins], "means": self.means}
        return shared | {"products": self.products, "searched": self.is_searched}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        pair = cls(_saved_margins(saved), saved["products"], saved["means"])
        pair.is_searched = saved["searched"]
        return pair


class Product(Pair):
    """The textbook interaction: a number, or each level but the reference, times the other's.

    It shares the strength that `l2` sets. It is fitted centred, and reported multiplied out.
    """

    kind = "product"

    def __init__(
        self, margins: Sequence[Term], labels: Sequence[list[str]], scale: float, means: Array
    ) -> None:
        """For each margin, `labels` has what follows the column's name: "" or each "=level"."""
        super().__init__(margins, np.indices([*map(len, labels)]).reshape(2, -1), means)
        self.labels, self.scale = labels, scale

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), self.scale))

    def names(self, columns: Any) -> list[str]:
        first, second = (columns[i] for i in self.columns)
        return [f"{first}{a}:{second}{b}" for a in self.labels[0] for b in self.labels[1]]

    def uncentring(self, encoding: Any) -> Any:
        """The matrix that turns the coefficients into corrections to both main effects and to the
        bias, since `(u - a)(v - b) = uv - bu - av + ab`.
        """
        (first, first_span), (second, second_span) = map(encoding.main_term, self.columns)
        (u, a, u_factor), (v, b, v_factor) = first.main_effect(), second.main_effect()
        (j, k), factor, size = self.products, u_factor * v_factor, encoding.size
        products, bias = encoding.spans[self].start + np.arange(len(j)), np.full(len(j), size)
        rows = np.concatenate([products, first_span.start + u[j], second_span.start + v[k], bias])
        changes = factor * np.concatenate([-b[k], -a[j], a[j] * b[k]])
        values = np.append(np.full(len(j), factor - 1), changes)
        return sparse.csr_array((values, (rows, np.tile(products, 4))), (size + 1, size + 1))

    def to_saved(self) -> dict[str, Any]:
        shared = {"margins": [margin.to_saved() for margin in self.margins], "means": self.means}
        return shared | {"labels": list(self.labels), "scale": self.scale}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(_saved_margins(saved), saved["labels"], saved["scale"], saved["means"])


def _saved_margins(saved: dict[str, Any]) -> list[Term]:
    return [(Groups if "groups" in m else Spline).from_saved(m) for m in saved["margins"]]
