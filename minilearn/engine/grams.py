"""The arithmetic of weighted Gram matrices `x.T @ diag(h) @ x`, and of forms `x M x^T` by row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minilearn.engine.budgets import THREADED_WORK
from minilearn.engine.checks import Array
from minilearn.engine.threads import equal_runs, map_and_add

GRAM_ROWS = 512  # weighted at a time, so that they stay in the cache for their product
PAIRS = 256  # of columns that are multiplied at a time, for the same reason
CALL_CELLS = 2**15  # of a sparse matrix that one call of NumPy takes, likewise
# With a weighting for every so many columns, it is quicker to multiply each pair of columns once.
COLUMNS_PER_WEIGHTING = 3


def pair_numbers(size: int) -> Array:
    """For each cell of a symmetric matrix, its place in `tril_indices`."""
    places = np.arange(size)
    larger = np.maximum.outer(places, places)
    return larger * (larger + 1) // 2 + np.minimum.outer(places, places)


def dense_grams(x: Array, h: Array) -> Array:
    """One for each column of `h`."""
    if not _prefers_pairs(x, h.shape[1]):
        return np.array([_gram(x, column) for column in h.T])

    def of_run(rows: slice) -> Array:
        return np.vstack([products @ h[rows] for _, products in _products_of_pairs(x[rows])])

    sums = map_and_add(of_run, _runs(len(x)), threaded=x.size * x.shape[1] > THREADED_WORK)
    return sums[pair_numbers(x.shape[1])].transpose(2, 0, 1)


def dense_forms(x: Array, matrices: Array) -> Array:
    """Of shape (rows, matrices)."""
    if not _prefers_pairs(x, len(matrices)):
        return np.column_stack([np.einsum("ni,ni->n", x @ own, x) for own in matrices])
    i, j = np.tril_indices(x.shape[1])
    factors = (matrices[:, i, j] + matrices[:, j, i] * (i != j)).T
    forms = np.zeros((len(x), len(matrices)))
    for rows in _runs(len(x)):
        for pairs, products in _products_of_pairs(x[rows]):
            forms[rows] += products.T @ factors[pairs]
    return forms


def _prefers_pairs(x: Array, weightings: int) -> bool:
    return weightings > 1 and 0 < x.shape[1] < COLUMNS_PER_WEIGHTING * weightings


def _runs(rows: int) -> list[slice]:
    """An even number of equal ones, so that threads end together."""
    return equal_runs(rows, 2 * (rows // (2 * GRAM_ROWS)) + 2 if rows > GRAM_ROWS else 1)


def _products_of_pairs(x: Array) -> Iterator[tuple[slice, Array]]:
    """Runs of the pairs `tril_indices` of columns, each with those products: (pairs, rows)."""
    width, columns, first, filled = x.shape[1], np.ascontiguousarray(x.T), 0, 0
    products = np.empty((PAIRS + width, len(x)))
    for j in range(width):
        np.multiply(columns[: j + 1], columns[j], out=products[filled : filled + j + 1])
        filled += j + 1
        if filled >= PAIRS or j == width - 1:
            yield slice(first, first + filled), products[:filled]
            first, filled = first + filled, 0


def _gram(x: Array, h: Array) -> Array:
    if x.size * x.shape[1] <= THREADED_WORK or (lowest := h.min()) < 0 < h.max():
        return (x.T * h) @ x
    # A matrix times its own transpose costs half as much.
    root, size = np.sqrt(np.abs(h))[:, None], max(GRAM_ROWS, x.shape[1])
    gram = np.zeros((x.shape[1],) * 2)
    for i in range(0, len(h), size):
        part = x[i : i + size] * root[i : i + size]
        gram += np.dot(part.T, part)
    return -gram if lowest < 0 else gram


def sparse_grams(x: Any, h: Array) -> Array:
    """Add up every row's first entry times its second, and so on. SciPy takes 6 times as long.

    With the longest rows first, those that have an entry j are a run from the top.
    """
    width, lengths = x.shape[1], np.diff(x.indptr)
    order = np.argsort(-lengths, kind="stable")
    starts, counts = x.indptr[order], np.cumsum(np.bincount(lengths)[:0:-1])[::-1]
    columns, values = np.empty((len(counts), len(h)), np.intp), np.empty((len(counts), len(h)))
    for j, count in enumerate(counts):
        at = starts[:count] + j
        columns[j, :count], values[j, :count] = x.indices[at], x.data[at]
    grams = np.zeros((h.shape[1], width, width))
    # `add.at` is quick only for NumPy's own float64, which an unpickled array's type is not.
    for gram, weights in zip(grams.reshape(len(grams), -1), h[order].view(float).T):
        for j, count in enumerate(counts):
            rows, weighted = columns[j, :count] * width, values[j, :count] * weights[:count]
            np.add.at(gram, rows + columns[j, :count], weighted * values[j, :count] / 2)
            for first in range(0, j, size := CALL_CELLS // count + 1):
                earlier = slice(first, min(first + size, j)), slice(count)
                places, products = rows + columns[earlier], weighted * values[earlier]
                np.add.at(gram, places.ravel(), products.ravel())
    return grams + grams.transpose(0, 2, 1)
