"""What the statistical reports share: the fitted results, their intervals, and a table for them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from numbers import Real
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from minilearn.engine import Array
from minilearn.tables.inference.distributions import JointEstimate
from minilearn.tables.inference.inference import Inference
from minilearn.tables.reading.labels import Contrasts
from minilearn.tables.terms.effects import terms_reading
from minilearn.tables.terms.encoding import Encoding

WIDTH, MAX_ROWS = 100, 200  # of a printed table
CELLS: dict[str, Any] = {"float_format": "{:.4g}".format, "na_rep": ""}
NOT_PRINTED = ["z", "ci_low", "ci_high"]  # of a whole summary, which would be too wide
NOTE_PARTS = re.compile(r"""(?:'[^']*'(?!\w)|"[^"]*"|[^;])+""")  # between unquoted semicolons
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # they would be options of \\
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)


@dataclass
class Results:
    """A fitted classifier, as far as its reports need it.

    `estimates`, `errors`, `df` and `widening` are the summary's, with a row for each column of the
    design matrix and the bias, and a column for each contrast. `widening` multiplies the errors in
    tests and intervals, since a sandwich of few clusters is too small. NaN withholds an error.
    """

    encoding: Encoding
    classes: Array
    contrasts: Contrasts
    coefficients: Array  # those of the model that predicts
    l2: float
    l1: float
    inference: Inference

    def __post_init__(self) -> None:
        inference = self.inference
        # This is -1 if the first of two classes is the positive class, which reverses all log-odds.
        self.sign = self.contrasts.matrix[-1, -1]
        # The design matrix's column for each row of the summary. The intercept is last.
        self.columns = np.append(self.encoding.reported, self.encoding.size)
        # A curve, a smooth pair or a random effect has one row with a joint test, at this column.
        self.joint_columns = self.columns[list(inference.joint)]
        self.shown = np.delete(self.columns, inference.hidden)
        self.profiles = {self.columns[term]: each for term, each in inference.profiles.items()}
        self.estimates = self.sign * self.by_column(inference.estimates, np.nan) + 0.0  # not -0
        self.errors = self.by_column(inference.errors, np.nan)
        self.df = self.by_column(inference.degrees_of_freedom, np.inf)
        self.widening = self.by_column(inference.widening, 1)
        # If the summary shows an estimate and has no valid error for it, neither has any report.
        single = np.setdiff1d(self.shown, self.joint_columns)
        is_withheld = np.isfinite(self.estimates[single, 0]) & np.isnan(self.errors[single, 0])
        self.widening[single[is_withheld]] = np.nan

    def by_column(self, by_row: Array | None, default: float) -> Array:
        """Move each row of the summary to its column of the design matrix, and fill the rest."""
        values = np.full((self.encoding.size + 1, len(self.contrasts.classes)), default, float)
        values[self.columns] = default if by_row is None else by_row
        return values

    def profile_interval(self, column: int, alpha: float) -> Array:
        """The lower and the upper ends of a separating term's interval, for each contrast."""
        quantiles = stats.norm.interval(1 - alpha)
        ends = [[profile.value_at(z) for profile in self.profiles[column]] for z in quantiles]
        return np.sort(self.sign * np.array(ends), axis=0)

    def distribution(self, method: str) -> JointEstimate:
        """The summary's joint estimate, or an error that says why that method cannot run."""
        inference = self.inference
        if inference.distribution:
            return inference.distribution
        if inference.column_sums is not None:
            reason = "This model has too many levels and columns to store their covariance."
        elif inference.caveat.startswith("no test"):
            reason = f"The summary has {inference.caveat}."
        else:
            reason = "An earlier version saved this classifier without them. Fit it again."
        raise ValueError(f"{method} needs the summary's estimates and covariance. {reason}")

    def effect_label(self, effect: int) -> str:
        return ":".join(str(self.encoding.names[i]) for i in self.encoding.effects[effect])

    def labels(self, units: Any = None) -> tuple[Array, Array]:
        """For each column of the design matrix and the bias: its name, and the change in it that
        is reported, which `units` may set. A joint row has the name of its effect.
        """
        encoding, steps = self.encoding, np.ones(self.encoding.size + 1)
        if not isinstance(units, Mapping | None):
            raise TypeError(f"units must be a dict such as {{'income': 10_000}}, not {units!r}.")
        for name, step in (units or {}).items():
            if (column := encoding.find(name, "units")) not in encoding.numbers.index_of:
                raise ValueError(f"units names {name!r}, which the model does not use as a number.")
            if isinstance(step, bool) or not (isinstance(step, Real) and 0 < float(step) < np.inf):
                raise ValueError(f"The unit of {name!r} must be a number above 0, not {step!r}.")
            for term, span in terms_reading(encoding, column).items():
                steps[span] *= float(step) if term.has_units else 1
        names = np.array([*encoding.coefficient_names, "intercept"], object)
        for i in np.flatnonzero(steps != 1):
            names[i] += f" (per {steps[i]:,.10g})"
        for i in self.joint_columns:
            names[i] = self.effect_label(encoding.sources[i])
        return names, steps

    def reference_levels(self) -> dict[int, int]:
        """For each category but the random effects, the level that its others are compared with."""
        encoding, references = self.encoding, {}
        for column in encoding.categories.keys() - set(encoding.sources[self.joint_columns]):
            category = encoding.categories[column]
            sizes = self.inference.column_sums[encoding.spans[category]].sum(axis=1)
            references[column] = category.reference if sizes[category.reference] else sizes.argmax()
        return references


def check_alpha(alpha: Any) -> str:
    """The confidence level as text, such as "95%"."""
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}.")
    return f"{100 * (1 - float(alpha)):.10g}%"


def wald(estimates: Array, errors: Array, df: Any, alpha: float) -> tuple[Array, Array, Array]:
    """Two-sided p-values and the ends of intervals, by Student's t. `df` may be infinite."""
    margins = stats.t.isf(alpha / 2, df) * errors
    with np.errstate(all="ignore"):
        p_values = 2 * stats.t.sf(np.abs(estimates / errors), df)
    return p_values, estimates - margins, estimates + margins


def term_table(classes: list[Any], terms: Array, columns: dict[str, Array]) -> Summary:
    """Each of `columns` has the shape (terms, classes). Several classes each get all the terms."""
    index = pd.Index(terms.tolist(), name="term")
    if len(classes) > 1:
        index = pd.concat(dict.fromkeys(classes, index.to_series()), names=["class"]).index
    return Summary({name: cells.ravel("F") for name, cells in columns.items()}, index)


class Summary(pd.DataFrame):
    """A DataFrame that prints with a heading above it, and with each of its notes once below it."""

    @property
    def _constructor(self) -> type[Summary]:
        return Summary

    def __repr__(self) -> str:
        heading, table, notes = self._parts()
        if {"coef", "odds_low", "odds_high", *NOT_PRINTED} <= set(table.columns):
            table = table.drop(columns=NOT_PRINTED)
            notes.append(f"Columns that are not printed: {', '.join(NOT_PRINTED)}.")
        body = table.rename(index=_shortened).to_string(line_width=WIDTH, **CELLS)
        above, below = ([fill(line, WIDTH) for line in lines] for lines in (heading, notes))
        return "\n".join([*above, *map(str.rstrip, body.splitlines()), *below])

    def _repr_html_(self) -> str:
        heading, table, notes = self._parts()
        above, below = ("<br>".join(map(escape, lines)) for lines in (heading, notes))
        parts = f"<p>{above}</p>{table.to_html(border=0, **CELLS)}<p>{below}</p>"
        # These two classes keep a notebook from typesetting the text between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'

    def _parts(self, rows: int = MAX_ROWS) -> tuple[list[str], pd.DataFrame, list[str]]:
        """The lines above, the rows with numbers in place of their notes, and the lines below."""
        table, numbers = pd.DataFrame(self.head(rows)), dict[str, int]()

        def marks(note: Any) -> str:
            parts = map(str.strip, NOTE_PARTS.findall(str(note)))
            return "".join(f"[{numbers.setdefault(part, len(numbers) + 1)}]" for part in parts)

        if list(table.columns).count("note") == 1:
            table["note"] = [marks(note) for note in table["note"].fillna("")]
        notes = [f"[{number}] {part}" for part, number in numbers.items()]
        if len(self) > rows:
            notes.insert(0, f"These are the first {rows} of {len(self):,} rows.")
        return self.attrs.get("heading", "").splitlines(), table, notes

    def to_latex(self, buf: Any = None, *, columns: Any = None, **options: Any) -> Any:
        """As in pandas, but text is escaped, and the heading and the notes follow the table."""
        chosen = self if columns is None else self[list(columns)]
        heading, table, notes = chosen._parts(len(self))
        if options.pop("escape", True) is not False:
            table = table.map(_as_latex).rename(index=_as_latex, columns=_as_latex)
            table.index = table.index.set_names([_as_latex(name) for name in table.index.names])
            if isinstance(formatters := options.get("formatters"), dict):
                options["formatters"] = {_as_latex(name): f for name, f in formatters.items()}
        latex = table.to_latex(None, **CELLS | {"escape": False} | options)
        # In a floating table the text goes inside, so that it stays with its rows.
        body, end, rest = latex.partition("\\end{table}\n")
        text = " ".join(map(_as_latex, [*heading, *notes]))
        latex = f"{body}\\par{{\\footnotesize {text}\\par}}\n{end}{rest}" if text else latex
        if buf is None:
            return latex
        if hasattr(buf, "write"):
            buf.write(latex)
        else:
            Path(buf).expanduser().write_text(latex, options.get("encoding") or "utf-8")
        return None


def _shortened(name: Any) -> Any:
    """A long name without its middle, since a term's level stands at its end."""
    end = WIDTH // 4
    is_long = isinstance(name, str) and len(name) > 2 * end + len("...")
    return f"{name[:end]}...{name[-end:]}" if is_long else name


def _as_latex(cell: Any) -> Any:
    return cell.translate(LATEX) if isinstance(cell, str) else cell
