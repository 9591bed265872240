"""The approximate leave-one-out loss against real refits, and the strengths that it chooses."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import minilearn as ml
from minilearn.engine import rows_of
from minilearn.solvers import Plan
from minilearn.tables.fitting.leave_one_out import LeaveOneOut
from minilearn.tables.fitting.prior import Search
from minilearn.tables.reading.training_rows import training_rows
from minilearn.tables.terms.survey import Settings, survey


def shifted_classes(rows, width, classes, shift, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(rows) % classes
    return rng.normal(size=(rows, width)) + shift * rng.normal(size=(classes, width))[y], y


def by_refits(X, y, weights, strength, whole_rows):
    total = 0
    for i in np.flatnonzero(weights):
        rest = weights - (np.arange(len(y)) == i) * (weights[i] if whole_rows else 1)
        peer = LogisticRegression(C=1 / strength, solver="newton-cg", tol=1e-9).fit(X, y, rest)
        total -= weights[i] * np.log(peer.predict_proba(X[[i]])[0, y[i]])
    return total


def approximated(X, y, weights, strength, whole_rows):
    """With this strength on the columns as they are, where the classifier would scale them."""
    data = training_rows(rows_of(X, y, weights), labelled=True)
    found = survey(data, Settings(None, False, False, None, None, clips=False))
    search = Search(found, len(y), strength / weights.sum())
    search.priors.scales[:] = 1
    search.finish()
    method = LeaveOneOut(search, "sampling" if whole_rows else "counts")
    return method.loss(method.fit())


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("width", "form", "whole_rows"),
    [(5, np.asarray, False), (300, np.asarray, True), (300, scipy.sparse.csr_array, False)],
)
def test_it_matches_refits(classes, width, form, whole_rows):
    X, y = shifted_classes(36, width, classes, 2 / width**0.5)
    X, weights = X + 100 * (np.arange(width) == 0), np.resize([1.0, 2, 1, 0, 1], len(y))
    expected = by_refits(X - X.mean(axis=0), y, weights, 2, whole_rows or width > len(y))
    assert approximated(form(X), y, weights, 2, whole_rows) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("strength", [100, 0.01])
def test_the_probe_is_near_the_hessian_also_on_separated_rows(classes, strength):
    X, y = shifted_classes(1200 // classes, 1600 // classes, classes, 0.06)
    probed = approximated(X, y, np.ones(len(y)), strength, False)
    with Plan.override(max_dense=2000):
        formed = approximated(X, y, np.ones(len(y)), strength, False)
    assert probed == pytest.approx(formed, rel=0.2) and probed != formed


def regret(X, y, rows, strengths):
    """The default's held-out loss above that of the best of these fixed strengths."""
    models = [ml.LogisticClassifier(l2=l2) for l2 in ["auto", *np.divide(strengths, rows)]]
    fitted = (model.fit(X[:rows], y[:rows]) for model in models)
    auto, *fixed = (log_loss(y[rows:], model.predict_proba(X[rows:])) for model in fitted)
    return auto - min(fixed)


@pytest.mark.parametrize(
    ("rows", "width", "classes", "shift"),
    [(90, 500, 3, 0.2), (60, 1000, 2, 0.2), (200, 300, 10, 0.3)],
)
def test_wide_separable_classes_are_not_over_penalised(rows, width, classes, shift):
    X, y = shifted_classes(rows + 2000, width, classes, shift)
    assert regret(X, y, rows, [10, 0.1, 1e-3]) < 0.02


def test_thirty_classes_are_not_under_penalised():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3900, 15))
    y = (X @ rng.normal(size=(15, 30)) * 3 / 15**0.5 + rng.gumbel(size=(3900, 30))).argmax(axis=1)
    assert regret(X, y, 900, [0.5, 2]) < 0.01


@pytest.mark.parametrize(("rows", "width"), [(200, 700), (200, 200), (400, 1500)])
def test_copies_of_a_row_do_not_vouch_for_it(rows, width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + 2000, width))
    y = X @ rng.normal(size=width) * 3 / width**0.5 + rng.logistic(size=len(X)) > 0
    once, twice = np.arange(rows), rng.permutation(np.arange(rows).repeat(2))
    ways = (X[once], y[once]), (X[twice], y[twice]), (X[once], y[once], np.full(rows, 2))
    fitted = (ml.LogisticClassifier().fit(*data) for data in ways)
    plain, *doubled = (log_loss(y[rows:], model.predict_proba(X[rows:])) for model in fitted)
    assert max(doubled) < plain + 0.02


@pytest.mark.parametrize("levels", [2, 20])
def test_a_common_row_is_not_left_out_whole(levels):
    codes = np.arange(1000) % levels
    X, y = np.eye(levels)[codes], codes % 2
    assert log_loss(y, ml.LogisticClassifier().fit(X, y).predict_proba(X)) < 0.01
