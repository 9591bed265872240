"""The results tables: `summary` by term or by column, and `report` with text cells for a paper."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from minilearn.engine import Array, listing
from minilearn.tables.inference.inference import FIRTH, LIKELIHOOD
from minilearn.tables.reports.results import Results, Summary, check_alpha, term_index, wald
from minilearn.tables.terms.effects import number_notes

METHODS = {FIRTH: "Firth's estimates", LIKELIHOOD: "Maximum likelihood estimates"}
COSTLIEST = 5  # the columns with missing values that the heading names


def summary_table(results: Results, alpha: float, by: str) -> Summary:
    check_alpha(alpha)
    if by not in ("term", "column"):
        raise ValueError(f"by must be 'term' or 'column', not {by!r}.")
    table = Summary(_by_term(results, alpha) if by == "term" else _by_column(results))
    table.attrs = attributes(results, alpha, by)
    return table


def _by_term(results: Results, alpha: float) -> pd.DataFrame:
    names, columns = term_names(results), term_statistics(results, alpha)
    shown = np.roll(np.delete(np.arange(len(names)), results.inference.hidden), 1)
    index = term_index(results.contrasts.classes, names[shown].tolist())
    return pd.DataFrame({name: cells[shown].ravel("F") for name, cells in columns.items()}, index)


def term_names(results: Results) -> Array:
    """The name of each term. A joint row has the name of its effect."""
    encoding = results.encoding
    names = np.array([*encoding.coefficient_names, "intercept"], object)[[*encoding.reported, -1]]
    for term in results.inference.joint:
        names[term] = results.effect_label(encoding.sources[encoding.reported[term]])
    return names


def term_statistics(results: Results, alpha: float) -> dict[str, Array]:
    """The summary's columns, each of shape (terms, contrasts)."""
    inference = results.inference
    model = results.encoding.to_user_units @ results.coefficients @ results.contrasts.matrix
    unknown = np.full(model.shape, np.nan)
    coef = unknown if inference.estimates is None else results.sign * inference.estimates + 0.0
    errors = unknown if inference.errors is None else inference.errors.copy()
    for term in inference.joint:
        coef[term] = errors[term] = model[term] = np.nan

    df = np.inf if inference.degrees_of_freedom is None else inference.degrees_of_freedom
    widening = 1 if inference.widening is None else inference.widening
    p_values, low, high = wald(coef, errors * widening, df, alpha)
    for term, profiles in inference.profiles.items():
        ends = [
            [profile.value_at(side * ndtri(alpha / 2)) for profile in profiles] for side in (1, -1)
        ]
        low[term], high[term] = np.sort(results.sign * np.array(ends), axis=0)
        p_values[term] = [profile.p_value for profile in profiles]
    for term, joint in inference.joint.items():
        p_values[term] = joint
    with np.errstate(all="ignore"):
        columns = {"coef": coef, "std_err": errors, "z": coef / errors, "p_value": p_values}
        columns |= {"ci_low": low, "ci_high": high, "odds_ratio": np.exp(coef)}
        columns |= {"odds_low": np.exp(low), "odds_high": np.exp(high), "model_coef": model}
    return columns | {"note": _term_notes(results, errors, df, widening)}


def _term_notes(results: Results, errors: Array, df: Any, widening: Any) -> Array:
    encoding, inference = results.encoding, results.inference
    notes = np.empty(errors.shape, object)
    notes.fill(inference.caveat)  # `np.full` would copy the text for each row
    terms = np.argsort(encoding.reported)  # the numbers are the design matrix's first columns
    of_numbers = {int(terms[j]): note for j, note in _number_notes(results).items()}
    for term in of_numbers.keys() | inference.notes.keys():
        notes[term] = _joined(inference.notes.get(term), of_numbers.get(term), inference.caveat)
    for cell in zip(*np.nonzero(np.isfinite(errors) & np.isfinite(df))):
        note = f"t with {df[cell]:,.1f} degrees of freedom"
        if increase := round(np.broadcast_to(widening, errors.shape)[cell] - 1, 2):
            note += f", interval and test widened by {increase:.0%}"
        notes[cell] = _joined(notes[cell], note)
    return notes


def _by_column(results: Results) -> pd.DataFrame:
    encoding, inference = results.encoding, results.inference
    effects = np.unique(encoding.sources).tolist()
    tests = np.reshape([inference.tests.get(e, [np.nan] * 3) for e in effects], (-1, 3))
    index = pd.Index([results.effect_label(effect) for effect in effects], name="column")
    of_numbers = {encoding.sources[j]: note for j, note in _number_notes(results, False).items()}
    notes = [
        _joined(inference.effect_notes.get(e), of_numbers.get(e), inference.caveat) for e in effects
    ]
    return pd.DataFrame(tests, index, ["chi2", "df", "p_value"]).assign(note=notes)


def _number_notes(results: Results, with_units: bool = True) -> dict[int, str]:
    """By column of the design matrix. The summary drops the rows that an indicator marks."""
    encoding, notes = results.encoding, number_notes(results.encoding, with_units)
    for j in [j for j in notes if encoding.sources[j] in results.inference.missing]:
        notes[j] = notes[j].replace("with an indicator", "and those rows are left out")
    return notes


def _joined(*notes: str | None) -> str:
    return "; ".join(dict.fromkeys(filter(None, notes)))


def attributes(results: Results, alpha: float, by: str) -> dict[str, Any]:
    """A table's `attrs`: its heading, and the facts that the heading states."""
    inference, contrasts = results.inference, results.contrasts
    positive = contrasts.classes[0] if len(contrasts.classes) == 1 else None
    rows = events = None
    if inference.counts is not None:
        counts = dict(zip(results.classes.tolist(), map(_plain, inference.counts)))
        rows = _plain(inference.counts.sum())
        events = counts if len(counts) > 2 else counts[positive]
    facts = {
        "positive_class": positive,
        "reference_class": contrasts.base,
        "l2": results.l2,
        "l1": results.l1,
        "method": inference.method,
        "approximate": inference.method not in METHODS or bool(inference.joint),
        "alpha": alpha,
        "rows": rows,
        "events": events,
        "left_out": _plain(inference.left_out),
        "clusters": inference.clusters,
        "log_likelihood": inference.log_likelihood,
        "aic": inference.aic,
    }
    subject = "each class" if positive is None else f"the positive class {positive!r}"
    lines = [f"{'Odds' if by == 'report' else 'Log-odds'} of {subject} against {contrasts.base!r}."]
    lines += [_rows_line(facts), _left_out_line(results), _method_line(results, alpha, by)]
    encoding = results.encoding
    if encoding.by_name and (unused := set(range(len(encoding.names))) - set(encoding.used)):
        names = listing(encoding.names[i] for i in sorted(unused))
        lines.append(f"Not in the model, for the reasons in columns_: {names}.")
    return facts | {"heading": "\n".join(filter(None, lines))}


def _plain(count: float) -> float:
    return int(count) if float(count).is_integer() else float(count)


def _rows_line(facts: dict[str, Any]) -> str:
    if (events := facts["events"]) is None:
        return ""
    if isinstance(events, dict):
        sizes = f"{min(events.values()):,} to {max(events.values()):,}"
        line = f"{facts['rows']:,} rows in {len(events)} classes of {sizes}"
    else:
        line = f"{facts['rows']:,} rows, {events:,} events"
    if facts["aic"] is not None:
        line += f", log-likelihood {facts['log_likelihood']:,.2f}, AIC {facts['aic']:,.2f}"
    elif facts["log_likelihood"] is not None:
        line += f", pseudo-log-likelihood {facts['log_likelihood']:,.2f}"
    return line + "."


def _left_out_line(results: Results) -> str:
    encoding, inference = results.encoding, results.inference
    if not inference.left_out:
        return ""
    costs = sorted(inference.missing.items(), key=lambda item: -item[1])
    named = [f"{encoding.names[i]!r} ({_plain(rows):,})" for i, rows in costs[:COSTLIEST]]
    others = f" and {len(costs) - COSTLIEST:,} more columns" if costs[COSTLIEST:] else ""
    is_far = any(t.marks_far_values and t.columns[0] in inference.missing for t in encoding.terms)
    return (
        f"{_plain(inference.left_out):,} more rows are left out for missing"
        f"{' or far-off' if is_far else ''} values, in {', '.join(named)}{others}."
    )


def _method_line(results: Results, alpha: float, by: str) -> str:
    inference, level = results.inference, f"{100 * (1 - alpha):.10g}%"
    method = METHODS.get(inference.method, "The model's own coefficients")
    if inference.errors is None:
        line = f"There is {inference.caveat}." if inference.method in METHODS else f"{method}."
    elif by == "column":
        line = f"{method}, with a joint test of each column's terms."
    else:
        profiled = ", and profile likelihood for separating terms" if inference.profiles else ""
        line = f"{method}, with {level} Wald intervals{profiled}."
    if by != "term":
        return line
    strengths = {"l1": results.l1, "l2": results.l2}
    used = [f"{name}={strength:.3g}" for name, strength in strengths.items() if strength]
    return f"{line} Predictions use model_coef, at {' and '.join(used or ['l2=0'])}."


def report_table(results: Results, units: Any, alpha: float) -> Summary:
    """The summary as text, without the intercept and with a row for each reference level."""
    check_alpha(alpha)
    encoding, inference = results.encoding, results.inference
    steps, rows = _steps(results, units), _report_rows(results)
    names, statistics = term_names(results), term_statistics(results, alpha)
    terms = dict(zip(encoding.reported.tolist(), range(len(names))))
    labels = [names[terms[c]] if c in terms else encoding.coefficient_names[c] for c in rows]
    for i, column in enumerate(rows):
        if steps[column] != 1 and terms[column] not in inference.joint:
            labels[i] += f" (per {steps[column]:,.10g})"
    cells = []
    for contrast, name in enumerate(results.contrasts.classes):
        event = results.classes.tolist().index(name)
        for column, (counts, is_reference) in rows.items():
            row = [f"{_plain(round(n, 6)):,}" for n in (counts.sum(), counts[event])]
            if is_reference:
                lost = _plain(inference.missing.get(encoding.sources[column], 0))
                note = f"{lost:,} rows with a missing value are left out" if lost else ""
                cells.append([*row, "1 (reference)", "", _joined(note, inference.caveat)])
                continue
            found = {key: values[terms[column], contrast] for key, values in statistics.items()}
            log_odds = np.array([found["coef"], found["ci_low"], found["ci_high"]]) * steps[column]
            cells.append([*row, _odds_cell(log_odds), _p_cell(found["p_value"]), found["note"]])
    header = ["n", "events", f"odds ratio ({100 * (1 - alpha):.10g}% CI)", "p", "note"]
    table = Summary(cells, term_index(results.contrasts.classes, labels), header)
    table.attrs = attributes(results, alpha, "report")
    return table if table["note"].ne("").any() else table.drop(columns="note")


def _steps(results: Results, units: Any) -> Array:
    """For each column of the design matrix, the change that its odds ratio is reported for."""
    encoding, steps = results.encoding, np.ones(results.encoding.size)
    if not isinstance(units, Mapping | None):
        raise TypeError(f"units must be a dict such as {{'income': 10_000}}, not {units!r}.")
    for name, step in (units or {}).items():
        if (column := encoding.find(name, "units")) not in encoding.numbers.index_of:
            raise ValueError(f"units names {name!r}, which the model does not use as a number.")
        if isinstance(step, bool) or not (isinstance(step, Real) and 0 < float(step) < np.inf):
            raise ValueError(f"The unit of {name!r} must be a number above 0, not {step!r}.")
        pairs = [i for i, pair in enumerate(encoding.effects) if len(pair) > 1 and column in pair]
        steps[np.isin(encoding.sources, pairs)] *= float(step)
        steps[encoding.numbers.index_of[column]] *= float(step)
    return steps


def _report_rows(results: Results) -> dict[int, tuple[Array, bool]]:
    """The design columns to report, in order: their rows of each class, and whether each is a
    reference level. A level or an indicator counts the rows that have it, and a number all rows."""
    encoding, inference, numbers = results.encoding, results.inference, results.encoding.numbers
    has_rows = results.distribution("report").has_rows
    counts = np.tile(inference.counts, (encoding.size, 1))
    for j in np.flatnonzero(numbers.is_two_valued & (numbers.std > 0)):
        low, high = (numbers.ranges[:, j] - numbers.shift[j]) * numbers.factor[j]
        counts[j] = ((inference.column_sums[j] - low * inference.counts) / (high - low)).round(3)
    joint = encoding.reported[list(inference.joint)]
    shown = np.delete(encoding.reported, inference.hidden)
    by_effect: dict[int, list[int]] = {}
    for column in shown.tolist():
        by_effect.setdefault(encoding.sources[column], []).append(column)
    references = set()
    for term, span in encoding.spans.items():
        if len(term.columns) > 1 or np.isin(joint, np.arange(span.start, span.stop)).any():
            continue
        counts[span] = inference.column_sums[span]
        if category := encoding.categories.get(term.columns[0]):
            reference = reference_level(results, term.columns[0])
            order = _level_order(category.levels, reference)
            by_effect[term.columns[0]] = [span.start + level for level in order]
            references.add(span.start + reference)
    columns = [column for effect in sorted(by_effect) for column in by_effect[effect]]
    return {c: (counts[c], c in references) for c in columns if has_rows[c] or c < len(numbers.std)}


def reference_level(results: Results, column: int) -> int:
    """The level that the summary compares a column's other levels with."""
    category = results.encoding.categories[column]
    assert category.reference is not None
    sizes = results.inference.column_sums[results.encoding.spans[category]].sum(axis=1)
    return category.reference if sizes[category.reference] else int(sizes.argmax())


def _level_order(levels: Any, reference: int) -> list[int]:
    """As declared; or else by value; or else the reference and then by name. A pool comes last."""
    names = pd.Series(levels.names)
    if levels.is_ordered:
        return names.index.tolist()
    is_pool, values = names.str.fullmatch(r"\(\w+\)"), pd.to_numeric(names, errors="coerce")
    if values[~is_pool].notna().all():
        return values.sort_values(kind="stable").index.tolist()
    return sorted(names.index, key=lambda i: (i != reference, is_pool[i], names[i].casefold()))


def _odds_cell(log_odds: Array) -> str:
    """Such as "2.67 (1.25 to 5.70)", with more decimals if it takes them to tell the ends apart."""
    with np.errstate(over="ignore"):
        ratio, low, high = np.exp(log_odds)
    if np.isnan(low):
        return "" if np.isnan(ratio) else _rounded(ratio, 2)
    decimals = int(np.clip(np.ceil(-np.log10(np.ptp(log_odds) / 2)), 2, 12))
    return "{} ({} to {})".format(*(_rounded(value, decimals) for value in (ratio, low, high)))


def _rounded(value: float, decimals: int) -> str:
    """With that many decimals, or with two significant digits if it is very small or large."""
    return f"{value:,.{decimals}f}" if 0.1 <= value < 1e6 else f"{value:#.2g}"


def _p_cell(p_value: float) -> str:
    return "" if np.isnan(p_value) else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
