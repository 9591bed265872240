"""Weighted means and spreads of columns, in a form that merges across blocks of rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minilearn.arrays import Array, Matrix, is_sparse


@dataclass
class Moments:
    """For each column: the weight of its present cells, their mean, and their squares about it."""

    weight: Array
    mean: Array
    squares: Array

    @staticmethod
    def of(x: Matrix, w: Array) -> Moments:
        """Of one float64 block. NaN cells are left out. A constant column gets exactly 0."""
        weight = np.full(x.shape[1], w.sum())
        if not weight.any():
            return Moments(weight, weight, weight)
        if is_sparse(x):
            mean, raw = x.T @ w / weight, x.multiply(x).T @ w
            squares = raw - weight * mean**2
            return Moments(weight, mean, np.where(squares > 1e-11 * raw, squares, 0))
        if (w == 1).all():  # the quick way, good unless a column is far from 0 or has gaps
            mean, raw = np.einsum("ij->j", x) / weight, np.einsum("ij,ij->j", x, x)
            squares = raw - weight * mean**2
            if (squares >= 1e-3 * raw).all():
                return Moments(weight, mean, squares)
        origin = x[np.argmax(w)]  # measuring from a real row keeps the digits of far-off columns
        deviation = x - origin
        total = w @ deviation
        if np.isnan(total).any():
            present = ~np.isnan(x) & (w > 0)[:, None]
            weight = w @ present
            origin = np.where(weight > 0, x[present.argmax(0), np.arange(x.shape[1])], 0)
            deviation = np.where(present, x - origin, 0)
            total = w @ deviation
        shift = total / np.where(weight > 0, weight, 1)
        squares = w @ np.square(deviation, out=deviation) - total * shift
        return Moments(weight, origin + shift, np.maximum(squares, 0))

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        gap = other.mean - self.mean
        squares = self.squares + other.squares + gap * (gap * self.weight * share)
        return Moments(weight, self.mean + gap * share, squares)

    @property
    def spread(self) -> Array:
        """The standard deviation, or 0 where it is only the rounding of the mean."""
        spread = np.sqrt(self.squares / np.where(self.weight > 0, self.weight, 1))
        return np.where(spread > 1e-15 * np.abs(self.mean), spread, 0)
