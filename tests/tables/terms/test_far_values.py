import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit

import minilearn as ml
from tests.helpers import newton_by_hand, noisy_rows


def fit(X, y, **options):
    return ml.LogisticClassifier(**options).fit(X, y)


@pytest.mark.parametrize("rows", [1000, 30_000])
@pytest.mark.parametrize("sentinel", [999, 1e9])
def test_one_far_cell_does_not_erase_its_column(rows, sentinel):
    X, y = noisy_rows(rows, 3)
    clean = fit(X, y)
    X[np.argmax(y == (clean.coef_[0, 0] > 0)), 0] = sentinel
    spoiled = fit(X, y)
    assert spoiled.coef_ == pytest.approx(clean.coef_, abs=0.02)
    assert list(spoiled.columns_["flag"]) == ["some values lie far out", "", ""]
    assert spoiled.importances_ == pytest.approx(clean.importances_, rel=0.15)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("rows", [4000, 30_000])
@pytest.mark.parametrize("entries", ["ones", "counts", "signed"])
def test_nor_one_that_is_mostly_zero(form, rows, entries):
    rng = np.random.default_rng(0)
    size = rows, 3
    values = {"ones": 1.0, "counts": rng.poisson(1, size) + 1.0, "signed": rng.normal(size=size)}
    X = (rng.random(size) < 0.02) * values[entries]
    y = X @ [1, -1, 0.5] + rng.logistic(size=rows) > 0
    clean = fit(form(X), y)
    X[np.argmax(y), 0] = 1e9
    spoiled = fit(form(X), y)
    assert spoiled.coef_ == pytest.approx(clean.coef_, abs=0.03)
    assert spoiled.importances_ == pytest.approx(clean.importances_, rel=0.3)
    assert list(clean.columns_["flag"]) == ["", "", ""]
    assert list(spoiled.columns_["flag"]) == ["some values lie far out", "", ""]


def test_outliers_are_judged_alike_in_any_units_and_by_weights(tmp_path):
    (X, y), weights = noisy_rows(300, 2), np.arange(300) % 3 + 1
    X[np.argmax(y), 0] = 1e4
    repeated = fit(X.repeat(weights, axis=0), y.repeat(weights))
    weighted = ml.LogisticClassifier().fit(other := X * [-60, 1] + 7, y, weights)
    assert weighted.decision_function(other) == pytest.approx(repeated.decision_function(X))
    ml.save(weighted, tmp_path / "model")
    assert ml.load(tmp_path / "model").importances_ == pytest.approx(repeated.importances_)


@pytest.mark.parametrize(
    "form", [np.asarray, scipy.sparse.csr_array, lambda X: X * [-3, 1e4, 1] + [0, 7, -1]]
)
def test_two_valued_numbers_are_penalised_as_indicators(form):
    rng = np.random.default_rng(0)
    X = (rng.random((500, 3)) < [0.01, 0.1, 0.4]).astype(float)
    y = X.sum(axis=1) + rng.logistic(size=500) > 0
    beta = newton_by_hand(X / 0.5, y, 0.02)
    z = fit(form(X), y, l2=0.02).decision_function(form(X))
    assert z == pytest.approx(X / 0.5 @ beta[:3] + beta[3], abs=1e-7)


def test_a_large_even_fit_ends_at_its_optimum():
    X, y = noisy_rows(450_000, 45)
    classifier, n = fit(X, y), len(y)
    ones, beta = (
        np.column_stack([X, np.ones(n)]),
        np.append(classifier.coef_, classifier.intercept_),
    )
    p, ridge = expit(ones @ beta), np.diag([*classifier.l2_ * n * X.var(axis=0), 0])
    covariance = np.linalg.inv((ones.T * p * (1 - p)) @ ones + ridge)
    step, errors = covariance @ (ones.T @ (p - y) + ridge @ beta), np.sqrt(covariance.diagonal())
    assert np.abs(step / errors).max() < 0.03
    assert classifier.summary()["std_err"].to_numpy() == pytest.approx(np.roll(errors, 1), rel=0.03)


def test_many_levels_fit_as_their_indicators_do():
    rng = np.random.default_rng(0)
    town, day = rng.integers(80, size=3000), 1.7e9 + 1e4 * rng.normal(size=3000)
    y = np.sin(town) + (day - 1.7e9) / 1e4 + rng.logistic(size=3000) > 0
    classifier = fit(X := pd.DataFrame({"town": town, "day": day}), y, l2=0, categorical="town")
    plain = np.column_stack([town[:, None] == np.arange(1, 80), (day - 1.7e9) / 1e4])
    beta = newton_by_hand(plain, y, 0)
    assert classifier.decision_function(X) == pytest.approx(plain @ beta[:-1] + beta[-1], abs=1e-7)
