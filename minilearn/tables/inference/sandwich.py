"""The sandwich covariance, for rows that come in clusters or carry sampling weights.

It adds up the squares of each cluster's influence on the estimates. Without clusters, each row is a
cluster. For G clusters, N rows and K parameters, it gets the factor G/(G - 1) * (N - 1)/(N - K).

With few clusters, two corrections apply to tests and intervals. An estimate may rest on only some
of the clusters: if they add the parts v to its variance, their effective number is
`sum(v)² / sum(v²)`. And the fit absorbs a part of each cluster's mean residual, its leverage, so
errors are widened as in Bell and McCaffrey's correction.

A random effect's level that lies within one cluster counts as part of that cluster's residual. The
other penalised terms add their prior's variance, as they do in a posterior.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.engine import Array, Batch, Rows, in_pieces, matrix
from minilearn.tables.fitting.aliasing import GRAM_TOL
from minilearn.tables.fitting.logistic import class_probabilities, logits, probabilities
from minilearn.tables.inference.unshrunk import Likelihood

TINY = np.finfo(float).tiny  # keeps 0 / 0 out of rows whose probability has rounded to 0 or 1


class Sandwich:
    """The covariance `matrix` of some `entries` of the parameter vector."""

    def __init__(self, model: Likelihood, entries: Array, combinations: Any, count: float) -> None:
        """N is `count`. `combinations` of the parameters are the rows of a sparse matrix.

        Each gets its `degrees_of_freedom`, and a `widening` of at least 1 for its error.
        """
        posterior, coefficients, rows = model.posterior, model.coefficients, model.rows
        outputs, chosen = coefficients.shape[1], combinations[:, entries]
        selection = sparse.eye_array(coefficients.size, format="csc")[:, entries].toarray()
        direct = bread = posterior.solve(selection) / rows.total
        self.entries, self.clusters, cells = entries, None, outputs * len(entries)
        if rows.head.groups is None:
            meat = rows.sum(partial(in_pieces, partial(_row_meat, coefficients, bread), cells))
        else:
            # `direct` lacks what passes through the nested levels' deviations from their means.
            nested = _nested_levels(rows, coefficients, model.precisions * model.is_level)
            inverse = np.divide(1, model.precisions, out=0 * nested, where=nested > 0)
            through = np.outer(inverse.repeat(outputs), ~model.is_level.repeat(outputs)[entries])
            direct = bread - through * posterior.prior_times(bread)
            of_rows = partial(_cluster_sums, coefficients, bread, direct, nested[:-1], chosen)
            sums = ClusterSums(*rows.sum(partial(in_pieces, of_rows, cells)).merged())
            meat, self.clusters = sums.influences.T @ sums.influences, len(sums.labels)
        groups, prior = self.clusters or count, direct.T @ posterior.prior_times(direct)
        correction = groups / max(groups - 1, 1) * (count - 1) / max(count - model.parameters, 1)
        self.matrix = correction * meat + prior
        self.degrees_of_freedom = np.full(chosen.shape[0], np.inf)
        self.widening = np.ones(chosen.shape[0])
        if self.clusters:
            self.degrees_of_freedom = sums.parts.sum(axis=0) ** 2 / (sums.parts**2).sum(axis=0) - 1
            visible = sums.visible_fraction(bread[entries], chosen)
            unbiased = _variances(chosen, meat + prior) / visible
            self.widening = np.sqrt(np.fmax(unbiased / _variances(chosen, self.matrix), 1))

    def covariance(self, combinations: Any) -> Array:
        """The covariance of the rows of a sparse matrix, each of which combines parameters."""
        chosen = combinations[:, self.entries]
        return chosen @ (chosen @ self.matrix).T

    def variances(self, combinations: Any) -> Array:
        return _variances(combinations[:, self.entries], self.matrix)


class ClusterSums(NamedTuple):
    """Sums over each cluster's rows. A shift adds 1 to the first logit of all of those rows."""

    labels: Array
    influences: Array  # of the cluster's residuals on each entry
    parts: Array  # the cluster's part in the model-based variance of each combination
    shifts: Array  # the influence of a shift on each entry
    squares: Array  # each row's squared influence on each combination, over the row's information
    information: Array  # about a shift

    def visible_fraction(self, covariance: Array, combinations: Any) -> Array:
        """The fraction of each combination's variance that the residuals are expected to show.

        A cluster's part shrinks by its own fraction of the variance. The portion of that part which
        comes from the cluster's mean shrinks by the whole leverage of that mean.
        """
        variances, units = _variances(combinations, covariance), np.sqrt(covariance.diagonal())
        shifts = self.shifts / np.sqrt(self.information + TINY)
        inverse = np.linalg.pinv(covariance / units / units[:, None], hermitian=True)
        leverages = np.einsum("ge,ge->g", shifts / units @ inverse, shifts / units)[:, None]
        fractions = (combinations @ shifts.T).T ** 2 / (np.abs(self.squares) + TINY)
        between = self.parts * np.minimum(fractions, 1)
        lost = self.parts**2 / variances + between * np.maximum(leverages - between / variances, 0)
        return np.maximum(1 - lost.sum(axis=0) / variances, 0)


@dataclass
class PartialSums:
    """`ClusterSums` of several blocks. They are merged whenever the later outgrow the first."""

    pieces: list[tuple[Array, ...]]

    def __add__(self, other: PartialSums) -> PartialSums:
        both = PartialSums(self.pieces + other.pieces)
        first, *later = (len(labels) for labels, *_ in both.pieces)
        return PartialSums([both.merged()]) if sum(later) > first else both

    def merged(self) -> tuple[Array, ...]:
        return _summed_by(*map(np.concatenate, zip(*self.pieces)))


def _summed_by(labels: Array, *values: Array) -> tuple[Array, ...]:
    codes, distinct = pd.factorize(labels)
    cells = np.ones(len(codes)), (codes, np.arange(len(codes)))
    members = sparse.csr_array(cells, (len(distinct), len(codes)))
    return distinct, *(members @ value for value in values)


def _variances(combinations: Any, covariance: Array) -> Array:
    return combinations.multiply(combinations @ covariance).sum(axis=1)


def _nested_levels(rows: Rows, coefficients: Array, precisions: Array) -> Array:
    """For each level that lies within one cluster, its rows' curvature over its prior's; else 0.

    `precisions` are 0 except for the levels of random effects. A level lies within one cluster if
    the hashes of its rows' cluster labels do not vary.
    """
    if not precisions.any():
        return precisions
    sums = np.pad(rows.sum(partial(_hash_moments, coefficients)), [(0, 1), (0, 0)])  # and the bias
    count, first, second, curvature = sums.T
    is_nested = (precisions > 0) & (second * count - first**2 <= GRAM_TOL * count**2)
    return np.divide(curvature, precisions, out=0 * precisions, where=is_nested)


def _hash_moments(coefficients: Array, block: Batch) -> Array:
    hashes = pd.util.hash_array(block.groups.astype(str).astype(object)) / np.iinfo(np.uint64).max
    p, counts = probabilities(block.x, coefficients)[:, 0], block.weights > 0
    by_row = counts, counts * hashes, counts * hashes**2, block.weights * p * (1 - p)
    return matrix(block.x).transposed_times(np.column_stack(by_row))


def _changes(p: Array, directions: Array, block: Batch) -> Array:
    """How each column of parameters changes each class's log-probability in each row.

    The shape is (classes, rows, directions). At a row's own class, that is its score's influence.
    """
    by_output = directions.reshape(block.x.shape[1] + 1, -1, directions.shape[1])
    changes = np.zeros((p.shape[1], len(p), directions.shape[1]))
    changes[-by_output.shape[1] :] = [logits(block.x, c) for c in by_output.transpose(1, 0, 2)]
    return changes - np.einsum("na,anj->nj", p, changes)


def _influences(changes: Array, block: Batch) -> Array:
    return changes[block.y[:, 0].astype(int), np.arange(len(block.y))] * block.weights[:, None]


def _row_meat(coefficients: Array, bread: Array, block: Batch) -> Array:
    p = class_probabilities(logits(block.x, coefficients))
    influences = _influences(_changes(p, bread, block), block)
    return influences.T @ influences


def _cluster_sums(
    coefficients: Array, bread: Array, direct: Array, nested: Array, combinations: Any, block: Batch
) -> PartialSums:
    """`direct` is the bread without the levels that lie within one cluster."""
    p, weights = class_probabilities(logits(block.x, coefficients)), block.weights[:, None]
    changes = _changes(p, bread, block)
    direct_changes = _changes(p, direct, block) if nested.any() else changes
    combined = np.stack([of_class @ combinations.T for of_class in changes])
    products = combined * [of_class @ combinations.T for of_class in direct_changes]
    first, others = p[:, :1], p[:, 1:].sum(axis=1, keepdims=True)
    sums = ClusterSums(
        block.groups,
        _influences(direct_changes, block),
        parts=weights * np.einsum("na,anj->nj", p, products),
        shifts=weights * first * changes[0],
        squares=weights * first * products[0] / (others + TINY),
        information=weights * first * others / (1 + matrix(block.x).times(nested[:, None])),
    )
    return PartialSums([_summed_by(*(values[block.weights > 0] for values in sums))])
