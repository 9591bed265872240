"""The cost of a training step, of hill climbing and of the import: python -m benchmarks.steps

Our time is that of a whole `Trainer.fit` at its defaults, in float64, with the loss on all rows
measured after each epoch. The peers run bare loops that measure nothing, in float32 unless the row
says otherwise. PyTorch's time is its best over the number of threads and the kind of update.
"""

import os
import subprocess
import sys
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import SGDClassifier

import minilearn as ml
from benchmarks.common import best_times, print_header, print_row

RATE, CLIMBS = 0.01, 1000
THREADED_WORK = 10**6  # multiplications in a layer; below that, threads only slow PyTorch down
rng = np.random.default_rng(0)


class Work(NamedTuple):
    sizes: tuple[int, ...]
    batch: int = 32
    rows: int = 3200
    epochs: int = 20
    precision: str = "float32"  # of the peers
    is_own: bool = False  # the model is a user's own module, which is traced at each step

    def data(self):
        X = rng.normal(size=(self.rows, self.sizes[0]))
        classes = max(2, self.sizes[-1])
        return X, np.argmax(X[:, :classes] + rng.gumbel(size=(self.rows, classes)), axis=1)


WORK = {
    "20-1, batch 32": Work((20, 1)),
    "20-64-1, batch 32": Work((20, 64, 1)),
    "20-1 as a module of one's own, traced": Work((20, 1), is_own=True),
    "784-256-10, batch 128, all in float64": Work((784, 256, 10), 128, 2560, 3, "float64"),
}


class Own(ml.Module):
    def __init__(self, layers):
        self.layers = layers

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def ours(work, X, y):
    layers = [part for shape in pairwise(work.sizes) for part in (ml.Linear(*shape), ml.ReLU())]
    is_binary = work.sizes[-1] == 1
    layers[-1] = ml.Sigmoid() if is_binary else ml.Softmax()
    model = Own(layers) if work.is_own else ml.Sequential(*layers)
    trainer = ml.Trainer(model, ml.BCELoss() if is_binary else ml.CrossEntropyLoss(), ml.SGD(RATE))
    return lambda: trainer.fit(X, y, epochs=work.epochs, batch_size=work.batch)


def pytorch(work, X, y, threads, fused):
    """Batches are sliced from a shuffled tensor, with no DataLoader."""
    nn, dtype = torch.nn, getattr(torch, work.precision)
    layers = [part for shape in pairwise(work.sizes) for part in (nn.Linear(*shape), nn.ReLU())]
    model = (nn.Sequential(*layers[:-1]) if len(layers) > 2 else layers[0]).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, fused=fused)
    inputs, labels, loss = (
        torch.tensor(X, dtype=dtype),
        torch.tensor(y),
        nn.functional.cross_entropy,
    )
    if work.sizes[-1] == 1:
        labels, loss = labels.to(dtype)[:, None], nn.functional.binary_cross_entropy_with_logits

    def run():
        torch.set_num_threads(threads)
        for _ in range(work.epochs):
            order = torch.randperm(work.rows)
            for xb, yb in zip(inputs[order].split(work.batch), labels[order].split(work.batch)):
                optimizer.zero_grad()
                loss(model(xb), yb).backward()
                optimizer.step()

    return run


def jitted(work, X, y):
    """One compiled call for each step. The first round, which compiles it, is never the best."""
    shapes, inputs = list(pairwise(work.sizes)), X.astype(work.precision)
    start = [(rng.normal(size=s) / s[0] ** 0.5, np.zeros(s[1])) for s in shapes]
    start = jax.tree.map(lambda array: array.astype(work.precision), start)

    def loss(layers, x, t):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        z = x @ layers[-1][0] + layers[-1][1]
        if work.sizes[-1] == 1:
            return jnp.mean(jnp.logaddexp(0, z[:, 0]) - t * z[:, 0])
        return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(z), t[:, None], axis=1))

    @jax.jit
    def step(layers, x, t):
        return jax.tree.map(lambda p, g: p - RATE * g, layers, jax.grad(loss)(layers, x, t))

    def run():
        layers = start
        for _ in range(work.epochs):
            for rows in rng.permutation(work.rows).reshape(-1, work.batch):
                layers = step(layers, inputs[rows], y[rows])
        jax.block_until_ready(layers)

    return run


def steps():
    jax.config.update("jax_enable_x64", True)  # float32 arrays stay float32
    print_header("one step", "minilearn", "PyTorch eager", "JAX jit")
    for name, work in WORK.items():
        job = work, *work.data()
        is_large = work.batch * work.sizes[0] * work.sizes[1] > THREADED_WORK
        settings = product({1, os.cpu_count()} if is_large else {1}, (False, True))
        runs = {"ours": ours(*job), "JAX": jitted(*job)} | {s: pytorch(*job, *s) for s in settings}
        count = work.epochs * work.rows / work.batch
        own, by_jax, *by_torch = (1e6 * t / count for t in best_times(runs, rounds=5).values())
        peers = (f"{t:,.0f} µs ({t / own:.2f}x)" for t in (min(by_torch), by_jax))
        print_row(name, f"{own:,.0f} µs", *peers)


def climb(frame, labels):
    model = ml.Sequential(ml.Linear(8, 1, rng=0), ml.Sigmoid())
    trainer = ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(0.01, rng=0))
    trainer.fit(frame, labels, epochs=CLIMBS)


def climb_by_rows(frame, labels):
    best, best_score = np.zeros(9), 0
    for _ in range(CLIMBS):
        tried = best + 0.01 * rng.normal(size=9)
        score = sum(
            (row.to_numpy() @ tried[:8] + tried[8] > 0) == labels[i] for i, row in frame.iterrows()
        )
        if score > best_score:
            best, best_score = tried, score


def by_scikit_learn(work, X, y):
    options = {"learning_rate": "constant", "eta0": RATE, "max_iter": work.epochs, "tol": None}
    return lambda: SGDClassifier("log_loss", penalty=None, **options).fit(X, y)


def start_python(statement):
    subprocess.run([sys.executable, "-c", statement], check=True)


def other_jobs():
    print_header("job; peer", "minilearn", "peer", "ratio")
    X, y = Work((8, 1), rows=1200).data()
    a = best_times({"ours": partial(climb, pd.DataFrame(X), y)}, rounds=15)["ours"]
    b = best_times({"rows": partial(climb_by_rows, pd.DataFrame(X), y)}, rounds=1)["rows"]
    print_row("1,000 climbing steps; `iterrows`", f"{a:.3f} s", f"{b:.1f} s", f"{b / a:.0f}x")

    work = Work((20, 1), batch=1, epochs=5)
    job = work, *work.data()
    times = best_times({"ours": ours(*job), "theirs": by_scikit_learn(*job)}).values()
    a, b = (1e6 * t / (work.epochs * work.rows) for t in times)
    print_row("a step on one row; `SGDClassifier`", f"{a:.0f} µs", f"{b:.2f} µs", f"1/{a / b:.0f}")

    imports = ("import minilearn", "import sklearn.linear_model")
    a, b = best_times({s: partial(start_python, s) for s in imports}).values()
    print_row("import; `sklearn.linear_model`", f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.1f}x")


if __name__ == "__main__":
    steps()
    other_jobs()
