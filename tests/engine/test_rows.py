"""Samples, sums and moments do not depend on how the rows are split into parts."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import roc_auc_score

import minilearn as ml
from minilearn.engine import Batch, InMemory, matrix
from tests.helpers import logistic, noisy_rows

INDICES = np.arange(100_000)


@pytest.mark.parametrize("probability", [0.02, np.where(INDICES % 10 == 0, 1.0, 0.001)])
def test_a_sample_is_the_same_however_the_rows_are_split(probability):
    whole = Batch(INDICES[:, None], INDICES).sample(probability)
    each = np.broadcast_to(probability, len(INDICES))
    parts = [
        Batch(rows[:, None], rows, first_row=rows[0]).sample(each[rows])
        for rows in np.split(INDICES, [1, 4, 30_001])
    ]
    assert np.array_equal(Batch.concatenate(parts).y, whole.y)
    assert np.array_equal(whole.x[:, 0], whole.y)
    assert len(whole.y) == pytest.approx(each.sum(), rel=0.01)


@pytest.mark.parametrize("period", [2, 3, 5, 7, 8, 10, 12, 13, 24, 50])
def test_a_sample_covers_sorted_and_periodic_rows_evenly(period):
    chosen = Batch(INDICES[:, None], INDICES).sample(0.02).y
    for groups in (chosen % period, chosen * period // len(INDICES)):
        assert np.bincount(groups, minlength=period) == pytest.approx(2000 / period, rel=0.15)


def test_a_sample_that_favours_a_rare_class_still_estimates_the_mean():
    y = np.random.default_rng(0).random(len(INDICES)) < 0.002
    rows = InMemory(Batch(INDICES[:, None], y[:, None])).prepared()
    sample = rows.sample(2000, lambda block: np.where(block.y[:, 0], 5, 0.02))
    assert sample.batch.y.sum() == y.sum()
    assert sample.sum(lambda b: b.weights @ b.y[:, 0]) / sample.total == pytest.approx(y.mean())
    assert sample.batch.total_weight == pytest.approx(len(y), rel=0.01)


def test_the_auc_of_a_long_stream_comes_from_a_sample_that_may_skip_batches():
    X, y = noisy_rows(600_000, 2)
    batches = list(zip(*(np.split(data, [1, 2, 3, 4, 5, 300_000]) for data in (X, y))))
    trainer = ml.Trainer(logistic(2), ml.BCELoss(), ml.SGD(0.1), metrics=["roc_auc"])
    found = trainer.evaluate(batches)["roc_auc"]
    assert found == pytest.approx(roc_auc_score(y, trainer.model(X)), abs=0.003)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_moments_add_up_and_keep_the_precision_of_a_column_far_from_zero(form):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(500, 4)) * [1, 1, 0, 1] + [0, 1e9, 0.1, 0], rng.random(500)
    x[::2, 3] = 0
    first, second = (matrix(form(x[rows])).moments(w[rows]) for rows in np.split(INDICES[:500], 2))
    mean = np.average(x, 0, w)
    assert (first + second).mean == pytest.approx(mean)
    assert (first + second).std == pytest.approx(np.average((x - mean) ** 2, 0, w) ** 0.5)
    assert (first + second).std[2] == 0
