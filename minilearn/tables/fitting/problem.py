"""A classifier's objective: `Linear` and a link, on the design matrix of an encoding."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from minilearn.acceleration import memoized
from minilearn.engine.budgets import BLOCK_CELLS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Batch, Rows
from minilearn.engine.sources import rows_of
from minilearn.layers import Linear, Sequential, Sigmoid, Softmax
from minilearn.losses import BCELoss, CrossEntropyLoss
from minilearn.objective import Objective
from minilearn.tables.reading.counts import UNSEEN
from minilearn.tables.reading.labels import Labels
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import checked_batch
from minilearn.tables.terms.encoding import Encoding


def linear_model(coefficients: Array) -> Sequential:
    """From a row of weights for each column and then the biases, which is also its vector."""
    linear = Linear(len(coefficients) - 1, coefficients.shape[1], rng=0)
    linear.set_parameters({"weight": coefficients[:-1], "bias": coefficients[-1]})
    return Sequential(linear, Sigmoid() if coefficients.shape[1] == 1 else Softmax())


def base_rates(size: int, labels: Labels) -> Array:
    """The coefficients that give every row the shares of the classes."""
    log_shares = np.log(labels.shares)
    bias = np.diff(log_shares) if len(log_shares) == 2 else log_shares - log_shares.mean()
    return np.vstack([np.zeros((size, len(bias))), bias])


def objective_of(model: Sequential, rows: Rows) -> Objective:
    return Objective(model, BCELoss() if model[0].bias.shape == (1,) else CrossEntropyLoss(), rows)


def training_objective(
    cells: Rows, count: int, has_gaps: bool, encoding: Encoding, labels: Labels
) -> Objective:
    """At the base rates, without a penalty. A small design matrix is quickest as a dense one."""
    is_small = bool(encoding.terms) and count * encoding.size <= BLOCK_CELLS
    rows = cells.map(partial(_encoded, encoding, labels, has_gaps, is_small)).prepared()
    return memoized(objective_of(linear_model(base_rates(encoding.size, labels)), rows))


def held_out_objective(
    model: Sequential, encoding: Encoding, labels: Labels, *data: Any
) -> Objective:
    """Over rows that the encoding was not learned from."""
    rows = rows_of(*data).map(partial(checked_batch, True))
    return objective_of(model, rows.map(partial(_read_and_encoded, encoding, labels)).prepared())


def _read_and_encoded(encoding: Encoding, labels: Labels, batch: Batch) -> Batch:
    cells, has_gaps = encoding.cells(Table(batch.x, batch.first_row), "LogisticClassifier")
    return _encoded(encoding, labels, has_gaps, False, batch._replace(x=cells))


def _encoded(
    encoding: Encoding, labels: Labels, has_gaps: bool, dense: bool, batch: Batch
) -> Batch:
    codes = labels.read(batch.y)
    unseen = codes == UNSEEN if batch.weights is None else (codes == UNSEEN) & (batch.weights > 0)
    if unseen.any():
        raise labels.unknown(batch.y, unseen)
    x = encoding.design(batch.x, has_gaps)
    return batch._replace(x=matrix(x).dense() if dense else x, y=np.maximum(codes, 0)[:, None])
