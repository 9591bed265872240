"""`value_and_gradient` of any function of a model, and the training mode that goes with it."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import minilearn as ml
from tests.helpers import logistic, noisy_rows

X, y = noisy_rows(60, 3)


def one_weight(value):
    model = ml.Module()
    model.w = ml.Parameter(value)
    return model


def test_a_gradient_of_a_gradient():
    def function(m):
        value, gradient = ml.value_and_gradient(lambda m: m.w.value**2, m)
        return value + gradient["w"] ** 2  # w² + (2w)²

    assert ml.value_and_gradient(function, one_weight(3.0)) == (45, {"w": 30})
    assert not ml.check_gradients(function, lambda p: {"w": 2 * p["w"]}, at=one_weight(3.0)).passed


def test_the_gradient_of_one_model_as_a_function_of_another():
    inner, outer = one_weight(3.0), one_weight(5.0)

    def function(m):
        return ml.value_and_gradient(lambda i: i.w.value**2 * m.w.value**2, inner)[1]["w"]

    assert ml.value_and_gradient(function, outer) == (150, {"w": 60})  # 2 a b² and 4 a b


def test_a_gradient_by_the_input_inside_one_by_the_weights():
    def function(m):
        return autograd.grad(lambda x: (m.w.value * x) ** 2)(2.0)  # 2 w² x

    assert ml.value_and_gradient(function, one_weight(3.0)) == (36, {"w": 24})


def test_inside_autograds_own_gradient_it_is_refused_and_never_zero():
    def function(x):
        return ml.value_and_gradient(lambda m: (m.w.value * x) ** 2, one_weight(3.0))[1]["w"]

    with pytest.raises(TypeError, match="outer gradient with value_and_gradient"):
        autograd.grad(function)(2.0)


def test_extras_come_back_as_plain_arrays():
    def function(m):
        p = m(X)
        return ml.BCELoss()(p, y), {"p": [p], "name": "first"}

    (loss, extra), gradient = ml.value_and_gradient(function, model := logistic(3), has_aux=True)
    assert (loss, extra["name"]) == (pytest.approx(ml.BCELoss()(model(X), y)), "first")
    assert type(extra["p"][0]) is np.ndarray and np.array_equal(extra["p"][0], model(X))
    expected = ml.logistic_gradients(X, y, *model.parameters().values())[0]
    assert gradient["0.weight"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="has_aux=True"):
        ml.value_and_gradient(function, model)
    with pytest.raises(TypeError, match="pair"):
        ml.value_and_gradient(lambda m: function(m)[0], model, has_aux=True)


def test_each_gradient_is_an_array_of_its_own():
    model = ml.Module()
    model.a, model.b = ml.Parameter([1.0]), ml.Parameter([2.0])
    gradient = ml.value_and_gradient(lambda m: anp.sum(m.a.value + m.b.value), model)[1]
    gradient["a"] *= 2
    assert gradient == {"a": [2], "b": [1]}


@pytest.mark.parametrize("logit", [20, 40, 800])
def test_a_loss_outside_training_still_uses_the_logits(logit):
    model, x = logistic(1, weight=1.0), np.array([[float(logit)]])
    assert autograd.grad(lambda x: ml.BCELoss()(model(x), [0]))(x) == pytest.approx(1, abs=1e-8)
    assert ml.BCELoss()(model(x), [0]) == pytest.approx(logit)
    assert ml.BCELoss()(model(np.full((300_000, 1), logit)), [0] * 300_000) == pytest.approx(logit)


def test_probabilities_that_were_changed_in_place_are_taken_as_they_are():
    p = logistic(3)(X)
    p[:] = 0.5
    assert ml.BCELoss()(p, y) == pytest.approx(np.log(2))


def with_dropout(seed):
    return ml.Sequential(ml.Linear(3, 8, rng=seed), ml.Dropout(0.5, rng=seed), *logistic(8))


def test_a_teacher_runs_with_its_dropout_off():
    student, teacher = with_dropout(0), with_dropout(1).freeze()

    def function(m):
        return ml.BCELoss()(m(X), soft := teacher(X)), (soft, m[:2](X))

    (_, (soft, hidden)), _ = ml.value_and_gradient(function, student, has_aux=True)
    assert np.array_equal(soft, teacher(X)) and 0.4 < np.mean(hidden == 0) < 0.6


def test_a_dropout_that_is_made_on_the_spot_is_refused():
    with pytest.raises(TypeError, match="not a part of the model"):
        ml.value_and_gradient(lambda m: anp.sum(ml.Dropout()(m(X))), logistic(3))


def test_training_mode_turns_dropout_on_with_new_masks_from_its_seed():
    def draws():
        model = with_dropout(0)
        with ml.training_mode():
            assert model.training
            return model(X), model(X)

    assert not np.array_equal(*draws()) and np.array_equal(draws(), draws())
    assert not with_dropout(0).training


def test_training_cannot_be_assigned():
    with pytest.raises(TypeError, match=r"training_mode\(\)"):
        logistic(3).training = True
