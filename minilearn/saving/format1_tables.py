"""Migrates a classifier from format 1, as version 0.1.0 wrote it, to format 2.

Format 1 has no coefficient for a reference level, and keeps each column's terms together. Here the
numbers' lines come first, and a reference gets the coefficient 0.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.engine import Array

INDICATOR_SCALE = 0.5
# Version 0.1.0 rounded degrees of freedom up, unless they were within this of a whole number.
RANK_SLACK = 0.05


def migrate_classifier(old: dict[str, Any]) -> dict[str, Any]:
    encoding, uncertainty, parameters = (
        old["encoding"],
        old["uncertainty"],
        old["model"]["parameters"],
    )
    terms = _terms(encoding)
    sources, indices = _indices(encoding, terms)
    weight = np.zeros((len(sources), len(parameters["0.bias"])))
    weight[indices] = parameters["0.weight"]
    return {
        "settings": old["settings"],
        "encoding": {key: encoding[key] for key in ("names", "by_name", "reasons", "flags")}
        | {"numbers": _numbers(encoding), "terms": terms},
        "labels": old["labels"],
        "coefficients": np.vstack([weight, parameters["0.bias"]]),
        "l2": uncertainty["l2"],
        "l1": 0.0,
        "spreads": _importances(encoding, weight, sources, indices),
        "posterior": _posterior(uncertainty, sources, indices, max(1, weight.shape[1] - 1)),
        "inference": _inference(encoding, uncertainty, parameters, sources[indices]),
        "history": old["history"],
        "stop_reason": old["stop_reason"],
        "restored_epoch": None,
    }


def _numbers(encoding: dict[str, Any]) -> dict[str, Any]:
    """Format 1 clips nothing, so its curves go on in a straight line."""
    old = encoding["numbers"]
    plain = {"formats": [], "prefix": "", "suffix": ""}
    readings = {j: plain | {"kind": kind} for j, kind in old["kinds"].items()}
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
        if fraction := float(numbers["gap_share"][j]):
            terms.append(
                {
                    "kind": "indicator",
                    "column": column,
                    "case": "missing",
                    "share": fraction,
                    "fence": np.nan,
                }
            )
    return sorted(terms, key=lambda term: term["column"])


def _indices(encoding: dict[str, Any], terms: list[dict[str, Any]]) -> tuple[Array, Array]:
    """The input column of each new coefficient, and the new index of each old one."""
    sources, references = encoding["numbers"]["columns"].tolist(), []
    for term in terms:
        references += [len(sources)] * (term["kind"] == "category")
        sources += [term["column"]] * len(term.get("shares", term.get("means", [0])))
    order = np.argsort(sources, kind="stable")
    return np.array(sources, int), order[~np.isin(order, references)]


def _importances(encoding: dict[str, Any], weight: Array, sources: Array, indices: Array) -> Array:
    """As version 0.1.0 gave them, since the rows that the spreads would need are gone."""
    numbers, scales = encoding["numbers"], np.full(len(sources), INDICATOR_SCALE)
    scales[: len(numbers["columns"])] = (
        numbers["spread"] * np.sqrt(1 - numbers["gap_share"]) * numbers["factor"]
    )
    for term, scale in encoding.get("cores", {}).items():
        scales[indices[term]] = scale
    return np.bincount(sources, np.abs(weight).sum(axis=1) * scales, len(encoding["names"]))


def _posterior(
    uncertainty: dict[str, Any], sources: Array, indices: Array, contrasts: int
) -> dict[str, Any]:
    """The variances behind the bands of `effect`, with zeros for each reference level."""
    variances, covariances = np.full((contrasts, len(sources)), np.nan), {}
    if uncertainty["errors"] is not None:
        variances[:] = 0
        variances[:, indices] = uncertainty["errors"][:, :-1] ** 2
        for column in np.flatnonzero(np.bincount(sources) > 1).tolist():
            size, block = np.sum(sources == column), uncertainty["covariances"].get(column)
            block = (
                variances[:, indices[sources[indices] == column], None] if block is None else block
            )
            covariances[column] = np.pad(block, [(0, 0), *[(size - block.shape[1], 0)] * 2])
    for term, note in uncertainty["notes"].items():
        if note == "separating" and term < len(indices):
            variances[:, sources == sources[indices[term]]] = np.nan
            covariances.pop(sources[indices[term]], None)
    return {"variances": variances, "covariances": covariances}


def _inference(
    encoding: dict[str, Any],
    uncertainty: dict[str, Any],
    parameters: dict[str, Any],
    sources: Array,
) -> dict[str, Any]:
    """The table that version 0.1.0 showed. `sources` has the input column of each old term."""
    numbers, weight, bias = encoding["numbers"], parameters["0.weight"], parameters["0.bias"]
    if len(bias) > 1:
        weight, bias = weight[:, 1:] - weight[:, :1], bias[1:] - bias[0]
    lines, factors = np.searchsorted(sources, numbers["columns"]), np.ones((len(sources) + 1, 1))
    factors[lines, 0] = numbers["factor"]
    intercept = bias - (numbers["shift"] * numbers["factor"]) @ weight[lines]
    notes, errors = dict(uncertainty["notes"]), uncertainty["errors"]
    # Under a penalty, a redundant term shared the effect and had an error like any other.
    unknown = [i for i, note in notes.items() if note != "redundant" or uncertainty["l2"] == 0]
    if errors is not None:
        errors = errors.T * factors
        errors[unknown] = np.nan
    hidden, joint = list[int](), {}
    for j, curve in numbers["curves"].items():
        column, line = int(numbers["columns"][j]), int(lines[j])
        hidden += range(line + 1, line + len(curve["knots"]))
        joint[line] = np.full(len(bias), np.nan)
        if (df := uncertainty["freedom"].get(column)) is not None:
            notes[line] = f"{notes.get(line, '')} curve: {df:.1f} degrees of freedom".strip()
            if line not in unknown:
                knots, covariances = (
                    curve["knots"] * factors[line],
                    uncertainty["covariances"][column],
                )
                joint[line] = _curve_tests(knots, weight[line:], covariances, df)
    caveat = "as stored by version 0.1.0"
    if uncertainty["l2"] > 0 or joint:
        caveat += ": shrunk by the penalty, so the test is approximate"
    if errors is None:
        caveat += "; errors not computed for so many terms"
    return {
        "method": "format 1",
        "hidden": np.array(hidden, int),
        "joint": joint,
        "estimates": np.vstack([weight, intercept]) * factors,
        "errors": errors,
        "tests": {},
        "notes": notes,
        "effect_notes": dict.fromkeys(sources.tolist(), "no test: fit again for joint tests"),
        "caveat": caveat,
    } | dict.fromkeys(["freedom", "counts", "clusters", "log_likelihood", "aic"])


def _curve_tests(knots: Array, weight: Array, covariances: Array, df: float) -> Array:
    """For each class, a Wald test of a curve in as many directions as its degrees of freedom."""
    from scipy.special import chdtrc  # at the top, it would slow down importing minilearn

    count = len(knots)
    rows = np.column_stack([knots, np.tri(count, count - 1, -1)])
    rows -= rows.mean(axis=0)
    rank = int(np.clip(np.ceil(df - RANK_SLACK), 1, count - 1))
    variances, directions = np.linalg.eigh(rows @ covariances[:, :count, :count] @ rows.T)
    along = np.einsum("kc,ckd->cd", rows @ weight[:count], directions)
    return chdtrc(rank, np.sum((along**2)[:, -rank:] / variances[:, -rank:], axis=1))
