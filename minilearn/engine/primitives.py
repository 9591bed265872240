"""The operations that autograd traces as one step each, because its cost is per step.

Every derivative rule is made of traceable operations, so it can be differentiated again. Whatever
looks at the values in an array does so inside a primitive, so a step can be recorded and replayed.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from autograd.extend import defvjp

from minilearn.engine.autodiff import constant, fused
from minilearn.engine.checks import Array, listing
from minilearn.engine.matrix import matrix


@fused
def matmul(a: Any, b: Array) -> Array:
    """`a @ b`, where `a` may be sparse."""
    return matrix(a).times(b)


@fused
def _transposed_matmul(a: Any, b: Array) -> Array:
    """`a.T @ b`, summed over any leading axes."""
    return matrix(a).transposed_times(b)


@fused
def affine(x: Any, weight: Array, bias: Array) -> Array:
    """`x @ weight + bias`."""
    z = matrix(x).times(weight)
    z += bias
    return z


@fused
def _column_sums(g: Array) -> Array:
    """The sum over all axes but the last."""
    return np.add.reduce(g, 0 if g.ndim == 2 else tuple(range(g.ndim - 1)))


_PRODUCT_RULES = (
    lambda ans, a, b, *_: lambda g: matmul(g, b.T),
    lambda ans, a, b, *_: lambda g: _transposed_matmul(a, g),
)
defvjp(matmul, *_PRODUCT_RULES)
defvjp(affine, *_PRODUCT_RULES, lambda *_: _column_sums)
defvjp(_column_sums, lambda ans, g: lambda h: h + np.zeros(g.shape))
defvjp(
    _transposed_matmul,
    lambda ans, a, b: lambda g: matmul(b, g.T),
    lambda ans, a, b: lambda g: matmul(a, g),
)


@fused
def weighted_sum(losses: Array, weights: Array) -> float:
    """`sum(weights * losses)`. Several losses in a row share its weight. No weight, no part."""
    shares = _shares(weights, losses.shape)
    total = np.vdot(shares, losses)
    return total if math.isfinite(total) else np.vdot(shares, np.where(shares > 0, losses, 0))


@constant
def _shares(weights: Array, shape: tuple[int, ...]) -> Array:
    if shape[1:] in ((), (1,)):
        return weights.reshape(shape)
    return np.broadcast_to(weights[:, None] / shape[1], shape)


defvjp(weighted_sum, lambda ans, losses, weights: lambda g: g * _shares(weights, losses.shape))


@fused
def look_up(table: Array, ids: Any) -> Array:
    """`table[ids]`."""
    ids = np.asarray(ids)
    if (wrong := ids[(ids < 0) | (ids >= len(table)) | (ids != np.floor(ids))]).size:
        raise ValueError(
            f"This Embedding takes the whole numbers 0 to {len(table) - 1}, but its input holds "
            f"{listing(np.unique(wrong))}. Number the items from 0, or make it with a larger count."
        )
    return table.take(ids.astype(int), axis=0)


@fused
def _sums_by_id(g: Array, ids: Any, shape: tuple[int, ...]) -> Array:
    sums = np.zeros(shape)
    np.add.at(sums, np.asarray(ids, int), g)
    return sums


defvjp(look_up, lambda ans, table, ids: lambda g: _sums_by_id(g, ids, table.shape), None)
defvjp(_sums_by_id, lambda ans, g, ids, shape: lambda h: look_up(h, ids))


@constant
def dropout_mask(p: float, shape: tuple[int, ...], *seed: Any) -> Array:
    """0 with probability `p`, and otherwise `1 / (1 - p)`."""
    return (np.random.default_rng([int(part) for part in seed]).random(shape) >= p) / (1 - p)


@constant
def _exp_abs(z: Array) -> Array:
    """exp(-|z|). The sigmoid and all its derivatives share it."""
    return np.exp(-np.abs(z))


@fused
def sigmoid(z: Array) -> Array:
    """1 / (1 + exp(-z)), arranged so that neither tail overflows or loses digits."""
    return np.exp(np.minimum(z, 0)) / (1 + _exp_abs.fun(z))


@fused
def _sigmoid_derivative(z: Array, e: Array) -> Array:
    """p (1 - p), right in both tails. `e` is exp(-|z|)."""
    return e / (1 + e) ** 2


@constant
def _exp_shifted(z: Array) -> Array:
    """exp(z - max(z)). The softmax and the cross-entropy share it."""
    return np.exp(z - z.max(axis=-1, keepdims=True))


@fused
def _softmax(z: Array, e: Array) -> Array:
    return e / e.sum(axis=-1, keepdims=True)


def softmax(z: Any) -> Any:
    return _softmax(z, _exp_shifted(z))


@fused
def tanh(z: Array) -> Array:
    return np.tanh(z)


@fused
def relu(z: Array) -> Array:
    return np.maximum(z, 0)


defvjp(sigmoid, lambda p, z: lambda g: g * _sigmoid_derivative(z, _exp_abs(z)))
defvjp(_sigmoid_derivative, lambda ans, z, e: lambda g: -g * ans * tanh(z / 2))
defvjp(_softmax, lambda p, z, e: lambda g: p * (g - (g * p).sum(axis=-1, keepdims=True)))
defvjp(tanh, lambda t, z: lambda g: g * (1 - t * t))
defvjp(relu, lambda r, z: lambda g: g * (z > 0))


def binary_cross_entropy(z: Any, y: Array) -> Any:
    """-y log(p) - (1 - y) log(1 - p) at p = sigmoid(z), without forming p."""
    return _log_loss(z, y, _exp_abs(z))


@fused
def _log_loss(z: Array, y: Array, e: Array) -> Array:
    return np.maximum(z, 0) - z * y + np.log1p(e)


@fused
def _times_residual(g: Array, z: Array, y: Array, e: Array) -> Array:
    """g (sigmoid(z) - y), which keeps its digits where the two nearly cancel."""
    return ((~np.signbit(z) - y) - np.copysign(e / (1 + e), z)) * g


defvjp(_log_loss, lambda ans, z, y, e: lambda g: _times_residual(g, z, y, e))
defvjp(
    _times_residual,
    lambda ans, g, z, y, e: lambda h: _times_residual(h, z, y, e),
    lambda ans, g, z, y, e: lambda h: _sigmoid_derivative(z, e) * g * h,
)


def cross_entropy(z: Any, y: Array) -> Any:
    """-sum(y log(p)) for each row at p = softmax(z), without forming p. Rows of y sum to 1."""
    return _cross_entropy(z, y, _exp_shifted(z))


@fused
def _cross_entropy(z: Array, y: Array, e: Array) -> Array:
    return np.log(e.sum(axis=1)) - (y * (z - z.max(axis=1, keepdims=True))).sum(axis=1)


defvjp(_cross_entropy, lambda ans, z, y, e: lambda g: g[:, None] * (_softmax(z, e) - y))


@constant
def one_hot(y: Array, width: int) -> Array:
    """Class numbers as rows of probabilities. Such rows are passed through."""
    return y if y.shape[1] == width else (np.arange(width)[:, None] == y.T).astype(float).T


@fused
def zero_one(z: Array, y: Array) -> Array:
    """1 for each row whose scores predict another class than its own. NaN if any score is."""
    if z.shape[1] == 1:
        wrong = (z > 0) != y
    else:
        wrong = z.argmax(axis=1) != (y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0])
    return wrong + np.nan if math.isnan(np.vdot(z, z)) else wrong.astype(float)


def _no_gradient(*_: Any) -> Any:
    raise TypeError(
        "ZeroOneLoss is flat almost everywhere, so it has no gradient to follow. "
        "Train it with RandomPerturbation(), or keep this optimizer and use BCELoss()."
    )


defvjp(zero_one, _no_gradient)
