"""The search for the strengths of the priors, by turns with `Newton`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from minilearn.checks import Array
from minilearn.objective.cache import hessian_place
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.sampling import has_cheap_hessian, has_dear_passes, sampled
from minilearn.optim.lbfgs import LBFGS
from minilearn.optim.newton import Newton
from minilearn.tables.model.priors.evidence import improved_strengths, peak
from minilearn.tables.model.priors.leave_one_out import leave_one_out
from minilearn.tables.model.priors.prior import SHARED, Priors
from minilearn.tables.model.problem import probabilities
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
# The least and the greatest factor between the strengths that are tried. The least is multiplied by
# this power of the factor by which the last step cut the loss, which is 1 near the optimum.
L2_STEPS, L1_STEPS, HASTE = (4, 32), (1.4, 1.4), 4
# In log-likelihood, for each factor of e. Leave-one-out must show more to outvote the evidence.
RELUCTANCE = 0.2
# A summed loss. Below it a weaker penalty only sharpens a fit that has every row right, and the
# approximate leave-one-out loss goes on falling long after the true one has turned.
FITTED = 3
DRIFT = (
    0.15  # of the rows' curvatures, by which an earlier Hessian that judges strengths may be off
)
# With more parameters, a Hessian of all rows costs more than that many steps of L-BFGS.
MANY_PARAMETERS, MEMORY = 400, 8


class Search:
    """A model, its priors, and the solver that keeps the one at the optimum of the other."""

    def __init__(self, objective: Objective, priors: Priors, weight_kind: str = "counts") -> None:
        self.objective, self.priors = priors.applied_to(objective), priors
        has_many = objective.layout.size > MANY_PARAMETERS and not sampled(objective)
        self.solver = LBFGS(memory=MEMORY) if has_many and not priors.is_likelihood else Newton()
        self.weight_kind = weight_kind
        self._latest: LinearCurvature | None = None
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
        self.objective = self.priors.applied_to(self.objective)
        if self.trainer.history and self.objective.penalty.is_smooth and sampled(self.objective):
            if self._gain(self.curvature(roughly=True)) > LAST_STEP:
                self.converge(LAST_STEP)
            if (curvature := self.curvature()).is_formed and self._gain(curvature) < LAST_STEP:
                self.objective.move_to(self._optimum(curvature))
                return curvature
        self.converge(THERE)
        return None

    def _solve(self, tol: float | None) -> None:
        self.objective, self.solver.tol = self.priors.applied_to(self.objective), tol
        if (place := hessian_place(self._measured)) is not None:
            self.solver.warm_start(self.objective, self._preconditioner(place))
        self.trainer.run(self.objective, epochs=MOST_EPOCHS)

    def _preconditioner(self, place: Array) -> LinearCurvature:
        """The latest factor serves a penalty that has changed little."""
        if (latest := self._latest) and latest.vector is place and self.objective.penalty.is_smooth:
            ridges = latest.penalty.diagonal, self.objective.penalty.diagonal
            is_same = np.array_equal(latest.free, self.objective.penalty.movable)
            if is_same and np.allclose(*ridges, rtol=DRIFT, atol=0):
                return latest
        return self._curvature_at(place)

    @property
    def _measured(self) -> Objective:
        return sampled(self.objective) or self.objective

    def curvature(self, roughly: bool = False) -> LinearCurvature:
        """At the model's parameters, over those off their bounds. Many rows are sampled for it.

        `roughly`, the latest Hessian will do if it is dear, and has not drifted.
        """
        place = hessian_place(self._measured)
        if place is None or not roughly or has_cheap_hessian(self.objective) or self._drift(place):
            place = self.objective.vector()
        return self._curvature_at(place)

    def _curvature_at(self, place: Array) -> LinearCurvature:
        free = ~self.objective.penalty.is_at_edge(self.objective.vector())
        self._latest = LinearCurvature(self._measured, place, free)
        return self._latest

    def _drift(self, place: Array) -> bool:
        pilot, vectors = self.objective.rows.pilot, (place, self.objective.vector())
        rows = pilot.batch.block(slice(0, pilot.shape[0]))
        p = np.array([probabilities(rows.x, v.reshape(-1, self.priors.outputs)) for v in vectors])
        before, now = p * (1 - p) * rows.weights[:, None]
        return bool(np.abs(now - before).sum() > DRIFT * before.sum())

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

    def _gain(self, curvature: LinearCurvature) -> float:
        """Of that step, in log-likelihood."""
        gradient = self.objective.slope_at(self.objective.vector())[1]
        return self.priors.total * gradient @ curvature.precondition(gradient) / 2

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
        factors: tuple[float, float],
        directions: tuple[int, ...],
        patience: int = 1,
    ) -> None:
        """Walk until `patience` steps have not lowered the leave-one-out loss. End at the best."""
        losses: dict[float, float] = {}
        vectors: dict[float, Array] = {}

        def move(at: float) -> None:
            set_strength(np.exp(at))
            self.objective = objective = self.priors.applied_to(self.objective)
            if len(vectors) > 1:  # the optimum is nearly a straight line in the log of the strength
                near, far = sorted(vectors, key=lambda known: abs(known - at))[:2]
                ahead = (vectors[near] - vectors[far]) * (at - near) / (near - far)
                guess = objective.penalty.project(vectors[near], vectors[near] + ahead)
                objective.move_to(min(vectors[near], guess, key=objective.value_at))

        def visit(at: float) -> None:
            move(at)
            self.converge(share=ROUGH)
            curvature = self.curvature(roughly=True)
            loss = leave_one_out(self.objective, curvature, self.weight_kind == "sampling")
            losses[at] = np.nan_to_num(loss, nan=np.inf) + RELUCTANCE * abs(at - np.log(preferred))
            vectors[at] = self.objective.vector()

        visit(best := (first := np.log(start)))
        for direction in directions:
            at, failures, fall = first, 0, 1.0
            for _ in range(MOST_ROUNDS):
                at += direction * np.log(np.clip(factors[0] * fall**HASTE, *factors))
                if at < best < first and self._summed_loss() < FITTED:
                    losses[at] = losses[best] + RELUCTANCE
                    break
                visit(at)
                fall = losses[best] / losses[at]
                best, failures = (at, 0) if losses[at] < losses[best] else (best, failures + 1)
                if failures == patience:
                    break
            if best != first:
                break
        places = np.sort(list(losses))
        move(peak(places, -np.array([losses[at] for at in places])))
