"""Pairs of columns: named by the user or found by a search, and built on a sample of the rows.

A pair multiplies a margin of each column. In a textbook product, that is the column's own line or
levels, centred. In a smooth pair, it holds the principal components, over the rows, of a prior: a
random walk along a number, and independent effects for levels and for missing values. Their
variances fall quickly, so a pair needs only the products of the first few components.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Container
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations
from typing import Any, NamedTuple

import numpy as np

from minilearn.callbacks import ProgressBar
from minilearn.engine import Array, Batch, InMemory, budgets, listing, matrix
from minilearn.solvers import Posterior
from minilearn.tables.fitting import logistic
from minilearn.tables.fitting.evidence import evidence, maximise_evidence, peak, strength_grid
from minilearn.tables.fitting.prior import SEARCH_TOL, Search
from minilearn.tables.reading.labels import Labels
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Term, local_basis
from minilearn.tables.terms.effects import spreads
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.kinds import Curve, Groups, Pair, Product, Spline, quantile_knots
from minilearn.tables.terms.survey import Survey

MAX_PIECES = 32  # ramps or groups of levels in a smooth margin. The rarest levels share the last
MAX_PRODUCTS = 150  # the coefficients of one smooth pair
MAX_COEFFICIENTS = budgets.DENSE_PARAMETERS // 2  # of one product, or of all smooth pairs together
# A number's component variances are raised to this power, which favours the finer components. A
# plain random walk is too smooth for the sharp thresholds that real tables have.
ROUGHENING = 0.7
NEGLIGIBLE_VARIANCE = 1e-9  # as a fraction of the whole prior's

# The search.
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
FINER_RAMPS = 192  # that a curve may get before the search


class Sample(NamedTuple):
    """All the rows, or if there are many, a case-control sample with equally many of each class.

    A rare class thus keeps all of its rows. Sampling by class changes only the biases of a logistic
    model, so fits use the rows' original `weights`. Means over the whole table use the
    `population_weights`.
    """

    cells: Cells
    classes: Array
    weights: Array
    population_weights: Array  # the fraction of the table's total weight that each row stands for

    @staticmethod
    def of(survey: Survey, count: int) -> Sample:
        """`count` is the number of rows in the table."""
        labels = survey.labels
        assert labels is not None
        most = max(budgets.PILOT_ROWS, budgets.MEMORY_CELLS // len(survey.encoding.names))
        size, chances = min(budgets.SAMPLE_ROWS, most), np.ones(len(labels.fractions))
        if count > size:
            chances = np.minimum(size / count / len(labels.fractions) / labels.fractions, 1)
        parts = survey.cells.reduce(partial(_drawn, labels, chances))
        cells, classes, weights, *_ = Batch.concatenate(parts)
        represented = weights / chances[classes]
        return Sample(cells, classes, weights, represented / represented.sum())


def _drawn(labels: Labels, chances: Array, batch: Batch) -> list[Batch]:
    batch = logistic.with_class_numbers(labels, batch)
    return [batch.sample(chances[batch.y] * (batch.weights > 0))]


def named_pairs(
    survey: Survey, count: int, interactions: Any, all_smooth: bool, monotone: Container[int]
) -> list[Term]:
    """A named pair is smooth if `all_smooth` or if a column has a curve, and else a product."""
    encoding, terms = survey.encoding, list[Term]()
    assert survey.labels is not None
    pairs, sample = _named_columns(interactions, encoding), Sample.of(survey, count)
    smooth = [pair for pair in pairs if all_smooth or encoding.curves.keys() & pair]
    for pair in pairs:
        if pair not in smooth:
            # If either column is monotone, clip the product's inputs to their training range, so
            # that the slope cannot change its sign outside that range.
            terms.append(_product(encoding, sample, pair, any(i in monotone for i in pair)))
            continue
        margins = [_smooth_margin(encoding, sample, column) for column in pair]
        most = MAX_COEFFICIENTS // len(survey.labels.contrasts().matrix) // len(smooth)
        if all(margin.transform.size for margin in margins):  # a column may be constant here
            terms.append(_smooth_pair(margins, sample, sample.population_weights, most))
    return terms


def _named_columns(interactions: Any, encoding: Encoding) -> list[tuple[int, int]]:
    """The positions of each pair's columns. A pair that is named twice counts once."""
    is_list = isinstance(interactions, Collection) and not isinstance(interactions, str)
    if not is_list or not all(isinstance(p, tuple | list) and len(p) == 2 for p in interactions):
        raise ValueError(
            "interactions must be None, 'auto' or a list of pairs of columns, such as "
            f"[('age', 'sex')], not {interactions!r}."
        )
    pairs: dict[frozenset[int], tuple[int, int]] = {}
    for names in interactions:
        first, second = (encoding.find(name, "interactions") for name in names)
        if first == second:
            raise ValueError(
                f"interactions pairs {names[0]!r} with itself. For a bend in one column's effect, "
                f"pass curves=[{names[0]!r}], or curves=True."
            )
        pairs.setdefault(frozenset((first, second)), (first, second))
    if ignored := sorted(set().union(*pairs) - set(encoding.used)):
        raise ValueError(
            f"interactions names {encoding.names[ignored[0]]!r}, which the model ignores "
            f"({encoding.reasons.get(ignored[0], 'constant')}). Leave that pair out."
        )
    return list(pairs.values())


def _product(encoding: Encoding, sample: Sample, columns: tuple[int, int], clips: bool) -> Product:
    """The textbook interaction. If `clips`, it is constant beyond each number's training range."""
    first, second = (max(1, len(encoding.main_term(i)[0].means) - 1) for i in columns)
    if first * second > MAX_COEFFICIENTS:
        raise ValueError(
            f"The product of {listing(encoding.names[i] for i in columns)} has {first * second:,} "
            f"terms, and the limit is {MAX_COEFFICIENTS:,}. Pool levels with max_levels, or pass "
            "curves=True, which keeps every pair small."
        )
    margins, labels, scales = zip(*(_centred(encoding, column, clips) for column in columns))
    u, v = (margin.design(sample.cells) for margin in margins)
    return Product(
        margins, labels, scales[0] * scales[1], ((u.T * sample.population_weights) @ v).ravel()
    )


def _centred(encoding: Encoding, column: int, clips: bool) -> tuple[Term, list[str], float]:
    """A product's margin, the labels of its coefficients, and the scale of their prior."""
    if category := encoding.categories.get(column):
        others = np.delete(np.arange(len(category.means)), category.reference)
        transform = category.transform[:, others].toarray() - category.means[others]
        labels = [category.suffixes[k] for k in others]
        return Groups(column, category.groups, transform), labels, INDICATOR_SCALE
    line = encoding.numbers.line(column)
    bounds, transform = line.knots if clips else line.bounds, line.transform.toarray() - line.means
    return Spline(column, line.knots, bounds, transform), [""], line.scale


def _smooth_pair(
    margins: list[Term], sample: Sample, weights: Array, count: int, floor: float = 0
) -> Pair:
    """The pair of the `count` products whose columns have the largest weighted sums of squares.

    Products whose sums are not above `floor` are left out too, but at least one is kept.
    """
    u, v = (margin.design(sample.cells) for margin in margins)
    sizes, means = (u.T**2 * weights) @ v**2, (u.T * sample.population_weights) @ v
    count = max(1, min(count, MAX_PRODUCTS, int(np.sum(sizes > floor))))
    products = np.array(np.unravel_index(np.argsort(-sizes, None, "stable")[:count], sizes.shape))
    return Pair(margins, products, means[*products])


def _smooth_margin(encoding: Encoding, sample: Sample, column: int) -> Term:
    """The column's principal components, scaled so that their variances add up to 1."""
    is_number = column not in encoding.categories
    margin = _margin_basis(encoding, sample, column)
    basis = margin.design(sample.cells)
    means, gram = sample.population_weights @ basis, (basis.T * sample.population_weights) @ basis
    root = np.eye(len(means))  # the prior covariance of the basis's heights is root @ root.T
    if is_number and (present := means[:-1].sum()):
        walk = np.tri(len(means) - 1, k=-1)
        walk -= means[:-1] @ walk / present
        variance = np.sum(gram[:-1, :-1] @ walk * walk) / present
        root[:-1, :-1] = walk / np.sqrt(variance + NEGLIGIBLE_VARIANCE)
    root -= means @ root
    # Unseen levels have no effect, and neither have missing values if the sample has none.
    unknown = -1 if is_number else 0
    root[unknown] *= means[unknown] > 0
    variances, directions = np.linalg.eigh(root.T @ gram @ root)
    kept = np.flatnonzero(variances > NEGLIGIBLE_VARIANCE)[::-1]
    wanted = variances[kept] ** (ROUGHENING if is_number else 1)
    margin.transform = root @ directions[:, kept] * np.sqrt(wanted / wanted.sum() / variances[kept])
    return margin


def _margin_basis(encoding: Encoding, sample: Sample, column: int) -> Term:
    """Indicators of the most frequent levels and of the rest, or hat functions of a number.

    The hats are at the number's quantiles if it has a curve, and otherwise at its two ends.
    """
    if category := encoding.categories.get(column):
        ranks = np.argsort(np.argsort(-category.means, kind="stable"))
        groups = np.minimum(ranks + 1, MAX_PIECES, dtype=np.int32)
        return Groups(column, groups, np.eye(groups.max() + 1))
    line = encoding.numbers.line(column)
    knots = line.knots
    if column in encoding.curves:
        x = sample.cells.number(column).clip(*line.bounds)
        quantiles = quantile_knots(x, sample.population_weights, MAX_PIECES)
        knots = quantiles if len(quantiles) > 1 else knots
    return Spline(column, knots, knots[[0, -1]], np.eye(len(knots) + 1))


class PairSearch:
    """Screen all pairs, test the best together, refit on the sample, and repeat.

    A coefficient that is not in the model yet has a score g and a curvature h: the first and second
    derivatives of the log-likelihood at 0. `evidence` turns those into the log of a Bayes factor.
    "Room" is a number of coefficients: the model must stay small enough for a dense Hessian.
    """

    def __init__(self, survey: Survey, count: int) -> None:
        """Fit the model without pairs, and choose the columns to pair."""
        assert survey.labels is not None
        self.sample = sample = Sample.of(survey, count)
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
        margins = {i: _smooth_margin(encoding, sample, i) for i in columns}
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
        room = np.clip(self._spare(), MAX_PRODUCTS, MAX_COEFFICIENTS)
        max_size = self.model.encoding.size + room // self.model.priors.outputs
        # Like `ProgressBar`, the bar appears after a delay, and only in a terminal or a notebook.
        hidden, delay = False if "ipykernel" in sys.modules else None, ProgressBar().delay
        for _ in tqdm(range(MAX_ROUNDS), "Searching for pairs", delay=delay, disable=hidden):
            candidates = self._screen(values, spans, max_size - self.model.encoding.size)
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
        """Give more knots to curves whose residuals show finer detail, in half of the room.

        Otherwise the search would spend pairs on detail that belongs to a single column.
        """
        encoding, sample = self.model.encoding, self.sample
        (scores, curvatures), options = self._residuals(), []
        for column, curve in encoding.curves.items():
            x = sample.cells.number(column).clip(*encoding.numbers.line(column).bounds)
            if len(np.unique(x[~np.isnan(x)])) <= len(curve.knots):
                continue
            finer = Curve.learn(column, x, sample.population_weights, curve.fill, FINER_RAMPS)
            basis = local_basis([finer], sample.cells).T
            g, h = basis @ scores, basis**2 @ curvatures
            options.append((evidence(g, h, self.strengths[::-GRID_STEP]).max(), curve, finer))
        room = self._spare() // 2 // self.model.priors.outputs
        chosen: dict[Term, Term] = {}
        for value, curve, finer in sorted(options, key=lambda option: -option[0]):
            added = len(finer.means) - len(curve.means)
            if value > MIN_EVIDENCE and 0 < added <= room:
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

        candidates, left = list[Term](), min(room, ROUND_ROOM)
        for value, strength, i, j in sorted(ranked, reverse=True)[: MAX_PAIRS - self.found]:
            if value < MIN_SCREENED:
                break
            margins, floor = [self.margins[i], self.margins[j]], MIN_CURVATURE * strength
            pair = _smooth_pair(margins, self.sample, curvatures.mean(axis=1), room, floor)
            if (left := left - len(pair.means)) < 0:
                break
            pair.is_searched = True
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
            needed = max(MIN_EVIDENCE, 1 + np.log(self.possible / (self.found + 1) ** 2))
            if not values.max() > needed:
                break
            passed[best], self.found = peak(self.strengths, values), self.found + 1
            precision = information[span, span] + passed[best] * np.eye(span.stop - span.start)
            gain = np.linalg.solve(precision, information[span]).T
            scores = scores - gain @ scores[span]
            information = information - gain @ information[span]
        return passed


def _spans(sizes: dict[Any, int]) -> dict[Any, slice]:
    """Where each part lies once parts of these sizes are concatenated."""
    ends = accumulate(sizes.values())
    return {part: slice(end - sizes[part], end) for part, end in zip(sizes, ends)}
