"""`jit` gives the bits of the plain function, or an error that says what to write."""

import copy
import os
import pickle
import random
import sys
import tracemalloc
from collections import namedtuple
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from autograd.extend import defvjp, primitive
from autograd.scipy.special import logsumexp
from sklearn.preprocessing import StandardScaler

import minilearn as ml
from tests.helpers import flat, logistic, network, noisy_rows

X, y = noisy_rows(40, 3)


def setup(model=None, loss=None, optimizer=None):
    return SimpleNamespace(
        model=model or network(3),
        loss=loss or ml.BCELoss(),
        optimizer=optimizer or ml.SGD(0.1, 0.9),
    )


def step_of(parts):
    def step(x, y):
        loss, gradient = ml.value_and_gradient(lambda m: parts.loss(m(x), y), parts.model)
        parts.optimizer.apply(parts.model, ml.clip_gradient(gradient, 5.0))
        return loss

    return step


def outcomes(parts, between=lambda parts, i: None, make=step_of, batches=None):
    """What the plain and the compiled step give, from copies of the same start."""
    found = []
    for transform in (lambda function: function, ml.jit):
        step, results = transform(make(copied := copy.deepcopy(parts))), []
        for i, batch in enumerate(batches or [(X[:16], y[:16]), (X[16:32], y[16:32])] * 4):
            between(copied, i)
            try:
                results.append(step(*batch))
            except ValueError as error:
                results.append(f"{type(error).__name__}: {error}")
        found.append((results, flat(copied.model).tobytes()))
    assert "return" in step.source
    return found


def with_dropout():
    return ml.Sequential(ml.Linear(3, 4, rng=0), ml.ReLU(), ml.Dropout(0.3, rng=0), *logistic(4))


CHANGES = {
    "nothing": lambda parts, i: None,
    "freezing": lambda parts, i: parts.model.unfreeze().freeze("03"[i // 2 % 2]),
    "the rate": lambda parts, i: setattr(
        parts.optimizer, "lr", [0.1, 1, np.float32(0.3), -1][i // 2]
    ),
    "a schedule": lambda parts, i: i == 3 and setattr(parts.optimizer, "lr", lambda t: 1 / (1 + t)),
    "momentum": lambda parts, i: setattr(parts.optimizer, "momentum", 0.3 * (i // 2 % 2)),
    "the optimizer": lambda parts, i: i == 3 and setattr(parts, "optimizer", ml.AdamW(0.1)),
    "restored state": lambda parts, i: parts.optimizer.set_state(parts.optimizer.get_state()),
    "the loss": lambda parts, i: i == 3 and setattr(parts, "loss", ml.BCELoss(pos_weight=3)),
    "set_parameters": lambda parts, i: parts.model.set_parameters({"3.bias": [i]}),
    "a value in place": lambda parts, i: parts.model[3].bias.value.fill(i),
    "dropout": lambda parts, i: setattr(parts.model[2], "p", 0.2 * (i // 3)),
    "the type": lambda parts, i: i == 3 and parts.model.astype("float32"),
    "a layer": lambda parts, i: i == 3 and setattr(parts, "model", logistic(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_steps_are_followed(change):
    plain, compiled = outcomes(setup(with_dropout()), CHANGES[change])
    assert plain == compiled


def test_short_batches_bad_labels_and_nan_behave_as_without_it():
    good, with_nan = (X[:16], y[:16]), np.where(X[:16] > 1.5, np.nan, X[:16])
    bad = [(X[:16], 2 * y[:16]), (with_nan, y[:16]), (X[:16], y[:16] * np.nan), (X[:16], y[:15])]
    batches = [good, good, good, *bad, (X[:5], y[:5]), good]
    plain, compiled = outcomes(setup(with_dropout()), batches=batches)
    assert plain == compiled
    assert [type(result) for result in plain[0]] == [float] * 3 + [str] * 4 + [float] * 2


def test_a_step_that_overflows_changes_nothing():
    parts = setup(ml.Linear(3, 1, rng=0), ml.MSELoss(), ml.SGD(lambda t: 1e308 if t > 2 else 0.1))
    plain, compiled = outcomes(parts, batches=[(10 * X, y)] * 6)
    assert plain == compiled and "NotFiniteError" in plain[0][-1]


def test_sparse_batches():
    sparse = scipy.sparse.csr_array(X * (X > 0))
    model = ml.Sequential(ml.Standardize(sparse), ml.Dropout(0.2, rng=0), *logistic(3))
    batches = [(sparse[i : i + 8], y[i : i + 8]) for i in range(0, 40, 8)]
    plain, compiled = outcomes(setup(model), batches=batches)
    assert plain == compiled


def test_large_arrays_are_reused_without_harm():
    (X, y), model = noisy_rows(300, 100), network(100, 100)
    plain, compiled = outcomes(setup(model, optimizer=ml.Adam(0.01)), batches=[(X, y)] * 4)
    assert plain == compiled


class Attention(ml.Module):
    def __init__(self):
        self.weight = ml.Parameter(np.arange(9).reshape(3, 3) / 9)

    def forward(self, x):
        h = anp.einsum("ni,ij->nj", x, self.weight.value)
        h = anp.stack([h[:, 1], h[:, 0], anp.sum(anp.array([h, x]), axis=(0, 2))], axis=1) / 3
        h = anp.concatenate([h[:, ::2], anp.max(h, axis=1, keepdims=True)], axis=1)
        h += anp.where(x > 0, h**2, anp.sqrt(anp.var(h, axis=1, keepdims=True) + 1) + 0 * h)
        return anp.dot(anp.clip(h, -3, 3), self.weight.value[0])[:, None] - h[:, [0]]


def test_the_operations_of_a_module_of_ones_own():
    plain, compiled = outcomes(setup(Attention(), ml.MSELoss(), ml.SGD(0.01)))
    assert plain == compiled


def test_a_gradient_of_a_gradient_with_extras_and_weights():
    def make(parts):
        def penalised(m, x, y, weights):
            inner = lambda m: (parts.loss(p := m(x), y, weights), {"p": p})  # noqa: E731
            (loss, extra), gradient = ml.value_and_gradient(inner, m, has_aux=True)
            return loss + anp.sum(gradient["0.weight"] ** 2), extra

        def step(x, y):
            function = lambda m: penalised(m, x, y, x[:, 0] ** 2)  # noqa: E731
            (loss, extra), gradient = ml.value_and_gradient(function, parts.model, has_aux=True)
            parts.optimizer.apply(parts.model, gradient)
            return loss, ((extra["p"][:, 0] > 0.5) == y).sum()

        return step

    plain, compiled = outcomes(setup(), make=make)
    assert plain == compiled


def test_the_manual_update():
    def make(parts):
        def step(x, y):
            loss, gradient = ml.value_and_gradient(lambda m: parts.loss(m(x), y), parts.model)
            values = parts.model.parameters()
            parts.model.set_parameters({name: values[name] - gradient[name] for name in values})
            return loss

        return step

    plain, compiled = outcomes(setup(), make=make)
    assert plain == compiled


# What the function names

GLOBAL = 1.0
settings = ModuleType("settings")


@dataclass(slots=True)
class Slotted:
    weight: float = 1.0


def reads_the_global():
    return GLOBAL


def test_variables_that_the_function_names_are_followed(monkeypatch):
    class Config:
        scale = 1.0

        @property
        def doubled(self):
            return 2 * self.weight

    config, slotted, array, frame = Config(), Slotted(), np.ones(2), pd.DataFrame({"a": [1.0]})
    config.weight = settings.weight = closed = 1.0
    table, flags = {"inner": [1.0]}, set()

    def function(x):
        factors = closed, reads_the_global(), config.doubled, config.scale, slotted.weight
        more = settings.weight, np.exp(array).sum(), table["inner"][0], 1 + ("on" in flags)
        return x * float(np.prod([*factors, *more, frame.iloc[0, 0]]))

    def rebind():
        nonlocal closed
        closed = 3.0

    compiled, seen = ml.jit(function), set()
    for change in [
        rebind,
        lambda: monkeypatch.setattr(sys.modules[__name__], "GLOBAL", 3.0),
        lambda: setattr(config, "weight", 3.0),
        lambda: setattr(Config, "scale", 3.0),
        lambda: setattr(config, "scale", 5.0),
        lambda: setattr(slotted, "weight", 3.0),
        lambda: setattr(settings, "weight", 3.0),
        lambda: array.fill(3.0),
        lambda: table.update(inner=[1.0]) or (compiled(1.0) and table["inner"].insert(0, 3.0)),
        lambda: flags.add("on"),
        lambda: frame.__setitem__("a", 3.0),
    ]:
        compiled(1.0)
        change()
        assert compiled(1.0) == function(1.0)
        seen.add(function(1.0))
    assert len(seen) == 11


def test_a_variable_that_changes_in_every_call_is_not_compiled_every_time():
    config, sources = SimpleNamespace(weight=0.0), set()
    compiled = ml.jit(lambda x: x * config.weight)
    for i in range(300):
        config.weight = float(i)
        assert compiled(np.ones(1)) == [i]
        sources.add(compiled.source)
    assert len(sources) < 30


def test_large_data_that_the_function_names_is_not_copied():
    data = np.ones((1000, 1000))
    compiled = ml.jit(lambda scale: scale * data[0, 0])
    tracemalloc.start()
    assert compiled(2.0) == 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    data[0, 0] = 5
    assert compiled(2.0) == 10 and peak < data.nbytes / 10
    assert "as arguments" in compiled.source


Pair = namedtuple("Pair", "first second")


def test_arguments_and_results_of_any_form():
    @ml.jit
    def function(model, batch, power, scale=1.0):
        return {"pair": Pair(model(batch["x"][0]) ** power * scale, batch["name"])}

    for model in logistic(3), network(3):
        for power, scale, name in (1, 2.0, "a"), (2, 3.0, "a"), (2, 4.0, "b"):
            found = function(model, {"x": [X], "name": name}, power, scale=scale)["pair"]
            assert np.array_equal(found.first, model(X) ** power * scale) and found.second == name


def test_results_are_new_arrays():
    compiled = ml.jit(lambda x: (np.zeros(2), x * 1, x + 1, x + 1))
    for result in compiled(x := np.ones(2)):
        result += 5
    assert [r.tolist() for r in compiled(x)] == [[0, 0], [1, 1], [2, 2], [2, 2]]
    assert not np.shares_memory(*compiled(x)[2:])


def test_a_new_array_may_be_changed_in_place():
    def centred(x):
        h, unchanged = x + 1, x + 1
        h -= h.mean()
        return h, unchanged

    assert np.array_equal(ml.jit(centred)(X), centred(X))


def test_inside_a_gradient_or_training_mode_it_is_the_plain_function():
    model = with_dropout()
    predict = ml.jit(lambda x: model(x))
    assert np.array_equal(predict(X), model(X))
    with ml.training_mode():
        assert not np.array_equal(predict(X), predict(X))
    assert ml.value_and_gradient(lambda m: anp.sum(predict(X)), model)[1]["3.bias"] > 0


# What it cannot follow

RNG, KEPT, COUNTS = np.random.default_rng(0), [], iter(range(10**6))


def in_place(x):
    x[0] = 1
    return x


def catching(x):
    try:
        return float(x.sum())
    except Exception:
        return None


def through_a_view(x):
    h = x + 1
    first = h[0]
    h += 1
    return first


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: x if x.sum() > 0 else -x, "anp.where"),
        (lambda x: x if x[0, :1] else -x, "anp.where"),
        (lambda x: max(x[0, 0], 0.0), "anp.where"),
        (lambda x: float(x.sum()), "outside"),
        (lambda x: x.sum().item(), "outside"),
        (lambda x: print(x), "outside"),
        (lambda x: x[x > 0].mean(), "Keep the shape"),
        (lambda x: len(np.unique(x)) * x, "Keep the shape"),
        (lambda x: X[x.argmax(axis=1)], "as an argument"),
        (lambda x: np.array([x, x]), "anp.array"),
        (lambda x: x + RNG.normal(), "pass them as an argument"),
        (lambda x: x * (RNG.random() < 2), "pass them as an argument"),
        (lambda x: x + np.random.normal(), "pass them as an argument"),  # noqa: NPY002
        (lambda x: x * (random.random() < 2), "pass them as an argument"),
        (lambda x: x + np.random.default_rng().normal(size=3), "pass them as an argument"),
        (lambda x: x + next(COUNTS), "pass them as an argument"),
        (lambda x: x if next(COUNTS) >= 0 else -x, "pass them as an argument"),
        (catching, "Python branch"),
        (lambda x: KEPT.append(x), "keep it outside"),
        (in_place, "new array"),
        (through_a_view, "new array"),
        (lambda x: SimpleNamespace(x=x), "tuples, lists or dicts"),
    ],
)
def test_what_cannot_be_followed_is_an_error_that_says_what_to_write(function, remedy):
    with pytest.raises(TypeError, match=remedy):
        ml.jit(function)(x := X.copy())
    assert np.array_equal(x, X)


def test_a_refused_step_leaves_the_model_and_its_dropout_as_they_were():
    step = step_of(parts := setup(with_dropout()))
    with pytest.raises(TypeError, match="Python branch"):
        ml.jit(lambda x, y: 1 if step(x, y) > 0 else 0)(X, y)
    assert step(X, y) == step_of(setup(with_dropout()))(X, y)
    assert parts.optimizer.get_state()["state"]["0.bias"]["step"] == 1


def test_a_frame_as_an_argument_is_refused():
    with pytest.raises(TypeError, match="to_numpy"):
        ml.jit(lambda x: x)(pd.DataFrame(X))


def test_a_change_to_a_container_that_is_an_argument_is_refused():
    with pytest.raises(TypeError, match="that it is given"):
        ml.jit(lambda sums, x: sums.update(total=sums["total"] + x))({"total": X}, X)


# Errors, copies and the user's own primitives


def test_an_error_comes_where_it_does_in_the_plain_function():
    def make(parts):
        step = step_of(parts)

        def twice(x, first, second):
            try:
                step(x, first)
            except ValueError:
                return "skipped"
            return step(x, second)

        return twice

    batches = [(X, y, y)] * 3 + [(X, y + 5, y), (X, y, y + 5), (X, y, y)]
    plain, compiled = outcomes(setup(with_dropout()), make=make, batches=batches)
    assert plain == compiled and plain[0][3] == "skipped"


def test_numpy_warns_as_it_does_in_the_plain_function():
    (compiled := ml.jit(lambda x: np.log(x)))(X * X)
    with pytest.warns(RuntimeWarning):
        compiled(X)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        compiled(X)


def test_a_result_that_numpy_warns_of_does_not_repeat_the_update():
    def make(parts):
        step = step_of(parts)
        return lambda x, y: np.log(step(x, y) - 5)

    with pytest.warns(RuntimeWarning):
        (_, plain), (_, compiled) = outcomes(setup(), make=make)
    assert plain == compiled


def test_a_model_that_is_made_in_the_function_is_refused():
    with pytest.raises(TypeError, match="Make it outside"):
        ml.jit(lambda x: ml.Linear(3, 1)(x))(X)


class Learner:
    def __init__(self):
        self.parts, self.step = setup(), ml.jit(self.plain_step)

    def plain_step(self, x, y):
        return step_of(self.parts)(x, y)

    @ml.jit
    def predict(self, x):
        return self.parts.model(x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_copy_of_an_object_trains_its_own_model(clone):
    (first := Learner()).step(X, y)
    before, second = first.predict(X), clone(first)
    second.step(X, y)
    assert np.array_equal(first.predict(X), before)
    first.step(X, y)
    assert np.array_equal(first.predict(X), second.predict(X))


def test_a_primitive_of_ones_own_and_what_its_rule_reads():
    def make(parts):
        reverse = primitive(lambda z: np.asarray(z) * 1)
        defvjp(reverse, lambda ans, z: lambda g: -parts.strength * g)

        def step(x, y):
            function = lambda m: anp.sum(logsumexp(reverse(m(x)) * x, axis=1))  # noqa: E731
            return ml.value_and_gradient(function, parts.model)[1]["0.bias"].sum()

        return step

    plain, compiled = outcomes(setup(), lambda parts, i: setattr(parts, "strength", i // 2), make)
    assert plain == compiled and len(set(plain[0])) == 7


def test_a_fitted_estimator_the_environment_and_a_module_imported_inside(monkeypatch):
    scaler = StandardScaler().fit(X)
    monkeypatch.setitem(sys.modules, "own_settings", settings)

    def function(x):
        import own_settings

        return (x - scaler.mean_) * float(os.environ["SCALE"]) * own_settings.weight

    compiled = ml.jit(function)
    for scale, settings.weight in ("1", 1.0), ("2", 1.0), ("2", 3.0):
        monkeypatch.setenv("SCALE", scale)
        assert np.array_equal(compiled(X), function(X)) and "return" in compiled.source


# The source


def test_the_source_shows_the_textbook_gradient():
    model, loss, optimizer = logistic(3), ml.BCELoss(), ml.SGD(0.1)

    @ml.jit
    def step(x, y):
        value, gradient = ml.value_and_gradient(lambda m: loss(m(x), y), model)
        optimizer.apply(model, gradient)
        return value

    step(X, y)
    assert "d_weight_0 = x.T @ (p - y) / 40.0" in step.source
    assert "z = x @ weight_0 + bias_0" in step.source
    step(X[:7], y[:7])
    assert "x.T @ (p - y) / 7.0" in step.source


@pytest.mark.parametrize(
    "name", ["a b\nraise KeyError", "'); 1/0 #", "for", "np", "ﬁ", "7", "模型", ""]
)
def test_names_stay_text_in_the_source(name):
    class Named(ml.Module):
        def __init__(self):
            vars(self).update({name or "_": ml.Parameter(np.ones((3, 1))), "fi": ml.Parameter(2.0)})

        def forward(self, x):
            return x @ vars(self)[name or "_"].value * self.fi.value

    plain, compiled = outcomes(setup(Named(), ml.MSELoss(), ml.Adam(0.1)))
    assert plain == compiled
