"""`ModuleClassifier` inside scikit-learn."""

import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import minilearn as ml
from tests.helpers import noisy_rows

X, y = noisy_rows()


def line(n_features, n_outputs, rng):
    return ml.Linear(n_features, n_outputs, rng=rng)


def network(n_features, n_outputs, rng):
    return ml.Sequential(line(n_features, 8, rng), ml.Tanh(), line(8, n_outputs, rng))


class Network:
    """`network`, with a name that is the same in every process, as pytest-xdist needs."""

    __call__ = staticmethod(network)

    def __repr__(self):
        return "Network()"


@parametrize_with_checks([ml.ModuleClassifier(Network())])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_column_names_are_held_to_those_of_training():
    check_dataframe_column_names_consistency("ModuleClassifier", ml.ModuleClassifier(line))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_linear_module_is_logistic_regression(classes):
    X, y = load_wine(return_X_y=True)
    X, labels = scale(X), np.array(["c", "a", "b"])[y % classes]
    ours = ml.ModuleClassifier(line, ml.Newton(), l2=1 / len(y)).fit(X, labels)
    theirs = LogisticRegression(tol=1e-12, solver="newton-cg").fit(X, labels)
    assert ours.classes_.tolist() == theirs.classes_.tolist()
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(X), abs=1e-6)


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (lambda *a: ml.Sequential(line(*a), ml.Sigmoid()), None),
        (lambda n, _, rng: ml.Sequential(line(n, 2, rng), ml.Softmax()), None),
        (line, ml.BCEWithLogitsLoss()),
    ],
)
def test_any_ending_gives_the_same_probabilities(build, loss):
    expected = ml.ModuleClassifier(line, ml.Newton()).fit(X, y)
    found = ml.ModuleClassifier(build, ml.Newton(), loss).fit(X, pd.Series(y == 1, dtype="boolean"))
    assert found.predict_proba(X) == pytest.approx(expected.predict_proba(X), abs=1e-6)
    assert found.predict(X).tolist() == (expected.predict(X) == 1).tolist()


def test_the_scores_of_a_hinge_are_not_offered_as_probabilities():
    class Hinge(ml.Loss):
        takes = "scores"

        def forward(self, output, y):
            return anp.maximum(0, 1 - (2 * y - 1) * output)

    classifier = ml.ModuleClassifier(line, loss=Hinge()).fit(X, y)
    assert not hasattr(classifier, "predict_proba") and classifier.score(X, y) > 0.6


def test_rng_seeds_the_module_and_the_batches():
    def fit(rng):
        return ml.ModuleClassifier(network, epochs=2, batch_size=50, rng=rng).fit(X, y)

    assert np.array_equal(fit(1).predict_proba(X), fit(1).predict_proba(X))
    assert not np.allclose(fit(1).predict_proba(X), fit(2).predict_proba(X))


@pytest.mark.parametrize(
    ("build", "message"),
    [(ml.Linear(3), "makes a new module"), (lambda *_: ml.Linear(2, 5), "5 outputs.*2 classes")],
)
def test_a_failed_fit_names_its_cause_and_leaves_the_earlier_one(build, message):
    classifier = ml.ModuleClassifier(line).fit(X, y)
    before = classifier.predict_proba(X)
    with pytest.raises((TypeError, ValueError), match=message):
        classifier.set_params(build=build).fit(X[:, :2], y)
    assert np.array_equal(classifier.predict_proba(X), before)


def test_a_grid_search_over_a_network_on_a_raw_table(table):
    pipeline = make_pipeline(ml.TableEncoder(), ml.ModuleClassifier(network, epochs=60))
    grid = {"moduleclassifier__l2": [0.001, 100.0]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2, n_jobs=2)
    search.fit(*table("telco_churn"))
    assert search.best_params_ == {"moduleclassifier__l2": 0.001} and search.best_score_ > -0.44


def test_outputs_of_an_unknown_kind_are_not_given_as_probabilities():
    class Undeclared(ml.Loss):
        def forward(self, z, y):
            return anp.logaddexp(0, z[:, 0]) - y[:, 0] * z[:, 0]

    with pytest.raises(ValueError, match="not known that the module gives probabilities"):
        ml.ModuleClassifier(line, loss=Undeclared(), epochs=2).fit(X, y).predict_proba(X)
