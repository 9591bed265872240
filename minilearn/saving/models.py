"""`save` and `load`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minilearn.engine.checks import check_instance, listing
from minilearn.module import Module
from minilearn.saving import container, modules
from minilearn.saving.container import PathLike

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
        container.write(path, "module", {"model": modules.describe(model)})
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
    if into is not None and kind in READERS:
        raise TypeError("into= is only for modules. A classifier loads with load(path) alone.")
    if into is not None:
        check_instance("into", into, Module, "YourModule()")
    with container.damage_reported(path):
        if kind in READERS:
            return READERS[kind](content)
        saved = content["model"]
        own = modules.own_layers(saved)
        if into is None and not own:
            return modules.build(saved)
        found = [] if into is None else modules.differences(into, saved)
    if into is None:
        raise ValueError(
            f"The model has layers of your own, {listing(own)}, and a file never runs code. "
            "Make the model, and call load(path, into=model)."
        )
    if found:
        lines = "".join(f"\n  {line}" for line in found)
        raise ValueError(f"The file does not fit this model. Make it as the saved one was:{lines}")
    with container.damage_reported(path):
        modules.fill(into, saved, with_settings=False)
    return into
