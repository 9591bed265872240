"""The one place where the core is compiled by `jit`, or memoised. Neither changes a result."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, has_static_graph, is_built_in
from minilearn.engine.forward import Mode
from minilearn.engine.jit import Compiled
from minilearn.engine.layout import Layout, layout_of
from minilearn.engine.matrix import matrix
from minilearn.engine.primitives import ones
from minilearn.engine.rows import Batch, Block, InMemory, Rows
from minilearn.engine.tracing import CompileError, effect, recording
from minilearn.objective import Objective, batch_loss, batch_loss_and_gradient, in_forward_pass
from minilearn.optimizers import GradientOptimizer

Step = Callable[[Any, Objective], float]
# The work on a block is compiled after this many calls and this many passes over the rows. A fit
# that ends sooner, as most of Newton's do, would not win back the time of compiling.
COMPILE_CALLS, COMPILE_PASSES = 30, 10
# The memo holds a line search's start, its best and its latest point, and one point on a sample.
MEMO_SIZE = 4


def of(trainer: Any, objective: Objective, held_out: Any, step: Step) -> tuple[Any, Any, Step]:
    """Faster stand-ins for the two objectives of a fit, and for its step."""
    objective, held_out = _compiled(objective), held_out and _compiled(held_out)
    if isinstance(trainer.optimizer, GradientOptimizer):
        return objective, held_out, _compiled_step(step, trainer.optimizer, objective)
    # A user's code could change the loss or the data, so nothing is remembered where any runs.
    if all(map(is_built_in, [trainer.optimizer, *trainer.callbacks])):
        return memoized(objective), held_out, step
    return objective.replace(memo=None), held_out, step


def memoized(objective: Objective) -> Objective:
    """The same objective, which remembers its latest results, whatever the penalty.

    While it is in use, only the model's trainable parameters may change.
    """
    return FastObjective.of(objective, memo=deque(maxlen=MEMO_SIZE))


def _compiled(objective: Objective) -> Objective:
    """The same objective, which compiles the work on a block of rows once it has repeated."""
    functions, rows = (batch_loss, batch_loss_and_gradient), objective.rows
    blocks = len(matrix(rows.batch.x).blocks(rows.widest)) if isinstance(rows, InMemory) else 1
    after = max(COMPILE_CALLS, COMPILE_PASSES * blocks)
    compiled = {f: _compiled_block(f, objective.model, after) for f in functions}
    return FastObjective.of(objective, compiled=compiled)


class FastObjective(Objective):
    """An objective whose passes over the rows may be remembered or compiled."""

    memo: deque[Any] | None = None  # the latest points, each with its loss and perhaps its gradient
    compiled: dict[Any, Any] | None = None  # for each function of a batch, its compiled form

    @classmethod
    def of(cls, objective: Objective, **attributes: Any) -> FastObjective:
        fast = object.__new__(cls)
        fast.__dict__ = vars(objective) | attributes
        return fast

    def mean_over_rows(self, function: Any, layout: Layout, values: list[Array], mode: Mode) -> Any:
        if self.memo is None or self.is_batch:
            return super().mean_over_rows(function, layout, values, mode)
        mode_matters = layout.random_layers or not layout.is_built_in
        point = [v.tobytes() for v in values], self.rows, self.loss, layout, mode_matters and mode
        result = next((result for known, result in self.memo if known == point), None)
        if result is None or (function is not batch_loss and type(result) is not tuple):
            result = super().mean_over_rows(function, layout, values, mode)
        self.memo.appendleft((point, result))
        return result[0] if function is batch_loss and type(result) is tuple else result

    def on_block(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.compiled and isinstance(self.rows, InMemory):  # compiled code is not sent to Dask
            return self.compiled[function]
        return super().on_block(function)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"memo": None, "compiled": None}


def _compiled_block(function: Callable[..., Any], fitted: Any, after: int) -> Callable[..., Any]:
    """`in_forward_pass` of the function, compiled for dense blocks if all its parts allow that."""

    def of_arrays(loss: Any, training: bool, x: Any, y: Any, weights: Any, *more: Any) -> Any:
        layout = layout_of(fitted)
        if recording.get() and not _is_static(layout, loss):
            raise CompileError("The trainer compiles only what declares static_graph.")
        size = len(layout.trainable)
        values, (first_row, *seeds) = more[:size], more[size:] or [0]
        batch = Batch(x, y, weights, first_row)
        return in_forward_pass(function, layout, loss, values, Mode(training, tuple(seeds)), batch)

    fast = Compiled(of_arrays, after)

    def on_block(layout: Layout, loss: Any, values: Any, mode: Mode, block: Batch) -> Any:
        if recording.get() and not _is_static(layout, loss):
            return _uncompiled_gradient(layout, loss, values, mode, block)
        if layout.model is not fitted or type(block.x) is not np.ndarray:
            return in_forward_pass(function, layout, loss, values, mode, block)
        for_dropout = (np.int64(block.first_row), *mode.seeds) if mode.seeds else ()
        return fast(loss, mode.training, *block[:3], *values, *for_dropout)

    return on_block


def _is_static(layout: Layout, loss: Any) -> bool:
    return all(map(has_static_graph, [*layout.modules.values(), loss]))


def _uncompiled_gradient(layout: Layout, loss: Any, values: Any, *more: Any) -> Any:
    """In a compiled step, the loss and the gradient as one call that traces the model afresh."""

    def loss_and_gradient(model: Any, *more: Any) -> list[Any]:
        value, gradient = in_forward_pass(batch_loss_and_gradient, layout_of(model), *more)
        return [value, *(np.asarray(array, order="C") for array in gradient.values())]

    example = [0.0, *(np.zeros(value.shape, value.dtype) for value in values)]
    value, *gradients = effect(loss_and_gradient, example)(layout.model, loss, values, *more)
    return value, dict(zip(layout.trainable, gradients))


def _compiled_step(step: Step, optimizer: Any, objective: Objective) -> Step:
    """The whole step, compiled for minibatches: the gradient, the checks and the update."""

    def of_arrays(x: Any, y: Any, weights: Any, total: float) -> float:
        batch = Batch(x, y, ones(len(y), y.dtype) if weights is None else weights)
        return step(optimizer, objective.replace(rows=Block(batch, total, True), is_batch=True))

    fast = Compiled(of_arrays, after=3, ignored=(Rows,))  # an epoch has many minibatches

    def fast_step(current: Any, batch: Objective) -> float:
        rows = batch.rows
        # An encoded table has no dtype, and a callback may swap the optimizer.
        if not (type(rows) is Block and hasattr(rows.batch.x, "dtype") and current is optimizer):
            return step(current, batch)
        x, y, weights, *_ = rows.batch
        return fast(x, y, weights if rows.is_weighted else None, rows.total)

    return fast_step if has_static_graph(optimizer) else step
