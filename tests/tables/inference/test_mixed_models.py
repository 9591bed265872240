"""The summary's other estimates, beside a column of levels that is a random effect."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from statsmodels.tools.numdiff import approx_hess

import minilearn as ml


def towns(count, rows, deviation, intercept=0, seed=0):
    rng, town = np.random.default_rng(seed), np.repeat(np.arange(count), rows)
    X = pd.DataFrame({"own": rng.normal(size=len(town)), "shared": rng.normal(size=count)[town]})
    z = X @ [1, 0.5] + intercept + deviation * rng.normal(size=count)[town]
    return X.assign(town=pd.Categorical(town)), (z + rng.logistic(size=len(z)) > 0).to_numpy()


@pytest.mark.parametrize(
    ("count", "rows", "deviation", "intercept"), [(600, 6, 1.3, 0), (600, 5, 1.5, -3.5)]
)
def test_they_are_those_of_the_mixed_model(count, rows, deviation, intercept):
    X, y = towns(count, rows, deviation, intercept)
    x, (nodes, weights) = X[["own", "shared"]].to_numpy(), np.polynomial.hermite_e.hermegauss(25)

    def deviance(v):  # with each town's effect integrated out by quadrature
        z = (v[0] + x @ v[1:3])[:, None] + v[3] * nodes
        by_town = (y[:, None] * z - np.logaddexp(0, z)).reshape(count, rows, -1).sum(axis=1)
        return -np.log(np.exp(by_town) @ weights).sum()

    best = optimize.minimize(deviance, np.ones(4)).x
    errors = np.sqrt(np.linalg.inv(approx_hess(best, deviance)).diagonal())
    table = ml.LogisticClassifier().fit(X, y).summary()
    best[3] = abs(best[3])
    found = [*table["coef"].iloc[:3], float(re.search(r"n ([\d.]+),", table["note"]["town"])[1])]
    assert (np.abs(found - best) < [0.8, 0.4, 0.4, 1] * errors).all()
    assert table["std_err"].iloc[1:3].to_numpy() == pytest.approx(errors[1:3], rel=0.15)
    assert table["model_coef"]["own"] < best[1] - errors[1]


def test_with_several_classes_they_are_near_the_truth():
    rng, town = np.random.default_rng(0), np.repeat(np.arange(1500), 6)
    X = pd.DataFrame({"own": rng.normal(size=9000), "town": pd.Categorical(town)})
    z = np.outer(X["own"], [0, 1, -1]) + rng.normal(size=(1500, 3))[town]
    table = ml.LogisticClassifier().fit(X, np.argmax(z + rng.gumbel(size=z.shape), 1)).summary()
    own = table.xs("own", level="term")
    assert (np.abs(own["coef"] - [1, -1]) < 2 * own["std_err"]).all()
    assert (np.abs(own["model_coef"]) < 1 - 2 * own["std_err"]).all()


def test_few_events_still_get_estimates():
    for seed in range(4):
        summary = ml.LogisticClassifier().fit(*towns(150, 5, 1.5, -4, seed)).summary()
        assert abs(summary["coef"]["own"] - 1) < 3 * summary["std_err"]["own"]


def test_levels_within_clusters_are_a_part_of_their_residuals():
    """So a clustered interval is about as sure with the towns as without them."""
    rng, county = np.random.default_rng(2), np.repeat(np.arange(10), 150)
    X = pd.DataFrame(rng.normal(size=(10, 3))[county]).add_prefix("x")
    town = np.arange(1500) // 5
    y = rng.normal(size=10)[county] + rng.normal(size=300)[town] + rng.logistic(size=1500) > 0
    plain, mixed = (
        ml.LogisticClassifier().fit(own, y, clusters=county).summary().iloc[1:4]
        for own in (X, X.assign(town=pd.Categorical(town)))
    )
    assert plain["p_value"].notna().any()
    assert mixed["p_value"].to_numpy() == pytest.approx(plain["p_value"], abs=0.05, nan_ok=True)


def test_the_heading_names_a_column_whose_levels_are_all_too_rare():
    X, y = towns(300, 4, 1.5)
    assert ml.LogisticClassifier().fit(X, y).summary().attrs["heading"].endswith("'town'.")
    assert "town" in ml.LogisticClassifier(min_count=1).fit(X, y).summary().index
