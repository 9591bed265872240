"""The summary leaves out the rows with missing values, and predictions do not."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from tests.tables.inference.simulated import fit, labels, normal_columns

NUMBERS = ["coef", "std_err", "p_value"]


@pytest.mark.parametrize("x_matters_in_all_rows", [True, False])
def test_noise_beside_missing_values_is_significant_one_time_in_twenty(x_matters_in_all_rows):
    p_values = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        X = normal_columns(rng, 8000, 22).rename(columns={"x0": "x", "x1": "income"})
        is_missing = rng.random(len(X)) < 0.4
        y = labels(rng, X["x"] * (x_matters_in_all_rows | ~is_missing) + 2 * X["income"])
        table = fit(X.assign(income=X["income"].mask(is_missing)), y).summary()
        p_values += table["p_value"].iloc[-20:].tolist()
    assert 0.03 <= np.mean(np.less(p_values, 0.05)) <= 0.07


def patients(rows=600):
    rng = np.random.default_rng(0)
    X = normal_columns(rng, rows, 2).assign(ward=rng.choice(list("aabbbc"), rows))
    y = labels(rng, X["x0"] + X["x1"] + (X["ward"] == "a"))
    return X.mask(rng.random(X.shape) < [0.3, 0.02, 0.1]), y


def test_without_a_penalty_it_is_statsmodels_on_the_complete_rows():
    X, y = patients()
    expected = smf.logit("y ~ x0 + x1 + C(ward, Treatment('b'))", X.assign(y=y)).fit(disp=0)
    classifier = fit(X, y, l2=0)
    table = classifier.summary()
    found = table.loc[["intercept", "ward=a", "ward=c", "x0", "x1"], NUMBERS].to_numpy()
    assert pytest.approx(np.array([expected.params, expected.bse, expected.pvalues])) == found.T
    assert [table.attrs["rows"], table.attrs["aic"]] == pytest.approx([expected.nobs, expected.aic])
    markers = table.loc[["x0=(missing)", "ward=(missing)"]]
    assert markers["coef"].isna().all() and markers["note"].str.contains("left out").all()
    # The predicting model has fitted every row, so its residuals add up to 0 over all of them.
    assert classifier.predict_proba(X)[:, 1].sum() == pytest.approx(y.sum())


def test_the_heading_counts_the_rows_and_names_the_costliest_column_first():
    X, y = patients()
    table, lost = fit(X, y).summary(), X.isna().sum()
    assert table.attrs["left_out"] == len(X) - len(X.dropna())
    assert table.attrs["events"] == y[X.notna().all(axis=1)].sum()
    names = f"'x0' ({lost['x0']}), 'ward' ({lost['ward']}), 'x1' ({lost['x1']})"
    expected = f"{table.attrs['left_out']} more rows are left out for missing values, in {names}."
    assert expected in table.attrs["heading"]


def test_an_exported_report_says_which_columns_cost_rows():
    X, y = patients()
    notes = fit(X, y).report()["note"]
    assert notes["x0"] == f"{100 * X['x0'].isna().mean():.3g}% missing, and those rows are left out"
    assert notes["ward=b"] == f"missing in {X['ward'].isna().sum()} of the rows, which are left out"


def test_a_few_blank_rows_cost_only_themselves():
    rng = np.random.default_rng(0)
    X = normal_columns(rng, 800, 30)
    y = labels(rng, X["x0"] - 3)
    found = fit(X.mask(X.index.to_series() < 8, axis=0), y).summary()
    expected = fit(X[8:], y[8:]).summary()[NUMBERS]
    assert found.loc[expected.index, NUMBERS].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_without_complete_rows_it_says_so():
    rng = np.random.default_rng(0)
    X = normal_columns(rng, 2000, 200)
    classifier = fit(X.mask(rng.random(X.shape) < 0.95), labels(rng, X["x0"]))
    table = classifier.summary()
    assert table["coef"].isna().all() and table["note"].str.contains("no complete rows").all()
    assert "2,000 more rows are left out" in table.attrs["heading"]
    assert classifier.effect("x0")["ci_low"].notna().all()


@pytest.mark.parametrize("l2", [0, "auto"])
def test_another_level_is_the_reference_if_the_commonest_is_missing(l2):
    rng = np.random.default_rng(0)
    X = normal_columns(rng, 900, 1).assign(ward=rng.choice([*"aaabbc", *[None] * 4], 900))
    y = labels(rng, X["x0"] + (X["ward"] == "b"))
    classifier, complete = fit(X, y, l2=l2), X["ward"].notna()
    found, expected = classifier.summary(), fit(X[complete], y[complete], l2=l2)
    table = expected.summary()[NUMBERS]
    assert found.loc[table.index, NUMBERS].to_numpy() == pytest.approx(table, abs=1e-4)
    assert "reference level" in found["note"]["ward=a"]
    assert classifier.report().drop(columns="note").equals(expected.report())
    margins = [own.marginal_effects(X[complete]) for own in (classifier, expected)]
    pd.testing.assert_frame_equal(*margins, atol=1e-5)


def test_blanks_in_a_tick_box_and_a_code_for_never_are_values():
    rng = np.random.default_rng(0)
    ticked, called = rng.random((2, 2000)) < 0.2
    X = normal_columns(rng, 2000, 1).assign(
        text=np.where(ticked, "X", None),
        number=np.where(rng.random(2000) < 0.5, 1, np.nan),
        days=np.where(called, rng.integers(20, size=2000), 999),
    )
    table = fit(X, labels(rng, X["x0"] + ticked + called)).summary()
    assert table.attrs["rows"] == 2000 and table["p_value"]["text=X"] < 1e-6


@pytest.mark.parametrize("column", ["x0", "ward", ("x1", "ward")])
def test_an_effect_has_no_interval_at_a_missing_value(column):
    table = fit(*patients(), interactions=[("x1", "ward")]).effect(column)
    is_missing = table.filter(like="value").isin([np.nan, "(missing)"]).any(axis=1)
    assert is_missing.any() and table["ci_low"].isna().equals(is_missing)
