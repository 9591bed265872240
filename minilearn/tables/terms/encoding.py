"""A learned encoding, and its use: from a table to the design matrix of a linear model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import inputs
from minilearn.engine.checks import Array, listing
from minilearn.engine.encoded import Deferred, Encoded
from minilearn.engine.matrix import is_sparse, matrix
from minilearn.tables.reading.counts import UNSEEN
from minilearn.tables.reading.table import Table, clean_name
from minilearn.tables.terms import KINDS, Category, Indicator, Pair, Product, Term
from minilearn.tables.terms.base import Cells, local_basis
from minilearn.tables.terms.indicator import MISSING
from minilearn.tables.terms.numbers import Numbers

# Rows times pairs, at up to 48 bytes each. With more, the design matrix is built block by block.
MOST_STORED = 2**22


@dataclass(eq=False)
class Encoding:
    """The design matrix has the numbers' columns, and then each term's.

    What users see is `reported`: in the order of their own columns, and without reference levels.
    """

    given_names: list[Any]  # of every input column; x0, x1, ... for an array
    by_name: bool
    numbers: Numbers
    terms: list[Term]
    reasons: dict[int, str]
    flags: dict[int, str]

    @cached_property
    def names(self) -> list[Any]:
        return [clean_name(name) for name in self.given_names]

    @cached_property
    def spans(self) -> dict[Term, slice]:
        """Each term's columns of the design matrix."""
        ends = accumulate(
            (len(term.means) for term in self.terms), initial=len(self.numbers.columns)
        )
        return {term: slice(*span) for term, span in zip(self.terms, pairwise(ends))}

    @cached_property
    def means(self) -> Array:
        """Of the design matrix in training."""
        return np.concatenate([self.numbers.means, *(term.means for term in self.terms)])

    @property
    def size(self) -> int:
        return len(self.means)

    @cached_property
    def coefficient_names(self) -> list[str]:
        own = [name for term in self.terms for name in term.names(self.names)]
        return self.numbers.names(self.names) + own

    @cached_property
    def effects(self) -> list[tuple[int, ...]]:
        """The input columns of each effect: every column by itself, and then any that are joint."""
        single = [(i,) for i in range(len(self.names))]
        return single + list(dict.fromkeys(t.columns for t in self.terms if len(t.columns) > 1))

    @cached_property
    def sources(self) -> Array:
        """The number of the effect that each coefficient is a part of."""
        joint = {columns: i for i, columns in enumerate(self.effects) if len(columns) > 1}
        own = [np.full(len(t.means), joint.get(t.columns, t.columns[0])) for t in self.terms]
        return np.concatenate([self.numbers.columns, *own]).astype(int)

    @cached_property
    def used(self) -> list[int]:
        """The input columns that have an effect."""
        varying = self.numbers.columns[self.numbers.std > 0].tolist()
        return sorted({*varying, *(term.columns[0] for term in self.terms)})

    def find(self, name: Any, argument: str) -> int:
        """The place of a column that an argument names. An array's also go by their numbers."""
        is_number = not self.by_name and isinstance(name, Integral)
        if (own := f"x{name}" if is_number else clean_name(name)) not in self._by_name:
            raise ValueError(f"{argument} names {name!r}, but X has {listing(self.names, 30)}.")
        return self._by_name[own]

    @cached_property
    def _by_name(self) -> dict[Any, int]:
        return {name: i for i, name in enumerate(self.names)}

    def terms_of(self, columns: tuple[int, ...]) -> list[Term]:
        return [term for term in self.terms if term.columns == columns]

    @cached_property
    def categories(self) -> dict[int, Category]:
        return {term.columns[0]: term for term in self.terms if isinstance(term, Category)}

    @cached_property
    def references(self) -> Array:
        """For each coefficient, the one that reports measure it from, or -1."""
        references = np.full(self.size, -1)
        for term, span in self.spans.items():
            if term.reference is not None:
                references[span] = span.start + term.reference
        return references

    @cached_property
    def reported(self) -> Array:
        """The coefficients that users see. In an array, far values do not move a column's place."""
        keys = self.sources.copy()
        for term, span in self.spans.items():
            if isinstance(term, Indicator) and term.case != MISSING and not self.by_name:
                keys[span] += len(self.effects)
        order = np.argsort(keys, kind="stable")
        return order[self.references[order] != order]

    @cached_property
    def to_reported(self) -> Any:
        """From the coefficients and then the bias, to the reported ones and their bias."""
        count, references = len(self.reported), self.references[self.reported]
        relative, bases = np.flatnonzero(references >= 0), np.unique(references[references >= 0])
        rows = np.concatenate([np.arange(count), relative, np.full(len(bases) + 1, count)])
        columns = np.concatenate([self.reported, references[relative], bases, [self.size]])
        values = np.concatenate([np.ones(count), -np.ones(len(relative)), np.ones(len(bases) + 1)])
        return sparse.csr_array((values, (rows, columns)), (count + 1, self.size + 1))

    @cached_property
    def to_own_units(self) -> Any:
        """The same, for the columns as they came: neither shifted, scaled nor centred."""
        numbers, count = self.numbers, len(self.numbers.columns)
        scaled = sparse.diags_array(np.append(numbers.factor, np.ones(self.size + 1 - count)))
        places = np.full(count, self.size), np.arange(count)
        shifted = sparse.csr_array((numbers.shift * numbers.factor, places), scaled.shape)
        products = (self._multiplied_out(t) for t in self.terms if isinstance(t, Product))
        return self.to_reported @ sum(products, scaled - shifted)

    def main_effect(self, column: int) -> tuple[Array, Array, float]:
        """The coefficients of a line or of the levels but the reference, their means and factor."""
        if category := self.categories.get(column):
            others = np.delete(np.arange(len(category.means)), category.reference or 0)
            return self.spans[category].start + others, category.means[others], 1.0
        j = self.numbers.places[column]
        return np.array([j]), self.numbers.mean[[j]], self.numbers.factor[j]

    def _multiplied_out(self, product: Product) -> Any:
        """What `(u - a)(v - b) = uv - bu - av + ab` adds to `to_own_units`."""
        (u, a, u_factor), (v, b, v_factor) = map(self.main_effect, product.columns)
        (j, k), factor = product.products, u_factor * v_factor
        own = self.spans[product].start + np.arange(len(j))
        rows = np.concatenate([own, u[j], v[k], np.full(len(j), self.size)])
        moved = factor * np.concatenate([-b[k], -a[j], a[j] * b[k]])
        values = np.append(np.full(len(j), factor - 1), moved)
        return sparse.csr_array((values, (rows, np.tile(own, 4))), (self.size + 1,) * 2)

    def with_terms(self, terms: Sequence[Term]) -> Encoding:
        """The same encoding with more terms, whose coefficients come last."""
        return replace(self, terms=[*self.terms, *terms])

    def cells(self, table: Table, owner: str, warn: bool = True) -> tuple[Cells, bool]:
        """A new table's cells, checked, and whether its numbers have gaps."""
        numbers, places = self.numbers, self._places(table, owner)
        count = len(numbers.columns)
        values = table.numbers(places[:count], numbers.readings)
        columns = zip(self.categories.items(), places[count:])
        codes = {i: category.levels.read(table.column(at)) for (i, category), at in columns}
        gaps = count_gaps(values, table.first_row, self._number_names)
        if warn:
            self._warn_of_unseen(codes, gaps, table.rows)
        return Cells(values, numbers.places, codes), bool(gaps.any())

    def design(self, cells: Cells, has_gaps: bool) -> Any:
        """The design matrix. Numbers that need no change are passed through, not copied."""
        if not self.terms:
            return self.numbers.design(cells.numbers, has_gaps)
        count, pairs = cells.numbers.shape[0], len(self.effects) - len(self.names)
        if count * pairs > MOST_STORED and not is_sparse(cells.numbers):
            return Deferred(partial(self._of_rows, cells, has_gaps), count)
        return self._built(cells, has_gaps)

    def _of_rows(self, cells: Cells, has_gaps: bool, rows: slice | Array) -> Any:
        return self._built(cells.take(rows), has_gaps)

    def _built(self, cells: Cells, has_gaps: bool) -> Any:
        basis = local_basis(self.terms, cells)
        numbers = self.numbers.design(cells.numbers, has_gaps)
        if is_sparse(numbers):
            return sparse.hstack([numbers, basis @ self._transform], format="csr")
        return Encoded(numbers, basis, self._transform, self._exclusive, self._tensors)

    @cached_property
    def _transform(self) -> Any:
        return sparse.block_diag([term.transform for term in self.terms], format="csr")

    @cached_property
    def _exclusive(self) -> list[Array]:
        return [np.arange(s.start, s.stop) for term, s in self.spans.items() if term.is_exclusive]

    @cached_property
    def _tensors(self) -> Array:
        numbers = [(i + 1) * isinstance(term, Pair) for i, term in enumerate(self.terms)]
        return np.repeat(numbers, [term.transform.shape[0] for term in self.terms])

    @cached_property
    def _number_names(self) -> list[Any]:
        return [self.names[i] for i in self.numbers.columns.tolist()]

    def _places(self, table: Table, owner: str) -> list[int]:
        """Where the numbers, and then the categories, are in this table."""
        used = [*self.numbers.columns.tolist(), *self.categories]
        if self.by_name and table.names is not None:
            return inputs.find_columns(table.names, [self.names[i] for i in used])
        if table.width != len(self.names):
            raise ValueError(
                f"X has {table.width} features, but {owner} is expecting {len(self.names)} "
                "features as input. Pass the columns that it was fitted on."
            )
        if self.by_name and len(used) > 1 and all(isinstance(name, str) for name in self.names):
            warnings.warn(
                f"X does not have valid feature names, so {owner} takes its columns to be "
                f"{listing(self.names)}, in that order. Pass a DataFrame to match them by name.",
                stacklevel=6,
            )
        return used

    def _warn_of_unseen(self, codes: dict[int, Array], gaps: Array, rows: int) -> None:
        unseen = {i: np.count_nonzero(own == UNSEEN) for i, own in codes.items()}
        if gaps.any():
            learned = {
                t.columns[0] for t in self.terms if isinstance(t, Indicator) and t.case == MISSING
            }
            counts = zip(self.numbers.columns.tolist(), gaps * (self.numbers.std > 0))
            unseen |= {i: count for i, count in counts if i not in learned}
        if found := [
            f"{n:,} of {rows:,} rows in {self.names[i]!r}" for i, n in unseen.items() if n
        ]:
            warnings.warn(
                "Levels or gaps that training never saw count as the column's average: "
                + ", ".join(found[:20]),
                stacklevel=5,
            )

    def to_saved(self) -> dict[str, Any]:
        return {
            "names": self.given_names,
            "by_name": self.by_name,
            "numbers": self.numbers.to_saved(),
            "terms": [{"kind": term.kind} | term.to_saved() for term in self.terms],
            "reasons": self.reasons,
            "flags": self.flags,
        }

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Encoding:
        terms = [KINDS[term["kind"]].from_saved(term) for term in saved["terms"]]
        numbers = Numbers.from_saved(saved["numbers"])
        return Encoding(
            saved["names"], saved["by_name"], numbers, terms, saved["reasons"], saved["flags"]
        )


def count_gaps(values: Any, first_row: int, names: list[Any]) -> Array:
    """The NaN cells of each column. Infinity is an error, and in a sparse matrix so is NaN."""
    gaps = np.zeros(values.shape[1], int)
    for rows in matrix(values).blocks():
        block = matrix(values).block(rows)
        if is_sparse(block):
            inputs.check_finite(block, "The sparse X", first_row + rows.start, names)
        elif not np.isfinite(block).all():
            missing = np.isnan(block)
            if np.isinf(block).any():
                inputs.check_finite(np.where(missing, 0, block), "X", first_row + rows.start, names)
            gaps += np.count_nonzero(missing, axis=0)
    return gaps
