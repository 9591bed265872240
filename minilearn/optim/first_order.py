"""What the optimizers that follow the gradient share: a step is `apply` of the gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minilearn.checks import Array, NotFiniteError, check_amount
from minilearn.nn.module import Module, checked_arrays
from minilearn.nn.parameter import Parameter
from minilearn.objective.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.state import ParameterState

Rate = float | Callable[[int], float]


class FirstOrder(Optimizer):
    """Subclasses define `update`, the rule for one parameter."""

    def __init__(self, lr: Rate) -> None:
        self.lr = lr if callable(lr) else check_amount("lr", lr)
        self.state = ParameterState()

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        """The parameter's new value and new state. At its first step the state is empty."""
        raise NotImplementedError

    def step(self, objective: Objective) -> float:
        before = objective.vector()
        loss, gradient = objective.slope_at(before)
        self._apply(objective.layout.all, objective.layout.named(gradient))
        if objective.is_penalised and not objective.penalty.is_smooth:
            objective.move_to(objective.penalty.project(before, objective.vector()))
        return loss

    def apply(self, model: Module, gradient: Mapping[str, Any]) -> None:
        """Move the parameters that `gradient` names. After an error, nothing has changed."""
        parameters = model.named_parameters()
        gradient = checked_arrays(parameters, gradient, "gradient")
        self._apply(parameters, {n: g for n, g in gradient.items() if not parameters[n].frozen})

    @np.errstate(all="ignore")
    def _apply(self, parameters: Mapping[str, Parameter], gradient: Mapping[str, Array]) -> None:
        states = self.state.of(parameters)
        step = max((state.get("step", 0) for state in states.values()), default=0)  # the model's
        lr = check_amount(f"lr({step})", self.lr(step)) if callable(self.lr) else self.lr
        updates = {
            n: self.update(parameters[n].array, g, states[n], lr) for n, g in gradient.items()
        }
        if not all(np.isfinite(value).all() for value, _ in updates.values()):
            raise NotFiniteError("The step would make a parameter NaN or infinite.")
        for name, (value, state) in updates.items():
            parameters[name].array = np.asarray(value)
            states[name].update(state, step=step + 1)


def check_fraction(name: str, value: float) -> float:
    if check_amount(name, value) >= 1:
        raise ValueError(f"{name} must be below 1, not {value!r}. A usual choice is 0.9.")
    return float(value)
