"""What a fit hands to the reports that are made from it."""

from __future__ import annotations

from dataclasses import dataclass

from minilearn.engine.checks import Array
from minilearn.objective import Objective
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.tables.fitting.priors.prior import Priors
from minilearn.tables.reading.labels import Contrasts, Labels
from minilearn.tables.terms.encoding import Encoding
from minilearn.training.history import History


@dataclass
class Fit:
    """A finished fit, while its rows are still at hand."""

    encoding: Encoding
    labels: Labels
    contrasts: Contrasts
    weight_kind: str
    objective: Objective  # with the priors as its penalty, and its model at the optimum
    priors: Priors
    curvature: LinearCurvature  # there, or in a large fit a short step before, perhaps on a sample
    history: History
    aliased: Array  # the coefficients that are held at 0, since earlier ones span them
    separating: Array  # and those that would grow for ever
    copies: int = 0  # the rows that were merged into an equal row

    @property
    def coefficients(self) -> Array:
        """A row for each column of the design matrix, and then the biases."""
        return self.objective.vector().reshape(self.encoding.size + 1, -1)
