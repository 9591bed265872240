"""A small framework on NumPy and autograd for training classifiers on tables."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minilearn.adam import Adam, AdamW
from minilearn.callbacks import (
    Callback,
    EarlyStopping,
    Logger,
    ParameterHistory,
    ProgressBar,
    ReduceLROnPlateau,
    Run,
)
from minilearn.engine.checks import NotFiniteError
from minilearn.engine.forward import training_mode
from minilearn.engine.jit import jit
from minilearn.gradcheck.logistic import logistic_gradients
from minilearn.history import History
from minilearn.layers import Linear, ReLU, Sequential, Sigmoid, Softmax, Tanh
from minilearn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Loss,
    MSELoss,
    ZeroOneLoss,
)
from minilearn.module import Module, Parameter
from minilearn.more_layers import Dropout, Embedding, LayerNorm, Standardize
from minilearn.objective import Objective, value_and_gradient
from minilearn.optimizers import (
    SGD,
    GradientOptimizer,
    Optimizer,
    RandomPerturbation,
    clip_gradient,
)
from minilearn.saving.checkpoint import Checkpoint
from minilearn.saving.container import FileFormatError
from minilearn.saving.models import READERS, load, save
from minilearn.solvers import LBFGS, Newton
from minilearn.trainer import Trainer

if TYPE_CHECKING:
    from minilearn import plots
    from minilearn.gradcheck.check import assert_gradients, check_gradients
    from minilearn.tables.classifier import LogisticClassifier
    from minilearn.tables.encoder import TableEncoder
    from minilearn.tables.module_classifier import ModuleClassifier

__version__ = "0.3.0"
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
    "GradientOptimizer",
    "History",
    "LayerNorm",
    "Linear",
    "Logger",
    "LogisticClassifier",
    "Loss",
    "MSELoss",
    "Module",
    "ModuleClassifier",
    "Newton",
    "NotFiniteError",
    "Objective",
    "Optimizer",
    "Parameter",
    "ParameterHistory",
    "ProgressBar",
    "RandomPerturbation",
    "ReLU",
    "ReduceLROnPlateau",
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
    "jit",
    "load",
    "logistic_gradients",
    "plots",
    "save",
    "training_mode",
    "value_and_gradient",
]

# Imported on first use, because these bring pandas, scikit-learn or Matplotlib with them.
_LATER = {
    "assert_gradients": "gradcheck.check",
    "check_gradients": "gradcheck.check",
    "LogisticClassifier": "tables.classifier",
    "ModuleClassifier": "tables.module_classifier",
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
