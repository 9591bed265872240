"""What a number's effect has beyond a straight line."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.tables import sql
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term

CAPPING_ROUNDS = 10  # each lowers the total, and with it the cap


class Curve(Term):
    """A piecewise-linear function. Coefficient k is its rise from `knots[k]` to `knots[k + 1]`.

    So the design matrix holds ramps from 0 to 1, and the prior is a random walk about the line.
    A gap counts as `fill`.
    """

    kind = "curve"

    def __init__(self, column: int, knots: Array, fill: float, means: Array) -> None:
        self.columns, self.knots, self.fill, self.means = (column,), knots, fill, means

    @classmethod
    def learn(cls, column: int, x: Array, weights: Array, fill: float, ramps: int) -> Self:
        """Knots at the weighted quantiles of a sample."""
        present = ~np.isnan(x)
        knots = quantile_knots(x[present], weights[present], ramps)
        curve = cls(column, knots, fill, np.zeros(len(knots) - 1))
        places, values = curve.basis(Cells(x[:, None], {column: 0}, {}))
        shares = np.bincount(places.ravel(), (values * weights[:, None]).ravel(), len(knots))
        curve.means = shares / weights.sum() @ curve.transform
        return curve

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        x = cells.number(self.columns[0])
        return hat_functions(np.where(np.isnan(x), self.fill, x), self.knots)

    @cached_property
    def transform(self) -> Any:
        """At a knot, the curve is the sum of the rises before it."""
        return sparse.csr_array(np.tri(len(self.knots), len(self.knots) - 1, -1))

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), INDICATOR_SCALE), has_own_strength=True)

    def names(self, columns: Sequence[Any]) -> list[str]:
        return [f"{columns[self.columns[0]]}:ramp{k}" for k in range(len(self.means))]

    def sql(self, weight: Array) -> str:
        x = sql.filled(sql.number(self.columns[0]), self.fill)
        return sql.interpolated(x, self.knots, self.transform @ weight)

    def to_saved(self) -> dict[str, Any]:
        return {
            "column": self.columns[0],
            "knots": self.knots,
            "fill": self.fill,
            "means": self.means,
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["column"], saved["knots"], saved["fill"], saved["means"])


def hat_functions(x: Array, knots: Array) -> tuple[Array, Array]:
    """The two knots around each value, and its nearness to each. Beyond the ends it is flat."""
    left = np.searchsorted(knots[1:-1], x, "right")
    share = ((x - knots[left]) / np.diff(knots)[left]).clip(0, 1)
    return np.stack([left, left + 1], axis=1, dtype=np.int16), np.stack([1 - share, share], axis=1)


def quantile_knots(x: Array, weights: Array, ramps: int) -> Array:
    """No value counts for more than one ramp's share, or a spike at 0 would take most knots."""
    distinct, inverse = np.unique(x, return_inverse=True)
    if len(distinct) <= ramps + 1:
        return distinct
    mass = np.bincount(inverse, weights)
    for _ in range(CAPPING_ROUNDS):
        mass = np.minimum(mass, mass.sum() / ramps)
    middle = np.cumsum(mass) - mass / 2
    places = np.interp(np.linspace(middle[0], middle[-1], ramps + 1), middle, range(len(mass)))
    return np.unique(distinct[np.floor(places.round(6) + 0.5).astype(int)])  # ties fall one way
