"""A small framework on NumPy and autograd for training classifiers on tables."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minilearn.arrays import NotFiniteError
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.nn.layers import Linear, ReLU, Sequential, Sigmoid, Softmax, Standardize, Tanh
from minilearn.nn.losses import BCELoss, CrossEntropyLoss, Loss, MSELoss, ZeroOneLoss
from minilearn.nn.module import Module, Parameter
from minilearn.objective.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.gradient import SGD, Adam
from minilearn.optim.newton import LBFGS, Newton
from minilearn.optim.perturbation import RandomPerturbation
from minilearn.training.callbacks import (
    Callback,
    EarlyStopping,
    Logger,
    ParameterHistory,
    ProgressBar,
)
from minilearn.training.history import History
from minilearn.training.trainer import Run, Trainer

if TYPE_CHECKING:
    from minilearn import plots
    from minilearn.gradcheck.check import assert_gradients, check_gradients
    from minilearn.saving.container import FileFormatError
    from minilearn.saving.models import load, save
    from minilearn.tables.classifier import LogisticClassifier
    from minilearn.tables.encoder import TableEncoder
    from minilearn.training.checkpoint import Checkpoint

__version__ = "0.1.0"
__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "BCELoss",
    "Callback",
    "Checkpoint",
    "CrossEntropyLoss",
    "EarlyStopping",
    "FileFormatError",
    "History",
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
    "load",
    "logistic_gradients",
    "plots",
    "save",
]

# Imported on first use, because most of these bring pandas, scikit-learn or Matplotlib with them.
_LATER = {
    "assert_gradients": "gradcheck.check",
    "check_gradients": "gradcheck.check",
    "Checkpoint": "training.checkpoint",
    "FileFormatError": "saving.container",
    "load": "saving.models",
    "save": "saving.models",
    "LogisticClassifier": "tables.classifier",
    "TableEncoder": "tables.encoder",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("minilearn.plots")
    if name in _LATER:
        return getattr(import_module(f"minilearn.{_LATER[name]}"), name)
    raise AttributeError(f"module 'minilearn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
