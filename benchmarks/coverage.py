"""How often the summary's 95% interval holds the truth, and how often noise is significant.

    python -m benchmarks.coverage [WORD]    # only the designs whose name holds WORD

Each design is drawn from the seeds 0, 1, 2 and so on. statsmodels' `Logit` gets the complete rows
and the clusters. It takes a column named "town" as clusters, and `ConditionalLogit` takes one named
"group" as strata. A draw in which the summary withholds the interval does not count.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
from joblib import Parallel, delayed
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit

import minilearn as ml
from benchmarks.common import print_header, print_row

RUNS, PEER_RUNS_WITH_GROUPS = 400, 40  # `ConditionalLogit` takes far longer than all else


def table(rng, rows, columns):
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")


def labels(rng, logits):
    return np.asarray(logits + rng.logistic(size=len(logits)) > 0, int)


def correlated(rng, x, correlation):
    return correlation * x + np.sqrt(1 - correlation**2) * rng.normal(size=len(x))


# A design returns X, y, the true log-odds of the column "target", and perhaps clusters.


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


def often_separated(rng):
    """In about two draws of five, none of the 30 treated rows has an event."""
    X = pd.DataFrame({"target": (np.arange(330) < 30).astype(int)})
    return X, labels(rng, -1.4 - 2 * X["target"]), -2.0


def missing_confounder(rng):
    X = table(rng, 2000, 1)
    X["target"], y = correlated(rng, X["x0"], 0.7), labels(rng, X["x0"])
    X.loc[rng.random(2000) < 0.3, "x0"] = np.nan
    return X, y, 0.0


def blank_rows(rng):
    X = table(rng, 800, 30).rename(columns={"x0": "target"})
    return X.mask(X.index.to_series() < 8, axis=0), labels(rng, X["target"] - 2.5), 1.0


def clustered(rng):
    """The rows of a cluster share a tendency, and the treatment is given to whole clusters."""
    clusters = np.repeat(np.arange(40), 10)
    X = table(rng, 400, 1).assign(target=clusters % 2)
    return X, labels(rng, rng.normal(size=40)[clusters]), 0.0, clusters


def few_clusters(rng):
    """The clusters have unequal sizes, and four numbers are constant within them."""
    clusters = np.repeat(np.arange(10), np.geomspace(15, 120, 10).astype(int))
    X = table(rng, 10, 4).rename(columns={"x0": "target"}).iloc[clusters].reset_index(drop=True)
    return X, labels(rng, rng.normal(size=10)[clusters]), 0.0, clusters


def random_effect(rng):
    """The truth is the effect within a town."""
    towns = np.repeat(np.arange(200), 5)
    X = table(rng, 1000, 0).assign(target=rng.normal(size=1000), group=pd.Categorical(towns))
    return X, labels(rng, X["target"] + 1.5 * rng.normal(size=200)[towns]), 1.0


def policy(rng):
    """Half of the states have a higher base rate, and later get a policy that has no effect."""
    states, is_later = np.arange(2000) // 40, np.arange(2000) % 2
    X = pd.DataFrame({"target": (states < 25) * is_later, "later": is_later})
    return X.assign(group=pd.Categorical(states)), labels(rng, 1.5 * (states < 25) - 1), 0.0


def subjects(rng):
    subject = np.arange(1200) // 4
    effects = rng.normal(size=300)[subject]
    X = pd.DataFrame({"target": effects + rng.normal(size=1200), "group": pd.Categorical(subject)})
    return X, labels(rng, effects), 0.0


def constant_in_towns(count, rng):
    """statsmodels gets the towns as clusters, since a conditional likelihood has no estimate."""
    towns = np.repeat(np.arange(count), 30)
    X = table(rng, len(towns), 1).assign(target=rng.normal(size=count)[towns])
    y = labels(rng, X["x0"] / 2 + rng.normal(size=count)[towns])
    return X.assign(town=pd.Categorical(towns)), y, 0.0


# The next five designs were written after the methods were final, and nothing was tuned to them.


def unequal_schools(rng):
    """Schools of 2 to 80 pupils have skewed effects, and the better ones treat more pupils."""
    schools = np.repeat(np.arange(60), np.geomspace(2, 80, 60).astype(int))
    effects = rng.exponential(size=60)[schools] - 1
    X = table(rng, len(schools), 2).assign(target=labels(rng, effects))
    y = labels(rng, 0.7 * X["target"] + X["x0"] / 2 + effects - 1)
    return X.assign(town=pd.Categorical(schools)), y, 0.7


def missing_in_cases(rng):
    """A text confounder is missing in half of the cases, and in a tenth of the other rows."""
    stage = rng.integers(3, size=1500)
    X = table(rng, 1500, 1).assign(target=stage / 2 + rng.normal(size=1500))
    y = labels(rng, 0.8 * X["target"] + stage - 2)
    is_missing = rng.random(1500) < np.where(y, 0.5, 0.1)
    return X.assign(stage=pd.Series(stage).map("stage {}".format).mask(is_missing)), y, 0.8


def survey(rng):
    """Cases with a high target are sampled most often. The weights undo that."""
    X = table(rng, 6000, 2).assign(target=rng.normal(size=6000))
    y = labels(rng, 0.5 * X["target"] - 1)
    chances = np.where(y & (X["target"] > 0), 0.6, 0.07)
    is_sampled = rng.random(6000) < chances
    return X.assign(weight=1 / chances)[is_sampled], y[is_sampled], 0.5


def raters_and_items(rng):
    """Each of 40 raters judges each of 30 items, and the target is a null number of the items."""
    raters, items = np.indices((40, 30)).reshape(2, -1)
    X = pd.DataFrame({"target": rng.normal(size=30)[items], "rater": pd.Categorical(raters)})
    y = labels(rng, rng.normal(size=40)[raters] + 0.7 * rng.normal(size=30)[items])
    return X.assign(town=pd.Categorical(items)), y, 0.0


def risk_difference(rng):
    """About 4% of the rows have an event. The truth is the marginal effect over the drawn rows."""
    X = table(rng, 1000, 4)
    X["target"], z = labels(rng, X["x0"] - 1.5), 0.8 * X["x0"] - 3.8
    return X, labels(rng, z + X["target"]), np.mean(expit(z + 1) - expit(z))


def from_summary(X, y, clusters=None, l2="auto"):
    X, weights = X.drop(columns="weight", errors="ignore"), X.get("weight")
    summary = ml.LogisticClassifier(l2=l2).fit(X, y, weights, clusters=clusters).summary()
    return summary.loc["target", ["ci_low", "ci_high"]].to_numpy(float)


def from_effect(X, y, clusters=None):
    """The interval of `effect` for an indicator at 1, rescaled to its difference from 0."""
    ends = ml.LogisticClassifier().fit(X, y).effect("target").loc[1, ["ci_low", "ci_high"]]
    return ends.to_numpy(float) / (1 - X["target"].mean())


def from_margins(X, y):
    effects = ml.LogisticClassifier().fit(X, y).marginal_effects(X)
    return effects.loc["target", ["ci_low", "ci_high"]].to_numpy(float)


def from_statsmodels_margins(X, y):
    return sm.Logit(y, sm.add_constant(X)).fit(disp=0).get_margeff(dummy=True).conf_int()[-1]


def from_statsmodels(X, y, clusters=None):
    if "stage" in X:
        X, y = pd.get_dummies(X.dropna(), drop_first=True, dtype=float), y[X["stage"].notna()]
    if "town" in X:
        X, clusters = X.select_dtypes("number"), X["town"].cat.codes
    errors = {} if clusters is None else {"cov_type": "cluster", "cov_kwds": {"groups": clusters}}
    with warnings.catch_warnings(action="ignore"):  # of separation, and of groups of one class
        if "group" in X:
            found = ConditionalLogit(y, X.drop(columns="group"), groups=X["group"]).fit(disp=0)
        elif "weight" in X:
            design, family = sm.add_constant(X.drop(columns="weight")), sm.families.Binomial()
            found = sm.GLM(y, design, family, var_weights=X["weight"]).fit(cov_type="HC0")
        else:
            found = sm.Logit(y, sm.add_constant(X), missing="drop").fit(disp=0, **errors)
    return found.conf_int().loc["target"].to_numpy()


DESIGNS = [
    ("300 rows; a treatment of log-odds 1; 10 null columns", treatment),
    ("The same, by the interval of `effect`", treatment, from_effect),
    ("300 rows; a null column correlated 0.8 with one of effect 0.8; 10 more", confounded),
    ("300 rows; 45 columns, four of effect 1", crowded),
    ("120 rows; an indicator on 10%, of effect 2", rare),
    ("30 treated rows against 300, often without an event", often_separated),
    ("2,000 rows; a null column correlated 0.7 with one that is 30% missing", missing_confounder),
    ("The same missing values, with `l2=0`", missing_confounder, partial(from_summary, l2=0)),
    ("800 rows of 30 columns; 8 rows are blank", blank_rows),
    ("40 clusters of 10 rows; a null treatment of whole clusters", clustered),
    ("10 clusters of 15 to 120 rows; four null numbers of whole clusters", few_clusters),
    ("200 towns of 5 rows as a random effect; a number of effect 1", random_effect),
    ("50 states; a null policy in the 25 with a higher base rate", policy),
    ("300 subjects of 4 rows; a null number that goes with their effects", subjects),
    ("22 towns as a random effect; a null number of whole towns", partial(constant_in_towns, 22)),
    ("60 towns as a random effect; a null number of whole towns", partial(constant_in_towns, 60)),
    ("Untuned: 60 unequal schools with skewed effects, which go with a treatment", unequal_schools),
    ("Untuned: a text confounder that is missing mostly in cases", missing_in_cases),
    ("Untuned: survey weights of 1.7 and 14, which depend on the label", survey),
    ("Untuned: 40 raters crossed with 30 items; a null number of whole items", raters_and_items),
    ("Untuned: the marginal effect of an indicator, with 4% events", risk_difference, from_margins),
]


def for_each_seed(function, runs):
    return Parallel(n_jobs=-1)(delayed(function)(np.random.default_rng(i)) for i in range(runs))


def about_the_truth(design, interval, rng):
    X, y, truth, *clusters = design(rng)
    return interval(X, y, *clusters) - truth


def coverage(design, interval, runs):
    """The fraction of intervals that hold the truth, and their median width, as text."""
    ends = for_each_seed(partial(about_the_truth, design, interval), runs)
    low, high = np.array([pair for pair in ends if not np.isnan(pair).any()]).T
    return f"{np.mean((low <= 0) & (high >= 0)):.1%} of {len(low)}", f"{np.median(high - low):.2f}"


def print_coverage(designs):
    print_header("design", "covers", "median width", "statsmodels covers", "median width")
    for name, design, *interval in designs:
        has_groups = "group" in design(np.random.default_rng(0))[0]
        peer = from_statsmodels_margins if from_margins in interval else from_statsmodels
        theirs = coverage(design, peer, PEER_RUNS_WITH_GROUPS if has_groups else RUNS)
        print_row(name, *coverage(design, (*interval, from_summary)[0], RUNS), *theirs)


def p_values_of_noise(rows, x_matters_in_all_rows, rng):
    """Those of 20 noise columns, in a table where 40% of `income` is missing."""
    X = table(rng, rows, 22).rename(columns={"x0": "x", "x1": "income"})
    is_missing = rng.random(rows) < 0.4
    y = labels(rng, X["x"] * (x_matters_in_all_rows | ~is_missing) + 2 * X["income"])
    classifier = ml.LogisticClassifier().fit(X.assign(income=X["income"].mask(is_missing)), y)
    return classifier.summary()["p_value"].iloc[-20:]


def false_positives(rows, runs, x_matters_in_all_rows):
    draw = partial(p_values_of_noise, rows, x_matters_in_all_rows)
    p_values = np.ravel(for_each_seed(draw, runs))
    return f"{np.mean(np.less(p_values, 0.05)):.1%} of {len(p_values):,}"


def print_false_positives():
    print_header("significant noise, with 40% of `income` missing", "2,000 rows", "200,000 rows")
    for name, everywhere in (("`y ~ x + 2 * income`", True), ("`x` acts only if complete", False)):
        print_row(
            name, *(false_positives(*size, everywhere) for size in ((2000, 100), (200_000, 40)))
        )


if __name__ == "__main__":
    word = "".join(sys.argv[1:])
    print_coverage([design for design in DESIGNS if word in design[0]])
    if word in "significant noise":
        print_false_positives()
