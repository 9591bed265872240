"""Decisions: the threshold that turns a probability into a class, and how well the classes do."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

from minilearn.engine import Array, check_amount
from minilearn.metrics import Confusion, Metric, Scores, named_metrics, ranking_scores
from minilearn.tables.reading.labels import Labels, check_two_classes

DEFAULT_THRESHOLD = 0.5  # the threshold at which the likelier class is predicted


def check_threshold(threshold: Any, classes: int) -> float:
    """The threshold as a float, if it suits a model of this many classes."""
    is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
    if not (is_number and 0 <= float(threshold) <= 1):
        raise ValueError(f"threshold must be a probability from 0 to 1, not {threshold!r}.")
    if threshold != DEFAULT_THRESHOLD:
        check_two_classes("threshold", classes)
    return float(threshold)


def cheapest_threshold(
    is_positive: Array, p: Array, weights: Array, false_positive: float, false_negative: float
) -> float:
    """The threshold at which these rows' mistakes cost least.

    Many thresholds do equally well. For calibrated probabilities, the best one for new rows is
    `false_positive / (false_positive + false_negative)`, so that settles ties.

    >>> cheapest_threshold(np.array([0, 1, 1]) == 1, np.array([0.6, 0.8, 0.9]), np.ones(3), 1, 1)
    0.7
    """
    false_positive = check_amount("false_positive", false_positive)
    false_negative = check_amount("false_negative", false_negative)
    if not (false_positive and false_negative):
        raise ValueError("Both costs must be above 0, or else one answer is best for every row.")
    is_positive, p, weights = (values[weights > 0] for values in (is_positive, p, weights))
    if is_positive.all() or not is_positive.any():
        raise ValueError("These rows hold one class, and a threshold needs both. Pass more rows.")
    # Each probability that the threshold passes turns its rows from positive to negative.
    ends, index = np.unique(np.append(p, [0, 1]), return_inverse=True)
    changes = weights * np.where(is_positive, false_negative, -false_positive)
    totals = np.cumsum(np.bincount(index[: len(p)], changes, len(ends)))
    rounding = np.finfo(float).resolution * np.abs(changes).sum()
    best = np.flatnonzero(totals <= totals.min() + rounding)
    # Of the best intervals, take the ideal threshold if one holds it, or else the nearest middle.
    low, high = ends[best], np.append(ends, 1)[best + 1]
    ideal = false_positive / (false_positive + false_negative)
    middle = np.where((low + high) / 2 < high, (low + high) / 2, low)
    candidates = np.where((low <= ideal) & (ideal < high), ideal, middle)
    return float(candidates[np.argmin(np.abs(candidates - ideal))])


def training_metrics(metrics: Any, positive: int, threshold: float) -> dict[str, Metric]:
    """The metrics for a `Trainer`, made to follow the positive class and the threshold."""
    named = named_metrics(metrics)
    if (positive, threshold) != (1, DEFAULT_THRESHOLD):
        for name, metric in named.items():
            if isinstance(metric, str) and hasattr(Confusion, metric):
                named[name] = partial(_at_threshold, metric, positive, threshold)
    return named


def _at_threshold(
    metric: str, positive: int, threshold: float, y: Array, p: Array, sample_weight: Array
) -> float:
    predicted = (p if positive else 1 - p) > threshold
    return getattr(Confusion.of(y == positive, predicted, sample_weight, 2), metric)()


class Evaluation:
    """`scores` has a row for each metric, and `by_class` has each class's precision and recall.

    `confusion` has true classes down, and predicted ones across. With more than two classes,
    `positive` and `threshold` are None, and ROC AUC and average precision are means over the
    classes, each against the rest.
    """

    def __init__(self, measured: Scores, labels: Labels, positive: int, threshold: float) -> None:
        """`positive` is the positive class's number in `labels`. `measured` has it as class 1."""
        counts = measured.confusion if positive else measured.confusion[::-1, ::-1]
        shown = counts.astype(int) if (counts == counts.round()).all() else counts
        classes = pd.Index(labels.classes, name="class")
        self.confusion = pd.DataFrame(shown, classes.rename("true"), classes.rename("predicted"))
        with np.errstate(invalid="ignore"):  # a class that is never predicted has no precision
            precision, recall = counts.diagonal() / [counts.sum(axis=0), counts.sum(axis=1)]
        rates = counts.sum(axis=1) / counts.sum()
        by_class = {"precision": precision, "recall": recall, "base_rate": rates}
        self.by_class = pd.DataFrame(by_class, classes)

        # The baseline gives every row the classes' fractions in training as its probabilities.
        self.positive, self.threshold = None, None
        answer, precision = int(labels.fractions.argmax()), rates[rates > 0].mean()
        if len(classes) == 2:
            self.positive, self.threshold = labels.classes.tolist()[positive], threshold
            answer = positive if labels.fractions[positive] > threshold else 1 - positive
            precision = rates[positive]
        scores = {
            "accuracy": (measured("accuracy"), rates[answer]),
            "log_loss": (measured("log_loss"), -rates @ np.log(labels.fractions)),
            "roc_auc": (measured("roc_auc"), 0.5),
            "average_precision": (_average_precision(measured), precision),
        }
        self.scores = pd.DataFrame(scores, ["model", "base_rate"]).T

    def __repr__(self) -> str:
        tables = f"{self.scores.round(4)}\n\n{self.by_class.round(4)}\n\n{self.confusion}"
        if self.threshold is None:
            return tables
        return (
            f"The positive class is {self.positive!r}, predicted above a probability of "
            f"{self.threshold:.4g}.\n{tables}"
        )


def _average_precision(measured: Scores) -> float:
    """The mean over the classes that occur, or for two, the positive class's. It may be NaN."""
    y, output, weights = measured.outputs
    scores = ranking_scores(output)
    areas = [
        average_precision_score(y[:, 0] == k, score, sample_weight=weights)
        for k, score in enumerate(scores.T, start=int(scores.shape[1] == 1))
        if weights[y[:, 0] == k].any()
    ]
    return float(np.mean(areas)) if areas else np.nan
