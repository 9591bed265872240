"""Students' derivations of two classifiers on random data, with or without one small mistake."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

import minilearn as ml

SLIPS = ["count off by one", "skipped row", "factor of 1.001"]


def forward(X, parameters):
    """The input of the last layer, and the logits."""
    *first, W, b = parameters
    hidden = np.tanh(X @ first[0] + first[1]) if first else X
    return hidden, hidden @ W + b


def cost(X, y, parameters):
    z = forward(X, parameters)[1]
    return np.mean(y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z))


def backward(X, y, parameters, slip=None):
    hidden, z = forward(X, parameters)
    dz = (expit(z) - y) / (len(X) - (slip == "count off by one"))
    dz *= 1.001 if slip == "factor of 1.001" else 1
    dz[-1] *= slip != "skipped row"
    gradients = [hidden.T @ dz, dz.sum(axis=0)]
    if len(parameters) == 2:
        return gradients
    dh = dz @ parameters[2].T * (1 - hidden**2)
    return [X.T @ dh, dh.sum(axis=0), *gradients]


def train(X, y, model):
    """By SciPy, in units of each column, so that it converges on unscaled columns too."""
    arrays, spread = model.parameters(), X.std(axis=0)
    ends = np.cumsum([array.size for array in arrays.values()])[:-1]

    def split(v):
        return [piece.reshape(a.shape) for piece, a in zip(np.split(v, ends), arrays.values())]

    def function(v):
        data = X / spread, y, split(v)
        return cost(*data), np.concatenate(backward(*data), axis=None)

    start = np.concatenate(list(arrays.values()), axis=None)
    found = split(minimize(function, start, jac=True, tol=1e-12, options={"maxiter": 60}).x)
    found[0] = found[0] / spread[:, None]
    model.set_parameters(dict(zip(arrays, found)))


def check(seed, layers, scaled, trained, as_function, slip):
    """The report on a derivation in which one parameter, chosen at random, has the slip."""
    rng = np.random.default_rng(seed)
    m, d, width = rng.choice([100, 300, 2000]), rng.integers(2, 9), rng.integers(2, 6)
    X = rng.normal(size=(m, d))
    y = 1.0 * (X @ rng.normal(size=(d, 1)) / d**0.5 + rng.logistic(size=(m, 1)) > 0)
    if not scaled:
        X = (X + rng.uniform(0, 3, d)) * 10 ** rng.uniform(-2, 3, d)
    hidden = [ml.Linear(d, width, rng=rng), ml.Tanh()] if layers == 2 else []
    model = ml.Sequential(*hidden, ml.Linear(width if hidden else d, 1, rng=rng), ml.Sigmoid())
    if trained:
        train(X, y, model)
    victim = rng.integers(2 * layers)

    def answer(*parameters):
        gradients = backward(X, y, parameters)
        gradients[victim] = backward(X, y, parameters, slip)[victim]
        return gradients

    if as_function:
        at = tuple(model.parameters().values())
        return ml.check_gradients(lambda *parameters: cost(X, y, parameters), answer, at=at)
    objective = ml.Objective(model, ml.BCELoss(), X, y)
    return ml.check_gradients(objective, lambda p: dict(zip(p, answer(*p.values()))))
