"""Turning a recording into the source code of a Python function that calls NumPy."""

from __future__ import annotations

import keyword
import operator
import re
import unicodedata
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.forward import signature_of
from minilearn.engine.tracing import LITERALS, Node, Recording, Tracer, map_leaves, named, refuse

LONGEST_EXPRESSION = 60  # characters; a longer one gets a line of its own
SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "matmul": "@",
    "pow": "**",
    "gt": ">",
}
INFIX = {getattr(operator, name): symbol for name, symbol in SYMBOLS.items()}


class Source:
    """A function of `inputs` that reads the variables, computes, and stores the variables last.

    So a call that raises an error changes nothing. `text` is the code, with every expression in
    brackets, and `namespace` has the objects that it refers to.
    """

    def __init__(self, name: str, recording: Recording, inputs: list[Node], result: Any) -> None:
        self.recording = recording
        self.namespace: dict[str, Any] = {"np": np, "slice": slice, "inf": np.inf, "nan": np.nan}
        self.codes: dict[int, str] = {}  # the name or expression for a node or constant, by its id
        self.name = self._new_name(name)
        parameters = [self._name(node, node.name) for node in inputs]
        for variable, node in recording.reads.items():
            node.name = node.name or variable.label
            self._name(variable, f"{node.name} variable")
        # The outputs get names, and so are computed before anything is stored.
        result = map_leaves(self._returned, result)
        stored = recording.writes
        for variable, value in stored.items():
            for key, item in value.items() if type(value) is dict else [(variable.label, value)]:
                map_leaves(partial(named, name=f"new {key}"), item)
        lines = self._computation(inputs, map_leaves(recording.node_of, (result, stored)))
        for variable, value in stored.items():
            holder, code = self._code(variable), self._code(value)
            if signature_of(value) != variable.signature:
                lines.append(f"{holder}.store({code})")
            elif code != "{}":
                lines.append(f"{holder}.stored = {code}")
        header = f"def {self.name}({', '.join(parameters)}):"
        self.text = "\n    ".join([header, *lines, f"return {self._code(result)}"])

    def _returned(self, leaf: Any) -> Any:
        """An array is copied, since the caller may change it, and it may be a constant."""
        if isinstance(leaf, np.ndarray):
            leaf = self.recording.add("copy", (leaf, "K"), {}, None, is_effect=True)
        elif not (type(leaf) is Tracer or leaf is None or np.isscalar(leaf)):
            refuse(f"a returned {type(leaf).__name__}. Return arrays in tuples, lists or dicts")
        return named(leaf, "result")

    def _computation(self, inputs: list[Node], outputs: Any) -> list[str]:
        """The lines for what is needed. A value that is used once is written where it is used."""
        uses: Counter[int] = Counter()
        needed = []
        map_leaves(lambda leaf: uses.update([id(leaf)]), outputs)
        for node in reversed([*self.recording.reads.values(), *self.recording.nodes.values()]):
            if node.is_effect or uses[id(node)]:
                needed.append(node)
                map_leaves(lambda leaf: uses.update([id(leaf)]), (node.args, node.kwargs))
        lines, arguments = [], set(map(id, inputs))
        for node in reversed(needed):
            code, first = self._expression(node), id(node.args[0]) if node.args else 0
            is_conversion = node.function in (np.asarray, operator.getitem)
            if is_conversion and first in arguments and uses[first] == 1:
                self.codes[id(node)] = self.codes[first]  # y = y[:, None] keeps the user's name
                arguments.add(id(node))
            elif _is_inlined(node, uses[id(node)]) and len(code) <= LONGEST_EXPRESSION:
                self.codes[id(node)] = f"({code})"
                continue
            lines.append(f"{self._name(node, node.name)} = {code}" if uses[id(node)] else code)
        return lines

    def _expression(self, node: Node) -> str:
        function, args = node.function, node.args
        if function is getattr:
            return f"{self._code(args[0])}.{args[1]}"
        if function is operator.getitem:
            indices = args[1] if type(args[1]) is tuple and len(args[1]) > 1 else [args[1]]
            codes = [":" if repr(i) == repr(slice(None)) else self._code(i) for i in indices]
            return f"{self._code(args[0])}[{', '.join(codes)}]"
        codes = [self._code(argument) for argument in args]
        if function in INFIX:
            return f" {INFIX[function]} ".join(codes)
        called = f"{codes.pop(0)}.{function}" if type(function) is str else self._code(function)
        codes += [f"{key}={self._code(value)}" for key, value in node.kwargs.items()]
        return f"{called}({', '.join(codes)})"

    def _code(self, item: Any) -> str:
        """A node, a constant or a nest of them, as code."""
        item = self.recording.node_of(item)
        if type(item) in LITERALS:
            return f"({item!r})"
        if type(item) is dict:
            return "{" + ", ".join(f"{self._code(k)}: {self._code(item[k])}" for k in item) + "}"
        if isinstance(item, tuple | list):
            items = "".join(f"{self._code(part)}, " for part in item)
            if hasattr(item, "_make"):
                return f"{self._code(type(item))}({items})"
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        if isinstance(item, np.ndarray):
            return self._name(item, "ones" if np.all(item == 1) else "constant")
        name = getattr(item, "__name__", type(item).__name__.lower().removesuffix("dtype"))
        return f"np.{name}" if vars(np).get(name) is item else self._name(item, name)

    def _name(self, item: Any, wanted: str) -> str:
        if id(item) not in self.codes:
            self.codes[id(item)] = name = self._new_name(wanted)
            self.namespace[name] = item
        return self.codes[id(item)]

    def _new_name(self, wanted: str) -> str:
        """Only the letters and digits of a user's name reach the code. 0.weight is weight_0."""
        words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", wanted))
        stem = "_".join(sorted(words, key=str.isdigit))
        name = stem = stem if stem.isidentifier() else "t"
        number = 1
        while name in self.namespace or keyword.iskeyword(name):
            number += 1
            name = f"{stem}_{number}"
        self.namespace[name] = None
        return name


def _is_inlined(node: Node, uses: int) -> bool:
    """p - y is written out in each gradient that uses it, as it is in a derivation."""
    is_residual = node.function is operator.sub and getattr(node.args[0], "name", "") == "p"
    return not (node.name or node.is_effect) and (uses == 1 or is_residual)
