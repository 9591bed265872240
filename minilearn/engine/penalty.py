"""`Penalty`: regularisation and bounds, as a function of the flat vector of parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from minilearn.engine.autodiff import hvp, value_and_grad
from minilearn.engine.checks import Array
from minilearn.engine.layout import Layout
from minilearn.engine.tracing import as_float, getval, opaque


class Differentiable(Protocol):
    """A function of the vector."""

    def value(self, vector: Array) -> float: ...

    def gradient(self, vector: Array) -> Array: ...

    def product(self, vector: Array, directions: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class Penalty:
    """`sum(diagonal * v²) / 2 + sum(l1 * |v|) + function(v)`, for v within `bounds`.

    An entry whose two bounds are equal is held there.
    """

    diagonal: Array
    l1: Array | None = None
    bounds: tuple[Array, Array] | None = None
    function: Differentiable | None = None
    # Each frozen parameter with its factor, l2 and l1. With their part, freezing changes no value.
    frozen: Sequence[tuple[Any, Any, float, float]] = ()

    @cached_property
    def movable(self) -> Array:
        """The entries that their bounds do not hold in place."""
        return np.ones(len(self.diagonal), bool) if self.bounds is None else np.less(*self.bounds)

    @cached_property
    def is_smooth(self) -> bool:
        """Whether no entry that can move will ever meet a kink or a bound."""
        is_bounded = self.bounds is not None and np.isfinite(self.bounds)[:, self.movable].any()
        return self.l1 is None and not is_bounded

    @property
    def is_held(self) -> Array:
        """The entries that the penalty keeps from growing without limit."""
        return (self.diagonal > 0) | ~self.movable | (self.l1 is not None and self.l1 > 0)

    def value(self, vector: Array) -> float:
        value = (self.diagonal * vector * vector).sum() / 2  # np.dot would vary with the threads
        if self.l1 is not None:
            value += (self.l1 * np.abs(vector)).sum()
        if self.function:
            value += self.function.value(vector)
        for parameter, factor, l2, l1 in self.frozen:
            value += _sum_of_penalties(parameter.read(), factor, l2, l1)
        return as_float(value)

    def add_gradient(self, vector: Array, gradient: Array) -> Array:
        """Add the penalty's gradient. At a kink or a bound, give the smallest subgradient."""
        gradient = gradient + self.diagonal * vector
        if self.function:
            gradient = gradient + self.function.gradient(vector)
        if self.l1 is not None:
            at_kink = -gradient.clip(-self.l1, self.l1)
            gradient = gradient + np.where(vector, self.l1 * np.sign(vector), at_kink)
        if self.bounds is not None:
            lower, upper = self.bounds
            is_blocked = np.where(gradient > 0, vector <= lower, vector >= upper)
            gradient = np.where(is_blocked, 0, gradient)
        return gradient

    def product(self, vector: Array, directions: Array) -> Array:
        """The penalty's Hessian times each column of `directions`."""
        product = self.diagonal[:, None] * directions
        return product + self.function.product(vector, directions) if self.function else product

    def clipped(self, vector: Array) -> Array:
        return vector if self.bounds is None else vector.clip(*self.bounds)

    def allows(self, vector: Array) -> bool:
        return self.bounds is None or np.array_equal(vector, self.clipped(vector))

    def is_at_edge(self, vector: Array) -> Array:
        """Which entries are at a kink or a bound, and so can move one way at most."""
        found = np.zeros(len(vector), bool) if self.l1 is None else (vector == 0) & (self.l1 > 0)
        if self.bounds is not None:
            found = found | (vector <= self.bounds[0]) | (vector >= self.bounds[1])
        return found

    def project(self, start: Array, end: Array) -> Array:
        """From `start` towards `end`, each entry stops at a kink or a bound."""
        if self.l1 is not None:
            end = np.where((start * end < 0) & (self.l1 > 0), 0, end)
        return self.clipped(end)

    def proximal_step(self, start: Array, gradient: Array, end: Array) -> Array:
        """As `project`, but an entry leaves a kink only downhill, whatever its momentum."""
        stays = self.is_at_edge(start) & (gradient * (end - start) >= 0)
        return self.project(start, np.where(stays, start, end))


class PenaltyFunction:
    """The user's function of the parameters by name, as a function of the vector."""

    def __init__(self, layout: Layout, function: Callable[[dict[str, Any]], Any]) -> None:
        self.layout, self.function = layout, function

    def _of_arrays(self, arrays: list[Any]) -> Any:
        with self.layout.forward_pass(arrays):
            value = self.function({name: p.value for name, p in self.layout.parameters.items()})
        if np.ndim(getval(value)) or value is None:
            raise ValueError(
                f"penalty returned {getval(value)!r}. It must return one number, such as the "
                "anp.sum of a term for each weight."
            )
        return value

    def value(self, vector: Array) -> float:
        return as_float(self._of_arrays(self.layout.split(vector)))

    def gradient(self, vector: Array) -> Array:
        gradients = value_and_grad(self._of_arrays, arrays := self.layout.split(vector))[1]
        return self.layout.flat(self.layout.by_name(gradients, arrays).values())

    def product(self, vector: Array, directions: Array) -> Array:
        times = hvp(self._of_arrays, self.layout.split(vector))
        return np.column_stack([self.layout.flat(times(column)) for column in directions.T])


def penalty_for(layout: Layout, l2: float, l1: float, function: Any) -> Penalty:
    """The `Penalty` for an objective's arguments. The layout keeps the latest one.

    In place of a function, a solver or a classifier may give the whole `Penalty`.
    """
    if isinstance(function, Penalty):
        return function
    if layout.penalty[0] != (arguments := (l2, l1, function)):
        trainable = layout.trainable.items()
        factors = layout.flat(np.full(p.shape, _factor(name, p), float) for name, p in trainable)
        frozen = [
            (p, _factor(name, p), l2, l1) for name, p in layout.parameters.items() if p.frozen
        ]
        penalty = Penalty(
            diagonal=l2 * factors,
            l1=l1 * factors if l1 else None,
            function=function and PenaltyFunction(layout, function),
            frozen=frozen if l2 or l1 else (),
        )
        layout.penalty = arguments, penalty
    return layout.penalty[1]


def _factor(name: str, parameter: Any) -> Any:
    """What multiplies `l2` and `l1` for this parameter."""
    return float(not name.endswith("bias")) if parameter.penalty is None else parameter.penalty


@opaque
def _sum_of_penalties(array: Array, factor: Any, l2: float, l1: float) -> float:
    """The penalty of one array. `einsum` makes no copy of a large one."""
    factor, axes = np.broadcast_to(factor, array.shape), list(range(array.ndim))
    squares = np.einsum(factor, axes, array, axes, array, axes, [])
    sizes = np.einsum(factor, axes, np.abs(array), axes, []) if l1 else 0
    return float(l2 / 2 * squares + l1 * sizes)
