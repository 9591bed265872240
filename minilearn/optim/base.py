"""What every optimizer is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from minilearn.engine.checks import Array, as_call, is_built_in, restore_attribute
from minilearn.objective import Objective
from minilearn.optim.state import State


class Optimizer:
    """Subclass this and define `step`.

    >>> class SignDescent(Optimizer):
    ...     def step(self, objective):
    ...         loss, gradient = objective.slope_at(objective.vector())
    ...         objective.move_to(objective.vector() - 0.01 * np.sign(gradient))
    ...         return loss
    """

    stop_reason: str | None = None  # set it in `step` to end a fit
    tried: tuple[Array, float] | None = None  # the last candidate vector and its loss, if any
    patience = 2  # for how many epochs the loss must stay within `tol` to count as converged
    is_proximal = False  # under `l1` it stops weights at exactly 0
    checkpoint_keys: ClassVar[tuple[str, ...]] = ()  # a built-in one's, as in docs/saving.md

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls):
            cls.step = _in_training(cls.step)  # type: ignore[method-assign]

    def step(self, objective: Objective) -> float:
        """Update the model in place, and return the last loss measured for it."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, objective).")

    def release(self) -> None:
        """A fit has ended: let go of its objective, so that the rows can be freed."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint keeps. Of a class of your own, every attribute but functions."""
        keys = self.checkpoint_keys if self.checkpoint_keys and is_built_in(self) else vars(self)
        own = {key: value for key in keys if not callable(value := getattr(self, key))}
        return {name: v.to_saved() if isinstance(v, State) else v for name, v in own.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        for name, value in state.items():
            if isinstance(own := vars(self).get(name), State):
                own.restore(value)
            else:
                restore_attribute(self, name, value)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that are kept as plain numbers, flags or text."""
        names = inspect.signature(type(self).__init__).parameters
        plain = int | float | str | None
        return {k: v for k, v in vars(self).items() if k in names and isinstance(v, plain)}

    def __repr__(self) -> str:
        return as_call(self)


def _in_training(step: Callable[..., Any]) -> Any:
    """Whoever wrote `step`, and whoever calls it, the model's `training` is True inside it."""

    @functools.wraps(step)
    def wrapped(self: Optimizer, objective: Objective, *more: Any, **options: Any) -> Any:
        return objective.in_training(step, self, objective, *more, **options)

    return wrapped
