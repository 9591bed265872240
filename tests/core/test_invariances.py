"""What a result must not depend on: other rows, storage, an optimizer's past, or the thread."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import expit
from threadpoolctl import threadpool_info, threadpool_limits

import minilearn as ml
from tests.helpers import flat, logistic, network, noisy_rows

quick = partial(settings, phases=[Phase.generate])  # shrinking a failed fit takes minutes
seeds = st.integers(0, 2**32)
models = st.sampled_from([logistic, network])
OPTIMIZERS = {
    "SGD": lambda: ml.SGD(lambda t: 0.5 * 0.95**t, momentum=0.9),
    "Adam": lambda: ml.Adam(lambda t: 0.1 / (1 + t)),
    "Newton": ml.Newton,
    "LBFGS": ml.LBFGS,
}
CELLS = {
    "float64": lambda codes: codes / 10,
    "float32": lambda codes: (codes / 10).astype(np.float32),
    "large integers": lambda codes: 2**60 + codes,
    "large integers and gaps": lambda codes: np.where(codes, (2**60 + codes).astype(object), None),
    "dates": lambda codes: np.datetime64("2020-01-01", "ns") + codes * np.timedelta64(1, "D"),
    "text": lambda codes: np.array(list("abcd"))[codes],
}


@pytest.mark.parametrize("cells", CELLS)
@quick(max_examples=4)
@given(seeds, st.sampled_from([[0], None]), st.integers(2, 120))
def test_a_row_is_predicted_alike_alone_and_among_many(cells, seed, categorical, company):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 4, (120, 1))
    X, y = CELLS[cells](codes), rng.random(120) < expit(2 * codes[:, 0] - 3)
    classifier = ml.LogisticClassifier(l2=0.01, categorical=categorical).fit(X, y)
    together = classifier.predict_proba(X)
    assert classifier.predict_proba(X[:company]) == pytest.approx(together[:company], abs=1e-12)
    for row in np.unique(codes, return_index=True)[1]:
        assert classifier.predict_proba(X[[row]]) == pytest.approx(together[[row]], abs=1e-12)


@quick(max_examples=15)
@given(seeds, st.integers(0, 9), st.integers(-3, 3), st.sampled_from([1, 0.5]))
def test_sparse_is_as_dense_at_any_offset(seed, offset, unit, filled):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(150, 2))
    y = rng.random(150) < expit(x.sum(axis=1))
    X = (x + np.array([10.0**offset, 0])) * 10.0**unit * (rng.random(x.shape) < filled)
    dense, sparse = (
        ml.LogisticClassifier(l2=0.01).fit(data, y).predict_proba(data)
        for data in (X, scipy.sparse.csr_array(X))
    )
    assert sparse == pytest.approx(dense, abs=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@quick(max_examples=6)
@given(seeds, models, models, st.integers(1, 5))
def test_a_used_optimizer_is_as_a_fresh_one(name, seed, earlier, later, epochs):
    def fit(make, optimizer):
        trainer = ml.Trainer(make(3), ml.BCELoss(), optimizer)
        trainer.fit(*noisy_rows(50, seed=seed), epochs=epochs, l2=0.01)
        return flat(trainer.model).tolist()

    fit(earlier, used := OPTIMIZERS[name]())
    assert fit(later, used) == fit(later, OPTIMIZERS[name]())


@quick(max_examples=8)
@given(seeds, models, st.sampled_from(list(OPTIMIZERS)), st.sampled_from([50, 12_000]))
def test_another_thread_is_as_the_main_one(seed, make, name, rows):
    def fit():
        trainer = ml.Trainer(make(30), ml.BCELoss(), OPTIMIZERS[name]())
        trainer.fit(*noisy_rows(rows, 30, seed), epochs=2, l2=0.01)
        return flat(trainer.model).tolist()

    with ThreadPoolExecutor(1) as pool:
        with threadpool_limits(2):
            found, here = threadpool_info(), fit()
            assert pool.submit(fit).result() == here
            assert threadpool_info() == found
        assert pool.submit(fit).result() == here
        with threadpool_limits(3):  # the other thread lives on, and must not have kept the limit
            assert {p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"} == {3}
