"""`Objective`: what optimizers ask for values, gradients and curvature."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.autodiff import value_and_grad
from minilearn.engine.checks import (
    Array,
    NotFiniteError,
    Seed,
    UndefinedGradientError,
    check_amount,
    check_count,
    check_instance,
    is_finite,
    listing,
)
from minilearn.engine.forward import EVALUATION, Mode, Output
from minilearn.engine.primitives import weighted_sum
from minilearn.engine.rows import Batch
from minilearn.losses import Loss, as_columns
from minilearn.module import Module
from minilearn.nn.gradient import by_name, training_mode
from minilearn.nn.layout import Layout
from minilearn.nn.penalty import Penalty, frozen_penalty, penalty_for
from minilearn.nn.snapshot import Snapshot
from minilearn.nn.validation import checked_rows


@dataclass
class BatchLoss:
    """The loss of some rows, as a function of the trainable parameters' arrays."""

    layout: Layout
    loss: Loss
    mode: Mode

    def __call__(self, batch: Batch, arrays: list[Any]) -> Any:
        output = self.output(batch, arrays)
        return weighted_sum(self.loss.per_sample(output, batch.y), batch.weights)

    def output(self, batch: Batch, arrays: list[Any]) -> Output:
        with self.layout.forward_pass(arrays, self.mode, batch.first_row):
            return self.layout.model.logits(batch.x)


def evaluate(
    batch_loss: BatchLoss, arrays: list[Any], with_gradient: bool, batch: Batch
) -> Sequence[Any]:
    """One batch's loss, and after it, if they are wanted, its gradients from autograd."""
    if not with_gradient:
        return (batch_loss(batch, arrays),)
    value, gradients = value_and_grad(partial(batch_loss, batch), arrays)
    return value, *gradients


def mean_over_rows(
    objective: Objective, layout: Layout, arrays: list[Array], with_gradient: bool
) -> tuple[float, dict[str, Array]]:
    """The objective without its penalty, and its gradient by name if that is wanted."""
    rows, batch_loss = objective.rows, BatchLoss(layout, objective.loss, objective.mode)
    of_batch = partial(objective.evaluate, batch_loss, arrays, with_gradient)
    value, *gradients = rows.sum(of_batch)
    if not with_gradient:
        return float(value) / rows.total, {}
    if not all(map(is_finite, gradients)) and math.isfinite(value):  # perhaps from 0 times NaN
        value, *gradients = rows.sum(partial(_on_rows_with_weight, of_batch))
        _check_finite(value, dict(zip(layout.trainable, gradients)))
    return float(value) / rows.total, by_name(layout.trainable, gradients, rows.total)


def mean_loss(objective: Objective, vector: Array, with_gradient: bool) -> tuple[float, Any]:
    """The same for a flat vector. The gradient is flat too, or None."""
    layout = objective.layout
    value, gradient = mean_over_rows(objective, layout, layout.split(vector), with_gradient)
    return value, layout.flat(gradient.values()) if with_gradient else None


class Objective:
    """The weighted mean loss of a model over rows, plus a penalty:

        sum(w * loss) / sum(w) + l2 / 2 * sum(weight²) + l1 * sum(|weight|) + penalty(parameters)

    `value` and `gradient` speak of the model as it is, by parameter name. `vector`, `value_at`,
    `slope_at` and `move_to` offer the same function on one flat vector, for optimizers.

    >>> from minilearn import Linear, MSELoss
    >>> model = Linear(1, bias=False)
    >>> model.set_parameters({"weight": [[3.0]]})
    >>> Objective(model, MSELoss(), [[1.0]], [1.0]).value_and_gradient()
    (4.0, {'weight': array([[4.]])})
    """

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
        if not (penalty is None or callable(penalty)):
            raise TypeError(
                f"penalty must be a function of the parameters by name, not {penalty!r}. For the "
                "usual ones, pass a number as l2= or l1=."
            )
        self.model, self.loss = model, loss
        self.l2, self.l1 = check_amount("l2", l2), check_amount("l1", l1)
        self.penalty_function = penalty
        self.own_penalty: Penalty | None = None  # it takes the place of those three
        self.mode, self.is_batch = EVALUATION, False
        # Faster ways to the same numbers may take the place of these two.
        self.evaluate: Callable[..., Sequence[Any]] = evaluate
        self.mean_loss: Callable[..., tuple[float, Any]] = mean_loss
        self._layout = Layout(model)
        self.rows, self.is_noisy = checked_rows(self._layout, loss, X, y, sample_weight)
        self.snapshot = Snapshot(model, loss)

    def value(self) -> float:
        return self.value_at(self.vector())

    def gradient(self) -> dict[str, Array]:
        """The gradient of each trainable parameter, by name."""
        return self.value_and_gradient()[1]

    def value_and_gradient(self) -> tuple[float, dict[str, Array]]:
        """As in an optimizer's step, the model is in training for this."""
        if not self.mode.training:
            return self.in_training(self.value_and_gradient)
        layout = self.check_trainable()
        if self.is_penalised:  # a penalty is a function of the vector
            value, flat = self.slope_at(layout.read())
            return value, layout.named(flat)
        value, gradient = mean_over_rows(self, layout, layout.arrays(), True)
        _check_finite(value, {})
        return value, gradient

    def vector(self) -> Array:
        """A copy of the trainable parameters, end to end."""
        return self.layout.read()

    def value_at(self, vector: Array) -> float:
        """The value that the model would have at `vector`. It may be NaN or infinite."""
        return self.mean_loss(self, vector, False)[0] + self._penalty_at(vector)

    def slope_at(self, vector: Array) -> tuple[float, Array]:
        """The value and the flat gradient at `vector`, or `NotFiniteError`."""
        layout = self.check_trainable()
        value, gradient = self.mean_loss(self, vector, True)
        if self.is_penalised:
            value += self._penalty_at(vector)
            gradient = self.penalty.add_gradient(vector, gradient)
        if not (math.isfinite(value) and is_finite(gradient)):
            _check_finite(value, layout.named(gradient))
        return value, gradient

    def move_to(self, vector: Array) -> None:
        """Make this vector the model's parameters."""
        layout, vector = self.layout, np.array(vector, dtype=float)
        if vector.shape != (layout.size,):
            raise ValueError(f"The vector must have shape ({layout.size},), not {vector.shape}.")
        if not is_finite(vector):
            raise NotFiniteError("The step would make a parameter NaN or infinite.")
        layout.write(vector)

    def batches(self, size: int | None, rng: Seed = None) -> Iterator[Objective]:
        """Objectives over `size` shuffled rows each, which together hold every row once."""
        size = None if size is None else check_count("The batch size", size)
        parts = self.rows.batches(size, np.random.default_rng(rng))
        return (self if r is self.rows else self.replace(rows=r, is_batch=True) for r in parts)

    def replace(self, **attributes: Any) -> Objective:
        """The same objective but for these, such as `rows`."""
        other = object.__new__(type(self))
        other.__dict__ = vars(self) | attributes
        return other

    def in_training(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the function as one step of training: all its passes see the same random layers."""
        if self.mode.training:
            return function(*arguments, **options)
        self.mode = training_mode(self.layout.random_layers)
        try:
            return function(*arguments, **options)
        finally:
            self.mode = EVALUATION

    def sum_outputs(self, function: Callable[[Output, Batch], Any], gather: bool = False) -> Any:
        """`rows.sum`, or `rows.gather`, of a function that also gets the model's output."""
        arrays = self.layout.split(self.vector())
        of_block = partial(_with_output, self.batch_loss, arrays, function)
        return self.rows.gather(of_block) if gather else self.rows.sum(of_block)

    def check_trainable(self) -> Layout:
        if not (layout := self.layout).size:
            raise ValueError("The model has nothing to train. Add a parameter, or call unfreeze().")
        return layout

    @property
    def layout(self) -> Layout:
        """The trainable parameters' places in the vector, for the model as it is now."""
        if self.snapshot.has_changed():
            self._layout, self.snapshot = Layout(self.model), Snapshot(self.model, self.loss)
        return self._layout

    @property
    def batch_loss(self) -> BatchLoss:
        return BatchLoss(self.layout, self.loss, self.mode)

    @property
    def is_penalised(self) -> bool:
        return bool(self.l2 or self.l1 or self.penalty_function or self.own_penalty)

    @property
    def penalty(self) -> Penalty:
        return self.own_penalty or penalty_for(self.layout, self.l2, self.l1, self.penalty_function)

    def _penalty_at(self, vector: Array) -> float:
        if not self.is_penalised:
            return 0.0
        return self.penalty.value(vector) + frozen_penalty(self.layout, self.l2, self.l1)

    def __repr__(self) -> str:
        given = {"l2": self.l2, "l1": self.l1, "penalty": self.penalty_function}
        penalties = "".join(f", {name}={value!r}" for name, value in given.items() if value)
        sizes = f"{self.layout.size:,} parameters, {self.loss!r}, {self.rows.shape[0]:,} rows"
        return f"{type(self).__name__}({type(self.model).__name__} of {sizes}{penalties})"


def _on_rows_with_weight(function: Callable[[Batch], Any], batch: Batch) -> Any:
    return function(batch.take(np.flatnonzero(batch.weights)))


def _check_finite(value: float, gradient: dict[str, Array]) -> None:
    if not math.isfinite(value):
        raise NotFiniteError(f"The loss is {value}.")
    if gradient and (names := [name for name, array in gradient.items() if not is_finite(array)]):
        raise UndefinedGradientError(
            f"The loss is finite, but the gradient of {listing(names)} holds NaN or infinity. Look "
            "for a sqrt, log, norm, std or power at 0, also in the branch that an anp.where does "
            "not take, and keep its input away from 0, as in anp.sqrt(x + 1e-12)."
        )


def _with_output(batch_loss: BatchLoss, arrays: list[Array], function: Any, batch: Batch) -> Any:
    values, link = batch_loss.output(batch, arrays)
    return function(Output(as_columns(values, len(batch.y)), link), batch)
