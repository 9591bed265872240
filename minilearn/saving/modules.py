"""A module as plain values, and back. Everything is keyed by dotted name, the root by ""."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilearn import layers, more_layers
from minilearn.engine.checks import listing, restore_attribute
from minilearn.engine.layout import layout_of
from minilearn.module import Module, Parameter

# For each built-in layer, the arguments that make a small one. It then gets the file's parameters.
ARGUMENTS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "Sequential": lambda parts: [parts[str(i)] for i in range(len(parts))],
    "Linear": lambda parts: (1, 1, "bias" in parts),
    "Embedding": lambda parts: (1, 1),
    "LayerNorm": lambda parts: (1, parts["eps"]),
    "Standardize": lambda parts: [np.zeros((1, len(parts["mean"])))],
    "Dropout": lambda parts: (parts["p"], parts["rng"]),
} | dict.fromkeys(["Sigmoid", "Softmax", "Tanh", "ReLU"], lambda parts: ())
BUILT_IN: dict[str, type[Module]] = {
    name: (vars(layers) | vars(more_layers))[name] for name in ARGUMENTS
}
# These buffers are settings that the user chose. All others were learned from data.
SETTINGS = {more_layers.Dropout: ("p", "rng"), more_layers.LayerNorm: ("eps",)}
MAX_DEPTH = 100


def _below(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def describe(model: Module) -> dict[str, Any]:
    layout = layout_of(model)
    modules, named = layout.modules, layout.parameters
    if any(path.count(".") >= MAX_DEPTH for path in modules):
        raise ValueError(f"Modules nested over {MAX_DEPTH} deep cannot be saved. Flatten them.")
    first = {parameter: name for name, parameter in named.items()}
    return {
        "layers": {
            path: ("" if type(m) in BUILT_IN.values() else "user:") + type(m).__name__
            for path, m in modules.items()
        },
        "parameters": {name: p.value for name, p in named.items()},
        "ties": {
            n: first[p]
            for n, p in layout.parts.items()
            if isinstance(p, Parameter) and first[p] != n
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
    for name, value in saved["parameters"].items():
        if value.dtype == np.float32:
            parameters[name].store(value)
    parameters |= {alias: parameters[name] for alias, name in saved["ties"].items()}
    parts: dict[str, dict[str, Any]] = {path: {} for path in saved["layers"]}
    for name, part in (saved["buffers"] | parameters).items():
        path, _, attribute = name.rpartition(".")
        parts[path][attribute] = part
    for name in sorted(filter(None, parts), key=len, reverse=True):  # children before parents
        if name.count(".") >= MAX_DEPTH:
            raise ValueError("its layers are nested too deeply")
        path, _, attribute = name.rpartition(".")
        parts[path][attribute] = _layer(saved["layers"][name], parts[name])
    fill(model := _layer(saved["layers"][""], parts[""]), saved, with_settings=True)
    return model


def _layer(kind: str, parts: dict[str, Any]) -> Module:
    layer = BUILT_IN[kind](*ARGUMENTS[kind](parts))
    for name, parameter in layer.named_parameters().items() if kind != "Sequential" else ():
        shape = parts[name].shape
        if len(shape) != len(parameter.shape) or shape[-1] != parts["weight"].shape[-1]:
            raise ValueError("a bias does not fit its weight")
        setattr(layer, name, parts[name])
    return layer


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


def fill(model: Module, saved: dict[str, Any], with_settings: bool) -> None:
    """Give the model the saved parameters and buffers, or raise and leave it as it is.

    The settings are which parameters are frozen, their penalties, and the buffers in `SETTINGS`.
    """
    if found := differences(model, saved):
        raise ValueError(f"its parts do not fit together: {listing(found, 3)}")
    frozen = set(saved["frozen"])
    penalties, columns = dict(saved["penalties"]), dict(saved["columns"])
    model.set_parameters(saved["parameters"])
    for name, parameter in model.named_parameters().items() if with_settings else ():
        parameter.frozen, parameter.penalty = name in frozen, penalties.get(name)
    for path, module in layout_of(model).modules.items():
        if module.columns != columns.get(path):
            module.columns = columns.get(path)
        kept = [names for kind, names in SETTINGS.items() if isinstance(module, kind)]
        for name in module.buffers:
            if with_settings or not any(name in names for names in kept):
                restore_attribute(module, name, saved["buffers"][_below(path, name)])
