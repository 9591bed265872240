"""The linear layers that read the data, found by watching one forward pass.

Their inputs do not depend on the parameters. So the means and deviations of those inputs tell a
solver the units of the weights, and if one such layer gives the logits, the model is linear.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from autograd.tracer import isbox

from minilearn.engine.autodiff import vjp
from minilearn.engine.checks import Array
from minilearn.engine.forward import EVALUATION, Call, Mode
from minilearn.engine.layout import Layout
from minilearn.engine.links import Link, Output, output_of
from minilearn.engine.matrix import matrix, scipy_sparse
from minilearn.engine.moments import Moments
from minilearn.engine.penalty import Penalty
from minilearn.engine.primitives import weighted_sum
from minilearn.engine.rows import Batch
from minilearn.layers import Linear
from minilearn.losses import Loss, row_losses
from minilearn.objective import Objective
from minilearn.refusals import as_columns


class InputLayer(NamedTuple):
    """A trainable linear layer whose input is fixed."""

    call: int  # its place among the calls of a forward pass
    weight: Array  # its places in the parameter vector, of shape (inputs, outputs)
    bias: Array | None
    offsets: Array  # of those of its inputs that lie far from 0

    def weight_in(self, vector: Array) -> Array:
        """`vector[self.weight]` as a view."""
        first = self.weight[0, 0] if self.weight.size else 0
        return vector[first : first + self.weight.size].reshape(
            self.weight.shape + vector.shape[1:]
        )


class Structure(NamedTuple):
    input_layers: list[InputLayer]
    is_linear: bool  # the one input layer gives the logits, and holds all trainable parameters
    link: Link | None


def structure_of(objective: Objective) -> Structure:
    layout, found = objective.layout, []
    with np.errstate(all="ignore"):
        vjp(lambda boxes: found.append(_watch(layout, objective.rows.head, boxes)), layout.values())
    return found[0]


def _watch(layout: Layout, head: Batch, boxes: list[Any]) -> Structure:
    calls, (z, link) = _calls(layout, boxes, head)
    places = dict(zip(layout.trainable.values(), layout.split(np.arange(layout.size))))
    layers, is_whole = [], False
    for i, (layer, x, output) in enumerate(calls):
        is_affine = getattr(layer.forward, "__func__", None) is Linear.forward
        is_fixed = is_affine and not isbox(x) and x.shape[:-1] == (len(head.y),)
        if is_fixed and layer.weight in places:
            weight, bias = places.pop(layer.weight), places.pop(layer.bias, None)
            layers.append(InputLayer(i, weight, bias, matrix(x).offsets()))
            is_whole = output is z and not places and len(layers) == 1
    return Structure(layers, is_whole, link)


def _calls(layout: Layout, arrays: list[Any], block: Batch) -> tuple[list[Call], Output]:
    """Each call of a module in one forward pass, and the model's output."""
    with layout.forward_pass(arrays) as running:
        running.calls = calls = list[Call]()
        return calls, output_of(layout.model(block.x))


def layer_inputs(
    layout: Layout, layers: list[InputLayer], vector: Array, block: Batch
) -> tuple[list[Any], Output]:
    """What each of these layers is given for some rows, and the model's output."""
    calls, output = _calls(layout, layout.split(vector), block)
    return [calls[layer.call].input for layer in layers], output


class Centring(NamedTuple):
    """A change of variables in which input layers see centred inputs.

    With `bias = centred_bias - centre @ weight`, a far-off column such as a timestamp no longer
    looks like a copy of the intercept. Each centre has the shape of its layer's weight.
    """

    centres: list[tuple[InputLayer, Array]]

    def to_parameters(self, step: Array) -> Array:
        """A step in the centred variables as one in the parameters. Columns are separate steps."""
        step = step.copy() if self.centres else step
        for layer, centre in self.centres:
            step[layer.bias] -= np.einsum("jk,jk...->k...", centre, layer.weight_in(step))
        return step

    def to_centred(self, gradient: Array) -> Array:
        """A gradient for the parameters as one for the centred variables."""
        gradient = gradient.copy() if self.centres else gradient
        for layer, centre in self.centres:
            layer.weight_in(gradient)[...] -= np.einsum(
                "jk,k...->jk...", centre, gradient[layer.bias]
            )
        return gradient

    def as_matrix(self, size: int) -> Any:
        """`to_parameters` as a sparse matrix."""
        sparse = scipy_sparse()
        result = sparse.eye_array(size, format="csr")
        for layer, centre in self.centres:
            assert layer.bias is not None
            cells = np.broadcast_to(layer.bias, centre.shape).ravel(), layer.weight.ravel()
            result = result - sparse.csr_array((centre.ravel(), cells), (size, size))
        return result


def input_scales(
    objective: Objective, vector: Array, structure: Structure
) -> tuple[Centring, Array]:
    """The centring of the input layers, and the scale of the input that each parameter multiplies.

    The scale is a standard deviation, or a root mean square in a layer without a bias. It is 1 for
    the parameters of other layers.
    """
    layers, centres, scales = structure.input_layers, [], np.ones(len(vector))
    of_block = partial(_input_moments, objective.layout, layers, vector)
    for layer, moments in zip(layers, objective.rows.sum(of_block) if layers else ()):
        if layer.bias is not None:
            centres.append((layer, np.broadcast_to(moments.mean[:, None], layer.weight.shape)))
        scales[layer.weight] = np.hypot(moments.std, moments.mean * (layer.bias is None))[:, None]
    return Centring(centres), scales


def _input_moments(
    layout: Layout, layers: list[InputLayer], vector: Array, block: Batch
) -> tuple[Moments, ...]:
    inputs, _ = layer_inputs(layout, layers, vector, block)
    return tuple(matrix(x).moments(block.weights) for x in inputs)


class BlockLoss(NamedTuple):
    """An objective's loss on one block of rows. It holds no rows, so it can be sent to them."""

    layout: Layout
    mode: Mode
    row_losses: Callable[[Output, Array], Any]  # of the model's output and the labels

    @staticmethod
    def of(objective: Objective) -> BlockLoss:
        loss, rows = objective.loss, objective.rows
        scale = rows.total / rows.divisor(loss.class_weights)  # 1 without class weights
        losses = partial(_row_losses, loss, scale)
        return BlockLoss(objective.layout, objective.mode or EVALUATION, losses)

    def _output(self, block: Batch, arrays: list[Any]) -> Output:
        with self.layout.forward_pass(arrays, self.mode, block.first_row):
            return output_of(self.layout.model(block.x))

    def output(self, block: Batch, vector: Array) -> Output:
        """The model's scores at `vector`, of shape (rows, outputs), and their link."""
        scores, link = self._output(block, self.layout.split(vector))
        return Output(as_columns(scores, len(block.y)), link)

    def of_scores(self, block: Batch, link: Link | None, arrays: list[Any]) -> Any:
        """The weighted sum of the rows' losses, as a function of the scores in `arrays[0]`."""
        scores = as_columns(arrays[0], len(block.y))
        return weighted_sum(self.row_losses(Output(scores, link), block.y), block.weights)

    def of_parameters(self, block: Batch, arrays: list[Any]) -> Any:
        """The same sum, as a function of the parameters' arrays."""
        scores, link = self._output(block, arrays)
        return self.of_scores(block, link, [scores])


def _row_losses(loss: Loss, scale: float, output: Output, y: Array) -> Any:
    losses = row_losses(loss, output.linked(), y)
    return losses if scale == 1 else scale * losses


def with_penalty(objective: Objective, penalty: Penalty) -> Objective:
    return objective.replace(extra_penalty=penalty)
