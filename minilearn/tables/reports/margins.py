"""The summary's model as probabilities: marginal effects, and intervals for predictions.

Their errors are by the delta method. Both use only complete rows, as the summary does.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from minilearn.engine import Array, Batch, budgets, matrix, rows_of
from minilearn.tables.fitting.logistic import curvatures, logits
from minilearn.tables.inference.distributions import JointEstimate
from minilearn.tables.reading.levels import UNSEEN
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import checked_batch
from minilearn.tables.reports.results import Results, Summary, check_alpha, term_table, wald
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.kinds import MISSING

STEP = 1e-5  # of a number's standard deviation, for its derivative by central differences

Change = tuple[int, Any]  # an input column, and the two values to compare, or None for a derivative


def marginal_effects(
    results: Results, X: Any, alpha: float, sample_weight: Any, units: Any
) -> Summary:
    """Each term's effect on the probability, averaged over the complete rows of X."""
    level, known = check_alpha(alpha), results.distribution("marginal_effects")
    (names, steps), classes = results.labels(units), _reported_classes(results)
    changes = _changes(results, known.has_rows, steps)
    rows = rows_of(X, None, sample_weight).map(partial(checked_batch, False))
    count, weight, sums, gradients = rows.reduce(partial(_sums, results, known, changes))
    if not weight:
        raise ValueError(
            "X has no complete row to average over. Pass rows without missing values, and with "
            "the levels that the classifier was fitted on."
        )
    columns = list(changes)
    factors = steps[columns, None] / weight
    factors[np.isnan(results.estimates[columns, 0])] = np.nan  # redundant terms
    variances = known.variances(gradients.reshape(sums.size, known.coefficients.size))
    effects, errors = factors * sums, factors * np.sqrt(variances).reshape(sums.shape)
    df, widening = results.df[columns].min(axis=1), results.widening[columns].max(axis=1)
    errors[np.isnan(widening)] = np.nan
    found = effects, errors, *wald(effects, errors * widening[:, None], df[:, None], alpha)
    cells = dict(zip(["effect", "std_err", "p_value", "ci_low", "ci_high"], found))
    table = term_table(results.classes[classes].tolist(), names[columns], cells)
    subject = "each class" if len(classes) > 1 else repr(results.contrasts.classes[0])
    table.attrs["heading"] = (
        f"Average marginal effects on the probability of {subject}, over {count:,} complete rows.\n"
        f"From the summary's estimates, with {level} intervals."
    )
    return table


def _reported_classes(results: Results) -> list[int]:
    """The positive class of two, or else all classes."""
    count = len(results.classes)
    return list(range(count)) if count > 2 else [int(results.sign > 0)]


def _changes(results: Results, has_rows: Array, steps: Array) -> dict[int, Change]:
    """What to measure, by column of the design matrix. Random effects and pairs get nothing."""
    encoding, numbers, changes = results.encoding, results.encoding.numbers, dict[int, Change]()
    for column, j in numbers.index_of.items():
        is_indicator = numbers.is_two_valued[j] and steps[j] == 1
        changes[j] = column, numbers.ranges[:, j] if is_indicator else None
    for column, reference in results.reference_levels().items():
        span = encoding.spans[encoding.categories[column]]
        for level in set(np.flatnonzero(has_rows[span]).tolist()) - {reference}:
            changes[span.start + level] = column, (reference, level)
    for term, span in encoding.spans.items():
        if term.case == MISSING and has_rows[span.start]:  # a tick box of 1 or nothing
            changes[span.start] = term.column, (numbers.mean[numbers.index_of[term.column]], np.nan)
    return {column: changes[column] for column in encoding.reported.tolist() if column in changes}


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
        yield rows, Cells(matrix(block.numbers).dense().astype(float), block.index_of, block.codes)


def _sums(
    results: Results, known: JointEstimate, changes: dict[int, Change], batch: Batch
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
        for i, change in enumerate(changes.values()):
            for changed, factors in _differences(results, cells, *change):
                x = results.encoding.design(changed, True)
                total, gradient = _summed_probabilities(known, classes, x, weights * factors)
                sums[i] += total
                gradients[i] += gradient
    return count, weight, sums, gradients


def _differences(results: Results, cells: Cells, column: int, ends: Any) -> Iterator[Any]:
    """The cells before and after a change, each with the factor for its probabilities."""
    numbers, width = results.encoding.numbers, 1
    if ends is None:
        j, x = numbers.index_of[column], cells.number(column)
        # The difference is one-sided at the ends of the range, beyond which a curve is flat.
        below, above = STEP * numbers.std[j] * (x != numbers.ranges[:, [j]])
        ends = x - below, x + above
        width = ends[1] - ends[0]
    for sign, value in zip((-1, 1), ends):
        changed = Cells(cells.numbers.copy(), cells.index_of, cells.codes)
        if column in cells.codes:
            changed.codes = {**cells.codes, column: np.full(cells.shape[0], value)}
        else:
            changed.numbers[:, cells.index_of[column]] = value
        yield changed, sign / width


def _summed_probabilities(
    known: JointEstimate, classes: list[int], x: Any, weights: Array
) -> tuple[Array, Array]:
    """Each class's weighted sum of probabilities, and its gradient: (classes, columns, contrasts).

    The estimate of a random effect's level is shrunk, which would exaggerate the slopes. So each
    row is averaged over the uncertainty of its levels, by three-point Gauss-Hermite quadrature.
    """
    variances = np.zeros(known.coefficients.shape)
    variances.flat[known.levels] = known.residual_variances * known.is_random
    z, deviations = logits(x, known.coefficients), np.sqrt(logits(x, variances))
    nodes, masses = special.roots_hermitenorm(3 if variances.any() else 1)
    total, by_logits = np.zeros(len(classes)), np.zeros((len(z), len(classes) * z.shape[1]))
    for node, fraction in zip(nodes, masses / masses.sum()):
        p = special.softmax(np.insert(z + node * deviations, 0, 0, axis=1), axis=1)
        total += fraction * weights @ p[:, classes]
        by_logits += fraction * curvatures(p)[:, classes, 1:].reshape(len(z), -1) * weights[:, None]
    gradient = np.vstack([matrix(x).transposed_times(by_logits), by_logits.sum(axis=0)])
    return total, gradient.reshape(len(gradient), len(classes), -1).transpose(1, 0, 2)


def predict_interval(results: Results, alpha: float, X: Any) -> pd.DataFrame:
    """Each row's probability with an interval, which is found on the scale of its log-odds."""
    check_alpha(alpha)
    known = results.distribution("predict_interval")
    table, classes = Table(X), _reported_classes(results)
    found = np.full((table.rows, len(classes), 3), np.nan)
    df, widening = results.df.min(axis=1), results.widening.max(axis=1)
    if results.inference.aic is not None:  # a model-based variance shows by itself what is unknown
        widening[np.isinf(df)] = 1
    for rows, cells in _blocks(results, known, table):
        x = matrix(results.encoding.design(cells, True)).sparse()
        x = sparse.hstack([x, np.ones((len(rows), 1))], "csr")
        # Each row gets the fewest degrees of freedom and the largest widening among its terms.
        row_df = np.minimum.reduceat(df[x.indices], x.indptr[:-1])
        row_widening = np.maximum.reduceat(widening[x.indices], x.indptr[:-1])
        z = np.insert(x @ known.coefficients, 0, 0, axis=1)  # the first class has the logit 0
        for i, number in enumerate(classes):
            others = np.where(np.arange(z.shape[1]) == number, -np.inf, z)
            log_odds = z[:, number] - special.logsumexp(others, axis=1)
            # The derivative of those log-odds by each contrast, and so by each coefficient.
            slopes = ((others == -np.inf) - special.softmax(others, axis=1))[:, 1:]
            gradients = sparse.kron(x, np.ones((1, slopes.shape[1])), "coo")
            gradients.data = gradients.data * slopes[gradients.row, gradients.col % slopes.shape[1]]
            errors = row_widening * np.sqrt(known.variances(gradients))
            _, low, high = wald(log_odds, errors, row_df, alpha)
            found[rows, i] = special.expit(np.column_stack([log_odds, low, high]))
    columns = pd.Index(["probability", "ci_low", "ci_high"])
    if len(classes) > 1:
        columns = pd.MultiIndex.from_product([results.classes, columns], names=["class", None])
    index = None if table.names is None else table.X.index
    return pd.DataFrame(found.reshape(table.rows, len(columns)), index, columns)
