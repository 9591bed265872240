"""Migrates the content of a format 2 file, as version 0.2.0 wrote it, to format 3."""

from __future__ import annotations

from typing import Any


def migrate(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """`kind` is "module", "checkpoint" or "classifier"."""
    return content
