"""The terms of a model. Each builds its own columns, prior, grid, constraints and SQL."""

from minilearn.tables.terms.base import Term
from minilearn.tables.terms.category import Category
from minilearn.tables.terms.curve import Curve
from minilearn.tables.terms.indicator import Indicator
from minilearn.tables.terms.pair import Pair, Product

KINDS: dict[str, type[Term]] = {
    kind.kind: kind for kind in (Category, Curve, Indicator, Pair, Product)
}
