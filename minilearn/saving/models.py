"""`save` and `load`, and a module as plain values, keyed by dotted name and the root by ""."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilearn.engine.checks import check_instance, listing, restore_attribute
from minilearn.engine.layout import layout_of
from minilearn.layers import Linear, ReLU, Sequential, Sigmoid, Softmax, Tanh
from minilearn.module import Module, Parameter
from minilearn.more_layers import Dropout, Embedding, LayerNorm, Standardize
from minilearn.saving import container
from minilearn.saving.container import PathLike

# For each built-in layer, the arguments that make a small one. It then gets the file's parameters.
ARGUMENTS: dict[type[Module], Callable[[dict[str, Any]], Any]] = {
    Sequential: lambda parts: [parts[str(i)] for i in range(len(parts))],
    Linear: lambda parts: (1, 1, "bias" in parts),
    Embedding: lambda parts: (1, 1),
    LayerNorm: lambda parts: (1, parts["eps"]),
    Standardize: lambda parts: [np.zeros((1, len(parts["mean"])))],
    Dropout: lambda parts: (parts["p"], parts["rng"]),
} | dict.fromkeys([Sigmoid, Softmax, Tanh, ReLU], lambda parts: ())
BUILT_IN = {kind.__name__: kind for kind in ARGUMENTS}
MAX_DEPTH = 100  # loading a much deeper model would exceed Python's limit on recursion

# For each kind of file that a higher layer writes, by its `to_saved`, what rebuilds its content.
READERS: dict[str, Callable[[Any], Any]] = {}


def save(model: Any, path: PathLike) -> None:
    """Write a module or a fitted `LogisticClassifier`. A failed write leaves the old file whole.

    >>> from tempfile import TemporaryDirectory
    >>> from minilearn import Linear
    >>> with TemporaryDirectory() as folder:
    ...     save(Linear(3, 2), f"{folder}/model.safetensors")
    ...     load(f"{folder}/model.safetensors")
    Linear(3, 2)
    """
    if isinstance(model, Module):
        container.write(path, "module", {"model": describe(model)})
    elif hasattr(model, "to_saved"):
        container.write(path, "classifier", model.to_saved())
    else:
        raise TypeError(
            f"save takes a Module or a fitted LogisticClassifier, not a {type(model).__name__}. "
            "Call it as save(model, path)."
        )


def load(path: PathLike, into: Module | None = None) -> Any:
    """The saved module or classifier; from a checkpoint, its model.

    A module of your own is loaded `into` one that you have made, which is then returned. It takes
    the saved parameters and learned buffers, and keeps its settings, such as what is frozen.
    """
    kind, content = container.read(path)
    if into is None:
        with container.damage_reported(path):
            if kind in READERS:
                return READERS[kind](content)
            kinds = content["model"]["layers"].values()
            custom = sorted({name[5:] for name in kinds if name.startswith("user:")})
            if not custom:
                return _build(content["model"])
        raise ValueError(
            f"The model has layers of your own, {listing(custom)}, and a file never runs code. "
            "Make the model, and call load(path, into=model)."
        )
    if kind in READERS:
        raise TypeError("into= is only for modules. A classifier loads with load(path) alone.")
    check_instance("into", into, Module, "YourModule()")
    with container.damage_reported(path):
        if not (found := differences(into, content["model"])):
            fill(into, content["model"], with_settings=False)
            return into
    lines = "".join(f"\n  {line}" for line in found)
    raise ValueError(f"The file does not fit this model. Make it as the saved one was:{lines}")


def describe(model: Module) -> dict[str, Any]:
    layout = layout_of(model)
    modules, named = layout.modules, layout.parameters
    if any(path.count(".") >= MAX_DEPTH for path in modules):
        raise ValueError(f"Modules nested over {MAX_DEPTH} deep cannot be saved. Flatten them.")
    first = {parameter: name for name, parameter in named.items()}
    return {
        "layers": {
            path: ("" if type(m) in ARGUMENTS else "user:") + type(m).__name__
            for path, m in modules.items()
        },
        "parameters": {name: p.value for name, p in named.items()},
        "ties": {
            name: first[p]
            for name, p in layout.parts.items()
            if isinstance(p, Parameter) and first[p] != name
        },
        "frozen": [name for name, p in named.items() if p.frozen],
        "penalties": {name: p.penalty for name, p in named.items() if p.penalty is not None},
        "buffers": {name: getattr(*owner) for name, owner in _buffers(model).items()},
        "columns": {path: m.columns for path, m in modules.items() if m.columns is not None},
    }


def _buffers(model: Module) -> dict[str, tuple[Module, str]]:
    """For the dotted name of each buffer, its module and its attribute."""
    modules = layout_of(model).modules.items()
    return {f"{path}.{name}".lstrip("."): (m, name) for path, m in modules for name in m.buffers}


def _build(saved: dict[str, Any]) -> Module:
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
        path, _, attribute = name.rpartition(".")
        parts[path][attribute] = _layer(BUILT_IN[saved["layers"][name]], parts[name])
    model = _layer(BUILT_IN[saved["layers"][""]], parts[""])
    if found := differences(model, saved):
        raise ValueError(f"its parts do not fit together: {listing(found, 3)}")
    fill(model, saved, with_settings=True)
    return model


def _layer(kind: type[Module], parts: dict[str, Any]) -> Module:
    layer = kind(*ARGUMENTS[kind](parts))
    for name, parameter in layer.named_parameters().items() if kind is not Sequential else ():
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
    """Give the saved parameters and buffers to a model that has no `differences` from them.

    The settings are which parameters are frozen, their penalties, and the buffers that the user
    chose for `Dropout` and `LayerNorm`. All other buffers were learned from data.
    """
    model.set_parameters(saved["parameters"])
    for name, parameter in model.named_parameters().items() if with_settings else ():
        parameter.frozen, parameter.penalty = name in saved["frozen"], saved["penalties"].get(name)
    for path, module in layout_of(model).modules.items():
        module.columns = saved["columns"].get(path)
    for name, (module, attribute) in _buffers(model).items():
        is_setting = isinstance(module, Dropout | LayerNorm) and attribute in ("p", "rng", "eps")
        if with_settings or not is_setting:
            restore_attribute(module, attribute, saved["buffers"][name])
