"""A module as plain values, and back. Everything is keyed by dotted name, the root by ""."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn import layers
from minilearn.engine.checks import listing, restore_attribute
from minilearn.module import Module
from minilearn.nn import tree
from minilearn.nn.parameter import Parameter

BUILT_IN: dict[str, type[Module]] = {
    name: kind
    for name, kind in vars(layers).items()
    if isinstance(kind, type) and kind.__module__ == layers.__name__
}
MOST_DEPTH = 100


def _below(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def describe(model: Module) -> dict[str, Any]:
    modules, named = tree.modules(model), model.named_parameters()
    if any(path.count(".") >= MOST_DEPTH for path in modules):
        raise ValueError(f"Modules nested over {MOST_DEPTH} deep cannot be saved. Flatten them.")
    first = {parameter: name for name, parameter in named.items()}
    return {
        "layers": {
            path: ("" if type(m) in BUILT_IN.values() else "user:") + type(m).__name__
            for path, m in modules.items()
        },
        "parameters": {name: p.value for name, p in named.items()},
        "ties": {
            n: first[p] for n, p in tree.walk(model) if isinstance(p, Parameter) and first[p] != n
        },
        "frozen": [name for name, p in named.items() if p.frozen],
        "penalties": {name: p.penalty for name, p in named.items() if p.penalty is not None},
        "buffers": {
            _below(path, b): getattr(m, b) for path, m in modules.items() for b in m.buffers
        },
        "columns": {path: m.columns for path, m in modules.items() if m.columns is not None},
    }


def own_layers(saved: dict[str, Any]) -> list[str]:
    """The user's classes among the layers. A file cannot rebuild those."""
    return sorted({kind[5:] for kind in saved["layers"].values() if kind.startswith("user:")})


def build(saved: dict[str, Any]) -> Any:
    """The model, if all of its layers are built in."""
    parameters = {name: Parameter(value) for name, value in saved["parameters"].items()}
    parameters |= {alias: parameters[name] for alias, name in saved["ties"].items()}
    parts: dict[str, dict[str, Any]] = {path: {} for path in saved["layers"]}
    for name, part in (saved["buffers"] | parameters).items():
        path, _, own_name = name.rpartition(".")
        parts[path][own_name] = part
    for name in sorted(filter(None, parts), key=len, reverse=True):  # children before parents
        if name.count(".") >= MOST_DEPTH:
            raise ValueError("its layers are nested too deeply")
        path, _, own_name = name.rpartition(".")
        parts[path][own_name] = BUILT_IN[saved["layers"][name]].from_saved(parts[name])
    fill(model := BUILT_IN[saved["layers"][""]].from_saved(parts[""]), saved)
    return model


def _outline(saved: dict[str, Any]) -> dict[str, str]:
    """What two models must share for one's numbers to fit the other."""
    outline = {
        path or "the model": "a module of your own" if kind.startswith("user:") else kind
        for path, kind in saved["layers"].items()
    }
    for name, value in (saved["parameters"] | saved["buffers"]).items():
        outline[name] = f"shape {np.shape(value)}"
    return outline | {alias: f"tied to {name}" for alias, name in saved["ties"].items()}


def differences(model: Module, saved: dict[str, Any]) -> list[str]:
    ours, theirs = _outline(describe(model)), _outline(saved)
    return [
        f"{name}: {theirs.get(name, 'absent')} in the file, {ours.get(name, 'absent')} here"
        for name in theirs | ours
        if ours.get(name) != theirs.get(name)
    ]


def fill(model: Module, saved: dict[str, Any]) -> None:
    """Give the model the saved numbers and settings, or raise and leave it as it is."""
    if found := differences(model, saved):
        raise ValueError(f"its parts do not fit together: {listing(found, 3)}")
    frozen = set(saved["frozen"])
    penalties, columns = dict(saved["penalties"]), dict(saved["columns"])
    model.set_parameters(saved["parameters"])
    for name, parameter in model.named_parameters().items():
        parameter.frozen, parameter.penalty = name in frozen, penalties.get(name)
    for path, module in tree.modules(model).items():
        if module.columns != columns.get(path):
            module.columns = columns.get(path)
        for name in module.buffers:
            restore_attribute(module, name, saved["buffers"][_below(path, name)])
