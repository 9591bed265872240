"""Noticing that a model or a loss has been changed, as by a callback between two steps."""

from __future__ import annotations

from itertools import chain
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from minilearn.checks import Array
from minilearn.nn.parameter import Parameter


class Snapshot:
    """The attributes and items that can be reached from some objects, by identity.

    The values of trainable parameters are left out. `arrays` lists all other arrays, whose cells
    may be changed in place.
    """

    def __init__(self, *roots: Any) -> None:
        self._views: list[Any] = [] if roots else [[None]]  # live: they show later changes
        self._frozen: list[Parameter] = []
        self._arrays: list[Array] = []
        seen: set[int] = set()
        waiting = list(roots)
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen.add(id(item))
                waiting += self._watch(item)
        self._items = list(chain(*self._views)) if roots else []

    def _watch(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            self._arrays.append(item)
        elif isinstance(item, Parameter) and item.frozen:
            self._frozen.append(item)
        if isinstance(item, tuple):
            return item
        if isinstance(item, list | dict):
            self._views.append(item.values() if isinstance(item, dict) else item)
        elif hasattr(item, "__dict__") and not isinstance(item, type | ModuleType | FunctionType):
            self._views.append(vars(item).values())
        else:
            return ()
        return self._views[-1]

    @property
    def arrays(self) -> list[Array]:
        return self._arrays + [parameter.array for parameter in self._frozen]

    def has_changed(self) -> bool:
        items = list(chain(*self._views))
        return len(items) != len(self._items) or not all(map(is_, items, self._items))

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, ()  # a copy watches nothing, and says that all has changed
