import sys
import time

import numpy as np
import pytest

import minilearn as ml
from tests.helpers import Hook, logistic, network, noisy_rows

X, y = noisy_rows(30)
HELD_OUT = noisy_rows(230)[0][30:], noisy_rows(230)[1][30:]


def fit(callbacks, epochs=5, optimizer=None, **options):
    trainer = ml.Trainer(logistic(3), ml.BCELoss(), optimizer or ml.SGD(0.1), callbacks, rng=0)
    trainer.fit(X, y, epochs, **options)
    return trainer


def test_hooks_are_called_in_order():
    seen = []

    class Spy(ml.Callback):
        def on_fit_start(self, run):
            seen.append("start")

        def on_step_end(self, run):
            seen.append("step")

        def on_epoch_end(self, run):
            seen.append(len(run.history))
            if run.epoch == 2:
                run.stop("enough")

        def on_fit_end(self, run):
            seen.append(run.history.stop_reason)

    fit([Spy()], batch_size=15)
    assert seen == ["start", "step", "step", 1, "step", "step", 2, "enough"]


@pytest.mark.parametrize(("patience", "reason"), [(5, "early_stopping"), (500, "epochs")])
def test_early_stopping_ends_on_the_best_parameters(patience, reason):
    model, stopper = network(3, 8), ml.EarlyStopping(patience=patience)
    trainer = ml.Trainer(model, ml.BCELoss(), ml.Adam(0.05), [stopper], rng=0)
    for _ in range(2):  # a second fit must not end worse than the first
        history = trainer.fit(X, y, epochs=60, batch_size=10, validation=HELD_OUT)
        assert history.stop_reason == reason
        assert history["val_loss"].min() < history["val_loss"][-1]
        assert ml.Objective(model, ml.BCELoss(), *HELD_OUT).value() == history["val_loss"].min()


def test_early_stopping_knows_that_more_accuracy_is_better():
    stopper = ml.EarlyStopping("accuracy", patience=20)
    history = ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.3), [stopper], ["accuracy"]).fit(X, y)
    assert stopper.best_epoch == history["accuracy"].argmax() + 1 == len(history) - 20


def test_early_stopping_on_an_unknown_name():
    trainer = ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1), [ml.EarlyStopping("val_loss")])
    with pytest.raises(ValueError, match="'epoch', 'loss'.*validation="):
        trainer.fit(X, y)
    assert len(trainer.history) == 1


def test_logger(capsys):
    fit([ml.Logger(every=2)])
    assert [line[:14] for line in capsys.readouterr().out.splitlines()] == [
        "epoch 2: loss=",
        "epoch 4: loss=",
    ]
    lines = []
    logger = ml.Logger(on_improvement=True, write=lines.append)
    history = fit([logger], 50, ml.RandomPerturbation(rng=0)).history
    assert len(lines) == len(set(history["loss"])) < 50


@pytest.mark.parametrize(
    ("terminal", "seconds", "shown"), [(True, 1, True), (True, 0.1, False), (False, 1, False)]
)
def test_the_progress_bar_needs_a_long_fit_and_a_terminal(
    capsys, monkeypatch, terminal, seconds, shown
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    epochs = []
    monkeypatch.setattr(time, "monotonic", lambda: seconds * len(epochs))
    fit([Hook(epochs.append)])
    assert ("5/5" in capsys.readouterr().err) == shown


def test_parameter_history_holds_what_was_kept_and_tried():
    record = ml.ParameterHistory()
    trainer = fit([record], 20, ml.RandomPerturbation(rng=0))
    assert record.path("0.weight").shape == (20, 3, 1)
    assert np.array_equal(
        record.losses[1:], np.minimum(record.losses[:-1], record.tried_losses[1:])
    )
    trainer.model.set_parameters(record.tried_parameters[7])
    assert ml.Objective(trainer.model, ml.BCELoss(), X, y).value() == record.tried_losses[7]


class Rates(ml.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, run):
        self.seen.append((run.step, run.lr))


def test_callbacks_see_the_step_and_its_rate():
    trainer = fit([rates := Rates()], 2, ml.SGD(lambda t: 1 / (1 + t)), batch_size=15)
    trainer.fit(X, y, 1, batch_size=15)
    assert rates.seen == [(step, 1 / step) for step in range(1, 7)]
    fit([rates := Rates()], 1, ml.Newton(), l2=1)
    assert rates.seen == [(1, None)]


def test_a_plateau_lowers_a_scheduled_rate_and_resumes(tmp_path):
    def rates(epochs, optimizer=None, **options):
        class Flat(ml.Callback):
            def on_epoch_end(self, run):
                run.history[-1]["flat"] = 1.0

        plateau, record = ml.ReduceLROnPlateau("flat", 0.5, patience=1, mode="min"), Rates()
        callbacks = [Flat(), plateau, record, ml.Checkpoint(tmp_path / "run")]
        fit(callbacks, epochs, optimizer or ml.SGD(lambda t: 1 / (1 + t)), **options)
        return record.seen

    factors = [1, 1, 1, 0.5, 0.5, 0.25, 0.25]  # as under PyTorch's ReduceLROnPlateau
    expected = [(t + 1, pytest.approx(factor / (1 + t))) for t, factor in enumerate(factors)]
    assert rates(7, used := ml.SGD(lambda t: 1 / (1 + t))) == expected
    assert rates(4) + rates(7, resume=tmp_path / "run") == expected
    assert used.rate(0) == 1


def test_a_plateau_needs_a_learning_rate():
    with pytest.raises(TypeError, match="GradientOptimizer"):
        fit([ml.ReduceLROnPlateau()], optimizer=ml.Newton())
