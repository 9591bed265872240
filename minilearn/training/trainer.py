"""`Trainer`: a model, a loss and an optimizer, to be fitted to data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np

from minilearn.checks import Seed, check_instance
from minilearn.nn.losses import Loss
from minilearn.nn.module import Module
from minilearn.objective.cache import cached
from minilearn.objective.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.training.callbacks import ProgressBar
from minilearn.training.checkpoint import Resumption
from minilearn.training.history import History
from minilearn.training.metrics import Metric, named_metrics
from minilearn.training.run import REMEDY, Callback, Run

ROSE = 10  # times the first loss: a fit that ends above that has gone wrong
WARNINGS = {
    "separable": "The loss has no minimum, as when the classes are separable, wholly or in part: "
    "the weights would grow without end. Pass l2 > 0 for a fit that has one.",
    "stalled": "No step lowers the loss any more, but this could not be confirmed as a minimum. "
    "The model may have kinks, or columns that are nearly copies of one another: try l2 > 0.",
}


class Trainer:
    """Trains `model` on `loss` with any optimizer. `rng` shuffles the batches."""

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
        validation: tuple[Any, ...] | None = None,
        sample_weight: Any = None,
        l2: float = 0.0,
        tol: float | None = None,
        resume: str | PathLike[str] | None = None,
        *,
        l1: float = 0.0,
        penalty: Callable[[dict[str, Any]], Any] | None = None,
    ) -> History:
        """Train for `epochs` more epochs, or from the checkpoint `resume` to `epochs` in all.

        `validation` is `(X, y)` or `(X, y, sample_weight)`; `val_loss` has no penalty in it.
        `tol` ends the fit once the loss has stayed within it for `optimizer.patience` epochs.
        """
        if not (validation is None or (type(validation) in (tuple, list) and len(validation) > 1)):
            raise TypeError("validation must be (X_val, y_val), or those and sample weights.")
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
        has_progress = any(callback.shows_progress for callback in self.callbacks)
        callbacks = self.callbacks if has_progress else [ProgressBar(), *self.callbacks]
        run = Run(self, callbacks, cached(objective), validation, epochs, batch_size, tol)
        run.setup.update(setup or {})
        try:
            run.train(None if resume is None else Resumption(resume, run).restore)
        finally:
            self.optimizer.release()
        return run
