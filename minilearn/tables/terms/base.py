"""What a term is, and the cells that it reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from minilearn.engine import Array, Matrix, is_sparse, matrix
from minilearn.tables.sql import Joins

# Every indicator is penalised as if it were 1 in half of the rows. Scaling each by its own standard
# deviation would give the weakest penalty to the rarest levels, which have the least evidence.
INDICATOR_SCALE = 0.5
LARGE_SAMPLE_ROWS = 20_000  # enough to place a curve's knots, or measure its spread, to about 1%


@dataclass
class Cells(Matrix):
    """Rows of a table after parsing, which is what terms read. Input columns go by position."""

    numbers: Any  # a dense or sparse matrix, with NaN for missing values
    index_of: Mapping[int, int]  # for each numeric input column, its index in `numbers`
    codes: Mapping[int, Array]  # for each categorical input column, the level of each row

    @property
    def shape(self) -> tuple[int, int]:
        return self.numbers.shape[0], self.numbers.shape[1] + len(self.codes)

    @property
    def cells(self) -> int:
        return matrix(self.numbers).cells + self.shape[0] * len(self.codes)

    def number(self, column: int) -> Array:
        if is_sparse(self.numbers):
            return self.numbers[:, [self.index_of[column]]].toarray()[:, 0]
        return self.numbers[:, self.index_of[column]].astype(float, copy=False)

    def take(self, rows: slice | Array) -> Cells:
        codes = {column: codes[rows] for column, codes in self.codes.items()}
        return Cells(matrix(self.numbers).take(rows), self.index_of, codes)

    @staticmethod
    def stack(parts: Sequence[Cells]) -> Cells:
        """The rows of all the parts, in float64."""
        numbers = matrix(parts[0].numbers).stack([part.numbers for part in parts])
        codes = {i: np.concatenate([part.codes[i] for part in parts]) for i in parts[0].codes}
        return Cells(numbers.astype(float, copy=False), parts[0].index_of, codes)


class Term:
    """An additive part of the log-odds: `basis(cells) @ transform @ coefficients`.

    The basis has only a few nonzero entries in each row, so a term with thousands of coefficients
    is as quick as a term with a few. The transform is chosen so that the coefficients are
    independent under the prior: each, times `scale`, is normal with mean 0, and its precision is
    called the strength. Plain numbers are not in `Encoding.terms`; a `Line` wraps one if need be.
    """

    kind: ClassVar[str]
    saved_keys: ClassVar[tuple[str, ...]]  # the constructor's arguments, which a file holds
    column: int  # the input column of a term that reads only one
    transform: Any  # a matrix of shape (basis functions, coefficients)
    means: Array  # the training means of the term's columns of the design matrix
    suffixes: list[str]  # each coefficient is named by its column and a suffix, such as "=red"
    margins: Sequence[Term] = ()  # the two terms that a pair multiplies
    scale = INDICATOR_SCALE
    has_own_strength = False  # otherwise the term shares the strength that `l2` sets
    reference: int | None = None  # the coefficient that reports compare the others with
    missing_index: int | None = None  # the coefficient that marks missing values
    case = note = ""  # if the term marks unusual values: which ones, and their fraction in words
    has_units = False  # whether its coefficients are for one unit of each number that it reads
    is_exclusive = False  # whether each training row is nonzero in only one of the term's columns
    is_searched = False  # whether a search chose the term, which invalidates tests of it

    @property
    def columns(self) -> tuple[int, ...]:
        """The input columns that the term reads."""
        return (self.column,)

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        """The indices and values of each row's nonzero basis functions, both (rows, entries)."""
        raise NotImplementedError

    def design(self, cells: Cells) -> Any:
        """The term's columns of the design matrix. They are sparse if `transform` is."""
        return local_basis([self], cells) @ self.transform

    def design_at(self, *axes: Array) -> Any:
        """`design` at every combination of the given numbers or codes for each input column."""
        values = dict(zip(self.columns, map(np.ravel, np.meshgrid(*axes, indexing="ij"))))
        index_of = {column: j for j, column in enumerate(values)}
        return self.design(Cells(np.column_stack(list(values.values())), index_of, values))

    def breakpoints(self, column: int) -> Array:
        """The values of one of its input columns between which the term is linear."""
        raise NotImplementedError

    def names(self, columns: Any) -> list[str]:
        """The names of the coefficients. `columns[i]` is the name of input column i."""
        return [f"{columns[self.column]}{suffix}" for suffix in self.suffixes]

    def grid(self, points: int) -> dict[str, Array]:
        """The values at which to show the term, by their label. Ordinary values have the label "".

        There are none by default. A number's `Line` gives about `points` evenly spaced ones.
        """
        return {}

    def as_given(self, values: Array) -> Any:
        """Values of the input column in the form that the user knows, such as dates or names."""
        return values

    def describe(self, effect_range: float, deviation: float) -> str:
        """The term in words, given the range of its effect and its prior's standard deviation."""
        return self.kind

    def sql(self, heights: Sequence[Any], joins: Joins) -> str:
        """The sum of the basis functions times `heights`, which are numbers or SQL expressions."""
        raise NotImplementedError

    def to_saved(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.saved_keys}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(*(saved[key] for key in cls.saved_keys))


def local_basis(terms: Sequence[Term], cells: Cells) -> Any:
    """The bases of these terms side by side, as one CSR matrix."""
    indices, values = zip(*(term.basis(cells) for term in terms))
    *offsets, width = accumulate((term.transform.shape[0] for term in terms), initial=0)
    rows, entries = len(indices[0]), [part.shape[1] for part in indices]
    dtype = np.int32 if rows * sum(entries) < 2**31 else np.int64
    columns: Array = np.hstack(indices, dtype=dtype)
    columns += np.array(offsets, dtype).repeat(entries)
    starts = np.arange(rows + 1, dtype=dtype) * sum(entries)
    basis = sparse.csr_array((np.hstack(values).ravel(), columns.ravel(), starts), (rows, width))
    basis.eliminate_zeros()
    basis.data = basis.data.astype(float, copy=False)  # converted last: levels need one byte each
    return basis
