"""The Term interface: each kind builds its own columns, prior, effect and saved form."""

from minilearn.tables.terms.base import Term
from minilearn.tables.terms.category import Category
from minilearn.tables.terms.curve import Curve
from minilearn.tables.terms.indicator import Indicator

KINDS: dict[str, type[Term]] = {kind.kind: kind for kind in (Category, Curve, Indicator)}
