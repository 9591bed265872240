"""The gradients of logistic regression, derived by hand."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn.engine import inputs
from minilearn.engine.checks import Array


def logistic_gradients(
    X: Any, y: Any, W: Any, b: Any, sample_weight: Any = None, l2: float = 0.0
) -> tuple[Array, Array]:
    """`dW = X^T (p - y) / m` and `db = mean(p - y)`, at `p = sigmoid(X W + b)`, in plain NumPy.

    The results have the shapes of `W` and `b`. Weights make the means weighted, and `l2` adds
    `l2 * W` to `dW`.

    >>> logistic_gradients([[2.0]], [1], W=[[0.0]], b=[0.0])
    (array([[-1.]]), array([-0.5]))
    """
    x, W, b = inputs.as_matrix(X), np.asarray(W, float), np.asarray(b, float)
    x = x[:, None] if x.ndim == 1 else x
    m = x.shape[0]
    inputs.check_aligned(X, m, y, "y")
    weights = inputs.as_weights(sample_weight, X, m)
    weights = np.ones(m) if weights is None else weights
    inputs.check_total(m, weights.sum())
    y = inputs.as_numbers(y, "y").reshape(m, -1)
    if W.shape[:1] != x.shape[1:] or W.size != len(W) * y.shape[1] or b.size != y.shape[1]:
        raise ValueError(
            f"For X of shape {x.shape} and y of shape {y.shape}, W must have shape "
            f"{(x.shape[1], y.shape[1])} and b {y.shape[1:]}, not {W.shape} and {b.shape}."
        )
    z = x @ W.reshape(len(W), -1) + b.ravel()
    p, one_minus_p = np.exp(-np.logaddexp(0, -z)), np.exp(-np.logaddexp(0, z))
    error = (1 - y) * p - y * one_minus_p  # p - y, without cancellation in either tail
    error *= weights[:, None] / (weights.sum() * y.shape[1])
    return (x.T @ error).reshape(W.shape) + l2 * W, error.sum(axis=0).reshape(b.shape)
