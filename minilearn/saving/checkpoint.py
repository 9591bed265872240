"""Writing a fit's whole state, and going on from it."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from typing import Any

import numpy as np

from minilearn.callbacks import Callback, Run
from minilearn.engine.checks import check_count
from minilearn.engine.state import settings_of
from minilearn.losses import Loss
from minilearn.saving import container, modules
from minilearn.saving.container import PathLike

FINAL = ("converged", "early_stopping")  # after any other stop, resuming goes on training
# A file holds the whole history, so writing each of very many quick epochs would take quadratic
# time. A write is left out if the last one is younger than both of these.
FRACTION_OF_EPOCHS, SECONDS = 0.01, 1.0
SAME_PENALTY, SAME_LOSS = 1e-6, 1e-9  # relative differences that are only rounding


class Checkpoint(Callback):
    """Write all that `fit(..., resume=path)` needs, every `every` epochs and after the last.

    >>> from tempfile import TemporaryDirectory
    >>> from minilearn import SGD, Linear, MSELoss, Trainer
    >>> def trainer(path):
    ...     return Trainer(Linear(1), MSELoss(), SGD(0.25), [Checkpoint(path)])
    >>> with TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "run.safetensors")
    ...     first = trainer(path).fit([0], [8], epochs=2)
    ...     trainer(path).fit([0], [8], epochs=3, resume=path)["loss"]
    array([16.,  4.,  1.])
    """

    runs_last = True  # so that it stores the other callbacks as this epoch left them

    def __init__(self, path: PathLike, every: int = 1) -> None:
        self.path, self.every = path, check_count("every", every)
        # A callback may change these later, and a run that resumes is set up with the first ones.
        self._first_settings: dict[str, Any] = {}
        self._first_loss: dict[str, Any] = {}

    def on_fit_start(self, run: Run) -> None:
        container.writable(self.path)
        self._written = 0, -math.inf  # the epoch and the time
        if not (run.history and self._first_settings):
            self._first_settings = settings_of(run.optimizer)
            self._first_loss = _loss_settings(run.objective.loss)

    def on_epoch_end(self, run: Run) -> None:
        reason = run.history.stop_reason
        epochs, seconds = run.epoch - self._written[0], time.monotonic() - self._written[1]
        is_fresh = epochs < FRACTION_OF_EPOCHS * run.epoch and seconds < SECONDS
        if (run.epoch % self.every or is_fresh) and run.epoch < run.last_epoch and not reason:
            return
        self._written = run.epoch, time.monotonic()
        content = {
            "model": modules.describe(run.model),
            "setup": _setup(run),
            "settings": [self._first_settings, settings_of(run.optimizer)],
            "loss_settings": [self._first_loss, _loss_settings(run.objective.loss)],
            "optimizer": run.optimizer.get_state(),
            "rng": run.trainer.rng,
            "history": run.history.rows,
            "initial": run.history.initial,
            "steps": run.step,
            "first_epoch": run.first_epoch,
            "stop_reason": reason if reason in (*FINAL, run.optimizer.stop_reason) else None,
            "callbacks": [(type(c).__name__, c.get_state()) for c in run.callbacks],
        }
        container.write(self.path, "checkpoint", content)

    def get_state(self) -> dict[str, Any]:
        return {"first_settings": self._first_settings, "first_loss": self._first_loss}

    def set_state(self, state: dict[str, Any]) -> None:
        self._first_settings = state["first_settings"]
        self._first_loss = state.get("first_loss", self._first_loss)


def _loss_settings(loss: Any) -> dict[str, Any]:
    """The numbers, text and arrays in the attributes of a loss, and of a user's class for it."""
    classes = [kind for kind in type(loss).__mro__[::-1] if kind.__module__ != Loss.__module__]
    attributes = {name: v for owner in (*classes, loss) for name, v in vars(owner).items()}
    settings = {}
    for name, value in attributes.items():
        is_plain = isinstance(value, int | float | str | list | tuple | np.ndarray | np.generic)
        if is_plain and not name.startswith("__") and name != "static_graph":
            with suppress(ValueError):  # a ragged list
                if (array := np.asarray(value)).dtype.kind in "biufU":
                    settings[name] = array.tolist()
    return settings


def _setup(run: Run) -> dict[str, Any]:
    return run.setup | {
        "optimizer": type(run.optimizer).__name__,
        "loss": type(run.objective.loss).__name__,
        "l2": run.objective.l2,
        "l1": run.objective.l1,
        "penalty function": callable(run.objective.extra_penalty),
        "batch_size": run.batch_size,
        "shape of X": tuple(run.objective.rows.shape),
        "shape of the validation X": run.validation and tuple(run.validation.rows.shape),
    }


class Resumption:
    """A checkpoint that was checked against a run. Nothing changes until `restore` is called."""

    def __init__(self, path: PathLike, run: Run) -> None:
        if not os.path.exists(path):
            raise FileNotFoundError(
                f"There is no checkpoint at {str(path)!r}. To begin afresh when there is none, "
                "pass resume=path if os.path.exists(path) else None."
            )
        kind, self.saved = container.read(path)
        if kind != "checkpoint":
            raise ValueError(
                f"{str(path)!r} holds a {kind}, with no training state. Open it with load(), and "
                "write checkpoints with the callback Checkpoint(path)."
            )
        with container.damage_reported(path):
            found = self._differences(run)
        if found:
            raise ValueError(
                "The checkpoint comes from another fit. Set this one up as that one was, or take "
                "only its parameters with load(path, into=model):"
                + "".join(f"\n  {line}" for line in found)
            )

    def _differences(self, run: Run) -> list[str]:
        saved = self.saved
        setup = _setup(run)
        pairs = {name: (was, setup[name]) for name, was in saved["setup"].items() if name in setup}
        pairs["columns"] = saved["model"]["columns"].get(""), run.model.columns
        settings = settings_of(run.optimizer)
        if not any(settings == dict.fromkeys(settings) | one for one in saved["settings"]):
            pairs["optimizer settings"] = saved["settings"][0], settings
        loss = _loss_settings(run.objective.loss)
        if repr(loss) not in map(
            repr, saved.get("loss_settings", [loss])
        ):  # NaN equals NaN as text
            pairs["loss settings"] = saved["loss_settings"][0], loss
        types = {array.dtype.name for array in saved["model"]["parameters"].values()}
        pairs["type"] = max(types, default="float64"), run.objective.layout.dtype.name
        found = modules.differences(run.model, saved["model"])
        ours, stored = modules.describe(run.model)["penalties"], saved["model"]["penalties"]
        if not found and not all(
            np.allclose(ours[n], stored.get(n, np.nan), SAME_PENALTY, 0) for n in ours
        ):
            found.append("penalties: other ones in the file")
        found += [
            f"{name}: not in the file, which an earlier version or another kind of fit wrote"
            for name in setup
            if name not in saved["setup"]
        ]
        found += [f"{name}: {a} in the file, {b} here" for name, (a, b) in pairs.items() if a != b]
        left = list(saved["callbacks"])
        self.states = []
        for callback in run.callbacks:
            name = type(callback).__name__
            if (i := next((i for i, (n, _) in enumerate(left) if n == name), None)) is not None:
                self.states.append((callback, left.pop(i)[1]))
            elif type(callback).get_state is not Callback.get_state and not callback.runs_last:
                found.append(f"{name}: absent in the file, a callback here")
        return found

    def restore(self, run: Run) -> None:
        saved = self.saved
        for callback, state in self.states:  # the user's code goes first, since it may fail
            callback.set_state(state)
        run.optimizer.set_state(saved["optimizer"])
        modules.fill(run.model, saved["model"], with_settings=True)
        run.trainer.rng.bit_generator.state = saved["rng"].bit_generator.state
        run.history.rows, run.history.stop_reason = saved["history"], saved["stop_reason"]
        run.first_epoch, run.history.initial = saved["first_epoch"], saved.get("initial")
        batches = math.ceil(run.objective.rows.shape[0] / run.batch_size) if run.batch_size else 1
        run.step = run.history.steps = saved.get("steps", batches * len(run.history))
        run.epoch, run.last_epoch = len(run.history), run.epochs
        if saved["stop_reason"] and not np.isclose(
            run.objective.value(), run.history[-1]["loss"], SAME_LOSS, 0
        ):
            run.history.stop_reason = None  # these are other rows, on which it has not converged
