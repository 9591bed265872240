"""The Penalty interface: regularisation and bounds, as a function of the parameter vector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from autograd.tracer import getval

from minilearn.engine.autodiff import hvp, value_and_grad
from minilearn.engine.checks import Array
from minilearn.nn.layout import Layout, penalty_factors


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
        """The entries that it keeps from growing for ever."""
        return (self.diagonal > 0) | ~self.movable | (self.l1 is not None and self.l1 > 0)

    def value(self, vector: Array) -> float:
        value = (self.diagonal * vector * vector).sum() / 2  # BLAS's sum varies by threads
        if self.l1 is not None:
            value += (self.l1 * np.abs(vector)).sum()
        return float(value + self.function.value(vector) if self.function else value)

    def add_gradient(self, vector: Array, gradient: Array) -> Array:
        """The loss's gradient plus the penalty's. At a kink or a bound, the least subgradient."""
        gradient = gradient + self.diagonal * vector
        if self.function:
            gradient += self.function.gradient(vector)
        if self.l1 is not None:
            at_kink = -gradient.clip(-self.l1, self.l1)
            gradient += np.where(vector, self.l1 * np.sign(vector), at_kink)
        if self.bounds is not None:
            lower, upper = self.bounds
            gradient[np.where(gradient > 0, vector <= lower, vector >= upper)] = 0
        return gradient

    def product(self, vector: Array, directions: Array) -> Array:
        """Its Hessian times each column of `directions`."""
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
            found |= (vector <= self.bounds[0]) | (vector >= self.bounds[1])
        return found

    def project(self, start: Array, end: Array) -> Array:
        """From `start` towards `end`, each entry stops at a kink or a bound."""
        if self.l1 is not None:
            end = np.where((start * end < 0) & (self.l1 > 0), 0, end)
        return self.clipped(end)

    def proximal_step(self, start: Array, gradient: Array, end: Array) -> Array:
        """The same, where an entry leaves its kink only downhill, whatever its momentum."""
        stays = self.is_at_edge(start) & (gradient * (end - start) >= 0)
        return self.project(start, np.where(stays, start, end))


class PenaltyFunction:
    """The user's function of the parameters by name, as a function of the vector."""

    def __init__(self, layout: Layout, function: Callable[[dict[str, Any]], Any]) -> None:
        self.layout, self.function = layout, function

    def _of_arrays(self, arrays: list[Any]) -> Any:
        with self.layout.forward_pass(arrays):
            value = self.function({name: p.value for name, p in self.layout.all.items()})
        if np.ndim(getval(value)) or value is None:
            raise ValueError(
                f"penalty returned {getval(value)!r}. It must return one number, such as the "
                "anp.sum of a term for each weight."
            )
        return value

    def value(self, vector: Array) -> float:
        return float(self._of_arrays(self.layout.split(vector)))

    def gradient(self, vector: Array) -> Array:
        return self.layout.join(value_and_grad(self._of_arrays, self.layout.split(vector))[1])

    def product(self, vector: Array, directions: Array) -> Array:
        times = hvp(self._of_arrays, self.layout.split(vector))
        return np.column_stack([self.layout.join(times(column)) for column in directions.T])


def penalty_for(layout: Layout, l2: float, l1: float, function: Any) -> Penalty:
    """That of `Objective`'s arguments."""
    if layout.facts.get("penalty", [None])[0] != (key := (l2, l1, function)):
        factors, own = layout.penalty_factors, function and PenaltyFunction(layout, function)
        layout.facts["penalty"] = (
            key,
            Penalty(l2 * factors, l1 * factors if l1 else None, None, own),
        )
    return layout.facts["penalty"][1]


def frozen_penalty(layout: Layout, l2: float, l1: float) -> float:
    """The frozen weights' part: a constant, with which freezing changes no value."""
    if len(layout.all) == len(layout.trainable):
        return 0.0
    frozen = [(penalty_factors(name, p), p.array) for name, p in layout.all.items() if p.frozen]
    return sum(float(np.sum(f * (l2 / 2 * a * a + l1 * np.abs(a)))) for f, a in frozen)
