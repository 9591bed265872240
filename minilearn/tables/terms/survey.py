"""Learning an encoding from the training rows.

Each step is a pass whose results add up over the parts of the data, so it runs on Dask too: first
count the values of the text columns, and then measure the numbers and draw a sample.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from minilearn.engine import (
    MAX_OFFSET,
    Array,
    Batch,
    InMemory,
    Rows,
    budgets,
    is_sparse,
    listing,
    matrix,
)
from minilearn.tables.reading import flags
from minilearn.tables.reading.cells import DISTINCT_FRACTION, SAMPLED_CELLS
from minilearn.tables.reading.detection import choose_readings, count_texts
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.levels import MOST_LEVELS, Counts, Levels, learn_levels
from minilearn.tables.reading.ranges import Extremes, fences_of, unbounded
from minilearn.tables.reading.readings import NUMBER, Reading
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import TrainingRows
from minilearn.tables.terms.base import INDICATOR_SCALE, LARGE_SAMPLE_ROWS, Cells
from minilearn.tables.terms.drift import Baseline, refuse_infinity
from minilearn.tables.terms.encoding import Encoding, find_column
from minilearn.tables.terms.kinds import FAR_ABOVE, FAR_BELOW, MISSING, Category, Curve, Indicator
from minilearn.tables.terms.numbers import Numbers, clipped

INFLATION = 3  # values beyond the fences are far if they multiply the standard deviation by this
RAMPS, FEWEST_RAMPS = 20, 4  # the linear pieces of a curve, with plenty of room and with little


class Settings(NamedTuple):
    """The arguments of `TableEncoder`, and then those that only the classifier has."""

    categorical: Any
    curves: Any  # True, False, or the columns that get a curve
    standardize: bool
    min_count: float
    max_levels: int | None
    clips: bool  # False for maximum likelihood, which takes numbers as they are
    reference: Any = None
    has_pairs: bool = False  # curves then leave half of the coefficients to the pairs


class Survey(NamedTuple):
    encoding: Encoding
    labels: Labels | None
    cells: Rows  # the x of each part is its `Cells`
    has_missing: bool  # whether any number is missing


def survey(data: TrainingRows, settings: Settings) -> Survey:
    """Decide what each column is, learn its terms, and read the training rows as cells."""
    table, reasons = Table(data.rows.example), dict[int, str]()
    names, by_name = [table.name(i) for i in range(table.width)], table.names is not None
    numeric, counts, labels = _kinds_of_columns(data.rows, table, settings, reasons)
    categories = _categories(table, counts, settings, data.weight_kind, reasons)
    curved = _curved_columns(table, settings.curves, numeric)
    readings = {j: reading for j, reading in enumerate(numeric.values()) if reading != NUMBER}
    rows = data.rows.map(partial(_read_cells, list(numeric), readings, categories))

    fits_in_memory = budgets.MEMORY_CELLS / 2 / (1 if is_sparse(table.X) else table.width)
    wanted = LARGE_SAMPLE_ROWS if curved else SAMPLED_CELLS  # curves need more rows than fences do
    draw = partial(_draw, labels, min(wanted, fits_in_memory) / data.count)
    numbers = NumberSurvey(rows, {i: names[i] for i in numeric}, reasons, draw)
    numbers.flag_suspects(data.count)
    far = numbers.far_values(settings.clips, settings.min_count)
    curves = numbers.curves(curved, _room(settings, labels, categories)) if curved else []
    indicators = numbers.missing_values() + far
    for indicator in indicators:
        _note(reasons, indicator.column, f"{indicator.note}, with an indicator")
    terms = sorted([*curves, *indicators, *categories.values()], key=lambda term: term.column)

    # An array keeps even its useless columns, so that coefficient j belongs to column j.
    kept = np.flatnonzero(numbers.is_useful | (not by_name))
    lines = numbers.lines(kept, readings, settings.standardize)
    baseline = numbers.baseline(kept, lines, data.count, settings.clips)
    if len(kept) < len(numeric):
        rows = rows.map(partial(_keep_numbers, kept, lines.index_of))
    given, reasons = list(table.X.columns) if by_name else names, dict(sorted(reasons.items()))
    encoding = Encoding(given, by_name, lines, terms, baseline, reasons, numbers.flags)
    return Survey(encoding, labels, rows, numbers.has_missing)


def _positions(table: Table, wanted: Any, argument: str) -> list[int]:
    """The positions of the columns that an argument names: one, several, or None."""
    if wanted is None:
        return []
    names = [table.name(i) for i in range(table.width)]
    wanted = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
    return [find_column(names, table.names is not None, name, argument) for name in wanted]


def _kinds_of_columns(
    rows: Rows, table: Table, settings: Settings, reasons: dict[int, str]
) -> tuple[dict[int, Reading], dict[int, Counts], Labels | None]:
    """The reading of each column of numbers, the counts of each other column, and the labels."""
    marked = set(_positions(table, settings.categorical, "categorical"))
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
    reasons |= {i: f"text or objects that all read as {r}" for i, r in zip(texts, chosen) if r}
    readings |= dict(zip(texts, chosen))
    readings |= {i: None for i in codes if _are_codes(table.name(i), readings[i], counts[i])}
    numbers = {i: reading for i, reading in readings.items() if reading}
    return numbers, {i: counts[i] for i in counts if i not in numbers}, labels


def _are_codes(name: Any, reading: Reading | None, counts: Counts) -> bool:
    """Whether a column with a name like `zip` holds whole numbers, and more than two of them."""
    if not reading or reading.kind != "number":
        return False
    often_repeats = len(counts.values) <= DISTINCT_FRACTION * counts.rows.sum()
    if str(name).lower() == "index" and often_repeats:  # a measure, such as a price index
        return False
    values = reading.read(counts.values)
    return len(values) > 2 and not (values != np.floor(values))[~np.isnan(values)].any()


def _categories(
    table: Table, counted: dict[int, Counts], settings: Settings, weight_kind: str, reasons: Any
) -> dict[int, Category]:
    """The term of each column that has levels. Its reason is added to `reasons`."""
    if not isinstance(settings.reference, Mapping | None):
        raise TypeError("reference must map columns to levels, as in reference={'race': 'white'}.")
    asked = settings.reference or {}
    references = dict(zip(_positions(table, list(asked), "reference"), asked.values()))
    named = set(_positions(table, settings.categorical, "categorical"))
    categories, min_count = {}, settings.min_count
    for i, counts in counted.items():
        # Levels beyond the limit are pooled. They are refused if the user has asked for them all.
        max_levels = settings.max_levels or (None if i in named or not min_count else MOST_LEVELS)
        name = table.name(i)
        levels, reasons[i] = learn_levels(
            name, counts, table.dtypes[i], min_count, max_levels, weight_kind, i in named
        )
        if levels:
            reference = _reference(name, levels, references.pop(i)) if i in references else 0
            categories[i] = Category(i, levels, reference)
            reasons[i] += f"; the reference is {levels.names[reference]!r}"
    if names := [table.name(i) for i in references]:
        raise ValueError(
            f"reference names {listing(names)}, which has no levels. If it holds codes, also pass "
            f"categorical={names!r}."
        )
    return categories


def _reference(name: Any, levels: Levels, value: Any) -> int:
    """The code of the level that the user has named, by its name or any of its spellings."""
    code = levels.names.index(value) if value in levels.names else levels.code_of(value)
    if code < 0:
        raise ValueError(
            f"The reference {value!r} is not a level of {name!r}, or is too rare to be kept. Use "
            f"one of {listing(levels.names, 30)}."
        )
    return code


def _curved_columns(table: Table, curves: Any, numbers: dict[int, Reading]) -> list[int]:
    if isinstance(curves, bool):
        return list(numbers) if curves else []
    named = _positions(table, curves, "curves")
    if others := [table.name(i) for i in named if i not in numbers]:
        raise ValueError(
            f"curves names {listing(others)}, which is read as levels, and only numbers and dates "
            "can have a curve. Leave it out: each level already has its own effect."
        )
    return named


def _room(settings: Settings, labels: Labels | None, categories: dict[int, Category]) -> int:
    """How many coefficients the numbers and their curves may have, if the Hessian is to be dense.

    Random effects take no room, because the solver eliminates them.
    """
    outputs = len(labels.classes) if labels and len(labels.classes) > 2 else 1
    levels = sum(len(c.means) for c in categories.values() if not c.has_own_strength)
    return budgets.DENSE_PARAMETERS // (2 if settings.has_pairs else 1) // outputs - levels


class NumberSurvey:
    """The statistics of the number columns, from one pass over the rows and a sample of them.

    Far values take one more pass. Call the methods in the order in which they stand here.
    `reasons` and `flags` are keyed by input column, and arrays by the index j among the numbers.
    """

    def __init__(
        self, rows: Rows, names: dict[int, Any], reasons: dict[int, str], draw: Callable[..., Batch]
    ) -> None:
        """Each part of `rows` holds `Cells`, and `draw(part)` is its part of the sample."""
        self.rows, self.columns, self.names = rows, list(names), list(names.values())
        self.reasons, self.flags = reasons, dict[int, str]()
        measure = partial(_sum_over_blocks, partial(_measure, self.names))
        measured, parts = rows.reduce(lambda part: (measure(part), [draw(part)]))
        self.moments, extremes, self.total, missing, missing_cells = measured
        self.sample = Batch.concatenate(parts)
        self.values = self.sample.x.numbers.astype(float, copy=False)  # of the sample, as clipped
        if len(huge := np.flatnonzero(~np.isfinite(self.moments.squares))):
            shown = listing(self.names[j] for j in huge)
            raise ValueError(f"The numbers in {shown} are too large to square. Use a larger unit.")
        self.has_missing, is_empty = missing_cells > 0, self.moments.weight == 0
        self.missing_fraction = np.where(is_empty, 0, missing / self.total)
        self.is_useful = (self.moments.std > 0) | (self.missing_fraction > 0)
        for j in np.flatnonzero(~self.is_useful).tolist():
            reasons[self.columns[j]] = "empty" if is_empty[j] else "constant"
        self.fences, self.usual = fences_of(self.values)
        self.extremes, self.bounds = np.nan_to_num(extremes.values), unbounded(len(names))

    def flag_suspects(self, count: int) -> None:
        """Flag the columns that look like row numbers, or that give the label away."""
        if is_sparse(self.values):
            return
        transposed, classes = np.ascontiguousarray(self.values.T), self.sample.y
        for j in np.flatnonzero(flags.are_row_numbers(transposed, count)).tolist():
            _note(self.flags, self.columns[j], flags.ROW_NUMBERS)
        if classes is not None:
            codes = self.sample.x.codes
            leaks = flags.give_label_away(np.vstack([transposed, *codes.values()]), classes)
            for column in np.array([*self.columns, *codes], int)[leaks].tolist():
                _note(self.flags, column, flags.LEAK)

    def far_values(self, clips: bool, min_count: float) -> list[Indicator]:
        """Flag far values and clip them to the usual range. Those that recur get an indicator."""
        std = matrix(clipped(self.values, self.usual)).moments(self.sample.weights).std
        is_judged = self.is_useful & np.isfinite(self.usual[0]) & (std > 0)
        if not len(suspects := np.flatnonzero(is_judged & (self.moments.std > INFLATION * std))):
            return []
        # The sample may mislead, so the suspects are measured again on all rows.
        measure = partial(_measure_clipped, suspects, self.usual, self.fences)
        moments, beyond = self.rows.reduce(partial(_sum_over_blocks, measure))
        is_far = (self.moments.std[suspects] > INFLATION * moments.std) & beyond.any(axis=0)
        indicators = []
        for k, j in zip(np.flatnonzero(is_far), suspects[is_far]):
            _note(self.flags, column := self.columns[j], flags.OUTLIERS)
            if clips:
                _note(self.reasons, column, "far values are clipped")
                self.bounds[:, j] = self.usual[:, j]
                self.moments.mean[j], self.moments.squares[j] = moments.mean[k], moments.squares[k]
                sides = zip((FAR_BELOW, FAR_ABOVE), beyond[:, k], self.fences[:, j])
                for case, weight, fence in sides:
                    if weight and weight >= min_count:
                        indicators.append(Indicator(column, case, weight / self.total, fence))
        self.values = clipped(self.values, self.bounds)
        return indicators

    def curves(self, columns: list[int], room: int) -> list[Curve]:
        """A curve for each of these input columns that has three values or more.

        The model has `room` for so many coefficients. If that is too little, curves get fewer
        ramps, and then the columns that say least about the class get none.
        """
        steps = np.array([len(np.unique(x[~np.isnan(x)])) - 1 for x in self.values.T], int)
        wanted = np.flatnonzero(self.is_useful & (steps > 1) & np.isin(self.columns, columns))
        room -= 1 + self.is_useful.sum() + np.count_nonzero(self.missing_fraction)
        ramps = RAMPS
        while ramps > FEWEST_RAMPS and np.minimum(steps[wanted], ramps).sum() > room:
            ramps -= 1
        curves = []
        for j in wanted[np.argsort(-self._between_class_variance()[wanted], kind="stable")]:
            column, x, mean = self.columns[j], self.values[:, j], self.moments.mean[j]
            if (room := room - min(steps[j], ramps)) < 0:
                _note(self.reasons, column, "a straight line, as there is no room for more curves")
                continue
            curves.append(Curve.learn(column, x, self.sample.weights, mean, ramps))
            # A curve is flat beyond the training range, and so its line must be too.
            self.bounds[:, j] = self.extremes[:, j].clip(*self.bounds[:, j])
        return curves

    def missing_values(self) -> list[Indicator]:
        """An indicator for each column that has missing values."""
        chosen = np.flatnonzero(self.missing_fraction * self.is_useful)
        return [Indicator(self.columns[j], MISSING, self.missing_fraction[j]) for j in chosen]

    def lines(self, kept: Array, readings: dict[int, Reading], standardize: bool) -> Numbers:
        """The linear terms of the numbers with the indices `kept`."""
        mean, std = self.moments.mean * self.is_useful, self.moments.std * self.is_useful
        is_far_off = np.abs(mean) > MAX_OFFSET * std
        is_centred = (standardize | is_far_off) & (not is_sparse(self.values))
        factor = 1 / np.where(std > 0, std, 1) if standardize else np.ones(len(std))
        factor[(std == 0) & (self.moments.mean != 0)] = 0  # a constant must not act as an intercept
        ranges = self.extremes.clip(*self.bounds)
        return Numbers(
            columns=np.array(self.columns, int)[kept],
            readings={new: readings[j] for new, j in enumerate(kept.tolist()) if j in readings},
            mean=mean[kept],
            std=std[kept],
            scale=self._prior_scales(mean, std, *ranges)[kept],
            bounds=self.bounds[:, kept],
            ranges=ranges[:, kept],
            shift=(mean * is_centred)[kept],
            factor=factor[kept],
        )

    def baseline(self, kept: Array, numbers: Numbers, count: int, clips: bool) -> Baseline:
        """What new rows are compared with. Unused columns are not checked."""
        is_checked = self.is_useful & (self.moments.std > 0)
        if is_sparse(self.values):  # the few cells of a rare word say little about its range
            is_checked &= np.isfinite(self.usual[0])
        ranges = np.where(is_checked, self.extremes, unbounded(len(is_checked)))
        missing = np.where(self.is_useful, self.missing_fraction, 1)
        percentages = [j for j, reading in numbers.readings.items() if reading.suffix == "%"]
        small = {j: float(np.mean(np.abs(self.values[:, kept[j]]) <= 1)) for j in percentages}
        return Baseline(min(count, self.total), ranges[:, kept], missing[kept], small, clips)

    def _prior_scales(self, mean: Array, std: Array, low: Array, high: Array) -> Array:
        """The standard deviation once missing values are filled, or else an indicator's scale.

        A column counts as an indicator if it mostly sits at one end of its range. One with the
        step s, whose mean lies m from that end, has the variance m (s - m), which gives s.
        """
        x, weights = self.values, self.sample.weights
        end = np.where(mean - low < high - mean, low, high)
        if is_sparse(x):
            is_at_end = type(x)((x.data == end[x.indices], x.indices, x.indptr), x.shape)
            present = weights.sum()
            at_end = np.where(end == 0, present - weights @ (x != 0), weights @ is_at_end)
        else:
            present, at_end = weights @ ~np.isnan(x), weights @ (x == end)
        distance = np.abs(mean - end)
        is_indicator = (at_end >= present / 2) & (std > 0) & (distance > 0)
        step = std**2 / np.where(is_indicator, distance, 1) + distance
        std_when_filled = std * np.sqrt(1 - self.missing_fraction)
        return np.where(is_indicator, INDICATOR_SCALE * step, std_when_filled)

    def _between_class_variance(self) -> Array:
        """For each column, a multiple of the fraction of its variance that the class explains."""
        if (classes := self.sample.y) is None:
            return np.zeros(len(self.columns))
        mean, std = self.moments.mean, self.moments.std
        z = np.nan_to_num(self.values - mean) / np.where(std > 0, std, 1)
        weights = (np.unique(classes)[:, None] == classes) * self.sample.weights
        return ((weights @ z) ** 2 / weights.sum(axis=1, keepdims=True)).sum(axis=0)


def _note(notes: dict[int, str], column: int, note: str) -> None:
    notes[column] = f"{notes[column]}; {note}" if column in notes else note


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


def _sum_over_blocks(function: Callable[[Batch], Any], part: Batch) -> Any:
    return InMemory(Batch(part.x.numbers, None, part.weights, part.first_row)).sum(function)


def _measure(names: list[Any], block: Batch) -> tuple[Any, ...]:
    """The moments, extremes, total weight, missing weight by column, and count of missing cells."""
    x, weights = block.x, block.weights
    moments, total = matrix(x).moments(weights), weights.sum()
    extremes = Extremes.of(x if weights.all() else x[weights > 0])
    is_finite = np.isfinite(moments.squares + moments.mean).all()
    if not (is_finite and weights.all() and (moments.weight == total).all()):
        refuse_infinity(x, block.first_row, names)
        if not is_sparse(x):
            return moments, extremes, total, weights @ np.isnan(x), np.count_nonzero(np.isnan(x))
    return moments, extremes, total, 0.0, 0


def _measure_clipped(chosen: Array, bounds: Array, fences: Array, block: Batch) -> tuple[Any, ...]:
    """The moments of some columns within their bounds, and their weight beyond each fence."""
    x, weights = matrix(block.x).columns(chosen), block.weights
    excess = x - clipped(x, fences[:, chosen])  # unlike a comparison, this stays sparse
    beyond = np.array([weights @ (excess < 0), weights @ (excess > 0)])
    return matrix(clipped(x, bounds[:, chosen])).moments(weights), beyond
