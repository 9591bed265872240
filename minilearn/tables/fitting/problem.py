"""A classifier's objective: `Linear` and a link, on the design matrix of an encoding."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from minilearn.acceleration import memoized
from minilearn.engine import Array, Batch, Rows, matrix, rows_of
from minilearn.layers import Linear, Sequential, Sigmoid, Softmax
from minilearn.losses import BCELoss, CrossEntropyLoss
from minilearn.objective import Objective
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.levels import UNSEEN
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import checked_batch
from minilearn.tables.terms.encoding import Encoding

MAX_DENSE_CELLS = 2**20  # a design matrix of up to 8 MB is quickest as a dense array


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


def training_objective(
    cells: Rows, count: int, has_missing: bool, encoding: Encoding, labels: Labels
) -> Objective:
    """The loss on the training rows, without a penalty, and with its model at the base rates."""
    is_small = bool(encoding.terms) and count * encoding.size <= MAX_DENSE_CELLS
    rows = cells.map(partial(_encoded, encoding, labels, has_missing, is_small)).prepared()
    return memoized(objective_of(linear_model(base_rates(encoding.size, labels)), rows))


def held_out_objective(
    model: Sequential, encoding: Encoding, labels: Labels, *data: Any
) -> Objective:
    """The loss on new rows. `data` is X, y and perhaps weights, as the user gave them."""
    rows = rows_of(*data).map(partial(checked_batch, True))
    return objective_of(model, rows.map(partial(_read_and_encoded, encoding, labels)).prepared())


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
