"""Forward selection among groups of coefficients, in the Laplace approximation."""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np

from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.tables.fitting.priors.evidence import best_strength, evidence
from minilearn.tables.fitting.priors.prior import Priors


class Selection:
    """The candidates' scores and information, with the model's other coefficients integrated out.

    So a candidate gets no credit for what the model, or one that was chosen before, can explain.
    """

    def __init__(self, curvature: LinearCurvature, priors: Priors, groups: list[int]) -> None:
        """`curvature` is measured where the groups' coefficients are 0. Their scales are 1."""
        own = [priors.entries(group) for group in groups]
        ends, entries = accumulate(map(len, own), initial=0), np.concatenate(own)
        self.spans = {group: slice(*span) for group, span in zip(groups, pairwise(ends))}
        means = -curvature.precondition(curvature.objective.slope_at(curvature.vector)[1])
        precision = np.linalg.inv(curvature.inverse_blocks([entries])[0]) * priors.total
        self.scores, self.total = precision @ means[entries], priors.total
        self.information = precision - np.diag(priors.per_entry(priors.precisions)[entries])
        self.latest = {group: self._judged(group) for group in groups}

    def next(self, needed: float) -> tuple[int, float] | None:
        """Take the group with the most evidence, if that is enough, and give its best strength.

        A group's evidence mostly falls as others are taken, so only the leader is judged again.
        """
        while self.latest:
            group = max(self.latest, key=self.latest.__getitem__)
            self.latest[group] = value, strength = self._judged(group)
            if (value, strength) < max(self.latest.values()):
                continue
            if not value > needed:
                break
            del self.latest[group]
            self._integrate_out(self.spans[group], strength)
            return group, strength
        return None

    def _judged(self, group: int) -> tuple[float, float]:
        own = self.spans[group]
        curvatures, basis = np.linalg.eigh(self.information[own, own])
        scores, curvatures = self.scores[own] @ basis, curvatures.clip(0)
        strength = best_strength(scores, curvatures, self.total)
        return float(evidence(scores, curvatures, np.array([strength]))[0]), strength

    def _integrate_out(self, own: slice, strength: float) -> None:
        precision = self.information[own, own] + strength * np.eye(own.stop - own.start)
        gain = np.linalg.solve(precision, self.information[own]).T
        self.scores = self.scores - gain @ self.scores[own]
        self.information = self.information - gain @ self.information[own]
