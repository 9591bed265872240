"""Finite differences that choose their step size and estimate their error.

A `line` is a function of one number, the step along some direction. Its `size` is the size of the
numbers that the step is added to.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.checks import Array

Line = Callable[[float], float]
EPS = float(np.finfo(float).eps)

# Moves for `jitter`: a fraction of each entry, and the distance by which an entry of 0 moves.
NOISE_MOVE = 1e-6, 1e-10  # so short that any smooth function is a quartic along it
SMALL_MOVE = 0.01, 0.01  # long enough to leave a kink, or to cross a jump made by rounding
LARGEST_SCALE = 100  # a larger entry is likely an offset, and moves no further than this one

# Measuring noise. The steps are uneven, because even steps can repeat one rounding error.
NOISE_STEPS = np.cumsum(1 + np.sin(np.arange(12.0) ** 2) / 2)
QUARTICS = np.linalg.qr(np.vander(NOISE_STEPS - NOISE_STEPS.mean(), 5))[0]  # an orthonormal basis
FLOAT32_REACH = 1e4  # lengthens a move that changed nothing, so that float32 notices it
# The largest jump that counts as rounding, relative to the value: in a function that changes
# between its jumps, and in one that is flat between them.
ROUNDING_JUMP, STAIRCASE_JUMP = 1e-6, 1e-2
SPLIT, NARROWEST = 0.382, 1e-11  # the search for a jump splits off centre, or stairs look straight

# Measuring a slope. Steps are relative to the size of the entries, or to 1 if that is larger.
FIRST_STEP, SHORTEST_STEP, LONGEST_STEP = 1e-8, 1e-30, 100
SAFE_STEP = 1e-3  # a longer step may pass over a feature of the function
STEP_RATIO = 3.3  # not a power of 2, whose rounding errors would repeat from step to step
FIRST_SIGNAL, CLEAR_SIGNAL = 1e7, 1e3  # times the noise: a first step's limit; a clear change
TARGET_ERROR = 1e-8  # the relative error at which the steps stop growing
TRUNCATION_MARGIN, NOISE_MARGIN = 3, 8  # safety factors on the two parts of the error
SIGNIFICANT = 10  # a slope under this many errors cannot be told from 0
QUICK_CHANGE = 1e-8  # of the value; about the square root of EPS, which leaves half of the digits
QUICK_BEND = 1e-2  # the most by which the slopes on the two sides may differ, if there is no kink


class Slope(NamedTuple):
    value: float
    error: float
    kink: bool = False


def quick_slope(line: Line, centre: float, expected: float, size: float) -> float:
    """One central difference, with a step that suits the `expected` slope; NaN if none does.

    Its error is unknown, so it can confirm the expected slope but cannot refute it.
    """
    change = QUICK_CHANGE * abs(centre)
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

    step, shortest = FIRST_STEP * unit, max(CLEAR_SIGNAL * EPS * size, SHORTEST_STEP)
    stencils = [stencil(step)]
    while not stencils[0][2] <= FIRST_SIGNAL * noise and step > shortest:
        step = max(step / CLEAR_SIGNAL, shortest)
        stencils = [stencil(step)]
    stencils.append(stencil(step * STEP_RATIO))
    if not stencils[0][2] <= stencils[1][2] / 2 + CLEAR_SIGNAL * noise:
        return Slope(0, math.inf, kink=True)  # a jump, a cusp, or the edge of the domain

    best, corner, safe_error = Slope(0, math.inf), 0.0, math.inf  # corner: right - left slope
    while step < LONGEST_STEP * unit and best.error > TARGET_ERROR * max(abs(best.value), corner):
        stencils = [*stencils[-2:], stencil(step * STEP_RATIO**2)]
        odd, even, change = zip(*stencils)
        slopes = [a + (a - b) / (STEP_RATIO**2 - 1) for a, b in (odd[:2], odd[1:])]
        kinks = [a + (a - b) / (STEP_RATIO - 1) for a, b in (even[:2], even[1:])]
        error = TRUNCATION_MARGIN * (abs(slopes[0] - slopes[1]) + abs(kinks[0] - kinks[1]))
        error += NOISE_MARGIN * (noise + EPS * change[0]) / step
        if not error < best.error:
            break
        best, corner = Slope(slopes[0], error), abs(kinks[0])
        safe_error = error if step < SAFE_STEP * unit else safe_error
        step *= STEP_RATIO
    if corner > 2 * best.error:
        return Slope(best.value, best.error + corner, kink=True)
    if abs(best.value) < SIGNIFICANT * best.error:  # the long steps may have passed over a slope
        return Slope(best.value, safe_error)
    return best


def jitter(x: Array, fraction: float, at_zero: float) -> Array:
    """A seeded move of about `fraction` of each entry. Zeros move up, as a domain may end at 0."""
    rng = np.random.default_rng(0)
    move = fraction * np.minimum(np.abs(x), LARGEST_SCALE) * rng.choice([-1, 1], x.size)
    return np.where(x == 0, at_zero, move) * rng.uniform(0.5, 1, x.size)


def noise_and_change(
    function: Callable[[Array], Any], x: Array, move: Array
) -> tuple[Array, Array]:
    """The rounding noise of a function near `x`, and how much one `move` changes the function.

    The noise is the largest residual of a quartic, fitted to the values along the move.
    """

    def sample(move: Array) -> Any:
        """The calmer side of `x` counts, so that a kink at `x` is not taken for noise."""
        sides = []
        for side in (move, -move):
            values = np.array([function(x + step * side) for step in NOISE_STEPS])
            values = values - values[0]
            noise = np.abs(values - QUARTICS @ (QUARTICS.T @ values)).max(axis=0)
            sides.append([noise, np.median(np.abs(np.diff(values, axis=0)), axis=0)])
        return np.nan_to_num(np.fmin.reduce(sides), posinf=0)

    noise, change = sample(move)
    return (noise, change) if change.any() else sample(FLOAT32_REACH * move)


def value_noise(function: Callable[[Array], float], x: Array, scale: Array) -> float:
    """The noise of a value, with any jumps from coarse rounding. Moves are relative to `scale`."""
    noise, change = noise_and_change(function, x, jitter(scale, *NOISE_MOVE))
    move = jitter(scale, *SMALL_MOVE)
    jump = _jump_height(lambda t: function(x + t * move))
    highest = (ROUNDING_JUMP if change else STAIRCASE_JUMP) * abs(function(x))
    return max(float(noise), jump if jump < highest else 0)


def _jump_height(line: Line) -> float:
    """The height of a jump between 0 and 1, found by bisecting towards the less straight part."""
    line, part = cache(line), (0.0, 1.0)

    def bend(part: tuple[float, float]) -> float:
        a, b = part
        return abs(line(a + SPLIT * (b - a)) - line(a) - SPLIT * (line(b) - line(a)))

    while part[1] - part[0] > NARROWEST:
        middle = part[0] + SPLIT * (part[1] - part[0])
        part = max((part[0], middle), (middle, part[1]), key=bend)
    return float(np.nan_to_num(2 * bend(part), posinf=0))


def or_nan(function: Callable[[Array], Any], nan: Any = math.nan) -> Callable[[Array], Any]:
    """The function, returning `nan` where it raises because a step has left its domain."""

    def tolerant(v: Array) -> Any:
        try:
            return function(v)
        except (ValueError, ArithmeticError, AssertionError, RuntimeError):
            return nan

    return tolerant


class Probe(NamedTuple):
    """The slope measured along a direction that has `weights` at `entries`, and 0 elsewhere."""

    entries: Array
    weights: Array
    slope: float
    tolerance: float
    kink: bool = False

    def along(self, gradient: Array) -> float:
        """The slope that this gradient claims."""
        return float(self.weights @ gradient[self.entries])

    def excess(self, gradient: Array) -> float:
        """The distance from the claim to the measurement, in tolerances. Above 1 it is wrong."""
        return abs(self.along(gradient) - self.slope) / (self.tolerance + math.ulp(0))
