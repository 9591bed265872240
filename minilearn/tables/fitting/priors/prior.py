"""The priors of all terms, as one penalty."""

from __future__ import annotations

import numpy as np

from minilearn.engine.checks import Array
from minilearn.nn.penalty import Penalty
from minilearn.objective import Objective
from minilearn.solvers.moves import VISIBLE
from minilearn.tables.terms.base import INDICATOR_SCALE
from minilearn.tables.terms.encoding import Encoding

SHARED = 0  # the group of the terms that have no strength of their own
FIRST_OWN_STRENGTH = 10.0


class Priors:
    """Strengths are on the scale of the summed loss: each is the precision of a normal prior.

    Arrays have a row for each coefficient, and the bias is in none of them.
    """

    def __init__(
        self, encoding: Encoding, outputs: int, total: float, l2: float | None, l1: float
    ) -> None:
        """`l2` is None to have it learned. At 0, without `l1`, no level is penalised either."""
        self.outputs, self.total, self.l1 = outputs, total, l1
        priors = [encoding.numbers.prior(), *(term.prior() for term in encoding.terms)]
        scales = np.concatenate([prior.scales for prior in priors])
        self.scales = np.where(scales > 0, scales, 1)
        self.is_likelihood = l2 == 0 and not l1
        self.groups = np.full(encoding.size, SHARED)
        self.l1_scales = self.scales.copy()
        for (term, span), prior in zip(encoding.spans.items(), priors[1:]):
            if prior.has_own_strength and not (self.is_likelihood and term.is_exclusive):
                self.groups[span] = self.groups.max() + 1
            if term.reference is not None:  # a level costs what an indicator does
                self.l1_scales[span] = INDICATOR_SCALE
        # The search for the shared strength starts where the logits have a variance of about 1.
        numbers, starts = encoding.numbers, [span.start for span in encoding.spans.values()]
        spreads = numbers.std * numbers.factor / self.scales[: len(numbers.std)]
        self.first_strength = max(1.0, spreads @ spreads + np.sum(self.groups[starts] == SHARED))
        self.strengths = np.full(self.groups.max(initial=0) + 1, FIRST_OWN_STRENGTH)
        self.strengths[SHARED] = self.first_strength if l2 is None else l2 * total
        self.is_learned = np.arange(len(self.strengths)) != SHARED
        self.is_learned[SHARED] = l2 is None and (self.groups == SHARED).any()
        self.bounds = np.full((2, encoding.size, outputs), np.inf) * [[[-1]], [[1]]]
        self.hold(scales == 0)

    def hold(self, coefficients: Array, outputs: slice | int = slice(None)) -> None:
        """Keep these at 0."""
        self.bounds[:, coefficients, outputs] = 0

    def soften(self) -> None:
        """A learned prior that outweighs all the rows changes little, but makes SGD diverge."""
        np.minimum(self.strengths, self.total, out=self.strengths, where=self.is_learned)

    def set_shared(self, strength: float) -> None:
        self.strengths[SHARED] = strength

    @property
    def l2(self) -> float:
        return float(self.strengths[SHARED] / self.total)

    @property
    def precisions(self) -> Array:
        return self.strengths[self.groups] * self.scales**2

    def entries(self, group: int) -> Array:
        """The places of a group's coefficients in the parameter vector."""
        return np.flatnonzero(np.repeat(self.groups == group, self.outputs))

    def per_entry(self, values: Array, bias: float = 0) -> Array:
        """A value for each coefficient as one for each entry of the parameter vector."""
        return np.repeat(np.append(values, bias), self.outputs)

    def moved_by(self, direction: Array | None) -> Array:
        """The coefficients that a direction moves visibly, for a standard deviation of a column."""
        if direction is None:
            return np.zeros(len(self.scales), bool)
        sizes = np.abs(direction.reshape(-1, self.outputs)[: len(self.scales)]).max(axis=1)
        return sizes * self.scales > VISIBLE

    def penalty(self) -> Penalty:
        l1 = self.per_entry(self.l1 * self.l1_scales * (self.groups == SHARED)) if self.l1 else None
        bounds = None
        if np.isfinite(self.bounds).any():
            lower, upper = self.bounds.reshape(2, -1)
            bounds = (
                np.append(lower, [-np.inf] * self.outputs),
                np.append(upper, [np.inf] * self.outputs),
            )
        return Penalty(self.per_entry(self.precisions) / self.total, l1, bounds)

    def applied_to(self, objective: Objective) -> Objective:
        return objective.replace(own_penalty=self.penalty())
