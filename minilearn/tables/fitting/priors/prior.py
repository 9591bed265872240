"""The priors of all terms, as one penalty."""

from __future__ import annotations

import numpy as np

from minilearn.engine import Array, Penalty
from minilearn.objective import Objective
from minilearn.solvers import VISIBLE_MOVE
from minilearn.tables.terms.base import INDICATOR_SCALE
from minilearn.tables.terms.encoding import Encoding

SHARED = 0  # the number of the group whose strength `l2` sets
INITIAL_STRENGTH = 10.0  # of each other group, before it is learned


class Priors:
    """Each coefficient times its scale has a normal prior, whose precision is called its strength.

    Coefficients are in groups with one strength each: a curve, a pair or a random effect is a group
    by itself, and all other terms are in the group SHARED. Strengths are on the scale of the summed
    loss. An array by coefficient has no entry for the bias, which is never penalised.
    """

    def __init__(
        self, encoding: Encoding, outputs: int, total: float, l2: float | None, l1: float
    ) -> None:
        """`total` is the weight of all rows. `l2` is None if it is to be learned."""
        self.outputs, self.total, self.l1 = outputs, total, l1
        self.is_likelihood = l2 == 0 and not l1  # then not even random effects are penalised
        priors = [encoding.numbers.prior(), *(term.prior() for term in encoding.terms)]
        scales = np.concatenate([prior.scales for prior in priors])
        self.scales = np.where(scales > 0, scales, 1)
        self.l1_scales = self.scales.copy()
        self.groups = np.full(encoding.size, SHARED)
        for (term, span), prior in zip(encoding.spans.items(), priors[1:]):
            if prior.has_own_strength and not (self.is_likelihood and term.is_exclusive):
                self.groups[span] = self.groups.max() + 1
            if term.reference is not None:  # under the lasso, a level costs what an indicator does
                self.l1_scales[span] = INDICATOR_SCALE

        # Under this shared strength, the prior variance of the log-odds is about 1.
        numbers, starts = encoding.numbers, [span.start for span in encoding.spans.values()]
        spreads = numbers.std * numbers.factor / self.scales[: len(numbers.std)]
        self.unit_variance_strength = max(
            1.0, spreads @ spreads + np.sum(self.groups[starts] == SHARED)
        )
        self.strengths = np.full(self.groups.max(initial=0) + 1, INITIAL_STRENGTH)
        self.strengths[SHARED] = self.unit_variance_strength if l2 is None else l2 * total
        self.is_learned = np.arange(len(self.strengths)) != SHARED
        self.is_learned[SHARED] = l2 is None and (self.groups == SHARED).any()

        # The lower and the upper bound of each coefficient for each output.
        self.bounds = np.full((2, encoding.size, outputs), np.inf) * [[[-1]], [[1]]]
        self.hold(scales == 0)  # constant columns

    def hold(self, coefficients: Array, outputs: slice | int = slice(None)) -> None:
        """Keep these coefficients at 0."""
        self.bounds[:, coefficients, outputs] = 0

    def soften(self) -> None:
        """Cap the learned strengths at `l2=1`. More changes little, but makes SGD diverge."""
        np.minimum(self.strengths, self.total, out=self.strengths, where=self.is_learned)

    @property
    def l2(self) -> float:
        """The shared strength on the scale of the mean loss."""
        return float(self.strengths[SHARED] / self.total)

    def set_shared(self, strength: float) -> None:
        self.strengths[SHARED] = strength

    @property
    def precisions(self) -> Array:
        """The precision of each coefficient's prior."""
        return self.strengths[self.groups] * self.scales**2

    def entries(self, group: int) -> Array:
        """The indices of a group's coefficients in the parameter vector."""
        return np.flatnonzero(np.repeat(self.groups == group, self.outputs))

    def per_entry(self, values: Array, bias: float = 0) -> Array:
        """Repeat a value for each coefficient, to get one for each entry of the vector."""
        return np.concatenate([values, [bias]]).repeat(self.outputs)

    def moved_by(self, direction: Array | None) -> Array:
        """A mask of the coefficients whose part in this direction visibly moves the log-odds."""
        if direction is None:
            return np.zeros(len(self.scales), bool)
        sizes = np.abs(direction.reshape(-1, self.outputs)[: len(self.scales)]).max(axis=1)
        return sizes * self.scales > VISIBLE_MOVE

    def penalty(self) -> Penalty:
        """The priors and bounds as they are now, on the scale of the mean loss."""
        l1 = self.per_entry(self.l1 * self.l1_scales * (self.groups == SHARED)) if self.l1 else None
        bounds = None
        if np.isfinite(self.bounds).any():
            lower, upper = self.bounds.reshape(2, -1)
            unbounded = np.full(self.outputs, np.inf)  # the biases
            bounds = np.append(lower, -unbounded), np.append(upper, unbounded)
        return Penalty(self.per_entry(self.precisions) / self.total, l1, bounds)

    def applied_to(self, objective: Objective) -> Objective:
        return objective.with_penalty(self.penalty())
