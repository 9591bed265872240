import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import minilearn as ml
from tests.core.killable import OPTIMIZERS, train
from tests.helpers import Hook, flat, logistic, noisy_rows

X, y = noisy_rows(50)


def assert_same(a, b):
    assert flat(a.model).tobytes() == flat(b.model).tobytes()
    assert (a.history.rows, a.history.stop_reason) == (b.history.rows, b.history.stop_reason)


@pytest.mark.parametrize("name", list(OPTIMIZERS)[:5])
def test_a_process_killed_at_random_moments_ends_like_an_unbroken_one(name, tmp_path):
    start = time.perf_counter()
    unbroken = train(name, tmp_path / "unbroken")
    duration, path = time.perf_counter() - start, tmp_path / "killed"
    command = [sys.executable, "-m", "tests.core.killable", name, str(path)]
    root = Path(__file__).parents[2]
    for delay in np.random.default_rng(0).uniform(0, duration / 5, 3):
        before = path.stat().st_mtime_ns if path.exists() else None
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as process:
            assert process.stdout.readline() == b"\n"
            while process.poll() is None and not (
                path.exists() and path.stat().st_mtime_ns != before
            ):
                time.sleep(0.001)  # until it has made progress of its own
            time.sleep(delay)
            process.kill()
        assert ml.load(path).input_width == 4
    resumed = train(name, path, resume=True)
    assert_same(resumed, unbroken)
    assert np.array_equal(
        resumed.callbacks[2].path("0.weight"), unbroken.callbacks[2].path("0.weight")
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_after_every_epoch(name, tmp_path):
    unbroken = train(name, tmp_path / "unbroken")
    for _ in range(min(8, len(unbroken.history))):
        train(name, tmp_path / "paused", True, [Hook(lambda run: run.stop("pause"))])
    assert_same(train(name, tmp_path / "paused", True), unbroken)


class Halving(ml.Optimizer):
    def __init__(self, lr):
        self.lr = lr

    def step(self, objective):
        loss, gradient = objective.slope_at(objective.vector())
        objective.move_to(objective.vector() - self.lr * gradient)
        self.lr /= 2
        return loss


class Counter(ml.Callback):
    count = 0

    def on_step_end(self, run):
        self.count += 1

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def test_ones_own_optimizer_and_callback_take_part(tmp_path):
    path = tmp_path / "checkpoint"
    whole, first, second = (
        ml.Trainer(
            logistic(3), ml.BCELoss(), Halving(1.0), [ml.Checkpoint(path, every=2), Counter()]
        )
        for _ in range(3)
    )
    whole.fit(X, y, epochs=7)
    first.fit(X, y, epochs=3)
    second.fit(X, y, epochs=7, resume=path)
    assert_same(second, whole)
    assert second.callbacks[1].count == 7


@pytest.mark.parametrize(
    ("model", "optimizer", "rows", "message"),
    [
        (ml.Sequential(ml.Linear(3, bias=False), ml.Sigmoid()), ml.SGD(0.1), 50, "0.bias: shape"),
        (logistic(3, 5), ml.Adam(0.1), 50, "optimizer: SGD in the file, Adam here"),
        (logistic(3, 5), ml.SGD(0.2), 50, "optimizer settings"),
        (logistic(3, 5), ml.SGD(0.1), 40, r"shape of X: \(50, 3\) in the file, \(40, 3\) here"),
    ],
)
def test_a_checkpoint_of_another_fit_is_refused(tmp_path, model, optimizer, rows, message):
    path = tmp_path / "checkpoint"
    ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1), [ml.Checkpoint(path)]).fit(X, y, epochs=2)
    before, saved = flat(model), path.read_bytes()
    trainer = ml.Trainer(model, ml.BCELoss(), optimizer, [ml.Checkpoint(path)])
    with pytest.raises(ValueError, match=message):
        trainer.fit(X[:rows], y[:rows], resume=path)
    assert np.array_equal(flat(model), before)
    assert (len(trainer.history), path.read_bytes()) == (0, saved)


def test_resuming_from_what_is_no_checkpoint(tmp_path):
    trainer = ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1))
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        trainer.fit(X, y, resume=tmp_path / "model")
    ml.save(trainer.model, tmp_path / "model")
    with pytest.raises(ValueError, match="no training state"):
        trainer.fit(X, y, resume=tmp_path / "model")


def test_convergence_does_not_carry_over_to_another_objective(tmp_path):
    def fit(labels, **options):
        trainer = ml.Trainer(
            logistic(3), ml.BCELoss(), ml.Newton(), [ml.Checkpoint(tmp_path / "c")]
        )
        trainer.fit(X, labels, **options)
        return flat(trainer.model)

    first = fit(y, l2=1.0)
    with pytest.raises(ValueError, match="l2: 1.0 in the file, 0.0 here"):
        fit(y, resume=tmp_path / "c")
    assert fit(1 - y, l2=1.0, resume=tmp_path / "c") == pytest.approx(-first)


def test_a_checkpoint_of_a_loss_with_other_settings_is_refused(tmp_path):
    class Focal(ml.BCELoss):
        def __init__(self, gamma):
            self.gamma = gamma

        def forward(self, p, y):
            return (y * (1 - p) + (1 - y) * p) ** self.gamma * super().forward(p, y)

    def fit(gamma, epochs, **options):
        anneal = Hook(lambda run: setattr(run.objective.loss, "gamma", 2 + run.epoch))
        callbacks = [anneal, ml.Checkpoint(tmp_path / "run")]
        return ml.Trainer(logistic(3), Focal(gamma), ml.SGD(0.1), callbacks).fit(
            X, y, epochs, **options
        )

    fit(2, 2)
    with pytest.raises(ValueError, match="loss settings.*'gamma': 2.*'gamma': 0"):
        fit(0, 4, resume=tmp_path / "run")
    assert len(fit(2, 4, resume=tmp_path / "run")) == 4
