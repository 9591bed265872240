"""Reverse-mode differentiation by autograd. Only this and a replay use its internals.

`autograd.grad` numbers its traces with one unlocked global, which threads corrupt, and its cost
grows with the square of the number of arrays. So we start the trace ourselves, at fixed levels
below any that autograd hands out. All that happens inside it is autograd's.
"""

from __future__ import annotations

import re
import sys
import uuid
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from types import FunctionType
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import JVPNode, VJPNode, backward_pass, primitive_vjps
from autograd.extend import primitive
from autograd.tracer import box_types, isbox, new_box, notrace_primitives

from minilearn.engine import pickling
from minilearn.engine.checks import Array

Function = Callable[[list[Any]], Any]  # of a list of arrays
OUTERMOST, OUTER, INNER = -0.875, -0.75, -0.5  # a recording, a Hessian, a gradient
HINTS = (
    (
        "ArrayBox.*item assignment|converted to a scalar index",
        "autograd cannot follow an assignment into an array. Make a new one: for h[h < 0] = 0, "
        "write h = anp.where(h < 0, 0, h), with import autograd.numpy as anp.",
    ),
    (
        "ArrayBox|array element with a sequence",
        "autograd cannot follow plain NumPy or SciPy. Write import autograd.numpy as anp, and "
        "call anp.clip for np.clip, anp.where for np.where, and so on.",
    ),
)


def value_and_grad(function: Function, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """`function(arrays)`, which is one number, and its gradient for each array."""
    value, backward = vjp(function, arrays)
    return value, backward(1.0)


def vjp(
    function: Function, arrays: Sequence[Any], level: float = INNER
) -> tuple[Any, Callable[[Any], list[Any]]]:
    """`function(arrays)`, and a map from `cotangent` to the gradients of `sum(cotangent * it)`."""
    found: dict[int, Any] = {}
    try:
        result = function([new_box(a, level, _leaf(found, i)) for i, a in enumerate(arrays)])
    except (TypeError, ValueError, AttributeError) as error:
        _add_hint(error)
        raise
    traced = isbox(result) and result._trace == level

    def backward(cotangent: Any) -> list[Any]:
        if traced:
            backward_pass(cotangent, result._node)
        return [found.pop(i) if i in found else np.zeros(a.shape) for i, a in enumerate(arrays)]

    return result._value if traced else result, backward


def hvp(function: Function, arrays: Sequence[Array]) -> Callable[[Array], list[Array]]:
    """A map from `v` to `H v`, where H is the Hessian of a function that returns one number."""

    def gradient(boxes: list[Any]) -> Any:
        pieces = value_and_grad(function, boxes)[1]
        return anp.concatenate([anp.ravel(p) for p in pieces]) if len(pieces) > 1 else pieces[0]

    result, backward = vjp(gradient, arrays, OUTER)
    return lambda v: backward(v.reshape(np.shape(result)))


def _add_hint(error: Exception) -> None:
    """NumPy's own errors do not say why it cannot take a value that autograd is tracing."""
    hint = next((hint for signs, hint in HINTS if re.search(signs, str(error))), None)
    if hint and hint not in getattr(error, "__notes__", ()):
        error.add_note(hint)


def fused(function: Callable[..., Any]) -> Any:
    """autograd's `primitive`, for positional arguments alone and at a third of its overhead."""

    @wraps(function)
    def traced(*args: Any) -> Any:
        top = None  # a box of the innermost trace
        for arg in args:
            if type(arg) in box_types and (top is None or arg._trace > top._trace):
                top = arg
        if top is None:
            return function(*args)
        values, argnums, parents = list(args), [], []
        for i, arg in enumerate(args):
            if type(arg) in box_types and arg._trace == top._trace:
                values[i] = arg._value
                argnums.append(i)
                parents.append(arg._node)
        result, kind = traced(*values), type(top._node)
        if traced in notrace_primitives[kind]:
            return result
        return new_box(result, top._trace, kind(result, traced, values, {}, argnums, parents))

    vars(traced)["fun"] = function
    return traced


def constant(function: Callable[..., Any]) -> Any:
    """A primitive whose result counts as a constant: no gradient flows through it."""
    made = fused(function)
    for kind in (VJPNode, JVPNode):
        notrace_primitives[kind].add(made)
    return made


def _leaf(gradients: dict[int, Any], index: int) -> VJPNode:
    """A leaf of the graph, which files the gradient that reaches it."""

    def keep(gradient: Any) -> tuple[()]:
        gradients[index] = gradient
        return ()

    node = VJPNode.__new__(VJPNode)
    node.parents, node.vjp = (), keep
    return node


class _CountingNode:
    """A node that only counts. Plain NumPy may be traced one number at a time, for hours."""

    most: float

    def __init__(self, *call: Any) -> None:
        self.root: Any = call[-1][0].root if call else self
        if call:
            self.root.most -= 1
            if self.root.most < 0:
                raise OverflowError("too many operations")


notrace_primitives[_CountingNode] = notrace_primitives[VJPNode]


def why_untraceable(function: Function, arrays: list[Array], most: float) -> str:
    """What keeps autograd from tracing the function in `most` operations, if anything."""
    root = _CountingNode()
    root.most = most
    try:
        result = function([new_box(array, INNER, root) for array in arrays])
    except Exception as error:  # code that was not written for autograd fails in every way
        return f"{type(error).__name__}: {error}"
    return "" if isbox(result) else "its result is not connected to its input"


# A primitive that is pickled by value would lose its derivative rule, which autograd keeps apart.
_PROCESS = uuid.uuid4()
_unpickled: dict[Any, Any] = {}  # autograd never forgets a primitive, so each is made only once


def _reduce_primitive(item: Any) -> Any:
    if not isinstance(item, FunctionType) or item not in primitive_vjps:
        return None
    for name, module in list(sys.modules.items()):
        if name.startswith(("autograd.", "minilearn.")):
            for attribute, value in vars(module).items():
                if value is item:
                    return _imported, (name, attribute)
    state = vars(item)["fun"], primitive_vjps[item]
    key = vars(item).get("copy_of", (_PROCESS, id(item)))
    return _empty_primitive, (key,), state, None, None, _fill_primitive


def _imported(module: str, attribute: str) -> Any:
    return getattr(import_module(module), attribute)


def _empty_primitive(key: Any) -> Any:
    """Made in two steps, because a primitive's function and rule may refer back to it."""
    if key not in _unpickled:
        made = primitive(lambda *args, **kwargs: _unpickled[key].fun(*args, **kwargs))
        made.copy_of = key
        _unpickled.setdefault(key, made)
    return _unpickled[key]


def _fill_primitive(made: Any, state: tuple[Any, Any]) -> None:
    made.fun, primitive_vjps[made] = state


pickling.REDUCERS.append(_reduce_primitive)
