"""The order of work in a classifier's fit: choose the penalty, train, measure the uncertainty."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from minilearn.arrays import listing
from minilearn.objective.objective import Objective
from minilearn.optim.newton import Newton
from minilearn.optim.problem import Problem
from minilearn.tables.curves import MOST_PARAMETERS
from minilearn.tables.encoding import Encoding
from minilearn.tables.flags import OUTLIERS
from minilearn.tables.inference import Quadratic
from minilearn.tables.penalty import Penalty
from minilearn.tables.pilot import Pilot
from minilearn.tables.summary import Uncertainty
from minilearn.training.history import History
from minilearn.training.trainer import WARNINGS, Run, Trainer

MANY_ROWS = 2**18


def fit_linear(
    objective: Objective, encoding: Encoding, l2: float | None, train: Callable[[], History] | None
) -> tuple[History, Uncertainty]:
    """Fit the model in place. `l2` is None to choose it.

    Newton's method chooses the penalty. If the user has a way to `train`, that then starts afresh.
    """
    terms, start = encoding.terms, objective.vector()
    pilot = Pilot(objective.rows, encoding)
    encoding.cores = pilot.cores
    for column in terms.source[list(pilot.cores)].tolist():
        encoding.flags.setdefault(column, OUTLIERS)
    penalty = Penalty(terms, pilot.scales, objective.rows.total, l2)
    has_hessian, exact = len(start) <= MOST_PARAMETERS, l2 == 0
    may_sample = has_hessian and not exact and objective.rows.shape[0] > MANY_ROWS and pilot.is_even
    # Where passes are dear, the step that comes free with the standard errors closes the gap.
    is_rough = may_sample and Problem(objective).is_large
    tol, near = (2e-6, 4e-6) if is_rough else (1e-14 if exact else None, 1e-7)
    trainer = Trainer(objective.model, objective.loss, Newton(tol))

    def converge() -> None:
        Run(trainer, objective, epochs=200).train()

    at_start = Quadratic(objective) if has_hessian and exact else None
    if at_start:
        penalty.pinned = at_start.redundant(~terms.is_ramp)
    penalty.apply(objective)
    quadratic, history = None, trainer.history
    if penalty.is_free.any() or not train:
        converge()
    if penalty.is_free.any() and has_hessian:
        quadratic = _choose(penalty, objective, converge, may_sample, near)
    elif penalty.is_free.any():
        penalty.search_without_hessian(objective, converge)
    if train:
        objective.move_to(start)
        quadratic, history = None, train()

    notes, root, gain = np.full(encoding.width + 1, "", dtype=object), None, np.inf
    separable = history.stop_reason == "separable"
    if has_hessian:
        quadratic = quadratic or Quadratic(objective, may_sample)
        point, root = quadratic.minimum(penalty.precision)
        gain = quadratic.gain(penalty.precision, point)
        if history.stop_reason == "converged" and gain <= near * quadratic.value:
            objective.move_to(quadratic.vector(point))  # one more Newton step, already paid for
        if at_start:
            objective.layout.parameters[0].value[penalty.pinned] = 0
            precision = penalty.precision * np.append(np.where(penalty.pinned, 1e30, 1), 1)
            root, root_at_start = quadratic.minimum(precision)[1], at_start.minimum(precision)[1]
            growth = np.sum(root**2, axis=1) / np.sum(root_at_start**2, axis=1)
            notes[separable & (growth > 1e4).reshape(len(notes), -1).any(axis=1)] = "separating"
        redundant = penalty.pinned if at_start else quadratic.redundant(~terms.is_ramp)
        notes[:-1][redundant] = "redundant"
        root = quadratic.contrasts(root)
    notes[:-1][terms.spread == 0] = "constant"
    _warn(history, gain, exact, dict(zip(terms.names, notes)))
    l2 = float(penalty.strengths[0] / penalty.total)
    return history, Uncertainty.of(encoding, root, penalty.precision, notes, l2)


def _choose(
    penalty: Penalty,
    objective: Objective,
    converge: Callable[[], None],
    may_sample: bool,
    near: float,
) -> Quadratic | None:
    """Alternate between strengths and coefficients. Returns the quadratic if it still holds.

    `near` is a relative gap from which one step on the quadratic is enough.
    """
    for _ in range(40):
        quadratic = Quadratic(objective, may_sample)
        penalty.improve(quadratic)
        penalty.apply(objective)
        gain = quadratic.gain(penalty.precision, quadratic.minimum(penalty.precision)[0])
        if gain <= near * quadratic.value and objective.rows.shape[0] > MANY_ROWS:
            return quadratic
        converge()
        if gain <= (
            0.02 if len(penalty.strengths) > 1 else 1e-4
        ):  # a small part of a standard error
            break
    return None


def _warn(history: History, gain: float, exact: bool, notes: dict[str, Any]) -> None:
    def named(note: str) -> str:
        return listing(name for name, own in notes.items() if own == note)

    if exact and named("redundant"):
        warnings.warn(
            f"Redundant terms were left out: {named('redundant')}. Earlier ones already hold all "
            "that they say.",
            stacklevel=4,
        )
    if history.stop_reason == "separable":
        which = f" Separating terms: {named('separating')}." if named("separating") else ""
        warnings.warn(WARNINGS["separable"] + which, stacklevel=4)
    elif history.stop_reason == "stalled" and (exact or gain > 0.5):
        warnings.warn(WARNINGS["stalled"], ConvergenceWarning, stacklevel=4)
    elif history.stop_reason == "epochs" and gain > 0.5:
        warnings.warn(
            "Training ended short of the optimum. Raise epochs, or leave optimizer at its default.",
            ConvergenceWarning,
            stacklevel=4,
        )
