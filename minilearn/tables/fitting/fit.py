"""The order of work in a classifier's fit: add the pairs, choose the priors, train, and warn."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine import Array, InMemory, Rows, listing, matrix
from minilearn.history import History
from minilearn.objective import Objective
from minilearn.refusals import WARNINGS
from minilearn.solvers import Posterior, separating_direction
from minilearn.tables.fitting import aliasing
from minilearn.tables.fitting.fitted import Fit
from minilearn.tables.fitting.monotone import Monotone
from minilearn.tables.fitting.pairs import add_pairs
from minilearn.tables.fitting.priors.prior import SHARED, Priors
from minilearn.tables.fitting.priors.search import Search
from minilearn.tables.fitting.priors.strengths import choose_strengths
from minilearn.tables.fitting.problem import training_objective
from minilearn.tables.reading.labels import Contrasts
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms.effects import missing_indicators
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey

# A fit that ends this much log-likelihood short of its optimum is one standard error away.
MAX_SHORTFALL = 0.5
SAME_ANGLE = 1e-5  # in radians, between the projections of columns that may be equal


class Options(NamedTuple):
    """The classifier's settings, once they are checked."""

    l2: float | None  # None if it is to be chosen
    l1: float | None
    contrasts: Contrasts
    interactions: Any
    monotone: dict[int, float]  # by input column, the sign of its effect on the logit of class 1
    train: Callable[[Objective, Encoding], History] | None  # the user's training, if any
    epochs: int
    all_curves: bool  # curves=True, under which every named pair is smooth


def fit(data: TrainingRows, survey: Survey, options: Options) -> Fit:
    """Newton's method chooses the priors. The user's training, if any, then starts afresh."""
    labels = survey.labels
    assert labels is not None
    _check_has_terms(survey.encoding)
    encoding, estimate = add_pairs(
        survey, data.count, options.interactions, options.all_curves, options.monotone
    )
    objective = training_objective(survey.cells, data.count, survey.has_missing, encoding, labels)
    rows, outputs = objective.rows, len(options.contrasts.matrix)
    l1 = 1.0 if options.l1 is None else options.l1  # any strength above 0, until it is chosen
    priors = Priors(encoding, outputs, rows.total, options.l2, l1)
    redundant = _hold_unidentified(rows, encoding, priors)

    search = Search(objective, priors, data.weight_kind, options.epochs)
    if estimate:
        estimate.start(encoding, search)
    choose_strengths(search, chooses_l1=options.l1 is None)
    monotone = Monotone(search, encoding, options.monotone) if options.monotone else None
    history, direction = _train(search, encoding, options)
    if monotone and monotone.enforce() and history.stop_reason == "separable":
        direction = separating_direction(search.objective, search.objective.vector(), search.plan)
        if direction is None:  # only an effect that turns could separate the classes
            history.stop_reason = "converged"
    _warn(search, encoding, history.stop_reason, redundant, priors.moved_by(direction))

    # A penalty spreads an effect over equal columns. Give all of it to the first of them.
    if _may_repeat_a_column(rows.pilot, aliasing.unpenalised_terms(encoding, priors)):
        copies = aliasing.find_copies(rows, encoding, priors, labels.fractions * rows.total)
        objective.move_to(aliasing.move_to_parts(search.coefficients, encoding, copies).ravel())
    return Fit(
        encoding=encoding,
        labels=labels,
        contrasts=options.contrasts,
        weight_kind=data.weight_kind,
        copies=data.copies,
        objective=search.objective,
        coefficients=search.coefficients,
        last_point=search.coefficients if options.train or monotone else search.last_point,
        plan=search.plan,
        priors=priors,
        history=history,
    )


def _train(search: Search, encoding: Encoding, options: Options) -> tuple[History, Array | None]:
    """The final fit's history, and the direction that separates the classes, if there is one."""
    if options.train is None:
        minimum, history = search.finish(), History()
        history.rows = [{"epoch": i, "loss": loss} for i, loss in enumerate(minimum.values, 1)]
        history.steps, history.stop_reason = len(history), minimum.reason
        return history, minimum.separating
    search.priors.soften()
    search.restart()
    history = options.train(objective := search.objective, encoding)
    if history.stop_reason != "separable":
        return history, None
    return history, separating_direction(objective, objective.vector(), search.plan)


def _check_has_terms(encoding: Encoding) -> None:
    if encoding.by_name and not encoding.size:
        why = "".join(
            f"\n  {encoding.names[i]!r}: {reason}"
            for i, reason in list(encoding.reasons.items())[:20]
        )
        raise ValueError(
            f"No column of X can be learned from.{why}\nFor free text, turn it into numbers first: "
            "make_pipeline(TfidfVectorizer(), LogisticClassifier()).fit(X[column], y)."
        )


def _hold_unidentified(rows: Rows, encoding: Encoding, priors: Priors) -> Array:
    """Without a penalty, hold at 0 whatever the likelihood cannot determine.

    That is the reference levels, the first of several classes, and the redundant terms. Returns a
    mask of the redundant terms.
    """
    redundant = np.zeros(encoding.size, bool)
    if priors.is_likelihood:
        candidates = aliasing.unpenalised_terms(encoding, priors) & (priors.bounds[1, :, 0] != 0)
        redundant[list(aliasing.find_dependencies(rows, encoding, candidates))] = True
        priors.hold(redundant | (encoding.references == np.arange(encoding.size)))
        if priors.outputs > 1:
            priors.hold(priors.groups == SHARED, 0)
    return redundant


def _may_repeat_a_column(rows: InMemory, columns: Array) -> bool:
    """A quick screen: columns that differ only in units have proportional random projections."""
    block = rows.batch.block(slice(0, rows.shape[0]))
    probes = np.random.default_rng(0).normal(size=(rows.shape[0], 2))
    probes = block.weights[:, None] * (probes - block.weights @ probes / block.weights.sum())
    angles = np.arctan2(*matrix(block.x).transposed_times(probes)[columns].T) % np.pi
    return bool((np.diff(np.sort(angles)) < SAME_ANGLE).any())


def _warn(
    search: Search, encoding: Encoding, reason: str | None, redundant: Array, separating: Array
) -> None:
    def named(mask: Array) -> str:
        order = encoding.reported
        return listing(encoding.coefficient_names[i] for i in order[mask[order]])

    if redundant.any():
        warnings.warn(
            f"Redundant terms were left out: {named(redundant)}. Each is a combination of others.",
            stacklevel=5,
        )
    if reason == "separable":
        which = f" Separating terms: {named(separating)}." if separating.any() else ""
        if separating[missing_indicators(encoding)].any():
            which += " A term for missing values affects only predictions, and not the summary."
        warnings.warn(WARNINGS["separable"] + which, stacklevel=5)
    elif reason == "stalled" and (search.priors.is_likelihood or _is_short(search)):
        warnings.warn(WARNINGS["stalled"], ConvergenceWarning, stacklevel=5)
    elif reason == "epochs" and _is_short(search):
        warnings.warn(
            "Training ended short of the optimum. Raise epochs, or leave optimizer at its default.",
            ConvergenceWarning,
            stacklevel=5,
        )


def _is_short(search: Search) -> bool:
    """Whether a Newton step would still gain much."""
    objective, vector, plan = search.objective, search.objective.vector(), search.plan
    gradient = objective.slope_at(vector)[1]
    step = Posterior(plan.sampled(objective), vector, plan).precondition(gradient)
    return bool(search.priors.total * gradient @ step / 2 > MAX_SHORTFALL)
