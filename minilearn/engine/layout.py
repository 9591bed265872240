"""The parts of a model by name, and its trainable parameters as one flat vector."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import partial
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, is_built_in
from minilearn.engine.forward import (
    EVALUATION,
    NOT_IN_THE_MODEL,
    TRAINING,
    ForwardPass,
    Mode,
    Variable,
    current,
    draw_seed,
)
from minilearn.engine.primitives import as_dtype
from minilearn.engine.tracing import named, recording
from minilearn.engine.watch import Watch


class Tree:
    """The base of `Module`: an object whose attributes hold other trees and variables."""

    __slots__ = ("__dict__", "__weakref__", "_layout")  # a slot is neither watched nor copied

    def children(self) -> Iterable[tuple[str, Any]]:
        """The attributes that may hold layers and parameters, by name."""
        return vars(self).items()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        found = (item for name, child in self.children() for item in _walk(name, child, (self,)))
        lines = [f"  {name}: {item!r}".replace("\n", "\n  ") for name, item in found]
        return type(self).__name__ + ("(\n" + "\n".join(lines) + "\n)" if lines else "()")


def layout_of(model: Any) -> Layout:
    """The layout of the model as it is now. It is made again only after the model has changed."""
    layout = getattr(model, "_layout", None)
    if layout is None or not layout.watch.is_unchanged():
        object.__setattr__(model, "_layout", layout := Layout(model))
    return layout


class Layout:
    """A model's modules and parameters by dotted name, and each one's slice of the vector."""

    def __init__(self, model: Any) -> None:
        self.model, self.watch = model, Watch()
        self.parts = dict(_walk("", model, (), self.watch))  # tied parts under each of their names
        self.modules: dict[str, Any] = {n: m for n, m in self.parts.items() if isinstance(m, Tree)}
        first_names: dict[Any, str] = {}
        for name, part in self.parts.items():
            if isinstance(part, Variable):
                first_names.setdefault(part, name)
        self.parameters = {name: parameter for parameter, name in first_names.items()}
        self.trainable = {name: p for name, p in self.parameters.items() if not p.frozen}
        self.ids = {id(part) for part in self.parts.values()}
        random_layers = {id(module): module for module in self.modules.values() if module.is_random}
        self.random_layers = list(random_layers.values())
        self.is_built_in = all(map(is_built_in, self.modules.values()))
        arrays = [parameter.stored for parameter in self.parameters.values()]
        self.dtype = np.result_type(*{array.dtype for array in arrays} or [float])
        self.shapes = [parameter.shape for parameter in self.trainable.values()]
        ends = list(accumulate((p.stored.size for p in self.trainable.values()), initial=0))
        self.slices = [slice(start, stop) for start, stop in pairwise(ends)]
        self.size = ends[-1]
        self.penalty: tuple[Any, Any] = None, None  # `penalty_for` keeps its last result here
        for parameter in self.parameters.values():
            if np.ndim(parameter.penalty):
                self.watch.add_array(parameter.penalty)

    def values(self) -> list[Any]:
        """The array of each trainable parameter."""
        values = [parameter.read() for parameter in self.trainable.values()]
        return list(map(named, values, self.trainable)) if recording.get() else values

    def read(self) -> Array:
        return self.flat(self.values())

    def write(self, vector: Array) -> None:
        for parameter, array in zip(self.trainable.values(), self.split(vector)):
            parameter.store(as_dtype(array, parameter.dtype))

    def split(self, vector: Array) -> list[Array]:
        return [vector[span].reshape(shape) for span, shape in zip(self.slices, self.shapes)]

    def named(self, vector: Array) -> dict[str, Array]:
        return dict(zip(self.trainable, self.split(vector)))

    def by_name(self, gradients: Iterable[Any], values: Iterable[Any]) -> dict[str, Array]:
        """autograd's gradients for these values, under the parameters' names and in their type."""
        found = {}
        for name, gradient, value in zip(self.trainable, gradients, values):
            if gradient.shape != value.shape:
                raise ValueError(
                    f"{name} has shape {value.shape}, but its gradient has shape {gradient.shape}: "
                    "a derivative rule does not undo broadcasting. That of anp.where is one such: "
                    "broadcast its branches first, as in b + 0 * x."
                )
            found[name] = named(as_dtype(gradient, value.dtype), "d " + name)
        return found

    def flat(self, arrays: Iterable[Array]) -> Array:
        """The arrays end to end, in float64."""
        return np.concatenate(list(arrays), axis=None, dtype=float) if self.size else np.zeros(0)

    def training_mode(self) -> Mode:
        """The mode of a new step. Each random layer draws one seed for all the step's passes."""
        if not self.random_layers:
            return TRAINING
        return Mode(True, tuple(draw_seed(layer.rng) for layer in self.random_layers))

    def fixed_training_mode(self) -> Mode:
        """The mode for trials and checks. It is always the same, and uses up no generator."""
        return Mode(True, (np.int64(0),) * len(self.random_layers))

    def forward_pass(
        self, values: Sequence[Any], mode: Mode = EVALUATION, first_row: int = 0
    ) -> ForwardPass:
        """A pass over a checked block of rows, with these values of the trainable parameters."""
        running = ForwardPass(self, dict(zip(self.trainable.values(), values)), mode, first_row)
        running.refusal, running.is_inside_forward = NOT_IN_THE_MODEL, True
        return running

    def gradient_pass(self, values: Sequence[Any]) -> ForwardPass:
        """A pass in which the trainable parameters have the values that autograd follows.

        Inside another pass of this model it belongs to the same step, and otherwise to a new one.
        """
        outer, given = current.get(), dict(zip(self.trainable.values(), values))
        if outer is None:
            return ForwardPass(self, given, self.training_mode())
        if outer.layout is self:
            return outer.but(values={**outer.values, **given})
        return ForwardPass(self, {**outer.values, **given}, self.training_mode())

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.model,)


def _walk(
    name: str, item: Any, above: tuple[Any, ...], watch: Watch | None = None
) -> Iterator[tuple[str, Any]]:
    """The trees and variables in an item, by dotted name. `above` holds the item's parents.

    With a watch, the walk also goes inside the trees, and watches each container that it meets.
    """
    if isinstance(item, str | int | float | None) or any(item is parent for parent in above):
        return
    inside: Any = ()
    if isinstance(item, Tree | Variable):
        yield name, item
        if watch:
            watch.add_container(vars(item))
            inside = item.children() if isinstance(item, Tree) else ()
    elif isinstance(item, list | tuple | dict):
        inside = item.items() if isinstance(item, dict) else enumerate(item)
        if watch and not isinstance(item, tuple):
            watch.add_container(item)
    else:
        _refuse_hidden(name, item, above)
    for key, child in inside:
        yield from _walk(f"{name}.{key}" if name else str(key), child, (*above, item), watch)


def _refuse_hidden(name: str, item: Any, above: tuple[Any, ...]) -> None:
    """A layer that the walk cannot follow would be neither trained nor saved."""
    held = [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]
    held += [item.func, *item.args] if isinstance(item, partial) else [getattr(item, "__self__", 0)]
    if isinstance(item, Set | deque) or (isinstance(item, np.ndarray) and item.dtype == object):
        held += list(item)
    if not isinstance(item, type | ModuleType):  # a plain object may refer back to its owner
        values = getattr(item, "__dict__", {}).values()
        held += [value for value in values if not any(value is parent for parent in above)]
    if any(isinstance(reference, Tree | Variable) for reference in held):
        raise TypeError(
            f"The attribute {name!r} hides a layer or a parameter inside a {type(item).__name__}, "
            "where training cannot reach it. Keep it in a Module, list or dict, or use a method."
        )
