"""Weighted Gram matrices `x.T @ diag(h) @ x`.

A model with k classes needs about k²/2 of them, all for the same x. When there are that many, it
is faster to multiply each pair of columns once, and get all results from one matrix product.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.budgets import THREADED_WORK
from minilearn.engine.checks import Array
from minilearn.engine.threads import equal_slices, map_and_add

# Scratch arrays have these sizes so that they stay in the CPU's cache.
GRAM_ROWS, GRAM_PAIRS = 512, 256  # the rows, and the pairs of columns, multiplied at a time
SPARSE_PRODUCTS = 2**15  # the products of sparse entries that are added at a time

# Products of pairs are faster when there is at least one result for this many columns.
COLUMNS_PER_RESULT = 3


def pair_numbers(size: int) -> Array:
    """For each cell of a symmetric matrix, the index of its pair in `np.tril_indices(size)`."""
    indices = np.arange(size)
    larger = np.maximum.outer(indices, indices)
    return larger * (larger + 1) // 2 + np.minimum.outer(indices, indices)


def dense_grams(x: Array, h: Array) -> Array:
    """A Gram matrix of x for each column of weights in `h`."""
    (rows, width), results = x.shape, h.shape[1]
    if results == 1 or not 0 < width < COLUMNS_PER_RESULT * results:
        return np.array([_gram(x, weights) for weights in h.T])
    # An even number of slices lets two threads finish together.
    slices = equal_slices(rows, 2 * (rows // (2 * GRAM_ROWS)) + 2 if rows > GRAM_ROWS else 1)
    sums = map_and_add(partial(_pair_sums, x, h), slices, threaded=x.size * width > THREADED_WORK)
    return sums[pair_numbers(width)].transpose(2, 0, 1)


def _gram(x: Array, weights: Array) -> Array:
    lowest = weights.min(initial=0)
    if lowest < 0 < weights.max():
        return (x.T * weights) @ x
    scaled = x * np.sqrt(np.abs(weights))[:, None]
    gram = np.dot(scaled.T, scaled)  # for a matrix and its own transpose, BLAS does half the work
    return -gram if lowest < 0 else gram


def _pair_sums(x: Array, h: Array, rows: slice) -> Array:
    """Over these rows: the product of each pair `np.tril_indices` of columns, times `h`."""
    columns, sums, filled = np.ascontiguousarray(x[rows].T), [], 0
    products = np.empty((GRAM_PAIRS + len(columns), columns.shape[1]))
    for j, column in enumerate(columns):
        np.multiply(columns[: j + 1], column, out=products[filled : filled + j + 1])
        filled += j + 1
        if filled >= GRAM_PAIRS or j == len(columns) - 1:
            sums.append(products[:filled] @ h[rows])
            filled = 0
    return np.vstack(sums)


def sparse_grams(x: Any, h: Array) -> Array:
    """`dense_grams` for a CSR matrix. With many entries in a row, it is much faster than SciPy.

    For each j, it multiplies every row's j-th entry by the entries before it, and adds the
    products to their cells. That gives half of the result, and its transpose is the other half.
    """
    width, lengths = x.shape[1], np.diff(x.indptr)
    # With the longest rows first, the rows that have a j-th entry are the first `counts[j]`.
    order = np.argsort(-lengths, kind="stable")
    starts, counts = x.indptr[order], np.cumsum(np.bincount(lengths)[:0:-1])[::-1]
    columns, values = np.empty((len(counts), len(h)), np.intp), np.empty((len(counts), len(h)))
    for j, count in enumerate(counts):
        entries = starts[:count] + j
        columns[j, :count], values[j, :count] = x.indices[entries], x.data[entries]
    halves = np.zeros((h.shape[1], width, width))
    # `add.at` is fast only for NumPy's own float64 dtype, and an unpickled array has a copy of it.
    for half, weights in zip(halves.reshape(len(halves), -1), h[order].view(float).T):
        for j, count in enumerate(counts):
            offsets, weighted = columns[j, :count] * width, values[j, :count] * weights[:count]
            np.add.at(half, offsets + columns[j, :count], weighted * values[j, :count] / 2)
            for first in range(0, j, step := SPARSE_PRODUCTS // count + 1):
                earlier = slice(first, min(first + step, j)), slice(count)
                cells, products = offsets + columns[earlier], weighted * values[earlier]
                np.add.at(half, cells.ravel(), products.ravel())
    return halves + halves.transpose(0, 2, 1)
