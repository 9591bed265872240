import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import minilearn as ml
from tests.helpers import logistic, noisy_rows
from tests.plots.test_plots import AWKWARD, draw_and_close, labels  # noqa: F401

X, y = noisy_rows(60, 2)


def fit(optimizer, epochs, metrics=(), **options):
    trainer = ml.Trainer(logistic(2, weight=0.0), ml.BCELoss(), optimizer, metrics=metrics)
    return trainer.fit(X, y, epochs=epochs, **options)


def test_runs_are_drawn_by_name_from_their_loss_before_training():
    runs = dict(zip(AWKWARD, [fit(ml.SGD(0.5), 8), fit(ml.Adam(0.1), 3)]))
    ax = ml.plots.plot_history(runs, "loss")
    assert labels(ax) == AWKWARD
    for line, history in zip(ax.lines, runs.values(), strict=True):
        assert list(line.get_xdata()) == list(range(len(history) + 1))
        assert line.get_ydata() == pytest.approx([np.log(2), *history["loss"]])


def test_each_run_keeps_its_color_and_shows_only_what_it_logged():
    validated = fit(ml.Adam(0.1), 3, ["accuracy"], validation=(X[:9], y[:9]))
    loss, accuracy = ml.plots.plot_history({0.5: fit(ml.SGD(0.5), 3), 0: validated})
    assert labels(loss) == ["0.5: loss", "0: loss", "0: val_loss"]
    assert [line.get_linestyle() for line in loss.lines] == ["-", "-", "--"]
    assert [line.get_color() for line in (*loss.lines, *accuracy.lines)] == ["C0", *["C1"] * 4]


def test_a_history_without_an_initial_row_starts_at_the_first_epoch():
    history = fit(ml.SGD(0.5), 3)
    history.initial = None
    assert list(ml.plots.plot_history(history).lines[0].get_xdata()) == [1, 2, 3]


def test_bad_calls_name_the_remedy_and_leave_no_figure():
    history = fit(ml.SGD(0.5), 3)
    with pytest.raises(KeyError, match="add it to metrics"):
        ml.plots.plot_history({"SGD": history}, "f1")
    with pytest.raises(TypeError, match="by name"):
        ml.plots.plot_history([history, history])
    with pytest.raises(ValueError, match="empty"):
        ml.plots.plot_history({"SGD": history, "Adam": ml.History()})
    assert plt.get_fignums() == []


def test_the_example_compares_four_optimizers_from_one_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ax = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "optimizers.py"))["ax"]
    assert labels(ax) == ["RandomPerturbation", "SGD", "Adam", "Newton"]
    starts, ends = np.array([np.array(line.get_ydata())[[0, -1]] for line in ax.lines]).T
    assert starts == pytest.approx(starts[0])
    assert ends.argmin() == 3 and ends.max() < starts[0] / 2
    assert (tmp_path / "optimizers.png").exists()
