"""The order of work in a classifier's fit: add the pairs, choose the priors, train, and warn."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine import Array, listing
from minilearn.history import History
from minilearn.objective import Objective
from minilearn.refusals import WARNINGS
from minilearn.solvers import VISIBLE_MOVE, Plan, Posterior, separating_direction
from minilearn.tables.fitting import aliasing, monotone
from minilearn.tables.fitting.evidence import NEGLIGIBLE_GAIN, maximise_evidence
from minilearn.tables.fitting.leave_one_out import LeaveOneOut
from minilearn.tables.fitting.pair_search import PairSearch
from minilearn.tables.fitting.pairs import named_pairs
from minilearn.tables.fitting.prior import SHARED, Priors, Search
from minilearn.tables.reading.labels import Contrasts, Labels
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms.effects import missing_indicators
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey


@dataclass
class Fit:
    """A finished fit, together with its rows."""

    encoding: Encoding
    labels: Labels
    contrasts: Contrasts
    weight_kind: str
    copies: int  # the number of rows that were merged into an equal row
    objective: Objective  # with the priors as its penalty, and its model at the optimum
    coefficients: Array  # a row for each column of the design matrix, and one for the biases
    last_point: Array  # coefficients near those, at which `objective` remembers its gradient
    plan: Plan
    priors: Priors
    history: History


def fit(
    data: TrainingRows,
    survey: Survey,
    settings: Any,
    l2: float | None,
    l1: float | None,
    train: Callable[[Objective, Encoding], History] | None,
) -> Fit:
    """Newton's method chooses the priors. The user's training, if any, then starts afresh.

    `settings` is the classifier, which is only read. A penalty of None is to be chosen.
    """
    labels, encoding = survey.labels, survey.encoding
    assert labels is not None
    contrasts = labels.contrasts(settings.positive)
    signs = monotone.signs(settings.monotone, encoding, labels, settings.positive)
    _check_has_terms(encoding)
    searched = None
    if isinstance(settings.interactions, str) and settings.interactions == "auto":
        searched = PairSearch(survey, data.count).run()
        encoding = searched.encoding
    elif settings.interactions is not None:
        all_smooth = settings.curves is True or settings.curves is np.True_
        pairs = named_pairs(survey, data.count, settings.interactions, all_smooth, signs)
        encoding = encoding.with_terms(pairs)

    given_l1 = 1 if l1 is None else l1  # any strength above 0, until it is chosen
    search = Search(survey._replace(encoding=encoding), data.count, l2, given_l1, settings.epochs)
    priors, rows = search.priors, search.objective.rows
    if priors.is_likelihood:
        _hold_unidentified(search)
    if searched:
        search.start_from(searched)
    if l1 is None:
        LeaveOneOut(search, data.weight_kind == "counts").choose_l1()
    if priors.is_learned.any() and maximise_evidence(search):
        LeaveOneOut(search, data.weight_kind == "counts").choose_l2()

    constraints = monotone.Monotone(search, signs) if signs else None
    if train:
        # Cap the learned strengths at `l2=1`. More changes little, but makes SGD diverge.
        np.minimum(priors.strengths, rows.total, out=priors.strengths, where=priors.is_learned)
        search.restart()
        history, last_point = train(search.objective, encoding), None
    else:
        minimum, history = search.finish(), History()
        history.rows = [{"epoch": i, "loss": loss} for i, loss in enumerate(minimum.values, 1)]
        history.steps, history.stop_reason = len(history), minimum.reason
        last_point = minimum.vector.reshape(-1, priors.outputs)
    has_moved = constraints is not None and constraints.enforce()
    _warn_of_stop(search, history, has_moved)

    # A penalty spreads an effect over equal columns. Give all of it to the first of them.
    copies = aliasing.find_copies(rows, encoding, priors, labels.fractions * rows.total)
    coefficients = aliasing.move_to_parts(search.coefficients, encoding, copies)
    search.objective.move_to(coefficients.ravel())
    return Fit(
        encoding=encoding,
        labels=labels,
        contrasts=contrasts,
        weight_kind=data.weight_kind,
        copies=data.copies,
        objective=search.objective,
        coefficients=coefficients,
        last_point=coefficients if last_point is None or has_moved else last_point,
        plan=search.plan,
        priors=priors,
        history=history,
    )


def _check_has_terms(encoding: Encoding) -> None:
    if encoding.by_name and not encoding.size:
        reasons = list(encoding.reasons.items())[:20]
        why = "".join(f"\n  {encoding.names[i]!r}: {reason}" for i, reason in reasons)
        raise ValueError(
            f"No column of X can be learned from.{why}\nFor free text, turn it into numbers first: "
            "make_pipeline(TfidfVectorizer(), LogisticClassifier()).fit(X[column], y)."
        )


def _hold_unidentified(search: Search) -> None:
    """Without a penalty, hold at 0 whatever the likelihood cannot determine.

    That is the reference levels, the first of several classes, and the redundant terms.
    """
    encoding, priors = search.encoding, search.priors
    candidates = aliasing.unpenalised_terms(encoding, priors) & (priors.bounds[1, :, 0] != 0)
    redundant = list(aliasing.find_dependencies(search.objective.rows, encoding, candidates))
    priors.bounds[:, redundant] = 0
    priors.bounds[:, encoding.references == np.arange(encoding.size)] = 0
    if priors.outputs > 1:
        priors.bounds[:, priors.groups == SHARED, 0] = 0
    if redundant:
        names = _names(encoding, redundant)
        message = f"Redundant terms were left out: {names}. Each is a combination of others."
        warnings.warn(message, stacklevel=5)


def _warn_of_stop(search: Search, history: History, has_moved: bool) -> None:
    """Warn if there is no optimum, or if training ended more than a standard error from it."""
    objective, vector, plan = search.objective, search.objective.vector(), search.plan
    if history.stop_reason == "separable":
        direction = separating_direction(objective, vector, plan)
        if direction is None and has_moved:  # only an effect that turns separated the classes
            history.stop_reason = "converged"
        else:
            warnings.warn(
                WARNINGS["separable"] + _separating_terms(search, direction), stacklevel=5
            )
    elif history.stop_reason in ("stalled", "epochs"):
        gradient = objective.slope_at(vector)[1]
        step = Posterior(plan.sampled(objective), vector, plan).precondition(gradient)
        is_short = search.priors.total * gradient @ step / 2 > NEGLIGIBLE_GAIN
        if history.stop_reason == "stalled" and (is_short or search.priors.is_likelihood):
            warnings.warn(WARNINGS["stalled"], ConvergenceWarning, stacklevel=5)
        elif is_short:
            warnings.warn(
                "Training ended short of the optimum. Raise epochs, or leave optimizer at its "
                "default.",
                ConvergenceWarning,
                stacklevel=5,
            )


def _separating_terms(search: Search, direction: Array | None) -> str:
    """A sentence that names the terms whose part in the direction visibly moves the log-odds."""
    if direction is None:
        return ""
    sizes = np.abs(direction.reshape(-1, search.priors.outputs)[:-1]).max(axis=1)
    moved = np.flatnonzero(sizes * search.priors.scales > VISIBLE_MOVE)
    sentence = f" Separating terms: {_names(search.encoding, moved)}." if len(moved) else ""
    if np.isin(missing_indicators(search.encoding), moved).any():
        sentence += " A term for missing values affects only predictions, and not the summary."
    return sentence


def _names(encoding: Encoding, indices: Any) -> str:
    order = encoding.reported
    return listing(encoding.coefficient_names[i] for i in order[np.isin(order, indices)])
