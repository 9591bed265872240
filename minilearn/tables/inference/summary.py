"""The results table: a row for each term, or a joint test for each column."""

from __future__ import annotations

from html import escape
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from minilearn.engine.checks import Array, listing
from minilearn.tables.inference.inference import FIRTH, LIKELIHOOD, Inference
from minilearn.tables.terms import Curve, Indicator
from minilearn.tables.terms.encoding import Encoding

ESTIMATES = {FIRTH: "Firth's estimates", LIKELIHOOD: "Maximum likelihood estimates"}


class Summary(pd.DataFrame):
    """A DataFrame that prints, above itself, what its coefficients are the log-odds of."""

    @property
    def _constructor(self) -> type[Summary]:
        return Summary

    def __repr__(self) -> str:
        table = self.to_string(float_format="{:.4g}".format, na_rep="", max_rows=200)
        return f"{self.attrs.get('heading', '')}\n{table}"

    def _repr_html_(self) -> str | None:
        table, heading = super()._repr_html_(), escape(self.attrs.get("heading", ""))
        return table and f"<p>{heading}</p>{table}"

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        """As pandas', but names and notes are escaped, and a number that is not there is blank."""
        return super().to_latex(*arguments, **{"escape": True, "na_rep": ""} | options)


def summary_table(classifier: Any, alpha: float, by: str) -> Summary:
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ValueError(
            f"alpha must lie between 0 and 1, not {alpha!r}. 0.05 gives 95% intervals."
        )
    if by not in ("term", "column"):
        raise ValueError(f"by must be 'term' or 'column', not {by!r}.")
    table = Summary(_by_term(classifier, alpha) if by == "term" else _by_column(classifier))
    table.attrs = _attributes(classifier, alpha, by)
    return table


def _by_term(classifier: Any, alpha: float) -> pd.DataFrame:
    encoding, inference = classifier.encoding_, classifier.inference_
    contrasts, reported = classifier.contrasts_, encoding.reported
    model = encoding.to_own_units @ classifier.coefficients_ @ contrasts.matrix
    sign = contrasts.matrix[-1, -1]  # -1 if the first of two classes is the positive one
    unknown = np.full(model.shape, np.nan)
    coef = unknown if inference.estimates is None else sign * inference.estimates + 0.0
    errors = unknown if inference.errors is None else inference.errors.copy()
    names = np.array([*encoding.coefficient_names, "intercept"], object)[[*reported, -1]]
    for place in inference.joint:
        coef[place] = errors[place] = model[place] = np.nan
        names[place] = _label(encoding, encoding.sources[reported[place]])

    df, widening = inference.freedom, 1 if inference.widening is None else inference.widening
    margin = -(ndtri(alpha / 2) if df is None else stdtrit(df, alpha / 2)) * errors * widening
    with np.errstate(all="ignore"):
        z, low, high = coef / errors, coef - margin, coef + margin
        p_values = 2 * (ndtr(-np.abs(z)) if df is None else stdtr(df, -np.abs(z / widening)))
        columns = {"coef": coef, "std_err": errors, "z": z, "p_value": p_values}
        columns |= {"ci_low": low, "ci_high": high, "odds_ratio": np.exp(coef)}
        columns |= {"odds_low": np.exp(low), "odds_high": np.exp(high), "model_coef": model}
    for place, own in inference.joint.items():
        p_values[place] = own

    columns["note"] = _notes(encoding, inference, errors)
    shown = np.roll(np.delete(np.arange(len(names)), inference.hidden), 1)
    index = pd.Index(names[shown].tolist(), name="term")
    if len(classes := contrasts.classes) > 1:
        codes, terms = index.factorize()
        places = np.arange(len(classes)).repeat(len(codes)), np.tile(codes, len(classes))
        index = pd.MultiIndex([classes, terms], places, names=["class", "term"])
    return pd.DataFrame({name: own[shown].ravel("F") for name, own in columns.items()}, index)


def _notes(encoding: Encoding, inference: Inference, errors: Array) -> Array:
    notes, places = np.empty(errors.shape, object), np.argsort(encoding.reported)
    notes.fill(inference.caveat)  # `np.full` would copy the text for each row
    of_numbers = {int(places[j]): note for j, note in _number_notes(encoding).items()}
    for place in of_numbers.keys() | inference.notes.keys():
        notes[place] = _joined(inference.notes.get(place), of_numbers.get(place), inference.caveat)
    if inference.freedom is not None:
        for cell in zip(*np.nonzero(np.isfinite(errors))):
            notes[cell] += f", t with {inference.freedom[cell]:,.1f} degrees of freedom"
            if inference.widening is not None and (more := round(inference.widening[cell] - 1, 2)):
                notes[cell] += f", interval and test widened by {more:.0%}"
    return notes


def _by_column(classifier: Any) -> pd.DataFrame:
    encoding, inference = classifier.encoding_, classifier.inference_
    effects = np.unique(encoding.sources).tolist()
    tests = np.reshape([inference.tests.get(e, [np.nan] * 3) for e in effects], (-1, 3))
    index = pd.Index([_label(encoding, effect) for effect in effects], name="column")
    of_numbers = {encoding.sources[j]: note for j, note in _number_notes(encoding, False).items()}
    notes = [
        _joined(inference.effect_notes.get(e), of_numbers.get(e), inference.caveat) for e in effects
    ]
    return pd.DataFrame(tests, index, ["chi2", "df", "p_value"]).assign(note=notes)


def _label(encoding: Encoding, effect: int) -> str:
    return ":".join(str(encoding.names[column]) for column in encoding.effects[effect])


def _joined(*notes: str | None) -> str:
    return "; ".join(dict.fromkeys(filter(None, notes)))


def _number_notes(encoding: Encoding, with_units: bool = True) -> dict[int, str]:
    """What was done to the cells of each number, by its column of the design matrix."""
    numbers = encoding.numbers
    curved = [numbers.places[term.columns[0]] for term in encoding.terms if isinstance(term, Curve)]
    notes = {
        j: f"{reading.kind}: per day"
        for j, reading in numbers.readings.items()
        if with_units and reading.kind in ("date", "duration") and j not in curved
    }
    for term in encoding.terms:
        if isinstance(term, Indicator):
            j = numbers.places[term.columns[0]]
            notes[j] = _joined(
                notes.get(j), f"{100 * term.means[0]:.3g}% {term.case}, with an indicator"
            )
    for j in np.setdiff1d(np.flatnonzero(np.isfinite(numbers.bounds).any(axis=0)), curved).tolist():
        low, high = numbers.bounds[:, j]
        notes[j] = _joined(notes.get(j), f"clipped to between {low:.4g} and {high:.4g}")
    return notes | dict.fromkeys(np.flatnonzero(numbers.std == 0).tolist(), "constant")


def _attributes(classifier: Any, alpha: float, by: str) -> dict[str, Any]:
    inference, contrasts = classifier.inference_, classifier.contrasts_
    positive = contrasts.classes[0] if len(contrasts.classes) == 1 else None
    rows = events = None
    if inference.counts is not None:
        counts = dict(zip(classifier.classes_.tolist(), map(_plain, inference.counts)))
        rows = _plain(inference.counts.sum())
        events = counts if len(counts) > 2 else counts[positive]
    attributes = {
        "positive_class": positive,
        "reference_class": contrasts.base,
        "l2": classifier.l2_,
        "l1": classifier.l1_,
        "method": inference.method,
        "approximate": inference.method not in ESTIMATES or bool(inference.joint),
        "alpha": alpha,
        "rows": rows,
        "events": events,
        "clusters": inference.clusters,
        "log_likelihood": inference.log_likelihood,
        "aic": inference.aic,
    }
    heading, encoding = _heading(inference, attributes, by), classifier.encoding_
    if encoding.by_name and (unused := set(range(len(encoding.names))) - set(encoding.used)):
        names = listing(encoding.names[i] for i in sorted(unused))
        heading += f"\nNot in the model, for the reasons in columns_: {names}."
    return attributes | {"heading": heading}


def _plain(count: float) -> float:
    return int(count) if float(count).is_integer() else float(count)


def _heading(inference: Inference, known: dict[str, Any], by: str) -> str:
    positive, events = known["positive_class"], known["events"]
    subject = "each class" if positive is None else f"the positive class {positive!r}"
    lines = [f"Log-odds of {subject} against {known['reference_class']!r}."]
    if isinstance(events, dict):
        lines.append(f"{known['rows']:,} rows in {len(events)} classes")
        lines[-1] += f" of {min(events.values()):,} to {max(events.values()):,}"
    elif events is not None:
        lines.append(f"{known['rows']:,} rows, {events:,} events")
    if inference.log_likelihood is not None:
        pseudo = "pseudo-" * (inference.aic is None)
        lines[-1] += f", {pseudo}log-likelihood {inference.log_likelihood:,.2f}"
        lines[-1] += "" if pseudo else f", AIC {inference.aic:,.2f}"
    lines[-1] = lines[-1].removesuffix(".") + "."
    what = ESTIMATES.get(inference.method, "The model's own coefficients")
    if inference.errors is None:
        lines.append(
            f"There is {inference.caveat}." if inference.method in ESTIMATES else f"{what}."
        )
    elif by == "term":
        lines.append(f"{what}, with {100 * (1 - known['alpha']):.10g}% Wald intervals.")
    else:
        lines.append(f"{what}, with a joint test of each column's terms.")
    if by == "term":
        used = [f"{name}={known[name]:.3g}" for name in ("l1", "l2") if known[name]] or ["l2=0"]
        lines[-1] += f" Predictions use model_coef, at {' and '.join(used)}."
    return "\n".join(lines)
