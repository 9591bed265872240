"""Axes, legends, labels and notes, shared by the figures."""

from __future__ import annotations

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from minilearn.engine.checks import check_instance
from minilearn.tables.classifier import LogisticClassifier

PANEL_CHARACTERS = 44  # how many characters of small text fit across a panel
MOST_NAMED = 8  # columns in one sentence of a note; the others are only counted
BESIDE = {"loc": "upper left", "bbox_to_anchor": (1, 1)}  # places a legend outside its axes


def text(label: Any) -> str:
    """A label with `$` escaped, so that Matplotlib does not read it as mathematics."""
    return str(label).replace("$", r"\$")


def label(name: Any) -> str:
    """The name of a column, pair or level. A long name is cut in the middle, as its ends differ."""
    shown = " \u00d7 ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    half = PANEL_CHARACTERS // 2
    return shown if len(shown) <= PANEL_CHARACTERS else f"{shown[:half]}\u2026{shown[1 - half :]}"


def cell(value: Any) -> str:
    """A value from a table, as a label."""
    if pd.isna(value) or not str(value).strip():
        return "(missing)"
    if isinstance(value, float):
        return f"{value:.10g}"
    return label(value).removesuffix(" 00:00:00")


def panels(ax: Any, count: int, size: tuple[float, float], columns: int = 1) -> Any:
    """An array of `count` axes: the caller's `ax`, or the axes of a new figure."""
    if ax is not None:
        if len(axes := np.ravel(ax)) != count:
            raise ValueError(f"This plot has {count} panels, so ax must hold {count} axes.")
        return axes
    rows = -(-count // columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def legend(ax: Any, artists: dict[Any, Any], **options: Any) -> None:
    """Add a legend. Its labels are set last, because Matplotlib drops any that begin with `_`."""
    box = ax.legend(artists.values(), "?" * len(artists), fontsize="small", **options)
    for entry, name in zip(box.get_texts(), artists):
        entry.set_text(text(name))


def check_classifier(classifier: Any) -> None:
    check_instance("classifier", classifier, LogisticClassifier, "LogisticClassifier().fit(X, y)")
    check_is_fitted(classifier)


def unit(classifier: LogisticClassifier) -> str:
    """What the effects are measured in, for the label of an axis."""
    _, classes, base = classifier.contrasts_
    return f"log-odds against {base}" if len(classes) > 1 else f"log-odds of {classes[0]}"


def ignored(classifier: LogisticClassifier) -> list[Any]:
    """The columns that the model does not use."""
    treatments = classifier.columns_["treatment"]
    return treatments.index[treatments == "ignored"].tolist()


def ranked(classifier: LogisticClassifier, names: Any, values: Any) -> pd.Series:
    """The values by name, the largest in size first, without the columns that are not used."""
    values = pd.Series(values, pd.Index(names, tupleize_cols=False)).drop(ignored(classifier))
    return values.sort_values(key=abs, ascending=False, kind="stable")


def write_note(
    ax: Any, classifier: Any, left_out: dict[str, Any], remark: str = "", across: int = 1
) -> None:
    """Name the columns that a figure leaves out, under one panel or `across` several."""
    lines = [remark] if remark else []
    for cause, columns in (left_out | {"Not in the model": ignored(classifier)}).items():
        if names := list(dict.fromkeys(columns)):
            more = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            lines.append(f"{cause}: {', '.join(map(label, names[:MOST_NAMED]))}{more}.")
    note = text("\n".join(textwrap.fill(line, across * PANEL_CHARACTERS) for line in lines))
    if across > 1:
        ax.figure.supxlabel(note, fontsize="small", color="0.4")
        return
    anchor = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points"}
    style = {"ha": "right", "va": "top", "fontsize": "small", "color": "0.4"}
    ax.annotate(note, (1, 0), (0, -6), annotation_clip=False, **anchor, **style)
