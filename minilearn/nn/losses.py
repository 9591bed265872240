"""Losses: each is a weighted mean of one number for each row."""

from __future__ import annotations

from typing import Any, ClassVar

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from minilearn import arrays
from minilearn.arrays import Array, NotFiniteError, listing
from minilearn.nn import primitives
from minilearn.nn.autodiff import row_seed
from minilearn.nn.module import Watched


class Loss(Watched):
    """Subclass this and define `forward`, with `autograd.numpy`."""

    links: ClassVar[tuple[str, ...]] = ()  # the final layers whose input `from_logits` can score
    complement: ClassVar[str | None] = None  # the name of 1 - loss, if it has one

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and "from_logits" not in vars(cls):
            cls.links = ()  # a parent's shortcut is void

    def forward(self, output: Any, y: Array) -> Any:
        """The loss of each row: shape `(n,)`, or `(n, k)` to be averaged over the columns.

        `output` has shape `(n, k)`, and `y` is 2-D too, so the two never broadcast to `(n, n)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, output, y).")

    def from_logits(self, z: Any, y: Array) -> Any:
        """What `forward` gives after one of `links`, from that layer's input."""
        raise NotImplementedError

    def check(self, y: Array, width: int) -> None:
        """Refuse labels that cannot be scored against `width` outputs."""
        if y.shape[1] not in (1, width):
            raise _mismatch(self, y, width)

    def targets(self, y: Any, width: int, first_row: int = 0) -> Array:
        """The user's `y` as a checked 2-D array."""
        y = arrays.as_numbers(y, "y")
        if y.ndim not in (1, 2):
            raise ValueError(f"y has shape {y.shape}. It must be (n,) or (n, {width}).")
        arrays.check_finite(y, "y", first_row)
        y = y[:, None] if y.ndim == 1 else y
        self.check(y, width)
        return y

    def rows(self, z: Any, link: str | None, y: Array) -> Any:
        """The loss of each row, given what `Module.logits` returned."""
        z = as_columns(z, len(y))
        if link in self.links:
            return self.from_logits(z, y)
        losses = self.forward(primitives.LINKS[link](z), y)
        shape = np.shape(getval(losses))
        if shape[:1] != (len(y),) or shape[1:] not in ((), (1,), z.shape[1:]):
            raise ValueError(
                f"{type(self).__name__}.forward returned shape {shape} for {len(y)} rows. "
                "Return one loss for each row, of shape (n,): the mean is taken for you."
            )
        return losses

    def __call__(self, output: Any, y: Any, sample_weight: Any = None) -> Any:
        """The mean loss of a model's output."""
        given, output = output, output if isbox(output) else arrays.as_numbers(output, "output")
        arrays.check_finite(getval(output), "output")
        n = len(output)
        arrays.check_aligned(given, n, y, "y")
        weights = arrays.as_weights(sample_weight, y, n)
        weights = np.ones(n) if weights is None else weights
        arrays.check_total(n, weights.sum())
        output = as_columns(output, n).astype(float)
        losses = self.rows(output, None, self.targets(y, output.shape[1]).astype(float))
        return anp.sum(losses * row_seed(getval(losses), weights)) / weights.sum()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def as_columns(output: Any, rows: int) -> Any:
    """A model's output with shape `(rows, k)`."""
    shape: tuple[int, ...] = getattr(getval(output), "shape", ())
    if shape[:1] != (rows,) or len(shape) > 2:
        raise ValueError(
            f"The model returned shape {shape} for {rows} rows. It must return (n,) or (n, k)."
        )
    return output[:, None] if len(shape) == 1 else output


def one_hot(y: Array, width: int) -> Array:
    """Class numbers as rows of probabilities. Such rows are passed through."""
    return y if y.shape[1] == width else (np.arange(width)[:, None] == y.T).astype(float).T


def class_numbers(values: Array) -> Array:
    """The class that each row of probabilities, or each label, stands for."""
    return values.argmax(axis=1) if values.shape[1] > 1 else np.rint(values[:, 0]).astype(int)


def _mismatch(loss: Loss, y: Array, width: int) -> ValueError:
    return ValueError(
        f"{loss!r} cannot score {width} outputs against y of shape {y.shape}. For two classes use "
        "Linear(d, 1), Sigmoid and BCELoss; for k, Linear(d, k), Softmax and CrossEntropyLoss."
    )


def _check_classes(loss: Loss, y: Array, width: int) -> None:
    if y.shape[1] > 1:
        if y.shape[1] != width:
            raise _mismatch(loss, y, width)
        if (y < 0).any() or not np.allclose(y.sum(axis=1), 1, rtol=0, atol=1e-6):
            raise ValueError(f"{loss!r} needs each row of a 2-D y to hold shares that sum to 1.")
    elif ((y < 0) | (y >= max(width, 2)) | (y != np.floor(y))).any():
        raise ValueError(
            f"{loss!r} needs the labels 0 to {max(width, 2) - 1} for this model, but y holds "
            f"{listing(np.unique(y))}. Number them with np.unique(y, return_inverse=True)[1]."
        )


def _log_where_needed(p: Any, y: Array, floor: float, last_layer: str) -> Any:
    """`y log(p)` for a model that gives only probabilities. Below `floor`, p has lost digits."""
    plain = getval(p)
    if ((plain < 0) | (plain > 1)).any():
        raise ValueError(
            f"The loss needs probabilities, but the model gave values outside 0 to 1. "
            f"End the model with {last_layer}()."
        )
    if isbox(p) and ((plain < floor) & (y > 0)).any():
        raise NotFiniteError(
            "A probability has saturated against its label, so its gradient is lost. Return the "
            f"result of minilearn's {last_layer}() unchanged, and the loss will use its logits."
        )
    with np.errstate(divide="ignore"):
        return y * anp.log(p + (y == 0))


class BCELoss(Loss):
    """-y log(p) - (1 - y) log(1 - p), for labels of 0 and 1 or anything between."""

    links = ("sigmoid",)

    def check(self, y: Array, width: int) -> None:
        if y.shape[1] != width:
            raise _mismatch(self, y, width)
        if y.size and (y.min() < 0 or y.max() > 1):
            raise ValueError(
                f"BCELoss needs labels from 0 to 1, but y holds {listing(np.unique(y))}. "
                "Pass y == positive_label, or use CrossEntropyLoss for more than two classes."
            )

    def forward(self, output: Any, y: Array) -> Any:
        ones = _log_where_needed(output, y, 1e-150, "Sigmoid")
        return -ones - _log_where_needed(1 - output, 1 - y, 1e-8, "Sigmoid")

    def from_logits(self, z: Any, y: Array) -> Any:
        return primitives.binary_cross_entropy(z, y)


class CrossEntropyLoss(Loss):
    """-log(p of the true class). Labels are class numbers from 0, or rows of probabilities."""

    links = ("softmax",)

    def check(self, y: Array, width: int) -> None:
        if width < 2:
            raise _mismatch(self, y, width)
        _check_classes(self, y, width)

    def forward(self, output: Any, y: Array) -> Any:
        if (np.abs(getval(output).sum(axis=1) - 1) > 1e-4).any():
            raise ValueError("The model's rows do not sum to 1. End the model with Softmax().")
        return -_log_where_needed(output, one_hot(y, output.shape[1]), 1e-150, "Softmax").sum(1)

    def from_logits(self, z: Any, y: Array) -> Any:
        return primitives.cross_entropy(z, one_hot(y, getval(z).shape[1]))


class MSELoss(Loss):
    """(output - y)², averaged over the outputs."""

    def check(self, y: Array, width: int) -> None:
        if y.shape[1] != width:
            raise ValueError(
                f"MSELoss cannot score {width} outputs against y of shape {y.shape}. "
                "Give y one column for each output."
            )

    def forward(self, output: Any, y: Array) -> Any:
        return (output - y) ** 2


class ZeroOneLoss(Loss):
    """1 - accuracy. One output predicts 1 above 0.5; several predict the largest."""

    links = ("sigmoid",)
    complement = "accuracy"

    def check(self, y: Array, width: int) -> None:
        _check_classes(self, y, width)

    def forward(self, output: Any, y: Array) -> Any:
        return self.from_logits(output - 0.5, y)

    def from_logits(self, z: Any, y: Array) -> Any:
        if isbox(z):
            raise TypeError(
                "ZeroOneLoss is flat almost everywhere, so it has no gradient to follow. "
                "Train it with RandomPerturbation(), or keep this optimizer and use BCELoss()."
            )
        wrong = (z > 0) != y if z.shape[1] == 1 else z.argmax(axis=1) != class_numbers(y)
        return wrong + np.nan if np.isnan(z).any() else wrong.astype(float)
