"""Telling copies of rows, which are no evidence, from independent rows that happen to be equal.

Oversampling, a bootstrap or a careless join make copies. A whole-number weight claims that its row
occurred that often, so a survey weight looks like a great many copies. One test finds both:
independent rows with equal cells sometimes disagree on the label, and copies never do.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.engine import Array, Batch, budgets, is_sparse, matrix
from minilearn.tables.fitting.logistic import with_class_numbers
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.training_rows import TrainingRows, design_effect
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.survey import Survey

# Repeats are copies if they agree on the label this many times as often as they disagree.
MIN_AGREEMENT = 10
# Disagreement by more than one row counts for this little, since copies of two rows also show it.
SPLIT_WEIGHT = 1 / 40
# With fewer distinct rows, as in a truth table, every row will come again and repeats are honest.
MIN_DISTINCT_ROWS = 30
# So are rows that are equal up to this many times as often as independent columns would be.
CHANCE_FACTOR = 2
# Copies are left alone unless they overstate the evidence by this factor. The second limit is for
# weights under plain maximum likelihood, which users compare with other tools' frequency weights.
MAX_DESIGN_EFFECT, MAX_LIKELIHOOD_DESIGN_EFFECT = 1.25, 10


def with_copies_merged(
    data: TrainingRows, survey: Survey, is_likelihood: bool
) -> TrainingRows | None:
    """The rows under sampling weights if their repeats are copies, and otherwise None.

    The test is made of the repeats that integer weights claim, and then of the rows themselves.
    The first of each set of copies gets the weight of them all, and the others 0. Plain maximum
    likelihood takes the rows as they are, so there only the weights are judged.
    """
    labels, has_counts = survey.labels, data.has_counts  # `survey` holds the parsed columns
    assert labels is not None
    if is_likelihood and not has_counts:
        return None
    # A small sample clears most tables. If each row has a copy, it holds PILOT_ROWS / 2 such pairs.
    draw = partial(_drawn, labels, min(1, budgets.PILOT_ROWS / data.count) ** 0.5)
    cells, classes, weights, *_ = Batch.concatenate(survey.cells.reduce(draw))
    hashes, repeats = _row_hashes(cells), weights if has_counts else np.sign(weights)
    if not _never_disagree(hashes, classes, repeats):
        return None

    fraction = min(1, budgets.MEMORY_CELLS / data.count)
    chance = _collision_probability(cells, hashes, classes, repeats) / fraction
    parts = survey.cells.reduce(partial(_hashed, labels, fraction))
    hashes, classes, weights, _, clusters = Batch.concatenate(parts)
    limit = MAX_LIKELIHOOD_DESIGN_EFFECT if is_likelihood else MAX_DESIGN_EFFECT

    def are_copies(repeats: Array, chance: float) -> bool:
        """Labels that the cells decide never disagree either, but those rows recur by chance."""
        inflation = design_effect(np.bincount(classes, repeats), np.bincount(classes, repeats**2))
        sizes = np.bincount(_numbered(hashes), repeats)
        is_unlikely = sizes @ (sizes - 1) > CHANCE_FACTOR * chance * sizes.sum() * (sizes.sum() - 1)
        return inflation > limit and is_unlikely and _never_disagree(hashes, classes, repeats)

    sets = _numbered(hashes, classes, clusters, weights > 0)
    merged = _merged(weights, sets)
    copies = np.count_nonzero(weights) - np.count_nonzero(merged)
    # A true table of counts lists each distinct row once, with a weight that chance can explain.
    # If rows also recur, this is no such table, so the weights get no allowance for chance.
    are_sampled = has_counts and are_copies(weights, 0 if copies else chance)
    if is_likelihood or not are_copies(_merged(np.sign(weights), sets), chance):
        return data.as_sampled() if are_sampled else None
    if fraction < 1:
        raise ValueError(
            f"Many of these {data.count:,} rows are copies of others, and at most "
            f"{budgets.MEMORY_CELLS:,} rows can be merged. Remove the copies, as with "
            "drop_duplicates(), or pass weight_kind='counts' if they are real observations."
        )
    return data.as_sampled(merged, int(copies))


def _never_disagree(hashes: Array, classes: Array, repeats: Array) -> bool:
    """Whether rows with equal cells share their label too often to be independent.

    `repeats` is how often each row occurs. A set of equal rows that agree counts as far as the base
    rates make that a surprise. A set in which one row alone disagrees is what copies cannot give.
    """
    sets = _numbered(hashes)
    sizes = np.bincount(sets, repeats)
    if np.count_nonzero(sizes) < MIN_DISTINCT_ROWS or sizes.max() <= 1:
        return False
    agreeing, largest = _merged(repeats, _numbered(sets, classes)), np.zeros(len(sizes))
    np.maximum.at(largest, sets, agreeing)
    dissent = sizes - largest
    base_rates = np.bincount(classes, repeats) / repeats.sum()
    surprises = 1 - base_rates[classes] ** np.maximum(agreeing - 1, 0)
    agreement = surprises @ (dissent == 0)[sets]
    disagreement = np.sum(dissent == 1) + SPLIT_WEIGHT * np.sum(dissent > 1)
    return bool(agreement > MIN_AGREEMENT * (disagreement + 0.5))  # Haldane's correction


def _collision_probability(cells: Cells, hashes: Array, classes: Array, repeats: Array) -> float:
    """The probability that two rows are equal, if their columns were drawn independently.

    In a table of one number, that would excuse all copies. There, honest repeats disagree on the
    label about as often as neighbouring values do. If they disagree far less, a number that only
    one distinct row has is taken for a measurement, which does not recur by chance.
    """
    sums = np.ravel(cells.numbers.sum(axis=1))
    order = np.lexsort([classes, hashes, sums, *cells.codes.values()])
    are_equal = (np.diff(hashes[order]) == 0)[np.diff(classes[order]) != 0]  # where labels change
    is_measured = np.sum(~are_equal) > MIN_AGREEMENT * (np.sum(are_equal) + 0.5)

    fractions = _merged(repeats, _numbered(hashes)) / repeats.sum()
    cells, fractions = cells.take(np.flatnonzero(fractions)), fractions[fractions > 0]
    blocks = [cells.numbers, *(codes[:, None] for codes in cells.codes.values())]
    entries = sparse.hstack([sparse.coo_array(block, dtype=float) for block in blocks], "coo")
    values, fractions = _numbered(entries.col, entries.data), fractions[entries.row]
    is_unique = (np.bincount(values)[values] == 1) & (entries.col < cells.numbers.shape[1])
    same_value = fractions * np.bincount(values, fractions)[values] * ~(is_unique & is_measured)
    both_zero = (1 - np.bincount(entries.col, fractions)) ** 2
    return float(np.prod(np.bincount(entries.col, same_value) + both_zero))


def _merged(weights: Array, sets: Array) -> Array:
    """The weight of each set in its first row, and 0 in the others."""
    merged = np.zeros(len(weights))
    merged[np.unique(sets, return_index=True)[1]] = np.bincount(sets, weights)
    return merged


def _numbered(*keys: Array) -> Array:
    """A number from 0 for each distinct combination of the keys."""
    numbers = np.zeros(len(keys[0]), int)
    for key in keys:
        numbers = pd.factorize(numbers * len(key) + pd.factorize(key, use_na_sentinel=False)[0])[0]
    return numbers


def _drawn(labels: Labels, fraction: float, batch: Batch) -> list[Batch]:
    """Independent draws. The engine's evenly spread samples would miss copies that are adjacent."""
    count, rng = len(batch.y), np.random.default_rng(batch.first_row)
    index = rng.choice(count, round(fraction * count), replace=False, shuffle=False)
    return [with_class_numbers(labels, batch.take(np.sort(index)))]


def _hashed(labels: Labels, fraction: float, batch: Batch) -> list[Batch]:
    """A fraction of the rows, as hashes. Choosing by hash keeps all copies of a row together."""
    hashes = _row_hashes(batch.x)
    clusters = np.zeros(len(hashes)) if batch.groups is None else batch.groups
    batch = with_class_numbers(labels, batch)._replace(x=hashes, groups=clusters)
    return [batch.take(np.flatnonzero(hashes <= fraction * 2.0**64))]


def _row_hashes(cells: Cells) -> Array:
    """A hash of the sum, modulo 2⁶⁴, of each number's bits times an odd factor for its column.

    The bytes are reversed, because round numbers differ only in the high bits, which overflow.
    """
    x = matrix(cells.numbers)
    factors = pd.util.hash_array(np.arange(1, x.x.shape[1] + 1)) | np.uint64(1)
    sums = np.zeros(cells.shape[0], np.uint64)
    for rows in x.blocks():
        block = x.block(rows)
        if is_sparse(block):
            bits = block.data.view(np.uint64).byteswap()
            sums[rows] = (
                sparse.csr_array((bits, block.indices, block.indptr), block.shape) @ factors
            )
        else:
            sums[rows] = block.view(np.uint64).byteswap() @ factors
    for codes in cells.codes.values():
        sums = pd.util.hash_array(sums) + codes.astype(np.uint64)
    return pd.util.hash_array(sums)
