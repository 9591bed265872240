"""`ModuleClassifier`: any module as a scikit-learn classifier."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from minilearn.adam import Adam
from minilearn.callbacks import Callback
from minilearn.engine import Array, Output, Seed, check_instance, inputs, output_of, primitives
from minilearn.layers import Sequential, Sigmoid, Softmax
from minilearn.losses import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, Loss
from minilearn.metrics import as_scores
from minilearn.module import Module
from minilearn.optimizers import Optimizer
from minilearn.refusals import as_columns
from minilearn.tables.reading.labels import Labels, as_labels, check_present
from minilearn.tables.reading.levels import Counts
from minilearn.trainer import Trainer

ARRAYS = {"accept_sparse": "csr", "allow_nd": True}  # what a module may be given


class ModuleClassifier(ClassifierMixin, BaseEstimator):
    """Trains the module that `build(n_features, n_outputs, rng)` makes, on labels of any kind.

    `n_outputs` is 1 for two classes, and otherwise the number of classes. The module may end with
    `Sigmoid` or `Softmax`, or give logits. By default it is trained on the log loss by
    `Adam(0.01)`. `rng` seeds the module and the order of the batches.

    >>> from minilearn import Linear
    >>> classifier = ModuleClassifier(lambda inputs, outputs, rng: Linear(inputs, outputs, rng=rng))
    >>> classifier.fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"]).predict([[3]])
    array(['yes'], dtype=object)
    """

    def __init__(
        self,
        build: Callable[[int, int, np.random.Generator], Module],
        optimizer: Optimizer | None = None,
        loss: Loss | None = None,
        epochs: int = 100,
        batch_size: int | None = None,
        l2: float = 0.0,
        callbacks: Iterable[Callback] = (),
        rng: Seed = 0,
    ) -> None:
        self.build, self.optimizer, self.loss = build, optimizer, loss
        self.epochs, self.batch_size, self.l2 = epochs, batch_size, l2
        self.callbacks, self.rng = callbacks, rng

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Build a new module and train it. If that fails, the previous fitted model is kept."""
        if isinstance(self.build, Module) or not callable(self.build):
            raise TypeError(
                "build must be a function that makes a new module for each fit, such as "
                "lambda n_features, n_outputs, rng: Linear(n_features, n_outputs, rng=rng)."
            )
        x = check_array(X, estimator=self, **ARRAYS)
        check_present(y := as_labels(X, x.shape[0], y), first_row=0)
        weights = inputs.as_weights(sample_weight, X, x.shape[0])
        inputs.check_total(x.shape[0], 1 if weights is None else weights.sum())
        labels = Labels.learn(Counts.of(y, weights), y.dtype)

        rng, classes = np.random.default_rng(deepcopy(self.rng)), len(labels.classes)
        model = self.build(x.shape[1], 1 if classes == 2 else classes, rng)
        check_instance("The result of build", model, Module, "Linear(n_features, n_outputs)")
        model, loss = self._model_and_loss(model, x[:1], classes)
        optimizer = deepcopy(self.optimizer) or Adam(0.01)
        trainer = Trainer(model, loss, optimizer, self.callbacks, rng=rng)
        indices = np.maximum(labels.read(y), 0)  # a label may be unseen only in a row of no weight
        history = trainer.fit(x, indices, self.epochs, self.batch_size, None, weights, self.l2)

        validate_data(self, X, skip_check_array=True)  # notes the columns
        self.classes_, self.model_, self.loss_, self.history_ = labels.classes, model, loss, history
        return self

    def _model_and_loss(self, model: Module, row: Any, classes: int) -> tuple[Module, Loss]:
        """Under the default loss, a module that gives logits gets a `Sigmoid` or a `Softmax`."""
        values, link = output_of(as_columns(model(row), 1))
        if (outputs := values.shape[1]) != classes and (outputs, classes) != (1, 2):
            raise ValueError(
                f"The module has {outputs} outputs, but y has {classes} classes. Give its last "
                "layer the n_outputs that build is called with."
            )
        if self.loss is not None:
            return model, deepcopy(self.loss)
        if not link:
            model = Sequential(model, Sigmoid() if outputs == 1 else Softmax())
        return model, BCELoss() if outputs == 1 else CrossEntropyLoss()

    def _output(self, X: Any) -> Output:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, **ARRAYS)
        return output_of(as_columns(self.model_(x), x.shape[0]))

    def decision_function(self, X: Any) -> Array:
        """A score for each class. For two classes, one score, which is above 0 for the second."""
        output = self._output(X)
        if output.values.shape[1] == 1:
            return as_scores(output, self.loss_)[:, 0]
        return output.values if len(self.classes_) > 2 else np.diff(output.values)[:, 0]

    def predict(self, X: Any) -> Array:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0) * 1]

    def _gives_probabilities(self) -> bool:
        """The scores of a loss such as the hinge are no log-odds."""
        is_log_loss = self.loss is None or isinstance(self.loss, BCEWithLogitsLoss)
        return is_log_loss or getattr(self.loss, "takes", None) in (None, "probabilities")

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """A column for each class of `classes_`."""
        p = (output := self._output(X)).linked()
        if isinstance(self.loss_, BCEWithLogitsLoss):
            p = primitives.sigmoid(p)
        elif not output.link and self.loss_.takes != "probabilities":
            raise ValueError(
                "It is not known that the module gives probabilities. End it with Sigmoid() or "
                "Softmax(), or give the class of its loss the attribute takes = 'probabilities'."
            )
        return np.hstack([1 - p, p]) if p.shape[1] == 1 else p

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags
