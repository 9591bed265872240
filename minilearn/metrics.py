"""Measures of a model's predictions. The built-in ones respect sample weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError, listing
from minilearn.engine.forward import EVALUATION
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import Moments, matrix
from minilearn.engine.primitives import sigmoid, softmax, weighted_sum
from minilearn.engine.rows import Batch, InMemory
from minilearn.losses import BCELoss, CrossEntropyLoss, Loss, ZeroOneLoss, row_losses
from minilearn.objective import Objective, in_forward_pass
from minilearn.refusals import as_columns

Metric = str | Callable[..., float]
NAMES = ("accuracy", "log_loss", "roc_auc", "precision", "recall", "f1", "mse", "mae", "r2")
LESS_IS_BETTER = ("loss", "log_loss", "mse", "mae")
# For what a loss `takes`, the output above which the label is 1.
CUTS = {"probabilities": 0.5, "scores": 0.0, "values": 0.5}


def named_metrics(metrics: Metric | Iterable[Metric] | Mapping[str, Metric]) -> dict[str, Metric]:
    """The metrics by the name under which each is logged."""
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        pairs = [(getattr(m, "__name__", "metric") if callable(m) else m, m) for m in metrics]
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric) and metric not in NAMES:
            raise ValueError(f"There is no metric {metric!r}. Use {listing(NAMES)} or a function.")
        if name in ("epoch", "loss", *named):
            raise ValueError(f"The name {name!r} is taken. Pass metrics={{'name': function}}.")
        named[name] = metric
    return named


def check_metrics(metrics: Iterable[Metric], objective: Objective) -> None:
    """Try the built-in metrics on a few rows, so that an unsuitable one fails before the fit."""
    if names := [metric for metric in metrics if not callable(metric)]:
        rows = InMemory(objective.rows.head._replace(weights=None)).prepared()
        list(map(Scores(objective.replace(rows=rows)), names))


def measure(objective: Objective, metrics: Mapping[str, Metric]) -> dict[str, float]:
    """The objective's value as "loss", and each metric. If the loss is NaN, so are they."""
    loss, scores = objective.value(), Scores(objective)
    row = {"loss": loss}
    for name, metric in metrics.items():
        row[name] = loss if np.isnan(loss) else scores(metric)
    return row


def as_scores(output: Output, loss: Loss | None) -> Array:
    """Outputs that each stand for one label, as scores that predict 1 where they are above 0."""
    if output.link:
        return output.values
    if loss and loss.takes:
        return output.values - CUTS[loss.takes]
    raise ValueError(
        "It is not known whether the model gives probabilities, cut at 0.5, or scores, cut at 0. "
        "End it with Sigmoid(), or give the class of its loss the attribute takes = 'scores' or "
        "takes = 'probabilities'." + " Then pass that as loss=." * (loss is None)
    )


def predicted_classes(output: Output, loss: Loss, threshold: float = 0.5) -> Array:
    """Each row's class, in one column. For several labels in a row, 0 or 1 for each label."""
    if output.values.shape[1] > 1 and not loss.multilabel:
        return output.values.argmax(axis=1)[:, None]
    is_one = as_scores(output, loss) > 0 if threshold == 0.5 else output.linked() > threshold
    return is_one.astype(int)


def predictions(loss: Loss, output: Output) -> Array:
    """What `Trainer.predict` returns for this output."""
    values = as_columns(output.values, len(output.values))
    if np.isnan(values).any():
        raise NotFiniteError("The model gives NaN for some rows. Look at model(X) to find them.")
    if output.link or loss.takes != "values":
        values = predicted_classes(Output(values, output.link), loss)
    return values[:, 0] if values.shape[1] == 1 else values


class Confusion:
    """The weight of each true class (rows) that was predicted as each class (columns).

    With several labels in a row, `matrix` has a first axis for the labels. Precision, recall and
    F1 are those of class 1 for two classes, and otherwise the mean over the classes that occur.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.hits = matrix, np.diagonal(matrix, axis1=-2, axis2=-1)
        self.true, self.predicted = matrix.sum(axis=-1), matrix.sum(axis=-2)

    @staticmethod
    def of(true: Array, predicted: Array, weights: Array | None, classes: int) -> Confusion:
        cells = np.bincount(true * classes + predicted, weights, classes * classes)
        return Confusion(cells.reshape(classes, classes))

    def accuracy(self) -> float:
        return self.hits.sum() / self.matrix.sum()

    def precision(self) -> float:
        return self._hits_over(self.predicted)

    def recall(self) -> float:
        return self._hits_over(self.true)

    def f1(self) -> float:
        return self._hits_over((self.predicted + self.true) / 2)

    def _hits_over(self, totals: Array) -> float:
        ratios = self.hits / np.where(totals > 0, totals, 1)
        if ratios.shape[-1] == 2:
            return ratios[..., 1].mean()
        return ratios[self.true + self.predicted > 0].mean()


class Scores:
    """The metrics of an objective's model as it is now. They share their passes over the rows.

    With several labels or targets in a row, each metric is its mean over them. A single
    probability predicts class 1 where it is above `threshold`.
    """

    def __init__(self, objective: Objective, threshold: float = 0.5) -> None:
        self.objective, self.threshold = objective, threshold

    def __call__(self, metric: Metric) -> float:
        if not callable(metric):
            owner = Confusion(self.confusion) if hasattr(Confusion, metric) else self
            return float(getattr(owner, metric)())
        y, output, weights = self.predictions
        extra = {}
        if "sample_weight" in inspect.signature(metric).parameters:
            extra["sample_weight"] = weights
        return float(metric(*(a[:, 0] if a.shape[1] == 1 else a for a in (y, output)), **extra))

    def _sum(self, function: Callable[[Loss, Output, Batch], Any], gather: bool = False) -> Any:
        """The sum over the blocks of rows of a function of the model's output."""
        objective, layout = self.objective, self.objective.layout
        in_pass = partial(_of_output, function), layout, objective.loss, layout.values()
        of_block = partial(in_forward_pass, *in_pass, EVALUATION)
        if gather:
            return objective.rows.gather(of_block)
        return objective.rows.sum(of_block, layout.dtype)

    @cached_property
    def outputs(self) -> tuple[Array, Output, Array]:
        """The labels, the model's output and the weights, row by row."""
        y, values, weights, links = self._sum(_outputs, gather=True)
        return np.concatenate(y), Output(np.concatenate(values), links[0]), np.concatenate(weights)

    @property
    def predictions(self) -> tuple[Array, Array, Array]:
        """As `outputs`, with the output as the model returns it."""
        y, output, weights = self.outputs
        return y, output.linked(), weights

    @cached_property
    def confusion(self) -> Array:
        """The matrix of a `Confusion`."""
        return self._sum(partial(_confusion, self.threshold))

    @cached_property
    def errors(self) -> tuple[Array, Array, Moments]:
        """For each output, its summed squared and absolute errors, and its target's moments."""
        return self._sum(_errors)

    def log_loss(self) -> float:
        return self._sum(_log_loss) / self.objective.rows.total

    def roc_auc(self) -> float:
        """The mean AUC of each class against the rest. It is NaN if the rows hold one class."""
        y, output, weights = self.outputs
        scores, width = ranking_scores(output), output.values.shape[1]
        labels = _true_classes(self.objective.loss, y, width)
        if labels.shape[1] == width:
            pairs = [(label == 1, score) for label, score in zip(labels.T, scores.T)]
        else:  # two classes have the same AUC, so only the second is measured
            pairs = [(labels[:, 0] == k, scores[:, k]) for k in range(width == 2, width)]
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


def ranking_scores(output: Output) -> Array:
    """Scores in the order of the outputs. Log-odds are used, since probabilities tie near 1."""
    if output.link is not softmax:
        return output.values
    z = output.values - output.values.max(axis=1, keepdims=True)
    is_top = np.arange(z.shape[1]) == z.argmax(axis=1)[:, None]
    others = np.logaddexp.reduce(np.where(is_top, -np.inf, z), axis=1, keepdims=True)
    return np.where(is_top, -others, z - np.log1p(np.maximum(np.exp(others) - np.exp(z), 0)))


def class_numbers(values: Array) -> Array:
    """The class that each row of probabilities, or each label, stands for."""
    return values.argmax(axis=1) if values.shape[1] > 1 else np.rint(values[:, 0]).astype(int)


def _of_output(function: Callable[..., Any], model: Any, loss: Loss, block: Batch) -> Any:
    return function(loss, output_of(as_columns(model(block.x), len(block.y))), block)


def _outputs(loss: Loss, output: Output, block: Batch) -> tuple[list[Any], ...]:
    return [block.y], [output.values], [block.weights], [output.link]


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


def _confusion(threshold: float, loss: Loss, output: Output, block: Batch) -> Array:
    width = output.values.shape[1]
    classes = 2 if width == 1 or loss.multilabel else width
    pairs = zip(_true_classes(loss, block.y, width).T, predicted_classes(output, loss, threshold).T)
    matrices = [Confusion.of(*pair, block.weights, classes).matrix for pair in pairs]
    return matrices[0] if len(matrices) == 1 else np.array(matrices)


def _log_loss(trained_on: Loss, output: Output, block: Batch) -> float:
    width = output.values.shape[1]
    is_binary = width == 1 or trained_on.multilabel or output.link is sigmoid
    if not output.link and trained_on.takes not in ("probabilities", "values"):
        output = Output(as_scores(output, trained_on), sigmoid if is_binary else softmax)
    loss = BCELoss() if is_binary else CrossEntropyLoss()
    loss.check(block.y, width)
    return weighted_sum(row_losses(loss, output.linked(), block.y), block.weights)


def _errors(loss: Loss, output: Output, block: Batch) -> tuple[Array, Array, Moments]:
    if loss.takes == "scores" or block.y.shape != output.values.shape:
        raise ValueError(
            "mse, mae and r2 need outputs that estimate the columns of y, and those for "
            f"{loss!r} do not. Pass a function of (y, output) as the metric."
        )
    errors = np.where(block.weights[:, None] > 0, np.abs(output.linked() - block.y), 0)
    target = matrix(block.y).moments(block.weights)
    return block.weights @ errors**2, block.weights @ errors, target
