"""Ways to multiply by the inverse of the Hessian, exactly or nearly."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilearn.arrays import Array, NotFiniteError
from minilearn.objective.curvature import hessian_times, linear_hessian
from minilearn.objective.features import Features, Units
from minilearn.objective.objective import Objective

Operator = Callable[[Array], Array]
Pairs = list[tuple[Array, Array]]  # steps, each with the change of gradient that it caused

DAMPING = 1e-12  # relative to the diagonal: it lets redundant columns through, and little else


def _check_overflow(curvature: Array) -> None:
    if not np.isfinite(curvature).all():
        raise NotFiniteError("The curvature overflows.")


def inverse_root(hessian: Array, damping: float = DAMPING) -> Array:
    """R such that `R R^T` inverts a positive semidefinite matrix, whatever its columns' units."""
    from scipy.linalg import lapack

    _check_overflow(hessian)
    scale = np.sqrt(np.abs(hessian.diagonal()))
    scale[scale < 1e-150] = 1
    scaled = hessian / scale / scale[:, None]
    scaled.flat[:: len(scale) + 1] += damping
    factor, failed = lapack.dpotrf(scaled.T)
    if failed:  # not convex here: treat downward curvature as upward, to go on downhill
        values, vectors = np.linalg.eigh(scaled)
        return np.ascontiguousarray(vectors / np.sqrt(np.abs(values) + damping) / scale[:, None])
    return np.ascontiguousarray(lapack.dtrtri(factor, overwrite_c=True)[0] / scale[:, None])


def linear_root(
    objective: Objective, features: Features, vector: Array, caution: float = 0
) -> Array:
    """The same for a linear model's Hessian. Far-off columns are centred, to keep their digits."""
    units = features.far_off_units
    centre = units.centres[0][1] if units else None
    root = inverse_root(linear_hessian(objective, features, vector, centre, caution))
    return units.to_parameters(root) if units else root


def general_root(objective: Objective, units: Units, vector: Array) -> tuple[Array, Array | None]:
    """The same for any model, and a direction of downward curvature if there is one."""
    directions = units.to_parameters(np.eye(len(vector)))
    hessian = units.to_centred(hessian_times(objective, vector, directions))
    _check_overflow(hessian)
    scale = np.where(units.spread > 0, units.spread, 1)
    if not units.centres:  # nothing is known of the units but what the Hessian shows
        scale = np.sqrt(np.abs(hessian.diagonal()))
        scale[scale < 1e-150] = 1
    values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    vectors = units.to_parameters(vectors / scale[:, None])
    largest = np.abs(values).max() or 1
    downward = vectors[:, 0] if values[0] < -1e-6 * largest else None
    return vectors / np.sqrt(np.abs(values) + max(-values[0], DAMPING * largest)), downward


def downward_direction(objective: Objective, units: Units, vector: Array) -> Array | None:
    """A direction of downward curvature, if 30 steps of Lanczos's method find one."""
    scale = np.where(units.spread > 0, units.spread, 1)
    basis, images = np.zeros((2, 30, len(vector)))
    fresh = np.random.default_rng(0).normal(size=len(vector))
    for i in range(len(basis)):
        for _ in range(2):  # once leaves rounding errors that grow
            fresh = fresh - basis.T @ (basis @ fresh)
            fresh /= np.linalg.norm(fresh) or 1
        image = hessian_times(objective, vector, units.to_parameters(fresh / scale)[:, None])
        basis[i], images[i] = fresh, units.to_centred(image[:, 0]) / scale
        fresh = images[i]
    _check_overflow(images)
    values, vectors = np.linalg.eigh(basis @ images.T)
    is_downward = values[0] < -1e-6 * np.abs(values).max()
    return units.to_parameters(vectors[:, 0] @ basis / scale) if is_downward else None


def diagonal_inverse(objective: Objective, units: Units) -> Operator:
    """A guess from the columns' means and spreads alone, at a loss whose curvature is 0.2."""
    diagonal = 0.2 * units.spread**2 + objective.l2 * objective.layout.penalty
    diagonal[diagonal == 0] = np.inf  # the weight of a constant column has no use
    return lambda gradient: units.to_parameters(units.to_centred(gradient) / diagonal)


def with_pairs(base: Operator, pairs: Pairs, gradient: Array, rescale: bool) -> Array:
    """`base(gradient)` after a BFGS update for each pair, by the two-loop recursion."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    result = base(gradient)
    if rescale and pairs:
        step, change = pairs[-1]
        result *= step @ change / (change @ base(change))
    for (step, change), share in zip(pairs, reversed(shares)):
        result += (share - change @ result / (step @ change)) * step
    return result


def conjugate_gradients(
    objective: Objective,
    vector: Array,
    target: Array,
    guess: Operator,
    accuracy: float,
    enough: float = 0,
) -> Array:
    """Solve `H x = target` with Hessian-vector products, given a `guess` at the inverse.

    It stops when the residual has shrunk to `accuracy`, or its square to `enough`.
    """
    solution, residual = np.zeros_like(target), target
    direction = guess(residual)
    size = first_size = residual @ direction
    if size <= enough:
        return direction
    for iteration in range(250):
        image = hessian_times(objective, vector, direction[:, None])[:, 0]
        if not (curvature := direction @ image) > 0:
            return solution if iteration else direction
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * image
        improved = guess(residual)
        size, last_size = residual @ improved, size
        if size <= max(accuracy**2 * first_size, enough):
            break
        direction = improved + size / last_size * direction
    return solution
