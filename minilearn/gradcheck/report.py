"""What a check tells the user: a table as text or HTML, and a name for each mistake."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import product
from textwrap import fill

import numpy as np

from minilearn.engine.checks import Array
from minilearn.gradcheck.differences import Probe

NEARBY = "checked about 1% away from the given point, which could not tell."
HALVED = "checked with the parameters scaled down, since the given ones fit every row perfectly."
SHRUNK = (
    "the given point hides this mistake. The values shown are for a second point, with the "
    "parameters scaled nearly to 0."
)
COLORS = {"ok": "#2e9e4f", "zero": "#888", "unclear": "#c98a00", "FAILED": "#e0433a"}
MOST_NAMED = 8  # parameters in one sentence; the others are counted
ROUGH = 1e-4  # a pass that could have missed a mistake of this relative size says so

DIGITS = 2, 4, 7  # a wrong factor is rounded to each in turn, so that only measured digits are told
FEWEST_ROWS, WHOLE = 5, 1e-5  # a factor this large, and this near to whole, may be a count of rows
LEAST_TOLERANCE = 1e-150  # keeps the square of 1 / tolerance finite


@dataclass
class Row:
    """The verdict on one parameter: "ok", "zero", "unclear" or "FAILED"."""

    name: str
    shape: tuple[int, ...]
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
    returned_shape: tuple[int, ...] | None = None  # of the reference's gradient
    size: float = 0.0  # of the largest entry
    bound: float = math.inf  # the largest entry that the measurements leave possible
    precision: float = math.inf  # the smallest relative error that would have been found

    @property
    def label(self) -> str:
        return self.name + (" (order 2)" if self.order == 2 else "")

    def remarks(self) -> list[str]:
        is_reshaped = self.returned_shape not in (None, (), self.shape)
        is_rough = self.verdict == "ok" and self.precision > ROUGH
        applies = {
            self.finding + f" Odd one out: {self.odd}." * bool(self.odd): self.finding,
            f"the reference has shape {self.returned_shape} for {self.shape}, and was judged on "
            "its values. Reshape it before an update, or it may broadcast.": is_reshaped,
            "at a kink, a jump or an edge, where there is no derivative.": self.kink,
            self.moved: self.moved,
            "measured to only a few digits, so a small mistake would not show.": is_rough,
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
        remarks = [fill(remark, 100, subsequent_indent="    ") for remark in self._remarks()]
        return "\n\n".join(filter(None, [self._title(), "\n".join(lines), "\n".join(remarks)]))

    def _repr_html_(self) -> str:
        header, *body = self._table()
        head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
        lines = "".join(
            "<tr>"
            + "".join(f"<td>{escape(cell)}</td>" for cell in cells)
            + f'<td style="color: {COLORS[row.verdict]}; font-weight: bold">{verdict}</td></tr>'
            for row, (*cells, verdict) in zip(self.rows, body)
        )
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{lines}</tbody></table>"
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self._remarks())
        # The two classes keep MathJax from reading a $ in a name as mathematics.
        start = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{start}<p><b>{escape(self._title())}</b></p>{table}{remarks}</div>"


def _names(labels: list[str]) -> str:
    more = len(labels) - MOST_NAMED
    return ", ".join(labels[:MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def diagnose(
    probes: list[Probe], counts: dict[str, float], l2: float, g: Array, w: Array, penalty: Array
) -> str:
    """Name the mistake in `g`, the gradient of the parameter `w`, by finding a repair for it.

    `penalty` is the penalty's right gradient, and `counts` are what a mean may be divided by.
    """
    shape, g = g.shape, g.ravel()
    near = min(2, max(probe.excess(g) for probe in probes) / 2)  # a repair must do some good
    for mistake, repaired in _repairs(probes, counts, l2, shape, g, w.ravel(), penalty.ravel()):
        if all(probe.excess(repaired.ravel()) <= near for probe in probes):
            return mistake
    if not g.any():
        return "is zero: a term is missing, or the chain of derivatives is cut"
    is_wrong = {p.entries[0]: p.excess(g) > 1 for p in probes if len(p.entries) == 1}
    if len(is_wrong) < g.size:
        return "is wrong in several entries"
    wrong = [entry for entry in is_wrong if is_wrong[entry]]
    mistake = f"is wrong in {len(wrong)} of {g.size} entries"
    if wrong and len(shape) == 2 and min(shape) > 1:
        for axis, indices in zip(("row", "column"), np.unravel_index(wrong, shape)):
            mistake += f", all in {axis} {indices[0]}" * (len(set(indices)) == 1)
    return mistake


def _repairs(
    probes: list[Probe],
    counts: dict[str, float],
    l2: float,
    shape: tuple[int, ...],
    g: Array,
    w: Array,
    penalty: Array,
) -> Iterator[tuple[str, Array]]:
    """Each usual mistake, with the gradient once that is undone. The most specific come first."""
    measured = np.array([probe.slope for probe in probes])
    trust = 1 / np.array([probe.tolerance + LEAST_TOLERANCE for probe in probes])

    def fit(term: Array, rest: Array) -> float:
        """The `c` that brings `rest + c * term` nearest to the measurements, by least squares."""
        a, b = (np.array([probe.along(v) for probe in probes]) for v in (term, rest))
        a, b = a * trust, (measured - b) * trust
        return float(np.nan_to_num(a @ b / (a @ a)))

    yield "has a flipped sign", -g
    yield "has a flipped sign outside the penalty", 2 * penalty - g
    yield "is missing the penalty's gradient, such as l2 times this parameter", g + penalty
    yield "has a penalty that the objective does not have", g - l2 * w
    if len(shape) == 2:
        mistake = "is transposed" if shape[0] == shape[1] else "is a reshaped transpose"
        yield mistake, g.reshape(shape[::-1]).T
    parts = (0 * g, ""), (penalty, " outside the penalty")
    for (kept, part), (what, n) in product(parts, counts.items()):
        factor = f"by a factor of {n:.10g}{part}, {what}"
        yield f"is too large {factor}: a sum for a mean", (g - kept) / n + kept
        yield f"is too small {factor}: divided once too often", (g - kept) * n + kept
        yield f"divides by {n - 1:.10g}{part}, but {what} is {n:.10g}", g - (g - kept) / n
    if not g.any():
        return
    if len(g) > 1:
        worst = max(probes, key=lambda probe: probe.excess(g) * (len(probe.entries) == 1))
        yield (
            "is wrong in a single entry",
            np.where(np.arange(len(g)) == worst.entries[0], worst.slope, g),
        )
    for (kept, part), digits in product(parts, DIGITS):
        if c := fit(g - kept, kept):
            ratio = float(f"{1 / c:.{digits}g}")
            mistake = f"is {ratio:.7g} times the right value{part}"
            mistake = f"is off by a constant factor: it {mistake}" if len(g) > 1 else mistake
            n = max(abs(c), 1 / abs(c))
            if not counts and n > FEWEST_ROWS - 0.5 and abs(n - round(n)) < WHOLE * n:
                mistake += f". If there are {round(n)} rows, a sum and a mean are mixed up"
            yield mistake, kept + (g - kept) / ratio
    if len(g) > 2:
        c = fit(w, g)
        mistake = "lacks" if c > 0 else "has an extra"
        yield f"{mistake} {abs(c):.5g} times this parameter: look at the penalty", g + c * w
        c = fit(np.ones(len(g)), g)
        yield f"is off by {-c:.5g} in every entry", g + c
