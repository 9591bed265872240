"""The standard errors of the unshrunk model's contrasts, and the tests of its effects."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from minilearn.checks import Array
from minilearn.tables.model.fit import Fit
from minilearn.tables.model.joint_tests import Test, many_levels_test, penalised_test, wald_test
from minilearn.tables.model.prior import SHARED
from minilearn.tables.model.sandwich import Sandwich
from minilearn.tables.model.unshrunk import NOT_COMPUTED, Unshrunk, needs_sandwich
from minilearn.tables.terms import Category, Curve

MOST_JOINT = 200  # coefficients of one effect whose covariance is formed; of more, only variances
SEARCHED = "no test: this pair was found by searching these rows"
AT_BOUND = "no test: held at its monotone bound"
NO_SANDWICH = "no test: too few clusters or rows inform it for a sandwich error"


class Uncertainty:
    """`estimates` and `errors` have a row for each place, and a column for each later class."""

    def __init__(self, fit: Fit, model: Unshrunk, rows: float) -> None:
        self.fit, self.model, encoding, k = fit, model, fit.encoding, fit.priors.outputs
        self.curvature = curvature = model.optimum.curvature
        self.coefficients = model.optimum.vector.reshape(-1, k)
        self.contrasts = np.eye(k)[:, 1:] - np.eye(k)[:, :1] if k > 1 else np.eye(1)
        self.is_free: Array = curvature.free.reshape(-1, k).sum(axis=1) > 0
        self.is_penalised = fit.priors.groups != SHARED
        self.is_large = np.bincount(encoding.sources)[encoding.sources] > MOST_JOINT

        # The share of each penalised entry that the data, and not its prior, decide.
        penalised = np.flatnonzero(curvature.free & (curvature.penalty.diagonal > 0))
        self.shares = curvature.free * 1.0
        self.shares[penalised] -= curvature.penalty.diagonal[penalised] * (
            curvature.inverse_diagonal(penalised) if len(penalised) else 0
        )
        self.parameters = float(self.shares.sum() - (k > 1))  # the biases share one shift

        self._tests: dict[tuple[bytes, bytes], Test] = {}
        self.sandwich, self.clusters = None, None
        if needs_sandwich(fit):
            listed = np.concatenate([~self.is_large, [False] * len(model.imputed), [True]])
            entries = np.flatnonzero(np.repeat(listed, k) & curvature.free)
            self.sandwich = Sandwich.of(model.optimum, entries, rows, self.parameters)
            self.clusters = self.sandwich.clusters
        self.untestable = self._untestable()
        self._measure_places()

    def _untestable(self) -> dict[int, str]:
        """Why, by effect."""
        encoding, (lower, upper) = self.fit.encoding, self.fit.priors.bounds
        weights = self.fit.coefficients[:-1]
        is_held = ((lower < upper) & ((weights <= lower) | (weights >= upper))).any(axis=1)
        reasons = dict.fromkeys(encoding.sources[is_held].tolist(), AT_BOUND)
        if self.sandwich:
            large = encoding.sources[self.is_large].tolist()
            reasons |= dict.fromkeys(large, f"no test: {NOT_COMPUTED}")
        for term, span in encoding.spans.items():
            if getattr(term, "is_searched", False):
                reasons[int(encoding.sources[span.start])] = SEARCHED
        return reasons

    def _measure_places(self) -> None:
        encoding, model, count = self.fit.encoding, self.model, self.contrasts.shape[1]
        own, reported = encoding.to_own_units.tocoo(), encoding.reported
        columns = own.col + len(model.imputed) * (own.col == encoding.size)
        shape = own.shape[0], len(self.coefficients)
        self.rows = sparse.csr_array((own.data, (own.row, columns)), shape)
        self.estimates = self.rows @ self.coefficients @ self.contrasts
        self.errors = np.full(self.estimates.shape, np.nan)
        is_plain = np.append((self.is_free[: encoding.size] & ~self.is_penalised)[reported], True)
        self.is_listed = is_plain & ~np.append(self.is_large[reported], False)
        self.covariance = self._covariance(
            self._combined(self.rows[self.is_listed], self.contrasts)
        )
        self.errors[self.is_listed] = np.sqrt(self.covariance.diagonal()).reshape(-1, count)
        if (others := is_plain & ~self.is_listed).any():
            variances = self.curvature.variances(self._combined(self.rows[others], self.contrasts))
            self.errors[others] = np.sqrt(variances / self.fit.priors.total).reshape(-1, count)

        self.sources = np.append(encoding.sources[reported], -1)
        self.untested = {
            place: self.untestable[effect]
            for place, effect in enumerate(self.sources.tolist())
            if effect in self.untestable
        }
        separating = np.flatnonzero(model.separating[reported])
        if self.fit.priors.is_likelihood:
            self.errors[separating] = np.nan
        elif self.sandwich:  # the residuals of separated rows are all alike
            self.untested |= dict.fromkeys(separating.tolist(), NO_SANDWICH)
        self.errors[list(self.untested)] = np.nan

    def _combined(self, rows: Any, outputs: Array) -> Any:
        return rows if outputs.size == 1 else sparse.kron(rows, outputs.T, "csr")

    def _posterior(self, combinations: Any) -> Array:
        return self.curvature.covariance(combinations) / self.fit.priors.total

    def _covariance(self, combinations: Any) -> Array:
        return (self.sandwich.covariance if self.sandwich else self._posterior)(combinations)

    def test(self, effect: int) -> tuple[Test, str]:
        """That it is 0 throughout, for all classes; and if there is no test, why."""
        if effect in self.untestable:
            return Test(), self.untestable[effect]
        own = np.flatnonzero(
            (self.fit.encoding.sources == effect) & self.is_free[: len(self.is_large)]
        )
        if not len(own):
            return Test(), ""
        if self.is_penalised[own].any():
            test = self._penalised_test(own, np.linalg.qr(self.contrasts)[0])
        elif self.is_large[own].any():
            return Test(), f"no test: {NOT_COMPUTED}"
        else:
            places = np.flatnonzero((self.sources == effect) & self.is_listed)
            if np.isnan(self.errors[places]).any():
                return Test(), next((self.untested[p] for p in places.tolist() if p in self.untested), "")
            chosen = np.repeat(self.sources[self.is_listed] == effect, self.contrasts.shape[1])
            covariance = self.covariance[np.ix_(chosen, chosen)]
            test = wald_test(self.estimates[places].ravel(), covariance, self.clusters)
        why = NO_SANDWICH if self.sandwich else "no test: the other terms leave it nothing to say"
        return test, why * bool(np.isnan(test.p_value))

    def joint_row(self, place: int) -> tuple[Array, str]:
        """The p-value for each class of a penalised term with its line, and the term in words."""
        encoding, effect = self.fit.encoding, int(self.sources[place])
        is_line = np.arange(encoding.size) < len(encoding.numbers.columns)
        is_own = (encoding.sources == effect) & (self.is_penalised | is_line)
        own = np.flatnonzero(is_own & self.is_free[: encoding.size])
        units = (self.contrasts / np.linalg.norm(self.contrasts, axis=0)).T
        p_values = np.full(len(units), np.nan)
        if effect not in self.untestable and self.is_penalised[own].any():
            p_values[:] = [self._penalised_test(own, unit[:, None]).p_value for unit in units]
        freedom = self.shares.reshape(len(self.coefficients), -1)[own].sum() / len(units)
        term, span = next(
            (term, span)
            for term, span in encoding.spans.items()
            if is_own[span.start] and self.is_penalised[span.start]
        )
        kind = f"random effect of {len(term.means):,} levels" if isinstance(term, Category) else ""
        if isinstance(term, Curve):
            line = np.outer(term.knots, self.rows[[place]] @ self.coefficients)
            values = (line + term.transform @ self.coefficients[span]) @ self.contrasts
            kind = f"curve: spans {np.ptp(values, axis=0).max():.2f} in log-odds"
        return p_values, f"{kind or term.kind}, {freedom:.1f} degrees of freedom"

    def _penalised_test(self, own: Array, outputs: Array) -> Test:
        """`outputs` are orthonormal, so that each has the prior of one coefficient."""
        if (key := (own.tobytes(), np.abs(outputs).tobytes())) not in self._tests:
            self._tests[key] = self._new_penalised_test(own, outputs)
        return self._tests[key]

    def _new_penalised_test(self, own: Array, outputs: Array) -> Test:
        rows = sparse.eye_array(len(self.coefficients), format="csr")[own]
        combinations, estimates = self._combined(rows, outputs), self.coefficients[own] @ outputs
        precisions = np.repeat(
            (self.fit.priors.precisions * self.is_penalised)[own], outputs.shape[1]
        )
        if self.is_large[own].any():
            variances = self.curvature.variances(combinations) / self.fit.priors.total
            return many_levels_test(estimates.ravel(), variances, precisions)
        sandwich = self.sandwich.covariance(combinations) if self.sandwich else None
        posterior = self._posterior(combinations)
        return penalised_test(estimates.ravel(), posterior, precisions, sandwich, self.clusters)
