"""Turns what users pass in, such as frames, lists and sparse matrices, into checked arrays."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, is_finite, listing
from minilearn.engine.matrix import Matrix, is_sparse
from minilearn.engine.tracing import opaque


def is_dask(X: Any) -> bool:
    return hasattr(type(X), "__dask_graph__")


def is_pandas(X: Any) -> bool:
    return hasattr(type(X), "iloc")


def to_pandas(X: Any) -> Any:
    """A polars or Arrow frame or series as a pandas one. Anything else is returned as it is."""
    pa, pl = sys.modules.get("pyarrow"), sys.modules.get("polars")  # neither is ever imported here
    if pa and isinstance(X, (pa.Table, pa.RecordBatch, pa.Array, pa.ChunkedArray)):
        return X.to_pandas(types_mapper=_nullable, date_as_object=False, ignore_metadata=True)
    if not (pl and isinstance(X, (pl.Series, pl.DataFrame, pl.LazyFrame))):
        return X
    import pandas as pd

    if isinstance(X, pl.Series):
        return pd.Series(_polars_cells(X), name=X.name or None)
    return pd.DataFrame({column.name: _polars_cells(column) for column in X.lazy().collect()})


def _nullable(arrow_type: Any) -> Any:
    """A pandas dtype for Arrow's integers and booleans, since NumPy's hold no missing values."""
    import pandas as pd

    dtype = pd.ArrowDtype(arrow_type)
    return dtype if dtype.kind in "biu" else None


def _polars_cells(column: Any) -> Any:
    """A polars series as an array for pandas. polars' own `to_pandas` would need pyarrow."""
    import pandas as pd

    pl, dtype = sys.modules["polars"], column.dtype
    if dtype == pl.Enum:
        return pd.Categorical(column.cast(str).to_numpy(), list(dtype.categories), ordered=True)
    if dtype == pl.Categorical:  # polars shares its list of categories between unrelated columns
        return pd.Categorical(column.cast(str).to_numpy())
    if (dtype.is_integer() or dtype == pl.Boolean) and column.null_count():
        masked = pd.arrays.IntegerArray if dtype.is_integer() else pd.arrays.BooleanArray
        return masked(column.fill_null(strategy="zero").to_numpy(), column.is_null().to_numpy())
    if dtype == pl.Datetime and dtype.time_zone:
        return pd.to_datetime(column.to_numpy(), utc=True).tz_convert(dtype.time_zone)
    return column.to_list() if dtype.is_nested() else column.to_numpy()


def column_names(X: Any) -> list[Any] | None:
    return list(X.columns) if hasattr(type(X), "columns") else None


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
    if values.__class__ is np.ndarray and values.dtype.kind in "biuf":
        return values
    if isinstance(values, float | np.floating):
        return opaque(np.asarray)(values)
    values = to_pandas(values)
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


def as_matrix(X: Any, columns: Sequence[Any] | None = None) -> Any:
    """X as an array or a CSR matrix. A frame's columns are put in the order of `columns`."""
    if isinstance(X, Matrix):
        return X
    if is_sparse(X):
        if X.dtype.kind not in "biuf":
            raise ValueError(f"X holds {X.dtype} values. It must hold real numbers.")
        return (X.reshape(1, -1) if X.ndim == 1 else X).tocsr()  # X[i] of a sparse array is 1-D
    if (names := column_names(X := to_pandas(X))) is not None:
        order = find_columns(names, names if columns is None else columns)
        if order != list(range(len(names))):
            X = X.iloc[:, order]
    return as_numbers(X, "X")


def check_finite(x: Any, name: str, first_row: int = 0, columns: Any = None) -> None:
    """Name the first NaN or infinite cell."""
    if type(x) is np.ndarray and x.flags.c_contiguous and is_finite(x):  # the usual case, quickly
        return
    if isinstance(x, Matrix):  # an encoded table has none
        return
    cells = x.data if is_sparse(x) else np.atleast_1d(x)
    if np.isfinite(cells).all():
        return
    index = tuple(np.argwhere(~np.isfinite(cells))[0])
    value = cells[index]
    row, *column = [axis[index] for axis in x.tocoo().coords] if is_sparse(x) else index
    where = f"row {first_row + row}"
    if column:
        where += f", column {listing([columns[column[0]]] if columns else column)}"
    hint = " TableEncoder imputes missing values." if name == "X" and np.isnan(value) else ""
    raise ValueError(
        f"{name} has {'NaN' if np.isnan(value) else value} in {where} (counting from 0). "
        f"Correct that cell or drop the row.{hint}"
    )


def check_aligned(X: Any, rows: int, other: Any, name: str) -> None:
    """Refuse labels or weights that cannot belong, row for row, to X."""
    if isinstance(other, str):
        raise ValueError(f"{name} takes a column's values, not its name. Pass frame[{other!r}].")
    shape = np.shape(other)
    if not shape or shape[0] != rows:
        raise ValueError(
            f"X has {rows} rows, but {name} has shape {shape}. Give {name} an entry for each row."
        )
    if is_pandas(X) and is_pandas(other) and not X.index.equals(other.index):
        shared = X.index.isin(other.index)
        if shared.all() and other.index.isin(X.index).all():
            raise ValueError(
                f"{name} has the index of X in another order, so its rows would be mismatched. "
                f"Pass {name}.loc[X.index], or {name}.to_numpy() to match by position."
            )
        # An index that counts from 0 says nothing: it was probably reset.
        if shared.any() and not any(np.array_equal(a.index, range(rows)) for a in (X, other)):
            warnings.warn(
                f"The index of {name} names other rows than that of X, and they are matched by "
                f"position. If that is meant, pass {name}.to_numpy().",
                stacklevel=2,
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
