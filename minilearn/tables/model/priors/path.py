"""The regularisation path: the fits under one strength as it varies.

The optimum and the left-out rows' logits both run nearly straight in the logarithm of the strength.
So two fits give a start for the next, and predict its leave-one-out loss.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilearn.checks import Array
from minilearn.tables.model.priors.leave_one_out import LeftOut, leave_one_out
from minilearn.tables.model.priors.search import ROUGH, Search


class Path:
    """A place `at` on it is the logarithm of the strength."""

    def __init__(self, search: Search, set_strength: Callable[[float], None]) -> None:
        self.search, self.set_strength = search, set_strength
        self.visited: dict[float, tuple[Array, LeftOut]] = {}

    def visit(self, at: float) -> LeftOut:
        """Fit there."""
        search = self.search
        self.move(at)
        curvature = search.converge(share=ROUGH)
        left_out = leave_one_out(search.objective, curvature, search.weight_kind == "sampling")
        self.visited[at] = search.objective.vector(), left_out
        return left_out

    def move(self, at: float) -> None:
        """Set that strength, and move the model to the best guess at its optimum."""
        self.set_strength(np.exp(at))
        self.search.objective = objective = self.search.priors.applied_to(self.search.objective)
        if len(self.visited) > 1:
            (near, _), (far, _), share = self._line(at)
            guess = objective.penalty.project(near, near + share * (far - near))
            objective.move_to(min(near, guess, key=objective.value_at))

    def predicted_loss(self, at: float) -> float:
        (_, near), (_, far), share = self._line(at)
        return near.towards(far, share).loss()

    def _line(self, at: float) -> tuple[tuple[Array, LeftOut], tuple[Array, LeftOut], float]:
        """The fits on either side, or else the last two, and the way from the nearer to `at`."""
        places = sorted(self.visited)
        i = np.clip(np.searchsorted(places, at), 1, len(places) - 1)
        near, far = sorted(places[i - 1 : i + 1], key=lambda place: abs(place - at))
        return self.visited[near], self.visited[far], (at - near) / (far - near)
