"""Recording what autograd does to one batch, and replaying it as plain NumPy on the next ones.

Tracing a small batch costs more than its arithmetic, and builds the same graph each time. So the
forward and the backward pass are run once inside an outer trace, which logs each primitive. The log
holds autograd's own derivative rules, and replaying it gives the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import new_box, notrace_primitives

from minilearn.engine.autodiff import OUTERMOST
from minilearn.engine.budgets import BLOCK_CELLS
from minilearn.engine.checks import Array
from minilearn.engine.rows import Batch
from minilearn.nn.snapshot import Snapshot
from minilearn.objective import BatchLoss, Objective, evaluate

TRACED_PASSES = 12  # before a recording is made, which costs as much as that many replays save


class Recording:
    """The primitives that `function` applies to a list of inputs. Calling it repeats them."""

    def __init__(self, function: Callable[[list[Any]], Sequence[Any]], inputs: list[Any]) -> None:
        self.slots: list[Any] = [None] * len(inputs)  # inputs, then constants and results
        self.steps: list[tuple[Callable[..., Any], itemgetter[Any], int]] = []
        boxes = [new_box(np.asarray(a), OUTERMOST, _Node.at(self, i)) for i, a in enumerate(inputs)]
        self.outputs = _getter([box._node.slot for box in function(boxes)])

    def new_slot(self, constant: Any = None) -> int:
        self.slots.append(constant)
        return len(self.slots) - 1

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        slots = inputs + self.slots[len(inputs) :]
        for function, arguments, result in self.steps:
            slots[result] = function(*arguments(slots))
        return tuple(self.outputs(slots))


class _Node:
    """autograd makes one for each primitive that it applies to a recorded value."""

    recording: Recording
    slot: int

    def __init__(
        self, value: Any, primitive: Any, args: Any, kwargs: Any, argnums: Any, parents: Any
    ) -> None:
        self.recording = recording = parents[0].recording
        known = {argnum: parent.slot for argnum, parent in zip(argnums, parents)}
        slots = [known[i] if i in known else recording.new_slot(a) for i, a in enumerate(args)]
        self.slot = recording.new_slot()
        function = partial(primitive.fun, **kwargs) if kwargs else primitive.fun
        recording.steps.append((function, _getter(slots), self.slot))

    @classmethod
    def at(cls, recording: Recording, slot: int) -> _Node:
        node = cls.__new__(cls)
        node.recording, node.slot = recording, slot
        return node


notrace_primitives[_Node] = {anp.size, anp.isscalar}  # they depend on shapes alone


def _getter(slots: list[int]) -> itemgetter[Any]:
    """It returns a sequence, even for one slot."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


class _Recordings:
    """Those of one model and loss, by the batch's shape. They hold until either is changed."""

    def __init__(self, batch_loss: BatchLoss) -> None:
        self.layout, self.loss = batch_loss.layout, batch_loss.loss
        self.snapshot = Snapshot(self.layout.model, self.loss)
        self.is_static = (
            all(_is_static(part) for part in (*self.layout.modules, self.loss))
            # The frozen arrays are compared at each step, which must stay cheaper than tracing.
            and sum(array.size for array in self.snapshot.arrays) <= BLOCK_CELLS
        )
        self.constants = self.snapshot.contents() if self.is_static else []
        self.by_shape: dict[Any, Recording | None] = {}

    def hold_for(self, batch_loss: BatchLoss) -> bool:
        is_same = batch_loss.layout is self.layout and batch_loss.loss is self.loss
        return is_same and (not self.constants or self.constants == self.snapshot.contents())


def _is_static(part: Any) -> bool:
    return part.static_graph and "forward" not in vars(part)


class Replay:
    """Stands in for `Objective.evaluate`, and traces whatever it has no recording for."""

    def __init__(self) -> None:
        self.recordings: _Recordings | None = None
        self.passes: Counter[Any] = Counter()  # by shape, since the model last changed

    def __call__(
        self, batch_loss: BatchLoss, arrays: list[Array], with_gradient: bool, batch: Batch
    ) -> Sequence[Any]:
        if (own := self.recordings) and not own.hold_for(batch_loss):
            own, self.recordings, self.passes = None, None, Counter()
        (x, y, weights, first_row, _), (training, seeds) = batch, batch_loss.mode
        if type(x) is not np.ndarray or x.size > BLOCK_CELLS:
            return evaluate(batch_loss, arrays, with_gradient, batch)
        key = x.shape, y.shape, with_gradient, training
        inputs = [x, y, weights, first_row, *arrays, *map(itemgetter(1), seeds)]
        if own and (recording := own.by_shape.get(key)):
            return recording(inputs)
        traced = evaluate(batch_loss, arrays, with_gradient, batch)
        self.passes[key] += 1
        if self.passes[key] == TRACED_PASSES:
            own = self.recordings = own or _Recordings(batch_loss)
            if own.is_static:
                own.by_shape[key] = _record(batch_loss, with_gradient, inputs, traced)
        return traced

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, ()  # a recording does not travel


def _record(
    batch_loss: BatchLoss, with_gradient: bool, inputs: list[Any], traced: Sequence[Any]
) -> Recording | None:
    """None if the pass cannot be recorded, or if its replay does not give what was traced."""
    count, mode = len(batch_loss.layout.parameters), batch_loss.mode

    def of_inputs(boxes: list[Any]) -> Sequence[Any]:
        batch, arrays, seeds = Batch(*boxes[:4]), boxes[4 : 4 + count], boxes[4 + count :]
        seeded = mode._replace(seeds=tuple(zip((layer for layer, _ in mode.seeds), seeds)))
        return evaluate(replace(batch_loss, mode=seeded), arrays, with_gradient, batch)

    # Without their logits, the built-in losses check the probabilities, which a replay would skip.
    link = batch_loss.output(Batch(*inputs[:4]), inputs[4 : 4 + count]).link
    if type(batch_loss.loss).link not in (None, link):
        return None
    try:
        recording = Recording(of_inputs, inputs)
        is_same = all(map(np.array_equal, recording(inputs), traced))
    except Exception:  # it has just been traced, so the recording alone is at fault
        return None
    return recording if is_same else None


def replayed(objective: Objective) -> Objective:
    """The same objective, which now replays the passes that it makes again and again."""
    if isinstance(objective.evaluate, Replay):
        return objective
    return objective.replace(evaluate=Replay())
