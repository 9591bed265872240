"""What the solvers know of a model: its loss on a block of rows, and its input layers.

An input layer is a trainable `Linear` whose input does not depend on the parameters. The means and
standard deviations of that input tell a solver the units of the weights. If one such layer gives
the scores, which are the outputs before any sigmoid or softmax, then the model is linear.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy
from autograd.tracer import isbox

from minilearn.engine import Array, Batch, Moments, matrix
from minilearn.engine.autodiff import vjp
from minilearn.engine.forward import EVALUATION, Call, Mode
from minilearn.engine.layout import Layout
from minilearn.engine.links import Link, Output, output_of
from minilearn.engine.primitives import weighted_sum
from minilearn.layers import Linear
from minilearn.losses import Loss, row_losses
from minilearn.objective import Objective
from minilearn.refusals import as_columns


class BlockLoss(NamedTuple):
    """An objective's model and loss without its rows, so that it can be sent to where they are."""

    layout: Layout
    mode: Mode
    loss: Loss

    @staticmethod
    def of(objective: Objective) -> BlockLoss:
        return BlockLoss(objective.layout, objective.mode or EVALUATION, objective.loss)

    def forward(self, block: Batch, arrays: list[Any]) -> tuple[Output, list[Call]]:
        """The model's output if its parameters are `arrays`, and each call of a module."""
        with self.layout.forward_pass(arrays, self.mode, block.first_row) as running:
            running.calls = calls = list[Call]()
            scores, link = output_of(self.layout.model(block.x))
        return Output(as_columns(scores, len(block.y)), link), calls

    def output(self, block: Batch, vector: Array) -> Output:
        return self.forward(block, self.layout.split(vector))[0]

    def total(self, block: Batch, output: Output) -> Any:
        """The weighted sum of the rows' losses."""
        return weighted_sum(row_losses(self.loss, output.linked(), block.y), block.weights)


class InputLayer(NamedTuple):
    """Where an input layer is found, in a forward pass and in the parameter vector."""

    call: int  # its index among the calls of a forward pass
    weight: Array  # indices in the parameter vector, in the shape (inputs, outputs)
    bias: Array | None  # likewise
    offsets: Array  # the median of each input that lies far from 0, and 0 for the others


def trace_model(objective: Objective) -> tuple[list[InputLayer], bool, Link | None]:
    """The input layers, whether the model is linear, and its final sigmoid or softmax, if any.

    It traces a forward pass on a few rows, to see which values depend on the parameters.
    """
    layout, head, passes = objective.layout, objective.rows.head, []
    with np.errstate(all="ignore"):
        forward = partial(BlockLoss.of(objective).forward, head)
        vjp(lambda arrays: passes.append(forward(arrays)), layout.values())
    (scores, link), calls = passes[0]
    indices = dict(zip(layout.trainable.values(), layout.split(np.arange(layout.size))))
    layers, is_linear = [], False
    for call, (layer, x, output) in enumerate(calls):
        is_affine = getattr(layer.forward, "__func__", None) is Linear.forward
        reads_data = is_affine and not isbox(x) and x.shape[:-1] == (len(head.y),)
        if reads_data and layer.weight in indices:
            weight, bias = indices.pop(layer.weight), indices.pop(layer.bias, None)
            layers.append(InputLayer(call, weight, bias, matrix(x).offsets()))
            is_linear = output is scores and not indices and len(layers) == 1
    return layers, is_linear, link


class Centring:
    """A change of variables in which input layers see centred inputs.

    With `bias = centred_bias - centre @ weight`, a far-off column such as a timestamp no longer
    looks like a copy of the intercept. Each centre is broadcast to the shape of its layer's weight.
    """

    def __init__(self, size: int, centres: list[tuple[InputLayer, Array]]) -> None:
        self.shifts = []  # for each layer, the sparse matrix that gives `centre @ weight`
        for layer, centre in centres:
            if layer.bias is not None and centre.any():
                entries = np.broadcast_arrays(centre, layer.bias, layer.weight)
                values, *cells = map(np.ravel, entries)
                self.shifts.append(scipy.sparse.coo_array((values, cells), (size, size)))
        self.transposes = [shift.T for shift in self.shifts]

    def to_parameters(self, step: Array) -> Array:
        """Turn a step in the centred variables, or a matrix of steps, into the parameters."""
        for shift in self.shifts:
            step = step - shift @ step
        return step

    def to_centred(self, gradient: Any) -> Any:
        """Turn a gradient, or a matrix of gradients, into one by the centred variables."""
        for transposed in self.transposes:
            gradient = gradient - transposed @ gradient
        return gradient


def input_scales(
    objective: Objective, vector: Array, layers: list[InputLayer]
) -> tuple[Centring, Array]:
    """The centring of the input layers, and the scale of the input that each parameter multiplies.

    The scale is a standard deviation, or a root mean square in a layer without a bias. It is 1 for
    the parameters of other layers.
    """
    centres, scales = [], np.ones(len(vector))
    of_block = partial(_input_moments, BlockLoss.of(objective), layers, vector)
    for layer, moments in zip(layers, objective.rows.sum(of_block) if layers else ()):
        centres.append((layer, moments.mean[:, None]))
        scales[layer.weight] = np.hypot(moments.std, moments.mean * (layer.bias is None))[:, None]
    return Centring(len(vector), centres), scales


def _input_moments(
    loss: BlockLoss, layers: list[InputLayer], vector: Array, block: Batch
) -> tuple[Moments, ...]:
    _, calls = loss.forward(block, loss.layout.split(vector))
    return tuple(matrix(calls[layer.call].input).moments(block.weights) for layer in layers)
