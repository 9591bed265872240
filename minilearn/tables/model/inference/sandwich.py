"""The sandwich covariance, for rows that come in clusters or carry sampling weights.

It adds up the squares of each cluster's influence on the estimates. Without clusters, each row is
one. For G clusters, N rows and K parameters it is multiplied by G / (G - 1) * (N - 1) / (N - K).

An estimate may rest on a few of the clusters. If they add the parts v to its variance under the
model, then their effective number is `sum(v)² / sum(v²)`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.checks import Array
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch, Rows, in_pieces
from minilearn.tables.model.inference.likelihood import Optimum
from minilearn.tables.model.problem import probabilities


@dataclass
class Sandwich:
    entries: Array  # of the parameter vector
    matrix: Array  # their covariance
    clusters: int | None
    effective: Array  # number of clusters, of each combination that was given; else infinite

    @staticmethod
    def of(
        optimum: Optimum, entries: Array, combinations: Any, rows: float, parameters: float
    ) -> Sandwich:
        curvature = optimum.curvature
        data, size = curvature.objective.rows, len(optimum.vector)
        units = (np.eye(1, size, entry)[0] for entry in entries)
        bread = np.column_stack([curvature.solve(unit) for unit in units]) / data.total
        coefficients = optimum.vector.reshape(data.shape[1] + 1, -1)
        width, clusters = coefficients.shape[1] * len(entries), None
        effective = np.full(combinations.shape[0], np.inf)
        if data.head.groups is None:
            meat = data.sum(partial(in_pieces, partial(_squares, coefficients, bread), width))
        else:
            of_piece = partial(_by_cluster, coefficients, bread, bread @ combinations[:, entries].T)
            labels, influences, parts = data.sum(partial(in_pieces, of_piece, width)).merged()
            meat, clusters = influences.T @ influences, len(labels)
            effective = parts.sum(axis=0) ** 2 / np.einsum("gj,gj->j", parts, parts)
        count = clusters or rows
        correction = count / max(count - 1, 1) * (rows - 1) / max(rows - parameters, 1)
        # As in a posterior, what the priors leave open about the penalised terms counts too.
        prior = (bread.T * curvature.penalty.diagonal * data.total) @ bread
        return Sandwich(entries, correction * meat + prior, clusters, effective)

    def covariance(self, combinations: Any) -> Array:
        """Of the rows of a sparse matrix, which combine the parameters."""
        chosen = combinations[:, self.entries]
        return chosen @ (chosen @ self.matrix).T


@dataclass
class ClusterSums:
    """Labels and sums, in pieces. They are merged whenever the later ones outgrow the first."""

    pieces: list[tuple[Array, ...]]

    def __add__(self, other: ClusterSums) -> ClusterSums:
        both = ClusterSums(self.pieces + other.pieces)
        first, *later = (len(labels) for labels, *_ in both.pieces)
        return ClusterSums([both.merged()]) if sum(later) > first else both

    def merged(self) -> tuple[Array, ...]:
        return _summed_by(*map(np.concatenate, zip(*self.pieces)))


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


def _logits_along(directions: Array, outputs: int, block: Batch) -> Array:
    """How each column of parameters moves the logits: (outputs, rows, directions)."""
    by_output = directions.reshape(-1, outputs, directions.shape[1]).transpose(1, 0, 2)
    return np.stack([matrix(block.x).times(own[:-1]) + own[-1] for own in by_output])


def _influences(p: Array, bread: Array, block: Batch) -> Array:
    """Each row's score times some columns of the inverse information."""
    k = p.shape[1]
    residuals = ((block.y if k == 1 else block.y == np.arange(k)) - p) * block.weights[:, None]
    return np.einsum("na,anj->nj", residuals, _logits_along(bread, k, block))


def _squares(coefficients: Array, bread: Array, block: Batch) -> Array:
    influences = _influences(probabilities(block.x, coefficients), bread, block)
    return influences.T @ influences


def _by_cluster(coefficients: Array, bread: Array, combined: Array, block: Batch) -> ClusterSums:
    """The clusters' labels, their influences, and their parts in each combination's variance."""
    p = probabilities(block.x, coefficients)
    moves = _logits_along(combined, p.shape[1], block)
    if p.shape[1] == 1:
        variances = p * (1 - p) * moves[0] ** 2
    else:
        variances = np.einsum("na,anj->nj", p, (moves - np.einsum("na,anj->nj", p, moves)) ** 2)
    by_row = block.groups, _influences(p, bread, block), block.weights[:, None] * variances
    return ClusterSums([_summed_by(*(own[block.weights > 0] for own in by_row))])


def _summed_by(labels: Array, *values: Array) -> tuple[Array, ...]:
    codes, distinct = pd.factorize(labels)
    cells = np.ones(len(codes)), (codes, np.arange(len(codes)))
    members = sparse.csr_array(cells, (len(distinct), len(codes)))
    return distinct, *(members @ own for own in values)
