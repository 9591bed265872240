"""`Trainer`: the loop that repeats an optimizer's step, measures, and calls the callbacks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from minilearn import acceleration, refusals
from minilearn.callbacks import Callback, Run
from minilearn.engine.calling import map_rows
from minilearn.engine.checks import NotFiniteError, Seed, check_instance
from minilearn.history import History
from minilearn.losses import Loss
from minilearn.metrics import Metric, check_metrics, measure, named_metrics, predictions
from minilearn.module import Module
from minilearn.objective import Objective
from minilearn.optimizers import Optimizer
from minilearn.saving.checkpoint import Resumption


class Trainer:
    """Trains `model` on `loss` with any optimizer. `rng` shuffles the batches.

    A callback subclasses `Callback`, and defines any of `on_fit_start`, `on_step_end`,
    `on_epoch_end` and `on_fit_end`. Each is given the `Run`, which holds the state of the fit.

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
        `(X, y, sample_weight)` or a stream, and its loss has no penalty in it.
        `tol` ends the fit once the loss has stayed within it for `optimizer.patience` epochs.
        """
        validation = refusals.validation_arguments(validation)
        objective = Objective(self.model, self.loss, X, y, sample_weight, l2, l1, penalty)
        with refusals.columns_kept_if_trained(objective, self.history):
            held_out = Objective(self.model, self.loss, *validation) if validation else None
            run = self.run(objective, held_out, epochs, batch_size, tol, resume)
        refusals.warn_of_bad_ending(run)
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
        check_metrics(self.metrics.values(), objective)
        refusals.warn_unless_proximal(self.optimizer, objective)
        # For speed, the operations of `training_step` and of the objectives may be recorded once
        # and then replayed. The results are the same.
        objective, validation, train = acceleration.of(self, objective, validation, training_step)
        run = Run(self, objective, validation, epochs, batch_size, tol, setup)
        self._run_epochs(run, train, None if resume is None else Resumption(resume, run))
        return run

    def _run_epochs(
        self, run: Run, train: Callable[..., float], checkpoint: Resumption | None
    ) -> None:
        history, started = self.history, []
        history.stop_reason = history.restored_epoch = self.optimizer.stop_reason = None
        try:
            if not history and not checkpoint:
                history.initial = {"epoch": 0, **run.measure(for_plot=True)}
            for callback in run.callbacks:
                callback.on_fit_start(run)
                started.append(callback)
            if checkpoint:
                checkpoint.restore(run)
            while run.epoch < run.last_epoch and not history.stop_reason:
                self._run_epoch(run, train)
                for callback in run.callbacks:
                    callback.on_epoch_end(run)
            run.stop("epochs")  # an earlier reason is kept
        except BaseException as error:
            history.stop_reason = "error" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            self.optimizer.release()
            for callback in started:
                callback.on_fit_end(run)

    def _run_epoch(self, run: Run, train: Callable[..., float]) -> None:
        run.epoch += 1
        layout = run.objective.layout
        last_finite = layout.read()
        try:
            for batch in run.objective.batches(run.batch_size, self.rng):
                run.record_step(train(self.optimizer, batch))  # `training_step`, which is below
                for callback in run.callbacks:
                    callback.on_step_end(run)
                if self.optimizer.stop_reason:
                    run.stop(self.optimizer.stop_reason)
                if self.history.stop_reason:
                    break
            run.record_epoch()  # measures the loss and the metrics, and adds them to the history
        except NotFiniteError as error:
            layout.write(last_finite)
            raise refusals.divergence(run, error) from error

    def predict(self, X: Any) -> Any:
        """Each row's class, of shape `(n,)`. `model(X)` gives the probabilities or scores.

        With several labels in a row, it gives 0 or 1 for each. For a regression, the values.
        """
        return map_rows(partial(predictions, self.loss), self.model, X)

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, float]:
        """The loss, with no penalty, and the metrics, on these rows or on a stream of batches."""
        return measure(Objective(self.model, self.loss, X, y, sample_weight), self.metrics)

    def __repr__(self) -> str:
        parts = [type(self.model).__name__, repr(self.loss), repr(self.optimizer)]
        extras = {"callbacks": self.callbacks, "metrics": list(self.metrics)}
        parts += [f"{name}={items!r}" for name, items in extras.items() if items]
        return f"{type(self).__name__}({', '.join(parts)})"


def training_step(optimizer: Optimizer, batch: Objective) -> float:
    """One update of the model on one batch of rows, with dropout turned on."""
    return optimizer.step(batch.in_training())
