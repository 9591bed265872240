"""Figures that rank a classifier's columns or terms, the largest first."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from minilearn.engine.checks import Array, check_count
from minilearn.plots import canvas
from minilearn.plots.canvas import label, text
from minilearn.tables.classifier import LogisticClassifier
from minilearn.tables.reading.table import Table

RAISES, LOWERS = "C3", "C0"  # the colors of effects that raise and that lower the log-odds


def plot_importances(classifier: LogisticClassifier, top: int = 20, ax: Any = None) -> Any:
    """The `top` columns by `importances_`: how far each one's effect varies between rows."""
    canvas.check_classifier(classifier)
    sizes = canvas.ranked(classifier, classifier.columns_.index, classifier.importances_)
    shown = sizes.iloc[: check_count("top", top)]
    ax = _listed(ax, list(map(label, shown.index)))
    ax.barh(range(len(shown)), shown)
    ax.set_xlabel("standard deviation of the effect on the log-odds")
    canvas.write_note(ax, classifier, {"Smaller": sizes.index[top:]})
    return ax


def plot_coefficients(classifier: LogisticClassifier, top: int = 25, ax: Any = None) -> Any:
    """The `top` largest estimates of `summary()`, with 95% intervals. A note names the rest.

    A numeric column's estimate is for one standard deviation, so that all can share an axis.
    """
    canvas.check_classifier(classifier)
    summary, units = classifier.summary(), classifier.units_
    terms = summary.index.get_level_values(-1)
    table = summary.assign(term=terms, step=[units.get(term, 1) for term in terms])
    table = table[terms != terms[0]]  # the intercept comes first
    is_tested = table["coef"].notna().any()
    table["x"] = table["coef" if is_tested else "model_coef"] * table["step"]
    is_finite = np.isfinite(table["x"])
    ranked = table[is_finite].sort_values("x", key=abs, ascending=False)
    shown = ranked.iloc[: check_count("top", top)].sort_values("x", ascending=False)
    names = [
        " | ".join(map(label, name if table.index.nlevels > 1 else [name]))
        + f" (+{_rounded(step)})" * (not np.isclose(step, 1))
        for name, step in shown["step"].items()
    ]
    ax, rows = _listed(ax, names), range(len(shown))
    ax.axvline(0, color="0.8", linewidth=1, zorder=0)
    ax.hlines(rows, shown["ci_low"] * shown["step"], shown["ci_high"] * shown["step"])
    ax.plot(shown["x"].to_numpy(), rows, "o", markersize=4)
    ax.set_xlabel(text(canvas.unit(classifier) + ", shrunk and untested" * (not is_tested)))
    left_out = {
        "No estimate of their own (see plot_effects)": table["term"][~is_finite],
        "Smaller": ranked["term"].iloc[top:],
    }
    incomplete = summary.attrs.get("left_out")
    remark = f"Rows left out for missing values: {incomplete:,.0f}." if incomplete else ""
    canvas.write_note(ax, classifier, left_out, remark)
    return ax


def plot_explanation(
    classifier: LogisticClassifier, row: Any, top: int = 10, ax: Any = None
) -> Any:
    """The steps from the average row's log-odds to this row's. The smaller ones are summed.

    `row` is a frame of one row, a Series or a dict. With more than two classes, the log-odds are
    those of the likeliest class against the next.
    """
    canvas.check_classifier(classifier)
    row = row.to_dict() if isinstance(row, pd.Series) else row
    table = Table(row[None] if isinstance(row, np.ndarray) and row.ndim == 1 else row)
    if table.rows != 1:
        raise ValueError(f"This plot explains one row, not {table.rows:,}. Pass X.iloc[[i]].")
    baseline, parts, axis, outcome = _steps(classifier, classifier.explain(table.X).to_numpy()[0])
    parts = canvas.ranked(classifier, classifier.effect_names_, parts)
    shown, rest = parts.iloc[: check_count("top", top)], parts.iloc[top:]
    columns = classifier.columns_.index.tolist()
    columns = table.names if table.names and set(columns) & set(table.names) else columns
    cells = {name: pd.Series(table.column(i)).iloc[0] for i, name in enumerate(columns)}
    names, sizes = [f"{label(name)} = {_value(name, cells)}" for name in shown.index], list(shown)
    if len(rest):
        names.append(f"{len(rest):,} smaller, together")
        sizes.append(rest.sum())
    ends = baseline + np.cumsum([0, *sizes])
    ax = _listed(ax, names)
    colors = [RAISES if size > 0 else LOWERS for size in sizes]
    bars = ax.barh(range(len(sizes)), sizes, left=ends[:-1], color=colors)
    ax.bar_label(bars, [f"{size:+.2f}" for size in sizes], padding=3, fontsize="small")
    ax.axvline(ends[0], color="0.6", linestyle=":", zorder=0)
    ax.axvline(ends[-1], color="0.6", linewidth=1, zorder=0)
    ax.use_sticky_edges = False
    ax.margins(x=0.15)
    ax.set_xlabel(text(f"{axis},\nfrom the average row (dotted) to this one"))
    ax.set_title(text(outcome), fontsize="medium")
    canvas.write_note(ax, classifier, {})
    return ax


def _steps(classifier: LogisticClassifier, parts: Array) -> tuple[float, Any, str, str]:
    """One row's baseline and effects, their axis label, and a title with its probability."""
    classes = classifier.classes_
    if len(classes) == 2:
        name, p = classifier.contrasts_.classes[0], expit(parts.sum())
        axis = canvas.unit(classifier)
    else:
        parts = parts.reshape(len(classes), -1)
        second, first = np.argsort(logits := parts.sum(axis=1))[-2:]
        name, p, parts = classes[first], softmax(logits)[first], parts[first] - parts[second]
        axis = f"log-odds of {name} against {classes[second]}"
    return parts[0], parts[1:], axis, f"Probability of {name}: {p:.3g}"


def _value(name: Any, cells: dict[Any, Any]) -> str:
    """The row's value in a column, or its two values in a pair, as text."""
    columns = [name] if name in cells else name
    return ", ".join(canvas.cell(cells[column]) for column in columns)


def _rounded(step: float) -> str:
    """Three significant digits, written as 12,300 rather than 1.23e+04."""
    return f"{float(f'{step:.3g}'):,.10g}"


def _listed(ax: Any, names: list[str]) -> Any:
    """Axes with a row for each name, from the top down."""
    (ax,) = canvas.panels(ax, 1, (7.5, 2 + 0.25 * len(names)))
    ax.set_yticks(range(len(names)), map(text, names))
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax
