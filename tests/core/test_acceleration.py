"""`Trainer`, with its compiled and remembered steps, gives the bits of a plain loop."""

import copy
import tracemalloc

import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minilearn as ml
from tests.helpers import Hook, flat, logistic, noisy_rows

X, y = noisy_rows(40, 3)


def plain_fit(trainer, X, y, epochs, batch_size=None, sample_weight=None, **penalties):
    """The loop with no transformation. It returns the loss after each epoch."""
    objective = ml.Objective(trainer.model, trainer.loss, X, y, sample_weight, **penalties)
    run = ml.Run(trainer, objective, None, epochs, batch_size, None, None)
    for run.epoch in range(1, epochs + 1):
        for batch in objective.batches(batch_size, trainer.rng):
            trainer.optimizer.step(batch)
            for callback in trainer.callbacks:
                callback.on_step_end(run)
        yield objective.value()
        for callback in trainer.callbacks:
            callback.on_epoch_end(run)


def assert_as_plain(trainer, X=X, y=y, epochs=30, batch_size=8, **options):
    twin = copy.deepcopy(trainer)
    expected = list(plain_fit(twin, X, y, epochs, batch_size, **options))
    assert trainer.fit(X, y, epochs, batch_size, **options)["loss"].tolist() == expected
    assert flat(trainer.model).tobytes() == flat(twin.model).tobytes()


class Residual(ml.Module):
    """It uses its input and its parameter twice, indexes, and asks for the mode."""

    static_graph = True

    def __init__(self, width):
        self.gain, self.shift = ml.Parameter(np.full(width, 0.5)), np.zeros(width)
        self.switches = set()

    def forward(self, x):
        h = x + anp.sin(x[:, ::-1] * self.gain.value) * self.gain.value + np.exp(self.shift)
        return (h / 2 if self.training else h) * (2 if "double" in self.switches else 1)


class SignDescent(ml.GradientOptimizer):
    static_graph = True

    def update(self, value, gradient, state, lr):
        return value - lr * np.sign(gradient), state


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
    "undeclared": lambda rng: type("Undeclared", (Residual,), {})(3),
}
ENDS = [
    (1, [ml.Sigmoid], ml.BCELoss),
    (1, [], lambda: ml.BCEWithLogitsLoss(pos_weight=2)),
    (3, [ml.Softmax], ml.CrossEntropyLoss),
    (3, [ml.Softmax], lambda: ml.CrossEntropyLoss([1, 2, 3], label_smoothing=0.1)),
    (1, [], ml.MSELoss),
    (1, [ml.Sigmoid], ml.MSELoss),
]
OPTIMIZERS = [
    lambda: ml.SGD(lambda t: 0.03 / (1 + t), 0.9),
    lambda: ml.AdamW(0.05, max_norm=1),
    lambda: SignDescent(0.01),
    lambda: ml.RandomPerturbation(rng=0),
]
CALLBACKS = [
    [],
    [Hook(lambda run: setattr(run.optimizer, "lr", 0.01 / (1 + run.epoch // 10)))],
    [Hook(lambda run: run.epoch == 15 and run.model.unfreeze())],
]


@pytest.mark.filterwarnings("ignore:.*no weight at exactly 0", "ignore:The loss rose")
@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from(list(HIDDEN)), max_size=4),
    st.sampled_from(ENDS),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from(CALLBACKS),
    st.sampled_from([None, 4, 5]),
    st.fixed_dictionaries({"l2": st.sampled_from([0, 0.1]), "l1": st.sampled_from([0, 0.01])}),
    st.tuples(*[st.booleans()] * 4),
)
def test_random_models(seed, hidden, end, optimizer, callbacks, batch_size, penalties, switches):
    rng, (outputs, last, loss) = np.random.default_rng(seed), end
    is_embedded, is_weighted, is_frozen, is_single = switches
    X, y = noisy_rows(12, 3, seed, max(2, outputs))
    layers = [HIDDEN[name](rng) for name in hidden]
    if is_embedded:
        X, layers = rng.integers(4, size=(12, 1)), [ml.Embedding(4, 3, rng), *layers]
    if is_frozen and layers:
        layers[0].freeze()
    model = ml.Sequential(*layers, ml.Linear(3, outputs, rng=rng), *(kind() for kind in last))
    weights = rng.integers(3, size=12) + (np.arange(12) == 0) if is_weighted else None
    model.astype("float32" if is_single else "float64")
    trainer = ml.Trainer(model, loss(), optimizer(), callbacks, rng=seed)
    assert_as_plain(
        trainer, X, y, 25 if batch_size else 45, batch_size, sample_weight=weights, **penalties
    )


@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_declared_model_is_compiled_and_any_other_is_not(optimizer, batch_size):
    def calls_of_forward(is_declared):
        calls = bytearray()  # jit does not watch one

        class Counted(ml.Linear):
            static_graph = is_declared

            def forward(self, x):
                calls.append(0)
                return super().forward(x)

        model = ml.Sequential(Counted(3, 1, rng=0), ml.Sigmoid())
        ml.Trainer(model, ml.BCELoss(), optimizer()).fit(X, y, 200, batch_size, l2=0.1)
        return len(calls)

    assert calls_of_forward(True) < 150 and calls_of_forward(False) >= 200


def double_in_place(array):
    array *= 2


CHANGES = {
    "freezing": lambda run: run.model.unfreeze().freeze("3"),
    "a new layer": lambda run: setattr(
        run.model, "layers", (*run.model.layers[:3], ml.Linear(3, 1, rng=5), ml.Sigmoid())
    ),
    "a new parameter": lambda run: setattr(run.model[3], "bias", ml.Parameter([1.0])),
    "a frozen value": lambda run: run.model.set_parameters({"1.gain": [2, 2, 2]}),
    "a frozen value in place": lambda run: double_in_place(run.model[1].gain.value),
    "a buffer in place": lambda run: run.model[1].shift.fill(0.25),
    "a buffer": lambda run: setattr(run.model[0], "scale", run.model[0].scale * 2),
    "a set": lambda run: run.model[1].switches.add("double"),
    "the dropout rate": lambda run: setattr(run.model[2], "p", 0.4),
    "l2": lambda run: setattr(run.objective, "l2", 0.5),
    "a penalty array in place": lambda run: double_in_place(run.model[3].weight.penalty),
    "the loss": lambda run: setattr(run.objective, "loss", ml.MSELoss()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_fit(change):
    def trainer(callbacks):
        hidden = ml.Standardize(X), Residual(3).freeze(), ml.Dropout(0.2, rng=0)
        model = ml.Sequential(*hidden, *logistic(3))
        model[3].weight.penalty = np.ones((3, 1))
        return ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1), callbacks, rng=0)

    changed = trainer([Hook(lambda run: run.epoch == 15 and CHANGES[change](run))])
    assert_as_plain(changed, l2=0.1)
    assert changed.history[-1] != trainer([]).fit(X, y, 30, 8, l2=0.1)[-1]


def test_a_class_attribute_that_a_callback_changes():
    def fit(is_declared):
        class Scaled(ml.Linear):
            static_graph, factor = is_declared, 1.0

            def forward(self, x):
                return super().forward(x) * self.factor

        hook = Hook(lambda run: run.epoch == 15 and setattr(Scaled, "factor", 0.5))
        trainer = ml.Trainer(Scaled(3, 1, rng=0), ml.MSELoss(), ml.SGD(0.1), [hook], rng=0)
        return trainer.fit(X, y, 30, 8).rows

    assert fit(True) == fit(False)


def test_a_penalty_array_that_is_changed_in_place():
    objective = ml.Objective(model := logistic(3, weight=1.0), ml.BCELoss(), X, y, l2=1.0)
    model[0].weight.penalty = np.ones((3, 1))
    before = objective.value()
    model[0].weight.penalty[0] = 3
    assert objective.value() - before == pytest.approx(1)


@pytest.mark.parametrize("optimizer", [lambda: ml.RandomPerturbation(rng=0), ml.Newton])
@pytest.mark.parametrize("change", ["the loss", "its class", "y"])
def test_the_logged_loss_is_the_models_after_a_callback_changes_the_problem(change, optimizer):
    class Scaled(ml.BCELoss):
        factor = 1.0

        def forward(self, p, y):
            return self.factor * super().forward(p, y)

    class Change(ml.Callback):
        def on_step_end(self, run):
            if run.epoch == 2 and change == "the loss":
                run.objective.loss = ml.MSELoss()
            elif run.epoch == 2 and change == "its class":
                Scaled.factor = 10.0
            elif run.epoch == 2:
                labels[:] = 1 - labels

        def on_epoch_end(self, run):
            true.append(ml.Objective(run.model, run.objective.loss, X, labels).value())

    labels, true = y.astype(float), []
    history = ml.Trainer(logistic(3), Scaled(), optimizer(), [Change()]).fit(X, labels, epochs=40)
    assert history["loss"].tolist() == true and true[-1] < true[1]


def test_a_large_frozen_embedding_is_not_copied():
    model = ml.Sequential(ml.Embedding(100_000, 50, rng=0).freeze(), ml.Linear(50, 1, rng=0))
    tokens = np.arange(40)
    for optimizer in ml.SGD(0.01), ml.RandomPerturbation(0.01, rng=0):
        tracemalloc.start()
        ml.Trainer(model, ml.BCEWithLogitsLoss(), optimizer).fit(tokens, y, 20, 8, l2=1e-6)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < model[0].weight.value.nbytes / 10


def test_a_bad_token_in_a_late_batch():
    model, tokens = ml.Sequential(ml.Embedding(4, 1, rng=0)), np.arange(200) // 199 * 9
    batches = [(tokens[i : i + 4], y[:4]) for i in range(0, 200, 4)]
    with pytest.raises(ValueError, match="0 to 3"):
        ml.Trainer(model, ml.MSELoss(), ml.SGD(0.1)).fit(batches)


def test_probabilities_that_leave_their_range_late_are_still_refused():
    model = ml.Linear(3, 1, rng=0)
    model.set_parameters({"weight": np.zeros((3, 1)), "bias": [0.5]})
    widen = Hook(lambda run: run.epoch == 60 and setattr(run.optimizer, "scale", 5.0))
    trainer = ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(1e-4, rng=0), [widen])
    with pytest.raises(ValueError, match="outside 0 to 1"):
        trainer.fit(X, y, epochs=100)
    assert len(trainer.history) == 60


def test_a_row_of_no_weight_may_overflow():
    class Root(ml.Linear):
        static_graph = True

        def forward(self, x):
            return anp.sqrt(super().forward(x) ** 2 * x[:, :1] ** 2)

    data, weights = X.copy(), np.ones(40)
    data[0, 0] = weights[0] = 0
    trainer = ml.Trainer(Root(3, 1, rng=0), ml.MSELoss(), ml.SGD(0.01), rng=0)
    assert_as_plain(trainer, data, sample_weight=weights)


class Branching(ml.Linear):
    def forward(self, x):
        output = super().forward(x)
        return output if x[0, 0] > 0 else 0 * output


class WronglyDeclared(Branching):
    static_graph = True


def patched(*arguments, **options):
    layer = ml.Tanh()
    layer.forward = lambda x: anp.sin(x) if x[0, 0] > 0 else x
    return ml.Sequential(ml.Linear(*arguments, **options), layer)


@pytest.mark.parametrize("make", [Branching, WronglyDeclared, patched])
def test_a_forward_that_branches_trains_as_it_reads(make):
    assert_as_plain(ml.Trainer(make(3, 1, rng=0), ml.MSELoss(), ml.SGD(0.1), rng=0))


@pytest.mark.parametrize("owner", [lambda run: run, lambda run: run.trainer])
def test_a_callback_may_swap_the_optimizer(owner):
    swap = Hook(lambda run: run.epoch == 3 and setattr(owner(run), "optimizer", ml.SGD(0.0)))
    losses = ml.Trainer(logistic(3), ml.BCELoss(), ml.Adam(0.1), [swap]).fit(X, y, 5, 8)["loss"]
    assert losses[1] != losses[2] == losses[3] == losses[4]
