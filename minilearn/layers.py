"""The basic layers. Each `forward` is the layer's formula, and is what runs in training.

`affine`, `sigmoid` and the like are NumPy formulas that autograd differentiates in one step. They
are in engine/primitives.py, each beside its derivative. more_layers.py has `Dropout` and others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minilearn import refusals
from minilearn.engine.checks import Seed, check_count
from minilearn.engine.links import apply_link
from minilearn.engine.primitives import affine, matmul, relu, sigmoid, softmax, tanh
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
        # This returns sigmoid(z), and remembers z so that BCELoss can avoid log(0).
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
