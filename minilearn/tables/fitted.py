"""Moved to `minilearn.tables.fitting.fitted`."""

from minilearn.tables.fitting.fitted import Fit

__all__ = ["Fit"]
