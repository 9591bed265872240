"""Frames and series of other libraries as pandas, with their types kept."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

# The libraries that narwhals reads, but for pandas, which needs nothing, and Dask, which is lazy.
FOREIGN = {"polars", "pyarrow", "narwhals", "modin", "cudf", "duckdb", "_duckdb"}
FOREIGN |= {"ibis", "pyspark", "sqlframe"}


def to_pandas(X: Any) -> Any:
    """A polars, Arrow or other narwhals frame or series as pandas. Anything else is X itself."""
    cls: type = type(X)
    return _convert(X) if _library(cls) else X


@cache
def _library(cls: type) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((package for package in packages if package in FOREIGN), None)


def _convert(X: Any) -> Any:
    import narwhals as nw
    import pandas as pd

    native = X
    if X.__class__.__module__.startswith("pyarrow"):
        import pyarrow as pa

        if isinstance(X, pa.Array):
            native = pa.chunked_array([X])
        elif isinstance(X, pa.RecordBatch):
            native = pa.Table.from_batches([X])
    data = nw.from_native(native, allow_series=True, pass_through=True)
    if isinstance(data, nw.LazyFrame):
        data = data.collect()
    if isinstance(data, nw.Series):
        return _series(data).rename(data.name or None)
    if not isinstance(data, nw.DataFrame):
        return X
    if data.implementation.is_pandas_like():
        return data.to_pandas()
    return pd.DataFrame({column.name: _series(column) for column in data.iter_columns()})


def _series(column: Any) -> Any:
    """Built from NumPy arrays, because polars' own `to_pandas` needs pyarrow."""
    import narwhals as nw
    import pandas as pd

    dtype = column.dtype
    if column.implementation.is_pandas_like():
        return column.to_pandas()
    if dtype == nw.Enum:
        cells = column.cast(nw.String).to_numpy()
        return pd.Series(pd.Categorical(cells, list(dtype.categories), ordered=True))
    if column.implementation.is_pyarrow() and dtype in (nw.Categorical, nw.String):
        return column.to_native().to_pandas()
    if dtype == nw.Categorical:  # polars shares its list of categories between unrelated columns
        return pd.Series(column.cast(nw.String).to_numpy(), dtype="category")
    if (dtype.is_integer() or dtype == nw.Boolean) and column.null_count():
        filled = column.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        masked = pd.arrays.BooleanArray if dtype == nw.Boolean else pd.arrays.IntegerArray
        return pd.Series(masked(filled, column.is_null().to_numpy()))
    if dtype == nw.Datetime and dtype.time_zone:
        utc = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(utc).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    is_plain = dtype.is_numeric() and not dtype.is_decimal()
    if is_plain or dtype in (nw.Boolean, nw.String, nw.Date, nw.Datetime, nw.Duration):
        return pd.Series(column.to_numpy())
    return pd.Series(np.fromiter(column.to_list(), object, len(column)))
