"""A fitted classifier as plain values, and back. The dataclasses' fields are the file's keys."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from minilearn.saving import modules
from minilearn.tables.encoding import Curve, Encoding, Numbers
from minilearn.tables.labels import Labels
from minilearn.tables.levels import Levels
from minilearn.tables.summary import Uncertainty
from minilearn.training.history import History

SETTINGS = ("l2", "curves", "epochs", "batch_size", "tol", "min_count", "max_levels")


def describe(classifier: Any) -> dict[str, Any]:
    marked = classifier.categorical
    if hasattr(marked, "__iter__") and not isinstance(marked, str):
        marked = list(marked)
    return {
        "model": modules.describe(classifier.model_),
        "settings": {name: getattr(classifier, name) for name in SETTINGS}
        | {"categorical": marked},
        "encoding": asdict(classifier.encoding_),
        "labels": asdict(classifier.labels_),
        "uncertainty": asdict(classifier.uncertainty_),
        "history": classifier.history_.rows,
        "stop_reason": classifier.history_.stop_reason,
    }


def fill(classifier: Any, saved: dict[str, Any]) -> None:
    encoding, numbers = saved["encoding"], saved["encoding"]["numbers"]
    numbers["curves"] = {j: Curve(**curve) for j, curve in numbers["curves"].items()}
    encoding["numbers"] = Numbers(**numbers)
    encoding["categories"] = [Levels(**levels) for levels in encoding["categories"]]
    classifier.set_params(**saved["settings"])
    classifier.encoding_ = Encoding(**encoding)
    classifier.labels_ = Labels(**saved["labels"])
    classifier.uncertainty_ = Uncertainty(**saved["uncertainty"])
    classifier.model_ = modules.build(saved["model"])
    classifier.history_ = History()
    classifier.history_.rows, classifier.history_.stop_reason = (
        saved["history"],
        saved["stop_reason"],
    )
    classes = len(classifier.classes_)
    expected = len(classifier.encoding_.terms.names), classes if classes > 2 else 1
    if classifier.model_[0].weight.shape != expected:
        raise ValueError("its model does not fit its columns and classes")
