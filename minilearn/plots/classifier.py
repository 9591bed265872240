"""Figures of a fitted `LogisticClassifier`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from sklearn.metrics import auc, roc_curve
from sklearn.utils.validation import check_is_fitted

from minilearn.checks import Array, check_count, check_instance
from minilearn.plots.canvas import legend, panels, text
from minilearn.tables.model.classifier import LogisticClassifier

MOST_PANELS, MOST_LEVELS = 24, 12


def _checked(classifier: LogisticClassifier) -> LogisticClassifier:
    check_instance("classifier", classifier, LogisticClassifier, "LogisticClassifier().fit(X, y)")
    check_is_fitted(classifier)
    return classifier


def _by_class(
    classifier: LogisticClassifier, *data: Any
) -> Iterator[tuple[Any, Array, Array, Array]]:
    """The positive class, or each of several: its name, which rows have it, its probabilities."""
    y, output, weights = _checked(classifier).scores_on(*data).predictions
    for column, p in enumerate(output.T):
        k = column + (output.shape[1] == 1)
        yield classifier.classes_[k], y[:, 0] == k, p, weights


def plot_roc(
    classifier: LogisticClassifier, X: Any, y: Any, sample_weight: Any = None, ax: Any = None
) -> Any:
    """The ROC curve on these rows; with several classes, each against the rest."""
    curves = {
        name: roc_curve(true, p, sample_weight=weights)[:2]
        for name, true, p, weights in _by_class(classifier, X, y, sample_weight)
        if 0 < true.sum() < len(true)
    }
    if not curves:
        raise ValueError("These rows hold one class, and a ROC curve needs two. Pass more rows.")
    (ax,) = panels(ax, 1, size=(4.5, 4.5))
    ax.plot([0, 1], [0, 1], ":", color="0.6")
    lines = [ax.plot(*curve)[0] for curve in curves.values()]
    ax.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    legend(ax, lines, [f"{n}: AUC {auc(*c):.3f}" for n, c in curves.items()], loc="lower right")
    return ax


def plot_calibration(
    classifier: LogisticClassifier,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    bins: int = 10,
    ax: Any = None,
) -> Any:
    """How often a class occurs against its predicted probability, in bins of equal weight."""
    shares = np.arange(1, check_count("bins", bins)) / bins
    points = {}
    for name, true, p, weights in _by_class(classifier, X, y, sample_weight):
        group = np.searchsorted(np.quantile(p, shares, weights=weights, method="inverted_cdf"), p)
        total, *sums = (np.bincount(group, weights * values) for values in (1, p, true))
        points[name] = [own[total > 0] / total[total > 0] for own in sums]
    (ax,) = panels(ax, 1, size=(4.5, 4.5))
    ax.plot([0, 1], [0, 1], ":", color="0.6")
    lines = [ax.plot(*own, "o-")[0] for own in points.values()]
    ax.set(xlabel="predicted probability", ylabel="observed share", aspect="equal")
    legend(ax, lines, list(points), loc="lower right")
    return ax


def plot_coefficients(classifier: LogisticClassifier, top: int = 25, ax: Any = None) -> Any:
    """The `top` largest coefficients with 95% intervals. Curves have none: see `plot_effects`.

    So that they share an axis, a number's is shown for a change of one standard deviation, far
    outliers aside.
    """
    table, encoding = _checked(classifier).summary(), classifier.encoding_
    steps = np.ones(encoding.width)
    starts, far = encoding.number_terms, list(encoding.cores)
    steps[starts] = encoding.numbers.spread
    steps[far] = np.array(list(encoding.cores.values())) / encoding.terms.factor[far]
    steps[starts[np.ptp(encoding.numbers.ranges, axis=0) == 1]] = 1
    steps = np.append(np.nan, steps[~encoding.terms.is_ramp])  # NaN leaves out the intercept
    steps = np.resize(steps, len(table))
    coef, low, high = (table[key].to_numpy() * steps for key in ("coef", "ci_low", "ci_high"))
    shown = np.flatnonzero(np.isfinite(coef) & (steps > 0))
    if not len(shown):
        raise ValueError("Every term is a curve, or there is none. Use plot_effects.")
    shown = shown[np.argsort(np.abs(coef[shown]))[-check_count("top", top) :]]
    shown = shown[np.argsort(coef[shown])]
    names = [" | ".join(map(str, n)) if isinstance(n, tuple) else n for n in table.index[shown]]
    names = [n if steps[i] == 1 else f"{n} (+{steps[i]:.4g})" for n, i in zip(names, shown)]
    (ax,) = panels(ax, 1, size=(7, 1 + 0.25 * len(shown)))
    _dots(ax, names, coef[shown], low[shown], high[shown])
    ax.set_xlabel(text(_axis_label(classifier)))
    return ax


def _axis_label(classifier: LogisticClassifier) -> str:
    first, second, *more = classifier.classes_
    return f"log-odds against {first}" if more else f"log-odds of {second}"


def _dots(ax: Any, names: Any, middle: Any, low: Any, high: Any, k: int = 0) -> Any:
    places = np.arange(len(names))
    ax.axvline(0, color="0.8", linewidth=1, zorder=0)
    ax.hlines(places + 0.12 * k, low, high, color=f"C{k}")
    ax.set_yticks(places, [text(name) for name in names])
    ax.set_ylim(-0.6, len(names) - 0.2)
    return ax.plot(middle, places + 0.12 * k, "o", color=f"C{k}", markersize=4)[0]


def plot_effects(classifier: LogisticClassifier, columns: Any = None, ax: Any = None) -> Any:
    """Each column's effect on the log-odds, in its own units, with a 95% band. Returns the axes.

    Zero is the average training row. By default it shows the 24 columns of largest effect.
    """
    treatments = _checked(classifier).columns_["treatment"]
    if columns is None:
        sizes = classifier.importances_
        used = np.flatnonzero(treatments != "ignored")
        columns = list(treatments.index[np.sort(used[np.argsort(-sizes[used])[:MOST_PANELS]])])
    columns = [columns] if np.ndim(columns) == 0 else list(columns)
    if not (effects := [classifier.effect(column) for column in columns]):
        raise ValueError("The model uses no column, so there is no effect to draw. See columns_.")
    across = min(len(columns), 3 if len(columns) <= 9 else 4)
    axes = panels(ax, len(columns), across, size=(3.8, 2.8))
    for panel, column, effect in zip(axes, columns, effects):
        by_class = list(effect.groupby("class", sort=False))
        is_category = effect["value"].dtype.kind not in "fM"
        draw = _draw_levels if is_category else _draw_curve
        handles = [draw(panel, own, k) for k, (_, own) in enumerate(by_class)]
        panel.set_title(text(column), fontsize="medium")
        panel.set(**{"xlabel" if is_category else "ylabel": text(_axis_label(classifier))})
        if len(by_class) > 1 and panel is axes[0]:
            legend(panel, handles, [name for name, _ in by_class])
    return axes[0] if len(axes) == 1 else axes


def _draw_levels(ax: Any, effect: Any, k: int) -> Any:
    """The most frequent levels, from the top down."""
    own = effect[:MOST_LEVELS][::-1]
    if len(effect) > MOST_LEVELS:
        ax.set_ylabel(f"{MOST_LEVELS} commonest of {len(effect)}")
    return _dots(ax, own["value"], own["effect"], own["ci_low"], own["ci_high"], k)


def _draw_curve(ax: Any, effect: Any, k: int) -> Any:
    gap, own = effect[effect["value"].isna()], effect.dropna(subset="value")
    ax.axhline(0, color="0.8", linewidth=1, zorder=0)
    (line,) = ax.plot(own["value"], own["effect"], color=f"C{k}")
    ax.fill_between(own["value"], own["ci_low"], own["ci_high"], color=f"C{k}", alpha=0.2, lw=0)
    if own["value"].dtype.kind == "M":
        ax.margins(x=0)  # there is no year 10000
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        ax.locator_params(axis="x", nbins=5)
    if len(gap):  # beside the curve, at the right edge
        beside = {"transform": ax.get_yaxis_transform(), "color": f"C{k}"}
        ax.set_xlim(own["value"].min(), own["value"].max() + np.ptp(own["value"]) * 0.22)
        ax.plot([0.92] * 2, gap[["ci_low", "ci_high"]].to_numpy()[0], **beside)
        ax.plot(0.92, gap["effect"].iloc[0], "o", markersize=4, **beside)
        ax.text(0.92, 0.02, "gap", transform=ax.transAxes, ha="center", fontsize="small")
    return line
