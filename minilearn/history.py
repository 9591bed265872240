"""What a fit measured, as plain rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minilearn.engine.checks import listing


class History:
    """One dict for each epoch. `history["loss"]` is a column, and `history[-1]` the last row.

    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> history = Trainer(Linear(1), MSELoss(), SGD(0.25)).fit([0], [8], epochs=3)
    >>> history["loss"], history[-1]
    (array([16.,  4.,  1.]), {'epoch': 3, 'loss': 1.0})
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self.initial: dict[str, Any] | None = None  # as a row, for the model before training
        self.steps = 0  # how many steps of the optimizer these epochs took
        self.stop_reason: str | None = None
        self.restored_epoch: int | None = None  # an earlier epoch whose parameters were restored

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def __getitem__(self, key: str | int | slice) -> Any:
        if not isinstance(key, str):
            return self.rows[key]
        if self.rows and key not in self:
            raise KeyError(not_logged(key, self.names))
        return np.array([row.get(key, np.nan) for row in self.rows])

    def __contains__(self, name: str) -> bool:
        return any(name in row for row in self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_frame(self) -> Any:
        """The rows as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    def __repr__(self) -> str:
        shown = [f"{len(self)} epochs", f"stop_reason={self.stop_reason!r}"]
        if self.restored_epoch:
            shown.append(f"restored epoch {self.restored_epoch}")
        if self.rows:
            shown.append(describe(self.rows[(self.restored_epoch or 0) - 1]))
        return f"History({', '.join(shown)})"


def describe(row: dict[str, Any]) -> str:
    """A row's measurements on one line."""
    return ", ".join(
        f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in row.items()
        if name != "epoch"
    )


def not_logged(name: str, names: list[str]) -> str:
    remedy = "pass validation=(X, y) to fit" if name.startswith("val_") else "add it to metrics"
    return f"{name!r} is not logged. Use one of {listing(names, 30)}, or {remedy}."
