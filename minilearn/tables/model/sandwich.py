"""The sandwich covariance, for rows that come in clusters or carry sampling weights.

It adds up the squares of each cluster's influence on the estimates. Without clusters, each row is
one. With G clusters, N rows and K parameters, it is multiplied by `G / (G - 1) * (N - 1) / (N - K)`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.checks import Array
from minilearn.data.budgets import MOST_BLOCK_CELLS
from minilearn.data.matrix import matrix
from minilearn.data.rows import Batch
from minilearn.tables.model.firth import Optimum, probabilities


@dataclass
class Sandwich:
    entries: Array  # of the parameter vector
    matrix: Array  # their covariance
    clusters: int | None

    @staticmethod
    def of(optimum: Optimum, entries: Array, rows: float, parameters: float) -> Sandwich:
        curvature = optimum.curvature
        data, size = curvature.objective.rows, len(optimum.vector)
        units = (np.eye(1, size, entry)[0] for entry in entries)
        bread = np.column_stack([curvature.solve(unit) for unit in units]) / data.total
        coefficients = optimum.vector.reshape(data.shape[1] + 1, -1)
        if data.head.groups is None:
            meat, clusters = data.sum(partial(_row_squares, coefficients, bread)), None
        else:
            labels, sums = zip(*data.sum(partial(_cluster_sums, coefficients, bread)))
            _, influences = _summed_by(np.concatenate(labels), np.concatenate(sums))
            meat, clusters = influences.T @ influences, len(influences)
            if clusters < 2:
                raise ValueError(
                    "clusters puts all rows in one cluster, which leaves nothing to compare. Give "
                    "each row the label of its own patient, school or site, or leave it out."
                )
        count = clusters or rows
        correction = count / (count - 1) * (rows - 1) / max(rows - parameters, 1)
        # As in a posterior, what the priors leave open about the penalised terms counts too.
        prior = (bread.T * curvature.penalty.diagonal * data.total) @ bread
        return Sandwich(entries, correction * meat + prior, clusters)

    def covariance(self, combinations: Any) -> Array:
        """Of the rows of a sparse matrix, which combine the parameters."""
        chosen = combinations[:, self.entries]
        return chosen @ (chosen @ self.matrix).T


def _influences(coefficients: Array, bread: Array, block: Batch) -> Array:
    """Each row's score times the inverse information."""
    p = probabilities(block.x, coefficients)
    k, x = p.shape[1], matrix(block.x)
    residuals = ((block.y if k == 1 else block.y == np.arange(k)) - p) * block.weights[:, None]
    return sum(residuals[:, [a]] * (x.times(bread[a:-k:k]) + bread[a - k]) for a in range(k))


def _pieces(block: Batch, width: int) -> list[Batch]:
    size = max(1, MOST_BLOCK_CELLS // width)
    return [block.take(slice(start, start + size)) for start in range(0, len(block.y), size)]


def _row_squares(coefficients: Array, bread: Array, block: Batch) -> Any:
    influences = (_influences(coefficients, bread, part) for part in _pieces(block, bread.shape[1]))
    return sum(own.T @ own for own in influences)


def _cluster_sums(coefficients: Array, bread: Array, block: Batch) -> list[tuple[Array, Array]]:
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
    counted = block.take(np.flatnonzero(block.weights))
    return [
        _summed_by(part.groups, _influences(coefficients, bread, part))
        for part in _pieces(counted, bread.shape[1])
    ]


def _summed_by(labels: Array, values: Array) -> tuple[Array, Array]:
    codes, distinct = pd.factorize(labels)
    members = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
    return distinct, members @ values
