"""Adam, by PyTorch's update rule."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError, check_amount, check_fraction, is_finite
from minilearn.optim.first_order import FirstOrder, Rate


class Adam(FirstOrder):
    """Gradient descent with a step size for each parameter.

        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * gradient²
        parameters -= lr * mean / (1 - beta1^t) / (sqrt(square / (1 - beta2^t)) + eps)

    `t` counts each parameter's own steps. `lr` and `max_norm` are as for `SGD`.

    >>> from minilearn import Linear
    >>> model = Linear(1)
    >>> Adam(lr=0.1).apply(model, {"bias": [500.0]})
    >>> model.bias.value
    array([-0.1])
    """

    checkpoint_keys: ClassVar[tuple[str, ...]] = (
        "lr",
        "max_norm",
        "beta1",
        "beta2",
        "eps",
        "state",
    )

    def __init__(
        self,
        lr: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(lr, max_norm)
        self.beta1 = check_fraction("beta1", beta1, usual=0.9)
        self.beta2 = check_fraction("beta2", beta2, usual=0.999)
        self.eps = check_amount("eps", eps)

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        t = state.get("t", 0) + 1
        mean = self.beta1 * state.get("mean", 0.0) + (1 - self.beta1) * gradient
        square = self.beta2 * state.get("square", 0.0) + (1 - self.beta2) * gradient**2
        if not is_finite(square):
            raise NotFiniteError("The square of the gradient overflows.")
        size = np.sqrt(square / (1 - self.beta2**t)) + self.eps
        state = {"t": t, "mean": mean, "square": square}
        return value - lr / (1 - self.beta1**t) * mean / size, state


class AdamW(Adam):
    """`Adam` with decoupled weight decay: first `parameters *= 1 - lr * weight_decay`.

    As in PyTorch, every parameter that moves decays, biases too.

    >>> from minilearn import Linear
    >>> model = Linear(1)
    >>> model.set_parameters({"bias": [1.0]})
    >>> AdamW(lr=0.1, weight_decay=0.5).apply(model, {"bias": [0.0]})
    >>> model.bias.value
    array([0.95])
    """

    checkpoint_keys = (*Adam.checkpoint_keys, "weight_decay")

    def __init__(
        self,
        lr: Rate = 0.001,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(lr, beta1, beta2, eps, max_norm)
        self.weight_decay = check_amount("weight_decay", weight_decay)

    def update(
        self, value: Array, gradient: Array, state: dict[str, Any], lr: float
    ) -> tuple[Array, dict[str, Any]]:
        return super().update(value * (1 - lr * self.weight_decay), gradient, state, lr)
