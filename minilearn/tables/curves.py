"""Where the ramps of each number column go."""

from __future__ import annotations

import numpy as np

from minilearn.arrays import Array
from minilearn.tables.encoding import Curve

RAMPS, FEWEST_RAMPS = 20, 4
MOST_PARAMETERS = 2000  # their Hessian takes 32 MB


def learn_curves(
    values: Array, weights: Array, mean: Array, other_terms: int, classes: int
) -> dict[int, Curve]:
    """Knots at the weighted quantiles of a sample, for each column with three values or more."""
    distinct = {j: np.unique(x[~np.isnan(x)]) for j, x in enumerate(values.T)}
    sizes = {j: len(own) - 1 for j, own in distinct.items() if len(own) > 2}
    room = MOST_PARAMETERS // (classes if classes > 2 else 1) - other_terms - 1
    for ramps in range(RAMPS, FEWEST_RAMPS - 1, -1):
        if not sizes or sum(min(ramps, size) for size in sizes.values()) <= room:
            break
    else:
        raise ValueError(
            f"Curves for {len(sizes):,} number columns and {classes} classes need more than "
            f"{MOST_PARAMETERS:,} parameters, the limit. Use fewer columns, or curves=False."
        )
    curves = {}
    for j, size in sizes.items():
        x, present = values[:, j], ~np.isnan(values[:, j])
        knots = distinct[j] if size <= ramps else _knots(x[present], weights[present], ramps)
        curve = curves[j] = Curve(knots, np.zeros(0))
        curve.means = curve.ramps(np.where(present, x, mean[j])) @ weights / weights.sum()
    return curves


def _knots(x: Array, weights: Array, ramps: int) -> Array:
    """No value counts for more than one ramp's share, or a spike at 0 would take most knots."""
    distinct, inverse = np.unique(x, return_inverse=True)
    mass = np.bincount(inverse, weights)
    for _ in range(10):
        mass = np.minimum(mass, mass.sum() / ramps)
    middle = np.cumsum(mass) - mass / 2
    targets = np.linspace(middle[0], middle[-1], ramps + 1)
    return np.unique(
        distinct[np.rint(np.interp(targets, middle, range(len(mass))) + 1e-9).astype(int)]
    )
