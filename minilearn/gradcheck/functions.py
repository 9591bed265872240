"""The user's function, gradient and point, adapted to one flat vector."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import autograd.numpy as anp
import numpy as np

from minilearn.engine.autodiff import hvp, vjp, why_untraceable
from minilearn.engine.checks import Array, listing
from minilearn.engine.inputs import as_numbers
from minilearn.gradcheck.differences import nudge, random_direction

AUTOGRAD, REFERENCE, DIFFERENCES = "autograd", "reference", "finite differences"
RTOL = 1e-6  # the default for the relative difference that is tolerated
MOST_OPERATIONS = 5000  # autograd may trace plain NumPy one number at a time, which takes hours
SHRINK = 1e-3, 1e-6, 1e-9  # factors on the parameters, to reach a point where nothing saturates
ALIKE = 0.1  # the first factor is used whose value is within this fraction of the origin's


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
        return flatten(self.arrays.values())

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
            lambda v: float(u @ flatten(self.sources[AUTOGRAD](v).values())),
            sources={AUTOGRAD: lambda v: self.named(product(v, u))},
            rtol=self.rtol,
        )


def flatten(arrays: Any) -> Array:
    return np.concatenate(list(arrays), axis=None, dtype=float)


def of_function(function: Callable[..., Any], reference: Any, at: Any) -> FunctionUnderTest:
    """Adapt a function of arrays, and its reference if it has one."""
    arrays = _read_point(function, at)

    def call(f: Callable[..., Any], pieces: list[Any]) -> Any:
        return f(dict(zip(at, pieces))) if isinstance(at, Mapping) else f(*pieces)

    def split(v: Array) -> list[Array]:
        return list(tested.named(v).values())

    def value(v: Array, watch: Callable[[Array], Array] = np.asarray) -> float:
        result = as_numbers(call(function, list(map(watch, split(v)))), "The function's result")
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
        tested.hessian_product = lambda v, u: flatten(hvp(traced, split(v))(u))
    elif reference:
        tested.notes.append("autograd cannot trace this function, so there are two sources.")
    else:
        raise ValueError(
            f"autograd cannot trace this function ({obstacle}), so there is no gradient to check. "
            "Pass your gradient function too, or write the function with autograd.numpy."
        )
    if reference:
        tested.sources[REFERENCE] = lambda v: by_name(call(reference, split(v)), arrays, arrays)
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
    if not sum(a.size for a in arrays.values()) or not np.isfinite(flatten(arrays.values())).all():
        raise ValueError("at must hold at least one number, and no NaN or infinity.")
    return arrays


def by_name(result: Any, wanted: dict[str, Array], given: dict[str, Array]) -> Mapping[str, Any]:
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
