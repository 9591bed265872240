"""Measures of a model's predictions. The built-in ones respect sample weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from minilearn.engine.checks import Array, listing
from minilearn.engine.forward import Output
from minilearn.engine.moments import Moments
from minilearn.engine.primitives import sigmoid, softmax, weighted_sum
from minilearn.engine.rows import Batch, InMemory
from minilearn.losses import (
    BCELoss,
    CrossEntropyLoss,
    Loss,
    ZeroOneLoss,
    as_scores,
    class_numbers,
    predicted_classes,
)
from minilearn.objective import Objective

Metric = str | Callable[..., float]
NAMES = ("accuracy", "log_loss", "roc_auc", "precision", "recall", "f1", "mse", "mae", "r2")
LESS_IS_BETTER = ("loss", "log_loss", "mse", "mae")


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


def check_metrics(metrics: Iterable[Metric], objective: Objective) -> None:
    """Try the built-in ones on a few rows, so that one which does not suit fails before the fit."""
    if names := [metric for metric in metrics if not callable(metric)]:
        rows = InMemory(objective.rows.head._replace(weights=None)).prepared()
        list(map(Scores(objective.replace(rows=rows)), names))


class Scores:
    """The metrics of an objective's model as it is now. They share their passes over the rows.

    With several labels or targets in a row, each metric is its mean over them.
    """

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
        """The weight of each true class (rows) predicted as each class (columns).

        With several labels in a row, it has a first axis for them.
        """
        return self.objective.sum_outputs(partial(_confusion, self.objective.loss))

    @cached_property
    def errors(self) -> tuple[Array, Array, Moments]:
        """For each output, its summed squared and absolute errors, and its target's moments."""
        return self.objective.sum_outputs(partial(_errors, self.objective.loss))

    def accuracy(self) -> float:
        return np.trace(self.confusion, axis1=-2, axis2=-1).sum() / self.confusion.sum()

    def log_loss(self) -> float:
        summed = self.objective.sum_outputs(partial(_log_loss, self.objective.loss))
        return summed / self.objective.rows.total

    def precision(self) -> float:
        return self._hits_over(self.confusion.sum(axis=-2))

    def recall(self) -> float:
        return self._hits_over(self.confusion.sum(axis=-1))

    def f1(self) -> float:
        return self._hits_over((self.confusion.sum(axis=-2) + self.confusion.sum(axis=-1)) / 2)

    def _hits_over(self, totals: Array) -> float:
        """For class 1 of two classes; with more, the mean over those that occur."""
        ratios = np.diagonal(self.confusion, axis1=-2, axis2=-1) / np.where(totals > 0, totals, 1)
        if ratios.shape[-1] == 2:
            return ratios[..., 1].mean()
        return ratios[self.confusion.any(axis=0) | self.confusion.any(axis=1)].mean()

    def roc_auc(self) -> float:
        """The mean of each class against the rest, over those that can be told. Else NaN."""
        y, output, weights = self.predictions
        labels, width = _true_classes(self.objective.loss, y, output.shape[1]), output.shape[1]
        if labels.shape[1] == width:
            pairs = [(label == 1, score) for label, score in zip(labels.T, output.T)]
        else:  # of two classes, one's curve is the other's
            pairs = [(labels[:, 0] == k, output[:, k]) for k in range(width == 2, width)]
        areas = [_area(p, s, weights) for p, s in pairs if weights @ p and weights @ ~p]
        return float(np.mean(areas)) if areas else np.nan

    def mse(self) -> float:
        squares, _, target = self.errors
        return np.mean(squares / target.weight)

    def mae(self) -> float:
        _, distances, target = self.errors
        return np.mean(distances / target.weight)

    def r2(self) -> float:
        """1 - mse / variance. As in scikit-learn, a constant target scores 1 if met, and else 0."""
        squares, _, target = self.errors
        left = np.divide(squares, target.squares, out=np.sign(squares), where=target.squares > 0)
        return 1 - left.mean()


def _area(positive: Array, score: Array, weights: Array) -> float:
    """The chance that a positive row outscores a negative one. A tie counts half."""
    rank = np.unique(score, return_inverse=True)[1]
    ones, zeros = np.bincount(rank, weights * positive), np.bincount(rank, weights * ~positive)
    return ones @ (np.cumsum(zeros) - zeros / 2) / (ones.sum() * zeros.sum())


def _predictions(output: Output, block: Batch) -> tuple[list[Array], ...]:
    return [block.y], [output.linked()], [block.weights]


def _true_classes(loss: Loss, y: Array, width: int) -> Array:
    """The labels in the form of `predicted_classes`."""
    is_binary = width == 1 or loss.multilabel
    if is_binary:
        y = np.where((y > 0) & (y < 1), y > 0.5, y)  # a soft label counts for its likelier class
    try:
        ZeroOneLoss().check(*((y.reshape(-1, 1), 1) if is_binary else (y, width)))
    except ValueError as error:
        raise ValueError(
            "accuracy, precision, recall, f1 and roc_auc need classes, numbered from 0. For other "
            "targets, use 'mse', 'mae', 'r2' or a function of (y, output) as the metric."
        ) from error
    return y.astype(int) if is_binary else class_numbers(y)[:, None]


def _confusion(loss: Loss, output: Output, block: Batch) -> Array:
    width = output.values.shape[1]
    k = 2 if width == 1 or loss.multilabel else width
    cells = _true_classes(loss, block.y, width) * k + predicted_classes(output, loss)
    tables = [np.bincount(label, block.weights, k * k).reshape(k, k) for label in cells.T]
    return tables[0] if len(tables) == 1 else np.array(tables)


def _log_loss(trained_on: Loss, output: Output, block: Batch) -> float:
    width = output.values.shape[1]
    is_binary = width == 1 or trained_on.multilabel or output.link is sigmoid
    if not output.link and trained_on.takes not in ("probabilities", "values"):
        output = Output(as_scores(output, trained_on), sigmoid if is_binary else softmax)
    loss = BCELoss() if is_binary else CrossEntropyLoss()
    loss.check(block.y, width)
    return weighted_sum(loss.per_sample(output, block.y), block.weights)


def _errors(loss: Loss, output: Output, block: Batch) -> tuple[Array, Array, Moments]:
    if loss.takes == "scores" or block.y.shape != output.values.shape:
        raise ValueError(
            f"mse, mae and r2 compare each output with its own column of y, which the outputs for "
            f"{loss!r} are no estimate of. Pass a function of (y, output) as the metric."
        )
    errors = np.where(block.weights[:, None] > 0, np.abs(output.linked() - block.y), 0)
    return (
        block.weights @ errors**2,
        block.weights @ errors,
        Moments.of_dense(block.y, block.weights),
    )
