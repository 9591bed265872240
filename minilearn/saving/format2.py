"""Migrates the content of a format 2 file, as version 0.2.0 wrote it, to format 3."""

from __future__ import annotations

from typing import Any


def migrate(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """`kind` is "module", "checkpoint" or "classifier". The content is changed in place."""
    if kind == "classifier":
        _migrate_encoding(content["encoding"])
    return content


def _migrate_encoding(encoding: dict[str, Any]) -> None:
    for term in encoding["terms"]:
        if term["kind"] == "category":
            # `pooled` was null if the pool took every other value, and else listed outlines.
            outlines = term.pop("pooled")
            term["pool"], term["outlines"] = outlines is None, outlines or []
            term["fractions"] = term.pop("shares")
