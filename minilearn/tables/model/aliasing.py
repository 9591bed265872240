"""Terms that earlier ones already span, and which no likelihood can tell apart from them."""

from __future__ import annotations

import numpy as np

from minilearn.checks import Array
from minilearn.nn.layers import Linear
from minilearn.nn.losses import MSELoss
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import Objective
from minilearn.objective.penalty import Penalty
from minilearn.tables.encoding import Encoding


def aliased(objective: Objective, encoding: Encoding, candidates: Array) -> Array:
    """Which candidates the intercept and the candidates reported before them span.

    Reference levels are not among them. Past the size of a dense Hessian, none is found.
    """
    order = encoding.reported[candidates[encoding.reported]]
    free = np.isin(np.arange(encoding.size + 1), [*order, encoding.size])
    least_squares = Objective(Linear(encoding.size, 1, rng=0), MSELoss(), objective.rows)
    least_squares.own_penalty = Penalty(np.zeros(len(free)))
    gram = LinearCurvature(least_squares, np.zeros(len(free)), free)
    return gram.aliased(np.append(encoding.size, order))[:-1]
