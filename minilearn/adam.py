"""`Adam` and `AdamW`: gradient descent with a learning rate for each entry."""

from __future__ import annotations

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError, check_amount, check_fraction, is_finite
from minilearn.engine.tracing import effect
from minilearn.module import Parameter
from minilearn.optimizers import GradientOptimizer, Rate, State


class Adam(GradientOptimizer):
    """Gradient descent that scales each entry's step by the usual size of its gradient.

    >>> from minilearn import Linear
    >>> model = Linear(1)
    >>> Adam(lr=0.1).apply(model, {"bias": [500.0]})
    >>> model.bias.value
    array([-0.1])
    """

    static_graph = True
    checkpoint_keys: tuple[str, ...] = ("lr", "max_norm", "beta1", "beta2", "eps", "state")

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

    def update(self, value: Array, gradient: Array, state: State, lr: float) -> tuple[Array, State]:
        t = state.get("t", 0) + 1
        mean = self.beta1 * state.get("mean", 0.0) + (1 - self.beta1) * gradient
        square = self.beta2 * state.get("square", 0.0) + (1 - self.beta2) * gradient**2
        _check_square(square)
        # Both averages start at 0. Dividing by 1 - beta**t removes that bias.
        size = np.sqrt(square / (1 - self.beta2**t)) + self.eps
        step = lr / (1 - self.beta1**t) * mean / size
        return value - step, {"t": t, "mean": mean, "square": square}


class AdamW(Adam):
    """`Adam` with decoupled weight decay: each step first multiplies by `1 - lr * weight_decay`.

    As in PyTorch, biases decay too. `Parameter(value, penalty=0)` spares a parameter.

    >>> from minilearn import Linear
    >>> model = Linear(1)
    >>> model.set_parameters({"bias": [1.0]})
    >>> AdamW(lr=0.1, weight_decay=0.5).apply(model, {"bias": [0.0]})
    >>> model.bias.value
    array([0.95])
    """

    static_graph = True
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

    def decayed(self, parameter: Parameter, lr: float) -> Array:
        penalty = 1.0 if parameter.penalty is None else np.array(parameter.penalty, parameter.dtype)
        return parameter.value * (1 - lr * self.weight_decay * penalty)


@effect
def _check_square(square: Array) -> None:
    if not is_finite(square) and not np.isnan(square).any():  # `apply` reports a NaN
        raise NotFiniteError("The square of the gradient overflows.")
