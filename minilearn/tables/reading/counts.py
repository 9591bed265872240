"""ALIAS: moved to levels.py."""

from minilearn.tables.reading.levels import UNSEEN, Counts, Spellings, merge_spellings

__all__ = ["UNSEEN", "Counts", "Spellings", "merge_spellings"]
