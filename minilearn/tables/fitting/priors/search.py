"""A model that is kept at the optimum of its priors, while their strengths are being chosen."""

from __future__ import annotations

from dataclasses import replace

from scipy.special import entr

from minilearn.engine import Array
from minilearn.objective import Objective
from minilearn.solvers import Minimum, Plan, Posterior, minimize
from minilearn.tables.fitting.logistic import class_probabilities
from minilearn.tables.fitting.priors.prior import Priors

# How far a fit may be from its optimum, in units of log-likelihood.
SEARCH_TOL = 0.05  # to judge strengths by
FINAL_TOL = 1e-3  # before the last step of a large fit: a twentieth of a standard error
LAST_STEP_TOL = 2  # the same on very many rows, where that step misses 0.1% of its gain
# The same as fractions of the loss.
ROUGH_TOL = 1e-3  # enough to judge strengths by, however many rows there are
MAX_TOL = 3e-3  # needed however few rows there are
LEARNED_TOL = 1e-8  # before the last step of a small fit whose strengths are learned
EXACT_TOL = 1e-14  # for plain maximum likelihood, whose digits are compared with other tools'
MIN_STEPS = 200  # that each fit may take, even if the user has limited the final training to fewer


class Search:
    """A sequence of fits, each of which starts from the result and the Hessian of the last.

    The model of `objective` must be at the base rates. Change `priors` and then call `converge`,
    which moves that model to the new optimum.
    """

    def __init__(
        self, objective: Objective, priors: Priors, weight_kind: str = "counts", epochs: int = 0
    ) -> None:
        self.objective, self.priors = priors.applied_to(objective), priors
        self.weight_kind, self.epochs = weight_kind, max(epochs, MIN_STEPS)
        self.plan, self._base_rates = Plan.of(self.objective), objective.vector()
        fractions = class_probabilities(self._base_rates[None, -priors.outputs :])
        self.null_loss = priors.total * float(entr(fractions).sum())
        self.restart()

    def restart(self) -> None:
        """Go back to the base rates, and forget the last fit."""
        self.objective = self.priors.applied_to(self.objective)
        self.objective.move_to(self._base_rates)
        self.summed_loss = self.null_loss  # over all rows and without the penalty, at the last fit
        self._hessian: Posterior | None = None

    @property
    def coefficients(self) -> Array:
        return self.objective.vector().reshape(-1, self.priors.outputs)

    def converge(self, tol: float = SEARCH_TOL, fraction: float = 0) -> Minimum:
        """Fit to within `tol` in log-likelihood, or to within that fraction of the loss."""
        return self._minimize(max(fraction, tol / max(tol / MAX_TOL, self.summed_loss)))

    def finish(self) -> Minimum:
        """Fit to the last digits, unless those are expensive or the strengths are estimates."""
        is_learned = self.priors.is_learned.any()
        if self.priors.is_likelihood:
            minimum = self._minimize(EXACT_TOL)
        elif not (self.plan.has_expensive_passes or (is_learned and self.plan.prefers_lbfgs)):
            minimum = self._minimize(LEARNED_TOL if is_learned else None)
        elif self.plan.sample_size and self.objective.penalty.is_smooth:
            minimum = self.converge(LAST_STEP_TOL)
        else:
            minimum = self.converge(FINAL_TOL)
        if minimum.reason == "converged":
            self.objective.move_to(minimum.refined)
        return minimum

    def _minimize(self, tol: float | None) -> Minimum:
        objective = self.objective = self.priors.applied_to(self.objective)
        plan, method = self.plan, "newton" if self.priors.is_likelihood else None
        if plan.has_cheap_hessian and not self.priors.is_likelihood:
            plan = replace(plan, has_cheap_hessian=False)  # under a prior, an old Hessian serves
        start, steps = objective.vector(), self.epochs
        minimum = minimize(
            objective, start, plan, tol, self._hessian, method=method, max_steps=steps
        )
        objective.move_to(minimum.vector)
        self.last_point = self.coefficients
        loss = minimum.value - objective.penalty.value(minimum.vector)
        self.summed_loss, self._hessian = self.priors.total * loss, minimum.hessian
        return minimum
