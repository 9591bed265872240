"""Learning an encoding from the training rows.

Each step is a pass whose results add up over the parts of the data, so it runs on Dask too: first
count the values of the text columns, and then measure the numbers and draw a sample.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from minilearn.engine import Batch, Rows, budgets, is_sparse, listing
from minilearn.tables.reading import flags
from minilearn.tables.reading.detection import choose_readings, count_texts
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.levels import MOST_LEVELS, Counts, Levels, learn_levels
from minilearn.tables.reading.readings import NUMBER, Reading
from minilearn.tables.reading.table import Table, clean_name
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms import Category, Term
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.number_survey import NumberSurvey

# The rows of the sample: usually, if knots are placed from it, and at least (for a wide table).
SAMPLE_ROWS, CURVE_SAMPLE_ROWS, FEWEST_SAMPLE_ROWS = 4000, 20_000, 200
FAR_CODE_COUNT = 5  # far values get an indicator if this many lie on one side


class Settings(NamedTuple):
    """The arguments of `TableEncoder`, and then those that only the classifier has."""

    categorical: Any
    curves: Any  # True, False, or the columns that get a curve
    standardize: bool
    min_count: float | None
    max_levels: int | None
    reference: Any = None
    clips: bool = True  # False for maximum likelihood, which neither clips nor pools
    has_pairs: bool = False  # curves then leave half of the coefficients to the pairs


class Survey(NamedTuple):
    encoding: Encoding
    labels: Labels | None
    cells: Rows  # the x of each part is its `Cells`
    has_missing: bool  # whether any number is missing


class ColumnKinds(NamedTuple):
    """What the first pass finds. The keys are the positions of input columns."""

    numbers: dict[int, Reading]
    counts: dict[int, Counts]  # of the values of all the other columns
    reasons: dict[int, str]  # for `columns_`
    labels: Labels | None


def survey(data: TrainingRows, settings: Settings) -> Survey:
    table = Table(data.rows.example)
    names, by_name = [table.name(i) for i in range(table.width)], table.names is not None
    kinds = _kinds_of_columns(data.rows, table, settings)
    categories = _categories(table, kinds, settings, data.weight_kind)
    readings = {j: reading for j, reading in enumerate(kinds.numbers.values()) if reading != NUMBER}
    rows = data.rows.map(partial(_read_cells, list(kinds.numbers), readings, categories))

    draw = partial(_draw, kinds.labels, _sample_size(table, settings) / data.count)
    numbers = NumberSurvey(rows, {i: names[i] for i in kinds.numbers}, kinds.reasons, draw)
    numbers.flag_suspects()
    far, curves = numbers.far_values(settings.clips, FAR_CODE_COUNT), []
    if curved := _curved_columns(table, settings.curves, kinds.numbers):
        curves = numbers.curves(curved, _room_for_numbers(settings, kinds.labels, categories))
    terms: list[Term] = [*curves, *numbers.missing_indicators(), *far, *categories.values()]
    terms.sort(key=lambda term: term.columns)

    # An array keeps even its useless columns, so that coefficient j belongs to column j.
    kept = np.flatnonzero(numbers.is_useful | (not by_name))
    lines = numbers.lines(kept, readings, settings.standardize)
    if len(kept) < len(kinds.numbers):
        rows = rows.map(partial(_keep_numbers, kept, lines.index_of))
    encoding = Encoding(
        given_names=list(table.X.columns) if by_name else names,
        by_name=by_name,
        numbers=lines,
        terms=terms,
        baseline=numbers.baseline(kept, lines, data.count, settings.clips),
        reasons=dict(sorted(kinds.reasons.items())),
        flags=numbers.flags,
    )
    return Survey(encoding, kinds.labels, rows, numbers.has_missing)


def positions(table: Table, wanted: Any, argument: str) -> list[int]:
    """The positions of the columns that an argument names: one, several, or None."""
    if wanted is None:
        return []
    is_one = isinstance(wanted, str) or not isinstance(wanted, Iterable)
    names = table.names or list(range(table.width))
    wanted = [clean_name(name) for name in ([wanted] if is_one else wanted)]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"{argument} names {listing(unknown)}, but X has {listing(names, 30)}.")
    return [names.index(name) for name in wanted]


def _kinds_of_columns(rows: Rows, table: Table, settings: Settings) -> ColumnKinds:
    """Decide which columns are numbers, by their dtype or their text, and count the others."""
    marked = set(positions(table, settings.categorical, "categorical"))
    if is_sparse(table.X) and (marked or settings.curves is not False):
        raise ValueError("categorical and curves would make a sparse X dense. Pass a DataFrame.")
    if found := [table.name(i) for i, dtype in enumerate(table.dtypes) if dtype.kind == "c"]:
        raise ValueError(f"Complex data not supported: split {listing(found)} into two parts.")
    marked |= {i for i, dtype in enumerate(table.dtypes) if isinstance(dtype, pd.CategoricalDtype)}
    of_dtype = cache(Reading.of_dtype)  # a sparse matrix may have millions of columns
    readings = {i: of_dtype(dtype) for i, dtype in enumerate(table.dtypes) if i not in marked}
    texts = [i for i, reading in readings.items() if reading is None]

    codes = [i for i in readings if table.names and flags.is_named_like_a_code(table.name(i))]
    counted = dict.fromkeys(texts, count_texts) | dict.fromkeys([*marked, *codes], Counts.of)
    counts, label_counts, label_dtypes = rows.reduce(partial(_count, counted))
    counts = dict(sorted(zip(counted, counts)))
    labels = label_counts and Labels.learn(label_counts, label_dtypes[0])

    chosen = choose_readings((table.name(i), counts[i].values) for i in texts)
    reasons = {i: f"text or objects that all read as {r}" for i, r in zip(texts, chosen) if r}
    readings |= dict(zip(texts, chosen))
    readings |= {i: None for i in codes if _are_codes(readings[i], counts[i])}
    numbers = {i: reading for i, reading in readings.items() if reading}
    return ColumnKinds(numbers, {i: counts[i] for i in counts if i not in numbers}, reasons, labels)


def _are_codes(reading: Reading | None, counts: Counts) -> bool:
    """Whether a column with a name like `zip` holds whole numbers, and more than two of them."""
    if not reading or reading.kind != "number":
        return False
    values = reading.read(counts.values)
    return len(values) > 2 and not (values != np.floor(values))[~np.isnan(values)].any()


def _categories(
    table: Table, kinds: ColumnKinds, settings: Settings, weight_kind: str
) -> dict[int, Category]:
    """The term of each column that has levels. Its reason is added to `kinds.reasons`."""
    if not isinstance(settings.reference, Mapping | None):
        raise TypeError("reference must map columns to levels, as in reference={'race': 'white'}.")
    asked = settings.reference or {}
    references = dict(zip(positions(table, list(asked), "reference"), asked.values()))
    named = set(positions(table, settings.categorical, "categorical"))
    default_min_count = 2 if settings.clips else 0
    min_count = default_min_count if settings.min_count is None else settings.min_count
    categories = {}
    for i, counts in kinds.counts.items():
        # Levels beyond the limit are pooled. They are refused if the user has asked for them all.
        max_levels = settings.max_levels or (None if i in named or not min_count else MOST_LEVELS)
        name = table.name(i)
        levels, kinds.reasons[i] = learn_levels(
            name, counts, table.dtypes[i], min_count, max_levels, weight_kind, i in named
        )
        if levels:
            reference = _reference(name, levels, references.pop(i)) if i in references else 0
            categories[i] = Category(i, levels, reference)
            kinds.reasons[i] += f"; the reference is {levels.names[reference]!r}"
    if names := [table.name(i) for i in references]:
        raise ValueError(
            f"reference names {listing(names)}, which has no levels. If it holds codes, also pass "
            f"categorical={names!r}."
        )
    return categories


def _reference(name: Any, levels: Levels, value: Any) -> int:
    """The code of the level that the user has named, by its name or any of its spellings."""
    code = levels.names.index(value) if value in levels.names else levels.spellings(value)
    if code < 0:
        raise ValueError(
            f"The reference {value!r} is not a level of {name!r}, or is too rare to be kept. Use "
            f"one of {listing(levels.names, 30)}."
        )
    return code


def _curved_columns(table: Table, curves: Any, numbers: dict[int, Reading]) -> list[int]:
    if isinstance(curves, bool):
        return list(numbers) if curves else []
    named = positions(table, curves, "curves")
    if others := [table.name(i) for i in named if i not in numbers]:
        raise ValueError(
            f"curves names {listing(others)}, which is read as levels, and only numbers and dates "
            "can have a curve. Leave it out: each level already has its own effect."
        )
    return named


def _room_for_numbers(
    settings: Settings, labels: Labels | None, categories: dict[int, Category]
) -> int:
    """How many coefficients the numbers and their curves may have, if the Hessian is to be dense.

    Random effects take no room, because the solver eliminates them.
    """
    outputs = len(labels.classes) if labels and len(labels.classes) > 2 else 1
    levels = sum(len(c.means) for c in categories.values() if not c.prior().has_own_strength)
    return budgets.DENSE_PARAMETERS // (2 if settings.has_pairs else 1) // outputs - levels


def _sample_size(table: Table, settings: Settings) -> int:
    fits_in_memory = budgets.MEMORY_CELLS // 2 // (1 if is_sparse(table.X) else table.width)
    wanted = SAMPLE_ROWS if settings.curves is False else CURVE_SAMPLE_ROWS
    return min(wanted, max(FEWEST_SAMPLE_ROWS, fits_in_memory))


# The functions below run on each part of the data, which may be on another machine.


def _count(counters: dict[int, Any], part: Batch) -> tuple[Any, ...]:
    """The counts of some columns, each by its function, and the counts and the dtype of y."""
    table = Table(part.x, part.first_row)
    counts = tuple(count(table.column(i), part.weights) for i, count in counters.items())
    if part.y is None:
        return counts, None, None
    return counts, Counts.of(part.y, part.weights), [part.y.dtype]


def _read_cells(
    columns: list[int], readings: dict[int, Reading], categories: dict[int, Category], part: Batch
) -> Batch:
    table = Table(part.x, part.first_row)
    codes = {i: category.levels.read(table.column(i)) for i, category in categories.items()}
    indices = {column: j for j, column in enumerate(columns)}
    return part._replace(x=Cells(table.numbers(columns, readings), indices, codes))


def _keep_numbers(kept: Any, indices: dict[int, int], part: Batch) -> Batch:
    return part._replace(x=Cells(part.x.numbers[:, kept], indices, part.x.codes))


def _draw(labels: Labels | None, fraction: float, part: Batch) -> Batch:
    """A sample of the rows that have a weight, with class numbers as its y."""
    sample = part.sample(fraction if part.weights is None else fraction * (part.weights > 0))
    weights = np.ones(sample.x.shape[0]) if part.weights is None else sample.weights
    return Batch(sample.x, labels.read(sample.y) if labels else None, weights)
