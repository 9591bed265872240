"""This tree beside another commit of minilearn, to show that a change has cost no speed.

python -m benchmarks.against_commit COMMIT [WORD]     # only the jobs whose name holds WORD
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

ROUNDS, LEAST_SECONDS = 9, 1


def jobs():
    """Each makes its data, and returns the function to time."""
    import minilearn as ml
    from benchmarks import shapes, solvers, tables

    def solver(name):
        optimizer = ml.LBFGS if "sparse" in name else ml.Newton
        return partial(solvers.ours, *solvers.CASES[name](), optimizer)

    def classifier(make):
        X, y = make()
        return lambda: ml.LogisticClassifier().fit(X, y).summary()

    def one_row():
        X, y = tables.mixed_frame(10_000)
        return partial(ml.LogisticClassifier().fit(X, y).predict_proba, X.iloc[[0]])

    def on_dask():
        import dask.array
        from distributed import Client, wait

        client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        X = dask.array.random.default_rng(0).normal(size=(2_000_000, 50), chunks=(250_000, 50))
        noise = dask.array.random.default_rng(1).logistic(size=len(X), chunks=250_000)
        wait(data := client.persist([X, (X.sum(axis=1) / 5 + noise > 0).astype(int)]))

        def fit(_=client):
            model = ml.Sequential(ml.Linear(50, 1, rng=0), ml.Sigmoid())
            ml.Trainer(model, ml.BCELoss(), ml.Newton()).fit(*data)

        return fit

    tabular = {
        "1,000,000 x 50": partial(solvers.dense, 1_000_000, 50),
        "1,000,000 x 20 mixed": partial(tables.mixed_frame, 1_000_000),
        "2,000 x 20 mixed": partial(tables.mixed_frame, 2000),
        "100,000 x 20 texts of 90 levels": tables.texts_of_many_levels,
        "sparse 1,200 x 1,500 of 34 classes": lambda: shapes.texts(1200, 1500, 34)[0][:2],
    }
    return (
        {f"solver, {name}": partial(solver, name) for name in solvers.CASES}
        | {f"table, {name}": partial(classifier, make) for name, make in tabular.items()}
        | {"table, one row predicted": one_row, "Dask, 2,000,000 x 50": on_dask}
    )


def serve(folder, pipe):
    """Times the job that it is sent, by the minilearn in `folder`."""
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    pipe.send(list(jobs()))
    name = run = None
    while (asked := pipe.recv()) is not None:
        if asked != name:
            run = None
            name, run = asked, jobs()[asked]()
        time.sleep(0.1)  # let the threads of the other process stop spinning
        start = time.perf_counter()
        run()
        pipe.send(time.perf_counter() - start)


def compare(folders, word):
    from benchmarks.common import print_header, print_row

    pipes, spawn = [], multiprocessing.get_context("spawn")
    for folder in folders:
        here, there = spawn.Pipe()
        spawn.Process(target=serve, args=(folder, there)).start()
        pipes.append(here)
    print_header("job", "this tree", "the commit", "ratio")
    try:
        names, _ = (pipe.recv() for pipe in pipes)
        for name in [name for name in names if word in name]:
            times = []
            while len(times) < ROUNDS or sum(map(sum, times)) < LEAST_SECONDS:
                times.append([pipe.send(name) or pipe.recv() for pipe in pipes])
            new, old = map(min, zip(*times))
            print_row(name, f"{new:.3g} s", f"{old:.3g} s", f"**{old / new:.2f}x**")
    finally:
        for pipe in pipes:
            pipe.send(None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", sys.argv[1], "minilearn"])
        subprocess.run(["tar", "-xC", other], input=archive, check=True)
        compare([".", other], " ".join(sys.argv[2:]))
