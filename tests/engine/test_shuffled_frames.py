"""After a merge or a shuffle on Dask, each row keeps its label, its weight and its cluster."""

import logging

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster

import minilearn as ml
from tests.helpers import logistic

pytestmark = pytest.mark.filterwarnings("ignore:Port 8787 is already in use")
COLUMNS = ["a", "b"]


def make_table(n=1200):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n, 2)), columns=COLUMNS)
    y = 2 * table["a"] + rng.logistic(size=n) > 0
    weights, towns = rng.uniform(0.5, 2, n) * (1 + y), rng.integers(30, size=n)
    return table.assign(y=y * 1, w=weights, town=towns, key=rng.integers(7, size=n))


TABLE = make_table()
REMOTE = dd.from_pandas(TABLE, 12)
LOOKUP = dd.from_pandas(pd.DataFrame({"key": range(7), "extra": 1.0}), 3)
# Each leaves an index that is the same in any order of the rows, and so cannot reveal a mismatch.
SHUFFLES = {
    "merge": lambda: REMOTE.merge(LOOKUP, on="key", broadcast=False),
    "set_index": lambda: REMOTE.set_index("key", npartitions=3),
    "shuffle": lambda: REMOTE.shuffle("key", npartitions=3).reset_index(drop=True),
}


@pytest.fixture(scope="module")
def cluster():
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    settings |= {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.CRITICAL}
    with LocalCluster(processes=False, **settings) as cluster:
        yield cluster


@pytest.fixture(params=["no client", "client"])
def scheduler(request):
    if request.param == "no client":
        yield
    else:
        with Client(request.getfixturevalue("cluster")):
            yield


@pytest.mark.parametrize("shuffled", SHUFFLES.values(), ids=SHUFFLES)
def test_a_module_has_the_loss_that_it_has_in_pandas(scheduler, shuffled):
    there, here = (
        ml.Objective(logistic(2, weight=1.0), ml.BCELoss(), t[COLUMNS], t["y"], t["w"]).value()
        for t in (shuffled(), TABLE)
    )
    assert there == pytest.approx(here, rel=1e-12)


@pytest.mark.parametrize("shuffled", SHUFFLES.values(), ids=SHUFFLES)
def test_the_classifier_fits_and_predicts_as_in_pandas(scheduler, shuffled):
    frame = shuffled()
    there, here = (
        ml.LogisticClassifier(l2=0).fit(t[COLUMNS], t["y"], t["w"], clusters=t["town"])
        for t in (frame, TABLE)
    )
    pd.testing.assert_frame_equal(there.summary(), here.summary(), rtol=1e-6)
    assert there.score(frame[COLUMNS], frame["y"]) == here.score(TABLE[COLUMNS], TABLE["y"])
    probabilities = there.predict_proba(frame[COLUMNS]).compute()[:, 1]
    assert np.sort(probabilities) == pytest.approx(np.sort(here.predict_proba(TABLE)[:, 1]))
    frame = frame.persist()  # which fixes the order of the rows
    expected = here.predict_proba(frame.compute())
    assert there.predict_proba(frame[COLUMNS]).compute() == pytest.approx(expected)


@pytest.mark.parametrize(
    "split",
    [
        lambda frame: (frame[COLUMNS].values, frame["y"].values),
        lambda frame: (frame[COLUMNS], frame["y"].to_dask_array()),
        lambda frame: (frame[COLUMNS], frame["y"].compute().to_numpy()),
    ],
    ids=["two arrays", "one array", "labels in memory"],
)
def test_columns_that_are_shuffled_separately_are_refused_and_the_advice_works(split):
    model, frame = logistic(2, weight=1.0), SHUFFLES["merge"]()
    with pytest.raises(ValueError, match=r"same run of a Dask shuffle.*\.persist\(\)"):
        ml.Objective(model, ml.BCELoss(), *split(frame))
    expected = ml.Objective(model, ml.BCELoss(), TABLE[COLUMNS], TABLE["y"]).value()
    assert ml.Objective(model, ml.BCELoss(), *split(frame.persist())).value() == pytest.approx(
        expected
    )


def test_slices_of_one_shuffled_array_are_taken():
    model, array = logistic(2, weight=1.0), SHUFFLES["merge"]()[[*COLUMNS, "y"]].values
    expected = ml.Objective(model, ml.BCELoss(), TABLE[COLUMNS], TABLE["y"]).value()
    found = ml.Objective(model, ml.BCELoss(), array[:, :2], array[:, 2]).value()
    assert found == pytest.approx(expected)
