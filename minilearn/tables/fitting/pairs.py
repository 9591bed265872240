"""Building pairs from the margins of their two columns, on a sample of the rows.

In a textbook product, a margin is the column's own line or levels, centred. In a smooth pair, it
holds the principal components, over the rows, of a prior: a random walk along a number, and
independent effects for levels and for missing values. Their variances fall quickly, so a pair needs
only the products of the first few components.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilearn.engine import Array, Batch, budgets, listing
from minilearn.tables.fitting.logistic import with_class_numbers
from minilearn.tables.reading.labels import Labels
from minilearn.tables.terms.base import INDICATOR_SCALE, Cells, Term
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.kinds import Groups, Pair, Product, Spline, quantile_knots
from minilearn.tables.terms.survey import Survey

MAX_PIECES = 32  # ramps or groups of levels in a smooth margin. The rarest levels share the last
MAX_PRODUCTS = 150  # the coefficients of one smooth pair
MAX_COEFFICIENTS = budgets.DENSE_PARAMETERS // 2  # of one product, or of all smooth pairs together
# A number's component variances are raised to this power, which favours the finer components. A
# plain random walk is too smooth for the sharp thresholds that real tables have.
ROUGHENING = 0.7
NEGLIGIBLE_VARIANCE = 1e-9  # as a fraction of the whole prior's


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
    batch = with_class_numbers(labels, batch)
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
        margins = [smooth_margin(encoding, sample, column) for column in pair]
        most = MAX_COEFFICIENTS // len(survey.labels.contrasts().matrix) // len(smooth)
        if all(margin.transform.size for margin in margins):  # a column may be constant here
            terms.append(smooth_pair(margins, sample, sample.population_weights, most))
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


def smooth_pair(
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


def smooth_margin(encoding: Encoding, sample: Sample, column: int) -> Term:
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
