"""A forward pass: the values that parameters have in it, and what its layers did.

The model itself is never changed by a pass, so threads can share it, and an error leaves no trace.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

Link = Callable[[Any], Any]  # turns scores into probabilities: the sigmoid or the softmax
NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Mode(NamedTuple):
    """Whether the model is being trained, and if so, this step's seed for each random layer."""

    training: bool = False
    seeds: tuple[tuple[Any, int], ...] = ()


EVALUATION, TRAINING = Mode(), Mode(training=True)


class Output(NamedTuple):
    """A model's output. With a `link`, `values` are the logits that it would be applied to."""

    values: Any
    link: Link | None = None

    def linked(self) -> Any:
        """What `forward` returns."""
        return self.values if self.link is None else apply_link(self.link, self.values)


class Call(NamedTuple):
    layer: Any
    input: Any
    output: Any


class ForwardPass:
    """Within `with`, each parameter's `.value` is the one in `values`, in this thread alone.

    `refusal` is the error for reading any other that is trainable: it would get no gradient.
    """

    def __init__(
        self,
        model: Any = None,
        values: Mapping[Any, Any] = NOTHING,
        mode: Mode = EVALUATION,
        first_row: int = 0,
        refusal: str = "",
    ) -> None:
        self.model, self.values, self.mode = model, values, mode
        self.first_row, self.refusal = first_row, refusal
        self.takes_data = False  # a module that is called now gets the user's data, not a layer's
        self.calls: list[Call] = []
        self.links: list[Call] = []
        self.draws = 0

    def __enter__(self) -> ForwardPass:
        self._token = current.set(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        current.reset(self._token)
        if error and "read-only" in str(error):
            error.add_note("forward must not change its input. Write x = x / 2, not x /= 2.")

    def next_seed(self, layer: Any) -> tuple[Any, Any, int]:
        """For a random layer. It follows from the step and the rows, whichever thread asks."""
        seed = next((seed for owner, seed in self.mode.seeds if owner is layer), None)
        if seed is None:
            raise TypeError(
                f"{layer!r} is not a part of the model, so its random numbers could not be "
                "repeated or saved. Make it in __init__, and keep it as an attribute."
            )
        self.draws += 1
        return seed, self.first_row, self.draws


current: ContextVar[ForwardPass | None] = ContextVar("forward pass", default=None)


def apply_link(link: Link, logits: Any) -> Any:
    """`link(logits)`, noted so that `logits_of` can find the way back."""
    probabilities = link(logits)
    if running := current.get():
        running.links.append(Call(link, logits, probabilities))
    return probabilities


def logits_of(output: Any) -> Output:
    """The logits from which this pass made these probabilities; else the output as it is."""
    for link, logits, probabilities in running.links if (running := current.get()) else ():
        if probabilities is output:
            return Output(logits, link)
    return Output(output)
