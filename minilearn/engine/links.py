"""The way back from probabilities to the logits that they were made of.

A probability rounds to 1 from a logit of 37 on, and its logarithm and gradient are then lost. So
`Sigmoid` and `Softmax` note their input, and a loss that is given their output looks it up.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.tracing import Tracer, getval, named

Link = Callable[[Any], Any]  # turns logits into probabilities: the sigmoid or the softmax


class Output(NamedTuple):
    """A model's output. If it has a `link`, then `values` are the logits that it is applied to."""

    values: Any
    link: Link | None = None

    def linked(self) -> Any:
        """The output as `forward` returns it."""
        return apply_link(self.link, self.values) if self.link else self.values


# For the id of each array of probabilities that is still alive: its logits and link, its version,
# and the weak reference that removes the entry.
_known: dict[int, tuple[Any, Link, Any, Any]] = {}


def apply_link(link: Link, logits: Any) -> Any:
    """`link(logits)`. For as long as the result lives, `logits_of` finds `logits` from it."""
    probabilities = link(logits)
    array = named(getval(probabilities), "p")
    if isinstance(array, np.ndarray):
        forget = weakref.ref(array, partial(_known.pop, id(array)))
        _known[id(array)] = logits, link, _version(probabilities), forget
    return probabilities


def output_of(output: Any) -> Output:
    """The logits and the link, if `output` is an unchanged result of `apply_link`."""
    if (entry := _known.get(id(getval(output)))) is None or entry[2] != _version(output):
        return Output(output)
    logits, link = entry[:2]
    if type(output) is np.ndarray and link(logits).tobytes() != output.tobytes():
        return Output(output)  # one of the two was changed in place
    return Output(logits, link)


def link_of(output: Any) -> tuple[Link | None, Any]:
    """The link and the logits that `output` was made of, whether or not it has changed since."""
    logits, link, *_ = _known.get(id(getval(output)), (None, None))
    return link, logits


def logits_of(probabilities: Any, link: Link) -> Any:
    """The logits from which this link made the probabilities, or None if it did not make them."""
    found = output_of(probabilities)
    return found.values if found.link is link else None


def _version(value: Any) -> int:
    """The id of the operation that made a traced value. Two such values may wrap one array."""
    return id(value.node if type(value) is Tracer else getattr(value, "_node", None))
