import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import load_iris

import minilearn as ml
from tests.helpers import BASE_LOSS, BASE_X, BASE_Y, Hook, Net, flat, logistic, noisy_rows


def test_history_is_measured_after_the_updates():
    (X, y), held_out, model = noisy_rows(), noisy_rows(50, seed=1), logistic(3)
    trainer = ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1), metrics=["accuracy"], rng=0)
    history = trainer.fit(X, y, epochs=3, batch_size=32, validation=held_out, l2=0.1)
    assert history[-1] == {
        "epoch": 3,
        "loss": ml.Objective(model, ml.BCELoss(), X, y, l2=0.1).value(),
        "accuracy": np.mean((model(X)[:, 0] > 0.5) == y),
        "val_loss": ml.Objective(model, ml.BCELoss(), *held_out).value(),
        "val_accuracy": np.mean((model(held_out[0])[:, 0] > 0.5) == held_out[1]),
    }
    assert (history.stop_reason, history.to_frame().shape) == ("epochs", (3, 5))
    with pytest.raises(KeyError, match="'val_accuracy'"):
        history["acc"]


@pytest.mark.parametrize(
    "make", [lambda: ml.SGD(0.1, 0.9), ml.Adam, lambda: ml.RandomPerturbation(rng=1)]
)
def test_two_fits_are_one_long_one(make):
    X, y = noisy_rows()
    long, short = (ml.Trainer(logistic(3), ml.BCELoss(), make(), rng=0) for _ in range(2))
    long.fit(X, y, epochs=4, batch_size=16)
    for _ in range(2):
        short.fit(X, y, epochs=2, batch_size=16)
    assert np.array_equal(flat(long.model), flat(short.model))
    assert long.history.rows == short.history.rows


@pytest.mark.parametrize("optimizer", [ml.SGD(0.3, 0.9), ml.RandomPerturbation(rng=0)])
def test_tol_stops_at_the_optimum(optimizer):
    history = ml.Trainer(logistic(1), ml.BCELoss(), optimizer).fit(BASE_X, BASE_Y, 9000, tol=1e-11)
    assert history.stop_reason == "converged"
    assert history["loss"][-1] == pytest.approx(BASE_LOSS, abs=1e-7)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_divergence_names_the_epoch_and_keeps_finite_parameters(batch_size):
    trainer = ml.Trainer(model := ml.Linear(1, 1, rng=0), ml.MSELoss(), ml.SGD(1000), rng=0)
    with pytest.raises(ml.NotFiniteError, match="lower the learning rate") as caught:
        trainer.fit(BASE_X, BASE_Y, batch_size=batch_size)
    assert f"epoch {len(trainer.history) + 1}." in str(caught.value)
    assert ml.Objective(model, ml.MSELoss(), BASE_X, BASE_Y).value() == trainer.history["loss"][-1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("where", ["forward", "callback"])
def test_exceptions_propagate_and_leave_all_usable(error, where):
    def fail(place):
        if place == where and len(trainer.history) == 2:
            raise error

    class Fragile(Net):
        def forward(self, x):
            output = super().forward(x)
            fail("forward")
            return output

    trainer = ml.Trainer(Fragile(), ml.BCELoss(), ml.SGD(0.1), [Hook(lambda run: fail("callback"))])
    with pytest.raises(error):
        trainer.fit(*noisy_rows(20, 2))
    assert len(trainer.history) == 2
    assert all(type(p.value) is np.ndarray for p in trainer.model.named_parameters().values())
    where = None
    assert trainer.model([[0, 1]]).shape == (1, 1)


@pytest.mark.parametrize("classes", [2, 3])
def test_metrics_agree_with_scikit_learn(classes):
    X, y = noisy_rows(classes=classes)
    X, w = X.round(), np.linspace(0, 2, len(y))  # rounding makes ties
    model = logistic(3) if classes == 2 else ml.Sequential(ml.Linear(3, 3, rng=0), ml.Softmax())
    loss = ml.BCELoss() if classes == 2 else ml.CrossEntropyLoss()
    names = ["accuracy", "log_loss", "roc_auc", "precision", "recall", "f1"]
    trainer = ml.Trainer(model, loss, ml.SGD(1), metrics=[*names, metrics.brier_score_loss])
    row = trainer.fit(X, y, epochs=2, sample_weight=w)[-1]
    p = model(X)[:, 0] if classes == 2 else model(X)
    guess = p > 0.5 if classes == 2 else p.argmax(axis=1)
    average = "binary" if classes == 2 else "macro"
    expected = [
        metrics.accuracy_score(y, guess, sample_weight=w),
        metrics.log_loss(y, p, sample_weight=w),
        metrics.roc_auc_score(y, p, sample_weight=w, multi_class="ovr"),
        *metrics.precision_recall_fscore_support(y, guess, average=average, sample_weight=w)[:3],
        metrics.brier_score_loss(y, p, sample_weight=w),
    ]
    assert [row[name] for name in [*names, "brier_score_loss"]] == pytest.approx(expected)


def test_mistaken_arguments_show_the_right_call():
    with pytest.raises(TypeError, match=r"SGD\(lr=0.1\)"):
        ml.Trainer(logistic(1), ml.BCELoss(), ml.SGD)
    with pytest.raises(ValueError, match="'roc_auc'"):
        ml.Trainer(logistic(1), ml.BCELoss(), ml.SGD(1), metrics=["auc"])


def test_iris_with_sgd():
    X, y = load_iris(return_X_y=True)
    X, y = X[y > 0], y[y > 0] == 2
    trainer = ml.Trainer(logistic(4), ml.BCELoss(), ml.SGD(0.1), metrics=["accuracy"])
    assert trainer.fit(X, y, epochs=1000)["accuracy"][-1] >= 0.95


def test_a_blow_up_is_reported_before_it_overflows():
    with pytest.raises(ml.NotFiniteError, match="has grown to"):
        ml.Trainer(ml.Linear(1, 1, rng=0), ml.MSELoss(), ml.SGD(0.1)).fit(BASE_X, BASE_Y)
    with pytest.warns(UserWarning, match="rose to.*learning rate"):
        ml.Trainer(logistic(1), ml.BCELoss(), ml.SGD(1e4)).fit(BASE_X, BASE_Y)


def test_reprs_show_what_was_chosen():
    optimizer, callbacks = ml.SGD(0.1, momentum=0.9), [ml.EarlyStopping(patience=3)]
    trainer = ml.Trainer(ml.Linear(2), ml.MSELoss(), optimizer, callbacks, ["mae"])
    assert repr(trainer) == (
        "Trainer(Linear, MSELoss(), SGD(lr=0.1, momentum=0.9), "
        "callbacks=[EarlyStopping(patience=3)], metrics=['mae'])"
    )
    objective = ml.Objective(trainer.model, trainer.loss, [[0, 1]] * 5, [1] * 5, l2=0.5)
    assert repr(objective) == "Objective(Linear of 3 parameters, MSELoss(), 5 rows, l2=0.5)"


@pytest.mark.parametrize("outputs", [1, 3])
def test_roc_auc_ranks_probabilities_that_round_to_one(outputs):
    model = ml.Sequential(
        ml.Linear(1, outputs, bias=False), [ml.Sigmoid, ml.Softmax][outputs > 1]()
    )
    model.set_parameters({"0.weight": [[1]] if outputs == 1 else [[0, 1, -1]]})
    loss = ml.BCELoss() if outputs == 1 else ml.CrossEntropyLoss()
    trainer = ml.Trainer(model, loss, ml.SGD(0), metrics=["roc_auc"])
    assert trainer.evaluate([38, 39, 40, 41], [0, 0, 1, 1])["roc_auc"] == 1


def test_the_history_knows_the_loss_before_training():
    trainer = ml.Trainer(logistic(1), ml.BCELoss(), ml.SGD(0.1), metrics=["accuracy"])
    before = trainer.evaluate(BASE_X, BASE_Y)
    for _ in range(2):
        assert trainer.fit(BASE_X, BASE_Y, epochs=2).initial == {"epoch": 0, **before}
