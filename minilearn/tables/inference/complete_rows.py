"""Complete-case analysis: the summary leaves out every row that lacks a value which it needs.

An indicator for missing values serves prediction well, but biases the other terms: where a
confounder is missing, the columns that are correlated with it take over its effect.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array, Batch, Rows, matrix
from minilearn.tables.fitting.fit import Fit


class RowCounts(NamedTuple):
    """Numbers of rows. A count weight stands for that many rows, and a sampling weight for one."""

    by_class: Array  # the complete rows of each class
    weights: Array  # the total weight of the complete rows of each class
    column_sums: Array  # each column of the design matrix, summed over those rows of each class
    left_out: float
    by_indicator: Array  # the rows in which each missing-value indicator is 1


def count_rows(fit: Fit, missing_flags: Array) -> RowCounts:
    rows, encoding, fractions = fit.objective.rows, fit.encoding, fit.labels.fractions
    if encoding.terms or encoding.numbers.is_two_valued.any() or fit.weight_kind != "counts":
        return RowCounts(
            *rows.sum(partial(_count_block, missing_flags, len(fractions), fit.weight_kind))
        )
    # Only the sums of indicators are ever used, so a table of plain numeric columns, which has no
    # `terms` beside its `numbers`, saves the pass.
    counts, unknown = fractions * rows.total, np.full((encoding.size, len(fractions)), np.nan)
    return RowCounts(counts, counts, unknown, 0, np.zeros(0))


def _count_block(
    missing_flags: Array, classes: int, weight_kind: str, block: Batch
) -> tuple[Array, ...]:
    counts = row_counts(block, weight_kind)
    complete = is_complete(missing_flags, block) * 1.0
    labels = (np.arange(classes)[:, None] == block.y.T) * complete  # (classes, rows)
    sums = matrix(block.x).transposed_times(np.vstack([labels * counts, counts]).T)
    left_out = counts @ (1 - complete)
    return labels @ counts, labels @ block.weights, sums[:, :-1], left_out, sums[missing_flags, -1]


def row_counts(block: Batch, weight_kind: str) -> Array:
    """The number of observations that each row stands for."""
    return block.weights if weight_kind == "counts" else (block.weights > 0) * 1.0


def is_complete(missing_flags: Array, batch: Batch) -> Array:
    if not len(missing_flags):
        return np.ones(batch.x.shape[0], bool)
    is_indicator = np.isin(np.arange(batch.x.shape[1]), missing_flags)
    return matrix(batch.x).times(is_indicator[:, None] * 1.0)[:, 0] == 0


def complete_rows(rows: Rows, missing_flags: Array) -> Rows:
    """The same rows, with a weight of 0 for the incomplete ones."""
    return rows.map(partial(_reweighted, missing_flags)).prepared() if len(missing_flags) else rows


def _reweighted(missing_flags: Array, batch: Batch) -> Batch:
    weights = 1.0 if batch.weights is None else batch.weights
    return batch._replace(weights=weights * is_complete(missing_flags, batch))
