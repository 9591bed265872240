"""What each column does to the log-odds: over its values, in given rows, and on the whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from minilearn.engine.budgets import SAMPLE_ROWS
from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.engine.rows import Rows
from minilearn.tables.fitted import Fit
from minilearn.tables.reading.dates import DAY
from minilearn.tables.reading.labels import Contrasts
from minilearn.tables.reading.readings import NUMBER
from minilearn.tables.terms import Curve, Indicator, Pair
from minilearn.tables.terms.base import Cells
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.indicator import FAR_ABOVE, FAR_BELOW, MISSING
from minilearn.tables.terms.margin import Margin, NumberMargin
from minilearn.tables.terms.numbers import Numbers

Z_95 = float(ndtri(0.975))
GRID_POINTS, PAIR_POINTS = 50, 11  # along a number, for its own effect and for a pair's
MOST_GRID_CELLS = 2**24  # values times coefficients: 128 MB
MOST_JOINT = 200  # coefficients of one effect whose covariance is kept; of more, only variances
SPREAD_ROWS = SAMPLE_ROWS // 4  # they give a standard deviation to about 1%


@dataclass
class Posterior:
    """What is kept of the coefficients' covariance. The first axis is over the contrasts."""

    variances: Array  # NaN where they are unknown; of many levels, those of each about the average
    covariances: dict[int, Array]  # of each effect that has several coefficients

    @staticmethod
    def of(fit: Fit) -> Posterior:
        encoding, curvature, total = fit.encoding, fit.curvature, fit.priors.total
        contrasts = fit.contrasts.matrix.T
        variances = np.full((len(contrasts), encoding.size), np.nan)
        covariances: dict[int, Array] = {}
        if not curvature.is_formed:
            return Posterior(variances, covariances)
        sizes, k = np.bincount(encoding.sources), fit.priors.outputs
        joint = {
            e: np.flatnonzero(encoding.sources == e)
            for e in np.flatnonzero((sizes > 1) & (sizes <= MOST_JOINT)).tolist()
        }
        blocks = curvature.inverse_blocks(
            [(own[:, None] * k + np.arange(k)).ravel() for own in joint.values()]
        )
        for (effect, own), block in zip(joint.items(), blocks):
            block = block.reshape(len(own), k, len(own), k)
            covariances[effect] = (
                np.einsum("ca,iajb,cb->cij", contrasts, block, contrasts, optimize=k > 1) / total
            )
        alone = np.flatnonzero(~np.isin(encoding.sources, list(joint)))
        chosen = sparse.eye_array(encoding.size + 1, format="csr")[alone]
        of_alone = curvature.variances(sparse.kron(chosen, contrasts, "csr")) / total
        variances[:, alone] = of_alone.reshape(len(alone), len(contrasts)).T
        for c, contrast in enumerate(contrasts):
            for effect in np.flatnonzero(sizes > MOST_JOINT).tolist():
                means = np.append(encoding.means * (encoding.sources == effect), 0)
                with_mean = (
                    curvature.solve(np.kron(means, contrast)).reshape(-1, k) @ contrast / total
                )
                own = np.flatnonzero(encoding.sources == effect)
                variances[c, own] += means @ with_mean - 2 * with_mean[own]
        for effect in np.unique(encoding.sources[fit.separating]).tolist():
            variances[:, encoding.sources == effect] = np.nan
            covariances.pop(effect, None)
        return Posterior(variances, covariances)

    def to_saved(self) -> dict[str, Any]:
        return {"variances": self.variances, "covariances": self.covariances}

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Posterior:
        return Posterior(saved["variances"], saved["covariances"])


def effect_spreads(fit: Fit) -> Array:
    return spreads(fit.encoding, fit.coefficients[:-1], fit.objective.rows)


def spreads(encoding: Encoding, weight: Array, rows: Rows) -> Array:
    """The standard deviation of each effect over the training rows, or a sample of them.

    With several classes, it is the root of the variances' sum, about the mean over the classes.
    """
    count = len(encoding.numbers.columns)
    weight = weight - weight.mean(axis=1, keepdims=True) * (weight.shape[1] > 1)
    squares = np.zeros(len(encoding.effects))
    squares[encoding.numbers.columns] = (weight[:count] ** 2).sum(axis=1) * (
        encoding.numbers.std * encoding.numbers.factor
    ) ** 2
    for i, category in encoding.categories.items():
        own = weight[encoding.spans[category]]
        squares[i] = category.means @ ((own - category.means @ own) ** 2).sum(axis=1)
    if others := sorted(set(encoding.sources[count:].tolist()) - set(encoding.categories)):
        rows = rows.sample(SPREAD_ROWS)
        block = rows.batch.block(slice(0, rows.shape[0]))
        for effect in others:
            values = matrix(block.x).times(weight * (encoding.sources == effect)[:, None])
            squares[effect] = np.sum(matrix(values).moments(block.weights).std ** 2)
    return np.sqrt(squares)


def row_effects(encoding: Encoding, weight: Array, cells: Cells, has_gaps: bool) -> Array:
    """Each effect in each row, less that of the average training row: (rows, outputs, effects)."""
    numbers = encoding.numbers
    values = matrix(numbers.design(cells.numbers, has_gaps)).dense() - numbers.means
    parts = np.zeros((len(values), weight.shape[1], len(encoding.effects)))
    parts[:, :, numbers.columns] = values[:, None, :] * weight[: len(numbers.columns)].T
    for term, span in encoding.spans.items():
        parts[:, :, encoding.sources[span.start]] += term.effect(cells, weight[span])
    return parts


def effect_table(
    encoding: Encoding, weight: Array, posterior: Posterior, contrasts: Contrasts, effect: int
) -> pd.DataFrame:
    """One effect on the log-odds over its values, against that of the average row."""
    columns = encoding.effects[effect]
    values, rows = _grid(encoding, *columns) if len(columns) == 1 else _pair_grid(encoding, columns)
    own = np.flatnonzero(encoding.sources == effect)
    means, tables = encoding.means[own], []
    for c, (name, contrast) in enumerate(zip(contrasts.classes, contrasts.matrix.T)):
        slopes = weight[own] @ contrast
        if effect in posterior.covariances:
            centred = rows.toarray() - means
            variances = np.sum(centred @ posterior.covariances[effect][c] * centred, axis=1)
        elif len(own) == 1:
            variances = (rows.toarray()[:, 0] - means) ** 2 * posterior.variances[c, own]
        else:
            variances = rows @ posterior.variances[c, own] if rows.shape[0] == len(own) else np.nan
        middle, error = rows @ slopes - means @ slopes, Z_95 * np.sqrt(np.abs(variances))
        band = {"effect": middle, "ci_low": middle - error, "ci_high": middle + error}
        axes = {key: own for key, own in values.items() if key != "note"}
        tables.append(pd.DataFrame({"class": name} | axes | band | values))
    return pd.concat(tables, ignore_index=True)


def _grid(encoding: Encoding, column: int) -> tuple[dict[str, Any], Any]:
    """The values at which to show a column's effect, and their rows of the design matrix."""
    if category := encoding.categories.get(column):
        return {"value": category.levels.names, "note": ""}, sparse.eye_array(
            len(category.means), format="csr"
        )
    numbers, j, terms = (
        encoding.numbers,
        encoding.numbers.places[column],
        encoding.terms_of((column,)),
    )
    x = _along(numbers, j, GRID_POINTS)
    x = np.unique(np.concatenate([x, *(term.knots for term in terms if isinstance(term, Curve))]))
    cases = [term.case for term in terms if isinstance(term, Indicator)]
    shown = np.append(x, [np.nan] * len(cases))
    x = np.append(x, [{FAR_BELOW: -np.inf, FAR_ABOVE: np.inf}.get(case, np.nan) for case in cases])
    line = (
        np.where(np.isnan(x), numbers.mean[j], x).clip(*numbers.bounds[:, j]) - numbers.shift[j]
    ) * numbers.factor[j]
    cells = Cells(x[:, None], {column: 0}, {})
    rows = sparse.hstack(
        [sparse.csr_array(line[:, None]), *(term.design(cells) for term in terms)], "csr"
    )
    notes = [""] * (len(x) - len(cases)) + cases
    return {"value": _as_given(encoding, column, shown), "note": notes}, rows


def _pair_grid(encoding: Encoding, columns: tuple[int, ...]) -> tuple[dict[str, Any], Any]:
    """The same for a pair: each value of its first column with each of its second."""
    (pair,) = encoding.terms_of(columns)
    assert isinstance(pair, Pair)
    (first, first_shown), (second, second_shown) = (_axis(encoding, m) for m in pair.margins)
    if len(first) * len(second) * len(pair.means) > MOST_GRID_CELLS:
        raise ValueError(
            f"This pair has {len(first):,} by {len(second):,} values, which are too many to list. "
            "Use explain(X) on the rows of interest."
        )
    i, j = np.indices((len(first), len(second))).reshape(2, -1)
    rows = sparse.csr_array(pair.on_grid(first, second).reshape(len(i), -1))
    return {"value": first_shown[i], "second_value": second_shown[j]}, rows


def _axis(encoding: Encoding, margin: Margin) -> tuple[Array, Any]:
    """A margin's values, as cells and as users know them, with a gap if training had any."""
    column = margin.column
    if category := encoding.categories.get(column):
        return np.arange(len(category.means)), np.array(category.levels.names, object)
    assert isinstance(margin, NumberMargin)
    numbers, j = encoding.numbers, encoding.numbers.places[column]
    x = margin.knots if len(margin.knots) > 2 else _along(numbers, j, PAIR_POINTS)
    if any(isinstance(t, Indicator) and t.case == MISSING for t in encoding.terms_of((column,))):
        x = np.append(x, np.nan)
    return x, _as_given(encoding, column, x)


def _along(numbers: Numbers, j: int, count: int) -> Array:
    low, high = numbers.ranges[:, j]
    return np.linspace(low, high, 2 if numbers.is_two_valued[j] else count)


def _as_given(encoding: Encoding, column: int, x: Array) -> Any:
    is_date = encoding.numbers.readings.get(encoding.numbers.places[column], NUMBER).kind == "date"
    return pd.to_datetime(np.round(x * DAY), unit="s") if is_date else x
