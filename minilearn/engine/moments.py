"""Weighted means and standard deviations of columns, in a form that merges across blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilearn.engine.checks import Array

MOST_CANCELLED = 1e-3  # a difference of sums that keeps this share of them has 13 digits left


@dataclass
class Moments:
    """For each column: the weight of its present cells, their mean, and their squares about it."""

    weight: Array
    mean: Array
    squares: Array

    @staticmethod
    def of_dense(x: Array, w: Array) -> Moments:
        """Of one float64 block. NaN cells are left out. A constant column gets exactly 0."""
        weight = np.full(x.shape[1], w.sum())
        if not weight.any():
            return Moments(weight, weight, weight)
        if not (w == 1).all():
            return Moments._about_a_row(x, w)
        mean, raw = np.einsum("ij->j", x) / weight, np.einsum("ij,ij->j", x, x)
        return Moments._of_sums(weight, mean, raw, lambda columns: x[:, columns], w)

    @staticmethod
    def _of_sums(
        weight: Array, mean: Array, raw: Array, dense: Callable[[Array], Array], w: Array
    ) -> Moments:
        """The quick way. Columns that have gaps, or lie far from 0, are measured again."""
        squares = raw - weight * mean**2
        if len(again := np.flatnonzero(~(squares >= MOST_CANCELLED * raw))):
            exact = Moments._about_a_row(dense(again), w)
            weight[again], mean[again], squares[again] = exact.weight, exact.mean, exact.squares
        return Moments(weight, mean, squares)

    @staticmethod
    def _about_a_row(x: Array, w: Array) -> Moments:
        weight = np.full(x.shape[1], w.sum())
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

    @staticmethod
    def of_sparse(x: Any, w: Array) -> Moments:
        """Digits cancel only in a column that is hardly ever 0, so that one is made dense."""
        weight = np.full(x.shape[1], w.sum())
        mean, raw = x.T @ w / (w.sum() or 1), x.multiply(x).T @ w
        return Moments._of_sums(weight, mean, raw, lambda columns: x[:, columns].toarray(), w)

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        change = other.mean - self.mean
        squares = self.squares + other.squares + change * (change * self.weight * share)
        return Moments(weight, self.mean + change * share, squares)

    @property
    def std(self) -> Array:
        """The standard deviation, or 0 where it is only the rounding of the mean."""
        std = np.sqrt(self.squares / np.where(self.weight > 0, self.weight, 1))
        return np.where(std > np.finfo(float).resolution * np.abs(self.mean), std, 0)
