"""What the statistical reports share: the fitted results, their intervals, and a table for them."""

from __future__ import annotations

import re
from html import escape
from itertools import chain
from numbers import Real
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from minilearn.engine import Array
from minilearn.tables.inference.distributions import JointEstimate
from minilearn.tables.inference.inference import Inference
from minilearn.tables.reading.labels import Contrasts
from minilearn.tables.terms.encoding import Encoding

WIDTH, MAX_ROWS, MAX_NAME = 100, 200, 60  # of a printed table; names are in characters
CELLS: dict[str, Any] = {"float_format": "{:.4g}".format, "na_rep": ""}
# While a whole summary is too wide to print, these groups of columns are left out in turn.
OPTIONAL = [["z", "ci_low", "ci_high"], ["model_coef"], ["std_err"], ["coef"]]
NOTE_PARTS = re.compile(r"""(?:'[^']*'(?!\w)|"[^"]*"|[^;])+""")  # between unquoted semicolons
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # they would be options of \\
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)


class Results(NamedTuple):
    """A fitted classifier, as far as its reports need it."""

    encoding: Encoding
    classes: Array
    contrasts: Contrasts
    coefficients: Array  # those of the model that predicts
    l2: float
    l1: float
    inference: Inference

    @property
    def sign(self) -> float:
        """-1 if the first of two classes is the positive class, which reverses all log-odds."""
        return self.contrasts.matrix[-1, -1]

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


def check_alpha(alpha: Any) -> None:
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ValueError(
            f"alpha must lie between 0 and 1, not {alpha!r}. 0.05 gives 95% intervals."
        )


def wald(estimates: Array, errors: Array, df: Any, alpha: float) -> tuple[Array, Array, Array]:
    """Two-sided p-values and the ends of intervals, by Student's t. `df` may be infinite."""
    margins = stats.t.isf(alpha / 2, df) * errors
    with np.errstate(all="ignore"):
        p_values = 2 * stats.t.sf(np.abs(estimates / errors), df)
    return p_values, estimates - margins, estimates + margins


def term_index(classes: list[Any], names: list[str]) -> pd.Index:
    """The index of a table by term. With several classes, each class has all the terms."""
    index = pd.Index(names, name="term")
    if len(classes) == 1:
        return index
    codes, terms = index.factorize()
    codes = np.arange(len(classes)).repeat(len(names)), np.tile(codes, len(classes))
    return pd.MultiIndex([classes, terms], codes, names=["class", "term"])


class Summary(pd.DataFrame):
    """A DataFrame that prints with a heading above it, and with each of its notes once below it."""

    @property
    def _constructor(self) -> type[Summary]:
        return Summary

    def __repr__(self) -> str:
        table, notes = self._with_footnotes()
        table = table.rename(index=_shortened)
        omitted: list[Any] = []
        if {"odds_ratio", *chain(*OPTIONAL)} <= set(table.columns):
            for group in [table.columns[table.isna().all()], *OPTIONAL]:
                omitted += list(group) if _is_too_wide(table.drop(columns=omitted)) else []
        if omitted:
            table = table.drop(columns=omitted)
            notes.append(f"Columns that are not printed: {', '.join(dict.fromkeys(omitted))}.")
        body = table.to_string(line_width=WIDTH if _is_too_wide(table) else None, **CELLS)
        heading = self.attrs.get("heading", "").splitlines()
        above, below = ([fill(line, WIDTH) for line in lines] for lines in (heading, notes))
        return "\n".join([*above, *map(str.rstrip, body.splitlines()), *below])

    def _repr_html_(self) -> str:
        table, notes = self._with_footnotes()
        heading = self.attrs.get("heading", "").splitlines()
        above, below = ("<br>".join(map(escape, lines)) for lines in (heading, notes))
        body = table.to_html(border=0, **CELLS)
        # These two classes keep a notebook from typesetting the text between dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{above}</p>{body}<p>{below}</p></div>'
        )

    def _with_footnotes(self) -> tuple[pd.DataFrame, list[str]]:
        """The rows to show, with numbers in place of their notes, and the lines to go below."""
        table, heading, lines = pd.DataFrame(self.head(MAX_ROWS)), self.attrs.get("heading", ""), []
        if list(table.columns).count("note") == 1:
            cells = [NOTE_PARTS.findall(str(note)) for note in table["note"].fillna("")]
            cells = [[part.strip() for part in parts] for parts in cells]
            parts = dict.fromkeys(part for parts in cells for part in parts)
            shared = [part for part in parts if all(part in parts for parts in cells)]
            numbers = {part: i + 1 for i, part in enumerate(p for p in parts if p not in shared)}
            marks = ["".join(f"[{numbers[p]}]" for p in parts if p in numbers) for parts in cells]
            table = table.assign(note=marks) if numbers else table.drop(columns="note")
            lines = [f"All rows: {part}" for part in shared if part not in heading]
            lines += [f"[{number}] {part}" for part, number in numbers.items()]
        if len(self) > MAX_ROWS:
            lines.insert(0, f"These are the first {MAX_ROWS} of {len(self):,} rows.")
        return table, lines

    def to_latex(self, buf: Any = None, *, columns: Any = None, **options: Any) -> Any:
        """As in pandas, but text is escaped, numbers have four digits, and NaN is blank."""
        table = pd.DataFrame(self if columns is None else self[list(columns)])
        if options.pop("escape", True) is not False:
            table = table.map(_as_latex).rename(index=_as_latex, columns=_as_latex)
            table.index = table.index.set_names([_as_latex(name) for name in table.index.names])
            if isinstance(formatters := options.get("formatters"), dict):
                options["formatters"] = {_as_latex(name): f for name, f in formatters.items()}
        return table.to_latex(buf, **CELLS | {"escape": False} | options)


def _is_too_wide(table: pd.DataFrame) -> bool:
    return max(map(len, table.to_string(**CELLS).splitlines())) > WIDTH


def _shortened(name: Any) -> Any:
    is_long = isinstance(name, str) and len(name) > MAX_NAME
    return f"{name[: MAX_NAME // 2]}...{name[3 - MAX_NAME // 2 :]}" if is_long else name


def _as_latex(cell: Any) -> Any:
    return cell.translate(LATEX) if isinstance(cell, str) else cell
