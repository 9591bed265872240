"""Files that version 0.1.0 wrote give the numbers that they gave then."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import minilearn as ml
from tests.helpers import BASE_X, BASE_Y, flat, logistic
from tests.saving import pinned

FIXTURES = Path(__file__).parent / "format1"
NUMBERS = safetensors.numpy.load_file(FIXTURES / "expected.safetensors")
WORDS = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.filterwarnings("ignore:These rows differ from the training rows")
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", pinned.CLASSIFIERS)
def test_classifiers(name, saved_again, tmp_path):
    classifier = ml.load(FIXTURES / f"classifier-{name}.safetensors")
    if saved_again:
        ml.save(classifier, tmp_path / "again")
        classifier = ml.load(tmp_path / "again")
    for key, found in pinned.numbers_of(classifier).items():
        expected = NUMBERS[f"{name}/{key}"]
        if key == "effect of member":  # of 50 points from False to True, only the ends can occur
            expected = expected.reshape(-1, 50, 3)[:, [0, -1]].reshape(-1, 3)
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12, err_msg=key)
    assert pinned.words_of(classifier) == WORDS[name]


@pytest.mark.parametrize("name", ["SGD", "Adam", "RandomPerturbation"])
def test_checkpoints_go_on_step_for_step(name):
    trainer = pinned.train(name, 20, resume=FIXTURES / f"checkpoint-{name}.safetensors")
    assert trainer.history["loss"] == pytest.approx(NUMBERS[f"{name}/losses"], rel=1e-12)
    assert flat(trainer.model) == pytest.approx(NUMBERS[f"{name}/parameters"], rel=1e-11)
    assert trainer.callbacks[1].epochs == list(range(1, 21))


@pytest.mark.parametrize("name", ["LBFGS", "Newton"])
def test_checkpoints_go_on_to_the_optimum(name):
    trainer = pinned.train(name, 20, resume=FIXTURES / f"checkpoint-{name}.safetensors")
    assert trainer.history.stop_reason == "converged"
    assert np.array_equal(trainer.history["loss"][:2], NUMBERS[f"{name}/losses"][:2])
    assert flat(trainer.model) == pytest.approx(NUMBERS[f"{name}/parameters"], abs=1e-7)


def test_a_module():
    model = ml.load(FIXTURES / "module.safetensors")
    weight, bias = np.array([[1, 2], [3, 4]]) / 10, np.array([0.5, -0.5])
    x = (np.array([[3, 50]]) - [1, 20]) / [1, 10]
    z = np.maximum(x @ weight + bias, 0) @ weight + bias
    assert model(pd.DataFrame({"b": [50], "a": [3]})) == pytest.approx(np.exp(z) / np.exp(z).sum())
    assert model[1].weight is model[3].weight and model[1].bias.frozen


def test_a_classifier_without_outlier_spreads():
    classifier = ml.load(FIXTURES / "classifier.safetensors")
    recorded = json.loads((FIXTURES / "classifier.json").read_text())
    X = pd.DataFrame(recorded["rows"])
    assert classifier.predict_proba(X) == pytest.approx(
        np.array(recorded["probabilities"]), rel=1e-12
    )
    numbers = classifier.summary()[pinned.SUMMARY].fillna(0).to_numpy()
    assert numbers == pytest.approx(np.array(recorded["summary"]), rel=1e-9)
    assert classifier.columns_["treatment"].tolist() == recorded["treatments"]
    assert classifier.classes_.tolist() == ["a", "b", "c"]


def test_a_checkpoint_without_batches():
    def fit(**options):
        callbacks = [ml.EarlyStopping(patience=9), ml.ParameterHistory()]
        trainer = ml.Trainer(logistic(1, weight=0.0), ml.BCELoss(), ml.Adam(0.1), callbacks)
        return trainer.fit(BASE_X, BASE_Y, epochs=6, **options)["loss"]

    assert fit(resume=FIXTURES / "checkpoint.safetensors") == pytest.approx(fit(), rel=1e-12)


def test_a_classifiers_checkpoint_is_refused_with_the_reason(tmp_path):
    classifier = ml.LogisticClassifier(callbacks=[ml.Checkpoint(tmp_path / "run")], epochs=2)
    old = FIXTURES / "checkpoint-of-a-classifier.safetensors"
    with pytest.raises(ValueError, match="terms: not in the file, which an earlier version"):
        classifier.fit(*pinned.table(400, 0, 2), resume=old)
    assert not hasattr(classifier, "classes_") and not (tmp_path / "run").exists()
