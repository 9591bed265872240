"""The customer-purchase table, against values from statsmodels."""

import numpy as np
import pytest

import minilearn as ml
from tests.helpers import logistic

OPTIMUM = 0.41468187452831


@pytest.fixture(scope="module")
def split(table):
    X, y = table("customer_purchase_data")
    scale = ml.Standardize(X[:1200])
    return scale(X[:1200]), y[:1200].to_numpy(), scale(X[1200:]), y[1200:].to_numpy()


def climb(split, loss, scale, seed):
    model = logistic(8, seed)
    history = ml.Trainer(model, loss, ml.RandomPerturbation(scale, seed)).fit(*split[:2], 1000)
    return history["loss"][-1], 1 - ml.ZeroOneLoss()(model(split[2]), split[3])


def test_the_first_rows_probability(table):
    X, _ = table("customer_purchase_data")
    wide = X.columns[X.nunique() > 2]
    X[wide] = (X[wide] - X[wide].mean()) / X[wide].std()
    model = logistic(8, weight=1.0, bias=-10)
    assert model[0](X[:1]).item() == pytest.approx(-10.139359, abs=1e-6)
    assert model(X[:1]).item() == pytest.approx(3.94926e-05, rel=1e-5)


def test_sgd_reaches_the_optimum(split):
    trainer = ml.Trainer(logistic(8), ml.BCELoss(), ml.SGD(1.0), metrics=["accuracy"])
    last = trainer.fit(*split[:2], epochs=500, validation=split[2:])[-1]
    assert last["loss"] == pytest.approx(OPTIMUM, abs=1e-12)
    assert [last["accuracy"], last["val_accuracy"]] == pytest.approx([0.8158, 0.8233], abs=1e-4)


def test_the_coefficient_table(table):
    X, y = table("customer_purchase_data")
    summary = ml.LogisticClassifier(l2=0).fit(X[:1200], y[:1200]).summary()
    found = summary.loc[["intercept", "Age", "LoyaltyProgram"], ["coef", "std_err"]].to_numpy()
    expected = [[-4.604683, 0.433790], [-0.064333, 0.005880], [2.503348, 0.197991]]
    assert found == pytest.approx(np.array(expected), abs=1e-6)


def test_classic_hill_climbing(split):
    assert np.median([climb(split, ml.ZeroOneLoss(), 0.01, s)[1] for s in range(20)]) >= 0.80


def test_adaptive_hill_climbing_reaches_the_optimum(split):
    assert max(climb(split, ml.BCELoss(), None, s)[0] for s in range(10)) < OPTIMUM + 1e-6


def test_adaptive_hill_climbing_does_not_stall(split):
    assert sum(1 - climb(split, ml.ZeroOneLoss(), None, s)[0] >= 0.81 for s in range(100)) >= 95


def test_curves_find_the_steps(table):
    X, y = table("customer_purchase_data")
    classifier = ml.LogisticClassifier(curves=True).fit(X[:1200], y[:1200])
    assert classifier.score(X[1200:], y[1200:]) >= 0.92
