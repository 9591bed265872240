"""Noticing that an object has changed, so that what was derived from it is made again."""

from __future__ import annotations

import dis
import gc
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from operator import call, getitem, is_
from typing import Any

import numpy as np
from autograd.core import primitive_vjps

from minilearn.engine.budgets import BLOCK_CELLS
from minilearn.engine.tracing import Tracer

# The functions and classes of these packages are taken never to change.
LIBRARIES = {"minilearn", "numpy", "scipy", "autograd", "pandas", "sklearn"}
LIBRARIES |= sys.stdlib_module_names - {"__main__"}
IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
# These hold other objects, and always the same ones.
HOLDERS = (tuple, frozenset, partial, property, staticmethod, classmethod, types.MethodType)
# Comparing more objects, or more cells of arrays, in each call would cost more than jit saves.
MAX_OBJECTS, MAX_CELLS = 10_000, BLOCK_CELLS


class Watch:
    """Copies of some containers, references and arrays, to compare with them later."""

    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._getters: list[Callable[[], Any]] = []
        self._references: list[Any] = []
        self._arrays: list[tuple[Any, Any]] = []

    def is_unchanged(self) -> bool:
        """Each step asks this. Comparing lists is quick, because it skips identical items."""
        try:
            return (
                self._containers == self._copies
                and (not self._getters or all(map(is_, map(call, self._getters), self._references)))
                and (not self._arrays or all(_cells(a) == cells for a, cells in self._arrays))
            )
        except Exception:  # an array was compared with its replacement, or a name was deleted
            return False

    def add_container(self, container: Any) -> Iterable[Any]:
        """Watch a list, deque, set or mapping, and return the values in it."""
        self._containers.append(container)
        self._copies.append(copy := container.copy())
        if isinstance(copy, set):
            return copy
        items = dict(copy if isinstance(copy, dict) else enumerate(copy))
        for key, value in items.items():
            if not _equal_means_same(value):  # an equal list in its place would go unwatched
                self.add_reference(partial(getitem, container, key))
        return items.values()

    def add_reference(self, getter: Callable[[], Any]) -> Any:
        """Watch which object `getter` returns, and return that object."""
        self._references.append(value := getter())
        self._getters.append(getter)
        return value

    def add_array(self, array: Any) -> None:
        self._arrays.append((array, _cells(array)))


def _cells(array: Any) -> Any:
    return np.asarray(array).tobytes(), array.shape, list(getattr(array, "columns", ()))


def _equal_means_same(value: Any) -> bool:
    """Whether a replacement that compares equal could never come to behave differently."""
    if type(value) is tuple:
        return all(map(_equal_means_same, value))
    return isinstance(value, IMMUTABLE) or type(value).__eq__ is object.__eq__


class Reachable(Watch):
    """Watches all that some objects lead to: attributes, items, classes, closures and globals.

    Slots of a library's class are left out. That is where a `Variable` keeps its value.
    """

    def __init__(self, roots: Iterable[Any], ignored: tuple[type, ...] = ()) -> None:
        super().__init__()
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.calls_next = self.has_iterator = False  # an iterator's position cannot be watched
        self.roots = list(roots)  # kept alive, so that no other object can take their ids
        seen: dict[int, Any] = {}
        waiting = self.roots.copy()
        while waiting and len(seen) + len(waiting) <= MAX_OBJECTS:
            item = waiting.pop()
            if id(item) not in seen and not isinstance(item, (*IMMUTABLE, Tracer, *ignored)):
                seen[id(item)] = item
                waiting += self._visit(item)
        cells = sum(np.prod(array.shape) for array in self.arrays)
        self.is_complete = not waiting and cells <= MAX_CELLS
        for array in self.arrays if self.is_complete else ():
            self.add_array(array)

    def _visit(self, item: Any) -> Iterable[Any]:
        """Watch one object, and return the objects that it refers to."""
        if isinstance(item, type):
            if _is_library(item.__module__):
                return ()
            return [*self.add_container(vars(item)), *item.__bases__]
        if isinstance(item, types.FunctionType):
            return self._visit_function(item)
        if isinstance(item, types.ModuleType):
            return ()  # its attributes are watched where a function names them
        if isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
            self.generators.append(item)
            return ()
        if hasattr(type(item), "__array__") and hasattr(type(item), "__len__"):
            self.arrays.append(item)
            return ()
        self.has_iterator |= hasattr(type(item), "__next__")
        if isinstance(item, ContextVar):
            return [self.add_reference(partial(item.get, None))]
        if isinstance(item, types.BuiltinMethodType):
            return [item.__self__]
        found = [type(item), *(gc.get_referents(item) if isinstance(item, HOLDERS) else ())]
        if isinstance(item, list | dict | set | deque):
            found += self.add_container(item)
        if hasattr(item, "__dict__"):
            found += self.add_container(vars(item))
        for kind in type(item).__mro__:
            for name, slot in () if _is_library(kind.__module__) else vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType):
                    found.append(self.add_reference(partial(getattr, item, name, None)))
        return found

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        if _is_library(function.__globals__.get("__name__")):  # it may wrap a user's function
            if function not in primitive_vjps:
                return [cell.cell_contents for cell in cells]
            raw = vars(function)["fun"]  # of a primitive. A user's comes with the user's own rules.
            is_users = not _is_library(getattr(raw, "__module__", None) or "numpy")
            return [raw, primitive_vjps[function]] if is_users else []
        instructions = list(_named_instructions(function.__code__))
        names = {instruction.argval for instruction in instructions}
        global_names = {i.argval for i in instructions if "GLOBAL" in i.opname}
        self.calls_next |= "next" in global_names
        found = [self.add_reference(partial(getattr, cell, "cell_contents")) for cell in cells]
        found += [self.add_reference(partial(function.__globals__.get, n)) for n in global_names]
        found += [sys.modules[name] for name in names if name in sys.modules]  # imported inside it
        for module in found:  # this also visits what it appends, as for package.config.weight
            for name in names & vars(module).keys() if isinstance(module, types.ModuleType) else ():
                value = vars(module)[name]
                is_code = callable(value) or isinstance(value, types.ModuleType)
                if not (is_code and _is_library(module.__name__)):
                    self.add_reference(partial(vars(module).get, name))
                    found += [] if any(value is old for old in found) else [value]
        attributes = self.add_container(vars(function)) if vars(function) else ()
        return [*found, *attributes, function.__defaults__, function.__kwdefaults__]


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def _named_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Each use of a global variable or an attribute, in the code and the functions inside it."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            yield instruction
        elif isinstance(instruction.argval, types.CodeType):
            yield from _named_instructions(instruction.argval)
