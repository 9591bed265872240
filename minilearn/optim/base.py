"""What every optimizer is."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from minilearn.arrays import Array
from minilearn.objective.objective import Objective


class Optimizer:
    """Subclass this and define `step`."""

    stop_reason: str | None = None  # set it in `step` to end a fit
    tried: tuple[Array, float] | None = None  # the last candidate vector and its loss, if any
    patience = 2  # for how many epochs the loss must stay within `tol` to count as converged
    _trained: Any = None

    def step(self, objective: Objective) -> float:
        """Update the model in place, and return the last loss measured for it."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, objective).")

    def is_new(self, objective: Objective) -> bool:
        """Whether the trainable parameters are other ones than at the last call."""
        layout = objective.layout
        before, self._trained = self._trained, (layout.names, layout.shapes)
        return before != self._trained

    def release(self) -> None:
        """A fit has ended: let go of its objective, so that the rows can be freed."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint keeps: by default every attribute but functions."""
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        for name, value in state.items():
            if isinstance(own := vars(self).get(name), np.random.Generator):
                own.bit_generator.state = value.bit_generator.state  # in place: it may be shared
            else:
                setattr(self, name, value)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that are kept as plain numbers, flags or text."""
        names = inspect.signature(type(self).__init__).parameters
        plain = int | float | str | None
        return {k: v for k, v in vars(self).items() if k in names and isinstance(v, plain)}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"
