"""The words on a classifier's figures: units, labels, and notes on the columns left out."""

from __future__ import annotations

import textwrap
from typing import Any

from sklearn.utils.validation import check_is_fitted

from minilearn.engine.checks import check_instance
from minilearn.plots.canvas import text
from minilearn.tables.classifier import LogisticClassifier

MOST_NAMED = 8  # columns in one sentence of a note; the others are only counted
LONGEST_LABEL = 40  # characters, beyond which a label would crowd out the figure


def check_classifier(classifier: Any) -> None:
    check_instance("classifier", classifier, LogisticClassifier, "LogisticClassifier().fit(X, y)")
    check_is_fitted(classifier)


def unit(classifier: LogisticClassifier) -> str:
    """What the effects are measured in, for the label of an axis."""
    _, classes, base = classifier.contrasts_
    return f"log-odds against {base}" if len(classes) > 1 else f"log-odds of {classes[0]}"


def label(name: Any, longest: int = LONGEST_LABEL) -> str:
    """The name of a column, pair or level. A long name is cut in the middle, as its ends differ."""
    shown = " \u00d7 ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    half = longest // 2
    return shown if len(shown) <= longest else f"{shown[:half]}\u2026{shown[1 - half :]}"


def ignored(classifier: LogisticClassifier) -> list[Any]:
    """The columns that the model does not use."""
    treatments = classifier.columns_["treatment"]
    return treatments.index[treatments == "ignored"].tolist()


def note(classifier: LogisticClassifier, left_out: dict[str, Any], width: int) -> str:
    """Names the columns that a figure leaves out, by cause, in lines of `width` characters."""
    sentences = []
    for cause, columns in (left_out | {"Not in the model": ignored(classifier)}).items():
        if names := list(dict.fromkeys(columns)):
            more = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            sentences.append(f"{cause}: {', '.join(map(label, names[:MOST_NAMED]))}{more}.")
    return text("\n".join(textwrap.fill(sentence, width) for sentence in sentences))


def write_below(ax: Any, words: str) -> None:
    """Write a note under the x label, where a constrained or tight layout makes room for it."""
    if words:
        anchor = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points"}
        style = {"ha": "right", "va": "top", "fontsize": "small", "color": "0.4"}
        ax.annotate(words, (1, 0), (0, -6), annotation_clip=False, **anchor, **style)
