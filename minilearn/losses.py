"""Losses: each is a weighted mean of one number for each row."""

from __future__ import annotations

from typing import Any, ClassVar

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from minilearn.engine import inputs, primitives, sources
from minilearn.engine.checks import Array, NotFiniteError, forget_declarations, listing
from minilearn.engine.forward import ForwardPass, Link, Output, logits_of
from minilearn.engine.primitives import one_hot

# The square of a probability below the first underflows. Within the second of 1, half of the
# digits of 1 - p are gone.
NEAR_0, NEAR_1 = 1e-150, 1e-8
# Above which output the label is 1. "values" estimate y itself, as in a regression.
CUTS = {"probabilities": 0.5, "scores": 0.0, "values": 0.5}
READS_PARAMETERS = (
    "The loss reads a parameter, which would get no gradient from it. Keep parameters in the "
    "model, and add a term on them with penalty=, as in "
    "fit(X, y, penalty=lambda p: anp.sum(p['0.weight'] ** 4))."
)

LABEL_SUM, OUTPUT_SUM = 1e-6, 1e-4  # how far from 1 rounding, to float32 too, takes a row's shares


class Loss:
    """Subclass this and define `forward`, with `autograd.numpy`. Calling it gives the mean.

    >>> class Hinge(Loss):
    ...     takes = "scores"
    ...     def forward(self, output, y):
    ...         return anp.maximum(0, 1 - (2 * y - 1) * output)
    >>> float(Hinge()([2.0, 0.0], [1, 0]))
    0.5
    """

    # What a loss may declare. A subclass inherits these four.
    takes: ClassVar[str | None] = None  # what the model's output is: one of the keys of `CUTS`
    multilabel: ClassVar[bool] = False  # each output is a label of its own, not one of k classes
    has_minimum: ClassVar[bool | None] = None  # False if it falls for ever as a score grows
    complement: ClassVar[str | None] = None  # the name of 1 - loss, if it has one
    # One with its own `forward` declares these afresh.
    link: ClassVar[Link | None] = None  # the function whose input `from_logits` scores
    static_graph: ClassVar[bool] = False  # as for a module, and never inherited

    def __init_subclass__(cls) -> None:
        if cls.takes not in (None, *CUTS):
            raise ValueError(f"takes must be one of {listing(CUTS)}, not {cls.takes!r}.")
        forget_declarations(cls, Loss, ["link"])

    def forward(self, output: Any, y: Array) -> Any:
        """The loss of each row: shape `(n,)`, or `(n, k)` to be averaged over the columns.

        `output` has shape `(n, k)`, and `y` is 2-D too, so the two never broadcast to `(n, n)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, output, y).")

    def from_logits(self, z: Any, y: Array) -> Any:
        """What `forward` gives for `link(z)`, without the rounding of the probabilities."""
        raise NotImplementedError

    def check(self, y: Array, width: int) -> None:
        """Refuse labels that cannot be scored against `width` outputs."""
        if y.shape[1] not in (1, width):
            raise _mismatch(self, y, width)

    def per_sample(self, output: Output, y: Array) -> Any:
        """The loss of each row, given what `Module.logits` returned."""
        z, link = as_columns(output.values, len(y)), output.link
        if link and link is type(self).link:
            return self.from_logits(z, y)
        if link and self.takes == "scores":
            raise ValueError(
                f"{self!r} takes scores, but the model gives probabilities. Leave out its last "
                "layer, the Sigmoid or Softmax."
            )
        with ForwardPass(refusal=READS_PARAMETERS):
            losses = self.forward(Output(z, link).linked(), y)
        shape = np.shape(getval(losses))
        if shape[:1] != (len(y),) or shape[1:] not in ((), (1,), z.shape[1:]):
            raise ValueError(
                f"{type(self).__name__}.forward returned shape {shape} for {len(y)} rows. "
                "Return one loss for each row, of shape (n,): the mean is taken for you."
            )
        return losses

    def __call__(self, output: Any, y: Any, sample_weight: Any = None) -> Any:
        values, link = logits_of(output)
        values = values if isbox(values) else inputs.as_numbers(values, "output").astype(float)
        inputs.check_finite(getval(values), "output")
        n = len(values)
        inputs.check_aligned(output, n, y, "y")
        weights = inputs.as_weights(sample_weight, y, n)
        weights = np.ones(n) if weights is None else weights
        inputs.check_total(n, weights.sum())
        values, y = as_columns(values, n), sources.as_targets(y).astype(float)
        self.check(y, values.shape[1])
        losses = self.per_sample(Output(values, link), y)
        return primitives.weighted_sum(losses, weights) / weights.sum()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def as_scores(output: Output, loss: Loss | None) -> Array:
    """One output for each label as scores, which predict 1 where they are above 0."""
    if output.link:
        return output.values
    if loss and loss.takes:
        return output.values - CUTS[loss.takes]
    raise ValueError(
        "It is not known whether the model gives probabilities, cut at 0.5, or scores, cut at 0. "
        "End it with Sigmoid(), or give the class of its loss the attribute takes = 'scores' or "
        "takes = 'probabilities'." + " Then pass that as loss=." * (loss is None)
    )


def predicted_classes(output: Output, loss: Loss | None) -> Array:
    """Each row's class, in one column. For several labels a row, a column of 0 or 1 for each."""
    if output.values.shape[1] == 1 or (loss and loss.multilabel):
        return (as_scores(output, loss) > 0).astype(int)
    return output.values.argmax(axis=1)[:, None]


def as_columns(output: Any, rows: int) -> Any:
    """A model's output with shape `(rows, k)`."""
    shape: tuple[int, ...] = getattr(getval(output), "shape", ())
    if len(shape) == 3 and shape[:2] == (rows, 1):  # as from an Embedding of one column
        return output.reshape(rows, shape[2])
    if shape[:1] != (rows,) or len(shape) > 2:
        raise ValueError(
            f"The model returned shape {shape} for {rows} rows. It must return (n,) or (n, k)."
        )
    return output[:, None] if len(shape) == 1 else output


def class_numbers(values: Array) -> Array:
    """The class that each row of probabilities, or each label, stands for."""
    return values.argmax(axis=1) if values.shape[1] > 1 else np.rint(values[:, 0]).astype(int)


def _labels(y: Array) -> str:
    return listing(int(label) if label.is_integer() else label for label in np.unique(y).tolist())


def _mismatch(loss: Loss, y: Array, width: int) -> ValueError:
    return ValueError(
        f"{loss!r} cannot score {width} outputs against y of shape {y.shape}. For two classes use "
        "Linear(d, 1), Sigmoid and BCELoss; for k, Linear(d, k), Softmax and CrossEntropyLoss."
    )


def _check_binary(loss: Loss, y: Array, width: int) -> None:
    if y.shape[1] != width:
        raise _mismatch(loss, y, width)
    if y.size and (y.min() < 0 or y.max() > 1):
        raise ValueError(
            f"{type(loss).__name__} needs labels from 0 to 1, but y holds {_labels(y)}. "
            "Pass y == positive_label, or use CrossEntropyLoss for more than two classes."
        )


def _check_classes(loss: Loss, y: Array, width: int) -> None:
    if y.shape[1] > 1:
        if y.shape[1] != width:
            raise _mismatch(loss, y, width)
        if (y < 0).any() or not np.allclose(y.sum(axis=1), 1, rtol=0, atol=LABEL_SUM):
            raise ValueError(f"{loss!r} needs each row of a 2-D y to hold shares that sum to 1.")
    elif ((y < 0) | (y >= max(width, 2)) | (y != np.floor(y))).any():
        raise ValueError(
            f"{loss!r} needs the labels 0 to {max(width, 2) - 1} for this model, but y holds "
            f"{_labels(y)}. Number them with np.unique(y, return_inverse=True)[1]."
        )


def _check_probabilities(p: Array, last_layer: str) -> None:
    if ((p < 0) | (p > 1)).any():
        raise ValueError(
            "The loss needs probabilities, but the model gave values outside 0 to 1. "
            f"End the model with {last_layer}()."
        )


def _log_where_needed(p: Any, y: Array, floor: float, last_layer: str) -> Any:
    """`y log(p)` for a model that gives only probabilities. Below `floor`, p has lost digits."""
    _check_probabilities(plain := getval(p), last_layer)
    if isbox(p) and ((plain < floor) & (y > 0)).any():
        raise NotFiniteError(
            "A probability has saturated against its label, so its gradient is lost. Return the "
            f"result of minilearn's {last_layer}() unchanged, and the loss will use its logits."
        )
    with np.errstate(divide="ignore"):
        return y * anp.log(p + (y == 0))


class BCELoss(Loss):
    """-y log(p) - (1 - y) log(1 - p), for labels of 0 and 1 or anything between.

    >>> round(float(BCELoss()([0.5, 0.5], [0, 1])), 4)
    0.6931
    """

    takes, has_minimum, multilabel = "probabilities", False, True
    link, static_graph = primitives.sigmoid, True

    def check(self, y: Array, width: int) -> None:
        _check_binary(self, y, width)

    def forward(self, output: Any, y: Array) -> Any:
        if (found := logits_of(output)).link is primitives.sigmoid:  # as when a subclass calls this
            return primitives.binary_cross_entropy(found.values, y)
        ones = _log_where_needed(output, y, NEAR_0, "Sigmoid")
        return -ones - _log_where_needed(1 - output, 1 - y, NEAR_1, "Sigmoid")

    def from_logits(self, z: Any, y: Array) -> Any:
        return primitives.binary_cross_entropy(z, y)


class BCEWithLogitsLoss(Loss):
    """`BCELoss` of sigmoid(z), for a model that ends without a `Sigmoid` and gives the logits z.

    >>> round(float(BCEWithLogitsLoss()([0.0, 0.0], [0, 1])), 4)
    0.6931
    """

    takes, has_minimum, multilabel = "scores", False, True
    static_graph = True

    def check(self, y: Array, width: int) -> None:
        _check_binary(self, y, width)

    def forward(self, output: Any, y: Array) -> Any:
        return primitives.binary_cross_entropy(output, y)


class CrossEntropyLoss(Loss):
    """-log(p of the true class). Labels are class numbers from 0, or rows of probabilities.

    >>> round(float(CrossEntropyLoss()([[0.25, 0.25, 0.5]], [2])), 4)
    0.6931
    """

    takes, has_minimum = "probabilities", False
    link, static_graph = primitives.softmax, True

    def check(self, y: Array, width: int) -> None:
        if width < 2:
            raise _mismatch(self, y, width)
        _check_classes(self, y, width)

    def forward(self, output: Any, y: Array) -> Any:
        if (found := logits_of(output)).link is primitives.softmax:  # as when a subclass calls this
            return CrossEntropyLoss.from_logits(self, found.values, y)
        if (np.abs(getval(output).sum(axis=1) - 1) > OUTPUT_SUM).any():
            raise ValueError("The model's rows do not sum to 1. End the model with Softmax().")
        return -_log_where_needed(output, one_hot(y, output.shape[1]), NEAR_0, "Softmax").sum(1)

    def from_logits(self, z: Any, y: Array) -> Any:
        return primitives.cross_entropy(z, one_hot(y, getval(z).shape[1]))


class MSELoss(Loss):
    """(output - y)², averaged over the outputs.

    >>> float(MSELoss()([1.0, 3.0], [0, 0]))
    5.0
    """

    takes = "values"
    has_minimum = static_graph = True

    def check(self, y: Array, width: int) -> None:
        if y.shape[1] != width:
            raise ValueError(
                f"MSELoss cannot score {width} outputs against y of shape {y.shape}. "
                "Give y one column for each output."
            )

    def forward(self, output: Any, y: Array) -> Any:
        return (output - y) ** 2


class ZeroOneLoss(Loss):
    """1 - accuracy. One output predicts 1 above 0.5; several predict the largest.

    >>> float(ZeroOneLoss()([0.9, 0.8], [1, 0]))
    0.5
    """

    takes, has_minimum, complement = "probabilities", True, "accuracy"
    link, static_graph = primitives.sigmoid, True

    def check(self, y: Array, width: int) -> None:
        _check_classes(self, y, width)

    def forward(self, output: Any, y: Array) -> Any:
        if output.shape[1] == 1 and not isbox(output):
            _check_probabilities(output, "Sigmoid")
        return self.from_logits(output - 0.5, y)

    def from_logits(self, z: Any, y: Array) -> Any:
        return primitives.zero_one(z, y)
