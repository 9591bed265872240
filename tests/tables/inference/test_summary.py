"""The summary's estimates, errors and tests, against independent calculations."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from scipy import optimize, stats
from scipy.special import log_softmax

import minilearn as ml
from minilearn.solvers import Plan
from tests.helpers import BASE_WEIGHTS, BASE_X, BASE_Y, noisy_rows
from tests.tables.frames import mixed
from tests.tables.inference.simulated import fit

BASE = pd.DataFrame({"x": BASE_X[:, 0]})
NUMBERS = ["coef", "std_err", "p_value"]


def complete(n=300, classes=2):
    """A mixed table without gaps, and its design matrix."""
    X, y = mixed(n, classes=classes)
    X = X.fillna({"income": 20_000, "job": "clerk"})
    design = {
        "intercept": 1.0,
        "age": X["age"],
        "income": X["income"],
        "job=nurse": X["job"] == "nurse",
        "job=pilot": X["job"] == "pilot",
        "member": X["member"],
        "joined": (X["joined"] - pd.Timestamp(0)).dt.days,
    }
    return X, y, pd.DataFrame(design).astype(float)


def assert_same(found, expected, rel=1e-5):
    assert list(found.index) == list(expected.index)
    expected = pytest.approx(expected[NUMBERS].to_numpy(), rel=rel, abs=1e-7, nan_ok=True)
    assert found[NUMBERS].to_numpy() == expected


@pytest.mark.parametrize(("classes", "n"), [(2, 300), (3, 300), (2, 40_000)])
def test_without_a_penalty_it_is_statsmodels(classes, n):
    X, y, design = complete(n, classes)
    expected = sm.MNLogit(y, design).fit(disp=0, tol=1e-12)
    classifier = fit(X, y, l2=0)
    summary = classifier.summary(alpha=0.1)
    assert list(summary.index.get_level_values("term")) == list(design) * (classes - 1)
    pairs = {"coef": "params", "model_coef": "params", "std_err": "bse", "p_value": "pvalues"}
    for ours, theirs in pairs.items():
        values = getattr(expected, theirs).to_numpy().T.ravel()
        assert summary[ours].to_numpy() == pytest.approx(values, rel=1e-6, abs=1e-30)
    limits = expected.conf_int(0.1).to_numpy()
    assert summary[["ci_low", "ci_high"]].to_numpy() == pytest.approx(limits)
    assert summary[["odds_low", "odds_high"]].to_numpy() == pytest.approx(np.exp(limits))
    assert classifier.predict_proba(X) == pytest.approx(expected.predict())

    attrs = summary.attrs
    assert [attrs["log_likelihood"], attrs["aic"]] == pytest.approx([expected.llf, expected.aic])
    counts = y.value_counts().to_dict()
    assert [attrs["rows"], attrs["events"]] == [n, counts if classes > 2 else counts["b"]]
    assert f"{n:,} rows" in repr(summary) and f"AIC {expected.aic:,.2f}" in repr(summary)
    assert "90% Wald" in repr(summary) and not attrs["approximate"]

    is_job = np.tile(design.columns.str.startswith("job"), classes - 1)
    jobs, covariance = (
        expected.params.to_numpy().T.ravel()[is_job],
        expected.cov_params().to_numpy(),
    )
    chi2 = jobs @ np.linalg.solve(covariance[is_job][:, is_job], jobs)
    row = classifier.summary(by="column").loc["job"]
    assert row.iloc[:3].tolist() == pytest.approx([chi2, len(jobs), stats.chi2.sf(chi2, len(jobs))])


def firth_by_hand(X, y, classes):
    """Estimates, errors and log-likelihood, by a general optimizer on the penalised likelihood."""
    ones = np.column_stack([np.ones(len(y)), X])

    def measure(beta):
        log_p = log_softmax(
            ones @ np.pad(beta.reshape(classes - 1, -1), [(1, 0), (0, 0)]).T, axis=1
        )
        p = np.exp(log_p[:, 1:])
        h = p[:, :, None] * (np.eye(classes - 1) - p[:, None, :])
        information = np.einsum("nab,ni,nj->aibj", h, ones, ones).reshape(len(beta), -1)
        return log_p[np.arange(len(y)), y].sum(), information

    def loss(beta):
        log_likelihood, information = measure(beta)
        return -log_likelihood - np.linalg.slogdet(information)[1] / 2

    start = np.zeros(ones.shape[1] * (classes - 1))
    beta = optimize.minimize(loss, start, jac="3-point", tol=1e-9).x
    log_likelihood, information = measure(beta)
    return beta, np.sqrt(np.linalg.inv(information).diagonal()), log_likelihood


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("is_separated", [False, True])
def test_the_estimate_is_firths_whatever_the_penalty(classes, is_separated):
    X, y = noisy_rows(60, 2, classes=classes)
    y = np.digitize(X[:, 0], [0, 0.7][: classes - 1]) if is_separated else y.astype(int)
    beta, errors, log_likelihood = firth_by_hand(X, y, classes)
    for l2, form in (("auto", np.array), (1e-9, np.array), (10, scipy.sparse.csr_array)):
        classifier = fit(form(X), y, l2=l2)
        summary = classifier.summary()
        assert summary["coef"].to_numpy() == pytest.approx(beta, rel=2e-3, abs=1e-4)
        assert summary["std_err"].to_numpy() == pytest.approx(errors, rel=2e-3)
        assert summary.attrs["log_likelihood"] == pytest.approx(log_likelihood, abs=1e-3)
        assert (summary["note"] == "separating").any() == is_separated
        used = np.column_stack([classifier.intercept_, classifier.coef_])[-(classes - 1) :]
        assert summary["model_coef"].to_numpy() == pytest.approx(used.ravel())


def test_a_large_table_names_its_separated_level_and_no_other():
    X, y = noisy_rows(8000, 60)
    X[:, :2] = 0
    X[np.flatnonzero(y)[:12], 0] = 1
    X[[*np.flatnonzero(y)[20:31], y.argmin()], 1] = 1
    notes = fit(X, y).summary()["note"]
    assert notes[notes != ""].to_dict() == {"x0": "separating"}


@pytest.mark.parametrize("kind", ["even", "rare", "near-copy", "outliers"])
def test_many_rows_agree_with_maximum_likelihood(kind):
    """A sample gives the Hessian, unless a few rows decide it."""
    X, y = noisy_rows(120_000, 13)
    few = np.arange(len(y)) % 4000 == 7
    odd = {"rare": few, "near-copy": X[:, 2] + few, "outliers": X[:, 3] + 40 * few}
    X[:, 3] = odd.get(kind, X[:, 3])
    summary = fit(X, y).summary()
    expected = sm.Logit(y, sm.add_constant(X)).fit(summary["coef"].to_numpy(), disp=0)
    assert summary["std_err"].to_numpy() == pytest.approx(expected.bse, rel=0.03)
    assert np.abs((summary["coef"] - expected.params) / expected.bse).max() < 0.2


def test_whole_weights_are_repeated_rows_unless_declared():
    row = fit(BASE, BASE_Y, BASE_WEIGHTS, l2=0).summary().loc["x"]
    assert [row["coef"], row["std_err"]] == pytest.approx([1.23254, 0.72172], abs=1e-5)
    X, y = mixed(150)
    counts, clusters = np.arange(150) % 4, np.arange(150) // 3
    rows = np.repeat(np.arange(150), counts)
    weighted = fit(X, y, counts, clusters, "counts").summary()
    repeated = fit(X.iloc[rows], y.iloc[rows], None, clusters[rows], "counts").summary()
    assert_same(weighted, repeated, 1e-4)
    assert weighted.attrs["rows"] == len(X.iloc[rows].dropna())
    declared = fit(X, y, 1000 * counts, weight_kind="sampling").summary()
    assert_same(declared, fit(X, y, counts / 7).summary())


def test_clustered_errors_for_several_classes():
    X, y = noisy_rows(300, 2, classes=3)
    clusters, model = np.arange(300) % 37, sm.MNLogit(y, sm.add_constant(X))
    beta = model.fit(disp=0, tol=1e-12).params.T.ravel()
    scores = pd.DataFrame(model.score_obs(beta)).groupby(clusters).sum().to_numpy()
    influences = scores @ np.linalg.inv(model.hessian(beta))
    expected = np.sqrt((influences**2).sum(axis=0) * 37 / 36 * 299 / 294)
    found = fit(X, y, None, [f"ward {c}" for c in clusters], l2=0).summary()
    assert found["std_err"].to_numpy() == pytest.approx(expected)


def test_few_clusters_get_students_t_and_a_contrast_of_two_gets_no_test():
    sites = np.repeat(np.arange(6), 20)
    y = np.arange(120) % 20 < np.array([4, 8, 12, 16, 12, 8])[sites]
    # Both arms have the same p (1 - p), so the six sites count alike.
    row = fit(pd.DataFrame({"arm": sites // 3}), y, None, sites, l2=0).summary().loc["arm"]
    # The residuals of six sites about two means show 4/6 of their variance.
    error = row["std_err"] * np.sqrt(6 / 4 / (6 / 5 * 119 / 118))
    assert row["p_value"] == pytest.approx(2 * stats.t.sf(abs(row["coef"]) / error, 5))
    assert row["ci_high"] == pytest.approx(row["coef"] + stats.t.isf(0.025, 5) * error)
    assert "t with 5.0 degrees of freedom, interval and test widened by 11%" in row["note"]
    classifier = fit(pd.DataFrame({"site": pd.Categorical(sites)}), y, None, sites)
    for table in (classifier.summary(), classifier.summary(by="column")):
        assert table["p_value"].isna().all() and table["note"].str.contains("too few").all()


@pytest.mark.parametrize("classes", [2, 3])
def test_terms_of_whole_clusters_are_widened_by_their_leverage(classes):
    rng, sites = np.random.default_rng(0), np.repeat(np.arange(12), 30)
    of_sites, y = rng.normal(size=(12, 4)), np.tile(np.arange(30) % classes, 12)
    X = pd.DataFrame(of_sites[sites]).add_prefix("site").assign(row=np.cos(np.arange(360) // 6))
    classifier = fit(X, np.where(rng.random(360) < 0.02, y[::-1], y), None, sites, l2=0)
    table = classifier.summary().reset_index().set_index("term").tail(6)
    df = table["note"].str.extract(r"t with ([\d.]+)")[0].astype(float)
    widening = (table["ci_high"] - table["coef"]) / table["std_err"] / stats.t.isf(0.025, df)
    # As in a linear regression of the sites' means.
    design = np.column_stack([of_sites, np.ones(12)])
    weights = (solution := np.linalg.pinv(design))[:4] ** 2
    kept = weights @ (1 - np.diag(design @ solution)) / weights.sum(axis=1)
    correction = 12 / 11 * 359 / (360 - 6 * (classes - 1))
    assert widening.iloc[1:5].to_numpy() == pytest.approx((kept * correction) ** -0.5, rel=0.03)
    assert widening["row"] < 1.05
    if classes == 2:
        joint = classifier.summary(by="column")["p_value"]
        assert joint.to_numpy() == pytest.approx(table["p_value"].iloc[1:].to_numpy())


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        ([7] * 8, "all rows in one cluster"),
        ([1, 1, 2, 2, 3, None, 4, 4], "clusters is missing in row 5"),
        (np.arange(16).reshape(8, 2), "one label for each row"),
    ],
)
def test_bad_clusters(clusters, message):
    classifier = ml.LogisticClassifier()
    with pytest.raises(ValueError, match=message):
        classifier.fit(BASE, BASE_Y, clusters=clusters)
    assert not hasattr(classifier, "coef_")


@pytest.mark.parametrize("kind", ["number", "text", "far code", "not at random", "everywhere"])
def test_gaps_in_a_strong_confounder_bias_nothing(kind):
    rng, n = np.random.default_rng(0), 40_000
    null, other, noise = rng.normal(size=(3, n))
    real = (null + other) / 2 + noise / 2**0.5
    real = np.digitize(real, [-0.5, 0.5]) if kind == "text" else real
    y = 2 * real + other + rng.logistic(size=n) > 0
    X = pd.DataFrame({"real": real, "null": null, "other": other})
    if kind == "text":
        X["real"] = np.array(["low", "middle", "high"])[real]
    hidden = null + rng.logistic(size=n) > 1 if kind == "not at random" else rng.random(n) < 0.3
    X["real"] = X["real"].mask(hidden, -999 if kind == "far code" else np.nan)
    if kind == "everywhere":
        X[["null", "other"]] = X[["null", "other"]].mask(rng.random((n, 2)) < 0.3)
    summary = fit(X, y).summary()
    assert abs(summary["z"]["null"]) < 3
    assert abs(summary["coef"]["other"] - 1) < 3 * summary["std_err"]["other"]
    assert summary.attrs["rows"] == len(X[~hidden].dropna()) == n - summary.attrs["left_out"]


def test_hundreds_of_unpenalised_levels_have_errors_but_no_joint_test():
    rng, town = np.random.default_rng(0), np.arange(6000) % 300
    X = pd.DataFrame({"x": rng.normal(size=6000), "town": pd.Categorical(town)})
    y = X["x"] / 2 + rng.logistic(size=6000) > 0
    classifier = fit(X, y, l2=0)
    design = np.column_stack([np.ones(6000), classifier.encoder_.transform(X)])
    p = classifier.predict_proba(X)[:, 1]
    expected = np.sqrt(np.linalg.inv(design.T * p * (1 - p) @ design).diagonal())
    assert classifier.summary()["std_err"].to_numpy() == pytest.approx(expected)
    assert "so many terms" in classifier.summary(by="column")["note"]["town"]


def test_the_reference_and_the_positive_class_turn_the_table():
    X, y, _ = complete()
    usual = fit(X, y).summary()
    turned = fit(X, y, positive="a").summary()
    assert_same(turned, usual.assign(coef=-usual["coef"]))
    assert turned["model_coef"].to_numpy() == pytest.approx(-usual["model_coef"])
    assert [turned.attrs["positive_class"], turned.attrs["events"]] == ["a", (y == "a").sum()]
    classifier = fit(X, y, reference={"job": "pilot"})
    clerk, pilot = classifier.summary().loc["job=clerk"], usual.loc["job=pilot"]
    assert [-clerk["coef"], clerk["std_err"]] == pytest.approx([pilot["coef"], pilot["std_err"]])
    tests = [c.summary(by="column")["chi2"].to_numpy() for c in (classifier, fit(X, y))]
    assert tests[0] == pytest.approx(tests[1], rel=1e-5)


@pytest.mark.filterwarnings("ignore:Redundant terms")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l2", [0, "auto"])
def test_redundant_terms_name_their_sources_and_change_nothing(l2, classes):
    X, y = noisy_rows(200, 2, classes=classes)
    X = pd.DataFrame(X, columns=["celsius", "b"])
    more = X.assign(fahrenheit=1.8 * X["celsius"] + 32, total=X["celsius"] + X["b"])
    summary = fit(more, y, l2=l2).summary()
    terms = summary.index.get_level_values("term")
    assert_same(summary[summary["note"] == ""], fit(X, y, l2=l2).summary(), 1e-4)
    assert set(summary["note"][terms == "fahrenheit"]) == {"redundant: a copy of 'celsius'"}
    assert set(summary["note"][terms == "total"]) == {"redundant: a combination of 'celsius', 'b'"}
    assert not summary["model_coef"][terms == "fahrenheit"].any()


def test_merging_copies_keeps_the_predictions():
    """Under a ridge, two copies act as one column that is penalised half as much."""
    X, y = noisy_rows(200, 1)
    twice = np.hstack([X, 5 - 3 * X])
    expected = fit(X, y, l2=0.05).decision_function(X)
    assert fit(twice, y, l2=0.1).decision_function(twice) == pytest.approx(expected, abs=1e-6)


def test_maximum_likelihood_has_no_test_of_a_separating_term():
    with pytest.warns(UserWarning, match="Separating terms: 'g'"):
        classifier = fit(pd.DataFrame({"g": [0] * 4 + [1] * 4}), [0, 1, 0, 1, 1, 1, 1, 1], l2=0)
    summary = classifier.summary()
    assert summary["note"].tolist() == ["", "separating"] and np.isnan(summary["p_value"]["g"])
    assert summary["std_err"]["intercept"] == pytest.approx(1, abs=1e-3)


def shaped(seed, n=400, classes=2, levels=30):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 2)), columns=["wave", "flat"])
    town, street = rng.integers(levels, size=(2, n))
    z = np.outer(2 * np.sin(2 * X["wave"]) + 1.5 * np.sin(town), range(classes))
    X = X.assign(town=pd.Categorical(town), street=pd.Categorical(street))
    return X, (z + rng.gumbel(size=z.shape)).argmax(axis=1)


@pytest.mark.parametrize(("n", "classes", "levels"), [(400, 3, 30), (3000, 2, 220)])
def test_curves_and_many_levels_get_one_joint_row(n, classes, levels):
    classifier = fit(*shaped(0, n, classes, levels), curves=True)
    summary = classifier.summary().tail(4).reset_index().set_index("term")
    assert summary[["coef", "std_err", "model_coef"]].isna().all(axis=None)
    assert summary["note"]["flat"].startswith("curve")
    assert summary["note"]["town"].startswith("random effect of")
    for p in (summary["p_value"], classifier.summary(by="column")["p_value"]):
        assert p[["wave", "town"]].max() < 1e-4 and p[["flat", "street"]].min() > 0.001


def test_stopping_early_where_hessians_are_expensive_changes_little():
    X, y = shaped(0, 4000, levels=300)
    X = X.assign(rare=y * (np.arange(4000) < 20), slope=y + 3 * np.cos(np.arange(4000)))
    kept = fit(X, y, l2=1).summary()
    with Plan.override(has_cheap_hessian=True):
        exact = fit(X, y, l2=1).summary()
    assert ((kept["coef"] - exact["coef"]) / exact["std_err"]).abs().max() < 0.05
    assert (kept["std_err"] / exact["std_err"] - 1).abs().max() < 0.03
    assert kept["note"]["rare"] == exact["note"]["rare"] == "separating"


def test_a_far_row_that_has_an_indicator_to_itself_gets_firths_estimate():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=199), 12)
    X = pd.DataFrame({"x": x, "last": np.arange(200) == 199})
    y = 4 * x + rng.logistic(size=200) > 0
    table = fit(X, y).summary()
    # Half a row is added to each class, so that row has the log-odds log(3).
    assert table["coef"] @ [1, 12, 1] == pytest.approx(np.log(3), abs=1e-4)
    assert table["std_err"]["last"] < 20 and table["note"]["last"] == "separating"


def test_every_separating_term_of_a_large_table_is_noted():
    rng, rows = np.random.default_rng(2), np.arange(300_000)
    X = pd.DataFrame(rng.normal(size=(len(rows), 8))).assign(a=rows < 8, b=rows // 3 == 3)
    y = ((X[0] - 1 + rng.logistic(size=len(rows)) > 0) | X["b"]) & ~X["a"]
    assert fit(X, y).summary()["note"].tolist() == [""] * 9 + ["separating"] * 2


def test_joint_tests_of_nothing_are_uniform():
    tables = [fit(shaped(seed)[0], np.arange(400) % 2, curves=True).summary() for seed in range(15)]
    p_values = np.ravel([table["p_value"].iloc[1:] for table in tables])
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("shape", "settings", "why"),
    [((60, 40), {}, "more terms than the rows can bear"), ((200, 3), {"l1": 0.02}, "L1 chose")],
)
def test_where_no_test_is_valid_every_row_says_why(shape, settings, why):
    classifier = fit(*noisy_rows(*shape), **settings)
    summary = classifier.summary()
    for table in (summary, classifier.summary(by="column")):
        assert table["p_value"].isna().all() and table["note"].str.contains(why).all()
    assert summary["coef"].isna().all() and why in summary.attrs["heading"]
    assert summary["model_coef"].iloc[1:].to_numpy() == pytest.approx(classifier.coef_[0])


@pytest.mark.filterwarnings("ignore:.*monotone")
def test_pairs_and_bounds():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(3, 1, size=(600, 2)), columns=["a", "b"])
    y = X["a"] - 3 + 2 * (X["a"] - 3) * (X["b"] - 3) + rng.logistic(size=600) > 0
    named = fit(X, y, interactions=[("a", "b")]).summary()
    assert_same(named, fit(X.assign(**{"a:b": X["a"] * X["b"]}), y).summary(), 1e-3)
    searched = fit(X, y, curves=True, interactions="auto").summary().loc["a:b"]
    assert np.isnan(searched["p_value"]) and "found by searching" in searched["note"]
    held = fit(X, y, monotone={"a": -1}).summary().loc["a"]
    assert np.isnan(held["p_value"]) and held["model_coef"] == 0 and "bound" in held["note"]


@pytest.mark.parametrize("classes", [2, 3])
def test_clusters_that_span_partitions_of_dask_data(classes):
    X, y = mixed(classes=classes)
    frame = X.assign(y=y, ward=[f"ward {i % 41}" for i in range(300)], weight=X["age"] / 7)
    here, there = (
        fit(own[list(X)], own["y"], own["weight"], own["ward"]).summary()
        for own in (frame, dd.from_pandas(frame, npartitions=3))
    )
    pd.testing.assert_frame_equal(there, here, rtol=1e-6)


def test_it_is_saved_whole_and_holds_no_rows(tmp_path):
    sizes = []
    for n in (500, 4000):
        X, y = shaped(0, n)
        classifier = fit(X, y, None, np.arange(n) // 2)
        ml.save(classifier, tmp_path / "model")
        for by in ("term", "column"):
            found, expected = (
                c.summary(0.01, by) for c in (ml.load(tmp_path / "model"), classifier)
            )
            assert found.equals(expected) and found.attrs == expected.attrs
        sizes.append((tmp_path / "model").stat().st_size)
    assert sizes[1] < sizes[0] + 2000


@pytest.mark.parametrize("given", [{"alpha": 95}, {"alpha": 0}, {"alpha": "5%"}, {"by": "row"}])
def test_bad_arguments(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} must"):
        fit(BASE, BASE_Y).summary(**given)


def test_a_format_1_file_has_a_note_in_each_row(request):
    classifier = ml.load(
        request.config.rootpath / "tests/saving/format1/classifier-curves.safetensors"
    )
    for by in ("term", "column"):
        assert classifier.summary(by=by)["note"].str.contains("version 0.1.0: shrunk").all()
    assert classifier.summary().attrs["approximate"]
