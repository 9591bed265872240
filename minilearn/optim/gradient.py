"""Optimizers that follow the gradient, by PyTorch's update rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilearn.arrays import NotFiniteError, check_amount
from minilearn.objective.objective import Objective
from minilearn.optim.base import Optimizer

Rate = float | Callable[[int], float]


def _rate(lr: Rate, step: int) -> float:
    return check_amount(f"lr({step})", lr(step)) if callable(lr) else lr


def _fraction(name: str, value: float) -> float:
    if check_amount(name, value) >= 1:
        raise ValueError(f"{name} must be below 1, not {value!r}. A usual choice is 0.9.")
    return float(value)


class SGD(Optimizer):
    """Gradient descent, on whatever rows the objective holds.

        velocity = momentum * velocity + gradient
        parameters -= lr * (gradient + momentum * velocity if nesterov else velocity)

    `lr` is a number, or a function of the step counted from 0: `SGD(lambda t: 1 / (10 + t))`.
    """

    def __init__(self, lr: Rate, momentum: float = 0, nesterov: bool = False) -> None:
        self.lr = lr if callable(lr) else check_amount("lr", lr)
        self.momentum = _fraction("momentum", momentum)
        if nesterov and not momentum:
            raise ValueError("nesterov needs momentum: SGD(lr, momentum=0.9, nesterov=True).")
        self.nesterov = nesterov
        self.steps = 0
        self.velocity: Any = 0.0

    @np.errstate(all="ignore")  # move_to refuses what overflows
    def step(self, objective: Objective) -> float:
        if self.is_new(objective):
            self.velocity = 0.0
        vector = objective.vector()
        loss, gradient = objective.slope_at(vector)
        velocity = self.momentum * self.velocity + gradient if self.momentum else gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        objective.move_to(vector - _rate(self.lr, self.steps) * direction)
        self.velocity, self.steps = velocity, self.steps + 1
        return loss


class Adam(Optimizer):
    """Gradient descent with a step size for each parameter.

    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient²
    parameters -= lr * mean / (1 - beta1^t) / (sqrt(square / (1 - beta2^t)) + eps)
    """

    def __init__(
        self, lr: Rate = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        self.lr = lr if callable(lr) else check_amount("lr", lr)
        self.beta1, self.beta2 = _fraction("beta1", beta1), _fraction("beta2", beta2)
        self.eps = check_amount("eps", eps)
        self.steps = 0
        self.averages: tuple[int, Any, Any] = (0, 0.0, 0.0)

    @np.errstate(all="ignore")
    def step(self, objective: Objective) -> float:
        if self.is_new(objective):
            self.averages = (0, 0.0, 0.0)
        vector = objective.vector()
        loss, gradient = objective.slope_at(vector)
        t, mean, square = self.averages
        t += 1
        mean = self.beta1 * mean + (1 - self.beta1) * gradient
        square = self.beta2 * square + (1 - self.beta2) * gradient**2
        if not np.isfinite(square).all():
            raise NotFiniteError("The square of the gradient overflows.")
        size = np.sqrt(square / (1 - self.beta2**t)) + self.eps
        objective.move_to(vector - _rate(self.lr, self.steps) / (1 - self.beta1**t) * mean / size)
        self.averages, self.steps = (t, mean, square), self.steps + 1
        return loss
