"""How well a classifier or a module predicts some rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.metrics import auc, average_precision_score, precision_recall_curve, roc_curve

from minilearn.engine.checks import Array, check_count
from minilearn.losses import ZeroOneLoss
from minilearn.metrics import Scores, ranking_scores
from minilearn.module import Module
from minilearn.objective import Objective
from minilearn.plots.canvas import check_classifier, legend, panels
from minilearn.tables.classifier import LogisticClassifier

Model = LogisticClassifier | Module
SQUARE = (4.5, 4.5)
CHANCE = {"linestyle": ":", "color": "0.6"}


def plot_roc(classifier: Model, X: Any, y: Any, sample_weight: Any = None, ax: Any = None) -> Any:
    """The ROC curve on these rows, with a dot at the threshold. Several classes get one each."""
    classes = _by_class(classifier, (X, y, sample_weight), needs_both=True)
    (ax,) = panels(ax, 1, SQUARE)
    ax.plot([0, 1], [0, 1], **CHANCE)
    lines = {}
    for name, (true, p, scores, weights) in classes.items():
        curve = roc_curve(true, scores, sample_weight=weights)
        (lines[f"{name}: AUC {auc(*curve[:2]):.3f}"],) = ax.plot(*curve[:2])
        if (threshold := _threshold(classifier)) is not None:
            rates = np.bincount(true, weights * (p > threshold)) / np.bincount(true, weights)
            lines[f"threshold {threshold:.3g}"] = ax.scatter(*rates, color="black", zorder=3)
    ax.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    legend(ax, lines)
    return ax


def plot_precision_recall(
    classifier: Model, X: Any, y: Any, sample_weight: Any = None, ax: Any = None
) -> Any:
    """Precision against recall, with a dot at the threshold. The dotted line is the base rate."""
    classes = _by_class(classifier, (X, y, sample_weight), needs_both=True)
    (ax,) = panels(ax, 1, SQUARE)
    lines = {}
    for name, (true, p, scores, weights) in classes.items():
        precision, recall, _ = precision_recall_curve(true, scores, sample_weight=weights)
        area = average_precision_score(true, scores, sample_weight=weights)
        precision[-1] = precision[-2]  # precision is undefined where no row is flagged
        (line,) = ax.plot(recall, precision, drawstyle="steps-post")
        lines[f"{name}: average precision {area:.3f}"] = line
        ax.axhline(np.average(true, weights=weights), linestyle=":", color=line.get_color())
        if (threshold := _threshold(classifier)) is not None and (flagged := p > threshold).any():
            point = weights[flagged & true].sum() / [weights[true].sum(), weights[flagged].sum()]
            lines[f"threshold {threshold:.3g}"] = ax.scatter(*point, color="black", zorder=3)
    ax.set(xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05), aspect="equal")
    legend(ax, lines)
    return ax


def plot_calibration(
    classifier: Model, X: Any, y: Any, sample_weight: Any = None, bins: int = 10, ax: Any = None
) -> Any:
    """How often a class occurs against its predicted probability, in bins of equal weight."""
    fractions = np.arange(1, check_count("bins", bins)) / bins
    points = {}
    for name, (true, p, _, weights) in _by_class(classifier, (X, y, sample_weight)).items():
        if p.min() < 0 or p.max() > 1:
            raise ValueError(
                "The model gives scores, and calibration needs probabilities. Pass "
                "Sequential(model, Sigmoid()), or Softmax() for several classes."
            )
        edges = np.quantile(p, fractions, weights=weights, method="inverted_cdf")
        group = np.searchsorted(edges, p)
        total, *sums = (np.bincount(group, weights * values) for values in (1, p, true))
        points[name] = np.array(sums)[:, total > 0] / total[total > 0]
    (ax,) = panels(ax, 1, SQUARE)
    every = np.hstack(list(points.values()))
    ends = [every.min(), every.max()]
    ax.plot(ends, ends, **CHANCE)  # the diagonal also gives both axes the same range
    legend(ax, {name: ax.plot(*curve, "o-")[0] for name, curve in points.items()})
    ax.set(xlabel="predicted probability", ylabel="observed fraction", aspect="equal")
    return ax


def _by_class(model: Model, data: Any, needs_both: bool = False) -> dict[Any, list[Array]]:
    """Four arrays for the positive class, or for each class if there are more than two.

    They hold which rows belong to the class, the model's output for it, scores that rank the rows
    without the ties of probabilities near 1, and the rows' weights.
    """
    if isinstance(model, Module):
        y, output, weights = Scores(Objective(model, ZeroOneLoss(), *data)).outputs
        width = output.values.shape[1]
        names = [f"class {k + (width == 1)}" for k in range(width)]
    else:
        check_classifier(model)
        y, output, weights = model.scores_on(*data).outputs
        width = output.values.shape[1]
        names = model.contrasts_.classes if width == 1 else model.classes_.tolist()
    true = y == (1 if y.shape[1] == width else np.arange(width))
    columns, kept = (true, output.linked(), ranking_scores(output)), weights > 0
    drawn = [k for k in range(width) if not needs_both or 0 < true[kept, k].mean() < 1]
    if not drawn:
        raise ValueError("These rows hold one class, and this curve needs two. Pass more rows.")
    return {names[k]: [*(column[kept, k] for column in columns), weights[kept]] for k in drawn}


def _threshold(model: Model) -> float | None:
    return None if isinstance(model, Module) or len(model.classes_) > 2 else model.threshold
