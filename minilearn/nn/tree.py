"""Walking a tree of modules, whose children may sit in lists, tuples and dicts."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Set
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from minilearn.nn.parameter import Parameter


class Node:
    """What `Module` is to this file."""

    def children(self) -> Iterator[tuple[str, Any]]:
        """The attributes that may hold layers and parameters, by name."""
        return iter(vars(self).items())


def walk(module: Node, deep: bool = True) -> Iterator[tuple[str, Any]]:
    """Every module and parameter below this one by dotted name, tied ones under each name."""
    for name, child in module.children():
        yield from _walk(name, child, (module,), deep)


def modules(module: Node) -> dict[str, Any]:
    """The module itself, named "", and every one below it."""
    return {"": module} | {name: item for name, item in walk(module) if isinstance(item, Node)}


def _walk(name: str, item: Any, above: tuple[Any, ...], deep: bool) -> Iterator[tuple[str, Any]]:
    if item is None or any(item is parent for parent in above):
        return
    inside: Any = ()
    if isinstance(item, Node | Parameter):
        yield name, item
        if isinstance(item, Node) and deep:
            inside = item.children()
    elif isinstance(item, list | tuple):
        inside = enumerate(item)
    elif isinstance(item, dict):
        inside = item.items()
    elif not isinstance(item, str | int | float):
        _refuse_hidden(name, item, above)
    for key, child in inside:
        yield from _walk(f"{name}.{key}", child, (*above, item), deep)


def _refuse_hidden(name: str, item: Any, above: tuple[Any, ...]) -> None:
    """A layer that the walk cannot follow would be neither trained nor saved."""
    held = [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]
    held += [item.func, *item.args] if isinstance(item, partial) else [getattr(item, "__self__", 0)]
    if isinstance(item, Set | deque) or (isinstance(item, np.ndarray) and item.dtype == object):
        held += list(item)
    if not isinstance(item, type | ModuleType):  # a plain object may refer back to its owner
        values = getattr(item, "__dict__", {}).values()
        held += [value for value in values if not any(value is parent for parent in above)]
    if any(isinstance(reference, Node | Parameter) for reference in held):
        raise TypeError(
            f"The attribute {name!r} hides a layer or a parameter inside a {type(item).__name__}, "
            "where training cannot reach it. Keep it in a Module, list or dict, or use a method."
        )
