"""What each source says about a gradient, and how far it may be off without being wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minilearn.checks import Array, listing
from minilearn.data.inputs import as_numbers
from minilearn.gradcheck.differences import Slope, jitter, scatter, slope, value_noise
from minilearn.gradcheck.subject import AUTOGRAD, Subject

RELATIVE = 1e-6  # the least relative difference that counts as one
MOST_ENTRIES = 64  # of a parameter that is measured entry by entry


class Claim(NamedTuple):
    """One source's flat gradient for one parameter, or the `flaw` for which it has none."""

    values: Array
    error: Array
    flaw: str = ""


def claims(subject: Subject, source: str, x: Array) -> dict[str, Claim]:
    """A source's gradient at `x`. Its error is its noise, and what rounding `x` to float32 does."""

    def flat(v: Array) -> Array:
        given = subject.sources[source](v)
        return np.concatenate([_read(given, *item)[0] for item in subject.shapes.items()])

    try:
        given = subject.sources[source](x)
    except Exception as error:
        if source != subject.witness and (source != AUTOGRAD or not isinstance(error, ValueError)):
            raise
        flaw = f"raised {type(error).__name__}: {str(error).rstrip('.')}"
        return dict.fromkeys(subject.shapes, Claim(np.zeros(0), np.zeros(0), flaw))
    read = {name: _read(given, name, shape) for name, shape in subject.shapes.items()}
    noise, change = scatter(or_nan(flat, x * np.nan), x, jitter(x, 1e-6, 1e-10))
    errors = subject.named(10 * noise + change / 4)
    return {name: Claim(read[name][0], errors[name].ravel(), read[name][1]) for name in read}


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

    def along(self, gradient: Array) -> float:
        return float(np.sum(self.weights * gradient[self.entries]))

    def tolerance(self, claim: Claim) -> float:
        own = np.hypot.reduce(self.weights * claim.error[self.entries], initial=0)
        return float(self.slope.error + own + RELATIVE * abs(self.slope.value))

    def excess(self, claim: Claim) -> float:
        """The claim's distance from the measurement, in tolerances: above 1 it is wrong."""
        return abs(self.along(claim.values) - self.slope.value) / (self.tolerance(claim) + 1e-300)


class Gauge:
    """Finite differences around one point."""

    def __init__(self, subject: Subject, x: Array) -> None:
        self.x, self.value = x, or_nan(subject.value)
        self.centre, self.noise = self.value(x), value_noise(self.value, x)

    def probe(self, places: Array, entries: Array, weights: Array) -> Probe:
        """`places` are those of the parameter in the vector."""
        moved = places[entries]
        direction = np.zeros(self.x.size)
        direction[moved] = weights
        size = float(np.abs(self.x[moved] / weights).max())
        found = slope(lambda t: self.value(self.x + t * direction), self.centre, self.noise, size)
        return Probe(entries, weights, found)

    def survey(self, places: Array, said: list[Claim]) -> list[Probe]:
        """Every entry of a small parameter. Of a large one, random directions and suspects."""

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
        suspects = set(rng.choice(n, 3))
        for claim in said:
            suspects |= {np.abs(claim.values).argmax(), np.abs(claim.values).argmin()}
            suspects.add(dispute(claim, said[0]).argmax())
            worst = max(probes, key=lambda probe: probe.excess(claim))
            while worst.excess(claim) > 1 and len(worst.entries) > 1:  # bisect to a wrong entry
                halves = zip(np.array_split(worst.entries, 2), np.array_split(worst.weights, 2))
                parts = [self.probe(places, *half) for half in halves]
                worst = max(parts, key=lambda probe: probe.excess(claim))
            suspects.add(worst.entries[0])
        return probes + [entry(i) for i in sorted(suspects)]


def dispute(a: Claim, b: Claim) -> Array:
    """The distance between two claims for each entry, in tolerances."""
    tolerance = a.error + b.error + RELATIVE * np.maximum(np.abs(a.values), np.abs(b.values))
    return np.abs(a.values - b.values) / (tolerance + 1e-300)
