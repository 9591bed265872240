"""The same fit on a Dask cluster: here two local workers, reading Parquet files."""

import tempfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.distributed import Client, LocalCluster

import minilearn as ml


def write_parts(folder, parts=4, rows=10_000):
    rng = np.random.default_rng(0)
    for i in range(parts):
        part = pd.DataFrame({"age": rng.normal(40, 10, rows), "plan": rng.choice(["a", "b"], rows)})
        log_odds = 0.05 * (part["age"] - 40) + (part["plan"] == "b")
        part["left"] = log_odds + rng.logistic(size=rows) > 0
        part.to_parquet(f"{folder}/part{i}.parquet")


if __name__ == "__main__":
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster),
    ):
        write_parts(folder)
        table = dd.read_parquet(folder)
        X, y = table.drop(columns="left"), table["left"]
        classifier = ml.LogisticClassifier().fit(X, y)
        print(classifier.summary())
        probabilities = classifier.predict_proba(X)  # lazy
        print(f"Mean probability {probabilities[:, 1].mean().compute():.3f}")
        print(f"Training accuracy {classifier.score(X, y):.3f}")
