import autograd.numpy as anp
import numpy as np
import pytest
from sklearn import metrics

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
