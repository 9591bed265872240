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
ALPHA = 1e-5  # the significance level, low enough to score millions of ordinary rows one by one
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
        return self._widened(LIMIT) if self.clips else unbounded(len(self.missing))

    @cached_property
    def _finite_ranges(self) -> Array:
        """An infinite cell lies outside these, even in a column that is not checked."""
        return np.nan_to_num(self.ranges)

    def _widened(self, widths: float) -> Array:
        return self.ranges + widths * np.diff(self.ranges, axis=0) * [[-1], [1]]

    def check_numbers(
        self, values: Any, numbers: Numbers, first_row: int, names: list[Any]
    ) -> tuple[Any, bool, list[Tally]]:
        """The values within the limits, whether any is missing, and the unusual cells."""
        cells, columns = unusual_cells(values, self._finite_ranges, first_row, names)
        tallies = [
            Tally(numbers.columns[j], count, expected, "are within ±1%, as fractions would be")
            for j, expected in self.small_percentages.items()
            if not is_sparse(values) and (count := np.count_nonzero(np.abs(values[:, j]) <= 1))
        ]
        is_missing = np.isnan(cells)
        if has_missing := bool(len(cells) and is_missing.any()):
            counts = np.bincount(columns[is_missing])
            tallies += [
                Tally(numbers.columns[j], counts[j], self.missing[j], "are missing")
                for j in counts.nonzero()[0]
            ]
        is_beyond_limits = is_sparse(values) and np.clip(0, *self.limits).any()  # by its zeros
        if len(cells) and not is_missing.all():
            cells, columns = cells[~is_missing], columns[~is_missing]
            tallies += self._out_of_range(cells, columns, numbers)
            is_beyond_limits |= _is_outside(cells, self.limits[:, columns]).any()
        return clipped(values, self.limits) if is_beyond_limits else values, has_missing, tallies

    def _out_of_range(self, cells: Array, columns: Array, numbers: Numbers) -> Iterator[Tally]:
        """For each column, the cells outside its range, and among those the far ones."""
        outside, far, absurd = (
            np.bincount(columns, _is_outside(cells, bounds[:, columns])).astype(int)
            for bounds in (self.ranges, self._widened(LIMIT), self._widened(ABSURD))
        )
        for j in np.flatnonzero(outside).tolist():
            column, show = numbers.columns[j], numbers.readings.get(j, NUMBER).show
            trained = f"the training range, {show(self.ranges[0, j])} to {show(self.ranges[1, j])}"
            # Two of the training rows lie outside the range of the others.
            yield Tally(column, outside[j], 2 / max(self.rows, 2), f"lie outside {trained}")
            if far[j]:
                fate = ", and are clipped" if self.clips else ""
                yield Tally(column, far[j], 0, f"lie far outside {trained}{fate}", absurd[j] > 0)

    def is_change(self, tally: Tally, rows: int, columns: int) -> bool:
        """Whether the cells are far more common among `rows` new rows than chance allows."""
        count, expected = tally.cells, tally.expected
        if count * (1 - expected) <= ODDS_RATIO * expected * (rows - count):
            return False
        p_value = betainc(count, expected * self.rows + 1, rows / (rows + self.rows))
        return tally.is_absurd or p_value * columns < (ALPHA if expected else ALPHA_IF_NEW)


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


def unusual_cells(
    values: Any, ranges: Array, first_row: int, names: list[Any]
) -> tuple[Array, ...]:
    """The cells that are missing or outside these finite ranges, and the column of each.

    Infinity is an error, and in a sparse matrix so is NaN.
    """
    found = [(np.empty(0), np.empty(0, int))]
    for rows in matrix(values).blocks():
        block = matrix(values).block(rows)
        if is_sparse(block):
            low, high = (bound.take(block.indices) for bound in ranges)
            unusual = np.flatnonzero(~((block.data >= low) & (block.data <= high)))
            cells, columns = block.data[unusual], block.indices[unusual]
        elif (is_usual := (block >= ranges[0]) & (block <= ranges[1])).all():
            continue
        else:
            unusual_rows, columns = np.divmod(np.flatnonzero(~is_usual), block.shape[1])
            cells = block[unusual_rows, columns]
        if not np.isfinite(cells).all():
            refuse_infinity(block, first_row + rows.start, names)
        found.append((cells, columns))
    return found[-1] if len(found) <= 2 else tuple(map(np.concatenate, zip(*found)))


def refuse_infinity(block: Any, first_row: int, names: list[Any]) -> None:
    """Refuse infinity, and in a sparse matrix also NaN."""
    if is_sparse(block):
        inputs.check_finite(block, "The sparse X", first_row, names)
    elif np.isinf(block).any():
        inputs.check_finite(np.where(np.isnan(block), 0, block), "X", first_row, names)


def _is_outside(cells: Array, bounds: Array) -> Array:
    return (cells < bounds[0]) | (cells > bounds[1])
