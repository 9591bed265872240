"""Adam, by PyTorch's update rule."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.checks import Array, NotFiniteError, check_amount
from minilearn.optim.first_order import FirstOrder, Rate, check_fraction


class Adam(FirstOrder):
    """Gradient descent with a step size for each parameter.

    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient²
    parameters -= lr * mean / (1 - beta1^t) / (sqrt(square / (1 - beta2^t)) + eps)
    """

    def __init__(
        self, lr: Rate = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        super().__init__(lr)
        self.beta1, self.beta2 = check_fraction("beta1", beta1), check_fraction("beta2", beta2)
        self.eps = check_amount("eps", eps)

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        t = state.get("t", 0) + 1
        mean = self.beta1 * state.get("mean", 0.0) + (1 - self.beta1) * gradient
        square = self.beta2 * state.get("square", 0.0) + (1 - self.beta2) * gradient**2
        if not np.isfinite(square).all():
            raise NotFiniteError("The square of the gradient overflows.")
        size = np.sqrt(square / (1 - self.beta2**t)) + self.eps
        return value - lr / (1 - self.beta1**t) * mean / size, {
            "t": t,
            "mean": mean,
            "square": square,
        }
