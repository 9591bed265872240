"""`check_gradients` and `assert_gradients`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from minilearn.checks import NotFiniteError
from minilearn.gradcheck.blame import faulty_parts
from minilearn.gradcheck.compare import compare
from minilearn.gradcheck.report import GradientReport
from minilearn.gradcheck.subject import AUTOGRAD, Subject, of_function, of_objective
from minilearn.objective.objective import Objective


def check_gradients(
    objective: Objective | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    at: Any = None,
    order: int = 1,
) -> GradientReport:
    """Compare autograd, finite differences and a hand-derived reference, parameter by parameter.

    For an `Objective`, `reference` maps a dict of parameters to a dict of gradients. Logistic
    regression gets `logistic_gradients` unasked. The model is never changed.

    For a function that returns one number, `at` is the point: an array, a tuple of arrays that
    are its arguments, or a dict. `reference` takes the same arguments and returns the same form.

    `order=2` also checks autograd's second derivatives, once the first have passed.

    >>> check_gradients(lambda x: np.sin(x).sum(), np.cos, at=np.arange(3.0)).passed
    True
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    with np.errstate(all="ignore"):  # a step may leave the domain
        subject = _subject(objective, reference, at)
        if not np.isfinite(value := subject.value(subject.point)):
            raise NotFiniteError(f"The value is {value} here. Check at a point where it is finite.")
        second = subject.derivative() if order == 2 else None
        report = GradientReport(compare(subject), subject.notes)
        if second and report.passed:
            rows = compare(second, max(row.size for row in report.rows))
            report.rows += [replace(row, order=2) for row in rows]
        faults = [row.order for row in report.rows if AUTOGRAD in row.guilty]
        if faults and isinstance(objective, Objective):
            report.notes[:0] = faulty_parts(objective, faults[0])
    return report


def assert_gradients(
    objective: Objective | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    at: Any = None,
    order: int = 1,
) -> None:
    """`check_gradients`, raising `AssertionError` with the report unless it passed."""
    __tracebackhide__ = True  # pytest shows the caller's line
    report = check_gradients(objective, reference, at=at, order=order)
    if not report.passed:
        raise AssertionError(str(report))


def _subject(objective: Any, reference: Any, at: Any) -> Subject:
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
            "check_gradients(function, gradient_function, at=x) for a function."
        )
    return of_function(objective, reference, at)
