"""`jit`: record a function of arrays once, and from then on run it as straight-line NumPy."""

from __future__ import annotations

import ast
import inspect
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

from minilearn.engine import tracing
from minilearn.engine.compiler import Source
from minilearn.engine.forward import current
from minilearn.engine.matrix import is_sparse
from minilearn.engine.tracing import CompileError, Node, map_leaves, recording, refuse
from minilearn.engine.watch import Reachable, Watch

# A function keeps this many programs, for arguments of different shapes. Once it has compiled so
# many, it compiles at most once in PAUSE calls, so even one that always changes is hardly slowed.
MAX_PROGRAMS, PAUSE = 24, 256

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

    >>> step = jit(lambda x, y: np.exp(x).sum() * y)
    >>> float(step(np.zeros(2), 3.0))
    6.0
    >>> print(step.source)
    def step(x, y):
        result = np.exp(x).sum() * y
        return result
    """
    return Compiled(function)


class Program(NamedTuple):
    """The code for arguments of one shape. If `function` is None, the plain function runs."""

    function: Callable[..., Any] | None
    text: str
    watch: Watch  # the program holds while this is unchanged
    generators: list[Any]  # the bit generators that it draws from


class Compiled:
    """A function, with its compiled programs by the shapes and types of the arguments.

    The trainer passes `after`. Then nothing is compiled before that many calls, a function that
    cannot be compiled runs as it is, and objects of the `ignored` types are not watched.
    """

    # In slots, these are no part of what an outer `jit` watches.
    __slots__ = ("__dict__", "after", "calls", "compiles", "context", "ignored", "programs", "text")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Any, after: int | None = None, ignored: tuple[type, ...] = ()):
        update_wrapper(self, function, updated=())
        self.after, self.ignored, self.text = after, ignored, ""
        self.calls = self.compiles = 0
        self.programs: dict[Any, Program] = {}
        # Programs run in this context, which is quicker to enter than np.errstate. What NumPy would
        # warn of is an error in it, and so is left to the plain function. The trainer never warns.
        self.context = Context()
        self.context.run(np.seterr, all="raise" if after is None else "ignore", under="ignore")

    @property
    def source(self) -> str:
        """The code of the latest call. `ast.unparse` drops the brackets that it does not need."""
        return ast.unparse(ast.parse(self.text)) or self.text

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            bound = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        # Inside a gradient or a recording, the plain function runs, so that they see what it does.
        is_nested = current.get() is not None or recording.get() is not None
        if not (kwargs or is_nested) and (program := self._program_for(args)):
            function, self.text, _, generators = program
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
        self.calls += 1
        if (program := self.programs.get(key)) and program.watch.is_unchanged():
            return program
        if self.calls <= (self.after or 0) or any(map(isbox, args)):
            return None
        if self.compiles >= MAX_PROGRAMS + self.calls // PAUSE:
            return None
        self.compiles += 1
        try:
            program = _compile(self.__wrapped__, args, self.ignored)
        except CompileError:
            if self.after is None:
                raise
            program = Program(None, "", Watch(), [])
        except Exception:
            return None  # the plain function raises it too, after all that it does before
        if len(self.programs) >= MAX_PROGRAMS:
            self.programs.clear()
        self.programs[key] = program
        return program

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, it is given `self`."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy compiles its own copy of the function. A decorated function is found by name."""
        module = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        return name if getattr(module, name, None) is self else (jit, (self.__wrapped__,))


def _is_traced(argument: Any) -> bool:
    """Arrays and floats may differ from call to call. Whole numbers and all else are settings."""
    return isinstance(argument, np.ndarray | np.generic | float) or is_sparse(argument)


def _key(argument: Any) -> Any:
    """What a program takes for granted about an argument: its shape and type, or its value."""
    kind = type(argument)
    if argument is None or kind is float:
        return kind
    if isinstance(argument, (int, str, range)):
        return kind, argument
    if kind is dict or isinstance(argument, (tuple, list)):
        items = argument.items() if kind is dict else enumerate(argument)
        return kind, *[(name, _key(item)) for name, item in items]
    if not hasattr(kind, "shape"):
        return id(argument)
    if not (_is_traced(argument) or isbox(argument)):
        refuse(f"a {kind.__name__} as an argument. Pass NumPy arrays, as from .to_numpy()")
    return kind, argument.shape, argument.dtype


def _compile(function: Any, args: tuple[Any, ...], ignored: tuple[type, ...]) -> Program:
    """Record twice. Anything that differs in the second recording would differ in every call."""
    first = _record(function, args)
    settings = map_leaves(lambda leaf: None if _is_traced(leaf) else leaf, args)
    watch = Reachable([function, settings], ignored)
    if not (watch.is_complete and watch.is_unchanged()):
        return Program(None, UNWATCHED, Watch(), [])
    before = _outcome(first, watch)
    source = _record(function, args)
    if not watch.is_unchanged():
        refuse(CHANGES)
    if _outcome(source, watch) != before or (watch.calls_next and watch.has_iterator):
        refuse(DRAWS)
    variables, earlier = ({*s.recording.reads, *s.recording.writes} for s in (source, first))
    if variables != earlier:
        refuse("a model or an optimizer that is made in the function. Make it outside")
    for variable in variables:
        watch.add_container(vars(variable))
    exec(source.text, namespace := source.namespace)
    used = [rng.bit_generator for rng in namespace.values() if type(rng) is np.random.Generator]
    return Program(namespace[source.name], source.text, watch, used)


def _outcome(source: Source, watch: Reachable) -> tuple[Any, ...]:
    """The code and its constants, and the state in which the call left the random generators."""
    constants = [c for c in source.namespace.values() if isinstance(c, np.ndarray | np.generic)]
    states = pickle.dumps((watch.generators, np.random.get_state(), random.getstate()))  # noqa: NPY002
    return source.text, [constant.tobytes() for constant in constants], states


@np.errstate(all="ignore")
def _record(function: Any, args: tuple[Any, ...]) -> Source:
    """Call the function on tracers, which changes no variable, and write its code."""
    tracing.prepare_autograd()
    active = tracing.Recording()
    names = [*inspect.signature(function).parameters, *["argument"] * len(args)]
    inputs = [Node(None, (), {}, name=name) for name in names[: len(args)]]
    tracers = list(map(active.tracers, inputs, args))

    def argument(tracer: Any) -> Any:
        return tracing.read_only(tracer) if _is_traced(tracer.example) else tracer.example

    given = map_leaves(argument, tracers)
    before = map_leaves(id, given)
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
        refuse(tracing.IN_PLACE)
    name = getattr(function, "__name__", "")
    return Source(name if name.isidentifier() else "step", active, inputs, result)
