"""A model's trainable parameters as one flat vector."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, is_built_in
from minilearn.engine.forward import EVALUATION, ForwardPass, Mode
from minilearn.module import Module
from minilearn.nn import tree
from minilearn.nn.gradient import by_name
from minilearn.nn.parameter import Parameter

NOT_IN_THE_MODEL = (
    "forward reads a parameter that is not a part of the model, and so would never be trained. "
    "Make its layer in __init__ and keep it as an attribute, or freeze() it."
)


class Layout:
    """Where each trainable parameter sits in the vector, for the model as it was when asked."""

    def __init__(self, model: Module) -> None:
        self.model, self.modules = model, list(tree.modules(model).values())
        self.random_layers = [module for module in self.modules if module.is_random]
        self.is_built_in = all(map(is_built_in, self.modules))
        self.all = model.named_parameters()
        self.trainable = {name: p for name, p in self.all.items() if not p.frozen}
        self.parameters = list(self.trainable.values())
        ends = list(accumulate((p.array.size for p in self.parameters), initial=0))
        self.slices = [slice(start, stop) for start, stop in pairwise(ends)]
        self.size = ends[-1]

    def read(self) -> Array:
        return self.flat(self.arrays())

    def arrays(self) -> list[Array]:
        return [parameter.array for parameter in self.parameters]

    def write(self, vector: Array) -> None:
        for parameter, array in zip(self.parameters, self.split(vector)):
            parameter.array = array

    def split(self, vector: Array) -> list[Array]:
        return [vector[span].reshape(p.shape) for span, p in zip(self.slices, self.parameters)]

    def named(self, vector: Array) -> dict[str, Array]:
        return dict(zip(self.trainable, self.split(vector)))

    def join(self, gradients: Sequence[Array]) -> Array:
        """The vector of autograd's gradients, one for each parameter."""
        return self.flat(by_name(self.trainable, gradients).values())

    def flat(self, arrays: Iterable[Array]) -> Array:
        return np.concatenate(list(arrays), axis=None, dtype=float) if self.size else np.zeros(0)

    def forward_pass(
        self, arrays: Sequence[Any], mode: Mode = EVALUATION, first_row: int = 0
    ) -> ForwardPass:
        """One in which the trainable parameters have these values."""
        values = dict(zip(self.parameters, arrays))
        return ForwardPass(self.model, values, mode, first_row, NOT_IN_THE_MODEL)

    @cached_property
    def penalty_factors(self) -> Array:
        """What multiplies `l2` and `l1` for each entry of the vector."""
        return self.flat(penalty_factors(*named) for named in self.trainable.items())

    @cached_property
    def facts(self) -> dict[str, Any]:
        """A place for what is found out about the model, which holds as long as this does."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.model,)


def penalty_factors(name: str, parameter: Parameter) -> Array:
    factor = float(not name.endswith("bias")) if parameter.penalty is None else parameter.penalty
    return np.full(parameter.shape, factor, dtype=float)
