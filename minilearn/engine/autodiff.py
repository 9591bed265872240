"""Reverse-mode differentiation by autograd. This file and tracing.py use its internals.

`autograd.grad` numbers its traces with one unlocked global, which threads corrupt, and its cost
grows with the square of the number of arrays. So we start the trace ourselves. All that happens
inside it is autograd's.
"""

from __future__ import annotations

import itertools
import re
import uuid
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import VJPNode, backward_pass, primitive_vjps
from autograd.extend import defvjp_argnums, primitive
from autograd.tracer import box_types, isbox, new_box, notrace_primitives

from minilearn.engine.checks import Array
from minilearn.engine.tracing import as_float, getval, map_leaves, named, opaque, recording

Function = Callable[[list[Any]], Any]  # of a list of arrays

# A trace inside another needs a higher level, and autograd's own levels count from 0. So ours rise
# from -1, by a tiny amount for each trace that is started.
_levels = itertools.count(-1 + 2.0**-50, 2.0**-50)
# NumPy's own errors do not say why it cannot take a value that autograd is tracing.
UNTRACEABLE = re.compile("ArrayBox|converted to a scalar index|array element with a sequence")
HINT = (
    "autograd can follow neither plain NumPy or SciPy, nor an assignment into an array. Write "
    "import autograd.numpy as anp, and then anp.clip for np.clip, h = anp.where(h < 0, 0, h) for "
    "h[h < 0] = 0, and so on."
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
    level = next(_levels)
    found: dict[int, Any] = {}
    try:
        result = function([new_box(a, level, _leaf(found, i)) for i, a in enumerate(arrays)])
    except (TypeError, ValueError, AttributeError) as error:
        if UNTRACEABLE.search(str(error)) and HINT not in getattr(error, "__notes__", ()):
            error.add_note(HINT)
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


def fused(*rules: Callable[..., Any], is_opaque: bool = True) -> Any:
    """Make a function a primitive. `rules[i](g, result, *args)` is the gradient of argument i.

    `jit` records it as one call if it is opaque, and otherwise records the operations inside it.
    """
    return partial(_primitive, rules, is_opaque)


def _primitive(rules: Sequence[Any], is_opaque: bool, function: Callable[..., Any]) -> Any:
    """autograd's `primitive`, for positional arguments alone and at a third of its overhead."""
    recorded = opaque(function) if is_opaque else function

    @wraps(function)
    def traced(*args: Any) -> Any:
        top = None  # a box of the innermost trace
        for arg in args:
            if type(arg) in box_types and (top is None or arg._trace > top._trace):
                top = arg
        if top is None:
            return function(*args) if recording.get() is None else recorded(*args)
        values, argnums, parents = list(args), [], []
        for i, arg in enumerate(args):
            if type(arg) in box_types and arg._trace == top._trace:
                values[i] = arg._value
                argnums.append(i)
                parents.append(arg._node)
        result = traced(*values)
        node = type(top._node)(result, traced, values, {}, argnums, parents)
        return new_box(result, top._trace, node)

    def backward(argnums: list[int], result: Any, args: list[Any], kwargs: Any) -> Any:
        return lambda g: [rules[i](g, result, *args) for i in argnums]

    defvjp_argnums(traced, backward)
    vars(traced)["fun"] = function
    return traced


def _leaf(gradients: dict[int, Any], index: int) -> VJPNode:
    """A leaf of the graph, which keeps the gradient that reaches it in `gradients[index]`."""

    def keep(gradient: Any) -> tuple[()]:
        gradients[index] = gradient
        return ()

    node = VJPNode.__new__(VJPNode)
    node.parents, node.vjp = (), keep
    return node


def why_untraceable(function: Function, arrays: list[Array], most: float) -> str:
    """What keeps autograd from tracing the function in `most` operations, if anything."""
    level, operations = next(_levels), itertools.count()

    class CountingNode:  # plain NumPy may be traced one number at a time, for hours
        def __init__(self, *call: Any) -> None:
            if next(operations) > most:
                raise OverflowError("too many operations")

    root = CountingNode()
    notrace_primitives[CountingNode] = notrace_primitives[VJPNode]
    try:
        result = function([new_box(array, level, root) for array in arrays])
    except Exception as error:  # code that was not written for autograd fails in every way
        return f"{type(error).__name__}: {error}"
    finally:
        del notrace_primitives[CountingNode]
    return "" if isbox(result) else "its result is not connected to its input"


_PROCESS = uuid.uuid4()  # with a primitive's id, it names that primitive on any worker


def reduce_primitive(item: Any) -> Any:
    """Pickle a primitive together with its derivative rule, which autograd keeps apart from it."""
    has_rule = isinstance(item, FunctionType) and item in primitive_vjps
    if not (has_rule and hasattr(item, "_is_autograd_primitive")):  # a `fused` one is imported
        return None
    state, key = (vars(item)["fun"], primitive_vjps[item]), (_PROCESS, id(item))
    return _empty_primitive, (getattr(item, "copy_of", key),), state, None, None, _fill_primitive


@cache  # autograd never forgets a primitive, so each is made only once
def _empty_primitive(key: Any) -> Any:
    """Made in two steps, because a primitive's function and rule may refer back to it."""
    made: Any = primitive(lambda *args, **kwargs: made.fun(*args, **kwargs))
    made.copy_of = key
    return made


def _fill_primitive(made: Any, state: tuple[Any, Any]) -> None:
    made.fun, primitive_vjps[made] = state
