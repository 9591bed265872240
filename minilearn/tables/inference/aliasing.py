"""Terms that earlier ones already span, and which no likelihood can tell apart from them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from minilearn.engine.checks import Array
from minilearn.layers import Linear
from minilearn.losses import MSELoss
from minilearn.nn.penalty import Penalty
from minilearn.objective import Objective
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.tables.fitted import Fit
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.terms.encoding import Encoding

PART = 1e-5  # of a redundant term's spread: a smaller part in it is rounding


def aliased(objective: Objective, encoding: Encoding, candidates: Array) -> Array:
    """Which candidates the intercept and the candidates reported before them span.

    Reference levels are not among them. Past the size of a dense Hessian, none is found.
    """
    return _aliased(objective, encoding, candidates)[0]


def _aliased(
    objective: Objective, encoding: Encoding, candidates: Array
) -> tuple[Array, LinearCurvature]:
    order = encoding.reported[candidates[encoding.reported]]
    free = np.isin(np.arange(encoding.size + 1), [*order, encoding.size])
    least_squares = Objective(Linear(encoding.size, 1, rng=0), MSELoss(), objective.rows)
    least_squares.own_penalty = Penalty(np.zeros(len(free)))
    gram = LinearCurvature(least_squares, np.zeros(len(free)), free)
    return gram.aliased(np.append(encoding.size, order))[:-1], gram


def unpenalised(fit: Fit) -> Array:
    """The reported coefficients that have no prior of their own, and are not held at 0."""
    priors, encoding = fit.priors, fit.encoding
    can_move = (priors.bounds[0] < priors.bounds[1]).any(axis=1) | fit.aliased
    return (priors.groups == SHARED) & can_move & (encoding.references != np.arange(encoding.size))


def too_many(fit: Fit) -> bool:
    """Whether those outnumber the rows' information, `n p (1 - p)` at the classes' shares.

    That is a term for each rare event, and one for four rows of two equal classes.
    """
    shares = fit.labels.shares
    return unpenalised(fit).sum() > round(fit.priors.total * np.mean(shares * (1 - shares)), 6)


def dependencies(fit: Fit) -> dict[int, dict[int, float]]:
    """Each redundant column of the design matrix as a sum of earlier ones and the intercept."""
    encoding, candidates, k = fit.encoding, unpenalised(fit), fit.priors.outputs
    free = np.outer(np.append(candidates, True), np.arange(k) >= (k > 1)).ravel()
    bare = fit.curvature.objective.replace(own_penalty=Penalty(np.zeros(len(free))))
    if not (fit.aliased.any() or fit.curvature.under(bare, free).is_singular):
        return {}
    found, gram = _aliased(fit.objective, encoding, candidates)
    entries, kept = np.flatnonzero(found), gram.free & ~np.append(found, False)
    if not len(entries):
        return {}
    columns = np.zeros((len(kept), len(entries)))
    columns[entries, range(len(entries))] = 1
    solver, weights, scales = gram.restricted(kept), 0 * columns, np.append(fit.priors.scales, 1)
    for _ in range(2):  # the second time removes what rounding left
        weights += np.column_stack([solver.solve(own) for own in gram.product(columns - weights).T])
    is_part = np.abs(weights) * scales[:, None] > PART * scales[entries]
    is_part[-1] = True
    return {
        entry: {part: float(own[part]) for part in np.flatnonzero(chosen).tolist()}
        for entry, own, chosen in zip(entries.tolist(), weights.T, is_part.T)
    }


def moved(coefficients: Array, encoding: Encoding, sums: dict[int, dict[int, float]]) -> Array:
    """The same log-odds, with the effect of each of these columns handed to its parts."""
    coefficients = coefficients.copy()
    for entry, parts in sums.items():
        reference = encoding.references[entry]
        base = coefficients[reference] if reference >= 0 else 0
        coefficients[list(parts)] += np.outer(list(parts.values()), coefficients[entry] - base)
        coefficients[entry] = base
    return coefficients


def is_copy(parts: dict[int, float]) -> bool:
    """Whether it is one other column, perhaps in other units, and the intercept."""
    return len(parts) == 2


def merge_copies(fit: Fit) -> Fit:
    """A penalty spreads an effect over its copies. Give it to the first, with the same log-odds.

    Columns of a table that is too wide agree by chance, and are left as they are.
    """
    if fit.priors.is_likelihood or too_many(fit) or not fit.curvature.is_formed:
        return fit
    is_bounded = np.append(np.isfinite(fit.priors.bounds).any(axis=(0, 2)), False)
    copies = {
        entry: parts
        for entry, parts in dependencies(fit).items()
        if is_copy(parts) and not is_bounded[[entry, *parts]].any()
    }
    if not copies:
        return fit
    fit.objective.move_to(moved(fit.coefficients, fit.encoding, copies).ravel())
    is_held = fit.priors.per_entry(np.isin(np.arange(fit.encoding.size), list(copies))) > 0
    return replace(fit, curvature=fit.curvature.restricted(fit.curvature.free & ~is_held))
