"""One view of frames, arrays, sparse matrices and records, column by column."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from minilearn.engine import inputs
from minilearn.engine.budgets import THREADED_WORK
from minilearn.engine.checks import Array, listing
from minilearn.engine.frames import to_pandas
from minilearn.engine.matrix import is_sparse
from minilearn.engine.threads import map_and_add
from minilearn.tables.reading.cells import FEW_CELLS, as_array, is_blank
from minilearn.tables.reading.readings import NUMBER, Reading, UnreadableCell

PREAMBLES = ("sep=", "```")  # the first lines of Excel's files, and of a table copied from Markdown
EXACT = 2**53  # a float holds every whole number below it
FLOATS = (
    {np.dtype(np.float64)},
    {np.dtype(np.float32)},
)  # a frame of one of these is a matrix already


class Table:
    """`names` is None for an array. Padding around a column's name does not count.

    A dict is one row, or columns if its values are sequences. A list of dicts is rows.
    """

    def __init__(self, X: Any, first_row: int = 0) -> None:
        X = _from_records(to_pandas(X))
        self.names = None
        if inputs.is_pandas(X) and X.ndim == 2:
            self.names = [clean_name(name) for name in X.columns.tolist()]
        elif inputs.is_pandas(X):
            raise ValueError(
                "X is a Series, which could be a row or a column. Pass X.to_dict() for one row, "
                "or X.to_frame() for one column."
            )
        else:
            X = check_array(
                X, accept_sparse="csr", dtype=None, ensure_all_finite=False, ensure_min_samples=0
            )
        self.X, self.first_row = X, first_row
        self.rows, self.width = X.shape

    @cached_property
    def dtypes(self) -> list[Any]:
        return [self.X.dtype] * self.width if self.names is None else list(self.X.dtypes)

    def name(self, i: int) -> Any:
        return f"x{i}" if self.names is None else self.names[i]

    def column(self, i: int) -> Any:
        """A NumPy or pandas array, not to be written to. Of a few rows, it may hold objects."""
        if self.names is None:
            return self.X[:, [i]].toarray()[:, 0] if is_sparse(self.X) else self.X[:, i]
        return as_array(self.X.iloc[:, i]) if self._objects is None else self._objects[:, i]

    def map_columns(self, function: Callable[[int, Any], Any], columns: Sequence[int]) -> list[Any]:
        """`function(i, column)` for each. Arrow hashes text without the GIL, so threads help."""
        if self.rows * len(columns) < THREADED_WORK:
            return [function(i, self.column(i)) for i in columns]
        return map_and_add(lambda i: [function(i, self.column(i))], columns)

    @cached_property
    def _objects(self) -> Array | None:
        """The cells of a frame of few rows, which take less time to get than its columns do."""
        if self.names is None or self.rows > FEW_CELLS:
            return None
        cells = self.X.to_numpy(object)  # a gap may turn its column's whole numbers into floats
        is_rounded = any(type(cell) is float and abs(cell) >= EXACT for cell in cells.flat)
        return None if is_rounded else cells

    def take(self, rows: Array) -> Any:
        return self.X[rows] if self.names is None else self.X.iloc[rows]

    def numbers(self, columns: list[int], readings: Mapping[int, Reading]) -> Any:
        """These columns as a matrix, with NaN for gaps. It is X itself where that will do.

        `readings` is keyed by place in `columns`. Those left out are plain numbers.
        """
        if all(reading.kind == "number" for reading in readings.values()):
            is_whole = columns == list(range(self.width))
            if self.names is None and self.X.dtype.kind in "biuf":
                return self.X if is_whole else self.X[:, columns]
            if self._objects is not None:
                if set(map(type, (cells := self._objects[:, columns]).flat)) <= {float, int, bool}:
                    return cells.astype(float)
            elif is_whole and self.names and set(self.dtypes) in FLOATS:
                return self.X.to_numpy()
        matrix, problems = np.empty((self.rows, len(columns)), order="F"), []
        for j, i in enumerate(columns):
            reading = readings.get(j, NUMBER)
            try:
                matrix[:, j] = reading.read(self.column(i))
            except UnreadableCell as error:
                row, cell = error.args
                problems.append(
                    f"Column {self.name(i)!r} holds {reading}, but row {self.first_row + row} has "
                    f"{listing([cell])}."
                )
        if problems:
            raise ValueError(
                "\n".join(problems) + " Write such cells as in training, or see read_csv's "
                "na_values=, decimal=, thousands= and parse_dates=."
            )
        return matrix

    def empty_rows(self, y: Any = None) -> Array:
        """The positions of the rows in which every cell is blank, and the label if there is one."""
        rows = np.arange(self.rows) if y is None else np.flatnonzero(is_blank(y))
        for i in range(self.width):
            if not len(rows):
                break
            column = self.column(i)
            rows = rows[is_blank(column if len(rows) == self.rows else column[rows])]
        return rows

    def check_layout(self) -> None:
        """Refuse a frame that was plainly read from its file with the wrong options."""
        if not self.width:
            raise ValueError(
                "X has no columns. If the file has some, check read_csv's sep= and skiprows=."
            )
        if self.names is None:
            return
        inputs.find_columns(self.names, ())
        for sep in ";\t|,":
            if self.width == 1 and sep in str(self.X.columns[0]) and self.dtypes[0].kind == "O":
                raise ValueError(
                    f"X has the single column {self.names[0]!r}, so its file was read with the "
                    f"wrong separator. Use read_csv(..., sep={sep!r})."
                )
        unnamed = [
            name
            for name, dtype in zip(self.names[1:], self.dtypes[1:])
            if str(name).startswith("Unnamed: ") and dtype.kind == "O"
        ]
        if 2 * len(unnamed) >= self.width or str(self.names[0]).startswith(PREAMBLES):
            raise ValueError(
                f"The columns are named {listing(self.names, 3)}, so a line above the "
                "header was read in its place. Use read_csv(..., skiprows=...) to pass over it."
            )


def clean_name(name: Any) -> Any:
    return name.strip() if isinstance(name, str) else name


def _from_records(X: Any) -> Any:
    """As objects, so that no cell's type depends on the other rows. An absent key is a gap."""
    if isinstance(X, Mapping) and not is_sparse(X):
        if any(map(pd.api.types.is_list_like, X.values())):
            lists = {name: as_array(cells) for name, cells in X.items() if isinstance(cells, list)}
            return pd.DataFrame({**X, **lists})
        X = [X]
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        return pd.DataFrame(list(X), dtype=object)
    if isinstance(X, list | tuple):  # NumPy gives all cells one type, which may be text or a float
        kind = (array := np.asarray(X)).dtype.kind
        is_lossy = kind in "US" or (kind == "f" and (np.abs(array) >= EXACT).any())
        return np.array(X, object) if is_lossy else array
    return X
