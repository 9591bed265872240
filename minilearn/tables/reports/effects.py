"""A model's effects: over the values of a column or a pair, and as the parts of a row's log-odds.

`coefficients` give the log-odds of the positive class, or of each of many classes against the
first. `classes` has the class of each of their columns.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from minilearn.engine import Array, inputs, matrix
from minilearn.tables.reading.cells import as_list
from minilearn.tables.reading.levels import MISSING
from minilearn.tables.reading.table import Table
from minilearn.tables.reports.results import Results, wald
from minilearn.tables.terms.base import local_basis
from minilearn.tables.terms.effects import effect_grid
from minilearn.tables.terms.encoding import Encoding

ALPHA = 0.05  # of an effect's interval
MAX_EXPLAINED = 2**28  # the cells in one result, which take 2 GB


def effect_names(encoding: Encoding) -> list[Any]:
    """For each effect, its column's name or a tuple of its pair's names."""
    names = [tuple(encoding.names[i] for i in columns) for columns in encoding.effects]
    return [name[0] if len(name) == 1 else name for name in names]


def effect_table(results: Results, effect: int) -> pd.DataFrame:
    """`effect` is the predicting model's, measured from the average training row.

    The interval is the summary's, so it is centred on an unshrunk estimate. If the summary has
    no estimates, it is the posterior interval of the predicting model.
    """
    encoding, contrasts = results.encoding, results.contrasts
    shown, design = effect_grid(encoding, encoding.effects[effect])
    axes = {name: values for name, values in shown.items() if name != "note"}
    columns = np.flatnonzero(encoding.sources == effect)
    means, tables = encoding.means[columns], []
    for contrast, name in enumerate(contrasts.classes):
        weights = results.coefficients[columns] @ contrasts.matrix[:, contrast]
        values = design @ weights - means @ weights
        if posterior := results.inference.posterior:
            errors = np.sqrt(posterior.effect_variances(effect, contrast, columns, design, means))
            _, low, high = wald(values, errors, np.inf, ALPHA)
        else:
            low, high = _summary_interval(results, effect, contrast, design)
            if "second_value" in shown:  # a pair's columns are centred, so they mark no rows
                cells = pd.DataFrame(axes)
                is_missing = (cells.isna() | cells.isin([MISSING])).any(axis=1).to_numpy()
                low[is_missing] = high[is_missing] = np.nan
        band = {"effect": values, "ci_low": low, "ci_high": high}
        tables.append(pd.DataFrame({"class": name} | axes | band | shown))
    return pd.concat(tables, ignore_index=True)


def _summary_interval(results: Results, effect: int, contrast: int, design: Any) -> Array:
    """The ends of the summary's interval at each row of the effect's `design`."""
    encoding, known = results.encoding, results.distribution("effect")
    columns = np.flatnonzero(encoding.sources == effect)
    indices = columns * known.coefficients.shape[1] + contrast
    selection = sparse.eye_array(known.coefficients.size, format="csr")[indices]
    rows, centre = design @ selection, encoding.means[columns] @ selection
    coefficients = results.sign * known.coefficients.ravel()
    estimates = rows @ coefficients - centre @ coefficients

    is_free = np.isfinite(results.estimates[columns, contrast])
    is_unknown = ~known.has_rows[columns] | ~(is_free | (encoding.references[columns] == columns))
    is_unknown &= len(encoding.effects[effect]) == 1
    estimates[(abs(design) @ is_unknown > 0) | ~is_free.any()] = np.nan
    errors = results.widening[columns, contrast].max() * np.sqrt(known.variances(rows, centre))
    _, low, high = wald(estimates, errors, results.df[columns, contrast].min(), ALPHA)

    if is_free.sum() == 1 and (column := columns[is_free][0]) in results.profiles:
        # The effect is a multiple of this one term, unless a product also contributes to the term.
        combination = encoding.to_user_units[results.columns == column].toarray()[0]
        if not np.delete(combination, columns).any():
            multiples = design.toarray()[:, is_free] - encoding.means[column]
            distances = results.profile_interval(column, ALPHA) - results.estimates[column]
            low, high = estimates + (multiples / combination[column] * distances[:, contrast]).T
    return np.sort([low, high], axis=0)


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
    numbers, (cells, has_missing) = encoding.numbers, encoding.cells(table, "LogisticClassifier")
    values = matrix(numbers.design(cells.numbers, has_missing)).dense() - numbers.means
    parts = np.zeros((table.rows, coefficients.shape[1], len(encoding.effects)))
    parts[:, :, numbers.columns] = values[:, None, :] * coefficients[: len(numbers.columns)].T
    for term, span in encoding.spans.items():
        effect = local_basis([term], cells) @ (term.transform @ coefficients[span])
        parts[:, :, encoding.sources[span.start]] += effect - term.means @ coefficients[span]
    return np.append(encoding.means, 1) @ coefficients, parts


def _values(encoding: Encoding, table: Table, effect: int, rows: Array) -> Array:
    """The cells behind an effect, as the user wrote them. A pair has a tuple of two."""
    positions = list(encoding.effects[effect])
    if encoding.by_name and table.names is not None:
        positions = inputs.find_columns(table.names, [encoding.names[i] for i in positions])
    columns = [as_list(table.column(i)[rows]) for i in positions]
    return np.fromiter(columns[0] if len(columns) == 1 else zip(*columns), object)


def _index(table: Table) -> pd.Index:
    return pd.RangeIndex(table.rows) if table.names is None else table.X.index
