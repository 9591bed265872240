"""What users pass in, turned into checked arrays, once, at the door."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

Array = np.ndarray
Matrix = Any  # a 2-D array, a CSR matrix or a LazyMatrix
Seed = int | np.random.Generator | None


class NotFiniteError(ValueError, FloatingPointError):
    """A parameter, a loss or a gradient is NaN or infinite."""


class LazyMatrix:
    """A matrix of finite numbers that builds its rows when they are asked for."""

    shape: tuple[int, int]
    nbytes: int
    ndim = 2

    def __getitem__(self, rows: slice | Array) -> Array:
        raise NotImplementedError


def is_sparse(X: Any) -> bool:
    return type(X) is not np.ndarray and hasattr(type(X), "tocsr")


def is_dask(X: Any) -> bool:
    return hasattr(type(X), "__dask_graph__")


def is_pandas(X: Any) -> bool:
    return hasattr(type(X), "iloc")


def column_names(X: Any) -> list[Any] | None:
    return list(X.columns) if hasattr(type(X), "columns") else None


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items, for a message."""
    items = list(items)
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v) for v in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def find_columns(found: Sequence[Any], wanted: Sequence[Any]) -> list[int]:
    """The position in `found` of each wanted name."""
    found, wanted = (  # a pivot may name a column NaN, and only one NaN object matches itself
        [np.nan if isinstance(name, float) and name != name else name for name in names]
        for names in (found, wanted)
    )
    position = {name: i for i, name in enumerate(found)}
    if len(position) < len(found):
        twice = listing(name for name, count in Counter(found).items() if count > 1)
        raise ValueError(f"X has more than one column named {twice}. Rename or drop them.")
    if missing := [name for name in wanted if name not in position]:
        raise ValueError(
            f"X is missing the column {listing(missing)}, which was there in training. "
            f"It has {listing(found)}. Columns are matched by name: add or rename it."
        )
    return [position[name] for name in wanted]


def as_numbers(values: Any, name: str) -> Array:
    """An array of real numbers or booleans, not copied if it already is one."""
    remedy, columns = "Pass an array of numbers.", column_names(values)
    if name in ("X", "y"):
        remedy = "LogisticClassifier and TableEncoder take text, categories and dates as they are."
    if is_pandas(values):
        dtypes = dict(values.dtypes) if values.ndim == 2 else {values.name: values.dtype}
        for column, dtype in dtypes.items():
            if dtype.kind not in "biuf" and dtype != np.dtype(object):
                where = f"Column {column!r} of {name}" if values.ndim == 2 else name
                raise ValueError(f"{where} holds {dtype} values, not numbers. {remedy}")
        if all(dtype.kind in "biuf" for dtype in dtypes.values()):
            single = all(dtype == np.float32 for dtype in dtypes.values())
            return values.to_numpy(dtype=np.float32 if single else float, na_value=np.nan)
        values = values.to_numpy(dtype=object, na_value=np.nan)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Make them equal.") from error
    if array.dtype.kind in "biuf":
        return array
    for i, cell in enumerate(array.flat):
        if not (cell is None or isinstance(cell, Real | np.bool_)):
            where = f"Column {columns[i % len(columns)]!r} of {name}" if columns else name
            raise ValueError(f"{where} holds {listing([cell])}, which is not a number. {remedy}")
    return array.astype(float)


def as_matrix(X: Any, columns: Sequence[Any] | None = None) -> Matrix:
    """X as numbers. A frame's columns are put in the order of `columns`."""
    if isinstance(X, LazyMatrix):
        return X
    if is_sparse(X):
        if X.dtype.kind not in "biuf":
            raise ValueError(f"X holds {X.dtype} values. It must hold real numbers.")
        return X.tocsr()
    if (names := column_names(X)) is not None:
        order = find_columns(names, names if columns is None else columns)
        if order != list(range(len(names))):
            X = X[[names[i] for i in order]]
    return as_numbers(X, "X")


def check_finite(x: Any, name: str, first_row: int = 0, columns: Any = None) -> None:
    """Name the first NaN or infinite cell of an array or a sparse matrix."""
    cells = x.data if is_sparse(x) else x
    if cells.dtype.kind != "f":
        return
    with np.errstate(all="ignore"):  # a product reads a matrix faster than isfinite does
        quick = cells @ np.ones(cells.shape[1], cells.dtype) if cells.ndim == 2 else cells
    if np.isfinite(quick).all() or np.isfinite(cells).all():
        return
    if is_sparse(x):
        entries = x.tocoo()
        at = np.argmin(np.isfinite(entries.data))
        index, value = (entries.row[at], entries.col[at]), entries.data[at]
    else:
        x = np.atleast_1d(x)
        index = tuple(np.argwhere(~np.isfinite(x))[0])
        value = x[index]
    where = f"row {first_row + index[0]}"
    if len(index) > 1:
        where += f", column {columns[index[1]]!r}" if columns else f", column {index[1]}"
    hint = " LogisticClassifier and TableEncoder fill gaps." if name == "X" else ""
    raise ValueError(
        f"{name} has {'NaN' if np.isnan(value) else value} in {where} (counting from 0). "
        f"Correct that cell or drop the row.{hint}"
    )


def check_aligned(X: Any, rows: int, other: Any, name: str) -> None:
    """Refuse labels or weights that cannot belong, row for row, to X."""
    shape = np.shape(other)
    if not shape or shape[0] != rows:
        raise ValueError(
            f"X has {rows} rows, but {name} has shape {shape}. Give one {name} for each row."
        )
    if is_pandas(X) and is_pandas(other) and not X.index.equals(other.index):
        same_labels = X.index.isin(other.index).all() and other.index.isin(X.index).all()
        if same_labels:
            raise ValueError(
                f"{name} has the index of X in another order, so its rows would be mismatched. "
                f"Pass {name}.loc[X.index], or {name}.to_numpy() to match by position."
            )


def as_weights(sample_weight: Any, X: Any, rows: int, first_row: int = 0) -> Array | None:
    """One finite weight of at least zero for each row, or None for equal weights."""
    if sample_weight is None:
        return None
    weights = as_numbers(sample_weight, "sample_weight").astype(float, copy=False)
    check_aligned(X, rows, sample_weight if is_pandas(sample_weight) else weights, "sample_weight")
    if weights.shape[1:] not in ((), (1,)):
        raise ValueError(f"sample_weight has shape {weights.shape}. It must be ({rows},).")
    weights = weights.reshape(rows)
    check_finite(weights, "sample_weight", first_row)
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise ValueError(
            f"sample_weight is negative in row {first_row + row}: {weights[row]}. "
            "Use 0 to leave a row out."
        )
    return weights


def check_total(rows: int, weight: float) -> None:
    if rows == 0:
        raise ValueError("X has no rows (0 samples). Give at least one.")
    if weight == 0:
        raise ValueError("Every sample_weight is zero. Give at least one row a positive weight.")


def block_slices(X: Matrix, widest: int = 1) -> list[slice]:
    """Runs of rows to work on at a time, for a model whose widest layer has that many outputs.

    They depend on shapes alone, never on the machine.
    """
    rows, width, most = X.shape[0], max(1, X.shape[1]), max(2**18 // widest, 256)
    if is_sparse(X):  # each block returns a dense gradient, so it must hold far more than that
        size = min(max(2**20, 8 * width) * rows // max(1, X.nnz), 2**16, max(most, width))
    else:  # 2 to 16 MB: long beside Python's overhead, yet still cached for the backward pass
        cells = min(max(rows * width // 20, 2**18, 1024 * width), 2**21)
        size = min(cells // width, 20_000, most)
    count = max(1, -(-rows // max(1, size)))
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def block(X: Matrix, rows: slice) -> Matrix:
    """A run of rows in float64. Narrower data is widened a block at a time, never whole."""
    if is_sparse(X):  # SciPy would copy a slice, and even a view that it can trace to its base
        starts = X.indptr[rows.start : rows.stop + 1]
        cells = (as_strided(a[starts[0] : starts[-1]]) for a in (X.data, X.indices))
        part = type(X)((*cells, starts - starts[0]), shape=(len(starts) - 1, X.shape[1]))
        return part.astype(np.float64, copy=False)
    part = X[rows].astype(np.float64, copy=False)
    part.flags.writeable = False  # it may be a view of the user's data
    return part


def take(X: Matrix, rows: slice | Array) -> Matrix:
    """`X[rows]`. NumPy's `take` is twice as fast, but copies all of X unless it lies by rows."""
    is_plain = isinstance(X, np.ndarray) and X.flags.c_contiguous and X.flags.aligned
    return X.take(rows, axis=0) if is_plain and not isinstance(rows, slice) else X[rows]


def spread_rows(rows: int, size: int) -> Array:
    """`size` row numbers in order, one at random from each equal stretch. Always the same ones."""
    if size >= rows:
        return np.arange(rows)
    edges = np.arange(size + 1) * rows // size
    return edges[:-1] + (np.random.default_rng(0).random(size) * np.diff(edges)).astype(int)


def rows_within(wanted: Array, first_row: int, rows: int) -> Array:
    """Those of the wanted row numbers that are in a piece, counted from its first row."""
    own = wanted - first_row
    return own[(own >= 0) & (own < rows)]
