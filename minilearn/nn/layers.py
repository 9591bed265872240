"""The built-in layers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

from minilearn import arrays
from minilearn.arrays import Array, Seed
from minilearn.moments import Moments
from minilearn.nn import primitives
from minilearn.nn.module import Module, Parameter
from minilearn.partitions import pieces_of


def _check_width(layer: Module, shape: tuple[int, ...], width: int) -> None:
    if shape[-1:] != (width,):
        raise ValueError(
            f"{layer!r} takes {width} columns, but its input has shape {shape}. "
            "Give it the columns that it was made for, or make it with the input's width."
        )


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape `(in, out)` and `bias` of shape `(out,)`.

    Weights start uniform within ±1/sqrt(in), and the bias at zero. A single output has no symmetry
    to break, so its weights start at a quarter of that, where small steps can still turn them.
    """

    def __init__(
        self, in_features: int, out_features: int = 1, bias: bool = True, rng: Seed = None
    ) -> None:
        rows = arrays.check_count("in_features", in_features, least=0)
        shape = rows, arrays.check_count("out_features", out_features)
        limit = (0.25 if out_features == 1 else 1) / max(rows, 1) ** 0.5
        self.weight = Parameter(np.random.default_rng(rng).uniform(-limit, limit, shape))
        self.bias = Parameter(np.zeros(out_features)) if bias else None

    @property
    def input_width(self) -> int:
        return self.weight.shape[0]

    def forward(self, x: Any) -> Any:
        weight, shape = self.weight.value, getval(x).shape
        _check_width(self, shape, len(getval(weight)))
        if len(shape) != 2:
            return anp.dot(x, weight) + (0 if self.bias is None else self.bias.value)
        if self.bias is None:
            return self.note(x, primitives.product(x, weight))
        return self.note(x, primitives.affine(x, weight, self.bias.value))

    def __repr__(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{type(self).__name__}({self.weight.shape[0]}, {self.weight.shape[1]}{bias})"


class _Link(Module):
    """A layer that makes probabilities. At the end of a model, losses score its input instead."""

    def forward(self, x: Any) -> Any:
        return self.note(x, primitives.LINKS[self.link](x))

    def logits(self, x: Any) -> tuple[Any, str | None]:
        return x, self.link


class Sigmoid(_Link):
    """1 / (1 + exp(-x)): the probability of label 1."""

    link = "sigmoid"


class Softmax(_Link):
    """exp(x) / sum(exp(x)) along each row: one probability for each class."""

    link = "softmax"


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Any:
        return primitives.tanh(x)


class ReLU(Module):
    """max(x, 0). Its derivative at 0 is taken as 0."""

    def forward(self, x: Any) -> Any:
        return primitives.relu(x)


class Standardize(Module):
    """`(x - mean) / scale`, with each column's mean and standard deviation in `X_train`.

    A constant column keeps the scale 1. Sparse data is only scaled, so that it stays sparse.
    """

    buffers = ("mean", "scale")

    def __init__(self, X_train: Any) -> None:
        self.columns = arrays.column_names(X_train)
        moments = pieces_of(X_train).reduce(_moments)
        arrays.check_total(int(moments.weight.max(initial=0)), 1)
        self.mean: Array = moments.mean * (not arrays.is_sparse(X_train))
        self.scale: Array = np.where(moments.spread > 0, moments.spread, 1)

    @property
    def input_width(self) -> int:
        return len(self.mean)

    def forward(self, x: Any) -> Any:
        _check_width(self, x.shape, len(self.mean))
        if not arrays.is_sparse(x):
            return (x - self.mean) / self.scale
        if self.mean.any():
            raise ValueError(
                "This Standardize centres its input, which would make sparse data dense. "
                "Make it from the sparse training data, or pass X.toarray()."
            )
        return x.multiply(1 / self.scale).tocsr()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.mean)} columns)"


def _moments(X: Any, y: None, weights: None, first_row: int) -> Moments:
    x = arrays.as_matrix(X)
    x = x[:, None] if x.ndim == 1 else x

    def of_block(rows: slice) -> Moments:
        block = arrays.block(x, rows)
        arrays.check_finite(block, "X", first_row + rows.start, arrays.column_names(X))
        return Moments.of(block, np.ones(block.shape[0]))

    return reduce(add, map(of_block, arrays.block_slices(x)))


class Sequential(Module):
    """Layers applied in turn. They are named `0`, `1`, ..., and `model[0]` is the first."""

    def __init__(self, *layers: Module) -> None:
        if not layers or not all(isinstance(layer, Module) for layer in layers):
            raise TypeError(
                f"Sequential takes one or more modules, not {layers!r}. "
                "Write it as Sequential(Linear(8, 1), Sigmoid())."
            )
        self.layers = layers

    @property
    def columns(self) -> list[Any] | None:
        """Those of the first layer, which is the one that reads them."""
        return self.layers[0].columns

    @columns.setter
    def columns(self, names: list[Any] | None) -> None:
        self.layers[0].columns = names

    def children(self) -> Iterator[tuple[str, Any]]:
        yield from ((str(i), layer) for i, layer in enumerate(self.layers))
        yield from (child for child in super().children() if child[0] != "layers")

    @property
    def input_width(self) -> int | None:
        return self.layers[0].input_width

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer.forward(x)
        return x

    def logits(self, x: Any) -> tuple[Any, str | None]:
        for layer in self.layers[:-1]:
            x = layer.forward(x)
        return self.layers[-1].logits(x)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)
