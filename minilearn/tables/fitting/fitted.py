"""What a fit hands to the reports that are made from it."""

from __future__ import annotations

from dataclasses import dataclass

from minilearn.engine import Array
from minilearn.history import History
from minilearn.objective import Objective
from minilearn.solvers import Plan
from minilearn.tables.fitting.priors.prior import Priors
from minilearn.tables.reading.labels import Contrasts, Labels
from minilearn.tables.terms.encoding import Encoding


@dataclass
class Fit:
    """A finished fit, together with its rows."""

    encoding: Encoding
    labels: Labels
    contrasts: Contrasts
    weight_kind: str
    copies: int  # the number of rows that were merged into an equal row
    objective: Objective  # with the priors as its penalty, and its model at the optimum
    coefficients: Array  # a row for each column of the design matrix, and one for the biases
    last_point: Array  # coefficients near those, at which `objective` remembers its gradient
    plan: Plan
    priors: Priors
    history: History
