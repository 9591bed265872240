"""The order of work in a classifier's fit: choose the priors, train, and measure."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine.checks import Array, listing
from minilearn.objective import Objective
from minilearn.solvers.separation import separating_direction
from minilearn.tables.fitting import aliasing, monotone
from minilearn.tables.fitting.fitted import Fit
from minilearn.tables.fitting.pairs.case_control import CaseControl
from minilearn.tables.fitting.pairs.named_pairs import named_columns, product, smooth_pairs
from minilearn.tables.fitting.pairs.pair_search import Estimate, PairSearch
from minilearn.tables.fitting.priors.prior import SHARED, Priors
from minilearn.tables.fitting.priors.search import Search
from minilearn.tables.fitting.priors.strengths import choose_l1, choose_l2, maximise_evidence
from minilearn.tables.fitting.problem import training_objective
from minilearn.tables.reading.labels import Contrasts
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms.effects import MonotoneConstraints
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey
from minilearn.trainer import WARNINGS
from minilearn.training.history import History

SHORT = 0.5  # in log-likelihood: a fit that ends further from its optimum is a standard error off


class Options(NamedTuple):
    l2: float | None  # None to choose it
    l1: float | None
    contrasts: Contrasts
    interactions: Any
    monotone: dict[int, float]
    train: Callable[[Objective, Encoding], History] | None  # the user's own way, if any
    curves: bool


def fit(data: TrainingRows, survey: Survey, options: Options) -> Fit:
    """`Newton` chooses the priors. If the user has a way to train, that then starts afresh."""
    encoding, labels = survey.encoding, survey.labels
    assert labels is not None
    _check_has_terms(encoding)
    directions = options.monotone
    encoding, estimate = _with_pairs(data, survey, options, directions)
    objective = training_objective(survey.cells, data.count, survey.has_gaps, encoding, labels)
    start, outputs = objective.vector(), len(options.contrasts.matrix)
    priors = Priors(
        encoding, outputs, objective.rows.total, options.l2, 1 if options.l1 is None else options.l1
    )
    redundant = _hold_unidentified(objective, encoding, priors)
    constraints = [MonotoneConstraints(encoding, *item) for item in directions.items()]
    monotone.set_bounds(priors, constraints)
    search, curvature = Search(objective, priors, data.weight_kind), None
    if estimate:
        estimate.start(encoding, search)
    if options.l1 is None:
        choose_l1(search)
    if priors.is_learned.any():
        latest = maximise_evidence(search)
        if priors.is_learned[SHARED]:
            choose_l2(search, latest)
    if options.train:
        priors.soften()
        search.objective = priors.applied_to(objective)
        objective.move_to(start)
        history = options.train(search.objective, encoding)
    else:
        curvature = search.finish()
        history = search.trainer.history
    has_moved = monotone.enforce(search.objective, encoding, constraints)
    is_separable, objective = history.stop_reason == "separable", search.objective
    direction = separating_direction(objective, objective.vector()) if is_separable else None
    separating = priors.moved_by(direction)
    if has_moved and is_separable and not separating.any():
        history.stop_reason = "converged"  # only a turning effect could separate the classes
    found = Fit(
        encoding,
        labels,
        options.contrasts,
        data.weight_kind,
        search.objective,
        priors,
        curvature if curvature and not directions else search.curvature(),
        history,
        redundant,
        separating,
        data.copies,
    )
    _warn(found)
    copies = aliasing.find_copies(objective.rows, encoding, priors, labels.shares * priors.total)
    if copies:
        objective.move_to(aliasing.move_to_parts(found.coefficients, encoding, copies).ravel())
        is_held = priors.per_entry(np.isin(np.arange(encoding.size), list(copies))) > 0
        found.curvature = found.curvature.restricted(found.curvature.free & ~is_held)
    return found


def _with_pairs(
    data: TrainingRows, survey: Survey, options: Options, monotone: Container[int]
) -> tuple[Encoding, Estimate | None]:
    """The survey's encoding with the pairs that were asked for, and what a search has learned."""
    encoding, interactions = survey.encoding, options.interactions
    if isinstance(interactions, str) and interactions == "auto":
        return PairSearch(survey, CaseControl.of(survey, data.count)).run()
    if interactions is None or not (pairs := named_columns(interactions, encoding)):
        return encoding, None
    sample, outputs = CaseControl.of(survey, data.count), len(options.contrasts.matrix)
    if options.curves:
        return encoding.with_terms(smooth_pairs(encoding, sample, pairs, outputs)), None
    # A slope that changes without limit would change its sign somewhere.
    products = [product(encoding, sample, p, any(i in monotone for i in p)) for p in pairs]
    return encoding.with_terms(products), None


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


def _hold_unidentified(objective: Objective, encoding: Encoding, priors: Priors) -> Array:
    """Without a penalty: reference levels, the first class, and aliased terms, which it returns."""
    if not priors.is_likelihood:
        return np.zeros(encoding.size, bool)
    is_shared = priors.groups == SHARED
    candidates = aliasing.unpenalised_terms(encoding, priors) & (priors.bounds[1, :, 0] != 0)
    found = aliasing.find_dependencies(objective.rows, encoding, candidates)
    redundant = np.isin(np.arange(encoding.size), list(found))
    priors.hold(redundant | (encoding.references == np.arange(encoding.size)))
    if priors.outputs > 1:
        priors.hold(is_shared, 0)
    return redundant


def _warn(fit: Fit) -> None:
    def named(chosen: Array) -> str:
        order = fit.encoding.reported
        return listing(fit.encoding.coefficient_names[i] for i in order[chosen[order]])

    def is_short() -> bool:
        gradient = fit.objective.slope_at(fit.objective.vector())[1]
        return fit.priors.total * gradient @ fit.curvature.precondition(gradient) / 2 > SHORT

    if fit.aliased.any():
        warnings.warn(
            f"Redundant terms were left out: {named(fit.aliased)}. Earlier ones already hold all "
            "that they say.",
            stacklevel=4,
        )
    if (reason := fit.history.stop_reason) == "separable":
        which = f" Separating terms: {named(fit.separating)}." if fit.separating.any() else ""
        warnings.warn(WARNINGS["separable"] + which, stacklevel=4)
    elif reason == "stalled" and (fit.priors.is_likelihood or is_short()):
        warnings.warn(WARNINGS["stalled"], ConvergenceWarning, stacklevel=4)
    elif reason == "epochs" and is_short():
        warnings.warn(
            "Training ended short of the optimum. Raise epochs, or leave optimizer at its default.",
            ConvergenceWarning,
            stacklevel=4,
        )
