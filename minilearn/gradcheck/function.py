"""What is checked: a function of one flat vector, and the sources of its gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np

from minilearn.engine.autodiff import hvp, vjp, why_untraceable
from minilearn.engine.checks import Array, listing
from minilearn.engine.forward import EVALUATION
from minilearn.engine.inputs import as_numbers
from minilearn.gradcheck.automatic import logistic_reference
from minilearn.gradcheck.guard import guard_effect
from minilearn.module import Module
from minilearn.nn.gradient import call_with, fixed_training_mode
from minilearn.nn.layout import Layout
from minilearn.objective import Objective, evaluate, mean_loss
from minilearn.solvers.curvature.base import hessian_product

AUTOGRAD, REFERENCE, DIFFERENCES = "autograd", "reference", "finite differences"
MOST_OPERATIONS = 5000
NOTHING_TO_CHECK = "The model has nothing to check. Add a parameter, or call unfreeze()."
RTOL = 1e-6  # the least relative difference that counts as one


@dataclass
class FunctionUnderTest:
    shapes: dict[str, tuple[int, ...]]
    point: Array
    value: Callable[[Array], float]
    sources: dict[str, Callable[[Array], Mapping[str, Any]]] = field(default_factory=dict)
    hessian_times: Callable[[Array, Array], Array] | None = None
    unchecked: str | None = None  # a source that is shown, but cannot fail the check
    rows: dict[str, float] = field(default_factory=dict)  # what a mean may have been taken over
    l2: float = 0.0
    penalty_gradient: Callable[[Array], Array] = np.zeros_like
    rtol: float = RTOL
    allows_guard: bool = False
    guard_effect: Callable[[Array], Array] = np.zeros_like
    notes: list[str] = field(default_factory=list)

    def named(self, vector: Array) -> dict[str, Array]:
        """Views of the vector, one for each parameter."""
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])
        pieces = zip(self.shapes.items(), np.split(vector, ends[:-1]))
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}

    def derivative(self) -> FunctionUnderTest:
        """The function `u . gradient` for a seeded `u`, whose own gradient is `H u`."""
        if (times := self.hessian_times) is None:
            raise ValueError(
                "order=2 checks autograd's second derivatives, but autograd cannot trace this "
                "function. Write it with autograd.numpy, or check a Hessian H of your own with "
                "check_gradients(lambda x: gradient(x) @ u, lambda x: H(x) @ u, at=x)."
            )
        rng = np.random.default_rng(1)
        u = rng.uniform(0.5, 1, self.point.size) * rng.choice([-1, 1], self.point.size)
        return FunctionUnderTest(
            self.shapes,
            self.point,
            lambda v: float(u @ _join(self.sources[AUTOGRAD](v).values())),
            {AUTOGRAD: lambda v: self.named(times(v, u))},
            rtol=self.rtol,
        )


def _join(pieces: Any) -> Array:
    return np.concatenate([np.ravel(piece) for piece in pieces], dtype=float)


def as_checked(objective: Objective) -> Objective:
    """Traced each time, and in training with fixed seeds, unless it draws noise of its own."""
    mode = EVALUATION if objective.is_noisy else fixed_training_mode(objective.layout.modules)
    return objective.replace(evaluate=evaluate, mean_loss=mean_loss, mode=mode)


def of_objective(objective: Objective, reference: Callable[..., Any] | None) -> FunctionUnderTest:
    layout = objective.layout
    if not layout.size:
        raise ValueError(NOTHING_TO_CHECK)
    tested = FunctionUnderTest(
        {name: parameter.shape for name, parameter in layout.trainable.items()},
        objective.vector(),
        objective.value_at,
        {AUTOGRAD: lambda v: layout.named(objective.slope_at(v)[1])},
        lambda v, u: hessian_product(objective, v, u[:, None])[:, 0],
        rows={
            "the number of rows": objective.rows.shape[0],
            "the total weight": objective.rows.total,
        },
        l2=objective.l2,
        penalty_gradient=lambda v: objective.penalty.add_gradient(v, 0 * v),
        guard_effect=partial(guard_effect, objective),
    )
    if reference:
        tested.sources[REFERENCE] = lambda v: _by_name(
            reference(objective.model.parameters() | layout.named(v.copy())), list(layout.trainable)
        )
    elif automatic := logistic_reference(objective):
        tested.sources[REFERENCE] = automatic
        tested.notes.append("The reference is logistic_gradients, derived by hand.")
    return tested


def of_model(
    function: Callable[[Any], Any], reference: Callable[..., Any] | None, model: Module
) -> FunctionUnderTest:
    """A function of a model, as `value_and_gradient` takes it."""
    layout = Layout(model)
    if not layout.size:
        raise ValueError(NOTHING_TO_CHECK)
    mode = fixed_training_mode(layout.modules)

    def of_arrays(arrays: dict[str, Any]) -> Any:
        return call_with(function, model, dict(zip(layout.parameters, arrays.values())), mode)

    tested = of_function(of_arrays, None, layout.named(layout.read()))
    if reference:  # autograd is checked too, as for an objective
        names = list(layout.trainable)
        tested.sources[REFERENCE] = lambda v: _by_name(
            reference(model.parameters() | layout.named(v.copy())), names
        )
    return tested


def _by_name(gradients: Any, names: list[str]) -> Mapping[str, Any]:
    if not isinstance(gradients, Mapping):
        raise TypeError(
            f"The reference returned a {type(gradients).__name__}. "
            f"Return a dict of gradients with the keys {listing(names)}."
        )
    return gradients


def of_function(
    function: Callable[..., Any], gradient: Callable[..., Any] | None, at: Any
) -> FunctionUnderTest:
    keys = list(at) if isinstance(at, Mapping) else None
    if isinstance(at, list) and at and all(isinstance(item, int | float | list) for item in at):
        at = as_numbers(at, "at")  # a list with no arrays in it is itself one
    several = isinstance(at, tuple | list)
    given = list(at.values()) if keys is not None else at if several else [at]
    names = [str(key) for key in keys] if keys is not None else _argument_names(function, given)
    if any(isinstance(item, Mapping) for item in given):
        raise ValueError(
            "at has a dict inside it. Pass one flat dict of arrays, such as {'hidden.w': w}, "
            "and nest them inside your function."
        )
    if any(map(np.iscomplexobj, given)):
        raise ValueError("at is complex. Pass its real and imaginary parts as two arrays.")
    arrays = [as_numbers(array, f"at ({name})") for name, array in zip(names, given)]
    if not sum(array.size for array in arrays) or not np.isfinite(_join(arrays)).all():
        raise ValueError("at must hold at least one number, and no NaN or infinity.")

    def call(f: Callable[..., Any], pieces: list[Any]) -> Any:
        return f(dict(zip(keys, pieces))) if keys else f(*pieces)

    def pieces(v: Array) -> list[Array]:
        return list(tested.named(v.copy()).values())  # the function may write into them

    def value(v: Array) -> float:
        result = as_numbers(call(function, pieces(v)), "The function's result")
        if result.size != 1:
            raise ValueError(
                f"The function returned shape {result.shape}, but a gradient is that of one "
                "number. Return the sum of the results, or a weighted sum."
            )
        return float(result.item())

    def by_autograd(v: Array) -> dict[str, Any]:
        return dict(zip(names, vjp(traced, pieces(v))[1](np.ones(1))))

    def by_hand(f: Callable[..., Any], v: Array) -> Mapping[str, Any]:
        result: Any = call(f, pieces(v))
        if keys:
            return {str(key): item for key, item in _by_name(result, names).items()}
        is_sequence = isinstance(result, tuple | list)
        if not several or (len(names) == 1 and not (is_sequence and len(result) == 1)):
            result = [result]
        if not hasattr(result, "__len__") or len(result) != len(names):
            raise TypeError(f"The gradient function must return one array for each of {names}.")
        return dict(zip(names, result))

    def traced(boxes: list[Any]) -> Any:
        return anp.reshape(call(function, boxes), (1,))

    tested = FunctionUnderTest(dict(zip(names, (a.shape for a in arrays))), _join(arrays), value)
    try:
        value(tested.point)  # the function's own errors come first
    except TypeError as error:
        if several and "positional argument" in str(error):
            error.add_note("Each array in at is one argument. For a list, use lambda *a: f(a).")
        raise
    # Without a gradient function nothing else could be checked, so tracing may take its time.
    most = MOST_OPERATIONS if gradient else np.inf
    if not (obstacle := why_untraceable(partial(call, function), pieces(tested.point), most)):
        tested.sources[AUTOGRAD] = by_autograd
        tested.hessian_times = lambda v, u: _join(hvp(lambda boxes: traced(boxes)[0], pieces(v))(u))
    elif not gradient:
        raise ValueError(
            f"autograd cannot trace this function ({obstacle}), so there is no gradient to check. "
            "Pass your gradient function too, or write the function with autograd.numpy."
        )
    else:
        tested.notes.append("autograd cannot trace this function, so there are two sources.")
    if gradient:
        tested.sources[REFERENCE] = partial(by_hand, gradient)
        return replace(tested, unchecked=AUTOGRAD)
    return tested


def _argument_names(function: Any, given: Any) -> list[str]:
    code = getattr(function, "__code__", None)
    own = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    return [own[i] if i < len(own) else f"argument {i}" for i in range(len(given))]
