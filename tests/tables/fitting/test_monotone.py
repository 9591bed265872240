import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

import minilearn as ml

ERASES = pytest.mark.filterwarnings("ignore:monotone took away")
SIGNS = {"a": +1, "b": -1}


def table(n=1500, seed=0):
    """The truth turns in a and in b, by themselves and in pairs. Code -999 is the riskiest a."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(np.round(2 * rng.normal(size=(n, 3))) / 2, columns=["a", "b", "c"])
    X["job"] = rng.choice(["clerk", "nurse", "pilot"], n)
    z = X.a / 2 + np.sin(3 * X.a) - X.b**2 / 2 + X.a * (X.b + X.c - 2 * (X.job == "nurse"))
    y = rng.random(n) < np.where(X.index % 30 == 0, 0.95, expit(z))
    return X.assign(a=X.a.mask(X.index % 30 == 0, -999), c=X.c.mask(X.index % 9 == 0)), y


def worst_fall(classifier, column, sign):
    """Over rows that lie anywhere, far outside the training range too."""
    rows = table(40, seed=1)[0]
    rows.loc[::2, ["a", "b", "c"]] *= 20
    rows.loc[::7, "job"] = "never seen"
    values = np.sort(np.append(np.linspace(-5, 5, 201), [-1e6, -999, -50, 50, 1e6]))
    grid = rows.loc[rows.index.repeat(len(values))].assign(**{column: np.tile(values, 40)})
    return -np.min(sign * np.diff(classifier.decision_function(grid).reshape(40, -1)))


PAIRS = [("a", "b"), ("c", "a"), ("a", "job")]


@ERASES
@pytest.mark.filterwarnings("ignore:These rows differ")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"l1": 0.003},
        {"curves": True},
        {"curves": True, "l1": 0.003},
        {"curves": True, "optimizer": ml.LBFGS()},
        {"interactions": PAIRS},
        {"interactions": PAIRS, "l2": 0},
        {"interactions": PAIRS, "l1": 0.003},
        {"interactions": PAIRS, "curves": True},
        {"interactions": "auto"},
        {"interactions": "auto", "curves": True},
    ],
    ids=str,
)
def test_it_holds_everywhere(settings):
    free = ml.LogisticClassifier(**settings).fit(*table())
    held = ml.LogisticClassifier(**settings, monotone=SIGNS).fit(*table())
    assert max(worst_fall(free, *item) for item in SIGNS.items()) > 0.01
    assert max(worst_fall(held, *item) for item in SIGNS.items()) < 1e-12


@ERASES
def test_a_line_with_the_wrong_sign_is_as_if_left_out():
    X, y = table()
    X = X[["b", "c"]].fillna(0).assign(b=X.b + y)
    held = ml.LogisticClassifier(l2=0, monotone={"b": -1}).fit(X, y)
    without = ml.LogisticClassifier(l2=0).fit(X[["c"]], y)
    assert held.coef_[0, 0] == 0
    assert held.predict_proba(X) == pytest.approx(without.predict_proba(X), abs=1e-8)


def test_a_product_reaches_the_optimum_that_slsqp_finds():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 3))
    design = np.column_stack([X, X[:, 0] * X[:, 1], X[:, 0] * X[:, 2], np.ones(1000)])
    y = rng.random(1000) < expit(design @ [1, 0.5, 0, 2, -1, 0])
    ends = np.array([X.min(axis=0), X.max(axis=0)])
    slopes = np.array([[1, 0, 0, u, v, 0] for u in ends[:, 1] for v in ends[:, 2]])
    best = minimize(
        lambda w: log_loss(y, expit(design @ w)),
        np.zeros(6),
        constraints={"type": "ineq", "fun": lambda w: slopes @ w},
        tol=1e-13,
    ).x
    ours = ml.LogisticClassifier(l2=0, interactions=[(0, 1), (0, 2)], monotone={0: 1}).fit(X, y)
    assert (slopes @ best).min() == pytest.approx(0, abs=1e-8)
    assert np.append(ours.coef_, ours.intercept_) == pytest.approx(best, abs=1e-4)


@ERASES
def test_classes_that_only_a_turning_effect_separates():
    X = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    y = X[:, 0] + X[:, 1] * X[:, 2] > 0
    held = ml.LogisticClassifier(l2=0, interactions=[(1, 2)], monotone={1: 1}).fit(X, y)
    additive = ml.LogisticClassifier(l2=0, monotone={1: 1}).fit(X, y)
    assert log_loss(y, held.predict_proba(X)) < log_loss(y, additive.predict_proba(X))
    assert (held.decision_function(X + np.array([0, 0.1, 0])) >= held.decision_function(X)).all()


def test_a_true_constraint_costs_little_and_keeps_the_pair():
    def draw(n, seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(n, 2))
        return X, rng.random(n) < expit(3 * (X > 0).all(axis=1) - 1)

    X_test, y_test = draw(5000, 1)
    losses = []
    for monotone in (None, {0: 1, 1: 1}):
        X, y = draw(2000, 0)
        classifier = ml.LogisticClassifier(curves=True, interactions="auto", monotone=monotone)
        assert classifier.fit(X, y).interactions_ == [("x0", "x1")]
        losses.append(log_loss(y_test, classifier.predict_proba(X_test)))
    assert losses[1] < losses[0] * 1.01


def test_the_direction_is_towards_the_positive_class():
    X, y = table()
    rising = ml.LogisticClassifier(curves=True, monotone={"b": +1}, positive=False).fit(X, y)
    falling = ml.LogisticClassifier(curves=True, monotone={"b": -1}).fit(X, y)
    assert rising.predict_proba(X) == pytest.approx(falling.predict_proba(X))
    assert rising.effect("b")["effect"].is_monotonic_increasing


def test_a_constant_column_is_monotone_already():
    X, y = table(200)
    held = ml.LogisticClassifier(monotone={"same": 1, "a": 0}).fit(X.assign(same=1), y)
    assert held.predict_proba(X) == pytest.approx(
        ml.LogisticClassifier().fit(X, y).predict_proba(X)
    )


@pytest.mark.parametrize(
    ("monotone", "classes", "message"),
    [
        (["a"], 2, "must map columns"),
        ({"a": 2}, 2, "must map columns"),
        ({"a": "up"}, 2, "must map columns"),
        ({"age": 1}, 2, "names 'age', but X has"),
        ({"job": 1}, 2, "'job' has levels"),
        ({"a": 1}, 3, "two classes"),
    ],
)
def test_bad_constraints_are_refused(monotone, classes, message):
    with pytest.raises(ValueError, match=message):
        ml.LogisticClassifier(monotone=monotone).fit(table(90)[0], np.arange(90) % classes)


def loans():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1000, 3)), columns=["debt", "income", "noise"])
    return X, 1.5 * X["debt"] - X["income"] + rng.logistic(size=1000) > 0


@pytest.mark.parametrize("names", [("good", "bad"), ("no", "Yes")])
def test_labels_that_do_not_say_which_class_is_meant_need_positive(names):
    X, is_bad = loans()
    y = np.take(names, is_bad.astype(int))
    with pytest.raises(ValueError, match=f"Pass positive={names[1]!r} or positive={names[0]!r}"):
        ml.LogisticClassifier(monotone={"debt": +1}).fit(X, y)
    assert (
        ml.LogisticClassifier(monotone={"debt": +1}, positive=names[1]).fit(X, y).score(X, y) > 0.7
    )


@pytest.mark.parametrize("names", [("no", "yes"), (False, True), (1, 2), ("N", "Y")])
def test_labels_that_say_which_class_is_meant_need_no_positive(names):
    X, is_bad = loans()
    y = np.take(names, is_bad.astype(int))
    assert ml.LogisticClassifier(monotone={"debt": +1}).fit(X, y).coef_[0, 0] > 1


@pytest.mark.parametrize("curves", [False, True])
def test_a_constraint_that_takes_most_of_an_effect_is_reported(curves):
    X, y = loans()
    with pytest.warns(UserWarning, match="most of the effect of 'debt', which"):
        ml.LogisticClassifier(curves=curves, monotone={"debt": -1, "income": -1}).fit(X, y)
    for sign in (-1, +1):  # one of these erases the noise, which is no loss
        ml.LogisticClassifier(curves=curves, monotone={"noise": sign}).fit(X, y)


@ERASES
@pytest.mark.parametrize("l1", [0.003, 0.02, 0.05])
@pytest.mark.parametrize("slope", [0, 0.3, -1])
def test_the_lasso_reaches_the_optimum_that_slsqp_finds(slope, l1):
    """Column 3 is needless until the constraint removes the product that it resembles."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 3))
    X = scale(np.column_stack([X, X[:, 0] * X[:, 1] + rng.normal(size=1000) / 2]))
    design = np.column_stack([X, X[:, 0] * X[:, 1], np.ones(1000)])
    y = rng.random(1000) < expit(design @ [slope, 0.5, 0, -0.1, 1.5, 0])
    slopes = np.array([[1, 0, 0, 0, u, 0] for u in (X[:, 1].min(), X[:, 1].max())])
    split, costs = np.hstack([np.eye(6), -np.eye(6)]), np.tile([l1] * 5 + [0], 2)
    parts = minimize(  # each coefficient is a positive part less a negative part
        lambda w: np.logaddexp(0, design @ split @ w * (1 - 2 * y)).mean() + costs @ w,
        np.zeros(12),
        bounds=[(0, None)] * 12,
        constraints={"type": "ineq", "fun": lambda w: slopes @ split @ w},
        tol=1e-13,
    ).x
    ours = ml.LogisticClassifier(l1=l1, interactions=[(0, 1)], monotone={0: 1}).fit(X, y)
    assert np.append(ours.coef_, ours.intercept_) == pytest.approx(split @ parts, abs=1e-4)
    assert ours.coef_[0, 3] > 0.1
