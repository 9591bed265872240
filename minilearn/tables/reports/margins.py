"""The summary's model as probabilities: marginal effects, and intervals for predictions.

Their errors are by the delta method. Both use only complete rows, as the summary does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from minilearn.engine import Array, Batch, budgets, matrix, rows_of
from minilearn.tables.fitting.logistic import curvatures, logits
from minilearn.tables.inference.distributions import JointEstimate
from minilearn.tables.inference.random_effects import NODE, NODE_WEIGHT
from minilearn.tables.reading.levels import UNSEEN
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import checked_batch
from minilearn.tables.reports.effects import is_withheld
from minilearn.tables.reports.results import Results, Summary, check_alpha, term_index, wald
from minilearn.tables.reports.summary import reference_level, term_names
from minilearn.tables.terms.base import Cells

STEP = 1e-5  # of a number's standard deviation, for its derivative by central differences


class Change(NamedTuple):
    """A change of one input column from `start` to `end`. If they are None, it is a derivative."""

    column: int
    start: float | None = None
    end: float | None = None


def marginal_effects(results: Results, X: Any, alpha: float, sample_weight: Any) -> Summary:
    """Each term's effect on the probability, averaged over the complete rows of X."""
    check_alpha(alpha)
    inference, known = results.inference, results.distribution("marginal_effects")
    changes, classes = _changes(results, known.has_rows), _reported_classes(results)
    rows = rows_of(X, None, sample_weight).map(partial(checked_batch, False))
    of_batch = partial(_sums, results, known, list(changes.values()))
    count, weight, sums, gradients = rows.reduce(of_batch)
    if not weight:
        raise ValueError(
            "X has no complete row to average over. Pass rows without missing values, and with "
            "the levels that the classifier was fitted on."
        )
    terms, effects = list(changes), sums / weight
    variances = known.variances(gradients.reshape(effects.size, known.coefficients.size) / weight)
    errors = np.sqrt(variances).reshape(effects.shape)
    errors[is_withheld(results)[terms]] = np.nan
    is_redundant = np.isnan(inference.estimates[terms, 0])
    effects[is_redundant] = errors[is_redundant] = np.nan
    df = inference.degrees_of_freedom[terms].min(axis=1, keepdims=True)
    widening = inference.widening[terms].max(axis=1, keepdims=True)
    p_values, low, high = wald(effects, errors * widening, df, alpha)

    columns = {"effect": effects, "std_err": errors, "p_value": p_values}
    columns |= {"ci_low": low, "ci_high": high}
    index = term_index(results.classes[classes].tolist(), term_names(results)[terms].tolist())
    table = Summary({name: cells.ravel("F") for name, cells in columns.items()}, index)
    subject = "each class" if len(classes) > 1 else repr(results.contrasts.classes[0])
    table.attrs = {
        "heading": f"Average marginal effects on the probability of {subject}, over {count:,} "
        f"complete rows.\nFrom the summary's estimates, with {100 * (1 - alpha):.10g}% intervals."
    }
    return table


def _reported_classes(results: Results) -> list[int]:
    """The positive class of two, or else all classes."""
    count = len(results.classes)
    return list(range(count)) if count > 2 else [int(results.sign > 0)]


def _changes(results: Results, has_rows: Array) -> dict[int, Change]:
    """By term, the change that its marginal effect measures. Random effects and pairs have none."""
    encoding, numbers = results.encoding, results.encoding.numbers
    by_column: dict[int, Change] = {}
    for j, column in enumerate(map(int, numbers.columns)):
        by_column[j] = Change(column, *(numbers.ranges[:, j] if numbers.is_two_valued[j] else ()))
    random = encoding.sources[encoding.reported[list(results.inference.joint)]]
    for term, span in encoding.spans.items():
        column = term.columns[0]
        if term is encoding.categories.get(column):
            reference = reference_level(results, column)
            for level in np.flatnonzero(has_rows[span] & (column not in random)).tolist():
                if level != reference:
                    by_column[span.start + level] = Change(column, reference, level)
        elif term.missing is not None and has_rows[span.start]:  # a tick box of 1 or nothing
            by_column[span.start] = Change(column, numbers.mean[numbers.index_of[column]], np.nan)
    reported = encoding.reported.tolist()
    return {term: by_column[column] for term, column in enumerate(reported) if column in by_column}


def _blocks(results: Results, known: JointEstimate, table: Table) -> Iterator[tuple[Array, Cells]]:
    """The complete rows of a table in blocks: their indices, and their cells."""
    encoding, numbers = results.encoding, results.encoding.numbers
    cells, has_missing = encoding.cells(table, "LogisticClassifier")
    design = matrix(encoding.design(cells, has_missing))
    is_complete = design.times(~known.has_rows[:, None] * 1.0)[:, 0] == 0
    for codes in cells.codes.values():
        is_complete &= codes != UNSEEN
    if has_missing:  # also in the columns that had no missing values in training
        is_complete &= ~np.isnan(cells.numbers[:, numbers.std > 0]).any(axis=1)
    width = len(numbers.std) + len(known.covariance) + len(results.classes) ** 2
    count = 1 + table.rows * width // budgets.MAX_BLOCK_CELLS
    for rows in filter(len, np.array_split(np.flatnonzero(is_complete), count)):
        block = cells.take(rows)
        yield rows, replace(block, numbers=matrix(block.numbers).dense())


def _sums(
    results: Results, known: JointEstimate, changes: list[Change], batch: Batch
) -> tuple[int, float, Array, Array]:
    """The complete rows, their weight, and the weighted sums of the effects and their gradients.

    The gradients are by the coefficients: (changes, classes, design columns and bias, contrasts).
    """
    classes = _reported_classes(results)
    count, weight, sums = 0, 0.0, np.zeros((len(changes), len(classes)))
    gradients = np.zeros((*sums.shape, *known.coefficients.shape))
    for rows, cells in _blocks(results, known, Table(batch.x, batch.first_row)):
        weights = np.ones(len(rows)) if batch.weights is None else batch.weights[rows]
        count, weight = count + int(np.sum(weights > 0)), weight + weights.sum()
        for i, (column, *ends) in enumerate(changes):
            values, factors = _ends_of(results, cells, column, *ends)
            for value, sign in zip(values, (-1, 1)):
                x = results.encoding.design(cells.replace(column, value), True)
                total, gradient = _summed_probabilities(known, classes, x, weights * factors)
                sums[i] += sign * total
                gradients[i] += sign * gradient
    return count, weight, sums, gradients


def _ends_of(results: Results, cells: Cells, column: int, start: Any, end: Any) -> tuple[Any, Any]:
    """The two values to compare in each row, and the factor for the difference that they make."""
    if start is not None:
        return (start, end), 1
    numbers, x = results.encoding.numbers, cells.number(column)
    j = numbers.index_of[column]
    # The difference is one-sided at the ends of the training range, beyond which a curve is flat.
    start = x - STEP * numbers.std[j] * (x != numbers.ranges[0, j])
    end = x + STEP * numbers.std[j] * (x != numbers.ranges[1, j])
    return (start, end), 1 / (end - start)


def _summed_probabilities(
    known: JointEstimate, classes: list[int], x: Any, weights: Array
) -> tuple[Array, Array]:
    """Each class's weighted sum of probabilities, and its gradient: (classes, columns, contrasts).

    The estimate of a random effect's level is shrunk, which would exaggerate the slopes. So each
    row is averaged over the uncertainty of its levels, by Gauss-Hermite quadrature.
    """
    variances = np.zeros(known.coefficients.shape)
    variances.flat[known.levels] = known.residual_variances * known.is_random
    z, distances = logits(x, known.coefficients), NODE * np.sqrt(logits(x, variances))
    nodes = {-1: NODE_WEIGHT, 0: 1 - 2 * NODE_WEIGHT, 1: NODE_WEIGHT} if variances.any() else {0: 1}
    total, by_logits = np.zeros(len(classes)), np.zeros((len(z), len(classes) * z.shape[1]))
    for side, fraction in nodes.items():
        p = special.softmax(_with_first_class(z + side * distances), axis=1)
        total += fraction * weights @ p[:, classes]
        by_logits += fraction * curvatures(p)[:, classes, 1:].reshape(len(z), -1) * weights[:, None]
    gradient = np.vstack([matrix(x).transposed_times(by_logits), by_logits.sum(axis=0)])
    return total, gradient.reshape(len(gradient), len(classes), -1).transpose(1, 0, 2)


def _with_first_class(log_odds: Array) -> Array:
    """Log-odds against the first class as the logits of all classes."""
    return np.insert(log_odds, 0, 0, axis=-1)


def predict_interval(results: Results, alpha: float, X: Any) -> pd.DataFrame:
    """Each row's probability with an interval, which is found on the scale of its log-odds."""
    check_alpha(alpha)
    known = results.distribution("predict_interval")
    table, classes = Table(X), _reported_classes(results)
    found = np.full((table.rows, len(classes), 3), np.nan)
    for rows, cells in _blocks(results, known, table):
        x = matrix(results.encoding.design(cells, True)).sparse()
        x = sparse.hstack([x, np.ones((len(rows), 1))], "csr")
        z, (df, widening) = _with_first_class(x @ known.coefficients), _row_corrections(results, x)
        for i, number in enumerate(classes):
            others = np.where(np.arange(z.shape[1]) == number, -np.inf, z)
            log_odds = z[:, number] - special.logsumexp(others, axis=1)
            # The derivative of those log-odds by each contrast, and so by each coefficient.
            slopes = ((others == -np.inf) - special.softmax(others, axis=1))[:, 1:]
            gradients = sparse.kron(x, np.ones((1, slopes.shape[1])), "coo")
            gradients.data = gradients.data * slopes[gradients.row, gradients.col % slopes.shape[1]]
            _, low, high = wald(log_odds, widening * np.sqrt(known.variances(gradients)), df, alpha)
            found[rows, i] = special.expit(np.column_stack([log_odds, low, high]))
    columns = pd.Index(["probability", "ci_low", "ci_high"])
    if len(classes) > 1:
        columns = pd.MultiIndex.from_product([results.classes, columns], names=["class", None])
    index = None if table.names is None else table.X.index
    return pd.DataFrame(found.reshape(table.rows, len(columns)), index, columns)


def _row_corrections(results: Results, x: Any) -> tuple[Array, Array]:
    """For each row of x, the fewest degrees of freedom and the largest widening among its terms."""
    inference, columns = results.inference, np.append(results.encoding.reported, -1)
    df, widening = np.full(x.shape[1], np.inf), np.ones(x.shape[1])
    df[columns], widening[columns] = inference.degrees_of_freedom.min(1), inference.widening.max(1)
    # A model-based variance shows by itself which rows a separating term leaves unknown.
    is_model_based = np.isinf(df[columns]) & (inference.aic is not None)
    widening[columns[is_withheld(results) & ~is_model_based]] = np.nan
    starts = x.indptr[:-1]  # no row is empty, since each has the intercept
    df, widening = df[x.indices], widening[x.indices]
    return np.minimum.reduceat(df, starts), np.maximum.reduceat(widening, starts)
