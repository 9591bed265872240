"""A fitted classifier as the content of a file, and back.

docs/internals/classifier-file.md describes the keys.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from minilearn.history import History
from minilearn.tables.inference.inference import Inference
from minilearn.tables.reading.labels import Labels
from minilearn.tables.terms.encoding import Encoding

SETTINGS = (
    *("l2", "curves", "categorical", "epochs", "batch_size", "tol", "min_count", "max_levels"),
    *("l1", "interactions", "monotone", "reference", "positive", "threshold"),
)


def to_saved(classifier: Any) -> dict[str, Any]:
    return {
        "settings": {name: _plain(getattr(classifier, name)) for name in SETTINGS},
        "encoding": classifier.encoding_.to_saved(),
        "labels": asdict(classifier.labels_),
        "coefficients": classifier.coefficients_,
        "l2": classifier.l2_,
        "l1": classifier.l1_,
        "spreads": classifier.spreads_,
        "inference": asdict(classifier.inference_),
        "history": classifier.history_.rows,
        "stop_reason": classifier.history_.stop_reason,
        "restored_epoch": classifier.history_.restored_epoch,
    }


def _plain(setting: Any) -> Any:
    """Any mapping as a dict, and any other collection as a list."""
    if isinstance(setting, Mapping):
        return dict(setting)
    if isinstance(setting, str | bytes) or not isinstance(setting, Iterable):
        return setting
    return [tuple(item) if isinstance(item, np.ndarray) else item for item in setting]


def fill(classifier: Any, saved: dict[str, Any]) -> None:
    """Make a new classifier the fitted one that `to_saved` described."""
    classifier.set_params(**saved["settings"])
    classifier.encoding_ = encoding = Encoding.from_saved(saved["encoding"])
    classifier.labels_ = Labels(**saved["labels"])
    classifier.coefficients_, classifier.spreads_ = saved["coefficients"], saved["spreads"]
    classifier.l2_, classifier.l1_ = saved["l2"], saved["l1"]
    classifier._inference = Inference.from_saved(saved["inference"])
    classifier.history_ = history = History()
    history.rows, history.stop_reason = saved["history"], saved["stop_reason"]
    history.restored_epoch = saved["restored_epoch"]
    classes, coefficients = len(classifier.classes_), classifier.coefficients_
    is_shaped = coefficients.shape == (encoding.size + 1, classes if classes > 2 else 1)
    if not (is_shaped and np.isfinite(coefficients).all()):
        raise ValueError("its coefficients do not fit its columns and classes")
