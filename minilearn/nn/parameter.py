"""`Parameter`: an array that training may change."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.forward import current


class Parameter:
    """A float64 array that training may change. `forward` reads it as `.value`.

    `penalty` multiplies `l2` and `l1` for this parameter: a number, or an array that broadcasts to
    its shape. Left as None it is 0 for a parameter whose name ends in "bias", and otherwise 1.

    >>> Parameter([1, 2]).value
    array([1., 2.])
    """

    __slots__ = ("__dict__", "__weakref__", "array")  # so that __dict__ holds only the settings
    array: Array  # the value outside any forward pass
    shape: tuple[int, ...]

    def __init__(self, value: Any, *, penalty: Any = None, frozen: bool = False) -> None:
        self.value, self.penalty, self.frozen = value, penalty, frozen

    @property
    def value(self) -> Any:
        if (running := current.get()) is None:
            return self.array
        if (value := running.values.get(self)) is not None:
            return value
        if running.refusal and not self.frozen:
            raise TypeError(running.refusal)
        return self.array

    @value.setter
    def value(self, value: Any) -> None:
        if (running := current.get()) and self in running.values:
            raise TypeError(
                "forward assigns to a parameter's value, which only the optimizer may change. "
                "Use a local variable, or change the parameter in a callback."
            )
        self.array = np.array(value, float, order="C")
        self.shape = self.array.shape

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("A Parameter is not an array. Use its .value, as in x @ self.weight.value.")

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}{', frozen=True' if self.frozen else ''})"
