"""The choice of the priors' strengths: by the evidence, and by the leave-one-out loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from minilearn.checks import Array
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.tables.model.priors.evidence import improved_strengths, peak
from minilearn.tables.model.priors.leave_one_out import leave_one_out
from minilearn.tables.model.priors.prior import SHARED
from minilearn.tables.model.priors.search import Search

MOST_ROUNDS = 30
WORTH_A_ROUND = 0.5  # a gain in the log of the evidence
# As shares of the summed loss: how near is enough on many rows, and a change that is small enough
# for the Hessian to hold.
ROUGH, QUADRATIC = 3e-4, 5e-3
PROHIBITIVE = 1e75  # an L1 strength that keeps every coefficient at 0, and whose square is finite
MATTERS = 0.1  # degrees of freedom over the summed loss, which bounds what a better strength gains
# The least and the greatest factor between the strengths that are tried. The least is multiplied by
# this power of the factor by which the last step cut the loss, which is 1 near the optimum.
L2_STEPS, L1_STEPS, HASTE = (4, 32), (1.4, 1.4), 4
# In log-likelihood, for each factor of e. Leave-one-out must show more to outvote the evidence.
RELUCTANCE = 0.2
# A summed loss. Below it a weaker penalty only sharpens a fit that has every row right, and the
# approximate leave-one-out loss goes on falling long after the true one has turned.
FITTED = 3
PATIENCE = 3  # steps of L1 without a gain, since its loss is jagged


def maximise_evidence(search: Search) -> LinearCurvature:
    """Move the learned strengths towards their best until that gains little."""
    priors, count = search.priors, len(search.priors.strengths)
    shares, last = np.ones(count), np.zeros(count)
    groups = np.flatnonzero(priors.is_learned).tolist()
    drift = np.inf  # the evidence gained since the model last moved
    for rounds in range(MOST_ROUNDS):
        if drift > QUADRATIC * search.summed_loss():
            search.converge(share=ROUGH)
            drift = 0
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
    if _is_wide(search, curvature) or _matters(search):
        best = float(search.priors.strengths[SHARED])
        start = min(best, search.priors.first_strength)
        _minimise(search, search.priors.set_shared, start, best, L2_STEPS, directions=(-1, 1))


def choose_l1(search: Search) -> None:
    """Down from the least strength that keeps every shared coefficient at 0."""
    priors, shared = search.priors, search.priors.entries(SHARED)
    priors.l1 = PROHIBITIVE
    search.converge()
    gradient = search.objective.mean_loss(search.objective, search.objective.vector(), True)[1]
    start = np.abs(gradient / priors.per_entry(priors.l1_scales, 1))[shared].max(initial=0) or 1
    _minimise(search, partial(setattr, priors, "l1"), start, start, L1_STEPS, (-1,), PATIENCE)


def _minimise(
    search: Search,
    set_strength: Callable[[float], None],
    start: float,
    preferred: float,
    factors: tuple[float, float],
    directions: tuple[int, ...],
    patience: int = 1,
) -> None:
    """Walk until `patience` steps have not lowered the leave-one-out loss. End at the best."""
    losses: dict[float, float] = {}
    vectors: dict[float, Array] = {}

    def move(at: float) -> None:
        set_strength(np.exp(at))
        search.objective = objective = search.priors.applied_to(search.objective)
        if len(vectors) > 1:  # the optimum is nearly a straight line in the log of the strength
            near, far = sorted(vectors, key=lambda known: abs(known - at))[:2]
            ahead = (vectors[near] - vectors[far]) * (at - near) / (near - far)
            guess = objective.penalty.project(vectors[near], vectors[near] + ahead)
            objective.move_to(min(vectors[near], guess, key=objective.value_at))

    def visit(at: float) -> None:
        move(at)
        search.converge(share=ROUGH)
        curvature = search.curvature(roughly=True)
        loss = leave_one_out(search.objective, curvature, search.weight_kind == "sampling")
        losses[at] = np.nan_to_num(loss, nan=np.inf) + RELUCTANCE * abs(at - np.log(preferred))
        vectors[at] = search.objective.vector()

    visit(best := (first := np.log(start)))
    for direction in directions:
        at, failures, fall = first, 0, 1.0
        for _ in range(MOST_ROUNDS):
            at += direction * np.log(min(factors[0] * fall**HASTE, factors[1]))
            if at < best < first and search.summed_loss() < FITTED:
                losses[at] = losses[best] + RELUCTANCE
                break
            visit(at)
            fall = min(max(1, float(losses[best]) / float(losses[at])), factors[1])
            best, failures = (at, 0) if losses[at] < losses[best] else (best, failures + 1)
            if failures == patience:
                break
        if best != first:
            break
    places = np.sort(list(losses))
    move(peak(places, -np.array([losses[at] for at in places])))
