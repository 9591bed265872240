"""The user's table, labels and weights, checked against one another."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine import inputs
from minilearn.engine.rows import Batch, Rows
from minilearn.tables.reading.labels import as_labels, check_present
from minilearn.tables.reading.table import Table


@dataclass
class TrainingRows:
    rows: Rows
    count: int
    weight_kind: str  # "counts" or "sampling"


def checked_batch(labelled: bool, batch: Batch) -> Batch:
    """A row that is empty throughout, label and all, gets the weight 0."""
    table, y, weights = Table(batch.x, batch.first_row), batch.y, batch.weights
    if labelled:
        y = as_labels(batch.x, table.rows, y)
        check_present(y, batch.first_row, empty := table.empty_rows(y))
        if len(empty):
            weights = np.ones(table.rows) if weights is None else weights
            inputs.check_aligned(batch.x, table.rows, weights, "sample_weight")
            weights = inputs.as_numbers(weights, "sample_weight").astype(float)
            weights[empty] = 0
    aligned_with = batch.x if inputs.is_pandas(batch.x) else y
    weights = inputs.as_weights(weights, aligned_with, table.rows, batch.first_row)
    if (groups := batch.groups) is not None:
        inputs.check_aligned(aligned_with, table.rows, groups, "clusters")
        groups = np.asarray(groups)
    return Batch(table.X, y, weights, batch.first_row, groups)


def training_rows(rows: Rows, labelled: bool, weight_kind: Any = None) -> TrainingRows:
    """Whole weights count as that many rows. Others are sampling weights, unless declared.

    Only the ratios of sampling weights mean anything, so they are scaled to add up to Kish's
    effective sample size: they then bring no more evidence than the rows hold.
    """
    if weight_kind not in (None, "counts", "sampling"):
        raise ValueError(f"weight_kind must be 'counts' or 'sampling', not {weight_kind!r}.")
    Table(rows.example).check_layout()
    rows = rows.map(partial(checked_batch, labelled))
    count, total, squares, fractions = rows.reduce(_weight_sums)
    inputs.check_total(count, total)
    weight_kind = weight_kind or ("sampling" if fractions else "counts")
    if weight_kind == "sampling" and total != squares:
        rows = rows.map(partial(_scaled, total / squares))
    return TrainingRows(rows, count, weight_kind)


def _weight_sums(batch: Batch) -> tuple[int, float, float, int]:
    count, w = batch.x.shape[0], batch.weights
    if w is None:
        return count, count, count, 0
    return count, w.sum(), (w * w).sum(), np.sum(w % 1 != 0)


def _scaled(factor: float, batch: Batch) -> Batch:
    weights = np.ones(batch.x.shape[0]) if batch.weights is None else batch.weights
    return batch._replace(weights=factor * weights)
