"""Judging terms that are not in the model yet, from the model's residuals.

Each new coefficient has a score g and a curvature h: the first and second derivatives of the
log-likelihood at 0. `evidence` turns those into the log of a Bayes factor. Screening treats the new
coefficients as independent, which is quick. `select` then allows for all correlations.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from minilearn.engine import Array, matrix
from minilearn.tables.fitting import logistic
from minilearn.tables.fitting.pairs.margins import Sample, smooth_margin
from minilearn.tables.fitting.priors.evidence import best_strength, evidence, log_strengths
from minilearn.tables.terms import Term
from minilearn.tables.terms.encoding import Encoding

SCREENED_COMPONENTS = 12  # of each margin; the later ones hardly change a pair's rank
GRID_STEP = 6  # screening tries only every sixth of the usual prior strengths


class Residuals(NamedTuple):
    """Each row's weighted `p - y` and `p (1 - p)`. Both have the shape (outputs, rows)."""

    scores: Array
    curvatures: Array
    strengths: Array  # the prior strengths to try

    @staticmethod
    def of(sample: Sample, p: Array) -> Residuals:
        scores, curvatures = logistic.residuals(p, sample.classes[:, None]), p * (1 - p)
        strengths = np.exp(log_strengths(sample.weights.sum())[::GRID_STEP])
        return Residuals(sample.weights * scores.T, sample.weights * curvatures.T, strengths)

    def evidence_for(self, term: Term, sample: Sample) -> float:
        """The evidence for a separate change in the height of each of a term's basis functions."""
        indices, values = term.basis(sample.cells)
        g, h = (
            np.hstack([np.bincount(indices.T.ravel(), (basis.T * w).ravel()) for w in rows])
            for basis, rows in ((values, self.scores), (values**2, self.curvatures))
        )
        return float(evidence(g, h, self.strengths).max())


class Candidate(NamedTuple):
    columns: tuple[int, int]
    evidence: float
    strength: float  # the prior strength at which the pair has that evidence


class Screen:
    """All pairs of some columns. Two matrix products give the g and h of every coefficient."""

    def __init__(self, encoding: Encoding, sample: Sample, columns: list[int]) -> None:
        margins = {column: smooth_margin(encoding, sample, column) for column in columns}
        self.margins = {column: m for column, m in margins.items() if m.transform.size}
        designs = (m.design(sample.cells).T[:SCREENED_COMPONENTS] for m in self.margins.values())
        parts = [design.astype(np.float32) for design in designs]  # precise enough to rank by
        self.values = np.vstack(parts or [np.zeros((0, 0), np.float32)]).T
        self.spans = _spans(parts)
        self.count = len(parts) * (len(parts) - 1) // 2  # the number of pairs

    def ranked(self, residuals: Residuals) -> list[Candidate]:
        """Every pair, from the most evidence to the least."""
        values, found = self.values, []
        g = np.array([(values.T * s) @ values for s in residuals.scores.astype(np.float32)])
        h = matrix(values**2).gram(residuals.curvatures.T.astype(np.float32))
        for (i, u), (j, v) in combinations(zip(self.margins, self.spans), 2):
            by_strength = evidence(g[:, u, v].ravel(), h[:, u, v].ravel(), residuals.strengths)
            best = by_strength.argmax()
            found.append(Candidate((i, j), by_strength[best], residuals.strengths[best]))
        return sorted(found, key=lambda candidate: -candidate.evidence)


def select(
    scores: Array, information: Array, groups: list[Array], total: float
) -> Iterator[tuple[int, float, float]]:
    """Forward selection: yields each group's number, evidence and best strength, the best first.

    `scores` and `information` are g and the full matrix of curvatures for all groups' coefficients,
    with the model's own coefficients integrated out. A chosen group is integrated out too, so no
    group gets credit for what is already explained. This is a Laplace approximation.
    """

    def judged(span: slice) -> tuple[float, float]:
        curvatures, basis = np.linalg.eigh(information[span, span])
        g, h = scores[span] @ basis, curvatures.clip(0)
        strength = best_strength(g, h, total)
        return float(evidence(g, h, np.array([strength]))[0]), strength

    spans = dict(enumerate(_spans(groups)))
    while spans:
        (value, strength), k = max((judged(span), k) for k, span in spans.items())
        yield k, value, strength
        span = spans.pop(k)
        precision = information[span, span] + strength * np.eye(span.stop - span.start)
        gain = np.linalg.solve(precision, information[span]).T
        scores, information = scores - gain @ scores[span], information - gain @ information[span]


def _spans(parts: list[Array]) -> list[slice]:
    """Where each part lies once they are concatenated."""
    return [slice(*ends) for ends in pairwise(accumulate(map(len, parts), initial=0))]
