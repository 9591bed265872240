"""`check_gradients` and `assert_gradients`, and their search for the cause of a failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError, check_amount
from minilearn.gradcheck import adapters
from minilearn.gradcheck.adapters import AUTOGRAD, REFERENCE, RTOL, FunctionUnderTest
from minilearn.gradcheck.compare import compare
from minilearn.gradcheck.report import GradientReport
from minilearn.module import Module
from minilearn.objective import Objective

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
        tested.rtol = RTOL if rtol is None else check_amount("rtol", rtol)
        if not np.isfinite(value := tested.value(tested.point)):
            raise NotFiniteError(f"The value is {value} here. Check at a point where it is finite.")
        second = tested.derivative() if order == 2 else None
        report = GradientReport(compare(tested), tested.notes)
        if any(row.failing == [REFERENCE] for row in report.rows):
            _look_for_a_guard(tested, report, may_pass=rtol is None)
        if second and report.passed:
            rows = compare(second, max(row.size for row in report.rows))
            report.rows += [replace(row, order=2) for row in rows]
        if isinstance(objective, Objective):
            _look_for_a_faulty_part(objective, report)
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
    if reference is not None and not callable(reference):
        raise TypeError(
            f"The reference must be a function that returns the gradients, not a "
            f"{type(reference).__name__}: it is called at several points."
        )
    if isinstance(subject, Objective):
        if at is not None:
            raise TypeError("An Objective is checked where its model is. Use set_parameters.")
        return adapters.of_model(subject, reference, subject.model)
    if at is None or not callable(subject):
        raise TypeError(
            "Call check_gradients(Objective(model, loss, X, y)) for a model, or "
            "check_gradients(function, gradient_function, at=x) for a function of x or of a model."
        )
    adapt = adapters.of_model if isinstance(at, Module) else adapters.of_function
    return adapt(subject, reference, at)


def _look_for_a_faulty_part(objective: Objective, report: GradientReport) -> None:
    """Check the user's layers and loss one by one, if autograd failed or a gradient vanished."""
    failed = [row for row in report.rows if AUTOGRAD in row.failing]
    vanished = [row for row in report.rows if row.verdict == "zero" and row.order == 1]
    suspects = failed or vanished  # a wrong rule can hide behind a vanishing gradient
    for name, tested in adapters.parts_alone(objective) if suspects else ():
        rows = compare(tested.derivative() if suspects[0].order == 2 else tested)
        if findings := [f"for its {row.name}, {row.finding}" for row in rows if row.failing]:
            report.notes.insert(0, f"The wrong derivative is in {name}: {' '.join(findings)}")
            for row in suspects:
                row.verdict = "FAILED"
            return


def _look_for_a_guard(tested: FunctionUnderTest, report: GradientReport, may_pass: bool) -> None:
    """Check a failed reference again, against the value with its guards removed.

    The textbook's gradient of a cross-entropy leaves out the guard in `log(p + 1e-8)`. Such a
    reference passes only if a guard is found, and the reference is right once that is gone.
    """
    guards: set[float] = set()
    unguarded = partial(tested.value, watch=partial(_without_guards, guards))
    try:
        change = abs(unguarded(tested.point) / tested.value(tested.point) - 1)
    except Exception:  # the function does not work on a subclass of ndarray
        return
    sources = {REFERENCE: tested.sources[REFERENCE]}
    rows = compare(replace(tested, value=unguarded, sources=sources)) if guards else []
    if not rows or not GradientReport(rows, []).passed:
        return
    may_pass = may_pass and change < HARMLESS_CHANGE and max(guards) <= HARMLESS_GUARD
    finding = (
        f"the value has a guard, log(p + {max(guards):g}), that the reference leaves out. Without "
        "the guard, the reference is right."
    ) + " Make the guard smaller, or pass rtol to allow for it." * (not may_pass)
    for row, other in zip(report.rows, rows):
        if row.failing == [REFERENCE]:
            row.finding, row.odd = finding, None
            if may_pass:
                row.verdict, row.failing = other.verdict, []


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
