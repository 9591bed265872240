import copy
import pickle

import numpy as np
import pytest

import minilearn as ml
from tests.helpers import BASE_X, BASE_Y, Net, flat, logistic, noisy_rows

OPTIMIZERS = [
    ml.SGD(0.1, 0.9),
    ml.Adam(0.05),
    ml.RandomPerturbation(rng=0),
    ml.LBFGS(),
    ml.Newton(),
]


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [  # the weight and the bias after the same 20 steps in PyTorch 2.13, in float64
        (ml.SGD(0.1), [0.2506071754621507, -0.5000668458508393]),
        (ml.SGD(0.1, momentum=0.9), [0.5208711350690274, -1.29808758631566]),
        (ml.SGD(0.1, 0.9, nesterov=True), [0.42861071685539115, -1.3198720203362637]),
        (ml.SGD(lambda t: 0.1 / (1 + t), 0.9), [0.2102874784058163, -0.45150523651195773]),
        (ml.Adam(0.1), [0.41832218013704653, -1.4271789941179427]),
    ],
)
def test_updates_match_pytorch(optimizer, expected):
    model = logistic(1, weight=0.5, bias=-0.25)
    ml.Trainer(model, ml.BCELoss(), optimizer).fit(BASE_X, BASE_Y, epochs=20)
    assert flat(model) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_every_optimizer_trains_and_can_be_copied_midway(optimizer, clone):
    X, y = noisy_rows(500, 2)
    first = ml.Trainer(Net(hidden=2), ml.BCELoss(), copy.deepcopy(optimizer))
    start = first.fit(X, y, epochs=2, l2=0.01)["loss"][0]
    second = clone(first)
    assert X[0].tobytes() not in pickle.dumps(first)
    for trainer in (first, second):
        assert trainer.fit(X, y, epochs=30, l2=0.01)["loss"][-1] < start
    assert np.array_equal(flat(first.model), flat(second.model))


def test_gradients_of_accuracy_point_to_hill_climbing():
    with pytest.raises(TypeError, match="RandomPerturbation"):
        ml.Trainer(logistic(1), ml.ZeroOneLoss(), ml.SGD(0.1)).fit(BASE_X, BASE_Y)


def test_a_fixed_scale_is_the_classic_rule():
    X, y = noisy_rows()
    model, rng = logistic(3), np.random.default_rng(5)
    best = flat(model)
    ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(0.3, rng=5)).fit(X, y, epochs=200)
    for _ in range(200):
        tried = best + rng.normal(0, 0.3, 4)
        if np.sum((X @ tried[:3] + tried[3] > 0) == y) > np.sum((X @ best[:3] + best[3] > 0) == y):
            best = tried
    assert np.array_equal(flat(model), best)


def test_hill_climbing_compares_within_one_batch():
    objective = ml.Objective(logistic(3), ml.BCELoss(), *noisy_rows(400))
    optimizer, kept = ml.RandomPerturbation(0.1, rng=0), 0
    for batch in objective.batches(4, rng=0):
        before = batch.value()
        after = optimizer.step(batch)
        assert after == batch.value() == min(before, batch.value_at(optimizer.tried[0]))
        kept += after < before
    assert kept > 30


@pytest.mark.parametrize(
    "make",
    [
        lambda: ml.SGD(-1),
        lambda: ml.SGD(0.1, 1),
        lambda: ml.SGD(0.1, nesterov=True),
        lambda: ml.Adam("1"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="lr|momentum"):
        make()


class RMSprop(ml.GradientOptimizer):
    def update(self, value, gradient, state, lr):
        square = 0.99 * state.get("square", 0.0) + 0.01 * gradient**2
        state = {"square": square, "step": state.get("step", 0) + 10}
        return value - lr * gradient / (np.sqrt(square) + 1e-8), state


def test_a_gradient_optimizer_of_ones_own_resumes_and_starts_afresh_on_a_new_model(tmp_path):
    def fit(optimizer, epochs, **options):
        callbacks = [ml.Checkpoint(tmp_path / "run")]
        trainer = ml.Trainer(logistic(3), ml.BCELoss(), optimizer, callbacks, rng=0)
        trainer.fit(*noisy_rows(), epochs, 50, **options)
        return flat(trainer.model).tolist(), optimizer.get_state()["state"]["0.bias"][".step"]

    def make():
        return RMSprop(lambda t: 0.1 / (1 + t), max_norm=0.1)

    whole = fit(used := make(), 6)
    fit(used, 3)
    assert fit(make(), 6, resume=tmp_path / "run") == whole == fit(used, 6)
    assert whole[1] == 240


def test_an_update_that_returns_no_state_is_named():
    class Forgetful(ml.GradientOptimizer):
        def update(self, value, gradient, state, lr):
            return value - lr * gradient

    with pytest.raises(TypeError, match=r"\(value, state\)"):
        Forgetful(0.1).apply(logistic(1), {"0.bias": [1.0]})


def test_adamw_spares_a_parameter_without_a_penalty():
    model = logistic(2, weight=1.0, bias=1.0)
    model[0].weight.penalty = np.array([[0], [1]])
    ml.AdamW(0.1, weight_decay=1).apply(model, {"0.weight": np.zeros((2, 1)), "0.bias": [0]})
    assert flat(model) == pytest.approx([1, 0.9, 0.9])


def test_a_step_from_a_mixin_is_a_training_step():
    seen = set()

    class Spy(ml.Linear):
        def forward(self, x):
            seen.add(self.training)
            return super().forward(x)

    class Mixin:
        def step(self, objective):
            seen.clear()
            objective.value_at(objective.vector())
            loss = objective.slope_at(objective.vector())[0]
            assert seen == {True}
            return loss

    optimizer = type("Mixed", (Mixin, ml.Optimizer), {})()
    assert len(ml.Trainer(Spy(1), ml.MSELoss(), optimizer).fit(BASE_X, BASE_Y, epochs=2)) == 2


@pytest.mark.parametrize("kind", [ml.SGD, ml.Adam, RMSprop])
def test_pytorchs_way_to_make_an_optimizer_is_named(kind):
    with pytest.raises(TypeError, match="takes no parameters"):
        kind(logistic(1).parameters(), lr=0.1)
