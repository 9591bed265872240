import datetime
import decimal
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError

import minilearn as ml
from tests.helpers import BASE_X, BASE_Y, Net, flat, logistic, noisy_rows
from tests.tables.frames import mixed

SERVER = """
import pickle, sys, minilearn as ml
while line := sys.stdin.readline().strip():
    model, X = ml.load(line + "/model"), pickle.load(open(line + "/X", "rb"))
    if isinstance(model, ml.Module):
        results = [model(X)]
    else:
        results = [model.predict_proba(X), model.predict(X), model.summary(), model.explain(X)]
    with open(line + "/results", "wb") as file:
        pickle.dump(results, file)
    print(flush=True)
"""


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Saves a model, and returns what it gives once another process has loaded it."""
    folder = tmp_path_factory.mktemp("elsewhere")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:

        def ask(model, X):
            ml.save(model, folder / "model")
            (folder / "X").write_bytes(pickle.dumps(X))
            print(folder, file=server.stdin, flush=True)
            assert server.stdout.readline() == "\n"
            return pickle.loads((folder / "results").read_bytes())

        yield ask


def round_trip(model, folder, into=None):
    ml.save(model, folder / "model")
    return ml.load(folder / "model", into)


@st.composite
def architectures(draw):
    layers, width = [], 3
    for _ in range(draw(st.integers(1, 6))):
        kind = draw(st.sampled_from(["linear", "tied", "nested", "scale", "activation"]))
        if kind == "linear":
            layer = ml.Linear(width, width := draw(st.integers(1, 4)), draw(st.booleans()), rng=1)
            layer.weight.value = np.asfortranarray(layer.weight.value)
            layers.append(layer.freeze() if draw(st.booleans()) else layer)
        elif kind == "tied":
            layers += [ml.Linear(width, width, rng=2)] * 2
        elif kind == "nested" and layers:
            layers = [ml.Sequential(*layers)]
        elif kind == "scale":
            layers.append(ml.Standardize(noisy_rows(9, width)[0]))
        else:
            layers.append(draw(st.sampled_from([ml.Tanh, ml.ReLU, ml.Sigmoid, ml.Softmax]))())
    return ml.Sequential(*layers)


@given(model=architectures())
def test_any_architecture_comes_back_bit_for_bit(elsewhere, tmp_path_factory, model):
    X = noisy_rows(20)[0]
    assert elsewhere(model, X)[0].tobytes() == model(X).tobytes()
    loaded = round_trip(model, tmp_path_factory.mktemp("model"))
    assert repr(loaded) == repr(model)
    assert repr(loaded.named_parameters()) == repr(model.named_parameters())  # ties and freezing


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    names=st.lists(
        st.text(min_size=1).map(str.strip) | st.integers(0, 9), min_size=1, max_size=5, unique=True
    ),
    level=st.text(),
    rows=st.integers(30, 120),
    classes=st.integers(2, 3),
    curves=st.booleans(),
    l2=st.sampled_from([0, 0.1, "auto"]),
)
def test_any_classifier_comes_back_bit_for_bit(elsewhere, names, level, rows, classes, curves, l2):
    X, y = mixed(rows, rows, classes)
    X = X.replace("pilot", "p" + level).iloc[:, : len(names)].set_axis(names, axis=1)
    classifier = ml.LogisticClassifier(l2, curves).fit(X, y)
    p, labels, summary, parts = elsewhere(classifier, X)
    assert p.tobytes() == classifier.predict_proba(X).tobytes()
    assert labels.tolist() == classifier.predict(X).tolist()
    assert summary.equals(classifier.summary()) and repr(summary) == repr(classifier.summary())
    assert parts.equals(classifier.explain(X))


@pytest.mark.parametrize(
    "pair",
    [
        np.array([False, True]),
        np.array([-1, 1], np.int8),
        np.array([0.0, 1.0]),
        np.array(["1", "2"]),
        pd.cut([1, 9], 2),
        pd.to_datetime(["2020-01-01", "2021-01-01"]),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([decimal.Decimal(1), decimal.Decimal(2)]),
    ],
)
def test_labels_keep_their_types(tmp_path, pair):
    classifier = ml.LogisticClassifier().fit(BASE_X, pd.Series(pair[BASE_Y]))
    before, after = classifier.classes_, round_trip(classifier, tmp_path).classes_
    assert (after.dtype, list(after), type(after[0])) == (before.dtype, list(pair), type(before[0]))


def test_a_file_holds_no_rows_and_no_ignored_or_rare_values(tmp_path):
    sizes = []
    for n in (300, 30_000):
        X, y = mixed(n)
        X = X.assign(name=[f"secret{i}" for i in range(n)], same="secret", pin=987654321.0)
        X.loc[:2, "job"] = ["secret spy", "secret agent", "secret poet"]
        loaded = round_trip(ml.LogisticClassifier(curves=True).fit(X, y), tmp_path)
        data = (tmp_path / "model").read_bytes()
        assert b"secret" not in data and np.float64(987654321).tobytes() not in data
        assert loaded.columns_["treatment"]["name"] == "ignored"
        sizes.append(len(data))
    assert sizes[1] < 1.3 * sizes[0]


@pytest.mark.parametrize(
    "names",
    [
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.to_timedelta([-1.5, 2], "D"),
        [datetime.time(8), datetime.time(9, 30)],
        [1.0, np.nan],
        ["a", None],
    ],
)
def test_the_column_names_of_a_pivot_table_travel(tmp_path, names):
    X, y = noisy_rows(60, 2)
    expected = ml.LogisticClassifier().fit(X, y).predict_proba(X)
    frame = pd.DataFrame(X, columns=names)
    ml.save(ml.LogisticClassifier().fit(frame, y), tmp_path / "model")
    loaded = ml.load(tmp_path / "model")
    assert loaded.predict_proba(frame.iloc[:, ::-1]) == pytest.approx(expected)


def test_column_names_travel(tmp_path):
    X = pd.DataFrame(noisy_rows(20, 2)[0], columns=["a", 1])
    ml.Trainer(model := logistic(2), ml.BCELoss(), ml.SGD(1)).fit(X, X["a"] > 0, epochs=2)
    assert np.array_equal(round_trip(model, tmp_path)(X[[1, "a"]]), model(X))


def test_ones_own_module_loads_into_a_fresh_one(tmp_path):
    X = noisy_rows(9, 2)[0]
    model = ml.Sequential(ml.Standardize(X), Net()).freeze("1.gain")
    model.set_parameters({"1.gain": 3.0})
    with pytest.raises(ValueError, match="'Net'.*into=model"):
        round_trip(model, tmp_path)
    with pytest.raises(TypeError, match="into must be an instance"):
        ml.load(tmp_path / "model", into=Net)
    fresh = ml.Sequential(ml.Standardize(X + 1), Net())
    assert ml.load(tmp_path / "model", into=fresh) is fresh
    assert np.array_equal(fresh(X), model(X))
    assert not fresh[1].gain.frozen  # the model keeps its own settings


def test_a_mismatch_lists_the_differences_and_changes_nothing(tmp_path):
    (model := Net()).set_parameters({"gain": 3.0})
    other = Net(hidden=5)
    other.extra = ml.Parameter([1.0])
    before = flat(other)
    with pytest.raises(
        ValueError, match=r"hidden.weight: shape \(2, 8\) in the file, shape \(2, 5\)"
    ) as caught:
        round_trip(model, tmp_path, other)
    assert "extra: absent in the file" in str(caught.value)
    assert np.array_equal(flat(other), before)
    with pytest.raises(ValueError, match="1: Sigmoid in the file, Tanh here"):
        round_trip(logistic(2), tmp_path, ml.Sequential(ml.Linear(2), ml.Tanh()))


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(NotFittedError):
        ml.save(ml.LogisticClassifier(), tmp_path / "model")
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        ml.save(tmp_path / "model", logistic(1))
    assert not os.listdir(tmp_path)


def test_a_model_too_deep_to_load_is_not_saved(tmp_path):
    model = logistic(1)
    for _ in range(100):
        model = ml.Sequential(model)
    with pytest.raises(ValueError, match="nested over 100 deep"):
        ml.save(model, tmp_path / "model")
