"""Recording the NumPy operations of a function, by giving it stand-ins for its arrays.

A `Tracer` stands in for an array. NumPy hands it every operation that it takes part in, through
`__array_ufunc__` and `__array_function__`, and it notes each one in a `Recording`. autograd
treats a tracer as an array, so a recording also holds the operations of the backward pass.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, partialmethod, wraps
from types import EllipsisType, NoneType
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
# On an array, these operators are the ufuncs that autograd calls, and are easier to read.
OPERATORS: dict[Any, Any] = {np.divide: operator.truediv, np.matmul: operator.matmul}
OPERATORS |= {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul}
LITERALS = (bool, int, float, str, slice, NoneType, EllipsisType)  # `repr` gives their source code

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


def refuse(what: str) -> NoReturn:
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
    is_effect: bool = False  # it must run in each call, even if its result is not used
    name: str = ""  # a name for it in the source code


class Recording:
    """The operations of one call, in order, and the variables that the call read and wrote."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}  # by operation and arguments, so that none is repeated
        self.reads: dict[Any, Node] = {}
        self.writes: dict[Any, Any] = {}
        self.constants: dict[int, tuple[Any, bytes]] = {}  # arrays, and their cells when first seen
        self.refusal: CompileError | None = None

    def add(
        self, function: Any, args: Any, kwargs: Any, example: Any, is_effect: bool = False
    ) -> Any:
        """Note an operation, and return tracers for its result, of which `example` is one."""
        arguments = map_leaves(self.node_of, (args, kwargs))
        node = Node(function, arguments[0], arguments[1], is_effect)
        key = node if is_effect else (function, repr(map_leaves(_identity, arguments)))
        return self.tracers(self.nodes.setdefault(key, node), example)

    def tracers(self, node: Node, example: Any) -> Any:
        """A tracer for the node. For a tuple, list or dict, the same nest of tracers."""
        item = lambda key: self.add(operator.getitem, (node, key), {}, example[key])  # noqa: E731
        if type(example) is dict:
            return {key: named(item(key), str(key)) for key in example}
        if isinstance(example, tuple | list):
            return getattr(example, "_make", type(example))(map(item, range(len(example))))
        return Tracer(node, self, example)

    def read(self, variable: Any) -> Any:
        if variable in self.writes:
            return self.writes[variable]
        stored = variable.stored
        if type(stored) is dict and any(type(v) in (list, dict) for v in stored.values()):
            refuse("an optimizer's state that nests lists or dicts. Give each array a key")
        node = self.reads.setdefault(variable, Node(getattr, (variable, "stored"), {}))
        return map_leaves(read_only, self.tracers(node, stored))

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


def _identity(leaf: Any) -> Any:
    return leaf if type(leaf) in LITERALS else f"object {id(leaf)}"


def read_only(tracer: Tracer) -> Tracer:
    """Forbid changes in place to an array that may share its memory with another."""
    if isinstance(tracer.example, np.ndarray):
        tracer.example.setflags(write=False)
    return tracer


def record(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply the function to the tracers' examples, note that, and return tracers for the result."""
    tracers: list[Tracer] = []

    def example_of(leaf: Any) -> Any:
        if type(leaf) is not Tracer:
            return leaf
        tracers.append(leaf)
        return leaf.example

    examples, options = map_leaves(example_of, (args, kwargs))
    name = getattr(function, "__name__", function)
    if name in DATA_DEPENDENT or (function is np.where and len(args) == 1):
        refuse(SHAPE_VARIES)
    if "out" in kwargs:
        refuse(IN_PLACE)
    called = getattr(type(examples[0]), function) if isinstance(function, str) else function
    result = called(*examples, **options)
    if result is None:
        refuse(IN_PLACE)
    if function in STATIC or name == "parse_einsum_input":  # autograd needs only its subscripts
        return result
    first = tracers[0]
    if _is_scaled_by_one(function, args, first) and _memory(first.example) == _memory(result):
        return Tracer(first.node, first.recording, result)
    traced = first.recording.add(function, args, kwargs, result)
    is_new = type(traced) is Tracer and getattr(result, "base", None) is None
    if not is_new or any(result is tracer.example for tracer in tracers):  # it may be a view
        map_leaves(read_only, (traced, tracers))
    return traced


def _is_scaled_by_one(function: Any, args: Any, tracer: Tracer) -> bool:
    """The backward pass starts from ones. Leaving out such factors changes no bit of the result."""
    if function is operator.mul or (function is operator.truediv and args[0] is tracer):
        factor = args[1] if args[0] is tracer else args[0]
        return type(factor) is not Tracer and np.all(np.equal(factor, 1)).item()
    return False


def _memory(value: Any) -> list[Any]:
    return [getattr(value, name, None) for name in ("__class__", "shape", "dtype", "strides")]


class Tracer:
    """Stands in for an array or a number. `example` is its value in the call that is recorded."""

    def __init__(self, node: Node, recording: Recording, example: Any) -> None:
        self.node, self.recording = node, recording
        self.example = example.view() if isinstance(example, np.ndarray) else example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` then takes the same branch as it does for the real value."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self.example, name)
        if name in ("shape", "ndim", "size", "dtype"):
            return attribute
        if name in ("item", "tolist", "tobytes"):
            refuse(USES_VALUE)
        return partial(record, name, self) if callable(attribute) else record(getattr, self, name)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(map(isbox, args)):
            return NotImplemented  # autograd goes first, and calls back with its values
        if method == "at":  # autograd uses it for the gradient of indexing
            return _in_place(args[0], ufunc.at, *args[1:])
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if isinstance(self.example, np.ndarray) and not kwargs:
            function = OPERATORS.get(function, function)
        return record(function, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.sum, np.reshape) and args and isinstance(args[0], np.ndarray):
            function = function.__name__  # the method is the same, and quicker to call
        return record(function, *args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        for part in index if type(index) is tuple else (index,):
            if type(part) is Tracer and np.result_type(part).kind == "b":
                refuse(SHAPE_VARIES)
        return record(operator.getitem, self, index)

    def __len__(self) -> int:
        return len(self.example)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def _refuse(self, what: str, *_: Any, **__: Any) -> NoReturn:
        refuse(what)

    __bool__ = __float__ = __int__ = __round__ = partialmethod(_refuse, USES_VALUE)
    __format__ = __str__ = __contains__ = __hash__ = __bool__
    __array__ = __index__ = partialmethod(_refuse, CONVERTS)
    __setitem__ = partialmethod(_refuse, IN_PLACE)


def _operate(tracer: Tracer, function: Any, *others: Any, is_reflected: bool = False) -> Any:
    if any(map(isbox, others)):
        return NotImplemented
    return record(function, *others, tracer) if is_reflected else record(function, tracer, *others)


def _in_place(target: Any, function: Any, *args: Any) -> Any:
    """`target += x` and the like: change a copy, and let the tracer stand for that copy."""
    if any(map(isbox, args)) or not isinstance(target, np.ndarray):
        return NotImplemented  # a number cannot change, so Python goes on with a = a + b
    if type(target) is not Tracer or not target.example.flags.writeable:
        refuse(IN_PLACE)
    vars(target).update(vars(record(changed_copy, function, target, *args)))
    return target


def changed_copy(function: Any, array: Any, *args: Any) -> Any:
    function(copy := array.copy("K"), *args)
    return copy


for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    operation = getattr(operator, f"__{name}__")
    setattr(Tracer, f"__{name}__", partialmethod(_operate, operation))
    setattr(Tracer, f"__r{name}__", partialmethod(_operate, operation, is_reflected=True))
    setattr(Tracer, f"__i{name}__", partialmethod(_in_place, getattr(operator, f"i{name}")))
for name in ("lt", "le", "gt", "ge", "eq", "ne", "xor", "neg", "pos", "abs", "invert"):
    setattr(Tracer, f"__{name}__", partialmethod(_operate, getattr(operator, name)))


class _TracerSpace(ArrayVSpace):
    """autograd adds gradients into the zeros of this space, so they must be traced too."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.example)
        arguments = self.shape, self.dtype
        self.zeros = lambda: tracer.recording.add(np.zeros, arguments, {}, np.zeros(*arguments))

    def __eq__(self, other: Any) -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype)


ArrayBox.register(Tracer)
VSpace.register(Tracer, _TracerSpace)


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record the function as one call. It may then look at its arguments' values."""

    @wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if recording.get() is not None and Tracer in map(type, args):
            return record(function, *args, **kwargs)
        return function(*args, **kwargs)

    return recorded


_prepared: set[Any] = set()


def prepare_autograd() -> None:
    """Make the primitives that no tracer can enter `opaque`. For real arrays, nothing changes.

    They are SciPy's, the user's own, and the few of autograd's that call `np.array`.
    """
    converters = [
        *(numpy_vjps.dot_adjoint_0, numpy_vjps.dot_adjoint_1, numpy_wrapper.parse_einsum_input),
        *(numpy_wrapper._array_from_scalar_or_array, numpy_wrapper.array_from_args),
    ]
    for primitive in {*trace_primitives_map.values(), *converters} - _prepared:
        _prepared.add(primitive)
        cell = primitive.__closure__[primitive.__code__.co_freevars.index("f_raw")]
        module = getattr(cell.cell_contents, "__module__", None) or "numpy"
        is_traceable = module.startswith(("numpy", "autograd")) and "scipy" not in module
        if primitive in converters or not (
            is_traceable or isinstance(cell.cell_contents, np.ufunc)
        ):
            cell.cell_contents = opaque(cell.cell_contents)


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
