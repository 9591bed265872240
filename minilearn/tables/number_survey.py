"""The terms of the number columns: their lines, curves, gaps and far values."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.checks import Array, listing
from minilearn.data.budgets import DENSE_PARAMETERS
from minilearn.data.matrix import is_sparse, matrix
from minilearn.data.moments import Moments
from minilearn.data.rows import Batch, Rows, sum_blocks
from minilearn.tables.columns import flags
from minilearn.tables.columns.outliers import INFLATION, fences_of
from minilearn.tables.columns.readings import Reading
from minilearn.tables.encoding import count_gaps
from minilearn.tables.terms import Category, Curve, Indicator, Term
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells
from minilearn.tables.terms.indicator import FAR_ABOVE, FAR_BELOW, MISSING
from minilearn.tables.terms.numbers import Numbers, clipped

KEY = "an identifier, by its name and values; rename it to use it"
RAMPS, FEWEST_RAMPS = 20, 4
FAR_OFF = 30  # standard deviations from 0, beyond which a column is centred to keep its digits


class Sample(NamedTuple):
    cells: Cells
    weights: Array
    classes: Array | None


class NumberSurvey:
    """One pass over the rows, and one more if any column is clipped."""

    def __init__(
        self,
        rows: Rows,
        sample: Sample,
        columns: list[int],
        readings: dict[int, Reading],
        names: list[Any],
        by_name: bool,
        reasons: dict[int, str],
    ) -> None:
        self.rows, self.sample, self.columns, self.readings = rows, sample, columns, readings
        self.names, self.by_name, self.reasons = [names[i] for i in columns], by_name, reasons
        self.values, self.flags = sample.cells.numbers, dict[int, str]()
        self.moments, self.total, gaps = rows.reduce(partial(_measure, self.names))
        if len(huge := np.flatnonzero(~np.isfinite(self.moments.squares))):
            shown = listing(self.names[j] for j in huge)
            raise ValueError(f"The numbers in {shown} are too large to square. Use a larger unit.")
        self.has_gaps = bool(gaps.any())
        is_partial = (gaps > 0) & (self.moments.weight > 0)
        self.gap_share = np.maximum(1 - self.moments.weight / self.total, 0) * is_partial
        self.gap_share[self.gap_share < np.finfo(float).resolution * len(sample.weights)] = 0
        self.bounds = np.full((2, len(columns)), np.inf) * [[-1], [1]]

    def learn(self, settings: Any, categories: dict[int, Category]) -> tuple[Numbers, list[Term]]:
        is_useful = self._useful()
        far = self._pull_in_far_values(is_useful, settings)
        curves = self._curves(is_useful, categories) if settings.curves else []
        gaps = []
        for j in np.flatnonzero(self.gap_share * is_useful).tolist():
            gaps.append(Indicator(self.columns[j], MISSING, self.gap_share[j]))
            self._note(j, f"{self.gap_share[j]:.1%} gaps get the mean and an indicator")
        return self._lines(is_useful, settings.standardize), [*curves, *gaps, *far]

    def _note(self, j: int, reason: str) -> None:
        i = self.columns[j]
        self.reasons[i] = f"{self.reasons[i]}; {reason}" if i in self.reasons else reason

    def _flag(self, j: int, flag: str) -> None:
        i = self.columns[j]
        self.flags[i] = f"{self.flags[i]}; {flag}" if i in self.flags else flag

    def _useful(self) -> Array:
        """Which columns are neither constant nor identifiers. Suspect ones are flagged."""
        is_useful, classes = (self.moments.std > 0) | (self.gap_share > 0), self.sample.classes
        for j in np.flatnonzero(~is_useful).tolist():
            self.reasons[self.columns[j]] = "constant" if self.moments.weight[j] else "empty"
        if is_sparse(self.values):
            return is_useful
        columns = np.ascontiguousarray(self.values.T)
        for j in np.flatnonzero(flags.count_rows(columns, self.names)).tolist():
            self._flag(j, flags.ROW_NUMBERS)
            if flags.is_named_like_a_key(self.names[j]):
                is_useful[j], self.reasons[self.columns[j]] = False, KEY
        if classes is not None:
            for j in np.flatnonzero(flags.give_label_away(columns, classes)).tolist():
                self._flag(j, flags.LEAK)
        return is_useful

    def _pull_in_far_values(self, is_useful: Array, settings: Any) -> list[Indicator]:
        """Clip them to the range of the usual ones. If they recur, they also get an indicator."""
        fences, usual = fences_of(self.values)
        in_sample = matrix(clipped(self.values, usual)).moments(self.sample.weights).std
        is_suspect = is_useful & np.isfinite(usual[0]) & (in_sample > 0)
        suspects = np.flatnonzero(is_suspect & (self.moments.std > INFLATION * in_sample))
        if not len(suspects):
            return []
        pulled, beyond = self.rows.reduce(partial(_measure_clipped, suspects, usual, fences))
        is_far = (self.moments.std[suspects] > INFLATION * pulled.std) & beyond.any(axis=0)
        indicators = []
        for j, weights in zip(suspects[is_far].tolist(), beyond.T[is_far]):
            self._flag(j, flags.OUTLIERS)
            if not settings.clips:
                continue
            self._note(
                j, f"{weights.sum() / self.total:.2%} far values are clipped to the usual range"
            )
            for case, weight, fence in zip((FAR_BELOW, FAR_ABOVE), weights, fences[:, j]):
                if weight >= max(2, settings.min_count):
                    indicators.append(Indicator(self.columns[j], case, weight / self.total, fence))
        if settings.clips:
            self._clip(suspects[is_far], usual, pulled, is_far)
        return indicators

    def _clip(
        self, places: Array, bounds: Array, moments: Moments, chosen: Any = slice(None)
    ) -> None:
        self.bounds[:, places] = bounds[:, places]
        self.moments.mean[places], self.moments.squares[places] = (
            moments.mean[chosen],
            moments.squares[chosen],
        )
        self.values = clipped(self.values, self.bounds)

    def _curves(self, is_useful: Array, categories: dict[int, Category]) -> list[Curve]:
        """One for each column with three values or more, as far as the Hessian has room."""
        sizes = np.array([len(np.unique(x[~np.isnan(x)])) - 1 for x in self.values.T], int)
        places, classes = np.flatnonzero(is_useful & (sizes > 1)), self.sample.classes
        outputs = 1 if classes is None or classes.max(initial=0) < 2 else int(classes.max()) + 1
        levels = sum(len(c.means) for c in categories.values() if not c.prior().has_own_strength)
        room = (
            DENSE_PARAMETERS // outputs
            - 1
            - levels
            - is_useful.sum()
            - np.count_nonzero(self.gap_share)
        )
        fitting = (
            r for r in range(RAMPS, FEWEST_RAMPS, -1) if np.minimum(sizes[places], r).sum() <= room
        )
        ramps = next(fitting, FEWEST_RAMPS)
        if np.minimum(sizes[places], ramps).sum() > room:
            ranked = places[np.argsort(-self._association(places), kind="stable")]
            has_room = np.cumsum(np.minimum(sizes[ranked], ramps)) <= room
            places = np.sort(ranked[has_room])
            for j in ranked[~has_room].tolist():
                self._note(j, "a straight line, since there is no room for more curves")
        if not len(places):
            return []
        ranges = _ranges(self.values, self.moments)  # beyond them a curve is flat, line and all
        self._clip(
            places, ranges, self.rows.reduce(partial(_measure_clipped, places, ranges, ranges))[0]
        )
        weights, mean = self.sample.weights, self.moments.mean
        return [
            Curve.learn(self.columns[j], self.values[:, j], weights, mean[j], ramps) for j in places
        ]

    def _association(self, places: Array) -> Array:
        """The share of each column's variance that lies between the classes."""
        if (classes := self.sample.classes) is None:
            return np.zeros(len(places))
        z = np.nan_to_num(
            (self.values[:, places] - self.moments.mean[places]) / self.moments.std[places]
        )
        weights = (np.unique(classes)[:, None] == classes) * self.sample.weights
        return ((weights @ z) ** 2 / weights.sum(axis=1, keepdims=True)).sum(axis=0)

    def _lines(self, is_useful: Array, standardize: bool) -> Numbers:
        # An array keeps even its useless columns, so that each coefficient stays at its place.
        kept = np.flatnonzero(is_useful | (not self.by_name))
        mean, std = self.moments.mean * is_useful, self.moments.std * is_useful
        is_centred = (standardize | (np.abs(mean) > FAR_OFF * std)) & (not is_sparse(self.values))
        factor = 1 / np.where(std > 0, std, 1) if standardize else np.ones(len(std))
        factor[(std == 0) & (self.moments.mean != 0)] = 0
        ranges = _ranges(self.values, self.moments)
        return Numbers(
            columns=np.array(self.columns, int)[kept],
            readings={
                j: self.readings[old] for j, old in enumerate(kept.tolist()) if old in self.readings
            },
            mean=mean[kept],
            std=std[kept],
            scale=(self._scales(ranges) * is_useful)[kept],
            bounds=self.bounds[:, kept],
            ranges=ranges[:, kept],
            shift=(mean * is_centred)[kept],
            factor=factor[kept],
        )

    def _scales(self, ranges: Array) -> Array:
        """The standard deviation; but a column that mostly sits at one end is like an indicator.

        One with a step s, whose mean lies m from that end, has the variance m (s - m).
        """
        mean, std, weights = self.moments.mean, self.moments.std, self.sample.weights
        if is_sparse(self.values):
            end = np.zeros(len(mean))
            elsewhere, present = weights @ (self.values != 0), weights.sum()
            is_at_end = ((ranges[0] >= 0) | (ranges[1] <= 0)) | (elsewhere == 0)
        else:
            low, high = (
                np.fmin.reduce(self.values, initial=np.inf),
                np.fmax.reduce(self.values, initial=-np.inf),
            )
            end, is_at_end = np.where(mean - low < high - mean, low, high), np.isfinite(low)
            present = weights @ ~np.isnan(self.values)
            elsewhere = present - weights @ (self.values == end)
        distance = np.maximum(np.abs(mean - np.where(is_at_end, end, 0)), std / np.sqrt(self.total))
        with np.errstate(all="ignore"):
            steps = std * (std / distance) + distance
        is_indicator = is_at_end & (elsewhere <= present / 2) & (std > 0)
        return np.where(is_indicator, INDICATOR_SCALE * steps, std * np.sqrt(1 - self.gap_share))


def _ranges(values: Any, moments: Moments) -> Array:
    """The least and the greatest value of each column in the sample, if it has two."""
    seen = np.full((2, values.shape[1]), np.nan)
    if values.shape[0] and is_sparse(values):
        seen = np.array([end.toarray().ravel() for end in (values.min(axis=0), values.max(axis=0))])
    elif values.shape[0]:
        seen = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    return np.where(
        seen[0] < seen[1], seen, [moments.mean - moments.std, moments.mean + moments.std]
    )


def _sum_over_numbers(function: Any, batch: Batch) -> Any:
    return sum_blocks(
        function, None, 1, 1, Batch(batch.x.numbers, None, batch.weights, batch.first_row)
    )


def _measure(names: list[Any], batch: Batch) -> tuple[Moments, float, Array]:
    """The moments of the number columns, the weight of the rows, and each column's gaps."""

    def of_block(block: Batch) -> tuple[Moments, float, Array]:
        moments, total = matrix(block.x).moments(block.weights), block.weights.sum()
        is_clean = np.isfinite(moments.squares + moments.mean).all() and block.weights.all()
        if is_clean and (moments.weight == total).all():
            return moments, total, np.zeros(len(names), int)
        return moments, total, count_gaps(block.x, block.first_row, names)

    return _sum_over_numbers(of_block, batch)


def _measure_clipped(
    places: Array, bounds: Array, fences: Array, batch: Batch
) -> tuple[Moments, Array]:
    """The moments of some columns within their bounds, and their weight beyond each fence."""
    low, high = fences[:, places]

    def of_block(block: Batch) -> tuple[Moments, Array]:
        x, weights = matrix(block.x).columns(places), block.weights
        # What clipping at the fences moves, which keeps a sparse matrix sparse.
        moved = x - clipped(x, np.array([low, high]))
        beyond = np.array([weights @ (moved < 0), weights @ (moved > 0)])
        return matrix(clipped(x, bounds[:, places])).moments(weights), beyond

    return _sum_over_numbers(of_block, batch)
