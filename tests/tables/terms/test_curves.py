import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import minilearn as ml
from tests.tables.frames import mixed


@pytest.fixture(scope="module")
def shaped():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-2, 2, (8000, 3)), columns=["wave", "line", "noise"])
    y = rng.random(8000) < expit(np.sin(2 * X["wave"]) + X["line"])
    return ml.LogisticClassifier(curves=True).fit(X, y)


def test_the_band_covers_the_true_effect(shaped):
    for column, truth in (("wave", lambda x: np.sin(2 * x)), ("line", lambda x: x)):
        effect = shaped.effect(column)
        assert truth(effect["value"]).between(effect["ci_low"], effect["ci_high"]).mean() > 0.85
        assert (effect["ci_high"] - effect["ci_low"]).mean() < 0.45


def test_a_linear_column_shrinks_back_to_a_line(shaped):
    effect = shaped.effect("line")
    assert np.corrcoef(effect["value"], effect["effect"])[0, 1] > 0.999


def test_the_summary_has_one_row_for_each_curve(shaped):
    summary = shaped.summary()
    assert list(summary.index) == ["intercept", "wave", "line", "noise"]
    assert summary["p_value"]["wave"] < 1e-20 and summary["p_value"]["noise"] > 0.01


@pytest.mark.filterwarnings("ignore:These rows differ")
def test_outside_the_training_range_a_curve_is_flat(shaped):
    for side in (-1, 1):
        X = pd.DataFrame({"wave": side * np.array([3, 4, 5.0]), "line": 0, "noise": 0})
        assert np.diff(shaped.decision_function(X)) == pytest.approx(0, abs=1e-12)


def test_the_effect_of_a_curve_spans_all_training_rows_and_not_just_a_sample():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=100_000)})
    classifier = ml.LogisticClassifier(curves=True).fit(X, X["x"] > rng.logistic(size=len(X)))
    assert classifier.effect("x")["value"].iloc[[0, -1]].tolist() == [X["x"].min(), X["x"].max()]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("curves", [False, True])
def test_explanations_add_up(curves, classes):
    X, y = mixed(classes=classes)
    X = X.assign(same=1).set_axis(X.index + 100)
    classifier = ml.LogisticClassifier(curves=curves).fit(X, y.to_numpy())
    parts = classifier.explain(X)
    assert parts.index.equals(X.index)
    totals = parts.sum(axis=1) if classes == 2 else parts.T.groupby("class").sum().T
    z = classifier.decision_function(X)
    assert totals.to_numpy() == pytest.approx(z if classes == 2 else z - z[:, :1], abs=1e-12)
    parts = parts if classes == 2 else parts["b"]
    assert list(parts) == ["baseline", *X]
    assert parts.drop(columns="baseline").mean().to_numpy() == pytest.approx(0, abs=1e-10)
    effect = classifier.effect("job").query("`class` == 'b'").set_index("value")["effect"]
    assert parts["job"].to_numpy() == pytest.approx(effect[X["job"].fillna("(missing)")].to_numpy())


def awkward(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "tails": rng.standard_cauchy(n),
            "zeros": rng.lognormal(0, 3, n) * (rng.random(n) < 0.2),
            "ties": rng.integers(3, size=n),
            "gaps": np.where(rng.random(n) < 0.4, np.nan, rng.normal(size=n)),
        }
    )
    z = np.tanh(X["tails"]) + 2 * (X["zeros"] > 1) + (X["ties"] == 1) + X["gaps"].fillna(1) - 1
    return X, rng.random(n) < expit(z)


@pytest.mark.filterwarnings("ignore:These rows differ")
@pytest.mark.parametrize(("n", "ratio"), [(50, 1.1), (2000, 0.95)])
def test_awkward_columns_and_small_tables(n, ratio):
    X_test, y_test = awkward(3000, 99)
    losses = [
        [
            log_loss(
                y_test, ml.LogisticClassifier(curves=c).fit(*awkward(n, s)).predict_proba(X_test)
            )
            for c in (True, False)
        ]
        for s in range(5)
    ]
    with_curves, without = np.mean(losses, axis=0)
    assert with_curves < ratio * without


def test_weights_count_as_rows():
    (X, y), weights = mixed(), np.arange(300) % 4
    rows = X.index.repeat(weights)
    weighted = ml.LogisticClassifier(curves=True).fit(X, y, weights)
    repeated = ml.LogisticClassifier(curves=True).fit(X.loc[rows], y[rows])
    assert weighted.predict_proba(X) == pytest.approx(repeated.predict_proba(X), abs=1e-6)


def test_wide_tables_get_fewer_ramps_and_then_fewer_curves():
    X = np.random.default_rng(0).normal(size=(100, 500))
    assert ml.TableEncoder(curves=True).fit(X[:, :200]).transform(X[:, :200]).shape[1] == 1800
    columns = ml.TableEncoder(curves=True).fit(X, X[:, -1] > 0).columns_
    assert columns["terms"].sum() < 2000 and columns["terms"].min() == 1
    assert columns["treatment"].iloc[-1] == "number curve"
