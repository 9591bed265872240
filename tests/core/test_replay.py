"""A replayed step gives the bits of a traced one."""

import copy
import pickle
from contextlib import contextmanager
from unittest import mock

import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minilearn as ml
from minilearn.nn import replay
from tests.helpers import Hook, flat, logistic, network, noisy_rows

X, y = noisy_rows(40, 3)


@contextmanager
def recording_after(passes):
    """Yields a list that grows by one with each call of a recording."""
    calls, original = [], replay.Recording.__call__

    def counted(recording, inputs):
        calls.append(None)
        return original(recording, inputs)

    with (
        mock.patch.object(replay, "TRACED_PASSES", passes),
        mock.patch.object(replay.Recording, "__call__", counted),
    ):
        yield calls


def replays_in(trainer, X=X, y=y, **options):
    """How often a fit is replayed. It must end as that of a twin that is always traced."""
    outcomes = []
    for own, passes in (copy.deepcopy(trainer), None), (trainer, 1):
        with recording_after(passes) as calls:
            try:
                error = None
                own.fit(X, y, **{"epochs": 4, "batch_size": 16} | options)
            except ValueError as raised:
                error = str(raised)
        outcomes.append((flat(own.model).tobytes(), repr(own.history.rows), error))
    assert outcomes[0] == outcomes[1]
    return len(calls)


class Residual(ml.Module):
    """It uses its input and its parameter twice, indexes, and asks for the mode."""

    static_graph = True

    def __init__(self, width):
        self.gain, self.shift = ml.Parameter(np.full(width, 0.5)), np.zeros(width)

    def forward(self, x):
        h = x + anp.sin(x[:, ::-1] * self.gain.value) * self.gain.value + np.exp(self.shift)
        return h / 2 if self.training else h


HIDDEN = {
    "linear": lambda rng: ml.Linear(3, 3, bool(rng.integers(2)), rng),
    "tanh": lambda rng: ml.Tanh(),
    "relu": lambda rng: ml.ReLU(),
    "sigmoid": lambda rng: ml.Sigmoid(),
    "softmax": lambda rng: ml.Softmax(),
    "norm": lambda rng: ml.LayerNorm(3),
    "standardize": lambda rng: ml.Standardize(rng.normal(size=(5, 3))),
    "dropout": lambda rng: ml.Dropout(0.3, int(rng.integers(9))),
    "declared": lambda rng: Residual(3),
}
ENDS = [
    (1, [ml.Sigmoid], ml.BCELoss),
    (1, [], ml.BCEWithLogitsLoss),
    (3, [ml.Softmax], ml.CrossEntropyLoss),
    (1, [], ml.MSELoss),
    (1, [ml.Sigmoid], ml.MSELoss),
]
OPTIMIZERS = [
    lambda: ml.SGD(0.1, 0.9),
    lambda: ml.AdamW(0.05, max_norm=1),
    lambda: ml.RandomPerturbation(rng=0),
]


@pytest.mark.filterwarnings("ignore:.*no weight at exactly 0")
@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from(list(HIDDEN)), max_size=4),
    st.sampled_from(ENDS),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from([None, 1, 5, 6]),
    st.fixed_dictionaries({"l2": st.sampled_from([0, 0.1]), "l1": st.sampled_from([0, 0.01])}),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_random_models(seed, hidden, end, optimizer, batch_size, penalties, switches):
    rng, (outputs, last, loss) = np.random.default_rng(seed), end
    is_embedded, is_weighted, is_frozen = switches
    X, y = noisy_rows(12, 3, seed, max(2, outputs))
    layers = [HIDDEN[name](rng) for name in hidden]
    if is_embedded:
        X, layers = rng.integers(4, size=(12, 1)), [ml.Embedding(4, 3, rng), *layers]
    if is_frozen and layers:
        layers[0].freeze()
    model = ml.Sequential(*layers, ml.Linear(3, outputs, rng=rng), *(kind() for kind in last))
    weights = rng.integers(3, size=12) + (np.arange(12) == 0) if is_weighted else None
    trainer = ml.Trainer(model, loss(), optimizer(), rng=seed)
    options = {"batch_size": batch_size, "sample_weight": weights, "validation": (X[:7], y[:7])}
    assert replays_in(trainer, X, y, **options, **penalties) >= 6


def change_in_place(array):
    array *= 1.5


CHANGES = {
    "freezing": lambda run: run.model.unfreeze().freeze("13"[run.epoch % 2]),
    "a new layer": lambda run: setattr(
        run.model, "layers", (*run.model.layers[:3], ml.Linear(3, 1, rng=run.epoch), ml.Sigmoid())
    ),
    "a new parameter": lambda run: setattr(run.model[3], "bias", ml.Parameter([run.epoch])),
    "a frozen value": lambda run: run.model.set_parameters({"1.gain": [run.epoch] * 3}),
    "a frozen value in place": lambda run: change_in_place(run.model[1].gain.value),
    "a buffer in place": lambda run: run.model[1].shift.fill(run.epoch / 4),
    "a buffer": lambda run: setattr(run.model[0], "scale", run.model[0].scale * 2),
    "the dropout rate": lambda run: setattr(run.model[2], "p", run.epoch % 2 * 0.4),
    "the penalty": lambda run: setattr(run.objective, "l2", run.epoch / 10),
    "the loss": lambda run: setattr(run.objective, "loss", ml.MSELoss()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_epochs(change):
    hidden = ml.Standardize(X), Residual(3).freeze(), ml.Dropout(0.2, rng=0)
    model = ml.Sequential(*hidden, *logistic(3))
    trainer = ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1), [Hook(CHANGES[change])], rng=0)
    assert replays_in(trainer, batch_size=8) >= 12


def test_hill_climbing():
    trainer = ml.Trainer(logistic(3), ml.ZeroOneLoss(), ml.RandomPerturbation(rng=0))
    assert replays_in(trainer, epochs=50, batch_size=None) >= 50


def test_a_fit_that_diverges():
    trainer = ml.Trainer(ml.Linear(3, 1, rng=0), ml.MSELoss(), ml.SGD(1e30), rng=0)
    assert replays_in(trainer, batch_size=2) > 1
    assert trainer.history.stop_reason == "error"


def test_a_bad_token_in_a_late_batch():
    model, tokens = ml.Sequential(ml.Embedding(4, 1, rng=0)), np.arange(40) // 39 * 9
    batches = [(tokens[i : i + 4], y[i : i + 4]) for i in range(0, 40, 4)]
    trainer = ml.Trainer(model, ml.MSELoss(), ml.SGD(0.1))
    assert replays_in(trainer, batches, None, batch_size=None) > 1
    assert trainer.history.stop_reason == "error"


def test_probabilities_that_leave_their_range_are_still_refused():
    model = ml.Linear(3, 1, rng=0)
    model.set_parameters({"weight": np.zeros((3, 1)), "bias": [0.5]})
    trainer = ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(0.05, rng=0))
    assert replays_in(trainer, epochs=200, batch_size=None) == 0
    assert trainer.history.stop_reason == "error" and len(trainer.history) > 2


class Branching:
    def forward(self, x):
        output = ml.Linear.forward(self, x)
        return anp.where(x[:, :1] > 0, output, 0 * output) if (x[:, 0] > 0).any() else 0 * output


class Overriding(ml.Linear):
    forward = Branching.forward


class Mixed(Branching, ml.Linear):
    pass


class WronglyDeclared(Overriding):
    static_graph = True


def patched(*arguments, **options):
    layer = ml.Tanh()
    layer.forward = anp.sin
    return ml.Sequential(ml.Linear(*arguments, **options), layer)


@pytest.mark.parametrize("make", [Overriding, Mixed, WronglyDeclared, patched])
def test_any_other_forward_is_traced(make):
    trainer = ml.Trainer(make(3, 1, rng=0), ml.MSELoss(), ml.SGD(0.1), rng=0)
    assert replays_in(trainer) == 0


def test_a_mixin_with_a_forward_inherits_no_declaration():
    assert ml.Linear.is_affine and ml.Linear.static_graph
    assert not Mixed.is_affine and not Mixed.static_graph


def test_the_gradient_checker_traces():
    objective = replay.replayed(ml.Objective(network(3), ml.BCELoss(), X, y))
    with recording_after(1) as calls:
        ml.assert_gradients(objective)
        assert not calls
        for _ in range(3):
            expected = objective.gradient()
        assert calls
    np.testing.assert_equal(pickle.loads(pickle.dumps(objective)).gradient(), expected)


def test_each_gradient_is_an_array_of_its_own():
    model = ml.Module()
    model.a, model.b = ml.Parameter([1.0]), ml.Parameter([2.0])
    gradient = ml.value_and_gradient(lambda m: anp.sum(m.a.value + m.b.value), model)[1]
    gradient["a"] *= 2
    assert gradient == {"a": [2], "b": [1]}
