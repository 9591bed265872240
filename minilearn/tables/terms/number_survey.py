"""Learning the terms of the number columns: lines, curves, and indicators of unusual cells."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine import Array, Batch, InMemory, Moments, Rows, is_sparse, listing, matrix
from minilearn.tables.reading import flags
from minilearn.tables.reading.ranges import Extremes, fences_of, unbounded
from minilearn.tables.reading.readings import Reading
from minilearn.tables.terms import Curve, Indicator
from minilearn.tables.terms.base import INDICATOR_SCALE
from minilearn.tables.terms.drift import Baseline, refuse_infinity
from minilearn.tables.terms.indicator import FAR_ABOVE, FAR_BELOW, MISSING
from minilearn.tables.terms.numbers import Numbers, clipped

KEY = "an identifier, by its name and values; rename it to use it"

INFLATION = 3  # values beyond the fences are far if they multiply the standard deviation by this
RAMPS, FEWEST_RAMPS = 20, 4  # the linear pieces of a curve, with plenty of room and with little
FAR_OFF = 30  # standard deviations from 0, beyond which a column is centred to keep its digits


class NumberSurvey:
    """The statistics of the number columns, from one pass over the rows and a sample of them.

    Clipping columns takes one more pass. Call the methods in the order in which they stand here.
    `reasons` and `flags` are keyed by input column, and arrays by the index j among the numbers.
    """

    def __init__(
        self,
        rows: Rows,
        names: dict[int, Any],
        reasons: dict[int, str],
        draw: Callable[[Batch], Batch],
    ) -> None:
        """Each part of `rows` holds `Cells`, and `draw(part)` is its part of the sample."""
        self.rows, self.columns, self.names = rows, list(names), list(names.values())
        self.reasons, self.flags = reasons, dict[int, str]()
        measured, parts = rows.reduce(partial(_measure_and_sample, self.names, draw))
        self.moments, self.extremes, self.total, missing, missing_cells = measured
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
        self.bounds = unbounded(len(names))

    def flag_suspects(self) -> None:
        """Flag row numbers and copies of the label. Row numbers named like a key are left out."""
        if is_sparse(self.values):
            return
        transposed, classes = np.ascontiguousarray(self.values.T), self.sample.y
        for j in np.flatnonzero(flags.are_row_numbers(transposed, self.names)).tolist():
            self._note(self.flags, j, flags.ROW_NUMBERS)
            if flags.is_named_like_a_key(self.names[j]):
                self.is_useful[j], self.reasons[self.columns[j]] = False, KEY
        if classes is not None:
            codes = self.sample.x.codes
            leaks = flags.give_label_away(np.vstack([transposed, *codes.values()]), classes)
            for column in np.array([*self.columns, *codes], int)[leaks].tolist():
                self.flags[column] = "; ".join(filter(None, [self.flags.get(column), flags.LEAK]))

    def far_values(self, clips: bool, min_count: float) -> list[Indicator]:
        """Flag far values and clip them to the usual range. Those that recur get an indicator."""
        std = matrix(clipped(self.values, self.usual)).moments(self.sample.weights).std
        is_judged = self.is_useful & np.isfinite(self.usual[0]) & (std > 0)
        if not len(suspects := np.flatnonzero(is_judged & (self.moments.std > INFLATION * std))):
            return []
        moments, beyond = self._measure_clipped(suspects, self.usual)  # the sample may mislead
        is_far = (self.moments.std[suspects] > INFLATION * moments.std) & beyond.any(axis=0)
        for j in suspects[is_far].tolist():
            self._note(self.flags, j, flags.OUTLIERS)
        if not clips:
            return []
        self._clip(suspects[is_far], self.usual, moments.mean[is_far], moments.squares[is_far])
        indicators = []
        for j, weights in zip(suspects[is_far].tolist(), beyond.T[is_far]):
            percent = 100 * weights.sum() / self.total
            self._note(self.reasons, j, f"{percent:.3g}% far values are clipped")
            for case, weight, fence in zip((FAR_BELOW, FAR_ABOVE), weights, self.fences[:, j]):
                if weight >= min_count:
                    indicators.append(Indicator(self.columns[j], case, weight / self.total, fence))
                    self._note(self.reasons, j, f"those {case} get an indicator")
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
        ranked = wanted[np.argsort(-self._between_class_variance()[wanted], kind="stable")]
        has_room = np.cumsum(np.minimum(steps[ranked], ramps)) <= room
        for j in ranked[~has_room].tolist():
            self._note(self.reasons, j, "a straight line, since there is no room for more curves")
        if not len(chosen := np.sort(ranked[has_room])):
            return []
        ends = Extremes.of(self.values).values  # the outer knots. Beyond them the line is flat too
        moments = self._measure_clipped(chosen, ends)[0]
        self._clip(chosen, ends, moments.mean, moments.squares)
        weights, mean = self.sample.weights, self.moments.mean
        return [
            Curve.learn(self.columns[j], self.values[:, j], weights, mean[j], ramps) for j in chosen
        ]

    def missing_indicators(self) -> list[Indicator]:
        indicators = []
        for j in np.flatnonzero(self.missing_fraction * self.is_useful).tolist():
            percent = 100 * self.missing_fraction[j]
            self._note(self.reasons, j, f"{percent:.3g}% missing get the mean and an indicator")
            indicators.append(Indicator(self.columns[j], MISSING, self.missing_fraction[j]))
        return indicators

    def lines(self, kept: Array, readings: dict[int, Reading], standardize: bool) -> Numbers:
        """The linear terms of the numbers with the indices `kept`."""
        mean, std = self.moments.mean * self.is_useful, self.moments.std * self.is_useful
        is_centred = (standardize | (np.abs(mean) > FAR_OFF * std)) & (not is_sparse(self.values))
        factor = 1 / np.where(std > 0, std, 1) if standardize else np.ones(len(std))
        factor[(std == 0) & (self.moments.mean != 0)] = 0  # a constant must not act as an intercept
        steps = _indicator_steps(self.values, self.sample.weights, self.moments)
        std_when_filled = std * np.sqrt(1 - self.missing_fraction)
        scale = np.where(steps > 0, INDICATOR_SCALE * steps, std_when_filled)
        return Numbers(
            columns=np.array(self.columns, int)[kept],
            readings={new: readings[j] for new, j in enumerate(kept.tolist()) if j in readings},
            mean=mean[kept],
            std=std[kept],
            scale=(scale * self.is_useful)[kept],
            bounds=self.bounds[:, kept],
            ranges=np.nan_to_num(self.extremes.values).clip(*self.bounds)[:, kept],
            shift=(mean * is_centred)[kept],
            factor=factor[kept],
        )

    def baseline(self, kept: Array, numbers: Numbers, count: int, clips: bool) -> Baseline:
        """What new rows are compared with. Unused columns are not checked."""
        is_checked = self.is_useful & (self.moments.std > 0)
        if is_sparse(self.values):  # the few cells of a rare word say little about its range
            is_checked &= np.isfinite(self.usual[0])
        ranges = np.where(is_checked, self.extremes.values, unbounded(len(is_checked)))
        missing = np.where(self.is_useful, self.missing_fraction, 1)
        percentages = [j for j, reading in numbers.readings.items() if reading.suffix == "%"]
        small = {j: float(np.mean(np.abs(self.values[:, kept[j]]) <= 1)) for j in percentages}
        return Baseline(min(count, self.total), ranges[:, kept], missing[kept], small, clips)

    def _note(self, notes: dict[int, str], j: int, note: str) -> None:
        column = self.columns[j]
        notes[column] = f"{notes[column]}; {note}" if column in notes else note

    def _measure_clipped(self, chosen: Array, bounds: Array) -> tuple[Moments, Array]:
        """The moments of some columns within these bounds, and their weight beyond each fence."""
        of_block = partial(_clipped_moments, chosen, bounds[:, chosen], self.fences[:, chosen])
        return self.rows.reduce(partial(_sum_over_blocks, of_block))

    def _clip(self, chosen: Array, bounds: Array, mean: Array, squares: Array) -> None:
        self.bounds[:, chosen] = bounds[:, chosen]
        self.moments.mean[chosen], self.moments.squares[chosen] = mean, squares
        self.values = clipped(self.values, self.bounds)

    def _between_class_variance(self) -> Array:
        """For each column, a multiple of the fraction of its variance that the class explains."""
        if (classes := self.sample.y) is None:
            return np.zeros(len(self.columns))
        mean, std = self.moments.mean, self.moments.std
        z = np.nan_to_num(self.values - mean) / np.where(std > 0, std, 1)
        weights = (np.unique(classes)[:, None] == classes) * self.sample.weights
        return ((weights @ z) ** 2 / weights.sum(axis=1, keepdims=True)).sum(axis=0)


def _indicator_steps(sample: Any, weights: Array, moments: Moments) -> Array:
    """The step of each column that mostly sits at one end, as an indicator does; else NaN.

    Such a column is penalised as an indicator. One with the step s, whose mean lies m from that
    end, has the variance m (s - m), so s = variance / m + m.
    """
    (low, high), mean, std = Extremes.of(sample).values, moments.mean, moments.std
    end = np.where(mean - low < high - mean, low, high)
    if is_sparse(sample):
        present, cells = weights.sum(), sample.tocoo()
        stored = weights[cells.row]
        at_end = np.bincount(cells.col, stored * (cells.data == end[cells.col]), len(end))
        at_end = at_end + (end == 0) * (present - np.bincount(cells.col, stored, len(end)))
    else:
        present, at_end = weights @ ~np.isnan(sample), weights @ (sample == end)
    with np.errstate(all="ignore"):
        distance = np.maximum(np.abs(mean - end), std / np.sqrt(moments.weight))
        steps = std * (std / distance) + distance
    return np.where((at_end >= present / 2) & (std > 0), steps, np.nan)


def _measure_and_sample(
    names: list[Any], draw: Callable[[Batch], Batch], part: Batch
) -> tuple[Any, list[Batch]]:
    return _sum_over_blocks(partial(_measure, names), part), [draw(part)]


def _sum_over_blocks(function: Callable[[Batch], Any], part: Batch) -> Any:
    return InMemory(Batch(part.x.numbers, None, part.weights, part.first_row)).sum(function)


def _measure(names: list[Any], block: Batch) -> tuple[Moments, Extremes, float, Any, Any]:
    """Also the weight of the rows, that of each column's missing cells, and their number."""
    x, weights = block.x, block.weights
    moments, total = matrix(x).moments(weights), weights.sum()
    extremes = Extremes.of(x if weights.all() else x[weights > 0])
    is_finite = np.isfinite(moments.squares + moments.mean).all()
    if is_finite and weights.all() and (moments.weight == total).all():
        return moments, extremes, total, 0.0, 0
    refuse_infinity(x, block.first_row, names)
    if is_sparse(x):
        return moments, extremes, total, 0.0, 0
    return moments, extremes, total, weights @ np.isnan(x), np.count_nonzero(np.isnan(x))


def _clipped_moments(
    chosen: Array, bounds: Array, fences: Array, block: Batch
) -> tuple[Moments, Array]:
    x, weights = matrix(block.x).columns(chosen), block.weights
    excess = x - clipped(x, fences)  # unlike a comparison, this keeps a sparse matrix sparse
    beyond = np.array([weights @ (excess < 0), weights @ (excess > 0)])
    return matrix(clipped(x, bounds)).moments(weights), beyond
