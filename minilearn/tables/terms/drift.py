"""Comparing new rows with the training rows: far values are clipped, and changes are reported.

Four kinds of cell are counted in each column: missing ones, levels that training rarely or never
saw, numbers outside the training range, and percentages that look like fractions. A count is
reported if it is far higher than in training, and if that cannot be chance by the exact
conditional test of two Poisson rates, with Bonferroni's correction for the number of columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betainc

from minilearn.engine import Array, inputs, is_sparse, matrix
from minilearn.tables.reading.levels import UNSEEN, Levels
from minilearn.tables.reading.ranges import unbounded
from minilearn.tables.reading.readings import NUMBER
from minilearn.tables.terms.numbers import Numbers, clipped

# Distances beyond the training range, in widths of that range:
LIMIT = 1.5  # numbers are clipped here. For a normal column, it is about where Tukey's fences are
ABSURD = 20  # one such number is reported, however many rows come with it

ODDS_RATIO = 5  # of new rows against training rows, from which a kind of cell is far more common
ALPHA = 1e-5  # the significance level, which is low because rows are often scored one by one
ALPHA_IF_NEW = 0.1  # for a kind of cell that training never had, and so learned nothing about


class Tally(NamedTuple):
    """The new cells of one kind in one column."""

    column: int
    cells: Any  # their number
    expected: float  # the fraction of such cells in rows like the training rows
    kind: str  # the words for them, to follow "3 of 10 rows in 'age'"
    is_absurd: bool = False


@dataclass(eq=False)
class Baseline:
    """What the training rows were like. Arrays have an entry for each column of `Numbers`."""

    rows: float
    ranges: Array  # the least and the greatest value, or infinite for a column that is not checked
    missing: Array  # the fraction of missing cells
    small_percentages: dict[int, float]  # for columns written with %, the fraction within ±1%
    clips: bool

    @cached_property
    def limits(self) -> Array:
        """The bounds to which new numbers are clipped. No training value lies beyond them."""
        return self._bounds[1] if self.clips else unbounded(len(self.missing))

    @cached_property
    def _bounds(self) -> list[Array]:
        """The ranges as they are, and widened by LIMIT and by ABSURD.

        The first is made finite, so that an infinite cell lies outside it in every column.
        """
        width = np.diff(self.ranges, axis=0) * [[-1], [1]]
        return [np.nan_to_num(self.ranges), *(self.ranges + k * width for k in (LIMIT, ABSURD))]

    @property
    def _outside(self) -> float:
        """The expected fraction outside a range: two training rows lie outside that of the rest."""
        return 2 / max(self.rows, 2)

    def check_numbers(
        self, values: Any, numbers: Numbers, first_row: int, names: list[Any]
    ) -> tuple[Any, bool, list[Tally]]:
        """The values within the limits, whether any is missing, and the unusual cells."""
        counts = np.zeros((4, values.shape[1]), int)
        for rows in matrix(values).blocks():
            self._count(matrix(values).block(rows), counts, first_row + rows.start, names)
        tallies = [
            Tally(numbers.columns[j], count, expected, "are within ±1%, as fractions would be")
            for j, expected in self.small_percentages.items()
            if not is_sparse(values) and (count := np.count_nonzero(np.abs(values[:, j]) <= 1))
        ]
        is_suspect = _is_far_more(counts[0], self.missing, values.shape[0]) | (counts[2] > 0)
        is_suspect |= _is_far_more(counts[1], self._outside, values.shape[0])
        for j in is_suspect.nonzero()[0].tolist():
            tallies += self._tallies(j, numbers, *counts[:, j].tolist())
        has_missing, has_far = bool(counts[0].any()), counts[2].any()
        # The zeros of a sparse matrix are not counted, but they too may lie beyond the limits.
        if self.clips and (has_far or (is_sparse(values) and np.clip(0, *self.limits).any())):
            values = clipped(values, self.limits)
        return values, has_missing, tallies

    def _count(self, block: Any, counts: Array, first_row: int, names: list[Any]) -> None:
        """Add to each column's counts of cells that are missing, and outside each of `_bounds`."""
        cells, columns = _unusual_cells(block, *self._bounds[0])
        if not len(cells):
            return
        if is_sparse(block) or np.isinf(cells).any():
            refuse_infinity(block, first_row, names)
        is_missing = np.isnan(cells)
        np.add.at(counts[0], columns[is_missing], 1)
        cells, columns = cells[~is_missing], columns[~is_missing]
        for count, (low, high) in zip(counts[1:], self._bounds if len(cells) else ()):
            np.add.at(count, columns[(cells < low[columns]) | (cells > high[columns])], 1)

    def _tallies(
        self, j: int, numbers: Numbers, missing: int, outside: int, far: int, absurd: int
    ) -> Iterator[Tally]:
        column, show = numbers.columns[j], numbers.readings.get(j, NUMBER).show
        if missing:
            yield Tally(column, missing, self.missing[j], "are missing")
        if outside:
            trained = f"the training range, {show(self.ranges[0, j])} to {show(self.ranges[1, j])}"
            yield Tally(column, outside, self._outside, f"lie outside {trained}")
            if far:
                fate = ", and are clipped" if self.clips else ""
                yield Tally(column, far, 0, f"lie far outside {trained}{fate}", absurd > 0)

    def is_change(self, tally: Tally, rows: int, columns: int) -> bool:
        """Whether the cells are far more common among `rows` new rows than chance allows."""
        count, expected = tally.cells, tally.expected
        if not _is_far_more(count, expected, rows):
            return False
        p_value = betainc(count, expected * self.rows + 1, rows / (rows + self.rows))
        return tally.is_absurd or p_value * columns < (ALPHA if expected else ALPHA_IF_NEW)


def _is_far_more(count: Any, expected: Any, rows: int) -> Any:
    """Whether the odds of such a cell are over ODDS_RATIO times the expected odds."""
    return count * (1 - expected) > ODDS_RATIO * expected * (rows - count)


def check_levels(column: int, codes: Array, levels: Levels) -> Iterator[Tally]:
    """The unusual cells of a categorical column."""
    missing, unknown = levels.codes.get(""), len(levels.names) - 1 if levels.has_pool else UNSEEN
    if count := np.count_nonzero(codes == unknown):
        kind = "have a level that training rarely or never saw"
        kind += ", or are missing" if missing is None else ""
        yield Tally(column, count, levels.rare_fraction, kind)
    if missing is not None and (count := np.count_nonzero(codes == missing)):
        yield Tally(column, count, levels.fractions[missing], "are missing")


def describe(changes: list[Tally], rows: int, names: list[Any]) -> str:
    """The text of the warning."""
    lines = [
        f"{change.cells:,} of {rows:,} rows in {names[change.column]!r} {change.kind}"
        + (f" ({100 * change.expected:.2g}% were expected)" if change.expected else "")
        for change in sorted(changes, key=lambda change: -change.cells)[:20]
    ]
    lines += [f"and {len(changes) - len(lines):,} more changes"] * (len(changes) > len(lines))
    return (
        "These rows differ from the training rows, so their predictions may be wrong. Check their "
        "units, spellings and codes, or fit on rows like them.\n  " + "\n  ".join(lines)
    )


def _unusual_cells(block: Any, low: Array, high: Array) -> tuple[Array, Array]:
    """The cells that are NaN or outside their column's bounds, and the column of each."""
    if is_sparse(block):
        cells, columns = block.data, block.indices
        unusual = np.flatnonzero(~((cells >= low.take(columns)) & (cells <= high.take(columns))))
        return cells[unusual], columns[unusual]
    unusual = np.flatnonzero(~((block >= low) & (block <= high)))
    rows, columns = np.divmod(unusual, max(1, block.shape[1]))
    return block[rows, columns], columns


def refuse_infinity(block: Any, first_row: int, names: list[Any]) -> None:
    """Refuse infinity, and in a sparse matrix also NaN."""
    if is_sparse(block):
        inputs.check_finite(block, "The sparse X", first_row, names)
    elif np.isinf(block).any():
        inputs.check_finite(np.where(np.isnan(block), 0, block), "X", first_row, names)
