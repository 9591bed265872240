"""New rows that differ from the training rows. Any warning that a test does not expect fails it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import minilearn as ml
from tests.saving import pinned_tables


def loans(rows, seed):
    rng = np.random.default_rng(seed)
    shop = np.where(
        rng.random(rows) < 0.3, rng.integers(10**9, size=rows), rng.integers(9, size=rows)
    )
    rate = np.maximum(rng.normal(12, 8, rows), 0)
    X = pd.DataFrame(
        {
            "age": rng.uniform(20, 55, rows).round(1),
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(10, 1, rows)),
            "rate": [f"{value:.1f}%" for value in rate],
            "shop": [f"shop {k}" for k in shop],
            "job": rng.choice(["clerk", "nurse", None], rows, p=[0.5, 0.4, 0.1]),
        }
    )
    return X, (X["age"] - 40) / 10 + rate / 10 - (shop < 4) + rng.logistic(size=rows) > 0


@pytest.fixture(scope="module")
def classifier():
    return ml.LogisticClassifier().fit(*loans(1500, 0))


def test_ordinary_rows_never_warn_together_or_alone(classifier):
    X, y = loans(20_000, 1)
    assert classifier.score(X, y) > 0.65
    alone = [classifier.decision_function(row)[0] for row in X[:1500].to_dict("records")]
    assert alone == pytest.approx(classifier.decision_function(X[:1500]))


CHANGES = {
    "respelled": ("shop", lambda x: x.str.replace("shop ", "#"), "level .* never saw"),
    "empty with a pool": ("shop", lambda x: None, "are missing"),
    "empty levels": ("job", lambda x: None, "are missing"),
    "empty numbers": ("income", lambda x: np.nan, "are missing"),
    "first missing numbers": ("age", lambda x: x.mask(x.index % 20 == 0), "are missing"),
    "fractions": ("rate", lambda x: x.str.rstrip("%").astype(float) / 100, "fractions"),
    "other units": ("age", lambda x: x / 100, "outside the training range, 20 to 55"),
    "a new code": ("income", lambda x: x.mask(x.index % 10 == 0, -999), "outside"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_column_is_named_with_its_change(classifier, change):
    (X, _), (name, changed, words) = loans(500, 2), CHANGES[change]
    with pytest.warns(UserWarning, match=f"of 500 rows in '{name}' .*{words}") as caught:
        classifier.predict(X.assign(**{name: changed(X[name])}))
    assert len(caught) == 1
    assert [column for column in X if repr(column) in str(caught[0].message)] == [name]


def test_several_changes_get_one_warning(classifier):
    X, y = loans(500, 2)
    with pytest.warns(UserWarning, match="(?s)'age'.*'job'|'job'.*'age'") as caught:
        classifier.evaluate(X.assign(age=-999, job="pilot"), y)
    assert len(caught) == 1


@pytest.mark.parametrize("rows", [1, 600])
def test_one_far_value_is_bounded_although_training_had_none(classifier, rows):
    X, _ = loans(rows, 3)
    bound = 55 + 1.5 * (55 - 20)
    with pytest.warns(UserWarning, match=f"1 of {rows} rows in 'age' lie far outside.*clipped"):
        far = classifier.decision_function(X.assign(age=X["age"].mask(X.index == 0, 999_999)))
    oldest = classifier.decision_function(X.assign(age=X["age"].mask(X.index == 0, 55)))
    assert far[0] - oldest[0] == pytest.approx((bound - 55) * classifier.coef_[0, 0])
    assert far[1:] == pytest.approx(oldest[1:])


def test_maximum_likelihood_only_warns():
    X, y = loans(300, 0)
    classifier = ml.LogisticClassifier(l2=0).fit(X[["age"]], y)
    with pytest.warns(UserWarning, match="'age' lie far outside") as caught:
        found = classifier.decision_function({"age": 999_999})
    assert "clipped" not in str(caught[0].message)
    assert found == pytest.approx(999_999 * classifier.coef_[0] + classifier.intercept_)


@pytest.mark.parametrize("far", [0, 1e6])
def test_sparse_rows_are_bounded_as_dense_ones_and_are_not_changed(far):
    X, y = loans(300, 0)
    classifier = ml.LogisticClassifier().fit(100 + X[["age"]].to_numpy(), y)
    rows = np.array([[far], [130.0]])
    with pytest.warns(UserWarning, match="far outside"):
        dense = classifier.decision_function(rows)
        assert classifier.decision_function(scipy.sparse.csr_array(rows)) == pytest.approx(dense)
    assert abs(dense[0]) < 15 and rows[0, 0] == far


def test_no_training_row_is_clipped_however_long_the_tail():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50_000, 1))
    x[12_345] = 100  # too rare for a sample, and too near to count as far
    classifier = ml.LogisticClassifier().fit(x, x[:, 0] + rng.logistic(size=len(x)) > 0)
    assert classifier.decision_function(x) == pytest.approx(
        x @ classifier.coef_[0] + classifier.intercept_
    )


def test_a_saved_classifier_bounds_and_warns_alike(classifier, tmp_path):
    ml.save(classifier, tmp_path / "model")
    X = loans(200, 4)[0].assign(age=1e6, shop="new", rate=0.1)
    with pytest.warns(UserWarning, match="differ") as caught:
        found, expected = ml.load(tmp_path / "model").predict_proba(X), classifier.predict_proba(X)
    assert np.array_equal(found, expected)
    assert str(caught[0].message) == str(caught[1].message)


def test_a_file_of_format_2_warns_but_does_not_clip():
    loaded = ml.load(
        Path(pinned_tables.__file__).parent / "format2/classifier-far-values.safetensors"
    )
    X = pinned_tables.training_table("far-values")[0]
    usual = loaded.decision_function(X)
    with pytest.warns(UserWarning, match="'age' lie far outside"):
        far = loaded.decision_function(X.assign(age=X["age"] + 1e6))
    assert far - usual == pytest.approx(np.full(len(X), 1e6 * loaded.coef_[0, 0]))
