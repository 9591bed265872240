"""What the optimizers that follow the gradient share: a step is `apply` of the gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minilearn.engine.checks import (
    Array,
    NotFiniteError,
    check_amount,
    check_instance,
    is_finite,
    listing,
)
from minilearn.engine.inputs import as_numbers
from minilearn.module import Module, checked_arrays
from minilearn.nn.parameter import Parameter
from minilearn.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.state import ParameterState

Rate = float | Callable[[int], float]
NORM_GUARD = 1e-6  # PyTorch adds this to the norm when it clips, so we do, to get its numbers


class FirstOrder(Optimizer):
    """Subclasses define `update`, the rule for one parameter."""

    is_proximal = True

    def __init__(self, lr: Rate, max_norm: float | None) -> None:
        if isinstance(lr, Mapping):
            raise TypeError(
                f"An optimizer takes no parameters here. Write {type(self).__name__}(lr=0.01), and "
                "give the model to Trainer or to apply."
            )
        self.lr = lr if callable(lr) else check_amount("lr", lr)
        self.max_norm = None if max_norm is None else check_amount("max_norm", max_norm)
        self.state = ParameterState()

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        """The parameter's new value and new state. At its first step the state is empty."""
        raise NotImplementedError

    def step(self, objective: Objective) -> float:
        loss, gradient = objective.value_and_gradient()
        layout = objective.layout
        has_kinks = objective.is_penalised and not objective.penalty.is_smooth
        before = layout.read() if has_kinks else None
        self._apply(layout.all, gradient)
        if before is not None:  # under l1, a weight that would change its sign stops at 0
            slope = layout.flat(gradient.values())
            objective.move_to(objective.penalty.proximal_step(before, slope, layout.read()))
        return loss

    def apply(self, model: Module, gradient: Mapping[str, Any]) -> None:
        """Move the parameters that `gradient` names. After an error, nothing has changed."""
        check_instance("model", model, Module, "Sequential(Linear(8, 1), Sigmoid())")
        parameters = model.named_parameters()
        gradient = checked_arrays(parameters, _by_name(gradient), "gradient")
        self._apply(parameters, {n: g for n, g in gradient.items() if not parameters[n].frozen})

    @np.errstate(all="ignore")
    def _apply(self, parameters: Mapping[str, Parameter], gradient: Mapping[str, Array]) -> None:
        if self.max_norm is not None:
            gradient = clip_gradient(gradient, self.max_norm)
        states = self.state.of(parameters)
        step = max([state.get("step", 0) for state in states.values()], default=0)  # the model's
        lr, updates = self._rate(step), []
        for name, own in gradient.items():
            value, state = self.update(parameters[name].array, own, states[name], lr)
            if not is_finite(value):
                raise NotFiniteError("The step would make a parameter NaN or infinite.")
            updates.append((name, value, state))
        for name, value, state in updates:
            parameters[name].array = np.asarray(value)
            states[name].update(state, step=step + 1)

    def _rate(self, step: int) -> float:
        if callable(self.lr):
            return check_amount(f"lr({step})", self.lr(step))
        return check_amount("lr", self.lr)


def clip_gradient(gradient: Mapping[str, Any], max_norm: float) -> dict[str, Array]:
    """The gradient, scaled down if need be, so that its norm over all names is within `max_norm`.

    >>> clip_gradient({"weight": [30.0, 40.0]}, max_norm=5.0)["weight"].round(3)
    array([3., 4.])
    """
    check_amount("max_norm", max_norm)
    arrays = {name: as_numbers(values, name) for name, values in _by_name(gradient).items()}
    if bad := [name for name, array in arrays.items() if not is_finite(array)]:
        raise NotFiniteError(f"The gradient of {listing(bad)} holds NaN or infinity.")
    # In units of the largest entry, no square overflows.
    unit = max((np.abs(array).max(initial=0) for array in arrays.values()), default=0) or 1
    norm = unit * math.sqrt(sum(np.square(array / unit).sum() for array in arrays.values()))
    scale = max_norm / (norm + NORM_GUARD) if norm else 1.0
    return {name: min(scale, 1.0) * array for name, array in arrays.items()}


def _by_name(gradient: Any) -> Mapping[str, Any]:
    if not isinstance(gradient, Mapping):
        raise TypeError(
            f"The gradient must be a dict of arrays by parameter name, not a "
            f"{type(gradient).__name__}. Write value, gradient = value_and_gradient(f, model)."
        )
    return gradient
