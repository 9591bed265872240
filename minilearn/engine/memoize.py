"""Memoisation: remembering the latest few results of an expensive function."""

from __future__ import annotations

from typing import Any

SIZE = 4  # a line search's start, its best point and its latest, and one point on a sample


class Memo:
    """The results for the keys that were used last. A long key is quicker to compare than hash."""

    def __init__(self) -> None:
        self.entries: list[tuple[Any, Any]] = []

    def get(self, key: Any) -> Any:
        """The result for this key, or None."""
        for i, (known, result) in enumerate(self.entries):
            if known == key:
                self.entries.insert(0, self.entries.pop(i))
                return result
        return None

    def put(self, key: Any, result: Any) -> None:
        self.entries = [(key, result), *self.entries[: SIZE - 1]]
