"""Why a row gets its probability: every effect's part in it, or the few that weigh most.

The coefficients give the log-odds of the positive class, or of each of many against the first.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import inputs
from minilearn.engine.checks import Array
from minilearn.tables.reading.cells import as_list
from minilearn.tables.reading.table import Table
from minilearn.tables.terms.effects import row_effects
from minilearn.tables.terms.encoding import Encoding

MOST_EXPLAINED = 2**28  # cells in one result: 2 GB


def effect_names(encoding: Encoding) -> list[Any]:
    """A column's name, or a tuple of a pair's."""
    names = [tuple(encoding.names[i] for i in own) for own in encoding.effects]
    return [own[0] if len(own) == 1 else own for own in names]


def explain(encoding: Encoding, coefficients: Array, classes: Array, X: Any) -> pd.DataFrame:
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
    baseline, parts = _parts(encoding, coefficients, table := Table(X))
    rows, found = np.arange(table.rows), dict[str, Any]()
    pushes = parts[:, 0]
    if len(baseline) > 1:
        likeliest = (baseline + parts.sum(axis=2)).argmax(axis=1)
        pushes = parts[rows, likeliest] - parts.mean(axis=1)
        found["class"] = pd.Series(classes[likeliest], dtype=object)
    names = np.fromiter(effect_names(encoding), object)
    for rank, effects in enumerate(np.argsort(-pushes, axis=1, kind="stable")[:, :top].T, 1):
        sizes = pushes[rows, effects]
        values = np.full(table.rows, None)
        for k in np.unique(effects[sizes > 0]).tolist():
            own = np.flatnonzero((effects == k) & (sizes > 0))
            values[own] = _values(encoding, table, k, own)
        found[f"column_{rank}"] = pd.Series(np.where(sizes > 0, names[effects], None), dtype=object)
        found[f"value_{rank}"] = pd.Series(values, dtype=object)
        found[f"effect_{rank}"] = np.where(sizes > 0, sizes, np.nan)
    return pd.DataFrame(found).set_axis(_index(table))


def _parts(encoding: Encoding, coefficients: Array, table: Table) -> tuple[Array, Array]:
    """The average row's log-odds, and what each effect adds: (rows, outputs, effects)."""
    if table.rows * len(encoding.effects) * coefficients.shape[1] > MOST_EXPLAINED:
        raise ValueError(f"That is over {MOST_EXPLAINED:,} numbers. Explain fewer rows at once.")
    cells = encoding.cells(table, "LogisticClassifier")
    baseline = np.append(encoding.means, 1) @ coefficients
    return baseline, row_effects(encoding, coefficients[:-1], *cells)


def _values(encoding: Encoding, table: Table, effect: int, rows: Array) -> Array:
    """The cells behind an effect, as the user wrote them. A pair has a tuple of two."""
    places = list(encoding.effects[effect])
    if encoding.by_name and table.names is not None:
        places = inputs.find_columns(table.names, [encoding.names[i] for i in places])
    columns = [as_list(table.column(i)[rows]) for i in places]
    return np.fromiter(columns[0] if len(columns) == 1 else zip(*columns), object)


def _index(table: Table) -> pd.Index:
    return pd.RangeIndex(table.rows) if table.names is None else table.X.index
