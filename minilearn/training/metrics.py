"""Measures of a model's predictions. The built-in ones respect sample weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from minilearn.checks import Array, listing
from minilearn.data.rows import Batch
from minilearn.nn.forward import Output
from minilearn.nn.losses import (
    BCELoss,
    CrossEntropyLoss,
    Loss,
    ZeroOneLoss,
    as_scores,
    class_numbers,
)
from minilearn.nn.primitives import sigmoid, softmax, weighted_sum
from minilearn.objective.objective import Objective

Metric = str | Callable[..., float]
NAMES = ("accuracy", "log_loss", "roc_auc", "precision", "recall", "f1")


def named_metrics(metrics: Metric | Iterable[Metric] | Mapping[str, Metric]) -> dict[str, Metric]:
    """The metrics by the name under which each is logged."""
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        pairs = [
            (m if isinstance(m, str) else getattr(m, "__name__", "metric"), m) for m in metrics
        ]
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric) and metric not in NAMES:
            raise ValueError(f"There is no metric {metric!r}. Use {listing(NAMES)} or a function.")
        if name in ("epoch", "loss", *named):
            raise ValueError(f"The name {name!r} is taken. Pass metrics={{'name': function}}.")
        named[name] = metric
    return named


class Scores:
    """The metrics of an objective's model as it is now. They share their passes over the rows."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(self, metric: Metric) -> float:
        if not callable(metric):
            return float(getattr(self, metric)())
        y, output, weights = self.predictions
        extra = {}
        if "sample_weight" in inspect.signature(metric).parameters:
            extra["sample_weight"] = weights
        return float(metric(*(a[:, 0] if a.shape[1] == 1 else a for a in (y, output)), **extra))

    @cached_property
    def predictions(self) -> tuple[Array, Array, Array]:
        """Labels, outputs and weights, row by row."""
        parts = self.objective.sum_outputs(_predictions, gather=True)
        y, output, weights = map(np.concatenate, parts)
        return y, output, weights

    @cached_property
    def confusion(self) -> Array:
        """The weight of each true class (rows) predicted as each class (columns)."""
        return self.objective.sum_outputs(partial(_confusion, self.objective.loss))

    def accuracy(self) -> float:
        return np.trace(self.confusion) / self.confusion.sum()

    def log_loss(self) -> float:
        summed = self.objective.sum_outputs(partial(_log_loss, self.objective.loss))
        return summed / self.objective.rows.total

    def precision(self) -> float:
        return self._hits_over(self.confusion.sum(axis=0))

    def recall(self) -> float:
        return self._hits_over(self.confusion.sum(axis=1))

    def f1(self) -> float:
        return self._hits_over((self.confusion.sum(axis=0) + self.confusion.sum(axis=1)) / 2)

    def _hits_over(self, totals: Array) -> float:
        """For class 1 of two classes; with more, the mean over those that occur."""
        ratios = np.diag(self.confusion) / np.where(totals > 0, totals, 1)
        occurs = self.confusion.any(axis=0) | self.confusion.any(axis=1)
        return ratios[1] if len(ratios) == 2 else ratios[occurs].mean()

    def roc_auc(self) -> float:
        """With more than two classes, the mean of each against the rest. NaN for one class."""
        y, output, weights = self.predictions
        ZeroOneLoss().check(y, output.shape[1])
        labels = class_numbers(y)
        if len(classes := np.unique(labels[weights > 0])) < 2:
            return np.nan
        if output.shape[1] <= 2:
            return _area(labels == 1, output[:, -1], weights)
        return float(np.mean([_area(labels == k, output[:, k], weights) for k in classes]))


def _area(positive: Array, score: Array, weights: Array) -> float:
    """The chance that a positive row outscores a negative one. A tie counts half."""
    rank = np.unique(score, return_inverse=True)[1]
    ones, zeros = np.bincount(rank, weights * positive), np.bincount(rank, weights * ~positive)
    return ones @ (np.cumsum(zeros) - zeros / 2) / (ones.sum() * zeros.sum())


def _predictions(output: Output, block: Batch) -> tuple[list[Array], ...]:
    return [block.y], [output.linked()], [block.weights]


def _confusion(loss: Loss, output: Output, block: Batch) -> Array:
    y, width = block.y, output.values.shape[1]
    if width == 1:
        predicted = as_scores(output, loss)[:, 0] > 0
        y = np.where((y > 0) & (y < 1), y > 0.5, y)  # a soft label counts for its likelier class
    else:
        predicted = output.values.argmax(axis=1)
    try:
        ZeroOneLoss().check(y, width)
    except ValueError as error:
        raise ValueError(
            "accuracy, precision, recall and f1 need one class for each row, numbered from 0. "
            "For other targets, pass a function of (y, output) as the metric."
        ) from error
    k = max(2, width)
    return np.bincount(class_numbers(y) * k + predicted, block.weights, k * k).reshape(k, k)


def _log_loss(trained_on: Loss, output: Output, block: Batch) -> float:
    width = output.values.shape[1]
    if not output.link and trained_on.takes != "probabilities":
        output = Output(
            as_scores(output, trained_on),
            type(trained_on).link or (sigmoid if width == 1 else softmax),
        )
    loss = BCELoss() if width == 1 or output.link is sigmoid else CrossEntropyLoss()
    loss.check(block.y, width)
    return weighted_sum(loss.per_sample(output, block.y), block.weights)
