import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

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
    assert has_line(f1, history["val_f1"])
    scores, paths = ml.plots.plot_parameters(record)
    assert scores.get_ylabel() == "accuracy"
    assert has_line(scores, 1 - history["loss"])
    assert labels(paths) == [*AWKWARD, "0.bias"]
    _, own = plt.subplots()
    assert ml.plots.plot_decision_boundary(model, X[AWKWARD[::-1]], y, ax=own) is own
    boundary = next(c for c in own.collections if getattr(c, "filled", None) is False)
    assert model(boundary.get_paths()[0].vertices) == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("curves", [False, True])
def test_plots_of_a_classifier(classes, curves):
    X, y = mixed(400, classes=classes)
    X = X.rename(columns={"age": AWKWARD[1]}).replace("nurse", AWKWARD[1])
    classifier = ml.LogisticClassifier(curves=curves).fit(X, y)
    axes = ml.plots.plot_effects(classifier)
    assert len(axes) == 5
    effect = classifier.effect(AWKWARD[1]).query("`class` == 'b'")
    assert has_line(axes[0], effect["effect"])
    area = roc_auc_score(y == classifier.classes_[-1], classifier.predict_proba(X)[:, -1])
    assert labels(ml.plots.plot_roc(classifier, X, y))[-1].endswith(f"AUC {area:.3f}")
    predicted, observed = ml.plots.plot_calibration(classifier, X, y).lines[-1].get_data()
    assert predicted.mean() == pytest.approx(observed.mean(), abs=0.01)
    assert len(ml.plots.plot_coefficients(classifier, top=3).get_yticklabels()) == 3


def test_a_module_in_place_of_a_classifier_is_named():
    with pytest.raises(TypeError, match="LogisticClassifier"):
        ml.plots.plot_roc(logistic(3), *noisy_rows())


def test_a_far_outlier_does_not_stretch_its_coefficient():
    X, y = noisy_rows(2000, 2)
    X[np.argmax(y), 0] = 1e9
    ax = ml.plots.plot_coefficients(ml.LogisticClassifier().fit(10 * X, y))
    (label,) = (t.get_text() for t in ax.get_yticklabels() if "x0" in t.get_text())
    assert float(label.split("+")[1].rstrip(")")) == pytest.approx(9.1, abs=0.5)
