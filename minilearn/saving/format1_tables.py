"""A format 1 classifier as one of format 2.

Format 1 has no coefficient for a reference level, and keeps each column's terms together. Here the
numbers' lines come first, and a reference gets the coefficient 0.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.checks import Array

INDICATOR_SCALE = 0.5


def migrate_classifier(old: dict[str, Any]) -> dict[str, Any]:
    encoding, uncertainty, parameters = (
        old["encoding"],
        old["uncertainty"],
        old["model"]["parameters"],
    )
    terms = _terms(encoding)
    sources, places = _places(encoding, terms)
    weight = np.zeros((len(sources), len(parameters["0.bias"])))
    weight[places] = parameters["0.weight"]
    return {
        "settings": old["settings"],
        "encoding": {key: encoding[key] for key in ("names", "by_name", "reasons", "flags")}
        | {"numbers": _numbers(encoding), "terms": terms},
        "labels": old["labels"],
        "coefficients": np.vstack([weight, parameters["0.bias"]]),
        "l2": uncertainty["l2"],
        "l1": 0.0,
        "spreads": _importances(encoding, weight, sources, places),
        "posterior": _posterior(uncertainty, sources, places, max(1, weight.shape[1] - 1)),
        "inference": {"format 1": uncertainty},
        "history": old["history"],
        "stop_reason": old["stop_reason"],
        "restored_epoch": None,
    }


def _numbers(encoding: dict[str, Any]) -> dict[str, Any]:
    """Format 1 clips nothing, so its curves go on in a straight line."""
    old = encoding["numbers"]
    plain = {"formats": [], "prefix": "", "suffix": "", "from_text": False, "castable": True}
    texts = [
        j
        for j, i in enumerate(old["columns"].tolist())
        if encoding["reasons"].get(i, "").startswith("text")
    ]
    readings = {j: plain | {"kind": kind} for j, kind in old["kinds"].items()}
    for j in texts:
        readings[j] = plain | {
            "kind": old["kinds"].get(j, "number"),
            "from_text": True,
            "castable": False,
        }
    return {key: old[key] for key in ("columns", "mean", "ranges", "shift", "factor")} | {
        "readings": readings,
        "std": old["spread"],
        "scale": old["spread"] * np.sqrt(1 - old["gap_share"]),
        "bounds": np.full((2, len(old["columns"])), np.inf) * [[-1], [1]],
    }


def _terms(encoding: dict[str, Any]) -> list[dict[str, Any]]:
    numbers = encoding["numbers"]
    terms = [
        levels | {"kind": "category", "reference": 0, "ordered": False}
        for levels in encoding["categories"]
    ]
    for j, column in enumerate(numbers["columns"].tolist()):
        if curve := numbers["curves"].get(j):
            terms.append(
                curve | {"kind": "curve", "column": column, "fill": float(numbers["mean"][j])}
            )
        if share := float(numbers["gap_share"][j]):
            terms.append(
                {
                    "kind": "indicator",
                    "column": column,
                    "case": "missing",
                    "share": share,
                    "fence": np.nan,
                }
            )
    return sorted(terms, key=lambda term: term["column"])


def _places(encoding: dict[str, Any], terms: list[dict[str, Any]]) -> tuple[Array, Array]:
    """The input column of each new coefficient, and the new place of each old one."""
    sources, references = encoding["numbers"]["columns"].tolist(), []
    for term in terms:
        references += [len(sources)] * (term["kind"] == "category")
        sources += [term["column"]] * len(term.get("shares", term.get("means", [0])))
    order = np.argsort(sources, kind="stable")
    return np.array(sources, int), order[~np.isin(order, references)]


def _importances(encoding: dict[str, Any], weight: Array, sources: Array, places: Array) -> Array:
    """As version 0.1.0 gave them, since the rows that the spreads would need are gone."""
    numbers, scales = encoding["numbers"], np.full(len(sources), INDICATOR_SCALE)
    scales[: len(numbers["columns"])] = (
        numbers["spread"] * np.sqrt(1 - numbers["gap_share"]) * numbers["factor"]
    )
    for term, scale in encoding.get("cores", {}).items():
        scales[places[term]] = scale
    return np.bincount(sources, np.abs(weight).sum(axis=1) * scales, len(encoding["names"]))


def _posterior(
    uncertainty: dict[str, Any], sources: Array, places: Array, contrasts: int
) -> dict[str, Any]:
    variances, covariances = np.full((contrasts, len(sources)), np.nan), {}
    if uncertainty["errors"] is not None:
        variances[:] = 0
        variances[:, places] = uncertainty["errors"][:, :-1] ** 2
        for column in np.flatnonzero(np.bincount(sources) > 1).tolist():
            size, own = np.sum(sources == column), uncertainty["covariances"].get(column)
            own = variances[:, places[sources[places] == column], None] if own is None else own
            covariances[column] = np.pad(own, [(0, 0), *[(size - own.shape[1], 0)] * 2])
    for term, note in uncertainty["notes"].items():
        if note == "separating" and term < len(places):
            variances[:, sources == sources[places[term]]] = np.nan
            covariances.pop(sources[places[term]], None)
    return {"variances": variances, "covariances": covariances}
