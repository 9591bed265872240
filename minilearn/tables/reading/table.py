"""One view of frames, arrays, sparse matrices and records, column by column."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from minilearn.engine import Array, inputs, is_sparse, listing, to_pandas
from minilearn.tables.reading.cells import EXACT, FEW_CELLS, as_array, is_arrow_dictionary, is_blank
from minilearn.tables.reading.readings import NUMBER, Reading

PREAMBLES = ("sep=", "```")  # the first lines of Excel's files, and of a table copied from Markdown


class Table:
    """The user's X. `names` is None for an array, and has no padding around a column's name.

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
        if self.names is None:
            return [self.X.dtype] * self.width
        return [
            as_array(self.X.iloc[:, i]).dtype if is_arrow_dictionary(dtype) else dtype
            for i, dtype in enumerate(self.X.dtypes.tolist())
        ]

    def name(self, i: int) -> Any:
        return f"x{i}" if self.names is None else self.names[i]

    def column(self, i: int) -> Any:
        """A NumPy or pandas array, not to be written to. With few rows, it may hold objects."""
        if self.names is None:
            return self.X[:, [i]].toarray()[:, 0] if is_sparse(self.X) else self.X[:, i]
        return as_array(self.X.iloc[:, i]) if self._objects is None else self._objects[:, i]

    @cached_property
    def _objects(self) -> Array | None:
        """All cells of a frame with few rows. Getting them at once is faster than by column."""
        if self.names is None or self.rows > FEW_CELLS:
            return None
        cells = self.X.to_numpy(object)  # a missing value may turn large integers into floats
        is_rounded = any(type(cell) is float and abs(cell) >= EXACT for cell in cells.flat)
        return None if is_rounded else cells

    def numbers(self, columns: list[int], readings: Mapping[int, Reading]) -> Any:
        """These columns as a matrix, with NaN for missing values. If possible, X is not copied.

        `readings` is keyed by the index in `columns`. Columns without one are plain numbers.
        """
        if all(reading.kind == "number" for reading in readings.values()):
            is_whole = columns == list(range(self.width))
            if self.names is None and _is_plain_number(self.X.dtype):
                return self.X if is_whole else self.X[:, columns]
            if self._objects is not None:
                if set(map(type, (cells := self._objects[:, columns]).flat)) <= {float, int, bool}:
                    return cells.astype(float)
            elif is_whole and (dtypes := set(self.dtypes)) and all(map(_is_plain_number, dtypes)):
                return self.X.to_numpy(np.float32 if dtypes == {np.dtype("float32")} else float)
        matrix, problems = np.empty((self.rows, len(columns)), order="F"), []
        for j, i in enumerate(columns):
            try:
                matrix[:, j] = readings.get(j, NUMBER).read(self.column(i), self.first_row)
            except ValueError as problem:
                problems.append(f"Column {self.name(i)!r} {problem}")
        if problems:
            raise ValueError(
                "\n".join(problems) + " Write such cells as in training, or see read_csv's "
                "na_values=, decimal=, thousands= and parse_dates=."
            )
        return matrix

    def empty_rows(self, y: Any) -> Array:
        """The positions of the rows in which the label and every cell are blank."""
        rows = np.flatnonzero(is_blank(y))
        for i in range(self.width):
            if not len(rows):
                break
            rows = rows[is_blank(self.column(i)[rows])]
        return rows

    def check_layout(self) -> None:
        """Refuse a frame that was plainly read from its file with the wrong options."""
        if not self.width:
            raise ValueError(
                "X has no columns. If the file has some, check read_csv's sep= and skiprows=."
            )
        if self.names is None:
            return
        inputs.find_columns(self.names, ())  # refuses two columns of one name
        for sep in ";\t|,":
            if self.width == 1 and sep in str(self.X.columns[0]) and self.dtypes[0].kind == "O":
                raise ValueError(
                    f"X has the single column {self.names[0]!r}, so its file was read with the "
                    f"wrong separator. Use read_csv(..., sep={sep!r})."
                )
        texts = [name for name, dtype in zip(self.names[1:], self.dtypes[1:]) if dtype.kind == "O"]
        unnamed = sum(str(name).startswith("Unnamed: ") for name in texts)
        if 2 * unnamed >= self.width or str(self.names[0]).startswith(PREAMBLES):
            raise ValueError(
                f"The columns are named {listing(self.names, 3)}, so a line above the "
                "header was read in its place. Use read_csv(..., skiprows=...) to pass over it."
            )


def clean_name(name: Any) -> Any:
    return name.strip() if isinstance(name, str) else name


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _from_records(X: Any) -> Any:
    """Dicts and lists as objects, so that no cell's type depends on the other rows."""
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
