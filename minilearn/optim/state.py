"""What an optimizer remembers. It belongs to the parameters, so a new model starts afresh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from minilearn.nn.parameter import Parameter


class State:
    """An attribute of an optimizer that writes its own part of a checkpoint."""

    def to_saved(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError


class ParameterState(State):
    """A dict for each parameter, which lives as long as the parameter does."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Parameter, dict[str, Any]] = WeakKeyDictionary()
        self._latest: dict[str, dict[str, Any]] = {}  # those of the latest model, by name
        self._is_restored = False  # they came from a file, and wait for their model

    def of(self, parameters: Mapping[str, Parameter]) -> dict[str, dict[str, Any]]:
        """The live dict of each of a model's parameters, by name. A new one's is empty."""
        if self._is_restored:
            self._states.update({p: self._latest.get(name, {}) for name, p in parameters.items()})
        self._latest = {name: self._states.setdefault(p, {}) for name, p in parameters.items()}
        self._is_restored = False
        return self._latest

    def to_saved(self) -> dict[str, Any]:
        return {name: dict(state) for name, state in self._latest.items() if state}

    def restore(self, saved: dict[str, Any]) -> None:
        self._latest, self._is_restored = {name: dict(s) for name, s in saved.items()}, True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": dict(self._states)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _states=WeakKeyDictionary(state["_states"]))
