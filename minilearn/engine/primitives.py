"""The operations that autograd traces as one step each, with the derivative rule of each.

autograd's cost is for each step, whatever the size of the arrays, so a whole formula is made one
primitive. A rule gets the gradient g of the result, the result, and the arguments. Every rule is
made of traceable operations, so it can be differentiated again.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import autograd.numpy as anp
import numpy as np
import scipy
from autograd.extend import defvjp_argnums
from autograd.tracer import isbox

from minilearn.engine.autodiff import fused
from minilearn.engine.checks import Array, NotFiniteError, is_finite, listing
from minilearn.engine.matrix import is_sparse, matrix
from minilearn.engine.tracing import getval, named, opaque

# Up to this many numbers, the formula with the fewest calls of NumPy is the quickest. Beyond it,
# the quickest is the one whose functions are vectorised.
FEW_NUMBERS = 128
MINIBATCH_ROWS = 1024  # a longer array is a block of large data, which `Matrix` multiplies
NORM_GUARD = 1e-6  # PyTorch adds this to the norm when it clips, so we do, to get its numbers


def as_dtype(value: Any, dtype: Any) -> Any:
    """`value` as an array of this type. It is not copied if it already is one."""
    if (value.__class__ is np.ndarray and value.dtype == dtype) or isbox(value):
        return value
    return _as_array(value, dtype)


_as_array, copy_as = opaque(np.asarray), opaque(np.array)


# Linear layers. These are not opaque, so that compiled code shows x @ weight and x.T @ dz.


@opaque
def times(x: Any, b: Array) -> Array:
    return matrix(x).times(b)


@opaque
def transposed_times(x: Any, b: Array) -> Array:
    return matrix(x).transposed_times(b)


def _is_minibatch(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 2 and len(x) <= MINIBATCH_ROWS


_PRODUCT_RULES = (
    lambda dz, z, x, weight, *_: matmul(dz, weight.T),
    lambda dz, z, x, weight, *_: _transposed_matmul(x, dz),
)


@fused(*_PRODUCT_RULES, is_opaque=False)
def matmul(x: Any, b: Array) -> Array:
    """`x @ b`, where `x` may be sparse."""
    if not _is_minibatch(x):
        return times(x, b)
    return x @ b if len(b) > 1 else x.dot(b)  # `@` makes no use of BLAS for an outer product


@fused(lambda g, _, x, b: matmul(b, g.T), lambda g, _, x, b: matmul(x, g), is_opaque=False)
def _transposed_matmul(x: Any, b: Array) -> Array:
    """`x.T @ b`, summed over any leading axes."""
    return x.T @ b if _is_minibatch(x) else transposed_times(x, b)


@fused(*_PRODUCT_RULES, lambda dz, *_: _column_sums(dz), is_opaque=False)
def affine(x: Any, weight: Array, bias: Array) -> Array:
    """`x @ weight + bias`."""
    return named(matmul.fun(x, weight) + bias, "z")


@fused(lambda h, _, g: h + np.zeros(g.shape))
def _column_sums(g: Array) -> Array:
    """The sum over all axes but the last. A product with ones is quicker than `sum`."""
    return ones(len(g), g.dtype).dot(g) if g.ndim == 2 else g.sum(axis=tuple(range(g.ndim - 1)))


@fused(
    lambda g, _, table, ids: _sums_by_id(g, ids, table.shape),
    lambda g, _, table, ids: np.zeros(ids.shape),
)
def look_up(table: Array, ids: Any) -> Array:
    """`table[ids]`."""
    ids = np.asarray(ids)
    if ids.dtype == np.float32 and len(table) > 2**24:
        raise ValueError("float32 cannot tell over 2**24 items apart. Keep this model in float64.")
    if (wrong := ids[(ids < 0) | (ids >= len(table)) | (ids != np.floor(ids))]).size:
        raise ValueError(
            f"This Embedding takes the whole numbers 0 to {len(table) - 1}, but its input holds "
            f"{listing(np.unique(wrong))}. Number the items from 0, or make it with a larger count."
        )
    return table.take(ids.astype(int), axis=0)


@fused(lambda h, _, g, ids, shape: look_up(h, ids))
def _sums_by_id(g: Array, ids: Any, shape: tuple[int, ...]) -> Array:
    """The sum of g's rows for each id. `np.add.at` is much quicker on single cells than on rows."""
    cells = np.asarray(ids, int)[..., None] * shape[1] + np.arange(shape[1])
    sums = np.zeros(shape, g.dtype)
    np.add.at(sums.ravel(), cells.ravel(), g.ravel())
    return sums


# Activations


@fused(lambda g, p, z: g * (p * sigmoid(-z)))  # sigmoid(-z) is 1 - p, with all its digits
def sigmoid(z: Array) -> Array:
    """1 / (1 + exp(-z))."""
    if getattr(z, "size", 1) <= FEW_NUMBERS:
        return scipy.special.expit(z)
    with np.errstate(over="ignore"):  # exp(-z) may be infinite, which gives the right 0
        return 1 / (1 + np.exp(-z))


def _shifted(z: Array) -> Array:
    """z - max(z), in column order, in which NumPy sums over a few classes much faster."""
    z = np.asfortranarray(z)
    return z - z.max(axis=-1, keepdims=True)


@fused(lambda g, p, z: p * (g - (g * p).sum(axis=-1, keepdims=True)))
def softmax(z: Array) -> Array:
    exp = np.exp(_shifted(z))
    return exp / exp.sum(axis=-1, keepdims=True)


@fused(lambda g, t, z: g * (1 - t * t))
def tanh(z: Array) -> Array:
    return np.tanh(z)


@fused(lambda g, _, z: g * (z > 0.0))
def relu(z: Array) -> Array:
    return np.maximum(z, 0.0)


def dropout(x: Any, p: float, seed: tuple[Any, ...]) -> Any:
    """Each entry is 0 with probability `p`, and otherwise `x / (1 - p)`."""
    if is_sparse(x):
        return _sparse_dropout(x, p, *seed)
    return x * dropout_mask(p, x.shape, np.result_type(getval(x), 0.5), *seed)


@opaque
def dropout_mask(p: float, shape: tuple[int, ...], dtype: Any, *seed: Any) -> Array:
    is_kept = np.random.default_rng([int(part) for part in seed]).random(shape) >= p
    return np.divide(is_kept, 1 - p, dtype=dtype)


@opaque
def _sparse_dropout(x: Any, p: float, *seed: Any) -> Any:
    x = x.copy()
    x.data *= dropout_mask(p, x.data.shape, x.dtype, *seed)
    return x


# Losses


@fused(lambda g, _, z, y: g * (sigmoid(z) - y))
def log_loss(z: Array, y: Array) -> Array:
    """-y log(p) - (1 - y) log(1 - p) at p = sigmoid(z), with all its digits in both tails."""
    yz = y * z
    if z.size <= FEW_NUMBERS:
        return np.logaddexp(-yz, z - yz)
    return np.maximum(z, 0) - yz + np.log1p(np.exp(-np.abs(z)))


@fused(lambda g, _, z, y: g[:, None] * (softmax(z) - y))
def cross_entropy(z: Array, y: Array) -> Array:
    """-sum(y log(p)) for each row at p = softmax(z). Each row of y must sum to 1."""
    z = _shifted(z)
    return np.log(np.exp(z).sum(axis=1)) - np.einsum("ij,ij->i", y, z)


def xlogy(y: Array, p: Any) -> Any:
    """`y * log(p)`, which is 0 where y is 0."""
    with np.errstate(divide="ignore"):
        return y * anp.log(p + (y == 0))


@opaque
def one_hot(y: Array, width: int, dtype: Any = float) -> Array:
    """Class numbers as rows of probabilities. Such rows are passed through."""
    return y if y.shape[1] == width else (np.arange(width)[:, None] == y.T).astype(dtype).T


def _no_gradient(*_: Any) -> Any:
    raise TypeError(
        "ZeroOneLoss is flat almost everywhere, so it has no gradient to follow. "
        "Train it with RandomPerturbation(), or keep this optimizer and use BCELoss()."
    )


@fused(_no_gradient)
def zero_one(z: Array, y: Array) -> Array:
    """1 for each row whose scores predict another class than its label. NaN if any score is."""
    if z.shape[1] == 1:
        wrong = (z > 0) != y
    else:
        wrong = z.argmax(axis=1) != (y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0])
    return wrong + np.nan if math.isnan(np.vdot(z, z)) else wrong.astype(float)


# Sums and means


@lru_cache(maxsize=8)
def ones(count: int, dtype: Any = float) -> Array:
    """The weights of rows that all weigh the same."""
    (array := np.ones(count, dtype)).setflags(write=False)
    return array


@fused(lambda g, _, losses, weights: g * weights.reshape(losses.shape))
def weighted_sum(losses: Array, weights: Array) -> float:
    """`sum(weights * losses)`. A row of no weight adds nothing, even if its loss is NaN."""
    total = weights.dot(losses).item()
    return (
        total if math.isfinite(total) else weights.dot(np.where(weights, losses.ravel(), 0)).item()
    )


@fused()  # its rule follows
def weighted_mean(losses: Array, weights: Array, total: float) -> float:
    """`weighted_sum(losses, weights) / total`."""
    return weighted_sum.fun(losses, weights) / total


def _mean_rule(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Any:
    losses, weights, total = args

    def backward(g: Any) -> tuple[Any]:
        return (g / total * weights.reshape(losses.shape),)

    backward.divisor = total  # type: ignore[attr-defined]  # `value_and_grad` divides by it last
    return backward


defvjp_argnums(weighted_mean, _mean_rule)


@opaque
def clipping_factor(max_norm: float, names: tuple[str, ...], *arrays: Array) -> float:
    """What scales the arrays down to a joint norm of `max_norm`, or 1 if they are within it."""
    if bad := [name for name, array in zip(names, arrays) if not is_finite(array)]:
        raise NotFiniteError(f"The gradient of {listing(bad)} holds NaN or infinity.")
    norm = math.hypot(*(scipy.linalg.norm(a.ravel(), check_finite=False) for a in arrays))
    return min(max_norm / (norm + NORM_GUARD), 1.0) if norm else 1.0
