"""Hill climbing, which needs no gradient."""

from __future__ import annotations

import math

import numpy as np

from minilearn.arrays import Seed, check_amount
from minilearn.objective.objective import Objective
from minilearn.optim.base import Optimizer

WIDEN, NARROW = 1.4, 1.4**-0.25  # the two balance when one step in five succeeds


class RandomPerturbation(Optimizer):
    """Add Gaussian noise to the parameters, and keep the result only if it scores better.

        candidate = parameters + scale * normal()

    A number for `scale` fixes it. By default it widens after a success and narrows after a
    failure. A tie means a plateau, so it then jumps to half the size of the parameters.
    """

    patience = 100  # most steps are rejected, so a few without change mean nothing

    def __init__(self, scale: float | None = None, rng: Seed = None) -> None:
        self.scale = None if scale is None else check_amount("scale", scale)
        self.rng = np.random.default_rng(rng)
        self.width = 0.1

    def step(self, objective: Objective) -> float:
        best = objective.vector()
        if not best.size:
            raise ValueError("The model has nothing to train. Add a parameter, or call unfreeze().")
        best_loss = objective.value_at(best)  # on this batch: scores of two batches never meet
        scale = self.width if self.scale is None else self.scale
        candidate = best + scale * self.rng.standard_normal(best.size)
        loss = objective.value_at(candidate)
        self.tried = candidate, loss
        if math.isfinite(loss) and not loss >= best_loss:
            objective.move_to(candidate)
            self.width = scale * WIDEN
            return loss
        if loss == best_loss:
            self.width = float(np.sqrt(np.mean(best**2))) / 2 or 2 * scale
        else:
            self.width = scale * NARROW
        return best_loss
