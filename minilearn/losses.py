"""Losses. Each `forward` gives one number for each row, and calling the loss gives their mean."""

from __future__ import annotations

from typing import Any, ClassVar

import autograd.numpy as anp

from minilearn import refusals
from minilearn.engine.checks import Array, as_call, check_amount
from minilearn.engine.links import logits_of
from minilearn.engine.primitives import (
    cross_entropy,
    log_loss,
    one_hot,
    sigmoid,
    softmax,
    weighted_mean,
    weighted_sum,
    xlogy,
    zero_one,
)


class Loss:
    """Subclass this and define `forward`, with `autograd.numpy`. Calling the loss gives the mean.

    >>> class Hinge(Loss):
    ...     takes = "scores"
    ...     def forward(self, output, y):
    ...         return anp.maximum(0, 1 - (2 * y - 1) * output)
    >>> float(Hinge()([2.0, 0.0], [1, 0]))
    0.5
    """

    # What a loss may declare about itself.
    takes: ClassVar[str | None] = None  # the output is "probabilities", "scores" or "values"
    labels: ClassVar[str | None] = None  # `forward` gets classes as "one_hot" rows or "indices"
    multilabel: ClassVar[bool] = False  # each output is a label of its own, not one of k classes
    has_minimum: ClassVar[bool | None] = None  # False if a larger score can always lower it
    complement: ClassVar[str | None] = None  # the name of 1 - loss, such as "accuracy"
    static_graph: ClassVar[bool] = False  # True lets the trainer compile it, as for a module

    def forward(self, output: Any, y: Array) -> Any:
        """The loss of each row: shape `(n,)`, or `(n, k)` to be averaged over the columns.

        `output` has shape `(n, k)`, and `y` is 2-D too, so the two never broadcast to `(n, n)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, output, y).")

    def __call__(self, output: Any, y: Any, sample_weight: Any = None) -> Any:
        output, y, weights, total = refusals.checked_loss_arguments(self, output, y, sample_weight)
        if (class_weights := self.class_weights(y)) is not None:
            total = weighted_sum(class_weights, weights)
        mean = weighted_mean(row_losses(self, output, y), weights, total)
        refusals.check_mean(mean, output)
        return mean

    def class_weights(self, y: Array) -> Array | None:
        """How much each row counts in the divisor of the mean, or None if each counts once."""
        return None

    def check(self, y: Array, width: int) -> None:
        """Refuse labels that cannot be scored against `width` outputs."""
        refusals.check_any_labels(self, y, width)

    def __repr__(self) -> str:
        return as_call(self)


def row_losses(loss: Loss, output: Any, y: Array) -> Any:
    """`loss.forward` on a model's output, with one number for each row."""
    output = refusals.checked_output(loss, output, len(y))
    losses = loss.forward(output, refusals.declared_labels(loss, y, output))
    columns = refusals.columns_of_losses(loss, losses, output)
    return losses if columns == 1 else anp.sum(losses, axis=1) / columns


class BCELoss(Loss):
    """Binary cross-entropy, -y log(p) - (1 - y) log(1 - p), for labels from 0 to 1.

    `pos_weight` multiplies the first term: a number, or one for each output.

    >>> round(float(BCELoss()([0.5, 0.5], [0, 1])), 4)
    0.6931
    """

    takes, has_minimum, multilabel = "probabilities", False, True
    static_graph = True
    pos_weight: Array | None = None

    def __init__(self, pos_weight: Any = None) -> None:
        self.pos_weight = refusals.class_weights("pos_weight", pos_weight)

    def forward(self, p: Any, y: Array) -> Any:
        # p rounds to 1 long before the gradient vanishes. So if a Sigmoid made p, and remembered
        # its input z, the same loss is computed as log(1 + exp(z)) - y z. Its derivative is p - y.
        if (z := logits_of(p, sigmoid)) is not None:
            return self._from_logits(z, y)
        refusals.check_probabilities(p, y, "Sigmoid")
        positive = y if self.pos_weight is None else self.pos_weight * y
        return -xlogy(positive, p) - xlogy(1 - y, 1 - p)  # xlogy(a, b) is a * log(b)

    def _from_logits(self, z: Any, y: Array) -> Any:
        if self.pos_weight is None:
            return log_loss(z, y)
        return self.pos_weight.astype(y.dtype) * y * log_loss(z, 1.0) + (1 - y) * log_loss(z, 0.0)

    def check(self, y: Array, width: int) -> None:
        refusals.check_binary_labels(self, y, width)


class BCEWithLogitsLoss(BCELoss):
    """`BCELoss` of sigmoid(z), for a model that ends without a `Sigmoid` and gives the logits z.

    >>> round(float(BCEWithLogitsLoss()([0.0, 0.0], [0, 1])), 4)
    0.6931
    """

    takes = "scores"
    static_graph = True

    def forward(self, z: Any, y: Array) -> Any:
        return self._from_logits(z, y)


class CrossEntropyLoss(Loss):
    """-log(p of the true class). Labels are class numbers from 0, or rows of probabilities.

    As in PyTorch, `weight` has a weight for each class, and `label_smoothing` is the fraction of
    each label that is spread evenly over all classes.

    >>> round(float(CrossEntropyLoss()([[0.25, 0.25, 0.5]], [2])), 4)
    0.6931
    """

    takes, has_minimum = "probabilities", False
    static_graph = True
    weight: Array | None = None
    label_smoothing = 0.0

    def __init__(self, weight: Any = None, label_smoothing: float = 0.0) -> None:
        self.weight = refusals.class_weights("weight", weight)
        self.label_smoothing = check_amount("label_smoothing", label_smoothing, most=1)

    def forward(self, p: Any, y: Array) -> Any:
        classes = p.shape[1]
        target, scale = one_hot(y, classes, p.dtype), None
        if smoothing := self.label_smoothing:
            target = (1 - smoothing) * target + smoothing / classes
        if self.weight is not None:  # a weighted target is `scale` times one that sums to 1
            target = target * self.weight.astype(p.dtype)
            scale = target.sum(axis=1)
            target = target / (scale + (scale == 0))[:, None]
        if (z := logits_of(p, softmax)) is not None:  # from the logits, as in BCELoss
            losses = cross_entropy(z, target)
        else:
            refusals.check_probabilities(p, target, "Softmax")
            losses = -anp.sum(xlogy(target, p), axis=1)
        return losses if scale is None else scale * losses

    def class_weights(self, y: Array) -> Array | None:
        """As in PyTorch, only class numbers are weighed in the divisor, and not probabilities."""
        if self.weight is None or y.shape[1] > 1:
            return None
        return one_hot(y, len(self.weight)) @ self.weight

    def check(self, y: Array, width: int) -> None:
        refusals.check_class_labels(self, y, width, fewest_outputs=2)


class MSELoss(Loss):
    """The mean squared error: (output - y)², averaged over the outputs.

    >>> float(MSELoss()([1.0, 3.0], [0, 0]))
    5.0
    """

    takes, has_minimum = "values", True
    static_graph = True

    def forward(self, output: Any, y: Array) -> Any:
        return (output - y) ** 2

    def check(self, y: Array, width: int) -> None:
        refusals.check_targets(self, y, width)


class ZeroOneLoss(Loss):
    """1 - accuracy. One output predicts 1 above 0.5, and several predict the largest.

    >>> float(ZeroOneLoss()([0.9, 0.8], [1, 0]))
    0.5
    """

    takes, has_minimum, complement = "probabilities", True, "accuracy"
    static_graph = True

    def forward(self, p: Any, y: Array) -> Any:
        if (z := logits_of(p, sigmoid)) is not None:
            return zero_one(z, y)  # 1 where the sign of z gives the wrong class
        if p.shape[1] == 1:
            refusals.check_range(p, "Sigmoid")
        return zero_one(p - 0.5, y)

    def check(self, y: Array, width: int) -> None:
        refusals.check_class_labels(self, y, width, fewest_outputs=1)
