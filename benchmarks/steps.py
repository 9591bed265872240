"""The cost of one training step, of hill climbing, and of the import."""

import subprocess
import sys
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch

import minilearn as ml
from benchmarks.common import best_times, print_header, print_row

ROWS, BATCH, EPOCHS = 3200, 32, 20
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 20))
y = (X[:, 0] + rng.normal(size=ROWS) > 0).astype(float)


def ours(hidden):
    layers = [ml.Linear(20, hidden), ml.ReLU()] if hidden else []
    model = ml.Sequential(*layers, ml.Linear(hidden or 20, 1), ml.Sigmoid())
    trainer = ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1))
    return lambda: trainer.fit(X, y, epochs=EPOCHS, batch_size=BATCH)


def pytorch(hidden):
    """float32, one thread, batches sliced from a shuffled tensor, no DataLoader, no logging."""
    torch.set_num_threads(1)
    layers = [torch.nn.Linear(20, hidden), torch.nn.ReLU()] if hidden else []
    last = torch.nn.Linear(hidden or 20, 1)
    model = torch.nn.Sequential(*layers, last) if hidden else last
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, labels = torch.tensor(X).float(), torch.tensor(y).float()[:, None]

    def run():
        for _ in range(EPOCHS):
            order = torch.randperm(ROWS)
            for xb, yb in zip(inputs[order].split(BATCH), labels[order].split(BATCH)):
                optimizer.zero_grad()
                torch.nn.functional.binary_cross_entropy_with_logits(model(xb), yb).backward()
                optimizer.step()

    return run


def jitted(hidden):
    sizes = [20, hidden, 1] if hidden else [20, 1]
    start = [(0.1 * rng.normal(size=s), np.zeros(s[1])) for s in pairwise(sizes)]
    inputs, labels = X.astype(np.float32), y.astype(np.float32)[:, None]

    def loss(layers, x, t):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        z = x @ layers[-1][0] + layers[-1][1]
        return jnp.mean(jnp.logaddexp(0, z) - t * z)

    @jax.jit
    def step(layers, x, t):
        return jax.tree.map(lambda p, g: p - 0.1 * g, layers, jax.grad(loss)(layers, x, t))

    def run():
        layers = start
        for _ in range(EPOCHS):
            for rows in rng.permutation(ROWS).reshape(-1, BATCH):
                layers = step(layers, inputs[rows], labels[rows])
        jax.block_until_ready(layers)

    return run


def climb_ours(frame, labels):
    model = ml.Sequential(ml.Linear(8, 1, rng=0), ml.Sigmoid())
    trainer = ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(0.01, rng=0))
    trainer.fit(frame, labels, epochs=1000)


def climb_by_rows(frame, labels):
    best, best_score = np.zeros(9), 0
    for _ in range(1000):
        tried = best + 0.01 * rng.normal(size=9)
        score = sum(
            (row.to_numpy() @ tried[:8] + tried[8] > 0) == labels[i] for i, row in frame.iterrows()
        )
        if score > best_score:
            best, best_score = tried, score


def start_python(statement):
    subprocess.run([sys.executable, "-c", statement], check=True)


if __name__ == "__main__":
    print_header("step at batch 32", "minilearn", "PyTorch eager", "JAX jit")
    for name, hidden in (("20-1", 0), ("20-64-1", 64)):
        times = best_times({f.__name__: f(hidden) for f in (ours, pytorch, jitted)}, rounds=9)
        us = [1e6 * t * BATCH / (ROWS * EPOCHS) for t in times.values()]
        print_row(name, f"{us[0]:.0f} µs", *(f"{t:.0f} µs ({t / us[0]:.2f}x)" for t in us[1:]))

    print_header("job", "minilearn", "peer", "ratio")
    data = pd.DataFrame(X[:1200, :8]), y[:1200]
    a = best_times({"ours": partial(climb_ours, *data)})["ours"]
    b = best_times({"rows": partial(climb_by_rows, *data)}, rounds=1)["rows"]
    print_row("1,000 climbing steps; `iterrows`", f"{a:.3f} s", f"{b:.1f} s", f"{b / a:.0f}x")
    imports = ("import minilearn", "import sklearn.linear_model")
    a, b = best_times({s: partial(start_python, s) for s in imports}).values()
    print_row("import; `sklearn.linear_model`", f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.1f}x")
