"""`Run`: the loop that repeats the optimizer's step, measures, and calls the callbacks."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from minilearn.engine.checks import (
    NotFiniteError,
    UndefinedGradientError,
    as_call,
    check_amount,
    check_count,
)
from minilearn.metrics import Scores
from minilearn.objective import Objective

REMEDY = "The usual fix is to lower the learning rate, or to scale the columns with Standardize(X)."
DIVERGED = 1e10  # times the first loss


class Callback:
    """Subclass this and define any of the four hooks. Each is given the `Run`.

    >>> class HalveRate(Callback):
    ...     def on_epoch_end(self, run):
    ...         run.optimizer.lr /= 2
    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> trainer = Trainer(Linear(1), MSELoss(), SGD(0.2), [HalveRate()])
    >>> history = trainer.fit([0], [8], epochs=2)
    >>> trainer.optimizer
    SGD(lr=0.05)
    """

    shows_progress = False  # if one does, the trainer adds no progress bar of its own
    runs_last = False  # it is called after all callbacks without this mark

    def __init_subclass__(cls) -> None:
        for name in vars(cls):
            if re.fullmatch(r"on_\w+_(begin|start|end)", name) and not hasattr(Callback, name):
                raise TypeError(
                    f"{cls.__name__}.{name} would never be called. The hooks are on_fit_start, "
                    "on_step_end (after each batch), on_epoch_end and on_fit_end. Rename it."
                )

    def on_fit_start(self, run: Run) -> None:
        """Before the first step."""

    def on_step_end(self, run: Run) -> None:
        """After each step of the optimizer."""

    def on_epoch_end(self, run: Run) -> None:
        """After the epoch's row has joined the history."""

    def on_fit_end(self, run: Run) -> None:
        """At the end, also if an exception ended the fit."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, text, arrays, generators, lists and dicts."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave. It is called after `on_fit_start`."""

    def __repr__(self) -> str:
        return as_call(self)


class Run:
    """One fit, as callbacks see it. `loss` is what the latest step returned.

    >>> class StopBelow(Callback):
    ...     def on_step_end(self, run):
    ...         if run.loss < 5:
    ...             run.stop("good enough")
    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> Trainer(Linear(1), MSELoss(), SGD(0.25), [StopBelow()]).fit([0], [8])
    History(3 epochs, stop_reason='good enough', loss=1)
    """

    def __init__(
        self,
        trainer: Any,
        callbacks: Sequence[Callback],
        objective: Objective,
        validation: Objective | None,
        epochs: int,
        batch_size: int | None,
        tol: float | None,
    ) -> None:
        self.trainer, self.objective, self.validation = trainer, objective, validation
        self.model, self.optimizer, self.history = trainer.model, trainer.optimizer, trainer.history
        self.callbacks = sorted(callbacks, key=lambda callback: callback.runs_last)
        self.epochs = check_count("epochs", epochs, least=0)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.tol = None if tol is None else check_amount("tol", tol)
        self.epoch = self.first_epoch = len(self.history)
        self.last_epoch = self.epoch + epochs
        self.loss = self.first_loss = math.nan
        self.setup: dict[str, Any] = {}  # what else a checkpoint must share with it to be resumed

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
                if metrics := self.trainer.metrics:
                    scores = Scores(objective)
                    row |= {prefix + name: scores(metric) for name, metric in metrics.items()}
        return row

    def train(self, restore: Callable[[Run], None] | None = None) -> None:
        """`restore` may put back an earlier state, once the callbacks have started."""
        self.history.stop_reason = self.history.restored_epoch = self.optimizer.stop_reason = None
        started = []
        try:
            for callback in self.callbacks:
                callback.on_fit_start(self)
                started.append(callback)
            if restore:
                restore(self)
            while self.epoch < self.last_epoch and not self.history.stop_reason:
                self.epoch += 1
                self._train_epoch()
                for callback in self.callbacks:
                    callback.on_epoch_end(self)
            self.stop("epochs")
        except BaseException as error:
            self.history.stop_reason = "error" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            for callback in started:
                callback.on_fit_end(self)

    def _train_epoch(self) -> None:
        layout, last_finite = self.objective.layout, self.objective.vector()
        try:
            for batch in self.objective.batches(self.batch_size, self.trainer.rng):
                self.loss = self.optimizer.step(batch)
                if math.isnan(self.first_loss):
                    self.first_loss = self.loss or 0.0
                for callback in self.callbacks:
                    callback.on_step_end(self)
                if self.optimizer.stop_reason:
                    self.stop(self.optimizer.stop_reason)
                if self.history.stop_reason:
                    break
            self._log({"epoch": self.epoch, **self.measure()})
        except NotFiniteError as error:
            layout.write(last_finite)
            remedy = "" if isinstance(error, UndefinedGradientError) else f" {REMEDY}"
            raise NotFiniteError(
                f"Training diverged in epoch {self.epoch}. {error} The model keeps the parameters "
                f"that it had before this epoch.{remedy}"
            ) from error

    def _log(self, row: dict[str, Any]) -> None:
        rows, patience = self.history.rows, self.optimizer.patience
        first = rows[self.first_epoch] if len(rows) > self.first_epoch else row
        if row["loss"] > DIVERGED * max(1, abs(self.first_loss), abs(first["loss"])):
            raise NotFiniteError(f"The loss has grown to {row['loss']:.3g}.")
        rows.append(row)
        if self.tol is not None and self.epoch - self.first_epoch > patience:
            losses = [row["loss"] for row in rows[-patience - 1 :]]
            if max(losses) - min(losses) <= self.tol:
                self.stop("converged")

    def __repr__(self) -> str:
        return f"Run(epoch {self.epoch} of {self.last_epoch}, {self.objective!r})"
