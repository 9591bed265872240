"""`Newton` and `LBFGS` on so many rows that they sample them."""

import autograd.numpy as anp
import numpy as np
import pytest
from scipy.special import expit

import minilearn as ml
from tests.helpers import flat, logistic, newton_by_hand, noisy_rows


def fit(optimizer, model, X, y, **options):
    return ml.Trainer(model, ml.BCELoss(), optimizer()).fit(X, y, **options)


@pytest.mark.parametrize("positives", [0.5, 0.001])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_never_changes_the_fit(positives, weighted):
    rng, n = np.random.default_rng(0), 1_000_000
    X = rng.normal(size=(n, 4))
    z = X[:, 0] - X[:, 1] + rng.logistic(size=n)
    X, y = X[np.argsort(z)], np.arange(n) >= n * (1 - positives)
    X[:, 3] = np.isin(np.arange(n), [5000, 70_000, 400_000, n - 9, n - 8])
    weights = rng.exponential(size=n) ** 2 if weighted else None
    expected = newton_by_hand(X, y, 1 / n, weights)
    for optimizer in (ml.Newton, ml.LBFGS):
        history = fit(optimizer, model := logistic(4), X, y, l2=1 / n, sample_weight=weights)
        assert history.stop_reason == "converged"
        assert flat(model) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["normal", "skewed", "rare"])
def test_a_large_fit_ends_within_its_gap(kind):
    rng, n, d = np.random.default_rng(0), 220_000, 100
    X = rng.normal(size=(n, d))
    if kind == "skewed":
        X = np.exp(X * np.linspace(0.2, 1.5, d))
    if kind == "rare":
        X[:, :50] = rng.random((n, 50)) < np.geomspace(0.3, 8 / n, 50)
    y = X @ rng.normal(size=d) * 0.1 + rng.logistic(size=n) > 1
    A, ridge, hessian = np.column_stack([X, np.ones(n)]), np.diag([1.0] * d + [0]), None
    for optimizer in (ml.Newton, ml.LBFGS):
        history = fit(optimizer, model := logistic(d), X, y, l2=1 / n)
        p = expit(z := A @ (beta := flat(model)))
        gradient = A.T @ (p - y) + ridge @ beta
        hessian = (A.T * (p * (1 - p))) @ A + ridge if hessian is None else hessian
        gap = gradient @ np.linalg.solve(hessian, gradient) / 2
        total = np.logaddexp(0, z).sum() - y @ z + beta @ ridge @ beta / 2
        assert (history.stop_reason, gap / total < 1e-8) == ("converged", True)
        assert history["loss"][-1] == pytest.approx(total / n, rel=1e-12)


class SignedLogistic(ml.Loss):
    """The log loss for labels of -1 and 1, or for any other two labels of opposite signs."""

    takes, has_minimum = "scores", False

    def forward(self, output, y):
        return anp.logaddexp(0, -np.sign(y) * output)


@pytest.mark.parametrize(
    ("rows", "size"), [(15_000, 1), (16_000, 1), (16_000, 0.1), (16_000, 1e15)]
)
def test_sampling_accepts_any_labels(rows, size):
    X, y = noisy_rows(rows, 40)
    model = ml.Linear(40, 1, rng=0)
    history = ml.Trainer(model, SignedLogistic(), ml.Newton()).fit(X, size * (2 * y - 1))
    assert history.stop_reason == "converged"
    assert flat(model) == pytest.approx(newton_by_hand(X, y, 0), abs=1e-6)
