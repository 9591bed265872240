from collections import deque
from functools import partial
from types import SimpleNamespace

import autograd
import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import minilearn as ml
from tests.helpers import Net, flat, logistic, noisy_rows


def test_parameters_are_named_copies():
    model = Net()
    assert list(model.parameters()) == [
        "hidden.weight",
        "hidden.bias",
        "out.weight",
        "out.bias",
        "gain",
    ]
    model.parameters()["hidden.weight"][:] = 9
    assert np.array_equal(flat(model), flat(Net()))
    assert "hidden: Linear(2, 8)" in repr(model)


@pytest.mark.parametrize("bad", [{"0.bias": [1, 2]}, {"bias": [1]}, {"0.bias": [np.nan]}])
def test_set_parameters_is_all_or_nothing(bad):
    model = logistic(2)
    with pytest.raises(ValueError, match="bias"):
        model.set_parameters({"0.weight": np.ones((2, 1))} | bad)
    assert np.array_equal(flat(model), flat(logistic(2)))


def test_a_reused_layer_is_tied():
    X, y = noisy_rows(20, 2)
    shared = ml.Linear(2, 2, rng=0)
    tied = ml.Sequential(shared, ml.Tanh(), shared, ml.Softmax())
    apart = ml.Sequential(ml.Linear(2, 2, rng=0), ml.Tanh(), ml.Linear(2, 2, rng=0), ml.Softmax())
    one, two = (ml.Objective(m, ml.CrossEntropyLoss(), X, y).gradient() for m in (tied, apart))
    assert list(one) == ["0.weight", "0.bias"]
    assert one["0.weight"] == pytest.approx(two["0.weight"] + two["2.weight"])


@pytest.mark.parametrize(
    "optimizer", [ml.SGD(0.1, 0.9), ml.Adam(0.1), ml.RandomPerturbation(rng=0), ml.Newton()]
)
def test_freezing_takes_effect_between_steps(optimizer):
    model = Net()
    objective = ml.Objective(model, ml.BCELoss(), *noisy_rows(50, 2), l2=0.01)
    optimizer.step(objective)
    value, before = objective.value(), model.parameters()
    model.freeze("hidden", "gain")
    assert objective.value() == pytest.approx(value, rel=1e-14)
    for _ in range(10):
        optimizer.step(objective)
    moved = {name for name, now in model.parameters().items() if (now != before[name]).any()}
    assert moved == {"out.weight", "out.bias"} == set(objective.gradient())
    assert len(model.unfreeze().parameters()) == len(objective.gradient())
    with pytest.raises(ValueError, match="'hid'"):
        model.freeze("hid")


def test_layers_in_containers():
    class Stack(ml.Module):
        def __init__(self):
            self.parts = {"body": [ml.Linear(2, 1, rng=0)]}

        def forward(self, x):
            return ml.Sigmoid()(self.parts["body"][0](x))

    X, y = noisy_rows(20, 2)
    model = Stack()
    gradient = ml.Objective(model, ml.BCELoss(), X, y).gradient()["parts.body.0.weight"]
    assert gradient == pytest.approx(ml.logistic_gradients(X, y, *model.parameters().values())[0])


def test_a_layer_hidden_in_a_closure_is_refused():
    model, layer = Net(), ml.Linear(2, 2)
    model.before = lambda x: layer(x)
    with pytest.raises(TypeError, match="'before' hides a layer"):
        ml.Objective(model, ml.BCELoss(), *noisy_rows(5, 2))


def test_a_subclass_with_its_own_forward_loses_the_shortcut():
    class Tempered(ml.Sigmoid):
        def forward(self, x):
            return super().forward(x / 2)

    X, y = noisy_rows(20, 2)
    model = ml.Sequential(ml.Linear(2, 1, rng=0), Tempered())
    assert ml.Objective(model, ml.BCELoss(), X, y).value() == pytest.approx(
        ml.BCELoss()(model(X), y)
    )


def test_one_row_gets_what_it_gets_in_a_batch():
    X = noisy_rows(50, 3)[0] * [1, 10, 100] + 5
    model = ml.Sequential(ml.Standardize(X), ml.Linear(3, 4, rng=0), ml.ReLU(), ml.Softmax())
    assert model(X[7:8]) == pytest.approx(model(X)[7:8], rel=1e-13)
    assert model(X[7]) == pytest.approx(model(X)[7:8], rel=1e-13)
    assert model(X[:0]).shape == (0, 4)


def test_standardize():
    X = pd.DataFrame({"a": 1e9 + np.arange(4.0), "b": 0.1, "c": [0, 0, 0, 2]})
    scaled = ml.Standardize(X)(X[["c", "b", "a"]])
    assert scaled[:, 0] == pytest.approx(np.array([-1.5, -0.5, 0.5, 1.5]) / 1.25**0.5)
    assert not scaled[:, 1].any()
    sparse = scipy.sparse.csr_array(X[["c"]])
    assert ml.Standardize(sparse)(sparse).toarray()[:, 0] == pytest.approx([0, 0, 0, 2 / 0.75**0.5])


def test_a_model_can_be_differentiated_by_its_input():
    model = logistic(2, weight=2.0)
    assert autograd.grad(lambda x: anp.sum(model(x)))(np.zeros((1, 2))).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("hide", [lambda m: SimpleNamespace(m=m), lambda m: deque([m]), partial])
def test_a_layer_in_any_other_object_is_refused(hide):
    model = Net()
    model.hidden = hide(model.hidden)
    with pytest.raises(TypeError, match="'hidden' hides a layer"):
        model.parameters()


def test_a_wrapped_model_still_matches_its_columns():
    class Wrapper(ml.Module):
        def __init__(self, inner):
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

    X = pd.DataFrame(noisy_rows(9, 2)[0], columns=["a", "b"])
    ml.Trainer(model := logistic(2), ml.BCELoss(), ml.SGD(1)).fit(X, X["a"] > 0, epochs=2)
    assert np.array_equal(Wrapper(model)(X[["b", "a"]]), model(X))
    assert np.array_equal(model[0](X[["b", "a"]]), model[0](X))


@pytest.mark.parametrize(
    ("forward", "hint"),
    [
        (lambda self, x: x.__itruediv__(2), "must not change its input"),
        (lambda self, x: x @ self.weight, r"\.value"),
        (lambda self, x: np.exp(np.clip(x @ self.weight.value, -5, 5)), "autograd.numpy"),
    ],
)
def test_slips_in_forward_name_the_fix_and_spare_the_data(forward, hint):
    X, y = noisy_rows(9, 2)
    model = type("Slip", (ml.Linear,), {"forward": forward})(2)
    with pytest.raises((TypeError, ValueError), match=hint):
        ml.Objective(model, ml.MSELoss(), X, y).gradient()
    assert np.array_equal(X, noisy_rows(9, 2)[0])


class Masked(ml.Module):
    def __init__(self):
        self.linear = ml.Linear(2, 2, rng=0)

    def forward(self, x, mask, scale=1.0):
        h = anp.where(mask, self.linear(x), 0 * x) * scale
        return {"h": h, "total": anp.sum(h)}


def test_a_module_takes_any_arguments_and_returns_anything():
    model, x, mask = Masked(), np.ones((3, 2)), np.array([True, False])
    assert model([[1, 1]] * 3, mask, scale=2)["h"] == pytest.approx(2 * model.linear(x) * mask)
    gradient = ml.value_and_gradient(lambda m: m(x, mask=mask)["total"], model)[1]
    assert gradient["linear.bias"].tolist() == [3, 0]


@pytest.mark.parametrize("given", [{"a": np.ones(2)}, (np.ones((2, 2)), np.ones(5)), None, "text"])
def test_a_first_argument_that_is_no_table_is_passed_on(given):
    class Identity(ml.Module):
        def forward(self, x):
            return x

    assert Identity()(given) is given


@pytest.mark.parametrize("rows", [8000, 10_000, 20_000])
def test_a_call_gives_what_forward_gives_at_any_size(rows):
    class Both(ml.Module):
        def forward(self, x):
            return x - anp.mean(x, axis=0), x[:, 0]

    X = noisy_rows(rows, 30)[0] + np.arange(rows)[:, None] / rows
    centred, first = Both()(X)
    assert np.array_equal(centred, X - X.mean(axis=0)) and np.array_equal(first, X[:, 0])


def test_only_training_gives_a_model_its_columns():
    (X, y), model = noisy_rows(50, 3), logistic(3)
    frame = pd.DataFrame(X, columns=list("abc"))
    (trainer := ml.Trainer(model, ml.BCELoss(), ml.SGD(1))).fit(X, y, epochs=5)
    trainer.evaluate(frame[list("cba")], y)
    ml.assert_gradients(ml.Objective(model, ml.BCELoss(), frame[list("cba")], y))
    assert model.columns is None and model(frame) == pytest.approx(model(X))


def test_validation_rows_are_matched_to_the_training_columns():
    (X, y), model = noisy_rows(50, 3), logistic(3)
    frame = pd.DataFrame(X, columns=list("abc"))
    early = ml.Objective(model, ml.BCELoss(), frame[list("cba")], y)
    trainer = ml.Trainer(model, ml.BCELoss(), ml.SGD(1))
    row = trainer.fit(frame, y, epochs=5, validation=(frame[list("cba")], y))[-1]
    assert row["val_loss"] == pytest.approx(row["loss"])
    with pytest.raises(ValueError, match="Make the Objective again"):
        early.value()


def test_a_forgotten_keepdims_is_named():
    class Forgetful(ml.Linear):
        def forward(self, x):
            return super().forward(x) + anp.sum(x, axis=1)

    with pytest.raises(ValueError, match="keepdims=True"):
        ml.Objective(Forgetful(2), ml.MSELoss(), *noisy_rows(50, 2))


def test_loading_into_a_model_keeps_its_settings(tmp_path):
    def make(seed, p):
        scaler = ml.Standardize(noisy_rows(9, 2, seed)[0])
        return ml.Sequential(scaler, ml.Dropout(p), ml.Linear(2, 2, rng=seed), *logistic(2, seed))

    ml.save(saved := make(0, 0.5).freeze("3"), tmp_path / "model")
    model = make(1, 0.1).freeze("2")
    model[3].weight.penalty = 0
    ml.load(tmp_path / "model", into=model)
    assert np.array_equal(model([[1, 2]]), saved([[1, 2]]))
    assert [p.frozen for p in model.named_parameters().values()] == [True, True, False, False]
    assert (model[1].p, model[3].weight.penalty) == (0.1, 0)
