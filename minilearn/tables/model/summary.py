"""The coefficient table."""

from __future__ import annotations

from typing import Any

import pandas as pd


def summary_table(classifier: Any, alpha: float, by: str) -> pd.DataFrame:
    raise NotImplementedError
