"""A forward pass: the values that parameters have during it, and whether it is a training step.

A pass never changes the model. So threads can share a model, an optimizer can try a point without
moving to it, and an error leaves nothing behind.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.tracing import effect, recording

NO_VALUES: Mapping[Any, Any] = MappingProxyType({})
NOT_IN_THE_MODEL = (
    "forward reads a parameter that is not a part of the model, and so would never be trained. "
    "Make its layer in __init__ and keep it as an attribute, or freeze() it."
)


class Variable:
    """Holds something that a training step changes: a parameter, or an optimizer's state.

    While `jit` records, reading and storing are only noted, and compiled code does them later.
    """

    __slots__ = ("__dict__", "__weakref__", "stored")  # `jit` watches __dict__, and not `stored`

    def __init__(self, value: Any, label: str) -> None:
        self.label = label  # its name in compiled code
        self.stored, self.signature = value, signature_of(value)

    def read(self) -> Any:
        """The value that the current forward pass gives it, or else the stored one."""
        if (running := current.get()) is not None:
            if (value := running.values.get(self)) is not None:
                return value
            if running.refusal and not getattr(self, "frozen", True):
                raise TypeError(running.refusal)
        return self.stored if (active := recording.get()) is None else active.read(self)

    def store(self, value: Any) -> None:
        """Replace the value, without a copy."""
        if (running := current.get()) is not None and self in running.values:
            raise TypeError(
                "forward assigns to a parameter's value, which only the optimizer may change. "
                "Use a local variable, or change the parameter in a callback."
            )
        if (active := recording.get()) is None:
            self.stored, self.signature = value, signature_of(value)
        else:
            active.writes[self] = value


def signature_of(value: Any) -> Any:
    """What compiled code takes for granted about a value: its keys, or its shape and type."""
    if type(value) is dict:
        return tuple(value)
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else value.__class__


class Mode(NamedTuple):
    """Whether a pass belongs to a training step, and that step's seed for each random layer.

    With `seeds=None`, a random layer draws a new seed each time that it is called.
    """

    training: bool = False
    seeds: tuple[Any, ...] | None = ()


EVALUATION, TRAINING = Mode(), Mode(training=True)


class Call(NamedTuple):
    """One call of a module during a pass."""

    layer: Any
    input: Any
    output: Any


class ForwardPass:
    """Inside `with`, each parameter's `.value` is the one in `values`, in this thread alone."""

    refusal = ""  # the error for reading any other trainable parameter
    calls: list[Call] | None = None  # set it to a list, and each call of a module is appended
    is_inside_forward = False  # modules get other modules' outputs, and not the user's data

    def __init__(
        self,
        layout: Any = None,
        values: Mapping[Any, Any] = NO_VALUES,
        mode: Mode = EVALUATION,
        first_row: int = 0,
    ) -> None:
        self.layout, self.values, self.mode, self.first_row = layout, values, mode, first_row
        self._draws = itertools.count(1)  # so that a layer that is called twice draws two masks

    def __enter__(self) -> ForwardPass:
        self._token = current.set(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        current.reset(self._token)
        if error and "read-only" in str(error):
            error.add_note("forward must not change its input. Write x = x / 2, not x /= 2.")

    def but(self, **attributes: Any) -> ForwardPass:
        """A pass to enter inside this one, which differs from it only in these attributes."""
        inner = object.__new__(ForwardPass)
        inner.__dict__ = vars(self) | attributes
        return inner

    def next_seed(self, layer: Any) -> tuple[Any, ...]:
        """A random layer's seed. It follows from the step and the rows, whichever thread asks."""
        if self.mode.seeds is None:
            return (draw_seed(layer.rng),)
        for known, seed in zip(self.layout.random_layers, self.mode.seeds):
            if known is layer:
                return seed, self.first_row, next(self._draws)
        raise TypeError(
            f"{layer!r} is not a part of the model, so its random numbers could not be "
            "repeated or saved. Make it in __init__, and keep it as an attribute."
        )


current: ContextVar[ForwardPass | None] = ContextVar("forward pass", default=None)


@partial(effect, example=np.int64(0))
def draw_seed(rng: np.random.Generator) -> np.int64:
    return rng.integers(2**63)


def training_mode() -> ForwardPass:
    """Inside `with training_mode():`, `self.training` is true, so `Dropout` is on.

    >>> from minilearn import Dropout
    >>> with training_mode():
    ...     print(sorted(set(Dropout(0.5, rng=0)(np.ones(20)).tolist())))
    [0.0, 2.0]
    """
    outer = current.get()
    if outer is not None and outer.mode.training:
        return outer.but()
    return (outer or ForwardPass()).but(mode=Mode(training=True, seeds=None))
