"""The built-in layers. Each `forward` is the layer's formula, and is what runs in training.

`affine`, `sigmoid` and the like are NumPy formulas that autograd differentiates in one step. They
are in engine/primitives.py, each beside its derivative.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import autograd.numpy as anp
import numpy as np

from minilearn import refusals
from minilearn.engine.checks import Array, Seed, check_amount, check_count, check_fraction
from minilearn.engine.forward import current
from minilearn.engine.frames import to_pandas
from minilearn.engine.inputs import column_names
from minilearn.engine.links import apply_link
from minilearn.engine.matrix import is_sparse
from minilearn.engine.primitives import (
    affine,
    dropout,
    look_up,
    matmul,
    relu,
    sigmoid,
    softmax,
    tanh,
)
from minilearn.engine.sources import column_moments
from minilearn.module import Module, Parameter


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape `(in, out)` and `bias` of shape `(out,)`.

    Weights start uniform within ±1/sqrt(in), and the bias at zero. A single output has no symmetry
    to break, so its weights start at a quarter of that, where small steps can still turn them.

    >>> Linear(3, 2, rng=0)(np.ones((5, 3))).shape
    (5, 2)
    """

    static_graph = True

    def __init__(
        self, in_features: int, out_features: int = 1, bias: bool = True, rng: Seed = None
    ) -> None:
        rows = check_count("in_features", in_features, least=0)
        shape = rows, check_count("out_features", out_features)
        limit = (0.25 if out_features == 1 else 1) / max(rows, 1) ** 0.5
        self.weight = Parameter(np.random.default_rng(rng).uniform(-limit, limit, shape))
        self.bias = Parameter(np.zeros(out_features)) if bias else None

    def forward(self, x: Any) -> Any:
        refusals.check_width(self, x)
        if self.bias is None:
            return matmul(x, self.weight.value)  # x @ weight
        return affine(x, self.weight.value, self.bias.value)  # x @ weight + bias

    @property
    def input_width(self) -> int:
        return len(self.weight.stored)

    def __repr__(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{type(self).__name__}({self.weight.shape[0]}, {self.weight.shape[1]}{bias})"


class Sigmoid(Module):
    """p = 1 / (1 + exp(-z)), which turns the logit z into the probability of label 1.

    >>> Sigmoid()([[0.0]])
    array([[0.5]])
    """

    static_graph = True

    def forward(self, z: Any) -> Any:
        # This is sigmoid(z). It also notes z beside the result, where `logits_of` looks it up.
        return apply_link(sigmoid, z)


class Softmax(Module):
    """p = exp(z) / sum(exp(z)) along each row, which gives one probability for each class.

    >>> Softmax()([[1.0, 1.0]])
    array([[0.5, 0.5]])
    """

    static_graph = True

    def forward(self, z: Any) -> Any:
        return apply_link(softmax, z)  # softmax(z), with z noted as in Sigmoid


class Sequential(Module):
    """Layers applied in turn. They are named `0`, `1`, ..., and `model[0]` is the first.

    >>> list(Sequential(Linear(8, 1), Sigmoid()).parameters())
    ['0.weight', '0.bias']
    """

    static_graph = True

    def __init__(self, *layers: Module) -> None:
        refusals.check_layers(layers)
        self.layers = layers

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def children(self) -> Iterator[tuple[str, Any]]:
        yield from ((str(i), layer) for i, layer in enumerate(self.layers))
        yield from (child for child in super().children() if child[0] != "layers")

    @property
    def columns(self) -> list[Any] | None:
        """The column names are kept by the first layer, because that layer reads the columns."""
        return self.layers[0].columns

    @columns.setter
    def columns(self, names: list[Any] | None) -> None:
        self.layers[0].columns = names

    @property
    def input_width(self) -> int | None:
        return self.layers[0].input_width

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)


class Tanh(Module):
    """(exp(x) - exp(-x)) / (exp(x) + exp(-x)), the hyperbolic tangent.

    >>> Tanh()([[0.0, 100.0]])
    array([[0., 1.]])
    """

    static_graph = True

    def forward(self, x: Any) -> Any:
        return tanh(x)


class ReLU(Module):
    """max(x, 0). Its derivative at 0 is taken as 0.

    >>> ReLU()([[-1.0, 2.0]])
    array([[0., 2.]])
    """

    static_graph = True

    def forward(self, x: Any) -> Any:
        return relu(x)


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
            refusals.check_uncentred(mean)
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
        refusals.check_dense(self, x)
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
        refusals.check_dense(self, x)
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
