"""The gradient of any function of a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from autograd.tracer import getval, isbox

from minilearn.engine.autodiff import vjp
from minilearn.engine.checks import Array, check_instance
from minilearn.engine.forward import TRAINING, ForwardPass, Mode
from minilearn.module import Module
from minilearn.nn import tree
from minilearn.nn.parameter import Parameter

INDEPENDENT = (
    "The function's value does not depend on the model, so its gradient is 0. Call the model that "
    "the function is given, as in lambda m: loss(m(x), y)."
)


def value_and_gradient(
    function: Callable[[Any], Any], model: Module
) -> tuple[float, dict[str, Array]]:
    """`function(model)`, which is one number, and its gradient for each trainable parameter.

    >>> from minilearn import Linear
    >>> model = Linear(1, bias=False)
    >>> model.set_parameters({"weight": [[3.0]]})
    >>> value_and_gradient(lambda m: m([[2.0]]).sum() ** 2, model)
    (36.0, {'weight': array([[24.]])})
    """
    check_instance("model", model, Module, "Sequential(Linear(8, 1), Sigmoid())")
    trainable = {name: p for name, p in model.named_parameters().items() if not p.frozen}
    mode = training_mode(tree.modules(model).values())

    def of_arrays(arrays: list[Any]) -> Any:
        result = call_with(function, model, dict(zip(trainable.values(), arrays)), mode)
        if trainable and not isbox(result):
            warnings.warn(INDEPENDENT, stacklevel=4)
        return result

    value, backward = vjp(of_arrays, [parameter.array for parameter in trainable.values()])
    if np.size(getval(value)) != 1:
        raise ValueError(
            f"The function returned shape {np.shape(value)}, but a gradient is that of one number. "
            "Return the mean or the sum, with autograd.numpy."
        )
    return float(np.reshape(value, ())), by_name(trainable, backward(np.ones(np.shape(value))))


def call_with(
    function: Callable[[Any], Any], model: Module, values: Mapping[Parameter, Any], mode: Mode
) -> Any:
    """`function(model)`, in which the parameters have these values."""
    with ForwardPass(model, values, mode) as running:
        running.takes_data = True
        return function(model)


def training_mode(modules: Iterable[Module]) -> Mode:
    """That of one step. Each random layer draws one seed, for all the step's passes."""
    if not modules:
        return TRAINING
    random: dict[int, Any] = {id(module): module for module in modules if module.is_random}
    return Mode(True, tuple((layer, int(layer.rng.integers(2**63))) for layer in random.values()))


def fixed_training_mode(modules: Iterable[Module]) -> Mode:
    """For trials and checks: the same each time, and no generator is used up."""
    return Mode(True, tuple((module, 0) for module in modules if module.is_random))


def by_name(
    parameters: Mapping[str, Parameter], gradients: Iterable[Any], total: float = 1.0
) -> dict[str, Array]:
    """autograd's gradients by name, divided by `total`: new arrays, where two may have been one."""
    named = {}
    for (name, parameter), summed in zip(parameters.items(), gradients):
        named[name] = gradient = np.asarray(summed / total)
        if gradient.shape != parameter.shape:
            raise ValueError(
                f"{name} has shape {parameter.shape}, but its gradient has shape "
                f"{gradient.shape}: a derivative rule does not undo broadcasting. That of "
                "anp.where is one such: broadcast its branches first, as in b + 0 * x."
            )
    return named
