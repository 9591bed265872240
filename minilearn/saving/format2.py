"""Migrates the content of a format 2 file, as version 0.2.0 wrote it, to format 3."""

from __future__ import annotations

from typing import Any

import numpy as np

SAMPLE_ROWS = 4000  # the ranges in an old file came from a sample of this size, or from all rows
ASSUMED_ROWS = 200  # if a file does not count its rows. Fewer rows make warnings rarer


def migrate(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """`kind` is "module", "checkpoint" or "classifier". The content is changed in place."""
    if kind == "classifier":
        counts = content["inference"]["counts"]
        rows = ASSUMED_ROWS if counts is None else min(float(np.sum(counts)), SAMPLE_ROWS)
        _migrate_encoding(content["encoding"], rows)
        _migrate_summary(content)
        content["labels"]["last"] = None
        if (coefficients := content["coefficients"]).shape[1] > 1:
            # Scores were measured from the first class's, and are now the logits as they stand.
            content["coefficients"] = coefficients - coefficients[:, :1]
    return content


def _migrate_encoding(encoding: dict[str, Any], rows: float) -> None:
    for term in encoding["terms"]:
        if term["kind"] == "category":
            # `pooled` was null if the pool took every other value, and else listed outlines.
            outlines = term.pop("pooled")
            term["has_pool"], term["outlines"] = outlines is None, outlines or []
            term["fractions"], term["is_ordered"] = term.pop("shares"), term.pop("ordered")
            term["rare_fraction"] = float(term["fractions"][-1]) if outlines != [] else 0.0
    for reading in encoding["numbers"]["readings"].values():
        reading["first_year"] = 1969  # two-digit years ran from 1969 to 2068
    encoding["baseline"] = _baseline(encoding["numbers"], encoding["terms"], rows)


def _baseline(numbers: dict[str, Any], terms: list[dict[str, Any]], rows: float) -> dict[str, Any]:
    """A baseline that warns about changed rows, but clips nothing and changes no prediction."""
    missing = {term["column"]: term["share"] for term in terms if term.get("case") == "missing"}
    columns, varies = numbers["columns"].tolist(), numbers["std"] > 0
    # The range of a clipped column leaves out the far values that training had.
    is_checked = varies & np.isinf(numbers["bounds"]).all(axis=0)
    return {
        "rows": rows,
        "ranges": np.where(is_checked, numbers["ranges"], [[-np.inf], [np.inf]]),
        "missing": np.array([missing.get(i, 1 - v) for i, v in zip(columns, varies)], float),
        "small_percentages": {},
        "clips": False,
    }


def _migrate_summary(content: dict[str, Any]) -> None:
    """The numbers stay. Where version 0.3.0 found their method invalid, a note says so."""
    summary, terms = content["inference"], content["encoding"]["terms"]
    summary["degrees_of_freedom"] = summary.pop("freedom")
    summary |= {"posterior": content.pop("posterior"), "profiles": {}, "distribution": None}
    if summary["errors"] is None:
        return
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
