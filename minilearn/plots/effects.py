"""Each column's or pair's effect over its values, all on one scale."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from minilearn.engine.checks import Array, check_count
from minilearn.plots import canvas
from minilearn.plots.canvas import PANEL_CHARACTERS, label, text
from minilearn.tables.classifier import LogisticClassifier

MOST_LEVELS = 20  # more names than this cannot be read side by side
# Missing and far-off values are dots to the right of a curve, this fraction of its width apart.
DOT_SPACING = 0.14


def plot_effects(
    classifier: LogisticClassifier, columns: Any = None, ax: Any = None, *, top: int = 6
) -> Any:
    """Effects on the log-odds, with 95% intervals. Zero is the average training row.

    An effect is the shrunk one that the model predicts with. Its interval is that of the unshrunk
    estimate, as in `summary()`, so the effect may lie off centre or outside it. If the summary has
    no estimates, the interval is that of the shrunk effect.

    It draws `columns`, which may include pairs, or else the `top` largest effects, or as many as
    `ax` has axes. A note names the others. A title gives the effect's standard deviation over
    the training rows. Returns the axes.
    """
    canvas.check_classifier(classifier)
    sizes = canvas.ranked(classifier, classifier.effect_names_, classifier.spreads_).to_dict()
    smaller = []
    if columns is None:
        count = check_count("top", top) if ax is None else np.size(ax)
        columns, smaller = list(sizes)[:count], list(sizes)[count:]
    is_pair = isinstance(columns, tuple) and set(columns) in map(set, classifier.interactions_)
    columns = columns if pd.api.types.is_list_like(columns) and not is_pair else [columns]
    columns = [tuple(column) if isinstance(column, list) else column for column in columns]
    if not (effects := [classifier.effect(column) for column in columns]):
        raise ValueError("There is no effect to draw. See columns_ for what the model uses.")
    across = min(len(columns), 3) if ax is None else 1
    axes = canvas.panels(ax, len(columns), (4, 3.5), columns=across)
    # A heat map shows no intervals, so they must not widen the limits.
    drawn = [effect[["effect"]] if "second_value" in effect else effect for effect in effects]
    limits, unit = _limits(pd.concat(drawn)), canvas.unit(classifier)
    for panel, column, effect in zip(axes, columns, effects):
        size = f" (SD {sizes[column]:.2f})" if column in sizes else ""
        panel.set_title(text(label(column) + size), fontsize="medium")
        if "second_value" in effect:
            _draw_pair(panel, column, effect, max(np.abs(limits)), unit)
        else:
            _draw_column(panel, effect)
            panel.set(ylim=limits, ylabel=text(unit))
    estimates = "shrunk" if classifier.inference_.posterior else "unshrunk"
    remark = f"95% intervals are of the {estimates} estimates."
    canvas.write_note(axes[-1], classifier, {"Smaller effects": smaller}, remark, across)
    return axes[0] if len(axes) == 1 else axes


def _limits(effects: pd.DataFrame) -> tuple[float, float]:
    """The y limits of all panels. A very wide interval is cut off, or it would flatten the rest."""
    low, high = effects["effect"].min(), effects["effect"].max()
    span = high - low or 1
    shown = effects.filter(["effect", "ci_low", "ci_high"]).clip(low - span / 2, high + span / 2)
    return shown.min(axis=None) - span / 20, shown.max(axis=None) + span / 20


def _draw_column(ax: Any, effect: pd.DataFrame) -> None:
    """A curve for a number, and dots for anything else. Each class has its color."""
    by_class = dict(list(effect.groupby("class", sort=False)))
    first, lines = next(iter(by_class.values())), {}
    sizes = np.abs([table["effect"] for table in by_class.values()]).max(axis=0)
    rows, x, caveat = _place(ax.xaxis, first["value"], sizes, first["note"])
    if _is_continuous(first["value"]):
        for k, table in enumerate(table.iloc[rows] for table in by_class.values()):
            ax.plot(x, table["effect"], color=f"C{k}")
            ax.fill_between(x, table["ci_low"], table["ci_high"], color=f"C{k}", alpha=0.2, lw=0)
        # A tick beyond the curve would look like the value of a dot beside it.
        ax.set_xticks([tick for tick in ax.get_xticks() if x.min() <= tick <= x.max()])
        rows, spacing = np.flatnonzero(first["value"].isna()), np.ptp(x) * DOT_SPACING
        x = x.max() + spacing * np.arange(1, len(rows) + 1)
        for position, note in zip(x, first["note"].iloc[rows]):
            ax.text(
                position, 0.02, note, transform=ax.get_xaxis_transform(), rotation=90, ha="right"
            )
    else:
        spacing = 1
        ax.set(xlim=(-0.5, len(x) - 0.5), xlabel=caveat)
    for k, (name, table) in enumerate(by_class.items()):
        at, table = x + spacing * ((k + 0.5) / len(by_class) - 0.5) / 2, table.iloc[rows]
        ax.vlines(at, table["ci_low"], table["ci_high"], color=f"C{k}")
        (lines[name],) = ax.plot(at, table["effect"], "o", color=f"C{k}", markersize=4)
    ax.axhline(0, color="0.8", linewidth=1, zorder=0)
    if len(lines) > 1:
        canvas.legend(ax, lines)


def _draw_pair(ax: Any, pair: Any, effect: pd.DataFrame, largest: float, unit: str) -> None:
    """A heat map of a pair's effect. Of several classes, it shows the one most affected."""
    name = effect["class"].iloc[effect["effect"].abs().argmax()]
    if effect["class"].nunique() > 1:
        effect, unit = effect[effect["class"] == name], f"{name}: {unit}"
    grid = effect.groupby(["value", "second_value"], sort=False, dropna=False)["effect"].first()
    grid = grid.unstack(0, sort=False)
    columns, x, x_caveat = _place(ax.xaxis, grid.columns, grid.abs().max(axis=0))
    rows, y, y_caveat = _place(ax.yaxis, grid.index, grid.abs().max(axis=1))
    ax.set_xlabel(text(f"{label(pair[0])}\n{x_caveat}".strip()))
    ax.set_ylabel(text(f"{label(pair[1])}\n{y_caveat}".strip()))
    mesh = ax.pcolormesh(x, y, grid.iloc[rows, columns], cmap="RdBu_r", vmin=-largest, vmax=largest)
    if _is_continuous(grid.columns):  # the outer cells would reach past the data
        ax.set_xlim(x[0], x[-1])
    if _is_continuous(grid.index):
        ax.set_ylim(y[0], y[-1])
    ax.figure.colorbar(mesh, ax=ax, label=text(unit))


def _is_continuous(values: Any) -> bool:
    return values.dtype.kind in "fM" and values.notna().sum() > 2


def _place(axis: Any, values: Any, sizes: Any, notes: Any = "missing") -> tuple[Array, Array, str]:
    """Set an axis's ticks. Returns the indices of the values shown, their positions, and a caveat.

    Of many levels, those with the largest `sizes` are shown. One with no value shows its note.
    """
    if _is_continuous(values):
        shown, x = np.flatnonzero(values.notna()), values.dropna().to_numpy()
        axis.get_major_locator().set_params(nbins=5)
        if values.dtype.kind == "M":
            axis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
            axis.set_major_formatter(ConciseDateFormatter(locator))
            x = date2num(x)
        return shown, x, "where present" * (len(shown) < len(values))
    shown = np.sort(np.argsort(-np.asarray(sizes), kind="stable")[:MOST_LEVELS])
    names = np.where(values.isna(), notes, list(map(canvas.cell, values)))[shown]
    is_crowded = axis.axis_name == "x" and len(names) * max(map(len, names)) > PANEL_CHARACTERS
    style = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axis.set_ticks(range(len(names)), map(text, names), fontsize="small", **style)
    caveat = f"the {len(shown)} largest of {len(values):,} levels" * (len(shown) < len(values))
    return shown, np.arange(len(shown)), caveat
