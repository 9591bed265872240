"""A column's margin in a smooth pair: the principal components, over the rows, of a prior.

That prior is a random walk along a number, and independent for levels and for gaps. Its variance
falls quickly from one component to the next, so a pair needs only the first few products of them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array
from minilearn.tables.fitting.pairs.case_control import CaseControl
from minilearn.tables.terms import Curve, Pair
from minilearn.tables.terms.curve import quantile_knots
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.margin import LevelMargin, Margin, NumberMargin

RAMPS, LEVELS = 32, 32  # of a margin; the rarer levels are pooled
MOST_PRODUCTS = 150  # of one pair
# The components' variances are raised to this power. A random walk alone is too smooth for the
# thresholds in real tables.
ROUGHENING = 0.7
NEGLIGIBLE = 1e-9  # a variance, where the whole prior has 1


class Components(NamedTuple):
    margin: Margin
    values: Array  # of its functions in the sample; their variances add up to 1

    @staticmethod
    def of(encoding: Encoding, sample: CaseControl, column: int) -> Components:
        margin = _indicators(encoding, sample, column)
        basis, root = margin.functions(margin.read(sample.cells)), margin.transform
        means, gram = sample.shares @ basis, (basis.T * sample.shares) @ basis
        if isinstance(margin, NumberMargin) and (present := means[:-1].sum()):
            walk = np.tri(len(margin.knots), k=-1)
            walk -= means[:-1] @ walk / present
            variance = np.sum(gram[:-1, :-1] @ walk * walk) / present
            root[:-1, :-1] = walk / np.sqrt(variance + NEGLIGIBLE)
        root -= means @ root
        root[margin.unknown] *= means[margin.unknown] > 0  # what was never seen is the average
        variances, directions = np.linalg.eigh(root.T @ gram @ root)
        kept = np.flatnonzero(variances > NEGLIGIBLE)[::-1]
        wanted = variances[kept] ** (ROUGHENING if isinstance(margin, NumberMargin) else 1)
        margin.transform = (
            root @ directions[:, kept] * np.sqrt(wanted / wanted.sum() / variances[kept])
        )
        return Components(margin, basis @ margin.transform)


def smooth_pair(
    sides: tuple[Components, Components], shares: Array, sizes: Array, count: int, searched: bool
) -> Pair:
    """With the `count` products that have the largest `sizes`."""
    largest = np.argsort(-sizes, None, "stable")[: min(count, MOST_PRODUCTS)]
    products = np.array(np.unravel_index(largest, sizes.shape))
    means = (sides[0].values.T * shares) @ sides[1].values
    return Pair([side.margin for side in sides], products, means[*products], searched)


def _indicators(encoding: Encoding, sample: CaseControl, column: int) -> Margin:
    """A margin whose functions are still its basis. A number without a curve has one ramp."""
    if category := encoding.categories.get(column):
        ranks = np.argsort(np.argsort(-category.means, kind="stable"))
        groups = np.minimum(ranks + 1, LEVELS, dtype=np.int32)
        return LevelMargin(column, groups, np.eye(groups.max() + 1))
    numbers, j = encoding.numbers, encoding.numbers.places[column]
    low, high = numbers.ranges[:, j]
    knots = np.array([low, high if high > low else low + max(1, abs(low))])
    if any(isinstance(term, Curve) for term in encoding.terms_of((column,))):
        x = sample.cells.number(column).clip(*numbers.bounds[:, j])
        quantiles = quantile_knots(x[~np.isnan(x)], sample.shares[~np.isnan(x)], RAMPS)
        knots = quantiles if len(quantiles) > 1 else knots
    return NumberMargin(column, knots, knots[[0, -1]], np.eye(len(knots) + 1))
