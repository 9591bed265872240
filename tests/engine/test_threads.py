"""Fits in threads leave BLAS as they found it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from threadpoolctl import threadpool_info, threadpool_limits

import minilearn as ml
from tests.helpers import flat, logistic, noisy_rows

X, y = noisy_rows(30_000, 40)


def limits():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def fit(model=None):
    ml.Trainer(model := model or logistic(40), ml.BCELoss(), ml.Newton()).fit(X, y, epochs=2)
    return flat(model).tobytes()


@pytest.fixture
def two_blas_threads():
    """A limit of 2 that no thread owns, as in a process that has just started."""
    fit()  # loads every BLAS that a fit uses
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    found = [pool.num_threads for pool in pools]

    def set_limits(counts):
        with ThreadPoolExecutor(1) as thread:  # it ends, and so does its ownership
            thread.submit(lambda: [p.set_num_threads(n) for p, n in zip(pools, counts)]).result()

    with threadpool_limits(1):  # leaving this ends the main thread's ownership
        pass
    set_limits([2] * len(pools))
    if limits() != {2}:
        pytest.skip("this BLAS has no limit for the whole process")
    yield
    set_limits(found)


def test_a_limit_set_after_a_fit_in_another_thread_holds(two_blas_threads):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit).result()
        assert limits() == {2}
        with threadpool_limits(1):  # the pool's thread is still alive
            assert limits() == {1}


def test_the_first_thread_to_start_a_fit_may_be_the_first_to_end(two_blas_threads):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def waiting(arrived, go_on):
        class Waits(ml.Linear):
            def forward(self, x):
                if len(x) > 1000:  # in a pass over the rows
                    arrived.set()
                    assert go_on.wait(30)
                return super().forward(x)

        return ml.Sequential(Waits(40, 1, rng=0), ml.Sigmoid())

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fit, waiting(first_in, second_in))
        assert first_in.wait(30)
        second = pool.submit(fit, waiting(second_in, first_out))
        first.result()
        first_out.set()
        assert first.result() == second.result() == fit(waiting(first_in, first_out))
        assert limits() == {2}


def test_where_a_limit_holds_for_one_thread_each_of_ours_sets_its_own(monkeypatch):
    """Stands in for a BLAS built on OpenMP."""
    own, seen = threading.local(), {}
    for kind in threadpoolctl.LibController.__subclasses__():
        if kind.user_api == "blas":
            monkeypatch.setattr(kind, "get_num_threads", lambda _: getattr(own, "limit", 2))
            monkeypatch.setattr(kind, "set_num_threads", lambda _, n: setattr(own, "limit", n))
            openmp = property(lambda _: "openmp", lambda *_: None)
            monkeypatch.setattr(kind, "threading_layer", openmp, raising=False)

    class Spy(ml.Linear):
        def forward(self, x):
            if len(x) > 1000:
                seen[threading.get_ident()] = getattr(own, "limit", 2)
            return super().forward(x)

    ml.Objective(Spy(40, 1), ml.MSELoss(), np.tile(X, (4, 1)), np.tile(y, 4)).gradient()
    assert set(seen) - {threading.get_ident()} and set(seen.values()) == {1}
    assert getattr(own, "limit", 2) == 2
