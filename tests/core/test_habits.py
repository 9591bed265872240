"""Ordinary habits in training that must give the right result, or say why they cannot."""

import contextlib
import io
import os
import stat
import sys
from fractions import Fraction

import autograd.numpy as anp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import minilearn as ml
from tests.helpers import Hook, flat, logistic, network, noisy_rows

X, y = noisy_rows(200, 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


# Optimizer state belongs to parameters


def test_a_used_optimizer_starts_again_on_a_new_model():
    optimizer, fits = ml.SGD(lambda t: 0.5 * 0.95**t, momentum=0.9), []
    for _ in range(3):
        ml.Trainer(model := logistic(2), ml.BCELoss(), optimizer).fit(X, y, epochs=30)
        fits.append(flat(model).tolist())
    assert fits[0] == fits[1] == fits[2]


def test_adam_keeps_each_parameters_moments_while_it_is_frozen():
    def train(optimizers):
        objective = ml.Objective(model := network(2), ml.BCELoss(), X, y)
        for step in range(10):
            model.unfreeze().freeze("02"[step % 2])
            optimizers[step % 2].step(objective)
        return flat(model)

    model, means, squares = network(2), {}, {}
    for step in range(10):
        t, layer = step // 2 + 1, "20"[step % 2]
        gradient, values = ml.Objective(model, ml.BCELoss(), X, y).gradient(), model.parameters()
        for name in (f"{layer}.weight", f"{layer}.bias"):
            means[name] = 0.9 * means.get(name, 0) + 0.1 * gradient[name]
            squares[name] = 0.999 * squares.get(name, 0) + 0.001 * gradient[name] ** 2
            size = np.sqrt(squares[name] / (1 - 0.999**t)) + 1e-8
            values[name] -= 0.1 * means[name] / (1 - 0.9**t) / size
        model.set_parameters(values)
    assert train([ml.Adam(0.1)] * 2) == pytest.approx(flat(model), abs=1e-12)


# A loss is a function of the output and the labels


def through_a_list(model):
    class Penalised(ml.BCELoss):
        def __init__(self):
            self.layers = [model[0]]

        def forward(self, output, y):
            return super().forward(output, y) + anp.sum(self.layers[0].weight.value ** 2)

    return Penalised()


def through_a_closure(model):
    class Penalised(ml.BCELoss):
        def forward(self, output, y):
            return super().forward(output, y) + anp.sum(model[0].weight.value ** 2)

    return Penalised()


def through_copies(model):
    class Penalised(ml.BCELoss):
        def forward(self, output, y):
            return super().forward(output, y) + anp.sum(model.parameters()["0.weight"] ** 2)

    return Penalised()


@pytest.mark.parametrize("reading", [through_a_list, through_a_closure, through_copies])
class TestALossThatReadsTheWeights:
    def test_is_not_trained_on(self, reading):
        model = logistic(2)
        with pytest.raises((TypeError, ValueError), match="penalty="):
            ml.Trainer(model, reading(model), ml.SGD(0.1)).fit(X, y, epochs=2)
        assert np.array_equal(flat(model), flat(logistic(2)))

    def test_never_passes_the_gradient_check(self, reading):
        model = logistic(2)
        with pytest.raises((TypeError, ValueError), match="penalty="):
            ml.check_gradients(ml.Objective(model, reading(model), X, y))


def test_the_penalty_argument_is_optimised():
    def ridge(parameters):
        return 0.05 * anp.sum(parameters["0.weight"] ** 2)

    own, built_in = logistic(2), logistic(2)
    logged = ml.Trainer(own, ml.BCELoss(), ml.SGD(0.5)).fit(X, y, epochs=20, penalty=ridge)
    expected = ml.Trainer(built_in, ml.BCELoss(), ml.SGD(0.5)).fit(X, y, epochs=20, l2=0.1)
    assert flat(own) == pytest.approx(flat(built_in), abs=1e-12)
    assert logged["loss"] == pytest.approx(expected["loss"], abs=1e-12)


# A score is never taken for a probability


class Hinge(ml.Loss):
    def forward(self, output, y):
        return anp.maximum(0, 1 - (2 * y - 1) * output)


class DeclaredHinge(Hinge):
    takes = "scores"


class SquaredHinge(DeclaredHinge):
    def forward(self, output, y):
        return super().forward(output, y) ** 2


class Brier(ml.Loss):
    takes = "probabilities"

    def forward(self, output, y):
        return (output - y) ** 2


@pytest.mark.parametrize(("loss", "cut"), [(DeclaredHinge, 0), (SquaredHinge, 0), (Brier, 0.5)])
def test_a_bare_output_is_cut_where_the_loss_says(loss, cut):
    model = ml.Linear(2, 1, rng=0)
    history = ml.Trainer(model, loss(), ml.SGD(0.1), metrics=["accuracy"]).fit(X, y, epochs=30)
    assert history["accuracy"][-1] == pytest.approx(np.mean((model(X)[:, 0] > cut) == y))
    ax = ml.plots.plot_decision_boundary(model, X, y, loss=loss())
    boundary = next(c for c in ax.collections if getattr(c, "filled", None) is False)
    assert model(boundary.get_paths()[0].vertices) == pytest.approx(cut, abs=1e-3)


def test_accuracy_is_refused_if_the_loss_does_not_say_what_it_takes():
    model = ml.Linear(2, 1, rng=0)
    with pytest.raises((TypeError, ValueError), match="takes"):
        ml.Trainer(model, Hinge(), ml.SGD(0.1), metrics=["accuracy"]).fit(X, y, epochs=2)
    assert np.array_equal(flat(model), flat(ml.Linear(2, 1, rng=0)))


@pytest.mark.parametrize("options", [{}, {"loss": Hinge()}])
def test_so_is_the_boundary_plot(options):
    with pytest.raises((TypeError, ValueError), match="takes|loss="):
        ml.plots.plot_decision_boundary(ml.Linear(2, 1, rng=0), X, y, **options)


def test_a_squared_error_that_grows_is_reported():
    X, y = load_diabetes(return_X_y=True)
    trainer = ml.Trainer(ml.Linear(10, 1, rng=0), ml.MSELoss(), ml.SGD(0.26))
    with pytest.warns(UserWarning, match="learning rate"):
        trainer.fit(X / X.std(axis=0), y)


# A forward pass is a function of one row


class RunningMean(ml.Module):
    def __init__(self):
        self.mean = np.zeros(2)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(axis=0)
        return x


class Centre(ml.Module):
    def forward(self, x):
        return x - anp.mean(x, axis=0)


class BatchNorm(ml.Module):
    def forward(self, x):
        return (x - anp.mean(x, axis=0)) / anp.sqrt(anp.var(x, axis=0) + 1e-5)


class Noise(ml.Module):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return x + 0.1 * self.rng.normal(size=x.shape)


@pytest.mark.parametrize(
    ("layer", "cause"), [(RunningMean, "assign"), (Centre, "rows"), (BatchNorm, "rows")]
)
def test_a_forward_that_keeps_state_or_mixes_rows_is_refused(layer, cause):
    model = ml.Sequential(layer(), *logistic(2))
    with pytest.raises((TypeError, ValueError, AttributeError), match=cause):
        ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1)).fit(X, y, epochs=2)
    assert np.array_equal(flat(model), flat(logistic(2)))


def test_a_forward_that_draws_noise_still_trains():
    noisy, plain = ml.Sequential(Noise(), *logistic(2)), logistic(2)
    for model in (noisy, plain):
        ml.Trainer(model, ml.BCELoss(), ml.SGD(0.5)).fit(X, y, epochs=50)
    assert flat(noisy) == pytest.approx(flat(plain), abs=0.1)


# No minimum, no "converged"


class OwnBCE(ml.BCELoss):
    def forward(self, output, y):
        return super().forward(output, y)


class Poisson(ml.Loss):
    def forward(self, output, y):
        return anp.exp(output) - y * output


RARE = np.column_stack([X, np.arange(200) < 10])


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_a_subclass_of_a_loss_knows_that_it_may_have_no_minimum(optimizer):
    with pytest.warns(UserWarning, match="no minimum"):
        history = ml.Trainer(logistic(3), OwnBCE(), optimizer()).fit(RARE, y | (RARE[:, 2] > 0))
    assert history.stop_reason == "separable"


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_a_poisson_loss_converges_only_if_it_has_a_minimum(optimizer):
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0] / 2))
    trainer = ml.Trainer(ml.Linear(3, 1, rng=0), Poisson(), optimizer())
    assert trainer.fit(RARE, counts).stop_reason == "converged"
    trainer = ml.Trainer(ml.Linear(3, 1, rng=0), Poisson(), optimizer())
    with pytest.warns(UserWarning, match="no minimum"):
        assert trainer.fit(RARE, counts * (1 - RARE[:, 2])).stop_reason == "separable"


@pytest.mark.parametrize(
    ("width", "seed"), [(1, 0), (1, 25), (1, 27), (1, 72), (3, 0), (3, 5), (3, 31), (3, 92)]
)
def test_separation_is_found_among_heavy_tails(width, seed):
    rng = np.random.default_rng(seed)
    X, rare = rng.standard_t(1.5, size=(2000, width)), np.arange(2000) < 10
    X, y = np.column_stack([X, rare]), (rng.random(2000) < expit(X.sum(axis=1))) | rare
    with pytest.warns(UserWarning):
        history = ml.Trainer(logistic(width + 1), ml.BCELoss(), ml.Newton()).fit(X, y)
    with pytest.warns(UserWarning):
        classifier = ml.LogisticClassifier(l2=0).fit(X, y)
    assert history.stop_reason == classifier.history_.stop_reason == "separable"


@pytest.mark.parametrize(("offset", "seed"), [(1e8, 5), (1.7e9, 4), (1.7e9, 5)])
def test_the_logged_loss_is_the_models_on_a_separated_column_far_from_zero(offset, seed):
    rng, rare = np.random.default_rng(seed), np.arange(40) < 4
    x = rng.normal(size=(40, 2))[:, 1]
    X, y = np.column_stack([offset + rare, x]), (rng.random(40) < expit(x)) | rare
    with pytest.warns(UserWarning):
        history = ml.Trainer(model := logistic(2), ml.BCELoss(), ml.LBFGS()).fit(X, y)
    assert history.stop_reason != "converged"
    exact = np.vectorize(Fraction)
    z = (exact(X) @ exact(flat(model)[:2]) + Fraction(flat(model)[2])).astype(float)
    assert history["loss"][-1] == pytest.approx(np.mean(np.logaddexp(0, z) - y * z), abs=1e-4)


# Sparse is as dense


def test_a_sparse_column_of_unix_times():
    times = 1.7e9 + 3600 * X[:, :1]
    labels = np.random.default_rng(0).random(200) < expit(2 * X[:, 0])
    dense, sparse = (
        log_loss(labels, ml.LogisticClassifier().fit(data, labels).predict_proba(data))
        for data in (times, scipy.sparse.csr_array(times))
    )
    assert sparse == pytest.approx(dense, abs=1e-6) and dense < 0.55


# What is shown and written


def test_the_restored_epoch_is_shown_and_marked():
    trainer = ml.Trainer(network(2, 16), ml.BCELoss(), ml.Adam(0.1), [ml.EarlyStopping(patience=5)])
    history = trainer.fit(X[:20], y[:20], validation=(X[20:], y[20:]))
    best = history["val_loss"].argmin()
    assert f"val_loss={history['val_loss'][best]:.5g}" in repr(history)
    assert "restored" in repr(history)
    assert history.restored_epoch == best + 1 < len(history)
    ax = ml.plots.plot_history(history)
    assert any(set(line.get_xdata()) == {best + 1} for line in ax.lines)
    assert any("restored" in entry.get_text() for entry in ax.get_legend().get_texts())

    trainer.callbacks.clear()
    assert trainer.fit(X[:20], y[:20], epochs=1).restored_epoch is None


def test_what_checkpoints_write_grows_in_line_with_the_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def written(epochs):
        path, files = tmp_path / str(epochs), set()

        def look(run=None):
            with contextlib.suppress(FileNotFoundError):
                files.add((path.stat().st_mtime_ns, path.stat().st_size))

        callbacks = [ml.Checkpoint(path), Hook(look)]
        ml.Trainer(logistic(2), ml.BCELoss(), ml.SGD(0.1), callbacks).fit(X[:8], y[:8], epochs)
        look()
        return sum(size for _, size in files)

    assert written(1000) <= 15 * written(100)


def test_a_stderr_that_can_only_be_written_to(monkeypatch):
    class Sink:
        write, flush = io.StringIO().write, io.StringIO().flush

    monkeypatch.setattr(sys, "stderr", Sink())
    assert len(ml.Trainer(logistic(2), ml.BCELoss(), ml.SGD(0.1)).fit(X, y, epochs=2)) == 2


def test_one_row_of_a_sparse_array():
    row = scipy.sparse.csr_array(X)[3]
    assert row.ndim == 1
    assert logistic(2)(row) == pytest.approx(logistic(2)(X[3]))


def test_a_long_file_name_in_wide_letters(tmp_path):
    ml.save(logistic(2), path := tmp_path / ("模" * 82))
    assert np.array_equal(flat(ml.load(path)), flat(logistic(2)))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_saving_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises((ValueError, OSError), match="file"):
        ml.save(logistic(2), path)
    assert stat.S_ISFIFO(path.stat().st_mode) and os.listdir(tmp_path) == ["pipe"]


# scikit-learn's feature names


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
@pytest.mark.filterwarnings("ignore:.* gives the label away")
def test_scikit_learns_checks_of_feature_names(check):
    check("TableEncoder", ml.TableEncoder())


def test_input_features_name_the_columns_of_an_array():
    assert ml.TableEncoder().fit(X).get_feature_names_out(["a", "b"]).tolist() == ["a", "b"]


def test_a_name_with_a_space_in_front_under_feature_selection():
    frame = pd.DataFrame(X, columns=["a", " b"])
    selector = SelectFromModel(ml.LogisticClassifier(), threshold=0)
    assert make_pipeline(selector).fit(frame, y).get_feature_names_out().tolist() == ["a", " b"]
    assert selector.transform(frame).shape == (200, 2)
