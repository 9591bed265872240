"""The search for the strengths of the priors, by turns with `Newton`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain, islice, repeat

import numpy as np

from minilearn.checks import Array
from minilearn.objective.curvature import place_near
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import has_dear_passes, sampled
from minilearn.optim.newton import Newton
from minilearn.tables.model.priors.evidence import improved_strengths, peak
from minilearn.tables.model.priors.leave_one_out import leave_one_out
from minilearn.tables.model.priors.prior import SHARED, Priors
from minilearn.training.trainer import Trainer

MOST_EPOCHS, MOST_ROUNDS = 200, 30
EXACT = 1e-14  # the tolerance of plain maximum likelihood, whose digits are compared with others'
# In units of log-likelihood: how near its optimum a fit must be to judge strengths by, and to end;
# the latter is a twentieth of a standard error. And the gain in evidence that is worth a round.
NEAR, THERE, WORTH_A_ROUND = 0.05, 1e-3, 0.5
LAST_STEP = 2  # in the same units: a sample's Hessian misses a thousandth of such a step's gain
# As shares of the summed loss: how near is enough on many rows, and a change that is small enough
# for the Hessian to hold.
ROUGH, QUADRATIC = 3e-4, 5e-3
PROHIBITIVE = 1e75  # an L1 strength that keeps every coefficient at 0, and whose square is finite
MATTERS = 0.1  # degrees of freedom over the summed loss, which bounds what a better strength gains
# The factors between the strengths that are tried, of which the last is repeated.
L2_STEPS, L1_STEPS = (4, 4, 8, 16), (1.4,)
# In log-likelihood, for each factor of e. Leave-one-out must show more to outvote the evidence.
RELUCTANCE = 0.2


class Search:
    """A model, its priors, and the solver that keeps the one at the optimum of the other."""

    def __init__(self, objective: Objective, priors: Priors, weight_kind: str = "counts") -> None:
        self.objective, self.priors = priors.applied_to(objective), priors
        self.weight_kind, self.solver = weight_kind, Newton()
        self.trainer = Trainer(objective.model, objective.loss, self.solver)

    def converge(self, near: float = NEAR, share: float = 0) -> None:
        """Fit under the priors as they are: to within `near`, or that share of the summed loss."""
        self._solve(max(share, near / max(near, self._summed_loss())))

    def finish(self) -> LinearCurvature | None:
        """To the last digits, unless each costs a pass over many rows.

        If the last step is so short that it needs no pass, the curvature before it is returned.
        """
        if self.priors.is_likelihood or not has_dear_passes(self.objective):
            self._solve(EXACT if self.priors.is_likelihood else None)
            return None
        self.objective = objective = self.priors.applied_to(self.objective)
        if self.trainer.history and objective.penalty.is_smooth:
            vector, curvature = objective.vector(), self.curvature()
            gradient, optimum = objective.slope_at(vector)[1], self._optimum(curvature)
            gain = self.priors.total * gradient @ (vector - optimum) / 2
            if curvature.is_formed and gain < LAST_STEP:
                objective.move_to(optimum)
                return curvature
        self.converge(THERE)
        return None

    def _solve(self, tol: float | None) -> None:
        self.objective, self.solver.tol = self.priors.applied_to(self.objective), tol
        self.trainer.run(self.objective, epochs=MOST_EPOCHS)

    def curvature(self, roughly: bool = False) -> LinearCurvature:
        """At the model's parameters, over those off their bounds. Many rows are sampled for it."""
        objective, vector = sampled(self.objective) or self.objective, self.objective.vector()
        free = ~objective.penalty.is_at_edge(vector)
        return LinearCurvature(
            objective, place_near(objective, vector) if roughly else vector, free
        )

    def maximise_evidence(self) -> LinearCurvature:
        """Move the learned strengths towards their best until that gains little."""
        priors, count = self.priors, len(self.priors.strengths)
        shares, last = np.ones(count), np.zeros(count)
        groups = np.flatnonzero(priors.is_learned).tolist()
        drift = np.inf  # the evidence gained since the model last moved
        for rounds in range(MOST_ROUNDS):
            if drift > QUADRATIC * self._summed_loss():
                self.converge(share=ROUGH)
                drift = 0
            curvature = self.curvature(roughly=True)
            if SHARED in groups and (self._is_wide(curvature) or (rounds and self._matters())):
                groups.remove(SHARED)  # `choose_l2` will settle it
            best, gain = improved_strengths(priors, groups, curvature, self._optimum(curvature))
            step = np.zeros(count)
            step[groups] = np.log(best[groups] / priors.strengths[groups])
            shares[step * last < -(last**2) / 2] /= 2  # groups that overshoot by turns
            priors.strengths, last = priors.strengths * np.exp(shares * step), shares * step
            self.objective = priors.applied_to(self.objective)
            drift += gain if curvature.is_formed else np.inf
            if gain * np.max(shares, where=step != 0, initial=0) < WORTH_A_ROUND:
                break
        return curvature

    def _optimum(self, curvature: LinearCurvature) -> Array:
        """Where a Newton step would end. That takes no pass over the rows."""
        vector = self.objective.vector()
        return vector - curvature.precondition(self.objective.slope_at(vector)[1])

    def _summed_loss(self) -> float:
        """Roughly, if that saves a pass."""
        objective = self.objective
        if sampled(objective):
            objective = objective.replace(rows=objective.rows.pilot)
        return self.priors.total * objective.mean_loss(objective, objective.vector(), False)[0]

    def _is_wide(self, curvature: LinearCurvature) -> bool:
        """Whether the shared terms are too many for their posterior to be known."""
        return bool(np.isin(self.priors.entries(SHARED), curvature.rest).any())

    def _matters(self) -> bool:
        """Whether the shared terms' degrees of freedom are many, beside the summed loss."""
        priors, vector, shared = self.priors, self.objective.vector(), self.priors.entries(SHARED)
        # At the evidence's optimum, this sum equals them. A prior that is far too strong hides it.
        freedom = np.sum((priors.per_entry(priors.precisions) * vector**2)[shared])
        freedom = freedom if priors.strengths[SHARED] <= priors.total else len(shared)
        return bool(freedom > MATTERS * self._summed_loss())

    def choose_l2(self, curvature: LinearCurvature) -> None:
        """The evidence misjudges wide and nearly separable tables, so leave-one-out checks it."""
        if self._is_wide(curvature) or self._matters():
            best = float(self.priors.strengths[SHARED])
            start = min(best, self.priors.first_strength)
            self._minimise(self.priors.set_shared, start, best, L2_STEPS, directions=(-1, 1))

    def choose_l1(self) -> None:
        """Down from the least strength that keeps every shared coefficient at 0."""
        priors, shared = self.priors, self.priors.entries(SHARED)
        priors.l1 = PROHIBITIVE
        self.converge()
        gradient = self.objective.mean_loss(self.objective, self.objective.vector(), True)[1]
        start = np.abs(gradient / priors.per_entry(priors.l1_scales, 1))[shared].max(initial=0) or 1
        self._minimise(partial(setattr, priors, "l1"), start, start, L1_STEPS, (-1,), patience=3)

    def _minimise(
        self,
        set_strength: Callable[[float], None],
        start: float,
        preferred: float,
        factors: tuple[float, ...],
        directions: tuple[int, ...],
        patience: int = 1,
    ) -> None:
        """Walk until `patience` steps have not lowered the leave-one-out loss. End at the best."""
        losses: dict[float, float] = {}
        vectors: dict[float, Array] = {}

        def visit(at: float) -> None:
            set_strength(np.exp(at))
            self.converge(share=ROUGH)
            loss = leave_one_out(self.objective, self.curvature(), self.weight_kind == "sampling")
            losses[at] = np.nan_to_num(loss, nan=np.inf) + RELUCTANCE * abs(at - np.log(preferred))
            vectors[at] = self.objective.vector()

        visit(best := (first := np.log(start)))
        for direction in directions:
            at, failures = first, 0
            for factor in islice(chain(factors, repeat(factors[-1])), MOST_ROUNDS):
                visit(at := at + direction * np.log(factor))
                best, failures = (at, 0) if losses[at] < losses[best] else (best, failures + 1)
                if failures == patience:
                    break
            self.objective.move_to(vectors[best])
            if best != first:
                break
        places = np.sort(list(losses))
        set_strength(np.exp(peak(places, -np.array([losses[at] for at in places]))))
