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
from minilearn.engine.forward import Link, Output
from minilearn.engine.matrix import matrix, scipy_sparse
from minilearn.engine.moments import Moments
from minilearn.engine.primitives import weighted_sum
from minilearn.engine.rows import Batch
from minilearn.losses import as_columns
from minilearn.nn.layout import Layout
from minilearn.nn.penalty import Penalty
from minilearn.objective import BatchLoss, Objective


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
    layout = objective.layout
    if "structure" not in layout.facts:
        with np.errstate(all="ignore"):
            arrays = layout.split(layout.read())
            vjp(lambda boxes: _watch(layout, objective.rows.head, boxes), arrays)
    return layout.facts["structure"]


def is_linear(objective: Objective) -> bool:
    """Whether the Hessian is `X^T diag(h) X` plus a diagonal."""
    return structure_of(objective).is_linear and not objective.penalty_function


def _watch(layout: Layout, head: Batch, boxes: list[Any]) -> None:
    with layout.forward_pass(boxes) as running:
        z, link = layout.model.logits(head.x)
    places = dict(zip(layout.parameters, layout.split(np.arange(layout.size))))
    layers, is_whole = [], False
    for i, (layer, x, output) in enumerate(running.calls):
        is_fixed = layer.is_affine and not isbox(x) and x.shape[:-1] == (len(head.y),)
        if is_fixed and layer.weight in places:
            weight, bias = places.pop(layer.weight), places.pop(layer.bias, None)
            layers.append(InputLayer(i, weight, bias, matrix(x).offsets()))
            is_whole = output is z and not places and len(layers) == 1
    layout.facts["structure"] = Structure(layers, is_whole, link)


def layer_inputs(
    layout: Layout, layers: list[InputLayer], vector: Array, block: Batch
) -> tuple[list[Any], Output]:
    """What each of these layers is given for some rows, and the model's output."""
    with layout.forward_pass(layout.split(vector)) as running:
        output = layout.model.logits(block.x)
    return [running.calls[layer.call].input for layer in layers], output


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

    batch_loss: BatchLoss
    row_losses: Callable[[Output, Array], Any]  # of the model's output and the labels

    @staticmethod
    def of(objective: Objective) -> BlockLoss:
        return BlockLoss(objective.batch_loss, objective.loss.per_sample)

    @property
    def layout(self) -> Layout:
        return self.batch_loss.layout

    def output(self, block: Batch, vector: Array) -> Output:
        """The model's scores at `vector`, of shape (rows, outputs), and their link."""
        scores, link = self.batch_loss.output(block, self.layout.split(vector))
        return Output(as_columns(scores, len(block.y)), link)

    def of_scores(self, block: Batch, link: Link | None, arrays: list[Any]) -> Any:
        """The weighted sum of the rows' losses, as a function of the scores in `arrays[0]`."""
        scores = as_columns(arrays[0], len(block.y))
        return weighted_sum(self.row_losses(Output(scores, link), block.y), block.weights)

    def of_parameters(self, block: Batch, arrays: list[Any]) -> Any:
        """The same sum, as a function of the parameters' arrays."""
        scores, link = self.batch_loss.output(block, arrays)
        return self.of_scores(block, link, [scores])


def with_penalty(objective: Objective, penalty: Penalty) -> Objective:
    return objective.replace(own_penalty=penalty)
