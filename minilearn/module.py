"""`Module`: a tree of named parameters with a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from autograd.tracer import isbox

from minilearn.engine import inputs, sources
from minilearn.engine.checks import Array, NotFiniteError, forget_declarations, listing
from minilearn.engine.forward import Call, ForwardPass, Output, current, logits_of
from minilearn.engine.frames import to_pandas
from minilearn.nn import tree
from minilearn.nn.parameter import Parameter

# What the library asks of a layer, and a user does not: tab completion leaves it out.
MACHINERY = {
    "buffers", "children", "from_saved", "input_width", "is_affine", "is_random", "logits",
    "static_graph",
}  # fmt: skip


class _Training:
    """True inside an optimizer's step or `value_and_gradient`, and nowhere else."""

    def __get__(self, module: Any, owner: Any = None) -> bool:
        running = current.get()
        return running is not None and running.mode.training


class Module(tree.Node):
    """Subclass this, keep layers and `Parameter`s as attributes, and define `forward`.

    They may also sit in lists, tuples and dicts. Using one in two places ties it.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = Parameter(2.0)
    ...     def forward(self, x):
    ...         return x * self.factor.value
    >>> Scale()([[1, 3]])
    array([[2., 6.]])
    """

    training = _Training()
    columns: list[Any] | None = None  # the names of the columns that it was trained on
    buffers: ClassVar[tuple[str, ...]] = ()  # attributes that are saved but not trained

    # Which operations it applies depends on shapes alone, so a step may be replayed. Not inherited.
    static_graph: ClassVar[bool] = False
    # What a layer may declare about its `forward`. A subclass with its own declares afresh.
    is_affine: ClassVar[bool] = False  # it is `x @ self.weight + self.bias`
    # In training it draws from `ForwardPass.next_seed`, which comes from its `rng`.
    is_random: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        forget_declarations(cls, Module, ["is_affine", "logits"])

    def forward(self, x: Any) -> Any:
        """Map `(n, features)` to `(n, outputs)`, each row by itself, with `autograd.numpy`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def __call__(self, x: Any) -> Any:
        """`forward`, on data in any form. Inside another module, it is just `forward`."""
        running = current.get()
        if running is None:
            return self.forward(x) if isbox(x) else apply_to_data(self.forward, self, x)
        if running.takes_data:
            return _call_on_data(self, x, running)
        output = self.forward(x)
        running.calls.append(Call(self, x, output))
        return output

    def logits(self, x: Any) -> Output:
        """The input of a final Sigmoid or Softmax, from which a loss is exact; else the output."""
        return logits_of(self(x))

    @property
    def input_width(self) -> int | None:
        """The number of columns that it takes, where that is known."""
        return None if self.columns is None else len(self.columns)

    def named_parameters(self) -> dict[str, Parameter]:
        """The live `Parameter` objects. A tied one appears once, under its first name."""
        first: dict[Parameter, str] = {}
        for name, item in tree.walk(self):
            if isinstance(item, Parameter):
                first.setdefault(item, name)
        return {name: parameter for parameter, name in first.items()}

    def parameters(self) -> dict[str, Array]:
        """Copies of the arrays, by dotted name."""
        values = {name: parameter.value for name, parameter in self.named_parameters().items()}
        return {name: value if isbox(value) else value.copy() for name, value in values.items()}

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Replace some or all of the arrays. After an error, none has changed."""
        own = self.named_parameters()
        for name, value in checked_arrays(own, values, "new value").items():
            own[name].value = value

    def freeze(self, *names: str) -> Self:
        """Keep these parameters or layers, or with no names all, out of training."""
        for parameter in _parameters_below(self, names):
            parameter.frozen = True
        return self

    def unfreeze(self, *names: str) -> Self:
        """Undo `freeze`."""
        for parameter in _parameters_below(self, names):
            parameter.frozen = False
        return self

    @classmethod
    def from_saved(cls, parts: dict[str, Any]) -> Self:
        """A built-in layer around the layers, parameters and buffers that a file has for it."""
        return cls()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"{name} is a Parameter. To give it new numbers, set {name}.value.")
        model = running.model if (running := current.get()) else None
        if model is not None and any(self is part for part in tree.modules(model).values()):
            raise TypeError(
                f"{type(self).__name__}.forward assigns to self.{name}. Training calls it on "
                "blocks of rows, on several threads and at trial points, so it can keep no "
                "state. Use a local variable, or update the attribute in a callback."
            )
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in MACHINERY or name in vars(self)]

    def __repr__(self) -> str:
        lines = [f"  {n}: {item!r}".replace("\n", "\n  ") for n, item in tree.walk(self, False)]
        return type(self).__name__ + ("(\n" + "\n".join(lines) + "\n)" if lines else "()")


def checked_arrays(
    parameters: Mapping[str, Parameter], values: Mapping[str, Any], what: str
) -> dict[str, Array]:
    """`values`, if each is finite and has the name and the shape of a parameter."""
    if unknown := [name for name in values if name not in parameters]:
        raise ValueError(
            f"No parameter is named {listing(unknown)}. Use {listing(parameters, 30)}."
        )
    arrays = {
        name: inputs.as_numbers(value, name).astype(float, copy=False)
        for name, value in values.items()
    }
    for name, array in arrays.items():
        if array.shape != parameters[name].shape:
            raise ValueError(
                f"The {what} of {name} needs shape {parameters[name].shape}, not {array.shape}."
            )
        if not np.isfinite(array).all():
            raise NotFiniteError(f"The {what} of {name} holds NaN or infinity.")
    return arrays


def columns_for(module: Module, X: Any) -> list[Any] | None:
    """The order in which to read X's columns: the module's, or that of a trained one inside it."""
    if module.columns is not None or (names := inputs.column_names(X)) is None:
        return module.columns
    inner = (part.columns for part in tree.modules(module).values())
    return next((own for own in inner if own and set(own) == set(names)), names)


def apply_to_data(function: Callable[[Any], Any], module: Module, X: Any) -> Any:
    """A function of rows of numbers, such as the module's `forward`, on data in any form."""
    return sources.map_parts(partial(_apply_to_part, function, module), X)


def _apply_to_part(function: Callable[[Any], Any], module: Module, X: Any) -> Any:
    def forward(x: Any) -> Any:
        with ForwardPass():
            return function(x)

    columns = columns_for(module, X)
    return sources.map_blocks(forward, sources.as_input(X, columns, module.input_width), columns)


def _call_on_data(module: Module, X: Any, running: ForwardPass) -> Any:
    """The outermost call in a function that is being differentiated."""
    if not isbox(X):
        columns = columns_for(module, X := to_pandas(X))
        if columns and running.mode.training:  # it keeps them, as it does under a trainer
            with ForwardPass():
                module.columns = columns
        X = sources.as_block(sources.as_input(X, columns, module.input_width), columns)
    running.takes_data = False
    try:
        return module(X)
    finally:
        running.takes_data = True


def _parameters_below(module: Module, names: tuple[str, ...]) -> list[Parameter]:
    own = {name: item for name, item in tree.walk(module) if isinstance(item, Parameter)}
    chosen = [] if names else list(own)
    for name in names:
        if not (below := [key for key in own if f"{key}.".startswith(f"{name}.")]):
            raise ValueError(f"No parameter is at or below {name!r}. Use {listing(own, 30)}.")
        chosen += below
    return [own[name] for name in chosen]
