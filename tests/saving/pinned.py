"""The fits behind the files in format1/ and format2/, and the numbers that are recorded of them.

Those were written by versions 0.1.0 and 0.2.0, and must never be written again by a later one.
"""

import numpy as np
import pandas as pd

import minilearn as ml

OPTIMIZERS = {
    "SGD": lambda: ml.SGD(lambda t: 0.3 / (1 + t / 10), momentum=0.9, nesterov=True),
    "Adam": lambda: ml.Adam(0.05),
    "RandomPerturbation": lambda: ml.RandomPerturbation(rng=0),
    "LBFGS": ml.LBFGS,
    "Newton": ml.Newton,
}
SUMMARY = ["coef", "std_err", "z", "p_value", "ci_low", "ci_high", "odds_ratio"]
CLASSIFIERS = {
    "curves": (2, {"curves": True}),
    "three-classes": (3, {}),
    "three-classes-curves": (3, {"curves": True, "l2": 0.01}),
    "likelihood": (2, {"l2": 0}),
    "standardised": (2, {"optimizer": ml.LBFGS(), "max_levels": 3}),
}


def table(n, seed, classes):
    """Numbers with gaps and an outlier, dates, durations, pooled levels and useless columns."""
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D")
    X = pd.DataFrame(
        {
            "age": rng.normal(40, 10, n).round(1),
            "income": np.where(rng.random(n) < 0.15, np.nan, rng.lognormal(10, 0.5, n).round()),
            "dose": rng.normal(5, 1, n).round(2),
            "job": rng.choice(["clerk", "nurse", "pilot", "cook", None], n),
            "town": [f"t{k}" for k in rng.geometric(0.3, n)],
            "member": rng.random(n) < 0.4,
            "joined": days.strftime("%Y-%m-%d"),
            "waited": [f"{k} days 06:00:00" for k in rng.integers(30, size=n)],
            "name": [f"n{seed}-{k}" for k in range(n)],
            "same": 7,
        }
    )
    signal = np.sin(X["age"] / 6) + (X["job"] == "nurse") - X["member"] + (X["dose"] - 5) / 2
    z = np.outer(signal, np.arange(classes)) + rng.gumbel(size=(n, classes))
    X.loc[3, "dose"] = 9999.0
    return X, np.array(["a", "b", "c"])[z.argmax(axis=1)]


def new_rows():
    """With an unseen level, other spellings, a gap that training lacked, and far numbers."""
    X = table(12, 1, 2)[0]
    X.loc[0, ["job", "town"]] = "poet", "nowhere"
    X.loc[1, ["job", "town"]] = " Nurse ", "t12"
    X.loc[2, "age"], X.loc[3, "dose"], X.loc[4, "age"], X.loc[5, "age"] = np.nan, 12.0, 95.0, -5.0
    return X


def numbers_of(classifier):
    X = new_rows()
    used = [name for name in X if name not in ("name", "same")]
    return {
        "probabilities": classifier.predict_proba(X),
        "encoded": classifier.encoder_.transform(X),
        "explained": classifier.explain(X).to_numpy(),
        "summary": classifier.summary()[SUMMARY].to_numpy(),
        "coef": classifier.coef_,
        "intercept": classifier.intercept_,
        "l2": np.array([classifier.l2_]),
        "importances": classifier.importances_,
        "losses": classifier.history_["loss"],
    } | {
        f"effect of {name}": classifier.effect(name)[["effect", "ci_low", "ci_high"]].to_numpy()
        for name in used
    }


def words_of(classifier):
    return {
        "terms": classifier.summary().index.get_level_values("term").tolist(),
        "features": classifier.encoder_.get_feature_names_out().tolist(),
        "columns": classifier.columns_.to_numpy().tolist(),
        "classes": classifier.classes_.tolist(),
    }


def train(name, epochs, callbacks=(), resume=None):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(64, 3))
    y = X[:, 0] - X[:, 1] + rng.logistic(size=64) > 0
    is_exact = name in ("LBFGS", "Newton")
    hidden = [] if is_exact else [ml.Linear(3, 3, rng=0).freeze("bias"), ml.Tanh()]
    model = ml.Sequential(*hidden, ml.Linear(3, 1, rng=1), ml.Sigmoid())
    callbacks = [ml.EarlyStopping("loss", patience=50), ml.ParameterHistory(), *callbacks]
    trainer = ml.Trainer(model, ml.BCELoss(), OPTIMIZERS[name](), callbacks, ["accuracy"], rng=0)
    trainer.fit(X, y, epochs, None if is_exact else 16, (X[:9], y[:9]), l2=0.01, resume=resume)
    return trainer


FORMAT2_CLASSIFIERS = {
    "pairs": (2, {"curves": True, "interactions": [("age", "job")], "monotone": {"dose": 1}}),
    "products": (3, {"interactions": [("age", "job")], "reference": {"job": "cook"}}),
    "lasso": (2, {"l1": 0.01, "positive": "a", "threshold": 0.3}),
}


def spelled(X):
    """With an amount and a date as text, a code of -999 and a random effect."""
    rows = np.arange(len(X))
    return X.assign(
        income=X["income"].map("${:,.2f}".format, na_action="ignore"),
        joined=pd.to_datetime(X["joined"]).dt.strftime("%d %b %Y"),
        dose=X["dose"].mask(rows % 11 == 0, -999),
        shop=[f"shop {k % 25}" for k in rows],
    )


def format2_numbers_of(classifier):
    X = spelled(new_rows())
    return {
        "probabilities": classifier.predict_proba(X),
        "predicted": (classifier.predict(X) == "a") * 1.0,
        "explained": classifier.explain(X).to_numpy(),
        "summary": classifier.summary()[[*SUMMARY, "model_coef"]].to_numpy(),
        "tests": classifier.summary(by="column")[["chi2", "df", "p_value"]].to_numpy(),
        "effect": classifier.effect("age")[["effect", "ci_low", "ci_high"]].to_numpy(),
        "importances": classifier.importances_,
    }


def train_with_dropout(epochs, callbacks=(), resume=None):
    X = np.random.default_rng(0).integers(5, size=64)
    layers = ml.Embedding(5, 3, rng=0), ml.LayerNorm(3), ml.Dropout(0.2, rng=0)
    model = ml.Sequential(*layers, ml.Linear(3, 1, rng=0))
    trainer = ml.Trainer(model, ml.BCEWithLogitsLoss(), ml.AdamW(0.05), callbacks, rng=0)
    trainer.fit(X, X % 2, epochs, 16, resume=resume)
    return trainer
