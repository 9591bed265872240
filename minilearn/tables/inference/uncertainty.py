"""The standard errors of the unshrunk model's terms, and the tests of its effects.

A term is a row of `Encoding.to_user_units`: a reported coefficient or, last, the intercept. A
contrast is a class against the first class. An effect is an index into `Encoding.effects`.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine import Array, NotFiniteError, budgets
from minilearn.solvers import VISIBLE_MOVE
from minilearn.tables.fitting.fitted import Fit
from minilearn.tables.fitting.logistic import contrast_matrix
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.inference.joint_tests import (
    Test,
    many_levels_test,
    penalised_test,
    wald_test,
)
from minilearn.tables.inference.profiles import Profile, likelihood_ratio_test
from minilearn.tables.inference.sandwich import Sandwich
from minilearn.tables.inference.unshrunk import NOT_COMPUTED, Unshrunk, needs_sandwich
from minilearn.tables.terms.effects import effect_grid

MAX_JOINT = 200  # the most coefficients of one effect whose covariance is formed as a matrix
# A contrast of two clusters fits both exactly, and leaves no residual to measure its error by.
MIN_CLUSTER_DF = 1.5
MAX_WIDENING = 5  # a wider error shows that the terms all but fit every cluster's mean
# A profile repeats the fit about a dozen times, and a fit that took many steps needs both more and
# slower repeats. So the cost of all profiles is judged by their number, times the multiplications
# of a step, times the square of the steps. Within this limit they take a few seconds at most.
MAX_PROFILE_WORK = 4 * 10**10

SEARCHED = "no test: this pair was found by searching these rows"
AT_BOUND = "no test: held at its monotone bound"
NO_SANDWICH = "no test: too few clusters or rows inform it for a sandwich error"
NO_INFORMATION = "no test: the other terms leave it nothing to explain"
NO_LEVELS = "no test: it is constant within the levels of a random effect, which are too few"
TOO_LARGE = f"no test: {NOT_COMPUTED}"


class Uncertainty:
    """`estimates`, `errors`, `degrees_of_freedom` and `widening` have the shape (terms, contrasts).

    Masks such as `is_free` have an entry for each column of the unshrunk model, and the bias.
    """

    def __init__(self, fit: Fit, model: Unshrunk, count: float) -> None:
        """`count` is the number of complete rows."""
        encoding, posterior, outputs = fit.encoding, model.posterior, fit.priors.outputs
        self.fit, self.model, self.posterior = fit, model, posterior
        self.contrasts, self.size = contrast_matrix(outputs), len(model.coefficients)
        self.is_free: Array = posterior.free.reshape(-1, outputs).sum(axis=1) > 0
        self.is_penalised = self._padded(fit.priors.groups != SHARED)
        self.is_large = self._padded(np.bincount(encoding.sources)[encoding.sources] > MAX_JOINT)
        self.columns = np.append(encoding.reported, self.size - 1)  # of each term
        self.effects = np.append(encoding.sources[encoding.reported], -1)  # of each term
        self.terms = self._term_combinations()
        self.estimates = self.terms @ model.coefficients @ self.contrasts
        self.is_separating = self._separating_terms()

        # An entry's effective degrees of freedom are the fraction that the rows decide, and not its
        # prior. The biases of several classes have one less, since only their differences count.
        self.precisions = posterior.penalty.diagonal * model.rows.total
        variances = np.zeros(len(self.precisions))
        penalised = np.flatnonzero(posterior.free * self.precisions)
        variances[penalised] = posterior.variances(penalised)
        self.effective_df = (posterior.free - self.precisions * variances).reshape(-1, outputs)
        self.parameters = float(self.effective_df.sum() - (outputs > 1))

        self.degrees_of_freedom = np.full(self.estimates.shape, np.inf)
        self.widening = np.ones(self.estimates.shape)
        self.sandwich = self._sandwich(count) if needs_sandwich(fit) else None
        self.untestable = self._untestable_effects()
        self.untested = self._terms_without_sandwich() | self._use_t_on_levels()
        for effect, reason in self.untestable.items():
            self.untested |= dict.fromkeys(np.flatnonzero(self.effects == effect).tolist(), reason)
        self.errors = self._errors()
        # A profile takes the variances as known, so a term that needs Student's t keeps that.
        self.needs_profile = self.is_separating & np.isfinite(self.errors[:, 0])
        self.needs_profile &= np.isinf(self.degrees_of_freedom[:, 0])
        self.needs_profile &= ~np.isin(self.effects, self.effects[self.is_penalised[self.columns]])
        self.profiles = self._profiles()

    def _padded(self, mask: Array) -> Array:
        """A mask of the encoding's columns, extended over the level means and the bias."""
        return np.pad(mask, (0, self.size - len(mask)))

    def _term_combinations(self) -> Any:
        """A sparse matrix that gives each term from the rows of the model's coefficients."""
        cells, bias = self.fit.encoding.to_user_units.tocoo(), self.fit.encoding.size
        columns = np.where(cells.col == bias, self.size - 1, cells.col)
        # The intercept is measured at a random effect of 0, and not at one of its levels.
        is_reference = (cells.row == cells.shape[0] - 1) & self.model.is_level[columns]
        values = cells.data * ~is_reference
        return sparse.csr_array((values, (cells.row, columns)), (cells.shape[0], self.size))

    def of_contrasts(self, combinations: Any) -> Any:
        """Combinations of the coefficients' rows as combinations of entries, for each contrast."""
        return _for_outputs(combinations, self.contrasts)

    def covariance(self, combinations: Any) -> Array:
        """Of combinations of entries: by the sandwich if there is one, or else by the model."""
        return (self.sandwich or self.posterior).covariance(combinations)

    def _separating_terms(self) -> Array:
        """The terms but the intercept that the separating direction moves visibly."""
        if self.model.separating is None:
            return np.zeros(len(self.columns), bool)
        moves = self.terms @ self.model.separating.reshape(self.size, -1) @ self.contrasts
        units = abs(self.terms[:, : self.fit.encoding.size]) @ (1 / self.fit.priors.scales)
        return (np.abs(moves).max(axis=1) > VISIBLE_MOVE * units) & (self.effects >= 0)

    def _sandwich(self, count: float) -> Sandwich:
        """The sandwich for all but the large effects. It sets the degrees of freedom as well."""
        entries = np.repeat(~self.is_large, self.fit.priors.outputs) & self.posterior.free
        chosen = (self.is_free & ~self.is_large)[self.columns]
        combinations = self.of_contrasts(self.terms[chosen])
        found = Sandwich.of(
            self.model, np.flatnonzero(entries), combinations, count, self.parameters
        )
        self.degrees_of_freedom[chosen] = found.degrees_of_freedom.reshape(chosen.sum(), -1)
        self.widening[chosen] = found.widening.reshape(chosen.sum(), -1)
        return found

    def _terms_without_sandwich(self) -> dict[int, str]:
        """The terms whose clusters leave too few residuals. Separated rows leave none either."""
        if not self.sandwich:
            return {}
        is_unmeasured = ~(self.degrees_of_freedom.min(axis=1) >= MIN_CLUSTER_DF)
        is_unmeasured |= self.is_separating | (self.widening.max(axis=1) > MAX_WIDENING)
        is_unmeasured &= (self.is_free & ~self.is_penalised)[self.columns]
        return dict.fromkeys(np.flatnonzero(is_unmeasured).tolist(), NO_SANDWICH)

    def _use_t_on_levels(self) -> dict[int, str]:
        """Set the between-within degrees of freedom, and return the terms that are left with none.

        A term that is constant within a random effect's levels is in effect a regression on those
        levels. It gets their number, less the number of all such terms and of level means.
        """
        untested: dict[int, str] = {}
        for effect, means in zip(self.model.random_effects, self.mean_columns()):
            constant = effect.constant[self.is_free[effect.constant]]
            df = effect.is_real.sum() - 1 - len(constant) - self.is_free[means].sum()
            terms = np.flatnonzero(np.isin(self.columns, constant))
            self.degrees_of_freedom[terms] = np.minimum(self.degrees_of_freedom[terms], df)
            untested |= dict.fromkeys(terms.tolist(), NO_LEVELS) if df < 1 else {}
        return untested

    def mean_columns(self) -> list[Array]:
        """The columns of each random effect's level means."""
        sizes = [effect.means.shape[1] for effect in self.model.random_effects]
        return np.split(np.arange(self.fit.encoding.size, self.size - 1), np.cumsum(sizes))[:-1]

    def _untestable_effects(self) -> dict[int, str]:
        """The reason for each effect that cannot be tested."""
        encoding, (lower, upper) = self.fit.encoding, self.fit.priors.bounds
        weights = self.fit.coefficients[:-1]
        is_at_bound = ((lower < upper) & ((weights <= lower) | (weights >= upper))).any(axis=1)
        reasons = dict.fromkeys(encoding.sources[is_at_bound].tolist(), AT_BOUND)
        if self.sandwich:
            reasons |= dict.fromkeys(self.effects[self.is_large[self.columns]].tolist(), TOO_LARGE)
        searched = (span.start for term, span in encoding.spans.items() if term.is_searched)
        return reasons | {int(encoding.sources[column]): SEARCHED for column in searched}

    def _errors(self) -> Array:
        """They are NaN for the terms that are held, penalised or untested."""
        errors = np.full(self.estimates.shape, np.nan)
        chosen = (self.is_free & ~self.is_penalised)[self.columns]
        chosen &= ~(self.is_separating & self.fit.priors.is_likelihood)
        chosen[list(self.untested)] = False
        combinations = self.of_contrasts(self.terms[chosen])
        variances = (self.sandwich or self.posterior).variances(combinations)
        errors[chosen] = np.sqrt(variances).reshape(-1, errors.shape[1])
        return errors

    def _profiles(self) -> dict[int, list[Profile]]:
        """A profile for each contrast of each separating term, unless that would take too long."""
        terms = np.flatnonzero(self.needs_profile)
        unpenalised = np.sum(self.posterior.free & (self.precisions == 0))
        work = self.model.rows.shape[0] * unpenalised**2 + self.posterior.dense_size**3
        # Python's overhead counts too, and a variational step takes several passes.
        work += budgets.CHEAP_WORK * (4 if self.model.likelihood.variational else 1)
        work *= len(self.model.maximum.values) ** 2
        profiles: dict[int, list[Profile]] = {}
        if len(terms) * self.contrasts.shape[1] * work <= MAX_PROFILE_WORK:
            for term in terms.tolist():
                combinations = self.of_contrasts(self.terms[[term]]).toarray()
                with suppress(NotFiniteError, np.linalg.LinAlgError):
                    profiles[term] = [Profile.of(self.model, row) for row in combinations]
        return profiles

    def _error_df(self, effect: int) -> float:
        """The mean degrees of freedom of those of the effect's terms that use Student's t."""
        df = self.degrees_of_freedom[self.effects == effect]
        return float(df[np.isfinite(df)].mean()) if np.isfinite(df).any() else np.inf

    def test(self, effect: int) -> tuple[Test, str]:
        """The test that an effect is 0 throughout, for all classes, or the reason for none."""
        terms = np.flatnonzero((self.effects == effect) & self.is_free[self.columns])
        if effect in self.untestable or not len(terms):
            return Test(), self.untestable.get(effect, "")
        columns, combinations = self.columns[terms], self.of_contrasts(self.terms[terms])
        if self.is_penalised[columns].any():
            test = self._penalised_test(effect, np.linalg.qr(self.contrasts)[0])
        elif self.is_large[columns].any():
            return Test(), TOO_LARGE
        elif np.isnan(self.errors[terms]).any():
            return Test(), max(self.untested.get(term, "") for term in terms.tolist())
        elif self.profiles.keys() & terms.tolist():
            test = likelihood_ratio_test(self.model, combinations.toarray())
        else:
            estimates = (self.estimates / self.widening)[terms].ravel()
            test = wald_test(estimates, self.covariance(combinations), self._error_df(effect))
        return test, self.why_untested(effect) if np.isnan(test.p_value) else ""

    def why_untested(self, effect: int) -> str:
        return self.untestable.get(effect, NO_SANDWICH if self.sandwich else NO_INFORMATION)

    def joint_row(self, effect: int) -> tuple[Array, str]:
        """For an effect with a penalised term: its p-value for each class, and a description."""
        encoding, outputs = self.fit.encoding, self.fit.priors.outputs
        units = (self.contrasts / np.linalg.norm(self.contrasts, axis=0)).T
        p_values = np.full(len(units), np.nan)
        if effect not in self.untestable:
            p_values[:] = [self._penalised_test(effect, unit[:, None]).p_value for unit in units]

        columns = np.flatnonzero(encoding.sources == effect)
        first, effect_range = columns[self.is_penalised[columns]][0], 0.0
        if len(encoding.effects[effect]) == 1:
            shown, design = effect_grid(encoding, encoding.effects[effect])
            values = design @ self.model.coefficients[columns] @ self.contrasts
            effect_range = np.ptp(values[np.equal(shown["note"], "")], axis=0).max()
        deviation = np.sqrt(np.sum(self.contrasts[:, 0] ** 2) / self.precisions[first * outputs])
        term = next(term for term, span in encoding.spans.items() if span.start == first)
        df = self.effective_df[self._joint_columns(effect)].sum() / len(units)
        return p_values, f"{term.describe(effect_range, deviation)}, {df:.1f} degrees of freedom"

    def _joint_columns(self, effect: int) -> Array:
        """An effect's free columns. A random effect's include its level means."""
        columns = np.flatnonzero(self.fit.encoding.sources == effect)
        for random, means in zip(self.model.random_effects, self.mean_columns()):
            if random.span.start == columns[0]:
                columns = np.append(columns, means)
        return columns[self.is_free[columns]]

    def _penalised_test(self, effect: int, outputs: Array) -> Test:
        """The columns of `outputs` are orthonormal, so that each has one coefficient's prior."""
        columns, error_df = self._joint_columns(effect), self._error_df(effect)
        rows = _for_outputs(sparse.eye_array(self.size, format="csr")[columns], outputs)
        estimates = rows @ self.model.coefficients.ravel()
        precisions = self.precisions[columns * self.fit.priors.outputs].repeat(outputs.shape[1])
        if error_df < MIN_CLUSTER_DF or not precisions.any():
            return Test()
        if self.is_large[columns].any():
            levels = precisions > 0
            variances = self.posterior.variances(rows[levels])
            return many_levels_test(estimates[levels], variances, precisions[levels])
        widening = self.widening[self.effects == effect].mean()
        sandwich = self.sandwich.covariance(rows) * widening**2 if self.sandwich else None
        posterior = self.posterior.covariance(rows)
        return penalised_test(estimates, posterior, precisions, sandwich, error_df)


def _for_outputs(combinations: Any, outputs: Array) -> Any:
    """Combinations of columns as combinations of entries, one for each column of `outputs`."""
    return combinations if outputs.size == 1 else sparse.kron(combinations, outputs.T, "csr")
