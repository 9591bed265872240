"""Objectives, models and their layers as functions to check. Only this file knows the core."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from minilearn.engine.checks import Array, is_built_in
from minilearn.engine.forward import EVALUATION, ForwardPass
from minilearn.engine.layout import layout_of
from minilearn.engine.links import Output, output_of
from minilearn.gradcheck import functions
from minilearn.gradcheck.functions import AUTOGRAD, REFERENCE, FunctionUnderTest, flatten
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.layers import Linear, Sequential
from minilearn.module import Module
from minilearn.objective import Objective
from minilearn.solvers import hessian_product

SAME_VALUE = 1e-12  # the relative difference within which a loss is the textbook's
SAMPLE_ROWS = 128  # on which each layer is checked by itself
MOST_CALLS = 3  # of a layer that is called again and again, only the first are checked


def of_model(subject: Any, reference: Any, model: Module) -> FunctionUnderTest:
    """Adapt an `Objective` or a function of a model. The reference takes all the parameters."""
    if not (arrays := _trainable(model)):
        raise ValueError("The model has nothing to check. Add a parameter, or call unfreeze().")
    if isinstance(subject, Objective):
        tested = _of_objective(_repeatable(subject), needs_reference=not reference)
    else:
        tested = functions.of_function(_of_arrays(subject, model), None, arrays)

    def by_hand(v: Array) -> Any:
        parameters = {name: array.astype(float) for name, array in model.parameters().items()}
        return functions.by_name(reference(parameters | tested.named(v)), arrays, parameters)

    if reference:
        tested.sources[REFERENCE] = by_hand
    return tested


def _trainable(model: Module) -> dict[str, Array]:
    """The arrays whose gradients are checked, by name."""
    return {name: p.value for name, p in model.named_parameters().items() if not p.frozen}


def _in_float64(model: Module) -> Module:
    """The model itself, or a copy if it is float32, which is too coarse for finite differences."""
    return model if layout_of(model).dtype == float else copy.deepcopy(model).astype("float64")


def _of_arrays(function: Callable[[Any], Any], model: Module, takes_data: bool = True) -> Any:
    """A function of a model as a function of its trainable arrays, with fixed `Dropout` masks."""
    layout, original = layout_of(_in_float64(model)), layout_of(model)
    untaught = [module for module in original.modules.values() if "columns" not in vars(module)]

    def call(arrays: dict[str, Any]) -> Any:
        # The function may call the original model too, and not only the one that it is given.
        values = {m.parameters[name]: arrays[name] for m in (layout, original) for name in arrays}
        try:
            with ForwardPass(layout, values, layout.fixed_training_mode()) as running:
                running.is_inside_forward = not takes_data
                return function(layout.model)
        finally:  # a pass in training mode teaches a module the names of a frame's columns
            for module in untaught:
                vars(module).pop("columns", None)

    return call


def _repeatable(objective: Objective) -> Objective:
    """The objective in float64, traced afresh in each call and with fixed `Dropout` masks."""
    mode = EVALUATION if objective.is_noisy else objective.layout.fixed_training_mode()
    return objective.replace(
        model=_in_float64(objective.model), mode=mode, memo=None, compiled=None
    )


def _of_objective(objective: Objective, needs_reference: bool) -> FunctionUnderTest:
    def value(v: Array, watch: Callable[[Array], Array] | None = None) -> float:
        if watch is None:
            return objective.value_at(v)
        loss = copy.copy(objective.loss)
        vars(loss)["forward"] = lambda p, y: np.asarray(objective.loss.forward(watch(p), y))
        return objective.replace(loss=loss).value_at(v)

    rows = objective.rows
    tested = FunctionUnderTest(
        _trainable(objective.model),
        value,
        hessian_product=lambda v, u: hessian_product(objective, v, u[:, None])[:, 0],
        counts={"the number of rows": rows.shape[0], "the total weight": rows.total},
        l2=objective.l2,
        penalty_gradient=lambda v: objective.penalty.add_gradient(v, 0 * v),
    )
    tested.sources[AUTOGRAD] = lambda v: tested.named(objective.slope_at(v)[1])
    if needs_reference:
        _add_logistic_reference(objective, tested)
    return tested


def _add_logistic_reference(objective: Objective, tested: FunctionUnderTest) -> None:
    """Make `logistic_gradients` the reference, if the objective's values are the textbook's.

    Values decide, not classes, so class weights or a subclass's `forward` rule the reference out.
    """
    model, total = objective.model, objective.rows.total
    modules = layout_of(model).modules.values()
    linear = [m for m in modules if isinstance(m, Linear) and _trainable(m)]
    if len(linear) != 1 or len(_trainable(linear[0])) != len(tested.arrays):
        return
    (layer,), layers = linear, model.layers if isinstance(model, Sequential) else ()
    front = layers[: layers.index(layer)] if layer in layers else ()

    def textbook(v: Array) -> tuple[float, Array]:
        arrays = layer.parameters() | dict(zip(_trainable(layer), tested.named(v).values()))
        value, *sums = objective.rows.sum(partial(_logistic_sums, front, **arrays))
        named = dict(zip(("weight", "bias"), sums))
        return value / total, flatten(named[name] for name in _trainable(layer)) / total

    unpenalised = objective.with_penalty(None)
    for v in tested.point, tested.near_origin:
        if not math.isclose(textbook(v)[0], unpenalised.value_at(v), rel_tol=SAME_VALUE):
            return
    tested.sources[REFERENCE] = lambda v: tested.named(textbook(v)[1] + tested.penalty_gradient(v))
    tested.notes.append("The reference is logistic_gradients, derived by hand.")


def _logistic_sums(front: Any, block: Any, weight: Array, bias: Any = None) -> tuple[Any, ...]:
    """The weighted sums of the log loss and its gradients, after the fixed layers in `front`."""
    x, y, total = Sequential(*front)(block.x) if front else block.x, block.y, block.weights.sum()
    bias = np.zeros(weight.shape[1]) if bias is None else bias
    if (*x.shape[1:], y.shape[1]) != weight.shape or not total:
        return math.nan if total else 0.0, 0 * weight, 0 * bias
    z = x @ weight + bias
    losses = y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
    dW, db = logistic_gradients(x, y, weight, bias, block.weights)
    return block.weights @ losses.mean(axis=1), total * dW, total * db


def parts_alone(objective: Objective) -> Iterator[tuple[str, FunctionUnderTest]]:
    """Each layer or loss that the user wrote, by name, on the arguments that it gets in a pass.

    A copy of the model records the calls as they return, so inner layers come before outer ones.
    """
    calls: dict[str, list[Any]] = defaultdict(list)

    def record(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        calls[name].append((args, kwargs))
        return result

    objective = _repeatable(objective)
    model, loss = copy.deepcopy((objective.model, objective.loss))
    for name, part in _users_parts(model, loss).items():
        vars(part)["forward"] = partial(record, name, part.forward)
    recorded = objective.replace(model=model, loss=loss, rows=objective.rows.sample(SAMPLE_ROWS))
    with suppress(ValueError):  # the wrong derivative may be NaN
        recorded.slope_at(recorded.vector())
    parts = _users_parts(objective.model, objective.loss)
    for name in calls:
        for call in calls[name][:MOST_CALLS]:
            function, at = _alone(parts[name], call)
            if at:
                yield name, functions.of_function(function, None, at)


def _users_parts(model: Module, loss: Any) -> dict[str, Any]:
    modules = layout_of(model).modules.items()
    parts = {f"layer {name}" if name else "the model's own forward": m for name, m in modules}
    parts["the loss"] = loss
    return {f"{name} ({type(p).__name__})": p for name, p in parts.items() if not is_built_in(p)}


def _alone(part: Any, call: Any) -> tuple[Any, dict[str, Array]]:
    """One call as a function of its traced arguments and parameters, and the point that it was at.

    The function's value is a seeded random sum of all that `forward` returns.
    """
    owner = part if isinstance(part, Module) else Module()
    # Probabilities are varied through their logits, since they may have rounded to 0 or 1.
    boxes = {id(leaf): output_of(leaf) for leaf in _leaves(call) if isbox(leaf)}
    names = {key: f"input {i + 1}" if len(boxes) > 1 else "input" for i, key in enumerate(boxes)}
    at = {f"parameter {name}": array for name, array in _trainable(owner).items()}
    parameters = dict(zip(_trainable(owner), at))

    def function(at: dict[str, Any]) -> Any:
        new = {key: Output(at[name], boxes[key].link).linked() for key, name in names.items()}
        args, kwargs = copy.deepcopy(call, new)  # this memo by id swaps in the new arrays
        run = _of_arrays(lambda _: part.forward(*args, **kwargs), owner, takes_data=False)
        results = _leaves(run({name: at[key] for name, key in parameters.items()}))
        rng = np.random.default_rng(2)
        total = sum(anp.sum(rng.normal(size=r.shape) * r) for r in results if hasattr(r, "shape"))
        return total + 0 * anp.sum(next(iter(at.values())))  # traced even if the chain is cut

    return function, at | {name: getval(boxes[key].values) for key, name in names.items()}


def _leaves(item: Any) -> list[Any]:
    """All that is inside nested tuples, lists and dicts."""
    if not isinstance(item, tuple | list | dict):
        return [item]
    parts = item.values() if isinstance(item, dict) else item
    return [leaf for part in parts for leaf in _leaves(part)]
