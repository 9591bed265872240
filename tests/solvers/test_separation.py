"""A loss without a minimum is reported as "separable", however the arithmetic rounds."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import expit

import minilearn as ml
from tests.helpers import logistic


@pytest.mark.filterwarnings("ignore:Redundant")
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_rare_levels_separate_many_classes_in_any_order_of_the_rows(table, seed):
    """Some levels never occur with some classes. The order of the rows changes only rounding."""
    X = table("adult-test")[0][:4000]
    X = X if seed is None else X.sample(frac=1, random_state=seed)
    with pytest.warns(UserWarning, match="separable"):
        classifier = ml.LogisticClassifier(l2=0).fit(X.drop(columns=5), X[5])
    assert classifier.history_.stop_reason == "separable"
    assert np.abs(classifier.coef_).max() < 1e6  # beyond that, the logits would lose their digits


@pytest.mark.filterwarnings("ignore:The loss has no minimum")
@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
@pytest.mark.parametrize("offset", [0, 1e8, 1.7e9])
def test_a_column_far_from_zero_separates_too(optimizer, offset):
    for seed in range(12):
        rng, rare = np.random.default_rng(seed), np.arange(40) < 4
        x = rng.normal(size=(40, 2))[:, 1]
        X, y = np.column_stack([offset + rare, x]), (rng.random(40) < expit(x)) | rare
        history = ml.Trainer(logistic(2), ml.BCELoss(), optimizer()).fit(X, y)
        assert history.stop_reason == "separable", seed


def is_separable(X, y, classes):
    """Konis' linear programme: can a direction raise some row's margin, and lower none?"""
    design, unit = np.column_stack([X, np.ones(len(y))]), np.eye(classes)
    margins = np.array(
        [np.kron(x, unit[c] - unit[other]) for x, c in zip(design, y) for other in range(classes)]
    )
    best = linprog(-margins.sum(axis=0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    return -best.fun > 1e-6


@pytest.mark.filterwarnings("ignore:The loss has no minimum")
@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_the_verdict_is_that_of_linear_programming(optimizer):
    verdicts = []
    for seed in range(30):
        rng, classes = np.random.default_rng(seed), 2 + seed % 3
        X = np.column_stack([rng.normal(size=(120, 2)), rng.random((120, 2)) < 0.07])
        z = X[:, :2] @ rng.normal(size=(2, classes)) * 2
        y = np.argmax(z + rng.gumbel(size=z.shape), axis=1)
        model = ml.Sequential(ml.Linear(4, classes, rng=seed), ml.Softmax())
        history = ml.Trainer(model, ml.CrossEntropyLoss(), optimizer()).fit(X, y, epochs=200)
        verdicts.append(is_separable(X, y, classes))
        assert history.stop_reason == ("separable" if verdicts[-1] else "converged"), seed
    assert 5 < sum(verdicts) < 25


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_a_loss_with_the_wrong_sign_is_refused(optimizer):
    class LogLikelihood(ml.BCEWithLogitsLoss):
        def forward(self, z, y):
            return -super().forward(z, y)

    model = ml.Linear(1, rng=0)
    with pytest.raises(ValueError, match="falls without limit.*sign"):
        ml.Trainer(model, LogLikelihood(), optimizer()).fit([0, 1, 2, 3], [0, 1, 0, 1])
    assert np.abs(model.weight.value).max() < 1e200
