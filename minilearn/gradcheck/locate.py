"""Find the layer whose derivative rule is wrong, by checking each one alone on its real input."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from minilearn.engine.autodiff import vjp
from minilearn.engine.forward import ForwardPass, Mode, Output
from minilearn.gradcheck.compare import compare
from minilearn.gradcheck.function import of_function
from minilearn.module import Module
from minilearn.nn import tree
from minilearn.nn.layout import Layout
from minilearn.objective import Objective

ROWS = 128
MOST_CALLS = 3  # of a layer that is used again and again, which are checked


def faulty_parts(objective: Objective, order: int) -> Iterator[str]:
    """A sentence for each innermost layer, and for the loss, that fails by itself."""
    rows = objective.rows.sample(ROWS)
    block = rows.batch.block(slice(0, rows.shape[0]))
    layout = objective.layout
    layers: dict[str, Module] = {"": objective.model}
    for name, item in tree.walk(objective.model):
        if isinstance(item, Module) and item not in layers.values():  # a tied one counts once
            layers[name] = item
    inputs = _inputs(layout, block.x, objective.mode)
    faulty: list[Module] = []
    for name, layer in sorted(layers.items(), key=lambda pair: len(list(tree.walk(pair[1])))):
        if any(inner in faulty for _, inner in tree.walk(layer)):  # those inside it came first
            continue
        for given in inputs.get(id(layer), [])[:MOST_CALLS]:
            if fault := _layer_fault(layer, given, objective.mode, order):
                faulty.append(layer)
                part = f"layer {name}" if name else "the model's own forward"
                yield f"The wrong derivative is in {part} ({type(layer).__name__}): {fault}"
                break
    z, link = objective.batch_loss.output(block, layout.split(objective.vector()))
    if fault := _fault(
        lambda at: objective.loss.per_sample(Output(at["input"], link), block.y),
        {"input": z},
        order,
    ):
        yield f"The wrong derivative is in the loss ({type(objective.loss).__name__}): {fault}"


def _inputs(layout: Layout, x: Any, mode: Mode) -> dict[int, list[Any]]:
    """What each layer, by its id, is given in a traced pass."""
    seen: dict[int, list[Any]] = {}

    def watch(boxes: list[Any]) -> None:
        with layout.forward_pass(boxes, mode) as running:
            layout.model(x)
        for call in running.calls:
            if hasattr(call.input, "shape"):
                seen.setdefault(id(call.layer), []).append(call.input)

    vjp(watch, layout.split(layout.read()))
    return seen


def _layer_fault(layer: Module, x: Any, mode: Mode, order: int) -> str:
    layout = Layout(layer)
    at = {f"parameter {name}": value for name, value in layout.named(layout.read()).items()}
    names = list(at)

    def run(at: dict[str, Any]) -> Any:
        with ForwardPass(layer, dict(zip(layout.parameters, map(at.get, names))), mode):
            return layer(at.get("input", x))

    at |= {"input": getval(x)} if isbox(x) else {}  # the data itself needs no derivative
    return _fault(run, at, order) if at and hasattr(run(at), "shape") else ""


def _fault(function: Callable[[Any], Any], at: dict[str, Any], order: int) -> str:
    """What is wrong with the gradient of a random sum of the function's outputs, if anything."""
    weights = np.random.default_rng(2).normal(size=np.shape(function(at)))

    def total(at: dict[str, Any]) -> Any:  # the zero keeps it traced if the layer cuts the chain
        return anp.sum(weights * function(at)) + 0 * anp.sum(next(iter(at.values())))

    tested = of_function(total, None, at)
    rows = compare(tested if order == 1 else tested.derivative())
    return " ".join(f"for its {row.name}, {row.finding}" for row in rows if row.verdict == "FAILED")
