"""Logistic regression on a design matrix: its algebra on plain arrays, and its `Objective`.

`coefficients` has a row for each column of the design matrix and a last row for the biases. It has
one column, or output, for two classes, and one for each class if there are more.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import special

from minilearn.engine import Array, Batch, Rows, matrix, rows_of
from minilearn.layers import Linear, Sequential, Sigmoid, Softmax
from minilearn.losses import BCELoss, CrossEntropyLoss
from minilearn.objective import Objective
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.levels import UNSEEN
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import checked_batch
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey

MAX_DENSE_CELLS = 2**20  # a design matrix of up to 8 MB is quickest as a dense array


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


def linear_model(coefficients: Array) -> Sequential:
    """The module with these coefficients: a row for each column, and then one for the biases."""
    linear = Linear(len(coefficients) - 1, coefficients.shape[1], rng=0)
    linear.set_parameters({"weight": coefficients[:-1], "bias": coefficients[-1]})
    return Sequential(linear, Sigmoid() if coefficients.shape[1] == 1 else Softmax())


def base_rates(size: int, labels: Labels) -> Array:
    """The coefficients that give every row the classes' fractions as its probabilities."""
    logs = np.log(labels.fractions)
    bias = np.diff(logs) if len(logs) == 2 else logs - logs.mean()
    return np.vstack([np.zeros((size, len(bias))), bias])


def objective_of(model: Sequential, rows: Rows) -> Objective:
    """The mean log loss of a `linear_model` on rows of the design matrix."""
    return Objective(model, BCELoss() if model[0].bias.shape == (1,) else CrossEntropyLoss(), rows)


def design_rows(survey: Survey, count: int) -> Rows:
    """The survey's `count` training rows, as the design matrix and class numbers."""
    encoding, labels = survey.encoding, survey.labels
    assert labels is not None
    is_small = bool(encoding.terms) and count * encoding.size <= MAX_DENSE_CELLS
    encode = partial(_encoded, encoding, labels, survey.has_missing, is_small)
    return survey.cells.map(encode).prepared()


def held_out_objective(
    model: Sequential, encoding: Encoding, labels: Labels, *data: Any
) -> Objective:
    """The loss on new rows. `data` is X, y and perhaps weights, as the user gave them."""
    rows = rows_of(*data).map(partial(checked_batch, True))
    return objective_of(model, rows.map(partial(_read_and_encoded, encoding, labels)).prepared())


def with_class_numbers(labels: Labels, batch: Batch) -> Batch:
    """The batch with class numbers, and a weight for each row. A row of weight 0 gets any class."""
    weights = np.ones(len(batch.y)) if batch.weights is None else batch.weights
    return batch._replace(y=np.maximum(labels.read(batch.y), 0), weights=weights)


def _read_and_encoded(encoding: Encoding, labels: Labels, batch: Batch) -> Batch:
    cells, has_missing = encoding.cells(Table(batch.x, batch.first_row), "LogisticClassifier")
    return _encoded(encoding, labels, has_missing, False, batch._replace(x=cells))


def _encoded(
    encoding: Encoding, labels: Labels, has_missing: bool, dense: bool, batch: Batch
) -> Batch:
    """A batch of cells and labels as rows of the design matrix and class numbers."""
    codes = labels.read(batch.y)
    unseen = codes == UNSEEN if batch.weights is None else (codes == UNSEEN) & (batch.weights > 0)
    if unseen.any():
        raise labels.unknown(batch.y, unseen)
    x = encoding.design(batch.x, has_missing)
    return batch._replace(x=matrix(x).dense() if dense else x, y=np.maximum(codes, 0)[:, None])
