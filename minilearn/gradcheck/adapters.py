"""Functions, objectives, models and layers, each adapted to a function of one flat vector."""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from minilearn.engine.autodiff import hvp, vjp, why_untraceable
from minilearn.engine.checks import Array, is_built_in, listing
from minilearn.engine.forward import EVALUATION, ForwardPass
from minilearn.engine.inputs import as_numbers
from minilearn.engine.layout import layout_of
from minilearn.engine.links import Output, output_of
from minilearn.engine.tracing import map_leaves
from minilearn.gradcheck.differences import nudge, random_direction
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.layers import Linear, Sequential
from minilearn.module import Module
from minilearn.objective import Objective
from minilearn.solvers import hessian_product

AUTOGRAD, REFERENCE, DIFFERENCES = "autograd", "reference", "finite differences"
RTOL = 1e-6  # the default for the relative difference that is tolerated
MOST_OPERATIONS = 5000  # autograd may trace plain NumPy one number at a time, which takes hours
SHRINK = 1e-3, 1e-6, 1e-9  # factors on the parameters, to reach a point where nothing saturates
ALIKE = 0.1  # the first factor is used whose value is within this fraction of the origin's
SAME_VALUE = 1e-12  # the relative difference within which a loss is the textbook's
SAMPLE_ROWS = 128  # on which each layer is checked by itself
MOST_CALLS = 3  # of a layer that is called again and again, only the first are checked


@dataclass
class FunctionUnderTest:
    """A function of one flat vector, which holds the named `arrays` end to end."""

    arrays: dict[str, Array]
    # `value(vector, watch)` applies `watch` to the arrays from which the user's code computes it.
    value: Callable[..., float]
    sources: dict[str, Callable[[Array], Mapping[str, Any]]] = field(default_factory=dict)
    hessian_product: Callable[[Array, Array], Array] | None = None
    unchecked: str | None = None  # a source that is shown, but cannot fail the check
    rtol: float = RTOL
    notes: list[str] = field(default_factory=list)
    # These three help to name a mistake.
    counts: dict[str, float] = field(default_factory=dict)  # what a mean may be divided by
    l2: float = 0.0
    penalty_gradient: Callable[[Array], Array] = np.zeros_like

    @cached_property
    def point(self) -> Array:
        return _flatten(self.arrays.values())

    @cached_property
    def near_origin(self) -> Array:
        """A point with no entry of exactly 0, where the value is about that at the origin."""
        origin = self.value_or_nan(0 * self.point)
        points = [factor * self.point for factor in SHRINK]
        alike = (v for v in points if math.isclose(self.value_or_nan(v), origin, rel_tol=ALIKE))
        x = next(alike, points[0])
        return x + nudge(x)

    def named(self, vector: Array) -> dict[str, Array]:
        """A copy of the vector as named arrays. The user's function may write into them."""
        ends = np.cumsum([array.size for array in self.arrays.values()])
        pieces = zip(self.arrays.items(), np.split(vector.copy(), ends[:-1]))
        return {name: piece.reshape(array.shape) for (name, array), piece in pieces}

    def value_or_nan(self, vector: Array) -> float:
        """The value, or NaN if the function raises because a step has left its domain."""
        try:
            return self.value(vector)
        except (ValueError, ArithmeticError, AssertionError, RuntimeError):
            return math.nan

    def derivative(self) -> FunctionUnderTest:
        """The function `u . gradient` for a seeded `u`. Its gradient is the Hessian times `u`."""
        if (product := self.hessian_product) is None:
            raise ValueError(
                "order=2 checks autograd's second derivatives, but autograd cannot trace this "
                "function. Write it with autograd.numpy, or check a Hessian H of your own with "
                "check_gradients(lambda x: gradient(x) @ u, lambda x: H(x) @ u, at=x)."
            )
        u = random_direction(self.point.size, seed=1)
        return FunctionUnderTest(
            self.arrays,
            lambda v: float(u @ _flatten(self.sources[AUTOGRAD](v).values())),
            sources={AUTOGRAD: lambda v: self.named(product(v, u))},
            rtol=self.rtol,
        )


def _flatten(arrays: Any) -> Array:
    return np.concatenate(list(arrays), axis=None, dtype=float)


def of_function(function: Callable[..., Any], reference: Any, at: Any) -> FunctionUnderTest:
    """Adapt a function of arrays, and its reference if it has one."""
    arrays = _read_point(function, at)

    def call(f: Callable[..., Any], pieces: list[Any]) -> Any:
        return f(dict(zip(at, pieces))) if isinstance(at, Mapping) else f(*pieces)

    def split(v: Array) -> list[Array]:
        return list(tested.named(v).values())

    def value(v: Array, watch: Callable[[Array], Array] = np.asarray) -> float:
        result = as_numbers(call(function, split(watch(v))), "The function's result")
        if result.size != 1:
            raise ValueError(
                f"The function returned shape {result.shape}, but a gradient is that of one "
                "number. Return the sum of the results, or a weighted sum."
            )
        return float(result.item())

    def traced(boxes: list[Any]) -> Any:
        return anp.sum(call(function, boxes))

    tested = FunctionUnderTest(arrays, value)
    try:
        value(tested.point)  # the function's own errors come before any about tracing it
    except TypeError as error:
        if isinstance(at, tuple | list) and "positional argument" in str(error):
            error.add_note("Each array in at is one argument. For a list, use lambda *a: f(a).")
        raise
    most = MOST_OPERATIONS if reference else np.inf  # without a reference, autograd is needed
    if not (obstacle := why_untraceable(partial(call, function), split(tested.point), most)):
        tested.sources[AUTOGRAD] = lambda v: dict(zip(arrays, vjp(traced, split(v))[1](1.0)))
        tested.hessian_product = lambda v, u: _flatten(hvp(traced, split(v))(u))
    elif reference:
        tested.notes.append("autograd cannot trace this function, so there are two sources.")
    else:
        raise ValueError(
            f"autograd cannot trace this function ({obstacle}), so there is no gradient to check. "
            "Pass your gradient function too, or write the function with autograd.numpy."
        )
    if reference:
        tested.sources[REFERENCE] = lambda v: _by_name(call(reference, split(v)), arrays, arrays)
        tested.unchecked = AUTOGRAD
    return tested


def _read_point(function: Any, at: Any) -> dict[str, Array]:
    """The arrays in `at`, named by their keys or by the function's arguments."""
    if isinstance(at, Mapping):
        given = {str(key): item for key, item in at.items()}
    else:
        is_numbers = isinstance(at, list) and all(isinstance(v, int | float | list) for v in at)
        items = at if isinstance(at, tuple | list) and not is_numbers else [at]
        code = getattr(function, "__code__", None)
        names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
        given = {names[i] if i < len(names) else f"argument {i}": v for i, v in enumerate(items)}
    if any(isinstance(item, Mapping) for item in given.values()):
        raise ValueError(
            "at has a dict inside it. Pass one flat dict of arrays, such as {'hidden.w': w}, "
            "and nest them inside your function."
        )
    if any(map(np.iscomplexobj, given.values())):
        raise ValueError("at is complex. Pass its real and imaginary parts as two arrays.")
    arrays = {name: as_numbers(item, f"at ({name})") for name, item in given.items()}
    if not sum(a.size for a in arrays.values()) or not np.isfinite(_flatten(arrays.values())).all():
        raise ValueError("at must hold at least one number, and no NaN or infinity.")
    return arrays


def _by_name(result: Any, wanted: dict[str, Array], given: dict[str, Array]) -> Mapping[str, Any]:
    """A reference's gradients under the `wanted` names. `given` includes frozen parameters too.

    A dict is read by name, where "dw", "grad_w" and "w_grad" mean "w". The rest is read in order.
    """
    if isinstance(result, Mapping):
        keyed = {str(key): item for key, item in result.items()}
        if keyed.keys() & wanted.keys():
            return keyed
        stems = {re.sub("^(d._d|d_?|grad_?)|_grad$", "", key).lower(): keyed[key] for key in keyed}
        if len(stems) == len(keyed) and all(name.lower() in stems for name in wanted):
            return {name: stems[name.lower()] for name in wanted}
        items, found = list(keyed.values()), f"a dict with the keys {listing(keyed)}"
    elif isinstance(result, tuple | list) and (len(wanted) > 1 or len(result) in (1, len(given))):
        items, found = list(result), f"{len(result)} values"
    elif result is None:
        items, found = [], "None, as a function without a return statement does"
    else:  # the gradient of a single parameter, or an array with an entry for each
        items = list(result) if len(wanted) > 1 and np.ndim(result) else [result]
        found = "one value"
    for arrays in (wanted, given):
        if len(items) == len(arrays) and not any(isinstance(item, Mapping) for item in items):
            sizes_fit = all(np.size(g) == a.size for g, a in zip(items, arrays.values()))
            if sizes_fit or not isinstance(result, Mapping):
                return dict(zip(arrays, items))
    raise TypeError(
        f"The reference returned {found}. Return one array for each of {listing(wanted, 30)}, in "
        "that order or in a dict with those keys."
    )


def of_model(subject: Any, reference: Any, model: Module) -> FunctionUnderTest:
    """Adapt an `Objective` or a function of a model. The reference takes all the parameters."""
    if not (arrays := _trainable(model)):
        raise ValueError("The model has nothing to check. Add a parameter, or call unfreeze().")
    if isinstance(subject, Objective):
        tested = _of_objective(_repeatable(subject), needs_reference=not reference)
    else:
        tested = of_function(_of_arrays(subject, model), None, arrays)

    def by_hand(v: Array) -> Any:
        parameters = {name: array.astype(float) for name, array in model.parameters().items()}
        return _by_name(reference(parameters | tested.named(v)), arrays, parameters)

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
        return value / total, _flatten(named[name] for name in _trainable(layer)) / total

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
                yield name, of_function(function, None, at)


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
    leaves: list[Any] = []
    map_leaves(leaves.append, item)
    return leaves
