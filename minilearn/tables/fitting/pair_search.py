"""The search for pairs: screen them all, test the best together, refit, and repeat.

A coefficient that is not in the model yet has a score g and a curvature h: the first and second
derivatives of the log-likelihood at 0. `evidence` turns those into the log of a Bayes factor.
"Room" is a number of coefficients: the model must stay small enough for a dense Hessian.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from itertools import accumulate, combinations
from typing import Any

import numpy as np

from minilearn.callbacks import ProgressBar
from minilearn.engine import Array, Batch, InMemory, budgets, matrix
from minilearn.solvers import Posterior
from minilearn.tables.fitting import logistic, pairs
from minilearn.tables.fitting.evidence import evidence, maximise_evidence, peak, strength_grid
from minilearn.tables.fitting.prior import SEARCH_TOL, Search
from minilearn.tables.terms.base import Term, local_basis
from minilearn.tables.terms.effects import spreads
from minilearn.tables.terms.kinds import Curve
from minilearn.tables.terms.survey import Survey

MAX_ROUNDS, MAX_PAIRS = 6, 40
MAX_COLUMNS = 50  # whose pairs are screened. The work grows with the square of this
SCREENED_COMPONENTS = 12  # of each margin; the later ones hardly change a pair's rank
GRID_STEP = 6  # screening tries only every sixth of the usual prior strengths
ROUND_ROOM = 300  # for the candidates that one round tests together
# The evidence that a new term needs, and less in screening, which underrates correlated columns.
MIN_EVIDENCE, MIN_SCREENED = 2, 1
# A product is left out if its curvature is below this fraction of the prior's strength, because
# the prior would shrink its coefficient nearly to 0.
MIN_CURVATURE = 0.3
FINER_RAMPS = (64, 192)  # that a curve may get before the search


class PairSearch:
    """The search fits models of its own to a sample, and learns every prior's strength."""

    def __init__(self, survey: Survey, count: int) -> None:
        """Fit the model without pairs, and choose the columns to pair."""
        assert survey.labels is not None
        self.sample = sample = pairs.Sample.of(survey, count)
        rows = Batch(sample.cells, survey.labels.classes[sample.classes], sample.weights)
        self.survey = survey._replace(cells=InMemory(rows))
        self.model = Search(self.survey, len(sample.classes))
        self.strengths = strength_grid(self.model.priors.total)
        self.model.converge()
        self._refine_curves()
        maximise_evidence(self.model)
        self.model.converge_within(SEARCH_TOL)

        encoding = self.model.encoding
        if len(columns := encoding.used) > MAX_COLUMNS:
            sizes = spreads(encoding, self.model.coefficients[:-1], self.model.objective.rows)
            columns = sorted(sorted(columns, key=lambda column: -sizes[column])[:MAX_COLUMNS])
        margins = {i: pairs.smooth_margin(encoding, sample, i) for i in columns}
        self.margins = {i: margin for i, margin in margins.items() if margin.transform.size}
        self.untested = set(combinations(self.margins, 2))
        self.possible, self.found = len(self.untested), 0

    def run(self) -> Search:
        """The model with the pairs that were found, which is a warm start for the final fit."""
        from tqdm import tqdm

        if not self.possible:
            return self.model
        designs = [
            margin.design(self.sample.cells)[:, :SCREENED_COMPONENTS].astype(np.float32)
            for margin in self.margins.values()
        ]
        values = np.hstack(designs)  # single precision is enough to rank by
        spans = _spans({i: design.shape[1] for i, design in zip(self.margins, designs)})
        # However large the model is, there is room for one pair.
        room = np.clip(self._spare(), pairs.MAX_PRODUCTS, pairs.MAX_COEFFICIENTS)
        max_size = self.model.encoding.size + room // self.model.priors.outputs
        # Like `ProgressBar`, the bar appears after a delay, and only in a terminal or a notebook.
        hidden, delay = False if "ipykernel" in sys.modules else None, ProgressBar().delay
        for _ in tqdm(range(MAX_ROUNDS), "Searching for pairs", delay=delay, disable=hidden):
            candidates = self._screen(
                values, spans, min(ROUND_ROOM, max_size - self.model.encoding.size)
            )
            if not (candidates and (passed := self._test(candidates))):
                break
            self.model = self._model_with([*self.model.encoding.terms, *passed])
            self.model.priors.strengths[-len(passed) :] = list(passed.values())
            self.model.converge_within(SEARCH_TOL)
        return self.model

    def _spare(self) -> int:
        """The parameters that a dense Hessian has left. Random effects add only a diagonal."""
        encoding = self.model.encoding
        random = sum(len(c.means) for c in encoding.categories.values() if c.has_own_strength)
        return budgets.DENSE_PARAMETERS - self.model.priors.outputs * (1 + encoding.size - random)

    def _model_with(self, terms: list[Term]) -> Search:
        """A model with these terms, warm-started from the current one."""
        encoding = replace(self.model.encoding, terms=terms)
        model = Search(self.survey._replace(encoding=encoding), len(self.sample.classes))
        model.start_from(self.model)
        return model

    def _residuals(self) -> tuple[Array, Array]:
        """Each row's weighted `p - y` and `p (1 - p)`. Both have the shape (rows, outputs)."""
        x, y, weights, *_ = self.model.objective.rows.reduce(lambda batch: batch)
        p, weights = logistic.probabilities(x, self.model.coefficients), weights[:, None]
        return weights * logistic.residuals(p, y), weights * p * (1 - p)

    def _refine_curves(self) -> None:
        """Give more knots to curves whose residuals show finer detail, if the pairs leave room.

        Otherwise the search would spend pairs on detail that belongs to a single column.
        """
        encoding, sample = self.model.encoding, self.sample
        (scores, curvatures), options = self._residuals(), []
        for column, curve in encoding.curves.items():
            x = sample.cells.number(column).clip(*encoding.numbers.line(column).bounds)
            if len(np.unique(x[~np.isnan(x)])) <= len(curve.knots):
                continue
            for ramps in FINER_RAMPS:
                finer = Curve.learn(column, x, sample.population_weights, curve.fill, ramps)
                basis = local_basis([finer], sample.cells).T
                values = evidence(
                    basis @ scores, basis**2 @ curvatures, self.strengths[::-GRID_STEP]
                )
                options.append((values.max(), curve, finer))
        room = (self._spare() - pairs.MAX_COEFFICIENTS) // self.model.priors.outputs
        chosen: dict[Term, Term] = {}
        for value, curve, finer in sorted(options, key=lambda option: -option[0]):
            added = len(finer.means) - len(curve.means)
            if value > MIN_EVIDENCE and curve not in chosen and 0 < added <= room:
                chosen[curve], room = finer, room - added
        if chosen:
            self.model = self._model_with([chosen.get(term, term) for term in encoding.terms])

    def _screen(self, values: Array, spans: dict[int, slice], room: int) -> list[Term]:
        """The pairs with enough evidence if their coefficients were independent, the best first.

        `values` holds the margins' components side by side, and `spans` says where each margin is.
        """
        scores, curvatures = (part.astype(np.float32) for part in self._residuals())
        g = np.array([(values.T * score) @ values for score in scores.T])
        h = matrix(values**2).gram(curvatures)
        ranked, strengths = [], self.strengths[::-GRID_STEP]
        for i, j in self.untested:
            block = np.s_[:, spans[i], spans[j]]
            by_strength = evidence(g[block], h[block], strengths)
            ranked.append((by_strength.max(), strengths[by_strength.argmax()], i, j))

        candidates: list[Term] = []
        for value, strength, i, j in sorted(ranked, reverse=True)[: MAX_PAIRS - self.found]:
            margins, floor = [self.margins[i], self.margins[j]], MIN_CURVATURE * strength
            if value < MIN_SCREENED or room <= 0:
                break
            pair = pairs.smooth_pair(margins, self.sample, curvatures.mean(axis=1), room, floor)
            pair.is_searched, room = True, room - len(pair.means)
            candidates.append(pair)
            self.untested.remove((i, j))
        return candidates

    def _test(self, candidates: list[Term]) -> dict[Term, float]:
        """Forward selection: the candidates that have enough evidence, with their best strengths.

        The model's own coefficients are integrated out in a Laplace approximation, and so is each
        pair that passes. So no pair gets credit for what is already explained.
        """
        trial = self._model_with(self.model.encoding.terms + candidates)
        priors, objective, vector = trial.priors, trial.objective, trial.objective.vector()
        spans = _spans({pair: len(pair.means) * priors.outputs for pair in candidates})
        entries = np.arange(self.model.encoding.size * priors.outputs, len(vector) - priors.outputs)
        # The candidates' posterior after one Newton step, less their prior, is their likelihood.
        posterior = Posterior(objective, vector, trial.plan, max_dense=budgets.DENSE_PARAMETERS)
        information = np.linalg.inv(posterior.covariance(entries))
        scores = information @ posterior.precondition(objective.slope_at(vector)[1])[entries]
        information -= np.diag(priors.per_entry(priors.precisions)[entries])

        def judged(pair: Term) -> Array:
            h, basis = np.linalg.eigh(information[spans[pair], spans[pair]])
            return evidence(scores[spans[pair]] @ basis, h.clip(0), self.strengths)

        passed: dict[Term, float] = {}
        while spans:
            best = max(spans, key=lambda pair: judged(pair).max())
            values, span = judged(best), spans.pop(best)
            # The first pair must stand out from all possible ones, or tables without interactions
            # would get some by chance. Each pair that is found makes more pairs likelier.
            if not values.max() > max(
                MIN_EVIDENCE, 1 + np.log(self.possible / (self.found + 1) ** 2)
            ):
                break
            passed[best], self.found = peak(self.strengths, values), self.found + 1
            precision = information[span, span] + passed[best] * np.eye(span.stop - span.start)
            gain = np.linalg.solve(precision, information[span]).T
            scores, information = (
                scores - gain @ scores[span],
                information - gain @ information[span],
            )
        return passed


def _spans(sizes: dict[Any, int]) -> dict[Any, slice]:
    """Where each part lies once parts of these sizes are concatenated."""
    ends = accumulate(sizes.values())
    return {part: slice(end - sizes[part], end) for part, end in zip(sizes, ends)}
