"""Optimizers. Each one's `step` changes the model's parameters so as to lower an `Objective`.

This file has hill climbing and gradient descent. `Adam` is in adam.py, and `Newton` in solvers/.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from minilearn import refusals
from minilearn.engine.checks import (
    Array,
    Seed,
    as_call,
    check_amount,
    check_fraction,
    check_instance,
    is_built_in,
)
from minilearn.engine.layout import layout_of
from minilearn.engine.primitives import clipping_factor
from minilearn.engine.state import HasLiveRate, ModelState, restore_attributes, saved_attributes
from minilearn.engine.tracing import effect, named
from minilearn.module import Module, Parameter
from minilearn.objective import Gradient, Objective

Rate = float | Callable[[int], float]  # a learning rate, or a schedule: a function of the step
State = dict[str, Any]  # what an optimizer remembers about one parameter


class Optimizer:
    """Subclass this and define `step`.

    >>> class SignDescent(Optimizer):
    ...     def step(self, objective):
    ...         loss, gradient = objective.slope_at(objective.vector())
    ...         objective.move_to(objective.vector() - 0.01 * np.sign(gradient))
    ...         return loss
    """

    stop_reason: str | None = None  # set it in `step` to end a fit
    tried: tuple[Array, float] | None = None  # the last candidate vector and its loss, for plots
    patience = 2  # for how many epochs the loss must stay within `tol` to count as converged
    is_proximal = False  # whether it stops weights at exactly 0 under `l1`
    checkpoint_keys: tuple[str, ...] = ()  # the attributes that a built-in one saves

    def step(self, objective: Objective) -> float:
        """Update the model in place, and return the last loss that was measured for it."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, objective).")

    def release(self) -> None:
        """Called when a fit ends. Drop any reference to the objective, to free its data."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint keeps. For a class of your own, every attribute but functions."""
        return saved_attributes(self, self.checkpoint_keys if is_built_in(self) else vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        restore_attributes(self, state)

    def __repr__(self) -> str:
        return as_call(self)


class RandomPerturbation(Optimizer):
    """Hill climbing: add noise to the parameters, and keep the result only if it scores better.

    A number for `scale` fixes the size of the noise. By default the size grows after a success and
    shrinks after a failure, so that about one step in five succeeds (Rechenberg's one-fifth rule).

    >>> from minilearn import Linear, Sequential, Sigmoid, Trainer, ZeroOneLoss
    >>> model = Sequential(Linear(1, rng=0), Sigmoid())
    >>> trainer = Trainer(model, ZeroOneLoss(), RandomPerturbation(rng=0))
    >>> trainer.fit([-2, -1, 1, 2], [1, 1, 0, 0])[-1]
    {'epoch': 100, 'loss': 0.0}
    """

    patience = 100  # most steps are rejected, so a few epochs without a change mean nothing
    checkpoint_keys = ("scale", "rng", "state")

    def __init__(self, scale: float | None = None, rng: Seed = None) -> None:
        self.scale = None if scale is None else check_amount("scale", scale)
        self.seed, self.rng = rng, np.random.default_rng(rng)
        self.state = ModelState("width", first=None)  # the adapted size of the noise

    def step(self, objective: Objective) -> float:
        objective, layout = objective.in_training(), objective.layout
        refusals.check_trainable(layout.trainable)
        noise_size, _ = self.state.of(layout.parameters)  # a variable that is kept for this model
        if noise_size.read() is None:  # a new model gets the same noise as the first
            self.rng = np.random.default_rng(self.seed)
            noise_size.store(0.1)
        scale = noise_size.read() if self.scale is None else self.scale

        best = layout.read()
        best_loss = objective.value_at(best)  # measured afresh, since the batch may be another
        candidate = best + scale * self.rng.standard_normal(best.size)
        if objective.is_penalised:
            candidate = objective.penalty.project(best, candidate)  # under l1, stop at 0
        loss = objective.value_at(candidate)
        self.tried = candidate, loss

        if loss < best_loss or (math.isnan(best_loss) and math.isfinite(loss)):
            objective.move_to(candidate)
            noise_size.store(scale * 1.4)
            return loss
        if loss == best_loss:  # a plateau, so the next noise is half as large as the parameters
            noise_size.store(math.sqrt(np.square(best).sum() / best.size) / 2 or 2 * scale)
        else:
            noise_size.store(scale * 1.4**-0.25)  # four failures undo one success
        return best_loss


class GradientOptimizer(Optimizer, HasLiveRate):
    """Subclass this and define `update`, the rule for one parameter.

    `lr` is a number, or a function of the step counted from 0. With `max_norm`, the gradient first
    goes through `clip_gradient`.

    >>> class RMSprop(GradientOptimizer):
    ...     def update(self, value, gradient, state, lr):
    ...         square = 0.99 * state.get("square", 0.0) + 0.01 * gradient**2
    ...         return value - lr * gradient / (np.sqrt(square) + 1e-8), {"square": square}
    """

    is_proximal = True
    lr_factor = 1.0  # multiplies the rate. ReduceLROnPlateau lowers it during a fit.
    static_graph: ClassVar[bool] = False  # True lets the trainer compile it, as for a module

    def __init__(self, lr: Rate, max_norm: float | None = None) -> None:
        self.lr = lr if callable(lr) else check_amount("lr", lr)
        self.max_norm = None if max_norm is None else check_amount("max_norm", max_norm)
        self.state = ModelState("step", first=0)  # the count of steps, and each parameter's State

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        refusals.check_no_parameters(cls, args)  # PyTorch's optimizers take them first
        return super().__new__(cls)

    def update(self, value: Array, gradient: Array, state: State, lr: float) -> tuple[Array, State]:
        """The parameter's new value and new state. At its first step, the state is empty."""
        raise NotImplementedError(f"{type(self).__name__} must define update.")

    def step(self, objective: Objective) -> float:
        loss, gradient = objective.value_and_gradient()
        has_kinks = objective.is_penalised and not objective.penalty.is_smooth
        before = objective.vector() if has_kinks else None
        self.apply(objective.model, gradient)
        if before is not None:  # under l1, a weight that would change its sign stops at 0
            slope = objective.layout.flat(gradient.values())
            objective.move_to(objective.penalty.proximal_step(before, slope, objective.vector()))
        return loss

    @np.errstate(all="ignore")  # an overflow is reported as an error below
    def apply(self, model: Module, gradient: Mapping[str, Any]) -> None:
        """Update the parameters that `gradient` names. After an error, nothing has changed."""
        check_instance("model", model, Module, "Sequential(Linear(8, 1), Sigmoid())")
        parameters = layout_of(model).parameters
        gradient = refusals.checked_gradient(self, parameters, gradient)  # drops frozen names
        if self.max_norm is not None:
            gradient = clip_gradient(gradient, self.max_norm)
        # Variables that are kept for this model: its count of steps, and each parameter's State.
        steps, states = self.state.of(parameters)
        lr = self.rate(steps.read())

        updates = {}
        for name in gradient:
            value, state = self.decayed(parameters[name], lr), dict(states[name].read())
            update = self.update(value, gradient[name], state, lr)
            updates[name] = refusals.checked_update(name, parameters[name], gradient[name], update)

        for name, (value, state) in updates.items():  # all are finite, so store them
            parameters[name].store(value)
            states[name].store(state)
        steps.store(steps.read() + 1)

    def rate(self, step: int) -> float:
        """The learning rate of this step."""
        return self.lr_factor * named(learning_rate(self, step), "lr")  # its name in jit's source

    def decayed(self, parameter: Parameter, lr: float) -> Array:
        """The value that `update` starts from. Only `AdamW` changes it."""
        return parameter.value


class SGD(GradientOptimizer):
    """Gradient descent, `value - lr * gradient`, with PyTorch's rules for momentum.

    >>> from minilearn import Linear
    >>> model = Linear(1)
    >>> SGD(lr=0.1).apply(model, {"bias": [2.0]})
    >>> model.bias.value
    array([-0.2])
    """

    static_graph = True
    checkpoint_keys = ("max_norm", "momentum", "nesterov", "state")

    def __init__(
        self, lr: Rate, momentum: float = 0, nesterov: bool = False, max_norm: float | None = None
    ) -> None:
        super().__init__(lr, max_norm)
        self.momentum = check_fraction("momentum", momentum, usual=0.9)
        if nesterov and not momentum:
            raise ValueError("nesterov needs momentum: SGD(lr, momentum=0.9, nesterov=True).")
        self.nesterov = nesterov

    def update(self, value: Array, gradient: Array, state: State, lr: float) -> tuple[Array, State]:
        if not self.momentum:
            return value - lr * gradient, state
        velocity = self.momentum * state.get("velocity", 0.0) + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - lr * direction, {"velocity": velocity}


@partial(effect, example=0.5)  # jit calls this at every step, and uses 0.5 while it records
def learning_rate(optimizer: GradientOptimizer, step: int) -> float:
    rate = lr(step) if callable(lr := optimizer.lr) else lr
    return rate if type(rate) is float and 0 <= rate < math.inf else check_amount("lr", rate)


def clip_gradient(gradient: Mapping[str, Any], max_norm: float) -> Gradient:
    """The gradient, scaled down if need be, so that its norm over all names is within `max_norm`.

    >>> clip_gradient({"weight": [30.0, 40.0]}, max_norm=5.0)["weight"].round(3)
    array([3., 4.])
    """
    arrays = refusals.gradient_arrays(gradient)
    factor = clipping_factor(max_norm, tuple(arrays), *arrays.values())
    return {name: factor * array for name, array in arrays.items()}
