"""A model that is kept at the optimum of priors whose strengths are being searched for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array
from minilearn.nn.cache import hessian_place
from minilearn.nn.penalty import Penalty
from minilearn.objective import Objective
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.solvers.lbfgs import LBFGS
from minilearn.solvers.moves import VISIBLE, largest_move, moves
from minilearn.solvers.newton import Newton
from minilearn.solvers.sampling import has_cheap_hessian, has_dear_passes, sampled
from minilearn.tables.fitting.priors.prior import Priors
from minilearn.trainer import Trainer

MOST_EPOCHS, MOST_RESTARTS = 200, 5
EXACT = 1e-14  # the tolerance of plain maximum likelihood, whose digits are compared with others'
# In units of log-likelihood: how near its optimum a fit must be to judge strengths by, and to end.
# The second is a twentieth of a standard error.
NEAR, THERE = 0.05, 1e-3
LAST_STEP = 2  # in the same units: a sample's Hessian misses a thousandth of such a step's gain
# As shares of the loss: how near is enough to judge by on many rows, and is always needed.
ROUGH, COARSEST = 3e-4, 3e-3
DRIFT = 0.3  # the mean move of the logits over which an earlier Hessian serves
ALIKE = 0.15  # the share by which a penalty may have changed, for an earlier factor to serve
# With more parameters, a Hessian of all rows costs more than that many steps of L-BFGS.
MANY_PARAMETERS, MEMORY = 400, 6
ROUNDING = 1e-12  # of a strength that has been through its logarithm


class Solution(NamedTuple):
    vector: Array
    tol: float
    curvature: LinearCurvature


class Search:
    """A model, its priors, and the solver that keeps the one at the optimum of the other."""

    def __init__(self, objective: Objective, priors: Priors, weight_kind: str = "counts") -> None:
        self.objective, self.priors = priors.applied_to(objective), priors
        has_many = objective.layout.size > MANY_PARAMETERS and not sampled(objective)
        self.solver = LBFGS(memory=MEMORY) if has_many and not priors.is_likelihood else Newton()
        self.weight_kind = weight_kind
        self._latest: LinearCurvature | None = None
        self._solved: Solution | None = None
        self.trainer = Trainer(objective.model, objective.loss, self.solver)

    def converge(self, near: float = NEAR, share: float = 0) -> LinearCurvature:
        """Fit under the priors as they are: to within `near`, or that share of the summed loss.

        The solver judges by the Hessian that it set out with, which may be far too large. So it
        starts again if the one at its end, which is returned, shows more to gain.
        """
        tol = max(share, near / max(near / COARSEST, self.summed_loss()))
        self.objective = self.priors.applied_to(self.objective)
        if self._solved and self._is_solved(self._solved, tol):
            return self._solved.curvature
        for _ in range(MOST_RESTARTS):
            self._solve(tol)
            curvature, allowed = self.curvature(roughly=True), tol * self.priors.total
            if self.trainer.history.stop_reason != "converged" or not curvature.is_formed:
                break
            if self._gain(curvature) <= allowed * self.objective.value():
                break
        self._solved = Solution(self.objective.vector(), tol, curvature)
        return curvature

    def finish(self) -> LinearCurvature | None:
        """To the last digits, unless each costs a pass over many rows.

        Returns a curvature that serves the result, if one is at hand: that before a last step so
        short that it needs no pass, or one that is rough in any case.
        """
        if self.priors.is_likelihood or not has_dear_passes(self.objective):
            self._solve(EXACT if self.priors.is_likelihood else None)
            return None
        self.objective = self.priors.applied_to(self.objective)
        if self.trainer.history and self.objective.penalty.is_smooth and sampled(self.objective):
            if self._gain(self.curvature(roughly=True)) > LAST_STEP:
                self.converge(LAST_STEP)
            if (curvature := self.curvature()).is_formed and self._gain(curvature) < LAST_STEP:
                self.objective.move_to(self.optimum(curvature))
                return curvature
        curvature = self.converge(THERE)
        return None if curvature.is_formed else curvature

    def _solve(self, tol: float | None) -> None:
        self.objective, self.solver.tol = self.priors.applied_to(self.objective), tol
        self._solved = None  # two Hessians need not fit in memory together
        if (place := hessian_place(self._measured)) is not None:
            self.solver.warm_start(self.objective, self._preconditioner(place))
        self.trainer.run(self.objective, epochs=MOST_EPOCHS)

    def _is_solved(self, last: Solution, tol: float) -> bool:
        is_here = tol >= last.tol and np.array_equal(last.vector, self.objective.vector())
        return is_here and _are_alike(last.curvature.penalty, self.objective.penalty, ROUNDING)

    def _preconditioner(self, place: Array) -> LinearCurvature:
        """The latest factor serves a penalty that has changed little."""
        latest, penalty = self._latest, self.objective.penalty
        if latest and latest.vector is place and _are_alike(latest.penalty, penalty, ALIKE):
            return latest
        return self._curvature_at(place)

    @property
    def _measured(self) -> Objective:
        return sampled(self.objective) or self.objective

    def curvature(self, roughly: bool = False) -> LinearCurvature:
        """At the model's parameters, over those off their bounds. Many rows are sampled for it.

        `roughly`, the latest Hessian will do if it is dear, and has not drifted.
        """
        place, may_keep = hessian_place(self._measured), not has_cheap_hessian(self.objective)
        if place is None or not may_keep or not self._serves(place, roughly):
            place = self.objective.vector()
        return self._curvature_at(place)

    def _curvature_at(self, place: Array) -> LinearCurvature:
        free = ~self.objective.penalty.is_at_edge(self.objective.vector())
        self._latest = LinearCurvature(self._measured, place, free)
        return self._latest

    def _serves(self, place: Array, roughly: bool) -> bool:
        """Whether a Hessian from there does. One that is not formed is rough in any case."""
        if roughly or (self._latest and not self._latest.is_formed):
            return not self._has_drifted(place)
        if self.priors.is_likelihood or sampled(self.objective):
            return False
        return largest_move(self.objective, place, self.objective.vector() - place) < VISIBLE

    def _has_drifted(self, place: Array) -> bool:
        objective, pilot = self.objective, self.objective.rows.pilot
        rows = pilot.batch.block(slice(0, pilot.shape[0]))
        moved = moves(objective.batch_loss, place, objective.vector() - place, rows)[1]
        return bool(rows.weights @ moved.mean(axis=1) > DRIFT * rows.weights.sum())

    def optimum(self, curvature: LinearCurvature) -> Array:
        """Where a Newton step would end. That takes no pass over the rows."""
        vector = self.objective.vector()
        return vector - curvature.precondition(self.objective.slope_at(vector)[1])

    def _gain(self, curvature: LinearCurvature) -> float:
        """Of that step, in log-likelihood."""
        gradient = self.objective.slope_at(self.objective.vector())[1]
        return self.priors.total * gradient @ curvature.precondition(gradient) / 2

    def summed_loss(self) -> float:
        """Roughly, if that saves a pass."""
        objective = self.objective
        if sampled(objective):
            objective = objective.replace(rows=objective.rows.pilot)
        return self.priors.total * objective.mean_loss(objective, objective.vector(), False)[0]


def _are_alike(a: Penalty, b: Penalty, rtol: float) -> bool:
    is_same_shape = a.is_smooth and b.is_smooth and np.array_equal(a.movable, b.movable)
    return is_same_shape and np.allclose(a.diagonal, b.diagonal, rtol, 0)
