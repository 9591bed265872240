"""`logistic_gradients` as the reference for any objective that behaves as logistic regression."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from minilearn.arrays import Array, Matrix
from minilearn.gradcheck.differences import jitter
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.nn.losses import Loss
from minilearn.nn.primitives import product
from minilearn.objective.features import Features, Reader
from minilearn.objective.layout import Layout
from minilearn.objective.objective import Objective


def logistic_reference(objective: Objective) -> Callable[[Array], dict[str, Array]] | None:
    """None, unless every row's loss is the textbook's, both here and at a second point."""
    features, layout, rows = Features(objective), objective.layout, objective.rows
    if not features.is_linear:
        return None
    (reader,), here = features.readers, objective.vector()
    for v in here, here + jitter(here, 0.1, 0.1):
        if rows.sum(partial(_departures, layout, objective.loss, reader, v)):
            return None

    def reference(v: Array) -> dict[str, Array]:
        mean = rows.sum(partial(_gradient, layout, reader, v)) / rows.total
        return layout.named(mean + objective.l2 * layout.penalty * v)

    return reference


def _operands(layout: Layout, reader: Reader, v: Array, x: Matrix) -> tuple[Matrix, Array, Array]:
    """The linear layer's input, weight and bias."""
    layer, given, _ = layout.run(layout.split(v), x)[1][reader.call]
    return given, layer.weight.value, layer.bias.value if layer.bias else np.zeros(reader.outputs)


def _departures(
    layout: Layout, loss: Loss, reader: Reader, v: Array, x: Matrix, y: Array, weights: Array
) -> int:
    (z, link), _ = layout.run(layout.split(v), x)
    if link != "sigmoid" or link not in loss.links or y.shape != z.shape:
        return 1
    given, weight, bias = _operands(layout, reader, v, x)
    losses, own = loss.rows(z, link, y), product(given, weight) + bias
    textbook = y * np.logaddexp(0, -own) + (1 - y) * np.logaddexp(0, own)
    if losses.size != textbook.size:
        return 1
    return int(np.sum(~(np.abs(losses.reshape(z.shape) - textbook) <= 1e-14 * (1 + np.abs(own)))))


def _gradient(
    layout: Layout, reader: Reader, v: Array, x: Matrix, y: Array, weights: Array
) -> Array:
    gradient = np.zeros(layout.size)
    if weights.any():
        given, weight, bias = _operands(layout, reader, v, x)
        dW, db = logistic_gradients(given, y, weight, bias, weights)
        gradient[reader.weight] = dW.ravel()
        if reader.bias:
            gradient[reader.bias] = db
    return gradient * weights.sum()
