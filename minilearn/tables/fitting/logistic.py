"""The algebra of logistic regression on plain arrays, for code that needs no autograd.

`coefficients` has a row for each column of the design matrix and a last row for the biases. It has
one column, or output, for two classes, and one for each class if there are more.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from minilearn.engine import Array, matrix


def logits(x: Any, coefficients: Array) -> Array:
    """`x @ weight + bias` for a design matrix of any kind, of shape (rows, outputs)."""
    return matrix(x).times(coefficients[:-1]) + coefficients[-1]


def link(z: Array) -> Array:
    """The sigmoid of one output, or the softmax of several."""
    return special.expit(z) if z.shape[1] == 1 else special.softmax(z, axis=1)


def probabilities(x: Any, coefficients: Array) -> Array:
    """Each row's probability of class 1, or of every class if there are more than two."""
    return link(logits(x, coefficients))


def class_probabilities(z: Array) -> Array:
    """Every class's probability, of shape (rows, classes), even for two classes."""
    return special.expit(z * [-1, 1]) if z.shape[1] == 1 else link(z)


def log_probabilities(z: Array) -> Array:
    """The log of `class_probabilities`, which stays finite where those round to 0."""
    return special.log_expit(z * [-1, 1]) if z.shape[1] == 1 else special.log_softmax(z, axis=1)


def log_losses(z: Array, y: Array) -> Array:
    """Each row's negative log-likelihood. `y` is a column of class numbers."""
    return -np.take_along_axis(log_probabilities(z), y.astype(int), axis=1)[:, 0]


def residuals(p: Array, y: Array) -> Array:
    """`p - y` with y one-hot: the derivative of each row's loss by its logits."""
    return p - (y if p.shape[1] == 1 else y == np.arange(p.shape[1]))


def curvatures(p: Array) -> Array:
    """`diag(p) - p pᵀ`: the second derivative of each row's loss, (rows, outputs, outputs)."""
    return p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])


def against_first(by_output: Array) -> Array:
    """Logits or coefficients as log-odds against the first class, whose own column becomes 0.

    A single output is already the log-odds of class 1 against class 0.
    """
    return by_output if by_output.shape[1] == 1 else by_output - by_output[:, :1]


def centred(by_output: Array) -> Array:
    """Logits or coefficients of several classes, less their mean over the classes."""
    return by_output - by_output.mean(axis=1, keepdims=True) * (by_output.shape[1] > 1)


def contrast_matrix(outputs: int) -> Array:
    """`logits @ contrast_matrix(outputs)` are the log-odds of classes 1, 2, ... against class 0."""
    return against_first(np.eye(outputs))[:, 1 if outputs > 1 else 0 :]
