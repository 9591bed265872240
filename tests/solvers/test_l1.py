import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import minilearn as ml
from tests.helpers import logistic, network, noisy_rows


def by_scikit_learn(X, y, l1, l2=0.0):
    options = {"C": 1 / (len(y) * (l1 + l2)), "l1_ratio": l1 / (l1 + l2), "random_state": 0}
    return LogisticRegression(solver="saga", tol=1e-12, max_iter=20_000, **options).fit(X, y)


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("rows", "width", "l2"), [(300, 20, 0), (300, 20, 0.05), (40, 100, 0.05)])
def test_the_optimum_is_scikit_learns_with_the_same_zeros(optimizer, form, rows, width, l2):
    X, y = noisy_rows(rows, width)
    X[:, 1] += X[:, 0]
    model, peer = logistic(width), by_scikit_learn(X, y, 0.03, l2)
    history = ml.Trainer(model, ml.BCELoss(), optimizer()).fit(form(X), y, l1=0.03, l2=l2)
    weight = model[0].weight.value
    assert history.stop_reason == "converged" and 0 < np.count_nonzero(weight) < width
    assert pytest.approx(peer.coef_, abs=1e-6) == weight.T
    assert np.array_equal(weight.T == 0, peer.coef_ == 0)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_penalises_standardised_coefficients(classes):
    X, y = noisy_rows(400, 12, classes=classes)
    X = X * np.geomspace(1e-3, 1e3, 12) + 5
    scaled = StandardScaler().fit_transform(X)
    for l2 in (0.02, "auto"):
        peer = by_scikit_learn(scaled, y, 0.02, 0 if l2 == "auto" else l2)
        classifier = ml.LogisticClassifier(l1=0.02, l2=l2).fit(X, y)
        assert classifier.predict_proba(X) == pytest.approx(peer.predict_proba(scaled), abs=1e-6)
        assert np.array_equal(classifier.importances_ == 0, ~peer.coef_.any(axis=0))


def test_a_column_of_noisy_levels_gets_exact_zeros():
    X, y = noisy_rows(2000, 1)
    frame = pd.DataFrame({"x": X[:, 0], "g": np.array(list("abcd"))[np.arange(2000) % 4]})
    coef = ml.LogisticClassifier(l1=0.02).fit(frame, y).coef_[0]
    assert coef[0] and not coef[1:].any()


def test_a_network_ends_where_no_weight_can_gain():
    (X, y), model = noisy_rows(), network(3)
    ml.Trainer(model, ml.BCELoss(), ml.Newton()).fit(X, y, l1=0.01, epochs=300)
    slopes = ml.Objective(model, ml.BCELoss(), X, y).gradient()
    for name in ("0.weight", "2.weight"):
        weight, slope = model.parameters()[name], slopes[name]
        assert (weight == 0).any() and (np.abs(slope) <= 0.01 + 1e-6).all()
        assert slope[weight != 0] == pytest.approx(-0.01 * np.sign(weight[weight != 0]), abs=1e-6)


@pytest.mark.parametrize("optimizer", [ml.SGD(0.5), ml.SGD(0.2, 0.8), ml.Adam(0.01)])
def test_gradient_steps_reach_exact_zeros_too(optimizer):
    (X, y), model = noisy_rows(300, 10), logistic(10)
    ml.Trainer(model, ml.BCELoss(), optimizer).fit(X, y, l1=0.05, epochs=400)
    expected = by_scikit_learn(X, y, 0.05).coef_
    assert 2 < np.count_nonzero(expected) < 8
    assert pytest.approx(expected, abs=1e-4) == model[0].weight.value.T
    assert np.array_equal(model[0].weight.value.T == 0, expected == 0)


def test_an_optimizer_without_exact_zeros_says_so():
    X, y = np.eye(4), [0, 1, 0, 1]
    model, message = ml.Sequential(ml.Linear(4, 1, rng=0), ml.Sigmoid()), "no weight at exactly 0"
    with pytest.warns(UserWarning, match=message):
        ml.Trainer(model, ml.BCELoss(), ml.RandomPerturbation(rng=0)).fit(X, y, 2, l1=0.1)
    classifier = ml.LogisticClassifier(l1=0.1, optimizer=ml.RandomPerturbation(rng=0), epochs=2)
    with pytest.warns(UserWarning, match=message):
        classifier.fit(X, y)
