"""`check_gradients` and `assert_gradients`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from minilearn.engine.checks import NotFiniteError, check_amount
from minilearn.gradcheck.compare import COARSEST, compare
from minilearn.gradcheck.function import (
    AUTOGRAD,
    FunctionUnderTest,
    as_checked,
    of_function,
    of_model,
    of_objective,
)
from minilearn.gradcheck.locate import faulty_parts
from minilearn.gradcheck.report import GradientReport, Row
from minilearn.module import Module
from minilearn.objective import Objective


def check_gradients(
    objective: Objective | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    at: Any = None,
    order: int = 1,
    rtol: float | None = None,
) -> GradientReport:
    """Compare autograd, finite differences and a hand-derived reference, parameter by parameter.

    For an `Objective`, `reference` maps a dict of parameters to a dict of gradients. Logistic
    regression gets `logistic_gradients` unasked. The model is never changed.

    For a function that returns one number, `at` is the point: an array, a tuple of arrays that
    are its arguments, or a dict. `reference` takes the same arguments and returns the same form.

    For a function of a model, as `value_and_gradient` takes it, `at` is the model, and `reference`
    is as for an `Objective`.

    Each entry may be off by the error of the measurement, plus `rtol` times its size. By default
    that is 1e-6, and what a guard such as `log(p + 1e-8)` would cause passes with a remark.

    `order=2` also checks autograd's second derivatives, once the first have passed.

    >>> check_gradients(lambda x: np.sin(x).sum(), np.cos, at=np.arange(3.0)).passed
    True
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    if isinstance(objective, Objective):
        objective = as_checked(objective)
    with np.errstate(all="ignore"):  # a step may leave the domain
        tested = _function_under_test(objective, reference, at)
        if rtol is not None:
            tested.rtol = check_amount("rtol", rtol)
        if not np.isfinite(value := tested.value(tested.point)):
            raise NotFiniteError(f"The value is {value} here. Check at a point where it is finite.")
        second = tested.derivative() if order == 2 else None
        report = GradientReport(compare(tested), tested.notes)
        if rtol is None:
            report.rows = _unless_guarded(tested, report.rows)
        if second and report.passed:
            rows = compare(second, max(row.size for row in report.rows))
            report.rows += [replace(row, order=2) for row in rows]
        faults = [row.order for row in report.rows if AUTOGRAD in row.failing]
        if faults and isinstance(objective, Objective):
            report.notes[:0] = faulty_parts(objective, faults[0])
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


def _unless_guarded(tested: FunctionUnderTest, rows: list[Row]) -> list[Row]:
    """The rows, or if all that failed are within a guard's reach, rows that say so."""
    failed = [row for row in rows if row.verdict == "FAILED"]
    if not failed or not all(row.relative_error < COARSEST for row in failed):
        return rows
    lenient = compare(replace(tested, allows_guard=True))
    if not GradientReport(lenient, []).passed:
        return rows
    return [replace(new, guarded=True) if old in failed else old for old, new in zip(rows, lenient)]


def _function_under_test(objective: Any, reference: Any, at: Any) -> FunctionUnderTest:
    if isinstance(reference, Module) and at is None:  # the order of value_and_gradient's arguments
        reference, at = None, reference
    if reference is not None and not callable(reference):
        raise TypeError(
            f"The reference must be a function that returns the gradients, not a "
            f"{type(reference).__name__}: it is called at several points."
        )
    if isinstance(objective, Objective):
        if at is not None:
            raise TypeError("An Objective is checked where its model is. Use set_parameters.")
        return of_objective(objective, reference)
    if at is None or not callable(objective):
        raise TypeError(
            "Call check_gradients(Objective(model, loss, X, y)) for a model, or "
            "check_gradients(function, gradient_function, at=x) for a function of x or of a model."
        )
    return (of_model if isinstance(at, Module) else of_function)(objective, reference, at)
