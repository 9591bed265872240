"""The Curvature interface. Newton's steps, standard errors and the choice of penalty share it."""

from __future__ import annotations

from functools import partial

import numpy as np

from minilearn.checks import Array
from minilearn.data.rows import Batch
from minilearn.objective.cache import hessian_place
from minilearn.objective.curvature.base import Curvature
from minilearn.objective.curvature.general import GeneralCurvature
from minilearn.objective.curvature.linear import LinearCurvature
from minilearn.objective.objective import BatchLoss, Objective
from minilearn.objective.sampling import has_cheap_hessian
from minilearn.objective.structure import is_linear

NEAR = 0.5  # in the logits: within it, no row's curvature changes by a factor of 2


def curvature_at(
    objective: Objective, vector: Array, free: Array | None = None, most_formed: int | None = None
) -> Curvature:
    """The Hessian at `vector`, with the penalty's, over the `free` entries.

    By default those are all that bounds do not hold in place. No dense matrix is formed for more
    than `most_formed` of them, which by default is as many as it is worth it for.
    """
    kind = LinearCurvature if is_linear(objective) else GeneralCurvature
    return kind(objective, vector, objective.penalty.movable if free is None else free, most_formed)


def place_near(objective: Objective, vector: Array) -> Array:
    """Where to ask for a Hessian that need not be exact: that of the latest, if it is near."""
    if (place := hessian_place(objective)) is None or has_cheap_hessian(objective):
        return vector
    of_block = partial(_far_rows, objective.batch_loss, place, vector)
    return vector if np.array_equal(place, vector) or objective.rows.sum(of_block) else place


def _far_rows(batch_loss: BatchLoss, place: Array, vector: Array, block: Batch) -> int:
    before, after = (batch_loss.output(block, batch_loss.layout.split(v)) for v in (place, vector))
    return int(np.sum(np.abs(after.values - before.values) > NEAR))
