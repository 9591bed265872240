"""The search for pairs: screen them all, test the best of them together, refit, and go on."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minilearn.callbacks import ProgressBar
from minilearn.engine.budgets import DENSE_PARAMETERS
from minilearn.engine.checks import Array
from minilearn.solvers.curvature.linear import LinearCurvature
from minilearn.tables.fitting.logistic import probabilities
from minilearn.tables.fitting.pairs.case_control import CaseControl
from minilearn.tables.fitting.pairs.screening import (
    MOST_COLUMNS,
    Candidate,
    Residuals,
    Screen,
    finer_curves,
)
from minilearn.tables.fitting.pairs.selection import Selection
from minilearn.tables.fitting.priors.prior import Priors
from minilearn.tables.fitting.priors.search import Search
from minilearn.tables.fitting.priors.strengths import maximise_evidence
from minilearn.tables.fitting.problem import training_objective
from minilearn.tables.terms import Pair, Term
from minilearn.tables.terms.effects import spreads
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey

ROUNDS, ROUND_TERMS = 6, 300  # and the coefficients that one round may test
MOST_PAIRS, MOST_TERMS = 40, DENSE_PARAMETERS // 2  # of all that the search adds
OVERBOOKING = 3  # of the room by the candidates, since many will be rejected or need less
FEWEST_TERMS = 50  # for which there is always room
LEAST_EVIDENCE = 2.0  # the log of a Bayes factor, for any term
HOPEFUL = 0.5  # of the evidence that a pair needs: screening misses some where columns correlate
FINER_SHARE = 1 / 3  # of the room, that curves with more knots may take before any pair


class Estimate(NamedTuple):
    """A model's coefficients and strengths, from which one with other terms can start."""

    encoding: Encoding
    coefficients: Array
    strengths: Array  # of each coefficient

    def start(self, encoding: Encoding, search: Search) -> None:
        """Set the terms that both have."""
        priors, lines = search.priors, slice(len(encoding.numbers.columns))
        coefficients = search.objective.vector().reshape(-1, priors.outputs)
        known = self.encoding.spans
        shared = [(span, known[term]) for term, span in encoding.spans.items() if term in known]
        for new, old in [(lines, lines), *shared]:
            coefficients[new], groups = self.coefficients[old], priors.groups[new]
            is_learned = priors.is_learned[groups]
            priors.strengths[groups[is_learned]] = self.strengths[old][is_learned]
        coefficients[-1] = self.coefficients[-1]
        search.objective.move_to(coefficients.ravel())


class PairSearch:
    """It fits its own models to the sample, with every strength learned."""

    def __init__(self, survey: Survey, sample: CaseControl) -> None:
        self.survey, self.sample = survey, sample
        self.found: list[Term] = []
        self.tested: set[tuple[int, ...]] = set()
        self._set_terms(survey.encoding, None)

    def run(self) -> tuple[Encoding, Estimate]:
        """The encoding with the pairs that were found, and where its fit should start."""
        outputs, encoding = self.search.priors.outputs, self.encoding
        # Levels with a strength of their own take no room in the dense part of the Hessian.
        levels = (c for c in encoding.categories.values() if c.prior().has_own_strength)
        left = DENSE_PARAMETERS // outputs - 1 - encoding.size + sum(len(c.means) for c in levels)
        self.search.converge()
        left -= self._refine_curves(int(left * FINER_SHARE))
        maximise_evidence(self.search)
        self.search.converge()
        room = max(min(left, MOST_TERMS // outputs), FEWEST_TERMS // outputs)
        screen = Screen(self.encoding, self.sample, self._most_important_columns())
        for _ in _with_progress(range(ROUNDS if screen.count else 0)):
            used = sum(len(pair.means) for pair in self.found)
            candidates = self._candidates(screen, room - used)
            if not (candidates and self._test(candidates, screen.count)):
                break
        return self._with_found([]), self._estimate()

    def _set_terms(self, encoding: Encoding, start: Estimate | None) -> None:
        survey, labels = self.survey, self.survey.labels
        assert labels is not None
        rows, count = self.sample.rows(labels), len(self.sample.classes)
        objective = training_objective(rows, count, survey.has_gaps, encoding, labels)
        outputs = len(labels.contrasts().matrix)
        priors = Priors(encoding, outputs, objective.rows.total, None, 0)
        self.encoding, self.search = encoding, Search(objective, priors)
        if start:
            start.start(encoding, self.search)

    def _with_found(self, more: Sequence[Term]) -> Encoding:
        """Without the pairs that were tested and rejected."""
        single = [term for term in self.encoding.terms if len(term.columns) == 1]
        return replace(self.encoding, terms=[*single, *self.found, *more])

    def _estimate(self) -> Estimate:
        priors = self.search.priors
        coefficients = self.search.objective.vector().reshape(-1, priors.outputs)
        return Estimate(self.encoding, coefficients, priors.strengths[priors.groups])

    def _residuals(self) -> Residuals:
        design = self.search.objective.rows.reduce(lambda batch: batch.x)
        return Residuals.of(self.sample, probabilities(design, self._estimate().coefficients))

    def _refine_curves(self, room: int) -> int:
        """Detail that a curve lacks would otherwise be taken for pairs. Returns the room used."""
        curves, finer, used = finer_curves(self.encoding, self.sample, self._residuals()), {}, 0
        for value, curve, other in curves:
            added = len(other.means) - len(curve.means)
            if value > LEAST_EVIDENCE and 0 < added <= room - used:
                finer[curve], used = other, used + added
        if finer:
            terms = [finer.get(term, term) for term in self.encoding.terms]
            self._set_terms(replace(self.encoding, terms=terms), self._estimate())
        return used

    def _most_important_columns(self) -> list[int]:
        if len(used := np.array(self.encoding.used)) <= MOST_COLUMNS:
            return used.tolist()
        weight, rows = self._estimate().coefficients[:-1], self.search.objective.rows
        order = np.argsort(-spreads(self.encoding, weight, rows)[used], kind="stable")
        return sorted(used[order[:MOST_COLUMNS]].tolist())

    def _candidates(self, screen: Screen, room: int) -> dict[Pair, float]:
        """The pairs for one round to test, each with the strength that screening suggests."""
        residuals, hopeful = self._residuals(), list[Candidate]()
        for candidate in screen.ranked(residuals):
            count = len(self.found) + len(hopeful)
            if count == MOST_PAIRS or candidate.evidence < HOPEFUL * needed(screen.count, count):
                break
            if candidate.columns not in self.tested:
                hopeful.append(candidate)
        # On many rows the first few could use all the room, so each gets its share of it.
        claims = np.sqrt([candidate.evidence for candidate in hopeful])
        pairs, left = {}, min(room, ROUND_TERMS)
        for candidate, share in zip(hopeful, claims / claims.sum()):
            pair = screen.pair(candidate, residuals, int(min(OVERBOOKING * share, 1) * room))
            if (left := left - len(pair.means)) < 0:
                break
            pairs[pair] = candidate.strength
        return pairs

    def _test(self, candidates: dict[Pair, float], count: int) -> bool:
        """Add those that have enough evidence, and say whether there were any."""
        before, pairs = self._estimate(), list(candidates)
        self.tested |= {pair.columns for pair in pairs}
        self._set_terms(self._with_found(pairs), before)
        priors, spans = self.search.priors, self.encoding.spans
        groups = {pair: int(priors.groups[spans[pair].start]) for pair in pairs}
        priors.strengths[list(groups.values())] = list(candidates.values())
        objective = priors.applied_to(self.search.objective)
        free = objective.penalty.movable
        curvature = LinearCurvature(objective, objective.vector(), free, DENSE_PARAMETERS)
        selection, known = Selection(curvature, priors, list(groups.values())), len(self.found)
        while chosen := selection.next(needed(count, len(self.found))):
            group, priors.strengths[group] = chosen
            self.found += [pair for pair in pairs if groups[pair] == group]
        for pair in set(pairs) - set(self.found):
            priors.hold(priors.groups == groups[pair])
        if len(self.found) > known:
            self.search.converge()
        return len(self.found) > known


def _with_progress(rounds: range) -> Iterable[int]:
    """A bar appears when `ProgressBar` would: after a delay, in a terminal or a notebook."""
    from tqdm import tqdm

    hidden = False if "ipykernel" in sys.modules else None
    delay = ProgressBar().delay
    return tqdm(rounds, "Searching for pairs", unit="round", delay=delay, disable=hidden)


def needed(count: int, found: int) -> float:
    """The log of the prior odds against one more of `count` pairs.

    The first must stand out from all that were screened, or additive tables would get some by
    chance. Each that is found makes it likelier that there are more.
    """
    return max(LEAST_EVIDENCE, 1 + np.log(count / (found + 1) ** 2))
