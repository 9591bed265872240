"""Coefficients and effects in the user's own units, with their uncertainty."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr, ndtri

from minilearn.arrays import Array
from minilearn.tables.cells import DAY
from minilearn.tables.encoding import Encoding

Z_95 = float(ndtri(0.975))
APPROXIMATE = (
    "approximate: the penalty shrinks estimates and intervals towards 0. To test, use l2=0"
)


@dataclass
class Uncertainty:
    """What is kept of the covariance. The first axis is over the classes but the first."""

    l2: float
    notes: dict[int, str]  # by term; the intercept is the last
    errors: Array | None  # of the terms as encoded, then of the intercept in the user's units
    covariances: dict[int, Array]  # of the terms of each input column that has several
    freedom: dict[int, float]  # the effective degrees of freedom of each curve

    @staticmethod
    def of(
        encoding: Encoding, root: Array | None, precision: Array, notes: Array, l2: float
    ) -> Uncertainty:
        kept = Uncertainty(l2, {i: note for i, note in enumerate(notes) if note}, None, {}, {})
        if root is None:
            return kept
        terms = encoding.terms
        intercept = root[:, -1] - (terms.shift * terms.factor) @ root[:, :-1]
        kept.errors = np.linalg.norm(np.concatenate([root[:, :-1], intercept[:, None]], 1), axis=2)
        for column in np.flatnonzero(np.bincount(terms.source) > 1).tolist():
            own = root[:, encoding.span(column)]
            kept.covariances[column] = own @ own.transpose(0, 2, 1)
        # A contrast of two classes has twice the prior variance of one class's weight.
        left = 1 - precision * np.mean(kept.errors**2, axis=0) / (2 if len(root) > 1 else 1)
        for j, curve in encoding.numbers.curves.items():
            column = int(encoding.numbers.columns[j])
            kept.freedom[column] = float(left[encoding.span(column)][: len(curve.knots)].sum())
        return kept


class Summary(pd.DataFrame):
    """A DataFrame that prints, above itself, what its coefficients are the log-odds of."""

    def __repr__(self) -> str:
        table = self.to_string(float_format="{:.4g}".format, na_rep="", max_rows=200)
        return f"{self.attrs.get('heading', '')}\n{table}"

    def _repr_html_(self) -> str | None:
        from html import escape

        table = super()._repr_html_()
        return table and f"<p>{escape(self.attrs.get('heading', ''))}</p>{table}"


def own_units(encoding: Encoding, weight: Array, bias: Array) -> tuple[Array, Array]:
    """Coefficients of shape (outputs, terms), and intercepts, for the columns as they came."""
    coefficients = weight.T * encoding.terms.factor
    return coefficients, bias - coefficients @ encoding.terms.shift


def coefficient_table(
    encoding: Encoding, weight: Array, bias: Array, uncertainty: Uncertainty, classes: list[Any]
) -> Summary:
    """`weight` and `bias` have a column for each class but the first."""
    terms = encoding.terms
    coefficients, intercepts = own_units(encoding, weight, bias)
    notes = np.array([uncertainty.notes.get(i, "") for i in range(encoding.width + 1)], object)
    # A redundant term under a penalty shares the effect, and has an error like any other.
    unknown = (notes != "") & ((notes != "redundant") | (uncertainty.l2 == 0))
    approximate = uncertainty.l2 > 0 or bool(uncertainty.freedom)
    tables = []
    for k in range(len(intercepts)):
        coef = np.append(coefficients[k], intercepts[k])
        errors = np.nan if uncertainty.errors is None else uncertainty.errors[k]
        error = np.where(unknown, np.nan, errors * np.append(terms.factor, 1))
        with np.errstate(all="ignore"):
            table = pd.DataFrame({"coef": coef, "std_err": error, "z": coef / error})
            table["p_value"] = 2 * ndtr(-np.abs(coef / error))
            table["ci_low"], table["ci_high"] = coef - Z_95 * error, coef + Z_95 * error
            table["odds_ratio"], table["note"] = np.exp(coef), notes
        for j, kind in encoding.numbers.kinds.items():
            row = encoding.span(encoding.numbers.columns[j]).start
            table.loc[row, "note"] = notes[row] or f"{kind}: per day"
        for column, freedom in uncertainty.freedom.items():
            row = encoding.span(column).start
            p_value, swing = _curve_test(encoding, weight[:, k], uncertainty, column, k)
            table.iloc[row, :-1] = np.nan
            table.loc[row, "p_value"] = np.nan if unknown[row] else p_value
            described = f"curve: spans {swing:.2f} in log-odds, {freedom:.1f} degrees of freedom"
            table.loc[row, "note"] = f"{notes[row]} {described}".strip()
        table.index = pd.Index([*terms.names, "intercept"], name="term")
        tables.append(table.iloc[[-1, *np.flatnonzero(~terms.is_ramp)]])
    many = len(classes) > 2
    summary = Summary(pd.concat(tables, keys=classes[1:], names=["class"]) if many else tables[0])
    if uncertainty.errors is None:
        errors_are = "not computed for so many terms"
    else:
        errors_are = APPROXIMATE if approximate else "the textbook ones"
    positive = "each class" if many else f"the positive class {classes[1]!r}"
    summary.attrs = {
        "positive_class": None if many else classes[1],
        "reference_class": classes[0],
        "l2": uncertainty.l2,
        "approximate": approximate,
        "heading": f"Log-odds of {positive} against {classes[0]!r}, l2={uncertainty.l2:.3g}.\n"
        f"Standard errors are {errors_are}.",
    }
    return summary


def _curve_test(
    encoding: Encoding, weight: Array, uncertainty: Uncertainty, column: int, k: int
) -> tuple[float, float]:
    """A Wald test of the curve against a flat line, in as many directions as it has freedom."""
    j = int(np.searchsorted(encoding.numbers.columns, column))
    rows = _number_rows(encoding, j, encoding.numbers.curves[j].knots)
    rows -= rows.mean(axis=0)
    effect = rows @ weight[encoding.span(column)]
    variances, directions = np.linalg.eigh(rows @ uncertainty.covariances[column][k] @ rows.T)
    rank = int(np.clip(np.ceil(uncertainty.freedom[column] - 0.05), 1, len(effect) - 1))
    statistic = np.sum((effect @ directions[:, -rank:]) ** 2 / variances[-rank:])
    return float(chdtrc(rank, statistic)), float(np.ptp(effect))


def _number_rows(encoding: Encoding, j: int, x: Array) -> Array:
    """The terms of number `j` at these values, of shape (values, terms)."""
    numbers, span = encoding.numbers, encoding.span(encoding.numbers.columns[j])
    rows = np.zeros((span.stop - span.start, len(x)))
    rows[0] = (np.where(np.isnan(x), numbers.mean[j], x) - numbers.shift[j]) * numbers.factor[j]
    encoding.write_number(j, x, rows)
    return rows.T


def effect_table(
    encoding: Encoding, weight: Array, uncertainty: Uncertainty, column: int, classes: list[Any]
) -> pd.DataFrame:
    """One column's effect on the log-odds over its values, against that of the average row."""
    numbers, span = encoding.numbers, encoding.span(column)
    values: Any
    if levels := next((c for c in encoding.categories if c.column == column), None):
        values, rows = levels.names, np.eye(len(levels.names))[:, 1:]
    else:
        j = int(np.searchsorted(numbers.columns, column))
        values = np.linspace(numbers.ranges[0, j], numbers.ranges[1, j], 50)
        if curve := numbers.curves.get(j):
            values = np.union1d(values, curve.knots)
        values = np.append(values, [np.nan] * bool(numbers.gap_share[j]))
        rows = _number_rows(encoding, j, values)
        if numbers.kinds.get(j) == "date":
            values = pd.to_datetime(np.round(values * DAY), unit="s")
    rows = rows - encoding.terms.mean[span]
    tables = []
    for k in range(weight.shape[1]):
        effect, error = rows @ weight[span, k], np.nan
        if column in uncertainty.covariances:
            error = np.sqrt(
                np.abs(np.sum(rows @ uncertainty.covariances[column][k] * rows, axis=1))
            )
        elif uncertainty.errors is not None:
            error = np.abs(rows[:, 0]) * uncertainty.errors[k, span.start]
        if "separating" in map(uncertainty.notes.get, range(span.start, span.stop)):
            error = np.nan
        band = {"ci_low": effect - Z_95 * error, "ci_high": effect + Z_95 * error}
        tables.append(
            pd.DataFrame({"class": classes[k + 1], "value": values, "effect": effect} | band)
        )
    return pd.concat(tables, ignore_index=True)
