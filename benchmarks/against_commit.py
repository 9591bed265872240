"""The working tree beside another commit of minilearn, to show that a change has cost no speed.

python -m benchmarks.against_commit COMMIT [WORD]     # only the jobs whose name holds WORD

Each version runs in a process of its own. They take turns, and each one's best time counts.
"""

import logging
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

MIN_ROUNDS, SECONDS_PER_JOB = 3, 4


def solver(name, _):
    import minilearn as ml
    from benchmarks import solvers

    optimizer = ml.LBFGS if "sparse" in name else ml.Newton
    return partial(solvers.ours, *solvers.CASES[name](), optimizer)


def training(way, rows, _):
    """Some 1,000 steps of a small network, or one epoch of a larger one, in one of several ways."""
    import numpy as np

    import minilearn as ml

    width, hidden, size, epochs = (13, 17, 24, 10) if rows < 10_000 else (120, 90, 500, 1)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, width))
    y = (X[:, 0] + rng.logistic(size=rows) > 0).astype(float)
    stream = [(X[i : i + size], y[i : i + size]) for i in range(0, rows, size)]

    class Own(ml.Sequential):
        """A subclass, which the trainer does not compile."""

    def network(kind=ml.Sequential):
        return kind(ml.Linear(width, hidden), ml.ReLU(), ml.Linear(hidden, 1), ml.Sigmoid())

    def trainer(model):
        return ml.Trainer(model, ml.BCELoss(), ml.SGD(0.01))

    def batches():
        objective, optimizer = ml.Objective(network(), ml.BCELoss(), X, y), ml.SGD(0.01)
        for _ in range(epochs):
            for batch in objective.batches(size, rng):
                optimizer.step(batch)

    def climb():
        model = ml.Sequential(ml.Linear(width, 1, rng=0), ml.Sigmoid())
        ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(rng=0)).fit(X, y, 100 * epochs)

    return {
        "minibatches": lambda: trainer(network()).fit(X, y, epochs, size),
        "a stream": lambda: trainer(network()).fit(stream, epochs=epochs),
        "a module of one's own": lambda: trainer(network(Own)).fit(X, y, epochs, size),
        "a loop over `batches`": batches,
        "hill climbing": climb,
    }[way]


def classifier(make, _, **settings):
    import minilearn as ml

    X, y = make()
    return lambda: ml.LogisticClassifier(**settings).fit(X, y).summary()


def one_row(_):
    import minilearn as ml
    from benchmarks import tables

    X, y = tables.mixed_frame(10_000)
    fitted, rows = ml.LogisticClassifier().fit(X, y), [X.iloc[[i]] for i in range(200)]
    return lambda: [fitted.predict_proba(row) for row in rows]


def start_cluster(cleanup):
    from distributed import Client

    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    client = Client(n_workers=2, threads_per_worker=1, silence_logs=logging.CRITICAL, **settings)
    return cleanup.enter_context(client)


def newton_on_dask(cleanup):
    import dask.array
    from distributed import wait

    import minilearn as ml

    X = dask.array.random.default_rng(0).normal(size=(2_000_000, 50), chunks=(250_000, 50))
    noise = dask.array.random.default_rng(1).logistic(size=len(X), chunks=250_000)
    wait(data := start_cluster(cleanup).persist([X, (X.sum(axis=1) / 5 + noise > 0).astype(int)]))

    def fit():
        model = ml.Sequential(ml.Linear(50, 1, rng=0), ml.Sigmoid())
        ml.Trainer(model, ml.BCELoss(), ml.Newton()).fit(*data)

    return fit


def classifier_on_dask(cleanup):
    import dask.dataframe

    from benchmarks import tables

    X, y = tables.mixed_frame(400_000)
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    start_cluster(cleanup)
    for i in range(4):
        X.assign(y=y)[i::4].to_parquet(f"{folder}/{i}.parquet", index=False)
    table = dask.dataframe.read_parquet(folder)
    return classifier(lambda: (table.drop(columns="y"), table["y"]), cleanup)


def jobs():
    """Each job takes an `ExitStack`, makes its data, and returns the function to time."""
    from benchmarks import shapes, solvers, tables

    tabular = {
        "1,000,000 x 50": partial(solvers.dense, 1_000_000, 50),
        "1,000,000 x 20 mixed": partial(tables.mixed_frame, 1_000_000),
        "2,000 x 20 mixed": partial(tables.mixed_frame, 2000),
        "100,000 x 20 texts of 90 levels": tables.texts_of_many_levels,
        "100,000 rows of 2,000 stores": lambda: shapes.stores(100_000, 2000)[0][:2],
        "sparse 1,200 x 1,500 of 34 classes": lambda: shapes.texts(1200, 1500, 34)[0][:2],
    }
    with_curves = partial(classifier, partial(tables.mixed_frame, 30_000), curves=True)
    ways = "minibatches", "a stream", "a module of one's own", "a loop over `batches`"
    trainings = {
        f"training, {rows:,} rows, {way}": partial(training, way, rows)
        for rows in (2400, 60_000)
        for way in (*ways, "hill climbing")
    }
    return (
        trainings
        | {f"solver, {name}": partial(solver, name) for name in solvers.CASES}
        | {f"table, {name}": partial(classifier, make) for name, make in tabular.items()}
        | {
            "table, 30,000 x 20 mixed with curves": with_curves,
            "table, 200 rows predicted one at a time": one_row,
            "Dask, Newton on 2,000,000 x 50": newton_on_dask,
            "Dask, table of 400,000 x 20 mixed from Parquet": classifier_on_dask,
        }
    )


def serve(folder, pipe):
    """With the minilearn in `folder`: receive a job's name, and time it whenever asked to."""
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    import minilearn

    assert Path(minilearn.__file__).is_relative_to(folder), minilearn.__file__
    pipe.send(list(jobs()))
    while name := pipe.recv():
        with ExitStack() as cleanup:
            run = jobs()[name](cleanup)
            pipe.send("ready")
            while pipe.recv():
                time.sleep(0.1)  # let the threads of the other process stop spinning
                start = time.perf_counter()
                run()
                pipe.send(time.perf_counter() - start)
            del run  # frees the data before the next job makes its own


def best_times(pipes, name):
    for pipe in pipes:
        pipe.send(name)
    for pipe in pipes:
        pipe.recv()
    times, end = [], time.perf_counter() + SECONDS_PER_JOB
    while len(times) < MIN_ROUNDS or time.perf_counter() < end:
        times.append([pipe.send(True) or pipe.recv() for pipe in pipes])
    for pipe in pipes:
        pipe.send(False)
    return map(min, zip(*times))


def compare(folders, commit, word):
    from benchmarks.common import print_header, print_row

    pipes, spawn = [], multiprocessing.get_context("spawn")
    try:
        for folder in folders:
            here, there = spawn.Pipe()
            pipes.append(here)
            spawn.Process(target=serve, args=(folder, there)).start()
            there.close()  # so that a process which dies ends the wait for it
        names, _ = (pipe.recv() for pipe in pipes)
        print_header("job", "this tree", commit, "this tree's time / the commit's")
        for name in [name for name in names if word in name]:
            new, old = best_times(pipes, name)
            print_row(name, f"{new:.3g} s", f"{old:.3g} s", f"**{new / old:.2f}**")
        for pipe in pipes:
            pipe.send(None)
    finally:
        for pipe in pipes:
            pipe.close()


if __name__ == "__main__":
    commit, *words = sys.argv[1:]
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", commit, "minilearn"])
        subprocess.run(["tar", "-xC", other], input=archive, check=True)
        compare([str(Path.cwd()), other], commit, " ".join(words))
