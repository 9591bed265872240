"""Estimates and tests for the summary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minilearn.tables.model.fit import Fit


@dataclass
class Inference:
    saved: dict[str, Any]

    @staticmethod
    def of(fit: Fit) -> Inference:
        return Inference({})

    def to_saved(self) -> dict[str, Any]:
        return self.saved

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Inference:
        return Inference(saved)
