"""Comparing new rows with the training rows: far values are clipped, and changes are reported.

Four kinds of cell are counted in each column: missing ones, levels that training rarely or never
saw, numbers outside the training range, and percentages that look like fractions. A count is
reported if it is far higher than in training, and if that cannot be chance by the exact
conditional test of two Poisson rates, with Bonferroni's correction for the number of columns.
If training had no cell of some kind, the count is compared with one training cell and the test is
skipped, because the model has learned nothing about such cells.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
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

    def __post_init__(self) -> None:
        # The bounds to which new numbers are clipped. No training value lies beyond them.
        margins = LIMIT * np.diff(self.ranges, axis=0) * [[-1], [1]]
        self.limits = self.ranges + margins if self.clips else unbounded(len(self.missing))
        self._finite_ranges = np.nan_to_num(self.ranges)  # so that infinity always lies outside

    def check(
        self, values: Any, numbers: Numbers, names: list[Any], first_row: int
    ) -> tuple[Any, bool, list[Tally]]:
        """The values within the limits, whether any is missing, and the unusual cells."""
        counts, (low, high) = np.zeros((4, values.shape[1]), int), self.ranges
        for rows in matrix(values).blocks():
            cells, j = _unusual_cells(block := matrix(values).block(rows), *self._finite_ranges)
            if not len(cells):
                continue
            if not np.isfinite(cells).all():
                refuse_infinity(block, first_row + rows.start, numbers.names(names))
            with np.errstate(over="ignore"):
                widths = np.maximum(low[j] - cells, cells - high[j]) / (high - low)[j]
            kinds = np.isnan(widths), widths > 0, widths > LIMIT, widths > ABSURD
            counts += [np.bincount(j[kind], minlength=len(low)) for kind in kinds]
        tallies = list(self._tallies(values, numbers, counts))
        # The zeros of a sparse matrix are not counted, but they too may lie beyond the limits.
        has_far = counts[2].any() or (is_sparse(values) and np.clip(0, *self.limits).any())
        if self.clips and has_far:
            values = clipped(values, self.limits)
        return values, bool(counts[0].any()), tallies

    def _tallies(self, values: Any, numbers: Numbers, counts: Array) -> Iterator[Tally]:
        expected = 2 / max(self.rows, 2)  # two training rows lie outside the range of the rest
        is_suspect = counts[0] + counts[2] + _is_far_more(counts[1], expected, values.shape[0])
        for j in is_suspect.nonzero()[0].tolist():
            column, (missing, outside, far, absurd) = numbers.columns[j], counts[:, j].tolist()
            low, high = map(numbers.readings.get(j, NUMBER).show, self.ranges[:, j].tolist())
            where = f"outside the training range, {low} to {high}"
            fate = ", and are clipped" if self.clips else ""
            yield Tally(column, missing, self.missing[j], "are missing")
            yield Tally(column, outside, expected, f"lie {where}")
            yield Tally(column, far, 0, f"lie far {where}{fate}", absurd > 0)
        for j, expected in self.small_percentages.items():
            small = values.shape[0] - (abs(values[:, [j]]) > 1).sum() - counts[0, j]
            yield Tally(numbers.columns[j], small, expected, "are within ±1%, like fractions")

    def warn(self, tallies: list[Tally], rows: int, columns: int, names: list[Any]) -> None:
        """Name the cells that are far more common among `rows` new rows than chance allows."""
        lines = []
        for column, count, expected, kind, is_absurd in sorted(tallies, key=lambda t: -t.cells):
            p_value = betainc(count, expected * self.rows + 1, rows / (rows + self.rows))
            is_common = _is_far_more(count, expected or 1 / (self.rows + 1), rows)
            if is_absurd or (is_common and (p_value * columns < ALPHA or not expected)):
                usual = f" ({100 * expected:.2g}% were expected)" if expected else ""
                lines.append(f"\n  {count:,} of {rows:,} rows in {names[column]!r} {kind}{usual}")
        if lines:
            shown = "".join(lines[:20])
            more = f"\n  and {len(lines) - 20:,} more changes" if lines[20:] else ""
            warnings.warn(
                "These rows differ from the training rows, so their predictions may be wrong. "
                f"Check their units, spellings and codes, or fit on rows like them.{shown}{more}",
                stacklevel=5,
            )


def _is_far_more(count: Any, expected: float, rows: int) -> Any:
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


def _unusual_cells(block: Any, low: Array, high: Array) -> tuple[Array, Array]:
    """The cells that are NaN or outside their column's range, and the column of each."""
    if is_sparse(block):
        cells, columns = block.data, block.indices
        unusual = np.flatnonzero(~((cells >= low.take(columns)) & (cells <= high.take(columns))))
        return cells[unusual], columns[unusual]
    unusual = np.flatnonzero(~((block >= low) & (block <= high)))
    return block.flat[unusual], unusual % max(1, len(low))


def refuse_infinity(block: Any, first_row: int, names: list[Any]) -> None:
    """Refuse infinity, and in a sparse matrix also NaN."""
    if is_sparse(block):
        inputs.check_finite(block, "The sparse X", first_row, names)
    elif np.isinf(block).any():
        inputs.check_finite(np.where(np.isnan(block), 0, block), "X", first_row, names)
