"""Turning a recording into the source code of a Python function that calls NumPy."""

from __future__ import annotations

import keyword
import math
import operator
import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.forward import signature_of
from minilearn.engine.tracing import Node, Recording, Tracer, map_leaves, refuse

LONGEST_EXPRESSION = 50  # characters; a longer one gets a line of its own
SMALL = 1024  # numbers; a difference of so few is quick enough to compute twice

# Each operator's symbol and Python's precedence for it.
ATOM, PRODUCT, SUM, COMPARISON = 4, 3, 2, 1
INFIX = {
    operator.add: ("+", SUM),
    operator.sub: ("-", SUM),
    operator.mul: ("*", PRODUCT),
    operator.truediv: ("/", PRODUCT),
    operator.matmul: ("@", PRODUCT),
    operator.gt: (">", COMPARISON),
    operator.pow: ("**", 0),  # written with all its brackets
}
OPERATORS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.matmul: operator.matmul,
}
CONVERSIONS = (np.asarray, operator.getitem, "reshape", "astype")
METHODS = {np.sum: "sum", np.reshape: "reshape"}  # the method is the same, and quicker to call


class Source(NamedTuple):
    """The text of a function, its name, and the objects that the text refers to."""

    text: str
    name: str
    namespace: dict[str, Any]

    def define(self) -> Any:
        exec(self.text, namespace := dict(self.namespace))
        return namespace[self.name]


def write_source(name: str, recording: Recording, inputs: list[Node], result: Any) -> Source:
    """A function of `inputs` that reads the variables, computes, and stores the variables last.

    So a call that raises an error changes nothing.
    """
    result = map_leaves(recording.node_of, result)
    writes = {v: map_leaves(recording.node_of, value) for v, value in recording.writes.items()}
    nodes, replacements = _simplified(recording.nodes)
    result, stored = map_leaves(lambda n: _replaced(n, replacements), (result, [*writes.values()]))
    writer = _Writer(inputs, nodes, (result, stored))
    name, parameters = writer.new_name(name), ", ".join(map(writer.name_of, inputs))
    for state in filter(lambda value: type(value) is dict, stored):
        for key, node in state.items():
            if type(node) is Node:
                node.name = node.name or f"new {key}"
    for variable, tracers in recording.reads.items():
        writer.read(variable, tracers)
    for node in nodes:
        writer.compute(node)
    returned = writer.text(map_leaves(writer.fresh, result))
    for (variable, tracers), value in zip(recording.writes.items(), stored):
        writer.store(variable, value, signature_of(tracers) == variable.signature)
    lines = [f"def {name}({parameters}):", *writer.lines, f"return {returned}"]
    return Source("\n    ".join(lines) + "\n", name, writer.namespace)


def _replaced(leaf: Any, replacements: dict[Node, Node]) -> Any:
    return replacements.get(leaf, leaf) if type(leaf) is Node else leaf


def _simplified(nodes: list[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The nodes without those that repeat an earlier one or change nothing, and what replaces them.

    Neither rule changes a bit of the result.
    """
    kept, replacements, seen = [], dict[Node, Node](), dict[Any, Node]()
    for node in nodes:
        if node.args and isinstance(_example(node.args[0]), np.ndarray | np.generic):
            node.function = METHODS.get(node.function, node.function)
        if isinstance(node.example, np.ndarray) and not node.kwargs:
            node.function = OPERATORS.get(node.function, node.function)
        arguments = map_leaves(lambda n: _replaced(n, replacements), (node.args, node.kwargs))
        node.args, node.kwargs = arguments
        key = node.function, repr(map_leaves(_identity, arguments))
        if not node.is_effect and (same := _unchanged(node) or seen.get(key)):
            replacements[node], same.name = same, same.name or node.name
        else:
            seen[key] = node
            kept.append(node)
    return kept, replacements


def _example(leaf: Any) -> Any:
    return leaf.example if type(leaf) is Node else leaf


def _identity(leaf: Any) -> Any:
    return leaf if _is_literal(leaf) or type(leaf) is slice else f"object {id(leaf)}"


def _is_literal(item: Any) -> bool:
    if type(item) is float:
        return math.isfinite(item)
    return item is None or item is Ellipsis or type(item) in (bool, int, str)


def _unchanged(node: Node) -> Node | None:
    """The argument that equals the node: it is multiplied by 1, or summed over no more than 1."""
    candidates = list(node.args[:1]) if node.function in ("sum", "reshape") else []
    if node.function in (operator.mul, operator.truediv):
        orders = [node.args, node.args[::-1]] if node.function is operator.mul else [node.args]
        candidates = [a for a, b in orders if type(b) is not Node and np.all(np.equal(b, 1))]
    return next((a for a in candidates if type(a) is Node and _is_alike(a, node)), None)


def _is_alike(a: Node, b: Node) -> bool:
    """Whether two values have the same type, shape and layout in memory."""
    return type(a.example) is type(b.example) and all(
        getattr(a.example, name, None) == getattr(b.example, name, None)
        for name in ("shape", "dtype", "strides")
    )


class _Writer:
    """Writes the lines. A value that is used once is written into the expression that uses it."""

    def __init__(self, inputs: list[Node], nodes: list[Node], outputs: Any) -> None:
        self.inputs = set(inputs)
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"np": np}
        self.names: dict[int, str] = {}  # of nodes and constants, by their id
        self.taken = {"np", "slice"}
        self.inlined: dict[Node, tuple[str, int]] = {}  # an expression, and its precedence
        self.returned: set[Node] = set()
        self.uses: Counter[Node] = Counter()
        map_leaves(self._count, outputs)
        for node in reversed(nodes):
            if node.is_effect or self.uses[node]:
                map_leaves(self._count, (node.args, node.kwargs))

    def _count(self, leaf: Any) -> None:
        if type(leaf) is Node:
            self.uses[leaf] += 1

    @staticmethod
    def identifier(wanted: str) -> str:
        """Only the letters and digits of a user's name reach the code."""
        wanted = re.sub(r"(?<!\S)([\d.]+)\.(\S+)", r"\2 \1", wanted)  # 0.weight becomes weight_0
        words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", wanted))
        return "_".join(words) if "_".join(words).isidentifier() else "t"

    def new_name(self, wanted: str) -> str:
        name = stem = self.identifier(wanted)
        number = 1
        while name in self.taken or keyword.iskeyword(name):
            name = f"{stem}{'_' * stem[-1].isdigit()}{(number := number + 1)}"
        self.taken.add(name)
        return name

    def name_of(self, item: Any, wanted: str = "constant") -> str:
        if id(item) not in self.names:
            if type(item) is Node:
                self.names[id(item)] = self.new_name(item.name)
            elif getattr(np, name := str(getattr(item, "__name__", wanted)), None) is item:
                return f"np.{name}"
            else:
                self.names[id(item)] = name = self.new_name(name)
                self.namespace[name] = item
        return self.names[id(item)]

    def text(self, item: Any, precedence: int = 0) -> str:
        """The item as code, in brackets if it binds less tightly than `precedence`."""
        if type(item) is Node and item in self.inlined:
            code, binds = self.inlined[item]
            return f"({code})" if binds < precedence else code
        if _is_literal(item):
            return f"({item!r})" if precedence == ATOM and repr(item)[0] == "-" else repr(item)
        if type(item) is dict:
            return "{" + ", ".join(f"{self.text(k)}: {self.text(v)}" for k, v in item.items()) + "}"
        if type(item) is slice:
            return f"slice{self.text((item.start, item.stop, item.step))}"
        if isinstance(item, tuple | list):
            items = ", ".join(map(self.text, item))
            if hasattr(item, "_make"):
                return f"{self.name_of(type(item))}({items})"
            return f"[{items}]" if isinstance(item, list) else f"({items}{',' * (len(item) == 1)})"
        if isinstance(item, np.ndarray):
            return self.name_of(item, "ones" if np.all(item == 1) else "constant")
        return self.name_of(
            item, str(item) if isinstance(item, np.dtype) else type(item).__name__.lower()
        )

    def read(self, variable: Any, tracers: Any) -> None:
        for key, tracer in tracers.items() if type(tracers) is dict else [(None, tracers)]:
            if type(tracer) is not Tracer:
                refuse("an optimizer's state that nests lists or dicts. Give each array a key")
            tracer.node.name = tracer.node.name or str(key or variable.label)
            if self.uses[tracer.node]:
                source = f"{self._variable(variable, tracers)}.stored"
                index = "" if key is None else f"[{self.text(key)}]"
                self.lines.append(f"{self.name_of(tracer.node)} = {source}{index}")

    def store(self, variable: Any, value: Any, has_same_signature: bool) -> None:
        if value == {} and has_same_signature:
            return
        name, code = self._variable(variable, None), self.text(value)
        self.lines.append(
            f"{name}.stored = {code}" if has_same_signature else f"{name}.store({code})"
        )

    def _variable(self, variable: Any, tracers: Any) -> str:
        name = tracers.node.name if type(tracers) is Tracer else variable.label
        return self.name_of(variable, f"{self.identifier(name)} variable")

    def fresh(self, leaf: Any) -> Any:
        """A returned array is copied unless it is new, since the caller may change it in place."""
        if not isinstance(_example(leaf), np.ndarray):
            if not (type(leaf) is Node or _is_literal(leaf) or np.isscalar(leaf)):
                refuse(f"a returned {type(leaf).__name__}. Return arrays in tuples, lists or dicts")
            return leaf
        if type(leaf) is Node and leaf.function and leaf not in self.returned:
            self.returned.add(leaf)
            return leaf
        copy = Node("copy", (leaf,), {}, None)
        self.inlined[copy] = self._expression(copy)
        return copy

    def compute(self, node: Node) -> None:
        if not (node.is_effect or self.uses[node]):
            return
        code, precedence = self._expression(node)
        if self._converts_input(node):  # y = y[:, None]
            self.names[id(node)] = self.name_of(node.args[0])
            self.inputs.add(node)
        elif not (node.name or node.is_effect) and self._reads_better_inline(node, code):
            self.inlined[node] = code, precedence
            return
        self.lines.append(f"{self.name_of(node)} = {code}" if self.uses[node] else code)

    def _converts_input(self, node: Node) -> bool:
        """Whether the node is an input in another type or shape, and its only use."""
        if node.function not in CONVERSIONS or type(first := node.args[0]) is not Node:
            return False
        is_input = first in self.inputs and self.uses[first] == 1
        return is_input and getattr(first.example, "size", 0) == getattr(node.example, "size", 1)

    def _reads_better_inline(self, node: Node, code: str) -> bool:
        is_named = (type(a) is Node and (a.name or a in self.inputs) for a in node.args)
        if node.function is operator.sub and all(is_named) and np.size(node.example) <= SMALL:
            return True  # so that p - y stands in each gradient, as it does in a derivation
        return node.function is getattr or (
            self.uses[node] == 1 and len(code) <= LONGEST_EXPRESSION
        )

    def _expression(self, node: Node) -> tuple[str, int]:
        function, args, kwargs = node.function, node.args, node.kwargs
        if function in INFIX:
            symbol, precedence = INFIX[function]
            left = precedence if precedence > COMPARISON else ATOM
            right = precedence + 1 if precedence > COMPARISON else ATOM
            return f"{self.text(args[0], left)} {symbol} {self.text(args[1], right)}", precedence
        if function is getattr:
            return f"{self.text(args[0], ATOM)}.{args[1]}", ATOM
        if function is operator.getitem:
            indices = args[1] if type(args[1]) is tuple and len(args[1]) > 1 else [args[1]]
            index = ", ".join(
                ":" if repr(i) == repr(slice(None)) else self.text(i) for i in indices
            )
            return f"{self.text(args[0], ATOM)}[{index}]", ATOM
        if isinstance(function, str):
            called, args = f"{self.text(args[0], ATOM)}.{function}", args[1:]
        else:
            called = self.name_of(function)
        options = [f"{key}={self.text(value)}" for key, value in kwargs.items()]
        return f"{called}({', '.join([*map(self.text, args), *options])})", ATOM
