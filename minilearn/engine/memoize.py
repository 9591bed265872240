"""`memoize`: remember the latest few results of an expensive function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

SIZE = 4  # a line search's start, its best point and its latest, and one point on a sample


class Memo:
    """The results for the keys that were used last. A long key is quicker to compare than hash."""

    def __init__(self) -> None:
        self.entries: list[tuple[Any, Any]] = []

    def get(self, key: Any) -> Any:
        for i, (known, result) in enumerate(self.entries):
            if known == key:
                self.entries.append(self.entries.pop(i))
                return result
        return None

    def memoize(self, key: Any, compute: Callable[[], Any]) -> Any:
        """The remembered result for this key, or else that of `compute()`."""
        if (result := self.get(key)) is None:
            result = compute()
            self.entries = [*self.entries[1 - SIZE :], (key, result)]
        return result
