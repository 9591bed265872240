"""A classifier's scores on held-out rows, beside those of knowing only the base rate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from minilearn.tables.columns.labels import Labels
from minilearn.training.metrics import Scores


@dataclass(repr=False, eq=False)
class Evaluation:
    """`scores` has a row for each metric. `confusion` has true classes down, predicted across."""

    scores: pd.DataFrame
    confusion: pd.DataFrame

    @staticmethod
    def of(measured: Scores, labels: Labels) -> Evaluation:
        counts = measured.confusion
        shares = counts.sum(axis=1) / counts.sum()
        # The baseline gives every row the shares that the classes had in training.
        baseline = {
            "accuracy": shares[labels.shares.argmax()],
            "log_loss": -shares @ np.log(labels.shares),
            "roc_auc": 0.5,
        }
        scores = {"model": {name: measured(name) for name in baseline}, "base_rate": baseline}
        confusion = pd.DataFrame(
            counts.astype(int) if (counts == counts.round()).all() else counts,
            pd.Index(labels.classes, name="true"),
            pd.Index(labels.classes, name="predicted"),
        )
        return Evaluation(pd.DataFrame(scores), confusion)

    def __repr__(self) -> str:
        return f"{self.scores.round(4)}\n\n{self.confusion}"
