"""Planted mistakes fail, and correct gradients in awkward places pass."""

import pytest

import minilearn as ml
from tests.gradcheck.cases import AWKWARD, MISTAKES, words


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_fails(name):
    function, gradient, at, says = MISTAKES[name]
    report = ml.check_gradients(function, gradient, at=at)
    assert not report.passed
    assert [row.failing for row in report.rows] == [["reference"]]
    assert says in words(report)


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_correct_gradient_passes(name):
    function, gradient, at, says = AWKWARD[name]
    report = ml.check_gradients(function, gradient, at=at)
    assert report.passed, report
    assert says in words(report)


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_case_does_not_pass_by_being_lenient(name):
    function, gradient, at, _ = AWKWARD[name]
    assert not ml.check_gradients(function, lambda x: 1.03 * gradient(x), at=at).passed
