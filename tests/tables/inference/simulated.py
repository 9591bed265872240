"""What the tests of the summary share."""

import numpy as np
import pandas as pd

import minilearn as ml


def fit(X, y, weights=None, clusters=None, weight_kind=None, **settings):
    classifier = ml.LogisticClassifier(**settings)
    return classifier.fit(X, y, weights, clusters=clusters, weight_kind=weight_kind)


def labels(rng, logits):
    """Drawn from a logistic model."""
    return np.asarray(logits + rng.logistic(size=len(logits)) > 0, int)


def normal_columns(rng, rows, columns):
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")


def misses(tables, truth):
    """How many of these rows of summaries have an interval that does not hold the truth."""
    return sum(not row["ci_low"] <= truth <= row["ci_high"] for row in tables)
