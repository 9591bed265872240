import copy

import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from autograd.extend import defvjp, primitive
from autograd.tracer import getval
from threadpoolctl import threadpool_limits

import minilearn as ml
from tests.gradcheck.cases import words

rng = np.random.default_rng(0)
X, y = rng.normal(size=(40, 3)), rng.integers(0, 2, 40)
Y = rng.integers(0, 2, (40, 3))


def verdicts(report):
    return {row.label: row.verdict for row in report.rows}


def logistic(x=X, labels=y, outputs=1, **options):
    model = ml.Sequential(ml.Linear(3, outputs, rng=0), ml.Sigmoid())
    model.set_parameters({"0.bias": np.linspace(0.3, 0.5, outputs)})
    return ml.Objective(model, ml.BCELoss(), x, labels, **options)


def network(middle, x=X, loss=None):
    layers = ml.Linear(3, 4, rng=0), ml.Tanh(), middle, ml.Linear(4, 1, rng=1), ml.Sigmoid()
    return ml.Objective(ml.Sequential(*layers), loss or ml.BCELoss(), x, y)


def gradient_of(objective):
    """A reference that is autograd's own gradient, for a twin of the objective."""
    twin = copy.deepcopy(objective)

    def reference(p):
        twin.model.set_parameters(p)
        return twin.gradient()

    return reference


def cube(rule):
    """A primitive for x³ whose derivative is `rule(x)`."""
    function = primitive(lambda x: x**3)
    defvjp(function, lambda ans, x: lambda g: g * rule(x))
    return function


def layer(function):
    return type("Mine", (ml.Module,), {"forward": lambda self, x: function(x)})()


def one_entry(dW, W):
    dW[2, 1] *= 1.01
    return dW


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        (lambda dW, W: 40 * dW, "factor of 40, the number of rows: a sum for a mean"),
        (lambda dW, W: 40 * (dW - W / 10) + W / 10, "40 outside the penalty, the number of rows"),
        (lambda dW, W: dW / 40, "too small by a factor of 40"),
        (lambda dW, W: 2 * dW, "constant factor: it is 2 times"),
        (lambda dW, W: -dW, "flipped sign"),
        (lambda dW, W: dW.T, "is transposed"),
        (lambda dW, W: dW - W / 10, "missing the penalty"),
        (lambda dW, W: dW.ravel(), "wrong shape, (9,) for (3, 3)"),
        (lambda dW, W: dW * [1, 0, 1], "all in column 1"),
        (lambda dW, W: None, "no gradient"),
        (one_entry, "[2, 1]"),
        (one_entry, "single entry"),
    ],
)
def test_a_wrong_reference_is_the_odd_one_out_and_its_slip_is_named(slip, says):
    def reference(p):
        dW, db = ml.logistic_gradients(X, Y, p["0.weight"], p["0.bias"], l2=0.1)
        return {"0.weight": slip(dW, p["0.weight"]), "0.bias": db}

    report = ml.check_gradients(logistic(labels=Y, outputs=3, l2=0.1), reference)
    assert verdicts(report) == {"0.weight": "FAILED", "0.bias": "ok"}
    assert report.rows[0].odd == "reference"
    assert says in words(report)


def test_a_penalised_bias_is_named():
    def reference(p):
        dW, db = ml.logistic_gradients(X, y, p["0.weight"], p["0.bias"], l2=0.1)
        return {"0.weight": dW, "0.bias": db + 0.1 * p["0.bias"]}

    report = ml.check_gradients(logistic(l2=0.1), reference)
    assert "0.bias: reference has a penalty that the objective does not have" in words(report)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("bias", ["trained", "frozen", "absent"])
def test_logistic_regression_gets_the_hand_derived_reference(sparse, bias):
    x = scipy.sparse.csr_array(X) if sparse else 100 * X + 7
    model = ml.Sequential(ml.Standardize(x), ml.Linear(3, 1, bias != "absent", 0), ml.Sigmoid())
    if bias == "frozen":
        model.set_parameters({"1.bias": [0.7]})
        model.freeze("1.bias")
    weights = np.arange(40) % 3
    report = ml.check_gradients(ml.Objective(model, ml.BCELoss(), x, y, weights, l2=0.3))
    assert report.passed, report
    assert "logistic_gradients" in str(report)
    for row in report.rows:
        assert row.values["reference"] == pytest.approx(row.values["autograd"], rel=1e-12)


class Doubled(ml.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class SquaredWeight(ml.Linear):
    def forward(self, x):
        return x @ (self.weight.value + self.weight.value**2) + self.bias.value


class Cooled(ml.Sigmoid):
    def forward(self, x):
        return super().forward(x / 2)


class Squared(ml.BCELoss):
    def forward(self, output, y):
        return super().forward(output, y) ** 2


class Tilted(ml.BCELoss):
    def forward(self, output, y):
        return super().forward(output, y) + (output - 0.5) / 10


@pytest.mark.parametrize(
    ("linear", "link", "loss"),
    [
        (Doubled, ml.Sigmoid, ml.BCELoss),
        (SquaredWeight, ml.Sigmoid, ml.BCELoss),
        (ml.Linear, Cooled, ml.BCELoss),
        (ml.Linear, ml.Sigmoid, Squared),
        (ml.Linear, ml.Sigmoid, Tilted),
        (ml.Linear, ml.Sigmoid, ml.MSELoss),
        (ml.Linear, ml.Sigmoid, lambda: ml.BCELoss(pos_weight=1.0001)),
        (ml.Linear, lambda: layer(lambda z: z), lambda: ml.BCEWithLogitsLoss(pos_weight=3)),
    ],
)
def test_a_lookalike_gets_no_automatic_reference(linear, link, loss):
    model = ml.Sequential(linear(3, 1), link())
    model.set_parameters({"0.weight": np.zeros((3, 1))})  # where most of them have the same value
    report = ml.check_gradients(ml.Objective(model, loss(), X, y))
    assert report.passed, report
    assert "reference" not in str(report)


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        (lambda x: x**2, "0.3333333 times"),
        (lambda x: 3 * x, "for its input"),
        (lambda x: x * np.nan, "is nan"),
        (lambda x: 3 * x[:, :1] ** 2, "for its input"),
    ],
)
def test_a_wrong_rule_in_the_third_of_five_layers_is_located(rule, says):
    report = ml.check_gradients(network(layer(cube(rule))))
    assert not report.passed
    (note,) = report.notes
    assert "layer 2 (Mine)" in note
    assert says in note


def test_the_innermost_layer_of_a_users_module_is_located():
    class Block(ml.Module):
        def __init__(self):
            self.inner = ml.Sequential(ml.Linear(4, 4, rng=2), layer(cube(lambda x: x)))

        def forward(self, x):
            return x + self.inner(x)

    (note,) = ml.check_gradients(network(Block())).notes
    assert "layer 2.inner.1 (Mine)" in note


def test_a_tied_layer_is_blamed_once_and_a_cut_chain_is_located():
    cut = layer(getval)
    (note,) = ml.check_gradients(network(ml.Sequential(cut, ml.Tanh(), cut))).notes
    assert "layer 2.0 (Mine)" in note


def test_a_wrong_rule_in_the_loss_is_located():
    wrong = cube(lambda x: -3 * x**2)
    loss = type("Odd", (ml.Loss,), {"forward": lambda self, output, y: wrong(output - y)})()
    (note,) = ml.check_gradients(network(ml.ReLU(), loss=loss)).notes
    assert "the loss (Odd)" in note
    assert "flipped sign" in note


def test_a_rule_that_is_right_only_once_fails_at_second_order():
    square = primitive(lambda x: x**2)
    defvjp(square, lambda ans, x: lambda g: g * x)
    objective = network(layer(cube(lambda x: 3 * square(x))))
    assert ml.check_gradients(objective).passed
    report = ml.check_gradients(objective, order=2)
    assert verdicts(report)["0.weight (order 2)"] == "FAILED"
    assert "layer 2 (Mine)" in words(report)


def test_the_odd_one_out_may_be_autograd_or_finite_differences():
    right, wrong = (network(layer(cube(lambda x, c=c: c * x**2))) for c in (3, 2))

    assert ml.check_gradients(wrong, gradient_of(right)).rows[0].odd == "autograd"
    assert ml.check_gradients(wrong, gradient_of(wrong)).rows[0].odd == "finite differences"


@pytest.mark.parametrize("x", [X.astype(np.float32), X * 1e4, X * 1e-4, X * [1e4, 1, 1e-4]])
def test_awkward_columns_pass(x):
    ml.assert_gradients(logistic(x), order=2)
    ml.assert_gradients(network(ml.ReLU(), x))


def test_a_loss_with_1e6_added_passes():
    class Raised(ml.MSELoss):
        def forward(self, output, y):
            return super().forward(output, y) + 1e6

    ml.assert_gradients(network(ml.Tanh(), loss=Raised()), order=2)


@pytest.mark.parametrize("zeros", ["rows", "weights"])
def test_relu_inputs_of_exactly_zero_pass_as_a_kink(zeros):
    objective = network(ml.ReLU(), X * (np.arange(40) % 2)[:, None])
    if zeros == "weights":
        objective.model.set_parameters({"0.weight": np.zeros((3, 4))})
    report = ml.check_gradients(objective, order=2)
    assert report.passed, report
    assert "ok, kink" in str(report)


def test_zero_weights_downstream_do_not_hide_a_wrong_rule():
    objective = network(layer(cube(lambda x: x)))
    objective.model.set_parameters({"3.weight": np.zeros((4, 1))})
    assert verdicts(ml.check_gradients(objective))["0.weight"] == "FAILED"


def test_a_fitted_model_passes():
    objective = logistic()
    optimizer = ml.Newton()
    for _ in range(10):
        optimizer.step(objective)
    ml.assert_gradients(objective)


def test_an_unused_parameter_is_zero_and_a_wholly_flat_model_does_not_pass():
    objective = logistic()
    objective.model.spare = ml.Parameter([1.0, 2.0])
    report = ml.check_gradients(objective)
    assert report.passed
    assert verdicts(report)["spare"] == "zero"
    report = ml.check_gradients(ml.Objective(ml.Linear(3, 1, False), ml.MSELoss(), 0 * X, y))
    assert not report.passed
    assert "could not tell" in str(report)


def test_the_model_and_the_global_generator_are_untouched_and_the_report_repeats():
    objective = network(layer(cube(anp.sin)))
    before, state = objective.vector(), np.random.get_state()[1].copy()  # noqa: NPY002
    kinds = [type(part) for part in objective.model.layers]

    def vandal(p):
        for array in p.values():
            array *= 0
        return p

    assert str(ml.check_gradients(objective, vandal)) == str(ml.check_gradients(objective, vandal))
    assert np.array_equal(objective.vector(), before)
    assert [type(part) for part in objective.model.layers] == kinds
    assert np.array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_a_minibatch_is_checked_as_it_is():
    batch = next(logistic(sample_weight=np.arange(40.0), l2=0.1).batches(7, rng=0))
    report = ml.check_gradients(batch)
    assert report.passed
    assert "reference" in report.rows[0].values


@threadpool_limits.wrap(limits=1)  # on a busy machine, BLAS threads wait for each other
def test_100_000_parameters_take_few_passes_and_one_wrong_entry_is_found():
    passes = []
    x = np.random.default_rng(1).normal(size=(16, 400))
    counter = layer(lambda x: passes.append(1) or x)
    model = ml.Sequential(ml.Linear(400, 250, rng=0), counter, ml.ReLU(), ml.Linear(250, 1, rng=1))
    objective = ml.Objective(model, ml.MSELoss(), x, y[:16])
    ml.assert_gradients(objective)
    assert len(passes) < 2000

    def reference(p):
        gradient = gradient_of(objective)(p)
        gradient["0.weight"][123, 45] += 1e-4
        return gradient

    row = ml.check_gradients(objective, reference).rows[0]
    assert (row.entry, row.odd) == ((123, 45), "reference")
    assert "single entry" in row.finding


def test_bad_calls_name_the_remedy():
    with pytest.raises(TypeError, match="must be a function"):
        ml.check_gradients(logistic(), logistic().gradient())
    with pytest.raises(TypeError, match="set_parameters"):
        ml.check_gradients(logistic(), at=X)
    with pytest.raises(TypeError, match=r"Objective\(model"):
        ml.check_gradients(logistic().model)
    with pytest.raises(ValueError, match="1 or 2"):
        ml.check_gradients(logistic(), order=3)
    with pytest.raises(ValueError, match="unfreeze"):
        ml.check_gradients(ml.Objective(logistic().model.freeze(), ml.BCELoss(), X, y))
    with pytest.raises(TypeError, match="no gradient"):
        ml.check_gradients(ml.Objective(logistic().model, ml.ZeroOneLoss(), X, y))


def test_a_fresh_bias_of_zero_does_not_hide_its_omission():
    X, y = np.arange(8.0)[:, None], np.arange(8) % 3 == 0
    model = ml.Sequential(ml.Linear(1, 1, rng=0), ml.Sigmoid())

    def without_bias(p):
        return dict(zip(p, ml.logistic_gradients(X, y, p["0.weight"], np.zeros(1))))

    assert not ml.check_gradients(ml.Objective(model, ml.BCELoss(), X, y), without_bias).passed


def deep(depth, middle, rows=40):
    rng = np.random.default_rng(0)
    layers = [part for _ in range(depth) for part in (ml.Linear(4, 4, rng=rng), ml.Tanh())]
    layers.insert(2, middle)
    model = ml.Sequential(*layers, ml.Linear(4, 1, rng=rng))
    return ml.Objective(model, ml.MSELoss(), rng.normal(size=(rows, 4)), rng.normal(size=rows))


@pytest.mark.parametrize(("depth", "rows"), [(30, 40), (300, 5), (1, 200_000)])
def test_many_layers_or_rows_take_few_passes(depth, rows):
    seen = []
    objective = deep(depth, layer(lambda x: seen.append(len(x)) or x), rows)
    ml.assert_gradients(objective)
    assert sum(seen) / rows < (1500 if depth > 1 else 700)


@pytest.mark.parametrize("name", ["0.weight", "61.bias"])
def test_one_slightly_wrong_entry_in_30_layers_is_found(name):
    objective = deep(30, ml.Tanh())
    right = gradient_of(objective)

    def reference(p):
        gradient = right(p)
        gradient[name].flat[-1] *= 1.001
        return gradient

    report = ml.check_gradients(objective, reference)
    assert [row.name for row in report.rows if row.verdict == "FAILED"] == [name]


def test_a_rule_that_is_wrong_in_one_row_of_many_is_found():
    wrong = cube(lambda x: 3 * x**2 * (x < 4.2))
    x = np.random.default_rng(0).uniform(-4, 4, size=(50_000, 1))
    x[31_234] = 4.5
    model = ml.Sequential(ml.Linear(1, 1), layer(wrong))
    model.set_parameters({"0.weight": [[1.0]]})
    assert not ml.check_gradients(ml.Objective(model, ml.MSELoss(), x, x)).passed


def test_a_function_of_a_model_is_checked():
    def function(m):
        return anp.mean(m(X) ** 2)

    def reference(p):
        return {"weight": 2 * X.T @ (X @ p["weight"] + p["bias"]) / len(X)}

    model = ml.Linear(3, 1, rng=0).freeze("bias")
    assert ml.check_gradients(function, at=model).passed
    assert ml.check_gradients(function, reference, at=model).passed
    assert not ml.check_gradients(function, lambda p: {"weight": p["weight"]}, at=model).passed


def test_a_model_with_dropout_is_checked():
    ml.assert_gradients(network(ml.Dropout(0.5)))


def test_a_wrong_rule_does_not_hide_behind_a_vanishing_gradient():
    report = ml.check_gradients(deep(60, layer(cube(lambda x: 3.003 * x**2))))
    assert not report.passed
    assert "layer 2 (Mine)" in words(report)


class Brier(ml.Loss):
    labels = "one_hot"

    def forward(self, p, y):
        return anp.sum((p - y) ** 2, axis=1)


@pytest.mark.parametrize(
    "loss", [Brier(), ml.CrossEntropyLoss(weight=[1, 3]), ml.CrossEntropyLoss(label_smoothing=0.1)]
)
@pytest.mark.parametrize("labels", [y, np.eye(2)[y]])
def test_a_loss_over_classes_passes_without_the_logistic_reference(loss, labels):
    model = ml.Sequential(ml.Linear(3, 2, rng=0), ml.Softmax())
    report = ml.check_gradients(ml.Objective(model, loss, X, labels), order=2)
    assert report.passed, report
    assert "reference" not in str(report)


@pytest.mark.parametrize("factor", [1, 1.00001])
@pytest.mark.parametrize("form", ["objective", "function", "closure"])
def test_a_float32_model_is_checked_in_float64_and_stays_as_it_was(form, factor):
    model = logistic().model.astype("float32").freeze("0.bias")
    before = model.parameters()

    def reference(p):
        return factor * ml.logistic_gradients(X, y, *p.values())[0]

    if form == "objective":
        report = ml.check_gradients(ml.Objective(model, ml.BCELoss(), X, y), reference, order=2)
    elif form == "function":
        report = ml.check_gradients(lambda m: ml.BCELoss()(m(X), y), reference, at=model)
    else:
        report = ml.check_gradients(lambda _: ml.BCELoss()(model(X), y), reference, at=model)
    assert report.passed == (factor == 1), report
    for name, array in model.parameters().items():
        assert array.dtype == np.float32 and np.array_equal(array, before[name])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_wrong_rule_is_located_in_a_layer_with_several_arguments_and_results(dtype):
    wrong = cube(lambda x: x**2)

    class Gate(ml.Module):
        def forward(self, pair, mask, scale=1.0):
            return {"sum": pair[0] + mask * wrong(pair[1]), "scaled": scale * pair[0]}

    class Block(ml.Module):
        def __init__(self):
            self.gate, self.dropout = Gate(), ml.Dropout(0.2)

        def forward(self, x):
            results = self.gate([x, 2 * x], np.array([1, 0, 1, 1]), scale=3.0)
            return self.dropout(results["sum"] + results["scaled"])

    objective = network(Block())
    objective.model.astype(dtype)
    (note,) = ml.check_gradients(objective).notes
    assert "layer 2.gate (Gate): for its input 2" in note
    assert "input 1" not in note


def test_a_right_loss_on_saturated_probabilities_is_not_blamed():
    model = logistic().model
    model.spare = ml.Parameter([1.0])
    report = ml.check_gradients(ml.Objective(model, Squared(), 1e3 * X, y))
    assert report.passed, report


def test_a_check_does_not_teach_the_model_column_names():
    model, frame = logistic().model, pd.DataFrame(X, columns=list("abc"))
    ml.assert_gradients(ml.Objective(model, ml.BCELoss(), frame, y))
    ml.assert_gradients(lambda m: ml.BCELoss()(m(frame), y), at=model)
    assert model.columns is None
