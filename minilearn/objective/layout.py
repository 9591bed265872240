"""A model's trainable parameters as one flat vector."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from minilearn.arrays import Array
from minilearn.nn.module import Call, Module, Parameter, light_copy, recorded

# A list that gets the calls of every `run` in this thread, for whoever sets it.
witness: ContextVar[list[Call] | None] = ContextVar("witness", default=None)


class Layout:
    """Where each trainable parameter sits in the vector."""

    def __init__(self, model: Module) -> None:
        named = model.named_parameters()
        self.model = model
        self.names = [name for name, parameter in named.items() if not parameter.frozen]
        self.parameters = [named[name] for name in self.names]
        self.frozen = [parameter for parameter in named.values() if parameter.frozen]
        self.shapes = [parameter.shape for parameter in self.parameters]
        ends = np.cumsum([0, *(p.value.size for p in self.parameters)]).tolist()
        self.slices = [slice(start, stop) for start, stop in pairwise(ends)]
        self.size: int = ends[-1]

    def read(self) -> Array:
        vector = np.empty(self.size)
        for span, parameter in zip(self.slices, self.parameters):
            vector[span] = parameter.value.ravel()
        return vector

    def write(self, vector: Array) -> None:
        for parameter, piece in zip(self.parameters, self.split(vector)):
            vars(parameter)["value"] = piece  # not an edit: the vector is an objective's argument

    def split(self, vector: Array) -> list[Array]:
        return [vector[span].reshape(shape) for span, shape in zip(self.slices, self.shapes)]

    def join(self, pieces: Sequence[Array]) -> Array:
        """The vector of these arrays, one for each parameter."""
        vector = np.empty(self.size)
        for name, span, shape, piece in zip(self.names, self.slices, self.shapes, pieces):
            piece = np.asarray(piece)
            if piece.shape != shape:
                raise ValueError(
                    f"{name} has shape {shape}, but its gradient has shape {piece.shape}: a "
                    "derivative rule does not undo broadcasting. That of anp.where is one such: "
                    "broadcast its branches first, as in b + 0 * x."
                )
            vector[span] = piece.ravel()
        return vector

    def named(self, vector: Array) -> dict[str, Array]:
        return dict(zip(self.names, self.split(vector)))

    @cached_property
    def penalty(self) -> Array:
        """What multiplies `l2` for each entry of the vector."""
        pairs = zip(self.names, self.parameters)
        return self.join([_penalty(name, parameter) for name, parameter in pairs])

    def run(self, pieces: Sequence[Any], x: Any) -> tuple[tuple[Any, str | None], list[Call]]:
        """`model.logits(x)` with `pieces` as parameters, and its calls. The model is untouched."""
        copies = {}
        for parameter, piece in zip(self.parameters, pieces):
            copy = copies[id(parameter)] = object.__new__(Parameter)
            copy.__dict__.update(parameter.__dict__, value=piece)
        result, calls = recorded(light_copy(self.model, copies).logits, x)
        if (seen := witness.get()) is not None:
            seen += calls
        return result, calls

    def frozen_squares(self) -> float:
        """The frozen weights' part of the penalty: a constant, so freezing changes no value."""
        if not self.frozen:
            return 0.0
        named = self.model.named_parameters().items()
        return sum(float(np.sum(_penalty(name, p) * p.value**2)) for name, p in named if p.frozen)


def _penalty(name: str, parameter: Parameter) -> Array:
    factor = float(not name.endswith("bias")) if parameter.penalty is None else parameter.penalty
    return np.full(parameter.shape, factor, dtype=float)
