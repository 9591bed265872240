"""The pairs that `interactions` lists: textbook products, or with curves, smooth ones."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from minilearn.engine.budgets import DENSE_PARAMETERS
from minilearn.engine.checks import listing
from minilearn.tables.fitting.pairs.case_control import CaseControl
from minilearn.tables.fitting.pairs.components import Components, smooth_pair
from minilearn.tables.terms import Product, Term
from minilearn.tables.terms.base import INDICATOR_SCALE
from minilearn.tables.terms.category import Groups
from minilearn.tables.terms.curve import Spline
from minilearn.tables.terms.effects import terms_reading
from minilearn.tables.terms.encoding import Encoding

MOST_TERMS = DENSE_PARAMETERS // 2  # of one product, or of all smooth pairs together


def named_columns(interactions: Any, encoding: Encoding) -> list[tuple[int, int]]:
    """The places of each pair's columns. A pair that is named twice counts once."""
    is_list = isinstance(interactions, Collection) and not isinstance(interactions, str)
    if not is_list or not all(isinstance(p, tuple | list) and len(p) == 2 for p in interactions):
        raise ValueError(
            "interactions must be None, 'auto' or a list of pairs of columns, such as "
            f"[('age', 'sex')], not {interactions!r}."
        )
    pairs: dict[frozenset[int], tuple[int, int]] = {}
    for names in interactions:
        first, second = (encoding.find(name, "interactions") for name in names)
        if first == second:
            raise ValueError(
                f"interactions pairs {names[0]!r} with itself. For a bend in one column's effect, "
                "pass curves=True."
            )
        pairs.setdefault(frozenset((first, second)), (first, second))
    if ignored := sorted(set().union(*pairs) - set(encoding.used)):
        raise ValueError(
            f"interactions names {encoding.names[ignored[0]]!r}, which the model ignores "
            f"({encoding.reasons.get(ignored[0], 'constant')}). Leave that pair out."
        )
    return list(pairs.values())


def smooth_pairs(
    encoding: Encoding, sample: CaseControl, pairs: list[tuple[int, int]], outputs: int
) -> list[Term]:
    """Each has the products to which its prior gives most variance, as far as there is room."""
    sides = {i: Components.of(encoding, sample, i) for i in set().union(*pairs)}
    variances = {i: sample.shares @ side.values**2 for i, side in sides.items()}
    count = max(1, MOST_TERMS // outputs // len(pairs))
    return [
        smooth_pair((sides[i], sides[j]), sample.shares, sizes, count, searched=False)
        for i, j in pairs
        if (sizes := np.outer(variances[i], variances[j])).size
    ]


def product(
    encoding: Encoding, sample: CaseControl, columns: tuple[int, int], is_clipped: bool
) -> Product:
    """If `is_clipped`, it is flat beyond each number's range in training."""
    first, second = (len(next(iter(terms_reading(encoding, i))).main_effect()[0]) for i in columns)
    if first * second > MOST_TERMS:
        raise ValueError(
            f"The product of {listing(encoding.names[i] for i in columns)} has {first * second:,} "
            f"terms, and the limit is {MOST_TERMS:,}. Pool levels with max_levels, or pass "
            "curves=True, which keeps every pair small."
        )
    margins, labels, scales = zip(*(_margin(encoding, column, is_clipped) for column in columns))
    u, v = (margin.design(sample.cells) for margin in margins)
    return Product(margins, labels, scales[0] * scales[1], ((u.T * sample.shares) @ v).ravel())


def _margin(encoding: Encoding, column: int, is_clipped: bool) -> tuple[Term, list[str], float]:
    """The column's line or levels, centred, with their labels and the scale of their prior."""
    if category := encoding.categories.get(column):
        others = category.main_effect()[0]
        centred = category.transform[:, others].toarray() - category.means[others]
        labels = [f"={category.levels.names[k]}" for k in others]
        return Groups(column, category.groups, centred), labels, INDICATOR_SCALE
    line = encoding.numbers.line(column)
    bounds, centred = (
        line.knots if is_clipped else line.bounds,
        line.transform.toarray() - line.means,
    )
    return Spline(column, line.knots, bounds, centred), [""], line.prior().scales[0]
