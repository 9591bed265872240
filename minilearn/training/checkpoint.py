"""Writing a fit's whole state, and going on from it."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from minilearn.arrays import check_count
from minilearn.saving import container, modules
from minilearn.saving.container import PathLike
from minilearn.training.callbacks import Callback
from minilearn.training.trainer import Run

FINAL = ("converged", "early_stopping")  # any other stop is a pause, which resuming lifts


class Checkpoint(Callback):
    """Write all that `fit(..., resume=path)` needs, every `every` epochs and after the last."""

    only_watches = True
    runs_last = True  # so that it stores the other callbacks as this epoch left them

    def __init__(self, path: PathLike, every: int = 1) -> None:
        self.path, self.every = path, check_count("every", every)
        self._first_settings: dict[str, Any] = {}

    def on_fit_start(self, run: Run) -> None:
        container.writable(self.path)
        if not (run.history and self._first_settings):
            self._first_settings = run.optimizer.settings()

    def on_epoch_end(self, run: Run) -> None:
        reason = run.history.stop_reason
        if run.epoch % self.every and run.epoch < run.last_epoch and not reason:
            return
        content = {
            "model": modules.describe(run.model),
            "setup": _setup(run),
            "settings": [self._first_settings, run.optimizer.settings()],
            "optimizer": run.optimizer.get_state(),
            "rng": run.trainer.rng,
            "history": run.history.rows,
            "first_epoch": run.first_epoch,
            "stop_reason": reason if reason in (*FINAL, run.optimizer.stop_reason) else None,
            "callbacks": [(type(c).__name__, c.get_state()) for c in _with_state(run)],
        }
        container.write(self.path, "checkpoint", content)

    def get_state(self) -> dict[str, Any]:
        return {"first_settings": self._first_settings}

    def set_state(self, state: dict[str, Any]) -> None:
        self._first_settings = state["first_settings"]


def _with_state(run: Run) -> list[Callback]:
    return [c for c in run.callbacks if type(c).get_state is not Callback.get_state]


def _setup(run: Run) -> dict[str, Any]:
    return {
        "optimizer": type(run.optimizer).__name__,
        "loss": type(run.objective.loss).__name__,
        "l2": run.objective.l2,
        "batch_size": run.batch_size,
        "shape of X": tuple(run.objective.rows.shape),
        "shape of the validation X": run.validation and tuple(run.validation.rows.shape),
    }


class Resumption:
    """A checkpoint that fits this run. Making one changes nothing; `restore` does."""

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
        pairs = {name: (saved["setup"][name], own) for name, own in _setup(run).items()}
        pairs["columns"] = saved["model"]["columns"].get(""), run.model.columns
        if (settings := run.optimizer.settings()) not in saved["settings"]:
            pairs["optimizer settings"] = saved["settings"][0], settings
        found = modules.differences(run.model, saved["model"])
        own, stored = modules.describe(run.model)["penalties"], saved["model"]["penalties"]
        if not found and not all(np.allclose(own[n], stored.get(n, np.nan), 1e-6, 0) for n in own):
            found.append("penalties: other ones in the file")
        found += [f"{name}: {a} in the file, {b} here" for name, (a, b) in pairs.items() if a != b]
        left = list(saved["callbacks"])
        self.states = []
        for callback in _with_state(run):
            name = type(callback).__name__
            if (i := next((i for i, (n, _) in enumerate(left) if n == name), None)) is not None:
                self.states.append((callback, left.pop(i)[1]))
            elif not callback.runs_last:
                found.append(f"{name}: absent in the file, a callback here")
        return found

    def restore(self, run: Run) -> None:
        saved = self.saved
        for callback, state in self.states:  # first what runs the user's code, and so may fail
            callback.set_state(state)
        run.optimizer.set_state(saved["optimizer"])
        modules.fill(run.model, saved["model"])
        run.trainer.rng.bit_generator.state = saved["rng"].bit_generator.state
        run.history.rows, run.history.stop_reason = saved["history"], saved["stop_reason"]
        run.first_epoch, run.epoch, run.last_epoch = (
            saved["first_epoch"],
            len(run.history),
            run.epochs,
        )
        if saved["stop_reason"] and not np.isclose(
            run.objective.value(), run.history[-1]["loss"], 1e-9, 0
        ):
            run.history.stop_reason = None  # these are other rows, on which it has not converged
