import autograd.numpy as anp
import numpy as np
from scipy.special import expit

import minilearn as ml

# Eight rows whose unpenalised fit is known from statsmodels.
BASE_X, BASE_Y = np.arange(8.0)[:, None], np.array([0, 0, 1, 0, 1, 0, 1, 1])
BASE_INTERCEPT, BASE_SLOPE, BASE_LOSS = -2.0792952607, 0.5940843602, 0.5280988172
BASE_WEIGHTS = np.array([3, 1, 1, 2, 1, 0, 1, 4])


def logistic(width, rng=0, weight=None, bias=0.0):
    model = ml.Sequential(ml.Linear(width, 1, rng=rng), ml.Sigmoid())
    if weight is not None:
        model.set_parameters({"0.weight": np.full((width, 1), weight), "0.bias": [bias]})
    return model


def network(width, hidden=4, rng=0):
    layers = ml.Linear(width, hidden, rng=rng), ml.Tanh(), ml.Linear(hidden, 1, rng=rng + 1)
    return ml.Sequential(*layers, ml.Sigmoid())


def noisy_rows(n=200, width=3, seed=0, classes=2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, width))
    z = X @ rng.normal(size=(width, classes)) / width**0.5
    return X, np.argmax(z + rng.gumbel(size=z.shape), axis=1)


def flat(model):
    return np.concatenate([value.ravel() for value in model.parameters().values()])


def newton_by_hand(X, y, l2, weights=None):
    """The optimum of binary logistic regression, weights then bias, without minilearn."""
    X = np.column_stack([X, np.ones(len(X))])
    w = np.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()
    ridge, beta = np.diag([l2] * (X.shape[1] - 1) + [0]), np.zeros(X.shape[1])
    for _ in range(25):
        p = expit(X @ beta)
        gradient = X.T @ (w * (p - y)) + ridge @ beta
        beta -= np.linalg.solve((X.T * (w * p * (1 - p))) @ X + ridge, gradient)
    return beta


class Net(ml.Module):
    def __init__(self, width=2, hidden=8):
        self.hidden, self.out = ml.Linear(width, hidden, rng=0), ml.Linear(hidden, 1, rng=1)
        self.gain = ml.Parameter(1.0)

    def forward(self, x):
        return ml.Sigmoid()(self.out(anp.tanh(self.hidden(x)) * self.gain.value))


class Hook(ml.Callback):
    """Calls a function at the end of each epoch."""

    def __init__(self, function):
        self.on_epoch_end = function
