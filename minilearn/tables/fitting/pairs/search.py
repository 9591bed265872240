"""The search for pairs: screen them all, test the best together, refit, and repeat.

docs/internals/pairs.md describes the method. "Room" is a number of coefficients: the model must
stay small enough for its Hessian to be a dense matrix.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minilearn.callbacks import ProgressBar
from minilearn.engine import Array, Batch, InMemory, budgets
from minilearn.solvers import Posterior
from minilearn.tables.fitting.logistic import probabilities
from minilearn.tables.fitting.pairs.margins import MAX_COEFFICIENTS, Sample, smooth_pair
from minilearn.tables.fitting.pairs.screening import Candidate, Residuals, Screen, select
from minilearn.tables.fitting.priors.prior import Priors
from minilearn.tables.fitting.priors.search import Search
from minilearn.tables.fitting.priors.strengths import maximise_evidence
from minilearn.tables.fitting.problem import training_objective
from minilearn.tables.reading.labels import Labels
from minilearn.tables.terms import Curve, Term
from minilearn.tables.terms.effects import spreads
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey

# The size of the search.
MAX_ROUNDS, MAX_PAIRS = 6, 40
MAX_COLUMNS = 50  # whose pairs are screened. The work grows with the square of this
ROUND_ROOM = 300  # for the candidates that one round tests together
MIN_ROOM = 50  # for pairs, however large the model is without them
OVERBOOKING = 3  # candidates may claim this multiple of the room, since many will be rejected
# The evidence that a term needs, as the log of a Bayes factor.
MIN_EVIDENCE = 2.0
SCREENING_FRACTION = 0.5  # of it suffices in screening, which underrates correlated columns
# A product is left out if its curvature is below this fraction of the prior's strength, because
# the prior would shrink its coefficient nearly to 0.
MIN_CURVATURE = 0.3
# Curves may get more knots before the search, in this fraction of the room.
FINER_RAMPS, FINER_ROOM = (48, 96, 192), 1 / 3


class Estimate(NamedTuple):
    """A fitted model's coefficients and strengths: the warm start for a model with other terms."""

    encoding: Encoding
    coefficients: Array
    strengths: Array  # by coefficient

    def start(self, encoding: Encoding, search: Search) -> None:
        """Copy into `search`, whose terms are those of `encoding`, what both models have."""
        priors, lines = search.priors, slice(len(encoding.numbers.columns))
        coefficients, known = search.coefficients, self.encoding.spans
        shared = [(span, known[term]) for term, span in encoding.spans.items() if term in known]
        for new, old in [(lines, lines), *shared]:
            coefficients[new], groups = self.coefficients[old], priors.groups[new]
            is_learned = priors.is_learned[groups]
            priors.strengths[groups[is_learned]] = self.strengths[old][is_learned]
        coefficients[-1] = self.coefficients[-1]
        search.objective.move_to(coefficients.ravel())


class PairSearch:
    """The search fits models of its own to the sample, and learns every prior's strength."""

    def __init__(self, survey: Survey, labels: Labels, sample: Sample) -> None:
        self.has_missing, self.labels, self.sample = survey.has_missing, labels, sample
        self.found: list[Term] = []
        self.tested: set[tuple[int, ...]] = set()
        self.encoding, self.model = survey.encoding, self._model_of(survey.encoding)

    def run(self) -> tuple[Encoding, Estimate]:
        """The encoding with the pairs that were found, and a warm start for its final fit."""
        from tqdm import tqdm

        outputs, encoding = self.model.priors.outputs, self.encoding
        # Random effects take no room, because their part of the Hessian is diagonal.
        random = (c for c in encoding.categories.values() if c.prior().has_own_strength)
        taken = 1 + encoding.size - sum(len(category.means) for category in random)
        room = budgets.DENSE_PARAMETERS // outputs - taken
        self.model.converge()
        room -= self._refine_curves(int(room * FINER_ROOM))
        maximise_evidence(self.model)
        self.model.converge()
        room = max(min(room, MAX_COEFFICIENTS // outputs), MIN_ROOM // outputs)
        screen = Screen(self.encoding, self.sample, self._most_important_columns())
        # Like `ProgressBar`, the bar appears after a delay, and only in a terminal or a notebook.
        hidden, delay = False if "ipykernel" in sys.modules else None, ProgressBar().delay
        rounds = range(MAX_ROUNDS if screen.count else 0)
        for _ in tqdm(rounds, "Searching for pairs", unit="round", delay=delay, disable=hidden):
            candidates = self._candidates(screen, room - sum(len(p.means) for p in self.found))
            if not (candidates and self._test(candidates, screen.count)):
                break
        return replace(self.encoding, terms=self._accepted_terms()), self._estimate()

    def _model_of(self, encoding: Encoding) -> Search:
        (cells, classes, weights, _), labels = self.sample, self.labels
        rows = InMemory(Batch(cells, labels.classes[classes], weights))
        objective = training_objective(rows, len(classes), self.has_missing, encoding, labels)
        outputs = len(labels.contrasts().matrix)
        return Search(objective, Priors(encoding, outputs, objective.rows.total, None, 0))

    def _set_terms(self, terms: list[Term]) -> None:
        """Change to a model with these terms, warm-started from the current one."""
        estimate, self.encoding = self._estimate(), replace(self.encoding, terms=terms)
        self.model = self._model_of(self.encoding)
        estimate.start(self.encoding, self.model)

    def _accepted_terms(self) -> list[Term]:
        """The current terms, without the pairs that were tested and rejected."""
        return [term for term in self.encoding.terms if len(term.columns) == 1] + self.found

    def _estimate(self) -> Estimate:
        priors = self.model.priors
        return Estimate(self.encoding, self.model.coefficients, priors.strengths[priors.groups])

    def _residuals(self) -> Residuals:
        design = self.model.objective.rows.reduce(lambda batch: batch.x)
        return Residuals.of(self.sample, probabilities(design, self.model.coefficients))

    def _refine_curves(self, room: int) -> int:
        """Give more knots to curves whose residuals show finer detail. Returns the room used.

        Otherwise the search would spend pairs on detail that belongs to a single column.
        """
        sample, weights = self.sample, self.sample.population_weights
        residuals, options = self._residuals(), []
        for column, curve in self.encoding.curves.items():
            x = sample.cells.number(column).clip(*self.encoding.numbers.line(column).bounds)
            if len(np.unique(x[~np.isnan(x)])) > len(curve.knots):
                finer = [Curve.learn(column, x, weights, curve.fill, n) for n in FINER_RAMPS]
                values = [residuals.evidence_for(term, sample) for term in finer]
                options.append((max(values), curve, finer[np.argmax(values)]))
        chosen, used = dict[Term, Term](), 0
        for value, curve, best in sorted(options, key=lambda option: -option[0]):
            added = len(best.means) - len(curve.means)
            if value > MIN_EVIDENCE and 0 < added <= room - used:
                chosen[curve], used = best, used + added
        if chosen:
            self._set_terms([chosen.get(term, term) for term in self.encoding.terms])
        return used

    def _most_important_columns(self) -> list[int]:
        if len(used := np.array(self.encoding.used)) <= MAX_COLUMNS:
            return used.tolist()
        sizes = spreads(self.encoding, self.model.coefficients[:-1], self.model.objective.rows)
        return sorted(used[np.argsort(-sizes[used], kind="stable")[:MAX_COLUMNS]].tolist())

    def _candidates(self, screen: Screen, room: int) -> dict[Term, float]:
        """The pairs for one round to test, each with the prior strength that screening suggests."""
        residuals, promising = self._residuals(), list[Candidate]()
        for candidate in screen.ranked(residuals):
            count = len(self.found) + len(promising)
            bar = SCREENING_FRACTION * evidence_needed(screen.count, count)
            if count == MAX_PAIRS or candidate.evidence < bar:
                break
            if candidate.columns not in self.tested:
                promising.append(candidate)
        # With many rows, the first few pairs could fill the room. So it is divided among them.
        claims = np.sqrt([candidate.evidence for candidate in promising])
        pairs, left = dict[Term, float](), min(room, ROUND_ROOM)
        curvatures = residuals.curvatures.mean(axis=0)
        for (columns, _, strength), fraction in zip(promising, claims / claims.sum()):
            margins = [screen.margins[column] for column in columns]
            most = int(min(OVERBOOKING * fraction, 1) * room)
            pair = smooth_pair(margins, self.sample, curvatures, most, MIN_CURVATURE * strength)
            if (left := left - len(pair.means)) < 0:
                break
            pair.is_searched, pairs[pair] = True, strength
        return pairs

    def _test(self, candidates: dict[Term, float], screened: int) -> bool:
        """Add the candidates that have enough evidence, and say whether there were any."""
        pairs, before = list(candidates), len(self.found)
        self.tested |= {pair.columns for pair in pairs}
        self._set_terms(self._accepted_terms() + pairs)
        priors = self.model.priors
        groups = [int(priors.groups[self.encoding.spans[pair].start]) for pair in pairs]
        priors.strengths[groups] = list(candidates.values())
        entries = [priors.entries(group) for group in groups]
        scores, information = self._score_test(np.concatenate(entries))
        for k, value, strength in select(scores, information, entries, priors.total):
            if not value > evidence_needed(screened, len(self.found)):
                break
            priors.strengths[groups[k]] = strength
            self.found.append(pairs[k])
        rejected = [group for group, pair in zip(groups, pairs) if pair not in self.found]
        priors.hold(np.isin(priors.groups, rejected))
        if len(self.found) > before:
            self.model.converge()
        return len(self.found) > before

    def _score_test(self, entries: Array) -> tuple[Array, Array]:
        """The scores and information of parameters that are now 0, with all others integrated out.

        Both come from the posterior that one Newton step gives, less those parameters' own prior.
        """
        priors = self.model.priors
        objective = priors.applied_to(self.model.objective)
        vector, free = objective.vector(), objective.penalty.movable
        posterior = Posterior(objective, vector, self.model.plan, free, budgets.DENSE_PARAMETERS)
        means = -posterior.precondition(objective.slope_at(vector)[1])[entries]
        precision = np.linalg.inv(posterior.covariance(entries))
        return precision @ means, precision - np.diag(priors.per_entry(priors.precisions)[entries])


def evidence_needed(screened: int, found: int) -> float:
    """The log of the prior odds against one more pair.

    The first pair must stand out from all that were screened, or tables without interactions would
    get some by chance. Each pair that is found makes it likelier that there are more.
    """
    return max(MIN_EVIDENCE, 1 + np.log(screened / (found + 1) ** 2))
