"""A classifier's effects as frames: one over its values, all in each row, or a row's strongest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from minilearn.checks import Array, listing
from minilearn.data import inputs
from minilearn.tables.columns.cells import as_list
from minilearn.tables.columns.table import Table, clean_name
from minilearn.tables.model.effects import effect_table, row_effects

if TYPE_CHECKING:
    from minilearn.tables.model.classifier import LogisticClassifier

MOST_EXPLAINED = 2**28  # cells in one result: 2 GB


def effect(classifier: LogisticClassifier, column: Any) -> pd.DataFrame:
    """A pair may be named in either order, and `value` is then that of the column named first."""
    treatments = [*classifier.columns_["treatment"], *("pair" for _ in classifier.interactions_)]
    used = {
        name: i for i, name in enumerate(classifier.effect_names_) if treatments[i] != "ignored"
    }
    is_pair = isinstance(column, tuple | list)
    name = tuple(map(clean_name, column)) if is_pair else clean_name(column)
    if is_pair and name not in used and name[::-1] in classifier.interactions_:
        table = effect(classifier, name[::-1])
        return table.assign(value=table["second_value"], second_value=table["value"])
    if name not in used:
        raise ValueError(f"The model has no column {column!r}. Use {listing(used, 30)}.")
    model = classifier.encoding_, classifier.coefficients_[:-1], classifier.posterior_
    return effect_table(*model, classifier.contrasts_, used[name])


def explain(classifier: LogisticClassifier, X: Any) -> pd.DataFrame:
    baseline, parts = _parts(classifier, table := Table(X))
    (rows, outputs, _), labels = parts.shape, classifier.effect_names_
    parts = np.concatenate([np.broadcast_to(baseline[:, None], (rows, outputs, 1)), parts], axis=2)
    first = "(baseline)" if "baseline" in labels else "baseline"
    columns = pd.Index([first, *labels], tupleize_cols=False)
    if outputs > 1:
        columns = pd.MultiIndex.from_product(
            [classifier.classes_, columns], names=["class", "column"]
        )
    return pd.DataFrame(parts.reshape(rows, len(columns)), _index(table), columns, copy=False)


def reasons(classifier: LogisticClassifier, top: int, X: Any) -> pd.DataFrame:
    baseline, parts = _parts(classifier, table := Table(X))
    rows, found = np.arange(table.rows), dict[str, Any]()
    pushes = parts[:, 0]
    if len(baseline) > 1:
        likeliest = (baseline + parts.sum(axis=2)).argmax(axis=1)
        pushes = parts[rows, likeliest] - parts.mean(axis=1)
        found["class"] = pd.Series(classifier.classes_[likeliest], dtype=object)
    names = np.fromiter(classifier.effect_names_, object)
    for rank, effects in enumerate(np.argsort(-pushes, axis=1, kind="stable")[:, :top].T, 1):
        sizes = pushes[rows, effects]
        values = np.full(table.rows, None)
        for k in np.unique(effects[sizes > 0]).tolist():
            own = np.flatnonzero((effects == k) & (sizes > 0))
            values[own] = _values(classifier, table, k, own)
        found[f"column_{rank}"] = pd.Series(np.where(sizes > 0, names[effects], None), dtype=object)
        found[f"value_{rank}"] = pd.Series(values, dtype=object)
        found[f"effect_{rank}"] = np.where(sizes > 0, sizes, np.nan)
    return pd.DataFrame(found).set_axis(_index(table))


def _parts(classifier: LogisticClassifier, table: Table) -> tuple[Array, Array]:
    """The average row's log-odds, and what each effect adds: (rows, outputs, effects)."""
    encoding, coefficients = classifier.encoding_, classifier.coefficients_
    if coefficients.shape[1] == 1:
        coefficients = coefficients @ classifier.contrasts_.matrix
    else:
        coefficients = coefficients - coefficients[:, :1]
    if table.rows * len(encoding.effects) * coefficients.shape[1] > MOST_EXPLAINED:
        raise ValueError(f"That is over {MOST_EXPLAINED:,} numbers. Explain fewer rows at once.")
    cells = encoding.cells(table, type(classifier).__name__)
    baseline = np.append(encoding.means, 1) @ coefficients
    return baseline, row_effects(encoding, coefficients[:-1], *cells)


def _values(classifier: LogisticClassifier, table: Table, effect: int, rows: Array) -> Array:
    """The cells behind an effect, as the user wrote them. A pair has a tuple of two."""
    encoding = classifier.encoding_
    places = list(encoding.effects[effect])
    if encoding.by_name and table.names is not None:
        places = inputs.find_columns(table.names, [encoding.names[i] for i in places])
    columns = [as_list(table.column(i)[rows]) for i in places]
    return np.fromiter(columns[0] if len(columns) == 1 else zip(*columns), object)


def _index(table: Table) -> pd.Index:
    return pd.RangeIndex(table.rows) if table.names is None else table.X.index
