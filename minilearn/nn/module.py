"""`Parameter` and `Module`: a tree of named arrays with a forward pass."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from autograd.tracer import isbox

from minilearn import arrays
from minilearn.arrays import Array, NotFiniteError, listing
from minilearn.partitions import map_rows


class Watched:
    """Counts assignments, so that an objective can tell when what it remembers may be stale."""

    edits: ClassVar[list[int]] = [0]

    def __setattr__(self, name: str, value: Any) -> None:
        Watched.edits[0] += 1
        super().__setattr__(name, value)


class Parameter(Watched):
    """A float64 array that training may change. `forward` reads it as `.value`.

    `penalty` multiplies `l2` for this parameter: a number, or an array that broadcasts to its
    shape. Left as None it is 0 for a parameter whose name ends in "bias", and otherwise 1.
    """

    value: Any

    def __init__(self, value: Any, *, penalty: Any = None, frozen: bool = False) -> None:
        self.value = value
        self.penalty = penalty
        self.frozen = frozen

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.array(value, float, order="C") if name == "value" else value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("A Parameter is not an array. Use its .value, as in x @ self.weight.value.")

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}{', frozen=True' if self.frozen else ''})"


class Call(NamedTuple):
    """What a layer took and gave during one forward pass."""

    layer: Any
    input: Any
    output: Any


# The calls of the forward pass under way in this thread, or None outside one.
calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


def recorded(function: Callable[[Any], Any], x: Any) -> tuple[Any, list[Call]]:
    """`function(x)` as one forward pass, and the calls that its layers noted."""
    noted: list[Call] = []
    token = calls.set(noted)
    try:
        return function(x), noted
    except (TypeError, ValueError, AttributeError) as error:
        if "read-only" in str(error):
            error.add_note("forward must not change its input. Write x = x / 2, not x /= 2.")
        elif "ArrayBox" in str(error) or "array element with a sequence" in str(error):
            error.add_note("In forward, use autograd.numpy for numpy, and assign into no array.")
        raise
    finally:
        calls.reset(token)


class Module(Watched):
    """Subclass this, keep layers and `Parameter`s as attributes, and define `forward`.

    They may also sit in lists, tuples and dicts. Using one in two places ties it.
    """

    columns: list[Any] | None = None  # the names of the frame that it was trained on
    buffers: ClassVar[tuple[str, ...]] = ()  # array attributes that are saved but not trained
    link: ClassVar[str | None] = None  # the function by which this layer makes probabilities

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and "logits" not in vars(cls):
            cls.logits = Module.logits  # type: ignore[method-assign]  # a parent's shortcut is void

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"{name} is a Parameter. To give it new numbers, set {name}.value.")
        super().__setattr__(name, value)

    def forward(self, x: Any) -> Any:
        """Map `(n, features)` to `(n, outputs)`, each row by itself, with `autograd.numpy`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def logits(self, x: Any) -> tuple[Any, str | None]:
        """The input of a final Sigmoid or Softmax, and which it is; else the output, and None."""
        output = self.forward(x)
        for call in reversed(calls.get() or ()):
            if call.output is output and call.layer.link:
                return call.input, call.layer.link
        return output, None

    def note(self, x: Any, output: Any) -> Any:
        """Let the objective see this call, and return the output."""
        if (noted := calls.get()) is not None:
            noted.append(Call(self, x, output))
        return output

    @property
    def input_width(self) -> int | None:
        """The number of columns that it takes, where that is known."""
        return None if self.columns is None else len(self.columns)

    def columns_for(self, X: Any) -> list[Any] | None:
        """The order in which to read a frame: this module's, or that of a trained one inside it."""
        if self.columns is not None or (names := arrays.column_names(X)) is None:
            return self.columns
        inner = (getattr(item, "columns", None) for _, item in self.walk())
        return next((own for own in inner if own and set(own) == set(names)), names)

    def __call__(self, X: Any) -> Any:
        """Predict. Inside another module's `forward`, this is just `forward`."""
        if calls.get() is not None or isbox(X):
            return self.forward(X)
        if arrays.is_dask(X):
            return map_rows(self, X)
        if arrays.is_pandas(X) and X.ndim == 1 and self.columns and self.columns[0] in X.index:
            X = X.to_frame().T if self.input_width != 1 else X  # one row of a frame
        x = arrays.as_matrix(X, names := self.columns_for(X))
        if x.ndim == 1 and self.input_width:
            x = x[:, None] if self.input_width == 1 else x[None, :]
        outputs = []
        for rows in arrays.block_slices(x) if x.ndim == 2 else [None]:
            block = x.astype(float) if rows is None else arrays.block(x, rows)
            arrays.check_finite(block, "X", rows.start if rows else 0, names)
            outputs.append(recorded(self.forward, block)[0])
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def children(self) -> Iterator[tuple[str, Any]]:
        """The attributes that may hold layers and parameters, by name."""
        return iter(vars(self).items())

    def walk(self) -> Iterator[tuple[str, Module | Parameter]]:
        """Every module and parameter below this one by dotted name, tied ones under each name."""
        for name, child in self.children():
            yield from _walk(name, child, (self,))

    def named_parameters(self) -> dict[str, Parameter]:
        """The live `Parameter` objects. A tied one appears once, under its first name."""
        first: dict[Parameter, str] = {}
        for name, item in self.walk():
            if isinstance(item, Parameter):
                first.setdefault(item, name)
        return {name: parameter for parameter, name in first.items()}

    def parameters(self) -> dict[str, Array]:
        """Copies of the arrays, by dotted name."""
        return {name: p.value.copy() for name, p in self.named_parameters().items()}

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Replace some or all of the arrays. After an error, none has changed."""
        own = self.named_parameters()
        if unknown := [name for name in values if name not in own]:
            raise ValueError(f"No parameter is named {listing(unknown)}. Use {listing(own, 30)}.")
        new = {name: arrays.as_numbers(value, name) for name, value in values.items()}
        for name, value in new.items():
            if value.shape != own[name].shape:
                raise ValueError(f"{name} needs shape {own[name].shape}, not {value.shape}.")
            if not np.isfinite(value).all():
                raise NotFiniteError(f"The new value of {name} holds NaN or infinity.")
        for name, value in new.items():
            own[name].value = value

    def freeze(self, *names: str) -> Self:
        """Keep these parameters or layers, or with no names all, out of training."""
        return self._set_frozen(names, True)

    def unfreeze(self, *names: str) -> Self:
        """Undo `freeze`."""
        return self._set_frozen(names, False)

    def _set_frozen(self, names: tuple[str, ...], frozen: bool) -> Self:
        own = {name: item for name, item in self.walk() if isinstance(item, Parameter)}
        chosen = [] if names else list(own)
        for name in names:
            if not (below := [key for key in own if f"{key}.".startswith(f"{name}.")]):
                raise ValueError(f"No parameter is at or below {name!r}. Use {listing(own, 30)}.")
            chosen += below
        for name in chosen:
            own[name].frozen = frozen
        return self

    def __repr__(self) -> str:
        lines = [
            f"  {name}: {item!r}".replace("\n", "\n  ")
            for name, child in self.children()
            for name, item in _walk(name, child, (self,), into_modules=False)
        ]
        return type(self).__name__ + ("(\n" + "\n".join(lines) + "\n)" if lines else "()")


def _walk(
    name: str, item: Any, above: tuple[Any, ...], into_modules: bool = True
) -> Iterator[tuple[str, Any]]:
    if any(item is parent for parent in above):
        return
    inside: Any = ()
    if isinstance(item, Module | Parameter):
        yield name, item
        if isinstance(item, Module) and into_modules:
            inside = item.children()
    elif isinstance(item, list | tuple):
        inside = enumerate(item)
    elif isinstance(item, dict):
        inside = item.items()
    elif item is not None:
        _refuse_hidden(name, item, above)
    for key, child in inside:
        yield from _walk(f"{name}.{key}", child, (*above, item), into_modules)


def _refuse_hidden(name: str, item: Any, above: tuple[Any, ...]) -> None:
    """Training works on a copy of the tree, so a reference that it cannot follow goes stale."""
    held = [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]
    held += [item.func, *item.args] if isinstance(item, partial) else [getattr(item, "__self__", 0)]
    if isinstance(item, Set | deque) or (isinstance(item, np.ndarray) and item.dtype == object):
        held += list(item)
    if not isinstance(item, type | ModuleType):  # a plain object may refer back to its owner
        values = getattr(item, "__dict__", {}).values()
        held += [value for value in values if not any(value is parent for parent in above)]
    if any(isinstance(reference, Module | Parameter) for reference in held):
        raise TypeError(
            f"The attribute {name!r} hides a layer or a parameter inside a {type(item).__name__}, "
            "where training cannot reach it. Keep it in a Module, list or dict, or use a method."
        )


def light_copy(item: Any, copies: dict[int, Any]) -> Any:
    """A copy of a module tree that shares its arrays. `copies` maps ids to their stand-ins."""
    if (copy := copies.get(id(item))) is not None:
        return copy
    if isinstance(item, Module):
        copy = copies[id(item)] = object.__new__(type(item))
        attributes = copy.__dict__
        for name, child in item.__dict__.items():
            attributes[name] = None if child is None else light_copy(child, copies)
        return copy
    if type(item) is tuple:
        return tuple([light_copy(child, copies) for child in item])
    if not isinstance(item, (list, tuple, dict)):
        return item
    children = list(item.values()) if isinstance(item, dict) else item
    new = [light_copy(child, copies) for child in children]
    if all(a is b for a, b in zip(new, children)):
        return item
    if isinstance(item, dict):
        return dict(zip(item, new))
    return item._make(new) if hasattr(item, "_make") else new
