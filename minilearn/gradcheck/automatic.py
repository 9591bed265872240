"""`logistic_gradients` as the reference for any objective that behaves as logistic regression."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.primitives import sigmoid
from minilearn.engine.rows import Batch
from minilearn.gradcheck.differences import jitter
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.losses import Loss
from minilearn.nn.layout import Layout
from minilearn.objective import Objective
from minilearn.solvers.structure import InputLayer, structure_of

ELSEWHERE = 0.1, 0.1  # a move for `jitter`, to the second point
ROUNDING = 1e-14  # of a row's loss, beside its logit


def logistic_reference(objective: Objective) -> Callable[[Array], dict[str, Array]] | None:
    """None, unless every row's loss is the textbook's, both here and at a second point."""
    (layers, is_linear, link), layout, rows = (
        structure_of(objective),
        objective.layout,
        objective.rows,
    )
    if not is_linear or objective.penalty_function or link is not sigmoid:
        return None
    (layer,), here = layers, objective.vector()
    for v in here, here + jitter(here, *ELSEWHERE):
        if rows.sum(partial(_departures, layout, objective.loss, layer, v)):
            return None

    def reference(v: Array) -> dict[str, Array]:
        mean = rows.sum(partial(_gradient, layout, layer, v)) / rows.total
        return layout.named(
            mean + layout.penalty_factors * (objective.l2 * v + objective.l1 * np.sign(v))
        )

    return reference


def _operands(layout: Layout, layer: InputLayer, v: Array, block: Batch) -> tuple[Any, ...]:
    """The linear layer's input, weight and bias, and the model's output."""
    with layout.forward_pass(layout.split(v)) as running:
        output = layout.model.logits(block.x)
        linear, x, _ = running.calls[layer.call]
        bias = linear.bias.value if linear.bias else np.zeros(layer.weight.shape[1])
        return x, linear.weight.value, bias, output


def _departures(layout: Layout, loss: Loss, layer: InputLayer, v: Array, block: Batch) -> int:
    (x, weight, bias, output), y = _operands(layout, layer, v, block), block.y
    if type(loss).link is not sigmoid or y.shape != output.values.shape:
        return 1
    losses, z = loss.per_sample(output, y), matrix(x).times(weight) + bias
    textbook = y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
    if losses.size != textbook.size:
        return 1
    return int(np.sum(~(np.abs(losses.reshape(z.shape) - textbook) <= ROUNDING * (1 + np.abs(z)))))


def _gradient(layout: Layout, layer: InputLayer, v: Array, block: Batch) -> Array:
    gradient = np.zeros(layout.size)
    if block.weights.any():
        x, weight, bias, _ = _operands(layout, layer, v, block)
        gradient[layer.weight], db = logistic_gradients(x, block.y, weight, bias, block.weights)
        if layer.bias is not None:
            gradient[layer.bias] = db
    return gradient * block.weights.sum()
