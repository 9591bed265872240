"""The code in the README, the docs and the examples runs, and does what it says."""

import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import minilearn as ml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "minilearn").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_on_a_page_runs(page, request):
    if 'read_csv("telco_churn.csv")' in "".join(code_of(page)):
        shutil.copy(request.getfixturevalue("data_folder") / "telco_churn.csv", ".")
    namespace = {"__name__": "page"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_everything():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    names = [*ml.__all__, *ml.plots.__all__]
    assert [name for name in names if not re.search(rf"`(minilearn\.)?{name}\b", reference)] == []


def test_the_architecture_page_follows_a_real_step():
    """Each function is in that file, and is called in that order, inside the one above it."""
    page, package = ROOT / "docs" / "internals" / "architecture.md", Path(ml.__file__).parent
    calls = []

    def note_call(frame, event, _):
        if event == "call":
            stack = [f.f_code for f, _ in traceback.walk_stack(frame)]
            calls.append([(code.co_qualname, Path(code.co_filename)) for code in stack])

    previous = sys.getprofile()
    sys.setprofile(note_call)
    try:
        exec(code_of(page)[0], {})
    finally:
        sys.setprofile(previous)
    text, remaining, around = page.read_text(encoding="utf-8"), iter(calls), []
    lines = re.findall(r"^( *)([\w.]+) +(\w+\.py)", text, re.MULTILINE)
    assert len(lines) > 10
    for indent, name, file in lines:
        around[len(indent) // 2 :] = [(name, package / file)]
        assert any(s[0] == around[-1] and set(around) <= set(s) for s in remaining), name


@pytest.mark.parametrize("name", ["tutorial.md", "gradient-checks.md"])
def test_the_output_on_a_page_is_real(name, capsys):
    """Words are compared, since the last digits of numbers vary with the machine."""
    text, namespace = (ROOT / "docs" / name).read_text(encoding="utf-8"), {"__name__": "page"}
    for code, shown in re.findall(
        r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL
    ):
        exec(code, namespace)
        printed = capsys.readouterr().out
        assert re.findall(r"[A-Za-z]{2,}", printed) == re.findall(r"[A-Za-z]{2,}", shown)


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_the_examples_in_docstrings(name):
    failed, attempted = doctest.testmod(import_module(name), verbose=False)
    assert attempted and not failed


@pytest.mark.parametrize("name", [n for n in ml.__all__ if n[0].isupper() and "Error" not in n])
def test_each_public_class_has_an_example(name):
    assert ">>>" in getattr(ml, name).__doc__


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one, and returns its output and the accuracies in it."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        output = capsys.readouterr().out
        return output, [float(number) for number in re.findall(r"accuracy +([\d.]+)", output)]

    return run


@pytest.mark.parametrize(
    ("name", "least", "pictures"),
    [
        ("quickstart", [0.94, 0.94], ["quickstart.png"]),
        ("customer_purchase", [0.7, 0.85], ["purchase_effects.png", "purchase_weights.png"]),
        ("iris", [0.95], ["iris.png"]),
        ("custom_loop", [0.98], []),
        ("custom_optimizer", [0.97], []),
        ("table", [0.94], ["table.png"]),
    ],
)
def test_examples(example, name, least, pictures):
    output, accuracies = example(name)
    assert all(found >= wanted for found, wanted in zip(accuracies, least, strict=True))
    assert sorted(os.listdir()) == pictures
    assert ("generated table" in output) == (name == "customer_purchase")
    assert ("check passed" in output) == (name == "quickstart")


def test_a_line_learns_and_but_not_xor(example):
    _, (line_and, line_xor, hidden_xor) = example("and_xor")
    assert (line_and, line_xor <= 0.75, hidden_xor) == (1, True, 1)


def test_examples_on_public_tables(example, data_folder):
    _, (climbed, curves) = example("customer_purchase", data_folder / "customer_purchase_data.csv")
    assert climbed >= 0.79 and curves >= 0.92
    assert example("table", data_folder / "telco_churn.csv", "Churn")[1][0] > 0.78
    output, _ = example("churn", data_folder / "telco_churn.csv")
    assert float(re.search(r"Yes +[\d.]+ +([\d.]+)", output)[1]) > 0.8  # the recall


def test_the_cluster_example():
    command = [sys.executable, str(ROOT / "examples" / "cluster.py")]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert float(re.search(r"plan=b +(\S+)", output)[1]) == pytest.approx(1, abs=0.1)
