"""Converts polars and Arrow data to pandas, and keeps each column's type."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np


def to_pandas(X: Any) -> Any:
    """A polars or Arrow frame or series as a pandas one. Anything else is returned as it is."""
    cls: type = type(X)
    return _convert(X) if _is_polars_or_arrow(cls) else X


@cache
def _is_polars_or_arrow(cls: type) -> bool:
    """Decided by the names of the base classes' modules, so that neither library is imported."""
    return any(base.__module__.partition(".")[0] in ("polars", "pyarrow") for base in cls.__mro__)


def _convert(X: Any) -> Any:
    import narwhals as nw
    import pandas as pd

    native = X
    if type(X).__module__.startswith("pyarrow"):  # narwhals takes only its chunked types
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
    return pd.DataFrame({column.name: _series(column) for column in data.iter_columns()})


def _series(column: Any) -> Any:
    """A narwhals series as pandas, by way of NumPy, because polars' `to_pandas` needs pyarrow."""
    import narwhals as nw
    import pandas as pd

    dtype = column.dtype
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
