"""The choice of the priors' strengths: by the evidence, and by the leave-one-out loss."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar

from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.tables.fitting.priors.evidence import improved_strengths, peak
from minilearn.tables.fitting.priors.path import Path
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.fitting.priors.search import ROUGH, Search

MOST_ROUNDS = 30
WORTH_A_ROUND = 0.5  # a gain in the log of the evidence
QUADRATIC = 5e-3  # a share of the summed loss: a change small enough for the Hessian to hold
PROHIBITIVE = 1e75  # an L1 strength that keeps every coefficient at 0, and whose square is finite
MATTERS = 0.1  # degrees of freedom over the summed loss, which bounds what a better strength gains
# Logarithms of factors between strengths: L2's first step and its longest, all steps of L1, and one
# within which a fit predicts another's loss well.
FIRST_STEP, LONGEST_STEP, L1_STEP, CLOSE = np.log([4, 10_000, 1.4, 2])
REACH = 3  # beyond the strengths that were tried, in multiples of their range
# In log-likelihood, for each factor of e. Leave-one-out must show more to outvote the evidence.
RELUCTANCE = 0.2
WORTH_A_FIT = 0.02  # the share of its loss that a strength must promise to save
PATIENCE = 3  # steps of L1 without a gain, since its loss is jagged


def maximise_evidence(search: Search) -> LinearCurvature:
    """Move the learned strengths towards their best until that gains little."""
    priors, count = search.priors, len(search.priors.strengths)
    shares, last = np.ones(count), np.zeros(count)
    groups = np.flatnonzero(priors.is_learned).tolist()
    drift = np.inf  # the evidence gained since the model last moved
    for rounds in range(MOST_ROUNDS):
        if drift > QUADRATIC * search.summed_loss():
            curvature, drift = search.converge(share=ROUGH), 0
        else:
            curvature = search.curvature(roughly=True)
        if SHARED in groups and (_is_wide(search, curvature) or (rounds and _matters(search))):
            groups.remove(SHARED)  # `choose_l2` will settle it
        best, gain = improved_strengths(priors, groups, curvature, search.optimum(curvature))
        step = np.zeros(count)
        step[groups] = np.log(best[groups] / priors.strengths[groups])
        shares[step * last < -(last**2) / 2] /= 2  # groups that overshoot by turns
        priors.strengths, last = priors.strengths * np.exp(shares * step), shares * step
        search.objective = priors.applied_to(search.objective)
        drift += gain if curvature.is_formed else np.inf
        if gain * np.max(shares, where=step != 0, initial=0) < WORTH_A_ROUND:
            break
    return curvature


def _is_wide(search: Search, curvature: LinearCurvature) -> bool:
    """Whether the shared terms are too many for their posterior to be known."""
    return bool(np.isin(search.priors.entries(SHARED), curvature.rest).any())


def _matters(search: Search) -> bool:
    """Whether the shared terms' degrees of freedom are many, beside the summed loss."""
    priors, vector, shared = search.priors, search.objective.vector(), search.priors.entries(SHARED)
    # At the evidence's optimum, this sum equals them. A prior that is far too strong hides it.
    freedom = np.sum((priors.per_entry(priors.precisions) * vector**2)[shared])
    freedom = freedom if priors.strengths[SHARED] <= priors.total else len(shared)
    return bool(freedom > MATTERS * search.summed_loss())


def choose_l2(search: Search, curvature: LinearCurvature) -> None:
    """The evidence misjudges wide and nearly separable tables, so leave-one-out checks it."""
    if not (_is_wide(search, curvature) or _matters(search)):
        return
    preferred = np.log(search.priors.strengths[SHARED])
    start = min(preferred, np.log(search.priors.first_strength))
    path = Path(search, search.priors.set_shared)
    visited, best = {start: path.visit(start)}, start - FIRST_STEP

    def loss(at: float) -> float:
        near, far, share = path.line(at)
        return visited[near].towards(visited[far], share).loss() + RELUCTANCE * abs(at - preferred)

    for _ in range(MOST_ROUNDS):
        visited[best] = path.visit(best)
        tried = np.array(list(visited))
        reach = min(REACH * np.ptp(tried), LONGEST_STEP)
        bounds = tried.min() - reach, tried.max() + reach
        found = minimize_scalar(loss, bounds=bounds, options={"xatol": CLOSE / 2})
        best, nearest = found.x, tried[np.abs(tried - found.x).argmin()]
        gain = loss(nearest) - found.fun
        if abs(best - nearest) < CLOSE or not gain > WORTH_A_FIT * found.fun:
            break
    path.move(best if gain > RELUCTANCE else nearest)


def choose_l1(search: Search) -> None:
    """Down from the least strength that keeps every shared coefficient at 0."""
    priors, shared = search.priors, search.priors.entries(SHARED)
    priors.l1 = PROHIBITIVE
    search.converge()
    gradient = search.objective.mean_loss(search.objective, search.objective.vector(), True)[1]
    start = np.abs(gradient / priors.per_entry(priors.l1_scales, 1))[shared].max(initial=0) or 1
    path, losses = Path(search, partial(setattr, priors, "l1")), []
    places = np.log(start) - L1_STEP * np.arange(MOST_ROUNDS + 1)
    for at in places:
        losses.append(path.visit(at).loss() + RELUCTANCE * (places[0] - at))
        if np.argmin(losses) < len(losses) - PATIENCE:
            break
    path.move(peak(places[: len(losses)][::-1], -np.array(losses[::-1])))
