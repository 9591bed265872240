"""Hold each source of a gradient to finite differences, and give a verdict on each parameter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from minilearn.engine.checks import Array, listing
from minilearn.engine.inputs import as_numbers
from minilearn.gradcheck import differences, report
from minilearn.gradcheck.differences import NOISE_MOVE, SMALL_MOVE, Probe, jitter, or_nan
from minilearn.gradcheck.report import Row

AUTOGRAD, REFERENCE, DIFFERENCES = "autograd", "reference", "finite differences"

# Verdicts.
RTOL = 1e-6  # the default for the relative difference that is tolerated
PRECISE = 10  # in rtols; a parameter that is measured less precisely is checked nearby too
COARSEST = 0.03  # a measurement that would miss a mistake of this relative size cannot pass
NEGLIGIBLE = 1e-3  # relative to the largest gradient; a smaller one may pass as zero
NOISE_MARGIN = 10  # the safety factor on a gradient's measured noise
CANCELLATION = 1e-12  # what 1 - tanh(z)² and the like lose, relative to an unsaturated gradient
VANISHED = 1e-7  # in a log loss much smaller than this, p - y keeps fewer digits than RTOL needs
SHRINK = 1e-3, 1e-6, 1e-9  # factors on the parameters, to reach a point where nothing saturates
ALIKE = 0.1  # the first factor is used whose value is within this fraction of the origin's
TIE_BREAK = 1e-9, 1e-9  # a move for `jitter` that breaks a tie and changes nothing else

# Cost. Parameters and entries are measured one by one up to these counts, and else in groups.
MOST_PARAMETERS, MOST_ENTRIES, MOST_ENTRIES_IF_WRONG = 16, 16, 64
DECADES = 10  # entries that are more powers of ten than this below the largest form one group
PATIENCE = 3  # seconds before a progress bar appears


@dataclass
class FunctionUnderTest:
    """A function of one flat vector, which holds the named parameters end to end."""

    shapes: dict[str, tuple[int, ...]]
    point: Array
    # `value(vector, watch)` applies `watch` to the arrays from which the user's code computes it.
    value: Callable[..., float]
    sources: dict[str, Callable[[Array], Mapping[str, Any]]] = field(default_factory=dict)
    hessian_product: Callable[[Array, Array], Array] | None = None
    unchecked: str | None = None  # a source that is shown, but cannot fail the check
    rtol: float = RTOL
    notes: list[str] = field(default_factory=list)
    # These three help to name a mistake.
    counts: dict[str, float] = field(default_factory=dict)  # what a mean may be divided by
    l2: float = 0.0
    penalty_gradient: Callable[[Array], Array] = np.zeros_like

    def named(self, vector: Array) -> dict[str, Array]:
        """Views of the vector, one for each parameter."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        pieces = zip(self.shapes.items(), np.split(vector, ends[:-1]))
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}


def flatten(arrays: Any) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=float)


def shrunk(tested: FunctionUnderTest) -> Array:
    """A point with no entry of exactly 0, so near the origin that the value is about the same."""
    value = or_nan(tested.value)
    origin, points = value(0 * tested.point), [factor * tested.point for factor in SHRINK]
    x = next((v for v in points if math.isclose(value(v), origin, rel_tol=ALIKE)), points[0])
    return x + jitter(x, *SMALL_MOVE)


def compare(tested: FunctionUnderTest, largest: float = 0.0) -> list[Row]:
    """A row for each parameter. A failure at any of the points that are compared counts.

    `largest` is the size of a gradient that was measured before, beside which these may be zero.
    """
    x = tested.point
    if (here := Comparison(tested, x)).is_perfect_fit():
        rows = compare(replace(tested, point=x / 2), largest)
        return [replace(row, moved=row.moved or report.HALVED) for row in rows]
    progress = tqdm(desc="Checking gradients", unit=" parameters", delay=PATIENCE, leave=False)

    def comparisons(*points: Array, coarse: bool = False) -> list[Comparison]:
        inside = [v for v in points if np.isfinite(or_nan(tested.value)(v))]
        return [Comparison(tested, v, coarse) for v in inside]

    def rows_at(point: Comparison, remark: str = "") -> list[Row]:
        progress.total, rows = progress.n + len(point.indices) * (1 if point.coarse else 2), []
        for row in point.rows(list(point.indices), unsaturated):
            rows.append(replace(row, moved=remark))
            progress.update()
        return rows

    with progress:
        near_origin = comparisons(shrunk(tested), coarse=True)
        unsaturated = np.max([point.sizes for point in [here, *near_origin]], axis=0)
        rows = rows_at(here)
        at_kink = any(row.kink for row in rows)
        is_rough = any(row.precision > PRECISE * tested.rtol for row in rows)
        if at_kink or (is_rough and here.sizes.any()):
            move = jitter(x, *SMALL_MOVE)
            sides = comparisons(x + move, x - move)[: 2 if at_kink else 1]
            nearby = [rows_at(side, report.NEARBY) for side in sides]
            rows = [_combine(at_kink, *same) for same in zip(rows, *nearby)]
        # Saturated units hide a skipped row, and a bias of 0 or a gain of 1 hides its omission.
        # Near the origin they do not. Other mistakes hide there, so that point can only refute.
        for point in near_origin if all(row.verdict != "FAILED" for row in rows) else []:
            others = rows_at(point, report.SHRUNK)
            if not any(other.kink for other in others):
                rows = [b if b.verdict == "FAILED" else a for a, b in zip(rows, others)]
    largest = max([largest, *(row.size for row in rows if row.verdict == "ok")])
    for row in rows:
        if row.verdict == "unclear" and row.bound < NEGLIGIBLE * largest:
            row.verdict = "zero"
    return rows


def _combine(at_kink: bool, here: Row, *nearby: Row) -> Row:
    """The row that tells most about a parameter, of those at the given point and near it."""
    if here.malformed:
        return here
    rows = [here, *nearby]
    if at_kink:
        # Any slope at a kink is a convention, and a sum of conventions need not even lie between
        # the slopes on the two sides. So the gradient at the kink itself need only be finite.
        rows = [*nearby, replace(here, verdict="unclear", odd=None, failing=[], finding="")]
    best = min(rows, key=lambda row: ("FAILED", "ok", "unclear").index(row.verdict))
    return replace(best, kink=here.kink)


class Gradient(NamedTuple):
    """What one source returns at one point."""

    values: Array  # flat, with NaN for the parameters that have a defect
    defects: dict[str, str]  # why a parameter's gradient cannot be used
    given: Mapping[str, Any]


def _gradient(tested: FunctionUnderTest, source: str, x: Array) -> Gradient:
    try:
        given = tested.sources[source](x)
    except Exception as error:
        is_finding = source == AUTOGRAD and isinstance(error, ValueError)  # such as a NaN
        if not is_finding and source != tested.unchecked:
            raise
        defect = f"raised {type(error).__name__}: {str(error).rstrip('.')}"
        return Gradient(x * np.nan, dict.fromkeys(tested.shapes, defect), {})
    values, defects = x * np.nan, {}
    for name, piece in tested.named(values).items():
        if given.get(name) is None:
            defects[name] = f"has no gradient under this name, among {listing(given)}"
            continue
        array = as_numbers(given[name], f"The gradient of {name}")
        if array.squeeze().shape != piece.squeeze().shape:
            hints = {shape: f": that of {other}" for other, shape in tested.shapes.items()}
            hint = (hints | {piece.shape[::-1]: ": a transpose"}).get(array.shape, "")
            defects[name] = f"has the wrong shape, {array.shape} for {piece.shape}{hint}"
        elif not np.isfinite(array).all():
            first = np.argwhere(~np.isfinite(array))[0]
            defects[name] = f"is {array[tuple(first)]} at {first.tolist()}"
        else:
            piece[...] = array.reshape(piece.shape)
    return Gradient(values, defects, given)


class Comparison:
    """The sources and finite differences at one point. Noise is measured only when it matters.

    A `coarse` comparison measures groups only, and applies `rtol` to a parameter's largest entry.
    """

    def __init__(self, tested: FunctionUnderTest, x: Array, coarse: bool = False) -> None:
        self.tested, self.x, self.coarse, self.value = tested, x, coarse, or_nan(tested.value)
        self.centre = self.value(x)
        self.gradients = {source: _gradient(tested, source, x) for source in tested.sources}
        self.sizes = np.nan_to_num(np.abs([g.values for g in self.gradients.values()])).max(axis=0)
        indices = tested.named(np.arange(x.size))
        self.indices = {name: array.ravel() for name, array in indices.items() if array.size}

    def is_perfect_fit(self) -> bool:
        """Whether the value and every gradient have vanished, beside the value at the origin.

        That is so for a classifier that separates its rows, where `p - y` has no digits left.
        """
        gradients = np.array([gradient.values for gradient in self.gradients.values()])
        size = np.abs(gradients * self.x).max(initial=abs(self.centre))
        return size < VANISHED and size < VANISHED * abs(self.value(0 * self.x)) < math.inf

    @cached_property
    def value_noise(self) -> float:
        return differences.value_noise(self.value, self.x, self.tested.point)

    @cached_property
    def gradient_error(self) -> Array:
        """How far rounding may move each entry of the gradient, in the noisiest source."""
        move, error = jitter(self.tested.point, *NOISE_MOVE), np.zeros(self.x.size)
        for source in self.gradients:
            values = or_nan(partial(self._values, source), self.x * np.nan)
            noise, _ = differences.noise_and_change(values, self.x, move)
            error = np.maximum(error, NOISE_MARGIN * noise)
        for indices in self.indices.values() if self.coarse else ():
            error[indices] += self.tested.rtol * self.sizes[indices].max()
        return error

    def probe(self, entries: Array, weights: Array, gradients: list[Array]) -> Probe:
        """Measure the slope along one direction: quickly if that confirms the gradients."""
        direction = np.zeros(self.x.size)
        direction[entries] = weights
        size, rtol = float(np.abs(self.x[entries] / weights).max()), self.tested.rtol

        def line(step: float) -> float:
            return self.value(self.x + step * direction)

        quick = differences.quick_slope(line, self.centre, weights @ gradients[0][entries], size)
        if _agrees(probe := Probe(entries, weights, quick, rtol * abs(quick)), gradients):
            return probe
        slope, error, kink = differences.slope(line, self.centre, self.value_noise, size)
        probe = Probe(entries, weights, slope, error + rtol * abs(slope), kink)
        if _agrees(probe, gradients):
            return probe
        rounding = np.hypot.reduce(weights * self.gradient_error[entries], initial=0)
        return probe._replace(tolerance=probe.tolerance + float(rounding))

    def probes(self, indices: Array, gradients: list[Array], most: int) -> Iterator[Probe]:
        """Measure each entry by itself, or if there are over `most`, each group of entries.

        A group is measured along a seeded random direction. Its entries are within a factor of
        ten of one another, so that a large one cannot hide a mistake in a small one.
        """
        if len(indices) <= most:
            yield from (self.probe(entry, np.ones(1), gradients) for entry in indices[:, None])
            return
        rng, sizes = np.random.default_rng(0), self.sizes[indices]
        decades = np.fmin(np.floor(np.log10(sizes.max() / sizes)), DECADES)
        for decade in np.unique(decades):
            group = indices[decades == decade]
            weights = rng.uniform(0.5, 1, len(group)) * rng.choice([-1, 1], len(group))
            yield self.probe(group, weights if len(group) > 1 else np.ones(1), gradients)

    def rows(self, names: list[str], unsaturated: Array) -> Iterator[Row]:
        """Many parameters are measured together, and split in halves if anything is wrong."""
        if len(names) <= MOST_PARAMETERS:
            yield from (self._row(name, self._measure(name), unsaturated) for name in names)
            return
        gradients, probes = [gradient.values for gradient in self.gradients.values()], []
        indices = np.concatenate([self.indices[name] for name in names])
        for probe in self.probes(indices, gradients, 0):
            if not _agrees(probe, gradients):
                yield from self.rows(names[: len(names) // 2], unsaturated)
                yield from self.rows(names[len(names) // 2 :], unsaturated)
                return
            probes.append(probe)
        yield from (self._row(name, probes, unsaturated) for name in names)

    def _values(self, source: str, x: Array) -> Array:
        return _gradient(self.tested, source, x).values

    def _usable(self, name: str) -> dict[str, Array]:
        return {s: g.values for s, g in self.gradients.items() if name not in g.defects}

    def _measure(self, name: str) -> list[Probe]:
        """The probes of one parameter. One of them is of a single entry: a wrong one, if any."""
        indices, gradients = self.indices[name], list(self._usable(name).values())
        if not gradients:
            return []
        most = 1 if self.coarse else MOST_ENTRIES
        probes = list(self.probes(indices, gradients, most))
        if len(indices) <= most:
            return probes
        if all(_agrees(probe, gradients) for probe in probes):
            return [*probes, *self.probes(indices[[self.sizes[indices].argmax()]], gradients, 1)]
        if len(indices) <= MOST_ENTRIES_IF_WRONG:
            return [*probes, *self.probes(indices, gradients, len(indices))]
        worst = _worst(probes, gradients)
        while len(worst.entries) > 1:
            halves = zip(np.array_split(worst.entries, 2), np.array_split(worst.weights, 2))
            worst = _worst([self.probe(*half, gradients) for half in halves], gradients)
        return [*probes, *self.probes(worst.entries, gradients, 1)]

    def _row(self, name: str, probes: list[Probe], unsaturated: Array) -> Row:
        """The verdict on one parameter. Finite differences decide which source is wrong."""
        usable, indices = self._usable(name), self.indices[name]
        checked = [source for source in self.gradients if source != self.tested.unchecked]
        wrong = [
            source
            for source in self.gradients
            if source not in usable or not all(_agrees(p, [usable[source]]) for p in probes)
        ]
        row = Row(name, self.tested.shapes[name], failing=[s for s in checked if s in wrong])
        row.malformed = any(source not in usable for source in checked)
        if REFERENCE in usable:
            row.returned_shape = np.shape(self.gradients[REFERENCE].given[name])
        if shown := [usable[source] for source in row.failing or checked if source in usable]:
            self._fill_in(row, probes, shown)

        findings = [f"{source} {self._mistake(name, source, probes)}." for source in wrong]
        differ = len(usable) == 2 and self._differ(indices, unsaturated)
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
        elif row.precision < max(COARSEST, 2 * self.tested.rtol):
            row.verdict = "ok"
        row.finding = " ".join(findings)
        return row

    def _fill_in(self, row: Row, probes: list[Probe], shown: list[Array]) -> None:
        """Record how precisely the parameter was measured, and its worst single entry."""
        indices, resolution = self.indices[row.name], np.full(self.x.size, np.inf)
        for probe in probes:  # the smallest mistake that would have been found in each entry
            finest = np.fmin(resolution[probe.entries], probe.tolerance / np.abs(probe.weights))
            resolution[probe.entries] = finest
        row.kink = any(probe.kink for probe in probes)
        sizes, resolution = np.abs(shown[0][indices]), resolution[indices]
        precisions = np.where(sizes > 0, resolution / sizes, np.inf)
        row.precision = min(precisions[sizes.argmax()], np.sort(precisions)[(len(sizes) - 1) // 2])
        row.size, row.bound = sizes.max(), (sizes + resolution).max()
        singles = [p for p in probes if len(p.entries) == 1 and p.entries[0] in indices]
        if singles:
            worst = _worst(singles, shown)
            row.entry = tuple(map(int, np.unravel_index(worst.entries[0] - indices[0], row.shape)))
            row.values = {source: worst.along(g) for source, g in self._usable(row.name).items()}
            row.values[DIFFERENCES], claimed = float(worst.slope), worst.along(shown[0])
            unit = abs(worst.slope or claimed or 1)
            row.relative_error = float(abs(claimed - worst.slope) / unit)
            row.tolerance = float(worst.tolerance / unit)

    def _differ(self, indices: Array, unsaturated: Array) -> bool:
        """Whether the two sources differ in any of these entries by more than rounding explains."""
        first, second = (gradient.values for gradient in self.gradients.values())
        tolerance = (
            self.tested.rtol * self.sizes[indices] + CANCELLATION * unsaturated[indices].max()
        )
        excess = np.abs(first[indices] - second[indices]) - tolerance
        return bool(excess.max() > 0 and (excess > 2 * self.gradient_error[indices]).any())

    def _mistake(self, name: str, source: str, probes: list[Probe]) -> str:
        tested, gradient = self.tested, self.gradients[source]
        if name in gradient.defects:
            return gradient.defects[name]
        beside = self._values(source, self.x + jitter(self.x, *TIE_BREAK))
        if all(_agrees(probe, [beside]) for probe in probes):
            return "is wrong only exactly here: look for a tie in where, maximum, abs or sign"
        vectors = gradient.values, self.x, tested.penalty_gradient(self.x)
        probes = [p._replace(entries=p.entries - self.indices[name][0]) for p in probes]
        arrays = (tested.named(vector)[name] for vector in vectors)
        return report.diagnose(probes, tested.counts, tested.l2, *arrays)


def _agrees(probe: Probe, gradients: list[Array]) -> bool:
    return all(probe.excess(gradient) <= 1 for gradient in gradients)


def _worst(probes: list[Probe], gradients: list[Array]) -> Probe:
    """The probe from which a gradient is furthest, in tolerances."""
    return max(probes, key=lambda p: (max(map(p.excess, gradients)), abs(p.slope)))
