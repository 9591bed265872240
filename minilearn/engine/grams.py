"""Weighted Gram matrices `x.T @ diag(h) @ x`.

A model with k classes needs about k²/2 of them, all for the same x. When there are that many, it
is faster to multiply each pair of columns once, and get all results from one matrix product.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.budgets import MIN_ROWS, THREADED_WORK
from minilearn.engine.checks import Array
from minilearn.engine.threads import equal_slices, map_and_add

SPARSE_PRODUCTS = 2**15  # the products of sparse entries that fit the CPU's cache at one time
COLUMNS_PER_RESULT = 2  # with fewer columns than this for each result, products of pairs are faster


def pair_numbers(size: int) -> Array:
    """For each cell of a symmetric matrix, the index of its pair in `np.tril_indices(size)`."""
    indices = np.arange(size)
    larger = np.maximum.outer(indices, indices)
    return larger * (larger + 1) // 2 + np.minimum.outer(indices, indices)


def dense_grams(x: Array, h: Array) -> Array:
    """A Gram matrix of x for each column of weights in `h`."""
    rows, width = x.shape
    if not 1 < width < COLUMNS_PER_RESULT * h.shape[1]:
        return np.array([_gram(x, weights) for weights in h.T])
    is_large = x.size * width > THREADED_WORK
    sums = map_and_add(partial(_pair_sums, x, h), equal_slices(rows, MIN_ROWS), is_large)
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
    columns = np.ascontiguousarray(x[rows].T)
    first, second = np.tril_indices(len(columns))
    return (columns[first] * columns[second]) @ h[rows]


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
