"""Name a mistake: try the usual repairs on a wrong gradient, and see which one makes it right."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from minilearn.engine.checks import Array
from minilearn.gradcheck.differences import jitter
from minilearn.gradcheck.estimates import Estimate, Probe, discrepancy, estimates
from minilearn.gradcheck.function import FunctionUnderTest

OFF_A_TIE = 1e-9, 1e-9  # a move for `jitter` that changes nothing else
DIGITS = 2, 4, 7  # to which a wrong factor is tried, so that no more are told than were measured
FEWEST_ROWS, WHOLE = 5, 1e-5  # a factor from the first up, and this near to whole, may count rows
LEAST_TOLERANCE = 1e-150  # its inverse can be squared


def diagnose(
    tested: FunctionUnderTest,
    x: Array,
    name: str,
    source: str,
    estimate: Estimate,
    probes: list[Probe],
) -> str:
    near = min(2, max(probe.excess(estimate) for probe in probes) / 2)  # a repair must do some good
    for mistake, values, error in _repairs(tested, x, name, source, estimate, probes):
        if all(probe.excess(Estimate(values.ravel(), error.ravel())) <= near for probe in probes):
            return mistake
    if any(len(probe.entries) > 1 for probe in probes):
        return "is wrong in several entries"
    wrong = np.array([probe.excess(estimate) > 1 for probe in probes]).reshape(tested.shapes[name])
    mistake = f"is wrong in {wrong.sum()} of {wrong.size} entries"
    for axis, places in zip(("row", "column"), np.nonzero(wrong) if wrong.ndim == 2 else ()):
        if len(set(places)) == 1 and min(wrong.shape) > 1:
            mistake += f", all in {axis} {places[0]}"
    return mistake


def _repairs(
    tested: FunctionUnderTest,
    x: Array,
    name: str,
    source: str,
    estimate: Estimate,
    probes: list[Probe],
) -> Iterator[tuple[str, Array, Array]]:
    """Each mistake, with the gradient and its error once that is undone; most specific first."""
    (g, error, _), w = estimate, tested.named(x)[name]
    shape, w = w.shape, w.ravel()
    penalty = tested.named(tested.penalty_gradient(x))[name].ravel()
    probes = [probe for probe in probes if np.isfinite(probe.slope.error)]
    measured = np.array([probe.slope.value for probe in probes])
    trust = 1 / np.array([probe.tolerance(estimate) + LEAST_TOLERANCE for probe in probes])

    def fit(term: Array, rest: Array) -> float:
        """The `c` that brings `rest + c * term` nearest to the measurements."""
        a, b = (np.array([probe.along(v) for probe in probes]) for v in (term, rest))
        return float(
            np.nan_to_num((a * trust) @ ((measured - b) * trust) / np.sum((a * trust) ** 2))
        )

    beside = estimates(tested, source, x + jitter(x, *OFF_A_TIE))[name]
    if not beside.defect and discrepancy(beside, estimate, rtol=tested.rtol).max() > 1:
        tie = "is wrong only exactly here: look for a tie in where, maximum, abs or sign"
        yield tie, beside.values, beside.error
    yield "has a flipped sign", -g, error
    yield "has a flipped sign outside the penalty", 2 * penalty - g, error
    yield "is missing the penalty's gradient, such as l2 times this parameter", g + penalty, error
    yield "has a penalty that the objective does not have", g - tested.l2 * w, error
    if len(shape) == 2:
        mistake = "is transposed" if shape[0] == shape[1] else "is a reshaped transpose"
        yield mistake, g.reshape(shape[::-1]).T, error.reshape(shape[::-1]).T
    parts = (0 * g, ""), (penalty, " outside the penalty")
    for kept, part in parts:
        for what, n in tested.rows.items():
            mistake = f"by a factor of {n:.10g}{part}, {what}"
            yield f"is too large {mistake}: a sum for a mean", (g - kept) / n + kept, error
            yield (
                f"is too small {mistake}: divided once too often",
                (g - kept) * n + kept,
                error * n,
            )
    if not g.any():
        yield "is zero: a term is missing, or the chain of derivatives is cut", g, g + np.inf

    worst = max(probes, key=lambda probe: probe.excess(estimate) * (len(probe.entries) == 1))
    if len(g) > 1:
        patched, wider = g.copy(), error.copy()
        patched[worst.entries], wider[worst.entries] = worst.slope.value, worst.tolerance(estimate)
        yield "is wrong in a single entry", patched, wider
    for (kept, part), digits in product(parts, DIGITS):
        if c := fit(g - kept, kept):
            ratio = float(f"{1 / c:.{digits}g}")
            mistake = f"is {ratio:.7g} times the right value{part}"
            mistake = f"is off by a constant factor: it {mistake}" if len(g) > 1 else mistake
            n = max(abs(c), 1 / abs(c))
            if not tested.rows and n > FEWEST_ROWS - 0.5 and abs(n - round(n)) < WHOLE * n:
                mistake += f". If there are {round(n)} rows, a sum and a mean are mixed up"
            yield mistake, kept + (g - kept) / ratio, error * abs(c)
    if len(g) > 2:
        c = fit(w, g)
        mistake = "lacks" if c > 0 else "has an extra"
        yield f"{mistake} {abs(c):.5g} times this parameter: look at the penalty", g + c * w, error
        c = fit(np.ones(len(g)), g)
        yield f"is off by {-c:.5g} in every entry", g + c, error
