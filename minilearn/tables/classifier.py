"""`LogisticClassifier`: an encoder, `Linear` and `Sigmoid` or `Softmax`, as one estimator."""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from minilearn import arrays
from minilearn.arrays import Array, Seed
from minilearn.nn.layers import Linear, Sequential, Sigmoid, Softmax
from minilearn.nn.losses import BCELoss, CrossEntropyLoss, Loss
from minilearn.nn.primitives import sigmoid, softmax
from minilearn.objective.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.newton import Newton
from minilearn.partitions import map_rows, pieces_of
from minilearn.tables import saved, summary, survey
from minilearn.tables.encoder import TableEncoder, TakesTables
from minilearn.tables.encoding import Encoding
from minilearn.tables.evaluation import Evaluation
from minilearn.tables.fitting import fit_linear
from minilearn.tables.labels import Labels
from minilearn.tables.levels import UNSEEN
from minilearn.tables.table import Table, clean_name
from minilearn.threads import single_threaded_blas
from minilearn.training.history import History
from minilearn.training.metrics import Scores
from minilearn.training.trainer import Run, Trainer

NAME = "LogisticClassifier"
MOST_EXPLAINED = 2**28  # cells in one result: 2 GB


class LogisticClassifier(ClassifierMixin, TakesTables):
    """Logistic regression on a raw DataFrame, an array, a sparse matrix or Dask data.

    `l2` penalises the standardised coefficients: "auto" chooses it by marginal likelihood, and 0
    is plain maximum likelihood. `curves=True` gives each number column a learned curve.
    `categorical`, `min_count` and `max_levels` are `TableEncoder`'s. The rest are `Trainer`'s, and
    the optimizer is `Newton()` by default.
    """

    def __init__(
        self,
        l2: float | str = "auto",
        curves: bool = False,
        categorical: Any = None,
        optimizer: Optimizer | None = None,
        callbacks: Any = (),
        metrics: Any = (),
        epochs: int = 1000,
        batch_size: int | None = None,
        tol: float | None = None,
        min_count: float = 5,
        max_levels: int = 100,
        rng: Seed = 0,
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

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, validation: Any = None, resume: Any = None
    ) -> Self:
        """Fit from scratch. A weight counts as that many rows. An error changes nothing."""
        if not (self.l2 == "auto" or (isinstance(self.l2, Real) and 0 <= float(self.l2) < np.inf)):
            raise ValueError(f"l2 must be 'auto' or a number of at least 0, not {self.l2!r}.")
        encoder = self._new_encoder()
        data, labels = encoder.learn(pieces_of(X, y, sample_weight), labelled=True)
        assert labels is not None
        encoding, model = encoder.encoding_, _base_rate_model(encoder.encoding_, labels)
        data = data.map(partial(_encoded, encoding, labels, True))
        objective = Objective(model, _loss(labels), data, None)
        del data  # on a cluster, this frees the raw partitions

        optimizer = deepcopy(self.optimizer) or Newton()
        trainer = Trainer(model, objective.loss, optimizer, self.callbacks, self.metrics, self.rng)
        held_out = validation and _objective(model, encoding, labels, *validation)
        run = Run(trainer, objective, held_out or None, self.epochs, self.batch_size, self.tol)

        def train() -> History:
            run.train(resume)
            return run.history

        asked = self.optimizer, self.batch_size, self.tol, validation, resume
        is_plain = not (any(asked) or self.callbacks or self.metrics or self.epochs < 200)
        l2 = None if self.l2 == "auto" else float(self.l2)
        with single_threaded_blas(), objective.remembering():
            fitted = fit_linear(objective, encoding, l2, None if is_plain else train)
        self.history_, self.uncertainty_ = fitted
        self.encoding_, self.labels_, self.model_ = encoding, labels, model
        return self

    def _new_encoder(self) -> TableEncoder:
        # Newton needs no scaling, and without it an array of numbers is used where it lies.
        standardize = self.optimizer is not None
        limits = self.min_count, self.max_levels
        return TableEncoder(self.categorical, self.curves, standardize, *limits)

    @property
    def encoder_(self) -> TableEncoder:
        """The fitted encoder: `model_(encoder_.transform(X))` gives the probabilities."""
        encoder = self._new_encoder()
        encoder.encoding_ = self.encoding_
        return encoder

    @property
    def classes_(self) -> Array:
        return self.labels_.classes

    @property
    def l2_(self) -> float:
        """The strength that the linear terms were penalised with."""
        return self.uncertainty_.l2

    @property
    def coef_(self) -> Array:
        """In the user's units: (1, terms), or (classes, terms) against the first class."""
        return summary.own_units(self.encoding_, *self._against_first())[0]

    @property
    def intercept_(self) -> Array:
        return summary.own_units(self.encoding_, *self._against_first())[1]

    @property
    def importances_(self) -> Array:
        """For each input column, the sum of its standardised coefficients' sizes."""
        terms, weight = self.encoding_.terms, self.model_[0].weight.value
        spread, cores = np.where(terms.is_ramp, 0.5, terms.spread), self.encoding_.cores
        spread[list(cores)] = list(cores.values())
        sizes = np.abs(weight).sum(axis=1) * spread
        return np.bincount(terms.source, sizes, self.n_features_in_)

    def _against_first(self, drop_first: bool = False) -> tuple[Array, Array]:
        check_is_fitted(self)
        weight, bias = self.model_[0].weight.value, self.model_[0].bias.value
        if len(bias) == 1:
            return weight, bias
        return (weight - weight[:, :1])[:, int(drop_first) :], (bias - bias[0])[int(drop_first) :]

    def decision_function(self, X: Any) -> Any:
        """Log-odds of `classes_[1]`; with more classes, of each against the first."""
        if arrays.is_dask(X):
            return map_rows(self.decision_function, X)
        matrix = self._encode(X)
        z = self.model_[0](matrix)
        return z[:, 0] if z.shape[1] == 1 else z - z[:, :1]

    def predict_proba(self, X: Any) -> Any:
        """One column for each of `classes_`."""
        if arrays.is_dask(X):
            return map_rows(self.predict_proba, X)
        z = self.decision_function(X)
        return sigmoid(np.multiply.outer(z, [-1.0, 1.0])) if z.ndim == 1 else softmax(z)

    def predict(self, X: Any) -> Any:
        """The likeliest class of each row, in the user's own labels."""
        if arrays.is_dask(X):
            return map_rows(self.predict, X)
        numbers = self._class_numbers(X)
        return self.classes_[numbers]

    def _class_numbers(self, X: Any) -> Array:
        z = self.decision_function(X)
        return (z > 0).astype(int) if z.ndim == 1 else z.argmax(axis=1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. A class that training never saw counts as a miss."""
        check_is_fitted(self)
        hits, known, total, rows = pieces_of(X, y, sample_weight).reduce(self._hits)
        arrays.check_total(rows, total)
        if not known:
            self.evaluate(X, y)  # raises, and names the labels
        return float(hits / total)

    def _hits(self, *piece: Any) -> tuple[float, int, float, int]:
        X, y, weights, _ = survey.checked_piece(True, *piece)
        true, weights = self.labels_.read(y), np.ones(len(y)) if weights is None else weights
        hits = weights[true == self._class_numbers(X)].sum()
        return hits, int(np.sum(true != UNSEEN)), weights.sum(), len(y)

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> Evaluation:
        """Accuracy, log loss and ROC AUC beside the base rate's, and the confusion matrix."""
        return Evaluation.of(self.scores_on(X, y, sample_weight), self.labels_)

    def scores_on(self, X: Any, y: Any, sample_weight: Any = None) -> Scores:
        """Any metric on these rows: `scores_on(X, y)("f1")`."""
        check_is_fitted(self)
        return Scores(_objective(self.model_, self.encoding_, self.labels_, X, y, sample_weight))

    def summary(self) -> pd.DataFrame:
        """A row for each term, or each curve: estimate, error, test, 95% interval, odds ratio."""
        weight, bias = self._against_first(drop_first=True)
        classes = self.classes_.tolist()
        return summary.coefficient_table(self.encoding_, weight, bias, self.uncertainty_, classes)

    def effect(self, column: Any) -> pd.DataFrame:
        """One column's effect on the log-odds over its values or levels, with a 95% interval."""
        weight, _ = self._against_first(drop_first=True)
        table = self.columns_
        used = list(table.index[table["treatment"] != "ignored"])
        if clean_name(column) not in used:
            raise ValueError(f"The model has no column {column!r}. Use {arrays.listing(used, 30)}.")
        i, classes = self.encoding_.names.index(clean_name(column)), self.classes_.tolist()
        return summary.effect_table(self.encoding_, weight, self.uncertainty_, i, classes)

    def explain(self, X: Any) -> Any:
        """Each column's part in each row's log-odds. With "baseline" they add up to it.

        The baseline is the log-odds of the average training row. With more than two classes,
        the columns are pairs of a class and a column.
        """
        if arrays.is_dask(X):
            return map_rows(self.explain, X)
        matrix, (weight, bias) = self._encode(X), self._against_first()
        terms, names = self.encoding_.terms, self.encoding_.names
        if matrix.shape[0] * len(names) * len(bias) > MOST_EXPLAINED:
            raise ValueError(
                f"That is over {MOST_EXPLAINED:,} numbers. Explain fewer rows at once."
            )
        parts = np.zeros((matrix.shape[0], len(bias), 1 + len(names)))
        parts[:, :, 0] = bias + terms.mean @ weight
        columns, starts = np.unique(terms.source, return_index=True)
        for rows in arrays.block_slices(matrix) if len(columns) else ():
            block = arrays.block(matrix, rows)
            centred = (block.toarray() if arrays.is_sparse(block) else block) - terms.mean
            for k in range(len(bias)):
                parts[rows, k, 1 + columns] = np.add.reduceat(
                    centred * weight[:, k], starts, axis=1
                )
        first = "(baseline)" if "baseline" in names else "baseline"
        labels = pd.Index([first, *names], tupleize_cols=False)
        if len(bias) > 1:
            labels = pd.MultiIndex.from_product([self.classes_, labels], names=["class", "column"])
        index = X.index if arrays.is_pandas(X) else None
        return pd.DataFrame(parts.reshape(len(parts), len(labels)), index, labels, copy=False)

    def to_saved(self) -> dict[str, Any]:
        """What `save` writes."""
        check_is_fitted(self)
        return saved.describe(self)

    @classmethod
    def from_saved(cls, content: dict[str, Any]) -> Self:
        saved.fill(classifier := cls(), content)
        return classifier


def _loss(labels: Labels) -> Loss:
    return BCELoss() if len(labels.classes) == 2 else CrossEntropyLoss()


def _base_rate_model(encoding: Encoding, labels: Labels) -> Sequential:
    log_shares = np.log(labels.shares)
    binary = len(log_shares) == 2
    linear = Linear(encoding.width, 1 if binary else len(log_shares), rng=0)
    bias = np.diff(log_shares) if binary else log_shares - log_shares.mean()
    linear.set_parameters({"weight": np.zeros(linear.weight.shape), "bias": bias})
    return Sequential(linear, Sigmoid() if binary else Softmax())


def _encoded(
    encoding: Encoding, labels: Labels, in_training: bool, X: Any, y: Any, weights: Any, first: int
) -> tuple[Any, ...]:
    codes = labels.read(y)
    if (unseen := codes == UNSEEN if weights is None else (codes == UNSEEN) & (weights > 0)).any():
        raise labels.unknown(y, unseen)
    is_checked = in_training and (weights is None or weights.all())
    matrix = encoding.matrix(Table(X, first), NAME, not in_training, is_checked)
    matrix = encoding.for_training(matrix) if in_training else matrix
    return matrix, np.maximum(codes, 0), weights, first


def _objective(model: Sequential, encoding: Encoding, labels: Labels, *data: Any) -> Objective:
    """Over rows that the encoding was not learned from."""
    checked = pieces_of(*data).map(partial(survey.checked_piece, True))
    encoded = checked.map(partial(_encoded, encoding, labels, False))
    return Objective(model, _loss(labels), encoded, None)
