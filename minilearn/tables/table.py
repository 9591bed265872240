"""One view of frames, arrays and sparse matrices, column by column."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from minilearn import arrays
from minilearn.arrays import Array, Matrix
from minilearn.tables.cells import DAY, READERS

FEW_ROWS = 16  # up to here, plain Python over the cells beats pandas over the columns


class Table:
    """`names` is None for an array. Padding around a column's name does not count."""

    def __init__(self, X: Any, first_row: int = 0) -> None:
        names = arrays.column_names(X)
        if names is None:
            X = check_array(
                X, accept_sparse="csr", dtype=None, ensure_all_finite=False, ensure_min_samples=0
            )
        elif not arrays.is_pandas(X):
            X = pd.DataFrame({name: X[name].to_numpy() for name in names})
        self.X, self.first_row = X, first_row
        self.rows, self.width = X.shape
        self.names = None if names is None else [clean_name(name) for name in names]

    @property
    def dtypes(self) -> list[Any]:
        return [self.X.dtype] * self.width if self.names is None else list(self.X.dtypes)

    def name(self, i: int) -> Any:
        return f"x{i}" if self.names is None else self.names[i]

    @cached_property
    def _cells(self) -> Array:
        return self.X.to_numpy(dtype=object)

    def column(self, i: int) -> Any:
        if self.names is not None:
            return self._cells[:, i] if self.rows <= FEW_ROWS else self.X.iloc[:, i]
        return self.X[:, [i]].toarray()[:, 0] if arrays.is_sparse(self.X) else self.X[:, i]

    def take(self, rows: Array) -> Any:
        return self.X[rows] if self.names is None else self.X.iloc[rows]

    def numbers(self, columns: list[int], kinds: dict[int, str]) -> Matrix:
        """These columns as a matrix, with NaN for gaps. It is X itself where that will do.

        `kinds` names those among them, by their place in `columns`, that are not plain numbers.
        """
        if not kinds and self.names is None and self.X.dtype.kind in "biuf":
            return self.X if columns == list(range(self.width)) else self.X[:, columns]
        whole = not kinds and self.rows > FEW_ROWS and columns == list(range(self.width))
        if whole and all(dtype.kind in "biuf" for dtype in self.dtypes):
            return arrays.as_numbers(self.X, "X")
        matrix = np.empty((self.rows, len(columns)), order="F")
        for j, i in enumerate(columns):
            matrix[:, j] = self._read(i, kinds.get(j, "number"))
        return matrix

    def _read(self, i: int, kind: str) -> Array:
        values = self.column(i)
        if kind == "number" and values.dtype.kind in "biuf":
            return arrays.as_numbers(values, "X")
        if (kind, values.dtype.kind) in (("date", "M"), ("duration", "m")):
            times = pd.Series(values)
            if kind == "date":
                times = pd.to_datetime(times, utc=True).dt.tz_localize(None)
                times = times - np.datetime64(0, "s")
            return times.dt.total_seconds().to_numpy(float, na_value=np.nan) / DAY
        read = READERS[kind]
        try:
            return map_cells(read, values, float)
        except ValueError:
            row, cell = next((r, v) for r, v in enumerate(values) if not _can(read, v))
            raise ValueError(
                f"Column {self.name(i)!r} holds {kind}s, but row {self.first_row + row} has "
                f"{arrays.listing([cell])}. Correct it, or see read_csv's na_values=, decimal=, "
                "thousands= and parse_dates=."
            ) from None

    def check_layout(self) -> None:
        """Refuse a frame that was plainly read from its file with the wrong options."""
        if not self.width:
            raise ValueError("X has no columns. If the file has some, check read_csv's sep=.")
        if self.names is None:
            return
        arrays.find_columns(self.names, ())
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
        if 2 * len(unnamed) >= self.width or self.names[0] == "sep=":  # Excel's first line
            raise ValueError(
                f"The columns are named {arrays.listing(self.names, 3)}, so a line above the "
                "header was read in its place. Use read_csv(..., skiprows=...) to pass over it."
            )


def clean_name(name: Any) -> Any:
    return name.strip() if isinstance(name, str) else name


def factorize(values: Any) -> tuple[Array, list[Any]]:
    """Each cell's number among the distinct ones. The last of those is None, for the gaps."""
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise TypeError(
            f"Each cell of the argument must be a string, a date or a number ({error}). "
            "Spread lists and dicts over columns of their own."
        ) from None
    if isinstance(distinct, np.ndarray) and distinct.dtype.kind in "mM":
        distinct = pd.Index(distinct)
    return codes, [*distinct.tolist(), None]


def map_cells(function: Callable[[Any], Any], values: Any, dtype: Any) -> Array:
    """`function` of every cell, called once for each distinct one."""
    if len(values) <= FEW_ROWS:
        return np.array([function(value) for value in values], dtype)
    codes, distinct = factorize(values)
    return np.array([function(value) for value in distinct], dtype)[codes]


def _can(read: Callable[[Any], float], value: Any) -> bool:
    try:
        read(value)
    except ValueError:
        return False
    return True
