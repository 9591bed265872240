"""Slips of the hand that would otherwise give a wrong result, or an error that does not help."""

import pandas as pd
import pytest

import minilearn as ml
from tests.helpers import logistic, noisy_rows

ARRAY, LABELS = noisy_rows(400)
X, y = pd.DataFrame(ARRAY, columns=list("abc")), pd.Series(LABELS)


def fit(X=X, y=y, **options):
    return ml.LogisticClassifier(**options).fit(X, y)


def test_an_array_for_a_model_of_named_columns():
    with pytest.warns(UserWarning, match="'a', 'b', 'c', in that order"):
        assert fit().predict_proba(ARRAY) == pytest.approx(fit().predict_proba(X))


def test_labels_of_other_rows():
    with pytest.warns(UserWarning, match="index of y names other rows"):
        fit(X.sample(300, random_state=0), y.sample(300, random_state=1))
    assert fit(X[100:].reset_index(drop=True), y[100:]).coef_ == pytest.approx(
        fit(X[100:], y[100:]).coef_
    )


def test_a_loop_of_ones_own_remembers_the_columns():
    model = logistic(3)
    ml.value_and_gradient(lambda m: ml.BCELoss()(m(X), y), model)
    assert model(X[["c", "a", "b"]]) == pytest.approx(model(ARRAY))


def test_a_function_of_another_model():
    with pytest.warns(UserWarning, match="does not depend on the model"):
        ml.value_and_gradient(lambda m: ml.BCELoss()(logistic(3)(X), y), logistic(3))


def test_a_column_that_is_shrunk_away_does_not_make_sgd_diverge():
    noisy = X.assign(g=[f"g{i % 30}" for i in range(400)])
    p = fit(noisy, curves=True, optimizer=ml.SGD(0.1)).predict_proba(noisy)
    assert p == pytest.approx(fit(noisy, curves=True).predict_proba(noisy), abs=0.03)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: fit(l1=True), "l1 must be 'auto' or a number"),
        (lambda: fit(y="label"), "not their name"),
        (lambda: ml.LogisticClassifier().fit(X, y, clusters="a"), r"Pass frame\['a'\]"),
        (lambda: fit().predict(X.iloc[0]), r"to_dict\(\) for one row"),
        (lambda: ml.SGD(logistic(3).parameters()), "takes no parameters"),
    ],
)
def test_errors_name_the_remedy(slip, message):
    with pytest.raises((ValueError, TypeError), match=message):
        slip()


def test_an_optimizer_that_skips_the_init_of_its_base():
    class Plain(ml.GradientOptimizer):
        def __init__(self, lr):
            self.lr = lr

        def update(self, value, gradient, state, lr):
            return value - lr * gradient, state

    with pytest.raises(TypeError, match=r"Plain.__init__ must call super"):
        ml.Trainer(logistic(3), ml.BCELoss(), Plain(0.1)).fit(X, y, batch_size=10)


def test_ones_own_step_sees_one_dropout_mask_without_a_trainer():
    class Looks(ml.Optimizer):
        def step(self, objective):
            vector = objective.vector()
            assert objective.slope_at(vector)[0] == pytest.approx(objective.value_at(vector))
            return objective.value_at(vector)

    model = ml.Sequential(ml.Dropout(rng=0), *logistic(3))
    objective = ml.Objective(model, ml.BCELoss(), X, y)
    first = Looks().step(objective)
    assert first == Looks().step(objective) != objective.value()
    objective.move_to(objective.vector() * (1 + 1e-12))  # a move brings a new mask
    assert Looks().step(objective) != pytest.approx(first)


@pytest.mark.parametrize(("values", "is_left_out"), [(["p", "q"], True), (["ticked"], False)])
def test_a_separating_missing_value_says_whether_the_summary_has_it(values, is_left_out):
    """The blanks of a tick box are a value, which the summary keeps."""
    box = pd.Series(values * len(X))[: len(X)].mask((y == 1) & (X.index < 40))
    with pytest.warns(UserWarning, match=r"Separating terms: 'box=\(missing\)'") as caught:
        fit(X.assign(box=box), l2=0)
    assert any("affects only predictions" in str(w.message) for w in caught) == is_left_out
