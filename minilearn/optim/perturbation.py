"""Hill climbing, which needs no gradient."""

from __future__ import annotations

import math

import numpy as np

from minilearn.engine.checks import Seed, check_amount
from minilearn.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.state import ParameterState

FIRST_WIDTH = 0.1
WIDEN, NARROW = 1.4, 1.4**-0.25  # the two balance when one step in five succeeds


class RandomPerturbation(Optimizer):
    """Add Gaussian noise to the parameters, and keep the result only if it scores better.

        candidate = parameters + scale * normal()

    A number for `scale` fixes it. By default it widens after a success and narrows after a
    failure. A tie means a plateau, so it then jumps to half the size of the parameters.

    >>> from minilearn import Linear, Sequential, Sigmoid, Trainer, ZeroOneLoss
    >>> model = Sequential(Linear(1, rng=0), Sigmoid())
    >>> trainer = Trainer(model, ZeroOneLoss(), RandomPerturbation(rng=0))
    >>> trainer.fit([-2, -1, 1, 2], [1, 1, 0, 0])[-1]
    {'epoch': 100, 'loss': 0.0}
    """

    patience = 100  # most steps are rejected, so a few without change mean nothing
    checkpoint_keys = ("scale", "rng", "state")

    def __init__(self, scale: float | None = None, rng: Seed = None) -> None:
        self.scale = None if scale is None else check_amount("scale", scale)
        self.seed, self.rng = rng, np.random.default_rng(rng)
        self.state = ParameterState()

    def step(self, objective: Objective) -> float:
        layout = objective.check_trainable()
        states = self.state.of(layout.all).values()
        if (known := next(filter(None, states), None)) is None:  # a new model
            self.rng, known = np.random.default_rng(self.seed), {"width": FIRST_WIDTH}
        scale = known["width"] if self.scale is None else self.scale

        best = layout.read()
        best_loss = objective.value_at(best)  # on this batch: scores of two batches never meet
        candidate = best + scale * self.rng.standard_normal(best.size)
        if objective.is_penalised:
            candidate = objective.penalty.project(best, candidate)
        loss = objective.value_at(candidate)
        self.tried = candidate, loss

        if math.isfinite(loss) and not loss >= best_loss:
            objective.move_to(candidate)
            best_loss, width = loss, scale * WIDEN
        elif loss == best_loss:
            width = math.sqrt(np.square(best).sum() / best.size) / 2 or 2 * scale
        else:
            width = scale * NARROW
        for state in states:
            state["width"] = width
        return best_loss
