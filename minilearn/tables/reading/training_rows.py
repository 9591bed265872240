"""The user's table, labels, weights and clusters, checked against one another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array, Batch, InMemory, Rows, budgets, inputs
from minilearn.tables.reading.labels import as_labels, check_present
from minilearn.tables.reading.table import Table


@dataclass
class TrainingRows:
    """The checked training rows, with their count and their total weight.

    A count weight stands for that many rows. Of sampling weights, only the ratios matter.
    """

    rows: Rows
    count: int
    total: float  # of the weights as they were given
    weight_kind: str = "counts"  # or "sampling"
    has_counts: bool = False  # whether any row stands for several, by a count weight
    copies: int = 0  # the rows that were merged into an equal row

    def copied(self) -> TrainingRows | None:
        """The same rows in new arrays, or None if they are large or not in memory."""
        if not isinstance(self.rows, InMemory) or self.rows.batch.x.size > budgets.MEMORY_CELLS:
            return None
        return replace(self, rows=self.rows.map(_copied))

    def as_sampled(self, weights: Array | None = None, copies: int = 0) -> TrainingRows:
        """The same rows with their weights, or with these, as sampling weights.

        They are scaled to add up to the effective sample size, so that they bring no more evidence
        than the rows hold.
        """
        # The first scaling keeps the squares of the weights finite.
        rows = self.rows.map(partial(_reweighted, weights, self.count / self.total))
        by_class = pd.concat(rows.reduce(_class_sums)).groupby(level=0, sort=False).sum()
        scaled = rows.map(partial(_reweighted, None, 1 / design_effect(*by_class.to_numpy().T)))
        return TrainingRows(scaled, self.count, self.total, "sampling", copies=copies)


def design_effect(sums: Array, squares: Array) -> float:
    """The factor by which weights, taken as counts, understate the variance of the base rates.

    The arguments hold each class's sum of weights and of squared weights. This is Kish's design
    effect with each row counted by its squared residual, since a rare class holds most of the
    evidence (Korn and Graubard's effective sample size for a proportion).
    """
    rates = sums / sums.sum()
    residuals = np.maximum(1 - 2 * rates + rates @ rates, np.finfo(float).eps)
    return float(residuals @ squares / (residuals @ sums))


def training_rows(rows: Rows, labelled: bool, weight_kind: Any = None) -> TrainingRows:
    """Without `weight_kind`, weights are counts if all are integers, and else sampling weights."""
    if weight_kind not in (None, "counts", "sampling"):
        raise ValueError(f"weight_kind must be 'counts' or 'sampling', not {weight_kind!r}.")
    Table(rows.example).check_layout()
    rows = rows.map(partial(checked_batch, labelled))
    count, total, fractional, repeated, clusters = rows.reduce(_totals)
    inputs.check_total(count, total)
    if len(set(clusters)) == 1:
        raise ValueError(
            "clusters puts all rows in one cluster, which leaves nothing to compare. Give each row "
            "the label of its own patient, school or site, or leave it out."
        )
    is_sampled = weight_kind == "sampling" or (weight_kind is None and fractional)
    data = TrainingRows(rows, count, total, has_counts=bool(repeated))
    return data.as_sampled() if is_sampled else data


def checked_batch(labelled: bool, batch: Batch) -> Batch:
    """The batch with its parts aligned. A row that is empty throughout gets the weight 0."""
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


def _totals(batch: Batch) -> tuple[int, float, int, int, list[Any]]:
    """The rows' count and weight, how many weights are fractional and over 1, and two clusters."""
    count, w, groups = batch.x.shape[0], batch.weights, batch.groups
    clusters = [] if groups is None else list(pd.unique(groups if w is None else groups[w > 0])[:2])
    if w is None:
        return count, count, 0, 0, clusters
    return count, w.sum(), np.sum(w % 1 != 0), np.sum(w > 1), clusters


def _class_sums(batch: Batch) -> list[pd.DataFrame]:
    """Each label's sum of weights and of squared weights. Without labels there is one class."""
    labels = np.zeros(batch.x.shape[0]) if batch.y is None else np.asarray(batch.y)
    weights = pd.Series(batch.weights)
    return [pd.concat([weights, weights**2], axis=1).groupby(labels, sort=False).sum()]


def _reweighted(all_weights: Array | None, factor: float, batch: Batch) -> Batch:
    """The batch with its part of `all_weights`, or else with its own weights, times `factor`."""
    count = batch.x.shape[0]
    weights = batch.weights if all_weights is None else all_weights[batch.first_row :][:count]
    return batch._replace(weights=factor * (np.ones(count) if weights is None else weights))


def _copied(batch: Batch) -> Batch:
    parts: list[Any] = [part.copy() if hasattr(part, "copy") else part for part in batch]
    return Batch(*parts)
