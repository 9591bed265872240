"""How often each value of a column occurs, and which values are spellings of one level."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, listing
from minilearn.tables.reading.cells import as_array, as_list, as_text, factorize, loosely

MOST_COUNTED = 200_000  # distinct values: about 15 MB of short texts
BLOCK_ROWS = 2**20  # counted at a time, which bounds the hash table for a column of identifiers
UNSEEN = -1
SHORT_WORDS = {"no", "y", "n", "ok", "on", "0", "1"}
USUAL_SHARE = 0.95  # beside a spelling this common, the others are slips
LONGEST_CODE = 4  # letters. A longer word may have one spelling of its own, such as McCoy


@dataclass(frozen=True, eq=False)
class Counts:
    """The distinct values of rows with a positive weight, heaviest first. None stands for gaps.

    Counts add up, and are exact unless `is_truncated`. Then only the heaviest MOST_COUNTED values
    are kept, their counts are lower bounds, and the others count in `total` alone.
    """

    values: Array  # of Python objects
    weights: Array
    rows: Array
    total: float
    is_truncated: bool

    @staticmethod
    def of(values: Any, weights: Array | None = None) -> Counts:
        values = as_array(values)
        blocks = [slice(i, i + BLOCK_ROWS) for i in range(0, max(1, len(values)), BLOCK_ROWS)]
        if weights is None:
            return reduce(add, (_grouped(values[b], None, None) for b in blocks))
        return reduce(add, (_grouped(values[b], weights[b], weights[b] > 0) for b in blocks))

    def __add__(self, other: Counts) -> Counts:
        both = _grouped(
            np.concatenate([self.values, other.values]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.rows, other.rows]),
        )
        is_truncated = both.is_truncated or self.is_truncated or other.is_truncated
        return Counts(both.values, both.weights, both.rows, self.total + other.total, is_truncated)


def _grouped(values: Any, weights: Array | None, rows: Array | None) -> Counts:
    codes, distinct = factorize(values)
    codes += 1  # the gaps come first
    rows = np.bincount(codes, rows, len(distinct) + 1)
    weights = rows.astype(float) if weights is None else np.bincount(codes, weights, len(rows))
    present = np.count_nonzero(rows)
    kept = np.argsort(-weights, kind="stable")[: min(present, MOST_COUNTED)]
    cells = np.full(len(kept), None, object)
    cells[kept > 0] = as_array(as_list(distinct.take(kept[kept > 0] - 1)))
    total = float(weights.sum())
    return Counts(cells, weights[kept], rows[kept].astype(int), total, bool(present > MOST_COUNTED))


def merge_spellings(counts: Counts, name: str, exact: bool) -> list[dict[Any, float]]:
    """For each level, the weight of each value that spells it, heaviest first."""
    by_text: dict[str, dict[Any, float]] = {}
    weighted = zip(counts.values.tolist(), counts.weights.tolist())
    for value, weight in sorted(weighted, key=lambda item: (-item[1], str(item[0]))):
        by_text.setdefault(as_text(value, exact), {})[value] = weight
    by_letters: dict[str, list[str]] = {}
    for text in by_text:
        by_letters.setdefault(text if exact else loosely(text), []).append(text)
    levels = []
    kept_apart: list[str] = []
    for texts in by_letters.values():
        if len(texts) == 1:
            levels.append(by_text[texts[0]])
        elif _case_is_accidental({text: sum(by_text[text].values()) for text in texts}):
            levels.append({v: w for text in texts for v, w in by_text[text].items()})
        else:
            levels += [by_text[text] for text in texts]
            kept_apart += texts
    if kept_apart and not counts.is_truncated and len(counts.values) < counts.total / 2:
        warnings.warn(
            f"In {name}, {listing(kept_apart)} differ only in case or form, and stay apart. To "
            "merge them, use .str.lower(); to confirm them, use .astype('category').",
            stacklevel=2,
        )
    return levels


def _case_is_accidental(spellings: dict[str, float]) -> bool:
    """Yes, yes and YES are one word, and a rare odd spelling is a slip. AA, Aa and aa are codes."""
    word = loosely(next(iter(spellings)))
    if max(spellings.values()) >= USUAL_SHARE * sum(spellings.values()):
        return True
    if word in SHORT_WORDS:
        return True
    letters = [letter for letter in word if letter.isalpha()]
    genes = letters[::2] == letters[1::2]  # such as AaBb
    usual = {word, word.upper(), word.title(), word.capitalize()}
    is_word = len(letters) > 2 and len(set(letters)) > 1 and not genes
    return is_word and (
        len({text.removesuffix(".") for text in spellings} - usual) <= (len(letters) > LONGEST_CODE)
    )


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
