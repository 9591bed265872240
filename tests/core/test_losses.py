import autograd.numpy as anp
import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import load_wine

import minilearn as ml
from minilearn.solvers import hessian_product
from tests.helpers import logistic, noisy_rows


class Wrapped(ml.Module):
    def __init__(self, last):
        self.linear, self.last = logistic(1, weight=1.0)[0], last

    def forward(self, x):
        return self.last(self.linear(x))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("logit", [40, 800, -40, -800])
@pytest.mark.parametrize("model", [logistic(1, weight=1.0), Wrapped(ml.Sigmoid())])
def test_confident_mistakes_keep_their_loss_and_gradient(model, logit, dtype):
    objective = ml.Objective(model, ml.BCELoss(), np.array([[logit]], dtype), [logit < 0])
    value, gradient = objective.value_and_gradient()
    assert value == abs(logit)
    assert list(gradient.values())[1] == np.sign(logit)


def test_confident_successes_keep_their_digits():
    value, gradient = ml.Objective(
        logistic(1, weight=1.0), ml.BCELoss(), [[40]], [1]
    ).value_and_gradient()
    assert value == pytest.approx(np.exp(-40), rel=1e-12, abs=0)
    assert gradient["0.bias"][0] == pytest.approx(-np.exp(-40), abs=1e-16)  # p - y


def test_a_home_made_sigmoid_that_saturates_names_the_fix():
    model = Wrapped(lambda z: 1 / (1 + anp.exp(-z)))
    assert ml.Objective(model, ml.BCELoss(), [[40], [0]], [1, 0]).gradient()["linear.bias"] == 0.25
    with pytest.raises(ml.NotFiniteError, match=r"saturated.*Sigmoid\(\)"):
        ml.Objective(model, ml.BCELoss(), [[40]], [0]).gradient()


@pytest.mark.parametrize("y", [0, 1, 0.3])
def test_derivatives_at_logit_zero(y):
    objective = ml.Objective(logistic(1, weight=0.0), ml.BCELoss(), [[1.0]], [y])
    assert objective.gradient()["0.bias"] == pytest.approx(0.5 - y)
    assert hessian_product(objective, np.zeros(2), np.eye(2)).tolist() == [[0.25] * 2] * 2


def test_losses_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    p, y, w = rng.dirichlet([1, 1, 1], 30), rng.integers(3, size=30), rng.random(30)
    one, is_one = p[:, 1], y == 1
    for ours, theirs in [
        (ml.BCELoss()(one[:, None], is_one, w), metrics.log_loss(is_one, one, sample_weight=w)),
        (ml.BCELoss()(one, is_one[:, None]), metrics.log_loss(is_one, one)),
        (ml.CrossEntropyLoss()(p, y, w), metrics.log_loss(y, p, sample_weight=w)),
        (ml.CrossEntropyLoss()(p, np.eye(3)[y]), metrics.log_loss(y, p)),
        (ml.MSELoss()(p, p[::-1], w), metrics.mean_squared_error(p, p[::-1], sample_weight=w)),
        (ml.MSELoss()(one[:, None], y), metrics.mean_squared_error(y, one)),
        (ml.ZeroOneLoss()(p, y, w), metrics.zero_one_loss(y, p.argmax(1), sample_weight=w)),
        (ml.ZeroOneLoss()(one, is_one), metrics.zero_one_loss(is_one, one > 0.5)),
    ]:
        assert ours == pytest.approx(theirs, rel=1e-12)


@pytest.mark.parametrize(
    ("model", "loss", "y", "message"),
    [
        (ml.Linear(1, 1, rng=0), ml.BCELoss(), [0, 1], r"End the model with Sigmoid\(\)"),
        (ml.Linear(1, 2, rng=0), ml.CrossEntropyLoss(), [0, 1], r"End the model with Softmax\(\)"),
        (logistic(1), ml.CrossEntropyLoss(), [0, 1], "For two classes use"),
        (ml.Sequential(ml.Linear(1, 2), ml.Softmax()), ml.CrossEntropyLoss(), [1, 2], "holds 1, 2"),
        (ml.Linear(1, 2), ml.MSELoss(), [0, 1], "one column for each output"),
    ],
)
def test_a_model_that_does_not_fit_its_loss(model, loss, y, message):
    with pytest.raises(ValueError, match=message):
        ml.Objective(model, loss, [[-50], [50]], y).value()


def test_a_loss_of_ones_own():
    class Absolute(ml.Loss):
        def forward(self, output, y):
            return anp.abs(output - y)

    class Averaged(ml.Loss):
        def forward(self, output, y):
            return anp.mean(anp.abs(output - y))

    (X, y), model = noisy_rows(20, 2), ml.Linear(2, 1, rng=0)
    expected = X.T @ np.sign(model(X) - y[:, None]) / 20
    assert ml.Objective(model, Absolute(), X, y).gradient()["weight"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="one loss for each row"):
        ml.Objective(model, Averaged(), X, y).value()


def test_a_softmax_over_one_output_points_to_sigmoid():
    model = ml.Sequential(ml.Linear(1, 1), ml.Softmax())
    with pytest.raises(ValueError, match="always 1.*Sigmoid"):
        ml.Objective(model, ml.BCELoss(), [[0.0], [1.0]], [0, 1]).value()


class Brier(ml.Loss):
    def forward(self, p, y):
        return anp.sum((p - y) ** 2, axis=1)


class Likelihood(ml.CrossEntropyLoss):
    def forward(self, p, y):
        return -anp.sum(y * anp.log(p), axis=1)


def on_wine(loss, encode=lambda y: y):
    X, y = load_wine(return_X_y=True)
    model = ml.Sequential(ml.Standardize(X), ml.Linear(13, 3, rng=0), ml.Softmax())
    trainer = ml.Trainer(model, loss, ml.SGD(0.5), metrics=["accuracy"])
    return trainer.fit(X, encode(y), epochs=50)[-1]


@pytest.mark.parametrize("kind", [Brier, Likelihood])
def test_class_numbers_reach_a_loss_in_the_form_that_it_declares(kind):
    with pytest.raises(ValueError, match="labels = 'one_hot'"):
        on_wine(kind())
    row = on_wine(type("Declared", (kind,), {"labels": "one_hot"})())
    assert row == pytest.approx(on_wine(kind(), lambda y: np.eye(3)[y])) and row["accuracy"] > 0.98


@pytest.mark.parametrize("encode", [lambda y: y, lambda y: np.eye(3)[y]])
def test_a_loss_that_takes_indices(encode):
    class Picked(ml.Loss):
        labels = "indices"

        def forward(self, p, y):
            return -anp.log(p[np.arange(len(y)), y[:, 0]])

    assert on_wine(Picked(), encode) == pytest.approx(on_wine(ml.CrossEntropyLoss()))


def test_several_outputs_may_be_scored_against_one_real_target():
    class Spread(ml.Loss):
        def forward(self, output, y):
            return (output - y) ** 2

    assert Spread()([[1.0, 2.0]], [0.5]) == 1.25


@pytest.mark.parametrize(
    "weigh", [lambda y: y / y.mean() + (1 - y), lambda y: y * np.mean(y == 0) + (1 - y)]
)
def test_a_loss_that_mixes_rows_is_refused(weigh):
    class Balanced(ml.BCELoss):
        def forward(self, p, y):
            return weigh(y) * super().forward(p, y)

    X, y = noisy_rows(500, 3)
    with pytest.raises(ValueError, match="mixes rows.*sample_weight"):
        ml.Objective(logistic(3), Balanced(), X, np.sort(y))


@pytest.mark.parametrize("first", [ml.Softmax, ml.Sigmoid])
def test_two_links_in_a_row_are_refused(first):
    (X, y), model = noisy_rows(classes=3), ml.Sequential(ml.Linear(3, 3), first(), ml.Softmax())
    with pytest.raises(ValueError, match="two Sigmoid or Softmax"):
        ml.Objective(model, ml.CrossEntropyLoss(), X, y)
    with pytest.raises(ValueError, match="two Sigmoid or Softmax"):
        ml.value_and_gradient(lambda m: ml.CrossEntropyLoss()(m(X), y), model)


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_class_weights_are_the_weights_of_their_rows(optimizer):
    (X, y), weight = noisy_rows(classes=3), np.array([1.0, 20.0, 50.0])
    fits = []
    for loss, by_row in (ml.CrossEntropyLoss(weight), None), (ml.CrossEntropyLoss(), weight[y]):
        model = ml.Sequential(ml.Linear(3, 3, rng=0), ml.Softmax())
        history = ml.Trainer(model, loss, optimizer()).fit(X, y, sample_weight=by_row, l2=0.01)
        fits.append((history.stop_reason, history[-1]["loss"], *model(X[0])[0]))
    assert fits[0] == pytest.approx(fits[1], abs=1e-7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ml.BCELoss(pos_weight=-1), "at least 0"),
        (lambda: ml.BCELoss(pos_weight=[1, 2])([0.5], [1]), "one for each of the 1 outputs"),
        (lambda: ml.CrossEntropyLoss([1, 2, 3])([[0.5, 0.5]], [1]), "each of the model's 2"),
        (lambda: ml.CrossEntropyLoss(label_smoothing=2), "at most 1"),
    ],
)
def test_bad_weights_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
