"""Copy this file, put your own functions and layers in it, and run it with pytest."""

import numpy as np
import pytest
from autograd.extend import defvjp, primitive

import minilearn as ml

rng = np.random.default_rng(0)
X, y = rng.normal(size=(50, 3)), rng.integers(0, 2, size=(50, 1))


# 1. A plain NumPy function, and the gradient that you derived for it.
def poisson_loss(w, b):
    z = X @ w + b
    return np.mean(np.exp(z) - y[:, 0] * z)


def poisson_gradient(w, b):
    error = np.exp(X @ w + b) - y[:, 0]
    return X.T @ error / len(X), error.mean()


def test_a_plain_function():
    ml.assert_gradients(poisson_loss, poisson_gradient, at=(np.array([0.3, -0.2, 0.1]), 0.5))


def test_a_mistake_would_be_caught():
    def without_the_mean(w, b):
        dw, db = poisson_gradient(w, b)
        return dw * len(X), db

    with pytest.raises(AssertionError, match="50 times the right value"):
        ml.assert_gradients(poisson_loss, without_the_mean, at=(np.array([0.3, -0.2, 0.1]), 0.5))


# 2. A model, and its gradients by parameter name.
def test_a_model_against_your_derivation():
    def reference(p):
        error = 2 * (X @ p["weight"] + p["bias"] - y) / len(X)
        return {"weight": X.T @ error + 0.1 * p["weight"], "bias": error.sum(axis=0)}

    ml.assert_gradients(ml.Objective(ml.Linear(3, 1, rng=0), ml.MSELoss(), X, y, l2=0.1), reference)


# 3. A layer with a derivative rule of your own, at first and second order.
@primitive
def squash(x):
    return x / np.sqrt(1 + x * x)


defvjp(squash, lambda ans, x: lambda g: g * (1 + x * x) ** -1.5)


class Squash(ml.Module):
    def forward(self, x):
        return squash(x)


def test_a_layer_of_your_own():
    model = ml.Sequential(ml.Linear(3, 4, rng=0), Squash(), ml.Linear(4, 1, rng=1), ml.Sigmoid())
    ml.assert_gradients(ml.Objective(model, ml.BCELoss(), X, y), order=2)
