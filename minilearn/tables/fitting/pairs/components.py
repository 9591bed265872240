"""A column's margin in a smooth pair: the principal components, over the rows, of a prior.

That prior is a random walk along a number, and independent for levels and for gaps. Its variance
falls quickly from one component to the next, so a pair needs only the first few products of them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array
from minilearn.tables.fitting.pairs.case_control import CaseControl
from minilearn.tables.terms import Category, Curve, Pair, Term
from minilearn.tables.terms.base import by_column
from minilearn.tables.terms.category import Groups
from minilearn.tables.terms.curve import Spline, quantile_knots
from minilearn.tables.terms.encoding import Encoding

RAMPS, LEVELS = 32, 32  # of a margin; the rarer levels are pooled
MOST_PRODUCTS = 150  # of one pair
# The components' variances are raised to this power. A random walk alone is too smooth for the
# thresholds in real tables.
ROUGHENING = 0.7
NEGLIGIBLE = 1e-9  # a variance, where the whole prior has 1


class Components(NamedTuple):
    """The margin of one column, and its design matrix in the sample."""

    margin: Term
    values: Array  # the variances of its columns add up to 1

    @staticmethod
    def of(encoding: Encoding, sample: CaseControl, column: int) -> Components:
        category = encoding.categories.get(column)
        margin = _level_groups(category) if category else _hat_functions(encoding, sample, column)
        basis = margin.design(sample.cells)
        means, gram = sample.shares @ basis, (basis.T * sample.shares) @ basis
        root = np.eye(len(means))  # the prior covariance of the basis functions is root @ root.T
        if not category and (present := means[:-1].sum()):
            walk = np.tri(len(means) - 1, k=-1)
            walk -= means[:-1] @ walk / present
            variance = np.sum(gram[:-1, :-1] @ walk * walk) / present
            root[:-1, :-1] = walk / np.sqrt(variance + NEGLIGIBLE)
        root -= means @ root
        # Unseen levels have no effect, and neither have missing values if training had none.
        unknown = 0 if category else -1
        root[unknown] *= means[unknown] > 0
        variances, directions = np.linalg.eigh(root.T @ gram @ root)
        kept = np.flatnonzero(variances > NEGLIGIBLE)[::-1]
        wanted = variances[kept] ** (1 if category else ROUGHENING)
        scales = np.sqrt(wanted / wanted.sum() / variances[kept])
        margin.transform = root @ directions[:, kept] * scales
        return Components(margin, basis @ margin.transform)


def smooth_pair(
    sides: tuple[Components, Components], shares: Array, sizes: Array, count: int, searched: bool
) -> Pair:
    """With the `count` products that have the largest `sizes`."""
    largest = np.argsort(-sizes, None, "stable")[: min(count, MOST_PRODUCTS)]
    products = np.array(np.unravel_index(largest, sizes.shape))
    means = (sides[0].values.T * shares) @ sides[1].values
    return Pair([side.margin for side in sides], products, means[*products], searched)


def _level_groups(category: Category) -> Term:
    """An indicator for each of the most frequent levels, and one for all the others."""
    ranks = np.argsort(np.argsort(-category.means, kind="stable"))
    groups = np.minimum(ranks + 1, LEVELS, dtype=np.int32)
    return Groups(category.columns[0], groups, np.eye(groups.max() + 1))


def _hat_functions(encoding: Encoding, sample: CaseControl, column: int) -> Term:
    """Hat functions at a number's quantiles if it has a curve, and otherwise at its two ends."""
    line = encoding.numbers.line(column)
    knots = line.knots
    if column in by_column(encoding.terms, Curve):
        x = sample.cells.number(column).clip(*line.bounds)
        quantiles = quantile_knots(x, sample.shares, RAMPS)
        knots = quantiles if len(quantiles) > 1 else knots
    return Spline(column, knots, knots[[0, -1]], np.eye(len(knots) + 1))
