# ALIAS
from typing import Any

from minilearn.tables.fitting.pairs import _named_columns, margins

named_columns, product = _named_columns, margins.product


def smooth_pairs(encoding: Any, sample: Any, pairs: Any, outputs: int) -> Any:
    sides = ([margins.smooth_margin(encoding, sample, i) for i in pair] for pair in pairs)
    count = margins.MAX_COEFFICIENTS // outputs // len(pairs)
    return [margins.smooth_pair(side, sample, sample.fractions, count) for side in sides]
