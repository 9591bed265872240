"""The levels of a categorical column: count its values, merge their spellings, pool the rare."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array, listing
from minilearn.tables.reading import cells
from minilearn.tables.reading.cells import as_text

UNSEEN = -1  # the code of a value that belongs to no level
MISSING, OTHER = "(missing)", "(other)"  # the names of the blank level and of the pool
IDENTIFIER = "an identifier or free text: next to no value recurs often enough"

MANY_LEVELS = 20  # more levels than this are enough to learn their variance from
MOST_LEVELS = 100_000
# A column is an identifier if the average row shares its value with fewer other rows than this.
# Names that coincide by chance stay below it, and a few large levels among many one-offs do not.
FEWEST_MATCHES = 0.1
MOST_COUNTED = 200_000  # distinct values, which take about 15 MB as short texts

# When spellings that differ only in case are one level:
USUAL_FRACTION = 0.95  # if one spelling has this much of the weight, the others are typing errors
SHORT_WORDS = {"no", "y", "n", "ok", "on", "0", "1"}  # words, although as short as codes
LONGEST_CODE = 4  # letters. A longer word may have one unusual spelling, such as McCoy

# pandas reads these as missing values, and a database as text. DuckDB reads Yes and No as booleans.
READ_AS_MISSING = ["NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan"]
READ_AS_MISSING += ["-NaN", "-nan", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]
READ_AS_BOOLEANS = [("t", "f"), ("yes", "no")]


@dataclass(frozen=True, eq=False)
class Counts:
    """The distinct values in the rows of positive weight, heaviest first. None is a missing value.

    The counts of parts of a table add up to those of the whole. Of more than MOST_COUNTED values
    only the heaviest are listed, and their counts are then lower bounds.
    """

    values: Array  # of Python objects
    weights: Array
    rows: Array
    total: float  # the weight of all rows, listed or not

    @staticmethod
    def of(values: Any, weights: Array | None = None, rows: Array | None = None) -> Counts:
        """`rows` is the number of rows that each cell stands for, if that is not 1."""
        codes, distinct = cells.factorize(values)
        codes += 1  # missing values now have the code 0
        rows = weights > 0 if rows is None and weights is not None else rows
        rows = np.bincount(codes, rows, len(distinct) + 1)
        weights = rows.astype(float) if weights is None else np.bincount(codes, weights, len(rows))
        kept = np.flatnonzero(rows)
        if len(kept) > MOST_COUNTED:  # break ties at random, to list values from all over
            np.random.default_rng(0).shuffle(kept)
        kept = kept[np.argsort(-weights[kept], kind="stable")[:MOST_COUNTED]]
        listed = np.full(len(kept), None, object)
        listed[kept > 0] = cells.as_array(cells.as_list(distinct.take(kept[kept > 0] - 1)))
        return Counts(listed, weights[kept], rows[kept].astype(int), float(weights.sum()))

    def __add__(self, other: Counts) -> Counts:
        both = Counts.of(
            np.concatenate([self.values, other.values]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.rows, other.rows]),
        )
        return replace(both, total=self.total + other.total)


def loose_form(text: str) -> str:
    """The text without its case, final full stop or leading zeros, and with booleans as digits."""
    text = text.casefold().removesuffix(".")
    return (text.lstrip("0") or "0") if text.isdigit() else cells.BOOLEANS.get(text, text)


def merge_spellings(counts: Counts, name: str, exact: bool) -> tuple[Array, Array]:
    """Each level's usual spelling, in sorted order, and the level of each of the counted values."""
    texts = [as_text(value, exact) for value in counts.values]
    by_loose_form: dict[str, dict[str, float]] = {}
    for text, weight in zip(texts, counts.weights.tolist()):
        weights = by_loose_form.setdefault(text if exact else loose_form(text), {})
        weights[text] = weights.get(text, 0) + weight
    usual, kept_apart = dict[str, str](), list[str]()
    for weights in by_loose_form.values():
        if _are_one_word(weights):
            usual |= dict.fromkeys(weights, max(sorted(weights), key=weights.__getitem__))
        else:
            kept_apart += weights
    if kept_apart:
        warnings.warn(
            f"In {name}, {listing(kept_apart)} differ only in case or form, and stay apart. To "
            "merge them, use .str.lower(); to confirm them, use .astype('category').",
            stacklevel=2,
        )
    return np.unique(cells.as_array([usual.get(text, text) for text in texts]), return_inverse=True)


def _are_one_word(weights: dict[str, float]) -> bool:
    """Whether spellings are one word, as Yes and YES are, and not codes such as AA, Aa and aa."""
    word = loose_form(next(iter(weights)))
    if word in SHORT_WORDS or max(weights.values()) >= USUAL_FRACTION * sum(weights.values()):
        return True
    letters = [letter for letter in word if letter.isalpha()]
    is_genotype = letters[::2] == letters[1::2]  # such as AaBb
    if len(letters) <= 2 or len(set(letters)) == 1 or is_genotype:
        return False
    usual = {word, word.upper(), word.title(), word.capitalize()}
    unusual = {text.removesuffix(".") for text in weights} - usual
    return len(unusual) <= (1 if len(letters) > LONGEST_CODE else 0)


def unambiguous(pairs: Iterable[tuple[Any, int]], conflict: int) -> dict[Any, int]:
    """The code that goes with each key, or `conflict` for a key that has several."""
    found: dict[Any, int] = {}
    for key, code in pairs:
        found[key] = code if found.get(key, code) == code else conflict
    return found


@dataclass(eq=False)
class Spellings:
    """Finds a cell's code by its text, or else by its loose form if only one level has that."""

    codes: dict[str, int]  # the level of each spelling
    exact: bool  # the column was a pandas categorical, whose values are not normalised

    @cached_property
    def _by_loose_form(self) -> dict[str, int]:
        """The code of each loose form, or UNSEEN where several levels share the form."""
        return unambiguous(((loose_form(text), code) for text, code in self.codes.items()), UNSEEN)

    def code_of(self, value: Any) -> int:
        text = as_text(value, self.exact)
        if text in self.codes:
            return self.codes[text]
        is_literal = self.exact and isinstance(value, str)
        return UNSEEN if is_literal else self._by_loose_form.get(loose_form(text), UNSEEN)


@dataclass(eq=False)
class Levels(Spellings):
    """How the cells of one column are read as the codes of levels."""

    names: list[str]
    fractions: Array  # of the training weight, for each level
    has_pool: bool  # the last level takes every value that is not in `codes`
    rare_fraction: float  # of new rows, that are expected to have a value which is not in `codes`
    is_ordered: bool
    outlines: list[Any]  # only in files of formats 1 and 2: see `_has_outline`

    def read(self, values: Any) -> Array:
        """The code of each cell's level, or UNSEEN."""
        return cells.map_cells(self._code_or_pool, values, np.min_scalar_type(-len(self.names) - 1))

    def _code_or_pool(self, value: Any) -> int:
        code = self.code_of(value)
        if code == UNSEEN and (self.has_pool or (self.outlines and self._has_outline(value))):
            return len(self.names) - 1
        return code

    def _has_outline(self, value: Any) -> bool:
        """Format 2 knew a pooled value by its ends and its length, and format 1 by a checksum."""
        text = as_text(value, self.exact)
        checksum = zlib.crc32(loose_form(text).encode(errors="replace"))
        return f"{text[:1]}{len(text)}{text[-1:]}" in self.outlines or checksum in self.outlines


def learn_levels(
    name: Any,
    counts: Counts,
    dtype: Any,
    min_count: float,
    max_levels: int | None,
    weight_kind: str,
    is_named: bool,
) -> tuple[Levels | None, str]:
    """The levels, or None if the column is of no use, and the reason in words.

    A column that the user has named as categorical is never taken for an identifier.
    """
    observations = counts.weights if weight_kind == "counts" else counts.rows
    recurs = observations >= max(2, min_count)
    if not min_count:  # blanks alone must not turn every name in the column into a level
        recurs &= ~cells.is_blank(counts.values)
    matches = observations[recurs] @ (observations[recurs] - 1.0)
    is_identifier = matches < FEWEST_MATCHES * max(counts.total, observations.sum())
    if is_identifier and not is_named and len(counts.values) > 1:
        return None, IDENTIFIER
    min_count = min_count if recurs.any() else 0  # one pool of all the rows would be a constant
    exact = isinstance(dtype, pd.CategoricalDtype)
    texts, level_of = merge_spellings(counts, f"column {name!r}", exact)
    if len(texts) == 1:
        return None, "constant" if texts[0] else "empty"
    weights = np.bincount(level_of, counts.weights)
    observations = np.bincount(level_of, observations)
    heaviest = np.argsort(-weights, kind="stable")
    kept = heaviest[observations[heaviest] >= min_count][:max_levels]
    if len(kept) > MOST_LEVELS:
        raise ValueError(
            f"Column {name!r} has more than {MOST_LEVELS:,} levels, which is the limit. Pool the "
            f"rarer ones with max_levels={MOST_LEVELS} or a higher min_count, or drop the column."
        )
    kept = heaviest if len(texts) == len(kept) + 1 else kept  # a pool of one would be no gain
    if is_ordered := exact and bool(dtype.ordered):
        ranks = {as_text(value, exact): rank for rank, value in enumerate(dtype.categories)}
        kept = kept[np.argsort([ranks.get(text, len(ranks)) for text in texts[kept]])]

    names, fractions = [text or MISSING for text in texts[kept]], weights[kept] / counts.total
    code_of_level = {level: code for code, level in enumerate(kept.tolist())}
    found = zip(counts.values, level_of.tolist())
    by_value = {value: code_of_level[level] for value, level in found if level in code_of_level}
    codes = {as_text(value, exact): code for value, code in by_value.items()}
    reason = f"{len(kept):,} levels"
    if merged := [text for text, code in codes.items() if text and text != names[code]]:
        reason += f"; spellings merged with a more usual one: {listing(merged)}"
    if not exact:  # SQL cannot normalise text, so it needs the spellings as they were written
        codes |= {value.strip(): code for value, code in by_value.items() if isinstance(value, str)}
    # Good and Turing's estimate: the rows whose value the other rows would not have made a level.
    rare = fractions[observations[kept] < max(min_count, 1) + 1].sum()
    if pooled := len(texts) - len(kept):
        names, fractions = [*names, OTHER], np.append(fractions, 1 - fractions.sum())
        rare += fractions[-1]
        reason += f"; {pooled:,} rare ones pooled as one more, {OTHER}"
    codes |= _synonyms(codes)
    return Levels(codes, exact, names, fractions, pooled > 0, float(rare), is_ordered, []), reason


def _synonyms(codes: dict[str, int]) -> dict[str, int]:
    """The level of each word that another CSV reader makes of the same file, if that is new."""
    find = Spellings(codes, exact=False).code_of
    synonyms = dict.fromkeys(READ_AS_MISSING, find(""))
    for yes, no in READ_AS_BOOLEANS:
        if UNSEEN not in (find(yes), find(no)):
            synonyms |= {"True": find(yes), "true": find(yes), "False": find(no), "false": find(no)}
    return {text: code for text, code in synonyms.items() if code != UNSEEN == find(text)}
