import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import minilearn as ml
from tests.helpers import logistic, noisy_rows
from tests.tables.frames import mixed

AWKWARD = ["_hidden", r"$\nonsense$ in $"]


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()  # fails if a label was taken for mathematics
    plt.close("all")


def labels(ax):
    return [entry.get_text().replace(r"\$", "$") for entry in ax.get_legend().get_texts()]


def has_line(ax, heights):
    return any(np.array_equal(line.get_ydata(), heights) for line in ax.lines)


def test_plots_of_a_fit():
    X, y = noisy_rows(60, 2)
    X, record, model = pd.DataFrame(X, columns=AWKWARD), ml.ParameterHistory(), logistic(2)
    trainer = ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(rng=0), [record], ["f1"])
    history = trainer.fit(X, y, epochs=20, validation=(X[:9], y[:9]))

    _, f1 = ml.plots.plot_history(history)
    assert labels(f1) == ["f1", "val_f1"]
    assert any(np.array_equal(line.get_ydata()[-20:], history["val_f1"]) for line in f1.lines)
    scores, paths = ml.plots.plot_parameters(record)
    assert scores.get_ylabel() == "accuracy"
    assert has_line(scores, 1 - history["loss"])
    assert labels(paths) == [*AWKWARD, "0.bias"]
    _, own = plt.subplots()
    assert ml.plots.plot_decision_boundary(model, X[AWKWARD[::-1]], y, ax=own) is own
    boundary = next(c for c in own.collections if getattr(c, "filled", None) is False)
    assert model(boundary.get_paths()[0].vertices) == pytest.approx(0.5, abs=1e-3)


def ticks(axis):
    return [entry.get_text().replace(r"\$", "$") for entry in axis.get_ticklabels()]


def words(ax):
    """All that is written on the figure, as one line."""
    found = " ".join(entry.get_text() for entry in ax.figure.findobj(plt.Text))
    return " ".join(found.replace(r"\$", "$").split())


@pytest.fixture(scope="module", params=[2, 3])
def fitted(request):
    X, y = mixed(600, classes=request.param)
    X = X.rename(columns={"age": AWKWARD[1]}).replace("nurse", AWKWARD[1]).assign(constant=1)
    positive = "a" if request.param == 2 else None
    return ml.LogisticClassifier(curves=True, positive=positive).fit(X, y), X, y


def test_effects_are_ranked_on_one_scale(fitted):
    classifier = fitted[0]
    axes = ml.plots.plot_effects(classifier, top=3)
    ranked = classifier.columns_.index[np.argsort(-classifier.importances_)]
    titles = [ax.get_title().replace(r"\$", "$").partition(" (SD")[0] for ax in axes]
    assert titles == ranked[:3].tolist()
    assert len({ax.get_ylim() for ax in axes}) == 1
    effect = classifier.effect(AWKWARD[1])
    assert has_line(
        axes[titles.index(AWKWARD[1])], effect[effect["class"] == effect["class"][0]]["effect"]
    )
    assert ticks(axes[titles.index("member")].xaxis) == ["0", "1"]


@pytest.mark.parametrize("name", ["effects", "importances", "coefficients"])
def test_no_column_is_left_out_in_silence(fitted, name):
    classifier, X, _ = fitted
    ax = np.ravel(getattr(ml.plots, f"plot_{name}")(classifier, top=2))[0]
    assert [column for column in X if column not in words(ax)] == []


def test_effects_fill_the_axes_that_they_are_given(fitted):
    _, axes = plt.subplots(1, 2)
    assert ml.plots.plot_effects(fitted[0], ax=axes).tolist() == axes.tolist()
    assert "joined" in words(axes[0])


def test_ordered_levels_stay_in_order_and_many_are_counted():
    rng, doses = np.random.default_rng(0), ["placebo", "low", "high"]
    dose = pd.Categorical(rng.choice(doses, 900, p=[0.2, 0.3, 0.5]), doses, ordered=True)
    X = pd.DataFrame({"dose": dose, "site": [f"site {k % 30}" for k in range(900)]})
    classifier = ml.LogisticClassifier().fit(X, rng.random(900) < 0.5)
    of_dose, of_site = ml.plots.plot_effects(classifier, ["dose", "site"])
    assert ticks(of_dose.xaxis) == doses
    assert of_site.get_xlabel() == "the 20 largest of 30 levels"


def test_a_pair_is_a_heat_map_of_its_effect():
    X, y = mixed()
    classifier = ml.LogisticClassifier(interactions=[("age", "job")]).fit(X, y)
    ax, effect = (
        ml.plots.plot_effects(classifier, ("job", "age")),
        classifier.effect(("age", "job")),
    )
    nurses = effect[effect["second_value"] == "nurse"]["effect"].tolist()
    assert ax.collections[0].get_array()[:, ticks(ax.xaxis).index("nurse")].tolist() == nurses
    assert "age \u00d7 job" in words(ml.plots.plot_effects(classifier, top=1))
    explained = ml.plots.plot_explanation(classifier, {**X.iloc[0], "age": 30, "job": None})
    assert "age \u00d7 job = 30, (missing)" in ticks(explained.yaxis)


def test_coefficients_are_the_summarys_for_a_standard_deviation():
    X, y = mixed()
    classifier = ml.LogisticClassifier(positive="a").fit(X[["age", "member"]], y)
    ax, coef = ml.plots.plot_coefficients(classifier), classifier.summary()["coef"]
    assert ticks(ax.yaxis) == ["member", f"age (+{X['age'].std(ddof=0):.3g})"]
    expected = [coef["member"], coef["age"] * X["age"].std(ddof=0)]
    assert ax.lines[-1].get_xdata() == pytest.approx(expected)
    assert ax.get_xlabel() == "log-odds of a"


def test_without_tests_the_models_own_coefficients_are_drawn():
    X, y = mixed()
    classifier = ml.LogisticClassifier(l1=0.001).fit(X[["member"]], y)
    ax = ml.plots.plot_coefficients(classifier)
    assert ax.lines[-1].get_xdata() == pytest.approx(classifier.coef_[0])
    assert "untested" in ax.get_xlabel()


def test_an_explanation_ends_at_the_rows_log_odds(fitted):
    classifier, X, _ = fitted
    ax = ml.plots.plot_explanation(classifier, X.iloc[3], top=2)
    p = classifier.predict_proba(X[3:4])[0]
    p = p if len(p) == 2 else np.sort(p)[::-1]
    last = ax.patches[-1]
    assert last.get_x() + last.get_width() == pytest.approx(np.log(p[0] / p[1]))
    assert ticks(ax.yaxis)[2] == "3 smaller, together"
    with pytest.raises(ValueError, match="one row, not 600"):
        ml.plots.plot_explanation(classifier, X)


def test_performance_is_that_of_the_positive_class(fitted):
    classifier, X, y = fitted
    true, p = y == "a", classifier.predict_proba(X)[:, 0]
    roc, precision = ml.plots.plot_roc(*fitted), ml.plots.plot_precision_recall(*fitted)
    assert labels(roc)[0] == f"a: AUC {roc_auc_score(true, p):.3f}"
    assert labels(precision)[0] == f"a: average precision {average_precision_score(true, p):.3f}"
    areas = [np.trapezoid(*line.get_data()[::-1]) for line in roc.lines]
    assert pytest.approx(roc_auc_score(true, p)) in areas
    if len(classifier.classes_) == 2:
        recall = np.mean(p[true] > 0.5)
        assert roc.collections[0].get_offsets().tolist() == [[np.mean(p[~true] > 0.5), recall]]
        assert precision.collections[0].get_offsets().tolist() == [[recall, true[p > 0.5].mean()]]
    predicted, observed = ml.plots.plot_calibration(*fitted).lines[1].get_data()
    assert (predicted.mean(), observed.mean()) == pytest.approx((p.mean(), true.mean()))


def test_calibration_zooms_to_a_rare_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1))
    y = X[:, 0] / 2 + rng.logistic(size=3000) > 3.5
    ax = ml.plots.plot_calibration(ml.LogisticClassifier().fit(X, y), X, y)
    assert ax.get_xlim() == ax.get_ylim() and ax.get_xlim()[1] < 0.15


def test_modules_have_curves_too_but_scores_have_no_calibration():
    (X, y), model = noisy_rows(), logistic(3)
    for own in (model, model[0]):
        assert labels(ml.plots.plot_roc(own, X, y)) == [
            f"class 1: AUC {roc_auc_score(y, own(X)):.3f}"
        ]
    assert len(ml.plots.plot_calibration(model, X, y, bins=4).lines[1].get_xdata()) == 4
    with pytest.raises(ValueError, match="calibration needs probabilities"):
        ml.plots.plot_calibration(model[0], X, y)
    with pytest.raises(TypeError, match="LogisticClassifier"):
        ml.plots.plot_effects(model)


def test_a_far_outlier_does_not_stretch_its_coefficient():
    X, y = noisy_rows(2000, 2)
    X[np.argmax(y), 0] = 1e9
    ax = ml.plots.plot_coefficients(ml.LogisticClassifier().fit(10 * X, y))
    (label,) = (t.get_text() for t in ax.get_yticklabels() if "x0" in t.get_text())
    assert float(label.split("+")[1].rstrip(")")) == pytest.approx(10, abs=0.5)


def test_coefficients_count_the_rows_that_the_summary_leaves_out():
    X, y = noisy_rows(400, 2)
    X[:30, 0] = np.nan
    ax = ml.plots.plot_coefficients(ml.LogisticClassifier().fit(X, y))
    assert "Rows left out for missing values: 30." in words(ax)


def test_curves_rank_probabilities_that_round_to_one():
    model, X, y = logistic(1, weight=1.0), [[38.0], [39], [40], [41]], [0, 0, 1, 1]
    assert labels(ml.plots.plot_roc(model, X, y)) == ["class 1: AUC 1.000"]
    assert labels(ml.plots.plot_precision_recall(model, X, y)) == [
        "class 1: average precision 1.000"
    ]


@pytest.mark.parametrize(("l1", "estimates"), [(0, "unshrunk"), (0.01, "shrunk")])
def test_the_note_says_which_estimates_the_intervals_are_of(l1, estimates):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1))
    classifier = ml.LogisticClassifier(l1=l1).fit(X, X[:, 0] + rng.logistic(size=200) > 0)
    notes = " ".join(text.get_text() for text in ml.plots.plot_effects(classifier).texts)
    assert f"of the {estimates} estimates" in " ".join(notes.split())
