"""Weighted means and standard deviations of columns, in a form that adds up over blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilearn.engine.checks import Array

# A difference of two sums that is at least this fraction of them has 13 correct digits left.
MIN_REMAINDER = 1e-3


@dataclass
class Moments:
    """Each attribute has an entry for each column. Missing values are left out."""

    weight: Array
    mean: Array
    squares: Array  # the weighted sum of squared deviations from the mean

    @staticmethod
    def of_dense(x: Array, w: Array) -> Moments:
        """The moments of a float64 block, in which NaN is a missing value."""
        if not (w == 1).all():
            return Moments._of_shifted(x, w)
        sums, squares = np.einsum("ij->j", x), np.einsum("ij,ij->j", x, x)
        return Moments._of_sums(sums, squares, w, lambda columns: x[:, columns])

    @staticmethod
    def of_sparse(x: Any, w: Array) -> Moments:
        """The moments of a CSR block. Only columns that are hardly ever 0 may be made dense."""
        sums, squares = x.T @ w, x.multiply(x).T @ w
        return Moments._of_sums(sums, squares, w, lambda columns: x[:, columns].toarray())

    @staticmethod
    def _of_sums(sums: Array, raw: Array, w: Array, dense: Callable[[Array], Array]) -> Moments:
        """The fast formula, from each column's weighted sum and its `raw` sum of squares.

        It fails for a column that has missing values or lies far from 0. Such columns are fetched
        by `dense(columns)` and measured again.
        """
        weight, mean = np.full(len(sums), w.sum()), sums / (w.sum() or 1)
        squares = raw - weight * mean**2
        if len(failed := np.flatnonzero(~(squares >= MIN_REMAINDER * raw))):
            exact = Moments._of_shifted(dense(failed), w)
            weight[failed], mean[failed], squares[failed] = exact.weight, exact.mean, exact.squares
        return Moments(weight, mean, squares)

    @staticmethod
    def _of_shifted(x: Array, w: Array) -> Moments:
        """The shifted-data algorithm, which measures all values from one of the rows.

        That keeps the precision of a column far from 0, and gives a constant column exactly 0.
        """
        weight = np.full(x.shape[1], w.sum())
        if not weight.any():
            return Moments(weight, weight, weight)
        origin = x[np.argmax(w)]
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
