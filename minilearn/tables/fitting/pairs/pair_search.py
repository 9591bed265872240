# ALIAS
from typing import Any

from minilearn.tables.fitting.pairs import search

Estimate = search.Estimate


def PairSearch(survey: Any, sample: Any) -> search.PairSearch:
    return search.PairSearch(survey, survey.labels, sample)
