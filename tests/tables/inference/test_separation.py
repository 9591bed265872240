"""Separating terms get the profile of the penalised likelihood, as in R's logistf."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.datasets import load_iris

import minilearn as ml
from tests.tables.inference.simulated import fit, labels, normal_columns


class ProfileByHand:
    """Firth's likelihood for any number of classes, maximised by a general optimizer."""

    def __init__(self, design, y):
        self.design, self.y = np.column_stack([np.ones(len(y)), design]), np.asarray(y, int)
        self.size = self.design.shape[1] * self.y.max()
        self.best = self.minimum({})

    def loss(self, beta):
        z = self.design @ np.pad(beta.reshape(self.y.max(), -1), [(1, 0), (0, 0)]).T
        log_p = special.log_softmax(z, axis=1)
        p = np.exp(log_p[:, 1:])
        h = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
        information = np.einsum("nab,ni,nj->aibj", h, self.design, self.design, optimize=True)
        log_determinant = np.linalg.slogdet(information.reshape(self.size, -1))[1]
        return -log_p[np.arange(len(p)), self.y].sum() - log_determinant / 2

    def minimum(self, held):
        beta, free = np.zeros(self.size), [i for i in range(self.size) if i not in held]
        beta[list(held)] = list(held.values())

        def loss(values):
            beta[free] = values
            return self.loss(beta)

        return optimize.minimize(loss, beta[free], tol=1e-5).fun

    def p_value(self, held):
        return stats.chi2.sf(2 * (self.minimum(held) - self.best), len(held))

    def check(self, index, row, alpha):
        """At each end of the interval, the likelihood-ratio test has the p-value alpha."""
        assert row["note"] == "separating"
        assert row["p_value"] == pytest.approx(self.p_value({index: 0}), rel=2e-3)
        for end in ("ci_low", "ci_high"):
            assert self.p_value({index: row[end]}) == pytest.approx(alpha, rel=5e-3)


TREATED = pd.DataFrame({"treated": [1] * 30 + [0] * 300})
EVENTS = np.repeat([0, 1, 0], [30, 60, 240])


@pytest.mark.parametrize("alpha", [0.5, 0.05, 0.01, 0.001])
def test_no_events_in_thirty(alpha):
    row = fit(TREATED, EVENTS).summary(alpha).loc["treated"]
    ProfileByHand(TREATED, EVENTS).check(1, row, alpha)
    assert row["odds_high"] < 1 if alpha > 0.002 else row["odds_high"] > 1


def test_beyond_the_stored_profile_the_interval_is_conservative():
    row, by_hand = fit(TREATED, EVENTS).summary(1e-7).loc["treated"], ProfileByHand(TREATED, EVENTS)
    for end in ("ci_low", "ci_high"):
        assert 1e-9 < by_hand.p_value({1: row[end]}) < 1.01e-7


def test_the_positive_class_a_file_and_the_effect_keep_the_profile(tmp_path):
    classifier = fit(TREATED, EVENTS)
    ml.save(classifier, tmp_path / "model")
    row = classifier.summary(0.1).loc["treated"]
    turned = ml.load(tmp_path / "model").set_params(positive=0).summary(0.1).loc["treated"]
    assert [-turned["ci_high"], -turned["ci_low"]] == pytest.approx([row["ci_low"], row["ci_high"]])
    ends = classifier.summary().loc["treated", ["ci_low", "ci_high"]].to_numpy(float)
    effect = classifier.effect("treated")[["ci_low", "ci_high"]].to_numpy()
    assert effect == pytest.approx(np.array([-ends[::-1] / 11, ends * 10 / 11]))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_level_beside_other_terms(classes):
    rng = np.random.default_rng(0)
    X = normal_columns(rng, 150, 1).assign(site=np.repeat(list("abc"), [80, 60, 10]))
    y = sum(labels(rng, X["x0"]) for _ in range(classes - 1))
    y[X["site"] == "c"] = 0
    classifier = fit(X, y)
    by_hand = ProfileByHand(np.column_stack([X["x0"], X["site"] == "b", X["site"] == "c"]), y)
    by_hand.check(by_hand.size - 1, classifier.summary().iloc[-1], 0.05)
    sites = {i: 0 for i in range(by_hand.size) if i % 4 >= 2}
    joint = classifier.summary(by="column")["p_value"]["site"]
    assert joint == pytest.approx(by_hand.p_value(sites), rel=2e-3)


def test_an_empty_cell_of_an_interaction():
    a, b = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], 20, axis=1)
    y = np.arange(80) % 20 < np.repeat([8, 11, 0, 9], 20)
    X = pd.DataFrame({"a": a, "b": b})
    table = fit(X, y, weight_kind="counts", interactions=[("a", "b")]).summary()
    by_hand = ProfileByHand(np.column_stack([a, b, a * b]), y)
    by_hand.check(1, table.loc["a"], 0.05)
    by_hand.check(3, table.loc["a:b"], 0.05)
    assert table["note"]["b"] == ""


def test_a_small_table_that_separates_completely_is_still_profiled():
    X, y = load_iris(return_X_y=True)
    rows = np.random.default_rng(1).permutation(150)[:145]
    table = fit(X[rows], y[rows]).summary()
    assert table["p_value"].notna().all() and "separating" in set(table["note"])
