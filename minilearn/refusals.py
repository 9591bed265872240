"""What the core refuses, and the message for each. The core calls these in one line.

A check that looks at the values in an array is an `effect`, so compiled code repeats it.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from autograd.tracer import isbox

from minilearn.engine import inputs
from minilearn.engine.checks import (
    Array,
    NotFiniteError,
    UndefinedGradientError,
    is_built_in,
    is_finite,
    listing,
)
from minilearn.engine.forward import Variable, current
from minilearn.engine.layout import Layout, Tree, layout_of
from minilearn.engine.links import Output, link_of, output_of
from minilearn.engine.penalty import Penalty
from minilearn.engine.primitives import as_dtype, one_hot, ones, softmax
from minilearn.engine.tracing import as_float, effect, getval, named, opaque

# Modules and layers


def check_assignment(module: Any, name: str, value: Any) -> None:
    if name == "training":
        raise TypeError(
            "training cannot be set. It is true in a training step by itself. To turn dropout on "
            "elsewhere, write: with ml.training_mode(): model(X)"
        )
    if isinstance(vars(module).get(name), Variable) and not isinstance(value, Variable | None):
        raise TypeError(f"{name} is a Parameter. To give it new numbers, set {name}.value.")
    running = current.get()
    if running and running.layout and name != "columns" and id(module) in running.layout.ids:
        raise TypeError(
            f"{type(module).__name__}.forward assigns to self.{name}. Training calls it on "
            "blocks of rows, on several threads and at trial points, so it can keep no "
            "state. Use a local variable, or update the attribute in a callback."
        )


def chosen_parameters(module: Any, names: tuple[str, ...]) -> list[Any]:
    """The parameters that have these names, or that belong to layers of these names."""
    known = {n: part for n, part in layout_of(module).parts.items() if isinstance(part, Variable)}
    chosen = [] if names else list(known)
    for name in names:
        if not (below := [key for key in known if f"{key}.".startswith(f"{name}.")]):
            raise ValueError(f"No parameter is at or below {name!r}. Use {listing(known, 30)}.")
        chosen += below
    return [known[name] for name in chosen]


def checked_arrays(parameters: Mapping[str, Any], values: Mapping[str, Any], what: str) -> Any:
    """`values` as arrays, if each has the name and the shape of a parameter."""
    arrays = {}
    for name, value in values.items():
        if (parameter := parameters.get(name)) is None:
            raise ValueError(f"No parameter is named {name!r}. Use {listing(parameters, 30)}.")
        arrays[name] = array = as_dtype(inputs.as_numbers(value, name), parameter.stored.dtype)
        if array.shape != parameter.stored.shape:
            raise ValueError(
                f"The {what} of {name} needs shape {parameter.shape}, not {array.shape}."
            )
    return arrays


@effect
def check_arrays(arrays: Mapping[str, Array], what: str) -> None:
    for name, array in arrays.items():
        if not is_finite(array):
            raise NotFiniteError(f"The {what} of {name} holds NaN or infinity.")


def float_type(dtype: Any) -> np.dtype:
    if dtype not in ("float32", "float64", np.float32, np.float64, float):
        raise ValueError(f'A model can be "float32" or "float64", not {dtype!r}.')
    return np.dtype(dtype)


def check_layers(layers: tuple[Any, ...]) -> None:
    if not layers or not all(isinstance(layer, Tree) for layer in layers):
        raise TypeError(
            f"Sequential takes one or more modules, not {layers!r}. "
            "Write it as Sequential(Linear(8, 1), Sigmoid())."
        )


def check_width(layer: Any, x: Any) -> None:
    shape = getval(x).shape
    if not shape or shape[-1] != layer.input_width:
        raise ValueError(
            f"{layer!r} takes {layer.input_width} columns, but its input has shape {shape}. "
            "Give it the columns that it was made for, or make it with the input's width."
        )


# Losses

# The square of a probability below the first underflows. Within the second of 1, half of the
# digits of 1 - p are gone.
NEAR_0, NEAR_1 = 1e-150, 1e-8
# How far from 1 the sum of a row of labels, or of outputs, may be through rounding to float32.
LABEL_SUM, OUTPUT_SUM = 1e-6, 1e-4

SOFTMAX_OF_ONE = "A Softmax over one output is always 1. End the model with Sigmoid()."


def class_weights(name: str, weights: Any) -> Array | None:
    if weights is None:
        return None
    array = inputs.as_numbers(weights, name).astype(float)
    if array.ndim > 1 or not (np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise ValueError(f"{name} must be finite numbers of at least 0, not all 0: {weights!r}.")
    return array


def checked_loss_arguments(loss: Any, output: Any, y: Any, sample_weight: Any) -> tuple[Any, ...]:
    """The output, the labels, a weight for each row, and the sum of the weights."""
    given = output
    if not isbox(output):
        output = inputs.as_numbers(output, "output")
        output = output if output.dtype.kind == "f" else output.astype(float)
    if not (array := getval(output)).ndim:
        raise ValueError("The output is a single number. It must have a row for each label.")
    rows, dtype = len(array), array.dtype
    if not (isinstance(y, np.ndarray) and y.ndim and len(y) == rows):
        inputs.check_aligned(given, rows, y, "y")
    if sample_weight is None:
        inputs.check_total(rows, 1)
        weights, total = ones(rows, dtype), float(rows)
    else:
        weights = as_dtype(_sample_weights(sample_weight, y, rows), dtype)
        total = as_float(weights.sum())
    labels = as_dtype(inputs.as_numbers(y, "y"), dtype)
    if labels.ndim not in (1, 2):
        raise ValueError(f"y has shape {labels.shape}. It must be (n,) or (n, outputs).")
    labels = labels[:, None] if labels.ndim == 1 else labels
    output = as_columns(output, rows)
    check_labels(loss, labels, getval(output).shape[1])
    return output, labels, weights, total


@opaque
def _sample_weights(sample_weight: Any, y: Any, rows: int) -> Any:
    weights = inputs.as_weights(sample_weight, y, rows)
    assert weights is not None
    inputs.check_total(rows, weights.sum())
    return weights


@effect
def check_labels(loss: Any, y: Array, width: int) -> None:
    loss.check(y, width)


def _check_finite_labels(y: Array) -> None:
    inputs.check_finite(y[:, 0] if y.shape[1] == 1 else y, "y")


@effect
def check_mean(mean: Any, output: Any) -> None:
    if not math.isfinite(getval(mean)):
        inputs.check_finite(getval(output_of(output).values), "output")


def as_columns(output: Any, rows: int) -> Any:
    """A model's output with shape `(rows, k)`. Probabilities keep their link to the logits."""
    shape: tuple[int, ...] = getattr(getval(output), "shape", ())
    if len(shape) == 2 and shape[0] == rows:
        return output
    if shape != (rows,) and not (len(shape) == 3 and shape[:2] == (rows, 1)):  # from an Embedding
        found = f"shape {shape}" if shape else f"a {type(getval(output)).__name__}"
        raise ValueError(f"The model returned {found} for {rows} rows, and not (n,) or (n, k).")
    values, link = output_of(output)
    if link is softmax and len(shape) == 1:
        raise ValueError(SOFTMAX_OF_ONE)
    return Output(values.reshape((rows, shape[-1] if len(shape) == 3 else 1)), link).linked()


def checked_output(loss: Any, output: Any, rows: int) -> Any:
    """The output with shape `(rows, k)`, if it is of the kind that the loss takes."""
    output = as_columns(output, rows)
    link, logits = link_of(output)
    if link and loss.takes == "scores" and output_of(output).link:
        raise ValueError(
            f"{loss!r} takes scores, but the model gives probabilities. Leave out its last "
            "layer, the Sigmoid or Softmax."
        )
    if link and link_of(logits)[0]:
        raise ValueError(
            "The model ends with two Sigmoid or Softmax layers in a row, so the second takes "
            "probabilities for logits. Leave out the first of them."
        )
    if link is softmax and getval(output).shape[1] == 1:
        raise ValueError(SOFTMAX_OF_ONE)
    return output


def declared_labels(loss: Any, y: Array, output: Any) -> Array:
    """The labels in the form that the loss declares."""
    if loss.labels is None:
        return y
    if loss.labels == "one_hot":
        return one_hot(y, getval(output).shape[1], y.dtype)
    return y.astype(int) if y.shape[1] == 1 else y.argmax(axis=1)[:, None]


def columns_of_losses(loss: Any, losses: Any, output: Any) -> int:
    """How many losses `forward` gave for each row."""
    shape, (rows, width) = getattr(getval(losses), "shape", ()), getval(output).shape
    if shape in ((rows,), (rows, 1), (rows, width)):
        return 1 if len(shape) == 1 else shape[1]
    remedy = "Return one loss for each row, of shape (n,): the mean is taken for you."
    if shape == (rows, rows):
        remedy = KEEPDIMS
    name = type(loss).__name__
    raise ValueError(f"{name}.forward returned shape {shape} for {rows} rows. {remedy}")


KEEPDIMS = (
    "An array of shape (n,) was probably broadcast against one of shape (n, 1). Pass "
    "keepdims=True to the sum or mean over each row."
)


def check_any_labels(loss: Any, y: Array, width: int) -> None:
    _check_finite_labels(y)
    if loss.takes not in (None, "probabilities", "scores", "values"):
        raise ValueError(
            f"takes must be 'probabilities', 'scores' or 'values', not {loss.takes!r}."
        )
    if loss.labels is not None:
        check_class_labels(loss, y, width, fewest_outputs=1)
    elif y.shape[1] not in (1, width):
        raise _mismatch(loss, y, width)
    elif y.shape[1] < width and loss.takes != "values" and (y == np.floor(y)).all():
        raise _undeclared(loss)


def _undeclared(loss: Any) -> ValueError:
    return ValueError(
        f"y holds class numbers, which {type(loss).__name__}.forward would broadcast against each "
        "class's output. Declare what forward needs in its class: labels = 'one_hot' or labels = "
        "'indices'. If y is the target of a regression, declare takes = 'values'."
    )


def check_binary_labels(loss: Any, y: Array, width: int) -> None:
    if y.shape[1] != width:
        raise _mismatch(loss, y, width)
    if loss.pos_weight is not None and loss.pos_weight.size not in (1, width):
        raise ValueError(f"pos_weight needs one number, or one for each of the {width} outputs.")
    if np.count_nonzero(y * y - y) and not 0 <= y.min() <= y.max() <= 1:  # the first test is quick
        _check_finite_labels(y)
        raise ValueError(
            f"{type(loss).__name__} needs labels from 0 to 1, but y holds {_distinct(y)}. "
            "Pass y == positive_label, or use CrossEntropyLoss for more than two classes."
        )


def check_class_labels(loss: Any, y: Array, width: int, fewest_outputs: int) -> None:
    if loss.labels not in (None, "one_hot", "indices"):
        raise ValueError(f"labels must be 'one_hot' or 'indices', not {loss.labels!r}.")
    if width < fewest_outputs or y.shape[1] not in (1, width):
        raise _mismatch(loss, y, width)
    if fewest_outputs > 1 and loss.weight is not None and loss.weight.shape != (width,):
        raise ValueError(f"weight needs one number for each of the model's {width} classes.")
    if y.shape[1] > 1:
        _check_finite_labels(y)
        if (y < 0).any() or (np.abs(y.sum(axis=1) - 1) > LABEL_SUM).any():
            raise ValueError(
                f"{loss!r} needs each row of a 2-D y to be probabilities that sum to 1."
            )
        if loss.labels == "indices" and (y != np.floor(y)).any():
            raise ValueError(f"{loss!r} takes class numbers, so y cannot hold probabilities.")
    elif np.count_nonzero(y != np.minimum(np.floor(np.abs(y)), max(width, 2) - 1)):
        _check_finite_labels(y)
        raise ValueError(
            f"{loss!r} needs the labels 0 to {max(width, 2) - 1} for this model, but y holds "
            f"{_distinct(y)}. Number them with np.unique(y, return_inverse=True)[1]."
        )
    elif width > 1 and not loss.labels and loss.forward.__module__ != "minilearn.losses":
        raise _undeclared(loss)


def check_targets(loss: Any, y: Array, width: int) -> None:
    _check_finite_labels(y)
    if y.shape[1] != width:
        raise ValueError(
            f"{type(loss).__name__} cannot score {width} outputs against y of shape {y.shape}. "
            "Give y one column for each output."
        )


def _distinct(y: Array) -> str:
    return listing(int(label) if label.is_integer() else label for label in np.unique(y).tolist())


def _mismatch(loss: Any, y: Array, width: int) -> ValueError:
    return ValueError(
        f"{loss!r} cannot score {width} outputs against y of shape {y.shape}. For two classes use "
        "Linear(d, 1), Sigmoid and BCELoss; for k, Linear(d, k), Softmax and CrossEntropyLoss."
    )


@effect
def check_range(p: Any, last_layer: str) -> None:
    if ((p < 0) | (p > 1)).any():
        raise ValueError(
            "The loss needs probabilities, but the model gave values outside 0 to 1. "
            f"End the model with {last_layer}()."
        )


def check_probabilities(p: Any, y: Array, last_layer: str) -> None:
    """For probabilities whose logits are unknown."""
    _check_probabilities(getval(p), y, last_layer, isbox(p))


@effect
def _check_probabilities(p: Array, y: Array, last_layer: str, needs_gradient: bool) -> None:
    if last_layer == "Softmax" and (np.abs(p.sum(axis=1) - 1) > OUTPUT_SUM).any():
        raise ValueError("The model's rows do not sum to 1. End the model with Softmax().")
    check_range(p, last_layer)
    is_saturated = (p <= NEAR_0) & (y > 0)
    if last_layer == "Sigmoid":
        is_saturated |= (1 - p < NEAR_1) & (y < 1)
    if needs_gradient and is_saturated.any():
        raise NotFiniteError(
            "A probability has saturated against its label, so its gradient is lost. Return the "
            f"result of minilearn's {last_layer}() unchanged, and the loss will use its logits."
        )


# The objective and its gradient


def warn_if_constant(result: Any, arrays: list[Any]) -> Any:
    value = result[0] if type(result) in (tuple, list) and result else result
    if arrays and not (isbox(value) and value._trace >= arrays[0]._trace) and value is not None:
        warnings.warn(
            "The function's value does not depend on the model, so its gradient is 0. Call the "
            "model that the function is given, as in lambda m: loss(m(x), y).",
            stacklevel=6,
        )
    return result


def penalty_argument(penalty: Any) -> Any:
    if not (penalty is None or callable(penalty) or isinstance(penalty, Penalty)):
        raise TypeError(
            f"penalty must be a function of the parameters by name, not {penalty!r}. For the "
            "usual ones, pass a number as l2= or l1=."
        )
    return penalty


def check_trainable(parameters: Any) -> None:
    if not parameters:
        raise ValueError("The model has nothing to train. Add a parameter, or call unfreeze().")


def check_vector(vector: Array, layout: Layout) -> None:
    if vector.shape != (layout.size,):
        raise ValueError(f"The vector must have shape ({layout.size},), not {vector.shape}.")
    check_step("a parameter", as_dtype(vector, layout.dtype), 0.0)


@effect
def check_value_and_gradient(value: float, gradient: Mapping[str, Array]) -> None:
    if not math.isfinite(value):
        raise NotFiniteError(f"The loss is {value}.")
    if not all(map(is_finite, gradient.values())):
        names = [name for name, array in gradient.items() if not is_finite(array)]
        raise UndefinedGradientError(
            f"The loss is finite, but the gradient of {listing(names)} holds NaN or infinity. Look "
            "for a sqrt, log, norm, std or power at 0, also in the branch that an anp.where does "
            "not take, and keep its input away from 0, as in anp.sqrt(x + 1e-12)."
        )


# Optimizers


def check_no_parameters(kind: Any, arguments: tuple[Any, ...]) -> None:
    if arguments and isinstance(arguments[0], Mapping | Tree):
        names = kind.__init__.__code__.co_varnames
        if names[1:2] == ("lr",):
            raise TypeError(
                f"An optimizer takes no parameters here. Write {kind.__name__}(lr=0.01), and give "
                "the model to Trainer or to apply."
            )


def gradient_arrays(gradient: Any) -> dict[str, Array]:
    if not isinstance(gradient, (dict, Mapping)):
        raise TypeError(
            f"The gradient must be a dict of arrays by parameter name, not a "
            f"{type(gradient).__name__}. Write value, gradient = value_and_gradient(f, model)."
        )
    return {name: inputs.as_numbers(values, name) for name, values in gradient.items()}


def checked_gradient(optimizer: Any, parameters: Mapping[str, Any], gradient: Any) -> Any:
    """The gradient's arrays for the parameters that are not frozen."""
    if type(gradient) is not dict:
        gradient = gradient_arrays(gradient)
    arrays = checked_arrays(parameters, gradient, "gradient")
    if not is_built_in(optimizer):  # the built-in rules pass a NaN on to `check_step`
        if not hasattr(optimizer, "max_norm"):
            raise TypeError(f"{type(optimizer).__name__}.__init__ must call super().__init__(lr).")
        check_arrays(arrays, "gradient")
    return {name: array for name, array in arrays.items() if not parameters[name].frozen}


def checked_update(name: str, parameter: Any, gradient: Array, update: Any) -> tuple[Array, Any]:
    """What `update` returned, with the value in the parameter's type."""
    if not (type(update) is tuple and len(update) == 2 and type(update[1]) is dict):
        raise TypeError("update must return (value, state), where the state is a dict.")
    value = named(as_dtype(update[0], parameter.stored.dtype), "new " + name)
    if value.shape != parameter.stored.shape:
        raise ValueError(f"update gave {name} the shape {value.shape}, not {parameter.shape}.")
    check_step(name, value, gradient)
    return value, update[1]


@effect
def check_step(name: str, value: Array, gradient: Any) -> None:
    if not is_finite(value):
        check_arrays({name: gradient}, "gradient")
        raise NotFiniteError(f"The step would make {name} NaN or infinite.")


# The trainer

REMEDY = "The usual fix is to lower the learning rate, or to scale the columns with Standardize(X)."
# A fit that ends at the first multiple of its first loss warns. At the second it has diverged.
ROSE, DIVERGED = 10, 1e10
WARNINGS = {
    "separable": "The loss has no minimum, as when the classes are separable, wholly or in part: "
    "the weights would grow without end. Pass l2 > 0 for a fit that has one.",
    "stalled": "No step lowers the loss any more, but this could not be confirmed as a minimum. "
    "The model may have kinks, or columns that are nearly copies of one another: try l2 > 0.",
}


def validation_arguments(validation: Any) -> tuple[Any, ...]:
    """`Objective`'s arguments for validation: a stream alone, or X, y and perhaps weights."""
    if validation is None:
        return ()
    if isinstance(validation, tuple | list):
        is_batch = (
            isinstance(b, tuple | list) and b and hasattr(b[0], "shape") for b in validation
        )
        if validation and all(is_batch):
            return (validation,)
        if len(validation) in (2, 3):
            return tuple(validation)
    elif isinstance(validation, Iterable) and not hasattr(validation, "shape"):
        return (validation,)
    raise TypeError(
        "validation must be (X_val, y_val), those and sample weights, or a stream of such batches."
    )


@contextmanager
def columns_kept_if_trained(objective: Any, history: Any) -> Iterator[None]:
    """Give the model the names of the training columns, and take them back if no epoch ends."""
    model, epochs = objective.model, len(history)
    if is_new := bool(objective.columns and model.columns is None):
        model.columns = objective.columns
    try:
        yield
    finally:
        if is_new and len(history) == epochs:
            model.columns = None


def warn_unless_proximal(optimizer: Any, objective: Any) -> None:
    if objective.is_penalised and objective.penalty.l1 is not None and not optimizer.is_proximal:
        warnings.warn(
            f"{type(optimizer).__name__} lowers the loss with its l1 penalty, but leaves "
            "no weight at exactly 0. For zeros, use Newton, LBFGS, SGD or Adam.",
            stacklevel=4,
        )


def check_not_diverged(run: Any, loss: float) -> None:
    if not math.isfinite(loss):
        raise NotFiniteError(f"The loss is {loss}.")
    rows = run.history.rows
    first = rows[run.first_epoch]["loss"] if len(rows) > run.first_epoch else loss
    if loss > DIVERGED * max(1, abs(run.first_loss), abs(first)):
        raise NotFiniteError(f"The loss has grown to {loss:.3g}.")


def divergence(run: Any, error: NotFiniteError) -> NotFiniteError:
    remedy = "" if isinstance(error, UndefinedGradientError) else f" {REMEDY}"
    return NotFiniteError(
        f"Training diverged in epoch {run.epoch}. {error} The model keeps the parameters "
        f"that it had before this epoch.{remedy}"
    )


def warn_of_bad_ending(run: Any) -> None:
    history = run.history
    if history.stop_reason in WARNINGS:
        warnings.warn(WARNINGS[history.stop_reason], stacklevel=3)
    elif not math.isnan(run.first_loss):
        last = history[(history.restored_epoch or 0) - 1]["loss"]
        if last > ROSE * max(abs(run.first_loss), 1):
            warnings.warn(f"The loss rose to {last:.3g}. {REMEDY}", stacklevel=3)
