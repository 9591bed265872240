"""The search for the strengths of the priors, by turns with `Newton`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilearn.checks import Array
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import sampled
from minilearn.optim.newton import Newton
from minilearn.tables.model.evidence import improved_strengths, vertex
from minilearn.tables.model.leave_one_out import leave_one_out
from minilearn.tables.model.prior import SHARED, Priors
from minilearn.training.trainer import Trainer

MOST_EPOCHS, MOST_ROUNDS = 200, 30
# In units of log-likelihood: how near its optimum a fit must be to judge strengths by, and the gain
# in evidence that is worth another round.
NEAR, WORTH_A_ROUND = 0.05, 0.2
# The shared strength is checked by leave-one-out where its prior costs this share of the loss.
MATTERS = 0.02
L2_STEP, L1_STEP, MOST_STEPS = 4.0, 1.4, 30  # factors between the strengths that are tried
STEP_COST = 0.3  # in log-likelihood, for each: leave-one-out must show more to outvote the evidence


class Search:
    """A model, its priors, and the solver that keeps the one at the optimum of the other."""

    def __init__(self, objective: Objective, priors: Priors, weight_kind: str = "counts") -> None:
        self.objective, self.priors, self.weight_kind = (
            priors.applied_to(objective),
            priors,
            weight_kind,
        )
        self.solver = Newton()
        self.trainer = Trainer(objective.model, objective.loss, self.solver)

    def converge(self, near: float | None = NEAR, tol: float | None = None) -> None:
        """Fit under the priors as they are now, to within `near` in log-likelihood or else `tol`."""
        self.objective = objective = self.priors.applied_to(self.objective)
        if near is not None:
            tol = near / max(near, objective.rows.total * objective.value_at(objective.vector()))
        self.solver.tol = tol
        self.trainer.run(objective, epochs=MOST_EPOCHS)

    def curvature(self) -> LinearCurvature:
        """At the model's parameters, over those that are off their bounds; on a sample of many rows."""
        objective, vector = self.objective, self.objective.vector()
        free = ~objective.penalty.is_at_edge(vector)
        return LinearCurvature(sampled(objective) or objective, vector, free)

    def maximise_evidence(self) -> LinearCurvature:
        """Move the learned strengths towards their best until that gains little."""
        priors, shares, last = self.priors, np.ones(len(self.priors.strengths)), 0.0
        for _ in range(MOST_ROUNDS):
            self.converge()
            curvature = self.curvature()
            best, gain = improved_strengths(priors, curvature, self.objective.vector())
            if self._is_wide(curvature):
                best[SHARED] = priors.strengths[SHARED]
            with np.errstate(invalid="ignore"):
                step = np.where(priors.is_learned, np.log(best / priors.strengths), 0)
            shares = np.where(step * last < 0, shares / 2, shares)  # groups that overshoot by turns
            priors.strengths, last = priors.strengths * np.exp(shares * step), step
            if gain * np.max(shares, where=step != 0, initial=0) < WORTH_A_ROUND:
                break
        return curvature

    def _is_wide(self, curvature: LinearCurvature) -> bool:
        """Whether the shared terms are too many for their posterior to be known."""
        return bool(np.isin(self.priors.entries(SHARED), curvature.rest).any())

    def choose_l2(self, curvature: LinearCurvature) -> None:
        """The evidence misjudges wide and nearly separable tables, so leave-one-out has the last word."""
        priors, vector = self.priors, self.objective.vector()
        shared, first = priors.entries(SHARED), float(priors.strengths[SHARED])
        # At the evidence's optimum, this sum is the degrees of freedom.
        cost = (
            np.sum((priors.per_entry(priors.precisions) * vector**2)[shared])
            if first <= priors.total
            else len(shared)
        )
        loss = priors.total * self.objective.mean_loss(self.objective, vector, False)[0]
        if cost < MATTERS * loss and not self._is_wide(curvature):
            return
        start = min(first, len(shared) / priors.outputs)  # there the logits have a variance of 1

        def set_strength(step: float) -> float:
            priors.strengths[SHARED] = strength = start * L2_STEP**-step
            return STEP_COST * abs(np.log(strength / first)) / np.log(L2_STEP)

        self._minimise_leave_one_out(set_strength, directions=(1, -1), patience=1)

    def choose_l1(self) -> None:
        """Down from the least strength that keeps every shared coefficient at 0."""
        priors, shared = self.priors, self.priors.entries(SHARED)
        priors.l1 = np.finfo(float).max ** 0.25
        self.converge()
        gradient = self.objective.mean_loss(self.objective, self.objective.vector(), True)[1]
        start = (
            np.abs(gradient[shared] / priors.per_entry(priors.l1_scales)[shared]).max(initial=0)
            or 1
        )

        def set_strength(step: float) -> float:
            priors.l1 = start * L1_STEP**-step
            return STEP_COST * step * np.log(L1_STEP) / np.log(L2_STEP)

        self._minimise_leave_one_out(set_strength, directions=(1,), patience=3)

    def _minimise_leave_one_out(
        self, set_strength: Callable[[float], float], directions: tuple[int, ...], patience: int
    ) -> None:
        """Walk from step 0 until `patience` steps bring no gain, and end near the best one."""
        losses: dict[int, float] = {}
        vectors: dict[int, Array] = {}
        for direction in directions:
            for step in range(0, direction * MOST_STEPS, direction):
                if step in losses:
                    self.objective.move_to(vectors[step])
                else:
                    cost = set_strength(step)
                    self.converge()
                    loss = leave_one_out(
                        self.objective, self.curvature(), self.weight_kind == "sampling"
                    )
                    losses[step], vectors[step] = (
                        np.nan_to_num(loss, nan=np.inf) + cost,
                        self.objective.vector(),
                    )
                if direction * (step - (best := min(losses, key=losses.__getitem__))) >= patience:
                    break
            if best:
                break
        is_inside = {best - 1, best + 1} <= losses.keys()
        set_strength(
            best
            + (np.nan_to_num(vertex(*(losses[best + i] for i in (-1, 0, 1)))) if is_inside else 0)
        )
        self.objective.move_to(vectors[best])
