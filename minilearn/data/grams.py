"""The arithmetic of weighted Gram matrices `x.T @ diag(h) @ x`, and of forms `x M x^T` by row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minilearn.checks import Array
from minilearn.data.budgets import THREADED_WORK

GRAM_ROWS = 512  # weighted at a time, so that they stay in the cache for their product
CALL_CELLS = 2**15  # of a sparse matrix that one call of NumPy takes, for the same reason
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
    sums = np.zeros((x.shape[1] * (x.shape[1] + 1) // 2, h.shape[1]))
    for rows, pairs, products in _products_of_pairs(x, h.shape[1]):
        sums[pairs] += products @ h[rows]
    return sums[pair_numbers(x.shape[1])].transpose(2, 0, 1)


def dense_forms(x: Array, matrices: Array) -> Array:
    """Of shape (rows, matrices)."""
    if not _prefers_pairs(x, len(matrices)):
        return np.column_stack([np.einsum("ni,ni->n", x @ own, x) for own in matrices])
    i, j = np.tril_indices(x.shape[1])
    factors = (matrices[:, i, j] + matrices[:, j, i] * (i != j)).T
    forms = np.zeros((len(x), len(matrices)))
    for rows, pairs, products in _products_of_pairs(x, len(matrices)):
        forms[rows] += products.T @ factors[pairs]
    return forms


def _prefers_pairs(x: Array, weightings: int) -> bool:
    return weightings > 1 and COLUMNS_PER_WEIGHTING * weightings > x.shape[1]


def _products_of_pairs(x: Array, fewest: int) -> Iterator[tuple[slice, slice, Array]]:
    """Runs of rows and of the pairs `tril_indices`, each with those products: (pairs, rows).

    Short runs stay in the cache, but each makes BLAS read the other factor again.
    """
    width = x.shape[1]
    for start in range(0, len(x), GRAM_ROWS):
        rows = slice(start, start + GRAM_ROWS)
        columns, first, filled = np.ascontiguousarray(x[rows].T), 0, 0
        products = np.empty((fewest + width, columns.shape[1]))
        for j in range(width):
            np.multiply(columns[: j + 1], columns[j], out=products[filled : filled + j + 1])
            filled += j + 1
            if filled >= fewest or j == width - 1:
                yield rows, slice(first, first + filled), products[:filled]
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
