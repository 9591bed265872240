"""`Posterior` beside the inverse of a Hessian that is written out by hand."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax

import minilearn as ml
from minilearn.engine import Batch, Encoded, InMemory
from minilearn.solvers import Plan, Posterior

L2 = 0.01


class Problem:
    """A logistic model at a random vector. One column lies far from 0."""

    def __init__(self, outputs, levels):
        rng, n = np.random.default_rng(0), 700
        X = self.x = rng.normal(size=(n, 3)) + np.array([0, 0 if levels else 50, 0])
        if levels:
            basis = scipy.sparse.csr_array(np.eye(levels)[rng.integers(levels, size=n)])
            identity = scipy.sparse.eye_array(levels, format="csr")
            self.x = Encoded(X, basis, identity, [3 + np.arange(levels)])
            X = np.hstack([X, basis.toarray()])
        y, weights = rng.integers(max(outputs, 2), size=(n, 1)), rng.exponential(size=n)
        link, loss = (ml.Sigmoid, ml.BCELoss) if outputs == 1 else (ml.Softmax, ml.CrossEntropyLoss)
        model = ml.Sequential(ml.Linear(X.shape[1], outputs, rng=0), link())
        rows = InMemory(Batch(self.x, y, weights)).prepared()
        self.objective = ml.Objective(model, loss(), rows, l2=L2)
        self.design, self.total = np.column_stack([X, np.ones(n)]), weights.sum()
        coefficients = 0.02 * rng.normal(size=(X.shape[1] + 1, outputs))
        self.vector, self.outputs = coefficients.ravel(), outputs

        z = self.design @ coefficients
        p = expit(z) if outputs == 1 else softmax(z, axis=1)
        h = weights[:, None, None] * p[:, :, None] * (np.eye(outputs) - p[:, None, :]) / self.total
        blocks = [
            [(self.design.T * h[:, a, b]) @ self.design for b in range(outputs)]
            for a in range(outputs)
        ]
        size = len(self.vector)
        self.hessian = np.transpose(blocks, (2, 0, 3, 1)).reshape(size, size)
        self.hessian += np.diag([L2] * (size - outputs) + [0] * outputs)
        self.free = np.ones(size, bool)
        self.free[[0, -1] if outputs > 1 else [0]] = False  # one of several biases is redundant
        self.inverse = np.zeros((size, size))
        within = np.ix_(self.free, self.free)
        self.inverse[within] = np.linalg.inv(self.hessian[within])

    def posterior(self, **options):
        plan = Plan.of(self.objective)
        return Posterior(self.objective, self.vector, plan, self.free, **options)


@pytest.fixture(scope="module", params=[(1, 0), (3, 0), (1, 260), (3, 260)], ids=str)
def problem(request):
    return Problem(*request.param)


def close(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-7 * np.abs(expected).max())


@pytest.mark.parametrize("max_dense", [None, 0])
def test_solve_and_product(problem, max_dense):
    posterior = problem.posterior(max_dense=max_dense)
    assert posterior.is_formed == (max_dense is None)
    G = np.random.default_rng(1).normal(size=(len(problem.vector), 2)) * problem.free[:, None]
    assert posterior.solve(G, 1e-10) == close(problem.inverse @ G)
    assert posterior.solve(G[:, 0], 1e-10) == close(problem.inverse @ G[:, 0])
    assert posterior.product(G) == close(problem.hessian @ G * problem.free[:, None])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_covariances_of_combinations(problem, form):
    C = np.random.default_rng(1).normal(size=(4, len(problem.vector)))
    expected, posterior = C @ problem.inverse @ C.T / problem.total, problem.posterior()
    assert posterior.covariance(form(C)) == close(expected)
    assert posterior.variances(form(C)) == close(expected.diagonal())


def test_indices_select_parameters(problem):
    indices = np.array([2, 0, len(problem.vector) - 1, len(problem.vector) - 3, 1])
    expected, posterior = problem.inverse[indices][:, indices] / problem.total, problem.posterior()
    assert posterior.covariance(indices) == close(expected)
    assert posterior.variances(indices) == close(expected.diagonal())


def test_row_covariances_survive_pickling_without_the_rows(problem):
    posterior, k = pickle.loads(pickle.dumps(problem.posterior())), problem.outputs
    scores = [np.kron(row, np.eye(k)) for row in problem.design[:20]]
    expected = np.array([C @ problem.inverse @ C.T for C in scores]) / problem.total
    assert posterior.row_covariances(problem.x)[:20] == close(expected)
    assert not hasattr(posterior, "objective")


def test_another_penalty_and_other_free_entries(problem):
    posterior, size = problem.posterior(), len(problem.vector)
    posterior.solve(np.ones(size))
    objective = problem.objective
    stronger = ml.Objective(objective.model, objective.loss, objective.rows, l2=3 * L2).penalty
    free = problem.free & (np.arange(size) != 1) | (np.arange(size) == 0)
    hessian = problem.hessian + np.diag(stronger.diagonal * 2 / 3)
    expected = np.linalg.solve(hessian[np.ix_(free, free)], np.ones(free.sum()))
    assert posterior.under(stronger, free).solve(1.0 * free)[free] == close(expected)


def test_log_determinant():
    problem, units = Problem(1, 0), np.array([1, 2, 3, 1])
    scaled = (problem.hessian / np.outer(units, units))[1:, 1:]
    assert problem.posterior().log_determinant(units) == pytest.approx(np.linalg.slogdet(scaled)[1])
