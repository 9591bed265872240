"""The order of work in a classifier's fit: add the pairs, choose the priors, train, and warn."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from minilearn.engine import listing
from minilearn.history import History
from minilearn.objective import Objective
from minilearn.refusals import WARNINGS
from minilearn.solvers import VISIBLE_MOVE, Posterior, separating_direction
from minilearn.tables.fitting import aliasing, monotone
from minilearn.tables.fitting.evidence import NEGLIGIBLE_GAIN, maximise_evidence
from minilearn.tables.fitting.leave_one_out import LeaveOneOut
from minilearn.tables.fitting.pairs import PairSearch, named_pairs
from minilearn.tables.fitting.prior import SHARED, Search
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms.effects import missing_indicators
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey

UNFINISHED = "Training ended short of the optimum. Raise epochs, or leave optimizer at its default."


class Fit(Search):
    """A finished fit, together with its rows. Its `objective` has the priors as its penalty.

    Newton's method chooses the priors. The user's training, if any, then starts afresh.
    """

    def __init__(
        self,
        data: TrainingRows,
        survey: Survey,
        settings: Any,
        l2: float | None,
        l1: float | None,
        train: Callable[[Objective, Encoding], History] | None,
    ) -> None:
        """`settings` is the classifier, which is only read. A penalty of None is to be chosen."""
        assert survey.labels is not None
        self.labels, self.contrasts = survey.labels, survey.labels.contrasts(settings.positive)
        self.weight_kind, self.has_counts = data.weight_kind, data.has_counts
        self.copies, encoding = data.copies, survey.encoding
        signs = monotone.signs(settings.monotone, encoding, self.labels, settings.positive)
        _check_has_terms(encoding)
        searched = None
        if isinstance(settings.interactions, str) and settings.interactions == "auto":
            searched = PairSearch(survey, data.count).run()
            encoding = searched.encoding
        elif settings.interactions is not None:
            all_smooth = settings.curves is True or settings.curves is np.True_
            pairs = named_pairs(survey, data.count, settings.interactions, all_smooth, signs)
            encoding = encoding.with_terms(pairs)

        first_l1 = 1 if l1 is None else l1  # any strength above 0, until it is chosen
        super().__init__(
            survey._replace(encoding=encoding), data.count, l2, first_l1, settings.epochs
        )
        priors, rows = self.priors, self.objective.rows
        if priors.is_likelihood:
            self._hold_unidentified()
        if searched:
            self.start_from(searched)
        if l1 is None:
            LeaveOneOut(self, data.weight_kind).choose_l1()
        if priors.is_learned.any() and maximise_evidence(self):
            LeaveOneOut(self, data.weight_kind).choose_l2()

        constraints = monotone.Monotone(self, signs) if signs else None
        if train:
            # Cap the learned strengths at `l2=1`. More changes little, but makes SGD diverge.
            np.minimum(priors.strengths, rows.total, out=priors.strengths, where=priors.is_learned)
            self.restart()
            self.history = train(self.objective, encoding)
            self.last_evaluated = self.coefficients
        else:
            minimum, self.history = self.finish(), History()
            self.history.rows = [{"epoch": i, "loss": v} for i, v in enumerate(minimum.values, 1)]
            self.history.steps, self.history.stop_reason = len(minimum.values), minimum.reason
        self._warn_of_stop(has_moved=constraints is not None and constraints.enforce())

        # A penalty spreads an effect over equal columns. Give all of it to the first of them.
        copies = aliasing.find_copies(rows, encoding, priors, self.labels.fractions * rows.total)
        self.objective.move_to(aliasing.move_to_parts(self.coefficients, encoding, copies).ravel())

    def _hold_unidentified(self) -> None:
        """Without a penalty, hold at 0 whatever the likelihood cannot determine.

        That is the reference levels, the first of several classes, and the redundant terms.
        """
        encoding, priors = self.encoding, self.priors
        candidates = aliasing.unpenalised_terms(encoding, priors) & (encoding.scales > 0)
        redundant = list(aliasing.find_dependencies(self.objective.rows, encoding, candidates))
        priors.bounds[:, redundant] = 0
        priors.bounds[:, encoding.references == np.arange(encoding.size)] = 0
        if priors.outputs > 1:
            priors.bounds[:, priors.groups == SHARED, 0] = 0
        if redundant:
            names = self._names(redundant)
            message = f"Redundant terms were left out: {names}. Each is a combination of others."
            warnings.warn(message, stacklevel=5)

    def _warn_of_stop(self, has_moved: bool) -> None:
        """Warn if there is no optimum, or if training ended over a standard error short of it."""
        objective, vector, reason = (
            self.objective,
            self.objective.vector(),
            self.history.stop_reason,
        )
        if reason == "separable":
            direction = separating_direction(objective, vector, self.plan)
            if direction is None and has_moved:  # only an effect that turns separated the classes
                self.history.stop_reason = "converged"
                return
            # Name the terms whose part in that direction visibly moves the log-odds.
            sizes = np.abs(0 * vector if direction is None else direction)
            sizes = sizes.reshape(-1, self.priors.outputs)[:-1].max(axis=1) * self.priors.scales
            moved = np.flatnonzero(sizes > VISIBLE_MOVE)
            which = f" Separating terms: {self._names(moved)}." if len(moved) else ""
            if np.isin(missing_indicators(self.encoding), moved).any():
                which += " A term for missing values affects only predictions, and not the summary."
            warnings.warn(WARNINGS["separable"] + which, stacklevel=5)
        elif reason in ("stalled", "epochs"):
            gradient = objective.slope_at(vector)[1]
            step = Posterior(self.plan.sampled(objective), vector, self.plan).precondition(gradient)
            is_short = self.priors.total * gradient @ step / 2 > NEGLIGIBLE_GAIN
            if is_short or (reason == "stalled" and self.priors.is_likelihood):
                message = WARNINGS["stalled"] if reason == "stalled" else UNFINISHED
                warnings.warn(message, ConvergenceWarning, stacklevel=5)

    def _names(self, indices: Any) -> str:
        order = self.encoding.reported
        return listing(self.encoding.coefficient_names[i] for i in order[np.isin(order, indices)])


def _check_has_terms(encoding: Encoding) -> None:
    if encoding.by_name and not encoding.size:
        reasons = list(encoding.reasons.items())[:20]
        why = "".join(f"\n  {encoding.names[i]!r}: {reason}" for i, reason in reasons)
        raise ValueError(
            f"No column of X can be learned from.{why}\nFor free text, turn it into numbers first: "
            "make_pipeline(TfidfVectorizer(), LogisticClassifier()).fit(X[column], y)."
        )
