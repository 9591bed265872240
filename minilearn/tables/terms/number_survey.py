"""The terms of the number columns: their lines, curves, gaps and far values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.checks import Array, listing
from minilearn.engine.matrix import is_sparse, matrix
from minilearn.engine.moments import Moments
from minilearn.engine.rows import Batch, Rows, sum_blocks
from minilearn.tables.reading import flags
from minilearn.tables.reading.outliers import INFLATION, fences_of
from minilearn.tables.reading.readings import Reading
from minilearn.tables.reading.scales import indicator_steps, ranges_of
from minilearn.tables.terms import Curve, Indicator
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells
from minilearn.tables.terms.encoding import count_gaps
from minilearn.tables.terms.indicator import FAR_ABOVE, FAR_BELOW, MISSING
from minilearn.tables.terms.numbers import Numbers, clipped

KEY = "an identifier, by its name and values; rename it to use it"
RAMPS, FEWEST_RAMPS = 20, 4
ROUNDING = 1e-12  # of a sum of weights
FAR_OFF = 30  # standard deviations from 0, beyond which a column is centred to keep its digits


class Sample(NamedTuple):
    cells: Cells
    weights: Array
    classes: Array | None

    @staticmethod
    def stack(parts: list[Sample]) -> Sample:
        cells, weights, classes = zip(*parts)
        joined = None if classes[0] is None else np.concatenate(classes)
        return Sample(Cells.stack(cells), np.concatenate(weights), joined)


Draw = Callable[[Batch], Sample]  # a part's share of the sample


class NumberSurvey:
    """One pass over the rows, and one more each time that columns are clipped.

    `reasons` and `flags` are by input column. All else is by the place among the numbers.
    """

    def __init__(
        self, rows: Rows, names: dict[int, Any], reasons: dict[int, str], draw: Draw
    ) -> None:
        self.rows, self.columns, self.names = rows, list(names), list(names.values())
        self.reasons, self.flags = reasons, dict[int, str]()
        self.moments, self.total, gaps, parts = rows.reduce(partial(_first_pass, self.names, draw))
        self.sample = Sample.stack(parts)
        if len(huge := np.flatnonzero(~np.isfinite(self.moments.squares))):
            shown = listing(self.names[j] for j in huge)
            raise ValueError(f"The numbers in {shown} are too large to square. Use a larger unit.")
        self.has_gaps, shares = bool(gaps.any()), 1 - self.moments.weight / self.total
        # Gaps in rows without weight leave only rounding, and an empty column has no use for any.
        self.gap_share = shares * ((gaps > 0) & (shares > ROUNDING) & (shares < 1))
        self.is_useful = (self.moments.std > 0) | (self.gap_share > 0)
        for j in np.flatnonzero(~self.is_useful).tolist():
            reasons[self.columns[j]] = "constant" if self.moments.weight[j] else "empty"
        self.bounds = np.full((2, len(names)), np.inf) * [[-1], [1]]

    def _sum(self, function: Any) -> Any:
        return self.rows.reduce(partial(_sum_over_numbers, function))

    def _note(self, notes: dict[int, str], j: int, note: str) -> None:
        i = self.columns[j]
        notes[i] = f"{notes[i]}; {note}" if i in notes else note

    def _values(self) -> Any:
        values = self.sample.cells.numbers
        return clipped(values, self.bounds) if np.isfinite(self.bounds).any() else values

    def _clip(self, places: Array, bounds: Array, moments: Moments, chosen: Any = ...) -> None:
        self.bounds[:, places] = bounds[:, places]
        self.moments.mean[places] = moments.mean[chosen]
        self.moments.squares[places] = moments.squares[chosen]

    def flag_suspects(self) -> None:
        """Row numbers, of which those named as keys are left out, and copies of the label."""
        if is_sparse(self.sample.cells.numbers):
            return
        columns = np.ascontiguousarray(self.sample.cells.numbers.T)
        for j in np.flatnonzero(flags.count_rows(columns, self.names)).tolist():
            self._note(self.flags, j, flags.ROW_NUMBERS)
            if flags.is_named_like_a_key(self.names[j]):
                self.is_useful[j], self.reasons[self.columns[j]] = False, KEY
        if self.sample.classes is not None:
            for j in np.flatnonzero(flags.give_label_away(columns, self.sample.classes)).tolist():
                self._note(self.flags, j, flags.LEAK)

    def far_values(self, clips: bool, min_count: float) -> list[Indicator]:
        """Clip them to the range of the usual ones. If they recur, they also get an indicator."""
        fences, usual = fences_of(self.sample.cells.numbers)
        std = matrix(clipped(self.sample.cells.numbers, usual)).moments(self.sample.weights).std
        is_judged = self.is_useful & np.isfinite(usual[0]) & (std > 0)
        if not len(suspects := np.flatnonzero(is_judged & (self.moments.std > INFLATION * std))):
            return []
        pulled, beyond = self._sum(partial(_measure_clipped, suspects, usual, fences))
        is_far = (self.moments.std[suspects] > INFLATION * pulled.std) & beyond.any(axis=0)
        for j in suspects[is_far].tolist():
            self._note(self.flags, j, flags.OUTLIERS)
        if not clips:
            return []
        self._clip(suspects[is_far], usual, pulled, is_far)
        indicators = []
        for j, weights in zip(suspects[is_far].tolist(), beyond.T[is_far]):
            share = weights.sum() / self.total
            self._note(self.reasons, j, f"{100 * share:.3g}% far values are clipped")
            for case, weight, fence in zip((FAR_BELOW, FAR_ABOVE), weights, fences[:, j]):
                if weight >= max(2, min_count):
                    indicators.append(Indicator(self.columns[j], case, weight / self.total, fence))
                    self._note(self.reasons, j, f"those {case} get an indicator")
        return indicators

    def gaps(self) -> list[Indicator]:
        places = np.flatnonzero(self.gap_share * self.is_useful).tolist()
        for j in places:
            note = f"{100 * self.gap_share[j]:.3g}% gaps get the mean and an indicator"
            self._note(self.reasons, j, note)
        return [Indicator(self.columns[j], MISSING, self.gap_share[j]) for j in places]

    def curves(self, columns: list[int], room: int) -> list[Curve]:
        """One for each column with three values or more, as far as there is room for its terms."""
        values = self._values()
        steps = np.array([len(np.unique(x[~np.isnan(x)])) - 1 for x in values.T], int)
        places = np.flatnonzero(self.is_useful & (steps > 1) & np.isin(self.columns, columns))
        room, ramps = room - 1 - self.is_useful.sum() - np.count_nonzero(self.gap_share), RAMPS
        while ramps > FEWEST_RAMPS and np.minimum(steps[places], ramps).sum() > room:
            ramps -= 1
        ranked = places[np.argsort(-self._association(values)[places], kind="stable")]
        has_room = np.cumsum(np.minimum(steps[ranked], ramps)) <= room
        for j in ranked[~has_room].tolist():
            self._note(self.reasons, j, "a straight line, since there is no room for more curves")
        if not len(places := np.sort(ranked[has_room])):
            return []
        ranges = ranges_of(values, self.moments)  # beyond them a curve is flat, line and all
        self._clip(places, ranges, self._sum(partial(_measure_clipped, places, ranges, ranges))[0])
        weights, mean = self.sample.weights, self.moments.mean
        return [Curve.learn(self.columns[j], values[:, j], weights, mean[j], ramps) for j in places]

    def _association(self, values: Array) -> Array:
        """The share of each column's variance that lies between the classes."""
        if self.sample.classes is None:
            return np.zeros(len(self.columns))
        mean, std = self.moments.mean, self.moments.std
        z = np.nan_to_num(values - mean) / np.where(std > 0, std, 1)
        classes = self.sample.classes
        weights = (np.unique(classes)[:, None] == classes) * self.sample.weights
        return ((weights @ z) ** 2 / weights.sum(axis=1, keepdims=True)).sum(axis=0)

    def lines(self, readings: dict[int, Reading], standardize: bool, keeps_all: bool) -> Numbers:
        values, is_useful = self._values(), self.is_useful
        kept = np.flatnonzero(is_useful | keeps_all)
        mean, std = self.moments.mean * is_useful, self.moments.std * is_useful
        is_centred = (standardize | (np.abs(mean) > FAR_OFF * std)) & (not is_sparse(values))
        factor = 1 / np.where(std > 0, std, 1) if standardize else np.ones(len(std))
        factor[(std == 0) & (self.moments.mean != 0)] = 0
        steps = indicator_steps(values, self.sample.weights, self.moments)
        scale = np.where(steps > 0, INDICATOR_SCALE * steps, std * np.sqrt(1 - self.gap_share))
        return Numbers(
            columns=np.array(self.columns, int)[kept],
            readings={j: readings[old] for j, old in enumerate(kept.tolist()) if old in readings},
            mean=mean[kept],
            std=std[kept],
            scale=(scale * is_useful)[kept],
            bounds=self.bounds[:, kept],
            ranges=ranges_of(values, self.moments)[:, kept],
            shift=(mean * is_centred)[kept],
            factor=factor[kept],
        )


def _first_pass(names: list[Any], draw: Draw, batch: Batch) -> tuple[Any, ...]:
    return *_sum_over_numbers(partial(_measure, names), batch), [draw(batch)]


def _sum_over_numbers(function: Any, batch: Batch) -> Any:
    numbers = Batch(batch.x.numbers, None, batch.weights, batch.first_row)
    return sum_blocks(function, None, 1, 1, numbers)


def _measure(names: list[Any], block: Batch) -> tuple[Moments, float, Array]:
    """The moments of the number columns, the weight of the rows, and each column's gaps."""
    moments, total = matrix(block.x).moments(block.weights), block.weights.sum()
    is_clean = np.isfinite(moments.squares + moments.mean).all() and block.weights.all()
    if is_clean and (moments.weight == total).all():
        return moments, total, np.zeros(len(names), int)
    return moments, total, count_gaps(block.x, block.first_row, names)


def _measure_clipped(
    places: Array, bounds: Array, fences: Array, block: Batch
) -> tuple[Moments, Array]:
    """The moments of some columns within their bounds, and their weight beyond each fence."""
    x, weights = matrix(block.x).columns(places), block.weights
    moved = x - clipped(x, fences[:, places])  # unlike a comparison, this stays sparse
    beyond = np.array([weights @ (moved < 0), weights @ (moved > 0)])
    return matrix(clipped(x, bounds[:, places])).moments(weights), beyond
