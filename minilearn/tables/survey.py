"""Learning an encoding from statistics that add up over the pieces of the data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from minilearn import arrays
from minilearn.arrays import Array, listing
from minilearn.moments import Moments
from minilearn.partitions import Partitions, Whole
from minilearn.tables import flags
from minilearn.tables.cells import kind_of
from minilearn.tables.curves import learn_curves
from minilearn.tables.encoding import Encoding, Numbers, count_gaps
from minilearn.tables.labels import Labels, as_labels, check_present
from minilearn.tables.levels import Levels, Tally, learn_levels
from minilearn.tables.table import Table, clean_name
from minilearn.threads import map_and_add

DTYPE_KINDS = dict.fromkeys("biuf", "number") | {"M": "date", "m": "duration"}


@dataclass
class Settings:
    categorical: Any
    curves: bool
    standardize: bool
    min_count: float
    max_levels: int


def checked_piece(labelled: bool, X: Any, y: Any, weights: Any, first_row: int) -> tuple[Any, ...]:
    table = Table(X, first_row)
    if labelled:
        y = as_labels(X, table.rows, y)
        check_present(y, first_row)
    return (
        table.X,
        y,
        arrays.as_weights(weights, X if arrays.is_pandas(X) else y, table.rows, first_row),
        first_row,
    )


def _weight(X: Any, y: Any, weights: Array | None, first_row: int) -> tuple[int, float, int]:
    n = X.shape[0]
    return (n, n, n) if weights is None else (n, weights.sum(), int(np.sum(weights > 0)))


def _scaled(factor: float, X: Any, y: Any, weights: Array, first_row: int) -> tuple[Any, ...]:
    return X, y, weights * factor, first_row


def prepare(data: Whole | Partitions, labelled: bool) -> tuple[Whole | Partitions, int]:
    """The checked pieces, and the number of rows.

    A weight counts as that many rows. Weights that average below 1 cannot mean that, and are
    scaled up until they do: shares that sum to 1 would otherwise count as a single row.
    """
    Table(data.example).check_layout()
    data = data.map(partial(checked_piece, labelled), data.example)
    rows, total, positive = data.reduce(_weight)
    arrays.check_total(rows, total)
    if total < positive:
        data = data.map(partial(_scaled, positive / total), data.example)
    return data, rows


def _count(
    columns: list[int], wanted: Array, X: Any, y: Any, weights: Array | None, first_row: int
) -> tuple[Any, ...]:
    """The tallies of these columns and of y, and this piece's part of the sample."""
    table = Table(X, first_row)
    own = arrays.rows_within(wanted, first_row, table.rows)
    own = own if weights is None else own[weights[own] > 0]
    tallies = tuple(Tally.of(table.column(i), weights) for i in columns)
    sample = table.take(own), np.ones(len(own)) if weights is None else weights[own]
    if y is None:
        return tallies, None, [(*sample, None)]
    return tallies, Tally.of(y, weights), [(*sample, getattr(y, "iloc", y)[own])]


def _measure(
    columns: list[int], kinds: dict[int, str], X: Any, y: Any, weights: Array | None, first_row: int
) -> tuple[Moments, Array]:
    """The moments of the number columns, and the weight of their gaps."""
    table = Table(X, first_row)
    values, names = table.numbers(columns, kinds), [table.name(i) for i in columns]

    @np.errstate(all="ignore")
    def of_block(rows: slice) -> tuple[Moments, Array]:
        block = arrays.block(values, rows)
        w = np.ones(block.shape[0]) if weights is None else weights[rows]
        moments = Moments.of(block, w)
        if not np.isfinite(moments.squares + moments.mean).all() or not w.all():
            count_gaps(block, first_row + rows.start, names)
        gaps = w.sum() - moments.weight
        return moments, np.where(gaps > 1e-9 * w.sum(), gaps, 0)

    return map_and_add(of_block, arrays.block_slices(values))


def _marked(table: Table, categorical: Any) -> set[int]:
    if categorical is None:
        return set()
    one = isinstance(categorical, str) or not isinstance(categorical, Iterable)
    names = table.names or list(range(table.width))
    wanted = [clean_name(name) for name in ([categorical] if one else categorical)]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"categorical names {listing(unknown)}, but X has {listing(names, 30)}.")
    return {names.index(name) for name in wanted}


def learn(
    data: Whole | Partitions, rows: int, settings: Settings
) -> tuple[Encoding, Labels | None]:
    """Two passes over prepared data: one counts levels, and one measures the numbers."""
    table = Table(data.example)
    dtypes, marked, sparse = (
        table.dtypes,
        _marked(table, settings.categorical),
        arrays.is_sparse(table.X),
    )
    if sparse and (marked or settings.curves):
        raise ValueError("categorical and curves would make a sparse X dense. Pass a DataFrame.")
    if complex_ := [table.name(i) for i, dtype in enumerate(dtypes) if dtype.kind == "c"]:
        raise ValueError(f"Complex data not supported: split {listing(complex_)} into two parts.")
    kinds = {i: DTYPE_KINDS.get(dtype.kind) for i, dtype in enumerate(dtypes)}
    texts = [i for i, kind in kinds.items() if kind is None or i in marked]
    size = 2 if sparse else min(20_000 if settings.curves else 2000, max(200, 2**22 // table.width))
    tallies, label_tally, parts = data.reduce(
        partial(_count, texts, arrays.spread_rows(rows, size))
    )
    labels = label_tally and Labels.learn(label_tally, parts[0][2].dtype)

    categories: list[Levels] = []
    reasons: dict[int, str] = {}
    for i, tally in zip(texts, tallies):
        exact = isinstance(dtypes[i], pd.CategoricalDtype)
        kinds[i] = "category" if exact or i in marked else kind_of(table.name(i), tally.weights)
        if kinds[i] != "category":
            reasons[i] = f"text or objects that all read as {kinds[i]}s"
            continue
        limits = settings.min_count, settings.max_levels
        levels, reasons[i] = learn_levels(i, table.name(i), tally, exact, *limits)
        categories += [levels] if levels else []

    columns = [i for i, kind in kinds.items() if kind != "category"]
    special = {j: str(kinds[i]) for j, i in enumerate(columns) if kinds[i] != "number"}
    moments, gaps = data.reduce(partial(_measure, columns, special))
    if len(huge := np.flatnonzero(~np.isfinite(moments.squares))):
        shown = listing(table.name(columns[j]) for j in huge)
        raise ValueError(f"The numbers in {shown} are too large to square. Use a larger unit.")

    sample = flags.Sample.join(parts, columns, special, labels)
    found = flags.find(sample, columns, categories)
    gap_share = gaps / (gaps + moments.weight)
    gap_share[gap_share == 1] = 0
    useful = (moments.spread > 0) | (gap_share > 0)
    for j, i in enumerate(columns):
        if not useful[j]:
            reasons[i] = "constant" if moments.weight[j] else "empty"
        elif flags.ROW_NUMBERS in found.get(i, "") and flags.is_named_like_a_key(table.name(i)):
            useful[j], reasons[i] = (
                False,
                "an identifier, by its name and values; rename it to use it",
            )
        elif gap_share[j]:
            filled = f"{gap_share[j]:.1%} gaps get the mean and an indicator"
            reasons[i] = f"{reasons[i]}; {filled}" if i in reasons else filled

    # An array keeps even its useless columns, so that each coefficient stays at its column's place.
    keep = np.flatnonzero(useful | (table.names is None))
    mean, spread = (moments.mean * useful)[keep], (moments.spread * useful)[keep]
    centred = (settings.standardize | (np.abs(mean) > 30 * spread)) & (not sparse)
    factor = 1 / np.where(spread > 0, spread, 1) if settings.standardize else np.ones(len(keep))
    factor[(spread == 0) & (moments.mean[keep] != 0)] = 0
    values = None if sparse else sample.numbers[:, keep]
    numbers = Numbers(
        columns=np.array(columns, int)[keep],
        kinds={new: special[old] for new, old in enumerate(keep.tolist()) if old in special},
        mean=mean,
        spread=spread,
        gap_share=(gap_share * useful)[keep],
        shift=mean * centred,
        factor=factor,
        ranges=_ranges(values, mean, spread),
        curves={},
    )
    if settings.curves and values is not None:
        others = len(keep) + np.count_nonzero(gap_share) + sum(len(c.names) for c in categories)
        classes = len(labels.classes) if labels else 2
        numbers.curves = learn_curves(values, sample.weights, mean, int(others), classes)
    names = [table.name(i) for i in range(table.width)]
    return Encoding(names, table.names is not None, numbers, categories, reasons, found), labels


def _ranges(values: Array | None, mean: Array, spread: Array) -> Array:
    low, high = mean - spread, mean + spread
    if values is not None and len(values):
        seen = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
        low, high = np.where((seen[0] < seen[1]) & (spread > 0), seen, (low, high))
    return np.array([low, high])
