"""What the rows of each cluster add up to, and how much of an estimate's variance they can show.

An estimate may rest on a few of the clusters. If they add the parts v to its variance under the
model, then their effective number is `sum(v)² / sum(v²)`.

The fit also takes up a part of each cluster's mean residual: its leverage. With few clusters and
several terms that are constant within them, that is far more than G / (G - 1) makes up for.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch, Rows
from minilearn.tables.fitting.problem import probabilities

TINY = np.finfo(float).tiny  # takes the place of the information in rows that are saturated
SAME = 1e-12  # a variance of the hashes of clusters' labels that is only rounding


class Sums(NamedTuple):
    """Over the rows of each cluster. A shift moves the first logit of all its rows alike."""

    labels: Array
    influences: Array  # of its residuals, on each entry
    parts: Array  # in each combination's variance under the model
    shifts: Array  # the influence of a shift, on each entry
    squares: Array  # of each row's own shift's influence on each combination, over its information
    information: Array  # about a shift

    @property
    def effective(self) -> Array:
        return self.parts.sum(axis=0) ** 2 / np.einsum("gj,gj->j", self.parts, self.parts)

    def share_kept(self, covariance: Array, combinations: Any) -> Array:
        """Of each combination's variance, what the residuals are expected to show.

        A cluster loses its own share of its part. Of what its mean accounts for, it loses its whole
        leverage.
        """
        variances, units = variances_of(combinations, covariance), np.sqrt(covariance.diagonal())
        shifts = self.shifts / np.sqrt(self.information + TINY)
        inverse = np.linalg.pinv(covariance / units / units[:, None], hermitian=True)
        leverages = np.einsum("ge,ge->g", shifts / units @ inverse, shifts / units)[:, None]
        shares = (combinations @ shifts.T).T ** 2 / (np.abs(self.squares) + TINY)
        between = self.parts * np.minimum(shares, 1)
        lost = self.parts**2 / variances + between * np.maximum(leverages - between / variances, 0)
        return np.maximum(1 - lost.sum(axis=0) / variances, 0)


def variances_of(combinations: Any, covariance: Array) -> Array:
    return combinations.multiply(combinations @ covariance).sum(axis=1)


def nested_levels(rows: Rows, coefficients: Array, precisions: Array) -> Array:
    """For each level that lies within one cluster, its rows' curvature over its prior's; else 0.

    `precisions` are 0 for all columns but the levels of random effects.
    """
    if not precisions.any():
        return precisions
    count, first, second, curvature = rows.sum(partial(_by_level, coefficients)).T
    is_nested = (precisions > 0) & (second * count - first**2 <= SAME * count**2)
    return np.divide(curvature, precisions, out=0 * precisions, where=is_nested)


def _by_level(coefficients: Array, block: Batch) -> Array:
    hashes = pd.util.hash_array(block.groups.astype(str).astype(object)) / np.iinfo(np.uint64).max
    p, counts = probabilities(block.x, coefficients)[:, 0], block.weights > 0
    by_row = counts, counts * hashes, counts * hashes**2, block.weights * p * (1 - p)
    return matrix(block.x).transposed_times(np.column_stack(by_row))


@dataclass
class ClusterSums:
    """Labels and sums, in pieces. They are merged whenever the later ones outgrow the first."""

    pieces: list[tuple[Array, ...]]

    def __add__(self, other: ClusterSums) -> ClusterSums:
        both = ClusterSums(self.pieces + other.pieces)
        first, *later = (len(labels) for labels, *_ in both.pieces)
        return ClusterSums([both.merged()]) if sum(later) > first else both

    def merged(self) -> tuple[Array, ...]:
        return summed_by(*map(np.concatenate, zip(*self.pieces)))


def check_clusters(rows: Rows) -> None:
    if rows.head.groups is not None and len(set(rows.sum(_two_labels))) < 2:
        raise ValueError(
            "clusters puts all rows in one cluster, which leaves nothing to compare. Give each row "
            "the label of its own patient, school or site, or leave it out."
        )


def _two_labels(block: Batch) -> list[Any]:
    if block.groups.ndim != 1:
        raise ValueError(
            "clusters must hold one label for each row. To combine columns, pass "
            "df.groupby(columns).ngroup()."
        )
    if (missing := pd.isna(block.groups) & (block.weights > 0)).any():
        raise ValueError(
            f"clusters is missing in row {block.first_row + missing.argmax()}, counting from 0. "
            "Give each row a label; one that stands alone gets a label of its own."
        )
    return list(pd.unique(block.groups[block.weights > 0])[:2])


def summed_by(labels: Array, *values: Array) -> tuple[Array, ...]:
    codes, distinct = pd.factorize(labels)
    cells = np.ones(len(codes)), (codes, np.arange(len(codes)))
    members = sparse.csr_array(cells, (len(distinct), len(codes)))
    return distinct, *(members @ own for own in values)
