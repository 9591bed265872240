"""The user's class labels, and the numbers from 0 that stand for them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.exceptions import DataConversionWarning

from minilearn.engine import Array, inputs, listing, to_pandas
from minilearn.tables.reading import levels
from minilearn.tables.reading.cells import as_text, is_blank, map_cells

MAX_CLASSES = 1000
PROPORTIONS = (
    "If these are proportions of n trials, give each row twice, weighted by its successes and by "
    "its failures: fit(pd.concat([X, X]), np.repeat([1, 0], len(X)), "
    "sample_weight=np.concatenate([n * y, n * (1 - y)]))."
)
AFFIRMATIVE = {"yes", "y", "true", "t", "1", "positive", "pos"}  # these name a positive class


class NotClasses(ValueError):
    """y is not one class for each row."""


def as_labels(X: Any, rows: int, y: Any) -> Any:
    """`y` as one column that belongs to X."""
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    if isinstance(y, str):
        raise ValueError(f"y takes the labels, not their name. Pass X.pop({y!r}).")
    y = to_pandas(y)
    if not inputs.is_pandas(y):
        values = np.asarray(y)  # in a list of text, this would turn NaN into "nan"
        y = np.array(y, dtype=object) if values.dtype.kind in "US" else values
    if y.ndim == 2 and y.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. Pass its one column."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
        y = y.iloc[:, 0] if inputs.is_pandas(y) else y[:, 0]
    if y.ndim != 1:
        raise NotClasses(f"y should be a 1d array with a label for each row, not shape {y.shape}.")
    inputs.check_aligned(X, rows, y, "y")
    return y


def check_present(y: Any, first_row: int, skipped: Array | None = None) -> None:
    """Refuse a missing label, except in the rows at the positions `skipped`."""
    missing = is_blank(y)
    if skipped is not None:
        missing[skipped] = False
    if missing.any():
        raise NotClasses(
            f"y is missing in row {listing(first_row + np.flatnonzero(missing))}, counting from 0: "
            "it is NaN, blank or '?'. Fill in those labels or drop the rows, as with "
            "df.dropna(subset=[label]) after read_csv(..., na_values='?', skipinitialspace=True). "
            "If they hold units or totals, use its skiprows= or skipfooter=."
        )


def check_two_classes(name: str, classes: int) -> None:
    """Refuse the setting or method called `name` if there are more than two classes."""
    if classes > 2:
        raise ValueError(
            f"{name} needs two classes, but y has {classes}. Leave it out, or fit one class "
            "against the rest, as with y == label."
        )


class Contrasts(NamedTuple):
    """`logits @ matrix` are the log-odds of each of `classes` against `base`."""

    matrix: Array
    classes: list[Any]
    base: Any


@dataclass(eq=False)
class Labels(levels.Spellings):
    """The classes of y. They are numbered in sorted order, as scikit-learn's metrics expect."""

    classes: Array  # the usual spelling of each in training
    fractions: Array  # each class's fraction of the training weight
    last: int | None = None  # if y was an ordered categorical, the number of its last class

    @staticmethod
    def learn(counts: levels.Counts, dtype: Any) -> Labels:
        """From the counts of y's values, and y's dtype."""
        values, exact = counts.values.tolist(), isinstance(dtype, pd.CategoricalDtype)
        if not exact:
            _check_discrete(values)
        texts, class_of = levels.merge_spellings(counts, "y", exact)
        if len(texts) < 2:
            raise NotClasses(f"y holds one class, {listing(values[:1])}. It needs two or more.")
        if len(texts) > MAX_CLASSES:
            raise NotClasses(
                f"y holds more than {MAX_CLASSES:,} classes, such as {listing(values, 3)}. "
                "Check that it is the label column, and merge the rare classes."
            )
        weights = np.bincount(class_of, counts.weights)
        commonest = np.unique(class_of, return_index=True)[1]
        names = counts.values[commonest].tolist()
        if (counts.weights[commonest] < levels.USUAL_FRACTION * weights).any():
            names = _tidied(names, texts)
        try:
            order = sorted(range(len(names)), key=names.__getitem__)
        except TypeError:  # a mixture of text and numbers
            order = sorted(range(len(names)), key=lambda k: str(names[k]))
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            classes = np.array(names, dtype)[order]
        else:
            is_numeric = len(set(map(type, names))) == 1 and type(names[0]) in (bool, int, float)
            classes = np.fromiter(names, type(names[0]) if is_numeric else object)[order]
        numbers = np.argsort(order)[class_of].tolist()
        codes = {as_text(value, exact): number for value, number in zip(values, numbers)}
        is_ordered = exact and dtype.ordered and len(classes) == 2
        last = int(dtype.categories.get_indexer(classes).argmax()) if is_ordered else None
        return Labels(codes, exact, classes, weights[order] / counts.total, last)

    def number_of(self, positive: Any = None) -> int:
        """The positive class's index in `classes`. Unless one is named, it is the last in order."""
        if positive is None:
            return 1 if self.last is None else self.last
        check_two_classes("positive", len(self.classes))
        if (k := self.code_of(positive)) == levels.UNSEEN:
            raise ValueError(
                f"positive is {positive!r}, but the classes are {listing(self.classes)}. "
                "Use one of them."
            )
        return k

    @property
    def says_which_is_positive(self) -> bool:
        """Whether anyone would take the default for the positive class, as with "no" and "yes"."""
        if self.last is not None or self.classes.dtype.kind in "biuf":
            return True
        return as_text(self.classes[1]).lower() in AFFIRMATIVE

    def swapped(self) -> Labels:
        """Two classes, numbered the other way round."""
        codes = {text: 1 - k for text, k in self.codes.items()}
        return Labels(codes, self.exact, self.classes[::-1], self.fractions[::-1])

    def contrasts(self, positive: Any = None) -> Contrasts:
        """The log-odds of the positive class against the other, or of each against the first."""
        classes, k = self.classes.tolist(), self.number_of(positive)
        if len(classes) > 2:
            each = np.eye(len(classes))
            return Contrasts(each[:, 1:] - each[:, :1], classes[1:], classes[0])
        return Contrasts(np.array([[2.0 * k - 1]]), [classes[k]], classes[1 - k])

    def read(self, y: Any) -> Array:
        """Each label's class number, or UNSEEN."""
        return map_cells(self.code_of, y, np.int16)

    def unknown(self, y: Any, unseen: Array) -> ValueError:
        """The error for the labels that the mask `unseen` marks."""
        found = pd.Index(y, dtype=object)[unseen].dropna().unique()
        return ValueError(
            f"y holds {listing(found)}, but the classes in training were {listing(self.classes)}. "
            "Spell the labels as they were then, or drop those rows."
        )


def _check_discrete(values: list[Any]) -> None:
    if fractional := [v for v in values if isinstance(v, float) and not v.is_integer()]:
        are_proportions = all(isinstance(v, float | int) and 0 <= v <= 1 for v in values)
        advice = PROPORTIONS if are_proportions else "Cut it into some, as with y > threshold."
        raise NotClasses(
            f"Unknown label type: continuous. y holds {listing(fractional, 3)}, but a "
            f"classifier needs classes. {advice}"
        )


def _tidied(names: list[Any], texts: Array) -> list[Any]:
    """Each class's normalised text, in lower case if only that makes them sort alphabetically."""
    lower = [text.lower() for text in texts]
    if lower != sorted(lower) and len(set(lower)) == len(lower):
        texts = np.array(lower, object)
    return [text if isinstance(name, str) else name for name, text in zip(names, texts)]
