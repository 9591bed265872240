"""Gradients as students derive and return them: small slips, guards, and answers in any form."""

from functools import partial

import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer

import minilearn as ml
from tests.gradcheck import planted
from tests.gradcheck.cases import loss, slope, words
from tests.helpers import logistic, network, noisy_rows

X, y = noisy_rows(50, 3)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("trained", [True, False])
@seed(0)
@settings(max_examples=6, deadline=None, database=None)
@given(st.integers(0, 2**32), st.booleans())
def test_no_small_slip_passes_and_every_right_gradient_does(
    layers, scaled, trained, draw, as_function
):
    case = draw, layers, scaled, trained, as_function
    assert planted.check(*case, None).passed
    for slip in planted.SLIPS:
        assert "FAILED" in str(planted.check(*case, slip)), slip


@pytest.mark.parametrize("slip", ["count off by one", "skipped row"])
def test_a_slip_on_unscaled_columns_fails_for_every_seed_and_no_guard_is_blamed(slip):
    X, y = load_breast_cancer(return_X_y=True)

    def reference(p):
        return dict(zip(p, planted.backward(X, y[:, None], list(p.values()), slip)))

    for rng in range(6):
        report = ml.check_gradients(ml.Objective(logistic(30, rng), ml.BCELoss(), X, y), reference)
        assert [row.failing for row in report.rows] == [["reference"]] * 2
        assert "guard" not in words(report)
        if slip == "count off by one":
            assert "divides by 568, but the number of rows is 569" in words(report)


@pytest.mark.parametrize("weight", [20, 24, 27, 30, 40, 100, 1000])
def test_on_separated_rows_right_gradients_pass_and_slips_fail(weight):
    X, y = np.array([[-2.0], [-1], [1], [2]]), np.array([[0], [0], [1], [1]])
    objective = ml.Objective(logistic(1, weight=weight, bias=0.3), ml.BCELoss(), X, y)
    ml.assert_gradients(objective)
    for slip in None, *planted.SLIPS:
        report = ml.check_gradients(
            objective, lambda p, slip=slip: planted.backward(X, y, list(p.values()), slip)
        )
        assert report.passed == (slip is None), report


def test_a_skipped_row_is_found_however_saturated_it_is():
    X, y = np.array([[-2.0], [0.1], [1], [5e4]]), np.array([[0], [0], [1], [1]])
    objective = ml.Objective(logistic(1, weight=1.0, bias=0.3), ml.BCELoss(), X, y)
    report = ml.check_gradients(
        objective, lambda p: planted.backward(X, y, list(p.values()), "skipped row")
    )
    assert not report.passed
    assert "the given point hides this mistake" in words(report)


@pytest.mark.parametrize("size", [0, 0.01, 1])
def test_a_right_gradient_passes_when_the_cost_rounds_its_data_to_float32(size):
    for draw in range(40):
        rng = np.random.default_rng(draw)
        X, y, w = rng.normal(size=(50, 4)), rng.integers(0, 2, 50), size * rng.normal(size=4)
        ml.assert_gradients(
            partial(loss, X=X.astype("float32"), y=y), partial(slope, X=X, y=y), at=w
        )


# Guards


def as_objective(guard, w, factor=1.0, **options):
    class Guarded(ml.Loss):
        def forward(self, p, y):
            return -y * anp.log(p + guard) - (1 - y) * anp.log(1 - p + guard)

    def textbook(p):
        return {n: factor * g for n, g in zip(p, ml.logistic_gradients(X, y, *p.values()))}

    model = logistic(3)
    model.set_parameters({"0.weight": w[:, None]})
    return ml.check_gradients(ml.Objective(model, Guarded(), X, y), textbook, **options)


def as_function(guard, w, factor=1.0, **options):
    def cost(w):
        p = 1 / (1 + np.exp(-np.dot(X, w)))
        return -np.mean(y * np.log(p + guard) + (1 - y) * np.log(1 - p + guard))

    def textbook(w):
        return factor * X.T @ (expit(X @ w) - y) / len(X)

    return ml.check_gradients(cost, textbook, at=w, **options)


def as_function_on_a_frame(guard, w, factor=1.0, **options):
    frame, labels = pd.DataFrame(X), pd.Series(y)

    def cost(w, b):
        p = expit(frame @ w + b)
        return -(labels * np.log(p + guard) + (1 - labels) * np.log(1 - p + guard)).mean()

    def textbook(w, b):
        return [factor * g for g in ml.logistic_gradients(frame, labels, w, b)]

    return ml.check_gradients(cost, textbook, at=(w, 0.0), **options)


def as_function_of_a_model(guard, w, factor=1.0, **options):
    def cost(model):
        p = model(X)[:, 0]
        return -anp.mean(y * anp.log(p + guard) + (1 - y) * anp.log(1 - p + guard))

    def textbook(p):
        return {n: factor * g for n, g in zip(p, ml.logistic_gradients(X, y, *p.values()))}

    model = logistic(3)
    model.set_parameters({"0.weight": w[:, None]})
    return ml.check_gradients(cost, textbook, at=model, **options)


WEIGHTS = np.random.default_rng(0).normal(size=(8, 3)) * 1.5
forms = pytest.mark.parametrize(
    "check", [as_objective, as_function, as_function_on_a_frame, as_function_of_a_model]
)


@forms
def test_the_textbook_gradient_passes_under_a_tiny_guard_and_the_report_names_it(check):
    reports = [check(1e-8, w) for w in WEIGHTS]
    assert all(report.passed for report in reports)
    assert any("guard, log(p + 1e-08)" in words(report) for report in reports)
    assert not all(check(1e-8, w, rtol=1e-12).passed for w in WEIGHTS)


@forms
def test_a_guard_excuses_no_slip(check):
    assert not any(check(1e-7, w, 1.00002).passed for w in WEIGHTS)
    assert check(1e-8, WEIGHTS[0], 1.001, rtol=1e-2).passed


@forms
def test_a_larger_guard_fails_and_the_report_names_it_and_rtol(check):
    report = check(1e-5, WEIGHTS[0])
    assert not report.passed
    assert "guard, log(p + 1e-05)" in words(report)
    assert "the reference is right" in words(report)
    assert "rtol" in words(report)
    assert check(1e-5, WEIGHTS[0], rtol=1e-2).passed


def test_a_guard_is_found_after_softmax():
    class Guarded(ml.Loss):
        labels = "one_hot"

        def forward(self, p, y):
            return -anp.sum(y * anp.log(p + 1e-5), axis=1)

    def textbook(p):
        return X.T @ (softmax(X @ p["0.weight"], axis=1) - np.eye(2)[y.astype(int)]) / len(X)

    model = ml.Sequential(ml.Linear(3, 2, bias=False, rng=0), ml.Softmax())
    report = ml.check_gradients(ml.Objective(model, Guarded(), X, y), textbook)
    assert "guard, log(p + 1e-05)" in words(report)


def test_a_tiny_guard_that_changes_the_function_fails():
    report = ml.check_gradients(lambda p: np.log(p + 1e-8).sum(), np.reciprocal, at=[1e-8, 0.5])
    assert not report.passed
    assert "guard" in words(report)


# The form of an answer


def cost(w, b):
    return planted.cost(X, y[:, None], (w, b))


def of_an_objective(form):
    objective = ml.Objective(logistic(3, weight=0.3, bias=0.2), ml.BCELoss(), X, y)
    return ml.check_gradients(objective, lambda p: form(*ml.logistic_gradients(X, y, *p.values())))


def of_a_function(form):
    at = np.full((3, 1), 0.3), np.array([0.2])
    return ml.check_gradients(cost, lambda w, b: form(*ml.logistic_gradients(X, y, w, b)), at=at)


@pytest.mark.parametrize(
    "form",
    [
        lambda dW, db: (dW, db),
        lambda dW, db: [dW.tolist(), db.item()],
        lambda dW, db: {"dw": dW, "db": db},
        lambda dW, db: {"slopes": dW, "intercept": db},
    ],
)
@pytest.mark.parametrize("check", [of_an_objective, of_a_function])
def test_an_answer_is_taken_in_the_order_of_the_parameters(form, check):
    assert check(form).passed
    report = check(lambda dW, db: form(dW, 1.001 * db))
    assert [row.verdict for row in report.rows] == ["ok", "FAILED"]


@pytest.mark.parametrize("key", ["grad_W1", "W1_grad"])
def test_keys_that_name_the_arguments_may_come_in_any_order_and_among_others(key):
    def answer(p):
        return {"dZ": 0, "dW2": p["W1"], key: p["W2"]}

    ml.assert_gradients(lambda p: p["W1"] @ p["W2"], answer, at={"W1": X[0], "W2": X[1]})


def test_a_swapped_or_forgotten_answer_is_named():
    assert "(3, 1) for (1,): that of w" in words(of_a_function(lambda dW, db: (db, dW)))
    with pytest.raises(TypeError, match="without a return statement"):
        of_a_function(lambda dW, db: None)


@pytest.mark.parametrize(
    "form",
    [
        lambda dW, db: dW,
        lambda dW, db: (dW, db, 0.7),
        lambda dW, db: ({"dw": dW, "db": db}, 0.7),
        lambda dW, db: {"intercept": db, "slopes": dW},
        lambda dW, db: None,
    ],
)
def test_an_unclear_answer_is_told_the_names(form):
    with pytest.raises(TypeError, match="one array for each of '0.weight', '0.bias'"):
        of_an_objective(form)
    with pytest.raises(TypeError, match="one array for each of 'w', 'b'"):
        of_a_function(form)


def test_an_answer_in_order_may_include_or_leave_out_frozen_parameters():
    objective = ml.Objective(logistic(3).freeze("0.weight"), ml.BCELoss(), X, y)
    ml.assert_gradients(objective, lambda p: ml.logistic_gradients(X, y, *p.values()))
    ml.assert_gradients(objective, lambda p: ml.logistic_gradients(X, y, *p.values())[1])


@pytest.mark.parametrize("factor", [1, 1.001])
def test_axes_of_length_one_get_a_remark_and_the_values_are_judged(factor):
    def answer(p):
        dW1, db1, dW2, db2 = planted.backward(X, y[:, None], list(p.values()))
        return dict(zip(p, [dW1, factor * db1[None], factor * dW2[:, 0], db2]))

    report = ml.check_gradients(ml.Objective(network(3), ml.BCELoss(), X, y), answer)
    assert report.passed == (factor == 1)
    assert ("1.001 times" in words(report)) == (factor != 1)
    assert "shape (1, 4) for (4,)" in words(report)
    assert "shape (4,) for (4, 1)" in words(report)
