"""On Dask, a fit reads what it needs, leaves nothing behind, and predicts on any selection."""

import gc
import logging

import dask
import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest
from autograd.extend import defvjp, primitive
from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine
from dask.distributed import Client, LocalCluster

import minilearn as ml
from tests.helpers import logistic, noisy_rows


@pytest.fixture
def local_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("kind", ["classifier", "module"])
def test_only_the_chosen_columns_are_read(tmp_path, monkeypatch, local_scheduler, kind):
    X, y = noisy_rows(400, 20)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    dd.from_pandas(table, 4).to_parquet(tmp_path, write_index=False)
    read, original = set(), ArrowDatasetEngine.read_partition.__func__

    def spy(*arguments, **options):
        read.update((partition := original(*arguments, **options)).columns)
        return partition

    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", classmethod(spy))
    remote = dd.read_parquet(tmp_path)
    chosen = remote[["x3", "x7"]]
    if kind == "classifier":
        predict = ml.LogisticClassifier(l2=0.01).fit(chosen, remote["y"]).predict_proba
    else:
        ml.Trainer(predict := logistic(2), ml.BCELoss(), ml.Newton()).fit(chosen, remote["y"])
    assert read == {"x3", "x7", "y"}
    read.clear()
    assert predict(chosen).compute() == pytest.approx(predict(table[["x3", "x7"]]))
    assert read == {"x3", "x7"}


def test_predictions_for_a_range_of_rows(local_scheduler):
    X, y = noisy_rows(400)
    table = pd.DataFrame(X).add_prefix("x")
    classifier, rows = ml.LogisticClassifier().fit(table, y), dd.from_pandas(table, 8).loc[100:]
    assert classifier.predict(rows).compute().tolist() == classifier.predict(table[100:]).tolist()
    assert logistic(3)(rows).compute() == pytest.approx(logistic(3)(table[100:]))


@pytest.mark.filterwarnings("ignore:Port 8787 is already in use")
def test_workers_do_not_collect_copies_of_a_users_primitive():
    class Payload:
        is_payload = True

    payload = Payload()

    @primitive
    def double(x):
        return 2 * x * payload.is_payload

    defvjp(double, lambda ans, x: lambda g: double(g))

    class Own(ml.Linear):
        def forward(self, x):
            return double(super().forward(x))

    def copies():
        gc.collect()
        return sum(type(item).__name__ == "Payload" for item in gc.get_objects())

    X, y = noisy_rows(100)
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        LocalCluster(n_workers=1, processes=False, silence_logs=logging.CRITICAL, **settings) as on,
        Client(on),
    ):
        trainer = ml.Trainer(Own(3, 1, rng=0), ml.MSELoss(), ml.SGD(0.01))
        data = da.from_array(X, (50, -1)), da.from_array(y, 50)
        trainer.fit(*data, epochs=2)
        before = copies()
        trainer.fit(*data, epochs=10)
        assert copies() <= before + 1
