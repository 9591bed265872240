"""The built-in layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

from minilearn.engine.checks import Array, Seed, check_amount, check_count, check_fraction
from minilearn.engine.forward import Output, apply_link, current
from minilearn.engine.frames import to_pandas
from minilearn.engine.inputs import column_names
from minilearn.engine.matrix import is_sparse
from minilearn.engine.primitives import (
    affine,
    dropout_mask,
    look_up,
    matmul,
    relu,
    sigmoid,
    softmax,
    tanh,
)
from minilearn.engine.sources import column_moments
from minilearn.module import Module
from minilearn.nn.parameter import Parameter

ONE_OUTPUT = 0.25  # the share of the usual range in which such a layer's weights start


def check_width(layer: Module, x: Any) -> None:
    if (shape := getval(x).shape)[-1:] != (layer.input_width,):
        raise ValueError(
            f"{layer!r} takes {layer.input_width} columns, but its input has shape {shape}. "
            "Give it the columns that it was made for, or make it with the input's width."
        )


def check_dense(layer: Module, x: Any) -> None:
    if is_sparse(x):
        raise ValueError(f"{layer!r} cannot take sparse data. Pass X.toarray().")


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape `(in, out)` and `bias` of shape `(out,)`.

    Weights start uniform within ±1/sqrt(in), and the bias at zero. A single output has no symmetry
    to break, so its weights start at a quarter of that, where small steps can still turn them.

    >>> Linear(3, 2, rng=0)(np.ones((5, 3))).shape
    (5, 2)
    """

    static_graph = is_affine = True

    def __init__(
        self, in_features: int, out_features: int = 1, bias: bool = True, rng: Seed = None
    ) -> None:
        rows = check_count("in_features", in_features, least=0)
        shape = rows, check_count("out_features", out_features)
        limit = (ONE_OUTPUT if out_features == 1 else 1) / max(rows, 1) ** 0.5
        self.weight = Parameter(np.random.default_rng(rng).uniform(-limit, limit, shape))
        self.bias = Parameter(np.zeros(out_features)) if bias else None

    def forward(self, x: Any) -> Any:
        check_width(self, x)
        if self.bias is None:
            return matmul(x, self.weight.value)
        return affine(x, self.weight.value, self.bias.value)

    @property
    def input_width(self) -> int:
        return self.weight.shape[0]

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        layer = cls(0, bias=False)
        layer.weight, layer.bias = parts["weight"], parts.get("bias")
        _, outputs = layer.weight.shape
        if layer.bias and layer.bias.shape != (outputs,):
            raise ValueError("a bias does not fit its weight")
        return layer

    def __repr__(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{type(self).__name__}({self.weight.shape[0]}, {self.weight.shape[1]}{bias})"


class Sigmoid(Module):
    """1 / (1 + exp(-x)): the probability of label 1. At a model's end, losses score its input.

    >>> Sigmoid()([[0.0]])
    array([[0.5]])
    """

    static_graph = True

    def forward(self, x: Any) -> Any:
        return apply_link(sigmoid, x)

    def logits(self, x: Any) -> Output:
        return Output(x, sigmoid)


class Softmax(Module):
    """exp(x) / sum(exp(x)) along each row: one probability for each class.

    >>> Softmax()([[1.0, 1.0]])
    array([[0.5, 0.5]])
    """

    static_graph = True

    def forward(self, x: Any) -> Any:
        return apply_link(softmax, x)

    def logits(self, x: Any) -> Output:
        return Output(x, softmax)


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
        check_width(self, x)
        if not is_sparse(x):
            return (x - self.mean) / self.scale
        if self.mean.any():
            raise ValueError(
                "This Standardize centres its input, which would make sparse data dense. "
                "Make it from the sparse training data, or pass X.toarray()."
            )
        return x.multiply(1 / self.scale).tocsr()

    @property
    def input_width(self) -> int:
        return len(self.mean)

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        return cls(np.zeros((1, len(parts["mean"]))))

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
        check_dense(self, x)
        check_width(self, x)
        centred = x - anp.mean(x, axis=-1, keepdims=True)
        variance = anp.mean(centred**2, axis=-1, keepdims=True)
        return centred / anp.sqrt(variance + self.eps) * self.weight.value + self.bias.value

    @property
    def input_width(self) -> int:
        return self.weight.shape[0]

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        layer = cls(parts["weight"].array.size, parts["eps"])
        if not parts["weight"].shape == parts["bias"].shape == layer.bias.shape:
            raise ValueError("a bias does not fit its weight")
        layer.weight, layer.bias = parts["weight"], parts["bias"]
        return layer

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.input_width}, eps={self.eps})"


class Embedding(Module):
    """`weight[x]`: for each whole number from 0 to `count - 1`, its own `size` trainable numbers.

    An input of shape `(n, k)` gives `(n, k, size)`. The weights start standard normal.

    >>> Embedding(10, 3, rng=0)([[0, 9], [4, 4]]).shape
    (2, 2, 3)
    """

    static_graph = True

    def __init__(self, count: int, size: int, rng: Seed = None) -> None:
        shape = check_count("count", count), check_count("size", size)
        self.weight = Parameter(np.random.default_rng(rng).standard_normal(shape))

    def forward(self, x: Any) -> Any:
        check_dense(self, x)
        return look_up(self.weight.value, x)

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        count, size = parts["weight"].shape
        layer = cls(count, size)
        layer.weight = parts["weight"]
        return layer

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.weight.shape}"


class Dropout(Module):
    """In training, each entry is 0 with probability `p`, and else `x / (1 - p)`. Outside it, `x`.

    >>> Dropout(0.5, rng=0)([[1.0, 2.0]])
    array([[1., 2.]])
    """

    static_graph = True
    buffers = ("p", "rng")

    def __init__(self, p: float = 0.5, rng: Seed = None) -> None:
        self.p, self.rng = check_fraction("p", p, usual=0.1), np.random.default_rng(rng)

    def forward(self, x: Any) -> Any:
        if not (self.training and self.is_random and (running := current.get())):
            return x
        if not is_sparse(x):
            return x * dropout_mask(self.p, x.shape, *running.next_seed(self))
        x = x.copy()
        x.data *= dropout_mask(self.p, x.data.shape, *running.next_seed(self))
        return x

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.p != 0

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        return cls(parts["p"], parts["rng"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.p})"


class Sequential(Module):
    """Layers applied in turn. They are named `0`, `1`, ..., and `model[0]` is the first.

    >>> list(Sequential(Linear(8, 1), Sigmoid()).parameters())
    ['0.weight', '0.bias']
    """

    static_graph = True

    def __init__(self, *layers: Module) -> None:
        if not layers or not all(isinstance(layer, Module) for layer in layers):
            raise TypeError(
                f"Sequential takes one or more modules, not {layers!r}. "
                "Write it as Sequential(Linear(8, 1), Sigmoid())."
            )
        self.layers = layers

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def logits(self, x: Any) -> Output:
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.layers[-1].logits(x)

    def children(self) -> Iterator[tuple[str, Any]]:
        yield from ((str(i), layer) for i, layer in enumerate(self.layers))
        yield from (child for child in super().children() if child[0] != "layers")

    @property
    def columns(self) -> list[Any] | None:
        """Those of the first layer, which is the one that reads them."""
        return self.layers[0].columns

    @columns.setter
    def columns(self, names: list[Any] | None) -> None:
        self.layers[0].columns = names

    @property
    def input_width(self) -> int | None:
        return self.layers[0].input_width

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        return cls(*(parts[str(i)] for i in range(len(parts))))

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)
