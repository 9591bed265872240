"""The regularisation path: the fits under one strength as it varies.

The optimum and the left-out rows' logits both run nearly straight in the logarithm of the strength.
So two fits give a start for the next, and predict its leave-one-out loss.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilearn.engine.checks import Array
from minilearn.tables.fitting.priors.leave_one_out import LeftOut, leave_one_out
from minilearn.tables.fitting.priors.search import ROUGH, Search


class Path:
    """A place `at` on it is the logarithm of the strength."""

    def __init__(self, search: Search, set_strength: Callable[[float], None]) -> None:
        self.search, self.set_strength = search, set_strength
        self.optima: dict[float, Array] = {}

    def visit(self, at: float) -> LeftOut:
        """Fit there."""
        search = self.search
        self.move(at)
        curvature = search.converge(share=ROUGH)
        self.optima[at] = search.objective.vector()
        return leave_one_out(search.objective, curvature, search.weight_kind == "sampling")

    def move(self, at: float) -> None:
        """Set that strength, and move the model to the best guess at its optimum."""
        self.set_strength(np.exp(at))
        self.search.objective = objective = self.search.priors.applied_to(self.search.objective)
        if len(self.optima) > 1:
            near, far, share = self.line(at)
            start = self.optima[near]
            guess = objective.penalty.project(start, start + share * (self.optima[far] - start))
            objective.move_to(min(start, guess, key=objective.value_at))

    def line(self, at: float) -> tuple[float, float, float]:
        """The visited places on either side, or else the outer two, and how far along `at` is."""
        places = sorted(self.optima)
        i = np.clip(np.searchsorted(places, at), 1, len(places) - 1)
        near, far = sorted(places[i - 1 : i + 1], key=lambda place: abs(place - at))
        return near, far, (at - near) / (far - near)
