"""Training loops of one's own, and what a PyTorch user reaches for."""

import tracemalloc

import autograd.numpy as anp
import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import minilearn as ml
from tests.helpers import Hook, flat, logistic, network, noisy_rows

X, y = noisy_rows(60, 3)
FIRST_ORDER = [lambda: ml.SGD(0.1, 0.9), lambda: ml.Adam(0.1), lambda: ml.AdamW(0.1)]


def words(report):
    return " ".join(str(report).split())


def told(error):
    return " ".join([str(error.value), *getattr(error.value, "__notes__", [])])


# Gradients and updates


def test_the_gradient_of_any_function_of_a_model():
    model = ml.Linear(3, 1, rng=0).freeze("bias")
    value, gradient = ml.value_and_gradient(lambda m: anp.mean(m(X) ** 2), model)
    assert value == pytest.approx(np.mean(model(X) ** 2))
    assert list(gradient) == ["weight"]
    assert gradient["weight"] == pytest.approx(2 * X.T @ model(X) / len(X))


def test_a_function_must_return_one_number():
    with pytest.raises((TypeError, ValueError), match=r"shape \(60, 1\)"):
        ml.value_and_gradient(lambda m: m(X), logistic(3))


def test_a_function_that_reads_the_model_from_outside_gets_no_silent_zeros():
    model = logistic(3)
    expected = ml.value_and_gradient(lambda m: anp.mean(m(X)) + anp.mean(m(X) ** 2), model)[1]
    try:
        found = ml.value_and_gradient(lambda m: anp.mean(m(X)) + anp.mean(model(X) ** 2), model)[1]
    except (TypeError, ValueError) as error:
        assert "argument" in str(error)
    else:
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("make", FIRST_ORDER)
def test_step_is_apply_of_the_objectives_gradient(make):
    stepped, applied = (ml.Objective(network(3), ml.BCELoss(), X, y, l2=0.1) for _ in range(2))
    first, second = make(), make()
    for _ in range(5):
        first.step(stepped)
        second.apply(applied.model, applied.gradient())
    assert np.array_equal(flat(stepped.model), flat(applied.model))


@pytest.mark.parametrize("make", FIRST_ORDER)
def test_only_the_names_given_move(make):
    model, before = network(3), network(3).parameters()
    make().apply(model, {"2.bias": [1.0]})
    moved = [name for name, value in model.parameters().items() if (value != before[name]).any()]
    assert moved == ["2.bias"]


@pytest.mark.parametrize("make", FIRST_ORDER)
@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ({"weight": np.ones((3, 1))}, "'0.weight'"),
        ({"0.weight": np.ones(3)}, r"\(3, 1\)"),
        ({"0.weight": np.full((3, 1), np.nan)}, "NaN"),
    ],
)
def test_a_bad_gradient_is_refused_and_changes_nothing(make, bad, says):
    good, models = {"0.bias": np.ones(1)}, [logistic(3), logistic(3)]
    for model in models:
        (optimizer := make()).apply(model, good)
        if model is models[0]:
            with pytest.raises(ValueError, match=says):
                optimizer.apply(model, {"0.bias": np.full(1, 5.0)} | bad)
        optimizer.apply(model, good)
    assert np.array_equal(*map(flat, models))


def test_clipping_keeps_the_direction_and_leaves_a_short_gradient_alone():
    gradient = {"a": np.array([3.0]), "b": np.array([[4.0]])}
    clipped = ml.clip_gradient(gradient, max_norm=1.0)
    assert (clipped["a"][0], clipped["b"][0, 0]) == pytest.approx((0.6, 0.8))
    assert gradient["a"][0] == 3
    np.testing.assert_equal(ml.clip_gradient(gradient, max_norm=6.0), gradient)


@pytest.mark.parametrize("make", FIRST_ORDER)
def test_a_callback_may_set_the_learning_rate(make):
    halt = Hook(lambda run: setattr(run.optimizer, "lr", 0.0))
    losses = ml.Trainer(logistic(3), ml.BCELoss(), make(), [halt]).fit(X, y, epochs=3)["loss"]
    assert losses[0] == losses[1] == losses[2]


def quartic(parameters):
    return anp.sum((parameters["0.weight"] - 1) ** 4)


@pytest.mark.parametrize(
    "optimizer",
    [ml.SGD(0.3, 0.5), ml.Adam(0.05), ml.Newton(), ml.LBFGS(), ml.RandomPerturbation(rng=0)],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_a_penalty_works_under_every_optimizer(optimizer):
    model = logistic(3, weight=0.5)
    ml.Trainer(model, ml.BCELoss(), optimizer).fit(X, y, epochs=500, penalty=quartic)
    W, b = model.parameters().values()
    dW, db = ml.logistic_gradients(X, y, W, b)
    assert np.abs(dW).max() > 0.05
    assert [*(dW + 4 * (W - 1) ** 3).ravel(), *db] == pytest.approx([0] * 4, abs=2e-3)


def test_the_gradient_check_sees_the_penalty():
    def without(p):
        return dict(zip(p, ml.logistic_gradients(X, y, *p.values())))

    objective = ml.Objective(logistic(3), ml.BCELoss(), X, y, penalty=quartic)
    ml.assert_gradients(objective, order=2)
    assert "missing the penalty" in words(ml.check_gradients(objective, without))


# Training mode, and the layers that a network needs


class OwnDropout(ml.Module):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return x * 2 * (self.rng.random(x.shape) < 0.5) if self.training else x


def with_dropout(layer, width=3):
    first, last = ml.Linear(width, 8, rng=0), ml.Linear(8, 1, rng=1)
    return ml.Sequential(first, ml.Tanh(), layer, last, ml.Sigmoid())


@pytest.mark.parametrize("make", [OwnDropout, lambda: ml.Dropout(0.5, rng=0)])
@pytest.mark.parametrize("batch_size", [None, 16])
def test_dropout_is_on_in_steps_and_off_in_validation(make, batch_size):
    model, plain = with_dropout(make()), with_dropout(ml.Dropout(0))
    for trained in (plain, model):
        trainer = ml.Trainer(trained, ml.BCELoss(), ml.SGD(0.5), rng=0)
        row = trainer.fit(X, y, 3, batch_size, validation=(X, y))[-1]
    assert not np.allclose(flat(model), flat(plain), atol=1e-3)
    plain.set_parameters(model.parameters())
    assert np.array_equal(model(X), plain(X))
    assert [row["loss"], row["val_loss"]] == pytest.approx([ml.BCELoss()(plain(X), y)] * 2)


def test_training_is_true_in_a_step_or_a_gradient_and_nowhere_else():
    seen = []

    class Spy(ml.Linear):
        def forward(self, x):
            seen.append(self.training)
            return super().forward(x)

    def modes(function, *arguments):
        seen.clear()
        function(*arguments)
        return set(seen)

    objective = ml.Objective(model := Spy(3, 1), ml.MSELoss(), X, y)
    assert modes(ml.SGD(0.1).step, objective) == {True}
    assert modes(ml.value_and_gradient, lambda m: anp.sum(m(X)), model) == {True}
    assert modes(model, X) == modes(objective.value) == {False}
    with pytest.raises(ZeroDivisionError):
        ml.value_and_gradient(lambda m: 1 / 0, model)
    assert not model.training


def test_dropout_drops_its_share_anew_each_time_and_keeps_the_mean():
    model, outputs = ml.Sequential(ml.Dropout(0.25, rng=0), ml.Linear(50, 1)), []

    def function(m):
        outputs.append(m[0](np.ones((200, 50))))
        return anp.sum(m[1](outputs[-1]))

    for _ in range(2):
        ml.value_and_gradient(function, model)
    assert np.unique(outputs) == pytest.approx([0, 4 / 3])
    assert np.mean(outputs[0] == 0) == pytest.approx(0.25, abs=0.02)
    assert not np.array_equal(*outputs)


def test_dropout_gives_the_same_bits_on_any_number_of_threads():
    (X, y), results = noisy_rows(30_000, 40), set()
    for threads in (1, 2, 3):
        with threadpool_limits(threads):
            model = with_dropout(ml.Dropout(0.5, rng=0), 40)
            ml.Trainer(model, ml.BCELoss(), ml.SGD(0.5)).fit(X, y, epochs=2)
        results.add(flat(model).tobytes())
    assert len(results) == 1


def test_dropout_resumes_bit_for_bit(tmp_path):
    def fit(epochs, seed, **options):
        model, callbacks = with_dropout(ml.Dropout(0.5, rng=seed)), [ml.Checkpoint(tmp_path / "c")]
        trainer = ml.Trainer(model, ml.BCELoss(), ml.AdamW(0.05), callbacks, rng=seed)
        return trainer.fit(X, y, epochs, batch_size=16, **options).rows, flat(model).tolist()

    whole = fit(6, seed=0)
    fit(3, seed=0)
    assert fit(6, seed=1, resume=tmp_path / "c") == whole


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
@pytest.mark.parametrize("make", [OwnDropout, lambda: ml.Dropout(0.5)])
def test_second_order_optimizers_refuse_dropout(optimizer, make):
    model = with_dropout(make())
    before = flat(model)
    with pytest.raises(ValueError, match="Dropout.*SGD|SGD.*Dropout"):
        ml.Trainer(model, ml.BCELoss(), optimizer()).fit(X, y)
    assert np.array_equal(flat(model), before)


def test_the_new_layers_are_saved_and_loaded_with_no_skeleton(tmp_path):
    layers = ml.Embedding(5, 4, rng=0), ml.LayerNorm(4), ml.Dropout(0.3, rng=0), ml.Linear(4, 1)
    model, tokens = ml.Sequential(*layers), np.arange(60) % 5
    ml.Trainer(model, ml.BCEWithLogitsLoss(), ml.SGD(0.1)).fit(tokens, y, epochs=2)
    ml.save(model, tmp_path / "model")
    loaded = ml.load(tmp_path / "model")
    assert repr(loaded) == repr(model) and np.array_equal(loaded(tokens), model(tokens))
    for each in (model, loaded):
        ml.Trainer(each, ml.BCEWithLogitsLoss(), ml.SGD(0.1)).fit(tokens, y, epochs=2)
    assert np.array_equal(flat(loaded), flat(model))


@pytest.mark.parametrize("token", [-1, 5, 0.5])
def test_an_embedding_refuses_what_is_not_one_of_its_rows(token):
    with pytest.raises(ValueError, match="0 to 4"):
        ml.Embedding(5, 2)([[0], [token]])


def test_logits_are_scored_as_after_a_sigmoid_and_cut_at_zero():
    bare, linked = ml.Linear(3, 1, rng=0), logistic(3)
    histories = [
        ml.Trainer(model, loss, ml.SGD(0.5), metrics=["accuracy", "log_loss"]).fit(X, y, 5).rows
        for model, loss in [(bare, ml.BCEWithLogitsLoss()), (linked, ml.BCELoss())]
    ]
    assert histories[0] == histories[1]
    assert ml.BCEWithLogitsLoss()([800.0, -800.0], [0, 0]) == 400


def test_digits_with_dropout():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0, stratify=y)
    hidden = ml.Linear(64, 128, rng=0), ml.ReLU(), ml.Dropout(0.2, rng=0)
    model = ml.Sequential(*hidden, ml.Linear(128, 10, rng=1), ml.Softmax())
    trainer = ml.Trainer(model, ml.CrossEntropyLoss(), ml.Adam(0.01), rng=0)
    trainer.fit(X, y, epochs=20, batch_size=64)
    assert np.mean(trainer.predict(X_test) == y_test) >= 0.97


# Streams, and inputs of more dimensions


class Chunks:
    """Yields its rows afresh each time, as a DataLoader does."""

    def __init__(self, make, count):
        self.make, self.count = make, count

    def __iter__(self):
        return map(self.make, range(self.count))


BATCHES = [(X[:25], y[:25]), (X[25:50], y[25:50]), (X[50:], y[50:])]


@pytest.mark.parametrize("batches", [BATCHES, Chunks(lambda i: list(BATCHES[i]), 3)])
def test_a_stream_is_one_step_for_each_batch(batches):
    model, by_hand, optimizer = logistic(3), logistic(3), ml.Adam(0.1)
    trainer = ml.Trainer(model, ml.BCELoss(), ml.Adam(0.1), metrics=["accuracy", "roc_auc"])
    row = trainer.fit(batches, epochs=2, l2=0.1, validation=(X, y))[-1]
    for batch in 2 * BATCHES:
        optimizer.step(ml.Objective(by_hand, ml.BCELoss(), *batch, l2=0.1))
    assert flat(model) == pytest.approx(flat(by_hand), abs=1e-14)
    assert row["loss"] == pytest.approx(ml.Objective(model, ml.BCELoss(), X, y, l2=0.1).value())
    assert (row["accuracy"], row["roc_auc"]) == (row["val_accuracy"], row["val_roc_auc"])


def test_a_stream_is_read_in_constant_memory():
    batches = Chunks(lambda i: noisy_rows(1000, 50, seed=i), 40)
    trainer = ml.Trainer(logistic(50), ml.BCELoss(), ml.SGD(0.1), metrics=["accuracy"])
    trainer.fit(Chunks(batches.make, 1), epochs=1)
    tracemalloc.start()
    trainer.fit(batches, epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1000 * 50 * 8


class Spent:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        yield from self.batches


@pytest.mark.parametrize("make", [lambda: iter(BATCHES), lambda: (b for b in BATCHES), Spent, list])
def test_a_spent_iterator_is_never_an_empty_epoch(make):
    with pytest.raises((TypeError, ValueError), match="again each time"):
        ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1)).fit(make(), epochs=2)


def test_a_bad_cell_in_a_stream_is_named():
    bad = [BATCHES[0], (np.full((2, 3), np.nan), [0, 1])]
    with pytest.raises(ValueError, match="NaN in row"):
        ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1)).fit(bad, epochs=1)


class Flatten(ml.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


@pytest.mark.parametrize(
    ("make", "batch_size"), [(lambda: ml.SGD(0.1), 16), (ml.Newton, None), (ml.LBFGS, None)]
)
def test_images_train_as_their_flat_rows_do(make, batch_size):
    X, y = noisy_rows(100, 64)
    images, plain = ml.Sequential(Flatten(), *logistic(64)), logistic(64)
    for model, data in [(images, X.reshape(-1, 8, 8)), (plain, X)]:
        trainer = ml.Trainer(model, ml.BCELoss(), make(), metrics=["accuracy"], rng=0)
        trainer.fit(data, y, 40, batch_size, l2=0.1)
    assert flat(images) == pytest.approx(flat(plain), abs=1e-6)


# Predictions and metrics


@pytest.mark.parametrize(
    ("layers", "loss", "classes"),
    [
        (lambda: [ml.Linear(3, 1), ml.Sigmoid()], "BCELoss", 2),
        (lambda: [ml.Linear(3, 1)], "BCEWithLogitsLoss", 2),
        (lambda: [ml.Linear(3, 3), ml.Softmax()], "CrossEntropyLoss", 3),
    ],
)
def test_predict_gives_classes_and_evaluate_gives_the_logged_numbers(layers, loss, classes):
    X, y = noisy_rows(classes=classes)
    model = ml.Sequential(*layers())
    trainer = ml.Trainer(model, getattr(ml, loss)(), ml.Newton(), metrics=["accuracy"])
    row = trainer.fit(X, y)[-1]
    assert trainer.predict(X).shape == (200,)
    assert np.mean(trainer.predict(X) == y) == pytest.approx(row["accuracy"])
    assert trainer.evaluate(X, y) == pytest.approx({k: row[k] for k in ("loss", "accuracy")})


def test_metrics_of_several_labels_a_row_are_means_over_the_labels():
    rng = np.random.default_rng(0)
    Y, w = (rng.random((60, 3)) < expit(2 * X)).astype(int), rng.uniform(0, 2, 60)
    model = ml.Sequential(ml.Linear(3, 3, rng=0), ml.Sigmoid())
    trainer = ml.Trainer(model, ml.BCELoss(), ml.SGD(1), metrics=["accuracy", "f1", "roc_auc"])
    row = trainer.fit(X, Y, epochs=5, sample_weight=w)[-1]
    assert np.array_equal(trainer.predict(X), model(X) > 0.5)
    assert [row["accuracy"], row["f1"], row["roc_auc"]] == pytest.approx(
        [
            np.average(((model(X) > 0.5) == Y).mean(axis=1), weights=w),
            metrics.f1_score(Y, model(X) > 0.5, average="macro", sample_weight=w),
            metrics.roc_auc_score(Y, model(X), sample_weight=w),
        ]
    )


@pytest.mark.parametrize("outputs", [1, 2])
def test_metrics_of_a_regression(outputs):
    Y, w = 1e8 + X[:, :outputs] * [1, 5][:outputs] + y[:, None], np.linspace(0, 2, 60)
    model = ml.Linear(3, outputs, rng=0)
    model.set_parameters({"bias": np.full(outputs, 1e8)})
    trainer = ml.Trainer(model, ml.MSELoss(), ml.SGD(0.1), metrics=["mse", "mae", "r2"])
    row = trainer.fit(X, Y, epochs=5, sample_weight=w)[-1]
    theirs = metrics.mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    expected = [metric(Y, model(X), sample_weight=w) for metric in theirs]
    assert [row["mse"], row["mae"], row["r2"]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "best"), [("mse", np.argmin), ("mae", np.argmin), ("r2", np.argmax)]
)
def test_early_stopping_knows_which_way_is_better(name, best):
    stopper = ml.EarlyStopping(name)
    trainer = ml.Trainer(ml.Linear(3, 1, rng=0), ml.MSELoss(), ml.SGD(0.05), [stopper], [name])
    history = trainer.fit(X, X[:, 0], epochs=5)
    assert stopper.best_epoch == best(history[name]) + 1 == 5


# Mistakes name their cause and remedy


def assigning(h):
    h[h < 0] = 0
    return h


@pytest.mark.parametrize(
    ("function", "remedy"),
    [(assigning, "anp.where"), (lambda h: np.clip(h, 0, 1), "autograd.numpy")],
)
def test_plain_numpy_in_forward(function, remedy):
    class Own(ml.Linear):
        def forward(self, x):
            return function(super().forward(x))

    with pytest.raises((TypeError, ValueError)) as error:
        ml.Trainer(Own(3, 1), ml.MSELoss(), ml.SGD(0.1)).fit(X, y)
    assert remedy in told(error)


def test_a_hook_that_would_never_be_called():
    with pytest.raises(TypeError, match="on_batch_end.*on_step_end"):

        class Keras(ml.Callback):
            def on_batch_end(self, run):
                pass

        ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1), [Keras()])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_gradient_at_a_finite_loss_is_not_blamed_on_the_learning_rate():
    class Root(ml.Linear):
        def forward(self, x):
            return anp.sqrt(super().forward(x) * 0)

    with pytest.raises(ml.NotFiniteError, match="weight.*sqrt") as error:
        ml.Trainer(Root(3, 1), ml.MSELoss(), ml.SGD(0.1)).fit(X, y)
    assert "learning rate" not in told(error)
