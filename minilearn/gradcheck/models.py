"""Objectives, models and their layers as functions to check. Only this file knows the core."""

from __future__ import annotations

import copy
import math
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
from minilearn.gradcheck.compare import AUTOGRAD, REFERENCE, FunctionUnderTest, flatten, shrunk
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.layers import Linear, Sequential
from minilearn.module import Module
from minilearn.objective import Objective
from minilearn.solvers import hessian_product

SAME_VALUE = 1e-12  # the relative difference within which a loss is the textbook's
SAMPLE_ROWS = 128  # on which each layer is checked by itself
MOST_CALLS = 3  # of a layer that is called again and again, only the first are checked


def trainable(model: Module) -> dict[str, Array]:
    """The arrays whose gradients are checked, by name."""
    return {name: p.value for name, p in model.named_parameters().items() if not p.frozen}


def _in_float64(model: Module) -> Module:
    """The model itself, or a copy if it is float32, which is too coarse for finite differences."""
    return model if layout_of(model).dtype == float else copy.deepcopy(model).astype("float64")


def of_arrays(function: Callable[[Any], Any], model: Module, takes_data: bool = True) -> Any:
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


def of_objective(objective: Objective, needs_reference: bool) -> FunctionUnderTest:
    arrays, objective = trainable(objective.model), _repeatable(objective)

    def value(v: Array, watch: Callable[[Array], Array] | None = None) -> float:
        if watch is None:
            return objective.value_at(v)
        loss = copy.copy(objective.loss)
        vars(loss)["forward"] = lambda p, y: np.asarray(objective.loss.forward(watch(p), y))
        return objective.replace(loss=loss).value_at(v)

    rows = objective.rows
    tested = FunctionUnderTest(
        {name: array.shape for name, array in arrays.items()},
        flatten(arrays.values()),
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
    model = objective.model
    linear = [m for m in _modules(model).values() if isinstance(m, Linear) and trainable(m)]
    if len(linear) != 1 or len(trainable(linear[0])) != len(tested.shapes):
        return
    (layer,), layers = linear, model.layers if isinstance(model, Sequential) else ()
    front = layers[: layers.index(layer)] if layer in layers else ()

    def textbook(v: Array) -> tuple[float, Array]:
        arrays = layer.parameters() | dict(zip(trainable(layer), tested.named(v).values()))
        value, *sums = objective.rows.sum(partial(_logistic_sums, front, **arrays))
        named = dict(zip(("weight", "bias"), sums))
        total = objective.rows.total
        return value / total, flatten(named[name] for name in trainable(layer)) / total

    unpenalised = objective.with_penalty(None)
    for v in tested.point, shrunk(tested):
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


def _modules(model: Module) -> dict[str, Module]:
    """The model and the modules in it. A tied module appears once, under its first name."""
    first: dict[int, tuple[str, Module]] = {}
    for name, module in layout_of(model).modules.items():
        first.setdefault(id(module), (name, module))
    return dict(first.values())


def faulty_parts(objective: Objective, fault: Callable[[Any, Any], str]) -> Iterator[str]:
    """A sentence for the loss, and for each innermost layer, whose derivative is wrong by itself.

    Each part that the user wrote is checked by `fault(function, at)`, on the arguments that it
    gets in a real pass. A copy of the model records those.
    """
    if all(map(is_built_in, [objective.loss, *_modules(objective.model).values()])):
        return
    model, loss = copy.deepcopy((_in_float64(objective.model), objective.loss))
    modules = sorted(_modules(model).items(), key=lambda item: len(_modules(item[1])))
    named = [(f"layer {name}" if name else "the model's own forward", m) for name, m in modules]
    parts: dict[str, Any] = {n: p for n, p in [*named, ("the loss", loss)] if not is_built_in(p)}
    calls: dict[str, list[Any]] = {name: [] for name in parts}
    for name, part in parts.items():
        vars(part)["forward"] = partial(_record, calls[name].append, part.forward)
    recorded = objective.replace(model=model, loss=loss, rows=objective.rows.sample(SAMPLE_ROWS))
    with suppress(ValueError):  # the wrong derivative may be NaN
        _repeatable(recorded).slope_at(recorded.vector())
    for part in parts.values():
        del part.forward

    faulty: list[Any] = []
    for name, part in parts.items():
        owner = part if isinstance(part, Module) else Module()
        if any(inner in faulty for inner in _modules(owner).values()):
            continue
        for call in calls[name][:MOST_CALLS]:
            function, at = _alone(owner, part.forward, call)
            if at and (finding := fault(function, at)):
                faulty.append(part)
                yield f"The wrong derivative is in {name} ({type(part).__name__}): {finding}"
                break


def _record(keep: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    keep((args, kwargs))
    return forward(*args, **kwargs)


def _alone(owner: Module, forward: Any, call: Any) -> tuple[Any, dict[str, Array]]:
    """One call as a function of its traced arguments and parameters, and the point that it was at.

    The function's value is a seeded random sum of all that `forward` returns.
    """
    # Probabilities are varied through their logits, since they may have rounded to 0 or 1.
    boxes = {id(leaf): output_of(leaf) for leaf in _leaves(call) if isbox(leaf)}
    names = {key: f"input {i + 1}" if len(boxes) > 1 else "input" for i, key in enumerate(boxes)}
    at = {f"parameter {name}": array for name, array in trainable(owner).items()}
    parameters = dict(zip(trainable(owner), at))

    def function(at: dict[str, Any]) -> Any:
        new = {key: Output(at[name], boxes[key].link).linked() for key, name in names.items()}
        args, kwargs = copy.deepcopy(call, new)  # this memo by id swaps in the new arrays
        run = of_arrays(lambda _: forward(*args, **kwargs), owner, takes_data=False)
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
