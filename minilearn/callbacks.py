"""`Callback`, the `Run` that a callback is given, and the built-in callbacks."""

from __future__ import annotations

import math
import re
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minilearn import refusals
from minilearn.engine.checks import Array, as_call, check_amount, check_count, check_fraction
from minilearn.history import describe, not_logged
from minilearn.metrics import LESS_IS_BETTER, NAMES, measure
from minilearn.objective import Objective
from minilearn.optimizers import GradientOptimizer

EXACT_ROWS = 10_000  # on more rows, the loss before training is measured on a sample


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

    shows_progress = False  # if any callback does, the trainer adds no progress bar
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
    """One fit, as callbacks see it.

    It has the `model`, `optimizer`, `objective` and `history`. `epoch` counts from 1, `step` is the
    number of steps so far, `loss` is what the latest step returned, and `lr` is its learning rate.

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
        objective: Objective,
        validation: Objective | None,
        epochs: int,
        batch_size: int | None,
        tol: float | None,
        setup: Mapping[str, Any] | None,
    ) -> None:
        self.trainer, self.objective, self.validation = trainer, objective, validation
        self.model, self.history = trainer.model, trainer.history
        self.callbacks = sorted(trainer.callbacks, key=lambda callback: callback.runs_last)
        if not any(callback.shows_progress for callback in self.callbacks):
            self.callbacks.insert(0, ProgressBar())
        self.epochs = check_count("epochs", epochs, least=0)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.tol = None if tol is None else check_amount("tol", tol)
        self.epoch = self.first_epoch = len(self.history)
        self.last_epoch, self.step = self.epoch + epochs, self.history.steps
        self.loss = self.first_loss = math.nan
        self.setup = dict(setup or {})  # what else a checkpoint must match to resume this run

    @property
    def optimizer(self) -> Any:
        return self.trainer.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.trainer.optimizer = optimizer

    @property
    def lr(self) -> float | None:
        """The learning rate at the latest step, or None for an optimizer that has none."""
        if not isinstance(optimizer := self.optimizer, GradientOptimizer):
            return getattr(optimizer, "lr", None)
        steps, _ = optimizer.state.of(self.objective.layout.parameters)
        return optimizer.rate(max(steps.read() - 1, 0))

    def stop(self, reason: str = "stopped") -> None:
        """End the fit after this step. The epoch is still measured and logged."""
        self.history.stop_reason = self.history.stop_reason or reason

    def record_step(self, loss: float) -> None:
        self.loss, self.step = loss, self.step + 1
        if math.isnan(self.first_loss):
            self.first_loss = loss or 0.0  # a user's optimizer may return None

    def record_epoch(self) -> None:
        """Add the epoch's row to the history, and stop if the loss has stayed within `tol`."""
        row = {"epoch": self.epoch, **self.measure()}
        refusals.check_not_diverged(self, row["loss"])
        self.history.rows.append(row)
        self.history.steps = self.step
        patience = self.optimizer.patience
        if self.tol is not None and self.epoch - self.first_epoch > patience:
            losses = [row["loss"] for row in self.history.rows[-patience - 1 :]]
            if max(losses) - min(losses) <= self.tol:
                self.stop("converged")

    def measure(self, for_plot: bool = False) -> dict[str, float]:
        """The loss and the metrics of the model as it is now.

        For the start of a plot, large data is sampled, and the user's own metrics are left out.
        """
        row, metrics = {}, self.trainer.metrics
        if for_plot:
            metrics = {name: metric for name, metric in metrics.items() if not callable(metric)}
        for prefix, objective in (("", self.objective), ("val_", self.validation)):
            if objective is not None:
                if for_plot and objective.rows.shape[0] > EXACT_ROWS:
                    objective = objective.replace(rows=objective.rows.pilot)
                for name, value in measure(objective, metrics).items():
                    row[prefix + name] = value
        return row

    def __repr__(self) -> str:
        return f"Run(epoch {self.epoch} of {self.last_epoch}, {self.objective!r})"


class _Best:
    """The best value so far of one logged name."""

    def __init__(self, monitor: str | None, mode: str | None) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(
                f"monitor is a name, such as 'val_loss'. Did you mean patience={monitor}?"
            )
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")
        self.monitor, self.mode = monitor, mode
        self.best = math.inf  # negated where more is better

    def gain(self, row: dict[str, Any]) -> float:
        """By how much this row beats the best, which it then replaces."""
        name = self.monitor or ("val_loss" if "val_loss" in row else "loss")
        if name not in row:
            raise ValueError(not_logged(name, list(row)))
        plain = name.removeprefix("val_")
        if self.mode is None and plain not in ("loss", *NAMES):
            raise ValueError(f"Is more or less {name!r} better? Pass mode='max' or mode='min'.")
        less_is_better = self.mode == "min" if self.mode else plain in LESS_IS_BETTER
        value = row[name] if less_is_better else -row[name]
        if math.isnan(value):
            raise ValueError(
                f"{name} is NaN, so epochs cannot be compared. Monitor another name, or check "
                "that its rows hold more than one class."
            )
        gain, self.best = self.best - value, min(self.best, value)
        return gain


class EarlyStopping(Callback):
    """Stop after `patience` epochs without improvement. Always end on the best parameters.

    `monitor` defaults to "val_loss" if there is validation data, and otherwise to "loss".
    Improvements count towards patience once they add up to more than `min_delta`.

    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> trainer = Trainer(Linear(1, rng=0), MSELoss(), SGD(0.1), [EarlyStopping(patience=3)])
    >>> history = trainer.fit([0, 1], [0, 2], validation=([0, 1], [0, -2]))
    >>> len(history), history.restored_epoch
    (4, 1)
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 10,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.patience = check_count("patience", patience, least=0)
        self.min_delta = check_amount("min_delta", min_delta)
        self.monitor, self.mode, self._watch = monitor, mode, _Best(monitor, mode)
        self.best_epoch: int | None = None
        self.best_parameters: dict[str, Array] = {}

    def on_fit_start(self, run: Run) -> None:
        self._watch.best, self._gained, self._waited = math.inf, 0.0, 0
        self.best_epoch, self.best_parameters = None, {}
        if run.history:  # a second fit has to beat the parameters that the first one left
            self._consider(run, {**run.history[-1], **run.measure()})

    def on_epoch_end(self, run: Run) -> None:
        self._consider(run, run.history[-1])
        if self._waited >= max(1, self.patience):
            run.stop("early_stopping")

    def _consider(self, run: Run, row: dict[str, Any]) -> None:
        if (gain := self._watch.gain(row)) > 0:
            self.best_epoch, self.best_parameters = row["epoch"], run.model.parameters()
            self._gained += gain
        self._waited += 1
        if self._gained > self.min_delta:
            self._gained, self._waited = 0.0, 0

    def on_fit_end(self, run: Run) -> None:
        run.model.set_parameters(self.best_parameters)
        if self.best_epoch != len(run.history):
            run.history.restored_epoch = self.best_epoch

    def get_state(self) -> dict[str, Any]:
        return {
            "progress": (self._watch.best, self._gained, self._waited),
            "best": (self.best_epoch, self.best_parameters),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._watch.best, self._gained, self._waited = state["progress"]
        self.best_epoch, self.best_parameters = state["best"]


class ReduceLROnPlateau(Callback):
    """Multiply the learning rate by `factor` after more than `patience` epochs without a new best.

    It works on top of a schedule, and leaves the optimizer's own `lr` as it is. `monitor` and
    `mode` are as for `EarlyStopping`.

    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> plateau = ReduceLROnPlateau(factor=0.5, patience=0)
    >>> history = Trainer(Linear(1), MSELoss(), SGD(1), [plateau]).fit([0], [8], epochs=3)
    >>> history["loss"]
    array([64., 64.,  0.])
    """

    def __init__(
        self,
        monitor: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        mode: str | None = None,
    ) -> None:
        self.factor = check_fraction("factor", factor, usual=0.1)
        self.patience = check_count("patience", patience, least=0)
        self.monitor, self.mode, self._watch = monitor, mode, _Best(monitor, mode)
        self._waited, self._reduction = 0, 1.0

    def on_fit_start(self, run: Run) -> None:
        if not isinstance(run.optimizer, GradientOptimizer):
            raise TypeError(
                f"ReduceLROnPlateau cannot lower the learning rate of {run.optimizer!r}. Use SGD, "
                "Adam or a subclass of GradientOptimizer."
            )
        if not run.history:
            self._watch.best, self._waited, self._reduction = math.inf, 0, 1.0
        self._optimizer = run.optimizer
        self._optimizer.lr_factor = self._reduction

    def on_epoch_end(self, run: Run) -> None:
        self._waited = 0 if self._watch.gain(run.history[-1]) > 0 else self._waited + 1
        if self._waited > self.patience:
            self._waited, self._reduction = 0, self._reduction * self.factor
            self._optimizer.lr_factor = self._reduction

    def on_fit_end(self, run: Run) -> None:
        del self._optimizer.lr_factor  # so that the optimizer starts afresh in another trainer

    def get_state(self) -> dict[str, Any]:
        return {"best": self._watch.best, "waited": self._waited, "reduction": self._reduction}

    def set_state(self, state: dict[str, Any]) -> None:
        self._watch.best, self._waited = state["best"], state["waited"]
        self._optimizer.lr_factor = self._reduction = state["reduction"]


class Logger(Callback):
    """Write a line every `every` epochs, or with `on_improvement` only for a new best.

    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> trainer = Trainer(Linear(1, rng=0), MSELoss(), SGD(0.25), [Logger(every=2)])
    >>> history = trainer.fit([0], [8], epochs=4)
    epoch 2: loss=4
    epoch 4: loss=0.25
    """

    shows_progress = True

    def __init__(
        self,
        every: int = 1,
        on_improvement: bool = False,
        monitor: str | None = None,
        mode: str | None = None,
        write: Callable[[str], Any] = print,
    ) -> None:
        self.every = check_count("every", every)
        self.on_improvement, self.write = on_improvement, write
        self.monitor, self.mode, self._watch = monitor, mode, _Best(monitor, mode)

    def on_fit_start(self, run: Run) -> None:
        self._watch.best = math.inf

    def on_epoch_end(self, run: Run) -> None:
        row = run.history[-1]
        if self._watch.gain(row) > 0 if self.on_improvement else run.epoch % self.every == 0:
            self.write(f"epoch {run.epoch}: {describe(row)}")


class ProgressBar(Callback):
    """A bar that appears once a fit has run for `delay` seconds. Every trainer has one.

    `show` is True, False, or by default only in a terminal or a notebook.

    >>> ProgressBar(show=False)  # among a trainer's callbacks, this keeps it quiet
    ProgressBar(show=False)
    """

    shows_progress = True

    def __init__(self, show: bool | None = None, delay: float = 2.0) -> None:
        self.show, self.delay = show, check_amount("delay", delay)
        self._bar: Any = None

    def on_fit_start(self, run: Run) -> None:
        watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        show = watched if self.show is None else self.show
        self._due = time.monotonic() + self.delay if show else None

    def on_step_end(self, run: Run) -> None:
        if self._due is not None and self._bar is None and time.monotonic() >= self._due:
            from tqdm import tqdm

            # Jupyter shows stderr in red, as if it were an error.
            file = sys.stdout if "ipykernel" in sys.modules else sys.stderr
            self._bar = tqdm(total=run.last_epoch, initial=run.epoch - 1, unit="epoch", file=file)

    def on_epoch_end(self, run: Run) -> None:
        if self._bar is not None:
            row = run.history[-1]
            losses = {name: row[name] for name in ("loss", "val_loss") if name in row}
            self._bar.set_postfix(losses, refresh=False)  # with all metrics, the line would wrap
            self._bar.update()

    def on_fit_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class ParameterHistory(Callback):
    """For each epoch, the kept parameters and loss, and the last ones tried if there are any.

    `parameters` and `tried_parameters` are lists of dicts; `losses` and `tried_losses` are lists
    of numbers. `path(name)` stacks one parameter over the epochs.

    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> record = ParameterHistory()
    >>> history = Trainer(Linear(1), MSELoss(), SGD(0.25), [record]).fit([0], [8], epochs=3)
    >>> record.path("bias").ravel()
    array([4., 6., 7.])
    """

    def __init__(self) -> None:
        self.epochs: list[int] = []
        self.parameters: list[dict[str, Array]] = []
        self.losses: list[float] = []
        self.tried_parameters: list[dict[str, Array]] = []
        self.tried_losses: list[float] = []
        self.columns: list[Any] | None = None
        self.complement: str | None = None  # what 1 - loss is called, such as "accuracy"

    def on_fit_start(self, run: Run) -> None:
        if not run.history:
            vars(self).update(vars(ParameterHistory()))
        self.columns = run.model.columns
        self.complement = None if run.objective.is_penalised else run.objective.loss.complement

    def on_epoch_end(self, run: Run) -> None:
        self.epochs.append(run.epoch)
        self.parameters.append(run.model.parameters())
        self.losses.append(run.history[-1]["loss"])
        if run.optimizer.tried is not None:
            vector, loss = run.optimizer.tried
            self.tried_parameters.append(self.parameters[-1] | run.objective.layout.named(vector))
            self.tried_losses.append(loss)

    def path(self, name: str) -> Array:
        return np.array([parameters[name] for parameters in self.parameters])

    def get_state(self) -> dict[str, Any]:
        return {
            "epochs": np.array(self.epochs),
            "losses": (np.array(self.losses), np.array(self.tried_losses)),
            "parameters": (_stack(self.parameters), _stack(self.tried_parameters)),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.epochs = state["epochs"].tolist()
        self.losses, self.tried_losses = (losses.tolist() for losses in state["losses"])
        self.parameters, self.tried_parameters = (
            [dict(zip(stacked, values)) for values in zip(*stacked.values())]
            for stacked in state["parameters"]
        )


def _stack(rows: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}
