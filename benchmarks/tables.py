"""`LogisticClassifier` at its defaults, beside scikit-learn at its fastest.

MINILEARN_DATA=folder python -m benchmarks.tables [real | generated]
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import minilearn as ml
from benchmarks.common import best_times, peak_resident, print_header, print_row
from benchmarks.public_tables import HELD_OUT, SMALL, TINY, read, scaled_logistic
from benchmarks.solvers import dense

SOLVERS = ("lbfgs", "newton-cholesky", "newton-cg")


def mixed_frame(n):
    """Ten numbers, two of them with gaps; two booleans; eight texts, with 3 to 24 levels."""
    rng = np.random.default_rng(0)
    columns = {f"number{i}": rng.normal(i, 10.0 ** (i % 4), n) for i in range(10)}
    columns |= {f"flag{i}": rng.random(n) < 0.3 for i in range(2)}
    z = sum(x / x.std() * rng.normal() for x in columns.values()) / 3
    for i in range(8):
        codes = rng.integers(3 * i + 3, size=n)
        columns[f"text{i}"] = np.array([f"level {k}" for k in range(24)], object)[codes]
        z += rng.normal(0, 0.3, 24)[codes]
    for i in range(2):
        columns[f"number{i}"][rng.random(n) < 0.05] = np.nan
    return pd.DataFrame(columns), z - z.mean() + rng.logistic(size=n) > 0


def pipeline(X, solver, sparse):
    texts = [name for name in X if name.startswith("text")]
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=sparse)
    parts = [("numbers", numbers, X.columns.difference(texts)), ("levels", levels, texts)]
    columns = ColumnTransformer(parts, sparse_threshold=float(sparse))
    return make_pipeline(columns, LogisticRegression(solver=solver))


def report(job, ours, peers, unit="s", scale=1):
    best = min(peers, key=peers.get)
    figures = f"{ours * scale:.3g} {unit}", f"{peers[best] * scale:.3g} {unit} ({best})"
    print_row(job, *figures, f"**{peers[best] / ours:.1f}x**")


def arrays(correlated):
    X, y = dense(1_000_000, 50, correlated)
    fits = {s: partial(LogisticRegression(solver=s).fit, X, y) for s in SOLVERS}
    times = best_times({"ours": lambda: ml.LogisticClassifier().fit(X, y).summary()} | fits, 4)
    kind = "correlated" if correlated else "independent"
    report(f"1,000,000 x 50, {kind}: fit and `summary()`", times.pop("ours"), times)


def frames():
    X, y = mixed_frame(1_000_000)
    models = {"ours": ml.LogisticClassifier()} | {
        f"{solver}, {'sparse' if sparse else 'dense'}": pipeline(X, solver, sparse)
        for solver in SOLVERS[:2]
        for sparse in (True, False)
    }
    fits = {name: partial(model.fit, X, y) for name, model in models.items()}
    times = best_times(fits, 2)
    report("1,000,000 x 20 mixed: fit", times.pop("ours"), times)
    peaks = {name: peak_resident(fit) for name, fit in fits.items()}
    report("the same: peak memory", peaks.pop("ours"), peaks, "MB", 1e-6)
    rows = [X.iloc[[i]] for i in range(200)]
    times = best_times({n: lambda m=m: [*map(m.predict_proba, rows)] for n, m in models.items()})
    report("the same: predict one row", times.pop("ours"), times, "ms", 1000 / len(rows))
    X["text0"] = np.char.add("id ", (np.arange(len(X)) % 100_000).astype(str))
    peaks = {"lbfgs, sparse": peak_resident(fits["lbfgs, sparse"])}
    report(
        "with 100,000 distinct texts: peak memory", peak_resident(fits["ours"]), peaks, "MB", 1e-6
    )


def texts_of_many_levels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(90, size=(100_000, 20))).add_prefix("text").map("L{}".format)
    return X, (X["text0"] > "L4") + rng.logistic(size=len(X)) > 0


def many_levels():
    X, y = texts_of_many_levels()
    models = {"ours": ml.LogisticClassifier()} | {s: pipeline(X, s, True) for s in SOLVERS[:2]}
    times = best_times({name: partial(model.fit, X, y) for name, model in models.items()}, 2)
    report("100,000 x 20 texts of 90 levels: fit", times.pop("ours"), times)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def real_tables():
    """Our fit takes each table as it was read. The untuned pipeline gets a cleaned one."""
    print_header("table", "rows x columns", "`fit`", "untuned pipeline", "ratio", "`summary()`")
    tables = [(name, *read(name, max_rows=50_000)) for name in TINY | SMALL | HELD_OUT]
    ratios = []
    for name, X, y in sorted(tables, key=lambda table: len(table[1])):
        ours, (peer, cleaned) = ml.LogisticClassifier(), scaled_logistic(X)
        rounds = range(7 if len(X) < 10_000 else 3)
        times = [(seconds(ours.fit, X, y), seconds(peer.fit, cleaned, y)) for _ in rounds]
        fit, peer_fit = np.min(times, axis=0)
        summary = min(seconds(ours.fit(X, y).summary) for _ in range(2))
        ratios.append(peer_fit / fit)
        fit, peer_fit, summary = (f"{1000 * t:.1f} ms" for t in (fit, peer_fit, summary))
        print_row(name, f"{len(X):,} x {X.shape[1]}", fit, peer_fit, f"{ratios[-1]:.2f}x", summary)
    print_row("**geometric mean**", "", "", "", f"**{np.exp(np.mean(np.log(ratios))):.2f}x**", "")


def generated_tables():
    print_header("job", "minilearn", "scikit-learn at its best", "ratio")
    arrays(correlated=False)
    arrays(correlated=True)
    frames()
    many_levels()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ("real", "generated"):
        {"real": real_tables, "generated": generated_tables}[part]()
