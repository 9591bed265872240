"""Which rows a sample holds. That follows from their numbers alone, however they are split up."""

from __future__ import annotations

import numpy as np

from minilearn.engine.checks import Array

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly over 0 to 1, and never repeat


def stratified(count: int, size: int, first_row: int, rows: int) -> Array:
    """One of `count` rows from each of `size` equal stretches: those among `rows` from `first_row`.

    The result counts from `first_row`.
    """
    if size >= count:
        return np.arange(rows)
    edges = np.arange(size + 1) * count // size
    chosen = edges[:-1] + (np.random.default_rng(0).random(size) * np.diff(edges)).astype(int)
    return chosen[(chosen >= first_row) & (chosen < first_row + rows)] - first_row


def poisson(probabilities: Array, first_row: int) -> Array:
    """Each row with its own inclusion probability."""
    uniform = np.arange(first_row, first_row + len(probabilities)) * GOLDEN_RATIO
    return np.flatnonzero(uniform - np.floor(uniform) < probabilities)
