"""`Trainer`: repeat the optimizer's step, measure, and call the callbacks."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np

from minilearn.arrays import NotFiniteError, Seed, check_amount, check_count
from minilearn.nn.losses import Loss
from minilearn.nn.module import Module
from minilearn.objective.objective import Objective, check_instance
from minilearn.optim.base import Optimizer
from minilearn.training.callbacks import Callback, ProgressBar
from minilearn.training.history import History
from minilearn.training.metrics import Metric, Scores, named_metrics

REMEDY = "The usual fix is to lower the learning rate, or to scale the columns with Standardize(X)."
WARNINGS = {
    "separable": "The classes are separable, wholly or in part, so the loss has no minimum and "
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
        y: Any,
        epochs: int = 100,
        batch_size: int | None = None,
        validation: tuple[Any, ...] | None = None,
        sample_weight: Any = None,
        l2: float = 0.0,
        tol: float | None = None,
        resume: str | PathLike[str] | None = None,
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
            objective = Objective(self.model, self.loss, X, y, sample_weight, l2)
            held_out = validation and Objective(self.model, self.loss, *validation)
            run = Run(self, objective, held_out or None, epochs, batch_size, tol)
            run.train(resume)
        except Exception:
            if len(self.history) == before:
                self.model.columns = columns
            raise
        finally:
            self.optimizer.release()
        if self.history.stop_reason in WARNINGS:
            warnings.warn(WARNINGS[self.history.stop_reason], stacklevel=2)
        elif (
            self.loss.links
            and run.epoch > before
            and self.history[-1]["loss"] > 10 * max(run.first_loss, 1)
        ):
            warnings.warn(
                f"The loss rose to {self.history[-1]['loss']:.3g}. {REMEDY}", stacklevel=2
            )
        return self.history


class Run:
    """One fit, as callbacks see it. `loss` is what the latest step returned."""

    def __init__(
        self,
        trainer: Trainer,
        objective: Objective,
        validation: Objective | None = None,
        epochs: int = 100,
        batch_size: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.trainer, self.objective, self.validation = trainer, objective, validation
        self.model, self.optimizer, self.history = trainer.model, trainer.optimizer, trainer.history
        self.epochs = check_count("epochs", epochs, least=0)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.tol = None if tol is None else check_amount("tol", tol)
        self.callbacks = sorted(trainer.callbacks, key=lambda callback: callback.runs_last)
        if not any(callback.shows_progress for callback in self.callbacks):
            self.callbacks.insert(0, ProgressBar())
        self.epoch = self.first_epoch = len(self.history)
        self.last_epoch = self.epoch + epochs
        self.loss = self.first_loss = math.nan
        self._may_meddle = not all(callback.only_watches for callback in self.callbacks)

    def stop(self, reason: str = "stopped") -> None:
        """End the fit after this step. The epoch is still measured and logged."""
        self.history.stop_reason = self.history.stop_reason or reason

    def measure(self) -> dict[str, float]:
        """The loss and the metrics of the model as it is now."""
        row = {}
        for prefix, objective in (("", self.objective), ("val_", self.validation)):
            if objective is not None:
                row[f"{prefix}loss"] = objective.value_at(objective.vector())
                if not prefix and not math.isfinite(row["loss"]):
                    raise NotFiniteError(f"The loss is {row['loss']}.")
                scores = Scores(objective)
                row |= {prefix + name: scores(m) for name, m in self.trainer.metrics.items()}
        return row

    def train(self, resume: str | PathLike[str] | None = None) -> None:
        with self.objective.remembering():
            self._train(resume)

    def _call(self, hook: str) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self)
        if self._may_meddle:
            self.objective.forget()

    def _train(self, resume: str | PathLike[str] | None) -> None:
        checkpoint = None
        if resume is not None:
            from minilearn.training.checkpoint import Resumption

            checkpoint = Resumption(resume, self)
        self.history.stop_reason = self.optimizer.stop_reason = None
        started = []
        try:
            for callback in self.callbacks:
                callback.on_fit_start(self)
                started.append(callback)
            if checkpoint is not None:
                checkpoint.restore(self)
            while self.epoch < self.last_epoch and not self.history.stop_reason:
                self.epoch += 1
                self._train_epoch()
                self._call("on_epoch_end")
            self.stop("epochs")
        except BaseException as error:
            self.history.stop_reason = "error" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            for callback in started:
                callback.on_fit_end(self)

    def _train_epoch(self) -> None:
        objective, size = self.objective, self.batch_size
        layout, last_finite = objective.layout, objective.vector()
        try:
            for batch in objective.batches(size, self.trainer.rng) if size else [objective]:
                self.loss = self.optimizer.step(batch)
                if math.isnan(self.first_loss):
                    self.first_loss = self.loss or 0.0
                self._call("on_step_end")
                if self.optimizer.stop_reason:
                    self.stop(self.optimizer.stop_reason)
                if self.history.stop_reason:
                    break
            row = {"epoch": self.epoch, **self.measure()}
            first = [
                self.first_loss,
                (self.history[self.first_epoch : self.first_epoch + 1] or [row])[0]["loss"],
            ]
            if row["loss"] > 1e10 * max(1, *map(abs, first)):
                raise NotFiniteError(f"The loss has grown to {row['loss']:.3g}.")
            self.history.rows.append(row)
        except NotFiniteError as error:
            layout.write(last_finite)
            raise NotFiniteError(
                f"Training diverged in epoch {self.epoch}. {error} The model keeps the parameters "
                f"that it had before this epoch. {REMEDY}"
            ) from error
        if self.tol is not None and self.epoch - self.first_epoch > self.optimizer.patience:
            losses = [row["loss"] for row in self.history[-self.optimizer.patience - 1 :]]
            if max(losses) - min(losses) <= self.tol:
                self.stop("converged")
