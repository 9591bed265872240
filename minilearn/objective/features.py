"""The linear layers that read the data, found by watching one forward pass.

Their inputs do not depend on the parameters. So the means and spreads of those inputs tell a
solver the units of the weights, and if one such layer gives the logits, the model is linear.
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from autograd.tracer import isbox

from minilearn.arrays import Array, Matrix, block
from minilearn.moments import Moments
from minilearn.nn.autodiff import trace
from minilearn.objective.layout import Layout
from minilearn.objective.objective import Objective
from minilearn.objective.rows import RowSource


class Reader(NamedTuple):
    """A trainable linear layer whose input is fixed."""

    call: int  # its place among the calls of a forward pass
    weight: slice  # its places in the parameter vector
    bias: slice | None
    outputs: int


class Features:
    """`readers` lists those layers. `is_linear` tells whether one of them is the whole model."""

    def __init__(self, objective: Objective) -> None:
        self.layout = objective.layout
        self.readers: list[Reader] = []
        self.is_linear = False
        self._head = objective.rows.head
        with np.errstate(all="ignore"):
            watch = partial(self._watch, block(self._head.X, slice(0, 2)))
            trace(watch, self.layout.split(objective.vector()))

    def _watch(self, x: Matrix, boxes: list[Any]) -> None:
        (z, _), calls = self.layout.run(boxes, x)
        spans = {id(box): span for box, span in zip(boxes, self.layout.slices)}
        for i, (layer, given, output) in enumerate(calls):
            if layer.link or isbox(given) or given.shape[0] != x.shape[0]:
                continue
            if weight := spans.pop(id(layer.weight.value), None):
                bias = layer.bias and spans.pop(id(layer.bias.value), None)
                self.readers.append(Reader(i, weight, bias, output.shape[1]))
                self.is_linear = output is z and len(boxes) == 1 + bool(bias)

    @cached_property
    def far_off_units(self) -> Units | None:
        """Units from the first rows, if they show a column far from 0 beside its spread."""
        (reader,) = self.readers
        vector = self.layout.read()
        if not reader.bias or self._head.is_sparse:
            return None
        _, calls = self.layout.run(self.layout.split(vector), self._head.X.astype(float))
        x = calls[reader.call].input
        far = np.abs(x[0]) > 10 * np.abs(x - x[0]).max(axis=0)
        return Units(self, self._head, vector) if far.any() else None

    def moments(self, rows: RowSource, vector: Array) -> tuple[Moments, ...]:
        """Those of each reader's input."""
        if not self.readers:
            return ()
        return rows.sum(partial(self._moments, self.layout, self.readers, vector))

    @staticmethod
    def _moments(
        layout: Layout, readers: list[Reader], vector: Array, x: Matrix, y: Array, weights: Array
    ) -> tuple[Moments, ...]:
        calls = layout.run(layout.split(vector), x)[1]
        return tuple(Moments.of(calls[reader.call].input, weights) for reader in readers)


class Units:
    """A change of variables in which each reader sees centred inputs.

    With `bias = centred_bias - centre @ weight`, a far-off column such as a timestamp no longer
    looks like a copy of the intercept. `spread` is the size of what each parameter multiplies.
    """

    def __init__(self, features: Features, rows: RowSource, vector: Array) -> None:
        self.centres: list[tuple[Reader, Array]] = []
        self.spread = np.ones(len(vector))
        for reader, moments in zip(features.readers, features.moments(rows, vector)):
            if reader.bias:
                self.centres.append((reader, moments.mean))
            spread = np.hypot(moments.spread, 0 if reader.bias else moments.mean)
            self.spread[reader.weight] = np.repeat(spread, reader.outputs)

    def to_parameters(self, step: Array) -> Array:
        """A step in the centred variables as one in the parameters. Columns are separate steps."""
        step = step.copy()
        for reader, centre in self.centres:
            weight = step[reader.weight].reshape(len(centre), step[reader.bias].size)
            step[reader.bias] -= (centre @ weight).reshape(step[reader.bias].shape)
        return step

    def to_centred(self, gradient: Array) -> Array:
        """A gradient for the parameters as one for the centred variables."""
        gradient = gradient.copy()
        for reader, centre in self.centres:
            shift = np.multiply.outer(centre, gradient[reader.bias])
            gradient[reader.weight] -= shift.reshape(gradient[reader.weight].shape)
        return gradient
