"""Files hold the keys that the docs list, and those of version 0.2.0 still give their numbers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import minilearn as ml
from minilearn.saving import container
from tests.helpers import BASE_X, BASE_Y, flat, logistic
from tests.saving import pinned, pinned_tables

PAGE = (Path(__file__).parents[2] / "docs" / "internals" / "file-formats.md").read_text(
    encoding="utf-8"
)
FIXTURES = Path(__file__).parent / "format2"
NUMBERS = safetensors.numpy.load_file(FIXTURES / "expected.safetensors")
TABLES = json.loads((FIXTURES / "tables.json").read_text(encoding="utf-8"))
# Later versions may warn about more of the new rows, but must give the same numbers.
ignores_warnings = pytest.mark.filterwarnings("ignore::UserWarning")


def names_in(text):
    return set(re.findall(r"`(\w+)`", text))


def first_column(heading):
    """That of the first table under the heading."""
    table = re.search(rf"### {heading}\n.*?(\| key .*?)\n\n", PAGE, re.DOTALL)[1]
    return names_in(" ".join(line.split("|")[1] for line in table.splitlines()))


@pytest.mark.parametrize(
    "optimizer", [ml.SGD(0.1, 0.9), ml.Adam(), ml.AdamW(), ml.RandomPerturbation()], ids=repr
)
def test_the_keys_of_a_checkpoint(optimizer, tmp_path):
    optimizer.stray = 1
    trainer = ml.Trainer(logistic(1), ml.BCELoss(), optimizer, [ml.Checkpoint(tmp_path / "run")])
    trainer.fit(BASE_X, BASE_Y, epochs=1)
    saved = container.read(tmp_path / "run")[1]
    keys, state = re.search(rf"\| `{type(optimizer).__name__}` \|(.*)\|(.*)\|", PAGE).groups()
    assert set(saved) == first_column("A checkpoint")
    assert set(saved["model"]) == first_column("A module")
    assert set(saved["optimizer"]) == names_in(keys)
    assert set(saved["optimizer"]["state"]["0.bias"]) == names_in(state)


def test_a_subclass_keeps_its_own_attributes_too():
    class Counting(ml.SGD):
        pass

    optimizer = Counting(0.1)
    optimizer.count = 3
    assert optimizer.get_state().items() >= {"count": 3, "lr": 0.1}.items()


def keys_of(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    if not isinstance(value, dict):
        return set()
    inner = [item for key, item in value.items() if key not in ("settings", "history", "codes")]
    return {key for key in value if isinstance(key, str)} | keys_of(inner)


@pytest.mark.parametrize("curves", [False, True])
def test_every_key_of_a_classifier_is_documented(curves):
    classifier = ml.LogisticClassifier(curves=curves, interactions=[("age", "job")])
    keys = keys_of(classifier.fit(*pinned.table(300, 0, 2)).to_saved())
    page = (Path(__file__).parents[2] / "docs" / "internals" / "classifier-file.md").read_text(
        encoding="utf-8"
    )
    assert len(keys) > 50 and keys <= set(re.findall(r"\w+", " ".join(page.split("`")[1::2])))


@ignores_warnings
@pytest.mark.parametrize("name", pinned.FORMAT2_CLASSIFIERS)
def test_saved_classifiers(name):
    classifier = ml.load(FIXTURES / f"classifier-{name}.safetensors")
    for key, found in pinned.format2_numbers_of(classifier).items():
        np.testing.assert_allclose(found, NUMBERS[f"{name}/{key}"], 1e-9, 1e-12, err_msg=key)


@ignores_warnings
@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_saved_tables_give_their_reports(name, is_saved_again, tmp_path):
    classifier = ml.load(FIXTURES / f"classifier-{name}.safetensors")
    if is_saved_again:
        ml.save(classifier, tmp_path / "again")
        classifier = ml.load(tmp_path / "again")
    for key, found in pinned_tables.reports_of(classifier, name).items():
        expected = TABLES[name]["reports"][key]
        assert [str(label) for label in found.index] == expected["index"], key
        values = np.array(expected["values"], float)
        np.testing.assert_allclose(found.to_numpy(float), values, 1e-9, 1e-12, err_msg=key)


@pytest.mark.parametrize("name", [name for name in TABLES if "sql" in TABLES[name]])
def test_saved_tables_give_their_probabilities_in_sql(name):
    classifier = ml.load(FIXTURES / f"classifier-{name}.safetensors")
    found = pinned_tables.probabilities_in_sqlite(classifier, name)
    np.testing.assert_allclose(found, TABLES[name]["sql"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", pinned.OPTIMIZERS)
def test_saved_checkpoints_go_on(name):
    trainer = pinned.train(name, 20, resume=FIXTURES / f"checkpoint-{name}.safetensors")
    assert flat(trainer.model) == pytest.approx(NUMBERS[f"{name}/parameters"], abs=1e-7)


def test_a_saved_network_with_dropout():
    trainer = pinned.train_with_dropout(6, resume=FIXTURES / "checkpoint-AdamW.safetensors")
    assert flat(trainer.model) == pytest.approx(NUMBERS["AdamW/parameters"], abs=1e-9)
    assert ml.load(FIXTURES / "module.safetensors")(range(5)) == pytest.approx(NUMBERS["module"])
