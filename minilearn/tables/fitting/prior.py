"""The priors of all terms as one penalty, and the model that is kept at their optimum."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import entr

from minilearn.acceleration import memoized
from minilearn.engine import Array, Penalty
from minilearn.solvers import Minimum, Plan, Posterior, minimize
from minilearn.tables.fitting import logistic
from minilearn.tables.terms.base import INDICATOR_SCALE
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey

SHARED = 0  # the number of the group whose strength `l2` sets
INITIAL_STRENGTH = 10.0  # of each other group, before it is learned

# How far a fit may be from its optimum before its last step, as a fraction of the loss.
ROUGH_TOL = 1e-3  # enough to judge strengths by, however many rows there are
LEARNED_TOL = 1e-8  # for a small fit whose strengths are estimates themselves
EXACT_TOL = 1e-14  # for plain maximum likelihood, whose digits are compared with other tools'
# The same in units of log-likelihood.
SEARCH_TOL = 0.05  # enough to judge new terms by
FINAL_TOL = 1e-3  # for a large fit: a twentieth of a standard error
LAST_STEP_TOL = 2  # on very many rows, where the last step misses 0.1% of its gain
MIN_STEPS = 200  # that each fit may take, even if the user has limited the final training to fewer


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
        self.scales = np.where(encoding.scales > 0, encoding.scales, 1)
        # Under the lasso, a level costs what an indicator does.
        self.l1_scales = np.where(encoding.references >= 0, INDICATOR_SCALE, self.scales)
        self.groups = np.full(encoding.size, SHARED)
        for term, span in encoding.spans.items():
            if term.has_own_strength and not (self.is_likelihood and term.is_exclusive):
                self.groups[span] = self.groups.max() + 1

        # Under this shared strength, the prior variance of the log-odds is about 1.
        numbers = encoding.numbers
        spreads = numbers.std * numbers.factor / self.scales[: len(numbers.std)]
        terms = sum(self.groups[span.start] == SHARED for span in encoding.spans.values())
        self.unit_variance_strength = max(1, spreads @ spreads + terms)
        self.strengths = np.full(self.groups.max(initial=0) + 1, INITIAL_STRENGTH)
        self.strengths[SHARED] = self.unit_variance_strength if l2 is None else l2 * total
        self.is_learned = np.arange(len(self.strengths)) != SHARED
        self.is_learned[SHARED] = l2 is None and (self.groups == SHARED).any()

        # The lower and the upper bound of each coefficient for each output.
        self.bounds = np.full((2, encoding.size, outputs), np.inf) * [[[-1]], [[1]]]
        self.bounds[:, encoding.scales == 0] = 0  # constant columns

    @property
    def precisions(self) -> Array:
        """The precision of each coefficient's prior."""
        return self.strengths[self.groups] * self.scales**2

    def entries(self, group: int) -> Array:
        """The indices of a group's coefficients in the parameter vector."""
        return np.flatnonzero(np.repeat(self.groups == group, self.outputs))

    def per_entry(self, values: Array, bias: float = 0) -> Array:
        """Repeat a value for each coefficient, to get one for each entry of the vector."""
        return np.append(values, bias).repeat(self.outputs)

    def penalty(self) -> Penalty:
        """The priors and bounds as they are now, on the scale of the mean loss."""
        l1 = self.per_entry(self.l1 * self.l1_scales * (self.groups == SHARED)) if self.l1 else None
        bounds = None
        if np.isfinite(self.bounds).any():
            unbounded = np.full(self.outputs, np.inf)  # the biases
            bounds = np.append(self.bounds[0], -unbounded), np.append(self.bounds[1], unbounded)
        return Penalty(self.per_entry(self.precisions) / self.total, l1, bounds)


class Search:
    """A sequence of fits to a survey's `count` rows, each from the last one's result and Hessian.

    Change `priors` and then call `converge`, which moves the model to the new optimum.
    """

    def __init__(
        self, survey: Survey, count: int, l2: float | None = None, l1: float = 0, epochs: int = 0
    ) -> None:
        assert survey.labels is not None
        self.encoding, self.epochs = survey.encoding, max(epochs, MIN_STEPS)
        rows = logistic.design_rows(survey, count)
        self.base_rates = logistic.base_rates(self.encoding.size, survey.labels)
        self.objective = memoized(
            logistic.objective_of(logistic.linear_model(self.base_rates), rows)
        )
        self.priors = Priors(self.encoding, self.base_rates.shape[1], rows.total, l2, l1)
        self.plan = Plan.of(self.objective)
        self.null_loss = rows.total * entr(survey.labels.fractions).sum()
        self.restart()

    def restart(self) -> None:
        """Go back to the base rates, and forget the last fit."""
        self.apply_priors()
        self.objective.move_to(self.base_rates.ravel())
        self.summed_loss = self.null_loss  # over all rows and without the penalty, at the last fit
        self.hessian: Posterior | None = None
        self._fitted: dict[Any, Minimum] = {}  # the last fit, by its strengths and tolerance

    def apply_priors(self) -> None:
        self.objective = self.objective.with_penalty(self.priors.penalty())

    def start_from(self, other: Search) -> None:
        """Take the coefficients and the learned strengths of the terms that both models have."""
        priors, lines = self.priors, slice(len(self.encoding.numbers.columns))
        coefficients, strengths = self.coefficients, priors.strengths.copy()
        spans, known = self.encoding.spans, other.encoding.spans
        for new, old in [(lines, lines), *((spans[t], known[t]) for t in spans if t in known)]:
            coefficients[new] = other.coefficients[old]
            strengths[priors.groups[new]] = other.priors.strengths[other.priors.groups[old]]
        coefficients[-1] = other.coefficients[-1]
        priors.strengths = np.where(priors.is_learned, strengths, priors.strengths)
        self.apply_priors()
        self.objective.move_to(coefficients.ravel())

    @property
    def coefficients(self) -> Array:
        return self.objective.vector().reshape(-1, self.priors.outputs)

    def converge(self, tol: float | None = ROUGH_TOL) -> Minimum:
        """Fit to within this fraction of the loss. None stands for the solver's default."""
        key = *self.priors.strengths.astype(np.float32), self.priors.l1, tol
        if key in self._fitted:
            return self._fitted[key]
        self.apply_priors()
        objective, plan = self.objective, self.plan
        if plan.has_cheap_hessian and not self.priors.is_likelihood:
            plan = replace(plan, has_cheap_hessian=False)  # under a prior, an old Hessian serves
        method = "newton" if self.priors.is_likelihood else None
        start, steps = objective.vector(), self.epochs
        minimum = minimize(
            objective, start, plan, tol, self.hessian, method=method, max_steps=steps
        )
        objective.move_to(minimum.vector)
        self.last_evaluated = self.coefficients  # at which the objective remembers its gradient
        loss = minimum.value - objective.penalty.value(minimum.vector)
        self.summed_loss, self.hessian = self.priors.total * loss, minimum.hessian
        self._fitted = {key: minimum}
        return minimum

    def converge_within(self, log_likelihood: float) -> Minimum:
        return self.converge(log_likelihood / max(self.summed_loss, log_likelihood / ROUGH_TOL))

    def finish(self) -> Minimum:
        """Fit to the last digits, unless those are expensive or the strengths are estimates."""
        is_learned, plan = self.priors.is_learned.any(), self.plan
        if self.priors.is_likelihood:
            minimum = self.converge(EXACT_TOL)
        elif plan.has_expensive_passes or (is_learned and plan.prefers_lbfgs):
            has_many_rows = plan.sample_size and self.priors.penalty().is_smooth
            minimum = self.converge_within(LAST_STEP_TOL if has_many_rows else FINAL_TOL)
        else:
            minimum = self.converge(LEARNED_TOL if is_learned else None)
        if minimum.reason == "converged":
            self.objective.move_to(minimum.refined)
        return minimum
