# ALIAS
from typing import Any

from minilearn.tables.fitting.pairs.sample import Sample


class CaseControl:
    @staticmethod
    def of(survey: Any, count: int) -> Sample:
        return Sample.of(survey, survey.labels, count)
