import copy
import gc
import logging
import os
import pickle
import subprocess
import sys
import time
from itertools import pairwise

import autograd.numpy as anp
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from autograd.extend import defvjp, primitive
from dask.distributed import Client, LocalCluster

import minilearn as ml
from minilearn.engine.dask import OnDask
from tests.helpers import Hook, flat, logistic, noisy_rows
from tests.tables.frames import mixed

pytestmark = pytest.mark.filterwarnings("ignore:Port 8787 is already in use")
CHUNKS = (0, 30, 0, 500, 1, 469)


@pytest.fixture(scope="module", autouse=True)
def client():
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, silence_logs=logging.CRITICAL, **settings
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def chunked(array, chunks=CHUNKS):
    return da.from_array(array, (chunks, *[2] * (array.ndim - 1)))


def partitioned(frame):
    edges = np.cumsum([0, *CHUNKS])
    parts = [dask.delayed(frame.iloc[a:b]) for a, b in pairwise(edges)]
    return dd.from_delayed(parts, meta=frame.iloc[:0])


def sorted_table(classes):
    X, y = mixed(1000, classes=classes)
    table = X.assign(y=y, key=[f"k{i}" for i in range(1000)]).sort_values("y", ignore_index=True)
    table.loc[490:529:2, "job"] = "poet"  # a level that only one partition holds
    table.loc[499:529:3, "y"] = "b"
    table.loc[490:529:4, "y"] = table["y"].max()
    table.loc[490:529:6, "y"] = "a"
    return table


@pytest.mark.parametrize(
    ("classes", "options"), [(2, {"l2": 0}), (3, {"l2": 0}), (2, {}), (3, {"curves": True})]
)
def test_the_classifier_fits_as_in_memory(classes, options):
    table = sorted_table(classes)
    remote = partitioned(table)
    X, X_remote = table.drop(columns="y"), remote.drop(columns="y")
    here = ml.LogisticClassifier(**options).fit(X, table["y"], table["age"] / 20)
    there = ml.LogisticClassifier(**options).fit(X_remote, remote["y"], remote["age"] / 20)
    pd.testing.assert_frame_equal(there.summary(), here.summary(), rtol=1e-6, atol=1e-12)
    pd.testing.assert_frame_equal(there.columns_, here.columns_)
    assert "job=poet" in there.summary().index.get_level_values("term")
    for method in ("predict_proba", "explain"):
        lazy = getattr(there, method)(X_remote)
        assert dask.is_dask_collection(lazy)
        assert np.asarray(lazy.compute()) == pytest.approx(
            np.asarray(getattr(here, method)(X)), abs=1e-6
        )
    assert there.predict(X_remote).compute().tolist() == here.predict(X).tolist()
    assert there.score(X_remote, remote["y"]) == here.score(X, table["y"])
    scores = there.evaluate(X_remote, remote["y"]).scores
    pd.testing.assert_frame_equal(scores, here.evaluate(X, table["y"]).scores)


def test_a_table_of_many_levels_fits_as_in_memory():
    table = sorted_table(2)[["y"]].assign(town=lambda t: [f"t{i % 60}" for i in range(len(t))])
    remote = partitioned(table)
    here, there = (ml.LogisticClassifier(l2=0.01).fit(t[["town"]], t["y"]) for t in (table, remote))
    pd.testing.assert_frame_equal(there.summary(), here.summary(), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_frames_read_from_files(tmp_path, form):
    table = sorted_table(2)
    for i in range(40):
        getattr(table[25 * i : 25 * i + 25], f"to_{form}")(tmp_path / f"{i:02}.{form}", index=False)
    remote = dd.read_csv(tmp_path / "*.csv") if form == "csv" else dd.read_parquet(tmp_path)
    there = ml.LogisticClassifier(l2=0).fit(remote.drop(columns="y"), remote["y"])
    here = ml.LogisticClassifier(l2=0).fit(table.drop(columns="y"), table["y"])
    pd.testing.assert_frame_equal(there.summary(), here.summary(), rtol=1e-6)


def own_module():
    """Defined in a function, so that it travels by value, as a script's classes do."""
    tanh = anp.tanh

    @primitive
    def double(x):
        return 2 * x

    defvjp(double, lambda ans, x: lambda g: double(g))

    class Own(ml.Module):
        def __init__(self):
            self.hidden, self.out = ml.Linear(3, 2, rng=0), ml.Linear(2, 1, rng=1)

        def forward(self, x):
            return ml.Sigmoid()(self.out(double(tanh(self.hidden(x)))))

    return Own()


@pytest.mark.parametrize(
    "make", [ml.Newton, ml.LBFGS, lambda: ml.SGD(0.5), lambda: ml.RandomPerturbation(rng=0)]
)
def test_every_optimizer_with_everything_else(make, tmp_path):
    (X, y), w, path = noisy_rows(1000), np.linspace(0, 2, 1000), tmp_path / "checkpoint"

    def fit(wrap, epochs, **options):
        callbacks, metrics = [ml.EarlyStopping(), ml.Checkpoint(path)], ["accuracy", "roc_auc"]
        trainer = ml.Trainer(own_module(), ml.BCELoss(), make(), callbacks, metrics)
        data = wrap(X), wrap(y)
        history = trainer.fit(*data, epochs, None, data, wrap(w), l2=0.01, **options)
        return history.to_frame()

    here = fit(np.asarray, 4)
    fit(chunked, 2)
    pd.testing.assert_frame_equal(fit(chunked, 4, resume=path), here, rtol=1e-6)


def test_arrays_are_sampled_scaled_and_predicted_lazily():
    X, y = noisy_rows(50_000, 20)
    X[:, 0] = np.arange(50_000) % 4999 == 0
    remote = da.from_array(X, (15_000, -1))
    models = [ml.Sequential(ml.Standardize(data), *logistic(20)) for data in (X, remote)]
    for model, data in zip(models, (X, remote)):
        ml.Trainer(model, ml.BCELoss(), ml.Newton()).fit(data, y, l2=1e-5)  # y stays in memory
    assert flat(models[1]) == pytest.approx(flat(models[0]), abs=1e-6)
    lazy = models[1](remote)
    assert lazy.shape == (50_000, 1)
    assert lazy.compute() == pytest.approx(models[0](X), abs=1e-6)


def test_a_large_fit_takes_at_most_five_rounds_and_names_a_bad_cell(monkeypatch):
    def rows(seed):
        X = np.random.default_rng(seed).normal(size=(150_000, 40))
        return X, X[:, 0] + np.random.default_rng(seed + 9).logistic(size=len(X)) > 0

    parts = [dask.delayed(rows)(seed) for seed in range(4)]
    X = da.concatenate([da.from_delayed(part[0], (150_000, 40), float) for part in parts])
    y = da.concatenate([da.from_delayed(part[1], (150_000,), bool) for part in parts])
    rounds, original = [], OnDask.reduce
    monkeypatch.setattr(OnDask, "reduce", lambda *given: rounds.append(1) or original(*given))
    here, there = logistic(40), logistic(40)
    ml.Trainer(there, ml.BCELoss(), ml.Newton()).fit(X, y)
    assert 0 < len(rounds) <= 5
    data = [np.concatenate(own) for own in zip(*map(rows, range(4)))]
    ml.Trainer(here, ml.BCELoss(), ml.Newton()).fit(*data)
    assert flat(there) == pytest.approx(flat(here), abs=1e-10)
    X[450_001, 3] = np.inf
    with pytest.raises(ValueError, match="inf in row 450001, column 3"):
        ml.Trainer(there, ml.BCELoss(), ml.Newton()).fit(X, y)


@pytest.mark.filterwarnings("ignore:Running on a single-machine scheduler")
def test_without_a_client_the_local_scheduler_gives_the_same_bits():
    X, y = noisy_rows(1000)
    data = da.from_array(X, (25, -1)), da.from_array(y, 25)  # more partitions than one task adds
    on_cluster = ml.Objective(logistic(3), ml.BCELoss(), *data).value_and_gradient()
    with dask.config.set(scheduler="threads"):
        local = ml.Objective(logistic(3), ml.BCELoss(), *data).value_and_gradient()
    np.testing.assert_equal(local, on_cluster)
    assert local[0] == pytest.approx(ml.Objective(logistic(3), ml.BCELoss(), X, y).value())


def test_clear_errors():
    X, y = noisy_rows(1000)
    trainer = ml.Trainer(logistic(3), ml.BCELoss(), ml.SGD(0.1))
    with pytest.raises(ValueError, match="Minibatches do not work on Dask"):
        trainer.fit(chunked(X), chunked(y), batch_size=32)
    with pytest.raises(ValueError, match="X has 6 partitions, but y 2"):
        trainer.fit(chunked(X), chunked(y, (500, 500)))
    with pytest.raises(ValueError, match="partition 0, X has 400 rows, but y has 500"):
        trainer.fit(chunked(X, (400, 600)), chunked(y, (500, 500)))
    X[700, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 700, column 2"):
        trainer.fit(chunked(X), chunked(y))
    table = sorted_table(2)
    shuffled = table.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="another order"):  # from_pandas sorts by the index
        ml.LogisticClassifier().fit(dd.from_pandas(shuffled[["age"]], 4), shuffled["y"])
    table.loc[700, "y"] = None
    with pytest.raises(ValueError, match="missing.*row 700"):
        ml.LogisticClassifier().fit(partitioned(table[["age"]]), partitioned(table)["y"])
    assert np.array_equal(flat(trainer.model), flat(logistic(3)))


def test_the_first_of_several_bad_cells_is_named():
    X, y = noisy_rows(1000)
    X[[200, 530, 700], 2] = np.nan
    slow_start = chunked(X).map_blocks(lambda x: time.sleep(len(x) // 500 * 0.2) or x, dtype=float)
    with pytest.raises(ValueError, match="NaN in row 200"):
        ml.Objective(logistic(3), ml.BCELoss(), slow_start, chunked(y))


def test_the_advice_for_parquet_columns_that_dask_merged_works(tmp_path):
    X, y = noisy_rows(800, 6)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    dd.from_pandas(table, 8).to_parquet(tmp_path, write_index=False)
    remote = dd.read_parquet(tmp_path)
    data = remote.drop(columns="y"), remote["y"]
    with pytest.raises(ValueError, match=r"pass the columns as they are, without \.values"):
        ml.Objective(logistic(6), ml.BCELoss(), *(columns.values for columns in data))
    there, here = (ml.Objective(logistic(6), ml.BCELoss(), *own) for own in (data, (X, y)))
    assert there.value() == pytest.approx(here.value(), rel=1e-12)


def test_an_objective_can_be_copied():
    objective = ml.Objective(logistic(3), ml.BCELoss(), *map(chunked, noisy_rows(1000)))
    for copied in (copy.deepcopy(objective), pickle.loads(pickle.dumps(objective))):
        assert copied.value() == objective.value()


@pytest.mark.parametrize("optimizer", [ml.Newton(), ml.LBFGS()], ids=repr)
def test_a_finished_trainer_keeps_nothing_on_the_workers(client, optimizer):
    gc.collect()
    before, trainer = set(client.futures), ml.Trainer(logistic(3), ml.BCELoss(), optimizer)
    trainer.fit(*map(chunked, noisy_rows(1000, seed=5)), epochs=2)
    gc.collect()
    for _ in range(100):  # the client's own thread does the releasing
        if set(client.futures) - before:
            time.sleep(0.05)
    assert not set(client.futures) - before


def test_without_dask_everything_else_works():
    script = """
import sys
sys.modules["dask"] = sys.modules["distributed"] = None
import minilearn as ml
slow = {"pandas", "sklearn", "matplotlib", "scipy.sparse", "scipy.linalg", "scipy.special"}
assert not slow & set(sys.modules)
print(ml.LogisticClassifier().fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[3]]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[1]"


def test_a_worker_killed_in_mid_fit(client):
    table, killed = sorted_table(2), []

    def kill(run):
        if run.epoch == 1:
            holder = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
            killed.append(client.run(os.getpid, workers=[holder])[holder])
            psutil.Process(killed[0]).kill()  # SIGKILL, or its like where there are no signals

    remote = partitioned(table)
    there = ml.LogisticClassifier(callbacks=[Hook(kill)]).fit(remote.drop(columns="y"), remote["y"])
    here = ml.LogisticClassifier(callbacks=[Hook(lambda run: None)])  # trained by the same route
    here.fit(table.drop(columns="y"), table["y"])
    assert len(killed) == 1 and len(there.history_) > 1
    pd.testing.assert_frame_equal(there.summary(), here.summary(), rtol=1e-6)
    client.wait_for_workers(2)
