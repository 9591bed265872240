"""`LogisticClassifier`: an encoder, `Linear` and `Sigmoid` or `Softmax`, as one estimator."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from numbers import Real
from threading import Lock
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from minilearn.engine import (
    Array,
    Batch,
    Seed,
    check_count,
    inputs,
    listing,
    map_parts,
    matrix,
    rows_of,
    single_threaded_blas,
)
from minilearn.history import History
from minilearn.layers import Sequential
from minilearn.metrics import Scores
from minilearn.objective import Objective
from minilearn.optimizers import Optimizer
from minilearn.solvers import Newton
from minilearn.tables import saved
from minilearn.tables.encoder import TableEncoder, TakesTables
from minilearn.tables.fitting import logistic
from minilearn.tables.fitting.copies import with_copies_merged
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.logistic import held_out_objective, linear_model
from minilearn.tables.fitting.prior import MIN_STEPS, SHARED
from minilearn.tables.inference.inference import Inference
from minilearn.tables.reading.labels import Contrasts, Labels, check_two_classes
from minilearn.tables.reading.levels import UNSEEN
from minilearn.tables.reading.table import clean_name
from minilearn.tables.reading.training_rows import TrainingRows, checked_batch, training_rows
from minilearn.tables.reports import effects, margins, query, summary
from minilearn.tables.reports.decisions import (
    Evaluation,
    cheapest_threshold,
    check_threshold,
    training_metrics,
)
from minilearn.tables.reports.results import Results
from minilearn.tables.terms.effects import spreads
from minilearn.tables.terms.encoding import Encoding
from minilearn.trainer import Trainer

_INFERENCE_LOCK = Lock()  # threads may ask for the first summary together


class LogisticClassifier(ClassifierMixin, TakesTables):
    """Logistic regression on a raw DataFrame, an array, a sparse matrix or Dask data.

        log-odds = intercept + the effect of each column (+ the effect of each pair of columns)

    - `l2` and `l1` penalise the standardised coefficients. "auto" chooses the strength from the
      data, and `l2=0` is plain maximum likelihood.
    - `curves=True` gives every number a learned curve, and `curves=["age"]` only those columns.
      `interactions` adds pairs of columns, and `monotone` makes effects only rise or only fall.
    - `reference` sets the level that a column's other levels are compared with, `positive` the
      class that reports speak of, and `threshold` the probability above which it is predicted.
    - `categorical`, `min_count` and `max_levels` are as in `TableEncoder`. The other arguments are
      as in `Trainer`, and the default optimizer is `Newton()`.

    >>> X = pd.DataFrame({"hours": [0, 1, 2, 3, 4, 5, 6, 7]})
    >>> y = ["fail", "fail", "pass", "fail", "pass", "fail", "pass", "pass"]
    >>> classifier = LogisticClassifier(l2=0).fit(X, y)
    >>> classifier.coef_.round(3), classifier.predict({"hours": 6}).tolist()
    (array([[0.594]]), ['pass'])
    """

    labels_: Labels
    coefficients_: Array
    spreads_: Array
    l2_: float
    l1_: float
    history_: History
    _inference: Inference | Fit  # the fit and its rows are kept until the summary is first needed

    def __init__(
        self,
        l2: float | str = "auto",
        curves: Any = False,
        categorical: Any = None,
        optimizer: Optimizer | None = None,
        callbacks: Any = (),
        metrics: Any = (),
        epochs: int = 1000,
        batch_size: int | None = None,
        tol: float | None = None,
        min_count: float | None = None,
        max_levels: int | None = None,
        rng: Seed = 0,
        *,
        l1: float | str = 0,
        interactions: Any = None,
        monotone: Any = None,
        reference: Any = None,
        positive: Any = None,
        threshold: float = 0.5,
    ) -> None:
        self.l2 = l2
        self.curves = curves
        self.categorical = categorical
        self.optimizer = optimizer
        self.callbacks = callbacks
        self.metrics = metrics
        self.epochs = epochs
        self.batch_size = batch_size
        self.tol = tol
        self.min_count = min_count
        self.max_levels = max_levels
        self.rng = rng
        self.l1 = l1
        self.interactions = interactions
        self.monotone = monotone
        self.reference = reference
        self.positive = positive
        self.threshold = threshold

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        validation: Any = None,
        resume: Any = None,
        *,
        weight_kind: str | None = None,
        clusters: Any = None,
    ) -> Self:
        """Fit from scratch. After an error or Ctrl-C, the classifier is as it was.

        `weight_kind` is "counts" or "sampling". By default the weights and the rows decide, and
        copies of a row bring no extra evidence. `clusters` labels rows that are not independent.
        """
        rows = rows_of(X, y, sample_weight, clusters)
        data = training_rows(rows, labelled=True, weight_kind=weight_kind)
        snapshot = data.copied()
        with single_threaded_blas():
            found = self._fit(snapshot or data, weight_kind, validation, resume)
            sizes = spreads(found.encoding, found.coefficients[:-1], found.objective.rows)
            # Rows that were not copied may be changed or freed by the user once `fit` returns.
            inference = found if snapshot else Inference.of(found)
        # One call sets everything, so that Ctrl-C leaves either the old model or the new one.
        self.__dict__.update(
            encoding_=found.encoding,
            labels_=found.labels,
            coefficients_=logistic.centred(found.coefficients),
            spreads_=sizes,
            l2_=float(found.priors.strengths[SHARED] / found.priors.total),
            l1_=float(found.priors.l1),
            history_=found.history,
            _inference=inference,
        )
        return self

    def _fit(self, data: TrainingRows, weight_kind: Any, validation: Any, resume: Any) -> Fit:
        """Check the settings, learn the encoding, and fit. The classifier is not changed."""
        l2, l1 = _strength("l2", self.l2), _strength("l1", self.l1)
        l2 = 0.0 if l2 is None and l1 != 0 else l2  # unless both are given, l1 replaces l2
        is_likelihood, epochs = l2 == l1 == 0, check_count("epochs", self.epochs, least=0)
        take_survey = partial(
            self._survey,
            # Newton needs no scaling, and an array that is not scaled need not be copied.
            standardize=self.optimizer is not None,
            reference=self.reference,
            clips=not is_likelihood,
            has_pairs=self.interactions is not None,
        )
        survey = take_survey(data)
        if weight_kind != "counts" and (merged := with_copies_merged(data, survey, is_likelihood)):
            data, survey = merged, take_survey(merged)
        self._warn_of_leaks(survey.encoding)
        labels = survey.labels
        assert labels is not None
        check_threshold(self.threshold, len(labels.classes))

        settings = self.optimizer, self.batch_size, self.tol, validation, resume
        needs_trainer = any(setting is not None for setting in settings)
        needs_trainer |= bool(self.callbacks or self.metrics) or epochs < MIN_STEPS
        train = partial(self._train, labels, validation, resume) if needs_trainer else None
        return Fit(data, survey, self, l2, l1, train)

    def _train(
        self, labels: Labels, validation: Any, resume: Any, objective: Objective, encoding: Encoding
    ) -> History:
        """Train with the user's optimizer, callbacks and limits."""
        model, optimizer = cast(Sequential, objective.model), deepcopy(self.optimizer) or Newton()
        metrics = training_metrics(self.metrics, labels.number_of(self.positive), self.threshold)
        trainer = Trainer(model, objective.loss, optimizer, self.callbacks, metrics, self.rng)
        held_out = held_out_objective(model, encoding, labels, *validation) if validation else None
        # A checkpoint resumes only a run that had the same terms and penalty.
        penalty = objective.penalty
        strengths = [penalty.diagonal.sum(), 0 if penalty.l1 is None else penalty.l1.sum()]
        setup = {"terms": encoding.coefficient_names, "penalty": [f"{s:.4g}" for s in strengths]}
        return trainer.run(
            objective, held_out, self.epochs, self.batch_size, self.tol, resume, setup
        ).history

    @property
    def inference_(self) -> Inference:
        """The estimates and tests behind `summary`. They are computed when first needed."""
        with _INFERENCE_LOCK, single_threaded_blas():
            if isinstance(self._inference, Fit):
                self._inference = Inference.of(self._inference)
            return self._inference

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy holds the summary, and never the rows."""
        state = super().__getstate__()
        return state | {"_inference": self.inference_} if "_inference" in state else state

    @property
    def classes_(self) -> Array:
        """The labels in sorted order, which is that of the columns of `predict_proba`."""
        return self.labels_.classes

    @property
    def contrasts_(self) -> Contrasts:
        """Which log-odds the reports give: of the positive class, or each against the first."""
        return self.labels_.contrasts(self.positive)

    @property
    def encoder_(self) -> TableEncoder:
        """The fitted encoder: `model_(encoder_.transform(X))` gives the probabilities."""
        limits = self.min_count, self.max_levels
        encoder = TableEncoder(self.categorical, self.curves, self.optimizer is not None, *limits)
        encoder.encoding_ = self.encoding_
        return encoder

    @property
    def model_(self) -> Sequential:
        """The fit as a module that reads the encoder's columns."""
        return linear_model(self.encoding_.to_reported @ self.coefficients_)

    @property
    def coef_(self) -> Array:
        """In the columns' units, of shape (1, terms), or (classes, terms) against the first."""
        return logistic.against_first(self.encoding_.to_user_units @ self.coefficients_)[:-1].T

    @property
    def intercept_(self) -> Array:
        """The log-odds where every number is 0 and every level is its column's reference."""
        return logistic.against_first(self.encoding_.to_user_units @ self.coefficients_)[-1]

    @property
    def interactions_(self) -> list[tuple[Any, ...]]:
        """The pairs of columns that have a joint effect."""
        return self.effect_names_[self.n_features_in_ :]

    @property
    def effect_names_(self) -> list[Any]:
        """Every input column, and then each pair. `spreads_` has their standard deviations."""
        return effects.effect_names(self.encoding_)

    @property
    def units_(self) -> dict[str, float]:
        """A typical change in each term that has units: a standard deviation, or a single step."""
        encoding, numbers = self.encoding_, self.encoding_.numbers
        steps = np.where(numbers.is_two_valued, np.ptp(numbers.ranges, axis=0), numbers.std)
        units = dict(zip(numbers.names(encoding.names), steps.tolist()))
        for term in (term for term in encoding.terms if len(term.columns) > 1):
            indices = [numbers.index_of[i] for i in term.columns if i in numbers.index_of]
            units |= dict.fromkeys(term.names(encoding.names), float(steps[indices].prod()))
        return units

    @property
    def importances_(self) -> Array:
        """For each input column, the standard deviation of its effect over the training rows.

        A pair's variance is shared between its two columns.
        """
        variances = self.spreads_[: self.n_features_in_] ** 2
        pairs = slice(self.n_features_in_, None)
        for columns, spread in zip(self.encoding_.effects[pairs], self.spreads_[pairs]):
            variances[list(columns)] += spread**2 / len(columns)
        return np.sqrt(variances)

    def decision_function(self, X: Any) -> Any:
        """The log-odds of `classes_[1]`. With more classes, a score for each; they add up to 0."""
        return map_parts(partial(self._of_logits, _scores), X)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each of `classes_`, as a column."""
        return map_parts(partial(self._of_logits, logistic.class_probabilities), X)

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, which stays finite where that rounds to 0."""
        return map_parts(partial(self._of_logits, logistic.log_probabilities), X)

    def predict(self, X: Any) -> Any:
        """The positive class where its probability is above `threshold`; of many, the likeliest."""
        check_is_fitted(self)
        return map_parts(lambda part: self.classes_[self._class_numbers(part)], X)

    def _of_logits(self, function: Callable[[Array], Array], X: Any) -> Array:
        cells = self._cells(X)
        design = matrix(self.encoding_.design(*cells))
        blocks = (design.block(rows) for rows in design.blocks())
        return function(np.concatenate([logistic.logits(x, self.coefficients_) for x in blocks]))

    def _class_numbers(self, X: Any) -> Array:
        p = self._of_logits(logistic.class_probabilities, X)
        positive, threshold = self._decision()
        if p.shape[1] > 2:
            return p.argmax(axis=1)
        return np.where(p[:, positive] > threshold, positive, 1 - positive)

    def _decision(self) -> tuple[int, float]:
        """The positive class's number and the threshold. Both may be changed after the fit."""
        threshold = check_threshold(self.threshold, len(self.classes_))
        return self.labels_.number_of(self.positive), threshold

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. A class that training never saw counts as a miss."""
        check_is_fitted(self)
        hits, known, total, rows = rows_of(X, y, sample_weight).reduce(self._hits)
        inputs.check_total(rows, total)
        if not known:
            self.evaluate(X, y)  # raises, and names the labels
        return float(hits / total)

    def _hits(self, batch: Batch) -> tuple[float, int, float, int]:
        """The weight predicted rightly, the known labels, the total weight and the rows."""
        X, y, weights, *_ = checked_batch(True, batch)
        true, weights = self.labels_.read(y), np.ones(len(y)) if weights is None else weights
        hits = weights[true == self._class_numbers(X)].sum()
        return hits, int(np.sum(true != UNSEEN)), weights.sum(), len(y)

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> Evaluation:
        """Scores beside the base rate's, each class's precision and recall, and the confusion."""
        return Evaluation(self.scores_on(X, y, sample_weight), self.labels_, *self._decision())

    def scores_on(self, X: Any, y: Any, sample_weight: Any = None) -> Scores:
        """Any metric on these rows: `scores_on(X, y)("f1")`. Class 1 is the positive class."""
        check_is_fitted(self)
        (positive, threshold), labels = self._decision(), self.labels_
        model = linear_model(self.coefficients_ if positive else -self.coefficients_)
        labels = labels if positive else labels.swapped()
        objective = held_out_objective(model, self.encoding_, labels, X, y, sample_weight)
        return Scores(objective) if len(self.classes_) > 2 else Scores(objective, threshold)

    def choose_threshold(
        self,
        X: Any,
        y: Any,
        false_positive: float = 1,
        false_negative: float = 1,
        sample_weight: Any = None,
    ) -> float:
        """Set `threshold` to minimise the total cost of the mistakes, and return it.

        Use rows that the model was not fitted on.
        """
        check_is_fitted(self)
        check_two_classes("choose_threshold", len(self.classes_))
        true, p, weights = self.scores_on(X, y, sample_weight).predictions
        costs = false_positive, false_negative
        self.threshold = cheapest_threshold(true[:, 0] == 1, p[:, 0], weights, *costs)
        return self.threshold

    def summary(self, alpha: float = 0.05, by: str = "term") -> pd.DataFrame:
        """Unshrunk estimates, tests and intervals by term; `by="column"` gives joint tests."""
        return summary.summary_table(self._results(), alpha, by)

    def report(self, units: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """The summary as text for a paper: counts, events, odds ratios, intervals and p-values.

        `units={"income": 10_000}` gives a number's odds ratio for a change of that size.
        """
        return summary.report_table(self._results(), units, alpha)

    def marginal_effects(
        self, X: Any, alpha: float = 0.05, *, sample_weight: Any = None, units: Any = None
    ) -> pd.DataFrame:
        """Each term's effect on the probability, averaged over the complete rows of X.

        A number gets its derivative, and a level or an indicator its difference from the reference.
        They come from the summary's unshrunk estimates, with errors by the delta method. `units` is
        as in `report`.
        """
        return margins.marginal_effects(self._results(), X, alpha, sample_weight, units)

    def predict_interval(self, X: Any, alpha: float = 0.05) -> Any:
        """Each row's probability under the summary's unshrunk estimates, with its interval.

        A row with a missing value or an unseen level gets NaN.
        """
        return map_parts(partial(margins.predict_interval, self._results(), alpha), X)

    def _results(self) -> Results:
        check_is_fitted(self)
        model = self.encoding_, self.classes_, self.contrasts_, self.coefficients_
        return Results(*model, self.l2_, self.l1_, self.inference_)

    def effect(self, column: Any) -> pd.DataFrame:
        """The effect of a column, or of a pair, on the log-odds, with a 95% interval."""
        check_is_fitted(self)
        ignored = set(np.flatnonzero(self.columns_["treatment"] == "ignored").tolist())
        used = {name: i for i, name in enumerate(self.effect_names_) if i not in ignored}
        is_pair = isinstance(column, tuple | list)
        name = tuple(map(clean_name, column)) if is_pair else clean_name(column)
        if is_pair and name not in used and name[::-1] in self.interactions_:
            table = self.effect(name[::-1])
            return table.assign(value=table["second_value"], second_value=table["value"])
        if name not in used:
            raise ValueError(f"The model has no column {column!r}. Use {listing(used, 30)}.")
        return effects.effect_table(self._results(), used[name])

    def explain(self, X: Any) -> Any:
        """Each effect's part in each row's log-odds of the positive class, after the "baseline".

        The baseline is the log-odds of the average training row, and the columns add up to the
        row's log-odds. With more than two classes, each class has its columns, against the first.
        """
        return map_parts(partial(effects.explain, *self._as_reported()), X)

    def reasons(self, X: Any, top: int = 3) -> Any:
        """For each row, the `top` effects that push it most towards the positive class.

        The strongest is named in `column_1`, with the row's cell in `value_1` and its part of the
        log-odds in `effect_1`. If fewer push that way, the last are empty. With more than two
        classes, they push towards the likeliest, which is in `class`.
        """
        top = check_count("top", top)
        return map_parts(partial(effects.reasons, *self._as_reported(), top), X)

    def to_sql(self, table: str | tuple[str, ...] = "rows", *, keep: Any = ()) -> str:
        """One SELECT for SQLite, DuckDB or PostgreSQL that scores the raw columns of `table`.

        It returns the columns named in `keep`, and the positive class's `probability`. With more
        than two classes, each has a column `probability_<class>`.
        """
        return query.to_sql(*self._as_reported(), table, keep)

    def _as_reported(self) -> tuple[Encoding, Array, Array]:
        """The encoding, the coefficients that reports speak of, and their classes."""
        check_is_fitted(self)
        if len(self.classes_) > 2:
            return self.encoding_, logistic.against_first(self.coefficients_), self.classes_
        positive = self.classes_[[self.labels_.number_of(self.positive)]]
        return self.encoding_, self.coefficients_ @ self.contrasts_.matrix, positive

    def to_saved(self) -> dict[str, Any]:
        """What `save` writes."""
        check_is_fitted(self)
        return saved.to_saved(self)

    @classmethod
    def from_saved(cls, content: dict[str, Any]) -> Self:
        saved.fill(classifier := cls(), content)
        return classifier


def _strength(name: str, value: Any) -> float | None:
    """The checked value of `l2` or `l1`, or None for "auto"."""
    if isinstance(value, str) and value == "auto":
        return None
    if value is True or not (isinstance(value, Real) and 0 <= float(value) < np.inf):
        raise ValueError(f"{name} must be 'auto' or a number of at least 0, not {value!r}.")
    return float(value)


def _scores(z: Array) -> Array:
    return z[:, 0] if z.shape[1] == 1 else z
