"""`jit`: record a function of arrays once, and from then on run it as straight-line NumPy."""

from __future__ import annotations

import inspect
import itertools
import operator
import pickle
import random
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
from autograd.tracer import box_types, isbox

from minilearn.engine.compiler import Source, write_source
from minilearn.engine.forward import current
from minilearn.engine.matrix import is_sparse
from minilearn.engine.tracing import (
    IN_PLACE,
    CompileError,
    Recording,
    prepare_autograd,
    recording,
    refuse,
)
from minilearn.engine.watch import Reachable, Watch

# Compiling takes about as long as 30 plain calls. It costs COST credits, each call earns one, and
# without credit the plain function runs. So even a function that always changes is hardly slowed.
COST, MAX_CREDIT = 256, 4096
MAX_PROGRAMS = 32  # for different shapes of the arguments

DRAWS = (
    "the function's own random draws, or anything else that differs from call to call. Make the "
    "numbers outside and pass them as an argument, or use ml.Dropout"
)
CHANGES = (
    "a function that changes a variable, an attribute or a list outside it. Return the value, "
    "and keep it outside the function, as in losses.append(step(x, y))"
)
TOO_LARGE = (
    "# Not compiled: the function refers to more data than can be checked for changes in each\n"
    "# call. Pass large arrays as arguments.\n"
)


def jit(function: Callable[..., Any]) -> Any:
    """Compile a function of arrays that uses models, losses, gradients and gradient optimizers.

    The result is that of the plain function, bit for bit. It is compiled again for arguments of
    another shape, and after a change to anything that it refers to. What cannot be compiled, such
    as a Python branch on an array, is a `TypeError`. `source` holds the code of the latest call.

    >>> step = jit(lambda x, y: np.exp(x) * y)
    >>> step(np.zeros(2), 3.0)
    array([3., 3.])
    >>> print(step.source, end="")
    def step(x, y):
        return np.exp(x) * y
    """
    programs = Programs(function)

    @wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            bound = inspect.signature(function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if kwargs or (program := programs.find(args)) is None:
            return function(*args, **kwargs)
        compiled.source = program.source  # type: ignore[attr-defined]
        return program.context.copy().run(program.function, *args)

    compiled.source = ""  # type: ignore[attr-defined]
    return compiled


def jit_if_possible(function: Any, after: int, ignored: tuple[type, ...] = ()) -> Any:
    """As `jit`, but only `after` so many calls, and the plain function wherever `jit` would fail.

    Objects of the `ignored` types are not watched for changes.
    """
    programs, calls = Programs(function, ignored, is_optional=True), itertools.count()

    def compiled(*args: Any) -> Any:
        if next(calls) < after or (program := programs.find(args)) is None:
            return function(*args)
        return program.context.copy().run(program.function, *args)

    return compiled


class Program(NamedTuple):
    function: Callable[..., Any]
    source: str
    watch: Watch  # the program holds while this is unchanged
    context: Context  # in which NumPy gives no warnings; entering it is quicker than np.errstate


class Programs:
    """The compiled versions of one function, by the shapes and types of its arguments."""

    __slots__ = ("by_key", "credit", "function", "ignored", "is_optional")

    def __init__(
        self, function: Any, ignored: tuple[type, ...] = (), is_optional: bool = False
    ) -> None:
        self.function, self.credit = function, MAX_CREDIT
        self.ignored, self.is_optional = ignored, is_optional
        self.by_key: dict[Any, Program] = {}

    def find(self, args: tuple[Any, ...]) -> Program | None:
        """The program for these arguments, or None if the plain function should run."""
        if current.get() is not None or recording.get() is not None:
            return None  # an outer gradient or recording must see what the function does
        key = tuple([(a.shape, a.dtype) if type(a) is np.ndarray else _key(a) for a in args])
        self.credit += 1
        if (program := self.by_key.get(key)) and program.watch.is_unchanged():
            return program
        if self.credit < COST or any(map(isbox, args)):
            return None
        self.credit = min(self.credit, MAX_CREDIT) - COST
        if len(self.by_key) >= MAX_PROGRAMS:
            self.by_key = {}
        try:
            program = _compile(self.function, args, self.ignored)
        except CompileError:
            if not self.is_optional:
                raise
            program = _plain(self.function, "")
        except Exception:
            return None  # the plain function raises the error, after all that it does before it
        self.by_key[key] = program
        return program


def _is_traced(argument: Any) -> bool:
    """Arrays and floats may differ from call to call. Whole numbers and all else are settings."""
    return isinstance(argument, np.ndarray | np.generic | float) or is_sparse(argument)


def _key(argument: Any) -> Any:
    kind = type(argument)
    if argument is None or kind is float or kind in box_types:
        return kind
    if kind is bool:
        return argument
    if isinstance(argument, tuple | list | dict):
        items = argument.items() if isinstance(argument, dict) else enumerate(argument)
        return kind, *[(name, _key(item)) for name, item in items]
    if _is_traced(argument):
        return kind, argument.shape, argument.dtype
    if hasattr(kind, "__array__"):
        refuse(f"a {kind.__name__} as an argument. Pass NumPy arrays, as from .to_numpy()")
    return (kind, argument) if isinstance(argument, int | str | range) else id(argument)


def _compile(function: Any, args: tuple[Any, ...], ignored: tuple[type, ...]) -> Program:
    """Record twice. Anything that differs in the second recording would differ in every call."""
    first, _ = _record(function, args)
    watch = Reachable([function, *_settings(args)], ignored)
    if not watch.is_complete:
        return _plain(function, TOO_LARGE)
    generators = _states(watch.generators)
    source, variables = _record(function, args)
    if generators != _states(watch.generators):
        refuse(DRAWS)
    if not watch.is_unchanged():
        refuse(CHANGES)
    if source.text != first.text or _constants(source) != _constants(first):
        refuse(DRAWS)
    for variable in variables:
        watch.add_container(vars(variable))
    with np.errstate(all="ignore"):
        return Program(source.define(), source.text, watch, copy_context())


def _plain(function: Any, source: str) -> Program:
    return Program(function, source, Watch(), copy_context())


def _settings(tree: Any) -> list[Any]:
    """The arguments that are not traced."""
    if isinstance(tree, tuple | list | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in _settings(item)]
    return [] if _is_traced(tree) else [tree]


def _states(generators: list[Any]) -> bytes:
    return pickle.dumps((generators, np.random.get_state(), random.getstate()))  # noqa: NPY002


def _constants(source: Source) -> list[bytes]:
    values = source.namespace.values()
    return [value.tobytes() for value in values if isinstance(value, np.ndarray | np.generic)]


@np.errstate(all="ignore")
def _record(function: Any, args: tuple[Any, ...]) -> tuple[Source, set[Any]]:
    """Call the function on tracers, which changes no variable. Return its code and variables."""
    prepare_autograd()
    active = Recording()
    names = [*inspect.signature(function).parameters, *["argument"] * len(args)]
    inputs = [active.input(argument, name) for argument, name in zip(args, names)]
    nodes = [tracer.node for tracer in inputs]
    token = recording.set(active)
    try:
        result = function(*map(_unpacked, inputs, args))
    except (ValueError, TypeError) as error:
        if isinstance(error.__cause__, CompileError):  # NumPy wraps it in an error of its own
            raise error.__cause__ from None
        raise
    finally:
        recording.reset(token)
    if any(array.tobytes() != cells for array, cells in active.constants.values()):
        refuse(IN_PLACE)
    name = getattr(function, "__name__", "")
    source = write_source(name if name.isidentifier() else "step", active, nodes, result)
    return source, {*active.reads, *active.writes}


def _unpacked(tracer: Any, argument: Any) -> Any:
    """The argument with a tracer in place of each array and float in it."""
    if isinstance(argument, tuple | list | dict):
        keys = argument if isinstance(argument, dict) else range(len(argument))
        items = [_unpacked(_item(tracer, key), argument[key]) for key in keys]
        if isinstance(argument, dict):
            return dict(zip(argument, items))
        return getattr(argument, "_make", type(argument))(items)
    return tracer if _is_traced(argument) else argument


def _item(container: Any, key: Any) -> Any:
    example = container.recording.input(container.node.example[key]).node.example
    tracer = container.recording.add(operator.getitem, (container, key), {}, example)
    tracer.is_shared = True
    return tracer
