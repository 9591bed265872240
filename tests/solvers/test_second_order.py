import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression

import minilearn as ml
from tests.helpers import (
    BASE_LOSS,
    BASE_WEIGHTS,
    BASE_X,
    BASE_Y,
    Net,
    flat,
    logistic,
    network,
    newton_by_hand,
    noisy_rows,
)

pytestmark = pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])


def fit(optimizer, model, X, y, loss=None, **options):
    return ml.Trainer(model, loss or ml.BCELoss(), optimizer()).fit(X, y, **options)


class ByHand(ml.Module):
    def __init__(self):
        self.slope, self.bias = ml.Parameter([1.0]), ml.Parameter(0.0)

    def forward(self, x):
        return ml.Sigmoid()(x @ self.slope.value + self.bias.value)


@pytest.mark.parametrize("make", [lambda: logistic(1), ByHand])
@pytest.mark.parametrize(
    ("offset", "unit"), [(0, 1), (0, 100), (0, 1e-5), (1.7e9, 86400), (0, 1e12)]
)
def test_units_do_not_matter(optimizer, make, offset, unit):
    history = fit(optimizer, make(), offset + unit * BASE_X, BASE_Y)
    assert history.stop_reason == "converged"
    assert history["loss"][-1] == pytest.approx(BASE_LOSS, abs=1e-10)


def test_weights_are_repeated_rows(optimizer):
    fit(optimizer, model := logistic(1), BASE_X, BASE_Y, sample_weight=BASE_WEIGHTS)
    assert flat(model)[0] == pytest.approx(1.23254, abs=1e-5)


def test_unscaled_breast_cancer(optimizer):
    X, y = load_breast_cancer(return_X_y=True)
    assert fit(optimizer, model := logistic(30), X, y, l2=1 / len(y)).stop_reason == "converged"
    assert flat(model) == pytest.approx(newton_by_hand(X, y, 1 / len(y)), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    "name", ["customer_purchase_data", "online_shoppers_intention", "bank-additional"]
)
def test_coefficients_agree_with_statsmodels(optimizer, table, name):
    X, y = table(name)
    X, y = X.select_dtypes("number"), y == y.max()
    fit(optimizer, model := logistic(X.shape[1]), X, y)
    expected = sm.Logit(y, sm.add_constant(X, prepend=False)).fit(disp=0, tol=1e-9).params
    assert flat(model) == pytest.approx(expected.to_numpy(), rel=1e-6, abs=1e-7)


def test_several_classes(optimizer):
    X, y = load_iris(return_X_y=True)
    model = ml.Sequential(ml.Linear(4, 3, rng=0), ml.Softmax())
    fit(optimizer, model, X, y, ml.CrossEntropyLoss(), l2=1 / 150)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert model(X) == pytest.approx(expected.predict_proba(X), abs=1e-6)


def test_least_squares(optimizer):
    history = fit(optimizer, model := ml.Linear(1, 1, rng=0), BASE_X, 2 * BASE_X + 1, ml.MSELoss())
    assert history.stop_reason == "converged"
    assert flat(model) == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("x", "y"), [(BASE_X, [0, 0, 0, 0, 1, 1, 1, 1]), (BASE_X > 3, [0, 1, 0, 1, 1, 1, 1, 1])]
)
def test_separable_classes_are_reported(optimizer, x, y):
    with pytest.warns(UserWarning, match="separable"):
        history = fit(optimizer, model := logistic(1), x, y)
    assert history.stop_reason == "separable"
    assert len(history) < 50
    assert np.abs(flat(model)).max() < 1000


@given(start=st.lists(st.floats(-1e6, 1e6), min_size=4, max_size=4), seed=st.integers(0, 5))
def test_any_start_reaches_the_optimum_and_never_rises(optimizer, start, seed):
    X, y = noisy_rows(60, 3, seed)
    X[:, 2] = np.arange(60) < 12
    objective = ml.Objective(model := logistic(3), ml.BCELoss(), X, y, l2=1e-6)
    objective.move_to(start)
    first = objective.value()
    history = fit(optimizer, model, X, y, l2=1e-6)
    assert (np.diff([first, *history["loss"]]) <= 0).all()
    assert history.stop_reason == "converged"
    assert objective.value() == pytest.approx(
        objective.value_at(newton_by_hand(X, y, 1e-6)), rel=1e-9
    )


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_a_saturated_start_is_left_under_squared_error(optimizer, share):
    X, _ = noisy_rows(400, 2)
    z = X[:, 0] + np.random.default_rng(1).logistic(size=400)
    y, X = z > np.quantile(z, 1 - share), X * 1e3 + 1e5
    peer = least_squares(lambda v: expit((X - 1e5) / 1e3 @ v[:2] + v[2]) - y, np.zeros(3))
    for weight in (-0.1, 0.1):
        history = fit(optimizer, logistic(2, weight=weight), X, y, ml.MSELoss())
        assert history["loss"][-1] == pytest.approx(np.mean(peer.fun**2), rel=1e-6)


def test_a_module_of_ones_own_leaves_a_saturated_start_too(optimizer):
    x, y = 100 * BASE_X.reshape(-1, 1) + 1000, BASE_Y
    peer = least_squares(lambda v: expit(np.arange(8) * v[0] + v[1]) - y, np.zeros(2))
    history = fit(optimizer, ByHand(), x, y, ml.MSELoss())
    assert history["loss"][-1] == pytest.approx(np.mean(peer.fun**2), rel=1e-6)


def test_a_start_at_the_optimum_of_large_data_is_kept(optimizer):
    X, y = noisy_rows(100_000, 20)
    objective = ml.Objective(model := logistic(20), ml.BCELoss(), X, y)
    objective.move_to(newton_by_hand(X, y, 0))
    first = objective.value()
    assert fit(optimizer, model, X, y)["loss"].max() <= first


@pytest.mark.parametrize("make", [lambda: network(2), lambda: Net(hidden=4)])
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (5e4, 1e3)])
def test_hidden_layers_learn_xor_in_any_units(optimizer, make, offset, unit):
    rng = np.random.default_rng(0)
    X = rng.choice([-1, 1], (200, 2)) + 0.2 * rng.normal(size=(200, 2))
    y = X[:, 0] * X[:, 1] > 0
    trainer = ml.Trainer(model := make(), ml.BCELoss(), optimizer())
    objective = ml.Objective(model, ml.BCELoss(), offset + unit * X, y, l2=1e-4)
    for _ in range(40):
        trainer.optimizer.step(objective)
    assert ml.ZeroOneLoss()(model(offset + unit * X), y) == 0


@pytest.mark.parametrize("hidden", [1, 40, 300])
def test_a_saddle_is_not_called_converged(optimizer, hidden):
    X, y = noisy_rows(100, 2)
    objective = ml.Objective(model := network(2, hidden), ml.BCELoss(), X, y)
    objective.move_to([0] * 4 * hidden + [np.log(y.mean() / (1 - y.mean()))])
    at_saddle = objective.value()
    assert fit(optimizer, model, X, y, l2=1e-3, epochs=20)["loss"][-1] < at_saddle - 0.01


def test_wide_sparse_data_forms_no_matrix(optimizer):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((3000, 20_000), density=0.002, rng=rng, format="csr")
    y = X @ rng.normal(size=20_000) + rng.logistic(size=3000) > 0
    tracemalloc.start()
    history = fit(optimizer, model := logistic(20_000), X, y, l2=1 / 3000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (history.stop_reason, peak < 30e6) == ("converged", True)
    expected = LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y)
    assert flat(model)[:-1] == pytest.approx(expected.coef_[0], abs=1e-3)


def test_another_objective_starts_afresh(optimizer):
    X, y = noisy_rows()
    trainer = ml.Trainer(model := logistic(3), ml.BCELoss(), optimizer())
    trainer.fit(X * 1e6, y)
    trainer.fit(X, y)
    assert flat(model) == pytest.approx(newton_by_hand(X, y, 0), abs=1e-6)


def test_minibatches_are_refused(optimizer):
    with pytest.raises(ValueError, match="needs all rows.*batch_size"):
        fit(optimizer, logistic(1), BASE_X, BASE_Y, batch_size=4)


def standardised_optimum(X, y):
    """The least loss without a penalty, found on orthonormal columns."""
    Q = np.linalg.qr(X - X.mean(axis=0))[0] * len(X) ** 0.5
    z = np.column_stack([Q, np.ones(len(X))]) @ newton_by_hand(Q, y, 0)
    return np.mean(np.logaddexp(0, z) - y * z)


@pytest.mark.parametrize("far", [1e3, 1e4, 1e8])
def test_a_far_row_is_not_separation(optimizer, far):
    history = fit(optimizer, logistic(1), np.append(BASE_X, far), np.append(BASE_Y, 1))
    assert history.stop_reason == "converged"
    assert history["loss"][-1] == pytest.approx(BASE_LOSS * 8 / 9, abs=1e-9)


@pytest.mark.parametrize("l2", [0, 1e-9])
@pytest.mark.parametrize("sentinel", [1e11, 1e15, -1e16, 1e18, 1e22])
@pytest.mark.parametrize(("rows", "seed"), [(2000, 0), (50, 1), (300, 2)])
def test_a_sentinel_cell_does_not_hide_its_column(optimizer, l2, sentinel, rows, seed):
    X, y = noisy_rows(rows, 3, seed)
    slope = newton_by_hand(X[1:], y[1:], l2)
    X[0, 0], y[0] = sentinel, slope[0] * sentinel > 0
    assert fit(optimizer, model := logistic(3), X, y, l2=l2).stop_reason == "converged"
    assert flat(model) == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize("sentinel", [1e9, -1e13, 1e16])
def test_a_sentinel_cell_does_not_hide_its_column_under_a_penalty_function(optimizer, sentinel):
    def ridge(parameters):
        return 1e-3 / 2 * (parameters["0.weight"] ** 2).sum()

    X, y = noisy_rows(300, 3)
    slope = newton_by_hand(X[1:], y[1:], 1e-3 * 300 / 299)
    X[0, 0], y[0] = sentinel, slope[0] * sentinel > 0
    assert fit(optimizer, model := logistic(3), X, y, penalty=ridge).stop_reason == "converged"
    assert flat(model) == pytest.approx(slope, abs=1e-4)


@pytest.mark.filterwarnings("ignore:No step lowers", "ignore:The loss has no minimum")
@pytest.mark.parametrize("sentinel", [1e20, -1e30, 1e100])
@pytest.mark.parametrize("seed", range(3))
def test_a_fit_that_a_sentinel_defeats_is_not_called_converged(optimizer, sentinel, seed):
    X, y = noisy_rows(50, 3, seed)
    slope = newton_by_hand(X[1:], y[1:], 0)
    X[0, 0], y[0] = sentinel, slope[0] * sentinel > 0
    history = fit(optimizer, model := logistic(3), X, y)
    assert history.stop_reason != "converged" or flat(model) == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize("kind", [np.array, scipy.sparse.csr_array])
def test_columns_that_differ_only_in_their_last_digits(optimizer, kind):
    rng = np.random.default_rng(0)
    start, duration = 1.7e9 + rng.uniform(0, 3e7, 2000), rng.exponential(30, 2000)
    X, y = np.column_stack([start, start + duration]), duration / 20 + rng.logistic(size=2000) > 1.5
    loss = fit(optimizer, logistic(2), kind(X), y)["loss"][-1]
    assert loss == pytest.approx(standardised_optimum(X, y), rel=1e-6)


def test_a_wide_module_of_ones_own_with_a_timestamp(optimizer):
    X, y = noisy_rows(1000, 160)
    X[:, 0] = 1.7e9 + 86400 * X[:, 0]
    (model := ByHand()).slope.value = np.zeros(160)
    assert fit(optimizer, model, X, y)["loss"][-1] == pytest.approx(standardised_optimum(X, y))


def test_changes_in_place_between_steps_are_seen(optimizer):
    X, y = noisy_rows()
    objective, solver = ml.Objective(model := logistic(3), ml.BCELoss(), X, y), optimizer()
    for _ in range(2):
        X *= -1
        for _ in range(15):
            solver.step(objective)
        assert flat(model) == pytest.approx(newton_by_hand(X, y, 0), abs=1e-6)
