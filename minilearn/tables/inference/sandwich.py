"""The sandwich covariance, for rows that come in clusters or carry sampling weights.

It adds up the squares of each cluster's influence on the estimates. Without clusters, each row is
one. For G clusters, N rows and K parameters it is multiplied by G / (G - 1) * (N - 1) / (N - K).
Tests and intervals are widened by what that leaves, as in Bell and McCaffrey's correction.

A random effect's level that lies within one cluster is a part of that cluster's residual. What the
priors leave open about the other penalised terms counts as in a posterior.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch, in_pieces
from minilearn.tables.fitting.problem import probabilities
from minilearn.tables.inference.clusters import (
    TINY,
    ClusterSums,
    Sums,
    nested_levels,
    summed_by,
    variances_of,
)
from minilearn.tables.inference.likelihood import Optimum


@dataclass
class Sandwich:
    entries: Array  # of the parameter vector
    matrix: Array  # their covariance
    clusters: int | None
    effective: Array  # number of clusters, of each combination that was given; else infinite
    widening: Array  # the factor for each one's error in tests and intervals, at least 1

    @staticmethod
    def of(
        optimum: Optimum,
        entries: Array,
        combinations: Any,
        is_level: Array,
        rows: float,
        parameters: float,
    ) -> Sandwich:
        """`is_level` marks the columns of the design matrix that are random effects."""
        curvature, chosen = optimum.curvature, combinations[:, entries]
        data, size = curvature.objective.rows, len(optimum.vector)
        units = (np.eye(1, size, entry)[0] for entry in entries)
        direct = bread = np.column_stack([curvature.solve(unit) for unit in units]) / data.total
        coefficients = optimum.vector.reshape(data.shape[1] + 1, -1)
        k, precisions = coefficients.shape[1], curvature.penalty.diagonal * data.total
        effective, kept, clusters = np.full(chosen.shape[0], np.inf), None, None
        if data.head.groups is None:
            of_piece = partial(_squares, coefficients, bread)
            meat = data.sum(partial(in_pieces, of_piece, k * len(entries)))
        else:
            nested = nested_levels(data, coefficients, precisions[:-k:k] * is_level)
            is_nested, is_own = (np.append(own, False).repeat(k) for own in (nested > 0, is_level))
            direct = bread * ~np.outer(is_nested, ~is_own[entries]) if nested.any() else bread
            of_rows = partial(_by_cluster, coefficients, bread, direct, nested, chosen)
            sums = Sums(*data.sum(partial(in_pieces, of_rows, k * len(entries))).merged())
            meat, clusters = sums.influences.T @ sums.influences, len(sums.labels)
            effective, kept = sums.effective, sums.share_kept(bread[entries], chosen)
        count, prior = clusters or rows, (direct.T * precisions) @ direct
        correction = count / max(count - 1, 1) * (rows - 1) / max(rows - parameters, 1)
        covariance, widening = correction * meat + prior, np.ones(len(effective))
        if kept is not None:
            needed = variances_of(chosen, meat + prior) / kept
            widening = np.sqrt(np.fmax(needed / variances_of(chosen, covariance), 1))
        return Sandwich(entries, covariance, clusters, effective, widening)

    def covariance(self, combinations: Any) -> Array:
        """Of the rows of a sparse matrix, which combine the parameters."""
        chosen = combinations[:, self.entries]
        return chosen @ (chosen @ self.matrix).T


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


def _by_cluster(
    coefficients: Array, bread: Array, direct: Array, nested: Array, combinations: Any, block: Batch
) -> ClusterSums:
    """`direct` is the bread without the rows of nested levels."""
    p, weights = probabilities(block.x, coefficients), block.weights[:, None]
    own = _logits_along(direct, p.shape[1], block)
    moves = _logits_along(bread, p.shape[1], block) if nested.any() else own
    influences = _influences(p, own, block)
    p = p if p.shape[1] > 1 else np.hstack([p, 1 - p])
    moves, combined = _centred(p, moves, combinations)
    own = _centred(p, own, combinations)[1] if nested.any() else combined
    first, others = p[:, :1], p[:, 1:].sum(axis=1, keepdims=True)
    sums = Sums(
        block.groups,
        influences,
        parts=weights * np.einsum("na,anj,anj->nj", p, combined, own),
        shifts=weights * first * moves[0],
        squares=weights * first * combined[0] * own[0] / (others + TINY),
        information=weights * first * others / (1 + matrix(block.x).times(nested[:, None])),
    )
    return ClusterSums([summed_by(*(each[block.weights > 0] for each in sums))])


def _centred(p: Array, moves: Array, combinations: Any) -> tuple[Array, Array]:
    """The moves of every class's logit about their mean: for the entries, and for combinations."""
    moves = moves if len(moves) > 1 else np.stack([moves[0], 0 * moves[0]])
    moves = moves - np.einsum("na,anj->nj", p, moves)
    return moves, np.stack([(combinations @ own.T).T for own in moves])
