import copy
import itertools
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn import metrics
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import minilearn as ml
from minilearn import solvers
from minilearn.solvers import Plan
from tests.conftest import TABLES
from tests.helpers import (
    BASE_INTERCEPT,
    BASE_SLOPE,
    BASE_X,
    BASE_Y,
    newton_by_hand,
    noisy_rows,
)
from tests.tables.frames import mixed

BASE = pd.DataFrame({"x": BASE_X[:, 0]})


def fit(X, y, sample_weight=None, **options):
    return ml.LogisticClassifier(**options).fit(X, y, sample_weight)


@parametrize_with_checks([ml.LogisticClassifier()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_it_works_inside_scikit_learn():
    X, y = mixed()
    pipeline = make_pipeline(FunctionTransformer(), ml.LogisticClassifier())
    grid = {"logisticclassifier__l2": [100.0, "auto"]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3, n_jobs=2).fit(X, y)
    assert search.best_params_ == {"logisticclassifier__l2": "auto"}
    calibrated = CalibratedClassifierCV(ml.LogisticClassifier(), cv=3).fit(X, y)
    assert metrics.roc_auc_score(y, calibrated.predict_proba(X)[:, 1]) > 0.65


@pytest.mark.parametrize("name", TABLES)
def test_public_tables_fit_as_read(table, name):
    X, y = table(name)
    test = np.arange(len(y)) % 4 == 0
    classifier = fit(X[~test], y[~test])
    scores = classifier.evaluate(X[~test], y[~test]).scores
    assert scores["model"]["log_loss"] < 0.85 * scores["base_rate"]["log_loss"]
    assert len(classifier.classes_) == 2
    treatment = classifier.columns_["treatment"]
    assert set(treatment.index[treatment == "ignored"]) == {"id", "customerID"} & set(X)
    assert set(treatment.filter(["TotalCharges", "pcv", "wc", "rc"])) <= {"number"}


@pytest.mark.parametrize(
    "y",
    [
        BASE_Y == 1,
        BASE_Y + 1,
        2 * BASE_Y - 1,
        BASE_Y.astype(np.float32),
        np.where(BASE_Y, "yes", "no"),
        (BASE_Y == 1).astype(object),
        pd.Series(BASE_Y, dtype="Int64"),
        pd.Series(np.where(BASE_Y, "yes", "no"), dtype="category"),
        pd.Series(np.where(BASE_Y, " yes", " no")),
    ],
)
def test_labels_of_any_kind(y):
    classifier = fit(BASE, y, l2=0)
    assert [classifier.intercept_[0], classifier.coef_[0, 0]] == pytest.approx(
        [BASE_INTERCEPT, BASE_SLOPE]
    )
    predicted, own = classifier.predict(BASE)[[0, 7]].tolist(), pd.Series(y)[[0, 7]].tolist()
    assert (predicted, type(predicted[0])) == (own, type(own[0]))
    assert f"positive class {own[1]!r}" in repr(classifier.summary())


def test_untidy_labels_are_one_class():
    y = ["no", "No", " yes", "no\t", "Yes", "no", "yes\t", "Yes"]
    classifier = fit(BASE, y, l2=0)
    assert classifier.classes_.tolist() == ["no", "yes"]
    assert classifier.coef_.item() == pytest.approx(BASE_SLOPE)
    assert classifier.score(BASE, y) == 0.75


@pytest.mark.parametrize("gap", [None, np.nan, " ", "?"])
def test_a_missing_label_is_named_and_changes_nothing(gap):
    classifier = fit(BASE, BASE_Y)
    before = pickle.dumps(classifier.coef_)
    with pytest.raises(ValueError, match="missing.*row 2, 5"):
        classifier.fit(BASE, ["a", "b", gap, "a", "b", gap, "a", "b"])
    assert pickle.dumps(classifier.coef_) == before


def test_labels_in_another_order_or_of_other_classes():
    with pytest.raises(ValueError, match="another order"):
        fit(BASE, pd.Series(BASE_Y)[::-1])
    with pytest.raises(
        ValueError, match="holds 'no', 'yes', but the classes in training were 0, 1"
    ):
        fit(BASE, BASE_Y).score(BASE, np.where(BASE_Y, "yes", "no"))


@pytest.mark.parametrize("weight", [1 / 300, 1e-200])
def test_small_weights_are_not_less_than_one_row(weight):
    X, y = mixed()
    assert fit(X, y, np.full(300, weight)).coef_ == pytest.approx(fit(X, y).coef_)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_given_penalty_is_scikit_learns_on_standardised_columns(classes):
    X, y = noisy_rows(classes=classes)
    X = X * [1, 1e3, 1e-3] + 5
    scaled, weights = StandardScaler().fit_transform(X), np.full(len(y), 1 / (0.05 * len(y)))
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(scaled, y, weights)
    expected = peer.predict_proba(scaled)
    for data in (X, scipy.sparse.csr_array(X)):
        classifier = fit(data, y, l2=0.05)
        assert classifier.predict_proba(data) == pytest.approx(expected, abs=1e-8)


def test_auto_maximises_the_marginal_likelihood():
    X, y = noisy_rows(2000, 30)
    X = StandardScaler().fit_transform(X)
    ones = np.column_stack([X, np.ones(2000)])

    def evidence(l2):
        beta, alpha = newton_by_hand(X, y, l2), l2 * 2000
        p = expit(ones @ beta)
        hessian = (ones.T * p * (1 - p)) @ ones + np.diag([alpha] * 30 + [0])
        fit_term = -metrics.log_loss(y, p, normalize=False) - alpha / 2 * beta[:-1] @ beta[:-1]
        return fit_term + 15 * np.log(alpha) - np.linalg.slogdet(hessian)[1] / 2

    best = fit(X, y).l2_
    assert evidence(best) > max(evidence(best * 1.1), evidence(best / 1.1))


def test_a_class_for_each_row_is_fitted_as_the_base_rates():
    X = noisy_rows(40, 6)[0]
    assert fit(X, np.arange(40)).predict_proba(X) == pytest.approx(1 / 40, rel=0.1)


@pytest.mark.parametrize(
    ("slopes", "slack"), [([0, 0, 0], 0.01), ([1, 0, 0], 0), ([1, -1, 0.5], 0)]
)
def test_ten_rows_do_no_worse_than_the_base_rate(slopes, slack):
    """No rule that ever uses the columns can equal the base rate on pure noise, hence the slack."""
    rng, excess = np.random.default_rng(0), []
    X_new = rng.normal(size=(1000, 3))
    truth = expit(np.outer(X_new @ slopes, [-1, 1]))
    while len(excess) < 100:
        X = rng.normal(size=(10, 3))
        if 0 < (y := rng.random(10) < expit(X @ slopes)).mean() < 1:
            gain = fit(X, y).predict_log_proba(X_new) - np.log([1 - y.mean(), y.mean()])
            excess.append(-np.sum(truth * gain, axis=1).mean())
    assert np.mean(excess) < slack


@pytest.mark.parametrize("curves", [False, True])
@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (-1e6, 3), (1, 1e9)])
def test_units_never_change_a_prediction(curves, unit, offset):
    X, y = mixed()
    other = X.assign(age=X["age"] * (abs(unit) if curves else unit) + offset)
    expected = fit(X, y, curves=curves).predict_proba(X)
    assert fit(other, y, curves=curves).predict_proba(other) == pytest.approx(expected, abs=1e-6)


def test_separable_classes_and_noise_get_moderate_probabilities():
    p = fit(BASE, BASE_X[:, 0] > 3).predict_proba(BASE)[:, 1]
    assert 0.001 < p[0] < 0.1 and 0.9 < p[7] < 0.999
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 20)), rng.random(500) < 0.3
    assert fit(X, y).predict_proba(X)[:, 1] == pytest.approx(y.mean(), abs=0.08)


@pytest.mark.parametrize("l2", [0, "auto"])
def test_an_unseen_level_is_neutral(l2):
    classifier = fit(pd.DataFrame({"g": list("aaaabbbb")}), [0, 0, 0, 1, 0, 1, 1, 1], l2=l2)
    with pytest.warns(UserWarning, match="2 of 3 rows in 'g'") as caught:
        p = classifier.predict_proba(pd.DataFrame({"g": list("zzb")}))[:, 1]
    assert len(caught) == 1
    assert p[0] == pytest.approx(0.5) and p[2] > 0.55


@pytest.mark.parametrize("make", [np.array, pd.DataFrame, scipy.sparse.csr_array])
@pytest.mark.parametrize("l2", [0, "auto"])
def test_constant_columns_have_no_effect(make, l2):
    X = np.column_stack([np.full(8, 3.0), BASE_X, np.zeros(8)])
    classifier = fit(make(X), BASE_Y, l2=l2)
    expected = fit(BASE_X, BASE_Y, l2=l2).predict_proba(BASE_X)
    assert classifier.predict_proba(make(X + np.array([5, 0, 5]))) == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", [ml.SGD(1.0, 0.9), ml.LBFGS()])
def test_any_optimizer_and_callbacks(optimizer):
    (X, y), record = mixed(), ml.ParameterHistory()
    classifier = fit(X, y, optimizer=optimizer, callbacks=[record], metrics=["accuracy"])
    p = classifier.predict_proba(X)
    assert p == pytest.approx(fit(X, y).predict_proba(X), abs=1e-6)
    assert classifier.model_(classifier.encoder_.transform(X))[:, 0] == pytest.approx(p[:, 1])
    assert len(record.epochs) == len(classifier.history_["accuracy"])
    assert np.array_equal(classifier.fit(X, y).predict_proba(X), p)


def test_more_epochs_reach_the_solver(monkeypatch):
    limits = []

    def minimize(*arguments, **options):
        limits.append(options["max_steps"])
        return solvers.minimize(*arguments, **options)

    monkeypatch.setattr("minilearn.tables.fitting.prior.minimize", minimize)
    fit(*mixed(), epochs=5000)
    assert set(limits) == {5000}


@pytest.mark.parametrize("curves", ["age", ["age"], np.array(["age"]), pd.Index(["age"])])
def test_curves_for_named_columns_leave_the_others_their_odds_ratios(curves, tmp_path):
    ml.save(clone(ml.LogisticClassifier(curves=curves)).fit(*mixed()), tmp_path / "model")
    classifier = ml.load(tmp_path / "model")
    assert classifier.columns_["treatment"][["age", "income"]].tolist() == [
        "number curve",
        "number",
    ]
    assert np.isfinite(classifier.summary()["odds_ratio"]["income"])


def test_an_unfinished_fit_says_so():
    with pytest.warns(ConvergenceWarning, match="short of the optimum"):
        fit(*mixed(), optimizer=ml.SGD(0.001), epochs=5)


def test_many_terms_need_no_hessian():
    X, y = noisy_rows(1500, 300)
    with Plan.override(max_dense=100):
        classifier = fit(scipy.sparse.csr_array(X), y)
    assert classifier.l2_ == pytest.approx(fit(X, y).l2_, rel=0.3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("choices", [{"sample_size": 1000}, {"prefers_lbfgs": True}], ids=str)
def test_the_methods_for_large_tables_give_the_same_fit(choices, classes):
    X, y = mixed(4000, classes=classes)
    with Plan.override(has_cheap_hessian=False, has_expensive_passes=True, **choices):
        large = fit(X, y, curves=True)
    assert large.predict_proba(X) == pytest.approx(
        fit(X, y, curves=True).predict_proba(X), abs=0.02
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_evaluate(classes):
    (X, y), (X_test, y_test) = mixed(classes=classes), mixed(200, 1, classes)
    classifier = fit(X, y)
    result = classifier.evaluate(X_test, y_test)
    base = np.tile(y.value_counts(normalize=True).sort_index(), (200, 1))
    for column, p in (("model", classifier.predict_proba(X_test)), ("base_rate", base)):
        expected = [
            metrics.accuracy_score(y_test, classifier.classes_[p.argmax(axis=1)]),
            metrics.log_loss(y_test, p),
            metrics.roc_auc_score(y_test, p[:, 1] if classes == 2 else p, multi_class="ovr"),
        ]
        assert result.scores[column][["accuracy", "log_loss", "roc_auc"]].tolist() == pytest.approx(
            expected
        )
    assert np.array_equal(
        result.confusion, metrics.confusion_matrix(y_test, classifier.predict(X_test))
    )


def test_copies_predict_alike():
    X, y = mixed()
    classifier = fit(X, y, curves=True)
    for other in (copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier))):
        assert np.array_equal(other.predict_proba(X), classifier.predict_proba(X))


def test_the_scores_of_several_classes_are_centred_so_that_each_can_be_calibrated():
    X, y = load_wine(return_X_y=True)
    classifier = fit(X, y)
    log_p = classifier.predict_log_proba(X)
    assert classifier.decision_function(X) == pytest.approx(log_p - log_p.mean(1, keepdims=True))
    calibrated = CalibratedClassifierCV(ml.LogisticClassifier(), method="isotonic")
    assert cross_val_score(calibrated, X, y).mean() > 0.97


def test_ctrl_c_on_any_line_of_a_second_fit_leaves_the_old_model_or_the_new():
    (X, y), (X_new, y_new) = noisy_rows(40, 2), noisy_rows(40, 3, classes=3)

    def state(classifier):
        sizes = len(classifier.importances_), len(classifier.summary()), len(classifier.classes_)
        return sizes, classifier.coef_.tolist(), classifier.l2_

    def interrupt(frame, event, _):
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt if frame.f_code is ml.LogisticClassifier.fit.__code__ else None

    old, tracer = fit(X, y), sys.gettrace()
    allowed = [state(old), state(fit(X_new, y_new))]
    for stop in itertools.count():  # noqa: B007
        classifier, lines = copy.copy(old), itertools.count()
        sys.settrace(interrupt)
        try:
            classifier.fit(X_new, y_new)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert state(classifier) in allowed
    assert stop > 5


def test_one_odd_label_keeps_scikit_learns_order():
    X, y = mixed()
    y = y.map({"a": "no", "b": "Yes"})
    classifier = fit(X, y.mask(y.index == 0, y[0].swapcase()))
    assert metrics.get_scorer("roc_auc")(classifier, X, y) > 0.65


def test_nearly_equal_columns_are_not_redundant():
    X, y = noisy_rows(500, 2)
    close = np.column_stack([X[:, 0], X[:, 0] + 3e-6 * X[:, 1]])
    assert fit(close, y, l2=0).predict_proba(close) == pytest.approx(
        fit(X, y, l2=0).predict_proba(X), abs=1e-4
    )


def test_importances_are_by_input_column():
    X, y = mixed(2000)
    select = SelectFromModel(
        ml.LogisticClassifier(), max_features=1, importance_getter="importances_"
    )
    assert list(select.fit(X[["income", "age"]].assign(k=1), y).get_feature_names_out()) == ["age"]


def test_rare_levels_that_saturate_do_not_stall_many_classes(table):
    X, _ = table("adult-test")
    X, y = X.drop(columns=5)[:4000], X[5][:4000]
    with pytest.warns(UserWarning, match="separable|Redundant"):
        classifier = fit(X, y, l2=0)
    assert classifier.history_.stop_reason == "separable"
    losses = [metrics.log_loss(y, c.predict_proba(X)) for c in (classifier, fit(X, y))]
    assert losses[0] < losses[1]  # a penalty can only raise the training loss
