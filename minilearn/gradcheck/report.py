"""What a check tells the user: a table as text or HTML, and a name for each mistake."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import product
from textwrap import fill, shorten

import numpy as np
import pandas as pd

from minilearn.engine.checks import Array
from minilearn.gradcheck.adapters import FunctionUnderTest
from minilearn.gradcheck.differences import Probe

NEARBY = "checked about 1% away from the given point, which could not tell."
HALVED = "checked with the parameters scaled down, since the given ones fit every row perfectly."
SHRUNK = (
    "the given point hides this mistake. The values shown are for a second point, with the "
    "parameters scaled nearly to 0."
)
WIDTH = 100  # characters in a remark's line, and in a list of names
DIGITS = 2, 4, 7  # a wrong factor is rounded to each in turn, so that only measured digits are told


@dataclass
class Row:
    """The verdict on one parameter: "ok", "zero", "unclear" or "FAILED"."""

    name: str
    shape: tuple[int, ...]
    returned_shape: tuple[int, ...] | None = None  # of the reference's gradient, if it differs
    order: int = 1
    verdict: str = "unclear"
    entry: tuple[int, ...] | None = None  # the worst entry that was measured by itself
    values: dict[str, float] = field(default_factory=dict)  # of that entry, by source
    relative_error: float = math.nan  # of the checked source against finite differences
    tolerance: float = math.inf  # the largest relative error that passes
    failing: list[str] = field(default_factory=list)  # the sources that are wrong
    odd: str | None = None  # the one source of three that the other two contradict
    finding: str = ""
    kink: bool = False  # there is no derivative at the given point
    moved: str = ""  # a remark on where the row was measured, if not at the given point
    malformed: bool = False  # the gradient is missing, misshapen or not finite
    size: float = 0.0  # of the largest entry
    bound: float = math.inf  # the largest entry that the measurements leave possible
    is_rough: bool = True  # it was measured much less precisely than rtol

    @property
    def label(self) -> str:
        return self.name + (" (order 2)" if self.order == 2 else "")

    def remarks(self) -> list[str]:
        is_rough = self.verdict == "ok" and self.is_rough
        applies = {
            self.finding + f" Odd one out: {self.odd}." * bool(self.odd): self.finding,
            f"the reference has shape {self.returned_shape} for {self.shape}, and was judged on "
            "its values. Reshape it before an update, or it may broadcast.": self.returned_shape,
            "at a kink, a jump or an edge, where there is no derivative.": self.kink,
            self.moved: self.moved,
            "measured to fewer digits than usual, so a small mistake may not show.": is_rough,
            "the gradient is too near zero to test, beside the others.": self.verdict == "zero",
            "the gradient is zero here, or lost in the noise of the value. Check at another "
            "point, in float64, with any randomness fixed.": self.verdict == "unclear",
        }
        return [remark for remark in applies if applies[remark]]


@dataclass(repr=False)
class GradientReport:
    """`passed` is the answer, `rows` holds the verdicts, and printing it gives the table."""

    rows: list[Row]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return all(row.verdict in ("ok", "zero") for row in self.rows)

    def __bool__(self) -> bool:
        return self.passed

    def _title(self) -> str:
        if failed := [row.label for row in self.rows if row.verdict == "FAILED"]:
            return f"Gradient check FAILED for {_names(failed)}"
        return "Gradient check passed" if self.passed else "Gradient check could not tell"

    def _table(self) -> list[list[str]]:
        sources = sorted({s for row in self.rows for s in row.values}, key=lambda s: (" " in s, s))
        last = ["relative error", "tolerance", "verdict"]
        table = [["parameter", "shape", "worst entry", *sources, *last]]
        for row in self.rows:
            entry = str(list(row.entry)) if row.entry else "-"
            values = [f"{row.values[s]:.7g}" if s in row.values else "-" for s in sources]
            tolerance = f"{row.tolerance:.0e}" if row.values else "-"
            error = f"{row.relative_error:.0e}" if row.values else "-"
            verdict = row.verdict + ", kink" * row.kink
            table.append([row.label, str(row.shape), entry, *values, error, tolerance, verdict])
        return table

    def _remarks(self) -> list[str]:
        """Each remark is made once, for all the parameters that it applies to."""
        labels: dict[str, list[str]] = {}
        for row in self.rows:
            for remark in row.remarks():
                labels.setdefault(remark, []).append(row.label)
        return [f"{_names(names)}: {remark}" for remark, names in labels.items()] + self.notes

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        remarks = [fill(remark, WIDTH, subsequent_indent="    ") for remark in self._remarks()]
        return "\n\n".join(filter(None, [self._title(), "\n".join(lines), "\n".join(remarks)]))

    def _repr_html_(self) -> str:
        header, *body = self._table()
        table = pd.DataFrame(body, columns=header).to_html(index=False)
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self._remarks())
        # The two classes keep MathJax from reading a $ in a name as mathematics.
        start = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{start}<p><b>{escape(self._title())}</b></p>{table}{remarks}</div>"


def _names(labels: list[str]) -> str:
    return shorten(", ".join(labels), WIDTH, placeholder=f" ... ({len(labels):,} in all)")


def defect(gradient: Array, name: str, parameters: dict[str, Array]) -> str:
    """Why this cannot be the gradient of the named parameter, whatever the function is."""
    shape = parameters[name].shape
    if gradient.squeeze().shape != parameters[name].squeeze().shape:
        hints = {array.shape: f": that of {other}" for other, array in parameters.items()}
        hint = (hints | {shape[::-1]: ": a transpose"}).get(gradient.shape, "")
        return f"has the wrong shape, {gradient.shape} for {shape}{hint}"
    if not np.isfinite(gradient).all():
        first = np.argwhere(~np.isfinite(gradient))[0]
        return f"is {gradient[tuple(first)]} at {first.tolist()}"
    return ""


def diagnose(tested: FunctionUnderTest, name: str, probes: list[Probe], g: Array, x: Array) -> str:
    """Name the mistake in one parameter of `g`, the gradient at `x`, by finding a repair for it."""
    indices = tested.named(np.arange(x.size))[name]
    if not g[indices].any():
        return "is zero: a term is missing, or the chain of derivatives is cut"
    excess = [probe.excess(probe.along(g)) for probe in probes]
    near = min(2, max(excess) / 2)  # a repair must do some good
    for mistake, repaired in _repairs(tested, indices, probes, g, x):
        if all(probe.excess(probe.along(repaired)) <= near for probe in probes):
            return mistake
    singles = {p.entries[0]: far for p, far in zip(probes, excess) if len(p.entries) == 1}
    if len(singles) < indices.size:
        return "is wrong in several entries"
    wrong = np.argwhere(np.vectorize(singles.get)(indices) > 1)
    mistake = f"is wrong in {len(wrong)} of {indices.size} entries"
    if indices.ndim == 2 and min(indices.shape) > 1:
        for axis, positions in zip(("row", "column"), wrong.T):
            if len(set(positions)) == 1:
                mistake += f", all in {axis} {positions[0]}"
    return mistake


def _repairs(
    tested: FunctionUnderTest, indices: Array, probes: list[Probe], g: Array, x: Array
) -> Iterator[tuple[str, Array]]:
    """Each usual mistake, with the gradient once that is undone. The most specific come first."""
    penalty = tested.penalty_gradient(x)
    parts = (0 * x, ""), (penalty, " outside the penalty")

    def fit(term: Array, rest: Array) -> float:
        """The `c` that brings `rest + c * term` to the measurement that shows it most precisely."""
        best = max(probes, key=lambda probe: probe.excess(probe.slope + probe.along(term)))
        return np.divide(best.slope - best.along(rest), best.along(term))

    yield "is missing the penalty's gradient, such as l2 times this parameter", g + penalty
    yield "has a penalty that the objective does not have", g - tested.l2 * x
    for kept, part in parts:
        yield f"has a flipped sign{part}", 2 * kept - g
        for what, n in tested.counts.items():
            factor = f"by a factor of {n:.10g}{part}, {what}"
            yield f"is too large {factor}: a sum for a mean", (g - kept) / n + kept
            yield f"is too small {factor}: divided once too often", (g - kept) * n + kept
            yield f"divides by {n - 1:.10g}{part}, but {what} is {n:.10g}", g - (g - kept) / n
    if indices.ndim == 2:
        transposed = g.copy()
        transposed[indices] = g[indices].reshape(indices.shape[::-1]).T
        yield "is transposed", transposed
    if indices.size > 1:
        worst = max(probes, key=lambda p: p.excess(p.along(g)) * (len(p.entries) == 1))
        is_worst = np.arange(x.size) == worst.entries[0]
        yield "is wrong in a single entry", np.where(is_worst, worst.slope, g)
    # A single number is always some multiple of the right one, so only a round factor counts.
    for (kept, part), digits in product(parts, DIGITS if indices.size > 1 else DIGITS[:1]):
        ratio = float(f"{1 / fit(g - kept, kept):.{digits}g}")
        mistake = f"is off by a constant factor: it is {ratio:.7g} times the right value{part}"
        if not tested.counts and ratio.is_integer() and ratio > 2:
            mistake += f". If there are {ratio:.0f} rows, it is a sum for a mean"
        yield mistake, kept + (g - kept) / ratio
    if indices.size > 2:
        c = fit(x, g)
        mistake = "lacks" if c > 0 else "has an extra"
        yield f"{mistake} {abs(c):.5g} times this parameter: look at the penalty", g + c * x
        c = fit(np.ones(x.size), g)
        yield f"is off by {-c:.5g} in every entry", g + c
