"""Figures that rank a classifier's columns or terms, the largest first."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from minilearn.engine.checks import Array, check_count
from minilearn.plots.canvas import panels, text
from minilearn.plots.captions import check_classifier, ignored, label, note, unit, write_below
from minilearn.tables.classifier import LogisticClassifier
from minilearn.tables.reading.table import Table

NOTE_WIDTH = 70  # how many characters fit under a panel
RAISES, LOWERS = "C3", "C0"  # the colors of effects that raise and that lower the log-odds


def plot_importances(classifier: LogisticClassifier, top: int = 20, ax: Any = None) -> Any:
    """The `top` columns by `importances_`: how far each one's effect varies between rows."""
    check_classifier(classifier)
    sizes = pd.Series(classifier.importances_, classifier.columns_.index)
    sizes = sizes[~sizes.index.isin(ignored(classifier))].sort_values(ascending=False)
    shown = sizes.iloc[: check_count("top", top)]
    ax = _listed(ax, [label(name) for name in shown.index])
    ax.barh(range(len(shown)), shown)
    ax.set_xlabel("standard deviation of the effect on the log-odds")
    write_below(ax, note(classifier, {"Smaller": sizes.index[top:]}, NOTE_WIDTH))
    return ax


def plot_coefficients(classifier: LogisticClassifier, top: int = 25, ax: Any = None) -> Any:
    """The `top` largest estimates of `summary()`, with 95% intervals. A note names the rest.

    A numeric column's estimate is for one standard deviation, so that all can share an axis.
    """
    check_classifier(classifier)
    table, units = classifier.summary(), classifier.units_
    terms = table.index.get_level_values(-1)
    is_term = terms != terms[0]  # the intercept comes first
    table, terms = table[is_term], terms[is_term]
    steps = np.array([units.get(term, 1) for term in terms])
    is_tested = table["coef"].notna().any()
    keys = ["coef" if is_tested else "model_coef", "ci_low", "ci_high"]
    coef, low, high = table[keys].to_numpy(float).T * steps
    ranked = np.argsort(-np.abs(coef), kind="stable")[: np.isfinite(coef).sum()]
    shown = ranked[: check_count("top", top)]
    shown = shown[np.argsort(-coef[shown], kind="stable")]
    names = [
        " | ".join(map(label, name if table.index.nlevels > 1 else [name]))
        + f" (+{_rounded(step)})" * (not np.isclose(step, 1))
        for name, step in zip(table.index[shown], steps[shown])
    ]
    ax = _listed(ax, names)
    ax.axvline(0, color="0.8", linewidth=1, zorder=0)
    ax.hlines(range(len(shown)), low[shown], high[shown])
    ax.plot(coef[shown], range(len(shown)), "o", markersize=4)
    caveat = "" if is_tested else ", shrunk and untested"
    ax.set_xlabel(text(unit(classifier) + caveat))
    joint = (
        ":".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in classifier.effect_names_
    )
    sizes = dict(zip(joint, classifier.spreads_))
    without = sorted(terms[~np.isfinite(coef)], key=lambda term: -sizes.get(term, 0))
    left_out = {
        "No estimate of their own (see plot_effects)": without,
        "Smaller": terms[ranked[top:]],
    }
    words = note(classifier, left_out, NOTE_WIDTH)
    if incomplete := table.attrs.get("left_out"):
        words += f"\nRows left out for missing values: {incomplete:,.0f}."
    write_below(ax, words.strip())
    return ax


def plot_explanation(
    classifier: LogisticClassifier, row: Any, top: int = 10, ax: Any = None
) -> Any:
    """The steps from the average row's log-odds to this row's. The smaller ones are summed.

    `row` is a frame of one row, a Series or a dict. With more than two classes, the log-odds are
    those of the likeliest class against the next.
    """
    check_classifier(classifier)
    row = row.to_dict() if isinstance(row, pd.Series) else row
    table = Table(row[None] if isinstance(row, np.ndarray) and row.ndim == 1 else row)
    if table.rows != 1:
        raise ValueError(f"This plot explains one row, not {table.rows:,}. Pass X.iloc[[i]].")
    baseline, parts, axis, outcome = _steps(classifier, classifier.explain(table.X).to_numpy()[0])
    unused = set(ignored(classifier))
    parts = [part for part in zip(classifier.effect_names_, parts) if part[0] not in unused]
    parts.sort(key=lambda part: -abs(part[1]))
    shown, rest = parts[: check_count("top", top)], parts[top:]
    columns = classifier.columns_.index.tolist()
    columns = table.names if table.names and set(columns) & set(table.names) else columns
    cells = {name: table.column(i)[0] for i, name in enumerate(columns)}
    names = [f"{label(name)} = {_value(name, cells)}" for name, _ in shown]
    sizes = [size for _, size in shown]
    if rest:
        names.append(f"{len(rest):,} smaller, together")
        sizes.append(sum(size for _, size in rest))
    ends = baseline + np.cumsum([0, *sizes])
    ax = _listed(ax, names)
    colors = [RAISES if size > 0 else LOWERS for size in sizes]
    bars = ax.barh(range(len(sizes)), sizes, left=ends[:-1], color=colors)
    ax.bar_label(bars, [f"{size:+.2f}" for size in sizes], padding=3, fontsize="small")
    ax.axvline(ends[0], color="0.6", linestyle=":", zorder=0)
    ax.axvline(ends[-1], color="0.6", linewidth=1, zorder=0)
    ax.use_sticky_edges = False
    ax.margins(x=0.15)
    ax.set_xlabel(text(f"{axis}, from the average row (dotted) to this one"))
    ax.set_title(text(outcome), fontsize="medium")
    write_below(ax, note(classifier, {}, NOTE_WIDTH))
    return ax


def _steps(classifier: LogisticClassifier, parts: Array) -> tuple[float, Any, str, str]:
    """One row's baseline and effects, their axis label, and a title with its probability."""
    classes = classifier.classes_
    if len(classes) == 2:
        name, p, axis = classifier.contrasts_.classes[0], expit(parts.sum()), unit(classifier)
    else:
        parts = parts.reshape(len(classes), -1)
        second, first = np.argsort(logits := parts.sum(axis=1))[-2:]
        name, p, parts = classes[first], softmax(logits)[first], parts[first] - parts[second]
        axis = f"log-odds of {name} against {classes[second]}"
    return parts[0], parts[1:], axis, f"Probability of {name}: {p:.3g}"


def _value(name: Any, cells: dict[Any, Any]) -> str:
    """The row's value in a column, or its two values in a pair, as text."""
    if name not in cells:
        return ", ".join(_value(column, cells) for column in name)
    if pd.isna(cell := cells[name]) or not str(cell).strip():
        return "(missing)"
    if isinstance(cell, np.datetime64 | pd.Timestamp):
        return str(pd.Timestamp(cell)).removesuffix(" 00:00:00")
    return f"{cell:.10g}" if isinstance(cell, Real) and not isinstance(cell, bool) else label(cell)


def _rounded(step: float) -> str:
    """Three significant digits, written as 12,300 rather than 1.23e+04."""
    return f"{float(f'{step:.3g}'):,.10g}"


def _listed(ax: Any, names: list[str]) -> Any:
    """Axes with a row for each name, from the top down."""
    (ax,) = panels(ax, 1, size=(7.5, 2 + 0.25 * len(names)))
    ax.set_yticks(range(len(names)), map(text, names))
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax
