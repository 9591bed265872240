"""The levels of a categorical column: their spellings merged, and the rare ones pooled."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine.checks import Array, listing
from minilearn.tables.reading.cells import as_text, loosely, map_cells
from minilearn.tables.reading.counts import UNSEEN, Counts, Spellings, merge_spellings

MANY_LEVELS = 20  # more than this are enough to learn their spread from, and too many to list
MOST_LEVELS = 100_000
SMALL_SHARE = 0.01  # of the weight; in a small table, a level that has it needs fewer rows
# If this share of the rows have a value that is in no other row, the column is mostly identifiers.
IDENTIFIER_SHARE = 1 / 3
MISSING, OTHER = "(missing)", "(other)"
IDENTIFIER = "an identifier or free text: no value is frequent enough to learn from"
ROUNDING = 1e-9  # of a sum of weights, which must not take a level below its limit


@dataclass(eq=False)
class Levels:
    """How the cells of one column are read as levels."""

    names: list[str]  # a pool of rare values comes last
    shares: Array  # of the training weight
    codes: dict[str, int]  # each kept spelling's level, both tidied and as it was written
    pooled: list[Any] | None  # the outlines of the pool's values. None: it takes every other value
    exact: bool  # it was a pandas categorical, whose values are taken as they are
    is_ordered: bool = False

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.codes, self.exact)

    def find(self, value: Any) -> int:
        """A cell's level, or UNSEEN."""
        code = self._spellings(value)
        if code == UNSEEN and self._is_pooled(as_text(value, self.exact)):
            return len(self.names) - 1
        return code

    def _is_pooled(self, text: str) -> bool:
        if self.pooled is None or outline(text) in self.pooled:
            return True
        return zlib.crc32(loosely(text).encode(errors="replace")) in self.pooled  # in format 1

    def read(self, values: Any) -> Array:
        return map_cells(self.find, values, np.min_scalar_type(-len(self.names) - 1))

    def to_saved(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "shares": self.shares,
            "codes": self.codes,
            "pooled": self.pooled,
            "exact": self.exact,
            "ordered": self.is_ordered,
        }

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Levels:
        return Levels(
            *(saved[key] for key in ("names", "shares", "codes", "pooled", "exact", "ordered"))
        )


def outline(text: str) -> str:
    """Its ends and length: enough to know a rare value again without keeping it, in SQL too."""
    return f"{text[:1]}{len(text)}{text[-1:]}"


def learn_levels(
    name: Any, counts: Counts, dtype: Any, min_count: float, max_levels: int | None
) -> tuple[Levels | None, str]:
    """The levels, or None if the column is of no use, and the reason in words."""
    exact, least = isinstance(dtype, pd.CategoricalDtype), _least_weight(counts, min_count)
    if len(counts.weights) > MOST_LEVELS:  # settle what can be, before spellings are compared
        _check_count(name, int(np.sum(counts.weights >= least)), max_levels)
        if counts.weights[0] < least:
            return None, IDENTIFIER
    groups = [
        (sum(cells.values()), list(dict.fromkeys(as_text(value, exact) for value in cells)))
        for cells in merge_spellings(counts, f"column {name!r}", exact)
    ]
    groups.sort(key=lambda group: (-group[0], group[1][0]))
    if len(groups) == 1:
        return None, "constant" if groups[0][1] != [""] else "empty"
    count = min(sum(weight >= least for weight, _ in groups), max_levels or len(groups))
    count += len(groups) == count + 1 and count > 0  # a pool of one is no gain
    kept, rare = groups[:count], groups[count:]
    if not kept:
        return None, IDENTIFIER
    if is_ordered := exact and bool(dtype.ordered):
        ranks = {as_text(value, exact): rank for rank, value in enumerate(dtype.categories)}
        kept.sort(key=lambda group: ranks.get(group[1][0], len(ranks)))
    names, weights = [texts[0] or MISSING for _, texts in kept], [weight for weight, _ in kept]
    if rare:
        names, weights = [*names, OTHER], [*weights, counts.total - sum(weights)]
    # Where many values were rare, the next new one is just another of them.
    listed = groups if len(rare) <= MANY_LEVELS else kept
    places = {text: place for place, (_, texts) in enumerate(listed) for text in texts}
    cells = () if exact else (value for value in counts.values if isinstance(value, str))
    places |= {cell.strip(): places[text] for cell in cells if (text := as_text(cell)) in places}
    codes = {text: place for text, place in places.items() if place < count}
    pooled = sorted({*map(outline, places.keys() - codes)}) if listed is groups else None
    levels = Levels(names, np.array(weights) / counts.total, codes, pooled, exact, is_ordered)
    return levels, _reason([texts for _, texts in kept], len(rare), counts.is_truncated)


def _least_weight(counts: Counts, min_count: float) -> float:
    """That of a level which is kept."""
    singles = counts.rows == 1
    are_many = singles.sum() > max(MANY_LEVELS, IDENTIFIER_SHARE * counts.rows.sum())
    if are_many:  # then weights or oversampled rows must not make levels of names
        return max(
            min_count,
            SMALL_SHARE * counts.total,
            np.nextafter(counts.weights[singles].max(), np.inf),
        )
    # Rounding in scaled weights must not decide.
    return min(min_count, max(2, SMALL_SHARE * counts.total)) * (1 - ROUNDING)


def _check_count(name: Any, count: int, max_levels: int | None) -> None:
    if min(count, max_levels or count) > MOST_LEVELS:
        raise ValueError(
            f"Column {name!r} has more than {MOST_LEVELS:,} recurring values, which is the limit "
            f"on levels. Pool the rarer ones with max_levels={MOST_LEVELS} or a higher min_count, "
            "or drop the column."
        )


def _reason(spellings: Sequence[list[str]], rare: int, is_truncated: bool) -> str:
    reason = f"{len(spellings):,} levels"
    if merged := [texts for texts in spellings if len(texts) > 1]:
        reason += "; spellings merged: " + "; ".join(listing(texts) for texts in merged[:3])
    if rare:
        reason += f"; {rare:,}{' or more' * is_truncated} rare ones pooled as one more, {OTHER}"
    return reason
