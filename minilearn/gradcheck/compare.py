"""A verdict on each parameter, from comparing all the sources of its gradient."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from minilearn.engine.checks import Array
from minilearn.gradcheck.diagnosis import diagnose
from minilearn.gradcheck.differences import SMALL_MOVE, jitter
from minilearn.gradcheck.estimates import (
    Estimate,
    FiniteDifferences,
    Probe,
    discrepancy,
    estimates,
    or_nan,
)
from minilearn.gradcheck.function import DIFFERENCES, FunctionUnderTest
from minilearn.gradcheck.guard import USUAL_EFFECT
from minilearn.gradcheck.report import Row

COARSEST = 0.03  # a check that would miss a mistake of this share has not told us anything
NEGLIGIBLE = 1e-3  # of the largest gradient that was measured
OFF_ZERO = 0.01, 0.01  # a move for `jitter`, after which a term of a bias of 0 shows
GUARD_SHARE = COARSEST / 3  # the most that a guard is allowed, so that coarser mistakes still fail


def compare(tested: FunctionUnderTest, largest: float = 0.0) -> list[Row]:
    """Compare at the given point, and on both sides of it where that point cannot tell."""
    x = tested.point
    rows = _compare_at(tested, x)
    kinked = any(row.kinks for row in rows)
    wanting = {row.verdict for row in rows} - {"ok"} == {"unclear"} and any(r.size for r in rows)
    if kinked or wanting:
        # At a kink any slope is a convention, and a sum of conventions need not even lie between
        # the slopes on its two sides. So all that counts there is that the gradient is finite.
        move = jitter(x, *SMALL_MOVE)
        sides = [v for v in (x + move, x - move) if np.isfinite(or_nan(tested.value)(v))]
        for i, (row, *beside) in enumerate(zip(rows, *(_compare_at(tested, v) for v in sides))):
            if not row.malformed:
                here = (
                    replace(row, verdict="unclear", odd=None, failing=[], finding="")
                    if kinked
                    else row
                )
                beside = [replace(other, kinks=row.kinks, moved=True) for other in beside]
                order = [*beside, here] if kinked else [here, *beside]
                rows[i] = min(order, key=lambda r: ("FAILED", "ok", "unclear").index(r.verdict))
    elif any(np.isin(piece, (0, 1)).all() for piece in tested.named(x).values()):
        # A fresh bias of 0 or gain of 1 hides every mistake that leaves it out.
        beside = x + jitter(x, *OFF_ZERO)
        if np.isfinite(or_nan(tested.value)(beside)):
            for i, other in enumerate(_compare_at(tested, beside)):
                if other.verdict == "FAILED" != rows[i].verdict and not other.kinks:
                    rows[i] = replace(other, moved=True)
    largest = max([largest, *(row.size for row in rows if row.verdict == "ok")])
    return [
        replace(row, verdict="zero")
        if row.verdict == "unclear" and row.bound < NEGLIGIBLE * largest
        else row
        for row in rows
    ]


def _compare_at(tested: FunctionUnderTest, x: Array) -> list[Row]:
    by_source = {source: estimates(tested, source, x) for source in tested.sources}
    if tested.allows_guard:
        effect = tested.named(tested.guard_effect(x))
        by_source = {source: _with_guard(own, effect) for source, own in by_source.items()}
    differences, rows = FiniteDifferences(tested, x), []
    for name, places in tested.named(np.arange(x.size)).items():
        if places.size:
            own = {source: by_source[source][name] for source in by_source}
            usable = [estimate for estimate in own.values() if not estimate.defect]
            probes = differences.measure(places.ravel(), usable) if usable else []
            rows.append(_verdict(tested, x, name, own, probes))
    return rows


def _with_guard(own: dict[str, Estimate], effect: dict[str, Array]) -> dict[str, Estimate]:
    """A guard such as log(p + 1e-8) moves each entry a little, whatever that entry's own size."""
    usual = USUAL_EFFECT * max(np.abs(e.values).max(initial=0) for e in own.values())

    def widened(estimate: Estimate, effect: Array) -> Estimate:
        allowed = np.minimum(usual + effect.ravel(), GUARD_SHARE * np.abs(estimate.values))
        return estimate._replace(error=estimate.error + allowed)

    return {name: e if e.defect else widened(e, effect[name]) for name, e in own.items()}


def _verdict(
    tested: FunctionUnderTest,
    x: Array,
    name: str,
    by_source: dict[str, Estimate],
    probes: list[Probe],
) -> Row:
    shape = tested.shapes[name]
    row = Row(name, shape, kinks=sum(probe.slope.kink for probe in probes))
    usable = {source: estimate for source, estimate in by_source.items() if not estimate.defect}
    wrong = [
        s for s in by_source if s not in usable or any(p.excess(by_source[s]) > 1 for p in probes)
    ]
    checked = [source for source in by_source if source != tested.unchecked]
    failing = [source for source in checked if source in wrong]
    row.malformed = any(source not in usable for source in checked)
    differ = len(usable) == 2 and discrepancy(*usable.values(), rtol=tested.rtol).max() > 1

    if shown := [usable[source] for source in failing or checked if source in usable]:
        entries = [probe for probe in probes if len(probe.entries) == 1]
        worst = max(entries, key=lambda p: (max(p.excess(c) for c in shown), abs(p.slope.value)))
        row.entry = tuple(int(i) for i in np.unravel_index(worst.entries[0], shape))
        row.values = {source: worst.along(estimate.values) for source, estimate in usable.items()}
        row.values[DIFFERENCES] = worst.slope.value
        row.relative_error = worst.relative_error(shown[0])
        row.tolerance = worst.tolerance(shown[0])
        row.sampled = len(entries) < len(probes)
        row.size = max(float(np.abs(estimate.values).max()) for estimate in shown)
        row.bound = max(abs(p.slope.value) + p.tolerance(shown[0]) for p in entries)
        sizes = np.array([abs(probe.slope.value) for probe in probes])
        coarsest = max(COARSEST, 2 * tested.rtol)
        sharp = np.array([probe.tolerance(shown[0]) for probe in probes]) < coarsest * sizes
        if sharp[sizes.argmax()] or sharp.mean() >= 0.5:
            row.verdict = "ok"

    findings = []
    for source in wrong:
        mistake = by_source[source].defect or diagnose(
            tested, x, name, source, by_source[source], probes
        )
        findings.append(f"{source} {mistake}.")
    if failing:
        row.verdict, row.failing = "FAILED", failing
        if len(by_source) == 2 and len(wrong) == 1:
            row.odd = wrong[0]
        elif len(usable) == 2 and not differ:
            row.odd = DIFFERENCES
            findings.append("The two agree, so they share a mistake, or the value has one.")
    elif wrong:
        findings.append("It is only shown: the reference is what was checked.")
    elif differ and len(checked) == 2:
        row.verdict = "FAILED"
        findings.append("autograd and reference differ by less than finite differences can see.")
    row.finding = " ".join(findings)
    return row
