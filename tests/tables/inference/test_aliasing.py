"""Terms that other terms already span."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from tests.tables.inference.simulated import fit, labels, normal_columns

pytestmark = pytest.mark.filterwarnings("ignore:Redundant terms")


@pytest.mark.parametrize("l2", [0, "auto"])
@pytest.mark.parametrize(("rows", "seeds"), [(900, 8), (60_000, 1)])
def test_columns_that_are_constant_within_towns_are_left_out_whole(rows, seeds, l2):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        town = rng.integers(15, size=rows)
        X = pd.DataFrame(
            {
                "altitude": rng.normal(700, 90, 15)[town],
                "region": pd.Categorical(town // 5),
                "town": pd.Categorical(rng.permutation(15)[town]),
                "x": rng.normal(size=rows),
            }
        )
        y = labels(rng, X["x"] + rng.normal(size=15)[town] / 2)
        classifier = fit(X, y, l2=l2)
        table, expected = classifier.summary(), fit(X[["town", "x"]], y, l2=l2).summary()
        left_out = table.drop(expected.index)
        assert len(left_out) == 3 and left_out.loc[:, "coef":"odds_high"].isna().all(axis=None)
        assert left_out["note"].str.startswith("redundant: a combination of 'town=").all()
        found = table.loc[expected.index]
        assert found["coef"].to_numpy() == pytest.approx(expected["coef"], abs=1e-3)
        assert found["std_err"].to_numpy() == pytest.approx(expected["std_err"], rel=0.04)
        assert classifier.summary(by="column")["p_value"].isna().tolist() == [1, 1, 0, 0]
        assert classifier.effect("altitude")["ci_low"].isna().all()
        assert classifier.marginal_effects(X[:50]).loc["altitude"].isna().all()


def test_two_copies_of_a_nearly_equal_column():
    rng = np.random.default_rng(0)
    X = normal_columns(rng, 500, 2)
    X["x1"] = X["x0"] + 3e-6 * X["x1"]
    notes = fit(X.assign(x2=2 * X["x1"]), labels(rng, X["x0"]), l2=0).summary()["note"]
    assert notes.str.startswith("redundant").tolist() == [False, False, False, True]


@pytest.mark.filterwarnings("ignore:.*[Ss]eparat", "ignore:Maximum Likelihood optimization")
def test_without_a_penalty_rare_levels_are_not_pooled():
    rng = np.random.default_rng(0)
    firm = rng.integers(120, size=600)
    quality = rng.normal(size=120)[firm]
    X = pd.DataFrame({"x": quality + rng.normal(size=600), "firm": [f"f{i}" for i in firm]})
    frame = X.assign(y=labels(rng, 1.5 * quality))
    # A firm whose rows all have one label is fitted exactly, and says nothing about x.
    varies = frame.groupby("firm")["y"].transform("nunique") > 1
    expected = smf.logit("y ~ x + firm", frame[varies]).fit(disp=0)
    row = fit(X, frame["y"], l2=0).summary().loc["x", ["coef", "std_err", "p_value"]]
    theirs = [expected.params["x"], expected.bse["x"], expected.pvalues["x"]]
    assert row.tolist() == pytest.approx(theirs, rel=1e-4)


def test_a_copy_in_an_array_of_booleans():
    X, y = np.random.default_rng(0).random((2, 400, 3)) < 0.5
    notes = fit(np.column_stack([X, ~X[:, 0]]), y[:, 0]).summary()["note"]
    assert notes["x3"].startswith("redundant: a copy of 'x0'")
