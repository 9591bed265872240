"""The terms of a model. Each builds its own columns, prior, grid, constraints and SQL."""

from minilearn.tables.terms.base import Term
from minilearn.tables.terms.kinds import Category, Curve, Indicator, Pair, Product

__all__ = ["Category", "Curve", "Indicator", "Pair", "Product", "Term"]
