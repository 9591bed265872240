"""Adding the pairs that `interactions` asks for: named by the user, or found by a search."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from minilearn.tables.fitting.pairs import margins
from minilearn.tables.fitting.pairs.margins import Sample
from minilearn.tables.fitting.pairs.search import Estimate, PairSearch
from minilearn.tables.terms import Term
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Survey


def add_pairs(
    survey: Survey, rows: int, interactions: Any, all_smooth: bool, monotone: Container[int]
) -> tuple[Encoding, Estimate | None]:
    """The survey's encoding with its pairs, and the search's last fit if there was a search.

    A named pair is smooth if `all_smooth` or if either column has a curve, and otherwise a product.
    """
    encoding, labels = survey.encoding, survey.labels
    assert labels is not None
    if isinstance(interactions, str) and interactions == "auto":
        return PairSearch(survey, labels, Sample.of(survey, labels, rows)).run()
    if interactions is None or not (pairs := _named_columns(interactions, encoding)):
        return encoding, None
    sample, terms = Sample.of(survey, labels, rows), list[Term]()
    smooth = [pair for pair in pairs if all_smooth or encoding.curves.keys() & pair]
    for pair in pairs:
        if pair not in smooth:
            # If either column is monotone, clip the product's inputs to their training range, so
            # that the slope cannot change its sign outside that range.
            clips = any(column in monotone for column in pair)
            terms.append(margins.product(encoding, sample, pair, clips))
            continue
        sides = [margins.smooth_margin(encoding, sample, column) for column in pair]
        count = margins.MAX_COEFFICIENTS // len(labels.contrasts().matrix) // len(smooth)
        if all(side.transform.size for side in sides):  # a column may be constant in the sample
            terms.append(margins.smooth_pair(sides, sample, sample.population_weights, count))
    return encoding.with_terms(terms), None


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
