"""A fit on two local Dask workers: beside dask-ml, and on more data than the workers can hold.

python -m benchmarks.cluster
"""

import logging
import pickle
import tempfile
import threading
import time
import warnings
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from dask.distributed import Client, LocalCluster, wait
from dask_ml.linear_model import LogisticRegression
from dask_ml.linear_model.utils import add_intercept

import minilearn as ml
from benchmarks.common import best_times, print_header, print_row
from minilearn.engine.dask import OnDask, dumps

WIDTH, GAP = 50, 1e-8
TRUTH = np.random.default_rng(0).normal(size=WIDTH) * 1.5 / WIDTH**0.5


def part(seed, rows):
    rng = np.random.default_rng(seed + 1)
    X = rng.standard_normal((rows, WIDTH))
    return X, (X @ TRUTH + rng.logistic(size=rows) > 0).astype(float)


def cluster(memory_limit):
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    settings |= {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.ERROR}
    return LocalCluster(memory_limit=memory_limit, **settings)


def traffic(fit):
    """For each round: seconds, and the bytes sent to one partition and returned for it."""
    rounds, original = [], OnDask.reduce

    def counted(self, function):
        start = time.perf_counter()
        result = original(self, function)
        seconds, sent = time.perf_counter() - start, dumps((*self.steps, function))
        rounds.append((seconds, len(sent), len(pickle.dumps(result))))
        return result

    OnDask.reduce = counted
    try:
        fit()
    finally:
        OnDask.reduce = original
    return np.array(rounds)


def beside_dask_ml(client, count, rows=2_000_000):
    parts = client.map(part, range(count), rows=rows // count)
    shapes = (rows // count, WIDTH), (rows // count,)
    X, y = (
        da.concatenate(
            [da.from_delayed(client.submit(lambda p, i: p[i], p, i), shape, float) for p in parts]
        ).persist()
        for i, shape in enumerate(shapes)
    )
    with_ones = add_intercept(X).persist()  # else dask-ml copies X to add them, in every round
    wait([X, y, with_ones])

    def loss(weight, bias):
        z = X @ weight + bias
        return float((da.logaddexp(0, z) - y * z).mean())

    def ours():
        model = ml.Sequential(ml.Linear(WIDTH, 1, rng=0), ml.Sigmoid())
        ml.Trainer(model, ml.BCELoss(), ml.Newton()).fit(X, y)
        return model[0].weight.value[:, 0], model[0].bias.value[0]

    def tuned(**settings):
        """dask-ml at its best: without its normalisation, and with the column of ones made."""
        settings |= {"fit_intercept": False, "solver_kwargs": {"normalize": False}}
        coefficients = LogisticRegression(**settings).fit(with_ones, y).coef_
        return coefficients[:-1], coefficients[-1]

    optimum = loss(*tuned(solver="newton", tol=1e-10))
    contestants = {"minilearn": ours}
    for solver in ("admm", "lbfgs", "newton"):
        name = f"dask-ml {solver}, tuned"
        for iterations in range(1, 13 if solver != "admm" else 4):  # the fewest that get there
            fit = partial(tuned, solver=solver, C=1e15, tol=1e-14, max_iter=iterations)
            if loss(*fit()) / optimum - 1 <= GAP:
                contestants[f"{name}, max_iter={iterations}"] = fit
                break
        else:
            print(f"{name} does not reach the gap in {iterations} iterations.")
    times = best_times(contestants, 3)
    print_header(f"{rows:,} x {WIDTH} in {count} partitions", "seconds", "gap", "ratio")
    for name, seconds in times.items():
        gap = abs(loss(*contestants[name]()) / optimum - 1)
        print_row(name, f"{seconds:.2f}", f"{gap:.0e}", f"{seconds / times['minilearn']:.1f}x")
    print_header("round", "seconds", "bytes out, a partition", "bytes back, added up")
    for i, (seconds, sent, returned) in enumerate(traffic(ours), 1):
        print_row(i, f"{seconds:.2f}", f"{sent:,.0f}", f"{returned:,.0f}")


def write_part(folder, seed, rows):
    X, y = part(seed, rows)
    pd.DataFrame(X).add_prefix("x").assign(y=y > 0).to_parquet(f"{folder}/{seed:03}.parquet")


def past_memory(client, limit):
    print_header("rows", "data / workers' memory", "seconds", "rounds", "client's growth", "error")
    for count in (10, 130):
        with tempfile.TemporaryDirectory() as folder:
            rows = 80_000
            client.gather(client.map(partial(write_part, folder), range(count), rows=rows))
            table, classifier = dd.read_parquet(folder), ml.LogisticClassifier()
            sizes, done = [psutil.Process().memory_info().rss], threading.Event()

            def watch(sizes=sizes, done=done):
                while not done.wait(0.02):
                    sizes.append(psutil.Process().memory_info().rss)

            threading.Thread(target=watch, daemon=True).start()
            start = time.perf_counter()
            rounds = traffic(partial(classifier.fit, table.drop(columns="y"), table["y"]))
            done.set()
            print_row(
                f"{count * rows:,}",
                f"{count * rows * WIDTH * 8 / (2 * limit):.2f}",
                f"{time.perf_counter() - start:.0f}",
                len(rounds),
                f"{(max(sizes) - sizes[0]) / 1e6:.0f} MB",
                f"{np.abs(classifier.coef_[0] - TRUTH).max():.4f}",
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with cluster("10GB") as workers, Client(workers) as client:
        beside_dask_ml(client, 8)
    with cluster(10**9) as workers, Client(workers) as client:
        past_memory(client, 10**9)
