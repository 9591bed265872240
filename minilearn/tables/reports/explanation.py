"""Why a row gets its probability: every effect's part in it, or the few largest parts.

`coefficients` give the log-odds of the positive class, or of each of many classes against the
first. `classes` has the class of each of their columns.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array, inputs
from minilearn.tables.reading.cells import as_list
from minilearn.tables.reading.table import Table
from minilearn.tables.terms.effects import row_effects
from minilearn.tables.terms.encoding import Encoding

MAX_EXPLAINED = 2**28  # the cells in one result, which take 2 GB


def effect_names(encoding: Encoding) -> list[Any]:
    """For each effect, its column's name or a tuple of its pair's names."""
    names = [tuple(encoding.names[i] for i in columns) for columns in encoding.effects]
    return [name[0] if len(name) == 1 else name for name in names]


def explain(encoding: Encoding, coefficients: Array, classes: Array, X: Any) -> pd.DataFrame:
    """The table of `LogisticClassifier.explain`."""
    baseline, parts = _parts(encoding, coefficients, table := Table(X))
    (rows, outputs, _), labels = parts.shape, effect_names(encoding)
    parts = np.concatenate([np.broadcast_to(baseline[:, None], (rows, outputs, 1)), parts], axis=2)
    first = "(baseline)" if "baseline" in labels else "baseline"
    columns = pd.Index([first, *labels], tupleize_cols=False)
    if outputs > 1:
        columns = pd.MultiIndex.from_product([classes, columns], names=["class", "column"])
    return pd.DataFrame(parts.reshape(rows, len(columns)), _index(table), columns, copy=False)


def reasons(
    encoding: Encoding, coefficients: Array, classes: Array, top: int, X: Any
) -> pd.DataFrame:
    """The table of `LogisticClassifier.reasons`."""
    baseline, parts = _parts(encoding, coefficients, table := Table(X))
    rows, likeliest = np.arange(table.rows), (baseline + parts.sum(axis=2)).argmax(axis=1)
    # With several classes, an effect counts by how far it favours that class over the average one.
    pushes = parts[rows, likeliest] - parts.mean(axis=1) * (len(baseline) > 1)
    names = np.fromiter(effect_names(encoding), object)
    found: dict[str, Any] = {"class": pd.Series(classes[likeliest], dtype=object)}
    for rank, effects in enumerate(np.argsort(-pushes, axis=1, kind="stable")[:, :top].T, 1):
        sizes, values = pushes[rows, effects], np.full(table.rows, None)
        for effect in np.unique(effects[sizes > 0]).tolist():
            chosen = np.flatnonzero((effects == effect) & (sizes > 0))
            values[chosen] = _values(encoding, table, effect, chosen)
        found[f"column_{rank}"] = pd.Series(np.where(sizes > 0, names[effects], None), dtype=object)
        found[f"value_{rank}"] = pd.Series(values, dtype=object)
        found[f"effect_{rank}"] = np.where(sizes > 0, sizes, np.nan)
    return pd.DataFrame(found).set_axis(_index(table))


def _parts(encoding: Encoding, coefficients: Array, table: Table) -> tuple[Array, Array]:
    """The mean log-odds in training, and what each effect adds: shape (rows, outputs, effects)."""
    if table.rows * len(encoding.effects) * coefficients.shape[1] > MAX_EXPLAINED:
        raise ValueError(f"That is over {MAX_EXPLAINED:,} numbers. Explain fewer rows at once.")
    cells = encoding.cells(table, "LogisticClassifier")
    baseline = np.append(encoding.means, 1) @ coefficients
    return baseline, row_effects(encoding, coefficients[:-1], *cells)


def _values(encoding: Encoding, table: Table, effect: int, rows: Array) -> Array:
    """The cells behind an effect, as the user wrote them. A pair has a tuple of two."""
    positions = list(encoding.effects[effect])
    if encoding.by_name and table.names is not None:
        positions = inputs.find_columns(table.names, [encoding.names[i] for i in positions])
    columns = [as_list(table.column(i)[rows]) for i in positions]
    return np.fromiter(columns[0] if len(columns) == 1 else zip(*columns), object)


def _index(table: Table) -> pd.Index:
    return pd.RangeIndex(table.rows) if table.names is None else table.X.index
