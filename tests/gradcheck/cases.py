"""Planted mistakes, and correct gradients in awkward places.

A case is a function, a gradient function and a point, so that every checker can be given it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import erf, expit, logsumexp, softmax


class Case(NamedTuple):
    function: Callable
    gradient: Callable
    at: np.ndarray
    says: str = ""  # words that our report must hold


def words(report):
    return " ".join(str(report).split())


rng = np.random.default_rng(0)
M = 50
X, w, y = rng.normal(size=(M, 4)), rng.normal(size=4) / 2, rng.integers(0, 2, M).astype(float)
A, B, S = rng.normal(size=(3, 3, 3))
v, weights, long = rng.normal(size=6), rng.uniform(0.1, 3, M), rng.normal(size=500)
positive, ramp = np.abs(v) + 0.2, np.arange(1.0, 7)
X32, y32, w32 = (a.astype(np.float32) for a in (X, y, w))
MIXED = np.array([1e4, 1, 1e-4, 1])


def loss(w, X=X, y=y):
    return np.mean(np.logaddexp(0, X @ w) - y * (X @ w))


def slope(w, X=X, y=y):
    return X.T @ (expit(X @ w) - y) / len(y)


def ridge(w):
    return loss(w) + 0.05 * w @ w


def each(function, derivative, at, says=""):
    """The sum of a function of each entry."""
    return Case(lambda x: np.sum(function(x)), derivative, np.asarray(at), says)


def columns(scale, at=w, factor=1, says=""):
    x = X * scale
    return Case(lambda w: loss(w, x), lambda w: slope(w, x) * factor, at, says)


def changed(gradient, index, factor):
    gradient[index] *= factor
    return gradient


def huber(x):
    return np.where(np.abs(x) < 1, x * x / 2, np.abs(x) - 0.5)


def gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


def gelu_slope_by_tanh(x):
    t = np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    return (1 + t) / 2 + x * (1 - t * t) * (2 / np.pi) ** 0.5 * (1 + 0.134145 * x * x) / 2


def normalised(x):
    return (x - x.mean()) / x.std()


def normalised_slope(x):
    return (ramp - ramp.mean() - normalised(x) * np.mean(ramp * normalised(x))) / x.std()


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rosenbrock_slope(x):
    bend = x[1:] - x[:-1] ** 2
    return np.r_[-400 * x[:-1] * bend - 2 * (1 - x[:-1]), 0] + np.r_[0, 200 * bend]


def relu_loss(w):
    return np.mean((np.maximum(X @ w, 0) - y) ** 2)


def relu_slope(w):
    return 2 * X.T @ ((np.maximum(X @ w, 0) - y) * (X @ w > 0)) / M


def bilinear(W):
    return np.sum(np.tanh(A @ W) * B)


def bilinear_slope(W):
    return A.T @ (B / np.cosh(A @ W) ** 2)


MISTAKES = {
    "sum for a mean": Case(loss, lambda w: slope(w) * M, w, "50 rows"),
    "divided by the rows twice": Case(loss, lambda w: slope(w) / M, w, "0.02 times"),
    "n - 1 for n": Case(loss, lambda w: slope(w) * M / (M - 1), w, "constant factor"),
    "flipped sign": Case(loss, lambda w: -slope(w), w, "flipped sign"),
    "lost factor 2": each(np.square, lambda x: x, v, "0.5 times"),
    "transposed square": Case(bilinear, lambda W: bilinear_slope(W).T, S, "transposed"),
    "A for its transpose": Case(bilinear, lambda W: A @ (B / np.cosh(A @ W) ** 2), S),
    "labels as a column": Case(loss, lambda w: slope(w, y=y[:, None]), w, "wrong shape"),
    "forgotten penalty": Case(ridge, slope, w, "penalty"),
    "doubled penalty": Case(ridge, lambda w: slope(w) + 0.2 * w, w, "penalty"),
    "forgotten penalty of 1e-5": Case(lambda w: loss(w) + 5e-6 * w @ w, slope, w, "penalty"),
    "one entry 1% off": Case(loss, lambda w: changed(slope(w), 2, 1.01), w, "single entry"),
    "one entry of 500": each(np.sin, lambda x: changed(np.cos(x), 317, 1.1), long, "[317]"),
    "last row dropped": Case(loss, lambda w: slope(w, X[:-1], y[:-1]) * (M - 1) / M, w),
    "sample weights ignored": Case(
        lambda w: np.average(np.logaddexp(0, X @ w) - y * (X @ w), weights=weights), slope, w
    ),
    "labels broadcast to a square": Case(
        loss, lambda w: X.T @ (expit(X @ w)[:, None] - y).mean(axis=1) / M, w
    ),
    "sigmoid's slope applied twice": Case(
        loss, lambda w: X.T @ ((expit(X @ w) - y) * expit(X @ w) * expit(-X @ w)) / M, w
    ),
    "tanh's slope from its input": each(np.tanh, lambda x: 1 - x * x, v),
    "inner derivative forgotten": each(lambda x: np.sin(3 * x), lambda x: np.cos(3 * x), v),
    "product rule halved": each(lambda x: x * expit(x), expit, v),
    "softmax's diagonal only": Case(
        lambda x: ramp @ softmax(x), lambda x: ramp * softmax(x) * (1 - softmax(x)), v
    ),
    "mean and spread held constant": Case(
        lambda x: ramp @ normalised(x), lambda x: ramp / x.std(), v
    ),
    "2 A x for an unsymmetric A": Case(lambda x: x @ A @ x, lambda x: 2 * A @ x, v[:3]),
    "log10 taken for log": each(np.log10, lambda x: 1 / x, positive, "2.302585 times"),
    "leak of a leaky ReLU forgotten": each(
        lambda x: np.maximum(x, 0.01 * x), lambda x: 1.0 * (x > 0), [-1.0, 2, -3, 4]
    ),
    "Huber not clipped": each(huber, lambda x: x, [0.5, -2, 3]),
    "GELU with the slope of its approximation": each(gelu, gelu_slope_by_tanh, v),
    "repeated index assigned, not added": Case(
        lambda x: np.sum(x[[0, 1, 1, 2]] ** 2), lambda x: 2 * x, v[:3], "single entry"
    ),
    "gradient cut to integers": each(np.square, lambda x: np.trunc(2 * x), 3 * v),
    "NaN from 0 log 0": each(lambda x: x**3, lambda x: 3 * x**3 / x, [0.0, 1, 2], "nan at [0]"),
    "flipped sign at size 1e-6": Case(
        lambda w: 1e-6 * loss(w), lambda w: -1e-6 * slope(w), w, "flipped sign"
    ),
    "zero for a gradient of 1e-8": Case(lambda w: 1e-8 * loss(w), np.zeros_like, w, "is zero"),
    "factor 1.0001": Case(loss, lambda w: 1.0001 * slope(w), w, "1.0001 times"),
    "sign of a column of 1e-4 beside one of 1e4": columns(
        MIXED, w / MIXED, np.array([1, 1, -1, 1]), "single entry"
    ),
    "factor 2 in float32": Case(
        lambda w: loss(w.astype(np.float32), X32, y32), lambda w: 2 * slope(w), w32, "factor"
    ),
    "5% off with 1e6 added": Case(lambda w: loss(w) + 1e6, lambda w: 1.05 * slope(w), w, "1.05"),
    "abs with slope 1, at 0": each(np.abs, np.ones_like, [0.0], "kink"),
    "wrong branch at a tie": each(
        lambda z: np.logaddexp(0, z),
        lambda z: (z > 0) - np.sign(z) * expit(-np.abs(z)),
        [0.0, 1, -1],
        "tie",
    ),
    "sum for a mean, at the minimum": Case(
        lambda x: np.mean((x - y) ** 2), lambda x: 2 * np.sum(x - y, keepdims=True), y.mean()[None]
    ),
    "clipped far in the tail": each(expit, lambda z: np.maximum(expit(z), 1e-7), [-20.0, -25]),
}

AWKWARD = {
    "float32 point": Case(loss, slope, w32),
    "float32 data and point": Case(lambda w: loss(w, X32, y32), lambda w: slope(w, X32, y32), w32),
    "float32 inside": Case(lambda w: loss(w.astype(np.float32), X32, y32), slope, w),
    "float32 inside, float64 penalty": Case(
        lambda w: loss(w.astype(np.float32), X32, y32) + 0.05 * w @ w,
        lambda w: slope(w) + 0.1 * w,
        w,
    ),
    "float32 gradient": Case(loss, lambda w: slope(w.astype(np.float32), X32, y32), w),
    "columns of 1e4": columns(1e4),
    "columns of 1e4, weights to match": columns(1e4, w / 1e4),
    "columns of 1e-4": columns(1e-4),
    "columns of 1e4 and 1e-4": columns(MIXED, w / MIXED),
    "columns of 1e7, zero weights": columns(1e7, np.zeros(4)),
    "timestamps": Case(
        lambda w: loss(w, 1.7e9 + 86400 * X), lambda w: slope(w, 1.7e9 + 86400 * X), w * 1e-9
    ),
    "1e6 added": Case(lambda w: loss(w) + 1e6, slope, w),
    "1e9 added": Case(lambda w: loss(w) + 1e9, slope, w),
    "1e6 added and taken away": Case(lambda w: loss(w) + 1e6 - 1e6, slope, w),
    "times 1e12": Case(lambda w: 1e12 * loss(w), lambda w: 1e12 * slope(w), w),
    "times 1e-12": Case(lambda w: 1e-12 * loss(w), lambda w: 1e-12 * slope(w), w),
    "value rounded to 8 places": Case(lambda w: np.round(loss(w), 8), slope, w),
    "ReLU at 0": each(lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0), [0.0, 1, -1], "kink"),
    "ReLU of zero weights": Case(relu_loss, relu_slope, np.zeros(4), "kink"),
    "ReLU 1e-8 from 0": each(lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0), [1e-8, -1e-8]),
    "L1 with zeros": each(np.abs, np.sign, [0.0, 2, 0, -1], "kink"),
    "tied maximum": Case(np.max, lambda x: np.eye(3)[x.argmax()], np.array([2.0, 2, 1]), "kink"),
    "hinge on the margin": each(
        lambda x: np.maximum(1 - x, 0), lambda x: -1.0 * (x < 1), [1.0, 0.3], "kink"
    ),
    "Huber at its joint": each(huber, lambda x: np.clip(x, -1, 1), [1.0, -1, 0.2]),
    "log near 0": each(np.log, lambda x: 1 / x, [1e-7, 1e-3, 2]),
    "square root near 0": each(np.sqrt, lambda x: 0.5 / np.sqrt(x), [1e-10, 1]),
    "edge of the domain": each(lambda x: x**1.5, lambda x: 1.5 * x**0.5, [0.0, 0, 1]),
    "near a pole": each(np.tan, lambda x: np.cos(x) ** -2, [np.pi / 2 - 1e-5]),
    "fast oscillation": each(lambda x: np.sin(1e5 * x), lambda x: 1e5 * np.cos(1e5 * x), v),
    "sine far from 0": each(np.sin, np.cos, v + 1e8),
    "steep tanh": each(lambda x: np.tanh(1e6 * x), lambda x: 1e6 / np.cosh(1e6 * x) ** 2, [0.0]),
    "exponentials of all sizes": each(np.exp, np.exp, [-30.0, 0, 30]),
    "saturated sigmoid": each(expit, lambda z: expit(z) * expit(-z), [-40.0, 0, 40]),
    "logsumexp at 1000": Case(logsumexp, softmax, v + 1000),
    "large point": each(np.square, lambda x: 2 * x, v * 1e10),
    "near Rosenbrock's minimum": Case(rosenbrock, rosenbrock_slope, 1 + 1e-9 * v),
    "normalised, with little spread": Case(
        lambda x: ramp @ normalised(x), normalised_slope, 1 + 1e-4 * v
    ),
    "nearly singular determinant": Case(
        lambda W: np.linalg.slogdet(W)[1],
        lambda W: np.linalg.inv(W).T,
        np.ones((3, 3)) + 1e-5 * S,
    ),
    "an unused entry": Case(lambda x: x[0] ** 3, lambda x: np.array([3 * x[0] ** 2, 0]), v[:2]),
    "500 entries": each(np.sin, np.cos, long),
}
