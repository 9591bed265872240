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
from minilearn.saving import container, models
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
        # A callback may change the settings, and a run that resumes is set up with the first ones.
        self._first: dict[str, Any] = {}

    def on_fit_start(self, run: Run) -> None:
        container.writable(self.path)
        self._written = 0, -math.inf  # the epoch and the time
        if not (run.history and self._first):
            self._first["first_settings"] = settings_of(run.optimizer)
            self._first["first_loss"] = _loss_settings(run.objective.loss)

    def on_epoch_end(self, run: Run) -> None:
        reason = run.history.stop_reason
        epochs, seconds = run.epoch - self._written[0], time.monotonic() - self._written[1]
        is_fresh = epochs < FRACTION_OF_EPOCHS * run.epoch and seconds < SECONDS
        if (run.epoch % self.every or is_fresh) and run.epoch < run.last_epoch and not reason:
            return
        self._written = run.epoch, time.monotonic()
        content = {
            "model": models.describe(run.model),
            "setup": _setup(run),
            "settings": [self._first["first_settings"], settings_of(run.optimizer)],
            "loss_settings": [self._first["first_loss"], _loss_settings(run.objective.loss)],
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
        return dict(self._first)

    def set_state(self, state: dict[str, Any]) -> None:
        self._first |= state  # format 2 has no "first_loss"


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


def _model_setup(model: dict[str, Any]) -> dict[str, Any]:
    types = {array.dtype.name for array in model["parameters"].values()}
    return {"columns": model["columns"].get(""), "type": max(types, default="float64")}


def _are_equal(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """A setting that an earlier version lacked counts as None. NaN equals NaN only as text."""
    pairs = [(ours.get(name), theirs.get(name)) for name in ours | theirs]
    return all(a == b or repr(a) == repr(b) for a, b in pairs)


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
        saved, model = self.saved, models.describe(run.model)
        ours = _setup(run) | _model_setup(model)
        theirs = saved["setup"] | _model_setup(saved["model"])
        found = models.differences(run.model, saved["model"])
        for name, value in ours.items():
            if name not in theirs:
                found.append(f"{name}: not in the file, which an earlier version wrote")
            elif theirs[name] != value:
                found.append(f"{name}: {theirs[name]} in the file, {value} here")
        for name, settings, stored in [
            ("optimizer", settings_of(run.optimizer), saved["settings"]),
            ("loss", _loss_settings(run.objective.loss), saved.get("loss_settings")),
        ]:
            if stored and not any(_are_equal(settings, one) for one in stored):
                found.append(f"{name} settings: {stored[0]} in the file, {settings} here")
        penalties = saved["model"]["penalties"]
        for name, penalty in model["penalties"].items() if not found else ():
            if not np.allclose(penalty, penalties.get(name, np.nan), SAME_PENALTY, 0):
                found.append(f"{name}: another penalty in the file")
        left, self.states = list(saved["callbacks"]), []
        for callback in run.callbacks:
            name, names = type(callback).__name__, [name for name, _ in left]
            if name in names:
                self.states.append((callback, left.pop(names.index(name))[1]))
            elif type(callback).get_state is not Callback.get_state and not callback.runs_last:
                found.append(f"{name}: absent in the file, a callback here")
        return found

    def restore(self, run: Run) -> None:
        saved = self.saved
        for callback, state in self.states:  # the user's code goes first, since it may fail
            callback.set_state(state)
        run.optimizer.set_state(saved["optimizer"])
        models.fill(run.model, saved["model"], with_settings=True)
        run.trainer.rng.bit_generator.state = saved["rng"].bit_generator.state
        run.history.rows, run.history.stop_reason = saved["history"], saved["stop_reason"]
        run.first_epoch, run.history.initial = saved["first_epoch"], saved.get("initial")
        batches = math.ceil(run.objective.rows.shape[0] / run.batch_size) if run.batch_size else 1
        run.step = run.history.steps = saved.get("steps", batches * len(run.history))
        run.epoch, run.last_epoch = len(run.history), run.epochs
        if run.history.stop_reason:
            loss, saved_loss = run.objective.value(), run.history[-1]["loss"]
            if not math.isclose(loss, saved_loss, rel_tol=SAME_LOSS):
                run.history.stop_reason = None  # it has not converged on these other rows
