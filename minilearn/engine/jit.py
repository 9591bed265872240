"""`jit`: record a function of arrays once, and from then on run it as straight-line NumPy."""

from __future__ import annotations

import inspect
import operator
import pickle
import random
import sys
from collections.abc import Callable
from contextvars import Context
from functools import update_wrapper
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from autograd.tracer import isbox

from minilearn.engine.compiler import Source, write_source
from minilearn.engine.forward import current
from minilearn.engine.matrix import is_sparse
from minilearn.engine.tracing import (
    IN_PLACE,
    CompileError,
    Recording,
    map_leaves,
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
    "the function's own random draws, an iterator, or anything else that differs from call to "
    "call. Make the numbers outside and pass them as an argument, or use ml.Dropout"
)
CHANGES = (
    "a function that changes a variable, an attribute, a list or a dict outside it, or one that "
    "it is given. Return the value, and keep it outside the function, as in "
    "losses.append(step(x, y))"
)
UNWATCHED = (
    "# Not compiled: the function refers to more than can be checked for changes in each call.\n"
    "# Pass large arrays as arguments.\n"
)


def jit(function: Callable[..., Any]) -> Compiled:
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
    return Compiled(function)


class Program(NamedTuple):
    """The code for arguments of one shape. If `function` is None, the plain function runs."""

    function: Callable[..., Any] | None
    source: str
    watch: Watch  # the program holds while this is unchanged
    generators: list[Any]  # the bit generators that it draws from


class Compiled:
    """A function, with its compiled programs by the shapes and types of the arguments.

    The trainer passes `after`. Then nothing is compiled before that many calls, a function that
    cannot be compiled runs as it is, and objects of the `ignored` types are not watched.
    """

    # In slots, these are no part of what an outer `jit` watches.
    __slots__ = ("__dict__", "after", "context", "credit", "ignored", "programs", "source")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Any, after: int | None = None, ignored: tuple[type, ...] = ()):
        update_wrapper(self, function, updated=())
        self.after, self.ignored, self.credit, self.source = after, ignored, MAX_CREDIT, ""
        self.programs: dict[Any, Program] = {}
        # Programs run in this context, which is quicker to enter than np.errstate. What NumPy would
        # warn of is an error in it, and so is left to the plain function. The trainer never warns.
        self.context = Context()
        self.context.run(np.seterr, all="raise" if after is None else "ignore", under="ignore")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            bound = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        # Inside a gradient or a recording, the plain function runs, so that they see what it does.
        is_nested = current.get() is not None or recording.get() is not None
        if not (kwargs or is_nested) and (program := self._program_for(args)):
            function, self.source, _, generators = program
            states = generators and [generator.state for generator in generators]
            try:
                if function:
                    return self.context.copy().run(function, *args)
            except Exception:  # nothing is stored yet, so the plain function can meet the error
                for generator, state in zip(generators, states):
                    generator.state = state
        return self.__wrapped__(*args, **kwargs)

    def _program_for(self, args: tuple[Any, ...]) -> Program | None:
        key = tuple([(a.shape, a.dtype) if type(a) is np.ndarray else _key(a) for a in args])
        self.credit += 1
        if (program := self.programs.get(key)) and program.watch.is_unchanged():
            return program
        if self.after:
            self.after -= 1
            return None
        if self.credit < COST or any(map(isbox, args)):
            return None
        self.credit = min(self.credit, MAX_CREDIT) - COST
        try:
            program = _compile(self.__wrapped__, args, self.ignored)
        except CompileError:
            if self.after is None:
                raise
            program = Program(None, "", Watch(), [])
        except Exception:
            return None  # the plain function raises it too, after all that it does before
        self.programs = (self.programs if len(self.programs) < MAX_PROGRAMS else {}) | {
            key: program
        }
        return program

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, it is given `self`."""
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({getattr(self, '__name__', self.__wrapped__)})"

    def __reduce__(self) -> Any:
        """A copy compiles its own copy of the function. A decorated function is found by name."""
        module = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        return name if getattr(module, name, None) is self else (jit, (self.__wrapped__,))


def _is_traced(argument: Any) -> bool:
    """Arrays and floats may differ from call to call. Whole numbers and all else are settings."""
    return isinstance(argument, np.ndarray | np.generic | float) or is_sparse(argument)


def _key(argument: Any) -> Any:
    kind = type(argument)
    if argument is None or kind is float:
        return kind
    if isinstance(argument, int | str | range):
        return kind, argument
    if isinstance(argument, tuple | list | dict):
        items = argument.items() if isinstance(argument, dict) else enumerate(argument)
        return kind, *[(name, _key(item)) for name, item in items]
    if not hasattr(kind, "shape"):
        return id(argument)
    if not (_is_traced(argument) or isbox(argument)):
        refuse(f"a {kind.__name__} as an argument. Pass NumPy arrays, as from .to_numpy()")
    return kind, argument.shape, argument.dtype


def _compile(function: Any, args: tuple[Any, ...], ignored: tuple[type, ...]) -> Program:
    """Record twice. Anything that differs in the second recording would differ in every call."""
    first, _ = _record(function, args)
    settings = map_leaves(lambda leaf: None if _is_traced(leaf) else leaf, args)
    watch = Reachable([function, settings], ignored)
    if not (watch.is_complete and watch.is_unchanged()):
        return Program(None, UNWATCHED, Watch(), [])
    states = _states(watch.generators)
    source, variables = _record(function, args)
    if states != _states(watch.generators) or (watch.calls_next and watch.has_iterator):
        refuse(DRAWS)
    if not watch.is_unchanged():
        refuse(CHANGES)
    if source.text != first.text or _constants(source) != _constants(first):
        refuse(DRAWS)
    for variable in variables:
        watch.add_container(vars(variable))
    used = [item for item in source.namespace.values() if isinstance(item, np.random.Generator)]
    return Program(source.define(), source.text, watch, [rng.bit_generator for rng in used])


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
    given = [*map(_unpacked, inputs, args)]
    before, _alive = map_leaves(id, given), map_leaves(lambda leaf: leaf, given)
    token = recording.set(active)
    try:
        result = function(*given)
    finally:
        recording.reset(token)
        if active.refusal:  # even if NumPy or the function has caught it
            raise active.refusal from None
    if map_leaves(id, given) != before:
        refuse(CHANGES)
    if any(array.tobytes() != cells for array, cells in active.constants.values()):
        refuse(IN_PLACE)
    name, nodes = getattr(function, "__name__", ""), [tracer.node for tracer in inputs]
    source = write_source(name if name.isidentifier() else "step", active, nodes, result)
    return source, {*active.reads, *active.writes}


def _unpacked(tracer: Any, argument: Any) -> Any:
    """The argument with a tracer in place of each array and float in it."""
    if not isinstance(argument, tuple | list | dict):
        tracer.is_shared = True
        return tracer if _is_traced(argument) else argument
    items = {}
    for key in argument if isinstance(argument, dict) else range(len(argument)):
        example = tracer.recording.input(argument[key]).node.example
        item = tracer.recording.add(operator.getitem, (tracer, key), {}, example)
        items[key] = _unpacked(item, argument[key])
    if isinstance(argument, dict):
        return items
    return getattr(argument, "_make", type(argument))(items.values())
