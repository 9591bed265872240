"""The tables behind five classifiers in format2/, and the numbers that tables.json records of them.

Version 0.2.0 wrote those files, and no later version may write them again. The training tables
are here to show what the files hold. The tests use only the new rows.
"""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd

SUMMARY = ["coef", "std_err", "p_value", "ci_low", "ci_high", "model_coef"]


def random_effects(rng):
    """60 stores, and 300 merchants of which many are rare enough to be pooled."""
    store, merchant = rng.integers(60, size=1500), rng.geometric(0.02, 1500) % 300
    price = rng.normal(size=1500).round(2)
    X = pd.DataFrame({"price": price, "store": [f"s{k}" for k in store]})
    X["merchant"] = [f"m{k}" for k in merchant]
    return X, price + rng.normal(size=60)[store] + rng.normal(size=300)[merchant] / 2, {}


def rare_levels(rng):
    """Four rare countries share one level. The file knows them by outlines such as "A7a"."""
    rare = ["Austria", "Belgium", "Peru", "Chad"] * 3
    X = pd.DataFrame({"country": [*rng.choice(["France", "Spain", "Italy"], 600), *rare]})
    X["age"] = rng.normal(40, 10, len(X)).round()
    return X, (X["country"] == "Spain") + 3 * X["country"].isin(rare) + (X["age"] - 45) / 10, {}


def far_values(rng):
    """`dose` has one slip and `score` a recurring code. `age` has no far value."""
    X = pd.DataFrame(rng.normal([40, 5, 60], [6, 1, 9], (600, 3)).round(1))
    X.columns = ["age", "dose", "score"]
    log_odds = (X["age"] - 40) / 6 + (X["dose"] - 5) - (X["score"] - 60) / 12
    X.loc[7, "dose"], X.loc[::15, "score"] = 999999.0, -999.0
    return X, log_odds, {}


def two_digit_years(rng):
    """Version 0.2.0 read the years 40 to 68 as 2040 to 2068, and its files go on doing so."""
    born = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.integers(21900, size=600), "D")
    seen = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(3000, size=600), "D")
    X = pd.DataFrame({"born": born.strftime("%d-%b-%y"), "seen": seen.strftime("%m/%d/%y")})
    return X, np.asarray((1970 - born.year) / 15 + (seen.year - 2019) / 3), {}


def missing_and_clusters(rng):
    """40 clinics, with missing values in a number and in a text column."""
    clinic, income = rng.integers(40, size=800), rng.normal(50, 10, 800).round(1)
    X = pd.DataFrame({"income": np.where(rng.random(800) < 0.25, np.nan, income)})
    X["age"] = (income / 2 + rng.normal(15, 6, 800)).round()
    X["job"], X["treated"] = rng.choice(["clerk", "nurse", "cook", None], 800), clinic % 2
    log_odds = (income - 50) / 10 + (X["job"] == "nurse") - X["treated"] / 2
    return X, log_odds + rng.normal(size=40)[clinic] / 2, {"clusters": clinic}


TABLES = {
    "random-effects": random_effects,
    "rare-levels": rare_levels,
    "far-values": far_values,
    "two-digit-years": two_digit_years,
    "missing-and-clusters": missing_and_clusters,
}
NEW_ROWS = {
    "random-effects": {
        "price": [0.5, -1.0, 0.0, 2.0, None, 0.3],
        "store": ["s0", "s59", "s999", None, "s7", " S7 "],
        "merchant": ["m1", "m30", "m2", "m170", "never seen", None],
    },
    "rare-levels": {  # Albania and Cuba were never seen, but Albania has Austria's outline
        "country": ["Spain", "Austria", "Albania", "Peru", "Cuba", "austria", " Chad ", None],
        "age": [30.0, 40.0, 40.0, 50.0, 40.0, 40.0, 35.0, 45.0],
    },
    "far-values": {
        "age": [40.0, 999999.0, -999.0, 300.0, 40.0, 40.0, 40.0, 40.0, 40.0, 40.0],
        "dose": [5.0, 5.0, 5.0, 5.0, 999999.0, -50.0, 9.5, 5.0, 5.0, None],
        "score": [60.0, 60.0, 60.0, 60.0, 60.0, 60.0, 60.0, -999.0, 99999.0, 10.0],
    },
    "two-digit-years": {
        "born": ["16-Mar-49", "31-Dec-68", "01-Jan-69", "04-Jul-99", "29-Feb-04", "1949-03-16"],
        "seen": ["03/16/16", "12/31/22", "01/01/69", "07/04/68", None, "2020-02-29"],
    },
    "missing-and-clusters": {
        "income": [50.0, None, 72.5, None],
        "age": [40.0, 31.0, None, 55.0],
        "job": ["nurse", "cook", None, "poet"],
        "treated": [0, 1, 1, 0],
    },
}


def training_table(name):
    """X, y and the other arguments of `LogisticClassifier().fit`."""
    rng = np.random.default_rng(0)
    X, log_odds, arguments = TABLES[name](rng)
    return X, np.asarray(log_odds + rng.logistic(size=len(X)) > 0), arguments


def reports_of(classifier, name):
    """Each report as a frame of numbers."""
    X = pd.DataFrame(NEW_ROWS[name])
    effects = {
        f"effect of {column}": classifier.effect(column)[["effect", "ci_low", "ci_high"]]
        for column in X
    }
    return effects | {
        "probabilities": pd.DataFrame(classifier.predict_proba(X)),
        "log-odds": pd.DataFrame(classifier.decision_function(X)),
        "explanations": classifier.explain(X),
        "summary": classifier.summary()[SUMMARY],
        "joint tests": classifier.summary(by="column")[["chi2", "df", "p_value"]],
        "coefficients": pd.DataFrame(np.append(classifier.coef_, classifier.intercept_)),
        "importances": pd.DataFrame(classifier.importances_),
    }


def probabilities_in_sqlite(classifier, name):
    """By the query of `to_sql`, with NaN for NULL."""
    rows = pd.DataFrame(NEW_ROWS[name]).rename_axis("position")
    with closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("rows", database)
        scored = pd.read_sql(classifier.to_sql(keep="position"), database)
    return scored.sort_values("position")["probability"].to_numpy(float)
