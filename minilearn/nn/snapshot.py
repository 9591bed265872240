"""Noticing that a model or a loss has been changed, as by a callback between two steps."""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.nn.parameter import Parameter


class Snapshot:
    """The attributes and items that can be reached from some objects.

    The values of trainable parameters are left out. `arrays` lists all other arrays, whose cells
    may be changed in place.
    """

    def __init__(self, *roots: Any) -> None:
        self._live: list[Any] = []  # lists and dicts, which show later changes
        self._frozen: list[Parameter] = []
        self._arrays: list[Array] = []
        seen: set[int] = set()
        waiting = list(roots)
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen.add(id(item))
                waiting += self._watch(item)
        self._copies = list(map(_copy, self._live)) if roots else None

    def _watch(self, item: Any) -> Any:
        """Returns what the item holds."""
        if isinstance(item, np.ndarray):
            self._arrays.append(item)
        elif isinstance(item, Parameter) and item.frozen:
            self._frozen.append(item)
        if isinstance(item, tuple):
            return item
        if not isinstance(item, list | dict):
            if not hasattr(item, "__dict__") or isinstance(item, (type, ModuleType, FunctionType)):
                return ()
            item = vars(item)
        self._live.append(item)
        return item.values() if isinstance(item, dict) else item

    @property
    def arrays(self) -> list[Array]:
        return self._arrays + [parameter.array for parameter in self._frozen]

    def contents(self) -> list[bytes]:
        """Those of `arrays`, as they are now."""
        return [array.tobytes() for array in self.arrays] if self._arrays or self._frozen else []

    def has_changed(self) -> bool:
        """Each step asks, so it is one comparison, which passes over identical items at once."""
        try:
            return self._copies != self._live
        except Exception:  # an array has taken a number's place
            return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, ()  # a copy watches nothing, and says that all has changed


class _Identity:
    """Equal to its item alone. An equal list or array in its place would go unwatched."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return other is self.item


def _copy(container: list[Any] | dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, _copy(list(container.values()))))
    return [item if _is_hashable(item) else _Identity(item) for item in container]


def _is_hashable(item: Any) -> bool:
    """Then it is compared by its identity, or cannot be changed."""
    return all(map(_is_hashable, item)) if isinstance(item, tuple) else bool(type(item).__hash__)
