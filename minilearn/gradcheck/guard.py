"""How far a guard against log(0), as in log(p + 1e-8), may move a gradient."""

from __future__ import annotations

from typing import Any

import autograd.numpy as anp
import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.primitives import one_hot, sigmoid
from minilearn.losses import Loss
from minilearn.objective import Objective

LARGEST_GUARD = 1e-7  # Keras's
# For a function whose probabilities cannot be seen, as a share of the gradient's largest entry:
# what log(p + 1e-8) does while p stays above about 1e-5.
USUAL_EFFECT = 3e-5


class _GuardEffect(Loss):
    """Cross-entropy without the guard, minus cross-entropy with it."""

    def __init__(self, is_binary: bool) -> None:
        self.is_binary = is_binary

    def forward(self, output: Any, y: Array) -> Any:
        def effect(p: Any) -> Any:
            return anp.log1p(LARGEST_GUARD / (p + np.finfo(float).eps))

        if self.is_binary:
            return y * effect(output) + (1 - y) * effect(1 - output)
        return anp.sum(one_hot(y, output.shape[1]) * effect(output), axis=1)


def guard_effect(objective: Objective, vector: Array) -> Array:
    """For each entry of the gradient. It is 0 unless the model ends in a Sigmoid or a Softmax."""
    link = objective.batch_loss.output(objective.rows.head, objective.layout.split(vector)).link
    if link is None:
        return np.zeros(len(vector))
    guarded = objective.replace(loss=_GuardEffect(link is sigmoid))
    return np.nan_to_num(np.abs(guarded.mean_loss(guarded, vector, True)[1]))
