"""Hold each source of a gradient to finite differences, and give a verdict on each parameter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from tqdm import tqdm

from minilearn.engine.checks import Array, listing
from minilearn.engine.inputs import as_numbers
from minilearn.gradcheck import differences, report
from minilearn.gradcheck.adapters import AUTOGRAD, DIFFERENCES, RTOL, FunctionUnderTest
from minilearn.gradcheck.differences import Probe, nudge, random_direction
from minilearn.gradcheck.report import Row

# Verdicts.
PRECISE = 10  # in rtols; a parameter that is measured less precisely is checked nearby too
COARSEST = 0.03  # a measurement that would miss a mistake of this relative size cannot pass
NEGLIGIBLE = 1e-3  # relative to the largest gradient; a smaller one may pass as zero
LARGEST_TERMS = 20  # how many times larger than an entry the terms of its sum are taken to be
FLOAT32_RTOL = 3e-5  # what a gradient in float32 loses in a long sum
CANCELLATION = 1e-12  # what 1 - tanh(z)² and the like lose, relative to an unsaturated gradient
VANISHED = 1e-7  # in a log loss much smaller than this, p - y keeps fewer digits than RTOL needs

# Cost. Parameters and entries are measured one by one up to these counts, and else in groups.
MOST_PARAMETERS, MOST_ENTRIES = 16, 64
DECADES = 10  # entries that are more powers of ten than this below the largest form one group
PATIENCE = 1  # seconds at one point before a progress bar appears


def compare(tested: FunctionUnderTest, largest: float = 0.0) -> list[Row]:
    """A row for each parameter. A failure at any of the points that are compared counts.

    `largest` is the size of a gradient that was measured before, beside which these may be zero.
    """
    here = Comparison(tested, tested.point)
    if here.is_perfect_fit():
        rows = compare(replace(tested, arrays=tested.named(tested.point / 2)), largest)
        return [replace(row, moved=row.moved or report.HALVED) for row in rows]
    rows = here.rows()
    kinks = {row.name for row in rows if row.kink}
    if kinks:
        # Any slope at a kink is a convention, and a sum of conventions need not even lie between
        # the slopes on the two sides. So the gradient at the kink itself need only be finite.
        rows = [row if row.malformed else Row(row.name, row.shape) for row in rows]
    if kinks or (any(row.is_rough for row in rows) and here.sizes.any()):
        for side in here.sides[: 2 if kinks else 1]:
            rows = list(map(_more_telling, rows, side.rows(report.NEARBY)))
    # Saturated units hide a skipped row, and a bias of 0 or a gain of 1 hides its omission.
    # Near the origin they do not. Other mistakes hide there, so that point can only refute.
    if all(row.verdict != "FAILED" for row in rows):
        for point in _comparisons(tested, tested.near_origin):
            others = point.rows(report.SHRUNK)
            if not any(other.kink for other in others):
                rows = [b if b.verdict == "FAILED" else a for a, b in zip(rows, others)]
    largest = max([largest, *(row.size for row in rows if row.verdict == "ok")])
    for row in rows:
        row.kink = row.name in kinks
        if row.verdict == "unclear" and row.bound < NEGLIGIBLE * largest:
            row.verdict = "zero"
    return rows


def _comparisons(tested: FunctionUnderTest, *points: Array) -> list[Comparison]:
    """A comparison at each of the points that is inside the function's domain."""
    return [Comparison(tested, x) for x in points if np.isfinite(tested.value_or_nan(x))]


def _more_telling(*rows: Row) -> Row:
    """A failure before a pass, and a row that was measured before one that was not."""
    order = "FAILED", "ok", "unclear"
    return min(rows, key=lambda row: (order.index(row.verdict), row.bound == math.inf))


class Comparison:
    """The sources and finite differences at one point. Noise is measured only when it matters."""

    def __init__(self, tested: FunctionUnderTest, x: Array) -> None:
        self.tested, self.x, self.centre = tested, x, tested.value_or_nan(x)
        indices = tested.named(np.arange(x.size))
        self.indices = {name: array.ravel() for name, array in indices.items() if array.size}
        self.defects: dict[tuple[str, str], str] = {}  # why a source is unusable for a parameter
        self.returned_shapes: dict[str, tuple[int, ...]] = {}  # where they are not the parameter's
        self.is_float32 = False  # whether a source returns that type
        self.gradients = {source: self._read(source) for source in tested.sources}
        self.stacked = np.array(list(self.gradients.values()))
        self.sizes = np.nan_to_num(np.abs(self.stacked)).max(axis=0)

    def _read(self, source: str) -> Array:
        """The source's flat gradient, with NaN for the parameters in which it has a defect."""
        gradient, arrays = self.x * np.nan, self.tested.arrays
        try:
            given = self.tested.sources[source](self.x)
        except Exception as error:
            is_finding = source == AUTOGRAD and isinstance(error, ValueError)  # such as a NaN
            if not is_finding and source != self.tested.unchecked:
                raise
            defect = f"raised {type(error).__name__}: {str(error).rstrip('.')}"
            self.defects |= {(source, name): defect for name in arrays}
            return gradient
        for name, indices in self.indices.items():
            if given.get(name) is None:
                self.defects[source, name] = f"has no gradient by this name, among {listing(given)}"
                continue
            array = as_numbers(given[name], f"The gradient of {name}")
            if defect := report.defect(array, name, arrays):
                self.defects[source, name] = defect
                continue
            gradient[indices] = array.ravel()
            self.is_float32 |= array.dtype == np.float32
            if array.shape not in ((), arrays[name].shape):
                self.returned_shapes[name] = array.shape
        return gradient

    def is_perfect_fit(self) -> bool:
        """Whether the value and every gradient have vanished, beside the value at the origin.

        That is so for a classifier that separates its rows, where `p - y` has no digits left.
        """
        size = np.abs(self.stacked * self.x).max(initial=abs(self.centre))
        at_origin = abs(self.tested.value_or_nan(0 * self.x))
        return size < VANISHED * min(1, at_origin) and math.isfinite(at_origin)

    @cached_property
    def sides(self) -> list[Comparison]:
        return _comparisons(self.tested, self.x + nudge(self.x), self.x - nudge(self.x))

    @cached_property
    def noise(self) -> float:
        move = nudge(self.tested.point)
        return differences.rounding_noise(lambda t: self.tested.value_or_nan(self.x + t * move))

    @cached_property
    def slack(self) -> Array:
        """How far rounding, even to float32, may move each entry of a right gradient.

        An entry may be a small difference of large terms, as at a minimum. The size of the terms
        is judged from how the entry changes with the point, and from the entries beside it.
        """
        changes = [np.abs(side.sizes - self.sizes) for side in self.sides]
        scale = self.sizes + LARGEST_TERMS * np.max([0 * self.x, *changes], axis=0)
        for indices in self.indices.values():
            scale[indices] = np.minimum(scale[indices].max(), LARGEST_TERMS * scale[indices])
        return scale * (FLOAT32_RTOL if self.is_float32 else min(self.tested.rtol, RTOL))

    @cached_property
    def unsaturated(self) -> Array:
        """The size of each entry of the gradient, here or near the origin."""
        points = self, *_comparisons(self.tested, self.tested.near_origin)
        return np.max([point.sizes for point in points], axis=0)

    def probe(self, entries: Array) -> Probe:
        """The slope along one entry, or along a seeded random direction in several."""
        weights = random_direction(len(entries)) if len(entries) > 1 else np.ones(1)
        direction = np.bincount(entries, weights, self.x.size)
        claims = {source: float(weights @ g[entries]) for source, g in self.gradients.items()}
        claims = {source: claim for source, claim in claims.items() if not math.isnan(claim)}
        size, rtol = float(np.abs(self.x[entries] / weights).max()), self.tested.rtol

        def line(step: float) -> float:
            return self.tested.value_or_nan(self.x + step * direction)

        quick = differences.quick_slope(line, self.centre, max(claims.values(), default=0), size)
        probe = Probe(entries, weights, claims, quick, rtol * abs(quick))
        if probe.refuted():
            slope, error, kink = differences.slope(line, self.centre, self.noise, size)
            probe = Probe(entries, weights, claims, slope, error + rtol * abs(slope), kink)
        if probe.refuted():
            slack = np.hypot.reduce(weights * self.slack[entries], initial=0)
            probe = probe._replace(tolerance=max(probe.tolerance, float(slack)))
        return probe

    def _group_probes(self, indices: Array) -> list[Probe]:
        """A probe for each power of ten, so that no large entry hides a mistake in a small one."""
        sizes = self.sizes[indices]
        decades = np.fmin(np.floor(np.log10(sizes.max() / sizes)), DECADES)
        return [self.probe(indices[decades == decade]) for decade in np.unique(decades)]

    def _probes(self, name: str) -> list[Probe]:
        """The probes of one parameter. One of them is of a single entry: a wrong one, if any."""
        indices = self.indices[name]
        most = 1 if self.x is self.tested.near_origin else MOST_ENTRIES  # slopes cost more there
        if len(indices) <= most:
            return list(map(self.probe, indices[:, None]))
        probes = self._group_probes(indices)
        if not any(probe.refuted() for probe in probes):
            return [*probes, self.probe(indices[[self.sizes[indices].argmax()]])]
        worst = max(probes, key=_excess)
        while len(worst.entries) > 1:
            worst = max(map(self.probe, np.array_split(worst.entries, 2)), key=_excess)
        return [*probes, worst]

    def _measure(self, names: list[str]) -> Iterator[tuple[str, list[Probe]]]:
        """Many parameters are measured together, and split in halves if anything is wrong."""
        if len(names) <= MOST_PARAMETERS:
            yield from zip(names, map(self._probes, names))
            return
        probes = self._group_probes(np.concatenate([self.indices[name] for name in names]))
        if self.defects or any(probe.refuted() for probe in probes):
            yield from self._measure(names[: len(names) // 2])
            yield from self._measure(names[len(names) // 2 :])
        else:
            yield from ((name, probes) for name in names)

    def rows(self, remark: str = "") -> list[Row]:
        names = list(self.indices)
        bar = tqdm(self._measure(names), "Checking", len(names), leave=False, delay=PATIENCE)
        return [replace(self._row(name, probes), moved=remark) for name, probes in bar]

    def _row(self, name: str, probes: list[Probe]) -> Row:
        """The verdict on one parameter. Finite differences decide which source is wrong."""
        usable = [source for source in self.gradients if (source, name) not in self.defects]
        refuted = {source for probe in probes for source in probe.refuted()}
        wrong = [source for source in self.gradients if source in refuted or source not in usable]
        row = Row(name, self.tested.arrays[name].shape, self.returned_shapes.get(name))
        row.failing = [source for source in wrong if source != self.tested.unchecked]
        row.malformed = any(source not in usable for source in row.failing)
        row.kink = any(probe.kink for probe in probes)
        precision = math.inf
        if shown := [source for source in row.failing if source in usable] or usable:
            precision = self._fill_in(row, probes, shown[-1])
        row.is_rough = precision > PRECISE * self.tested.rtol

        findings = [f"{source} {self._mistake(name, source, probes)}." for source in wrong]
        differ = len(usable) == 2 and self._differ(self.indices[name])
        if wrong and not row.failing:
            findings.append("It is only shown: the reference is what was checked.")
        if row.failing:
            row.verdict = "FAILED"
            if len(self.gradients) == 2 and len(wrong) == 1:
                row.odd = wrong[0]
            elif len(usable) == 2 and not differ:
                row.odd = DIFFERENCES
                findings.append("The two agree, so they share a mistake, or the value has one.")
        elif differ and not wrong:  # one of the two is wrong, so the check must not pass
            row.verdict = "FAILED"
            findings.append("autograd and reference differ by less than finite differences see.")
        elif precision < max(COARSEST, 2 * self.tested.rtol):
            row.verdict = "ok"
        row.finding = " ".join(findings)
        return row

    def _fill_in(self, row: Row, probes: list[Probe], source: str) -> float:
        """Record the source's worst single entry. Returns the least relative error that shows."""
        indices, resolution = self.indices[row.name], np.full(self.x.size, np.inf)
        if singles := [p for p in probes if len(p.entries) == 1 and p.entries[0] in indices]:
            worst = max(singles, key=lambda probe: probe.excess(probe.claims[source]))
            row.entry = tuple(map(int, np.unravel_index(worst.entries[0] - indices[0], row.shape)))
            row.values = worst.claims | {DIFFERENCES: float(worst.slope)}
            unit = abs(worst.slope or worst.claims[source] or 1)
            row.relative_error = float(abs(worst.claims[source] - worst.slope) / unit)
            row.tolerance = float(worst.tolerance / unit)
        for probe in probes:  # the smallest mistake that would have been found in each entry
            np.fmin.at(resolution, probe.entries, probe.tolerance / np.abs(probe.weights))
        sizes, resolution = np.abs(self.gradients[source][indices]), resolution[indices]
        row.size, row.bound = sizes.max(), (sizes + resolution).max()
        precisions = np.where(sizes > 0, resolution / sizes, np.inf)
        return min(precisions[sizes.argmax()], np.sort(precisions)[(len(sizes) - 1) // 2])

    def _differ(self, indices: Array) -> bool:
        """Whether the two sources differ in any of these entries by more than rounding explains."""
        difference = np.ptp(self.stacked[:, indices], axis=0)
        is_large = difference > self.tested.rtol * self.sizes[indices]
        if not is_large.any():
            return False
        rounding = self.slack[indices] + CANCELLATION * self.unsaturated[indices].max()
        return any(is_large & (difference > rounding))

    def _mistake(self, name: str, source: str, probes: list[Probe]) -> str:
        if (source, name) in self.defects:
            return self.defects[source, name]
        for beside in _comparisons(self.tested, self.x + RTOL * nudge(self.x)):
            if all(probe.excess(probe.along(beside.gradients[source])) <= 1 for probe in probes):
                return "is wrong only exactly here: look for a tie in where, maximum, abs or sign"
        return report.diagnose(self.tested, name, probes, self.gradients[source], self.x)


def _excess(probe: Probe) -> float:
    """How far the furthest source is from the measurement, in tolerances."""
    return max(map(probe.excess, probe.claims.values()), default=0)
