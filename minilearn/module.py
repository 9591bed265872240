"""A model is a `Module`: an object that holds `Parameter`s and computes its output in `forward`.

The core is six files. Read them in this order:

    module.py      what a model is
    layers.py      the built-in models, such as Linear and Sigmoid
    losses.py      how wrong an output is
    objective.py   the loss over the data, and its gradient from autograd
    optimizers.py  how the parameters are updated
    trainer.py     the loop that repeats the update, and calls the callbacks

On a first reading, skip `refusals` and `validation`, which check arguments and return them as
arrays, and `engine/`, which keeps the books and makes things fast.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from autograd.tracer import isbox

from minilearn import refusals
from minilearn.engine.calling import call_on_data
from minilearn.engine.checks import Array
from minilearn.engine.forward import Call, Variable, current
from minilearn.engine.layout import Tree, layout_of
from minilearn.engine.primitives import copy_as


class Parameter(Variable):
    """An array that training may change. `forward` reads it as `.value`.

    `penalty` multiplies `l2` and `l1` for this parameter: a number, or an array that broadcasts to
    its shape. Left as None, it is 0 for a parameter whose name ends in "bias", and otherwise 1.

    The base class keeps the array in `stored`. `read()` returns it, and `store(array)` replaces it
    without the copy and the conversion that setting `.value` makes.

    >>> Parameter([1, 2]).value
    array([1., 2.])
    """

    def __init__(self, value: Any, *, penalty: Any = None, frozen: bool = False) -> None:
        super().__init__(np.array(value, float, order="C"), "parameter")
        self.penalty, self.frozen = penalty, frozen

    @property
    def value(self) -> Any:
        """The array. While a gradient is taken, it is the stand-in that autograd follows."""
        return self.read()

    @value.setter
    def value(self, value: Any) -> None:
        self.store(copy_as(value, self.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("A Parameter is not an array. Use its .value, as in x @ self.weight.value.")

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}{', frozen=True' if self.frozen else ''})"


class Module(Tree):
    """Subclass this, keep layers and `Parameter`s as attributes, and define `forward`.

    Layers and parameters may also sit in lists, tuples and dicts. Using one twice ties it.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = Parameter(2.0)
    ...     def forward(self, x):
    ...         return x * self.factor.value
    >>> Scale()([[1, 3]])
    array([[2., 6.]])
    """

    columns: list[Any] | None = None  # the names of the columns that it was trained on
    buffers: ClassVar[tuple[str, ...]] = ()  # attributes that are saved but not trained
    is_random: ClassVar[bool] = False  # whether it draws from its `rng` in training, like Dropout
    # True lets the trainer compile it: `forward` does the same operations on every input of one
    # shape. Each class declares this for itself, so a subclass does not inherit it.
    static_graph: ClassVar[bool] = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output with `autograd.numpy`. `Trainer` passes one array of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In effect, `return self.forward(x)`. The outermost call first makes x a checked array."""
        running = current.get()  # the forward pass that this thread is in, if any
        if running is None or not running.is_inside_forward:
            return call_on_data(self, args, kwargs)  # starts a pass, and runs forward in it
        output = self.forward(*args, **kwargs)
        if running.calls is not None:  # a solver or the gradient checker is looking on
            running.calls.append(Call(self, args[0] if args else None, output))
        return output

    @property
    def training(self) -> bool:
        """True in a training step, in `value_and_gradient` and in `training_mode()`."""
        running = current.get()
        return running is not None and running.mode.training

    @property
    def input_width(self) -> int | None:
        """The number of columns that the module takes, if that is known."""
        return None if self.columns is None else len(self.columns)

    def named_parameters(self) -> dict[str, Parameter]:
        """The `Parameter` objects by dotted name. A tied one appears once, under its first name."""
        return dict(layout_of(self).parameters)

    def parameters(self) -> dict[str, Array]:
        """Copies of the parameters' arrays, by dotted name."""
        values = {name: parameter.value for name, parameter in self.named_parameters().items()}
        return {name: value if isbox(value) else value.copy() for name, value in values.items()}

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Replace some or all of the arrays. After an error, none has changed."""
        parameters = self.named_parameters()
        values = refusals.checked_arrays(parameters, values, "new value")
        refusals.check_arrays(values, "new value")
        for name, value in values.items():
            parameters[name].value = value

    def freeze(self, *names: str) -> Self:
        """Keep the named parameters or layers out of training. With no names, freeze all."""
        for parameter in refusals.chosen_parameters(self, names):
            parameter.frozen = True
        return self

    def unfreeze(self, *names: str) -> Self:
        """Undo `freeze`."""
        for parameter in refusals.chosen_parameters(self, names):
            parameter.frozen = False
        return self

    def astype(self, dtype: Any) -> Self:
        """Convert the parameters to "float32" or "float64", in place. Inputs are converted too."""
        dtype = refusals.float_type(dtype)
        for parameter in self.named_parameters().values():
            parameter.store(parameter.value.astype(dtype))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        refusals.check_assignment(self, name, value)
        super().__setattr__(name, value)
