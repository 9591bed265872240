import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import autograd
import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from threadpoolctl import threadpool_info, threadpool_limits

import minilearn as ml
from minilearn.solvers import Plan, Posterior, hessian_product
from tests.helpers import (
    BASE_WEIGHTS,
    BASE_X,
    BASE_Y,
    Hook,
    Net,
    flat,
    logistic,
    network,
    noisy_rows,
)


def test_the_penalty_leaves_out_biases():
    model = logistic(1, weight=3.0, bias=5.0)
    plain, held = (ml.Objective(model, ml.BCELoss(), BASE_X, BASE_Y, l2=l2) for l2 in (0, 0.1))
    assert held.value() - plain.value() == pytest.approx(0.45)
    assert held.slope_at(held.vector())[1] - plain.slope_at(held.vector())[1] == pytest.approx(
        [0.3, 0]
    )


@pytest.mark.parametrize("size", [1, 2, 4])
def test_weighted_batches_average_to_the_whole(size):
    objective = ml.Objective(logistic(1), ml.BCELoss(), BASE_X, BASE_Y, BASE_WEIGHTS, l2=0.1)
    gradients = [batch.gradient()["0.weight"] for batch in objective.batches(size, rng=0)]
    assert np.mean(gradients, axis=0) == pytest.approx(objective.gradient()["0.weight"])


class Scaled(ml.Linear):
    def __init__(self):
        super().__init__(1, 1, rng=0)
        self.factor, self.factors = 1, np.ones(1)

    def forward(self, x):
        return super().forward(x) * self.factor * self.factors


CHANGES = {
    "an attribute": lambda run: setattr(run.model, "factor", 2 * run.model.factor),
    "an array, in place": lambda run: np.multiply(run.model.factors, 2, out=run.model.factors),
    "a frozen parameter": lambda run: run.model.set_parameters({"bias": [run.epoch]}),
    "the penalty": lambda run: setattr(run.objective, "l2", run.epoch),
}


@pytest.mark.parametrize("change", CHANGES)
def test_remembered_values_follow_what_a_callback_changes(change):
    class Asks(ml.Optimizer):
        """Never moves, so every question is about a point that has been asked about."""

        def step(self, objective):
            asked.append(objective.value_at(objective.vector()))
            true.append(ml.Objective(model, ml.MSELoss(), BASE_X, BASE_Y, l2=objective.l2).value())
            return asked[-1]

    asked, true, model = [], [], Scaled().freeze("bias")
    ml.Trainer(model, ml.MSELoss(), Asks(), [Hook(CHANGES[change])]).fit(BASE_X, BASE_Y, epochs=2)
    assert asked == true and true[0] != true[1]


def test_a_gradient_of_the_wrong_shape_is_an_error():
    class Where(ml.Module):
        def __init__(self):
            self.fill = ml.Parameter([1.0])

        def forward(self, x):
            return anp.where(x > 3, x, self.fill.value)

    with pytest.raises(ValueError, match="fill has shape.*broadcast"):
        ml.Objective(Where(), ml.MSELoss(), BASE_X, BASE_Y).gradient()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("classes", [3, 9])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_the_cheap_hessian_is_autograds(bias, classes, kind):
    X, y = noisy_rows(40, 2, classes=classes)
    w = np.linspace(0, 2, 40)
    model = ml.Sequential(ml.Linear(2, classes, bias, rng=0), ml.Softmax())
    objective = ml.Objective(model, ml.CrossEntropyLoss(), kind(X), y, w, l2=0.1)

    def plain(v):
        z = X @ v[: 2 * classes].reshape(2, -1) + (v[2 * classes :] if bias else 0)
        losses = anp.log(anp.exp(z).sum(axis=1)) - z[np.arange(40), y]
        return anp.sum(w * losses) / w.sum() + 0.05 * anp.sum(v[: 2 * classes] ** 2)

    vector = objective.vector()
    expected = autograd.hessian(plain)(vector)
    curvature = Posterior(objective, vector, Plan.of(objective))
    slope = objective.slope_at(vector)[1]
    assert expected @ curvature.solve(slope) == pytest.approx(slope)
    assert hessian_product(objective, vector, np.eye(len(vector))) == pytest.approx(expected)


def test_a_wide_layer_makes_the_blocks_shorter():
    X, y = noisy_rows(8000, 2)
    objective = ml.Objective(network(2, 1000), ml.BCELoss(), X, y)
    with threadpool_limits(2):
        tracemalloc.start()
        objective.gradient()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8000 * 1000 * 8 / 2  # half of the hidden layer's output


def test_threads_can_share_a_model():
    objective = ml.Objective(Net(), ml.BCELoss(), *noisy_rows(300, 2))
    vector = objective.vector()

    def curvature(_):
        return hessian_product(objective, vector, np.eye(len(vector))[:, :3]).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(curvature, range(100))) == {curvature(0)}


@pytest.mark.parametrize("make", [logistic, network])
@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_results_do_not_depend_on_threads_and_settings_are_kept(make, optimizer):
    X, y = noisy_rows(30_000, 40)
    results = set()
    for threads in (1, 2, 3):
        with threadpool_limits(threads):
            found, model = threadpool_info(), make(40)
            ml.Trainer(model, ml.BCELoss(), optimizer()).fit(X, y, epochs=3)
            assert threadpool_info() == found
        results.add(flat(model).tobytes())
    assert len(results) == 1


def test_a_limit_of_one_thread_is_respected():
    import threading

    seen = set()

    class Spy(ml.Linear):
        def forward(self, x):
            seen.add(threading.get_ident())
            return super().forward(x)

    with threadpool_limits(1):
        ml.Objective(Spy(40, 1), ml.MSELoss(), *noisy_rows(30_000, 40)).gradient()
    assert seen == {threading.get_ident()}


def test_every_kind_of_matrix_gives_the_same_fit(tmp_path):
    X, y = noisy_rows(30_000, 20)
    X = (X * (X > 0)).astype(np.float32).astype(float)
    np.save(tmp_path / "X.npy", X)
    kinds = [
        np.asfortranarray,
        np.float32,
        pd.DataFrame,
        scipy.sparse.csr_array,
        scipy.sparse.coo_matrix,
    ]
    fits = []
    for data in [X, np.load(tmp_path / "X.npy", mmap_mode="r"), *(kind(X) for kind in kinds)]:
        ml.Trainer(model := logistic(20), ml.BCELoss(), ml.Newton()).fit(data, y)
        fits.append(flat(model))
    assert np.abs(np.array(fits) - fits[0]).max() < 1e-7


@pytest.mark.parametrize("kind", [np.float32, np.asfortranarray, pd.DataFrame])
def test_large_data_is_not_copied(kind):
    X, y = noisy_rows(400_000, 50)
    X = kind(X)
    with threadpool_limits(2):
        tracemalloc.start()
        ml.Trainer(model := logistic(50), ml.BCELoss(), ml.Newton()).fit(X, y)
        model(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < np.asarray(X).nbytes * (0.5 if kind is np.float32 else 0.25)


class FirstColumn(ml.Module):
    """Its layer never sees the other columns."""

    def __init__(self):
        self.layer = ml.Linear(1, 1, rng=0)

    def forward(self, x):
        return ml.Sigmoid()(self.layer(x[:, :1]))


@pytest.fixture(scope="module")
def large_rows():
    return noisy_rows(170_000, 50)


@pytest.mark.parametrize("cell", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("model", [logistic(50, weight=0.0), FirstColumn()])
@pytest.mark.parametrize("weight", [1, 0])
def test_a_bad_cell_in_large_data_is_found(large_rows, cell, model, weight):
    """Also where it would leave no trace: saturated, unread, or in a row of no weight."""
    (X, y), weights = large_rows, np.ones(170_000)
    X[150_000, 7], weights[150_000] = cell, weight
    with pytest.raises(ValueError, match="in row 150000, column 7"):
        ml.Objective(model, ml.BCELoss(), X, y, weights)
    X[150_000, 7] = 0


def test_logits_that_overflow_are_not_blamed_on_the_data(large_rows):
    X, y = large_rows[0].copy(), large_rows[1]
    X[5], y = 1e308, np.ones(len(y))
    expected = np.mean((1 - scipy.special.expit(np.delete(X, 5, 0).sum(axis=1))) ** 2)
    value = ml.Objective(logistic(50, weight=1.0), ml.MSELoss(), X, y).value()
    assert value == pytest.approx(expected * (1 - 1 / len(y)), rel=1e-12)
