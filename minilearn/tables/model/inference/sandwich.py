"""The sandwich covariance, for rows that come in clusters or carry sampling weights.

It adds up the squares of each cluster's influence on the estimates. Without clusters, each row is
one. For G clusters, N rows and K parameters it is multiplied by G / (G - 1) * (N - 1) / (N - K).

An estimate may rest on a few of the clusters. If they add the parts v to its variance under the
model, then their effective number is `sum(v)² / sum(v²)`.

The fit also takes up a part of each cluster's mean residual: its leverage. With few clusters and
several terms that are constant within them, that is far more than G / (G - 1) makes up for. Tests
and intervals are widened by the rest, as in Bell and McCaffrey's correction.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.checks import Array
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch, Rows, in_pieces
from minilearn.tables.model.inference.likelihood import Optimum
from minilearn.tables.model.problem import probabilities

TINY = np.finfo(float).tiny  # takes the place of the information in rows that are saturated


@dataclass
class Sandwich:
    entries: Array  # of the parameter vector
    matrix: Array  # their covariance
    clusters: int | None
    effective: Array  # number of clusters, of each combination that was given; else infinite
    widening: Array  # the factor for each one's error in tests and intervals, at least 1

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
        # As in a posterior, what the priors leave open about the penalised terms counts too.
        prior = (bread.T * curvature.penalty.diagonal * data.total) @ bread
        chosen = combinations[:, entries]
        effective, kept = np.full(chosen.shape[0], np.inf), None
        if data.head.groups is None:
            meat = data.sum(partial(in_pieces, partial(_squares, coefficients, bread), width))
        else:
            of_piece = partial(_by_cluster, coefficients, bread, chosen)
            sums = Sums(*data.sum(partial(in_pieces, of_piece, width)).merged())
            meat, clusters = sums.influences.T @ sums.influences, len(sums.labels)
            effective = sums.parts.sum(axis=0) ** 2 / np.einsum("gj,gj->j", sums.parts, sums.parts)
            kept = sums.share_kept(bread[entries], chosen)
        count = clusters or rows
        correction = count / max(count - 1, 1) * (rows - 1) / max(rows - parameters, 1)
        covariance, widening = correction * meat + prior, np.ones(len(effective))
        if kept is not None:
            needed = _diagonal(chosen, meat + prior) / kept
            widening = np.sqrt(np.fmax(needed / _diagonal(chosen, covariance), 1))
        return Sandwich(entries, covariance, clusters, effective, widening)

    def covariance(self, combinations: Any) -> Array:
        """Of the rows of a sparse matrix, which combine the parameters."""
        chosen = combinations[:, self.entries]
        return chosen @ (chosen @ self.matrix).T


class Sums(NamedTuple):
    """Over the rows of each cluster. A shift moves the first logit of all its rows alike."""

    labels: Array
    influences: Array  # of its residuals, on each entry
    parts: Array  # in each combination's variance under the model
    shifts: Array  # the influence of a shift, on each entry
    squares: Array  # of each row's own shift's influence on each combination, over its information
    information: Array  # about a shift

    def share_kept(self, covariance: Array, combinations: Any) -> Array:
        """Of each combination's variance, what the residuals are expected to show.

        A cluster loses its own share of its part. Of what its mean accounts for, it loses its whole
        leverage.
        """
        variances, units = _diagonal(combinations, covariance), np.sqrt(covariance.diagonal())
        shifts = self.shifts / np.sqrt(self.information + TINY)
        inverse = np.linalg.pinv(covariance / units / units[:, None], hermitian=True)
        leverages = np.einsum("ge,ge->g", shifts / units @ inverse, shifts / units)[:, None]
        between = self.parts * (combinations @ shifts.T).T ** 2 / (self.squares + TINY)
        lost = self.parts**2 / variances + between * np.maximum(leverages - between / variances, 0)
        return np.maximum(1 - lost.sum(axis=0) / variances, 0)


def _diagonal(combinations: Any, covariance: Array) -> Array:
    return combinations.multiply(combinations @ covariance).sum(axis=1)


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


def _influences(p: Array, moves: Array, block: Batch) -> Array:
    """Each row's score times the columns of the inverse information that make these moves."""
    k = p.shape[1]
    residuals = ((block.y if k == 1 else block.y == np.arange(k)) - p) * block.weights[:, None]
    return np.einsum("na,anj->nj", residuals, moves)


def _squares(coefficients: Array, bread: Array, block: Batch) -> Array:
    p = probabilities(block.x, coefficients)
    influences = _influences(p, _logits_along(bread, p.shape[1], block), block)
    return influences.T @ influences


def _by_cluster(coefficients: Array, bread: Array, combinations: Any, block: Batch) -> ClusterSums:
    p, weights = probabilities(block.x, coefficients), block.weights[:, None]
    moves = _logits_along(bread, p.shape[1], block)
    influences = _influences(p, moves, block)
    if p.shape[1] == 1:
        p, moves = np.hstack([p, 1 - p]), np.stack([moves[0], 0 * moves[0]])
    moves -= np.einsum("na,anj->nj", p, moves)
    combined = np.stack([(combinations @ own.T).T for own in moves])
    first, others = p[:, :1], p[:, 1:].sum(axis=1, keepdims=True)
    sums = Sums(
        block.groups,
        influences,
        parts=weights * np.einsum("na,anj,anj->nj", p, combined, combined),
        shifts=weights * first * moves[0],
        squares=weights * first * combined[0] ** 2 / (others + TINY),
        information=weights * first * others,
    )
    return ClusterSums([_summed_by(*(own[block.weights > 0] for own in sums))])


def _summed_by(labels: Array, *values: Array) -> tuple[Array, ...]:
    codes, distinct = pd.factorize(labels)
    cells = np.ones(len(codes)), (codes, np.arange(len(codes)))
    members = sparse.csr_array(cells, (len(distinct), len(codes)))
    return distinct, *(members @ own for own in values)
