"""Weighted means and standard deviations of columns, in a form that adds up over blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minilearn.engine.checks import Array


@dataclass
class Moments:
    """Each attribute has an entry for each column. Missing values are left out."""

    weight: Array
    mean: Array
    squares: Array  # the weighted sum of squared deviations from the mean

    @staticmethod
    def of_dense(x: Array, w: Array) -> Moments:
        """The shifted-data algorithm, for a float64 block in which NaN is a missing value.

        It measures each column from one of its own values. That keeps the precision of a column
        far from 0, and gives a constant column exactly 0.
        """
        present = ~np.isnan(x) & (w > 0)[:, None]
        weight = w @ present
        origin = np.where(weight > 0, x[present.argmax(0), np.arange(x.shape[1])], 0)
        deviation = np.where(present, x - origin, 0)
        total = w @ deviation
        shift = total / np.where(weight > 0, weight, 1)
        squares = w @ np.square(deviation, out=deviation) - total * shift
        return Moments(weight, origin + shift, np.maximum(squares, 0))

    def __add__(self, other: Moments) -> Moments:
        """The moments of both blocks together, by the formula of Chan, Golub and LeVeque."""
        weight = self.weight + other.weight
        fraction = other.weight / np.where(weight > 0, weight, 1)
        change = other.mean - self.mean
        squares = self.squares + other.squares + change * (change * self.weight * fraction)
        return Moments(weight, self.mean + change * fraction, squares)

    @property
    def std(self) -> Array:
        """The standard deviation, or 0 where it is within the rounding error of the mean."""
        std = np.sqrt(self.squares / np.where(self.weight > 0, self.weight, 1))
        return np.where(std > np.finfo(float).resolution * np.abs(self.mean), std, 0)
