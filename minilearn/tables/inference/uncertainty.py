"""The standard errors of the unshrunk model's contrasts, and the tests of its effects."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.tables.fitted import Fit
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.inference.joint_tests import (
    Test,
    many_levels_test,
    penalised_test,
    wald_test,
)
from minilearn.tables.inference.likelihood import NOT_COMPUTED
from minilearn.tables.inference.sandwich import Sandwich
from minilearn.tables.inference.unshrunk import Unshrunk, needs_sandwich
from minilearn.tables.terms import Category, Curve

MOST_JOINT = 200  # coefficients of one effect whose covariance is formed; of more, only variances
# A contrast of two clusters fits both exactly, and leaves no residual to measure its error by.
FEWEST_CLUSTERS = 2.5
MOST_WIDENING = 5  # nor do terms that all but fit every cluster's mean
SEARCHED = "no test: this pair was found by searching these rows"
AT_BOUND = "no test: held at its monotone bound"
NO_SANDWICH = "no test: too few clusters or rows inform it for a sandwich error"
NO_INFORMATION = "no test: the other terms leave it nothing to explain"
TOO_LARGE = f"no test: {NOT_COMPUTED}"


class Uncertainty:
    """Arrays have a row for each place of `Inference`, and a column for each class but the first.

    `effective` and `widening` are the `Sandwich`'s, or else infinity and 1.
    """

    def __init__(self, fit: Fit, model: Unshrunk, rows: float) -> None:
        encoding, k = fit.encoding, fit.priors.outputs
        self.fit, self.curvature = fit, model.optimum.curvature
        self.coefficients = model.optimum.vector.reshape(-1, k)
        self.contrasts = np.eye(k)[:, 1:] - np.eye(k)[:, :1] if k > 1 else np.eye(1)
        self.is_free: Array = self.curvature.free.reshape(-1, k)[: encoding.size].sum(axis=1) > 0
        self.is_penalised = fit.priors.groups != SHARED
        self.is_large = np.bincount(encoding.sources)[encoding.sources] > MOST_JOINT
        self.sources = self._by_place(encoding.sources, -1)
        # Of each entry, the share that the rows and not its prior decide: its degrees of freedom.
        free, precisions = self.curvature.free, self.curvature.penalty.diagonal
        self.inverse_diagonal = np.zeros(len(free))
        if len(penalised := np.flatnonzero(free * precisions)):
            self.inverse_diagonal[penalised] = self.curvature.inverse_diagonal(penalised)
        self.shares = (free - precisions * self.inverse_diagonal).reshape(-1, k)
        self.parameters = float(self.shares.sum() - (k > 1))  # the biases share one shift
        self._tests: dict[tuple[bytes, bytes], Test] = {}

        own, added = encoding.to_own_units.tocoo(), len(self.coefficients) - 1 - encoding.size
        self.is_level = np.zeros(len(self.coefficients) - 1, bool)  # of a random effect
        for span in (encoding.spans[category] for category in encoding.categories.values()):
            self.is_level[span] = self.is_penalised[span]
        # The intercept is measured at a random effect of 0, and not at one of its levels.
        is_reference = (own.row == own.shape[0] - 1) & np.append(self.is_level, False)[own.col]
        cells = own.data * ~is_reference, (own.row, own.col + added * (own.col == encoding.size))
        self.places = sparse.csr_array(cells, (own.shape[0], len(self.coefficients)))
        self.estimates = self.places @ self.coefficients @ self.contrasts
        self.effective, self.sandwich = np.full(self.estimates.shape, np.inf), None
        self.widening = np.ones(self.estimates.shape)
        if needs_sandwich(fit):
            is_kept = np.concatenate([~self.is_large, np.zeros(added, bool), [True]])
            entries = np.flatnonzero(np.repeat(is_kept, k) & self.curvature.free)
            chosen = self._by_place(self.is_free & ~self.is_large, True)
            given = entries, self._contrasts_at(chosen), self.is_level, rows, self.parameters
            self.sandwich = Sandwich.of(model.optimum, *given)
            self.effective[chosen] = self.sandwich.effective.reshape(chosen.sum(), -1)
            self.widening[chosen] = self.sandwich.widening.reshape(chosen.sum(), -1)
        self.untestable = self._untestable()
        self._measure_errors(self._by_place(model.separating, False))

    def _by_place(self, of_coefficients: Array, of_intercept: Any) -> Array:
        return np.append(of_coefficients[self.fit.encoding.reported], of_intercept)

    def _untestable(self) -> dict[int, str]:
        """Why, by effect."""
        encoding, (lower, upper) = self.fit.encoding, self.fit.priors.bounds
        weights = self.fit.coefficients[:-1]
        is_held = ((lower < upper) & ((weights <= lower) | (weights >= upper))).any(axis=1)
        reasons = dict.fromkeys(encoding.sources[is_held].tolist(), AT_BOUND)
        if self.sandwich:
            reasons |= dict.fromkeys(encoding.sources[self.is_large].tolist(), TOO_LARGE)
        for term, span in encoding.spans.items():
            if getattr(term, "is_searched", False):
                reasons[int(encoding.sources[span.start])] = SEARCHED
        return reasons

    def _measure_errors(self, is_separating: Array) -> None:
        """Also `covariance`, of the places that are `is_listed`, and why some are `untested`."""
        self.errors, count = np.full(self.estimates.shape, np.nan), self.contrasts.shape[1]
        is_plain = self._by_place(self.is_free & ~self.is_penalised, True)
        self.is_listed = is_plain & ~self._by_place(self.is_large, False)
        covariance = self.sandwich.covariance if self.sandwich else self._posterior
        self.covariance = covariance(self._contrasts_at(self.is_listed))
        self.errors[self.is_listed] = np.sqrt(self.covariance.diagonal()).reshape(-1, count)
        if (others := is_plain & ~self.is_listed).any():
            variances = self.curvature.variances(self._contrasts_at(others))
            self.errors[others] = np.sqrt(variances / self.fit.priors.total).reshape(-1, count)

        self.untested = dict[int, str]()
        if self.sandwich:  # separated rows leave no residuals either
            is_unmeasured = is_separating | ~(self.effective.min(axis=1) >= FEWEST_CLUSTERS)
            is_unmeasured |= self.widening.max(axis=1) > MOST_WIDENING
            places = np.flatnonzero(is_plain & is_unmeasured).tolist()
            self.untested = dict.fromkeys(places, NO_SANDWICH)
        for effect, why in self.untestable.items():
            self.untested |= dict.fromkeys(np.flatnonzero(self.sources == effect).tolist(), why)
        self.errors[list(self.untested)] = np.nan
        self.errors[is_separating & self.fit.priors.is_likelihood] = np.nan

    def _contrasts_at(self, places: Array) -> Any:
        return _for_outputs(self.places[places], self.contrasts)

    def _posterior(self, combinations: Any) -> Array:
        return self.curvature.covariance(combinations) / self.fit.priors.total

    def _clusters(self, effect: int) -> float:
        """The mean effective number of its places, which is infinite without clusters."""
        own = self.effective[self.sources == effect]
        return float(own[np.isfinite(own)].mean()) if np.isfinite(own).any() else np.inf

    def test(self, effect: int) -> tuple[Test, str]:
        """That it is 0 throughout, for all classes; and if there is no test, why."""
        own = np.flatnonzero((self.fit.encoding.sources == effect) & self.is_free)
        if effect in self.untestable or not len(own):
            return Test(), self.untestable.get(effect, "")
        if self.is_penalised[own].any():
            test = self._penalised_test(own, np.linalg.qr(self.contrasts)[0])
        elif self.is_large[own].any():
            return Test(), TOO_LARGE
        else:
            places = np.flatnonzero((self.sources == effect) & self.is_listed)
            if np.isnan(self.errors[places]).any():
                return Test(), NO_SANDWICH * bool(self.sandwich)
            chosen = np.repeat(self.sources[self.is_listed] == effect, self.contrasts.shape[1])
            covariance = self.covariance[np.ix_(chosen, chosen)]
            estimates = self.estimates[places] / self.widening[places]
            test = wald_test(estimates.ravel(), covariance, self._clusters(effect))
        return test, self.why_untested(effect) * bool(np.isnan(test.p_value))

    def why_untested(self, effect: int) -> str:
        return self.untestable.get(effect, NO_SANDWICH if self.sandwich else NO_INFORMATION)

    def joint_row(self, place: int) -> tuple[Array, str]:
        """The p-value for each class of a penalised term with its line, and the term in words."""
        encoding, effect = self.fit.encoding, int(self.sources[place])
        is_line = np.arange(encoding.size) < len(encoding.numbers.columns)
        is_own = (encoding.sources == effect) & (self.is_penalised | is_line)
        own = np.flatnonzero(is_own & self.is_free)
        units = (self.contrasts / np.linalg.norm(self.contrasts, axis=0)).T
        p_values = np.full(len(units), np.nan)
        if effect not in self.untestable and self.is_penalised[own].any():
            p_values[:] = [self._penalised_test(own, unit[:, None]).p_value for unit in units]
        first = np.argmax(is_own & self.is_penalised)
        term, span = next(item for item in encoding.spans.items() if item[1].start == first)
        kind = term.kind
        if isinstance(term, Category):
            ridge = self.curvature.penalty.diagonal[span.start * len(self.contrasts)]
            sd = np.sqrt(np.sum(self.contrasts[:, 0] ** 2) / ridge / self.fit.priors.total)
            kind = f"random effect of {len(term.means):,} levels, standard deviation {sd:.2f}"
        elif isinstance(term, Curve):
            line = np.outer(term.knots, self.places[[place]] @ self.coefficients)
            ramps = (term.transform @ self.coefficients[span])[: len(term.knots)]
            values = (line + ramps) @ self.contrasts
            kind = f"curve: spans {np.ptp(values, axis=0).max():.2f} in log-odds"
        return p_values, f"{kind}, {self.shares[own].sum() / len(units):.1f} degrees of freedom"

    def _penalised_test(self, own: Array, outputs: Array) -> Test:
        """`outputs` are orthonormal, so that each has the prior of one coefficient."""
        if (key := (own.tobytes(), outputs.tobytes())) in self._tests:
            return self._tests[key]
        effect = self.fit.encoding.sources[own[0]]
        priors, clusters = self.fit.priors, self._clusters(effect)
        rows = _for_outputs(sparse.eye_array(len(self.coefficients), format="csr")[own], outputs)
        estimates = rows @ self.coefficients.ravel()
        precisions = self.curvature.penalty.diagonal[own * priors.outputs] * priors.total
        precisions = np.repeat(precisions, outputs.shape[1])
        if clusters < FEWEST_CLUSTERS:
            test = Test()
        elif self.is_large[own].any():
            is_known = outputs.size == 1
            variances = self.inverse_diagonal[own] if is_known else self.curvature.variances(rows)
            test = many_levels_test(estimates, variances / priors.total, precisions)
        else:
            widening = self.widening[self.sources == effect].mean()
            sandwich = self.sandwich.covariance(rows) * widening**2 if self.sandwich else None
            test = penalised_test(estimates, self._posterior(rows), precisions, sandwich, clusters)
        return self._tests.setdefault(key, test)


def _for_outputs(rows: Any, outputs: Array) -> Any:
    """Combinations of coefficients as combinations of entries, for each column of `outputs`."""
    return rows if outputs.size == 1 else sparse.kron(rows, outputs.T, "csr")
