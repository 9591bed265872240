import math

import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minilearn as ml
from minilearn.gradcheck.differences import slope

a, b = np.random.default_rng(0).normal(size=(2, 5))


@given(st.floats(-3, 3), st.integers(-6, 6), st.integers(-9, 9))
def test_the_error_bound_holds_and_is_tight(phase, frequency, amplitude):
    k, c = 10.0**frequency, 10.0**amplitude
    found = slope(lambda t: c * math.sin(k * t + phase), c * math.sin(phase), c * 1e-15, 0)
    assert abs(found.value - c * k * math.cos(phase)) <= found.error < 1e-4 * c * k
    assert not found.kink


@pytest.mark.parametrize("line", [abs, np.sign, np.cbrt, lambda t: t + 1e-5 * abs(t)])
def test_a_point_without_a_derivative_is_a_kink(line):
    assert slope(line, 0, 1e-16, 0).kink


@pytest.mark.parametrize("container", [tuple, list])
def test_several_arguments_go_by_their_names(container):
    report = ml.check_gradients(lambda u, v: u @ v, lambda u, v: (v, -u), at=container([a, b]))
    assert [(row.name, row.verdict) for row in report.rows] == [("u", "ok"), ("v", "FAILED")]


def test_dicts_numbers_and_integers():
    def gradient(p):
        return {"w": 2 * p["c"] * p["w"], "c": p["w"] @ p["w"]}

    ml.assert_gradients(lambda p: p["c"] * p["w"] @ p["w"], gradient, at={"w": [1, 2], "c": 3})
    ml.assert_gradients(math.log, lambda x: 1 / x, at=1e-9)
    ml.assert_gradients(lambda x: x @ x, lambda x: 2 * x, at=[1, 2, 3])
    ml.assert_gradients(lambda x: x @ x, lambda x: 2 * x, at=(a,))
    ml.assert_gradients(np.sum, np.ones_like, at=[[1, 2], [3, 4]])


def test_a_function_that_autograd_cannot_trace_has_two_sources():
    def function(x):
        x *= 2  # in place
        return sum(math.sin(entry) for entry in x)

    at = a.copy()
    report = ml.check_gradients(function, lambda x: 2 * np.cos(2 * x), at=at)
    assert report.passed
    assert list(report.rows[0].values) == ["reference", "finite differences"]
    assert np.array_equal(at, a)
    with pytest.raises(ValueError, match="cannot trace"):
        ml.check_gradients(function, np.cos, at=a, order=2)
    with pytest.raises(ValueError, match="cannot trace"):
        ml.check_gradients(function, at=a)


def test_tracing_that_falls_back_to_single_numbers_is_given_up():
    matrix = np.random.default_rng(0).normal(size=(2000, 5))
    report = ml.check_gradients(lambda x: np.dot(matrix, x).sum(), lambda x: matrix.sum(0), at=a)
    assert report.passed
    assert "autograd" not in report.rows[0].values


def test_autograd_is_checked_only_without_a_gradient_function():
    def function(x):
        return anp.sum(anp.where(x > 0, anp.sqrt(x), 0))  # NaN from the branch not taken

    at = np.array([4.0, -1])
    assert not ml.check_gradients(function, at=at).passed
    ml.assert_gradients(function, lambda x: np.where(x > 0, 0.5 / np.sqrt(x), 0), at=at)


def test_second_derivatives_that_vanish_at_a_tie_are_found():
    def softplus(z):
        return anp.sum(anp.maximum(z, 0) + anp.log1p(anp.exp(-anp.abs(z))))

    ml.assert_gradients(softplus, at=a, order=2)
    ml.assert_gradients(softplus, at=np.zeros(2))
    with pytest.raises(AssertionError, match="tie"):
        ml.assert_gradients(softplus, at=np.zeros(2), order=2)


def test_a_linear_function_passes_at_second_order():
    ml.assert_gradients(lambda x: x @ b, at=a, order=2)


@pytest.mark.parametrize(
    ("function", "gradient", "at"),
    [
        (lambda x: x @ x, lambda x: 2 * x, np.zeros(3)),
        (lambda x: 1e20 + x.sum(), np.ones_like, a),
        (lambda x: np.floor(x).sum(), np.zeros_like, a),
        (lambda x, r=np.random.default_rng(0): x @ x + r.normal(), lambda x: 2 * x, a),  # noqa: B008
    ],
)
def test_a_check_that_cannot_tell_does_not_pass(function, gradient, at):
    with pytest.raises(AssertionError, match="could not tell"):
        ml.assert_gradients(function, gradient, at=at)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_the_size_of_the_function_does_not_matter(size):
    ml.assert_gradients(lambda x: size * x @ x, lambda x: 2 * size * x, at=a)
    with pytest.raises(AssertionError, match="flipped sign"):
        ml.assert_gradients(lambda x: size * x @ x, lambda x: -2 * size * x, at=a)


def test_float32_rounding_is_noticed_at_zero_and_under_a_smooth_term():
    def function(w, c):
        return float(np.sum(np.sin(c.astype(np.float32) + np.float32(1)))) + w @ w

    ml.assert_gradients(function, lambda w, c: (2 * w, np.cos(c + 1)), at=(a / 100, np.zeros(2)))


def test_the_report_is_the_same_table_everywhere_and_its_html_is_escaped():
    call = lambda p: p["<b>"] @ b, lambda p: {"<b>": -b}
    report = ml.check_gradients(*call, at={"<b>": a})
    with pytest.raises(AssertionError) as failure:
        ml.assert_gradients(*call, at={"<b>": a})
    assert str(failure.value) == str(report) == repr(report)
    assert not report
    html = report._repr_html_()
    assert "<td>&lt;b&gt;</td>" in html
    assert html.count("<b>") == 1  # the title's


def test_bad_calls_name_the_remedy():
    with pytest.raises(ValueError, match="Return the sum"):
        ml.check_gradients(np.sin, np.cos, at=a)
    with pytest.raises(TypeError, match="at=x"):
        ml.check_gradients(np.sum, np.ones_like)
    with pytest.raises(ValueError, match="no NaN"):
        ml.check_gradients(np.sum, np.ones_like, at=a * np.nan)
    with pytest.raises(ValueError, match="imaginary parts"):
        ml.check_gradients(np.sum, np.ones_like, at=a * 1j)
    with pytest.raises(ml.NotFiniteError, match="where it is finite"):
        ml.check_gradients(np.log, np.reciprocal, at=-1.0)
    with pytest.raises(TypeError, match="one array for each"):
        ml.check_gradients(np.dot, lambda u, v: v, at=(a, b))
    with pytest.raises(ZeroDivisionError):
        ml.check_gradients(np.sum, lambda x: 1 / 0, at=a)


def test_nested_arguments_are_told_how_to_unnest():
    with pytest.raises(ValueError, match="one flat dict"):
        ml.check_gradients(lambda p: p["a"]["w"].sum(), at={"a": {"w": np.ones(2)}})
    with pytest.raises(TypeError, match="Each array in at is one argument"):
        ml.check_gradients(lambda p: p[0].sum() + p[1].sum(), at=[np.ones(2), np.ones(3)])


def test_a_doubt_that_finite_differences_cannot_settle_fails():
    def function(x):
        return 1e9 + anp.sum(anp.sin(x))

    ml.assert_gradients(function, np.cos, at=a)
    assert not ml.check_gradients(function, lambda x: 1.00001 * np.cos(x), at=a).passed


def test_a_tiny_value_is_checked_where_it_is_unless_its_gradient_has_vanished_too():
    def clipped(x):
        return -np.maximum(np.exp(-x), 1e-8)

    assert not ml.check_gradients(lambda x: np.exp(-x), clipped, at=30.0).passed


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_the_tolerance_is_relative_like_the_error_beside_it(size):
    (row,) = ml.check_gradients(
        lambda x: size * x @ x, lambda x: 2 * size * x, at=a, rtol=1e-3
    ).rows
    assert row.relative_error < row.tolerance == pytest.approx(1e-3, rel=1e-3)
