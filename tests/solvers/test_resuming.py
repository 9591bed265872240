"""A checkpoint of `Newton` or `LBFGS` goes on to the same bits, on every path."""

import copy
import pickle

import numpy as np
import pytest

import minilearn as ml
from minilearn.solvers import Plan
from tests.helpers import flat, logistic, noisy_rows
from tests.solvers.test_minimize import PLANS

X, y = noisy_rows(600, 6)
X[:, 1] += 3 * X[:, 0]
pytestmark = pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])


@pytest.mark.parametrize("penalty", [{"l2": 1e-3}, {"l1": 0.02}], ids=str)
@pytest.mark.parametrize("plan", [name for name in PLANS if "L-BFGS" not in name])
def test_a_fit_resumed_after_every_step_ends_like_an_unbroken_one(
    optimizer, plan, penalty, tmp_path
):
    def fit(epochs, callbacks=(), resume=None):
        trainer = ml.Trainer(logistic(6), ml.BCELoss(), optimizer(), callbacks)
        trainer.fit(X, y, epochs, resume=resume, **penalty)
        return trainer

    path = tmp_path / "run"
    with Plan.override(**PLANS[plan]):
        unbroken = fit(100)
        for epochs in range(1, len(unbroken.history) + 1):
            resumed = fit(epochs, [ml.Checkpoint(path)], path if epochs > 1 else None)
    assert resumed.history.stop_reason == unbroken.history.stop_reason == "converged"
    assert flat(resumed.model).tobytes() == flat(unbroken.model).tobytes()


def test_a_copy_in_mid_fit_holds_no_rows_and_takes_the_same_step(optimizer):
    objective, original = ml.Objective(logistic(6), ml.BCELoss(), X, y), optimizer()
    original.step(objective)
    assert len(pickled := pickle.dumps(original)) < X.nbytes / 4
    twin = copy.deepcopy(objective)
    assert pickle.loads(pickled).step(twin) == original.step(objective)
    assert np.array_equal(twin.vector(), objective.vector())


def test_a_subclass_can_be_checkpointed(optimizer, tmp_path):
    class Counting(optimizer):
        count = 0

        def step(self, objective):
            self.count += 1
            return super().step(objective)

    for epochs, resume in [(1, None), (2, tmp_path / "run")]:
        trainer = ml.Trainer(
            logistic(6), ml.BCELoss(), Counting(), [ml.Checkpoint(tmp_path / "run")]
        )
        trainer.fit(X, y, epochs, resume=resume)
    assert trainer.optimizer.count == 2
