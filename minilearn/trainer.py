"""`Trainer`: a model, a loss and an optimizer, to be fitted to data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from minilearn.callbacks import ProgressBar
from minilearn.engine.checks import Array, NotFiniteError, Seed, check_instance
from minilearn.engine.forward import Output
from minilearn.losses import Loss, as_columns, predicted_classes
from minilearn.metrics import Metric, Scores, check_metrics, named_metrics
from minilearn.module import Module, apply_to_data
from minilearn.nn.cache import cached
from minilearn.nn.replay import replayed
from minilearn.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.training.checkpoint import Resumption
from minilearn.training.history import History
from minilearn.training.run import REMEDY, Callback, Run

ROSE = 10  # times the first loss: a fit that ends above that has gone wrong
WARNINGS = {
    "separable": "The loss has no minimum, as when the classes are separable, wholly or in part: "
    "the weights would grow without end. Pass l2 > 0 for a fit that has one.",
    "stalled": "No step lowers the loss any more, but this could not be confirmed as a minimum. "
    "The model may have kinks, or columns that are nearly copies of one another: try l2 > 0.",
}


class Trainer:
    """Trains `model` on `loss` with any optimizer. `rng` shuffles the batches.

    >>> from minilearn import SGD, BCELoss, Linear, Sequential, Sigmoid
    >>> model = Sequential(Linear(1, rng=0), Sigmoid())
    >>> trainer = Trainer(model, BCELoss(), SGD(lr=1), metrics=["accuracy"])
    >>> history = trainer.fit([0, 1, 2, 3], [0, 0, 1, 1], epochs=50)
    >>> trainer.predict([0.5, 2.5]), trainer.evaluate([0.5, 2.5], [0, 1])["accuracy"]
    (array([0, 1]), 1.0)
    """

    def __init__(
        self,
        model: Module,
        loss: Loss,
        optimizer: Optimizer,
        callbacks: Iterable[Callback] = (),
        metrics: Iterable[Metric] | Mapping[str, Metric] = (),
        rng: Seed = None,
    ) -> None:
        check_instance("optimizer", optimizer, Optimizer, "SGD(lr=0.1)")
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        for callback in self.callbacks:
            check_instance("Each callback", callback, Callback, "EarlyStopping()")
        self.metrics = named_metrics(metrics)
        self.rng = np.random.default_rng(rng)
        self.history = History()

    def fit(
        self,
        X: Any,
        y: Any = None,
        epochs: int = 100,
        batch_size: int | None = None,
        validation: Any = None,
        sample_weight: Any = None,
        l2: float = 0.0,
        tol: float | None = None,
        resume: str | PathLike[str] | None = None,
        *,
        l1: float = 0.0,
        penalty: Callable[[dict[str, Any]], Any] | None = None,
    ) -> History:
        """Train for `epochs` more epochs, or from the checkpoint `resume` to `epochs` in all.

        In place of `X` and `y`, `X` may be a stream: anything that yields batches of `(x, y)` or
        `(x, y, weights)` afresh each time it is iterated. `validation` is `(X, y)`,
        `(X, y, sample_weight)` or a stream; `val_loss` has no penalty in it.
        `tol` ends the fit once the loss has stayed within it for `optimizer.patience` epochs.
        """
        validation = _as_arguments(validation)
        check_instance("model", self.model, Module, "Sequential(Linear(8, 1), Sigmoid())")
        columns, before = self.model.columns, len(self.history)
        try:
            objective = Objective(self.model, self.loss, X, y, sample_weight, l2, l1, penalty)
            held_out = Objective(self.model, self.loss, *validation) if validation else None
            run = self.run(objective, held_out, epochs, batch_size, tol, resume)
        except Exception:
            if len(self.history) == before:
                self.model.columns = columns
            raise
        if self.history.stop_reason in WARNINGS:
            warnings.warn(WARNINGS[self.history.stop_reason], stacklevel=2)
        elif run.epoch > before:
            last = self.history[(self.history.restored_epoch or 0) - 1]["loss"]
            if last > ROSE * max(abs(run.first_loss), 1):
                warnings.warn(f"The loss rose to {last:.3g}. {REMEDY}", stacklevel=2)
        return self.history

    def predict(self, X: Any) -> Any:
        """Each row's class, of shape `(n,)`; `model(X)` gives the probabilities or scores.

        With several labels a row, it is 0 or 1 for each. For a regression, it is the values.
        """
        return apply_to_data(partial(_predictions, self.model, self.loss), self.model, X)

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, float]:
        """The loss, with no penalty, and the metrics, on these rows or on a stream of batches."""
        objective = Objective(self.model, self.loss, X, y, sample_weight)
        scores = Scores(objective)
        return {"loss": objective.value()} | {name: scores(m) for name, m in self.metrics.items()}

    def run(
        self,
        objective: Objective,
        validation: Objective | None = None,
        epochs: int = 100,
        batch_size: int | None = None,
        tol: float | None = None,
        resume: str | PathLike[str] | None = None,
        setup: Mapping[str, Any] | None = None,
    ) -> Run:
        """`fit`, given objectives. A checkpoint resumes only a run with the same `setup`."""
        check_metrics(self.metrics.values(), objective)
        if objective.is_penalised and objective.penalty.l1 is not None:
            self._warn_unless_proximal()
        has_progress = any(callback.shows_progress for callback in self.callbacks)
        callbacks = self.callbacks if has_progress else [ProgressBar(), *self.callbacks]
        objective, validation = cached(replayed(objective)), validation and replayed(validation)
        run = Run(self, callbacks, objective, validation, epochs, batch_size, tol)
        run.setup.update(setup or {})
        try:
            run.train(None if resume is None else Resumption(resume, run).restore)
        finally:
            self.optimizer.release()
        return run

    def _warn_unless_proximal(self) -> None:
        if not self.optimizer.is_proximal:
            warnings.warn(
                f"{type(self.optimizer).__name__} lowers the loss with its l1 penalty, but leaves "
                "no weight at exactly 0. For zeros, use Newton, LBFGS, SGD or Adam.",
                stacklevel=4,
            )

    def __repr__(self) -> str:
        parts = [type(self.model).__name__, repr(self.loss), repr(self.optimizer)]
        extras = {"callbacks": self.callbacks, "metrics": list(self.metrics)}
        parts += [f"{name}={items!r}" for name, items in extras.items() if items]
        return f"{type(self).__name__}({', '.join(parts)})"


def _as_arguments(validation: Any) -> tuple[Any, ...]:
    """`Objective`'s arguments for validation: a stream alone, or X, y and perhaps weights."""
    if validation is None:
        return ()
    if isinstance(validation, tuple | list):
        is_batch = (
            isinstance(b, tuple | list) and b and hasattr(b[0], "shape") for b in validation
        )
        if validation and all(is_batch):
            return (validation,)
        if len(validation) in (2, 3):
            return tuple(validation)
    elif isinstance(validation, Iterable) and not hasattr(validation, "shape"):
        return (validation,)
    raise TypeError(
        "validation must be (X_val, y_val), those and sample weights, or a stream of such batches."
    )


def _predictions(model: Module, loss: Loss, x: Any) -> Array:
    values, link = model.logits(x)
    values = as_columns(values, x.shape[0])
    if np.isnan(values).any():
        raise NotFiniteError("The model gives NaN for some rows. Look at model(X) to find them.")
    if link or loss.takes != "values":
        values = predicted_classes(Output(values, link), loss)
    return values[:, 0] if values.shape[1] == 1 else values
