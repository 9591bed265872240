"""Telling copies of rows, which are no evidence, from independent rows that happen to be equal.

Oversampling, a bootstrap or a careless join make copies. A whole-number weight claims that its row
occurred that often, so a survey weight looks like a great many copies. One test finds both:
independent rows with equal cells sometimes disagree on the label, and copies never do.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.engine import Array, Batch, InMemory, budgets, is_sparse, matrix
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
# A sample of this many times sqrt(n) rows holds about 128 pairs, if each row has one copy.
SAMPLE_FACTOR = 16


class HashedRows(NamedTuple):
    """What the test needs of each row. Every array has one entry for each row."""

    cells: Array  # a hash of the cells that the model reads
    classes: Array
    weights: Array
    clusters: Array  # all 0 if there are none


def without_copies(data: TrainingRows, survey: Survey, is_likelihood: bool) -> TrainingRows | None:
    """The rows under sampling weights if their repeats are copies, and otherwise None.

    The test is made twice: of the repeats that integer weights claim, and then of the rows
    themselves. The first of each set of copies gets the weight of them all, and the others 0.
    Plain maximum likelihood takes the rows as they are, so there only the weights are judged.
    """
    labels, is_counted = survey.labels, data.weight_kind == "counts"
    assert labels is not None
    if not _is_searched(data, survey, is_likelihood):
        return None
    parts = survey.cells.reduce(partial(_sampled, labels, _sample_index(data.count)))
    sample = Cells.stack([cells for cells, *_ in parts])
    rows = _joined([hashed for _, hashed in parts])
    repeats = rows.weights if is_counted else np.sign(rows.weights)
    if not _never_disagree(rows, repeats):
        return None

    chance = _collision_probability(sample, repeats)
    if len(repeats) < data.count:
        rows = _joined(survey.cells.reduce(lambda batch: [_hashed(labels, batch)]))
    sets = _numbered(rows.cells, rows.classes, rows.clusters, rows.weights > 0)
    ones, merged = np.sign(rows.weights), _merged(rows.weights, sets)
    limit = MAX_LIKELIHOOD_DESIGN_EFFECT if is_likelihood else MAX_DESIGN_EFFECT
    claims_repeats = is_counted and _is_inflated(rows, rows.weights, limit)
    # A table of counts lists each row once. If rows recur, chance cannot excuse their weights.
    lists_rows_twice = np.count_nonzero(merged) < ones.sum()
    if claims_repeats and not _are_copies(rows, rows.weights, 0 if lists_rows_twice else chance):
        return None
    matters = not is_likelihood and _is_inflated(rows, _merged(ones, sets), limit)
    if matters and _are_copies(rows, ones, chance):
        return data.as_sampled(merged, copies=int(ones.sum() - np.count_nonzero(merged)))
    return data.as_sampled() if claims_repeats else None


def _is_searched(data: TrainingRows, survey: Survey, is_likelihood: bool) -> bool:
    """Whether the test could change the fit enough to be worth its cost."""
    may_be_counts = data.total != data.count and data.weight_kind == "counts"
    if data.count > budgets.MEMORY_CELLS:  # every row's hash must fit in one machine's memory
        return False
    if is_likelihood or may_be_counts:
        return may_be_counts
    # On Dask it rereads the data, and copies cannot make plain lines overfit a large table.
    is_large = data.count * survey.encoding.size > budgets.MEMORY_CELLS
    return isinstance(data.rows, InMemory) or bool(survey.encoding.terms) or not is_large


def _are_copies(rows: HashedRows, repeats: Array, chance: float) -> bool:
    """Whether equal rows never disagree, and are more common than `chance` explains.

    Labels that the cells decide never disagree either, but there rows recur only by chance.
    """
    sizes, total = np.bincount(_numbered(rows.cells), repeats), repeats.sum()
    is_unlikely = sizes @ (sizes - 1) > CHANCE_FACTOR * chance * total * (total - 1)
    return bool(is_unlikely) and _never_disagree(rows, repeats)


def _never_disagree(rows: HashedRows, repeats: Array) -> bool:
    """Whether rows with equal cells share their label too often to be independent.

    `repeats` is how often each row occurs. A set of equal rows that agree counts as far as the base
    rates make that a surprise. A set in which one row alone disagrees is what copies cannot give.
    """
    sets = _numbered(rows.cells)
    sizes = np.bincount(sets, repeats)
    if np.count_nonzero(sizes) < MIN_DISTINCT_ROWS or sizes.max() <= 1:
        return False
    with_label = _numbered(sets, rows.classes)
    agreeing, largest = np.bincount(with_label, repeats)[with_label], np.zeros(len(sizes))
    np.maximum.at(largest, sets, agreeing)
    dissent = sizes - largest
    base_rates = (np.bincount(rows.classes, repeats) / repeats.sum())[rows.classes]
    surprises = 1 - base_rates ** np.maximum(agreeing - 1, 0)
    agreement = (surprises * repeats / np.maximum(agreeing, 1)) @ (dissent == 0)[sets]
    disagreement = np.sum(dissent == 1) + SPLIT_WEIGHT * np.sum(dissent > 1)
    return bool(agreement > MIN_AGREEMENT * (disagreement + 0.5))  # Haldane's correction


def _is_inflated(rows: HashedRows, weights: Array, limit: float) -> bool:
    """Whether these weights, taken as counts, overstate the evidence by more than `limit`."""
    return design_effect(*(np.bincount(rows.classes, weights**k) for k in (1, 2))) > limit


def _collision_probability(cells: Cells, weights: Array) -> float:
    """The probability that two rows are equal, if their columns were drawn independently."""
    blocks = [cells.numbers, *(codes[:, None] for codes in cells.codes.values())]
    entries = sparse.hstack([sparse.coo_array(block, dtype=float) for block in blocks], "coo")
    values = _numbered(entries.col, pd.util.hash_array(entries.data))
    fractions = weights[entries.row] / weights.sum()
    same_value = fractions * np.bincount(values, fractions)[values]
    both_zero = (1 - np.bincount(entries.col, fractions)) ** 2
    return float(np.prod(np.bincount(entries.col, same_value) + both_zero))


def _merged(weights: Array, sets: Array) -> Array:
    """The weight of each set in its first row, and 0 in the others."""
    merged = np.zeros(len(weights))
    merged[np.unique(sets, return_index=True)[1]] = np.bincount(sets, weights)
    return merged


def _numbered(*keys: Array) -> Array:
    """A number from 0 for each distinct combination of the keys."""
    numbers = pd.factorize(keys[0])[0]
    for key in keys[1:]:
        numbers = pd.factorize(numbers * len(key) + pd.factorize(key)[0])[0]
    return numbers


def _sample_index(count: int) -> Array:
    """Independent draws. The engine's evenly spread samples would miss copies that are adjacent."""
    size = max(budgets.PILOT_ROWS, int(SAMPLE_FACTOR * count**0.5))
    if count <= size:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, size, replace=False, shuffle=False))


def _sampled(labels: Labels, index: Array, batch: Batch) -> list[tuple[Cells, HashedRows]]:
    start, stop = np.searchsorted(index, [batch.first_row, batch.first_row + len(batch.y)])
    if stop - start < len(batch.y):
        batch = batch.take(index[start:stop] - batch.first_row)
    return [(batch.x, _hashed(labels, batch))]


def _hashed(labels: Labels, batch: Batch) -> HashedRows:
    cells, count = batch.x, len(batch.y)
    hashes = _row_hashes(cells.numbers)
    for codes in cells.codes.values():
        hashes = pd.util.hash_array(hashes + codes.astype(np.uint64))
    return HashedRows(
        hashes,
        np.maximum(labels.read(batch.y), 0),  # a row without weight may have no class
        np.ones(count) if batch.weights is None else batch.weights,
        np.zeros(count) if batch.groups is None else batch.groups,
    )


def _row_hashes(numbers: Any) -> Array:
    """The sum, modulo 2⁶⁴, of each cell's hash times an odd number for its column. 0 adds 0."""
    factors = pd.util.hash_array(np.arange(1, numbers.shape[1] + 1)) | np.uint64(1)
    if is_sparse(numbers):
        hashes = pd.util.hash_array(numbers.data.astype(float))
        return sparse.csr_array((hashes, numbers.indices, numbers.indptr), numbers.shape) @ factors
    blocks = (matrix(numbers).block(rows) for rows in matrix(numbers).blocks())
    hashed = (pd.util.hash_array(x.ravel()).reshape(x.shape) for x in blocks)
    return np.concatenate([hashes @ factors for hashes in hashed])


def _joined(parts: list[HashedRows]) -> HashedRows:
    return HashedRows(*map(np.concatenate, zip(*parts)))
