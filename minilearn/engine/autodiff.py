"""Reverse-mode differentiation by autograd. Only this file uses its internals.

`autograd.grad` numbers its traces with one unlocked global, which threads corrupt, and its cost
grows with the square of the number of arrays. So we start the trace ourselves. All that happens
inside it is autograd's.
"""

from __future__ import annotations

import itertools
import re
import sys
import uuid
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from types import FunctionType
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import JVPNode, VJPNode, backward_pass, primitive_vjps
from autograd.extend import primitive
from autograd.tracer import box_types, isbox, new_box, notrace_primitives

from minilearn.engine.checks import Array
from minilearn.engine.tracing import as_float, getval, map_leaves, named, recording

Function = Callable[[list[Any]], Any]  # of a list of arrays

# A trace inside another needs a higher level, and autograd's own levels count from 0. So ours rise
# from -1, by a tiny amount for each trace that is started.
_traces = itertools.count(1)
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


def value_and_grad(
    function: Function, arrays: Sequence[Any], has_aux: bool = False
) -> tuple[Any, list[Any]]:
    """`function(arrays)`, which is one number, and its gradient for each array.

    With `has_aux`, the function returns that number and anything else, and both are returned.
    """
    result, level, backward = _trace(function, arrays)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True, the function must return a pair: (loss, extra).")
    value = _one_number(result[0] if has_aux else result)
    # A mean is differentiated as it is by hand: sum over the rows first, and divide last.
    is_traced = type(value) in box_types and value._trace == level
    count = getattr(value._node.vjp, "divisor", 1.0) if is_traced else 1.0
    gradients = [gradient / count for gradient in backward(value, count)]
    value = _unboxed(level, value)
    value = value if isbox(value) or value.__class__ is float else as_float(value)
    named(value, "loss")
    return (value, map_leaves(partial(_unboxed, level), result[1])) if has_aux else value, gradients


def vjp(function: Function, arrays: Sequence[Any]) -> tuple[Any, Callable[[Any], list[Any]]]:
    """`function(arrays)`, and a map from `cotangent` to the gradients of `sum(cotangent * it)`."""
    result, level, backward = _trace(function, arrays)
    return _unboxed(level, result), partial(backward, result)


def _trace(function: Function, arrays: Sequence[Any]) -> tuple[Any, float, Callable[..., Any]]:
    """Call the function on boxes. Return its result, their level, and the backward pass."""
    level = next(_traces) * 2.0**-50 - 1
    found: dict[int, Any] = {}
    try:
        result = function([new_box(a, level, _leaf(found, i)) for i, a in enumerate(arrays)])
    except (TypeError, ValueError, AttributeError) as error:
        _add_hint(error)
        raise

    def backward(end: Any, cotangent: Any) -> list[Any]:
        if isbox(end) and end._trace > level:
            raise TypeError(
                "value_and_gradient cannot be called inside autograd.grad. Take the outer "
                "gradient with value_and_gradient too."
            )
        if isbox(end) and end._trace == level:
            backward_pass(cotangent, end._node)
        return [found.pop(i) if i in found else anp.zeros_like(a) for i, a in enumerate(arrays)]

    return result, level, backward


def _unboxed(level: float, value: Any) -> Any:
    return value._value if isbox(value) and value._trace == level else value


def _one_number(value: Any) -> Any:
    if isinstance(plain := getval(value), float):
        return value
    if isinstance(plain, tuple | list | dict) or plain is None or np.size(plain) != 1:
        found = f"shape {plain.shape}" if hasattr(plain, "shape") else f"a {type(plain).__name__}"
        raise ValueError(
            f"The function returned {found}, but a gradient is that of one number. Return the "
            "mean or the sum, with autograd.numpy. To return (loss, extra), pass has_aux=True."
        )
    return anp.reshape(value, ()) if np.ndim(plain) else value


def hvp(function: Function, arrays: Sequence[Array]) -> Callable[[Array], list[Array]]:
    """A map from `v` to `H v`, where H is the Hessian of a function that returns one number."""

    def gradient(boxes: list[Any]) -> Any:
        pieces = value_and_grad(function, boxes)[1]
        return anp.concatenate([anp.ravel(p) for p in pieces]) if len(pieces) > 1 else pieces[0]

    result, backward = vjp(gradient, arrays)
    return lambda v: backward(v.reshape(np.shape(result)))


def _add_hint(error: Exception) -> None:
    """NumPy's own errors do not say why it cannot take a value that autograd is tracing."""
    hint = next((hint for signs, hint in HINTS if re.search(signs, str(error))), None)
    if hint and hint not in getattr(error, "__notes__", ()):
        error.add_note(hint)


def fused(function: Callable[..., Any]) -> Any:
    """autograd's `primitive`, for positional arguments alone and at a third of its overhead.

    An `opaque` function stays so, and is called directly when nothing is being recorded.
    """
    plain = getattr(function, "__wrapped__", function)

    @wraps(function)
    def traced(*args: Any) -> Any:
        top, boxes = None, 0  # a box of the innermost trace, and how many boxes there are
        for arg in args:
            if type(arg) in box_types:
                top, boxes = arg if top is None or arg._trace > top._trace else top, boxes + 1
        call = plain if recording.get() is None else function
        if top is None:
            return call(*args)
        values, argnums, parents = list(args), [], []
        for i, arg in enumerate(args):
            if type(arg) in box_types and arg._trace == top._trace:
                values[i] = arg._value
                argnums.append(i)
                parents.append(arg._node)
                boxes -= type(arg._value) not in box_types
        result, kind = (traced if boxes else call)(*values), type(top._node)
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
    """A leaf of the graph, which keeps the gradient that reaches it in `gradients[index]`."""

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
        result = function([new_box(array, next(_traces) * 2.0**-50 - 1, root) for array in arrays])
    except Exception as error:  # code that was not written for autograd fails in every way
        return f"{type(error).__name__}: {error}"
    return "" if isbox(result) else "its result is not connected to its input"


# A primitive that is pickled by value would lose its derivative rule, which autograd keeps apart.
_PROCESS = uuid.uuid4()
_unpickled: dict[Any, Any] = {}  # autograd never forgets a primitive, so each is made only once


def reduce_primitive(item: Any) -> Any:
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
