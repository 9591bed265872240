"""Callbacks that watch a fit, record it or end it."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, check_amount, check_count
from minilearn.metrics import LESS_IS_BETTER, NAMES
from minilearn.training.history import describe, not_logged
from minilearn.training.run import Callback, Run


class _Best:
    """The best value so far of one logged name."""

    def __init__(self, monitor: str | None, mode: str | None) -> None:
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
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor is a name. Did you mean EarlyStopping(patience={monitor!r})?")
        self.patience = check_count("patience", patience, least=0)
        self.min_delta = check_amount("min_delta", min_delta)
        self.monitor, self.mode, self._watch = monitor, mode, _Best(monitor, mode)
        self.best_epoch: int | None = None
        self.best_parameters: dict[str, Array] = {}

    def on_fit_start(self, run: Run) -> None:
        self._watch.best, self._gained, self._waited = math.inf, 0.0, 0
        self.best_epoch, self.best_parameters = None, {}
        if run.history:  # a later fit has to beat what the earlier one left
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

            self._bar = tqdm(total=run.last_epoch, initial=run.epoch - 1, unit="epoch")

    def on_epoch_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(describe(run.history[-1]), refresh=False)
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
