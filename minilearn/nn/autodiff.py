"""Reverse-mode differentiation of a list of arrays, on autograd's graph.

`autograd.grad` numbers its traces with one unlocked global, which threads corrupt, and its cost
grows with the square of the number of arrays. So we start the trace ourselves, at fixed levels
below any that autograd hands out. All that happens inside it is autograd's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import VJPNode, backward_pass
from autograd.tracer import getval, isbox, new_box

from minilearn.arrays import Array

OUTER, INNER = -0.75, -0.5


def _input(gradients: dict[int, Any], index: int) -> VJPNode:
    """A leaf of the graph, which files the gradient that reaches it."""

    def keep(gradient: Any) -> tuple[()]:
        gradients[index] = gradient
        return ()

    node = VJPNode.__new__(VJPNode)
    node.parents, node.vjp = (), keep
    return node


def trace(
    function: Callable[[list[Any]], Any], arrays: Sequence[Any], level: float = INNER
) -> tuple[Any, Callable[[Any], list[Any]]]:
    """`function(arrays)`, and a map from `seed` to the gradients of `sum(seed * result)`."""
    found: dict[int, Any] = {}
    result = function([new_box(a, level, _input(found, i)) for i, a in enumerate(arrays)])
    traced = isbox(result) and result._trace == level

    def pull_back(seed: Any) -> list[Any]:
        if traced:
            backward_pass(seed, result._node)
        return [found.pop(i) if i in found else np.zeros(a.shape) for i, a in enumerate(arrays)]

    return result._value if traced else result, pull_back


def second_order(
    function: Callable[[list[Any]], Any], arrays: Sequence[Array], weights: Array
) -> Callable[[Array], list[Array]]:
    """A map from `v` to `H v`, where H is the Hessian of `weights @ function(arrays)`."""

    def gradient(boxes: list[Any]) -> Any:
        rows, pull_back = trace(function, boxes)
        pieces = pull_back(row_seed(getval(rows), weights))
        return anp.concatenate([anp.ravel(p) for p in pieces]) if len(pieces) > 1 else pieces[0]

    result, pull_back = trace(gradient, arrays, OUTER)
    return lambda v: pull_back(v.reshape(np.shape(result)))


def row_seed(losses: Array, weights: Array) -> Array:
    """What each entry of `losses` counts for: its row's weight, shared among the columns."""
    if losses.size == len(weights):
        return weights.reshape(losses.shape)
    return np.broadcast_to(weights[:, None] / losses.shape[1], losses.shape)
