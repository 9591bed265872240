"""Find the layer whose derivative rule is wrong, by checking each one alone on its real input."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from minilearn.arrays import block
from minilearn.gradcheck.compare import compare
from minilearn.gradcheck.subject import of_function
from minilearn.nn.autodiff import trace
from minilearn.nn.module import Module, light_copy
from minilearn.nn.primitives import LINKS
from minilearn.objective.layout import Layout
from minilearn.objective.objective import Objective

ROWS = 128


def faulty_parts(objective: Objective, order: int) -> Iterator[str]:
    """A sentence for each innermost layer, and for the loss, that fails by itself."""
    rows = objective.rows.thin(ROWS)
    x, y = block(rows.X, slice(0, rows.shape[0])), rows.y.astype(float)
    layout = objective.layout
    layers: dict[str, Module] = {"": objective.model}
    for name, item in objective.model.walk():
        if isinstance(item, Module) and item not in layers.values():  # a tied one counts once
            layers[name] = item
    inputs = _inputs(objective.model, layers, x) | {"": [x]}
    blamed: list[Module] = []
    for name, layer in sorted(layers.items(), key=lambda pair: len(list(pair[1].walk()))):
        if any(inner in blamed for _, inner in layer.walk()):  # those inside it came first
            continue
        for given in inputs.get(name, [])[:3]:
            if fault := _layer_fault(layer, given, order):
                blamed.append(layer)
                part = f"layer {name}" if name else "the model's own forward"
                yield f"The wrong derivative is in {part} ({type(layer).__name__}): {fault}"
                break
    (z, link), _ = layout.run(layout.split(objective.vector()), x)
    if fault := _fault(lambda at: objective.loss.rows(at["input"], link, y), {"input": z}, order):
        yield f"The wrong derivative is in the loss ({type(objective.loss).__name__}): {fault}"


def _inputs(model: Module, layers: dict[str, Module], x: Any) -> dict[str, list[Any]]:
    """What each layer is given in a traced pass through a copy of the model."""
    copies: dict[int, Any] = {}
    seen: dict[str, list[Any]] = {}
    layout = Layout(light_copy(model, copies))

    def watch(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(self: Module, *given: Any, **options: Any) -> Any:
            if len(given) == 1 and not options and hasattr(given[0], "shape"):
                seen.setdefault(name, []).append(given[0])
            return forward(self, *given, **options)

        return watched

    for name, layer in layers.items():
        copy, kind = copies[id(layer)], type(layer)
        methods = {"forward": watch(name, kind.forward), "logits": kind.logits}
        object.__setattr__(copy, "__class__", type(kind.__name__, (kind,), methods))
    trace(lambda boxes: layout.run(boxes, x)[0][0], layout.split(layout.read()))
    return seen


def _layer_fault(layer: Module, x: Any, order: int) -> str:
    layout = Layout(layer)
    at = {f"parameter {name}": value for name, value in layout.named(layout.read()).items()}
    names = list(at)

    def run(at: dict[str, Any]) -> Any:
        (z, link), _ = layout.run([at[name] for name in names], at.get("input", x))
        return LINKS[link](z)

    at |= {"input": getval(x)} if isbox(x) else {}  # the data itself needs no derivative
    return _fault(run, at, order) if at and hasattr(run(at), "shape") else ""


def _fault(function: Callable[[Any], Any], at: dict[str, Any], order: int) -> str:
    """What is wrong with the gradient of a random sum of the function's outputs, if anything."""
    seed = np.random.default_rng(2).normal(size=np.shape(function(at)))

    def total(at: dict[str, Any]) -> Any:  # the zero keeps it traced if the layer cuts the chain
        return anp.sum(seed * function(at)) + 0 * anp.sum(next(iter(at.values())))

    subject = of_function(total, None, at)
    rows = compare(subject if order == 1 else subject.derivative())
    return " ".join(f"for its {row.name}, {row.finding}" for row in rows if row.verdict == "FAILED")
