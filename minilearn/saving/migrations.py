"""Converts the content of format 1 (version 0.1.0) to format 2 (0.2.0), and that to format 3."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy

from minilearn.engine.checks import Array

Content = dict[str, Any]

# What version 0.1.0's Newton and LBFGS kept. They now measure their curvature again.
CURVATURE = {"_problem", "last", "root", "pairs", "gaps", "is_sampled", "needs_products", "floor"}
INDICATOR_SCALE = 0.5  # version 0.1.0 took this as an indicator's standard deviation
RANK_SLACK = 0.05  # it rounded degrees of freedom up, unless they were this close to a whole number

SAMPLE_ROWS = 4000  # the ranges in format 2 came from a sample of this size, or from all rows
ASSUMED_ROWS = 200  # if a file does not count its rows. Fewer rows make warnings rarer


def from_format1(kind: str, content: Content) -> Content:
    if kind == "checkpoint":
        content["setup"] |= {"l1": 0.0, "penalty function": False}
        content["optimizer"] = _optimizer(content["optimizer"], content["model"]["parameters"])
    return _classifier(content) if kind == "classifier" else content


def _optimizer(old: Content, parameters: dict[str, Array]) -> Content:
    """Built-in optimizers and their subclasses are known by their attributes."""
    if old.keys() >= CURVATURE:
        return {name: value for name, value in old.items() if name not in CURVATURE}
    if old.keys() >= {"scale", "rng", "width", "tried"}:
        width = old.pop("width")
        return old | {"state": {name: {"width": width} for name in parameters}}
    if not (old.keys() >= {"_trained", "steps"} and old.keys() & {"velocity", "averages"}):
        return old
    counts, state, start = {"step": old.pop("steps")}, {}, 0
    if "velocity" in old:
        vectors = {"velocity": old.pop("velocity")}
    else:
        counts["t"], mean, square = old.pop("averages")
        vectors = {"mean": mean, "square": square}
    for name, shape in zip(*old.pop("_trained")):
        entries = slice(start, start + math.prod(shape))
        state[name] = counts | {key: flat[entries].reshape(shape) for key, flat in vectors.items()}
        start = entries.stop
    return old | {"state": state}


def _classifier(old: Content) -> Content:
    """Format 1 has no coefficient for a reference level, and keeps each column's terms together.

    In format 2, the numbers' lines come first, and a reference has the coefficient 0.
    """
    encoding, parameters = old["encoding"], old["model"]["parameters"]
    uncertainty, numbers = old["uncertainty"], encoding["numbers"]
    terms = _terms(encoding)
    sources, indices = _indices(numbers, terms)
    weight = np.zeros((len(sources), len(parameters["0.bias"])))
    weight[indices] = parameters["0.weight"]
    plain = {"formats": [], "prefix": "", "suffix": ""}
    numbers["readings"] = {j: plain | {"kind": kind} for j, kind in numbers["kinds"].items()}
    numbers["std"] = numbers["spread"]
    numbers["scale"] = numbers["spread"] * np.sqrt(1 - numbers["gap_share"])
    # Format 1 clips nothing, so its curves go on in a straight line.
    numbers["bounds"] = np.full((2, len(numbers["columns"])), np.inf) * [[-1], [1]]
    kept = "columns", "mean", "ranges", "shift", "factor", "readings", "std", "scale", "bounds"
    return old | {
        "encoding": {key: encoding[key] for key in ("names", "by_name", "reasons", "flags")}
        | {"numbers": {key: numbers[key] for key in kept}, "terms": terms},
        "coefficients": np.vstack([weight, parameters["0.bias"]]),
        "l2": uncertainty["l2"],
        "l1": 0.0,
        "spreads": _importances(encoding, weight, sources, indices),
        "posterior": _posterior(uncertainty, sources, indices, max(1, weight.shape[1] - 1)),
        "inference": _inference(numbers, uncertainty, parameters, sources[indices]),
        "restored_epoch": None,
    }


def _terms(encoding: Content) -> list[Content]:
    numbers, category = encoding["numbers"], {"kind": "category", "reference": 0, "ordered": False}
    indicator = {"kind": "indicator", "case": "missing", "fence": np.nan}
    terms = [levels | category for levels in encoding["categories"]]
    for j, column in enumerate(numbers["columns"].tolist()):
        if curve := numbers["curves"].get(j):
            fill = float(numbers["mean"][j])
            terms.append(curve | {"kind": "curve", "column": column, "fill": fill})
        if fraction := float(numbers["gap_share"][j]):
            terms.append(indicator | {"column": column, "share": fraction})
    return sorted(terms, key=lambda term: term["column"])


def _indices(numbers: Content, terms: list[Content]) -> tuple[Array, Array]:
    """The input column of each new coefficient, and the new index of each old one."""
    sources, references = numbers["columns"].tolist(), []
    for term in terms:
        references += [len(sources)] * (term["kind"] == "category")
        means: Any = term.get("shares", term.get("means", [0]))
        sources += [term["column"]] * len(means)
    order = np.argsort(sources, kind="stable")
    return np.array(sources, int), order[~np.isin(order, references)]


def _importances(encoding: Content, weight: Array, sources: Array, indices: Array) -> Array:
    """As version 0.1.0 gave them, since the rows that the spreads would need are gone."""
    numbers, scales = encoding["numbers"], np.full(len(sources), INDICATOR_SCALE)
    scales[: len(numbers["columns"])] = numbers["scale"] * numbers["factor"]
    for term, scale in encoding.get("cores", {}).items():
        scales[indices[term]] = scale
    return np.bincount(sources, np.abs(weight).sum(axis=1) * scales, len(encoding["names"]))


def _posterior(uncertainty: Content, sources: Array, indices: Array, contrasts: int) -> Content:
    """The variances behind the bands of `effect`, with zeros for each reference level."""
    variances, covariances = np.full((contrasts, len(sources)), np.nan), {}
    if uncertainty["errors"] is not None:
        variances[:] = 0
        variances[:, indices] = uncertainty["errors"][:, :-1] ** 2
        for column in np.flatnonzero(np.bincount(sources) > 1).tolist():
            block = uncertainty["covariances"].get(column)
            if block is None:  # a category of two levels has a single term
                block = variances[:, indices[sources[indices] == column], None]
            size = np.sum(sources == column)
            covariances[column] = np.pad(block, [(0, 0), *[(size - block.shape[1], 0)] * 2])
    for term, note in uncertainty["notes"].items():
        if note == "separating" and term < len(indices):
            variances[:, sources == sources[indices[term]]] = np.nan
            covariances.pop(sources[indices[term]], None)
    return {"variances": variances, "covariances": covariances}


def _inference(numbers: Content, uncertainty: Any, parameters: Any, sources: Array) -> Content:
    """The table that version 0.1.0 showed. `sources` has the input column of each old term."""
    weight, bias = parameters["0.weight"], parameters["0.bias"]
    if len(bias) > 1:
        weight, bias = weight[:, 1:] - weight[:, :1], bias[1:] - bias[0]
    lines: Any = np.searchsorted(sources, numbers["columns"])
    factors = np.ones((len(sources) + 1, 1))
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
                knots = curve["knots"] * factors[line]
                covariances = uncertainty["covariances"][column]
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
    count = len(knots)
    rows = np.column_stack([knots, np.tri(count, count - 1, -1)])
    rows -= rows.mean(axis=0)
    rank = int(np.clip(np.ceil(df - RANK_SLACK), 1, count - 1))
    variances, directions = np.linalg.eigh(rows @ covariances[:, :count, :count] @ rows.T)
    along = np.einsum("kc,ckd->cd", rows @ weight[:count], directions)
    return scipy.special.chdtrc(rank, np.sum((along**2)[:, -rank:] / variances[:, -rank:], axis=1))


def from_format2(kind: str, content: Content) -> Content:
    if kind != "classifier":
        return content
    encoding, summary = content["encoding"], content["inference"]
    for term in encoding["terms"]:
        if term["kind"] == "category":
            # `pooled` was null if the pool took every other value, and else listed outlines.
            outlines = term.pop("pooled")
            term["has_pool"], term["outlines"] = outlines is None, outlines or []
            term["fractions"], term["is_ordered"] = term.pop("shares"), term.pop("ordered")
            term["rare_fraction"] = float(term["fractions"][-1]) if outlines != [] else 0.0
    for reading in encoding["numbers"]["readings"].values():
        reading["first_year"] = 1969  # two-digit years ran from 1969 to 2068
    encoding["baseline"] = _baseline(encoding["numbers"], encoding["terms"], summary["counts"])
    summary["degrees_of_freedom"] = summary.pop("freedom")
    summary |= {"posterior": content.pop("posterior"), "profiles": {}, "distribution": None}
    if summary["errors"] is not None:
        _note_invalid_methods(summary, encoding["terms"])
    content["labels"] |= {"fractions": content["labels"].pop("shares"), "last": None}
    if (coefficients := content["coefficients"]).shape[1] > 1:
        # Scores were measured from the first class's, and are now the logits as they stand.
        content["coefficients"] = coefficients - coefficients[:, :1]
    return content


def _baseline(numbers: Content, terms: list[Content], counts: Array | None) -> Content:
    """A baseline that warns about changed rows, but clips nothing and changes no prediction."""
    missing = {term["column"]: term["share"] for term in terms if term.get("case") == "missing"}
    columns, varies = numbers["columns"].tolist(), numbers["std"] > 0
    # The range of a clipped column leaves out the far values that training had.
    is_checked = varies & np.isinf(numbers["bounds"]).all(axis=0)
    return {
        "rows": ASSUMED_ROWS if counts is None else min(float(np.sum(counts)), SAMPLE_ROWS),
        "ranges": np.where(is_checked, numbers["ranges"], [[-np.inf], [np.inf]]),
        "missing": np.array([missing.get(i, 1 - v) for i, v in zip(columns, varies)], float),
        "small_percentages": {},
        "clips": False,
    }


def _note_invalid_methods(summary: Content, terms: list[Content]) -> None:
    """The numbers stay. Where version 0.3.0 found their method invalid, a note says so."""
    notes = summary["notes"].values()
    levels = {name for term in terms for name in term.get("names", [])}
    faults = {
        "missing values": "(missing)" in levels
        or any(term.get("case") == "missing" for term in terms)
        or any("gaps predicted" in note for note in notes),
        "a random effect": any("random effect of" in note for note in notes),
        "pooled levels": summary["method"] == "maximum likelihood" and "(other)" in levels,
        "redundant levels": any("a combination of" in note and "=" in note for note in notes),
    }
    if causes := " and ".join(cause for cause, is_present in faults.items() if is_present):
        note = f"fit again: an earlier version's method is not valid beside {causes}"
        summary["caveat"] = "; ".join(filter(None, [summary["caveat"], note]))
    for by_row in (summary["notes"], summary["effect_notes"]):
        for key, note in by_row.items():
            if "separating" in note and summary["method"] == "Firth":
                by_row[key] += "; fit again: an earlier version's Wald test is not valid here"


MIGRATIONS = [from_format1, from_format2]  # each leads from its format to the next
