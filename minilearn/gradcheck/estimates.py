"""What each source says about a gradient, and how far it may be off without being wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.checks import Array, listing
from minilearn.engine.inputs import as_numbers
from minilearn.gradcheck.differences import (
    NOISE_MOVE,
    Slope,
    jitter,
    noise_and_change,
    slope,
    value_noise,
)
from minilearn.gradcheck.function import AUTOGRAD, FunctionUnderTest

MOST_ENTRIES = 64  # of a parameter that is measured entry by entry
RANDOM_ENTRIES = 3  # of a larger one are measured by themselves, besides the suspects
NOISE_MARGIN, FLOAT32_SHARE = 10, 1 / 4  # the second of `NOISE_MOVE` covers rounding to float32
TINY = 1e-300  # keeps a tolerance of 0 from dividing


class Estimate(NamedTuple):
    """One source's flat gradient for one parameter, or the `defect` for which it has none."""

    values: Array
    error: Array
    defect: str = ""


def estimates(tested: FunctionUnderTest, source: str, x: Array) -> dict[str, Estimate]:
    """A source's gradient at `x`. Its error is its noise, and what rounding `x` to float32 does."""

    def flat(v: Array) -> Array:
        given = tested.sources[source](v)
        return np.concatenate([_read(given, *item)[0] for item in tested.shapes.items()])

    try:
        given = tested.sources[source](x)
    except Exception as error:
        if source != tested.unchecked and (source != AUTOGRAD or not isinstance(error, ValueError)):
            raise
        defect = f"raised {type(error).__name__}: {str(error).rstrip('.')}"
        return dict.fromkeys(tested.shapes, Estimate(np.zeros(0), np.zeros(0), defect))
    read = {name: _read(given, name, shape) for name, shape in tested.shapes.items()}
    noise, change = noise_and_change(or_nan(flat, x * np.nan), x, jitter(x, *NOISE_MOVE))
    errors = tested.named(NOISE_MARGIN * noise + FLOAT32_SHARE * change)
    return {name: Estimate(read[name][0], errors[name].ravel(), read[name][1]) for name in read}


def _read(given: Any, name: str, shape: tuple[int, ...]) -> tuple[Array, str]:
    """A flat copy of one gradient, and what is wrong with its form."""
    nothing = np.full(math.prod(shape), np.nan)
    if given.get(name) is None:
        return nothing, f"has no gradient under this name, among {listing(given)}"
    array = as_numbers(given[name], f"The gradient of {name}").astype(float)
    if array.shape != shape and not array.size == nothing.size == 1:
        hint = ": a transpose" if array.shape == shape[::-1] else ""
        return nothing, f"has the wrong shape, {array.shape} for {shape}{hint}"
    if len(bad := np.argwhere(~np.isfinite(array))):
        return nothing, f"is {array[tuple(bad[0])]} at {bad[0].tolist()}"
    return array.ravel(), ""


def or_nan(function: Callable[[Array], Any], nan: Any = math.nan) -> Callable[[Array], Any]:
    """A step may leave the function's domain, and the function may say so by raising."""

    def guarded(v: Array) -> Any:
        try:
            return function(v)
        except (ValueError, ArithmeticError, AssertionError, RuntimeError):
            return nan

    return guarded


class Probe(NamedTuple):
    """The slope measured along a direction, which has `weights` at `entries` of a parameter."""

    entries: Array
    weights: Array
    slope: Slope
    rtol: float

    def along(self, gradient: Array) -> float:
        return float(np.sum(self.weights * gradient[self.entries]))

    def tolerance(self, estimate: Estimate) -> float:
        own = np.hypot.reduce(self.weights * estimate.error[self.entries], initial=0)
        return float(self.slope.error + own + self.rtol * abs(self.slope.value))

    def relative_error(self, estimate: Estimate) -> float:
        found, measured = self.along(estimate.values), self.slope.value
        return abs(found - measured) / (abs(measured) or abs(found) or 1)

    def excess(self, estimate: Estimate) -> float:
        """The estimate's distance from the measurement, in tolerances: above 1 it is wrong."""
        return abs(self.along(estimate.values) - self.slope.value) / (
            self.tolerance(estimate) + TINY
        )


class FiniteDifferences:
    """Finite differences around one point."""

    def __init__(self, tested: FunctionUnderTest, x: Array) -> None:
        self.x, self.value, self.rtol = x, or_nan(tested.value), tested.rtol
        self.centre, self.noise = self.value(x), value_noise(self.value, x)

    def probe(self, places: Array, entries: Array, weights: Array) -> Probe:
        """`places` are those of the parameter in the vector."""
        moved = places[entries]
        direction = np.zeros(self.x.size)
        direction[moved] = weights
        size = float(np.abs(self.x[moved] / weights).max())
        found = slope(lambda t: self.value(self.x + t * direction), self.centre, self.noise, size)
        return Probe(entries, weights, found, self.rtol)

    def measure(self, places: Array, by_source: list[Estimate]) -> list[Probe]:
        """Every entry of a small parameter. Of a large one, random directions and chosen."""

        def entry(i: Any) -> Probe:
            return self.probe(places, np.array([i]), np.ones(1))

        n, rng = len(places), np.random.default_rng(0)
        if n <= MOST_ENTRIES:
            return [entry(i) for i in range(n)]
        own = np.where(self.x[places] == 0, 1, np.abs(self.x[places]))
        probes = [
            self.probe(places, np.arange(n), rng.uniform(0.5, 1, n) * rng.choice([-1, 1], n) * unit)
            for unit in (1, 1, 1, own / own.max())
        ]
        chosen = set(rng.choice(n, RANDOM_ENTRIES))
        for estimate in by_source:
            chosen |= {np.abs(estimate.values).argmax(), np.abs(estimate.values).argmin()}
            chosen.add(discrepancy(estimate, by_source[0], rtol=self.rtol).argmax())
            worst = max(probes, key=lambda probe: probe.excess(estimate))
            while worst.excess(estimate) > 1 and len(worst.entries) > 1:  # bisect to a wrong entry
                halves = zip(np.array_split(worst.entries, 2), np.array_split(worst.weights, 2))
                parts = [self.probe(places, *half) for half in halves]
                worst = max(parts, key=lambda probe: probe.excess(estimate))
            chosen.add(worst.entries[0])
        return probes + [entry(i) for i in sorted(chosen)]


def discrepancy(*pair: Estimate, rtol: float) -> Array:
    """The distance between two estimates for each entry, in tolerances."""
    a, b = pair
    tolerance = a.error + b.error + rtol * np.maximum(np.abs(a.values), np.abs(b.values))
    return np.abs(a.values - b.values) / (tolerance + TINY)
