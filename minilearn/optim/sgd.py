"""Gradient descent, by PyTorch's update rule."""

from __future__ import annotations

from typing import Any

from minilearn.checks import Array
from minilearn.optim.first_order import FirstOrder, Rate, check_fraction


class SGD(FirstOrder):
    """Gradient descent, on whatever rows the objective holds.

        velocity = momentum * velocity + gradient
        parameters -= lr * (gradient + momentum * velocity if nesterov else velocity)

    `lr` is a number, or a function of the step counted from 0: `SGD(lambda t: 1 / (10 + t))`.
    """

    def __init__(self, lr: Rate, momentum: float = 0, nesterov: bool = False) -> None:
        super().__init__(lr)
        self.momentum = check_fraction("momentum", momentum)
        if nesterov and not momentum:
            raise ValueError("nesterov needs momentum: SGD(lr, momentum=0.9, nesterov=True).")
        self.nesterov = nesterov

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        if not self.momentum:
            return value - lr * gradient, {}
        velocity = self.momentum * state.get("velocity", 0.0) + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - lr * direction, {"velocity": velocity}
