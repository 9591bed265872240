"""What the figures of a classifier say in words: their unit, and what they leave out."""

from __future__ import annotations

import textwrap
from typing import Any

from sklearn.utils.validation import check_is_fitted

from minilearn.engine.checks import check_instance
from minilearn.plots.canvas import text
from minilearn.tables.classifier import LogisticClassifier

MOST_NAMED = 8  # in one sentence of a note; the others are counted
LONGEST_LABEL = 40  # characters, beyond which a label would crowd out the figure


def check_classifier(classifier: Any) -> None:
    check_instance("classifier", classifier, LogisticClassifier, "LogisticClassifier().fit(X, y)")
    check_is_fitted(classifier)


def unit(classifier: LogisticClassifier) -> str:
    _, classes, base = classifier.contrasts_
    return f"log-odds against {base}" if len(classes) > 1 else f"log-odds of {classes[0]}"


def label(name: Any, longest: int = LONGEST_LABEL) -> str:
    """Of a column, a pair or a level. A long one loses its middle, as ends tell names apart."""
    shown = " \u00d7 ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    half = longest // 2
    return shown if len(shown) <= longest else f"{shown[:half]}\u2026{shown[1 - half :]}"


def ignored(classifier: LogisticClassifier) -> list[Any]:
    treatments = classifier.columns_["treatment"]
    return treatments.index[treatments == "ignored"].tolist()


def note(classifier: LogisticClassifier, left_out: dict[str, Any], width: int) -> str:
    """A sentence for each cause of being left out, in lines of at most `width` characters."""
    sentences = []
    for cause, own in (left_out | {"Not in the model": ignored(classifier)}).items():
        if names := list(dict.fromkeys(own)):
            more = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            sentences.append(f"{cause}: {', '.join(map(label, names[:MOST_NAMED]))}{more}.")
    return text("\n".join(textwrap.fill(sentence, width) for sentence in sentences))


def write_below(ax: Any, words: str) -> None:
    """Under the label of the x axis, where a constrained or tight layout makes room for it."""
    if words:
        place = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points"}
        style = {"ha": "right", "va": "top", "fontsize": "small", "color": "0.4"}
        ax.annotate(words, (1, 0), (0, -6), annotation_clip=False, **place, **style)
