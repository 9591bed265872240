"""Layers that scale, normalise, look up or drop their input. The core does not depend on them."""

from __future__ import annotations

from typing import Any

import autograd.numpy as anp
import numpy as np

from minilearn import refusals
from minilearn.engine.checks import Array, Seed, check_amount, check_count, check_fraction
from minilearn.engine.forward import current
from minilearn.engine.inputs import column_names, to_pandas
from minilearn.engine.matrix import is_sparse
from minilearn.engine.primitives import dropout, look_up
from minilearn.engine.sources import column_moments
from minilearn.module import Module, Parameter


class Standardize(Module):
    """`(x - mean) / scale`, with each column's mean and standard deviation in `X_train`.

    A constant column keeps the scale 1. Sparse data is only scaled, so that it stays sparse.

    >>> Standardize([[10], [30]])([[20], [40]])
    array([[0.],
           [2.]])
    """

    static_graph = True
    buffers = ("mean", "scale")

    def __init__(self, X_train: Any) -> None:
        self.columns = column_names(X_train := to_pandas(X_train))
        moments = column_moments(X_train)
        self.mean: Array = moments.mean * (not is_sparse(X_train))
        self.scale: Array = np.where(moments.std > 0, moments.std, 1)

    def forward(self, x: Any) -> Any:
        refusals.check_width(self, x)
        mean, scale = self.mean, self.scale
        if getattr(x, "dtype", None) == np.float32:
            mean, scale = mean.astype(x.dtype), scale.astype(x.dtype)
        if is_sparse(x):
            if mean.any():
                raise ValueError(
                    "This Standardize centres its input, which would make sparse data dense. "
                    "Make it from the sparse training data, or pass X.toarray()."
                )
            return x.multiply(1 / scale).tocsr()
        return (x - mean) / scale

    @property
    def input_width(self) -> int:
        return len(self.mean)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.mean)} columns)"


class LayerNorm(Module):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis of each row.

    `weight` starts at 1 and `bias` at 0. Both have shape `(features,)`.

    >>> LayerNorm(2)([[10, 30]]).round(3)
    array([[-1.,  1.]])
    """

    static_graph = True
    buffers = ("eps",)

    def __init__(self, features: int, eps: float = 1e-5) -> None:
        self.weight = Parameter(np.ones(check_count("features", features)))
        self.bias = Parameter(np.zeros(features))
        self.eps = check_amount("eps", eps)

    def forward(self, x: Any) -> Any:
        _check_dense(self, x)
        refusals.check_width(self, x)
        centred = x - anp.sum(x, axis=-1, keepdims=True) / self.input_width
        variance = anp.sum(centred * centred, axis=-1, keepdims=True) / self.input_width
        return centred / anp.sqrt(variance + self.eps) * self.weight.value + self.bias.value

    @property
    def input_width(self) -> int:
        return self.weight.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.input_width}, eps={self.eps})"


class Embedding(Module):
    """`weight[x]`: `size` trainable numbers for each whole number from 0 to `count - 1`.

    An input of shape `(n, k)` gives `(n, k, size)`. The weights start standard normal.

    >>> Embedding(10, 3, rng=0)([[0, 9], [4, 4]]).shape
    (2, 2, 3)
    """

    static_graph = True

    def __init__(self, count: int, size: int, rng: Seed = None) -> None:
        shape = check_count("count", count), check_count("size", size)
        self.weight = Parameter(np.random.default_rng(rng).standard_normal(shape))

    def forward(self, x: Any) -> Any:
        _check_dense(self, x)
        return look_up(self.weight.value, x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.weight.shape}"


class Dropout(Module):
    """In training, each entry is 0 with probability `p`, and else `x / (1 - p)`. Otherwise, `x`.

    >>> Dropout(0.5, rng=0)([[1.0, 2.0]])
    array([[1., 2.]])
    """

    static_graph = True
    buffers = ("p", "rng")

    def __init__(self, p: float = 0.5, rng: Seed = None) -> None:
        self.p, self.rng = check_fraction("p", p, usual=0.1), np.random.default_rng(rng)

    def forward(self, x: Any) -> Any:
        if self.training and self.is_random and (running := current.get()):
            return dropout(x, self.p, seed=running.next_seed(self))
        return x

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.p != 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.p})"


def _check_dense(layer: Module, x: Any) -> None:
    if is_sparse(x):
        raise ValueError(f"{layer!r} cannot take sparse data. Pass X.toarray().")
