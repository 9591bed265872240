"""A verdict on each parameter, from the evidence of all sources."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from minilearn.checks import Array
from minilearn.gradcheck.differences import jitter
from minilearn.gradcheck.evidence import Claim, Gauge, Probe, claims, dispute, or_nan
from minilearn.gradcheck.report import Row
from minilearn.gradcheck.slips import likely_slip
from minilearn.gradcheck.subject import DIFFERENCES, Subject

COARSEST = 0.03  # a check that would miss a mistake of this share has not told us anything
NEGLIGIBLE = 1e-3  # of the largest gradient that was measured


def compare(subject: Subject, largest: float = 0.0) -> list[Row]:
    """Judge at the subject's point, and on both sides of it where that point cannot tell."""
    x = subject.point
    rows = _judge(subject, x)
    kinked = any(row.kinks for row in rows)
    wanting = {row.verdict for row in rows} - {"ok"} == {"unclear"} and any(r.size for r in rows)
    if kinked or wanting:
        # At a kink any slope is a convention, and a sum of conventions need not even lie between
        # the slopes on its two sides. So all that counts there is that the gradient is finite.
        move = jitter(x, 0.01, 0.001)
        sides = [v for v in (x + move, x - move) if np.isfinite(or_nan(subject.value)(v))]
        for i, (row, *beside) in enumerate(zip(rows, *(_judge(subject, v) for v in sides))):
            if not row.malformed:
                here = (
                    replace(row, verdict="unclear", odd=None, guilty=[], finding="")
                    if kinked
                    else row
                )
                beside = [replace(other, kinks=row.kinks, moved=True) for other in beside]
                order = [*beside, here] if kinked else [here, *beside]
                rows[i] = min(order, key=lambda r: ("FAILED", "ok", "unclear").index(r.verdict))
    elif any(np.isin(piece, (0, 1)).all() for piece in subject.named(x).values()):
        # A fresh bias of 0 or gain of 1 hides every mistake that leaves it out.
        beside = x + jitter(x, 0.01, 0.01)
        if np.isfinite(or_nan(subject.value)(beside)):
            for i, other in enumerate(_judge(subject, beside)):
                if other.verdict == "FAILED" != rows[i].verdict and not other.kinks:
                    rows[i] = replace(other, moved=True)
    largest = max([largest, *(row.size for row in rows if row.verdict == "ok")])
    return [
        replace(row, verdict="zero")
        if row.verdict == "unclear" and row.bound < NEGLIGIBLE * largest
        else row
        for row in rows
    ]


def _judge(subject: Subject, x: Array) -> list[Row]:
    said = {source: claims(subject, source, x) for source in subject.sources}
    gauge, rows = Gauge(subject, x), []
    for name, places in subject.named(np.arange(x.size)).items():
        if places.size:
            own = {source: said[source][name] for source in said}
            usable = [claim for claim in own.values() if not claim.flaw]
            probes = gauge.survey(places.ravel(), usable) if usable else []
            rows.append(_verdict(subject, x, name, own, probes))
    return rows


def _verdict(
    subject: Subject, x: Array, name: str, said: dict[str, Claim], probes: list[Probe]
) -> Row:
    shape = subject.shapes[name]
    row = Row(name, shape, kinks=sum(probe.slope.kink for probe in probes))
    usable = {source: claim for source, claim in said.items() if not claim.flaw}
    wrong = [s for s in said if s not in usable or any(p.excess(said[s]) > 1 for p in probes)]
    accused = [source for source in said if source != subject.witness]
    guilty = [source for source in accused if source in wrong]
    row.malformed = any(source not in usable for source in accused)
    disputed = len(usable) == 2 and dispute(*usable.values()).max() > 1

    if shown := [usable[source] for source in guilty or accused if source in usable]:
        entries = [probe for probe in probes if len(probe.entries) == 1]
        worst = max(entries, key=lambda p: (max(p.excess(c) for c in shown), abs(p.slope.value)))
        row.entry = tuple(int(i) for i in np.unravel_index(worst.entries[0], shape))
        row.values = {source: worst.along(claim.values) for source, claim in usable.items()}
        row.values[DIFFERENCES] = worst.slope.value
        row.tolerance = worst.tolerance(shown[0])
        row.sampled = len(entries) < len(probes)
        row.size = max(float(np.abs(claim.values).max()) for claim in shown)
        row.bound = max(abs(p.slope.value) + p.tolerance(shown[0]) for p in entries)
        sizes = np.array([abs(probe.slope.value) for probe in probes])
        sharp = np.array([probe.tolerance(shown[0]) for probe in probes]) < COARSEST * sizes
        if sharp[sizes.argmax()] or sharp.mean() >= 0.5:
            row.verdict = "ok"

    findings = []
    for source in wrong:
        slip = said[source].flaw or likely_slip(subject, x, name, source, said[source], probes)
        findings.append(f"{source} {slip}.")
    if guilty:
        row.verdict, row.guilty = "FAILED", guilty
        if len(said) == 2 and len(wrong) == 1:
            row.odd = wrong[0]
        elif len(usable) == 2 and not disputed:
            row.odd = DIFFERENCES
            findings.append("The two agree, so they share a mistake, or the value has one.")
    elif wrong:
        findings.append("It is only a witness here: the reference is what was checked.")
    elif disputed and len(accused) == 2:
        row.verdict = "FAILED"
        findings.append("autograd and reference differ by less than finite differences can see.")
    row.finding = " ".join(findings)
    return row
