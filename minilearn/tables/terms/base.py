"""What a term is, and the cells that it reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.engine.matrix import is_sparse, matrix

# An indicator has no units, so it is penalised as a balanced one. Its own standard deviation would
# leave the rarest levels, which have the least evidence, the least restrained.
INDICATOR_SCALE = 0.5


@dataclass
class Cells:
    """Some rows of a table once they are read: numbers with NaN for gaps, and levels' codes."""

    numbers: Any  # a matrix
    places: Mapping[int, int]  # of each input column in it
    codes: Mapping[int, Array]  # by input column

    def number(self, column: int) -> Array:
        if is_sparse(self.numbers):
            return self.numbers[:, [self.places[column]]].toarray()[:, 0]
        return self.numbers[:, self.places[column]].astype(float, copy=False)

    def take(self, rows: slice | Array) -> Cells:
        codes = {i: own[rows] for i, own in self.codes.items()}
        return Cells(matrix(self.numbers).take(rows), self.places, codes)

    @staticmethod
    def stack(parts: Sequence[Cells]) -> Cells:
        """The rows of all these, in float64."""
        numbers = matrix(parts[0].numbers).stack([part.numbers for part in parts])
        codes = {i: np.concatenate([part.codes[i] for part in parts]) for i in parts[0].codes}
        return Cells(numbers.astype(float, copy=False), parts[0].places, codes)


class Prior(NamedTuple):
    """Each coefficient times its scale is normal about 0, with a precision called the strength."""

    scales: Array
    has_own_strength: bool = False  # or else it shares the one that `l2` sets


class Term:
    """A part of the log-odds: `basis(rows) @ transform @ coefficients`.

    The basis is local, with a few entries in each row, so that a term with thousands of
    coefficients costs no more than one with a few. The transform keeps the prior diagonal.
    """

    kind: ClassVar[str]
    columns: tuple[int, ...]  # the input columns that it reads
    means: Array  # of its columns of the design matrix, in training
    reference: int | None = None  # the coefficient that reports measure the others from
    is_exclusive = False  # no training row has two of its columns

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        """The places and the values of each row's entries, both of shape (rows, entries)."""
        raise NotImplementedError

    @cached_property
    def transform(self) -> Any:
        """A sparse matrix of shape (basis functions, coefficients)."""
        return sparse.eye_array(len(self.means), format="csr")

    def prior(self) -> Prior:
        raise NotImplementedError

    def names(self, columns: Sequence[Any]) -> list[str]:
        """Of its coefficients, given those of the input columns."""
        raise NotImplementedError

    def effect(self, cells: Cells, weight: Array) -> Array:
        """Its part in each row's logits, measured from the average training row's."""
        places, values = self.basis(cells)
        at_places = (self.transform @ weight)[places]
        return np.einsum("ne,nek->nk", values, at_places) - self.means @ weight

    def design(self, cells: Cells) -> Any:
        """Its columns of the design matrix, sparse."""
        return local_basis([self], cells) @ self.transform

    def sql(self, weight: Array) -> str:
        """`design(cells) @ weight` for one output, written with `minilearn.tables.sql`."""
        raise NotImplementedError

    def to_saved(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        raise NotImplementedError


def local_basis(terms: Sequence[Term], cells: Cells) -> Any:
    """The bases of these terms side by side, as one CSR matrix."""
    places, values = zip(*(term.basis(cells) for term in terms))
    *offsets, width = accumulate((term.transform.shape[0] for term in terms), initial=0)
    rows, entries = len(places[0]), [own.shape[1] for own in places]
    index = np.int32 if rows * sum(entries) < 2**31 else np.int64
    all_places: Array = np.hstack(places, dtype=index)
    all_places += np.array(offsets, index).repeat(entries)
    starts = np.arange(rows + 1, dtype=index) * sum(entries)
    basis = sparse.csr_array((np.hstack(values).ravel(), all_places.ravel(), starts), (rows, width))
    basis.eliminate_zeros()
    basis.data = basis.data.astype(float, copy=False)  # last, since levels need only a byte each
    return basis
