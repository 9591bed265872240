"""Learning an encoding, from statistics that add up over the parts of the data and a sample."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from minilearn.engine import sample
from minilearn.engine.budgets import DENSE_PARAMETERS, MEMORY_CELLS, PILOT_ROWS
from minilearn.engine.checks import listing
from minilearn.engine.matrix import is_sparse
from minilearn.engine.rows import Batch, Rows
from minilearn.tables.reading import flags
from minilearn.tables.reading.detection import Evidence, choose_readings, needs_counts
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.levels import MOST_LEVELS, UNSEEN, Counts, Pooling, learn_levels
from minilearn.tables.reading.readings import NUMBER, Reading
from minilearn.tables.reading.table import Table, clean_name
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms import Category, Term
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.number_survey import NumberSurvey, Sample

SAMPLE_ROWS, CURVE_ROWS, FEWEST_ROWS = 2 * PILOT_ROWS, 10 * PILOT_ROWS, 200


class Settings(NamedTuple):
    """`TableEncoder`'s, and those that only the classifier has."""

    categorical: Any
    curves: Any
    standardize: bool
    min_count: float | None
    max_levels: int | None
    reference: Any = None
    clips: bool = True  # far values are pulled in
    has_pairs: bool = False  # curves then leave them half of the room in the Hessian


class Survey(NamedTuple):
    encoding: Encoding
    labels: Labels | None
    cells: Rows  # each batch's x is its `Cells`
    has_missing: bool

    @property
    def has_gaps(self) -> bool:  # ALIAS
        return self.has_missing


class Kinds(NamedTuple):
    """What the first passes find, by input column."""

    numbers: dict[int, Reading]
    counts: dict[int, Counts]  # of the values of all other columns
    reasons: dict[int, str]
    labels: Labels | None


def survey(data: TrainingRows, settings: Settings) -> Survey:
    """First what each column is, then its levels, and then the statistics of the numbers."""
    table = Table(data.rows.example)
    names, by_name = [table.name(i) for i in range(table.width)], table.names is not None
    numbers, counts, reasons, labels = _kinds_of_columns(data, table, settings)
    categories = _categories(table, counts, settings, data.weight_kind, reasons)
    spelled = {j: reading for j, reading in enumerate(numbers.values()) if reading != NUMBER}
    rows = data.rows.map(partial(_read, list(numbers), spelled, categories))

    draw = partial(_drawn, labels, data.count, _sample_size(table, settings.curves is not False))
    found = NumberSurvey(rows, {i: names[i] for i in numbers}, reasons, draw)
    found.flag_suspects()
    cells, _, classes = found.sample
    for i, codes in cells.codes.items():
        if classes is not None and flags.give_label_away(codes[None], classes):
            found.flags[i] = flags.LEAK
    far, curves = found.far_values(settings.clips, settings.min_count or 0), []
    if curved := _curved_columns(table, settings.curves, numbers):
        outputs = len(labels.classes) if labels and len(labels.classes) > 2 else 1
        levels = sum(len(c.means) for c in categories.values() if not c.prior().has_own_strength)
        room = DENSE_PARAMETERS // (2 if settings.has_pairs else 1) // outputs - levels
        curves = found.curves(curved, room)
    terms: list[Term] = [*curves, *found.gaps(), *far, *categories.values()]
    terms.sort(key=lambda term: term.columns)
    # An array keeps even its useless columns, so that each coefficient stays at its place.
    lines = found.lines(spelled, settings.standardize, keeps_all=not by_name)

    if len(lines.columns) < len(numbers):
        rows = rows.map(partial(_keep_numbers, lines.places))
    given, reasons = list(table.X.columns) if by_name else names, dict(sorted(reasons.items()))
    encoding = Encoding(given, by_name, lines, terms, reasons, found.flags)
    return Survey(encoding, labels, rows, found.has_gaps)


def _kinds_of_columns(data: TrainingRows, table: Table, settings: Settings) -> Kinds:
    marked = set(positions(table, settings.categorical, "categorical"))
    if is_sparse(table.X) and (marked or settings.curves is not False):
        raise ValueError("categorical and curves would make a sparse X dense. Pass a DataFrame.")
    if found := [table.name(i) for i, dtype in enumerate(table.dtypes) if dtype.kind == "c"]:
        raise ValueError(f"Complex data not supported: split {listing(found)} into two parts.")
    marked |= {i for i, dtype in enumerate(table.dtypes) if isinstance(dtype, pd.CategoricalDtype)}
    of_dtype = cache(Reading.of_dtype)
    readings = {i: of_dtype(dtype) for i, dtype in enumerate(table.dtypes) if i not in marked}
    texts = [i for i, reading in readings.items() if reading is None]

    evidence, label_counts, dtypes = data.rows.reduce(partial(_first_look, texts))
    labels = label_counts and Labels.learn(label_counts, dtypes[0])
    codes = [i for i in readings if table.names and flags.is_named_like_a_code(table.name(i))]
    counted = sorted({*marked, *codes, *(i for i, e in zip(texts, evidence) if needs_counts(e))})
    counts = dict(zip(counted, data.rows.reduce(partial(_count, counted)) if counted else ()))

    chosen = choose_readings((table.name(i), e, counts.get(i)) for i, e in zip(texts, evidence))
    reasons = {i: f"text or objects that all read as {r}" for i, r in zip(texts, chosen) if r}
    readings |= dict(zip(texts, chosen))
    readings |= {i: None for i in codes if _are_codes(readings[i], counts[i])}
    numbers = {i: reading for i, reading in readings.items() if reading}
    return Kinds(numbers, {i: counts[i] for i in counts if i not in numbers}, reasons, labels)


def positions(table: Table, wanted: Any, argument: str) -> list[int]:
    """Of the columns that an argument names: one, several, or None."""
    if wanted is None:
        return []
    is_one = isinstance(wanted, str) or not isinstance(wanted, Iterable)
    names = table.names or list(range(table.width))
    wanted = [clean_name(name) for name in ([wanted] if is_one else wanted)]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"{argument} names {listing(unknown)}, but X has {listing(names, 30)}.")
    return [names.index(name) for name in wanted]


def _curved_columns(table: Table, curves: Any, numbers: dict[int, Reading]) -> list[int]:
    """The number columns that get a curve if they have three values or more."""
    if isinstance(curves, bool):
        return list(numbers) if curves else []
    named = positions(table, curves, "curves")
    if others := [table.name(i) for i in named if i not in numbers]:
        raise ValueError(
            f"curves names {listing(others)}, which is not read as numbers or dates, so it can "
            "have no curve. Leave it out: each of its levels has an effect of its own."
        )
    return named


def _sample_size(table: Table, curves: bool) -> int:
    width = 1 if is_sparse(table.X) else table.width
    return min(CURVE_ROWS if curves else SAMPLE_ROWS, max(FEWEST_ROWS, MEMORY_CELLS // 2 // width))


def _first_look(texts: list[int], batch: Batch) -> tuple[Any, ...]:
    """How these columns could be read, and the counts and the type of y."""
    table, y, weights = Table(batch.x, batch.first_row), batch.y, batch.weights
    evidence = tuple(Evidence.of(table.column(i), weights) for i in texts)
    return (evidence, None, None) if y is None else (evidence, Counts.of(y, weights), [y.dtype])


def _count(columns: list[int], batch: Batch) -> tuple[Counts, ...]:
    table = Table(batch.x, batch.first_row)
    return tuple(table.map_columns(lambda _, column: Counts.of(column, batch.weights), columns))


def _are_codes(reading: Reading | None, counts: Counts) -> bool:
    """Whether a column with a name like `zip` holds whole numbers, and is no indicator."""
    if not reading or reading.kind != "number":
        return False
    values = reading.read(counts.values)
    return len(values) > 2 and not np.nan_to_num(values % 1).any()


def _categories(
    table: Table,
    counts: dict[int, Counts],
    settings: Settings,
    weight_kind: str,
    reasons: dict[int, str],
) -> dict[int, Category]:
    if not isinstance(settings.reference, Mapping | None):
        raise TypeError("reference must map columns to levels, as in reference={'race': 'white'}.")
    asked = settings.reference or {}
    references = dict(zip(positions(table, list(asked), "reference"), asked.values()))
    categories = {}
    named = set(positions(table, settings.categorical, "categorical"))
    min_count = settings.min_count
    if min_count is None:  # without a penalty, the fit must be that of the data as it is
        min_count = 2 if settings.clips else 0
    for i, values in counts.items():
        # Too many levels are refused only where the user has asked for them.
        max_levels = settings.max_levels or (None if i in named or not min_count else MOST_LEVELS)
        pooling = Pooling(min_count, max_levels, weight_kind == "counts")
        levels, reasons[i] = learn_levels(
            table.name(i), values, table.dtypes[i], pooling, i in named
        )
        if levels:
            first = _reference(table.name(i), levels, references.pop(i)) if i in references else 0
            categories[i] = Category(i, levels, first)
            reasons[i] += f"; the reference is {levels.names[first]!r}"
    if names := [table.name(i) for i in references]:
        raise ValueError(
            f"reference names {listing(names)}, which has no levels. If it holds codes, also pass "
            f"categorical={names!r}."
        )
    return categories


def _reference(name: Any, levels: Any, value: Any) -> int:
    code = levels.names.index(value) if value in levels.names else levels.find(value)
    if code == UNSEEN or (code not in levels.codes.values() and value not in levels.names):
        raise ValueError(
            f"The reference {value!r} is not a level of {name!r}, or is too rare to be kept. Use "
            f"one of {listing(levels.names, 30)}."
        )
    return code


def _read(
    columns: list[int], readings: dict[int, Reading], categories: dict[int, Category], batch: Batch
) -> Batch:
    table = Table(batch.x, batch.first_row)
    codes = table.map_columns(lambda i, own: (i, categories[i].levels.read(own)), list(categories))
    places = dict(zip(columns, range(len(columns))))
    return batch._replace(x=Cells(table.numbers(columns, readings), places, dict(codes)))


def _keep_numbers(places: dict[int, int], batch: Batch) -> Batch:
    cells = batch.x
    kept = cells.numbers[:, [cells.places[column] for column in places]]
    return batch._replace(x=Cells(kept, places, cells.codes))


def _drawn(labels: Labels | None, count: int, size: int, batch: Batch) -> Sample:
    """This part's share of a sample of about `size` of the `count` rows."""
    cells, y, weights, first_row, _ = batch
    own = sample.stratified(count, size, first_row, cells.numbers.shape[0])
    own = own if weights is None else own[weights[own] > 0]
    classes = labels.read(getattr(y, "iloc", y)[own]) if labels else None
    return Sample(cells.take(own), np.ones(len(own)) if weights is None else weights[own], classes)
