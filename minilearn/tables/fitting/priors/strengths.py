"""The choice of the priors' strengths. docs/internals/priors.md describes the methods.

Every strength is first chosen by the evidence. That over-penalises wide and nearly separable
tables, so there the shared strength moves on to the least leave-one-out loss.
"""

from __future__ import annotations

import numpy as np

from minilearn.engine import Array
from minilearn.solvers import Posterior
from minilearn.tables.fitting.priors.evidence import improved_strengths, peak
from minilearn.tables.fitting.priors.leave_one_out import leave_one_out
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.fitting.priors.search import ROUGH_TOL, Search

MAX_ROUNDS = 30  # of each search
MIN_EVIDENCE_GAIN = 0.5  # in the log evidence, for another round

# When leave-one-out is consulted. The degrees of freedom, as a fraction of the summed loss, bound
# what a better strength can gain. And the fit must beat the base rates by this log-likelihood,
# since a handful of rows are often separable by chance.
MIN_DF_FRACTION, MIN_SIGNAL = 0.1, 5

# The search by leave-one-out.
LOO_MARGIN = 0.2  # the log-likelihood that each factor of e from the first strength must gain
L2_STEP, L1_STEP = 8, 1.4  # the factors between the strengths that are tried
PROHIBITIVE_L1 = 1e75  # keeps every coefficient at 0, and has a finite square


def choose_strengths(search: Search, chooses_l1: bool) -> None:
    """Set every strength that the user has not given."""
    if chooses_l1:
        _minimise_loo(search, "l1", _first_l1(search), L1_STEP)
    if search.priors.is_learned.any() and maximise_evidence(search):
        _minimise_loo(search, "l2", search.priors.l2, L2_STEP)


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
    """Whether the shared terms have signal, and many degrees of freedom beside the summed loss."""
    priors, is_shared = search.priors, search.priors.groups == SHARED
    # Where the evidence is greatest, this sum equals the degrees of freedom (MacKay, 1992).
    df = priors.precisions[is_shared] @ np.sum(search.coefficients[:-1][is_shared] ** 2, axis=1)
    has_signal = search.null_loss - search.summed_loss > MIN_SIGNAL
    return bool(has_signal and df > MIN_DF_FRACTION * search.summed_loss)


def _first_l1(search: Search) -> float:
    """The least strength of the lasso that keeps every shared coefficient at 0."""
    priors = search.priors
    priors.l1 = PROHIBITIVE_L1
    vector, priors.l1 = search.converge().vector, 0
    slopes = priors.applied_to(search.objective).slope_at(vector)[1]
    slopes = np.abs(slopes / priors.per_entry(priors.l1_scales, bias=1))[priors.entries(SHARED)]
    return slopes.max(initial=0) or 1


def _minimise_loo(search: Search, name: str, start: float, step: float) -> None:
    """Set the priors' attribute `name` to the strength with the least leave-one-out loss.

    It steps down from `start` for as long as that gains, or else up. If it has left `start`, a
    parabola through the best strength and its two neighbours gives the result.
    """
    losses, optima, best = dict[int, float](), dict[int, Array](), 0  # by steps from the start
    for _ in range(MAX_ROUNDS):
        if (i := next((i for i in (best, best - 1, best + 1) if i not in losses), None)) is None:
            break
        setattr(search.priors, name, start * step**i)
        if (behind := 2 * best - i) in optima:
            # The optimum runs nearly straight in the log of the strength, so extrapolate it.
            guess = 2 * optima[best] - optima[behind]
            search.objective.move_to(search.priors.penalty().project(optima[best], guess))
        minimum = search.converge(fraction=ROUGH_TOL)
        losses[i] = leave_one_out(search, minimum) + LOO_MARGIN * abs(i) * np.log(step)
        optima[i], best = minimum.vector, min(losses, key=losses.__getitem__)
        search.objective.move_to(optima[best])
    steps, values = np.array(sorted(losses.items())).T
    setattr(search.priors, name, start * step ** (peak(steps, -values) if best else 0))
