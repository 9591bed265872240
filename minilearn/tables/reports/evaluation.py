"""A classifier's scores on held-out rows, beside those of knowing only the base rate."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from minilearn.engine.checks import Array
from minilearn.metrics import Metric, Scores, named_metrics
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reports.threshold import EVEN

_OF_DECISIONS = {
    "accuracy": metrics.accuracy_score,
    "precision": partial(metrics.precision_score, zero_division=0),
    "recall": partial(metrics.recall_score, zero_division=0),
    "f1": partial(metrics.f1_score, zero_division=0),
}


def training_metrics(asked: Any, positive: int, threshold: float) -> dict[str, Metric]:
    """For a `Trainer`, whose own speak of class 1 and cut at one half."""
    named = named_metrics(asked)
    for name, metric in named.items() if (positive, threshold) != (1, EVEN) else ():
        if isinstance(metric, str) and metric in _OF_DECISIONS:
            named[name] = partial(_of_decisions, metric, positive, threshold)
    return named


def _of_decisions(
    metric: str, positive: int, threshold: float, y: Array, p: Array, sample_weight: Array
) -> float:
    predicted = (p if positive else 1 - p) > threshold
    return _OF_DECISIONS[metric](y == positive, predicted, sample_weight=sample_weight)


@dataclass(repr=False, eq=False)
class Evaluation:
    """`scores` has a row for each metric, and `by_class` has each class's precision and recall.

    `confusion` has true classes down, and predicted ones across. With more than two classes,
    `positive` and `threshold` are None, and both areas are means of each class against the rest.
    """

    scores: pd.DataFrame
    by_class: pd.DataFrame
    confusion: pd.DataFrame
    positive: Any
    threshold: float | None

    @staticmethod
    def of(measured: Scores, labels: Labels, positive: int, threshold: float) -> Evaluation:
        """In `measured` the positive class is class 1, and in `labels` it is `positive`."""
        counts, is_binary = measured.confusion, len(labels.classes) == 2
        counts = counts if positive else counts[::-1, ::-1]
        shares = counts.sum(axis=1) / counts.sum()
        # The baseline gives every row the shares that the classes had in training.
        answer = int(labels.shares.argmax())
        if is_binary:
            answer = positive if labels.shares[positive] > threshold else 1 - positive
        baseline = {
            "accuracy": shares[answer],
            "log_loss": -shares @ np.log(labels.shares),
            "roc_auc": 0.5,
        }
        model = {name: measured(name) for name in baseline}
        model["average_precision"] = _average_precision(*measured.predictions)
        baseline["average_precision"] = shares[positive] if is_binary else shares[shares > 0].mean()
        with np.errstate(invalid="ignore"):  # a class that is never predicted has no precision
            precision, recall = (np.diag(counts) / counts.sum(axis=axis) for axis in (0, 1))
        return Evaluation(
            pd.DataFrame({"model": model, "base_rate": baseline}),
            pd.DataFrame(
                {"precision": precision, "recall": recall, "base_rate": shares},
                pd.Index(labels.classes, name="class"),
            ),
            pd.DataFrame(
                counts.astype(int) if (counts == counts.round()).all() else counts,
                pd.Index(labels.classes, name="true"),
                pd.Index(labels.classes, name="predicted"),
            ),
            labels.classes.tolist()[positive] if is_binary else None,
            threshold if is_binary else None,
        )

    def __repr__(self) -> str:
        tables = f"{self.scores.round(4)}\n\n{self.by_class.round(4)}\n\n{self.confusion}"
        if self.threshold is None:
            return tables
        return (
            f"The positive class is {self.positive!r}, predicted above a probability of "
            f"{self.threshold:.4g}.\n{tables}"
        )


def _average_precision(y: Array, output: Array, weights: Array) -> float:
    """NaN if the positive class does not occur."""
    first = int(output.shape[1] == 1)
    areas = [
        metrics.average_precision_score(y[:, 0] == k, p, sample_weight=weights)
        for k, p in enumerate(output.T, first)
        if weights[y[:, 0] == k].any()
    ]
    return float(np.mean(areas)) if areas else np.nan
