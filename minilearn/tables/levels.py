"""The levels of a categorical column: counted, their spellings merged, the rare ones pooled."""

from __future__ import annotations

import heapq
import warnings
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minilearn.arrays import Array, listing
from minilearn.tables.cells import as_text, loosely
from minilearn.tables.table import factorize, map_cells

MOST_COUNTED = 10_000
MOST_LISTED = 1000
UNSEEN = -1
SHORT_WORDS = {"no", "y", "n", "ok", "on", "0", "1"}


@dataclass
class Tally:
    """The weight of each distinct cell. Past MOST_COUNTED, the rarest count only in `total`."""

    weights: dict[Any, float]
    total: float
    singles: set[Any]  # the cells that stand in just one row

    @staticmethod
    def of(values: Any, weights: Array | None) -> Tally:
        codes, distinct = factorize(values)
        counts = np.roll(np.bincount(codes + 1, weights, len(distinct)), -1)
        rows = (
            counts
            if weights is None
            else np.roll(np.bincount(codes + 1, weights > 0, len(distinct)), -1)
        )
        kept = np.argsort(-counts, kind="stable")[:MOST_COUNTED]
        found = {distinct[i]: float(counts[i]) for i in kept if counts[i]}
        return Tally(found, float(counts.sum()), {distinct[i] for i in kept if rows[i] == 1})

    def __add__(self, other: Tally) -> Tally:
        both = dict(self.weights)
        for value, weight in other.weights.items():
            both[value] = both.get(value, 0) + weight
        kept = heapq.nlargest(MOST_COUNTED, both.items(), key=lambda item: item[1])
        singles = self.singles.difference(other.weights) | other.singles.difference(self.weights)
        return Tally(dict(kept), self.total + other.total, singles & dict(kept).keys())

    def groups(self, name: str, exact: bool) -> list[dict[Any, float]]:
        """The cells that spell one level, most frequent first, for each level."""
        by_text: dict[str, dict[Any, float]] = {}
        for value, weight in sorted(self.weights.items(), key=lambda i: (-i[1], str(i[0]))):
            by_text.setdefault(as_text(value, exact), {})[value] = weight
        by_letters: dict[str, dict[str, float]] = {}
        for text, cells in by_text.items():
            by_letters.setdefault(text if exact else loosely(text), {})[text] = sum(cells.values())
        groups = []
        kept_apart: list[str] = []
        for spellings in by_letters.values():
            if len(spellings) == 1 or _case_is_accidental(spellings):
                groups.append({v: w for text in spellings for v, w in by_text[text].items()})
            else:
                groups += [by_text[text] for text in spellings]
                kept_apart += spellings
        if kept_apart and len(self.weights) < self.total / 2:
            warnings.warn(
                f"In {name}, {listing(kept_apart)} differ only in case or form, and stay apart. To "
                "merge them, use .str.lower(); to confirm them, use .astype('category').",
                stacklevel=2,
            )
        return groups


def _case_is_accidental(spellings: dict[str, float]) -> bool:
    """Yes, yes and YES are one word, and a rare odd spelling is a slip. AA, Aa and aa are codes."""
    word = loosely(next(iter(spellings)))
    if max(spellings.values()) >= 0.95 * sum(spellings.values()):
        return True
    if word in SHORT_WORDS:
        return True
    letters = [letter for letter in word if letter.isalpha()]
    genes = letters[::2] == letters[1::2]  # such as AaBb
    usual = {word, word.upper(), word.title(), word.capitalize()}
    is_word = len(letters) > 2 and len(set(letters)) > 1 and not genes
    return is_word and (
        len({text.removesuffix(".") for text in spellings} - usual) <= (len(letters) > 4)
    )


def digest(text: str) -> int:
    """Enough to know a rare value again, without keeping it."""
    return zlib.crc32(loosely(text).encode(errors="replace"))


class Spellings:
    """Finds a cell among known spellings: as it is, or else loosely if that is clear."""

    def __init__(self, codes: dict[str, int], exact: bool) -> None:
        self.codes, self.exact = codes, exact
        self.by_letters: dict[str, int] = {}
        for text, code in codes.items():
            if self.by_letters.setdefault(loosely(text), code) != code:
                self.by_letters[loosely(text)] = UNSEEN

    def __call__(self, value: Any) -> int:
        text = as_text(value, self.exact)
        if text in self.codes:
            return self.codes[text]
        is_literal = self.exact and isinstance(value, str)
        return UNSEEN if is_literal else self.by_letters.get(loosely(text), UNSEEN)


@dataclass
class Levels:
    """How one column becomes indicators. Level 0 is the reference, and gets none."""

    column: int
    names: list[str]  # a pool of rare values comes last
    shares: Array  # of the training weight
    codes: dict[str, int]  # each kept spelling's level
    pooled: list[int] | None  # the digests of the pool's values. None: it takes every other value
    exact: bool

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.codes, self.exact)

    def _find(self, value: Any) -> int:
        code = self._spellings(value)
        if code == UNSEEN and (
            self.pooled is None or digest(as_text(value, self.exact)) in self.pooled
        ):
            return len(self.names) - 1
        return code

    def read(self, values: Any) -> Array:
        return map_cells(self._find, values, np.min_scalar_type(-len(self.names)))


def learn_levels(
    column: int, name: Any, tally: Tally, exact: bool, min_count: float, max_levels: int
) -> tuple[Levels | None, str]:
    """The levels, or None if the column is of no use, and the reason in words."""
    groups = [
        (sum(cells.values()), list(dict.fromkeys(as_text(value, exact) for value in cells)))
        for cells in tally.groups(f"column {name!r}", exact)
    ]
    groups.sort(key=lambda group: (-group[0], group[1][0]))
    if len(groups) == 1:
        return None, "constant" if groups[0][1] != [""] else "empty"
    least = min(min_count, max(2, tally.total / 100))  # in a small table, a few rows are many
    if sum(weight >= least for weight, _ in groups) > max_levels:
        least = max(least, tally.total / 1000)
    if len(tally.singles) > max(20, len(tally.weights) / 2):  # weights must not make names levels
        heaviest_single = max(tally.weights[value] for value in tally.singles)
        least = max(least, tally.total / 100, np.nextafter(heaviest_single, np.inf))
    count = min(sum(weight >= least for weight, _ in groups), max_levels)
    count += len(groups) == count + 1 and count > 0  # a pool of one is no gain
    kept, rare = groups[:count], groups[count:]
    if not kept:
        return None, "an identifier or free text: no value is frequent enough to learn from"
    reason = f"{len(kept)} levels"
    if merged := [texts for _, texts in kept if len(texts) > 1]:
        reason += "; spellings merged: " + "; ".join(listing(texts) for texts in merged[:3])
    levels = [(weight, texts[0] or "(missing)", texts) for weight, texts in kept]
    if rare:
        more = " or more" if len(tally.weights) == MOST_COUNTED else ""
        reason += f"; {len(rare):,}{more} rare ones pooled as (other)"
        levels.append((tally.total - sum(weight for weight, _ in kept), "(other)", []))
    pooled = sorted(digest(texts[0]) for _, texts in rare) if len(rare) <= MOST_LISTED else None
    codes = {text: code for code, (_, _, texts) in enumerate(levels) for text in texts}
    shares = np.array([weight for weight, _, _ in levels]) / tally.total
    names = [level for _, level, _ in levels]
    found = Levels(column, names, shares, codes, pooled, exact)
    return found, f"{reason}; the reference is {names[0]!r}"
