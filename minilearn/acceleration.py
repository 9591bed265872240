"""The one place where `jit` and `memoize` are applied to the core. Neither changes a result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minilearn import validation
from minilearn.engine.checks import Array, UndefinedGradientError, has_static_graph, is_built_in
from minilearn.engine.forward import EVALUATION, Mode
from minilearn.engine.jit import jit_if_possible
from minilearn.engine.layout import layout_of
from minilearn.engine.memoize import Memo
from minilearn.engine.primitives import ones
from minilearn.engine.rows import Batch, Block, InMemory, Rows
from minilearn.engine.tracing import CompileError, recording
from minilearn.objective import Objective, batch_loss, batch_loss_and_gradient, in_forward_pass
from minilearn.optimizers import GradientOptimizer

Step = Callable[[Any, Objective], float]


def of(trainer: Any, objective: Objective, held_out: Any, step: Step) -> tuple[Any, Any, Step]:
    """Faster stand-ins for the two objectives of a fit, and for its step."""
    objective, held_out = compiled(objective), held_out and compiled(held_out)
    if isinstance(trainer.optimizer, GradientOptimizer):
        return objective, held_out, _compiled_step(step, trainer.optimizer, objective)
    # A user's code could change the loss or the data, so nothing is remembered where any runs.
    if all(map(is_built_in, [trainer.optimizer, *trainer.callbacks])):
        return memoized(objective), held_out, step
    return objective.replace(memo=None), held_out, step


def compiled(objective: Objective) -> Objective:
    """The same objective, which compiles the work on a block of rows once it has repeated."""
    functions = batch_loss, batch_loss_and_gradient
    return _fast(objective, compiled={f: _compiled_block(f, objective.model) for f in functions})


def memoized(objective: Objective) -> Objective:
    """The same objective, which remembers its latest results, whatever the penalty.

    While it is in use, only the model's trainable parameters may change.
    """
    return objective if getattr(objective, "memo", None) else _fast(objective, memo=Memo())


def _fast(objective: Objective, **attributes: Any) -> Objective:
    fast = object.__new__(FastObjective)
    fast.__dict__ = vars(objective) | attributes
    return fast


class FastObjective(Objective):
    """An objective whose passes over the rows may be remembered or compiled."""

    memo: Memo | None = None
    compiled: dict[Any, Any] | None = None  # for each function of a batch, its compiled form

    def mean_over_rows(self, function: Callable[..., Any], values: list[Array]) -> Any:
        if self.memo is None or self.is_batch:
            return self._mean(function, values)
        layout, mode = self.layout, self.mode or EVALUATION
        mode_matters = layout.random_layers or not layout.is_built_in
        point = self.rows, self.loss, layout, mode_matters and mode, [v.tobytes() for v in values]
        if function is batch_loss and (known := self.memo.get((batch_loss_and_gradient, point))):
            return known[0]
        return self.memo.memoize((function, point), partial(self._mean, function, values))

    def _mean(self, function: Callable[..., Any], values: list[Array]) -> Any:
        if not (self.compiled and function in self.compiled and isinstance(self.rows, InMemory)):
            return super().mean_over_rows(function, values)
        validation.match_columns(self)
        of_block = partial(self.compiled[function], self.model, self.loss, values, self.mode)
        return self.rows.mean(of_block, values, self.loss.class_weights)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"memo": None, "compiled": None}


def _compiled_block(function: Callable[..., Any], fitted: Any) -> Callable[..., Any]:
    """`in_forward_pass` of the function, compiled for dense blocks."""

    def of_arrays(
        loss: Any, training: bool, x: Any, y: Any, weights: Any, row: Any, *more: Any
    ) -> Any:
        _require_static(fitted, loss)
        size = len(layout_of(fitted).trainable)
        mode, batch = Mode(training, more[size:]), Batch(x, y, weights, row)
        return in_forward_pass(function, fitted, loss, more[:size], mode, batch)

    fast = jit_if_possible(of_arrays, after=30)  # by then, compiling would have paid

    def of_block(model: Any, loss: Any, values: Any, mode: Mode | None, block: Batch) -> Any:
        training, seeds = mode = mode or EVALUATION
        if model is not fitted or type(block.x) is not np.ndarray:
            return in_forward_pass(function, model, loss, values, mode, block)
        return fast(loss, training, *block[:3], np.int64(block.first_row), *values, *seeds or ())

    return of_block


def _compiled_step(step: Step, optimizer: Any, objective: Objective) -> Step:
    """The whole step, compiled for dense minibatches: the gradient, the checks and the update."""
    if not has_static_graph(optimizer):
        return step

    def of_arrays(x: Any, y: Any, weights: Any, total: float) -> float:
        _require_static(objective.model, objective.loss)
        batch = Batch(x, y, ones(len(y), y.dtype) if weights is None else weights)
        return step(optimizer, objective.replace(rows=Block(batch, total), is_batch=True))

    fast = jit_if_possible(of_arrays, after=3, ignored=(Rows,))  # an epoch has many minibatches

    is_unweighted = isinstance(objective.rows, InMemory) and objective.rows.batch.weights is None

    def fast_step(optimizer: Any, batch: Objective) -> float:
        rows = batch.rows
        if type(rows) is not Block or type(rows.batch.x) is not np.ndarray:
            return step(optimizer, batch)
        x, y, weights, *_ = rows.batch
        try:
            return fast(x, y, None if is_unweighted else weights, rows.total)
        except UndefinedGradientError:  # the plain step tries again without the rows of no weight
            return step(optimizer, batch)

    return fast_step


def _require_static(model: Any, loss: Any) -> None:
    if recording.get() and not all(
        map(has_static_graph, [*layout_of(model).modules.values(), loss])
    ):
        raise CompileError("Only what declares static_graph is compiled without being asked.")
