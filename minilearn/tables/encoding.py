"""A learned encoding, and its use: from a table to the matrix that a linear model reads."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from minilearn import arrays
from minilearn.arrays import Array, LazyMatrix, Matrix
from minilearn.tables.levels import UNSEEN, Levels
from minilearn.tables.table import Table

MOST_CELLS_BUILT = 2**23  # 64 MB. A larger matrix is built a block at a time, for each pass.
# An indicator has no units, so it is penalised as a balanced one. Its own standard deviation would
# leave the rarest levels, which have the least evidence, the least restrained.
INDICATOR_SPREAD = 0.5


@dataclass
class Curve:
    """Ramps for one number: ramp k rises from 0 at `knots[k]` to 1 at `knots[k + 1]`."""

    knots: Array
    means: Array  # of the ramps in training

    def ramps(self, x: Array) -> Array:
        """Shape `(ramps, rows)`."""
        ramps = (x - self.knots[:-1, None]) / np.diff(self.knots)[:, None]
        return np.clip(ramps, 0, 1, out=ramps)


@dataclass
class Numbers:
    """All number columns at once. Each becomes `(x - shift) * factor`, with `mean` for a gap."""

    columns: Array
    kinds: dict[int, str]  # those that are dates or durations, by their place in `columns`
    mean: Array
    spread: Array
    gap_share: Array  # where it is above 0, the gaps get an indicator
    shift: Array
    factor: Array
    ranges: Array  # the least and the greatest value in a sample, shape (2, columns)
    curves: dict[int, Curve]


class Terms(NamedTuple):
    """For each column of the encoded matrix, which holds `(x - shift) * factor` for some x."""

    names: list[str]
    source: Array  # the input column
    mean: Array  # in training, as encoded
    spread: Array
    shift: Array
    factor: Array
    is_ramp: Array


@dataclass
class Encoding:
    names: list[Any]  # of every input column; x0, x1, ... for an array
    by_name: bool
    numbers: Numbers
    categories: list[Levels]
    reasons: dict[int, str]
    flags: dict[int, str]
    cores: dict[int, float] = field(default_factory=dict)  # by term: the spread without outliers

    @cached_property
    def _starts(self) -> Array:
        """Where each input column's terms begin, and then the number of terms."""
        numbers, widths = self.numbers, np.zeros(len(self.names) + 1, int)
        widths[numbers.columns + 1] = 1 + (numbers.gap_share > 0)
        for j, curve in numbers.curves.items():
            widths[numbers.columns[j] + 1] += len(curve.means)
        for levels in self.categories:
            widths[levels.column + 1] = len(levels.names) - 1
        return np.cumsum(widths)

    @property
    def width(self) -> int:
        return int(self._starts[-1])

    @property
    def number_terms(self) -> Array:
        """The place of each number column's linear term."""
        return self._starts[self.numbers.columns]

    def span(self, column: int) -> slice:
        """An input column's terms: a number, its ramps and its gap indicator; or its levels."""
        return slice(self._starts[column], self._starts[column + 1])

    @cached_property
    def terms(self) -> Terms:
        numbers, source = self.numbers, np.repeat(np.arange(len(self.names)), np.diff(self._starts))
        names = [str(self.names[column]) for column in source]
        mean, shift = np.zeros((2, self.width))
        spread, factor = np.ones((2, self.width))
        is_ramp = np.zeros(self.width, bool)

        def indicators(stop: int, labels: list[str], shares: Array) -> None:
            span = slice(stop - len(labels), stop)
            names[span] = [f"{name}={label}" for name, label in zip(names[span], labels)]
            mean[span], spread[span] = shares, INDICATOR_SPREAD

        at = self.number_terms
        shift[at], factor[at] = numbers.shift, numbers.factor
        mean[at] = (numbers.mean - numbers.shift) * numbers.factor
        spread[at] = numbers.spread * np.sqrt(1 - numbers.gap_share) * numbers.factor
        for j, curve in numbers.curves.items():
            span = slice(at[j] + 1, at[j] + len(curve.knots))
            names[span] = [f"{name}:ramp{k}" for k, name in enumerate(names[span])]
            mean[span], is_ramp[span] = curve.means, True
        for j in np.flatnonzero(numbers.gap_share).tolist():
            indicators(self._starts[numbers.columns[j] + 1], ["(missing)"], numbers.gap_share[[j]])
        for levels in self.categories:
            indicators(self._starts[levels.column + 1], levels.names[1:], levels.shares[1:])
        return Terms(names, source, mean, spread, shift, factor, is_ramp)

    def _places(self, table: Table, owner: str) -> list[int]:
        """Where the numbers, and then the categories, are in this table."""
        used = [*self.numbers.columns.tolist(), *(levels.column for levels in self.categories)]
        if self.by_name and table.names is not None:
            return arrays.find_columns(table.names, [self.names[i] for i in used])
        if table.width != len(self.names):
            raise ValueError(
                f"X has {table.width} features, but {owner} is expecting {len(self.names)} "
                "features as input. Pass the columns that it was fitted on."
            )
        return used

    def matrix(
        self, table: Table, owner: str, warn: bool = True, is_checked: bool = False
    ) -> Matrix:
        """The encoded table. Data that needs no change is passed through, not copied.

        `is_checked` says that these very rows were surveyed, which saves a pass over them.
        """
        numbers, places = self.numbers, self._places(table, owner)
        count = len(numbers.columns)
        values = table.numbers(places[:count], numbers.kinds)
        codes = [c.read(table.column(i)) for c, i in zip(self.categories, places[count:])]
        unlearned = [
            (c.column, np.count_nonzero(own == UNSEEN)) for c, own in zip(self.categories, codes)
        ]
        gaps = np.zeros(count, int)
        if not is_checked or not numbers.spread.all():
            gaps = count_gaps(values, table.first_row, [self.names[i] for i in numbers.columns])
            unlearned += zip(
                numbers.columns, gaps * (numbers.gap_share == 0) * (numbers.spread > 0)
            )
        if warn and (found := [(self.names[i], n) for i, n in unlearned if n]):
            warnings.warn(
                "Levels or gaps that training never saw count as the column's average: "
                + ", ".join(f"{n:,} of {table.rows:,} rows in {name!r}" for name, n in found[:20]),
                stacklevel=4,
            )
        if self.width == count and not numbers.shift.any() and not gaps.any():
            if (numbers.factor == 1).all():
                return values
            if arrays.is_sparse(values):
                return values.multiply(numbers.factor).tocsr()
        encoded = Encoded(self, values, codes)
        return encoded[:] if table.rows * self.width <= MOST_CELLS_BUILT else encoded

    def for_training(self, matrix: Matrix) -> Matrix:
        """Sparse, if levels make nearly all cells 0: many passes over it then cost far less."""
        ramps = sum(len(curve.means) for curve in self.numbers.curves.values())
        if self.width <= 25 * (len(self.numbers.columns) + ramps + len(self.categories)):
            return matrix
        blocks = (sparse.csr_array(matrix[rows]) for rows in arrays.block_slices(matrix))
        return sparse.vstack(list(blocks), format="csr")

    def write_number(self, j: int, x: Array, out: Array) -> None:
        """Write the ramps and the gap indicator of number `j` to `out`, of shape (terms, rows)."""
        gaps = np.isnan(x)
        if self.numbers.gap_share[j]:
            out[-1] = gaps
        if curve := self.numbers.curves.get(j):
            out[1 : len(curve.knots)] = curve.ramps(np.where(gaps, self.numbers.mean[j], x))


class Encoded(LazyMatrix):
    """Keeps one number or small code for each cell, and widens only the rows asked for."""

    def __init__(self, encoding: Encoding, values: Matrix, codes: list[Array]) -> None:
        self.encoding, self.values, self.codes = encoding, values, codes
        self.shape = (values.shape[0], encoding.width)
        self.nbytes = values.shape[0] * (8 * values.shape[1] + len(codes))

    def __getitem__(self, rows: slice | Array) -> Array:
        encoding, numbers = self.encoding, self.encoding.numbers
        values = self.values[rows]
        values = (values.toarray() if arrays.is_sparse(values) else values).T
        out = np.zeros((self.shape[1], values.shape[1]))  # transposed: each term is contiguous
        scaled = values - numbers.shift[:, None]
        if (gaps := np.isnan(scaled)).any():
            np.copyto(scaled, (numbers.mean - numbers.shift)[:, None], where=gaps)
        scaled *= numbers.factor[:, None]
        out[encoding.number_terms] = scaled
        for j in {*numbers.curves, *np.flatnonzero(numbers.gap_share).tolist()}:
            encoding.write_number(j, values[j], out[encoding.span(numbers.columns[j])])
        for levels, codes in zip(encoding.categories, self.codes):
            own, codes = out[encoding.span(levels.column)], codes[rows]
            np.equal(codes, np.arange(1, len(own) + 1, dtype=codes.dtype)[:, None], out=own)
            if (unseen := codes == UNSEEN).any():
                own[:, unseen] = levels.shares[1:, None]
        return out.T


def count_gaps(values: Matrix, first_row: int, names: list[Any]) -> Array:
    """The NaN cells of each column. Infinity is an error, and in a sparse matrix so is NaN."""
    gaps = np.zeros(values.shape[1], int)
    for rows in arrays.block_slices(values):
        block = arrays.block(values, rows)
        if arrays.is_sparse(block):
            arrays.check_finite(block, "The sparse X", first_row + rows.start, names)
        elif not np.isfinite(block).all():
            missing = np.isnan(block)
            arrays.check_finite(np.where(missing, 0, block), "X", first_row + rows.start, names)
            gaps += missing.sum(axis=0)
    return gaps
