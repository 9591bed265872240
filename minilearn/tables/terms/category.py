"""Terms that give each level of a categorical column, or each group of levels, an effect."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy import sparse

from minilearn.engine import Array
from minilearn.tables import sql
from minilearn.tables.reading.levels import MANY_LEVELS, MISSING, UNSEEN, Levels
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Prior, Term

LEVEL_SCALE = INDICATOR_SCALE * 2**0.5  # the difference of two levels has an indicator's prior


class Groups(Term):
    """The basis has an indicator for each group of levels. Level k is in group `groups[k]`.

    Group 0 holds only the levels that training never saw.
    """

    saved_keys = "column", "groups", "transform"

    def __init__(self, column: int, groups: Array, transform: Any) -> None:
        self.column, self.groups, self.transform = column, groups, transform
        self._group_of_code = np.pad(groups, (0, 1))  # UNSEEN is -1, which finds the added 0

    def basis(self, cells: Cells) -> tuple[Array, Array]:
        indices = self._group_of_code[cells.codes[self.column]][:, None]
        return indices, np.ones(indices.shape, bool)

    def breakpoints(self, column: int) -> Array:
        """The first level of each group."""
        return np.sort(np.unique(self.groups, return_index=True)[1])

    def sql(self, heights: Any, joins: sql.Joins) -> str:
        largest = np.bincount(self.groups).argmax()  # its levels need not be listed
        groups = dict(enumerate(self.groups.tolist())) | {UNSEEN: 0}
        listed = {code: heights[group] for code, group in groups.items() if group != largest}
        return joins.lookup(sql.code(self.column), listed, heights[largest])


class Category(Groups):
    """A coefficient for every level, including the reference, so that the prior treats all alike.

    A column with many levels is a random effect, whose prior's strength is learned. A level that
    training never saw gets the mean effect of the training rows.
    """

    kind, is_exclusive = "category", True

    def __init__(self, column: int, levels: Levels, reference: int = 0) -> None:
        self.levels, self.reference, self.means = levels, reference, levels.fractions
        self.missing = levels.names.index(MISSING) if MISSING in levels.names else None
        count = len(self.means)
        # The means as the first row, above an identity matrix.
        values, indices = np.append(self.means, np.ones(count)), np.tile(np.arange(count), 2)
        starts = np.append(0, np.arange(count, 2 * count + 1))
        groups = np.arange(1, count + 1, dtype=np.int32)
        super().__init__(column, groups, sparse.csr_array((values, indices, starts)))

    def prior(self) -> Prior:
        return Prior(np.full(len(self.means), LEVEL_SCALE), len(self.means) > MANY_LEVELS)

    def names(self, columns: Any) -> list[str]:
        return [f"{columns[self.column]}={level}" for level in self.levels.names]

    def grid(self, points: int) -> dict[str, Array]:
        return {"": np.arange(len(self.means))}

    def as_given(self, values: Array) -> Any:
        return np.array(self.levels.names, object)[values]

    def describe(self, effect_range: float, deviation: float) -> str:
        return f"random effect of {len(self.means):,} levels, standard deviation {deviation:.2f}"

    def to_saved(self) -> dict[str, Any]:
        return {"column": self.column, "reference": self.reference} | self.levels.to_saved()

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["column"], Levels.from_saved(saved), saved["reference"])
