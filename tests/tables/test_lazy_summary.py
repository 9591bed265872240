"""The summary is computed when it is first needed, and is always of the rows as fitted."""

import copy
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import minilearn as ml
from tests.helpers import noisy_rows


def arguments(form):
    X, y = noisy_rows(300)
    weights, clusters = np.linspace(0.5, 2, 300), np.arange(300) // 5
    return X if form is None else form(X), y, weights, clusters


def fit(X, y, weights=None, clusters=None):
    return ml.LogisticClassifier().fit(X, y, weights, clusters=clusters)


@pytest.mark.parametrize("form", [None, scipy.sparse.csr_array, "frame"])
def test_changing_the_data_after_the_fit_does_not_change_the_summary(form):
    form = (lambda X: pd.DataFrame(X, copy=False)) if form == "frame" else form
    expected = fit(*arguments(form)).summary()
    X, y, weights, clusters = arguments(form)
    classifier = fit(X, y, weights, clusters)
    cells = X.iloc if isinstance(X, pd.DataFrame) else X.data if form else X
    cells[:100], y[:100], weights[:100], clusters[:100] = 7, 0, 9, 0
    pd.testing.assert_frame_equal(classifier.summary(), expected)


def test_pickles_and_files_hold_the_summary_and_no_rows(tmp_path):
    X, y = noisy_rows(20_000)
    ml.save(fit(X, y), tmp_path / "model")
    pickled, expected = pickle.dumps(fit(X, y)), fit(X, y).summary()
    assert max(len(pickled), (tmp_path / "model").stat().st_size) < len(y)
    for other in (pickle.loads(pickled), ml.load(tmp_path / "model"), copy.deepcopy(fit(X, y))):
        pd.testing.assert_frame_equal(other.summary(), expected)


def test_the_rows_are_kept_only_until_the_summary_is_computed():
    X, y = noisy_rows(20_000, 20)
    fit(X, y).summary()  # so that imports are not measured

    def memory():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        classifier = fit(X, y)
        before = memory()
        classifier.summary()
        assert memory() < X.nbytes / 4 < before
    finally:
        tracemalloc.stop()


def test_threads_may_ask_for_the_summary_together():
    X, y = noisy_rows(300)
    classifier, expected = fit(X, y), fit(X, y).summary()
    with ThreadPoolExecutor(4) as pool:
        for summary in pool.map(lambda _: classifier.summary(), range(4)):
            pd.testing.assert_frame_equal(summary, expected)
