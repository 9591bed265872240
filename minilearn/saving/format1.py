"""The one migration: the content of a format 1 file, as that of format 2."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minilearn.saving.format1_tables import migrate_classifier

# What version 0.1.0's Newton and LBFGS kept. They now measure their curvature again.
CURVATURE = {"_problem", "last", "root", "pairs", "gaps", "is_sampled", "needs_products", "floor"}


def migrate(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    if kind == "checkpoint":
        content["setup"] |= {"l1": 0.0, "penalty function": False}
        content["optimizer"] = _optimizer(
            content["optimizer"], list(content["model"]["parameters"])
        )
    return migrate_classifier(content) if kind == "classifier" else content


def _optimizer(old: dict[str, Any], parameters: list[str]) -> dict[str, Any]:
    """Built-in optimizers and their subclasses are known by their attributes."""
    if old.keys() >= CURVATURE:
        return {name: value for name, value in old.items() if name not in CURVATURE}
    if old.keys() >= {"scale", "rng", "width", "tried"}:
        width = old.pop("width")
        return old | {"state": {name: {"width": width} for name in parameters}}
    if not (old.keys() >= {"_trained", "steps"} and old.keys() & {"velocity", "averages"}):
        return old
    (names, shapes), step = old.pop("_trained"), old.pop("steps")
    if "velocity" in old:
        shared, flat = {}, {"velocity": old.pop("velocity")}
    else:
        t, mean, square = old.pop("averages")
        shared, flat = {"t": t}, {"mean": mean, "square": square}
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    state = {
        name: {
            key: vector[end - math.prod(shape) : end].reshape(shape) for key, vector in flat.items()
        }
        | shared
        | {"step": step}
        for name, shape, end in zip(names, shapes, ends)
    }
    return old | {"state": state}
