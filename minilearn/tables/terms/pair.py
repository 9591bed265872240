"""Interactions: what two columns do together, beyond the sum of their separate effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.tables.sql import Joins
from minilearn.tables.terms.base import Cells, MainTerm, Prior, Term
from minilearn.tables.terms.category import Groups
from minilearn.tables.terms.curve import Spline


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

    def constraints(self, column: int, x: Array) -> Array:
        design = self.design_at(*(x if i == column else self.breakpoints(i) for i in self.columns))
        return np.diff(np.moveaxis(design, self.columns.index(column), 0), axis=0)

    def names(self, columns: Any) -> list[str]:
        first, second = (columns[i] for i in self.columns)
        return [f"{first}[{j}]:{second}[{k}]" for j, k in self.products.T.tolist()]

    def sql(self, heights: Sequence[Any], joins: Joins) -> str:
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

    def uncentring(self, main_term: MainTerm, span: slice, size: int) -> Any:
        """`(u - a)(v - b) = uv - bu - av + ab` changes both main effects and the bias."""
        (first, first_span), (second, second_span) = map(main_term, self.columns)
        (u, a, u_factor), (v, b, v_factor) = first.main_effect(), second.main_effect()
        (j, k), factor = self.products, u_factor * v_factor
        products, bias = np.arange(span.start, span.stop), np.full(len(j), size)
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
