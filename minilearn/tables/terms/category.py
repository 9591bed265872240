"""A column of levels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine.checks import Array
from minilearn.tables import sql
from minilearn.tables.reading.counts import UNSEEN
from minilearn.tables.reading.levels import MANY_LEVELS, Levels
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term

LEVEL_SCALE = INDICATOR_SCALE * 2**0.5  # the difference of two levels has an indicator's prior


class Category(Term):
    """A coefficient for every level, the reference too, so that the prior treats all alike.

    Many levels are a random effect, which learns its own strength. An unseen one is the average.
    """

    kind, is_exclusive = "category", True

    def __init__(self, column: int, levels: Levels, reference: int = 0) -> None:
        self.columns, self.levels, self.reference = (column,), levels, reference
        self.means = levels.shares

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        """The first function is that of unseen levels."""
        places = cells.codes[self.columns[0]][:, None] - UNSEEN
        return places, np.ones(places.shape, bool)

    @cached_property
    def transform(self) -> Any:
        count = len(self.means)
        values, places = np.append(self.means, np.ones(count)), np.tile(np.arange(count), 2)
        return sparse.csr_array((values, places, np.append(0, np.arange(count, 2 * count + 1))))

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), LEVEL_SCALE), len(self.means) > MANY_LEVELS)

    def names(self, columns: Sequence[Any]) -> list[str]:
        return [f"{columns[self.columns[0]]}={level}" for level in self.levels.names]

    def sql(self, weight: Array) -> str:
        return sql.lookup(sql.code(self.columns[0]), weight, self.means @ weight)

    def to_saved(self) -> dict[str, Any]:
        return {"column": self.columns[0], "reference": self.reference} | self.levels.to_saved()

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["column"], Levels.from_saved(saved), saved["reference"])
