"""The linear layers that read the data, found by watching one forward pass.

Their inputs do not depend on the parameters. So the means and deviations of those inputs tell a
solver the units of the weights, and if one such layer gives the logits, the model is linear.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from autograd.tracer import isbox

from minilearn.engine.autodiff import vjp
from minilearn.engine.checks import Array
from minilearn.engine.forward import Link, Output
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch
from minilearn.nn.layout import Layout
from minilearn.objective import Objective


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
