"""What any Hessian can do with products alone. All second derivatives come from autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from minilearn.engine.autodiff import hvp
from minilearn.engine.checks import Array, NotFiniteError
from minilearn.engine.rows import Batch
from minilearn.objective import BatchLoss, Objective

DAMPING = 1e-12  # relative to the diagonal: it lets redundant columns through, and little else
MOST_PRODUCTS = 250  # that are spent on one solve, or on forming a Hessian column by column


class Curvature:
    """The Hessian H of an objective at a vector. Entries that are not `free` count as constants."""

    is_formed = False  # `precondition` is the inverse of H, and not just near it
    is_singular = False  # it is so only up to DAMPING, which decides in some direction

    def __init__(
        self, objective: Objective, vector: Array, free: Array, most_formed: int | None = None
    ) -> None:
        self.objective, self.vector, self.free = objective, vector, free
        self.penalty, self.most_formed = objective.penalty, most_formed

    def precondition(self, gradient: Array) -> Array:
        """The inverse of H times `gradient`, as nearly as it is known without a pass."""
        raise NotImplementedError

    def restricted(self, free: Array) -> Self:
        """The same Hessian over other entries."""
        raise NotImplementedError

    def negative_direction(self) -> Array | None:
        """One along which the objective curves downwards, if there is any."""
        return None

    def product(self, directions: Array) -> Array:
        """H times a vector, or times each column of a matrix, in one pass over the rows."""
        columns = directions.reshape(len(directions), -1) * self.free[:, None]
        product = self._loss_product(columns) / self.objective.rows.total
        product += self.penalty.product(self.vector, columns)
        return (product * self.free[:, None]).reshape(directions.shape)

    def _loss_product(self, directions: Array) -> Array:
        return _summed_product(self.objective, self.vector, directions)

    def solve(self, gradient: Array, accuracy: float = 1e-6) -> Array:
        """The inverse of H times `gradient`. Without a matrix, to that relative accuracy."""
        if self.is_formed:
            return self.precondition(gradient)
        return conjugate_gradients(self.product, self.precondition, gradient, accuracy)


def hessian_product(objective: Objective, vector: Array, directions: Array) -> Array:
    """The Hessian of any objective times each column of `directions`."""
    summed = _summed_product(objective, vector, directions)
    return summed / objective.rows.total + objective.penalty.product(vector, directions)


def _summed_product(objective: Objective, vector: Array, directions: Array) -> Array:
    return objective.rows.sum(partial(_block_product, objective.batch_loss, vector, directions))


def _block_product(batch_loss: BatchLoss, vector: Array, directions: Array, block: Batch) -> Array:
    layout = batch_loss.layout
    times = hvp(partial(batch_loss, block), layout.split(vector))
    return np.column_stack([layout.join(times(direction)) for direction in directions.T])


def conjugate_gradients(
    product: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    target: Array,
    accuracy: float,
    negligible: float = 0,
) -> Array:
    """Solve `H x = target`, until the residual shrinks to `accuracy` or its square is negligible.

    Unlike SciPy's, it stops at negative curvature, with a result that still leads downhill.
    """
    solution, residual = np.zeros_like(target), target
    direction = precondition(residual)
    size = first_size = residual @ direction
    if size <= negligible:
        return direction
    for iteration in range(MOST_PRODUCTS):
        image = product(direction)
        if not (curvature := direction @ image) > 0:
            return solution if iteration else direction
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * image
        improved = precondition(residual)
        size, last_size = residual @ improved, size
        if size <= max(accuracy**2 * first_size, negligible):
            break
        direction = improved + size / last_size * direction
    return solution


def check_overflow(hessian: Array) -> None:
    if not np.isfinite(hessian).all():
        raise NotFiniteError("The curvature overflows.")


def unit_scales(diagonal: Array) -> Array:
    """What each variable is divided by to make the diagonal 1, and so free of units."""
    diagonal = np.abs(diagonal)
    return np.sqrt(np.where(diagonal > np.finfo(float).tiny / DAMPING, diagonal, 1))
