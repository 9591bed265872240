"""The search for pairs: screen them all, test the best together, refit, and repeat.

A coefficient that is not in the model yet has a score g and a curvature h: the first and second
derivatives of the log-likelihood at 0. `evidence` turns those into the log of a Bayes factor.
"Room" is a number of coefficients: the model must stay small enough for a dense Hessian.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, combinations, pairwise

import numpy as np

from minilearn.callbacks import ProgressBar
from minilearn.engine import Array, Batch, InMemory, budgets, matrix
from minilearn.solvers import Posterior
from minilearn.tables.fitting import logistic, pairs
from minilearn.tables.fitting.evidence import evidence, maximise_evidence, peak, strength_grid
from minilearn.tables.fitting.prior import Search
from minilearn.tables.terms import Curve, Term
from minilearn.tables.terms.base import local_basis
from minilearn.tables.terms.effects import spreads
from minilearn.tables.terms.survey import Survey

MAX_ROUNDS, MAX_PAIRS = 6, 40
MAX_COLUMNS = 50  # whose pairs are screened. The work grows with the square of this
SCREENED_COMPONENTS = 12  # of each margin; the later ones hardly change a pair's rank
GRID_STEP = 6  # screening tries only every sixth of the usual prior strengths
ROUND_ROOM = 300  # for the candidates that one round tests together
OVERBOOKING = 3  # candidates may claim this multiple of the room, since many will be rejected
MIN_EVIDENCE = 2.0  # that any new term needs
SCREENING_FRACTION = 0.5  # of it suffices in screening, which underrates correlated columns
# A product is left out if its curvature is below this fraction of the prior's strength, because
# the prior would shrink its coefficient nearly to 0.
MIN_CURVATURE = 0.3
FINER_RAMPS = (48, 96, 192)  # that a curve may get before the search
TOL = 0.05


class PairSearch:
    """The search fits models of its own to a sample, and learns every prior's strength."""

    def __init__(self, survey: Survey, count: int) -> None:
        assert survey.labels is not None
        self.sample = sample = pairs.Sample.of(survey, count)
        rows = Batch(sample.cells, survey.labels.classes[sample.classes], sample.weights)
        self.survey = survey._replace(cells=InMemory(rows))
        self.model = Search(self.survey, len(sample.classes))
        self.strengths = strength_grid(self.model.priors.total)
        self.found: list[Term] = []

    def run(self) -> Search:
        """The model with the pairs that were found, which is a warm start for the final fit."""
        from tqdm import tqdm

        self.model.converge()
        self._refine_curves()
        maximise_evidence(self.model)
        self.model.converge(TOL / self.model.summed_loss)
        # However large the model is, there is room for one pair.
        room = np.clip(self._spare(), pairs.MAX_PRODUCTS, pairs.MAX_COEFFICIENTS)
        room //= self.model.priors.outputs
        margins = self._margins()
        untested = list(combinations(margins, 2))
        self.possible = len(untested)
        designs = [m.design(self.sample.cells).T[:SCREENED_COMPONENTS] for m in margins.values()]
        # Like `ProgressBar`, the bar appears after a delay, and only in a terminal or a notebook.
        hidden, delay = False if "ipykernel" in sys.modules else None, ProgressBar().delay
        rounds = range(MAX_ROUNDS if untested else 0)
        for _ in tqdm(rounds, "Searching for pairs", unit="round", delay=delay, disable=hidden):
            candidates = self._screen(margins, designs, untested, room)
            untested = [c for c in untested if all(c != pair.columns for pair in candidates)]
            if not (candidates and (passed := self._test(candidates))):
                break
            room -= sum(len(pair.means) for pair in passed)
        return self.model

    def _spare(self) -> int:
        """The parameters that a dense Hessian has left. Random effects add only a diagonal."""
        encoding = self.model.encoding
        random = sum(
            len(c.means) for c in encoding.categories.values() if c.prior().has_own_strength
        )
        return budgets.DENSE_PARAMETERS - self.model.priors.outputs * (1 + encoding.size - random)

    def _model_with(self, terms: list[Term]) -> Search:
        """A model with these terms, warm-started from the current one."""
        encoding = replace(self.model.encoding, terms=terms)
        model = Search(self.survey._replace(encoding=encoding), len(self.sample.classes))
        model.start_from(self.model)
        return model

    def _residuals(self) -> tuple[Array, Array]:
        """Each row's weighted `p - y` and `p (1 - p)`. Both have the shape (outputs, rows)."""
        design = self.model.objective.rows.reduce(lambda batch: batch.x)
        p, weights = logistic.probabilities(design, self.model.coefficients), self.sample.weights
        return weights * logistic.residuals(p, self.sample.classes[:, None]).T, weights * (
            p - p**2
        ).T

    def _needed(self, found: int) -> float:
        """The log of the prior odds against one more pair.

        The first pair must stand out from all possible ones, or tables without interactions would
        get some by chance. Each pair that is found makes it likelier that there are more.
        """
        return max(MIN_EVIDENCE, 1 + np.log(self.possible / (found + 1) ** 2))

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
                basis = local_basis([finer], sample.cells)
                g, h = (scores @ basis).ravel(), (curvatures @ basis**2).ravel()
                options.append((evidence(g, h, self.strengths[::GRID_STEP]).max(), curve, finer))
        room = (self._spare() - pairs.MAX_COEFFICIENTS) // self.model.priors.outputs
        chosen: dict[Term, Term] = {}
        for value, curve, finer in sorted(options, key=lambda option: -option[0]):
            added = len(finer.means) - len(curve.means)
            if value > MIN_EVIDENCE and curve not in chosen and 0 < added <= room:
                chosen[curve], room = finer, room - added
        if chosen:
            self.model = self._model_with([chosen.get(term, term) for term in encoding.terms])

    def _margins(self) -> dict[int, Term]:
        """The margins of the columns with the largest effects, unless those are constant."""
        encoding = self.model.encoding
        if len(columns := encoding.used) > MAX_COLUMNS:
            sizes = spreads(encoding, self.model.coefficients[:-1], self.model.objective.rows)
            columns = sorted(sorted(columns, key=lambda column: -sizes[column])[:MAX_COLUMNS])
        margins = {i: pairs.smooth_margin(encoding, self.sample, i) for i in columns}
        return {column: margin for column, margin in margins.items() if margin.transform.size}

    def _screen(
        self,
        margins: dict[int, Term],
        designs: list[Array],
        untested: list[tuple[int, int]],
        room: int,
    ) -> list[Term]:
        """The most promising pairs, if all new coefficients were independent."""
        scores, curvatures = self._residuals()
        # Two matrix products give g and h for every product of two margins' components.
        values, spans = np.vstack(designs, dtype=np.float32).T, dict(zip(margins, _spans(designs)))
        g = np.array([(values.T * s) @ values for s in scores.astype(np.float32)])
        h = matrix(values**2).gram(curvatures.T.astype(np.float32))
        ranked, strengths = [], self.strengths[::GRID_STEP]
        for i, j in untested:
            block = np.s_[:, spans[i], spans[j]]
            by_strength = evidence(g[block].ravel(), h[block].ravel(), strengths)
            ranked.append((by_strength.max(), strengths[by_strength.argmax()], i, j))
        promising = []
        for count, candidate in zip(
            range(len(self.found), MAX_PAIRS), sorted(ranked, reverse=True)
        ):
            if candidate[0] < SCREENING_FRACTION * self._needed(count):
                break
            promising.append(candidate)

        # With many rows, the first few pairs could fill the room. So it is divided among them.
        claims = np.sqrt([candidate[0] for candidate in promising])
        candidates, left = list[Term](), min(room, ROUND_ROOM)
        for (_, strength, i, j), fraction in zip(promising, claims / claims.sum()):
            most, floor = int(min(OVERBOOKING * fraction, 1) * room), MIN_CURVATURE * strength
            sides = [margins[i], margins[j]]
            pair = pairs.smooth_pair(sides, self.sample, curvatures.mean(axis=0), most, floor)
            if (left := left - len(pair.means)) < 0:
                break
            pair.is_searched = True
            candidates.append(pair)
        return candidates

    def _test(self, candidates: list[Term]) -> list[Term]:
        """Add the candidates that have enough evidence together, and return them."""
        terms = self.model.encoding.terms
        trial = self._model_with(terms + candidates)
        passed: dict[Term, float] = {}
        for pair, value, strength in self._select(trial, candidates):
            if not value > self._needed(len(self.found)):
                break
            passed[pair] = strength
            self.found.append(pair)
        if passed:
            self.model = self._model_with([*terms, *passed])
            self.model.priors.strengths[-len(passed) :] = list(passed.values())
            self.model.converge(TOL / self.model.summed_loss)
        return list(passed)

    def _select(self, trial: Search, candidates: list[Term]) -> Iterator[tuple[Term, float, float]]:
        """Forward selection: yields each pair, its evidence and its best strength, the best first.

        The model's own coefficients are integrated out in a Laplace approximation, and so is each
        chosen pair. So no pair gets credit for what is already explained.
        """
        priors, objective = trial.priors, trial.objective.with_penalty(trial.priors.penalty())
        groups = [priors.entries(priors.groups[trial.encoding.spans[c].start]) for c in candidates]
        entries, spans = np.concatenate(groups), dict(zip(candidates, _spans(groups)))
        # The candidates' posterior after one Newton step, less their prior, is their likelihood.
        vector, free = objective.vector(), objective.penalty.movable
        posterior = Posterior(objective, vector, trial.plan, free, budgets.DENSE_PARAMETERS)
        information = np.linalg.inv(posterior.covariance(entries))
        scores = information @ posterior.precondition(objective.slope_at(vector)[1])[entries]
        information -= np.diag(priors.per_entry(priors.precisions)[entries])
        while spans:
            values = {}
            for pair, span in spans.items():
                h, basis = np.linalg.eigh(information[span, span])
                values[pair] = evidence(scores[span] @ basis, h.clip(0), self.strengths)
            best = max(values, key=lambda pair: values[pair].max())
            span, strength = spans.pop(best), peak(self.strengths, values[best])
            yield best, values[best].max(), strength
            precision = information[span, span] + strength * np.eye(span.stop - span.start)
            gain = np.linalg.solve(precision, information[span]).T
            scores, information = (
                scores - gain @ scores[span],
                information - gain @ information[span],
            )


def _spans(parts: list[Array]) -> list[slice]:
    """Where each part lies once they are concatenated."""
    return [slice(*ends) for ends in pairwise(accumulate(map(len, parts), initial=0))]
