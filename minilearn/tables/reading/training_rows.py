"""The user's table, labels and weights, checked against one another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import inputs
from minilearn.engine.budgets import MEMORY_CELLS
from minilearn.engine.checks import Array
from minilearn.engine.rows import Batch, InMemory, Rows
from minilearn.tables.reading.labels import as_labels, check_present
from minilearn.tables.reading.table import Table


@dataclass
class TrainingRows:
    rows: Rows
    count: int
    weight_kind: str  # "counts" or "sampling"

    def copied(self) -> TrainingRows | None:
        """The same rows in arrays of their own, or None if they are large or not in memory."""
        if not isinstance(self.rows, InMemory) or self.rows.example.size > MEMORY_CELLS:
            return None
        return replace(self, rows=self.rows.map(_copied))


def _copied(batch: Batch) -> Batch:
    return Batch(*(part.copy() if hasattr(part, "copy") else part for part in batch))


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
        _check_clusters(groups, weights, batch.first_row)
    return Batch(table.X, y, weights, batch.first_row, groups)


def _check_clusters(groups: Array, weights: Array | None, first_row: int) -> None:
    if groups.ndim != 1:
        raise ValueError(
            "clusters must hold one label for each row. To combine columns, pass "
            "df.groupby(columns).ngroup()."
        )
    if (missing := pd.isna(groups) & (weights is None or weights > 0)).any():
        raise ValueError(
            f"clusters is missing in row {first_row + missing.argmax()}, counting from 0. "
            "Give each row a label; one that stands alone gets a label of its own."
        )


def training_rows(rows: Rows, labelled: bool, weight_kind: Any = None) -> TrainingRows:
    """Whole weights count as that many rows. Others are sampling weights, unless declared.

    Only the ratios of sampling weights mean anything, so they are scaled to add up to Kish's
    effective sample size: they then bring no more evidence than the rows hold.
    """
    if weight_kind not in (None, "counts", "sampling"):
        raise ValueError(f"weight_kind must be 'counts' or 'sampling', not {weight_kind!r}.")
    Table(rows.example).check_layout()
    rows = rows.map(partial(checked_batch, labelled))
    count, total, squares, fractions, clusters = rows.reduce(_totals)
    inputs.check_total(count, total)
    if len(set(clusters)) == 1:
        raise ValueError(
            "clusters puts all rows in one cluster, which leaves nothing to compare. Give each row "
            "the label of its own patient, school or site, or leave it out."
        )
    weight_kind = weight_kind or ("sampling" if fractions else "counts")
    if weight_kind == "sampling" and total != squares:
        rows = rows.map(partial(_scaled, total / squares))
    return TrainingRows(rows, count, weight_kind)


def _totals(batch: Batch) -> tuple[int, float, float, int, list[Any]]:
    """The rows, the weights' sum and sum of squares, the fractional ones, and two clusters."""
    count, w, groups = batch.x.shape[0], batch.weights, batch.groups
    clusters = [] if groups is None else list(pd.unique(groups if w is None else groups[w > 0])[:2])
    if w is None:
        return count, count, count, 0, clusters
    return count, w.sum(), (w * w).sum(), np.sum(w % 1 != 0), clusters


def _scaled(factor: float, batch: Batch) -> Batch:
    weights = np.ones(batch.x.shape[0]) if batch.weights is None else batch.weights
    return batch._replace(weights=factor * weights)
