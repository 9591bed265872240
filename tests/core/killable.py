"""A fit that the checkpoint tests run, kill and resume: python -m ... OPTIMIZER PATH"""

import os
import sys

import minilearn as ml
from tests.helpers import logistic, network, noisy_rows

OPTIMIZERS = {
    "SGD": lambda: ml.SGD(lambda t: 0.3 / (1 + t / 100), momentum=0.9),
    "Adam": lambda: ml.Adam(0.02),
    "RandomPerturbation": lambda: ml.RandomPerturbation(rng=0),
    "LBFGS": ml.LBFGS,
    "Newton": ml.Newton,
    "Newton, sampled": ml.Newton,
}


def train(name, path, resume=False, extra=()):
    sampled, batched = "sampled" in name, name in ("SGD", "Adam", "RandomPerturbation")
    X, y = noisy_rows(60_000, 30) if sampled else noisy_rows(200, 4)
    callbacks = [ml.Checkpoint(path), ml.EarlyStopping(patience=50), ml.ParameterHistory(), *extra]
    model = logistic(30) if sampled else network(4)
    trainer = ml.Trainer(model, ml.BCELoss(), OPTIMIZERS[name](), callbacks, ["accuracy"], rng=0)
    trainer.fit(
        X,
        y,
        epochs=40,
        batch_size=32 if batched else None,
        validation=(X[:50], y[:50]),
        l2=1e-4,
        resume=path if resume and os.path.exists(path) else None,
    )
    return trainer


class Announce(ml.Callback):
    def on_fit_start(self, run):
        print(flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:], resume=True, extra=[Announce()])
