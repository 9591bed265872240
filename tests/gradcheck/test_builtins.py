"""Each built-in derivative rule against hand derivation, plain autograd and finite differences."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import minilearn as ml
from minilearn.solvers import hessian_product

seeds = st.integers(0, 2**32)


def named(model, vector):
    """The vector holds the parameters end to end."""
    shapes = {name: value.shape for name, value in model.parameters().items()}
    pieces = anp.split(vector, np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1])
    return {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces)}


@settings(max_examples=100)
@given(
    seeds,
    st.integers(1, 60),
    st.integers(1, 8),
    st.integers(1, 3),
    st.integers(-6, 6),
    st.integers(-3, 2),
    st.booleans(),
    st.sampled_from([0, 0.3]),
)
def test_autograd_agrees_with_logistic_gradients(seed, m, d, k, unit, logit, weighted, l2):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(m, d)) * 10.0**unit, rng.integers(0, 2, (m, k))
    W, b = rng.normal(size=(d, k)) * 10.0 ** (logit - unit), rng.normal(size=k)
    weights = rng.uniform(0.1, 5, m) if weighted else None
    model = ml.Sequential(ml.Linear(d, k), ml.Sigmoid())
    model.set_parameters({"0.weight": W, "0.bias": b})
    found = ml.Objective(model, ml.BCELoss(), X, y, weights, l2).gradient()
    expected = ml.logistic_gradients(X, y, W, b, weights, l2)
    for ours, by_hand, size in zip(found.values(), expected, (np.abs(X).max(), 1)):
        atol = 1e-12 * np.abs(by_hand).max() + 4e-16 * size  # the second is the rounding of p - y
        np.testing.assert_allclose(ours, by_hand, rtol=0, atol=atol)


def sigmoid(z):
    return 1 / (1 + anp.exp(-z))


def softmax(z):
    return anp.exp(z) / anp.sum(anp.exp(z), axis=1, keepdims=True)


class Copy(ml.Module):
    """Hides the logits, so that the loss has to work from probabilities."""

    def forward(self, x):
        return x * 1


def binary(z, y):
    return anp.mean(-y * anp.log(sigmoid(z)) - (1 - y) * anp.log(sigmoid(-z)), axis=1)


def categorical(z, y):
    return -anp.sum(y * anp.log(softmax(z)), axis=1)


MIDDLES = {
    ml.Tanh: anp.tanh,
    ml.ReLU: lambda z: anp.maximum(z, 0),
    ml.Sigmoid: sigmoid,
    ml.Softmax: softmax,
}
ENDS = {
    "bce": ([ml.Sigmoid], ml.BCELoss, binary),
    "bce of probabilities": ([ml.Sigmoid, Copy], ml.BCELoss, binary),
    "ce": ([ml.Softmax], ml.CrossEntropyLoss, categorical),
    "ce of probabilities": ([ml.Softmax, Copy], ml.CrossEntropyLoss, categorical),
    "mse": ([], ml.MSELoss, lambda z, y: anp.mean((z - y) ** 2, axis=1)),
}


@pytest.mark.parametrize(("middle", "end"), list(zip([*MIDDLES, ml.ReLU], ENDS, strict=True)))
@settings(max_examples=5)
@given(
    seeds, st.integers(2, 12), st.integers(1, 3), st.integers(2, 3), st.booleans(), st.booleans()
)
def test_layers_and_losses_at_first_and_second_order(middle, end, seed, m, d, k, bias, sparse):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.normal(size=(m, d)), rng.dirichlet(np.ones(k), m), rng.uniform(0.1, 2, m)
    x = scipy.sparse.csr_array(X) if sparse else X
    last, loss, plain_loss = ENDS[end]
    scaling = ml.Standardize(x)
    layers = scaling, ml.Linear(d, 3, bias, rng), middle(), ml.Linear(3, k, bias, rng)
    model = ml.Sequential(*layers, *(kind() for kind in last))
    objective = ml.Objective(model, loss(), x, y, weights, l2=0.1)
    vector, direction = rng.normal(size=(2, len(objective.vector()))) / 2
    objective.move_to(vector)

    def plain(vector):
        p = named(model, vector)
        hidden = anp.dot((X - scaling.mean) / scaling.scale, p["1.weight"]) + p.get("1.bias", 0)
        z = anp.dot(MIDDLES[middle](hidden), p["3.weight"]) + p.get("3.bias", 0)
        squares = anp.sum(p["1.weight"] ** 2) + anp.sum(p["3.weight"] ** 2)
        return anp.sum(weights * plain_loss(z, y)) / weights.sum() + 0.05 * squares

    value, gradient = objective.slope_at(vector)
    product = hessian_product(objective, vector, direction[:, None])[:, 0]
    close = {"rtol": 1e-9, "atol": 1e-11}
    np.testing.assert_allclose(value, plain(vector), **close)
    np.testing.assert_allclose(gradient, autograd.grad(plain)(vector), **close)
    np.testing.assert_allclose(product, autograd.make_hvp(plain)(vector)[0](direction), **close)
    ml.assert_gradients(objective, order=2)
