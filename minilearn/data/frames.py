"""Frames of other libraries, as pandas frames."""

from typing import Any


def to_pandas(X: Any) -> Any:
    return X
