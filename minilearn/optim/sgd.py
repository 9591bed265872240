"""Gradient descent, by PyTorch's update rule."""

from __future__ import annotations

from typing import Any

from minilearn.engine.checks import Array, check_fraction
from minilearn.optim.first_order import FirstOrder, Rate


class SGD(FirstOrder):
    """Gradient descent, on whatever rows the objective holds.

        velocity = momentum * velocity + gradient
        parameters -= lr * (gradient + momentum * velocity if nesterov else velocity)

    `lr` is a number, or a function of the step counted from 0: `SGD(lambda t: 1 / (10 + t))`.
    With `max_norm`, the gradient first goes through `clip_gradient`.

    >>> from minilearn import Linear
    >>> model = Linear(1)
    >>> SGD(lr=0.1).apply(model, {"bias": [2.0]})
    >>> model.bias.value
    array([-0.2])
    """

    checkpoint_keys = ("lr", "max_norm", "momentum", "nesterov", "state")

    def __init__(
        self, lr: Rate, momentum: float = 0, nesterov: bool = False, max_norm: float | None = None
    ) -> None:
        super().__init__(lr, max_norm)
        self.momentum = check_fraction("momentum", momentum, usual=0.9)
        if nesterov and not momentum:
            raise ValueError("nesterov needs momentum: SGD(lr, momentum=0.9, nesterov=True).")
        self.nesterov = nesterov

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        if not self.momentum:
            return -lr * gradient + value, {}  # in this order NumPy reuses the temporary array
        velocity = self.momentum * state.get("velocity", 0.0) + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return -lr * direction + value, {"velocity": velocity}
