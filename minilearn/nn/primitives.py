"""The operations that autograd traces as one step each, because its cost is per step.

Every derivative rule is made of traceable operations, so it can be differentiated again.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

from minilearn.checks import Array
from minilearn.data.matrix import matrix


@primitive
def matmul(a: Any, b: Array) -> Array:
    """`a @ b`, where `a` may be sparse."""
    return matrix(a).times(b)


@primitive
def _transposed_matmul(a: Any, b: Array) -> Array:
    """`a.T @ b`, summed over any leading axes."""
    return matrix(a).transposed_times(b)


defvjp(
    matmul,
    lambda ans, a, b: lambda g: matmul(g, b.T),
    lambda ans, a, b: lambda g: _transposed_matmul(a, g),
)
defvjp(
    _transposed_matmul,
    lambda ans, a, b: lambda g: matmul(b, g.T),
    lambda ans, a, b: lambda g: matmul(a, g),
)


@primitive
def weighted_sum(losses: Array, weights: Array) -> float:
    """`sum(weights * losses)`. Several losses in a row share its weight. No weight, no part."""
    shares = _shares(weights, losses.shape)
    total = np.vdot(shares, losses)
    return total if np.isfinite(total) else np.vdot(shares, np.where(shares > 0, losses, 0))


def _shares(weights: Array, shape: tuple[int, ...]) -> Array:
    if shape[1:] in ((), (1,)):
        return weights.reshape(shape)
    return np.broadcast_to(weights[:, None] / shape[1], shape)


defvjp(weighted_sum, lambda ans, losses, weights: lambda g: g * _shares(weights, losses.shape))


def _exp_abs(z: Any) -> Array:
    """exp(-|z|), as plain numbers. The sigmoid and all its derivatives share it."""
    return np.exp(-np.abs(getval(z)))


@primitive
def sigmoid(z: Array) -> Array:
    """1 / (1 + exp(-z)), arranged so that neither tail overflows or loses digits."""
    return np.exp(np.minimum(z, 0)) / (1 + _exp_abs(z))


@primitive
def _sigmoid_derivative(z: Array, e: Array) -> Array:
    """p (1 - p), right in both tails. `e` is exp(-|z|)."""
    return e / (1 + e) ** 2


@primitive
def softmax(z: Array) -> Array:
    e = np.exp(z - z.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@primitive
def tanh(z: Array) -> Array:
    return np.tanh(z)


@primitive
def relu(z: Array) -> Array:
    return np.maximum(z, 0)


defvjp(sigmoid, lambda p, z: lambda g: g * _sigmoid_derivative(z, _exp_abs(z)))
defvjp(_sigmoid_derivative, lambda ans, z, e: lambda g: -g * ans * tanh(z / 2))
defvjp(softmax, lambda p, z: lambda g: p * (g - (g * p).sum(axis=-1, keepdims=True)))
defvjp(tanh, lambda t, z: lambda g: g * (1 - t * t))
defvjp(relu, lambda r, z: lambda g: g * (z > 0))


def binary_cross_entropy(z: Any, y: Array) -> Any:
    """-y log(p) - (1 - y) log(1 - p) at p = sigmoid(z), without forming p."""
    return _log_loss(z, y, _exp_abs(z))


@primitive
def _log_loss(z: Array, y: Array, e: Array) -> Array:
    return np.maximum(z, 0) - z * y + np.log1p(e)


@primitive
def _times_residual(g: Array, z: Array, y: Array, e: Array) -> Array:
    """g (sigmoid(z) - y), which keeps its digits where the two nearly cancel."""
    return ((~np.signbit(z) - y) - np.copysign(e / (1 + e), z)) * g


defvjp(_log_loss, lambda ans, z, y, e: lambda g: _times_residual(g, z, y, e))
defvjp(
    _times_residual,
    lambda ans, g, z, y, e: lambda h: _times_residual(h, z, y, e),
    lambda ans, g, z, y, e: lambda h: _sigmoid_derivative(z, e) * g * h,
)


@primitive
def cross_entropy(z: Array, y: Array) -> Array:
    """-sum(y log(p)) for each row at p = softmax(z), without forming p. Rows of y sum to 1."""
    z = z - z.max(axis=1, keepdims=True)
    return np.log(np.exp(z).sum(axis=1)) - (y * z).sum(axis=1)


defvjp(cross_entropy, lambda ans, z, y: lambda g: g[:, None] * (softmax(z) - y))
