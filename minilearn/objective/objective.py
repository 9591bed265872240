"""`Objective`: what optimizers ask for values and gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from minilearn import arrays
from minilearn.arrays import Array, Matrix, NotFiniteError, Seed
from minilearn.nn.autodiff import row_seed, trace
from minilearn.nn.losses import Loss
from minilearn.nn.module import Module, Parameter, Watched
from minilearn.nn.primitives import half_squares
from minilearn.objective.cluster import ClusterRows
from minilearn.objective.layout import Layout
from minilearn.objective.rows import RowSource, checked_rows
from minilearn.partitions import Whole, pieces_of
from minilearn.threads import single_threaded_blas


class Objective:
    """The weighted mean loss of a model over rows, plus `l2 / 2` times its squared weights.

    `value` and `gradient` speak of the model as it is, by parameter name. `vector`, `value_at`,
    `slope_at` and `move_to` offer the same function on one flat vector, for optimizers.
    """

    def __init__(
        self, model: Module, loss: Loss, X: Any, y: Any, sample_weight: Any = None, l2: float = 0.0
    ) -> None:
        check_instance("model", model, Module, "Sequential(Linear(8, 1), Sigmoid())")
        check_instance("loss", loss, Loss, "BCELoss()")
        if held := [n for n, item in vars(loss).items() if isinstance(item, Module | Parameter)]:
            raise TypeError(
                f"The loss holds {held[0]!r}, which would get no gradient. Keep parameters in the "
                "model, and penalise them with l2 and Parameter(value, penalty=...)."
            )
        self.model, self.loss, self.l2 = model, loss, arrays.check_amount("l2", l2)
        self.rows: RowSource
        data = pieces_of(X, y, sample_weight)
        if isinstance(data, Whole):
            self.rows = checked_rows(model, loss, *data.piece)
        else:
            self.rows = ClusterRows(model, loss, data)
        arrays.check_total(self.rows.shape[0], self.rows.total)
        if model.columns is None and (columns := model.columns_for(data.example)):
            model.columns = columns
        self.is_batch = self._remembers = False
        self._layout, self._edits = Layout(model), Watched.edits[0]
        self._known: dict[Any, tuple[float, Array | None]] = {}

    @property
    def layout(self) -> Layout:
        """The trainable parameters' places in the vector, as of the latest change to the model."""
        if self._edits != Watched.edits[0]:
            self._layout, self._edits, self._known = Layout(self.model), Watched.edits[0], {}
        return self._layout

    def value(self) -> float:
        return self._evaluate(self.vector(), False)[0]

    def gradient(self) -> dict[str, Array]:
        """The gradient of each trainable parameter, by name."""
        return self.value_and_gradient()[1]

    def value_and_gradient(self) -> tuple[float, dict[str, Array]]:
        value, gradient = self._evaluate(self.vector(), True)
        check_slope(value, gradient)
        return value, self.layout.named(gradient)

    def batches(self, size: int, rng: Seed = None) -> Iterator[Objective]:
        """Objectives over `size` shuffled rows each, which together hold every row once."""
        size = arrays.check_count("The batch size", size)
        if size >= self.rows.shape[0]:
            return iter([self])
        shuffled = self.rows.batches(size, np.random.default_rng(rng))
        return (self.over(rows, is_batch=True) for rows in shuffled)

    def over(self, rows: RowSource, is_batch: bool = False) -> Objective:
        """The same model, loss and penalty over other rows."""
        other = object.__new__(type(self))
        layout = self.layout
        other.__dict__ = vars(self).copy()
        other.rows, other.is_batch, other._layout, other._known = rows, is_batch, layout, {}
        return other

    def vector(self) -> Array:
        """A copy of the trainable parameters, end to end."""
        return self.layout.read()

    def move_to(self, vector: Array) -> None:
        """Make this vector the model's parameters."""
        layout, vector = self.layout, np.array(vector, dtype=float)
        if vector.shape != (layout.size,):
            raise ValueError(f"The vector must have shape ({layout.size},), not {vector.shape}.")
        if not np.isfinite(vector).all():
            raise NotFiniteError("The step would make a parameter NaN or infinite.")
        layout.write(vector)

    def value_at(self, vector: Array) -> float:
        """The value that the model would have at `vector`. It may be NaN or infinite."""
        return self._recall(vector, False)[0]

    def slope_at(self, vector: Array) -> tuple[float, Array]:
        """The value and the flat gradient at `vector`, or `NotFiniteError`."""
        value, gradient = self._recall(vector, True)
        check_slope(value, gradient)
        return value, gradient.copy()

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, reuse the last few results. Nothing may be changed in place but by `move_to`.

        The trainer and the optimizer ask about the same points, and a pass over the rows is dear.
        """
        outermost, self._remembers = not self._remembers, True
        try:
            yield
        finally:
            if outermost:
                self._remembers, self._known = False, {}

    def forget(self) -> None:
        self._known = {}

    def _recall(self, vector: Array, with_gradient: bool) -> tuple[float, Any]:
        if self.is_batch or not self._remembers:
            return self._evaluate(vector, with_gradient)
        key = vector.tobytes(), self.l2, self.layout
        known = self._known.pop(key, None)
        if known is None or (with_gradient and known[1] is None):
            known = self._evaluate(vector, with_gradient)
        self._known[key] = known
        if len(self._known) > 3:
            del self._known[next(iter(self._known))]
        return known

    def _evaluate(self, vector: Array, with_gradient: bool) -> tuple[float, Any]:
        layout = self.layout
        if with_gradient and not layout.size:
            raise ValueError("The model has nothing to train. Add a parameter, or call unfreeze().")
        block = partial(_block_sums, layout, self.loss, layout.split(vector), with_gradient)
        if layout.size > 4096:  # then even a few rows make products that BLAS would thread
            with single_threaded_blas():
                value, gradient = self.rows.sum(block)
        else:
            value, gradient = self.rows.sum(block)
        value /= self.rows.total
        if with_gradient:
            gradient /= self.rows.total
        if self.l2:
            factors = self.l2 * layout.penalty
            penalty, pull_back = trace(lambda boxes: half_squares(boxes[0], factors), [vector])
            value += penalty + self.l2 / 2 * layout.frozen_squares()
            if with_gradient and math.isfinite(penalty):
                gradient += pull_back(1.0)[0]
        return value, gradient


def row_losses(layout: Layout, loss: Loss, x: Matrix, y: Array, pieces: list[Any]) -> Any:
    (z, link), _ = layout.run(pieces, x)
    return loss.rows(z, link, y)


def _block_sums(
    layout: Layout,
    loss: Loss,
    pieces: list[Array],
    with_gradient: bool,
    x: Matrix,
    y: Array,
    weights: Array,
) -> tuple[float, Array | None]:
    """One block's weighted sum of losses, and its gradient."""
    if with_gradient:
        losses, pull_back = trace(partial(row_losses, layout, loss, x, y), pieces)
    else:
        losses = row_losses(layout, loss, x, y, pieces)
    seed = row_seed(losses, weights)
    value = float(np.vdot(seed, losses))
    if not math.isfinite(value) and not weights.all():  # a row of no weight must not count
        keep = weights > 0
        return _block_sums(layout, loss, pieces, with_gradient, x[keep], y[keep], weights[keep])
    return value, layout.join(pull_back(seed)) if with_gradient else None


def check_slope(value: float, gradient: Array) -> None:
    if not math.isfinite(value):
        raise NotFiniteError(f"The loss is {value}.")
    if not np.isfinite(gradient).all():
        raise NotFiniteError("The gradient holds NaN or infinity.")


def check_instance(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be an instance of minilearn.{kind.__name__}, such as {example}, "
            f"not {value!r}."
        )
