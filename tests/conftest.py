import os
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

TABLES = {
    "customer_purchase_data": ("PurchaseStatus", {}),
    "telco_churn": ("Churn", {}),
    "online_shoppers_intention": ("Revenue", {"sep": ";"}),
    "bank-additional": ("y", {}),
    "adult-test": (14, {"header": None}),
    "ckd": ("classification", {}),
}


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("MINILEARN_DATA"):
        pytest.skip("MINILEARN_DATA does not name the folder of public tables")
    return Path(os.environ["MINILEARN_DATA"])


@pytest.fixture(scope="session")
def table(data_folder):
    """Reads a public table as (X, y), with no cleaning."""

    def read(name):
        target, options = TABLES[name]
        frame = pd.read_csv(data_folder / f"{name}.csv", **options)
        return frame.drop(columns=target), frame[target]

    return read
