from collections import Counter

import numpy as np
import pandas as pd
import pytest

from minilearn.tables.reading.counts import MOST_COUNTED, Counts


def test_counts_of_parts_add_up_to_the_exact_whole():
    rng = np.random.default_rng(0)
    cells = [f"store {k}" if k else None for k in rng.integers(30_000, size=90_000)] + [None]
    values, weights = pd.Series(cells), rng.integers(3, size=len(cells)).astype(float)
    counts = Counts.of(values[:500], weights[:500]) + Counts.of(values[500:], weights[500:])
    assert dict(zip(counts.values, counts.weights)) == Counter(
        np.repeat(cells, weights.astype(int))
    )
    assert dict(zip(counts.values, counts.rows)) == Counter(np.array(cells)[weights > 0])
    assert (np.diff(counts.weights) <= 0).all()
    assert (counts.total, counts.is_truncated) == (weights.sum(), False)


@pytest.mark.parametrize("extra", [0, 1])
def test_counts_say_when_they_were_cut_short_and_keep_the_heaviest(extra):
    last = MOST_COUNTED + extra - 1
    counts = Counts.of(np.append(np.arange(last + 1), last)) + Counts.of(np.array([last]))
    assert (len(counts.values), counts.is_truncated) == (MOST_COUNTED, bool(extra))
    assert (counts.values[0], counts.rows[0], counts.total) == (last, 3, last + 3)
