"""A small framework on NumPy and autograd for training classifiers on tables."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minilearn.callbacks import (
    EarlyStopping,
    Logger,
    ParameterHistory,
    ProgressBar,
)
from minilearn.engine.checks import NotFiniteError
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.layers import (
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    ReLU,
    Sequential,
    Sigmoid,
    Softmax,
    Standardize,
    Tanh,
)
from minilearn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Loss,
    MSELoss,
    ZeroOneLoss,
)
from minilearn.module import Module
from minilearn.nn.gradient import value_and_gradient
from minilearn.nn.parameter import Parameter
from minilearn.objective import Objective
from minilearn.optim.adam import Adam, AdamW
from minilearn.optim.base import Optimizer
from minilearn.optim.first_order import clip_gradient
from minilearn.optim.perturbation import RandomPerturbation
from minilearn.optim.sgd import SGD
from minilearn.saving.container import FileFormatError
from minilearn.saving.models import READERS, load, save
from minilearn.solvers.lbfgs import LBFGS
from minilearn.solvers.newton import Newton
from minilearn.trainer import Trainer
from minilearn.training.checkpoint import Checkpoint
from minilearn.training.history import History
from minilearn.training.run import Callback, Run

if TYPE_CHECKING:
    from minilearn import plots
    from minilearn.gradcheck.check import assert_gradients, check_gradients
    from minilearn.tables.classifier import LogisticClassifier
    from minilearn.tables.encoder import TableEncoder

__version__ = "0.2.0"
__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "BCELoss",
    "BCEWithLogitsLoss",
    "Callback",
    "Checkpoint",
    "CrossEntropyLoss",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "FileFormatError",
    "History",
    "LayerNorm",
    "Linear",
    "Logger",
    "LogisticClassifier",
    "Loss",
    "MSELoss",
    "Module",
    "Newton",
    "NotFiniteError",
    "Objective",
    "Optimizer",
    "Parameter",
    "ParameterHistory",
    "ProgressBar",
    "RandomPerturbation",
    "ReLU",
    "Run",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Standardize",
    "TableEncoder",
    "Tanh",
    "Trainer",
    "ZeroOneLoss",
    "assert_gradients",
    "check_gradients",
    "clip_gradient",
    "load",
    "logistic_gradients",
    "plots",
    "save",
    "value_and_gradient",
]

# Imported on first use, because these bring pandas, scikit-learn or Matplotlib with them.
_LATER = {
    "assert_gradients": "gradcheck.check",
    "check_gradients": "gradcheck.check",
    "LogisticClassifier": "tables.classifier",
    "TableEncoder": "tables.encoder",
}


READERS["classifier"] = lambda content: __getattr__("LogisticClassifier").from_saved(content)


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("minilearn.plots")
    if name in _LATER:
        return getattr(import_module(f"minilearn.{_LATER[name]}"), name)
    raise AttributeError(f"module 'minilearn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
