"""What two columns do together, beyond the sum of their own effects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.tables.terms.base import Cells, Prior, Term
from minilearn.tables.terms.margin import Margin


class Pair(Term):
    """A tensor product: each coefficient multiplies a function of one column by one of the other.

    Those functions are centred, so the pair averages to 0 over either column, at every value of
    the other. It learns its own strength.
    """

    kind = "pair"

    def __init__(
        self, margins: Sequence[Margin], products: Array, means: Array, is_searched: bool = False
    ) -> None:
        """`products` has a row for each margin, with the function that each coefficient takes."""
        self.margins, self.products, self.means = margins, products, means
        self.columns, self.is_searched = tuple(margin.column for margin in margins), is_searched

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        """The Kronecker product of the margins' bases, row by row."""
        (i, u), (j, v) = (margin.basis(margin.read(cells)) for margin in self.margins)
        places, shape = (
            i[:, None] * len(self.margins[1].transform) + j,
            (len(i) * len(j), i.shape[1]),
        )
        return places.reshape(shape).T, (u[:, None] * v).reshape(shape).T

    @cached_property
    def transform(self) -> Any:
        u, v = (margin.transform[:, own] for margin, own in zip(self.margins, self.products))
        return sparse.csr_array((u[:, None] * v).reshape(-1, len(self.means)))

    def on_grid(self, first: Array, second: Array) -> Array:
        """Its columns of the design matrix, for each value of one column with each of the other."""
        u, v = (
            margin.functions(x)[:, own]
            for margin, x, own in zip(self.margins, (first, second), self.products)
        )
        return u[:, None] * v

    def prior(self) -> Prior:
        return Prior(np.ones(len(self.means)), has_own_strength=True)

    def names(self, columns: Sequence[Any]) -> list[str]:
        first, second = (columns[i] for i in self.columns)
        return [f"{first}[{j}]:{second}[{k}]" for j, k in self.products.T.tolist()]

    def sql(self, weight: Array) -> str:
        first, second = self.margins
        table = (self.transform @ weight).reshape(len(first.transform), -1)
        return first.sql([second.sql(row) for row in table])

    def to_saved(self) -> dict[str, Any]:
        return {
            "margins": [margin.to_saved() for margin in self.margins],
            "products": self.products,
            "means": self.means,
            "searched": self.is_searched,
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        margins = [Margin.from_saved(margin) for margin in saved["margins"]]
        return cls(margins, saved["products"], saved["means"], saved["searched"])


class Product(Pair):
    """The textbook interaction: a number, or each level but the reference, times the other's.

    It shares the strength that `l2` sets. It is fitted centred, and `Encoding.to_own_units`
    multiplies it out.
    """

    kind = "product"

    def __init__(
        self, margins: Sequence[Margin], labels: Sequence[list[str]], scale: float, means: Array
    ) -> None:
        """`labels` follow the column's name, for each function of each margin: "" or "=level"."""
        super().__init__(margins, np.indices([len(own) for own in labels]).reshape(2, -1), means)
        self.labels, self.scale = labels, scale

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), self.scale))

    def names(self, columns: Sequence[Any]) -> list[str]:
        first, second = (columns[i] for i in self.columns)
        return [f"{first}{a}:{second}{b}" for a in self.labels[0] for b in self.labels[1]]

    def to_saved(self) -> dict[str, Any]:
        return {
            "margins": [margin.to_saved() for margin in self.margins],
            "labels": list(self.labels),
            "scale": self.scale,
            "means": self.means,
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        margins = [Margin.from_saved(margin) for margin in saved["margins"]]
        return cls(margins, saved["labels"], saved["scale"], saved["means"])
