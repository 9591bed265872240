"""What a second-order solver works out once about an objective, and where it should start."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from minilearn.arrays import Array
from minilearn.objective import sampling
from minilearn.objective.features import Features, Units
from minilearn.objective.objective import Objective
from minilearn.optim.line_search import point_at


class Problem:
    """An objective, with what is known of its shape. All of it follows from the model and rows."""

    def __init__(self, objective: Objective, features: Features | None = None) -> None:
        self.objective, self.layout = objective, objective.layout
        self.features = features or Features(objective)
        self.is_linear = self.features.is_linear
        work = objective.rows.shape[0] * self.layout.size
        self.is_small = work * self.layout.size <= 2e7  # a Hessian costs about what a gradient does
        self.is_large = work > 2e7  # each pass over the rows is felt

    @cached_property
    def units(self) -> Units:
        return Units(self.features, self.objective.rows, self.objective.vector())

    @cached_property
    def sample(self) -> Problem | None:
        """A stand-in with far fewer rows, for a linear model that has rows to spare."""
        size = sampling.sample_size(self.objective) if self.is_linear and not self.is_small else 0
        return Problem(sampling.sample(self.objective, size), self.features) if size else None

    @property
    def may_separate(self) -> bool:
        """Whether some weight is free to grow for ever under a loss that rewards it."""
        penalty = self.objective.l2 * self.layout.penalty
        held = penalty[self.features.readers[0].weight].all() if self.is_linear else penalty.any()
        return not held and bool(self.objective.loss.links)

    def unsaturated(self, vector: Array) -> Array:
        """`vector`, or a stand-in if it saturates the model: there is no curvature to go by there.

        Random weights do so on columns in large units.
        """
        value_at, zero = self.objective.value_at, np.zeros_like(vector)
        if self.is_linear:
            if self._is_flat(vector):
                return zero
            value = point_at(self.objective, vector).value  # a log loss below 1 is no cause to move
            return vector if 0 <= value < 1 or value <= value_at(zero) else zero
        # Read the weights as if they had been drawn for standardised columns.
        spread = self.units.spread
        scaled = self.units.to_parameters(vector / np.where(spread > 0, spread, 1))
        if not (np.abs(scaled - vector) * spread > 5 * np.abs(vector).max()).any():
            scaled = vector
        too_high = 2 * abs(value_at(zero))
        for _ in range(30):
            if not (value_at(scaled) > too_high or self._is_flat(scaled)):
                break
            scaled = scaled / 10
        return scaled

    def _is_flat(self, vector: Array) -> bool:
        """Whether probabilities saturate under a loss that sees no logits, and so has no slope."""
        if self.objective.loss.links:
            return False
        x = self.objective.rows.head.X.astype(float)
        (z, link), _ = self.layout.run(self.layout.split(vector), x)
        return bool(link and np.abs(z).max() > 5)
