"""`check_gradients` and `assert_gradients`, and how they read what the user passes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np

from minilearn.engine.autodiff import hvp, vjp, why_untraceable
from minilearn.engine.checks import Array, NotFiniteError, check_amount, listing
from minilearn.engine.inputs import as_numbers
from minilearn.gradcheck import models
from minilearn.gradcheck.compare import AUTOGRAD, REFERENCE, FunctionUnderTest, compare, flatten
from minilearn.gradcheck.report import GradientReport
from minilearn.module import Module
from minilearn.objective import Objective

MOST_OPERATIONS = 5000  # autograd may trace plain NumPy one number at a time, which takes hours
# A guard is the small constant in log(p + 1e-8).
LARGEST_GUARD = 1e-3  # a larger constant is a part of the function
HARMLESS_GUARD = 1e-7  # Keras's; a gradient may leave out a guard up to this size,
HARMLESS_CHANGE = 1e-3  # if removing the guard changes the value by less than this fraction


def check_gradients(
    objective: Objective | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    at: Any = None,
    order: int = 1,
    rtol: float | None = None,
) -> GradientReport:
    """Compare autograd, finite differences and a hand-derived reference, parameter by parameter.

    For an `Objective`, `reference` takes a dict of the parameters. Logistic regression gets
    `logistic_gradients` as its reference by default. The model is never changed.

    For a function that returns one number, `at` is the point: an array, a tuple of arrays that
    are its arguments, or a dict. `reference` takes the same arguments. For a function of a model,
    as `value_and_gradient` takes it, `at` is the model, and `reference` is as for an `Objective`.

    `reference` returns the gradients in the order of the parameters, or in a dict by name. Each
    entry may be off by the error of the measurement, plus `rtol` (by default 1e-6) times its size.

    `order=2` also checks autograd's second derivatives, once the first have passed.

    >>> check_gradients(lambda x: np.sin(x).sum(), np.cos, at=np.arange(3.0)).passed
    True
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    with np.errstate(all="ignore"):  # a step may leave the function's domain
        tested = _function_under_test(objective, reference, at)
        if rtol is not None:
            tested.rtol = check_amount("rtol", rtol)
        if not np.isfinite(value := tested.value(tested.point)):
            raise NotFiniteError(f"The value is {value} here. Check at a point where it is finite.")
        second = _derivative(tested) if order == 2 else None
        report = GradientReport(compare(tested), tested.notes)
        if any(row.failing == [REFERENCE] for row in report.rows):
            _look_for_a_guard(tested, report, may_pass=rtol is None)
        if second and report.passed:
            rows = compare(second, max(row.size for row in report.rows))
            report.rows += [replace(row, order=2) for row in rows]
        if isinstance(objective, Objective):
            _look_for_faulty_parts(objective, report)
    return report


def assert_gradients(
    objective: Objective | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    at: Any = None,
    order: int = 1,
    rtol: float | None = None,
) -> None:
    """`check_gradients`, raising `AssertionError` with the report unless it passed."""
    __tracebackhide__ = True  # pytest shows the caller's line
    report = check_gradients(objective, reference, at=at, order=order, rtol=rtol)
    if not report.passed:
        raise AssertionError(str(report))


def _function_under_test(subject: Any, reference: Any, at: Any) -> FunctionUnderTest:
    if isinstance(reference, Module) and at is None:  # the order of value_and_gradient's arguments
        reference, at = None, reference
    if reference is not None and not callable(reference):
        raise TypeError(
            f"The reference must be a function that returns the gradients, not a "
            f"{type(reference).__name__}: it is called at several points."
        )
    if isinstance(subject, Objective) and at is not None:
        raise TypeError("An Objective is checked where its model is. Use set_parameters.")
    if not isinstance(subject, Objective) and (at is None or not callable(subject)):
        raise TypeError(
            "Call check_gradients(Objective(model, loss, X, y)) for a model, or "
            "check_gradients(function, gradient_function, at=x) for a function of x or of a model."
        )
    if not isinstance(model := subject.model if at is None else at, Module):
        return _of_function(subject, reference, at)
    if not (arrays := models.trainable(model)):
        raise ValueError("The model has nothing to check. Add a parameter, or call unfreeze().")
    if isinstance(subject, Objective):
        tested = models.of_objective(subject, needs_reference=not reference)
    else:
        tested = _of_function(models.of_arrays(subject, model), None, arrays)

    def by_hand(v: Array) -> Mapping[str, Any]:
        parameters = {name: array.astype(float) for name, array in model.parameters().items()}
        parameters |= tested.named(v.copy())
        return _by_name(reference(dict(parameters)), arrays, parameters)

    if reference:
        tested.sources[REFERENCE] = by_hand
    return tested


def _of_function(function: Callable[..., Any], reference: Any, at: Any) -> FunctionUnderTest:
    """Adapt a function of arrays, and its reference if it has one, to one flat vector."""
    arrays = _read_point(function, at)

    def call(f: Callable[..., Any], pieces: list[Any]) -> Any:
        return f(dict(zip(at, pieces))) if isinstance(at, Mapping) else f(*pieces)

    def split(v: Array) -> list[Array]:
        return list(tested.named(v.copy()).values())  # copied, as the function may write into them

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

    shapes = {name: array.shape for name, array in arrays.items()}
    tested = FunctionUnderTest(shapes, flatten(arrays.values()), value)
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
    if not sum(a.size for a in arrays.values()) or not np.isfinite(flatten(arrays.values())).all():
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


def _derivative(tested: FunctionUnderTest) -> FunctionUnderTest:
    """The function `u . gradient` for a seeded `u`. Its gradient is the Hessian times `u`."""
    if (product := tested.hessian_product) is None:
        raise ValueError(
            "order=2 checks autograd's second derivatives, but autograd cannot trace this "
            "function. Write it with autograd.numpy, or check a Hessian H of your own with "
            "check_gradients(lambda x: gradient(x) @ u, lambda x: H(x) @ u, at=x)."
        )
    rng = np.random.default_rng(1)
    u = rng.uniform(0.5, 1, tested.point.size) * rng.choice([-1, 1], tested.point.size)
    return FunctionUnderTest(
        tested.shapes,
        tested.point,
        lambda v: float(u @ flatten(tested.sources[AUTOGRAD](v).values())),
        sources={AUTOGRAD: lambda v: tested.named(product(v, u))},
        rtol=tested.rtol,
    )


def _look_for_faulty_parts(objective: Objective, report: GradientReport) -> None:
    """Check the user's layers and loss one by one, if autograd failed or a gradient vanished."""
    orders = [row.order for row in report.rows if AUTOGRAD in row.failing]
    vanished = [row for row in report.rows if row.verdict == "zero" and row.order == 1]

    def fault(function: Callable[[Any], Any], at: dict[str, Array]) -> str:
        tested = _of_function(function, None, at)
        rows = compare(_derivative(tested) if orders[:1] == [2] else tested)
        return " ".join(f"for its {row.name}, {row.finding}" for row in rows if row.failing)

    if (orders or vanished) and (notes := list(models.faulty_parts(objective, fault))):
        report.notes[:0] = notes
        for row in [] if orders else vanished:  # a wrong rule hides behind a vanishing gradient
            row.verdict, row.failing = "FAILED", [AUTOGRAD]


def _look_for_a_guard(tested: FunctionUnderTest, report: GradientReport, may_pass: bool) -> None:
    """Check a failed reference again, against the value with its guards removed.

    The textbook's gradient of a cross-entropy leaves out the guard in `log(p + 1e-8)`. Such a
    reference passes only if a guard is found, and the reference is right once that is gone.
    """
    guards: set[float] = set()
    unguarded = partial(tested.value, watch=partial(_without_guards, guards))
    try:
        change = abs(unguarded(tested.point) - tested.value(tested.point))
    except Exception:  # the function does not work on a subclass of ndarray
        return
    if not guards:
        return
    guard = f"The value has a guard, log(p + {max(guards):g}), that"
    rows = compare(replace(tested, value=unguarded, sources={REFERENCE: tested.sources[REFERENCE]}))
    if not GradientReport(rows, []).passed:
        report.notes.append(f"{guard} was not shown to account for the difference.")
        return
    note = f"{guard} the reference leaves out. Without the guard, the reference is right."
    is_small = change < HARMLESS_CHANGE * abs(tested.value(tested.point))
    may_pass = may_pass and is_small and max(guards) <= HARMLESS_GUARD
    for row, other in zip(report.rows, rows):
        if row.failing == [REFERENCE]:
            row.finding, row.odd = "reference differs because of the guard.", None
            if may_pass:
                row.verdict, row.failing = other.verdict, []
    remedy = " Make the guard smaller, or pass rtol to allow for it."
    report.notes.append(note + remedy * (not may_pass))


def _without_guards(guards: set[float], array: Array) -> Array:
    """A view of the array that removes guards from all that NumPy computes from it.

    For any `p` that is derived from it, `log(p + guard)` gives `log(p)` and adds to `guards`.
    """

    class Watched(np.ndarray):
        __array_priority__ = __pandas_priority__ = 5000  # np.dot and pandas return this class too
        addends: Any = None  # `p` and `guard`, if this array is their sum

        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
            if ufunc is np.log and self.addends:
                inputs = (self.addends[0],)
                guards.add(self.addends[1])
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            plain = [np.asarray(item) if isinstance(item, Watched) else item for item in inputs]
            result = np.asarray(getattr(ufunc, method)(*plain, **options)).view(Watched)
            if ufunc is np.add and method == "__call__" and "out" not in options:
                for p, guard in (inputs, inputs[::-1]):
                    if isinstance(guard, float | np.floating) and 0 < guard <= LARGEST_GUARD:
                        result.addends = p, float(guard)
            return result

    return array.view(Watched)
