"""The choice of the priors' strengths. docs/internals/priors.md describes the methods.

Every strength is first chosen by the evidence. That over-penalises wide and nearly separable
tables, so there the shared strength moves on to the least leave-one-out loss.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar

from minilearn.engine import Array
from minilearn.solvers import Posterior
from minilearn.tables.fitting.priors.evidence import improved_strengths, peak
from minilearn.tables.fitting.priors.leave_one_out import LeftOut, leave_one_out
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.fitting.priors.search import ROUGH_TOL, Search

MAX_ROUNDS = 30  # of each search
MIN_EVIDENCE_GAIN = 0.5  # in the log evidence, for another round

# Leave-one-out is used if the degrees of freedom exceed this fraction of the summed loss. Below
# that, a better strength gains little. The fit must also beat the base rates by this
# log-likelihood, since a handful of rows are often separable by chance.
MIN_DF_FRACTION, MIN_SIGNAL = 0.1, 5

# The search by leave-one-out. Steps are in the log of the strength.
LOO_MARGIN = 0.2  # the log-likelihood that each unit of a move from the evidence's choice must gain
MIN_LOO_GAIN = 0.02  # the fraction of the loss that a strength must promise to save, to be fitted
FIRST_STEP, MAX_STEP, L1_STEP = np.log([4, 10_000, 1.4])
CLOSE = np.log(2)  # within this distance, one fit predicts another's loss well
MAX_EXTRAPOLATION = 3  # beyond the strengths that were fitted, in multiples of their range
PROHIBITIVE_L1 = 1e75  # keeps every coefficient at 0, and has a finite square


def choose_strengths(search: Search, chooses_l1: bool) -> None:
    """Set every strength that the user has not given."""
    if chooses_l1:
        _choose_l1(search)
    if search.priors.is_learned.any() and maximise_evidence(search):
        _choose_l2(search)


def maximise_evidence(search: Search) -> bool:
    """Fit the model and improve the strengths by turns, until that gains little.

    Returns whether the shared strength was left unfinished, for leave-one-out to settle.
    """
    priors, needs_loo = search.priors, False
    groups = np.flatnonzero(priors.is_learned).tolist()
    damping, last_step = np.ones(len(priors.strengths)), np.zeros(len(priors.strengths))
    for rounds in range(MAX_ROUNDS):
        minimum = search.converge(fraction=ROUGH_TOL)
        if SHARED in groups and (
            _is_wide(search, minimum.hessian) or (rounds and _overfits(search))
        ):
            groups.remove(SHARED)
            needs_loo = True
        best, gain = improved_strengths(priors, groups, minimum)
        step = np.zeros(len(best))
        step[groups] = np.log(best[groups] / priors.strengths[groups])
        damping[step * last_step < -(last_step**2) / 2] /= 2  # groups that swing back and forth
        last_step = damping * step
        priors.strengths *= np.exp(last_step)
        if gain * np.max(damping, where=step != 0, initial=0) < MIN_EVIDENCE_GAIN:
            break
    return needs_loo or (SHARED in groups and _overfits(search))


def _is_wide(search: Search, posterior: Posterior) -> bool:
    """Whether the shared terms are too many for their covariance, which the evidence needs."""
    priors = search.priors
    return bool((priors.groups[posterior.diagonal_only // priors.outputs] == SHARED).any())


def _overfits(search: Search) -> bool:
    """Whether the shared terms have signal, and many degrees of freedom for the summed loss."""
    priors, is_shared = search.priors, search.priors.groups == SHARED
    # Where the evidence is greatest, this sum equals the degrees of freedom (MacKay, 1992).
    df = priors.precisions[is_shared] @ np.sum(search.coefficients[:-1][is_shared] ** 2, axis=1)
    has_signal = search.null_loss - search.summed_loss > MIN_SIGNAL
    return bool(has_signal and df > MIN_DF_FRACTION * search.summed_loss)


class Path:
    """The regularisation path: the fits under one strength, as its logarithm `at` varies.

    The optimum and the left-out rows' logits both run nearly straight in `at`. So the line through
    two fits gives a start for the next fit, and predicts its leave-one-out loss.
    """

    def __init__(self, search: Search, set_strength: Callable[[float], None]) -> None:
        self.search, self.set_strength = search, set_strength
        self.optima: dict[float, Array] = {}
        self.left_out: dict[float, LeftOut] = {}

    def fit(self, at: float) -> LeftOut:
        self.move(at)
        minimum = self.search.converge(fraction=ROUGH_TOL)
        self.optima[at], self.left_out[at] = minimum.vector, leave_one_out(self.search, minimum)
        return self.left_out[at]

    def move(self, at: float) -> None:
        """Set that strength, and move the model to the best guess at its optimum."""
        search = self.search
        self.set_strength(np.exp(at))
        search.objective = objective = search.priors.applied_to(search.objective)
        if len(self.optima) > 1:
            near, far, fraction = self._line(at)
            start = self.optima[near]
            guess = objective.penalty.project(start, start + fraction * (self.optima[far] - start))
            objective.move_to(min(start, guess, key=objective.value_at))

    def predicted_loss(self, at: float) -> float:
        near, far, fraction = self._line(at)
        return self.left_out[near].towards(self.left_out[far], fraction).loss()

    def _line(self, at: float) -> tuple[float, float, float]:
        """The fits around `at`, or else the nearest two, and how far along their line it is."""
        fitted = sorted(self.optima)
        i = min(max(bisect(fitted, at), 1), len(fitted) - 1)
        near, far = sorted(fitted[i - 1 : i + 1], key=lambda other: abs(other - at))
        return near, far, (at - near) / (far - near)


def _choose_l2(search: Search) -> None:
    """Fit where the path predicts the least leave-one-out loss, until that promises little."""
    preferred = np.log(search.priors.strengths[SHARED])
    start = min(preferred, np.log(search.priors.unit_variance_strength))
    path, best = Path(search, search.priors.set_shared), start - FIRST_STEP
    path.fit(start)

    def loss(at: float) -> float:
        return path.predicted_loss(at) + LOO_MARGIN * abs(at - preferred)

    for _ in range(MAX_ROUNDS):
        path.fit(best)
        tried = np.array(list(path.optima))
        reach = min(MAX_EXTRAPOLATION * np.ptp(tried), MAX_STEP)
        bounds = tried.min() - reach, tried.max() + reach
        found = minimize_scalar(loss, bounds=bounds, options={"xatol": CLOSE / 2})
        best, nearest = found.x, tried[np.abs(tried - found.x).argmin()]
        gain = loss(nearest) - found.fun
        if abs(best - nearest) < CLOSE or not gain > MIN_LOO_GAIN * found.fun:
            break
    path.move(best if gain > LOO_MARGIN else nearest)


def _choose_l1(search: Search) -> None:
    """Start at the least L1 strength that keeps all shared coefficients at 0.

    Lower the strength until the leave-one-out loss stops improving.
    """
    priors = search.priors
    priors.l1 = PROHIBITIVE_L1
    vector, priors.l1 = search.converge().vector, 0
    slopes = priors.applied_to(search.objective).slope_at(vector)[1]
    slopes = np.abs(slopes / priors.per_entry(priors.l1_scales, bias=1))[priors.entries(SHARED)]
    grid = np.log(slopes.max(initial=0) or 1) - L1_STEP * np.arange(MAX_ROUNDS + 1)
    path, losses = Path(search, partial(setattr, priors, "l1")), []
    for at in grid:
        losses.append(path.fit(at).loss() + LOO_MARGIN * (grid[0] - at))
        if losses[-1] > min(losses):
            break
    path.move(peak(grid[: len(losses)], -np.array(losses)))
