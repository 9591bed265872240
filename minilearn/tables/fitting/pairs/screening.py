"""A quick look at every term that a model could gain, from its residuals.

It takes each new coefficient as independent of all others, so its score g and its curvature h are
sums over the rows, and `evidence` turns those into the log of a Bayes factor.
"""

from __future__ import annotations

from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from minilearn.engine.checks import Array
from minilearn.engine.matrix import matrix
from minilearn.tables.fitting.pairs.case_control import CaseControl
from minilearn.tables.fitting.pairs.components import Components, smooth_pair
from minilearn.tables.fitting.priors.evidence import evidence, log_strengths
from minilearn.tables.terms import Curve, Pair, Term
from minilearn.tables.terms.base import by_column
from minilearn.tables.terms.encoding import Encoding

MOST_COLUMNS, MOST_FUNCTIONS = 50, 12  # whose pairs are screened, and for each of those
GRID_STEP = 6  # only every so many of the usual strengths are tried
# A product is left out if its curvature is below this share of the strength: the prior would
# shrink away nearly all of it.
FAINT = 0.3
FINER_RAMPS = (48, 96, 192)  # with more, a curve's covariance would not be kept


class Residuals(NamedTuple):
    """Each row's weighted `y - p` and `p (1 - p)`, of shape (outputs, rows)."""

    scores: Array
    curvatures: Array
    strengths: Array  # to try

    @staticmethod
    def of(sample: CaseControl, p: Array) -> Residuals:
        y = sample.classes == np.arange(p.shape[1])[:, None] + (p.shape[1] == 1)
        strengths = np.exp(log_strengths(sample.weights.sum())[::GRID_STEP])
        return Residuals(sample.weights * (y - p.T), sample.weights * (p * (1 - p)).T, strengths)


class Candidate(NamedTuple):
    columns: tuple[int, int]
    evidence: float
    strength: float


class Screen:
    """All pairs of some columns. Two matrix products give the g and h of all their products."""

    def __init__(self, encoding: Encoding, sample: CaseControl, columns: list[int]) -> None:
        self.sample, self.margins, parts = sample, {}, []
        for column in columns:
            margin, values = Components.of(encoding, sample, column)
            if values.size:
                self.margins[column] = margin
                parts.append(values.T[:MOST_FUNCTIONS].astype(np.float32))  # enough to rank by
        self.values = np.vstack(parts or [np.zeros((0, 0), np.float32)]).T
        ends = accumulate(map(len, parts), initial=0)
        self.spans = [slice(*span) for span in pairwise(ends)]
        self.count = len(parts) * (len(parts) - 1) // 2

    def ranked(self, residuals: Residuals) -> list[Candidate]:
        """From the most evidence to the least."""
        values, spans = self.values, self.spans
        g = np.array([(values.T * own) @ values for own in residuals.scores.astype(np.float32)])
        h = matrix(values**2).gram(residuals.curvatures.T.astype(np.float32))
        table = np.full((len(spans), len(spans), len(residuals.strengths)), -np.inf)
        for i, own in enumerate(spans[:-1]):
            # A row for each function of a later column, with its products with this column's.
            scores, curvatures = (np.hstack([*a[:, own.stop :, own]]) for a in (g, h))
            by_function = evidence(scores, curvatures, residuals.strengths)
            starts = [span.start - own.stop for span in spans[i + 1 :]]
            table[i, i + 1 :] = np.add.reduceat(by_function, starts)
        columns, strengths = list(self.margins), residuals.strengths[table.argmax(axis=2)]
        found = (
            Candidate((columns[i], columns[j]), table[i, j].max(), strengths[i, j])
            for i, j in combinations(range(len(spans)), 2)
        )
        return sorted(found, key=lambda candidate: -candidate.evidence)

    def pair(self, candidate: Candidate, residuals: Residuals, most: int) -> Pair:
        """With the products that the rows say most about."""
        margins = (self.margins[column] for column in candidate.columns)
        u, v = (Components(m, m.design(self.sample.cells)) for m in margins)
        sizes = (u.values.T**2 * residuals.curvatures.mean(axis=0)) @ v.values**2
        count = max(1, min(most, int(np.sum(sizes > FAINT * candidate.strength))))
        return smooth_pair((u, v), self.sample.shares, sizes, count, searched=True)


def finer_curves(
    encoding: Encoding, sample: CaseControl, residuals: Residuals
) -> list[tuple[float, Term, Term]]:
    """Each curve beside the finer one for whose knots the residuals show most evidence."""
    found: list[tuple[float, Term, Term]] = []
    for column, curve in by_column(encoding.terms, Curve).items():
        x = sample.cells.number(column).clip(*encoding.numbers.line(column).bounds)
        if len(np.unique(x[~np.isnan(x)])) > len(curve.knots):
            finer = [Curve.learn(column, x, sample.shares, curve.fill, n) for n in FINER_RAMPS]
            values = [_evidence_at_knots(term, sample, residuals) for term in finer]
            found.append((max(values), curve, finer[np.argmax(values)]))
    return sorted(found, key=lambda entry: -entry[0])


def _evidence_at_knots(curve: Curve, sample: CaseControl, residuals: Residuals) -> float:
    places, values = curve.basis(sample.cells)
    g, h = (
        np.concatenate([np.bincount(places.ravel(), (basis * w[:, None]).ravel()) for w in rows])
        for basis, rows in ((values, residuals.scores), (values**2, residuals.curvatures))
    )
    return float(evidence(g, h, residuals.strengths).max())
