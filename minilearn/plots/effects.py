"""Each column's or pair's effect over its values, all on one scale."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from minilearn.engine.checks import Array, check_count
from minilearn.plots.canvas import legend, panels, text
from minilearn.plots.captions import check_classifier, ignored, label, note, unit, write_below
from minilearn.tables.classifier import LogisticClassifier

PANEL = (4, 3.2)  # inches
PANEL_CHARACTERS = 44  # how many characters of small text fit across a panel
MOST_LEVELS = 20  # more names than this cannot be read side by side
MOST_SLANTED = 6  # more names than this are set vertically, not slanted
# Missing and far-off values are dots to the right of a curve, this fraction of its width apart.
DOT_SPACING = 0.14


def plot_effects(
    classifier: LogisticClassifier, columns: Any = None, ax: Any = None, *, top: int = 6
) -> Any:
    """Effects on the log-odds, with 95% intervals. Zero is the average training row.

    An effect is the shrunk one that the model predicts with. Its interval is that of the unshrunk
    estimate, as in `summary()`, so the effect may lie off centre or outside it.

    It draws `columns`, which may include pairs, or else the `top` largest effects, or as many as
    `ax` has axes. A note names the others. A title gives the effect's standard deviation over
    the training rows. Returns the axes.
    """
    check_classifier(classifier)
    sizes, left_out = dict(zip(classifier.effect_names_, classifier.spreads_)), None
    if columns is None:
        count = check_count("top", top) if ax is None else np.size(ax)
        unused = set(ignored(classifier))
        ranked = sorted((name for name in sizes if name not in unused), key=lambda n: -sizes[n])
        columns, left_out = ranked[:count], {"Smaller effects": ranked[count:]}
    elif isinstance(columns, tuple) and set(columns) in map(set, classifier.interactions_):
        columns = [columns]
    columns = list(columns) if pd.api.types.is_list_like(columns) else [columns]
    columns = [tuple(column) if isinstance(column, list) else column for column in columns]
    if not (effects := [classifier.effect(column) for column in columns]):
        raise ValueError("There is no effect to draw. See columns_ for what the model uses.")
    across = min(len(columns), 2 if len(columns) == 4 else 3 if len(columns) <= 9 else 4)
    axes, limits = panels(ax, len(columns), across, PANEL), _limits(effects)
    for i, (panel, column, effect) in enumerate(zip(axes, columns, effects)):
        size = f" (SD {sizes[column]:.2f})" if column in sizes else ""
        panel.set_title(text(label(column) + size), fontsize="medium")
        if "second_value" in effect:
            _draw_pair(panel, column, effect, max(np.abs(limits)), unit(classifier))
            continue
        lines = _draw_column(panel, effect)
        panel.set(ylim=limits, ylabel=text(unit(classifier)) if i % across == 0 else None)
        if len(lines) > 1 and not any(other.get_legend() for other in axes):
            legend(panel, list(lines.values()), list(lines))
    width = PANEL_CHARACTERS * (across if ax is None else 1)
    words = "" if left_out is None else note(classifier, left_out, width)
    if any("second_value" not in effect and effect["ci_low"].notna().any() for effect in effects):
        words = f"95% intervals are of the unshrunk estimates.\n{words}".strip()
    if ax is None:
        axes[0].figure.supxlabel(words, fontsize="small", color="0.4")
    else:
        write_below(axes[-1], words)
    return axes[0] if len(axes) == 1 else axes


def _limits(tables: list[pd.DataFrame]) -> tuple[float, float]:
    """The y limits of all panels. A very wide interval is cut off, or it would flatten the rest."""
    undrawn = {"ci_low": np.nan, "ci_high": np.nan}
    effects = pd.concat(t.assign(**undrawn) if "second_value" in t else t for t in tables)
    low, high = effects["effect"].min(), effects["effect"].max()
    span = high - low or 1
    low = np.fmax(np.fmin(low, effects["ci_low"].min()), low - span / 2)
    high = np.fmin(np.fmax(high, effects["ci_high"].max()), high + span / 2)
    return low - span / 20, high + span / 20


def _draw_column(ax: Any, effect: pd.DataFrame) -> dict[Any, Any]:
    """A curve for a number, and dots for anything else. Returns a line for each class."""
    ax.axhline(0, color="0.8", linewidth=1, zorder=0)
    by_class = dict(list(effect.groupby("class", sort=False)))
    first, lines = next(iter(by_class.values())), {}
    values, sizes = first["value"], np.abs([t["effect"] for t in by_class.values()]).max(axis=0)
    if _is_continuous(values):
        is_number, x = values.notna().to_numpy(), _along(ax.xaxis, values)
        dots = np.flatnonzero(~is_number)
        positions = np.nanmax(x) + np.ptp(x[is_number]) * DOT_SPACING * np.arange(1, len(dots) + 1)
        for k, table in enumerate(by_class.values()):
            middle, low, high = table[["effect", "ci_low", "ci_high"]].to_numpy(float)[is_number].T
            ax.plot(x[is_number], middle, color=f"C{k}")
            ax.fill_between(x[is_number], low, high, color=f"C{k}", alpha=0.2, linewidth=0)
        _end_ticks(ax.xaxis, x[is_number])
        for position, case in zip(positions, first["note"].iloc[dots]):
            style = {"rotation": 90, "ha": "right", "fontsize": "small", "color": "0.4"}
            ax.text(position, 0.02, case, transform=ax.get_xaxis_transform(), **style)
        spacing = np.ptp(x[is_number]) * DOT_SPACING
    else:
        dots = _largest(sizes)
        positions, spacing = np.arange(len(dots)), 1
        _name_ticks(ax.xaxis, _names(values, first["note"])[dots])
        ax.set_xlim(-0.5, len(dots) - 0.5)
        if len(dots) < len(values):
            ax.set_xlabel(f"the {len(dots)} largest of {len(values):,} levels")
    for k, (name, table) in enumerate(by_class.items()):
        at, table = positions + spacing * ((k + 0.5) / len(by_class) - 0.5) / 2, table.iloc[dots]
        ax.vlines(at, table["ci_low"], table["ci_high"], color=f"C{k}")
        (lines[name],) = ax.plot(at, table["effect"], "o", color=f"C{k}", markersize=4)
    return lines


def _draw_pair(ax: Any, pair: Any, effect: pd.DataFrame, largest: float, unit: str) -> None:
    """A heat map of a pair's effect. Of several classes, it shows the one most affected."""
    name = effect["class"].iloc[effect["effect"].abs().argmax()]
    if effect["class"].nunique() > 1:
        effect, unit = effect[effect["class"] == name], f"{name}: {unit}"
    grid = effect.groupby(["value", "second_value"], sort=False, dropna=False)["effect"].first()
    grid = grid.unstack(0, sort=False)
    positions, kept = [], []
    for axis, values, column in zip((ax.xaxis, ax.yaxis), (grid.columns, grid.index), pair):
        values, title = values.to_series(), label(column)
        if _is_continuous(values):
            kept.append(np.flatnonzero(values.notna()))
            positions.append(_along(axis, values)[kept[-1]])
            ax.set(**{f"{axis.axis_name}lim": positions[-1][[0, -1]]})
            title += " (where present)" * bool(values.isna().any())
        else:
            kept.append(_largest(grid.abs().max(axis=len(kept)).to_numpy()))
            positions.append(np.arange(len(kept[-1])))
            _name_ticks(axis, _names(values, ["missing"] * len(values))[kept[-1]])
            title += f" ({MOST_LEVELS} of {len(values):,} levels)" * (len(values) > MOST_LEVELS)
        axis.set_label_text(text(title))
    heights = grid.to_numpy(float)[np.ix_(*kept[::-1])]
    mesh = ax.pcolormesh(*positions, heights, cmap="RdBu_r", vmin=-largest, vmax=largest)
    ax.figure.colorbar(mesh, ax=ax, label=text(unit))


def _is_continuous(values: pd.Series) -> bool:
    return values.dtype.kind in "fM" and values.count() > 2


def _along(axis: Any, values: pd.Series) -> Array:
    """Numbers or dates as positions on an axis, which gets ticks that suit them."""
    if values.dtype.kind == "f":
        axis.get_major_locator().set_params(nbins=5)
        return values.to_numpy()
    axis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
    axis.set_major_formatter(ConciseDateFormatter(locator))
    axis.axes.margins(**{axis.axis_name: 0.02})
    return date2num(values.to_numpy())


def _end_ticks(axis: Any, x: Array) -> None:
    """Remove the ticks beyond a curve, which would look like the values of the dots beside it."""
    axis.set_ticks([tick for tick in axis.get_majorticklocs() if x.min() <= tick <= x.max()])


def _largest(sizes: Array) -> Array:
    """The indices of the levels with the largest effects, in their original order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:MOST_LEVELS])


def _names(values: pd.Series, notes: Any) -> Array:
    """A label for each level. A level without a value is labelled by its note."""
    if values.dtype.kind == "f":
        values = values.map("{:.6g}".format, na_action="ignore")
    names = (note if pd.isna(value) else label(value, 30) for value, note in zip(values, notes))
    return np.fromiter((name.removesuffix(" 00:00:00") for name in names), object)


def _name_ticks(axis: Any, names: Array) -> None:
    """Label the ticks with names, wrapped, slanted or vertical so that they do not overlap."""
    style: dict[str, Any] = {"fontsize": "small"}
    shown, room = list(names), PANEL_CHARACTERS // len(names) - 1
    if axis.axis_name == "x":
        if all(len(word) <= room for name in names for word in re.split("[ -]", name)):
            shown = [textwrap.fill(name, max(room, 1)) for name in names]
        elif len(names) > MOST_SLANTED:
            style["rotation"] = 90
        else:
            shown = [textwrap.fill(name, 14) for name in names]
            style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(range(len(names)), map(text, shown), **style)
