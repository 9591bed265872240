"""What an optimizer remembers. It belongs to the parameters, so a new model starts afresh."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, ref

from minilearn.engine.checks import restore_attribute
from minilearn.engine.forward import Variable
from minilearn.engine.tracing import effect, recording, refuse


class HasLiveRate:
    """Keeps `lr` where compiled code reads it in each call, so a new rate needs no new code."""

    __slots__ = ("_lr",)  # `jit` does not watch the slots of the library's classes

    @property
    def lr(self) -> Any:
        if recording.get() is None:
            return self._lr
        return effect(getattr, example=self._lr)(self, "lr")

    @lr.setter
    def lr(self, lr: Any) -> None:
        if recording.get() is not None:
            refuse("an optimizer that is made, or given a new lr, in the function. Do it outside")
        self._lr = lr


class ModelState:
    """A dict for each parameter, and one number for the whole model, such as its count of steps.

    Both live as long as the parameters do. A checkpoint has the number in each parameter's dict,
    under `key`.
    """

    __slots__ = ("by_parameter", "first", "key", "latest", "waiting")  # so that `jit` ignores them

    def __init__(self, key: str, first: float | None, waiting: Any = None) -> None:
        self.key, self.first = key, first
        self.by_parameter: WeakKeyDictionary[Any, tuple[Variable, Variable]] = WeakKeyDictionary()
        # For the model that was used last: its names and parameters, and what `of` returned.
        self.latest: tuple[list[Any], Variable, dict[str, Variable]] | None = None
        self.waiting: dict[str, dict[str, Any]] = waiting or {}  # from a checkpoint, not yet used

    def of(self, parameters: Mapping[str, Any]) -> tuple[Variable, dict[str, Variable]]:
        """The variable for the model's number, and that for each parameter's dict by name."""
        identity = [*parameters, *map(ref, parameters.values())]
        if self.latest is None or self.latest[0] != identity:
            known = (self.by_parameter[p][0] for p in parameters.values() if p in self.by_parameter)
            saved = [state[self.key] for state in self.waiting.values()]
            number = next(known, None) or Variable(max(saved, default=self.first), f"{self.key}s")
            for name, parameter in parameters.items():
                entries = self.waiting.get(name, {}).items()
                state = {key.removeprefix("."): value for key, value in entries if key != self.key}
                self.by_parameter.setdefault(parameter, (number, Variable(state, f"{name} state")))
            states = {name: self.by_parameter[p][1] for name, p in parameters.items()}
            self.latest, self.waiting = (identity, number, states), {}
        return self.latest[1:]

    def to_saved(self) -> dict[str, Any]:
        """The latest model's dicts. If `update` uses the name `key` too, its entry gets a dot."""
        if self.latest is None:
            return self.waiting
        _, number, states = self.latest
        return {
            name: {"." * (key == self.key) + key: value for key, value in state.stored.items()}
            | {self.key: number.stored}
            for name, state in states.items()
        }

    def restored(self, saved: dict[str, Any]) -> ModelState:
        return ModelState(self.key, self.first, {k: v for k, v in saved.items() if self.key in v})

    def __getstate__(self) -> tuple[Any, ...]:
        latest = self.latest and ([], *self.latest[1:])  # weak references cannot be copied
        return self.key, self.first, dict(self.by_parameter), latest, self.waiting

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.key, self.first, by_parameter, self.latest, self.waiting = state
        self.by_parameter = WeakKeyDictionary(by_parameter)


def saved_attributes(owner: Any, names: Any) -> dict[str, Any]:
    """These attributes as a checkpoint keeps them. Functions are left out."""
    names = [*names, "lr"] if isinstance(owner, HasLiveRate) else names
    values = {name: value for name in names if not callable(value := getattr(owner, name))}
    return {name: v.to_saved() if isinstance(v, ModelState) else v for name, v in values.items()}


def restore_attributes(owner: Any, saved: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        old = vars(owner).get(name)
        restore_attribute(
            owner, name, old.restored(value) if isinstance(old, ModelState) else value
        )


def settings_of(owner: Any) -> dict[str, Any]:
    """The arguments of its constructor that an object keeps as plain numbers, flags or text."""
    names = inspect.signature(type(owner).__init__).parameters
    plain = int | float | str | None
    kept = [name for name in names if name in vars(owner) or name == "lr"]
    return {name: v for name in kept if isinstance(v := getattr(owner, name, ...), plain)}
