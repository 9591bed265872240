"""The standard errors of the unshrunk model's terms, and the tests of its effects.

A term is a row of `Encoding.to_user_units`: a reported coefficient or, last, the intercept. A
contrast is a class against the first class. An effect is an index into `Encoding.effects`.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.solvers import VISIBLE_MOVE
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.logistic import contrast_matrix
from minilearn.tables.inference.joint_tests import Test, many_levels_test, penalised_test, wald_test
from minilearn.tables.inference.profiles import likelihood_ratio_test, profiles_of
from minilearn.tables.inference.sandwich import Sandwich
from minilearn.tables.inference.unshrunk import (
    NOT_COMPUTED,
    Likelihood,
    check_not_separated,
    needs_sandwich,
)
from minilearn.tables.terms.effects import effect_grid

MAX_JOINT = 200  # the most coefficients of one effect whose covariance is formed as a matrix
# A contrast of two clusters fits both exactly, and leaves no residual to measure its error by.
MIN_CLUSTER_DF = 1.5
MAX_WIDENING = 5  # a wider error shows that the terms all but fit every cluster's mean

SEARCHED = "no test: this pair was found by searching these rows"
AT_BOUND = "no test: held at its monotone bound"
NO_SANDWICH = "no test: too few clusters or rows inform it for a sandwich error"
NO_INFORMATION = "no test: the other terms leave it nothing to explain"
NO_LEVELS = "no test: it is constant within the levels of a random effect, which are too few"
TOO_LARGE = f"no test: {NOT_COMPUTED}"


class Uncertainty:
    """`estimates`, `errors`, `degrees_of_freedom` and `widening` have the shape (terms, contrasts).

    `is_large`, like the model's masks, has an entry for each of the model's columns and the bias.
    """

    def __init__(self, fit: Fit, model: Likelihood, count: float) -> None:
        """`count` is the number of complete rows."""
        encoding, size = fit.encoding, len(model.coefficients)
        self.fit, self.model, self.contrasts = fit, model, contrast_matrix(fit.priors.outputs)
        is_large = np.bincount(encoding.sources)[encoding.sources] > MAX_JOINT
        self.is_large = np.pad(is_large, (0, size - encoding.size))
        self.columns = np.append(encoding.reported, size - 1)  # of each term
        self.effects = np.append(encoding.sources[encoding.reported], -1)  # of each term
        self.terms = self._term_combinations()
        self.estimates = self.terms @ model.coefficients @ self.contrasts
        self.is_separating = self._separating_terms()

        self.degrees_of_freedom = np.full(self.estimates.shape, np.inf)
        self.widening = np.ones(self.estimates.shape)
        self.untested = np.full(len(self.columns), "", object)  # the reason, for each term
        self.sandwich = self._use_sandwich(count) if needs_sandwich(fit) else None
        self._use_t_on_levels()
        self._rule_out_effects()
        self.errors = self._errors()

        # A profile takes the variances as known, so a term that needs Student's t keeps that.
        self.needs_profile = self.is_separating & np.isfinite(self.errors[:, 0])
        self.needs_profile &= np.isinf(self.degrees_of_freedom[:, 0])
        self.needs_profile &= ~np.isin(self.effects, self.effects[model.is_penalised[self.columns]])
        terms = np.flatnonzero(self.needs_profile).tolist()
        self.profiles = profiles_of(model, {t: self.of_contrasts(self.terms[[t]]) for t in terms})
        if self.is_separating.sum() > len(self.profiles) and not fit.priors.is_likelihood:
            check_not_separated(-model.log_likelihood(), model.parameters)

    def _term_combinations(self) -> Any:
        """A sparse matrix that gives each term from the rows of the model's coefficients."""
        cells, size = self.fit.encoding.to_user_units.tocoo(), len(self.model.coefficients)
        columns = np.where(cells.col == self.fit.encoding.size, size - 1, cells.col)
        # The intercept is measured at a random effect of 0, and not at one of its levels.
        is_reference = (cells.row == cells.shape[0] - 1) & self.model.is_level[columns]
        values = cells.data * ~is_reference
        return sparse.csr_array((values, (cells.row, columns)), (cells.shape[0], size))

    def of_contrasts(self, combinations: Any, contrasts: Array | None = None) -> Any:
        """Combinations of the coefficients' rows as combinations of entries, for each contrast."""
        contrasts = self.contrasts if contrasts is None else contrasts
        if contrasts.size == 1:
            return combinations
        return sparse.kron(combinations, contrasts.T, "csr")

    def _separating_terms(self) -> Array:
        """The terms but the intercept that the separating direction moves visibly."""
        direction = self.model.separating_direction()
        direction = self.model.separating_within_levels() + (0 if direction is None else direction)
        moves = self.terms @ direction.reshape(self.model.coefficients.shape) @ self.contrasts
        units = abs(self.terms[:, : self.fit.encoding.size]) @ (1 / self.fit.priors.scales)
        return (np.abs(moves).max(axis=1) > VISIBLE_MOVE * units) & (self.effects >= 0)

    def _use_sandwich(self, count: float) -> Sandwich:
        """The sandwich for all but the large effects. It sets the degrees of freedom as well.

        A term has no test if its clusters leave too few residuals. Separated rows leave none.
        """
        model = self.model
        entries = np.repeat(~self.is_large, self.fit.priors.outputs) & model.posterior.free
        chosen = (model.is_free & ~self.is_large)[self.columns]
        combinations = self.of_contrasts(self.terms[chosen])
        found = Sandwich(model, np.flatnonzero(entries), combinations, count)
        self.degrees_of_freedom[chosen] = found.degrees_of_freedom.reshape(chosen.sum(), -1)
        self.widening[chosen] = found.widening.reshape(chosen.sum(), -1)
        is_unmeasured = ~(self.degrees_of_freedom.min(axis=1) >= MIN_CLUSTER_DF)
        is_unmeasured |= self.is_separating | (self.widening.max(axis=1) > MAX_WIDENING)
        is_plain = model.is_free & ~model.is_penalised
        self.untested[is_unmeasured & is_plain[self.columns]] = NO_SANDWICH
        return found

    def _use_t_on_levels(self) -> None:
        """Set the between-within degrees of freedom. A term that is left with none has no test.

        A term that is constant within a random effect's levels is in effect a regression on those
        levels. It gets their number, less the number of all such terms and of level means.
        """
        for means in self.model.means:
            df = means.levels - 1 - len(means.constant) - means.basis.shape[1]
            terms = np.isin(self.columns, means.constant)
            self.degrees_of_freedom[terms] = np.minimum(self.degrees_of_freedom[terms], df)
            self.untested[terms & (df < 1)] = NO_LEVELS

    def _rule_out_effects(self) -> None:
        """Some effects cannot be tested at all."""
        encoding, (lower, upper) = self.fit.encoding, self.fit.priors.bounds
        weights = self.fit.coefficients[:-1]
        is_at_bound = ((lower < upper) & ((weights <= lower) | (weights >= upper))).any(axis=1)
        self.untested[np.isin(self.effects, encoding.sources[is_at_bound])] = AT_BOUND
        if self.sandwich:
            self.untested[self.is_large[self.columns]] = TOO_LARGE
        searched = [span.start for term, span in encoding.spans.items() if term.is_searched]
        self.untested[np.isin(self.effects, encoding.sources[searched])] = SEARCHED

    def _errors(self) -> Array:
        """They are NaN for the terms that are held, penalised or untested."""
        errors = np.full(self.estimates.shape, np.nan)
        chosen = (self.model.is_free & ~self.model.is_penalised)[self.columns]
        chosen &= (self.untested == "") & ~(self.is_separating & self.fit.priors.is_likelihood)
        combinations = self.of_contrasts(self.terms[chosen])
        variances = (self.sandwich or self.model.posterior).variances(combinations)
        errors[chosen] = np.sqrt(variances).reshape(-1, errors.shape[1])
        return errors

    @cached_property
    def _covariance(self) -> tuple[Array, Array]:
        """The terms that can enter Wald's test, and their covariance: by term and then contrast."""
        terms = np.flatnonzero(np.isfinite(self.errors[:, 0]) & ~self.is_large[self.columns])
        combinations = self.of_contrasts(self.terms[terms])
        return terms, (self.sandwich or self.model.posterior).covariance(combinations)

    def _error_df(self, effect: int) -> float:
        """The mean degrees of freedom of those of the effect's terms that use Student's t."""
        df = self.degrees_of_freedom[self.effects == effect]
        return float(df[np.isfinite(df)].mean()) if np.isfinite(df).any() else np.inf

    def test(self, effect: int) -> tuple[Test, str]:
        """The test that an effect is 0 throughout, for all classes, or the reason for none."""
        terms = np.flatnonzero((self.effects == effect) & self.model.is_free[self.columns])
        reason = max(self.untested[self.effects == effect], default="")
        if reason or not len(terms):
            return Test(), reason
        if self.model.is_penalised[self.columns[terms]].any():
            test = self.penalised_test(effect, self.contrasts)
        elif self.is_large[self.columns[terms]].any():
            return Test(), TOO_LARGE
        elif np.isnan(self.errors[terms]).any():  # they separate the classes, at l2=0
            return Test(), ""
        elif self.profiles.keys() & terms.tolist():
            test = likelihood_ratio_test(self.model, self.of_contrasts(self.terms[terms]).toarray())
        else:
            covered, covariance = self._covariance
            chosen = np.flatnonzero((self.effects[covered] == effect).repeat(len(self.contrasts.T)))
            estimates = (self.estimates[terms] / self.widening[terms]).ravel()
            test = wald_test(estimates, covariance[np.ix_(chosen, chosen)], self._error_df(effect))
        if np.isnan(test.p_value):
            reason = NO_SANDWICH if self.sandwich else NO_INFORMATION
        return test, reason

    def describe(self, effect: int) -> str:
        """The size and the degrees of freedom of an effect with a penalised term."""
        encoding, model = self.fit.encoding, self.model
        columns = np.flatnonzero(encoding.sources == effect)
        first, effect_range = columns[self.fit.priors.groups[columns].argmax()], 0.0
        if len(encoding.effects[effect]) == 1:
            shown, design = effect_grid(encoding, encoding.effects[effect])
            values = design @ model.coefficients[columns] @ self.contrasts
            effect_range = np.ptp(values[np.equal(shown["note"], "")], axis=0).max()
        deviation = np.sqrt(np.sum(self.contrasts[:, 0] ** 2) / model.precisions[first])
        term = next(term for term, span in encoding.spans.items() if span.start == first)
        df = model.effective_df[columns].sum() / self.contrasts.shape[1]
        return f"{term.describe(effect_range, deviation)}, {df:.1f} degrees of freedom"

    def penalised_test(self, effect: int, contrasts: Array) -> Test:
        """The test of an effect with a penalised term, for some of the contrasts."""
        model, posterior, error_df = self.model, self.model.posterior, self._error_df(effect)
        columns = np.flatnonzero(self.fit.encoding.sources == effect)
        columns, vector = columns[model.is_free[columns]], model.coefficients.ravel()
        identity = sparse.eye_array(len(model.coefficients), format="csr")
        # Orthonormal contrasts each have the prior of one coefficient.
        rows = self.of_contrasts(identity[columns], np.linalg.qr(contrasts)[0])
        precisions = model.precisions[columns].repeat(contrasts.shape[1])
        if error_df < MIN_CLUSTER_DF or not precisions.any():
            return Test()
        if self.is_large[columns].any():
            levels = precisions > 0
            estimates, variances = posterior.without_means(rows[levels], vector)
            return many_levels_test(estimates, variances, precisions[levels])
        # The directions along which Mundlak's means lift the prior are tested as unpenalised.
        relief = rows @ model.relief
        lifted, axes = np.linalg.eigh(relief @ relief.T)
        sandwich, widening = None, self.widening[self.effects == effect].mean()
        if self.sandwich:
            sandwich = axes.T @ self.sandwich.covariance(rows) @ axes * widening**2
        estimates, covariance = rows @ vector @ axes, axes.T @ posterior.covariance(rows) @ axes
        precisions = precisions * (1 - lifted.round())
        return penalised_test(estimates, covariance, precisions, sandwich, error_df)
