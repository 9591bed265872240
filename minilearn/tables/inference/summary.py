"""Temporary: the old entry points, until the classifier and the file format use the new ones."""

from __future__ import annotations

from typing import Any

from minilearn.tables.reports import summary
from minilearn.tables.reports.results import Results


def summary_table(c: Any, alpha: float, by: str) -> Any:
    parts = c.encoding_, c.classes_, c.contrasts_, c.coefficients_, c.l2_, c.l1_, c.inference_
    return summary.summary_table(Results(*parts), alpha, by)
