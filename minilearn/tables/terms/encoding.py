"""A learned encoding, and its use: from a table to the design matrix of a linear model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array, Deferred, Encoded, inputs, is_sparse, listing
from minilearn.tables.reading.table import Table, clean_name
from minilearn.tables.terms.base import Cells, Term, local_basis
from minilearn.tables.terms.drift import Baseline, check_levels
from minilearn.tables.terms.kinds import FAR_ABOVE, FAR_BELOW, KINDS, Category, Curve, Product
from minilearn.tables.terms.numbers import Numbers

# Rows times pairs, at up to 48 bytes each. With more, the design matrix is built block by block.
MOST_STORED = 2**22


@dataclass(eq=False)
class Encoding:
    """The design matrix has a column for each of `numbers`, and then the columns of each term.

    There is one coefficient for each of those columns. Users see the `reported` ones, which are in
    the order of their own columns and leave out the reference levels.
    """

    given_names: list[Any]  # of every input column; x0, x1, ... for an array
    by_name: bool  # it was fitted on a frame, so new columns are matched by name
    numbers: Numbers
    terms: list[Term]
    baseline: Baseline
    reasons: dict[int, str]  # for `columns_`, by input column
    flags: dict[int, str]

    def __post_init__(self) -> None:
        numbers, terms = self.numbers, self.terms
        self.names = [clean_name(name) for name in self.given_names]
        self.categories = {term.column: term for term in terms if isinstance(term, Category)}
        self.curves = {term.column: term for term in terms if isinstance(term, Curve)}
        # Each term's columns of the design matrix.
        sizes = [len(term.means) for term in terms]
        ends = accumulate(sizes, initial=len(numbers.columns))
        self.spans = {term: slice(*span) for term, span in zip(terms, pairwise(ends))}
        # The means of the design matrix in training.
        self.means = np.concatenate([numbers.means, *(term.means for term in terms)])
        self.size = len(self.means)
        self.limits = self.baseline.limits  # to which `cells` clips each of `numbers`
        # The scale of each coefficient's prior.
        of_terms = np.repeat([term.scale for term in terms], sizes)
        self.scales = np.append(numbers.scale * numbers.factor, of_terms)
        # The input columns of each effect: every column by itself, and then each pair.
        self.effects: list[tuple[int, ...]] = [(i,) for i in range(len(self.names))]
        # For each coefficient, the index in `effects` of the effect that it is a part of.
        self.sources = np.pad(numbers.columns.astype(int), (0, sum(sizes)))
        # For each coefficient of a level, that of its column's reference level. Otherwise -1.
        self.references = np.full(self.size, -1)
        for term, span in self.spans.items():
            if is_pair := len(term.columns) > 1:
                self.effects.append(term.columns)
            self.sources[span] = len(self.effects) - 1 if is_pair else term.column
            if term.reference is not None:
                self.references[span] = span.start + term.reference

    @cached_property
    def coefficient_names(self) -> list[str]:
        of_terms = [name for term in self.terms for name in term.names(self.names)]
        return self.numbers.names(self.names) + of_terms

    @property
    def used(self) -> list[int]:
        """The input columns that have an effect."""
        varying = self.numbers.columns[self.numbers.std > 0].tolist()
        return sorted({*varying, *(term.columns[0] for term in self.terms)})

    def find(self, name: Any, argument: str) -> int:
        return find_column(self.names, self.by_name, name, argument)

    def main_term(self, column: int) -> tuple[Term, slice]:
        """A column's category or line, and that term's columns of the design matrix."""
        if category := self.categories.get(column):
            return category, self.spans[category]
        j = self.numbers.index_of[column]
        return self.numbers.line(column), slice(j, j + 1)

    @cached_property
    def reported(self) -> Array:
        """The indices of the coefficients that users see, in the order in which they see them.

        For an array, indicators of far values come last, so that coefficient j stays column j's.
        """
        keys = self.sources.copy()
        for term, span in self.spans.items():
            if term.case in (FAR_BELOW, FAR_ABOVE) and not self.by_name:
                keys[span] += len(self.effects)
        order = np.argsort(keys, kind="stable")
        return order[self.references[order] != order]

    @cached_property
    def to_reported(self) -> Any:
        """The matrix that maps the coefficients and the bias to the reported ones and their bias.

        Each level's coefficient loses that of its reference level, and the bias gains it.
        """
        count, references = len(self.reported), self.references[self.reported]
        relative, bases = np.flatnonzero(references >= 0), np.unique(references[references >= 0])
        rows = np.concatenate([np.arange(count), relative, np.full(len(bases) + 1, count)])
        columns = np.concatenate([self.reported, references[relative], bases, [self.size]])
        values = np.concatenate([np.ones(count), -np.ones(len(relative)), np.ones(len(bases) + 1)])
        return sparse.csr_array((values, (rows, columns)), (count + 1, self.size + 1))

    @cached_property
    def to_user_units(self) -> Any:
        """As `to_reported`, for the columns in the user's units: neither centred nor scaled."""
        numbers, count = self.numbers, len(self.numbers.columns)
        factors = np.append(numbers.factor, np.ones(self.size + 1 - count))
        # The shifts move to the bias. A product of centred columns moves to both main effects and
        # to the bias, since (u - a)(v - b) = uv - bu - av + ab. An entry is (value, to, from).
        entries = [(-numbers.shift * numbers.factor, np.full(count, self.size), np.arange(count))]
        means = np.append(numbers.mean, self.means[count:])
        for product in (term for term in self.terms if isinstance(term, Product)):
            spans = (self.main_term(column)[1] for column in product.columns)
            u, v = (np.setdiff1d(np.r_[span], self.references) for span in spans)
            u, v, uv = u[product.products[0]], v[product.products[1]], np.r_[self.spans[product]]
            factors[uv] = factor = factors[u] * factors[v]
            entries += [(-factor * means[v], u, uv), (-factor * means[u], v, uv)]
            entries += [(factor * means[u] * means[v], np.full(len(uv), self.size), uv)]
        values, rows, columns = map(np.concatenate, zip(*entries))
        moves = sparse.csr_array((values, (rows, columns)), (self.size + 1, self.size + 1))
        return self.to_reported @ (sparse.diags_array(factors) + moves)

    def with_terms(self, terms: Sequence[Term]) -> Encoding:
        """The same encoding with more terms, whose coefficients come last."""
        return replace(self, terms=[*self.terms, *terms])

    def cells(self, table: Table, owner: str) -> tuple[Cells, bool]:
        """The cells of new rows, within the limits, and whether any number is missing.

        `owner` is the estimator's name, for messages.
        """
        numbers, positions = self.numbers, self._positions_in(table, owner)
        count = len(numbers.columns)
        values = table.numbers(positions[:count], numbers.readings)
        checked = self.baseline.check(values, numbers, self.names, table.first_row)
        values, has_missing, tallies = checked
        codes = {}
        for (i, category), position in zip(self.categories.items(), positions[count:]):
            codes[i] = category.levels.read(table.column(position))
            tallies += check_levels(i, codes[i], category.levels)
        self.baseline.warn(tallies, table.rows, len(positions), self.names)
        return Cells(values, numbers.index_of, codes), has_missing

    def design(self, cells: Cells, has_missing: bool) -> Any:
        """The design matrix. Numbers that need no change are passed through, not copied."""
        count, pairs = cells.numbers.shape[0], len(self.effects) - len(self.names)
        if count * pairs > MOST_STORED and not is_sparse(cells.numbers):
            return Deferred(lambda rows: self._build(cells.take(rows), has_missing), count)
        return self._build(cells, has_missing)

    def _build(self, cells: Cells, has_missing: bool) -> Any:
        numbers = self.numbers.design(cells.numbers, has_missing)
        if not self.terms:
            return numbers
        basis, (transform, exclusive, tensors) = local_basis(self.terms, cells), self._structure
        if is_sparse(numbers):
            return sparse.hstack([numbers, basis @ transform], format="csr")
        return Encoded(numbers, basis, transform, exclusive, tensors)

    @cached_property
    def _structure(self) -> tuple[Any, list[Array], Array]:
        """The arguments of `Encoded` that are the same for all rows."""
        transforms = [term.transform for term in self.terms]
        exclusive = [np.arange(s.start, s.stop) for t, s in self.spans.items() if t.is_exclusive]
        pairs = [(i + 1) * (len(term.columns) > 1) for i, term in enumerate(self.terms)]
        tensors = np.repeat(pairs, [transform.shape[0] for transform in transforms])
        return sparse.block_diag(transforms, format="csr"), exclusive, tensors

    def _positions_in(self, table: Table, owner: str) -> list[int]:
        """The positions in this table of the number columns, and then of the categorical ones."""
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

    def to_saved(self) -> dict[str, Any]:
        return {
            "names": self.given_names,
            "by_name": self.by_name,
            "numbers": asdict(self.numbers),
            "terms": [{"kind": term.kind} | term.to_saved() for term in self.terms],
            "baseline": asdict(self.baseline),
            "reasons": self.reasons,
            "flags": self.flags,
        }

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Encoding:
        numbers, baseline = Numbers.from_saved(saved["numbers"]), Baseline(**saved["baseline"])
        terms = [KINDS[term["kind"]].from_saved(term) for term in saved["terms"]]
        notes = saved["reasons"], saved["flags"]
        return Encoding(saved["names"], saved["by_name"], numbers, terms, baseline, *notes)


def find_column(names: list[Any], by_name: bool, name: Any, argument: str) -> int:
    """The position of the column that an argument names. An array's 2 is the same as "x2"."""
    is_position = not by_name and isinstance(name, Integral)
    if (key := f"x{name}" if is_position else clean_name(name)) not in names:
        raise ValueError(f"{argument} names {name!r}, but X has {listing(names, 30)}.")
    return names.index(key)
