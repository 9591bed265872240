"""Time to the optimum of logistic regression, beside scikit-learn and glum.

python -m benchmarks.solvers [WORD]           # only the cases whose name holds WORD
python -m benchmarks.solvers --all [WORD]     # try every peer, and draw convergence.png

Trying every peer takes about 20 minutes. So by default, each case times only the peer that was the
fastest in that search.
"""

import sys
import time
import warnings
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

import minilearn as ml
from benchmarks.common import best_times, peak_memory, print_header, print_row

GAP = 1e-8


def dense(n, d, correlated=False, awkward=False, classes=2):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    if correlated:  # columns i and j correlate by 0.9 ** |i - j|
        X = X @ np.linalg.cholesky(0.9 ** np.abs(np.subtract.outer(range(d), range(d)))).T
    if classes > 2:
        z = X @ rng.normal(size=(d, classes)) * 1.5 / d**0.5
        return X, np.argmax(z + rng.gumbel(size=z.shape), axis=1)
    w = rng.normal(size=d)
    w *= 1.5 / np.std(X @ w)
    if awkward:  # a fifth of the columns are indicators, from 1 in 100 rows down to 5 rows
        X[:, : d // 5] = rng.random((n, d // 5)) < np.geomspace(0.01, 5 / n, d // 5)
        w[: d // 5] = rng.normal(size=d // 5)
    z = X @ w + rng.logistic(size=n)
    y = (z > np.quantile(z, 0.99 if awkward else 0.5)).astype(int)
    order = np.argsort(y, kind="stable") if awkward else slice(None)
    return X[order], y[order]


def sparse(n, d, entries):
    rng = np.random.default_rng(0)
    columns = rng.integers(d, size=n * entries, dtype=np.int32)
    starts = np.arange(0, n * entries + 1, entries, dtype=np.int32)
    X = scipy.sparse.csr_matrix((rng.normal(size=n * entries), columns, starts), shape=(n, d))
    X.sum_duplicates()
    z = X @ rng.normal(size=d) * 1.5 / entries**0.5
    return X, (z + rng.logistic(size=n) > 0).astype(int)


CASES = {
    f"{n:,} x {d}, {kind}": partial(dense, n, d, "correlated" in kind, "awkward" in kind)
    for kind in ("independent", "correlated", "awkward", "correlated and awkward")
    for n, d in ((1_000_000, 50), (200_000, 300))
} | {
    "200,000 x 50, five classes": partial(dense, 200_000, 50, classes=5),
    "1,200 x 8": partial(dense, 1200, 8),
    "sparse 200,000 x 50,000": partial(sparse, 200_000, 50_000, 50),
}
FASTEST_PEERS = {
    "1,000,000 x 50, independent": "scikit-learn lbfgs",
    "200,000 x 300, independent": "scikit-learn lbfgs",
    "1,000,000 x 50, correlated": "glum irls-ls",
    "200,000 x 300, correlated": "scikit-learn newton-cholesky",
    "1,000,000 x 50, awkward": "glum irls-ls",
    "200,000 x 300, awkward": "glum lbfgs",
    "1,000,000 x 50, correlated and awkward": "glum irls-ls",
    "200,000 x 300, correlated and awkward": "glum irls-ls",
    "200,000 x 50, five classes": "scikit-learn lbfgs",
    "1,200 x 8": "scikit-learn lbfgs",
    "sparse 200,000 x 50,000": "glum lbfgs",
}


def objective(X, y, weight, bias):
    """Mean log loss + |weight|² / 2n, in plain NumPy, the same for every contestant."""
    z = X @ weight + bias
    z = np.column_stack([np.zeros(len(y)), z]) if z.shape[1] == 1 else z
    return (np.sum(logsumexp(z, axis=1) - z[np.arange(len(y)), y]) + np.sum(weight**2) / 2) / len(y)


def ours(X, y, optimizer=ml.Newton, callbacks=()):
    k = y.max() + 1
    link, loss = (ml.Sigmoid(), ml.BCELoss()) if k == 2 else (ml.Softmax(), ml.CrossEntropyLoss())
    model = ml.Sequential(ml.Linear(X.shape[1], 1 if k == 2 else k, rng=0), link)
    ml.Trainer(model, loss, optimizer(), callbacks).fit(X, y, l2=1 / len(y))
    return tuple(model.parameters().values())


def scikit_learn(solver, X, y, tol):
    # liblinear penalises the intercept unless its column is scaled up
    fit = LogisticRegression(solver=solver, tol=tol, max_iter=100, intercept_scaling=10).fit(X, y)
    return fit.coef_.T, fit.intercept_


def least_objective(X, y, weight, bias):
    """The optimum according to scikit-learn, which sets out from these parameters to save time."""
    solver = "newton-cg" if scipy.sparse.issparse(X) else "newton-cholesky"
    fit = LogisticRegression(solver=solver, tol=1e-12, warm_start=True)
    fit.coef_, fit.intercept_ = weight.T.copy(), bias.copy()
    return objective(X, y, fit.fit(X, y).coef_.T, fit.intercept_)


def glum(solver, X, y, tol):
    from glum import GeneralizedLinearRegressor

    settings = {"family": "binomial", "alpha": 1 / len(y), "l1_ratio": 0, "max_iter": 100}
    fit = GeneralizedLinearRegressor(solver=solver, gradient_tol=tol, **settings).fit(X, y)
    return fit.coef_[:, None], fit.intercept_


def peers(X, y):
    is_sparse = scipy.sparse.issparse(X)
    solvers = (
        ("lbfgs", "newton-cg", "liblinear")
        if is_sparse
        else ("newton-cholesky", "lbfgs", "newton-cg")
    )
    found = {f"scikit-learn {s}": partial(scikit_learn, s, X, y) for s in solvers}
    if y.max() == 1:  # glum has no multinomial model
        solvers = ("lbfgs",) if is_sparse else ("lbfgs", "irls-ls")
        found |= {f"glum {s}": partial(glum, s, X, y) for s in solvers}
    return found


def loosest_settings(fits, gap_of):
    """Each peer at the loosest tolerance that reaches the gap, and its (time, gap) on the way.

    A peer is dropped once a run takes half again as long as one that got there.
    """
    reached, paths, fastest = {}, {}, np.inf
    for name, fit in fits.items():
        paths[name] = []
        tol, coarse = 1e-2, True
        while tol > 1e-12:
            start = time.perf_counter()
            result = fit(tol)
            seconds, gap = time.perf_counter() - start, gap_of(*result)
            paths[name].append((seconds, gap))
            if gap <= GAP:  # now loosen it again, in finer steps
                reached[name], fastest = (partial(fit, tol), seconds), min(fastest, seconds)
                tol, coarse = tol * 10 ** (1 / 3), False
            if (gap > GAP and not coarse) or seconds > max(1.5 * fastest, 0.5) or tol > 0.5:
                break
            tol /= 10 if coarse else 1
        paths[name].sort(key=lambda point: -point[1])
    fastest = min(seconds for _, seconds in reached.values())
    close = {name: fit for name, (fit, t) in reached.items() if t < max(1.5 * fastest, 0.1)}
    return close, paths


class Stopwatch(ml.Callback):
    def __init__(self):
        self.start, self.laps = time.perf_counter(), []

    def on_epoch_end(self, run):
        self.laps.append((time.perf_counter() - self.start, run.model.parameters().values()))


def compare(name, X, y, ax=None):
    """Print the row of one case. With axes, try every peer and draw its way to the optimum."""
    is_sparse = scipy.sparse.issparse(X)
    optimizer = ml.LBFGS if is_sparse else ml.Newton
    fit = partial(ours, X, y, optimizer)
    optimum = least_objective(X, y, *fit())

    def gap_of(weight, bias):
        return objective(X, y, weight, bias) / optimum - 1

    gap = gap_of(*fit())
    assert gap <= GAP, f"{name}: minilearn stopped at a gap of {gap}"
    fits = {peer: run for peer, run in peers(X, y).items() if ax or peer == FASTEST_PEERS[name]}
    contestants, paths = loosest_settings(fits, gap_of)
    read = partial(X.__matmul__, np.ones(X.shape[1]))
    times = best_times({"ours": fit, "read": read} | contestants, 3 if len(y) > 1e4 else 20)
    seconds, one_read = times.pop("ours"), times.pop("read")
    peer = min(times, key=times.get)
    passes = "" if is_sparse else f"{seconds / one_read:.0f}"
    memory = "" if is_sparse else f"{peak_memory(fit) / X.nbytes:.2f}"
    ratio = f"**{times[peer] / seconds:.1f}x**"
    fastest = f"{peer}, {times[peer]:.3g} s"
    print_row(name, f"{seconds:.3g} s", f"{abs(gap):.0e}", fastest, ratio, passes, memory)
    if ax is None:
        return

    ours(X, y, optimizer, [watch := Stopwatch()])
    paths = {"minilearn": [(t, gap_of(*parameters)) for t, parameters in watch.laps]} | paths
    order = ["minilearn", "lbfgs", "newton-cg", "newton-cholesky", "liblinear"]
    order += ["glum lbfgs", "glum irls-ls"]
    for label, path in paths.items():
        colour = order.index(label.removeprefix("scikit-learn "))
        ax.loglog(*np.maximum(path, 1e-16).T, ".-", label=label, color=f"C{colour}")
    ax.axhline(GAP, color="0.6", linestyle=":")
    ax.set(xlabel="seconds", ylabel="relative gap")
    ax.set_title(name, fontsize="medium")
    ax.tick_params(which="minor", labelbottom=False)


def growth():
    data = {n: dense(n, 50) for n in (200_000, 2_000_000)}
    small, large = best_times({n: partial(ours, *rows) for n, rows in data.items()}).values()
    print(f"\n200,000 x 50: {small:.3g} s. Ten times the rows: {large / small:.1f} times as long.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tries_all, word = "--all" in sys.argv, " ".join(w for w in sys.argv[1:] if w != "--all")
    figure = plt.figure(figsize=(14, 9), layout="constrained")
    print_header("case", "minilearn", "gap", "fastest peer", "ratio", "in `X @ w`", "memory / `X`")
    for i, name in enumerate(name for name in CASES if word in name):
        compare(name, *CASES[name](), figure.add_subplot(3, 4, i + 1) if tries_all else None)
    if not word:
        growth()
    if tries_all:
        lines = {line.get_label(): line for ax in figure.axes for line in ax.lines[:-1]}
        figure.legend(lines.values(), lines, loc="lower right", bbox_to_anchor=(0.95, 0.08))
        figure.savefig("convergence.png", dpi=80)
