"""Recording the NumPy operations of a function, by giving it stand-ins for its arrays.

A `Tracer` stands in for an array. NumPy hands it every operation that it takes part in, through
`__array_ufunc__` and `__array_function__`, and it notes each one in a `Recording`. autograd
treats a tracer as an array, so a recording also holds the operations of the backward pass.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NoReturn

import numpy as np
from autograd.extend import VSpace
from autograd.numpy import numpy_vjps, numpy_wrapper
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import box_types, isbox, trace_primitives_map

# These depend on shapes and types alone, which are the same in every call of one recording.
STATIC = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
# The shapes of these results depend on the values in an array.
DATA_DEPENDENT = {
    "argwhere", "bincount", "compress", "delete", "extract", "flatnonzero", "intersect1d",
    "nonzero", "setdiff1d", "setxor1d", "trim_zeros", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values",
}  # fmt: skip

USES_VALUE = (
    "a Python branch on, or a Python use of, a value that varies between calls: an array, a float "
    "argument or a step count. Write anp.where(condition, a, b) for an if, anp.minimum for min and "
    "anp.sqrt for math.sqrt, or return the value and look at it outside the function"
)
CONVERTS = (
    "np.array(a) or np.asarray(a), a list in place of an array, or a fixed array that is indexed "
    "by an argument. Write anp.array(a) or anp.stack([a, b]), with import autograd.numpy as anp. "
    "For X[rows], pass X as an argument too, or select the rows outside the function"
)
IN_PLACE = (
    "a change of an array in place. Make a new array: write a = a + b for a += b, and "
    "a = anp.where(mask, b, a) for a[mask] = b"
)
SHAPE_VARIES = (
    "a result whose shape depends on the values in an array, as that of a[mask] does. Keep the "
    "shape, as in anp.sum(anp.where(mask, a, 0)) / anp.sum(mask)"
)


class CompileError(TypeError):
    """The function does something that a recording could not repeat."""


def refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    error = CompileError(f"jit cannot follow {what}.")
    if active := recording.get():
        active.refusal = error
    raise error


def getval(value: Any) -> Any:
    """The value inside autograd's boxes. This is autograd's `getval`, at a third of the cost."""
    while type(value) in box_types:
        value = value._value
    return value


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest of tuples, lists and dicts, with `function` applied to all else in it."""
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if issubclass(type(tree), tuple | list):
        return getattr(tree, "_make", type(tree))([map_leaves(function, item) for item in tree])
    return function(tree)


@dataclass(eq=False)
class Node:
    """One value in a recording: `function(*args, **kwargs)`, or an input if `function` is None."""

    function: Any  # a string is the name of a method of the first argument
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # the value that it had while it was recorded
    name: str = ""  # a name for it in the source code
    is_effect: bool = False  # it must run in each call, even if its result is not used


@dataclass
class Recording:
    """The operations of one call, in order, and the variables that the call read and wrote."""

    nodes: list[Node] = field(default_factory=list)
    reads: dict[Any, Any] = field(default_factory=dict)  # the tracers for each variable's value
    writes: dict[Any, Any] = field(default_factory=dict)
    constants: dict[int, tuple[Any, bytes]] = field(default_factory=dict)  # arrays, as first seen
    refusal: CompileError | None = None

    def input(self, value: Any, name: str = "") -> Tracer:
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False  # so that recording can never damage the real array
        return Tracer(Node(None, (), {}, value, name), self, is_shared=True)

    def read(self, variable: Any) -> Any:
        if variable in self.writes:
            return self.writes[variable]
        if variable not in self.reads:
            self.reads[variable] = map_leaves(self.input, variable.stored)
        return self.reads[variable]

    def write(self, variable: Any, value: Any) -> None:
        for leaf in value.values() if type(value) is dict else [value]:
            if type(leaf) is Tracer:
                leaf.is_shared = True
        self.writes[variable] = value

    def add(self, function: Any, args: Any, kwargs: Any, example: Any, **options: Any) -> Tracer:
        args, kwargs = map_leaves(self.node_of, (args, kwargs))
        node = Node(function, args, kwargs, example, **options)
        self.nodes.append(node)
        return Tracer(node, self)

    def node_of(self, leaf: Any) -> Any:
        """A tracer's node. Anything else is a constant, and stands for itself."""
        if type(leaf) is Tracer:
            if leaf.recording is not self:
                refuse("a value that an earlier call kept outside the function. Return it instead")
            return leaf.node
        if isinstance(leaf, np.ndarray) and id(leaf) not in self.constants:
            self.constants[id(leaf)] = leaf, leaf.tobytes()
        return leaf


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def record(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply the function to the tracers' examples, note that, and return tracers for the result."""
    tracers: list[Tracer] = []

    def example_of(leaf: Any) -> Any:
        if type(leaf) is not Tracer:
            return leaf
        tracers.append(leaf)
        return leaf.node.example

    examples, options = map_leaves(example_of, (args, kwargs))
    if function in STATIC:
        return function(*examples, **options)
    name = getattr(function, "__name__", function)
    if name in DATA_DEPENDENT or (function is np.where and len(args) == 1):
        refuse(SHAPE_VARIES)
    if "out" in kwargs:
        refuse(IN_PLACE)
    if isinstance(function, str):
        result = getattr(examples[0], function)(*examples[1:], **options)
    else:
        result = function(*examples, **options)
    if result is None:
        refuse(IN_PLACE)
    traced = tracers[0].recording.add(function, args, kwargs, result)
    if isinstance(result, tuple | list):
        items = [record(operator.getitem, traced, i) for i in range(len(result))]
        for tracer in (*tracers, *items):
            tracer.is_shared = True
        return getattr(result, "_make", type(result))(items)
    if isinstance(result, np.ndarray):
        for tracer in tracers:
            if result.base is not None or result is tracer.node.example:  # a view
                tracer.is_shared = traced.is_shared = True
    return traced


class Tracer:
    """Stands in for an array or a number while a function is recorded."""

    __slots__ = ("__weakref__", "is_shared", "node", "recording")

    def __init__(self, node: Node, recording: Recording, is_shared: bool = False) -> None:
        self.node, self.recording = node, recording
        self.is_shared = is_shared  # another array may have the same memory

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` then takes the same branch as it does for the real value."""
        return type(self.node.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self.node.example, name)
        if name in ("shape", "ndim", "size", "dtype"):
            return attribute
        if name in ("item", "tolist", "tobytes"):
            refuse(USES_VALUE)
        return partial(record, name, self) if callable(attribute) else record(getattr, self, name)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(map(isbox, args)):
            return NotImplemented  # autograd goes first, and calls back with its values
        if method == "at":  # autograd uses it for the gradient of indexing
            return _in_place(ufunc.at, *args)
        return record(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return record(function, *args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        for part in index if type(index) is tuple else (index,):
            if type(part) is Tracer and np.result_type(part).kind == "b":
                refuse(SHAPE_VARIES)
        return record(operator.getitem, self, index)

    def __len__(self) -> int:
        return len(self.node.example)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tracer(shape={np.shape(self)})"


def _binary(function: Any, left: Any, right: Any) -> Any:
    return NotImplemented if isbox(left) or isbox(right) else record(function, left, right)


def _in_place(function: Any, target: Any, *args: Any) -> Any:
    """Change a copy, and let the tracer stand for that copy from now on."""
    if any(map(isbox, args)) or not isinstance(target, np.ndarray):
        return NotImplemented  # a number cannot change, so Python goes on with a = a + b
    if type(target) is not Tracer or target.is_shared:
        refuse(IN_PLACE)
    target.node = record(changed_copy, function, target, *args).node
    return target


def changed_copy(function: Any, array: Any, *args: Any) -> Any:
    function(copy := array.copy("K"), *args)
    return copy


def _define_operators() -> None:
    def define(name: str, function: Callable[..., Any], first: Any, swap: bool = False) -> None:
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(first, *(args[::-1] if swap else args), **kwargs)

        setattr(Tracer, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
        define(name, _binary, getattr(operator, f"__{name}__"))
        define(f"r{name}", _binary, getattr(operator, f"__{name}__"), swap=True)
        define(f"i{name}", _in_place, getattr(operator, f"__i{name}__"))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "xor"):
        define(name, _binary, getattr(operator, name))
    for name in ("neg", "pos", "abs", "invert"):
        define(name, record, getattr(operator, name))
    for name in ("bool", "float", "int", "round", "format", "str", "contains", "hash"):
        define(name, refuse, USES_VALUE)
    define("index", refuse, CONVERTS)
    define("array", refuse, CONVERTS)
    define("setitem", refuse, IN_PLACE)


class _TracerSpace(ArrayVSpace):
    """autograd adds gradients into the zeros of this space, so they must be traced too."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.node.example)
        self.zeros = lambda: tracer.recording.add(
            np.zeros, (self.shape, self.dtype), {}, np.zeros(self.shape, self.dtype)
        )

    def __eq__(self, other: Any) -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype)


_define_operators()
ArrayBox.register(Tracer)
VSpace.register(Tracer, _TracerSpace)


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record the function as one call. It may then look at its arguments' values."""

    @wraps(function)
    def recorded(*args: Any) -> Any:
        return record(function, *args) if Tracer in map(type, args) else function(*args)

    return recorded


_prepared: set[Any] = set()


def prepare_autograd() -> None:
    """Have the primitives that no tracer can enter recorded as one call each.

    They are SciPy's, the user's own, and the few of autograd's that call `np.array`. For real
    arrays, nothing changes.
    """
    converters = [
        *(numpy_vjps.dot_adjoint_0, numpy_vjps.dot_adjoint_1, numpy_wrapper.parse_einsum_input),
        *(numpy_wrapper._array_from_scalar_or_array, numpy_wrapper.array_from_args),
    ]
    for primitive in {*trace_primitives_map.values(), *converters} - _prepared:
        _prepared.add(primitive)
        cell = primitive.__closure__[primitive.__code__.co_freevars.index("f_raw")]
        module = getattr(function := cell.cell_contents, "__module__", None) or "numpy"
        is_traceable = module.startswith(("numpy", "autograd")) and "scipy" not in module
        if primitive in converters or not (is_traceable or isinstance(function, np.ufunc)):
            cell.cell_contents = partial(_as_one_call, function)


def _as_one_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if Tracer not in map(type, args):
        return function(*args, **kwargs)
    if function.__name__ == "parse_einsum_input":  # its caller needs only the subscripts
        return function(*[a.node.example if type(a) is Tracer else a for a in args])
    return record(function, *args, **kwargs)


def effect(function: Callable[..., Any], example: Any = None) -> Callable[..., Any]:
    """Have compiled code call the function each time, as a check or a random draw needs.

    It is not called during the recording, where `example` stands in for its result.
    """

    @wraps(function)
    def recorded(*args: Any) -> Any:
        if (active := recording.get()) is None:
            return function(*args)
        return active.add(function, map_leaves(getval, args), {}, example, is_effect=True)

    return recorded


def named(value: Any, name: str) -> Any:
    """`value`. If it is being recorded, the source code will call it `name`."""
    if type(value) is Tracer and not value.node.name:
        value.node.name = name
    return value


as_float = opaque(float)
