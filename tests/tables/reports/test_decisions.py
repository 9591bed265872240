"""The positive class, the threshold, `evaluate` and `reasons`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.model_selection import cross_val_score

import minilearn as ml
from tests.tables.frames import mixed

X, y = mixed(400)
X_new, y_new = mixed(300, seed=1)
WEIGHTS = np.random.default_rng(0).integers(4, size=len(y_new))


def fitted(**settings):
    return ml.LogisticClassifier(**settings).fit(X, y)


def probability_of(label, classifier):
    return classifier.predict_proba(X_new)[:, classifier.classes_.tolist().index(label)]


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss"])
def test_scikit_learns_scores_do_not_depend_on_the_positive_class(scoring):
    a, b = (
        cross_val_score(ml.LogisticClassifier(positive=label), X, y, scoring=scoring, cv=3)
        for label in "ab"
    )
    assert a == pytest.approx(b, abs=1e-12)
    assert (a > (0.65 if scoring == "roc_auc" else -np.log(2))).all()


def test_the_positive_class_turns_only_what_people_read():
    a, b = fitted(positive="a"), fitted()
    assert a.classes_.tolist() == ["a", "b"]
    assert a.coef_ == pytest.approx(b.coef_)
    assert a.explain(X_new).sum(axis=1).to_numpy() == pytest.approx(-b.decision_function(X_new))
    assert a.effect("age")["effect"].to_numpy() == pytest.approx(-b.effect("age")["effect"])


def test_the_last_class_of_an_ordered_label_is_positive(tmp_path):
    order = pd.CategoricalDtype(["control", "case"], ordered=True)
    labels = y.map({"a": "control", "b": "case"}).astype(order)
    ml.save(ml.LogisticClassifier(monotone={"age": +1}).fit(X, labels), tmp_path / "model")
    classifier = ml.load(tmp_path / "model")
    assert classifier.classes_.tolist() == ["case", "control"]  # as scikit-learn's scorers sort
    assert classifier.evaluate(X, labels).positive == "case"
    assert classifier.summary()["coef"]["age"] > 0.05


@pytest.mark.parametrize("positive", ["a", "b"])
def test_every_decision_follows_the_threshold(positive, tmp_path):
    ml.save(fitted(positive=positive, threshold=0.3), tmp_path / "model")
    classifier = ml.load(tmp_path / "model")
    p, true = probability_of(positive, classifier), y_new == positive
    predicted, weighted = classifier.predict(X_new), {"sample_weight": WEIGHTS}
    assert ((predicted == positive) == (p > 0.3)).all()

    report = classifier.evaluate(X_new, y_new, WEIGHTS)
    share = np.average(true, weights=WEIGHTS)
    assert (report.confusion == metrics.confusion_matrix(y_new, predicted, **weighted)).all(
        axis=None
    )
    by_class = metrics.precision_recall_fscore_support(y_new, predicted, average=None, **weighted)
    assert report.by_class[["precision", "recall"]].T.to_numpy() == pytest.approx(
        np.array(by_class[:2])
    )
    assert report.by_class["base_rate"][positive] == pytest.approx(share)
    assert report.scores["model"].to_dict() == pytest.approx(
        {
            "accuracy": classifier.score(X_new, y_new, WEIGHTS),
            "log_loss": metrics.log_loss(true, p, **weighted),
            "roc_auc": metrics.roc_auc_score(true, p, **weighted),
            "average_precision": metrics.average_precision_score(true, p, **weighted),
        }
    )
    # Either class has a share above 0.3, so knowing only that, every row is flagged.
    assert report.scores["base_rate"][["accuracy", "average_precision"]].tolist() == pytest.approx(
        [share] * 2
    )
    assert f"positive class is {positive!r}, predicted above a probability of 0.3" in repr(report)
    f1 = metrics.f1_score(true, p > 0.3)
    assert classifier.scores_on(X_new, y_new)("f1") == pytest.approx(f1)


def test_metrics_during_training_follow_it_too():
    stopping = ml.EarlyStopping("val_recall")
    classifier = ml.LogisticClassifier(
        positive="a", threshold=0.3, metrics=["recall"], callbacks=[stopping]
    )
    history = classifier.fit(X, y, validation=(X_new, y_new)).history_
    recall = metrics.recall_score(y_new, classifier.predict(X_new), pos_label="a")
    assert history[stopping.best_epoch - 1 if history.restored_epoch else -1][
        "val_recall"
    ] == pytest.approx(recall)


@pytest.mark.parametrize("positive", ["a", "b"])
@pytest.mark.parametrize("costs", [(1, 5), (3, 1), (1, 1000), (1000, 1)])
def test_no_threshold_is_cheaper_than_the_chosen_one(positive, costs):
    classifier = fitted(positive=positive)
    p, true = probability_of(positive, classifier), (y_new == positive).to_numpy()

    def cost(flagged):
        return WEIGHTS @ (costs[0] * (flagged & ~true) + costs[1] * (~flagged & true))

    assert classifier.choose_threshold(X_new, y_new, *costs, WEIGHTS) == classifier.threshold
    assert cost(classifier.predict(X_new) == positive) == min(cost(p > t) for t in [0, *p])


def test_the_costs_own_ratio_settles_a_tie():
    classifier, far_apart = fitted(), X_new[:2].assign(age=[-20, 120])
    assert classifier.choose_threshold(far_apart, ["a", "b"], 1, 3) == 0.25


def test_on_dask_the_threshold_and_the_reasons_are_the_same():
    classifier = fitted(positive="a")
    lazy_X, lazy_y = (dd.from_pandas(data, npartitions=3) for data in (X_new, y_new))
    threshold = classifier.choose_threshold(X_new, y_new, 1, 2)
    assert classifier.choose_threshold(lazy_X, lazy_y, 1, 2) == pytest.approx(threshold)
    found, expected = classifier.reasons(lazy_X).compute(), classifier.reasons(X_new)
    assert found["column_1"].fillna("").tolist() == expected["column_1"].fillna("").tolist()
    pd.testing.assert_frame_equal(found.filter(like="effect"), expected.filter(like="effect"))


def test_bad_settings_are_named_and_change_nothing():
    with pytest.raises(ValueError, match="positive is 'yes', but the classes are 'a', 'b'"):
        fitted(positive="yes")
    with pytest.raises(ValueError, match="threshold must be a probability"):
        fitted(threshold=30)
    for name, value in {"threshold": 0.3, "positive": "a"}.items():
        with pytest.raises(ValueError, match=f"{name} needs two classes"):
            ml.LogisticClassifier(**{name: value}).fit(*mixed(classes=3))
    classifier = fitted(threshold=0.4)
    with pytest.raises(ValueError, match="Both costs must be above 0"):
        classifier.choose_threshold(X, y, false_positive=0)
    with pytest.raises(ValueError, match="hold one class"):
        classifier.choose_threshold(X, y, sample_weight=y == "a")
    assert classifier.threshold == 0.4


def test_three_classes_are_evaluated_each_against_the_rest():
    X, y = mixed(classes=3)
    classifier = ml.LogisticClassifier().fit(X, y)
    report = classifier.evaluate(X, y)
    area = metrics.average_precision_score(pd.get_dummies(y), classifier.predict_proba(X))
    assert report.scores["model"]["average_precision"] == pytest.approx(area)
    recall = metrics.recall_score(y, classifier.predict(X), average=None)
    assert report.by_class["recall"].to_numpy() == pytest.approx(recall)


def test_reasons_of_a_line_are_its_slopes_times_the_distances_from_the_means():
    numbers = X[["age", "member"]]
    classifier = ml.LogisticClassifier(positive="a").fit(numbers, y)
    age, member = -classifier.coef_[0] * ([20, 1] - numbers.mean())
    rows = pd.DataFrame({"member": [True, True, False], "age": ["20", "60", "60"]}, [7, 7, 3])
    found = classifier.reasons(rows)
    assert found.index.tolist() == [7, 7, 3]
    assert found.iloc[0].tolist() == [
        "a",
        "age",
        "20",
        pytest.approx(age),
        "member",
        True,
        pytest.approx(member),
    ]
    assert found.iloc[1, 1:4].tolist() == ["member", True, pytest.approx(member)]
    assert found.iloc[1, 4:].isna().all() and found.iloc[2, 1:].isna().all()
    assert list(classifier.reasons({"age": 20, "member": True}, top=1)) == [
        "class",
        "column_1",
        "value_1",
        "effect_1",
    ]


def test_a_pair_is_a_reason_with_two_values():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
    classifier = ml.LogisticClassifier(interactions=[("a", "b")]).fit(X, X["a"] * X["b"] > 0)
    found = classifier.reasons({"b": -1, "a": -2}).iloc[0]
    assert (found["column_1"], found["value_1"]) == (("a", "b"), (-2, -1))


def test_with_three_classes_reasons_are_for_the_predicted_one():
    X, y = mixed(600, classes=3)
    classifier, rows = ml.LogisticClassifier().fit(X, y), X[:2].assign(age=[0, 80])
    found = classifier.reasons(rows, top=1)
    assert found[["class", "column_1", "value_1"]].to_numpy().tolist() == [
        ["a", "age", 0],
        ["c", "age", 80],
    ]
