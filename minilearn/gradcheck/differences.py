"""Finite differences that choose their step size and estimate their error.

A `line` is a function of one number, the step along some direction. Its `size` is the size of the
numbers that the step is added to.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array

Line = Callable[[float], float]
EPS = float(np.finfo(float).eps)

NUDGE = 0.01  # of each entry; far enough to leave a kink, or to cross a jump made by rounding
LARGEST_SCALE = 100  # a larger entry is likely an offset, and is nudged no further than this one

# Measuring noise.
NARROWEST = 1e-11  # of a nudge; over so short a distance, any smooth function is straight
SPLIT = 0.382  # an interval is split off centre, because even stairs look straight at the centre
# The largest jump that counts as rounding, relative to the value: in a function that changes
# between its jumps, and in one that is flat between them.
ROUNDING_JUMP, STAIRCASE_JUMP = 1e-6, 1e-2

# Measuring a slope. Steps are relative to the size of the entries, or to 1 if that is larger.
SHORTEST_STEP, LONGEST_STEP = 1e-30, 100
SAFE_STEP = 1e-3  # a longer step may pass over a feature of the function
STEP_RATIO = 3.3  # not a power of 2, whose rounding errors would repeat from step to step
CLEAR_SIGNAL = 1e3  # a change of this many times the noise is certainly real
MARGIN = 5  # the safety factor on an estimated error
HALF_PRECISION = math.sqrt(EPS)  # half of the digits: the first step, and the error aimed at
QUICK_BEND = 1e-2  # the most by which the slopes on the two sides may differ, if there is no kink


class Slope(NamedTuple):
    value: float
    error: float
    kink: bool = False


def quick_slope(line: Line, centre: float, expected: float, size: float) -> float:
    """One central difference, with a step that suits the `expected` slope; NaN if none does.

    Its error is unknown, so it can confirm the expected slope but cannot refute it.
    """
    change = HALF_PRECISION * abs(centre)
    if not 0 < change < SAFE_STEP * max(size, 1) * abs(expected):
        return math.nan
    step = change / abs(expected)
    up, down = line(step) - centre, line(-step) - centre
    return (up - down) / (2 * step) if abs(up + down) < QUICK_BEND * change else math.nan


def slope(line: Line, centre: float, noise: float, size: float) -> Slope:
    """The derivative of `line` at 0, where its value is `centre`, by Richardson extrapolation.

    Start from a step so short that noise is the only error, and lengthen it while the error falls.
    With f+ = line(h) and f- = line(-h), extrapolation removes the second term from both of
        (f+ - f-) / 2h        = slope + c h² + ...
        (f+ + f- - 2 f0) / h  = (right slope - left slope) + c h + ...
    The difference between the results for neighbouring steps bounds the terms that are left.
    """
    noise, unit = max(noise, EPS * abs(centre)), max(size, 1)

    def stencil(h: float) -> tuple[float, float, float]:
        """The two expressions above, and how much the step changes the value."""
        up, down = line(h) - centre, line(-h) - centre
        return (up - down) / (2 * h), (up + down) / h, abs(up) + abs(down)

    step, shortest = HALF_PRECISION * unit, max(CLEAR_SIGNAL * EPS * size, SHORTEST_STEP)
    while not (first := stencil(step))[2] <= noise / HALF_PRECISION and step > shortest:
        step = max(step / CLEAR_SIGNAL, shortest)
    stencils = [first, stencil(step * STEP_RATIO)]
    if not stencils[0][2] <= stencils[1][2] / 2 + CLEAR_SIGNAL * noise:
        return Slope(0, math.inf, kink=True)  # a jump, a cusp, or the edge of the domain

    best, corner, safe_error = Slope(0, math.inf), 0.0, math.inf  # corner: right - left slope
    while step < LONGEST_STEP * unit and best.error > HALF_PRECISION * max(abs(best.value), corner):
        stencils = [*stencils[-2:], stencil(step * STEP_RATIO**2)]
        odd, even, change = zip(*stencils)
        slopes = [a + (a - b) / (STEP_RATIO**2 - 1) for a, b in pairwise(odd)]
        kinks = [a + (a - b) / (STEP_RATIO - 1) for a, b in pairwise(even)]
        truncation = abs(slopes[0] - slopes[1]) + abs(kinks[0] - kinks[1])
        error = MARGIN * (truncation + (noise + EPS * change[0]) / step)
        if not error < best.error:
            break
        best, corner = Slope(slopes[0], error), abs(kinks[0])
        safe_error = error if step < SAFE_STEP * unit else safe_error
        step *= STEP_RATIO
    if corner > 2 * best.error:
        return Slope(best.value, best.error + corner, kink=True)
    if abs(best.value) < MARGIN * best.error:  # the long steps may have passed over a slope
        return Slope(best.value, safe_error)
    return best


def random_direction(size: int, seed: int = 0) -> Array:
    """Entries of random sign, between 0.5 and 1 in size, so that none is left out."""
    rng = np.random.default_rng(seed)
    return rng.choice([-1, 1], size) * rng.uniform(0.5, 1, size)


def nudge(x: Array) -> Array:
    """A seeded move of about 1% of each entry. Zeros move up, since a domain may end at 0."""
    move = NUDGE * random_direction(x.size)
    return np.where(x == 0, np.abs(move), move * np.minimum(np.abs(x), LARGEST_SCALE))


def rounding_noise(line: Line) -> float:
    """How far rounding moves the values of a line, whose step of 1 is a nudge.

    Fine rounding bends even the narrowest intervals. Coarse rounding, as in float32, makes jumps
    that are further apart, and one is found by bisecting towards the less straight part.
    """
    line, part = cache(line), (0.0, 1.0)

    def bend(part: tuple[float, float]) -> float:
        a, b = part
        return 2 * abs(line(a + SPLIT * (b - a)) - line(a) - SPLIT * (line(b) - line(a)))

    steps = NARROWEST * np.arange(1, 9)
    fine = np.nan_to_num(max(map(bend, pairwise(steps))), posinf=0)
    while part[1] - part[0] > NARROWEST:
        middle = part[0] + SPLIT * (part[1] - part[0])
        part = max((part[0], middle), (middle, part[1]), key=bend)
    is_flat = line(steps[0]) == line(steps[-1])
    highest = (STAIRCASE_JUMP if is_flat else ROUNDING_JUMP) * abs(line(0))
    return max(fine, bend(part) if bend(part) < highest else 0)


class Probe(NamedTuple):
    """The slope measured along a direction that has `weights` at `entries`, and 0 elsewhere."""

    entries: Array
    weights: Array
    claims: dict[str, float]  # the slope according to each source of a gradient
    slope: float
    tolerance: float
    kink: bool = False

    def along(self, gradient: Array) -> float:
        """The slope that this gradient claims."""
        return float(self.weights @ gradient[self.entries])

    def excess(self, claim: float) -> float:
        """The distance from a claim to the measurement, in tolerances. Above 1 it is wrong."""
        return abs(claim - self.slope) / (self.tolerance + math.ulp(0))

    def refuted(self) -> list[str]:
        return [source for source, claim in self.claims.items() if not self.excess(claim) <= 1]
