"""`model.astype("float32")`, through training, saving and resuming."""

import numpy as np
import pytest

import minilearn as ml
from tests.helpers import flat, logistic, newton_by_hand, noisy_rows

X, y = noisy_rows(64, 3, classes=3)


def trainer_of(dtype, callbacks=()):
    hidden = ml.Linear(3, 8, rng=0), ml.LayerNorm(8), ml.ReLU(), ml.Dropout(0.1, rng=0)
    model = ml.Sequential(ml.Standardize(X), *hidden, ml.Linear(8, 3, rng=1), ml.Softmax())
    loss = ml.CrossEntropyLoss([1, 2, 3], label_smoothing=0.1)
    return ml.Trainer(model.astype(dtype), loss, ml.AdamW(0.01, max_norm=1), callbacks, rng=0)


def test_all_stays_float32_and_close_to_float64():
    single, double = trainer_of("float32"), trainer_of("float64")
    for trainer in single, double:
        trainer.fit(X, y, epochs=15, batch_size=16, l2=0.01)
    assert flat(single.model) == pytest.approx(flat(double.model), abs=1e-4)
    gradient = ml.value_and_gradient(lambda m: single.loss(m(X), y), single.model)[1]
    state = single.optimizer.get_state()["state"]["1.weight"]
    arrays = [flat(single.model), single.model(X), *gradient.values(), state["square"]]
    assert {array.dtype.name for array in arrays} == {"float32"}


def test_saving_and_resuming(tmp_path):
    (whole := trainer_of("float32")).fit(X, y, epochs=20, batch_size=16)
    trainer_of("float32", [ml.Checkpoint(path := tmp_path / "run")]).fit(X, y, 12, batch_size=16)
    with pytest.raises(ValueError, match="float32 in the file, float64 here"):
        trainer_of("float64").fit(X, y, 20, batch_size=16, resume=path)
    (resumed := trainer_of("float32")).fit(X, y, 20, batch_size=16, resume=path)
    assert flat(resumed.model).tobytes() == flat(whole.model).tobytes()
    ml.save(whole.model, path)
    assert ml.load(path)(X).tobytes() == whole.model(X).tobytes()
    assert flat(ml.load(path, into=trainer_of("float64").model)).dtype == np.float64


@pytest.mark.parametrize("optimizer", [ml.Newton, ml.LBFGS])
def test_second_order_solvers_work_in_float64(optimizer):
    model = logistic(3).astype("float32")
    history = ml.Trainer(model, ml.BCELoss(), optimizer()).fit(X, y == 0, l2=0.01)
    assert history.stop_reason == "converged" and flat(model).dtype == np.float32
    assert flat(model) == pytest.approx(newton_by_hand(X, y == 0, 0.01), abs=2e-7)


def test_gradients_are_checked_in_float64():
    model = trainer_of("float32").model
    ml.assert_gradients(ml.Objective(model, ml.CrossEntropyLoss(), X, y))
    assert flat(model).dtype == np.float32


def test_no_other_type_is_taken():
    with pytest.raises(ValueError, match="float32"):
        logistic(3).astype("float16")
