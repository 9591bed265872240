"""How often the summary's 95% interval holds the true log-odds, beside statsmodels' `Logit`.

Each design is drawn 400 times, from the seeds 0 to 399. statsmodels gets the complete rows.
A draw in which an interval is withheld, for too few clusters, does not count.
"""

import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
from statsmodels.discrete.conditional_models import ConditionalLogit

import minilearn as ml
from benchmarks.common import print_header, print_row

RUNS = 400


def table(rng, rows, columns):
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")


def labels(rng, logits):
    return np.asarray(logits + rng.logistic(size=len(logits)) > 0, int)


def correlated(rng, x, correlation):
    return correlation * x + np.sqrt(1 - correlation**2) * rng.normal(size=len(x))


def treatment(rng):
    X = table(rng, 300, 10).assign(target=rng.integers(2, size=300))
    return X, labels(rng, X["target"] - 0.5), 1.0


def confounded(rng):
    X = table(rng, 300, 11)
    return X.assign(target=correlated(rng, X["x0"], 0.8)), labels(rng, 0.8 * X["x0"]), 0.0


def crowded(rng):
    X = table(rng, 300, 45).rename(columns={"x0": "target"})
    return X, labels(rng, X.iloc[:, :4].sum(axis=1)), 1.0


def rare(rng):
    X = pd.DataFrame({"target": (np.arange(120) < 12).astype(int)})
    return X, labels(rng, 2 * X["target"]), 2.0


def gaps(rng):
    X = table(rng, 2000, 1)
    X["target"], y = correlated(rng, X["x0"], 0.7), labels(rng, X["x0"])
    X.loc[rng.random(2000) < 0.3, "x0"] = np.nan
    return X, y, 0.0


def clustered(rng):
    """The rows of a cluster share a tendency, and the treatment is given to whole clusters."""
    clusters = np.repeat(np.arange(40), 10)
    X = table(rng, 400, 1).assign(target=clusters % 2)
    return X, labels(rng, rng.normal(size=40)[clusters]), 0.0, clusters


def few_clusters(rng):
    """Of unequal sizes, and with four numbers that are constant within them."""
    clusters = np.repeat(np.arange(10), np.geomspace(15, 120, 10).astype(int))
    X = table(rng, 10, 4).rename(columns={"x0": "target"}).iloc[clusters].reset_index(drop=True)
    return X, labels(rng, rng.normal(size=10)[clusters]), 0.0, clusters


def random_effect(rng):
    """The truth is the effect within a town."""
    towns = np.repeat(np.arange(200), 5)
    X = table(rng, 1000, 0).assign(target=rng.normal(size=1000), town=pd.Categorical(towns))
    return X, labels(rng, X["target"] + 1.5 * rng.normal(size=200)[towns]), 1.0


DESIGNS = [
    ("300 rows; a treatment of log-odds 1; 10 null columns", treatment, "auto"),
    ("300 rows; a null column correlated 0.8 with one of effect 0.8; 10 more", confounded, "auto"),
    ("300 rows; 45 columns, four of effect 1", crowded, "auto"),
    ("120 rows; an indicator on 10%, of effect 2", rare, "auto"),
    ("2,000 rows; a null column correlated 0.7 with a real one that has 30% gaps", gaps, "auto"),
    ("The same, with `l2=0`", gaps, 0),
    ("40 clusters of 10 rows; a null treatment of whole clusters", clustered, "auto"),
    ("10 clusters of 15 to 120 rows; four null numbers of whole clusters", few_clusters, "auto"),
    ("200 towns of 5 rows as a random effect; a number of effect 1", random_effect, "auto"),
]


def ours(X, y, clusters, l2):
    summary = ml.LogisticClassifier(l2=l2).fit(X, y, clusters=clusters).summary()
    return summary.loc["target", ["ci_low", "ci_high"]].to_numpy(float)


def theirs(X, y, clusters):
    if "town" in X:  # its conditional likelihood, which is exact
        with warnings.catch_warnings(action="ignore"):  # it drops towns that are of one class
            return ConditionalLogit(y, X[["target"]], groups=X["town"]).fit().conf_int().iloc[0]
    errors = {} if clusters is None else {"cov_type": "cluster", "cov_kwds": {"groups": clusters}}
    with warnings.catch_warnings(action="ignore"):  # it warns where the rows are separated
        found = sm.Logit(y, sm.add_constant(X), missing="drop").fit(disp=0, **errors)
    return found.conf_int().loc["target"].to_numpy()


def run(design, l2, seed):
    X, y, truth, clusters = (*design(np.random.default_rng(seed)), None)[:4]
    return np.array([ours(X, y, clusters, l2), theirs(X, y, clusters)]) - truth


if __name__ == "__main__":
    print_header("design", "covers", "median width", "statsmodels covers", "median width")
    for name, design, l2 in DESIGNS:
        low, high = np.array([run(design, l2, seed) for seed in range(RUNS)]).T
        widths, given = np.nanmedian(high - low, axis=1), np.sum(~np.isnan(low), axis=1)
        covers = np.sum((low <= 0) & (high >= 0), axis=1) / given
        print_row(
            name, *(cell for c, w in zip(covers, widths) for cell in (f"{c:.1%}", f"{w:.2f}"))
        )
