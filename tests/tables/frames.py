import numpy as np
import pandas as pd


def mixed(n=300, seed=0, classes=2):
    """A table with a column of each kind, and labels that depend on them."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.normal(40, 10, n).round(1),
            "income": np.where(rng.random(n) < 0.15, np.nan, rng.lognormal(10, 0.5, n).round(2)),
            "job": rng.choice(["clerk", "nurse", "pilot", None], n, p=[0.45, 0.3, 0.15, 0.1]),
            "member": rng.random(n) < 0.4,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
        }
    )
    signal = 0.08 * (X["age"] - 40) + (X["job"] == "nurse") - X["member"]
    z = np.outer(signal, np.arange(classes)) + rng.gumbel(size=(n, classes))
    return X, pd.Series(np.array(["a", "b", "c"])[z.argmax(axis=1)])
