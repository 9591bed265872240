"""`minimize`, with every path that depends on size forced on small data."""

import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm

import minilearn as ml
from minilearn.engine import Penalty
from minilearn.solvers import Plan, Posterior, minimize
from tests.helpers import logistic, newton_by_hand, noisy_rows

X, y = noisy_rows(1200, 6)
X[:, 1] += X[:, 0] + 30
ZERO = np.zeros(7)
EXPENSIVE = {"has_cheap_hessian": False}
PLANS = {
    "small": {},
    "expensive Hessian": EXPENSIVE,
    "sample": EXPENSIVE | {"sample_size": 200},
    "expensive passes": EXPENSIVE | {"sample_size": 200, "has_expensive_passes": True},
    "no matrix": EXPENSIVE | {"max_dense": 0},
    "sample and no matrix": EXPENSIVE | {"sample_size": 200, "max_dense": 0},
    "L-BFGS": EXPENSIVE | {"prefers_lbfgs": True},
    "L-BFGS and a sample": EXPENSIVE | {"prefers_lbfgs": True, "sample_size": 200},
    "not linear": {"is_linear": False},
    "not linear and no matrix": {"is_linear": False, "max_dense": 0},
}


@pytest.fixture(params=PLANS)
def any_plan(request):
    with Plan.override(**PLANS[request.param]):
        yield


def problem(X=X, y=y, **options):
    objective = ml.Objective(logistic(X.shape[1]), ml.BCELoss(), X, y, **options)
    return objective, Plan.of(objective)


def test_the_minimum_is_found_and_the_model_is_left_alone(any_plan):
    objective, plan = problem(l2=0.01)
    before = objective.vector()
    result = minimize(objective, before, plan)
    assert result.reason == "converged" and np.array_equal(objective.vector(), before)
    assert result.value == pytest.approx(objective.value_at(newton_by_hand(X, y, 0.01)), rel=1e-8)
    assert result.values[-1] == result.value == objective.value_at(result.vector)
    assert (np.diff(result.values) <= 0).all()


def test_a_hessian_serves_another_penalty(any_plan):
    weak, plan = problem(l2=1e-4)
    first = minimize(weak, ZERO, plan)
    strong, _ = problem(l2=0.3)
    second = minimize(strong.replace(rows=weak.rows), first.vector, plan, None, first.hessian)
    assert second.reason == "converged"
    assert second.value == pytest.approx(strong.value_at(newton_by_hand(X, y, 0.3)), rel=1e-8)


def test_fixed_entries_are_an_offset(any_plan):
    objective, plan = problem()
    fixed = np.arange(7) == 2
    bounds = np.where(fixed, 0.7, -np.inf), np.where(fixed, 0.7, np.inf)
    result = minimize(objective.with_penalty(Penalty(ZERO, bounds=bounds)), 0.7 * fixed, plan)
    design = sm.add_constant(np.delete(X, 2, 1))
    peer = sm.GLM(y, design, sm.families.Binomial(), offset=0.7 * X[:, 2]).fit()
    assert (result.reason, result.vector[2]) == ("converged", 0.7)
    assert result.value == pytest.approx(-peer.llf / len(y), rel=1e-8)


def test_a_direction_keeps_a_linear_constraint(any_plan):
    objective, plan = problem()
    C = np.array([[0, 0, 1.0, -1, 0, 0, 0]])

    def direction(point, solve):
        step, moves = solve(point.gradient), solve(C.T)
        return moves @ np.linalg.solve(C @ moves, C @ step) - step

    result = minimize(objective, ZERO, plan, direction=direction)
    merged = np.column_stack([np.delete(X, [2, 3], 1), X[:, 2] + X[:, 3]])
    peer = sm.Logit(y, sm.add_constant(merged)).fit(disp=0)
    assert result.reason == "converged" and result.vector[2] == pytest.approx(result.vector[3])
    assert result.value == pytest.approx(-peer.llf / len(y), rel=1e-8)


def test_l1_meets_its_optimality_conditions(any_plan):
    objective, plan = problem(l1=0.06)
    result = minimize(objective, ZERO, plan, 1e-13)
    weights, slopes = result.vector[:-1], problem()[0].slope_at(result.vector)[1][:-1]
    assert result.reason == "converged" and 0 < np.count_nonzero(weights) < 6
    assert slopes[weights != 0] == pytest.approx(-0.06 * np.sign(weights[weights != 0]), abs=1e-5)
    assert (np.abs(slopes[weights == 0]) <= 0.06).all()


def test_a_rare_column_that_separates_is_the_direction(any_plan):
    rare = np.arange(len(y)) % 150 == 7
    objective, plan = problem(np.column_stack([X, rare]), y | rare)
    result = minimize(objective, np.zeros(8), plan)
    assert result.reason == "separable"
    assert np.flatnonzero(np.abs(result.separating) > 1e-3).tolist() == [6]


@pytest.mark.parametrize("choices", [EXPENSIVE, {"max_dense": 0}], ids=str)
@pytest.mark.parametrize("sentinel", [1e14, -1e22])
def test_no_path_calls_a_column_hidden_by_a_sentinel_converged(choices, sentinel):
    for seed in range(8):
        X, y = noisy_rows(50, 3, seed)
        optimum = newton_by_hand(X[1:], y[1:], 0)
        X[0, 0], y[0] = sentinel, optimum[0] * sentinel > 0
        with Plan.override(**choices):
            objective, plan = problem(X, y)
            result = minimize(objective, np.zeros(4), plan)
        assert result.reason != "converged" or result.vector == pytest.approx(optimum, abs=1e-3)


def test_a_start_within_the_tolerance_takes_no_step():
    objective, plan = problem(l2=0.01)
    optimum = newton_by_hand(X, y, 0.01)
    start = optimum + np.eye(7)[0] * 0.01
    result = minimize(objective, start, plan, 1e-3, Posterior(objective, start, plan))
    assert result.reason == "converged" and np.array_equal(result.vector, start)
    assert result.decrement == pytest.approx(result.value - objective.value_at(optimum), rel=0.01)
    assert result.refined == pytest.approx(optimum, abs=1e-3)


def test_a_hessian_from_far_away_is_not_trusted():
    """At zero the curvature is the largest, so its decrement understates the way to go."""
    sharp = X[:, 2] + 0.02 * np.random.default_rng(0).logistic(size=len(y)) > 0
    objective, plan = problem(X[:, 2:3], sharp)
    hessian = Posterior(objective, np.zeros(2), plan)
    result = minimize(objective, np.array([10.0, 0]), plan, 0.01, hessian)
    peer = scipy.optimize.minimize(objective.slope_at, [10.0, 0], jac=True)
    assert result.value == pytest.approx(peer.fun, rel=0.03)


def test_running_out_of_steps_is_reported():
    objective, plan = problem()
    result = minimize(objective, ZERO, plan, max_steps=1)
    assert (result.reason, len(result.values)) == ("epochs", 1)
