"""The gradient of a function of a model, and `Objective`: the loss over data, to be minimised.

An optimizer calls `Objective.value_and_gradient`. That calls `batch_loss_and_gradient` for each
block of rows, adds the results up, divides them by the total weight, and adds the penalty.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from minilearn import refusals, validation
from minilearn.engine import autodiff
from minilearn.engine.checks import Array, Seed, check_amount, check_count, check_instance
from minilearn.engine.forward import EVALUATION, TRAINING, Mode
from minilearn.engine.layout import Layout, layout_of
from minilearn.engine.penalty import Penalty, penalty_for
from minilearn.engine.primitives import copy_as, weighted_sum
from minilearn.engine.rows import Batch
from minilearn.losses import Loss, row_losses
from minilearn.module import Module

Gradient = dict[str, Array]  # an array for each trainable parameter, by name


def value_and_gradient(
    function: Callable[[Any], Any], model: Module, has_aux: bool = False
) -> tuple[Any, Gradient]:
    """`function(model)`, which is one number, and its gradient for each trainable parameter.

    With `has_aux`, the function returns `(number, extra)`, and that pair is the first result.

    >>> from minilearn import Linear
    >>> model = Linear(1, bias=False)
    >>> model.set_parameters({"weight": [[3.0]]})
    >>> value_and_gradient(lambda m: m([[2.0]]).sum() ** 2, model)
    (36.0, {'weight': array([[24.]])})
    """
    check_instance("model", model, Module, "Sequential(Linear(8, 1), Sigmoid())")
    layout = layout_of(model)  # lists the model's trainable parameters

    def function_of_arrays(arrays: list[Any]) -> Any:
        with layout.gradient_pass(arrays):  # in here, each parameter's .value is one of `arrays`
            return refusals.warn_if_constant(function(model), arrays)

    # This is the one call to autograd: `autograd.value_and_grad`, in a form that threads can share.
    # It runs the function, notes each operation, and then applies the chain rule backwards.
    arrays = layout.values()
    value, gradients = autodiff.value_and_grad(function_of_arrays, arrays, has_aux)
    return value, layout.by_name(gradients, arrays)


def batch_loss(model: Module, loss: Loss, batch: Batch) -> Any:
    """The forward pass: the sum of the losses of some rows, each times the row's weight."""
    return weighted_sum(row_losses(loss, model(batch.x), batch.y), batch.weights)


def batch_loss_and_gradient(model: Module, loss: Loss, batch: Batch) -> tuple[Any, Gradient]:
    return value_and_gradient(lambda model: batch_loss(model, loss, batch), model)


class Objective:
    """What an optimizer minimises: the weighted mean loss of a model over rows, plus a penalty.

        average(loss, sample_weight) + l2 / 2 * sum(weight²) + l1 * sum(|weight|) + penalty(...)

    `value` and `gradient` are those of the model as it is. `value_at` and `slope_at` are those of
    any flat vector of parameters, which an optimizer can try before it calls `move_to`.

    >>> from minilearn import Linear, MSELoss
    >>> model = Linear(1, bias=False)
    >>> model.set_parameters({"weight": [[3.0]]})
    >>> Objective(model, MSELoss(), [[1.0]], [1.0]).value_and_gradient()
    (4.0, {'weight': array([[4.]])})
    """

    # A Mode says whether dropout is on, and with which seeds. `in_training` sets one for a step.
    mode: Mode | None = None
    is_batch = False  # whether the rows are a minibatch of a larger objective's
    _last_trial = b"", TRAINING  # the parameters that `_trial_mode` last saw, and the Mode it gave

    def __init__(
        self,
        model: Module,
        loss: Loss,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        l2: float = 0.0,
        l1: float = 0.0,
        penalty: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        check_instance("model", model, Module, "Sequential(Linear(8, 1), Sigmoid())")
        check_instance("loss", loss, Loss, "BCELoss()")
        self.model, self.loss = model, loss
        self.l2, self.l1 = check_amount("l2", l2), check_amount("l1", l1)
        self.extra_penalty = refusals.penalty_argument(penalty)
        data = validation.checked_data(model, loss, X, y, sample_weight)
        self.rows, self.columns, self.is_noisy = data

    def value(self) -> float:
        layout = self.layout
        return self._value(layout, layout.values(), self.mode or EVALUATION)

    def gradient(self) -> Gradient:
        return self.value_and_gradient()[1]

    def value_and_gradient(self) -> tuple[float, Gradient]:
        layout = self.layout
        return self._value_and_gradient(layout, layout.values(), self.mode or self._new_step())

    def vector(self) -> Array:
        """A copy of the trainable parameters, end to end."""
        return self.layout.read()

    def value_at(self, vector: Array) -> float:
        """The value that the model would have at `vector`. It may be NaN or infinite."""
        layout = self.layout
        return self._value(layout, layout.split(vector), self.mode or self._trial_mode(layout))

    def slope_at(self, vector: Array) -> tuple[float, Array]:
        """The value and the flat gradient at `vector`, or `NotFiniteError`."""
        layout = self.layout
        mode = self.mode or self._trial_mode(layout)
        value, gradient = self._value_and_gradient(layout, layout.split(vector), mode)
        return value, layout.flat(gradient.values())

    def move_to(self, vector: Array) -> None:
        """Make this vector the model's parameters."""
        layout, vector = self.layout, copy_as(vector, float)
        refusals.check_vector(vector, layout)
        validation.match_columns(self, remember=True)
        layout.write(vector)

    def batches(self, size: int | None, rng: Seed = None) -> Iterator[Self]:
        """Objectives over `size` shuffled rows each, which together hold every row once."""
        size = None if size is None else check_count("The batch size", size)
        for rows in self.rows.batches(size, np.random.default_rng(rng), self.layout.dtype):
            yield self if rows is self.rows else self.replace(rows=rows, is_batch=True)

    def _value(self, layout: Layout, values: list[Array], mode: Mode) -> float:
        value = self.mean_over_rows(batch_loss, layout, values, mode)
        return value + self.penalty.value(layout.flat(values)) if self.is_penalised else value

    def _value_and_gradient(self, layout: Layout, values: list[Array], mode: Mode) -> Any:
        refusals.check_trainable(values)
        value, gradient = self.mean_over_rows(batch_loss_and_gradient, layout, values, mode)
        if self.is_penalised:
            penalty, vector = self.penalty, layout.flat(values)
            value = value + penalty.value(vector)
            gradient = layout.named(penalty.add_gradient(vector, layout.flat(gradient.values())))
        refusals.check_value_and_gradient(value, gradient)
        return value, gradient

    def mean_over_rows(self, function: Any, layout: Layout, values: list[Array], mode: Mode) -> Any:
        """The mean of `function(model, loss, batch)`, if the parameters had these values.

        Large data is summed in blocks, on several threads or on a Dask cluster.
        """
        validation.match_columns(self)
        # of_block(batch) is function(model, loss, batch), with the parameters set to `values`.
        of_block = partial(self.on_block(function), layout, self.loss, values, mode)
        return self.rows.mean(of_block, values, self.loss.class_weights)

    def on_block(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What runs on each block of rows. The trainer overrides this with compiled code."""
        return partial(in_forward_pass, function)

    def in_training(self) -> Self:
        """This objective for one training step, with the same dropout masks in every pass."""
        return self if self.mode else self.replace(mode=self._new_step())

    def _new_step(self) -> Mode:
        validation.match_columns(self, remember=True)
        return self.layout.training_mode()

    def _trial_mode(self, layout: Layout) -> Mode:
        """Dropout keeps its masks until the model moves, so that trial points can be compared."""
        position = layout.read().tobytes() if layout.random_layers else b""
        if position != self._last_trial[0]:
            self._last_trial = position, layout.training_mode()
        return self._last_trial[1]

    def replace(self, **attributes: Any) -> Self:
        """A copy of this objective with other values for some attributes, such as `rows`."""
        other = object.__new__(type(self))
        other.__dict__ = vars(self) | attributes
        return other

    def with_penalty(self, penalty: Penalty | None) -> Self:
        """A copy with this `Penalty` in place of all its penalties."""
        return self.replace(l2=0.0, l1=0.0, extra_penalty=penalty)

    @property
    def layout(self) -> Layout:
        """Converts between the model's trainable parameters and one flat vector."""
        return layout_of(self.model)

    @property
    def is_penalised(self) -> bool:
        return bool(self.l2 or self.l1 or self.extra_penalty)

    @property
    def penalty(self) -> Penalty:
        """`l2`, `l1` and the `penalty` argument together, as a function of the vector."""
        return penalty_for(self.layout, self.l2, self.l1, self.extra_penalty)

    def __repr__(self) -> str:
        given = {"l2": self.l2, "l1": self.l1, "penalty": self.extra_penalty}
        penalties = "".join(f", {name}={value!r}" for name, value in given.items() if value)
        sizes = f"{self.layout.size:,} parameters, {self.loss!r}, {self.rows.shape[0]:,} rows"
        return f"Objective({type(self.model).__name__} of {sizes}{penalties})"


def in_forward_pass(
    function: Any, layout: Layout, loss: Loss, values: Any, mode: Mode, batch: Batch
) -> Any:
    """`function(model, loss, batch)`, during which the trainable parameters have these values."""
    with layout.forward_pass(values, mode, batch.first_row):
        return function(layout.model, loss, batch)
