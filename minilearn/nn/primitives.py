"""The operations that autograd traces as one step each, because its cost is per step.

Every derivative rule is made of traceable operations, so it can be differentiated again.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

from minilearn.arrays import Array, Matrix


@primitive
def product(a: Matrix, b: Array) -> Array:
    """`a @ b`, where `a` may be sparse."""
    if not isinstance(a, np.ndarray):
        return a @ b
    # `@` holds the GIL when its result is small, and `dot` copies what is not contiguous.
    dot: Any = np.dot if a.flags.forc else np.matmul
    if 1 < b.shape[1] <= 16:  # column order, in which NumPy reduces over classes much faster
        return dot(b.T, a.T).T
    if dot is np.matmul and b.shape[1] == 1 and len(a) <= 500:
        return np.einsum("ij,j->i", a, b[:, 0])[:, None]
    return dot(a, b)


@primitive
def affine(x: Matrix, weight: Array, bias: Array) -> Array:
    z = product.fun(x, weight)
    z += bias
    return z


_PRODUCT_RULES = (
    lambda ans, a, b, *_: lambda g: product(g, b.T),
    lambda ans, a, b, *_: lambda g: product(a.T, g),
)
defvjp(product, *_PRODUCT_RULES)
defvjp(affine, *_PRODUCT_RULES, lambda ans, *_: lambda g: g.sum(axis=0))


def _tail(z: Any) -> Array:
    """exp(-|z|), as plain numbers. A logistic function and all its derivatives share it."""
    return np.exp(-np.abs(getval(z)))


@primitive
def sigmoid(z: Array) -> Array:
    """1 / (1 + exp(-z)), arranged so that neither tail overflows or loses digits."""
    return np.exp(np.minimum(z, 0)) / (1 + _tail(z))


@primitive
def _bell(z: Array, tail: Array) -> Array:
    """The sigmoid's derivative, p (1 - p), right in both tails."""
    return tail / (1 + tail) ** 2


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


defvjp(sigmoid, lambda p, z: lambda g: g * _bell(z, _tail(z)))
defvjp(_bell, lambda bell, z, tail: lambda g: -g * bell * tanh(z / 2))
defvjp(softmax, lambda p, z: lambda g: p * (g - (g * p).sum(axis=-1, keepdims=True)))
defvjp(tanh, lambda t, z: lambda g: g * (1 - t * t))
defvjp(relu, lambda r, z: lambda g: g * (z > 0))

LINKS: dict[str | None, Any] = {"sigmoid": sigmoid, "softmax": softmax, None: lambda z: z}


def binary_cross_entropy(z: Any, y: Array) -> Any:
    """-y log(p) - (1 - y) log(1 - p) at p = sigmoid(z), without forming p."""
    return _log_loss(z, y, _tail(z))


@primitive
def _log_loss(z: Array, y: Array, tail: Array) -> Array:
    return np.maximum(z, 0) - z * y + np.log1p(tail)


@primitive
def _times_residual(g: Array, z: Array, y: Array, tail: Array) -> Array:
    """g (sigmoid(z) - y), which keeps its digits where the two nearly cancel."""
    return ((~np.signbit(z) - y) - np.copysign(tail / (1 + tail), z)) * g


defvjp(_log_loss, lambda ans, z, y, tail: lambda g: _times_residual(g, z, y, tail))
defvjp(
    _times_residual,
    lambda ans, g, z, y, tail: lambda h: _times_residual(h, z, y, tail),
    lambda ans, g, z, y, tail: lambda h: _bell(z, tail) * g * h,
)


@primitive
def cross_entropy(z: Array, y: Array) -> Array:
    """-sum(y log(p)) for each row at p = softmax(z), without forming p. Rows of y sum to 1."""
    z = z - z.max(axis=1, keepdims=True)
    return np.log(np.exp(z).sum(axis=1)) - (y * z).sum(axis=1)


defvjp(cross_entropy, lambda ans, z, y: lambda g: g[:, None] * (softmax(z) - y))


@primitive
def half_squares(w: Array, factors: Array) -> float:
    """sum(factors * w²) / 2: the L2 penalty. einsum's sum, unlike BLAS's, ignores threads."""
    return float(np.einsum("i,i,i", factors, w, w)) / 2


defvjp(half_squares, lambda ans, w, factors: lambda g: g * factors * w)
