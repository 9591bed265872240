"""The Curvature interface. Newton's steps, standard errors and the choice of penalty share it."""

from __future__ import annotations

from minilearn.engine.checks import Array
from minilearn.objective import Objective
from minilearn.solvers.curvature.base import Curvature
from minilearn.solvers.curvature.general import GeneralCurvature
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.solvers.structure import is_linear


def curvature_at(
    objective: Objective, vector: Array, free: Array | None = None, most_formed: int | None = None
) -> Curvature:
    """The Hessian at `vector`, with the penalty's, over the `free` entries.

    By default those are all that bounds do not hold in place. No dense matrix is formed for more
    than `most_formed` of them, which by default is as many as it is worth it for.
    """
    kind = LinearCurvature if is_linear(objective) else GeneralCurvature
    return kind(objective, vector, objective.penalty.movable if free is None else free, most_formed)
