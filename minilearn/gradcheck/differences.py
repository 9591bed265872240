"""Finite differences that choose their own step and know their own error."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine.checks import Array

EPS = float(np.finfo(float).eps)
RATIO = 3.3  # of each step to the one before: not a power of 2, whose rounding errors repeat

# Uneven places along a line, and the map from values there to what no quartic explains of them.
_PLACES = np.cumsum(1 + np.sin(np.arange(12.0) ** 2) / 2)
_SMOOTH = np.linalg.qr(np.vander(_PLACES - _PLACES.mean(), 5))[0]
_ROUGH = np.eye(len(_PLACES)) - _SMOOTH @ _SMOOTH.T
# Moves for `jitter`: each a share of an entry, and what an entry of 0 gets.
NOISE_MOVE = 1e-6, 1e-10  # so short that a smooth function is a quartic along it
SMALL_MOVE = 0.01, 0.001  # it leaves a kink, or a step of a coarse function, behind
LARGEST_UNIT = 100  # a larger entry moves as this one does, since it is likely an offset
SMOOTH = 1e-7  # of a move's change: noise below this cannot be a bend
BEND_FALL = 100  # by more than this, a bend's false noise falls when the move is quartered
FURTHER = 100  # times a move, or an entry's unit, is as far as anything is looked for
# As shares of the value, the highest jumps that are rounding: where it is seen to change, and else.
ROUNDING_JUMP, COARSE_JUMP = 1e-6, 1e-2
CUT, NARROWEST = 0.382, 1e-11  # the search for a jump is off centre, or even steps look straight
# In units of an entry: the first step, and the longest that is unlikely to pass over a feature.
FIRST_STEP, CAUTIOUS_STEP, SHORTEST_STEP = 1e-8, 1e-3, 1e-30
# Times the noise: the most that a first step may show, and what is clearly more than noise.
FIRST_SIGNAL, CLEAR = 1e7, 1e3
ENOUGH = 1e-8  # a relative error at which the steps stop growing
# Margins: on the two parts of a slope's error, and for the slope to stand out from that.
TRUNCATION, NOISE, SEEN = 3, 8, 10


class Slope(NamedTuple):
    value: float
    error: float
    kink: bool = False


def jitter(x: Array, share: float, at_zero: float) -> Array:
    """A seeded move of about `share` of each entry. Zeros all move up: a domain may end there."""
    rng = np.random.default_rng(0)
    move = share * np.minimum(np.abs(x), LARGEST_UNIT) * rng.choice([-1, 1], x.size)
    return np.where(x == 0, at_zero, move) * rng.uniform(0.5, 1, x.size)


def noise_and_change(
    function: Callable[[Array], Any], x: Array, move: Array
) -> tuple[Array, Array]:
    """The rounding noise of a function near `x`, and how much one `move` changes it."""
    noise, change = _sample(function, x, move)
    while np.any((noise > SMOOTH * change) & (change > 0)):
        move = move / 4  # sharp bends would fall with the fifth power of this, and noise not at all
        finer = _sample(function, x, move)
        if not 0 < finer[0].max() < noise.max() / BEND_FALL:
            break
        noise, change = finer
    return noise, change


def _sample(function: Callable[[Array], Any], x: Array, move: Array) -> tuple[Array, Array]:
    """Each side of `x` is sampled by itself and the calmer one counts, so a kink is not noise."""
    noise, change = [], []
    for side in (move, -move):
        values = np.array([function(x + place * side) for place in _PLACES])
        noise.append(np.abs(_ROUGH @ (values - values[0])).max(axis=0))
        change.append(np.median(np.abs(np.diff(values, axis=0)), axis=0))
    return np.nan_to_num(np.fmin(*noise), posinf=0), np.nan_to_num(np.fmin(*change), posinf=0)


def value_noise(function: Callable[[Array], float], x: Array) -> float:
    """The noise of a function's value, even if it is too coarse to notice a small move."""
    noise, change = noise_and_change(function, x, jitter(x, *NOISE_MOVE))
    move = jitter(x, *SMALL_MOVE)
    jump = _jump_height(lambda t: function(x + t * move))
    if change == jump == 0:
        jump = _jump_height(lambda t: function(x + FURTHER * t * move))
    highest = (ROUNDING_JUMP if change else COARSE_JUMP) * abs(function(x))
    return max(float(noise), jump if jump < highest else 0)


def _jump_height(line: Callable[[float], float]) -> float:
    """The height of a jump between 0 and 1, found by closing in on the less straight part."""
    line, part = cache(line), (0.0, 1.0)

    def bend(part: tuple[float, float]) -> float:
        a, b = part
        return abs(line(a + CUT * (b - a)) - line(a) - CUT * (line(b) - line(a)))

    while part[1] - part[0] > NARROWEST:
        middle = part[0] + CUT * (part[1] - part[0])
        part = max((part[0], middle), (middle, part[1]), key=bend)
    return float(np.nan_to_num(2 * bend(part), posinf=0))


def slope(line: Callable[[float], float], centre: float, noise: float, size: float) -> Slope:
    """The derivative at 0 of `line`, where `line(0) = centre` and 0 stands for a number of `size`.

    Start from a step so short that noise is the only error, and lengthen it while the error falls.
    With f+ = line(h) and f- = line(-h), Richardson's rule takes the second term out of both of
        (f+ - f-) / 2h        = slope + c h² + ...
        (f+ + f- - 2 f0) / h  = (right slope - left slope) + c h + ...
    and what the results of neighbouring steps differ by bounds the terms that are left.
    """
    noise, unit = max(noise, EPS * abs(centre)), max(size, 1)

    def stencil(h: float) -> tuple[float, float, float]:
        up, down = line(h) - centre, line(-h) - centre
        return (up - down) / (2 * h), (up + down) / h, abs(up) + abs(down)

    step, shortest = FIRST_STEP * unit, max(CLEAR * EPS * size, SHORTEST_STEP)
    stencils = [stencil(step)]
    while not stencils[0][2] <= FIRST_SIGNAL * noise and step > shortest:
        step = max(step / CLEAR, shortest)
        stencils = [stencil(step)]
    stencils.append(stencil(step * RATIO))
    if not stencils[0][2] <= stencils[1][2] / 2 + CLEAR * noise:
        return Slope(0, math.inf, kink=True)  # a jump, a cusp, or the domain's edge

    best, gap, cautious = Slope(0, math.inf), 0.0, math.inf
    while step < FURTHER * unit and not best.error <= ENOUGH * max(abs(best.value), gap):
        stencils = [*stencils[-2:], stencil(step * RATIO**2)]
        odd, even, change = zip(*stencils)
        slopes = [a + (a - b) / (RATIO**2 - 1) for a, b in (odd[:2], odd[1:])]
        gaps = [a + (a - b) / (RATIO - 1) for a, b in (even[:2], even[1:])]
        error = TRUNCATION * (abs(slopes[0] - slopes[1]) + abs(gaps[0] - gaps[1]))
        error += NOISE * (noise + EPS * change[0]) / step
        if not error < best.error:
            break
        best, gap = Slope(slopes[0], error), abs(gaps[0])
        cautious = error if step < CAUTIOUS_STEP * unit else cautious
        step *= RATIO
    if gap > 2 * best.error:
        return Slope(best.value, best.error + gap, kink=True)
    if abs(best.value) < SEEN * best.error:  # long steps that saw nothing may have stepped over it
        return Slope(best.value, cautious)
    return best
