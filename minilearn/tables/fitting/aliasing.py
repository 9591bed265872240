"""Aliased terms: columns of the design matrix that are linear combinations of other columns.

No likelihood can tell an aliased term from its parts, so one term of each such set is left out.
They are found by a Cholesky factorisation of the columns' Gram matrix, in order of priority. The
category with the most levels is absorbed first, by centring the other columns within its levels.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import numpy as np

from minilearn.engine import Array, Batch, Rows, budgets, in_pieces, matrix
from minilearn.tables.fitting.logistic import logits
from minilearn.tables.fitting.prior import SHARED, Priors
from minilearn.tables.terms.encoding import Encoding

# A column is aliased if the others leave less than RANK_TOL of its sum of squares. Rounding in a
# Gram matrix of many rows is larger, so a fraction below GRAM_TOL is measured again on the rows.
RANK_TOL, GRAM_TOL = 1e-13, 1e-10
INTERCEPT = -1  # its index among the coefficients

# For each aliased column, the multiple of each other column, and of the intercept, that it sums.
Dependencies = dict[int, dict[int, float]]


def unpenalised_terms(encoding: Encoding, priors: Priors) -> Array:
    """A mask of the coefficients that have no prior of their own, without the reference levels."""
    can_move = (priors.bounds[0] < priors.bounds[1]).any(axis=1) | priors.is_likelihood
    return (priors.groups == SHARED) & can_move & (encoding.references != np.arange(encoding.size))


def has_too_many_terms(terms: int, class_weights: Array) -> bool:
    """Whether the terms outnumber the rows' information, n p (1 - p) for a class's fraction p.

    That allows a term for each rare event, and a term for every four rows of two equal classes.
    """
    return terms > round(np.mean(class_weights * (1 - class_weights / class_weights.sum())), 6)


def find_dependencies(rows: Rows, encoding: Encoding, candidates: Array) -> Dependencies:
    """The aliased columns among the candidates. None is found among too many for a Gram matrix.

    Categories with more levels have priority, so that a column which is constant within another
    column's levels is left out whole, and no level goes in its place. Main effects come before
    their products.
    """
    priority, absorbed = np.where(encoding.sources < len(encoding.names), 0, 1), np.zeros(0, int)
    for category in encoding.categories.values():
        span = encoding.spans[category]
        levels = span.start + np.flatnonzero(candidates[span])
        priority[span] = 1 - len(levels)
        if len(levels) > max(1, len(absorbed)):
            absorbed = levels
    order = encoding.reported
    order = order[candidates[order] & ~np.isin(order, absorbed)]
    order = order[np.argsort(priority[order], kind="stable")]
    if not 0 < len(order) <= budgets.DENSE_PARAMETERS:
        return {}
    # Columns that are independent in a sample are independent in all rows.
    found = _dependencies_in(rows.pilot, absorbed, order)
    return _dependencies_in(rows, absorbed, order) if found and rows.pilot is not rows else found


def _dependencies_in(rows: Rows, absorbed: Array, order: Array) -> Dependencies:
    columns, offsets = np.sort(order), matrix(rows.pilot.batch.block().x).offsets()
    of_rows = partial(_gram_and_level_sums, absorbed, columns, offsets)
    gram, sums, counts = rows.sum(partial(in_pieces, of_rows, len(columns)))
    index = np.searchsorted(columns, order)
    gram, sums = gram[np.ix_(index, index)], sums[:, index]
    means = sums / np.where(counts > 0, counts, 1)[:, None]
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    within = (gram - sums.T @ means) / norms / norms[:, None]
    is_independent = np.zeros(len(order), bool)  # by the rows, whatever the Gram matrix suggests
    while (is_aliased := _has_no_pivot(within, is_independent)).any():
        kept = ~is_aliased
        slopes = np.linalg.solve(within[np.ix_(kept, kept)], within[np.ix_(kept, is_aliased)])
        slopes *= norms[is_aliased] / norms[kept, None]
        shifts = means[:, is_aliased] - means[:, kept] @ slopes  # by level, the reference last
        # Coefficients whose logits are the aliased columns' residuals.
        residuals = np.zeros((rows.shape[1] + 1, is_aliased.sum()))
        residuals[order[is_aliased], range(is_aliased.sum())] = 1
        residuals[order[kept]], residuals[absorbed] = -slopes, shifts[-1] - shifts[:-1]
        residuals[INTERCEPT] = -shifts[-1] - offsets @ residuals[:-1]
        fractions = rows.sum(partial(_sums_of_squares, residuals)) / norms[is_aliased] ** 2
        if fractions.max() < RANK_TOL:
            break
        is_independent[np.flatnonzero(is_aliased)[np.argmin(fractions < RANK_TOL)]] = True
    else:
        return {}

    sizes = np.zeros(rows.shape[1])
    sizes[order[kept]], sizes[absorbed] = norms[kept], np.sqrt(counts[:-1])
    found: Dependencies = {}
    for column, norm, multiples in zip(order[is_aliased].tolist(), norms[is_aliased], -residuals.T):
        parts = np.flatnonzero(np.abs(multiples[:-1]) * sizes > GRAM_TOL**0.5 * norm).tolist()
        found[column] = {part: float(multiples[part]) for part in [*parts, INTERCEPT]}
    return found


def _sums_of_squares(coefficients: Array, block: Batch) -> Array:
    return block.weights @ logits(block.x, coefficients) ** 2


def _gram_and_level_sums(
    levels: Array, columns: Array, offsets: Array, block: Batch
) -> tuple[Array, Array, Array]:
    """The columns' Gram matrix, and their sums and the weight in each level and in no level."""
    x = matrix(matrix(block.x).minus(offsets) if offsets.any() else block.x)
    x, weights = matrix(x.columns(columns)), block.weights[:, None]
    values = np.hstack([x.dense() * weights, weights])
    indicators = matrix(matrix(block.x).columns(levels))
    in_no_level = 1 - indicators.times(np.ones((len(levels), 1)))
    sums = np.vstack([indicators.transposed_times(values), in_no_level.T @ values])
    return x.gram(weights)[0], sums[:, :-1], sums[:, -1]


def _has_no_pivot(gram: Array, is_independent: Array) -> Array:
    """Which columns the earlier columns span. LAPACK's pivoting would not keep their order."""
    factor, is_aliased = np.zeros_like(gram), np.zeros(len(gram), bool)
    with suppress(np.linalg.LinAlgError):  # LAPACK is far quicker to show that there is none
        if np.linalg.cholesky(gram).diagonal().min() ** 2 > GRAM_TOL:
            return is_aliased
    for j in range(len(gram)):
        residual = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        is_aliased[j] = not (residual[0] > GRAM_TOL or is_independent[j])
        factor[j:, j] = 0 if is_aliased[j] else residual / np.sqrt(max(residual[0], RANK_TOL))
    return is_aliased


def is_copy(parts: dict[int, float]) -> bool:
    """Whether a column's parts are one other column, perhaps in other units, and the intercept."""
    return len(parts) == 2


def move_to_parts(coefficients: Array, encoding: Encoding, dependencies: Dependencies) -> Array:
    """Coefficients with the same log-odds, in which these aliased columns have no effect."""
    coefficients = coefficients.copy()
    for column, parts in dependencies.items():
        reference = encoding.references[column]
        base = coefficients[reference] if reference >= 0 else 0
        coefficients[list(parts)] += np.outer(list(parts.values()), coefficients[column] - base)
        coefficients[column] = base
    return coefficients


def find_copies(
    rows: Rows, encoding: Encoding, priors: Priors, class_weights: Array
) -> Dependencies:
    """The columns that copy another. A penalty spreads an effect over them, which hides its size.

    The columns of a table that is too wide agree by chance, and do not count as copies.
    """
    candidates = unpenalised_terms(encoding, priors)
    if priors.is_likelihood or has_too_many_terms(candidates.sum(), class_weights):
        return {}
    is_bounded = np.append(np.isfinite(priors.bounds).any(axis=(0, 2)), False)
    return {
        column: parts
        for column, parts in find_dependencies(rows, encoding, candidates).items()
        if is_copy(parts) and not is_bounded[[column, *parts]].any()
    }
