"""The curvature of any model, from Hessian-vector products."""

from __future__ import annotations

import copy
from functools import cached_property, partial
from typing import Self

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.moments import Moments
from minilearn.engine.rows import Batch
from minilearn.nn.layout import Layout
from minilearn.objective import Objective
from minilearn.solvers.curvature.base import (
    DAMPING,
    MOST_PRODUCTS,
    Curvature,
    check_overflow,
    hessian_product,
    unit_scales,
)
from minilearn.solvers.structure import Centring, InputLayer, layer_inputs, structure_of

USUAL_CURVATURE = 0.2  # of a log loss, before anything has been measured
NEGATIVE = 1e-6  # an eigenvalue below 0 by this share of the largest is more than rounding
LANCZOS_STEPS = 30


def input_scales(objective: Objective, vector: Array) -> tuple[Centring, Array]:
    """The centring of the input layers, and the size of what each parameter then multiplies."""
    layers, centres, scales = structure_of(objective).input_layers, [], np.ones(len(vector))
    of_block = partial(_moments, objective.layout, layers, vector)
    for layer, moments in zip(layers, objective.rows.sum(of_block) if layers else ()):
        if layer.bias is not None:
            centres.append((layer, np.broadcast_to(moments.mean[:, None], layer.weight.shape)))
        scales[layer.weight] = np.hypot(moments.std, moments.mean * (layer.bias is None))[:, None]
    return Centring(centres), scales


def _moments(
    layout: Layout, layers: list[InputLayer], vector: Array, block: Batch
) -> tuple[Moments, ...]:
    return tuple(
        matrix(x).moments(block.weights) for x in layer_inputs(layout, layers, vector, block)[0]
    )


class GeneralCurvature(Curvature):
    """Formed, it counts downward curvature as upward, so that its steps still lead downhill."""

    def __init__(
        self, objective: Objective, vector: Array, free: Array, most_formed: int | None = None
    ) -> None:
        super().__init__(objective, vector, free, most_formed)
        self.centring, self.scales = input_scales(objective, vector)
        self.is_formed = len(vector) <= (MOST_PRODUCTS if most_formed is None else most_formed)
        if self.is_formed:
            directions = self.centring.to_parameters(np.eye(len(vector)))
            self.hessian = self.centring.to_centred(hessian_product(objective, vector, directions))
            check_overflow(self.hessian)
            if not self.centring.centres:  # nothing is known of the units but what it shows
                self.scales = unit_scales(self.hessian.diagonal())

    def restricted(self, free: Array) -> Self:
        other = copy.copy(self)
        other.free = free
        vars(other).pop("_eigen", None)
        return other

    @cached_property
    def _eigen(self) -> tuple[Array, Array]:
        """Eigenvalues, rising, and their directions. Without the matrix, some of each."""
        units = np.where(self.scales > 0, self.scales, 1)[:, None]
        if self.is_formed:
            basis = np.eye(len(units))[:, self.free]
            within = (self.hessian / units / units.T)[np.ix_(self.free, self.free)]
        else:
            basis, within = self._lanczos(units[:, 0])
        values, vectors = np.linalg.eigh(within)
        return values, self.centring.to_parameters(basis @ vectors / units)

    def _lanczos(self, units: Array) -> tuple[Array, Array]:
        """A basis that holds the extreme eigenvectors, nearly, and the Hessian within it."""
        basis, images = np.zeros((2, LANCZOS_STEPS, len(units)))
        fresh = np.random.default_rng(0).normal(size=len(units))
        for i in range(LANCZOS_STEPS):
            for _ in range(2):  # once leaves rounding errors that grow
                fresh = (fresh - basis.T @ (basis @ fresh)) * self.free
                fresh /= np.linalg.norm(fresh) or 1
            image = self.product(self.centring.to_parameters(fresh / units))
            basis[i], images[i] = fresh, self.centring.to_centred(image) / units
            fresh = images[i]
        check_overflow(images)
        return basis.T, basis @ images.T

    def precondition(self, gradient: Array) -> Array:
        if self.is_formed:
            values, vectors = self._eigen
            shift = max(-values.min(initial=0), DAMPING * (np.abs(values).max(initial=0) or 1))
            return vectors @ (gradient @ vectors / (np.abs(values) + shift))
        diagonal = USUAL_CURVATURE * self.scales**2 + self.penalty.diagonal
        diagonal[(diagonal == 0) | ~self.free] = np.inf  # a constant column's weight has no use
        return self.centring.to_parameters(self.centring.to_centred(gradient) / diagonal)

    def negative_direction(self) -> Array | None:
        values, vectors = self._eigen
        return vectors[:, 0] if len(values) and values[0] < -NEGATIVE * values.max() else None
