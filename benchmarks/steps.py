"""The cost of a training step through each interface: python -m benchmarks.steps

Every contestant shuffles the rows in each epoch and slices its batches from them. Beside `Trainer`,
which measures the loss on all rows after each epoch, the peers do so too. The peers work in
float32, and PyTorch's time is the better of its plain and its fused update.
"""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import SGDClassifier
from threadpoolctl import threadpool_limits

import minilearn as ml
from benchmarks.common import best_times, print_header, print_row

RATES = {"SGD": 0.01, "Adam": 0.001}
CLIMBS = 1000
rng = np.random.default_rng(0)


class Work(NamedTuple):
    sizes: tuple[int, ...]
    batch: int
    rows: int
    epochs: int
    dtype: str = "float64"  # ours
    threads: int = 1
    optimizer: str = "SGD"

    @property
    def steps(self):
        return self.epochs * self.rows // self.batch

    def data(self):
        X = rng.normal(size=(self.rows, self.sizes[0])).astype(self.dtype)
        classes = max(2, self.sizes[-1])
        y = np.argmax(X[:, :classes] + rng.gumbel(size=(self.rows, classes)), axis=1)
        return X, y.astype(self.dtype)

    def __str__(self):
        threads = f", {self.threads} threads" * (self.threads > 1)
        return f"{'-'.join(map(str, self.sizes))}, batch {self.batch}, {self.dtype}{threads}"


WORK = [Work((20, 1), 32, 3200, 30), Work((20, 64, 1), 32, 3200, 20)] + [
    Work(*work, "float32", threads)
    for work in [((64, 128, 128, 10), 64, 6400, 8), ((784, 256, 10), 128, 6400, 6)]
    for threads in sorted({1, os.cpu_count()})
]


def our_parts(work):
    layers = [part for shape in pairwise(work.sizes) for part in (ml.Linear(*shape), ml.ReLU())]
    is_binary = work.sizes[-1] == 1
    model = ml.Sequential(*layers[:-1], ml.Sigmoid() if is_binary else ml.Softmax())
    loss = ml.BCELoss() if is_binary else ml.CrossEntropyLoss()
    return model.astype(work.dtype), loss, getattr(ml, work.optimizer)(RATES[work.optimizer])


def loop(work, step, X, y, after_epoch=None):
    for _ in range(work.epochs):
        order = rng.permutation(work.rows)
        inputs, labels = X[order], y[order]
        for start in range(0, work.rows, work.batch):
            last = step(inputs[start : start + work.batch], labels[start : start + work.batch])
        if after_epoch:
            after_epoch()
    return last


def our_loop(work, X, y, transform=lambda step: step):
    model, criterion, optimizer = our_parts(work)

    def step(x, y):
        loss, gradient = ml.value_and_gradient(lambda m: criterion(m(x), y), model)
        optimizer.apply(model, gradient)
        return loss

    return partial(loop, work, transform(step), X, y)


def our_trainer(work, X, y):
    """Each round is a new fit, and so includes compiling."""
    return lambda: ml.Trainer(*our_parts(work)).fit(X, y, work.epochs, work.batch)


def torch_model(work):
    nn = torch.nn
    layers = [part for shape in pairwise(work.sizes) for part in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1]) if len(layers) > 2 else layers[0]


def pytorch(work, X, y, fused, measures):
    model, functional = torch_model(work), torch.nn.functional
    kind = getattr(torch.optim, work.optimizer)
    optimizer = kind(model.parameters(), lr=RATES[work.optimizer], fused=fused)
    inputs, labels, loss = torch.tensor(X).float(), torch.tensor(y).long(), functional.cross_entropy
    if work.sizes[-1] == 1:
        labels, loss = labels.float()[:, None], functional.binary_cross_entropy_with_logits

    def run():
        for _ in range(work.epochs):
            order = torch.randperm(work.rows)
            for x, y in zip(inputs[order].split(work.batch), labels[order].split(work.batch)):
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
            if measures:
                with torch.no_grad():
                    loss(model(inputs), labels).item()

    return run


def by_jax(work, X, y):
    """One compiled call for each step. JAX always uses all cores."""
    each, lr = jax.tree.map, RATES[work.optimizer]
    layers = [(rng.normal(size=s) / s[0] ** 0.5, np.zeros(s[1])) for s in pairwise(work.sizes)]
    layers = each(jnp.float32, layers)
    zeros = each(jnp.zeros_like, layers) if work.optimizer == "Adam" else None
    state = [(layers, zeros, zeros, jnp.float32(0))]

    def loss(layers, x, y):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        z = x @ layers[-1][0] + layers[-1][1]
        if work.sizes[-1] == 1:
            return jnp.mean(jnp.logaddexp(0, z[:, 0]) - y * z[:, 0])
        return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(z), y[:, None], axis=1))

    @jax.jit
    def update(state, x, y):
        layers, means, squares, t = state
        value, gradient = jax.value_and_grad(loss)(layers, x, y)
        if means is not None:
            means, t = each(lambda m, g: 0.9 * m + 0.1 * g, means, gradient), t + 1
            squares = each(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradient)
            sizes = each(lambda v: (1 - 0.9**t) * (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), squares)
            gradient = each(jnp.divide, means, sizes)
        return (each(lambda p, g: p - lr * g, layers, gradient), means, squares, t), value

    def step(x, y):
        state[0], value = update(state[0], x, y)
        return value

    inputs, labels = X.astype("float32"), y.astype("int32")
    return lambda: loop(work, step, inputs, labels).block_until_ready()


def beside(ours, theirs):
    return f"{ours:,.0f} µs ({theirs / ours:.2f}x)"


def steps(optimizer):
    names = "PyTorch", "`jit`", "plain loop", "JAX", "PyTorch, measuring", "`Trainer`"
    print_header(f"a step of {optimizer}", *names)
    for work in WORK:
        work = work._replace(optimizer=optimizer)
        job = work, *work.data()
        runs = {"jit": our_loop(*job, ml.jit), "plain": our_loop(*job), "JAX": by_jax(*job)}
        runs["Trainer"] = our_trainer(*job)
        runs |= {(f, m): pytorch(*job, f, m) for f in (False, True) for m in (False, True)}
        torch.set_num_threads(work.threads)
        with threadpool_limits(work.threads):
            us = {name: 1e6 * t / work.steps for name, t in best_times(runs, rounds=4).items()}
        bare, measuring = (min(us[False, m], us[True, m]) for m in (False, True))
        loops = [beside(us[name], bare) for name in ("jit", "plain", "JAX")]
        trainer = beside(us["Trainer"], measuring)
        print_row(work, f"{bare:,.0f} µs", *loops, f"{measuring:,.0f} µs", trainer)


def with_compilation():
    """Each contestant is new in each round, but its library is imported and warm."""
    print_header("1,000 steps of SGD, with compiling", "PyTorch", "`jit`", "JAX")
    torch.set_num_threads(1)
    for work in WORK[:3]:
        work = work._replace(rows=100 * work.batch, epochs=10)
        job = work, *work.data()
        makers = [partial(pytorch, *job, False, False), partial(our_loop, *job, ml.jit)]
        best = []
        for make in *makers, partial(by_jax, *job):
            times = []
            for run in (make() for _ in range(3)):
                with threadpool_limits(1):
                    start = time.perf_counter()
                    run()
                    times.append(1e3 * (time.perf_counter() - start))
            best.append(min(times))
        print_row(
            work, f"{best[0]:.0f} ms", *(f"{t:.0f} ms ({best[0] / t:.2f}x)" for t in best[1:])
        )


def one_row(calls=5000):
    print_header("`model(x)` on one row", "PyTorch", "minilearn")
    for work in WORK[0], WORK[1], WORK[2], WORK[-1]._replace(threads=1):
        x, ours = work.data()[0][:1], our_parts(work)[0]
        link = torch.nn.Sigmoid() if work.sizes[-1] == 1 else torch.nn.Softmax(1)
        layers = torch_model(work)
        theirs = torch.nn.Sequential(*(layers if len(work.sizes) > 2 else [layers]), link)
        runs = {
            name: lambda model=model, x=x: [model(x) for _ in range(calls)]
            for name, model, x in [("ours", ours, x), ("theirs", theirs, torch.tensor(x).float())]
        }
        with torch.inference_mode(), threadpool_limits(1):
            a, b = (1e6 * t / calls for t in best_times(runs).values())
        print_row(
            str(work).replace(f", batch {work.batch}", ""),
            f"{b:.1f} µs",
            f"{a:.1f} µs ({b / a:.2f}x)",
        )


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


def other_jobs():
    print_header("job; peer", "minilearn", "peer", "ratio")
    X, y = Work((8, 1), 1200, 1200, 1).data()
    a = best_times({"ours": partial(climb, pd.DataFrame(X), y)}, rounds=15)["ours"]
    b = best_times({"rows": partial(climb_by_rows, pd.DataFrame(X), y)}, rounds=1)["rows"]
    print_row("1,000 climbing steps; `iterrows`", f"{a:.3f} s", f"{b:.1f} s", f"{b / a:.0f}x")

    work = Work((20, 1), 1, 3200, 5)
    X, y = work.data()
    options = {"learning_rate": "constant", "eta0": RATES["SGD"], "max_iter": work.epochs}
    peer = SGDClassifier("log_loss", penalty=None, tol=None, **options)
    times = best_times({"ours": our_trainer(work, X, y), "theirs": partial(peer.fit, X, y)})
    a, b = (1e6 * t / work.steps for t in times.values())
    print_row("a step on one row; `SGDClassifier`", f"{a:.0f} µs", f"{b:.2f} µs", f"1/{a / b:.0f}")

    imports = "import minilearn", "import sklearn.linear_model"
    runs = {s: partial(subprocess.run, [sys.executable, "-c", s], check=True) for s in imports}
    a, b = best_times(runs).values()
    print_row("import; `sklearn.linear_model`", f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.1f}x")


if __name__ == "__main__":
    steps("SGD")
    steps("Adam")
    with_compilation()
    one_row()
    other_jobs()
