"""The result of a check, as text and as HTML."""

from __future__ import annotations

from dataclasses import dataclass, field
from html import escape
from textwrap import fill


@dataclass
class Row:
    """The verdict on one parameter: "ok", "zero", "unclear" or "FAILED"."""

    name: str
    shape: tuple[int, ...]
    order: int = 1
    verdict: str = "unclear"
    entry: tuple[int, ...] | None = None  # the worst one
    values: dict[str, float] = field(default_factory=dict)  # what each source says of it
    tolerance: float = float("inf")  # how far apart they may be
    relative_error: float = float("nan")  # of the checked source there, against finite differences
    failing: list[str] = field(default_factory=list)  # the sources that are wrong
    odd: str | None = None  # the one source of three that the other two contradict
    finding: str = ""
    kinks: int = 0  # how many measurements met one
    moved: bool = False  # checked beside the given point
    guarded: bool = False  # it differs, but by no more than a guard against log(0) would cause
    sampled: bool = False  # measured along random directions
    malformed: bool = False  # the gradient is missing, misshapen or not finite
    size: float = 0.0  # the largest entry that was estimated
    bound: float = float("inf")  # the largest that the measurements leave possible

    @property
    def label(self) -> str:
        return self.name + (" (order 2)" if self.order == 2 else "")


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
            return f"Gradient check FAILED for {', '.join(failed)}"
        return "Gradient check passed" if self.passed else "Gradient check could not tell"

    def _table(self) -> list[list[str]]:
        sources = sorted({s for row in self.rows for s in row.values}, key=lambda s: (" " in s, s))
        table = [
            [
                "parameter",
                "shape",
                "worst entry",
                *sources,
                "relative error",
                "tolerance",
                "verdict",
            ]
        ]
        for row in self.rows:
            entry = str(list(row.entry)) if row.entry else "-"
            values = [f"{row.values[s]:.7g}" if s in row.values else "-" for s in sources]
            tolerance = f"{row.tolerance:.0e}" if row.values else "-"
            error = f"{row.relative_error:.0e}" if row.values else "-"
            verdict = row.verdict + ", kink" * bool(row.kinks)
            table.append([row.label, str(row.shape), entry, *values, error, tolerance, verdict])
        return table

    def _remarks(self) -> list[str]:
        about: dict[str, list[str]] = {}  # each remark is made once, for all that it applies to
        for row in self.rows:
            remarks = {
                row.finding + f" Odd one out: {row.odd}." * bool(row.odd): row.finding,
                "at a kink, a jump or an edge, where there is no derivative.": row.kinks,
                "checked on both sides of the given point, about 1% away.": row.moved,
                "the gradient is slightly off, most likely because the value has a guard that the "
                "gradient lacks, such as the 1e-8 in log(p + 1e-8). Pass rtol to set the bound "
                "yourself.": row.guarded,
                "checked along random directions and at chosen entries.": row.sampled,
                "the gradient is too near zero to test, beside the others.": row.verdict == "zero",
                "the gradient is zero here, or lost in the noise of the value. Check at another "
                "point, in float64, with any randomness fixed.": row.verdict == "unclear",
            }
            for remark in filter(remarks.get, remarks):
                about.setdefault(remark, []).append(row.label)
        return [f"{', '.join(names)}: {remark}" for remark, names in about.items()] + self.notes

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        remarks = [fill(remark, 100, subsequent_indent="    ") for remark in self._remarks()]
        return "\n\n".join(filter(None, [self._title(), "\n".join(lines), "\n".join(remarks)]))

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
            for tag, cells in zip(["th"] + ["td"] * len(self.rows), self._table())
        )
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self._remarks())
        return f"<div><b>{escape(self._title())}</b><table>{rows}</table>{remarks}</div>"
