"""The results tables: `summary` by term or by column, and `report` with text cells for a paper."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from minilearn.engine import Array, listing
from minilearn.tables.inference.inference import FIRTH, LIKELIHOOD
from minilearn.tables.reading.levels import MISSING as BLANK
from minilearn.tables.reading.levels import OTHER
from minilearn.tables.reports.results import Results, Summary, check_alpha, term_table, wald
from minilearn.tables.terms.kinds import FAR_ABOVE, FAR_BELOW

METHODS = {FIRTH: "Firth's estimates", LIKELIHOOD: "Maximum likelihood estimates"}
COSTLIEST = 5  # the columns with missing values that the heading names


def summary_table(results: Results, alpha: float, by: str) -> Summary:
    if by not in ("term", "column"):
        raise ValueError(f"by must be 'term' or 'column', not {by!r}.")
    attributes = _attributes(results, alpha, by)
    if by == "term":
        shown = np.roll(results.shown, 1)  # the intercept comes first
        columns = {name: cells[shown] for name, cells in _statistics(results, alpha).items()}
        table = term_table(results.contrasts.classes, results.labels()[0][shown], columns)
    else:
        table = _joint_tests(results)
    table.attrs = attributes
    return table


def _joint_tests(results: Results) -> Summary:
    inference, effects = results.inference, np.unique(results.encoding.sources).tolist()
    tests = np.reshape([inference.tests.get(e, [np.nan] * 3) for e in effects], (-1, 3))
    index = pd.Index([results.effect_label(effect) for effect in effects], name="column")
    of_numbers = _number_notes(results)
    notes = [[inference.effect_notes.get(e), *of_numbers[e], inference.caveat] for e in effects]
    return Summary(tests, index, ["chi2", "df", "p_value"]).assign(note=list(map(_joined, notes)))


def _statistics(results: Results, alpha: float) -> dict[str, Array]:
    """The summary's columns, each of the shape of `results.estimates`."""
    model = results.encoding.to_user_units @ results.coefficients @ results.contrasts.matrix
    model = results.by_column(model, np.nan)
    coef, errors = results.estimates.copy(), results.errors.copy()
    coef[results.joint_columns] = errors[results.joint_columns] = model[results.joint_columns] = (
        np.nan
    )
    p_values, low, high = wald(coef, errors * results.widening, results.df, alpha)
    for column, profiles in results.profiles.items():
        low[column], high[column] = results.profile_interval(column, alpha)
        p_values[column] = [profile.p_value for profile in profiles]
    for column, joint in zip(results.joint_columns, results.inference.joint.values()):
        p_values[column] = joint
    with np.errstate(all="ignore"):
        columns = {"coef": coef, "std_err": errors, "z": coef / errors, "p_value": p_values}
        columns |= {"ci_low": low, "ci_high": high, "odds_ratio": np.exp(coef)}
        columns |= {"odds_low": np.exp(low), "odds_high": np.exp(high), "model_coef": model}
    return columns | {"note": _term_notes(results, errors)}


def _term_notes(results: Results, errors: Array) -> Array:
    inference, index_of = results.inference, results.encoding.numbers.index_of
    notes = np.empty(errors.shape, object)
    notes.fill(inference.caveat)  # `np.full` would copy the text for each row
    of_terms = {results.columns[term]: note for term, note in inference.notes.items()}
    of_numbers = {index_of[column]: parts for column, parts in _number_notes(results).items()}
    for i in of_terms.keys() | of_numbers.keys():
        notes[i] = _joined([of_terms.get(i), *of_numbers.get(i, []), inference.caveat])
    for cell in zip(*np.nonzero(np.isfinite(errors) & np.isfinite(results.df))):
        note = f"t with {results.df[cell]:,.1f} degrees of freedom"
        if increase := round(results.widening[cell] - 1, 2):
            note += f", interval and test widened by {increase:.0%}"
        notes[cell] = _joined([notes[cell], note])
    return notes


def _number_notes(results: Results) -> defaultdict[int, list[str]]:
    """How the numbers were transformed, by input column."""
    encoding, numbers, notes = results.encoding, results.encoding.numbers, defaultdict(list)
    is_straight = ~np.isin(numbers.columns, list(encoding.curves))
    for j, reading in numbers.readings.items():
        if reading.kind != "number" and is_straight[j]:
            notes[numbers.columns[j]].append(f"{reading.kind}: per day")
    for term in (term for term in encoding.terms if term.note):
        is_left_out = term.missing_index is not None and term.column in results.inference.missing
        fate = "and those rows are left out" if is_left_out else "with an indicator"
        notes[term.column].append(f"{term.note}, {fate}")
    for j in np.flatnonzero(np.isfinite(numbers.bounds).any(axis=0) & is_straight).tolist():
        low, high = numbers.bounds[:, j]
        notes[numbers.columns[j]].append(f"clipped to between {low:.4g} and {high:.4g}")
    return notes | {column: ["constant"] for column in numbers.columns[numbers.std == 0]}


def _joined(notes: list[Any]) -> str:
    return "; ".join(dict.fromkeys(filter(None, notes)))


def _attributes(results: Results, alpha: float, by: str) -> dict[str, Any]:
    """A table's `attrs`: its heading, and the facts that the heading states."""
    encoding, inference, contrasts = results.encoding, results.inference, results.contrasts
    positive = contrasts.classes[0] if len(contrasts.classes) == 1 else None
    subject = "each class" if positive is None else f"the positive class {positive!r}"
    lines = [f"{'Odds' if by == 'report' else 'Log-odds'} of {subject} against {contrasts.base!r}."]
    rows = events = None
    if inference.counts is not None:
        counts = dict(zip(results.classes.tolist(), map(_plain, inference.counts)))
        rows, events = _plain(inference.counts.sum()), counts.get(positive, counts)
        sizes = f" in {len(counts)} classes" if positive is None else f", {events:,} events"
        fit = ""
        if inference.aic is not None:
            fit = f", log-likelihood {inference.log_likelihood:,.2f}, AIC {inference.aic:,.2f}"
        elif inference.log_likelihood is not None:
            fit = f", pseudo-log-likelihood {inference.log_likelihood:,.2f}"
        lines.append(f"{rows:,} rows{sizes}{fit}.")
    if left_out := _plain(inference.left_out):
        costs = sorted(inference.missing.items(), key=lambda item: -item[1])
        named = ", ".join(f"{encoding.names[i]!r} ({_plain(n):,})" for i, n in costs[:COSTLIEST])
        named += f" and {len(costs) - COSTLIEST:,} more columns" if costs[COSTLIEST:] else ""
        cases = {term.case for term in encoding.terms if term.missing_index is not None}
        cause = "missing or far-off" if cases & {FAR_BELOW, FAR_ABOVE} else "missing"
        lines.append(f"{left_out:,} more rows are left out for {cause} values, in {named}.")
    lines.append(_method_line(results, check_alpha(alpha), by))
    if encoding.by_name and (unused := set(range(len(encoding.names))) - set(encoding.used)):
        names = listing(encoding.names[i] for i in sorted(unused))
        lines.append(f"Not in the model, for the reasons in columns_: {names}.")
    return {
        "heading": "\n".join(lines),
        "positive_class": positive,
        "reference_class": contrasts.base,
        "l2": results.l2,
        "l1": results.l1,
        "method": inference.method,
        "approximate": inference.method not in METHODS or bool(inference.joint),
        "alpha": alpha,
        "rows": rows,
        "events": events,
        "left_out": left_out,
        "clusters": inference.clusters,
        "log_likelihood": inference.log_likelihood,
        "aic": inference.aic,
    }


def _method_line(results: Results, level: str, by: str) -> str:
    inference = results.inference
    method = METHODS.get(inference.method, "The model's own coefficients")
    if inference.errors is None:
        line = f"There is {inference.caveat}." if inference.method in METHODS else f"{method}."
    elif by == "column":
        line = f"{method}, with a joint test of each column's terms."
    else:
        profiled = ", and profile likelihood for separating terms" if inference.profiles else ""
        line = f"{method}, with {level} Wald intervals{profiled}."
    strength = f"l1={results.l1:.3g} and l2" if results.l1 else "l2"
    of_model = f" Predictions use model_coef, at {strength}={results.l2:.3g}."
    return line + of_model if by == "term" else line


def _plain(count: float) -> float:
    """Without rounding errors, and as an integer if it is whole."""
    count = round(float(count), 6)
    return int(count) if count.is_integer() else count


def report_table(results: Results, units: Any, alpha: float) -> Summary:
    """The summary as text, without the intercept and with a row for each reference level."""
    encoding, inference, classes = results.encoding, results.inference, results.contrasts.classes
    header = ["n", "events", f"odds ratio ({check_alpha(alpha)} CI)", "p", "note"]
    (names, steps), (columns, references) = results.labels(units), _report_order(results)
    statistics, counts = _statistics(results, alpha), _class_counts(results)
    cells = np.empty((len(header), len(columns), len(classes)), object)
    for row, contrast in np.ndindex(cells.shape[1:]):
        column, event = columns[row], results.classes.tolist().index(classes[contrast])
        sizes = [f"{_plain(n):,}" for n in (counts[column].sum(), counts[column, event])]
        if column in references:
            lost = _plain(inference.missing.get(encoding.sources[column], 0))
            note = f"missing in {lost:,} of the rows, which are left out" if lost else ""
            odds, p_value, note = "1 (reference)", "", _joined([note, inference.caveat])
        else:
            found = {key: values[column, contrast] for key, values in statistics.items()}
            log_odds = np.array([found["coef"], found["ci_low"], found["ci_high"]]) * steps[column]
            odds, p_value, note = _odds_cell(log_odds), _p_cell(found["p_value"]), found["note"]
        cells[:, row, contrast] = *sizes, odds, p_value, note
    table = term_table(classes, names[columns], dict(zip(header, cells)))
    table.attrs = _attributes(results, alpha, "report")
    return table if table["note"].ne("").any() else table.drop(columns="note")


def _report_order(results: Results) -> tuple[Array, list[int]]:
    """The columns of the design matrix to report, in order, and the reference levels among them."""
    encoding, has_rows = results.encoding, results.distribution("report").has_rows
    ranks, references = np.arange(encoding.size), []
    for column, reference in results.reference_levels().items():
        span = encoding.spans[category := encoding.categories[column]]
        ranks[span] = np.argsort(_level_order(category.levels, reference))
        references.append(span.start + reference)
    columns = np.union1d(results.shown[:-1], references).astype(int)
    columns = columns[has_rows[columns] | (columns < len(encoding.numbers.columns))]
    return columns[np.lexsort((ranks[columns], encoding.sources[columns]))], references


def _class_counts(results: Results) -> Array:
    """For each column of the design matrix, the rows of each class that the report counts.

    Those are the rows that have a level or an indicator, and for any other term all rows.
    """
    encoding, inference, numbers = results.encoding, results.inference, results.encoding.numbers
    counts = np.tile(inference.counts, (encoding.size, 1))
    for j in np.flatnonzero(numbers.is_two_valued & (numbers.std > 0)).tolist():
        low, high = numbers.scaled(numbers.ranges[:, j].copy(), j)
        counts[j] = ((inference.column_sums[j] - low * inference.counts) / (high - low)).round(3)
    for term, span in encoding.spans.items():
        if len(term.columns) == 1:
            counts[span] = inference.column_sums[span]
    counts[results.joint_columns] = inference.counts
    return counts


def _level_order(levels: Any, reference: int) -> list[int]:
    """As declared; or else by value; or else the reference and then by name. A pool comes last."""
    names = pd.Series(levels.names)
    if levels.is_ordered:
        return names.index.tolist()
    is_pool, values = names.isin([BLANK, OTHER]), pd.to_numeric(names, errors="coerce")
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
